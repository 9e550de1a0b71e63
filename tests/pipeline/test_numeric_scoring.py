"""A regression model gives the same prediction and interval from `predict`, serving and SQL."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fuzzy_core.model.serialization import write_model
from pipeline.serving import ServedModel
from tests.spelled import make_all_relations_regressor

LOSSES = ["squared_error", "poisson", "gamma"]


def append_exposure(rows):
    return rows.append_column("years", pa.array(np.linspace(0.1, 2, len(rows)).round(3)))


def assert_estimates(actual, model, rows):
    expected = model.regress_batch(rows)
    assert list(actual) == ["prediction", "lower", "upper"]
    np.testing.assert_allclose(actual.T, [expected.predictions, expected.lower, expected.upper], rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("loss", LOSSES)
def test_predict_and_serving_match_model(hedgerules, loss):
    model, rows = make_all_relations_regressor(loss)
    write_model(model, "model.json")
    for table in (rows, append_exposure(rows)):
        table.to_pandas().assign(id="a").to_csv("new.csv", sep=";", decimal=",", index=False)
        stderr = hedgerules("predict", "model=model.json", "data.path=new.csv", "output=scored.parquet").err
        assert ("is a rate" in stderr) == (loss == "poisson" and table is rows)
        assert_estimates(pd.read_parquet("scored.parquet"), model, table)
        assert_estimates(ServedModel(model).predict(pd.read_csv("new.csv", sep=";", dtype=str)), model, table)


def test_predict_accepts_renamed_exposure(hedgerules):
    model, rows = make_all_relations_regressor("poisson", calibrated=False)
    write_model(model, "model.json")
    rows.to_pandas().assign(term=2).to_csv("new.csv", index=False)
    arguments = ["model=model.json", "data.path=new.csv", "output=scored.csv"]
    hedgerules("predict", *arguments, "data.exposure=term")
    scored = pd.read_csv("scored.csv")
    assert list(scored) == ["prediction"]
    np.testing.assert_allclose(scored["prediction"], 2 * model.regress_batch(rows).predictions)
    assert "no column 'months'" in hedgerules("predict", *arguments, "data.exposure=months", status=2).err


def test_sql_matches_model(in_database):
    for loss in LOSSES:
        model, rows = make_all_relations_regressor(loss)
        assert_estimates(in_database(model, append_exposure(rows)), model, append_exposure(rows))
    model, rows = make_all_relations_regressor("poisson")
    with pytest.raises(Exception, match="years must be zero or more"):
        in_database(model, rows.append_column("years", pa.array([-1.0] * len(rows))))
