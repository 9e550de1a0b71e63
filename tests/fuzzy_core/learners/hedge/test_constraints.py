"""Monotone directions, pinned rules, own words and retraining."""

import numpy as np
import pandas as pd
import pytest

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.errors import InputError
from tests.samples import make_fast_estimator


def make_wavy_loans(seed, row_count=900):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"debt": rng.uniform(0, 10, row_count), "age": rng.uniform(18, 80, row_count)})
    X["job"] = rng.choice([*"xyz"], row_count)
    risk = 0.3 * X["debt"] + 2 * np.sin(X["debt"]) - X["age"] / 30 + (X["job"] == "x")
    return X, np.where(rng.logistic(size=row_count) < risk, "bad", "good")


def find_lowest_step(predict, X):
    """Return the least change in `predict` as debt rises in small steps."""
    sweeps = X[:40].merge(pd.DataFrame({"step": np.linspace(-5, 15, 81)}), how="cross")
    return np.diff(predict(sweeps.assign(debt=sweeps["step"]).drop(columns="step")).reshape(40, 81)).min()


@pytest.mark.parametrize("seed", range(3))
def test_monotone_holds_in_every_model_of_the_front(seed):
    X, y = make_wavy_loans(seed)
    fitted = make_fast_estimator("hedge").fit(X, y)
    assert find_lowest_step(lambda rows: fitted.predict_proba(rows)[:, 0], X) < -0.01
    fitted = make_fast_estimator("hedge", monotone={"debt": "bad"}).fit(X, y)
    assert "debt" in fitted.model_.used_columns
    for point in fitted.front_:
        fitted.adopt(point.model)
        assert find_lowest_step(lambda rows: fitted.predict_proba(rows)[:, 0], X) > -1e-12


@pytest.mark.parametrize("loss", ["squared_error", "quantile"])
def test_monotone_holds_for_a_number(loss):
    X, _ = make_wavy_loans(0, 2000)
    y = X["debt"] * (0.3 + (X["job"] == "x")) + 2 * np.sin(X["debt"]) + np.random.default_rng(0).normal(size=2000)
    fitted = HedgeRuleRegressor(loss=loss, monotone={"debt": "higher"}, generations=1).fit(X, y)
    assert fitted.score(X, y) > 0.6 and find_lowest_step(fitted.predict, X) > -1e-9


def test_monotone_holds_for_ordered_categories():
    rng = np.random.default_rng(0)
    levels, indices = ["prime", "good", "fair", "poor", "bad"], rng.integers(5, size=4000)
    X, y = (
        pd.DataFrame({"grade": np.array(levels)[indices]}),
        rng.random(4000) < np.take([0.1, 0.3, 0.1, 0.5, 0.8], indices),
    )
    fits = (
        make_fast_estimator("hedge", ordered={"grade": levels}, monotone=m).fit(X, y) for m in (None, {"grade": True})
    )
    free, constrained = (np.diff(fitted.predict_proba(pd.DataFrame({"grade": levels}))[:, 1]) for fitted in fits)
    assert free.min() < -0.1 and constrained.min() >= 0 and constrained.sum() > 0.5


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (["age", "is at least", "high"], "age is high"),
        (["age", "is at least", "low"], "age is not very low"),
        (["age", "is", "medium"], "age is medium"),
        (["age", "is", "highest"], "age is extremely high"),
        (["age", "is at least", 65], "age is 65 or more"),
    ],
)
def test_pinned_rule_stays_even_against_the_data(condition, expected):
    pinned = [{"if": [condition, ["job", "is", ["y", "z"]]], "then": "bad"}]
    rules = make_fast_estimator("hedge", pinned=pinned, max_rules=4).fit(*make_wavy_loans(0)).rules_table()
    (rule,) = rules[rules["pinned"]].to_dict("records")
    assert 1 < len(rules) <= 4 and rule["then"] == "bad" and rule["weight"] >= 0.1
    assert rule["if"].startswith(expected) and rule["if"].endswith("job is y or z")


def test_own_words_are_the_only_ones_and_do_not_move():
    rng = np.random.default_rng(0)
    sodium = rng.normal(137, 6, 3000).round(1)
    is_ill = rng.random(3000) < 0.1 + 0.6 * (sodium < 131) + 0.6 * (sodium > 146)
    words = {"sodium": {"low": [135, 130], "normal": [130, 135, 145, 150], "high": [145, 150]}}
    base = HedgeRuleClassifier(words=words).fit(pd.DataFrame({"sodium": sodium}), is_ill).model_.predictor
    corners = {word.name: word.falls or word.rises for word in base.words["sodium"]}
    assert corners == {"low": (130, 135), "normal": (145, 150), "high": (145, 150)}
    assert [(rule.conditions[0].word, rule.label) for rule in base.rules] == [("low", 1), ("high", 1)]


def list_meanings(fitted):
    base = fitted.model_.predictor
    return {
        frozenset((c.column, base.get_word(c).get_corners(), base.get_word(c).categories) for c in rule.conditions)
        for rule in base.rules
    }


def test_retraining_keeps_the_words_and_takes_up_only_a_real_change(tmp_path):
    first = HedgeRuleClassifier(monotone={"age": "good"}).fit(*make_wavy_loans(0, 5000))
    first.save(tmp_path / "model.json")
    X, y = make_wavy_loans(1, 5000)
    second = HedgeRuleClassifier(start_from=tmp_path / "model.json", random_state=5).fit(X, y)
    assert len(list_meanings(first) & list_meanings(second)) >= 0.7 * max(first.n_rules_, second.n_rules_)
    assert second.model_.settings["monotone"] == {"age": "good"} and second.model_.settings["start_from"] is None

    is_changed = (X["job"] == "z") & (X["age"] < 30)
    third = HedgeRuleClassifier(start_from=tmp_path).fit(X, np.where(is_changed, "bad", y))
    before, after = (fitted.predict_proba(X[is_changed])[:, 0].mean() for fitted in (second, third))
    assert after > max(before + 0.1, 0.8)
    assert len(list_meanings(first) & list_meanings(third)) >= 0.4 * first.n_rules_


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"monotone": {"dept": "bad"}}, "Did you mean 'debt'"),
        ({"monotone": {"debt": "increasing"}}, "The classes are"),
        ({"monotone": {"job": "bad"}}, "no order"),
        ({"additive_columns": ["dept"]}, "additive_columns .* Did you mean 'debt'"),
        ({"pinned": [{"if": [["agee", "is", "high"]], "then": "bad"}]}, "rule 1 .* Did you mean 'age'"),
        ({"pinned": [{"if": [["debt", "is", "lowest"]], "then": "bad"}], "monotone": {"debt": "bad"}}, "goes against"),
        ({"words": {"debt": {"low": [1, 3]}}}, "would hold above"),
        ({"start_from": "nowhere.json"}, "Cannot read"),
        ({"max_rules": 0}, "max_rules"),
        ({"false_discovery_rate": 0}, "false_discovery_rate"),
    ],
)
def test_invalid_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        make_fast_estimator("hedge", **settings).fit(*make_wavy_loans(0))


def test_edit_refits_the_baseline_even_if_every_weight_is_set(tmp_path):
    X, y = make_wavy_loans(0)
    (tmp_path / "rules.yaml").write_text("rules:\n  - if: [[debt, is at least, 8]]\n    then: bad\n    weight: 1.5\n")
    edited = make_fast_estimator("hedge").fit(X, y).edit_rules(tmp_path / "rules.yaml", X, y)
    assert edited.rules_table()["weight"].tolist() == [1.5]
    assert edited.predict_proba(X)[:, 0].mean() == pytest.approx(np.mean(y == "bad"), abs=0.002)


def test_start_from_rejects_another_learners_model(tmp_path):
    X, y = make_wavy_loans(0)
    make_fast_estimator("chi").fit(X, y).save(tmp_path / "model.json")
    with pytest.raises(InputError, match="this one is chi's"):
        make_fast_estimator("hedge", start_from=tmp_path).fit(X, y)
