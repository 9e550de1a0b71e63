from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics
from sklearn.utils.estimator_checks import check_estimator

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor, load
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.metrics import compute_metrics, pool_fold_metrics
from fuzzy_core.model.serialization import serialize_model
from tests.fuzzy_core.test_contract import WEIGHTS_AS_REPEATS
from tests.samples import split_into_shards

LOSSES = ("squared_error", "poisson", "gamma", "quantile")


def make_policies(loss, rows, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.uniform(18, 80, rows), "town": rng.choice(["A", "B", "C", "D"], rows)})
    mean = np.exp(1.2 * (X["age"] < 30) + 0.7 * (X["town"] == "B"))
    if loss == "poisson":
        years = pd.Series(rng.uniform(0.1, 1, rows), name="years")
        return X, pd.Series(rng.poisson(mean * years), name="claims"), years
    return X, pd.Series(rng.gamma(4, mean / 4), name="cost"), None


@cache
def fit_regressor(loss):
    X, y, years = make_policies(loss, 6_000)
    return HedgeRuleRegressor(loss=loss, quantile=0.9, generations=0, conformal_level=0.9).fit(X, y, exposure=years)


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
def test_regressor_sklearn_checks():
    check_estimator(HedgeRuleRegressor(generations=0), expected_failed_checks=WEIGHTS_AS_REPEATS)


@pytest.mark.parametrize("loss", LOSSES)
def test_metrics_match_sklearn(loss):
    X, y, years = make_policies(loss, 2_000, seed=1)
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    result = fit_regressor(loss).assess(X, y, weights, exposure=years)
    arguments = {"y_true": y, "y_pred": fit_regressor(loss).predict(X, years), "sample_weight": weights}
    expected = {
        "r2": metrics.r2_score(**arguments),
        "rmse": metrics.root_mean_squared_error(**arguments),
        "mae": metrics.mean_absolute_error(**arguments),
    }
    if loss in ("poisson", "gamma"):
        expected[f"{loss}_deviance"] = getattr(metrics, f"mean_{loss}_deviance")(**arguments)
    if loss == "quantile":
        expected["pinball_loss"] = metrics.mean_pinball_loss(**arguments, alpha=0.9)
    assert {name: result.to_dict()[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    assert result.summarize(None)["actual"] == pytest.approx(
        (weights * y).sum() / (weights * (1 if years is None else years)).sum()
    )
    rows, predicted, _ = result.calibration.T
    assert rows.sum() == pytest.approx(len(y)) and (np.diff(predicted) > 0).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_predict_interval_coverage_after_load(loss, tmp_path):
    fit_regressor(loss).save(tmp_path / "model.json")
    X, y, years = make_policies(loss, 10_000, seed=2)
    loaded = load(tmp_path / "model.json")
    lower, upper = loaded.predict_interval(X, years).T
    covered = ((lower <= y) & (y <= upper)).mean()
    assert covered == pytest.approx(0.9, abs=0.025) and lower.min() >= 0
    assert loaded.assess(X, y, exposure=years).to_dict()["interval_coverage"] == pytest.approx(covered)
    assert (loaded.predict(X) == fit_regressor(loss).predict(X)).all()


def test_exposure_scales_rate():
    X, y, years = make_policies("poisson", 1_000)
    with_exposure = X.assign(years=years)
    model = HedgeRuleRegressor(loss="poisson", generations=0).fit(with_exposure, y, exposure="years")
    assert serialize_model(model.model_) == serialize_model(model.fit(X, y, exposure=years).model_)
    assert model.predict(with_exposure, "years") == pytest.approx(model.predict(with_exposure, 1) * years)
    assert model.model_.regress_batch(pa.table(with_exposure)).predictions == pytest.approx(model.predict(X, years))
    assert model.model_.regress_batch(pa.table(X)).predictions == pytest.approx(model.predict(X))
    result = model.assess(X, y, exposure=years)
    assert result.rule_means == pytest.approx([rule.rate for rule in model.model_.predictor.rules], rel=1e-3)
    for call, message in [
        (lambda: model.predict(X, -years), "zero or more"),
        (lambda: model.predict(X, years[1:]), "999 numbers"),
        (lambda: model.predict(with_exposure, "year"), "Did you mean 'years'"),
        (lambda: model.assess(X, y), "needs that column"),
        (lambda: model.assess(X, y - 1, exposure=years), "zero or more"),
        (lambda: model.calibrate(X, y, exposure=years), "fitted on"),
        (lambda: model.calibrate(X[:5], y[:5], exposure=years[:5]), "at least 9 held-out rows"),
        (lambda: model.predict_interval(X), "no intervals"),
        (lambda: model.fit(X, X["town"]), "has text"),
        (lambda: HedgeRuleClassifier().adopt(model.model_), "cannot adopt a regression model"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_fit_shard_invariant_with_outlier():
    X, y, _ = make_policies("gamma", 2_000)
    table, roles = pa.table(X.assign(cost=np.r_[1e200, y[1:]])), ColumnRoles("cost")
    results = []
    for cuts in ((), (0, 3, 1_100)):
        model = (
            HedgeRuleRegressor(generations=1, conformal_level=0.8)
            .fit_shards(split_into_shards(table, *cuts), roles)
            .model_
        )
        results.append(
            (
                serialize_model(model),
                compute_metrics(model, split_into_shards(table, *cuts), roles).to_dict(),
            )
        )
    assert results[0] == results[1] and np.isfinite(list(results[0][1].values())).all()
    halves = [compute_metrics(model, split_into_shards(part), roles) for part in (table[:700], table[700:])]
    assert pool_fold_metrics(model, [(model, half) for half in halves]).to_dict() == results[0][1]
    assert compute_metrics(model, split_into_shards(table[1:]), roles).to_dict()["r2"] > 0.3


@pytest.mark.parametrize("offset", [1e8, -1e11])
def test_r2_large_offset_matches_sklearn(offset):
    X, y, _ = make_policies("squared_error", 1_500)
    y += offset
    halves = [HedgeRuleRegressor(generations=0).fit(X[rows], y[rows]) for rows in (slice(750), slice(750, None))]
    assert halves[0].evaluate(X, y).metrics["r2"] == pytest.approx(halves[0].score(X, y), abs=1e-6)
    pooled = pool_fold_metrics(halves[0].model_, [(model.model_, model.assess(X, y)) for model in halves])
    expected = np.mean([model.score(X, y) for model in halves])
    assert expected > 0.3 and pooled.to_dict()["r2"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("code", [-200, -1, -999, 9999])
def test_fit_rejects_sentinel_in_target(code):
    X, y, _ = make_policies("squared_error", 800)
    y[::9] = code
    with pytest.raises(InputError, match=f"'cost' holds {code}, which looks like a code"):
        HedgeRuleRegressor().fit(X, y)
    model = HedgeRuleRegressor(generations=0, special_values={"cost": []}).fit(X, y)
    assert model.predict(X).mean() == pytest.approx(y.mean())


def test_fit_accepts_zeros_and_discrete_target():
    X, y, _ = make_policies("squared_error", 800)
    for target in (np.where(y > 1, 5_000 + y, 0), X["town"].map({"A": 9, "B": 19, "C": 49, "D": 999})):
        assert HedgeRuleRegressor(generations=0).fit(X, target).predict(X).mean() == pytest.approx(target.mean())


@pytest.mark.parametrize("code", [-200, -50])
def test_fit_detects_negative_sentinel_in_inputs(code):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"ozone": rng.gamma(2, 300, 1_500).round(), "celsius": rng.uniform(-2, 15, 1_500).round(1)})
    y = X["ozone"] / 100 + X["celsius"]
    X[::7] = code
    model = HedgeRuleRegressor(generations=0).fit(X, y)
    assert [column.codes for column in model.model_.columns] == [(code,), (code,)]
