from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from tests.applicants import make_applicants, make_counted_estimator, make_manual_estimator
from tests.awkward import (
    BAD_LABEL,
    GOOD_LABEL,
    RULE_BASE_LEARNERS,
    apply_rules_file,
    get_fitted_estimator,
    make_edge_case_table,
    make_minimal_estimator,
)
from tests.by_hand import make_classification_model

KINDS = ("two", "three", "squared_error", "poisson")
RELEASED = Path(__file__).parents[1] / "model/released"


def compute_raw_scores(model, X):
    """Return the score that the contributions sum to; with three classes, that of class 1."""
    if model.is_regression:
        return np.log(model.predict(X)) if model.model_.regression_target.is_logarithmic else model.predict(X)
    scores = model.decision_function(X)
    return scores if scores.ndim == 1 else scores[:, 1]


def compute_exact_shapley(model, row, background, weights):
    cache = {}

    def get_value(coalition):
        if (key := frozenset(coalition)) not in cache:
            cache[key] = np.average(compute_raw_scores(model, background.assign(**row[list(key)])), weights=weights)
        return cache[key]

    orders = list(permutations(background.columns))
    gains = [{name: get_value(o[: i + 1]) - get_value(o[:i]) for i, name in enumerate(o)} for o in orders]
    return {**pd.DataFrame(gains).mean(), "baseline": get_value(())}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.integration
def test_contributions_match_shapley_definition(kind):
    weights = np.arange(300) % 4 + 1
    model, X = make_manual_estimator(kind, weights), make_applicants(3, seed=5)
    actual = model.contributions(X, "fair" if kind == "three" else None)
    scale = 10_000 if kind == "squared_error" else 1
    for index, row in X.iterrows():
        expected = compute_exact_shapley(model, row, make_applicants(300), weights)
        assert dict(actual.loc[index]) == pytest.approx(expected, abs=1e-5 * scale)
    assert actual.sum(axis=1).to_numpy() == pytest.approx(compute_raw_scores(model, X), rel=1e-12)


def test_contributions_multiclass_sum_to_predicted_score():
    model, X = make_manual_estimator("three"), make_applicants(2500, seed=1)
    assert model.contributions(X).sum(axis=1).to_numpy() == pytest.approx(model.decision_function(X).max(axis=1))


@pytest.mark.parametrize("decision", [{}, {"threshold": {BAD_LABEL: 0.2}}, {"costs": {BAD_LABEL: {GOOD_LABEL: 5}}}])
def test_contributions_centered_on_training_data(decision):
    model, (X, _) = get_fitted_estimator("hedge").decide_by(**decision), make_edge_case_table(800)
    contributions = model.contributions(X)
    assert list(contributions) == [*model.model_.used_columns, "baseline"]
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(model.decision_function(X))
    assert contributions.drop(columns="baseline").mean().abs().max() < 1e-5
    pd.testing.assert_frame_equal(model.contributions(X, BAD_LABEL), -contributions)
    assert model.contributions(X[:0]).shape == (0, contributions.shape[1])


def test_contributions_after_edit_use_new_means(tmp_path):
    model, (X, _) = (
        apply_rules_file(tmp_path, "rules: [{if: [[flag, is, 'true']], then: good, weight: 2}]"),
        make_edge_case_table(800),
    )
    assert model.contributions(X)["flag"].to_numpy() == pytest.approx(2 * (X["flag"] - X["flag"].mean()))


def test_contributions_long_rule_and_baseline_column():
    names = ["baseline", *"abcdefghijk"]
    X = pd.DataFrame(np.random.default_rng(0).random((200, len(names))), columns=names)
    premise = [[name, "is at least", [0, 0.3]] for name in names]
    model = make_counted_estimator(
        make_classification_model((premise, 1, 9), columns=tuple(Column(name, "number", 0, 1) for name in names)), X
    )
    contributions = model.contributions(X)
    assert len(model.model_.predictor.rules[0].means) < 40
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(model.decision_function(X))
    assert contributions["baseline_"].to_numpy() == pytest.approx(model.decision_function(X).mean(), abs=1e-5)


def test_contributions_format_1_use_zero_reference(tmp_path):
    model = load(RELEASED / "1-hedge.json").decide_by()
    X = pd.DataFrame({"size": [-1, 0.3], "amount": [2, None], "noise": [3, 8], "flag": [0, 1], "colour": "red"})
    contributions, prior = model.contributions(X, model.classes_[1]), model.model_.predictor.prior
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(model.decision_function(X)[:, 1])
    assert contributions["baseline"].to_numpy() == pytest.approx(np.log(prior[1]) - np.log(prior) @ prior)
    with pytest.raises(InputError, match="earlier release"):
        model.reasons(X)
    before = model.predict_proba(X)
    model.save_rules(tmp_path / "rules.yaml")
    model.edit_rules(tmp_path / "rules.yaml", pd.concat([X] * 3), np.resize(model.classes_, 6), refit=False)
    assert (model.predict_proba(X) == before).all() and model.reasons(X)["reason_1"].notna().any()


@pytest.mark.parametrize("learner", ["chi", "neighborhood", "sgerd"])
def test_contributions_reject_non_additive_model(learner):
    model = make_minimal_estimator(learner, class_weight="balanced").fit(*make_edge_case_table(200))
    with pytest.raises(InputError, match="effects add up"):
        model.contributions(make_edge_case_table(5)[0])


@pytest.mark.parametrize("learner", ESTIMATORS)
def test_decision_function_matches_predictions(learner):
    X, _ = make_edge_case_table(200, seed=1)
    for decision in ({}, {"threshold": {BAD_LABEL: 0.2}}, {"threshold": 0.0}, {"costs": {BAD_LABEL: {GOOD_LABEL: 5}}}):
        model = get_fitted_estimator(learner).decide_by(**decision)
        assert (model.classes_[(model.decision_function(X) > 0).astype(int)] == model.predict(X)).all()
    model.decide_by(costs={BAD_LABEL: {GOOD_LABEL: 5}})
    assert 1 / (1 + np.exp(-model.decision_function(X)) / 5) == pytest.approx(model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("decision", [{}, {"threshold": {"bad": 0.2}}, {"costs": {"bad": {"good": 6}}}])
def test_decision_function_multiclass_argmax(decision):
    model, X = make_manual_estimator("three"), make_applicants(300, seed=1)
    default_labels = model.predict(X)
    decided = model.decide_by(**decision).predict(X)
    assert (model.classes_[model.decision_function(X).argmax(axis=1)] == decided).all()
    assert (decided != default_labels).any() == bool(decision)


@pytest.mark.parametrize("learner", RULE_BASE_LEARNERS)
def test_rule_firing_matches_table_order(learner):
    model, (X, _) = get_fitted_estimator(learner), make_edge_case_table(5, seed=3)
    firing = pd.DataFrame(model.rule_firing(X), columns=model.rules_table().index)
    fired = [{rule.number: rule.firing for rule in explanation.rules} for explanation in model.explain(X)]
    assert [dict(row[row > 0]) for _, row in firing.iterrows()] == fired


@pytest.mark.parametrize("learner", ESTIMATORS)
def test_feature_importances_find_informative_column(learner):
    X = np.random.default_rng(0).random((400, 3))
    importances = make_minimal_estimator(learner).fit(X, X[:, 1] > 0.7).feature_importances_
    assert importances.argmax() == 1 and importances.min() >= 0 and importances.sum() == pytest.approx(1)
    assert load(RELEASED / f"1-{learner}.json").feature_importances_.sum() == pytest.approx(1)
    assert not hasattr(make_minimal_estimator(learner), "feature_importances_")
