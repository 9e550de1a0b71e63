import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.rule_base import Rule
from tests.fuzzy_core.model.scorecards import EXPECTED_COVERED, POINT, ROWS, make_scorecard, make_table, make_targets

X, SCORES = make_table()


def compute_raw_scores(model, rows):
    return model.scorer.compute_raw_scores(model.encode_batch(pa.table(rows)))


@pytest.mark.parametrize("task", ["binary", "multiclass", "poisson"])
def test_unknown_value_scores_as_column_mean(task):
    """The expected score is the mean over the training rows, with the other columns held at the first row's values."""
    estimator = HedgeRuleRegressor(loss="poisson") if task == "poisson" else HedgeRuleClassifier()
    model = estimator.set_params(generations=0).fit(X, make_targets(SCORES)[task]).model_
    assert model.used_columns == list(X)
    for name, value in (("age", None), ("home", None), ("home", "boat")):
        background = X.iloc[[0] * len(X)].assign(**{name: X[name].to_numpy()})
        expected = compute_raw_scores(model, background).mean(axis=1)
        assert compute_raw_scores(model, X[:1].assign(**{name: value}))[:, 0] == pytest.approx(expected, abs=1e-5)


def test_find_unknown_values_marks_cells():
    estimator = HedgeRuleClassifier().adopt(make_scorecard())
    marks = estimator.find_unknown_values(ROWS)
    assert {name: np.flatnonzero(marks[name]).tolist() for name in marks} == {"age": [6], "home": [7, 8]}
    assert estimator.model_.classify_batch(ROWS).covered.tolist() == EXPECTED_COVERED


def test_predict_warns_of_unknown_blanks(caplog):
    estimator = HedgeRuleClassifier().adopt(make_scorecard())
    estimator.predict(ROWS[:6])
    assert "blank" not in caplog.text
    estimator.predict(ROWS)
    assert "Column 'age' has 1 blank cell(s), but had none in training" in caplog.text


def test_contributions_unknown_value_is_zero():
    estimator = HedgeRuleClassifier().adopt(make_scorecard())
    contributions = estimator.contributions(ROWS)
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(estimator.decision_function(ROWS))
    assert [contributions["age"][6], *contributions["home"][7:]] == pytest.approx([0, 0, 0], abs=1e-12)


def test_model_without_neutral_unknowns_scores_as_reference():
    model = make_scorecard()
    scores = replace(model, predictor=replace(model.predictor, neutral_unknowns=False)).classify_batch(ROWS)
    assert scores.covered.all() and (scores.probabilities[6:] == scores.probabilities[0]).all()


def test_blanks_and_pooled_categories_seen_in_training_are_known():
    model = make_scorecard()
    scores = replace(model, columns=tuple(replace(c, blanks=True, pooled=True) for c in model.columns)).classify_batch(
        ROWS
    )
    assert scores.covered.all() and (scores.probabilities[6:] == scores.probabilities[0]).all()


def test_user_rule_for_blanks_takes_precedence():
    model = make_scorecard()
    rule = Rule((Condition("age", "is missing"),), 0, 20 * POINT, means=(0.0,))
    model = replace(model, predictor=replace(model.predictor, rules=(*model.predictor.rules, rule)))
    scores = model.classify_batch(ROWS)
    assert scores.covered[6] and scores.probabilities[6] == pytest.approx([1 / 26, 25 / 26])
