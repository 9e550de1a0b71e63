import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from fuzzy_core import ESTIMATORS
from fuzzy_core.model.rule_base import RuleBase
from tests.awkward import (
    BAD_LABEL,
    GOOD_LABEL,
    HOUSING_COLUMN,
    INCOME_COLUMN,
    apply_rules_file,
    get_fitted_estimator,
    make_edge_case_table,
    make_minimal_estimator,
)

ONE_RULE = "rules: [{if: [[debt, is at least, very high], [flag, is, 'true']], then: bad's, weight: 3}]"


@pytest.mark.parametrize("learner", ESTIMATORS)
def test_explanation_parts_sum_to_probabilities(learner):
    model, (X, _) = get_fitted_estimator(learner), make_edge_case_table(60, seed=1)
    base, explanations = model.model_.predictor, model.explain(X)
    inference = base.inference if isinstance(base, RuleBase) else base
    assert [explanation.prediction for explanation in explanations] == model.predict(X).tolist()
    assert sum(explanation.covered for explanation in explanations) > 40
    for explanation, expected in zip(explanations, model.predict_proba(X), strict=True):
        for rule in explanation.rules:
            degrees = [evidence.degree for evidence in rule.evidence]
            assert rule.firing == pytest.approx(min(degrees) if inference.conjunction == "min" else np.prod(degrees))
            assert not rule.adds or sum(rule.adds.values()) == pytest.approx(rule.firing * rule.weight, rel=1e-3)
        parts = [*explanation.rules, *explanation.columns]
        scores = np.array([explanation.starts[c] + sum(part.adds.get(c, 0) for part in parts) for c in model.classes_])
        assert list(explanation.scores.values()) == pytest.approx(scores)
        if explanation.covered:
            is_share = getattr(inference, "link", "") == "share"
            assert expected == pytest.approx(
                scores / scores.sum() if is_share else softmax(inference.sharpness * scores)
            )
    assert str(explanations).count("The decision is") == 10 and "50 more rows" in str(explanations)
    assert "Quyết định là" in model.explain(X[:1], "vi")._repr_html_()
    assert json.loads(json.dumps(explanations[0].to_dict(), allow_nan=False))["prediction"] in (BAD_LABEL, GOOD_LABEL)


def substitute_values(X, row, column, values):
    return X.iloc[[row] * len(values)].assign(**{column: values})


@pytest.mark.parametrize("learner", ESTIMATORS)
def test_counterfactuals_flip_and_are_minimal(learner):
    model = get_fitted_estimator(learner).decide_by(threshold={BAD_LABEL: 0.35})
    (X, _), (train, _) = make_edge_case_table(8, seed=2), make_edge_case_table(800)
    sweeps = {
        INCOME_COLUMN: np.linspace(train[INCOME_COLUMN].min(), train[INCOME_COLUMN].max(), 1500),
        "debt": np.arange(11),
    }
    change_count = 0
    for row, explanation in enumerate(model.explain(X)):
        assert [change.size for change in explanation.changes] == sorted(change.size for change in explanation.changes)
        changes = {change.column: change for change in explanation.changes}
        for column, change in changes.items():
            value = pd.Timestamp(change.new) if column == "select" else change.value
            assert (
                model.predict(substitute_values(X, row, column, [value]))[0]
                == change.prediction
                != explanation.prediction
            )
            change_count += 1
        for column, values in sweeps.items():
            flips = model.predict(substitute_values(X, row, column, values)) != explanation.prediction
            gaps = np.abs(values - X[column][row])[flips]
            if len(gaps) and not np.isnan(gaps).any():
                assert abs(changes[column].value - X[column][row]) <= 1.02 * gaps.min() + 0.02
        assert "debt" not in changes or changes["debt"].value % 1 == 0
    assert change_count


def test_explanation_text_has_row_values(tmp_path):
    model = apply_rules_file(tmp_path, ONE_RULE)
    row = make_edge_case_table(1)[0].assign(debt=40, flag=True)
    # Whatever the fitted baseline is, the rule alone decides.
    risks = model.predict_proba(pd.concat([row, row.assign(flag=False)]))[:, list(model.classes_).index(BAD_LABEL)]
    text = str(model.decide_by(threshold={BAD_LABEL: risks.mean()}).explain(row))
    assert "Rule 1 multiplies the odds of bad's by 20.1." in text
    assert "debt is 40, so “very high” holds fully." in text
    assert "Note: debt is 40, outside the range seen in training." in text
    assert "flag from true to false gives good." in text


def test_explanation_uncovered_row(tmp_path):
    (tmp_path / "rules.yaml").write_text(ONE_RULE)
    model = get_fitted_estimator("ifrg").edit_rules(tmp_path / "rules.yaml", *make_edge_case_table(800))
    (explanation,) = model.explain(make_edge_case_table(1)[0].assign(debt=0, flag=False))
    assert (
        not explanation.covered
        and not explanation.rules
        and not explanation.changes
        and explanation.prediction == GOOD_LABEL
    )
    assert (
        "No rule fires" in str(explanation)
        and "No change of one column" in str(explanation)
        and "IF" not in str(explanation)
    )


def test_explanation_unseen_category():
    (explanation,) = get_fitted_estimator("hedge").explain(
        make_edge_case_table(1)[0].assign(**{HOUSING_COLUMN: "houseboat"})
    )
    assert explanation.oddities[HOUSING_COLUMN] == "unseen" and "is houseboat, which was rare or unseen" in str(
        explanation
    )


def test_explanation_empty_rule_base(tmp_path):
    explanations = apply_rules_file(tmp_path, "rules: []").explain(make_edge_case_table(3)[0])
    assert [explanation.covered for explanation in explanations] == [True] * 3 and "an ordinary one" in str(
        explanations
    )


def test_explanation_multiclass_array():
    X = np.random.default_rng(0).random((400, 2))
    (explanation,) = make_minimal_estimator("hedge").fit(X, (X[:, 0] * 7).astype(int)).explain([[0.02, 0.5]])
    assert (explanation.prediction, explanation.changes[0].column, explanation.changes[0].prediction) == (0, "x0", 1)
    assert "The decision is class = 0" in str(explanation)
