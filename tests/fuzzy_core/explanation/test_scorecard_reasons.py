"""Reasons and explanations of scorecards."""

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from tests.fuzzy_core.model.scorecards import HIGH, RENT, make_scorecard, make_table, make_targets

CODES = {"age": {"code": "A1", "text": "Short history"}, "home": {"code": 7, "text": "It's rented"}}


def create_estimator(model=None, **settings):
    return HedgeRuleClassifier().adopt(model or make_scorecard(**settings)).decide_by(threshold={"bad": 0.03})


def get_reasons(estimator, age, home):
    row = pa.table({"age": pa.array([age], pa.float64()), "home": [home]})
    return estimator.predict(row)[0], estimator.reasons(row).iloc[0].dropna().tolist()


def test_reasons_name_line_of_row():
    estimator = create_estimator()
    assert get_reasons(estimator, 20, "own") == ("bad", ["age is low (under 30)"])
    assert get_reasons(estimator, 30, "rent") == ("bad", ["home is rent", "age is medium (30 to under 50)"])
    assert get_reasons(estimator, None, "rent") == ("bad", ["home is rent"])


def test_reasons_skip_best_word_despite_interaction():
    model = make_scorecard()
    rules = [replace(r, label=0, weight=3.0) if r.conditions == (HIGH, RENT) else r for r in model.predictor.rules]
    estimator = create_estimator(replace(model, predictor=replace(model.predictor, rules=tuple(rules))))
    assert estimator.contributions(pa.table({"age": [70], "home": ["rent"]}), "bad")["age"].item() > 0.5
    assert get_reasons(estimator, 70, "rent") == ("bad", ["home is rent"])


def test_reasons_skip_word_better_than_mean():
    model = make_scorecard()
    age, home = model.predictor.main_effects
    lines = tuple(replace(line, share=share) for line, share in zip(age.lines, (0.2, 0.5, 0.3), strict=True))
    estimator = create_estimator(
        replace(model, predictor=replace(model.predictor, main_effects=(replace(age, lines=lines), home)))
    )
    assert get_reasons(estimator, 30, "rent") == ("bad", ["home is rent"])


def test_reason_codes_apply_to_adverse_decisions_only():
    estimator = create_estimator(reason_codes=CODES)
    assert get_reasons(estimator, 30, "rent") == ("bad", ["7: It's rented", "A1: Short history"])
    assert get_reasons(estimator, 40, "own") == ("good", ["home is own", "age is medium (30 to under 50)"])
    shared = create_estimator(reason_codes=CODES | {"age": {"code": "7", "text": "Short history"}})
    assert get_reasons(shared, 30, "rent") == ("bad", ["7: It's rented"])


@pytest.fixture(scope="module", params=["binary", "multiclass", "poisson"])
def fitted_scorecard(request):
    X, scores = make_table()
    y = make_targets(scores + 2 * (X.age > 60) * (X.home == "own"))[request.param]
    estimator = HedgeRuleRegressor(loss="poisson") if request.param == "poisson" else HedgeRuleClassifier()
    return estimator.set_params(generations=0).fit(X, y), X[:600]


@pytest.mark.parametrize("codes", [None, CODES | {"debt": {"code": "A1", "text": "High debt"}}])
def test_sql_reasons_match_python(fitted_scorecard, in_database, codes):
    estimator, X = fitted_scorecard
    model = replace(estimator.model_, settings=estimator.model_.settings | {"reason_codes": codes})
    expected = type(estimator)().adopt(model).reasons(X, 2)
    scored = in_database(model, pa.Table.from_pandas(X), reasons=2)
    assert scored[list(expected)].fillna("").to_numpy().tolist() == expected.fillna("").to_numpy().tolist()
    assert expected["reason_2"].notna().any()


def test_declined_rows_get_no_reason_from_best_word():
    X, scores = make_table()
    y = make_targets(scores + 4 * (X.age > 65) * (X.home == "own"))["binary"]
    estimator = HedgeRuleClassifier(generations=0).fit(X, y)
    declined = X[estimator.predict(X) == "bad"]
    reasons, card = set(estimator.reasons(declined).to_numpy().ravel()), estimator.get_scorecard()
    for line in card.loc[card.groupby("column")["effect"].idxmax()].itertuples():
        assert not any(text and f"{text} (".startswith(f"{line.column} is {line.word} (") for text in reasons)
    assert len(reasons) > 3


def test_explain_skips_immutable_columns():
    row = pa.table({"age": [22], "home": ["own"]})
    assert [change.column for change in create_estimator().explain(row)[0].changes] == ["age"]
    (explanation,) = create_estimator(immutable_columns=["age"]).explain(row)
    assert explanation.changes == [] and "not considered: age." in str(explanation)


def test_explanation_tabulates_main_effects():
    estimator = create_estimator()
    text = " ".join(str(estimator.explain(pa.table({"age": [25], "home": ["rent"]}))).split())
    assert f"age 25 low (75%) \N{MULTIPLICATION SIGN} {2 ** (0.75 * 25.2 / 20):.3f}" in text
    assert "Rule 5 " in text and "Rule 1 " not in text
    assert "holds to its average" in " ".join(
        str(estimator.explain(pa.table({"age": [np.nan], "home": ["own"]}))).split()
    )
