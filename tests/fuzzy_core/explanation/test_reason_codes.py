import re

import numpy as np
import pandas as pd
import pytest

from fuzzy_core.errors import InputError
from tests.applicants import make_applicants, make_counted_estimator, make_manual_estimator
from tests.awkward import get_fitted_estimator, make_edge_case_table
from tests.by_hand import make_classification_model

NUMBER = r"(-?[\d.]+)"
CLAIMS = {
    rf"{NUMBER}( \(a special code\))?": lambda cell, value, _: cell == float(value),
    rf"{NUMBER} or more": lambda cell, low: cell >= float(low),
    rf"{NUMBER} or less": lambda cell, high: 0 <= cell <= float(high),
    rf"above {NUMBER}": lambda cell, low: cell > float(low),
    rf"below {NUMBER}": lambda cell, high: 0 <= cell < float(high),
    rf"(?:between )?{NUMBER} (?:to|and) {NUMBER}": lambda cell, low, high: float(low) <= cell <= float(high),
    rf"not {NUMBER} \(a special code\)": lambda cell, code: cell != float(code),
    "missing": pd.isna,
    "present": pd.notna,
    "a rare or new value": lambda cell: cell == "boat",
    r"[a-z ]+ \((.*)\)": lambda cell, gloss: is_claim_true(gloss, cell),
}


def is_claim_true(claim, cell):
    for pattern, check in CLAIMS.items():
        if match := re.fullmatch(pattern, claim):
            return check(cell, *match.groups())
    return claim == cell


@pytest.mark.parametrize("kind", ["two", "three", "squared_error", "poisson"])
def test_reasons_ranked_and_true_of_row(kind):
    model, X = make_manual_estimator(kind), make_applicants(1100, seed=1)
    X["age"] += np.arange(len(X)) % 2 * 0.5
    if kind == "two":
        model.decide_by(threshold={"default": 0.2})
    contributions = model.contributions(X).drop(columns="baseline")
    signs = (
        np.sign(contributions.sum(axis=1)) if model.is_regression else np.where(model.predict(X) == "default", -1, 1)
    )
    scores, reasons = contributions.mul(signs, axis=0).to_dict("records"), model.reasons(X, 6)
    assert list(reasons) == [f"reason_{rank}" for rank in range(1, 7)] and reasons.index.equals(X.index)
    top_match_count = 0
    for row, score, sign, texts in zip(X.to_dict("records"), scores, signs, reasons.to_numpy(), strict=True):
        named = [text.split()[0] for text in texts if text]
        leading = sorted((name for name in score if score[name] > 1e-7), key=lambda name: -score[name])
        assert named == [name for name in leading if name in named] and not any(texts[len(named) :])
        top_match_count += named[:1] == leading[:1]
        suffix = f", which {'raises' if sign > 0 else 'lowers'} price" if model.is_regression else ""
        for name, text in zip(named, texts, strict=False):
            assert text.endswith(suffix) and is_claim_true(text.removesuffix(suffix).partition(" is ")[2], row[name]), (
                text
            )
    assert top_match_count > 0.9 * len(X)


def get_reasons(model, **cells):
    row = make_applicants(1).assign(**{"late": 0, "age": 45, "score": 600, "purpose": "car", "grade": "C"} | cells)
    return model.predict(row)[0], model.reasons(row).iloc[0].dropna().tolist()


def test_reasons_rank_common_condition_last():
    rules = ([["late", "is at most", 3]], 0, 9.0), ([["grade", "is", "E"]], 0, 2.0)
    model = make_counted_estimator(make_classification_model(*rules, baseline=(0.08, 0.92)), make_applicants(300))
    assert get_reasons(model, grade="E") == ("default", ["grade is E", "late is 3 or less"])


def test_reasons_follow_threshold_and_unfired_rules():
    rules = ([["age", "is", "high"]], 1, 6.0), ([["late", "is at least", 1]], 0, 2.0)
    model = make_counted_estimator(make_classification_model(*rules, baseline=(0.3, 0.7)), make_applicants(300))
    assert get_reasons(model) == ("repaid", ["late is 0"])
    model.decide_by(threshold={"default": 0.25})
    assert get_reasons(model) == ("default", ["age is not high (50 or less)"])
    assert get_reasons(model, age=51) == ("default", ["age is 52 or less"])
    assert get_reasons(model, age=np.nan) == ("default", ["age is missing"])
    assert get_reasons(model, age=80, late=2) == ("repaid", ["age is high (58 or more)"])
    model.rename_words({"high": "senior"})
    assert get_reasons(model) == ("default", ["age is not senior (50 or less)"])
    assert model.reasons(make_applicants(1).assign(age=80), 1, "vi").iloc[0, 0] == "age senior (58 trở lên)"


def test_reasons_skip_blocked_condition():
    rules = ([["late", "is at least", 2], ["purpose", "is", "business"]], 0, 5.0), ([["grade", "is", "E"]], 0, 99.0)
    model = make_counted_estimator(make_classification_model(*rules), make_applicants(300))
    assert model.contributions(make_applicants(1).assign(late=3, purpose="car"), "default")["late"].item() > 0
    assert get_reasons(model, grade="E", late=3) == ("default", ["grade is E"])
    assert set(get_reasons(model, grade="E", late=3, purpose="business")[1]) == {
        "grade is E",
        "late is 2 or more",
        "purpose is business",
    }


def test_reasons_negated_word_and_special_code():
    rules = ([["age", "is not", "medium"]], 0, 5.0), ([["score", "is", -7]], 0, 30.0)
    model = make_counted_estimator(make_classification_model(*rules, baseline=(0.3, 0.7)), make_applicants(300))
    assert get_reasons(model, age=20) == ("default", ["age is not medium (30 or less, or 50 or more)"])
    assert get_reasons(model, age=40, score=-7) == ("default", ["score is -7 (a special code)"])
    assert get_reasons(model, age=40)[1][1:] == ["score is not -7 (a special code)"]


def test_reasons_ties_keep_column_order():
    X = make_applicants(300).assign(late=np.arange(300) % 2, age=np.arange(300) % 2 * 40 + 20)
    model = make_counted_estimator(
        make_classification_model(([["age", "is", "high"], ["late", "is at least", 1]], 0, 99.0)), X
    )
    assert get_reasons(model, late=1, age=60) == ("default", ["late is 1 or more", "age is high (58 or more)"])


def test_reasons_empty_rule_base():
    model = make_counted_estimator(make_classification_model(), make_applicants(30))
    assert model.reasons(make_applicants(3)).isna().all(axis=None)
    assert list(model.contributions(make_applicants(3))) == ["baseline"]


@pytest.mark.parametrize("count", [-1, 1.5, True, 101])
def test_reasons_reject_invalid_count(count):
    with pytest.raises(InputError, match="reasons must be a whole number"):
        get_fitted_estimator("hedge").reasons(make_edge_case_table(2)[0], count)
