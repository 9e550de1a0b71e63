"""Tests of regression through the commands and `pipeline.train`."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import mean_poisson_deviance

import fuzzy_core
import pipeline
from fuzzy_core.model.model import Model

REGRESSOR = ["learner=hedge_regressor", "data.path=policies.csv", "learner.generations=0"]
COUNT = [*REGRESSOR, "data.target=claims", "data.exposure=years", "data.ignore=cost", "learner.loss=poisson"]
COST = [*REGRESSOR, "data.target=cost", "data.ignore=[claims,years]"]


def make_policies(seed, rows=1500):
    random = np.random.default_rng(seed)
    age, years = random.uniform(18, 80, rows).round(1), random.uniform(0.2, 2, rows).round(2)
    claims = random.poisson(years * np.where(age < 30, 3, 0.7))
    cost = (1000 + 900 * (age < 30) + random.normal(0, 100, rows)).round(2)
    return pd.DataFrame({"age": age, "years": years, "claims": claims, "cost": cost})


@pytest.fixture(autouse=True)
def tables(tmp_path):
    make_policies(0).to_csv(tmp_path / "policies.csv", index=False)
    make_policies(1).to_csv(tmp_path / "later.csv", index=False)


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


@pytest.mark.integration
def test_regression_rules_keep_currency(hedgerules, quick):
    rows = make_policies(0)
    rows.assign(cost=rows.cost.map("${:,.2f}".format)).to_csv("policies.csv", index=False)
    assert re.search(r"[+-]\$[\d,.]+ +[+-]\$[\d,.]+ to [+-]\$", hedgerules("train", *quick, *COST).out)


@pytest.mark.integration
def test_regression_command_matches_api(hedgerules, quick):
    result = hedgerules("train", *quick, *COST, "validation=auto", "folds=3")
    assert read_metrics("out")["r2"] > 0.6 and {"rmse", "mae", "r2_std"} <= set(read_metrics("out"))
    assert "cross-validation: r2 0." in result.out and "accuracy" not in result.out
    learner = fuzzy_core.HedgeRuleRegressor(generations=0, population=6)
    settings = {"ignore": ["claims", "years"], "tracking": "none", "validation": "none", "report": False}
    run = pipeline.train(make_policies(0), target="cost", learner=learner, **settings)
    assert Path(run.output, "model.json").read_bytes() == Path("out/model.json").read_bytes()


@pytest.mark.integration
def test_regression_metrics_use_exposure(hedgerules, quick):
    hedgerules("train", *quick, *COUNT, "validation=auto", "data.test_path=later.csv")
    later = make_policies(1)
    expected = fuzzy_core.load("out/model.json").predict(later[["age"]], exposure=later.years)
    assert read_metrics("out")["poisson_deviance"] == pytest.approx(
        mean_poisson_deviance(later.claims, expected), rel=1e-4
    )


@pytest.mark.integration
def test_regression_sweep_ranked_by_loss(hedgerules, quick):
    result = hedgerules("train", "-m", *quick, *COUNT, "validation=holdout", "learner.max_rules=1,3")
    assert "(poisson deviance " in result.out.splitlines()[-1]
    result = hedgerules("train", "-m", *quick, *COST, "validation=holdout", "learner.loss=squared_error,gamma")
    assert "Best run" not in result.out


@pytest.mark.integration
def test_regression_edit_and_calibrate_keep_exposure(hedgerules, quick):
    hedgerules("train", *quick, *COUNT)
    hedgerules("calibrate", "model=out", "data.path=later.csv", "level=0.8", "output=intervals.json")
    assert fuzzy_core.load("intervals.json").model_.intervals.level == 0.8
    result = hedgerules("edit", "model=out", "retrain=true", "data.path=later.csv", "output=again.json")
    assert "poisson_deviance" in result.out and fuzzy_core.load("again.json").model_.exposure == "years"
    assert "number" in hedgerules("edit", "model=out", "threshold=0.2", "output=x.json", status=2).err


def test_classifier_rejects_exposure(hedgerules, quick):
    assert "learner=hedge_regressor" in hedgerules("train", *quick, "data.exposure=debt", status=2).err


def test_predictor_encodes_once_without_pandas(monkeypatch):
    frame = make_policies(0, rows=300)
    estimator = fuzzy_core.HedgeRuleRegressor(generations=0).fit(frame[["age"]], frame.cost)
    expected, table = estimator.predict(frame[["age"]]), pa.table(frame)
    predictor = pipeline.Predictor(estimator, keep=["claims"], reasons=1)
    with patch.object(Model, "encode_batch", autospec=True, side_effect=Model.encode_batch) as encode_batch:
        monkeypatch.setattr("pipeline.serving.objects_to_arrow", None)  # The conversion of a pandas column.
        result = predictor(table)
    assert encode_batch.call_count == 1
    assert result.column_names == ["claims", "prediction", "covered", "reason_1"]
    np.testing.assert_array_equal(result["prediction"], expected)
