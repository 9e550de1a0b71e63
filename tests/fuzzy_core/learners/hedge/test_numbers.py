"""The losses of a numeric target."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from sklearn.metrics import r2_score

from fuzzy_core import HedgeRuleRegressor
from fuzzy_core.learners.hedge import refit
from fuzzy_core.learners.hedge.target import NumericResponse, absorb_dataset_offsets
from fuzzy_core.losses import BinomialLoss, GammaLoss, PinballLoss, PoissonLoss, SquaredErrorLoss, TweedieLoss
from tests.samples import make_dataset

FAMILIES = {
    "squared_error": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.4),
}


def make_policies(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 85, row_count),
            "power": rng.lognormal(4.3, 0.4, row_count),
            "area": rng.choice([*"NESW"], row_count),
        }
    )
    return X, np.exp(0.8 * (X["age"] < 30) + 0.5 * (X["power"] > 110) - 0.4 * (X["area"] == "N")).to_numpy(), rng


@pytest.mark.parametrize(
    "loss", [BinomialLoss(), SquaredErrorLoss(), PoissonLoss(), GammaLoss(), TweedieLoss(1.3), PinballLoss(0.9, 0.3)]
)
def test_gradient_and_hessian_match_finite_differences(loss):
    rng, step = np.random.default_rng(0), 1e-4
    raw, targets = (
        rng.normal(size=50),
        rng.integers(2, size=50) * 1.0 if loss.is_classification else rng.gamma(2, size=50),
    )
    below, at, above = (loss.compute_loss(targets, raw + shift) for shift in (-step, 0, step))
    gradient, hessian = loss.compute_gradient_hessian(targets, raw)
    assert gradient == pytest.approx((above - below) / (2 * step), abs=1e-5)
    assert hessian == pytest.approx((above - 2 * at + below) / step**2, abs=1e-4)


def draw_rates(loss, mean, years, rng):
    """Draw each row's target per unit of exposure from the distribution that `loss` assumes."""
    if loss == "squared_error":
        return mean + rng.normal(0, 0.5 / np.sqrt(years))
    if loss == "poisson":
        return rng.poisson(mean * years) / years
    if loss == "gamma":
        return rng.gamma(8 * years, mean / (8 * years))
    return rng.gamma(1.5 * rng.poisson(years * mean**0.6), mean**0.4 / 1.5) / years  # Tweedie, with the power 1.4.


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("loss", FAMILIES)
def test_refit_without_ridge_matches_statsmodels(loss, has_offset, monkeypatch):
    monkeypatch.setattr(refit, "TOLERANCE", 1e-12)
    X, mean, rng = make_policies(6000)
    years, offsets = rng.uniform(0.2, 1, len(X)), has_offset * (0.02 * X["age"].to_numpy() + rng.normal(0, 0.5, len(X)))
    rates = draw_rates(loss, mean + offsets if loss == "squared_error" else mean * np.exp(offsets), years, rng)
    roles = {"exposure": "years"} | ({"offset": "tariff"} if has_offset else {})
    X = X.assign(years=years, **({"tariff": offsets} if has_offset else {}))
    fitted = HedgeRuleRegressor(loss=loss, power=1.4, max_rules=4, generations=0).fit(X, rates * years, **roles)
    base = fitted.model_.predictor
    assert base.n_rules >= 2
    data = make_dataset(pa.table({**X, "class": rates * years}), 700, is_regression=True, **roles)
    data = absorb_dataset_offsets(data, base.target)
    refitted = refit.refit_weights(base, data, NumericResponse.from_dataset(data, base.target), ridge=0)

    design = sm.add_constant(np.asarray(fitted.rule_firing(X)))
    peer = sm.GLM(rates, design, FAMILIES[loss], offset=offsets, var_weights=years)
    classical = peer.fit(tol=1e-12)
    assert [*refitted.baseline, *(rule.weight for rule in refitted.rules)] == pytest.approx(classical.params, abs=2e-4)
    # A rule's standard error is the larger of the classical and the robust one.
    robust = peer.fit(classical.params, method="newton", cov_type="HC0").bse[1:]
    errors = np.array([rule.error for rule in refitted.rules])
    assert (errors > 0.999 * robust).all()
    assert errors == pytest.approx(np.maximum(classical.bse[1:], robust), rel=0.04)


@pytest.mark.parametrize("loss", ["squared_error", "gamma", "quantile"])
def test_rules_report_their_cases_and_interactions_are_minorities(loss):
    X, mean, rng = make_policies(4000)
    y = 1000 * rng.gamma(3, mean / 3)
    fitted = HedgeRuleRegressor(loss=loss, quantile=0.9).fit(X, y)
    scorer, base = fitted.model_.scorer, fitted.model_.predictor
    masks = scorer.compute_case_mask(scorer.condition_arrays.compute_degrees(fitted.model_.encode_batch(pa.table(X))))
    assert len(masks) >= 3
    recounted = fitted.evaluate(X, y).rules
    assert recounted["cases"].tolist() == [rule.cases for rule in base.rules]
    assert recounted["rate_now"].tolist() == pytest.approx([rule.rate for rule in base.rules], rel=1e-6)
    for mask, rule in zip(masks, base.rules, strict=True):
        if rule.kind != "main_effect" or rule.conditions[0].column == "area":  # Otherwise halfway values count once.
            assert mask.sum() == rule.cases and rule.rate == pytest.approx(y[mask].mean(), rel=1e-6)
        if rule.kind == "interaction":
            assert rule.cases <= len(y) / 2
            assert loss == "quantile" or (rule.rate - y.mean()) * rule.weight > 0
    assert loss != "quantile" or np.mean(y <= fitted.predict(X)) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma"])
@pytest.mark.parametrize("extreme", [1e9, 1e300])
def test_fit_tolerates_one_extreme_target(loss, extreme):
    X, mean, rng = make_policies(2000)
    y = np.append(extreme, rng.gamma(20, mean / 20)[1:])
    fitted = HedgeRuleRegressor(loss=loss).fit(X, y)
    assert r2_score(mean, fitted.predict(X)) > 0.85
    assert any("In 1 row" in notice for notice in fitted.summary_.notices)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e12, 0), (1, 1e9)])
def test_fit_is_invariant_to_target_units(scale, shift):
    X, mean, rng = make_policies(1000)
    y = mean + rng.normal(0, 0.2, len(X))
    predicted = HedgeRuleRegressor().fit(X, y * scale + shift).predict(X)
    assert r2_score(mean, (predicted - shift) / scale) > 0.93
