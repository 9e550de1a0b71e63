"""Every interface adds a model's offset to its score."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from sklearn.metrics import mean_tweedie_deviance, r2_score

import fuzzy_core
from fuzzy_core import HedgeRuleRegressor
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import serialize_model
from pipeline import Predictor
from pipeline.cli import main
from tests.databases import run_duckdb_query, run_sqlite_query
from tests.samples import split_into_shards

ROLES = {"exposure": "years", "offset": "tariff"}


def make_policies(loss="tweedie", row_count=4_000, seed=0):
    """Return inputs, targets and their means. The tariff has the effect of age, and lacks that of the area."""
    rng = np.random.default_rng(seed)
    age, area = rng.integers(18, 80, row_count), rng.choice([*"ABC"], row_count)
    years = rng.uniform(0.3, 1, row_count)
    if loss in ("squared_error", "quantile"):
        tariff = 1e4 * age + rng.normal(0, 1e3, row_count)
        mean = years * (tariff + 5 * (area == "B"))
        y = mean + years * rng.normal(0, 1, row_count)
    else:
        tariff = 6 - 0.03 * age + rng.normal(0, 0.3, row_count)
        mean = years * np.exp(tariff + 0.7 * (area == "B"))
        y = rng.gamma(2 * (rng.poisson(3, row_count) if loss == "tweedie" else 3), mean / 6)
        y = rng.poisson(mean) if loss == "poisson" else y
    return pd.DataFrame({"age": age, "area": area, "years": years, "tariff": tariff}), pd.Series(y, name="cost"), mean


def fit_regressor(loss="tweedie", **settings):
    return HedgeRuleRegressor(loss=loss, generations=0, **settings).fit(*make_policies(loss)[:2], **ROLES)


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "poisson", "gamma", "tweedie"])
def test_fit_learns_only_what_the_offset_lacks(loss):
    model, (X, _, mean) = fit_regressor(loss), make_policies(loss, seed=1)
    expected = 5 * (X["area"] == "B") if loss in ("squared_error", "quantile") else np.exp(0.7 * (X["area"] == "B"))
    assert np.abs(model.predict(X, exposure=1, offset=0) - expected).mean() < 0.07
    assert r2_score(mean, model.predict(X)) > 0.99
    rules = model.evaluate(*make_policies(loss)[:2]).rules
    assert rules["rate_now"].tolist() == pytest.approx(rules["rate_then"].tolist(), rel=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "tweedie"])
def test_offset_interfaces_match_predict(loss, tmp_path):
    model = fit_regressor(loss).calibrate(*make_policies(loss, seed=1)[:2])
    X, y, _ = make_policies(loss, 1_000, seed=2)
    predictions, (lower, upper) = model.predict(X), model.predict_interval(X).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.04)
    assert model.predict(X.drop(columns="tariff"), offset=X["tariff"]) == pytest.approx(predictions)
    explanation = model.explain(X[5:6])[0]
    assert [explanation.prediction, explanation.rate * X["years"][5]] == pytest.approx([predictions[5]] * 2)
    assert "tariff" in str(explanation) and "tariff" in model.rules_text()
    for dialect, run_query in (("sqlite", run_sqlite_query), ("duckdb", run_duckdb_query)):
        scored = run_query(pa.table(X), model.rules_sql("t", dialect=dialect))
        assert np.asarray(scored["prediction"]) == pytest.approx(predictions)

    model.save(tmp_path / "model.json")
    assert (fuzzy_core.load(tmp_path / "model.json").predict(X) == predictions).all()
    assert np.asarray(Predictor(tmp_path / "model.json")(pa.table(X))["prediction"]) == pytest.approx(predictions)
    X.assign(cost=y).rename(columns={"tariff": "renamed"}).to_csv(tmp_path / "table.csv", index=False)
    arguments = [f"model={tmp_path}/model.json", f"data.path={tmp_path}/table.csv", "data.offset=renamed"]
    main(["predict", *arguments, f"output={tmp_path}/scored.csv"])
    main(["evaluate", *arguments, "tracking=none", f"output={tmp_path}/evaluation"])
    assert pd.read_csv(tmp_path / "scored.csv")["prediction"].to_numpy() == pytest.approx(predictions, rel=1e-5)
    metrics = json.loads((tmp_path / "evaluation/metrics.json").read_text())
    assert [metrics["r2"], model.score(X, y)] == pytest.approx([r2_score(y, predictions)] * 2)
    if loss == "tweedie":
        years = X["years"]
        deviance = mean_tweedie_deviance(y / years, predictions / years, sample_weight=years, power=1.5)
        assert metrics["tweedie_deviance"] == pytest.approx(deviance * years.mean())


@pytest.mark.integration
def test_train_command_takes_tweedie_and_offset(tmp_path):
    X, y, _ = make_policies()
    X.assign(cost=y).to_csv(tmp_path / "table.csv", index=False)
    data = [f"data.path={tmp_path}/table.csv", "data.exposure=years", "data.offset=tariff"]
    learner = ["learner=hedge_regressor", "learner.loss=tweedie", "learner.power=1.3", "learner.generations=0"]
    assert not main(["train", *data, *learner, "folds=2", "tracking=none", f"output={tmp_path}/out"])
    trained = fuzzy_core.load(tmp_path / "out/model.json")
    assert trained.predict(X) == pytest.approx(fit_regressor(power=1.3).predict(X), rel=1e-3)
    assert "Tweedie deviance" in (tmp_path / "out/report.html").read_text()


def test_fit_with_offset_is_the_same_on_any_shards():
    X, y, _ = make_policies()
    table, estimator = pa.table(X.assign(cost=y)), HedgeRuleRegressor(loss="tweedie", generations=0)
    whole, sharded = (
        serialize_model(estimator.fit_shards(split_into_shards(table, *cuts), ColumnRoles("cost", **ROLES)).model_)
        for cuts in ((), (0, 7, 1_100))
    )
    assert whole == sharded


def test_retraining_and_editing_keep_offset_and_power(tmp_path):
    model, (X, y, mean) = fit_regressor(power=1.7), make_policies(seed=1)
    model.save(tmp_path / "model.json")
    retrained = HedgeRuleRegressor(start_from=tmp_path / "model.json", generations=0)
    assert retrained.fit(X, y).model_.regression_target == model.model_.regression_target
    with pytest.raises(InputError, match="offset 'tariff', which the table lacks"):
        retrained.fit(X.drop(columns="tariff"), y)

    model.save_rules(path := tmp_path / "rules.yaml")
    document = yaml.safe_load(path.read_text())
    document["rules"] = [*(document.get("rules") or []), {"if": [["age", "is at least", 71]], "then": "higher"}]
    path.write_text(yaml.safe_dump(document))
    assert r2_score(mean, model.edit_rules(path, X, y).predict(X)) > 0.99


def test_offset_series_does_not_take_the_name_of_its_source_column():
    X, y, _ = make_policies()
    X["tariff"] = np.exp(X["tariff"] - 4)
    model = HedgeRuleRegressor(loss="tweedie", generations=0).fit(X[["area"]], y, offset=np.log(X["tariff"]))
    with pytest.raises(InputError, match="lacks that column"):
        model.predict(X)


def test_invalid_offsets_raise():
    model, (X, y, _) = fit_regressor(), make_policies()
    for call in (model.predict, lambda table: model.evaluate(table, y)):
        with pytest.raises(InputError, match=r"offset 'tariff'.*lacks that column"):
            call(X.drop(columns="tariff"))
    for tariff, message in ((np.nan, "finite number"), (np.exp(X["tariff"]), "must be a logarithm")):
        with pytest.raises(InputError, match=message):
            model.predict(X.assign(tariff=tariff))
        with pytest.raises(InputError, match=message):
            HedgeRuleRegressor(loss="tweedie").fit(X.assign(tariff=tariff), y, offset="tariff")
    with pytest.raises(InputError, match="trained without an offset"):
        HedgeRuleRegressor(generations=0).fit(X[["area"]], y).predict(X, offset=1)


@pytest.mark.parametrize(("power", "shift", "message"), [(2, 0, "power=2"), (1.5, -1, "zero or more")])
def test_tweedie_invalid_power_or_target_raises(power, shift, message):
    X, y, _ = make_policies()
    with pytest.raises(InputError, match=message):
        HedgeRuleRegressor(loss="tweedie", power=power).fit(X, y + shift)
