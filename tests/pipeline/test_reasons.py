"""Python, `predict`, serving and SQL give a row the same reasons."""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from pipeline import Predictor
from tests.applicants import make_applicants, make_counted_estimator, make_manual_estimator
from tests.awkward import BAD_LABEL, get_fitted_estimator, make_edge_case_table
from tests.by_hand import make_classification_model
from tests.databases import run_sqlite_query

REASON_COLUMNS = ["reason_1", "reason_2", "reason_3", "reason_4"]


def get_reason_texts(frame):
    return frame[REASON_COLUMNS].astype(object).fillna("").to_numpy().tolist()


def make_example(kind):
    if kind == "awkward":
        return get_fitted_estimator("hedge").decide_by(threshold={BAD_LABEL: 0.3}), make_edge_case_table(200, seed=1)[0]
    X = make_applicants(200, seed=1)
    if kind == "no rules":
        return make_counted_estimator(make_classification_model(), X), X
    return make_manual_estimator(kind), X


@pytest.mark.parametrize("kind", ["awkward", "three", "poisson", "no rules"])
def test_sql_reasons_match_estimator(in_database, kind):
    model, X = make_example(kind)
    scored = in_database(model.model_, pa.Table.from_pandas(X, preserve_index=False), reasons=4)
    assert get_reason_texts(scored) == get_reason_texts(model.reasons(X))


@pytest.mark.parametrize("kind", ["awkward", "squared_error"])
def test_commands_and_predictor_match_estimator(hedgerules, kind):
    model, X = make_example(kind)
    model.save("model.json")
    X.to_csv("new.csv", index=False)
    expected = get_reason_texts(model.reasons(X))
    for output, read in (("scored.csv", pd.read_csv), ("scored.parquet", pd.read_parquet)):
        hedgerules("predict", "model=model.json", "data.path=new.csv", "reasons=4", f"output={output}")
        assert get_reason_texts(read(output)) == expected
    query = hedgerules("rules", "model=model.json", "format=sql", "table=t", "reasons=4").out
    assert get_reason_texts(run_sqlite_query(pa.Table.from_pandas(X), query)) == expected
    assert get_reason_texts(Predictor("model.json", reasons=4)(X).to_pandas()) == expected


@pytest.mark.integration
def test_served_model_returns_requested_reasons(tmp_path, monkeypatch):
    import mlflow.pyfunc
    from mlflow.pyfunc import scoring_server

    from pipeline.tracking.models import _build_signature

    monkeypatch.setattr(scoring_server, "parse_csv_input", scoring_server.parse_csv_input)  # Restore at teardown.
    model, X = make_example("two")
    model.save(file := str(tmp_path / "model.json"))
    signature = _build_signature(model.model_)
    mlflow.pyfunc.save_model(tmp_path / "m", "pipeline.serving", file, signature=signature, pip_requirements=[])
    served = mlflow.pyfunc.load_model(str(tmp_path / "m"))
    body = json.dumps({"dataframe_records": json.loads(X.to_json(orient="records")), "params": {"reasons": 4}})
    response = scoring_server.invocations(body, "application/json", served, signature.inputs)
    rows = json.loads(response.response, parse_constant=pytest.fail)["predictions"]  # NaN is not JSON.
    assert [[row[name] for name in REASON_COLUMNS] for row in rows] == model.reasons(X).to_numpy().tolist()
    assert "reason_1" not in served.predict(X)


def test_reasons_escape_spreadsheet_formulas(hedgerules):
    X, y = make_edge_case_table(300)
    X = X[["debt"]].rename(columns={"debt": "=1+1"})
    get_fitted_estimator("hedge").fit(X, y).save("model.json")
    X.to_parquet("new.parquet")
    hedgerules("predict", "model=model.json", "data.path=new.parquet", "reasons=1", "output=scored.csv")
    assert set(pd.read_csv("scored.csv")["reason_1"].dropna().str[:9]) == {"'=1+1 is "}


def test_invalid_reasons_fail_before_output(hedgerules):
    make_edge_case_table(5)[0].assign(reason_1="x").to_csv("new.csv", index=False)
    get_fitted_estimator("hedge").save("hedge.json")
    get_fitted_estimator("chi").save("chi.json")
    for arguments, message in (
        (["model=chi.json", "reasons=4"], "effects add up"),
        (["model=hedge.json", "reasons=-1"], "whole number"),
        (["model=hedge.json", "reasons=1", "keep=[reason_1]"], "keep names 'reason_1'"),
    ):
        assert message in hedgerules("predict", *arguments, "data.path=new.csv", "output=scored.csv", status=2).err
    assert not Path("scored.csv").exists()
