"""A regressor's predictions match the training targets in total, or in share for a quantile."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from sklearn.metrics import r2_score

from fuzzy_core import HedgeRuleRegressor
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.model.serialization import serialize_model
from tests.samples import split_into_shards

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOSSES = ("squared_error", "poisson", "gamma", "quantile")


def make_inputs(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.uniform(18, 80, row_count), "region": rng.choice([*"NESW"], row_count)})
    return X, np.exp(0.9 * (X["age"] < 35) + 0.6 * (X["region"] == "S")).to_numpy(), rng


def fit_regressor(loss, X, y, quantile=0.5, **arguments):
    return HedgeRuleRegressor(loss=loss, quantile=quantile, generations=0).fit(X, y, **arguments)


def assert_balanced(model, X, y, weights, exposure, offset=0.0):
    target, predictions = model.model_.regression_target, model.predict(X, exposure)
    if target.loss == "quantile":
        assert np.average(y < predictions, weights=weights) < target.quantile + 0.005
        assert np.average(y <= predictions, weights=weights) > target.quantile - 0.005
    elif target.loss == "gamma":
        assert np.average(y / predictions, weights=weights * exposure) == pytest.approx(1, rel=1e-6)
    else:
        assert weights @ (predictions - offset * exposure) == pytest.approx(weights @ (y - offset * exposure), rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("loss", LOSSES)
def test_fit_and_edit_are_balanced_for_any_skew_offset_weights_and_exposure(loss, seed, tmp_path):
    X, mean, rng = make_inputs(2_000, seed)
    offset = rng.choice([0, 0, 1e3] if loss in ("poisson", "gamma") else [0, -50, 1e8])
    weights = rng.lognormal(0, rng.choice([0, 1]), len(X))
    exposure = rng.lognormal(0, rng.choice([0, 0.5, 2.5]), len(X))
    y = exposure * (offset + mean * rng.lognormal(0, [0.3, 1, 2, 3][seed], len(X)))
    y = rng.poisson(y) if loss == "poisson" else y
    quantile = rng.choice([0.05, 0.1, 0.5, 0.9])
    model = fit_regressor(loss, X, y, quantile, sample_weight=weights, exposure=exposure)
    for each in (model, *(HedgeRuleRegressor().adopt(point.model) for point in model.front_)):
        assert_balanced(each, X, y, weights, exposure, offset)

    path = tmp_path / "rules.yaml"
    model.save_rules(path)
    document = yaml.safe_load(path.read_text())
    document["rules"] = [*(document["rules"] or [])[1:], {"if": [["age", "is at least", 71]], "then": "higher"}]
    path.write_text(yaml.safe_dump(document))
    assert_balanced(model.edit_rules(path, X, y, weights, exposure=exposure), X, y, weights, exposure, offset)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_fit_keeps_counts_that_a_large_exposure_explains(loss):
    X, mean, rng = make_inputs(3_000)
    years = np.r_[20_000, rng.uniform(0.3, 1, len(X) - 1)]
    claims = rng.poisson(0.2 * mean * years)
    model = fit_regressor(loss, X, claims, exposure=years)
    assert model.predict(X, years).sum() == pytest.approx(claims.sum(), rel=1e-6)
    assert model.predict(X, years)[0] == pytest.approx(claims[0], rel=0.2) and not model.summary_.notices


@pytest.mark.parametrize("amount", [3e4, 1e9])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.integration
def test_fit_recovers_rare_segments_and_ordinary_rows(loss, amount):
    X, mean, rng = make_inputs(30_000)
    X["tier"] = np.repeat(["gold", "platinum", "basic"], [12, 12, len(X) - 24])
    expected = np.r_[np.repeat([amount, 3 * amount], 12), 20 * mean[24:]]
    if loss in ("poisson", "gamma"):  # Their rules multiply, in the segments too.
        expected[:24] *= mean[:24]
    y = expected + rng.normal(0, 2, len(X))
    # A quantile's gradient is bounded, so it needs the genetic search's rounds to reach the segments.
    model = HedgeRuleRegressor(loss=loss).fit(X, y) if loss == "quantile" else fit_regressor(loss, X, y)
    predictions = model.predict(X)
    assert predictions[:24].reshape(2, 12).mean(axis=1) == pytest.approx(y[:24].reshape(2, 12).mean(axis=1), rel=0.1)
    assert r2_score(expected[24:], predictions[24:]) > 0.8
    assert model.model_.predictor.prior[0] == pytest.approx(y.mean())


def test_tweedie_baseline_solves_its_score_equation():
    X, mean, rng = make_inputs(3_000)
    years, offsets = rng.uniform(0.2, 1, len(X)), rng.normal(3, 1, len(X))
    y = rng.gamma(rng.poisson(mean * years), np.exp(offsets))
    rates = fit_regressor("tweedie", X, y, exposure=years, offset=offsets).predict(X, offset=offsets)
    assert y @ rates**-0.5 == pytest.approx(years @ rates**0.5, rel=1e-6)


@pytest.mark.parametrize("sigma", [2, 3])
@pytest.mark.parametrize("quantile", [0.1, 0.9])
def test_quantile_of_skewed_amounts_holds_in_each_group(quantile, sigma):
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"kind": rng.choice(["a", "b", "c"], 6_000)})
    is_large = X["kind"] == "c"
    y = rng.lognormal(5 + 1.5 * is_large, sigma)
    predictions = fit_regressor("quantile", X, y, quantile).predict(X)
    assert predictions.min() > 0
    assert pd.Series(y < predictions).groupby(is_large).mean().tolist() == pytest.approx([quantile] * 2, abs=0.015)


def test_quantile_of_mostly_zero_amounts_is_zero():
    X, mean, rng = make_inputs(3_000)
    y = np.where(rng.random(len(X)) < 0.1 * mean, rng.lognormal(6, 1, len(X)), 0)
    assert (fit_regressor("quantile", X, y, 0.2).predict(X) == 0).all()


@pytest.mark.parametrize("typed", [[2e3], [1e7], [1e12, 1e6]])
@pytest.mark.parametrize("loss", LOSSES)
def test_fit_leaves_out_mistyped_targets(loss, typed):
    X, mean, rng = make_inputs(1_500)
    y, count = rng.gamma(20, mean / 20), len(typed)
    y[:count] = typed
    model = fit_regressor(loss, X, y)
    assert r2_score(mean, model.predict(X)) > 0.85
    assert [(notice.key, notice.params["rows"]) for notice in model.summary_.notices] == [("mistyped_targets", count)]
    assert_balanced(model, X[count:], y[count:], *np.ones((2, len(X) - count)))


def test_fit_keeps_a_lone_target_that_an_input_explains():
    X, mean, rng = make_inputs(1_000)
    X["staff"] = np.r_[90_000, rng.integers(5, 50, len(X) - 1)]
    y = X["staff"] * rng.gamma(20, mean / 20)
    assert fit_regressor("squared_error", X, y).predict(X).sum() == pytest.approx(y.sum())


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_fit_with_a_claim_in_a_tiny_exposure_does_not_overflow(loss):
    X, mean, rng = make_inputs(4_000)
    years = np.r_[1e-9, rng.uniform(0.5, 1, len(X) - 1)]
    claims = np.r_[1, rng.poisson(mean * years)[1:]]
    model = fit_regressor(loss, X, claims, exposure=years)
    assert r2_score(mean, model.predict(X)) > 0.85
    assert model.predict(X, years).sum() == pytest.approx(claims.sum())


@pytest.mark.parametrize("loss", LOSSES)
def test_fit_of_extreme_targets_is_the_same_on_any_shards(loss):
    X, mean, rng = make_inputs(2_000)
    years = rng.lognormal(0, 1, len(X))
    y = years * mean * rng.lognormal(0, 1, len(X))
    y[[5, 900, 1_700]] = 1e30, 2e4, 3e4
    table, roles = pa.table(X.assign(y=y, years=years)), ColumnRoles("y", exposure="years")
    estimator = HedgeRuleRegressor(loss=loss, generations=0)
    whole, sharded = (
        serialize_model(estimator.fit_shards(split_into_shards(table, *cuts), roles).model_)
        for cuts in ((), (0, 7, 1_100))
    )
    assert whole == sharded


@pytest.mark.parametrize(("row_count", "sigma", "factor"), [(30, 0.3, 100), (3_000, 1, 1_000)])
def test_fit_detects_a_misplaced_decimal_point_in_small_or_skewed_tables(row_count, sigma, factor):
    X, mean, rng = make_inputs(row_count, seed=3)
    y = mean * rng.lognormal(0, sigma, row_count)
    y[0] = factor * np.median(y)
    assert fit_regressor("squared_error", X, y).predict(X[1:]).mean() == pytest.approx(y[1:].mean())
