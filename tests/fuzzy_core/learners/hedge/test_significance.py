"""Nothing from noise, and intervals that hold."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.noise import count_covered_effects
from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.learners.hedge.significance import compute_split_penalty
from tests.scorecards import make_loans

NOISE = {
    "log_loss": lambda rng, size: rng.random(size) < 0.1,
    "many classes": lambda rng, size: rng.integers(4, size=size),
    "squared_error": lambda rng, size: np.where(rng.random(size) < 0.03, rng.lognormal(9, 2, size), 0),
    "poisson": lambda rng, size: rng.poisson(rng.gamma(0.3, 2, size)),
    "gamma": lambda rng, size: rng.lognormal(3, 1.2, size),
    "quantile": lambda rng, size: rng.standard_t(2, size),
}


@pytest.mark.parametrize("loss", NOISE)
@pytest.mark.integration
def test_fit_to_noise_is_nearly_always_empty(loss):
    rng = np.random.default_rng(0)
    X = make_loans(2000)[0].assign(shop=np.char.add("S", rng.integers(30, size=2000).astype(str)))
    is_classification = loss in ("log_loss", "many classes")
    estimator = HedgeRuleClassifier() if is_classification else HedgeRuleRegressor(loss=loss)
    assert sum(estimator.fit(X, NOISE[loss](rng, 2000)).n_rules_ == 0 for _ in range(8)) >= 6


def test_empty_model_says_so_and_predicts_the_prior():
    X, y = make_loans(600)
    fitted = HedgeRuleClassifier().fit(X, np.random.default_rng(0).permutation(y))
    assert fitted.n_lines_ == 0 and "chance" in fitted.rules_text() and "chance" in fitted.summary_.notices[-1]
    assert fitted.predict_proba(X)[:, 1] == pytest.approx(y.mean(), abs=1e-3)


@pytest.mark.integration
def test_shuffled_copies_of_columns_are_rarely_used():
    rules = []
    for seed in range(3):
        X, y = make_loans(4000, seed)
        copies = X.sample(frac=1, random_state=seed, ignore_index=True).add_prefix("copy of ")
        rules += HedgeRuleClassifier(generations=1).fit(pd.concat([X, copies], axis=1), y).model_.predictor.rules
    assert len(rules) > 20 and np.mean(["copy of" in str(rule.conditions) for rule in rules]) <= 0.08


@pytest.mark.integration
def test_false_discovery_rate_trades_noise_for_weak_effects():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 20))
    y = X @ np.linspace(0, 0.15, 20) + rng.normal(size=1500)
    fits = (HedgeRuleRegressor(false_discovery_rate=rate, generations=0).fit(X, y) for rate in (1e-4, 0.05, 0.5))
    strict, usual, lenient = (len(fitted.model_.used_columns) for fitted in fits)
    assert strict < usual < lenient


@pytest.mark.integration
@pytest.mark.parametrize("loss", ["log_loss", "squared_error", "poisson"])
def test_intervals_mostly_hold_the_effects_on_many_more_rows(loss):
    rng = np.random.default_rng(0)
    covered, total = np.sum([count_covered_effects(1500, loss, rng) for _ in range(4)], axis=0)
    assert total > 20 and covered / total > 0.75


def test_split_penalty_grows_with_the_choice_of_subsets():
    assert compute_split_penalty(2, 1) == 0
    assert compute_split_penalty(30, 1) < compute_split_penalty(30, 5) == compute_split_penalty(30, 25) < 35
