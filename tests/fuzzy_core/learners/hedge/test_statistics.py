"""The sums on shards, against direct formulas."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import softmax

from fuzzy_core.dataset.columns import encode_columns
from fuzzy_core.learners.hedge.refit import Parameters, refit_weights, sum_derivatives
from fuzzy_core.learners.hedge.target import ClassResponse
from fuzzy_core.losses import BinomialLoss
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.numerics import EXACT_SUM_SCALE
from tests.samples import make_dataset, make_fast_estimator, make_mixed_table


def fit_rule_base(classes):
    table = make_mixed_table(600, classes=classes)
    base = (
        make_fast_estimator("hedge", generations=0, max_rules=5)
        .fit(table.drop(["class"]), table["class"])
        .model_.predictor
    )
    data = make_dataset(table, 100, 350)
    scorer = RuleScorer(base, data.features)
    firing = scorer.compute_firing(scorer.condition_arrays.compute_degrees(encode_columns(table, scorer.columns)))
    return base, data, scorer, firing, np.unique(table["class"].to_numpy(), return_inverse=True)[1]


def test_sum_derivatives_matches_softmax_formulas():
    base, data, scorer, firing, labels = fit_rule_base(classes=3)
    response = ClassResponse.from_dataset(data)
    design = Parameters.from_rule_base(base, response)
    weights = np.random.default_rng(0).random(len(design.outputs))
    features = np.vstack([np.ones((3, len(labels))), firing])[:, None] * np.eye(3)[design.outputs, :, None]
    probabilities = softmax(np.einsum("p,pkn->kn", weights, features), axis=0)
    means = np.einsum("pkn,kn->pn", features, probabilities)

    loss, gradient, hessian = data.shards.total(sum_derivatives, scorer, response, design._replace(effects=weights))
    loss, gradient, hessian = loss / EXACT_SUM_SCALE, gradient / response.unit, hessian / response.unit
    assert loss == pytest.approx(-np.log(probabilities[labels, np.arange(len(labels))]).sum())
    assert gradient == pytest.approx((means - features[:, labels, np.arange(len(labels))]).sum(axis=1), abs=1e-5)
    assert hessian == pytest.approx(
        np.einsum("pkn,qkn,kn->pq", features, features, probabilities) - means @ means.T, abs=0.01
    )


def test_refit_without_ridge_matches_logistic_regression():
    base, data, _, firing, labels = fit_rule_base(classes=2)
    peer = sm.Logit(labels, sm.add_constant(firing.T)).fit(disp=False).params
    refitted = refit_weights(base, data, ClassResponse.from_dataset(data), ridge=0)
    assert [rule.weight * (2 * rule.label - 1) for rule in refitted.rules] == pytest.approx(peer[1:], abs=2e-3)
    assert refitted.baseline == pytest.approx((0, peer[0]), abs=2e-3)


def test_fixed_point_sum_of_ten_billion_rows_does_not_overflow():
    response = ClassResponse(BinomialLoss(), 10**10, 1.0, np.array([0.5]), 3, (0, 1), (0.5, 0.5))
    worst = response.to_fixed_point(response.loss.compute_loss(np.ones(1), np.array([-1e9])))
    assert 0 < int(worst[0]) * response.row_count < 2**63 and response.unit >= 2**20
