"""`pipeline.train` and `pipeline.Predictor`. Ray Datasets are tested in distributed/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import hydra
import mlflow
import pyarrow as pa
import pytest
from pyarrow import parquet

import pipeline
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.errors import InputError
from pipeline.data import memory

MINIMAL_SETTINGS = {"tracking": "none", "report": False, "validation": "holdout"}


def make_learner():
    return HedgeRuleClassifier(generations=3, population=6)


@pytest.mark.integration
def test_train_is_independent_of_input_type(hedgerules, quick, credit, monkeypatch):
    hedgerules("train", *quick, "validation=holdout", "seed=2")
    credit = credit.astype({"opened": "datetime64[s]"})
    credit.to_parquet("credit.parquet")
    monkeypatch.setattr(memory, "PART_BYTES", 3000)
    tables = [Path("credit.csv"), "credit.parquet", credit, pa.table(credit)]
    tables.append(credit.astype({"purpose": "category"}).set_axis(credit.id))
    for table in tables:
        run = pipeline.train(table, target="status", learner=make_learner(), seed=2, **MINIMAL_SETTINGS)
        assert Path(run.output, "model.json").read_bytes() == Path("out/model.json").read_bytes()
        assert run.metrics["log_loss"] == json.loads(Path("out/metrics.json").read_text())["log_loss"]
    assert run.run_id is None and (run.model.predict(credit) == credit.status).mean() > 0.75


def test_train_keywords_map_to_settings(hedgerules, credit):
    rows = credit.rename(columns={"income": "${seed}"})
    settings = {"engine": {"shards": 2}, "learner.language": "vi", "data": {"weight": "debt"}}
    run = pipeline.train(rows, learner="chi", ignore="${seed}", output=Path("here"), **settings, **MINIMAL_SETTINGS)
    model = run.model.model_
    assert (model.learner, model.phrasing.language, run.output) == ("chi", "vi", "here")
    assert not {"${seed}", "debt"} & set(model.used_columns)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tagret": "status"}, "Did you mean 'data.target'"),
        ({"target": "statsu"}, "Did you mean 'status'"),
        ({"learner": "hegde"}, "Did you mean 'hedge'"),
        ({"learner": HedgeRuleClassifier}, "estimator"),
        ({"folds": 1}, ">= 2"),
        ({"path": "other.csv"}, "once"),
    ],
)
def test_train_rejects_invalid_settings(hedgerules, credit, settings, message):
    with pytest.raises(InputError, match=message):
        pipeline.train(credit, **MINIMAL_SETTINGS | settings)


def test_train_preserves_caller_mlflow_and_hydra_state(hedgerules, credit, store, tmp_path, capsys):
    mlflow.set_tracking_uri(uri := f"sqlite:///{tmp_path}/mlflow.db")
    experiment = store.create_experiment("theirs", (tmp_path / "files").as_uri())
    try:
        with mlflow.start_run(experiment_id=experiment) as active_run, hydra.initialize(version_base="1.2"):
            environment = dict(os.environ)
            run = pipeline.train(credit, learner=make_learner(), report=False, validation="holdout")
            assert dict(os.environ) == environment and mlflow.get_tracking_uri() == uri
            assert run.run_id == active_run.info.run_id == mlflow.active_run().info.run_id
            assert store.get_run(run.run_id).info.status == "RUNNING"
            assert hydra.compose(overrides=["+theirs=1"]) == {"theirs": 1}
    finally:
        mlflow.set_tracking_uri(None)
    assert store.get_run(run.run_id).data.metrics["log_loss"] == run.metrics["log_loss"]
    assert not capsys.readouterr().out


@pytest.mark.integration
def test_predictor_matches_predict_command(hedgerules, quick, credit):
    hedgerules("train", *quick)
    hedgerules("predict", "model=out", "data.path=credit.csv", "keep=id", "reasons=2", "output=scored.parquet")
    predictor = pipeline.Predictor("out", keep=["id"], reasons=2)
    for batch in (credit, pa.table(credit), {name: credit[name].to_numpy() for name in credit}):
        assert predictor(batch).to_pydict() == parquet.read_table("scored.parquet").to_pydict()


@pytest.mark.integration
def test_import_is_lazy():
    script = "import sys, pipeline; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pyarrow", "hydra", "fuzzy_core"} & set(modules)
