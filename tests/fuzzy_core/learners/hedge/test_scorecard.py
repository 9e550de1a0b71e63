"""What every learned scorecard must be, on tables of many shapes."""

import re

import numpy as np
import pandas as pd
import pytest

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES
from fuzzy_core.fuzzy_sets.membership import compile_conditions
from tests.scorecards import make_loans


def get_effect(fitted, column):
    base = fitted.model_.predictor
    effect = next(effect for effect in base.main_effects if effect.column == column)
    return effect, base.get_line_effects(effect)[:, 0]


def compute_degrees(fitted, conditions, X):
    base, (name,) = fitted.model_.predictor, {condition.column for condition in conditions}
    columns = [column for column in fitted.model_.columns if column.name == name]
    return compile_conditions(conditions, columns, base.words, base.curve).compute_degrees(X[[name]].to_numpy(float).T)


def test_main_effect_words_are_an_ordered_partition_on_round_numbers(loans):
    X, _, fitted = loans
    effect, _ = get_effect(fitted, "income")
    conditions = [line.condition for line in effect.lines]
    ranks = [list(WORD_NAMES.values()).index(condition.word) for condition in conditions]
    assert len(ranks) > 2 and ranks == sorted(set(ranks))
    assert compute_degrees(fitted, conditions, X).sum(axis=0) == pytest.approx(1)
    corners = [corner for word in fitted.model_.predictor.words["income"] for corner in word.rises or ()]
    assert all(float(f"{corner:.3g}") == corner for corner in corners)


def test_main_effect_lines_count_each_row_once_with_the_commonest_as_reference(loans):
    X, y, fitted = loans
    base = fitted.model_.predictor
    assert len({effect.column for effect in base.main_effects}) == len(base.main_effects) >= 5
    for effect in base.main_effects:
        cases = np.array([line.cases for line in effect.lines])
        assert cases.sum() == len(X) and cases.argmax() == effect.reference
        assert cases @ [line.rates[1] for line in effect.lines] == pytest.approx(y.sum(), abs=0.1)
        assert not base.get_line_effects(effect)[effect.reference].any()


def test_main_effect_recovers_groups_counts_and_missing_values(loans):
    X, _, fitted = loans
    purpose, effects = get_effect(fitted, "purpose")
    risky = [set(fitted.model_.predictor.get_word(line.condition).categories) for line in purpose.lines]
    assert set().union(*(group for group, e in zip(risky, effects, strict=True) if e > 0.7)) == {"study", "business"}
    late, effects = get_effect(fitted, "late")
    assert effects[-1] == pytest.approx(1.8, abs=0.4)
    assert all(fitted.model_.predictor.get_word(line.condition).numeric for line in late.lines)
    missing = get_effect(fitted, "usage")[0].lines[-1]
    assert (missing.condition.relation, missing.cases) == ("is missing", X["usage"].isna().sum())


def test_interactions_use_the_slopes_between_the_main_effects_words(loans):
    base = loans[2].model_.predictor
    slopes = {
        effect.column: {base.get_word(line.condition).rises for line in effect.lines if line.condition.word}
        for effect in base.main_effects
    }
    joint = [rule for rule in base.rules if rule.kind != "main_effect"]
    assert any({"age", "usage"} <= {condition.column for condition in rule.conditions} for rule in joint)
    for condition in (c for rule in joint for c in rule.conditions if c.word and c.column in slopes):
        word = base.get_effective_word(condition)
        assert {word.rises, word.falls} <= {None, *slopes[condition.column]}


@pytest.mark.parametrize(
    ("row_count", "class_count", "is_weighted"), [(900, 4, False), (4000, 2, True), (9000, 3, False)]
)
def test_every_model_of_the_front_reads_true(row_count, class_count, is_weighted):
    X, y = make_loans(row_count, row_count, class_count)
    weights = np.random.default_rng(0).lognormal(0, 0.5, row_count) if is_weighted else np.ones(row_count)
    fitted = HedgeRuleClassifier(generations=1).fit(X, y, weights)
    assert fitted.n_rules_
    for point in fitted.front_:
        base, firing = point.model.predictor, fitted.adopt(point.model).rule_firing(X)
        for rule, degrees in zip(base.rules, np.asarray(firing).T, strict=True):
            if rule.kind == "interaction":
                assert np.sum(degrees >= 0.5) <= rule.cases <= row_count / 2
                assert (rule.rate - np.average(y == rule.label, weights=weights)) * rule.weight > 0
        for effect in base.main_effects:
            shares = np.array([line.share for line in effect.lines])
            rates = np.array([line.rates or base.prior for line in effect.lines]) - base.prior
            assert shares @ (base.get_line_effects(effect) * rates[:, -base.output_count :]).sum(axis=1) >= 0


def test_main_effect_of_a_suppressor_is_left_out():
    rng = np.random.default_rng(0)
    size = rng.normal(size=4000)
    rooms = size + rng.normal(0, 0.5, 4000)
    y = 2 * size - rooms + rng.normal(0, 0.3, 4000)
    fitted = HedgeRuleRegressor(max_conditions=1).fit(pd.DataFrame({"size": size, "rooms": rooms}), y)
    assert np.corrcoef(rooms, y)[0, 1] > 0.5
    effects = {
        effect.column: fitted.model_.predictor.get_line_effects(effect)
        for effect in fitted.model_.predictor.main_effects
    }
    assert effects["size"][-1] > effects["size"][0]
    assert "rooms" not in effects or effects["rooms"][-1] >= effects["rooms"][0]


def test_main_effect_turns_only_with_evidence():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(-2, 2, (3000, 2)), columns=["rising", "valley"])
    y = np.tanh(2 * X["rising"]) + X["valley"] ** 2 / 2 + rng.normal(size=3000)
    fitted = HedgeRuleRegressor(max_conditions=1).fit(X, y)
    signs = [np.sign(steps[steps != 0]) for steps in (np.diff(get_effect(fitted, name)[1]) for name in X)]
    assert [np.count_nonzero(np.diff(each)) for each in signs] == [0, 1]


@pytest.mark.parametrize("limits", [{"max_lines": 12}, {"max_lines": 25}, {"max_rules": 4}, {"max_rules": 9}])
@pytest.mark.parametrize("class_count", [2, 3])
def test_fit_stays_within_limits_on_size(limits, class_count):
    fitted = HedgeRuleClassifier(generations=1, **limits).fit(*make_loans(5000, 1, class_count))
    ((name, limit),) = limits.items()
    assert limit / 2 <= (fitted.n_lines_ if name == "max_lines" else fitted.n_rules_) <= limit


def test_max_conditions_and_additive_columns_limit_interactions(loans):
    X, y, _ = loans
    pure = HedgeRuleClassifier(max_conditions=1, generations=0).fit(X, y).model_.predictor
    assert {rule.kind for rule in pure.rules} == {"main_effect"}
    base = HedgeRuleClassifier(additive_columns=["age"], generations=0).fit(X, y).model_.predictor
    assert {rule.kind for rule in base.rules if "age" in {c.column for c in rule.conditions}} == {"main_effect"}


def test_pair_table_recovers_a_crossed_effect():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"zone": rng.choice([*"ABCD"], 6000), "plan": rng.choice([*"wxyz"], 6000)})
    cells = np.add.outer(np.arange(4), np.arange(4)) + rng.normal(0, 0.7, (4, 4))
    means = cells[X["zone"].factorize(sort=True)[0], X["plan"].factorize(sort=True)[0]]
    fitted = HedgeRuleRegressor().fit(X, means + rng.normal(0, 0.5, 6000))
    (table,) = fitted.model_.predictor.pair_tables
    assert {table.rows[0].column, table.columns[0].column} == {"zone", "plan"}
    assert np.abs(fitted.predict(X) - means).mean() < 0.1


def test_rare_class_gets_graded_scores():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 5))
    y = rng.random(len(X)) < 1 / (1 + np.exp(5.4 - X[:, :3] @ [1, 0.6, 0.5]))
    scores = HedgeRuleClassifier(generations=0).fit(X, y).predict_proba(X)[:, 1]
    assert y.mean() < 0.015 and np.unique(scores, return_counts=True)[1].max() < 0.15 * len(X)


def test_column_that_matters_only_by_being_filled_has_two_lines():
    rng = np.random.default_rng(0)
    is_saved = rng.random(400) < 0.35
    rafts = np.where(is_saved, rng.choice([f"R{number}" for number in range(12)], 400), None)
    X = pd.DataFrame({"raft": rafts, "age": rng.random(400)})
    fitted = HedgeRuleClassifier().fit(X, is_saved)
    assert (fitted.n_lines_, fitted.n_rules_, fitted.score(X, is_saved)) == (2, 1, 1)
    assert "cannot be estimated" in fitted.rules_text()


@pytest.mark.integration
@pytest.mark.parametrize(("level_count", "min_accuracy"), [(200, 0.95), (3000, 0.5)])
def test_many_categories_are_grouped_and_a_limit_is_announced(level_count, min_accuracy):
    rng = np.random.default_rng(0)
    shop = rng.integers(level_count, size=60_000)
    X, y = pd.DataFrame({"shop": np.char.add("S", shop.astype(str))}), (rng.random(level_count) < 0.5)[shop]
    fitted = HedgeRuleClassifier(generations=1).fit(X, y)
    assert fitted.score(X, y) > min_accuracy
    assert level_count == 200 or re.search(r"[\d,]+ rows.*limit|limit.*[\d,]+ rows", " ".join(fitted.summary_.notices))


def test_special_code_has_a_line_of_its_own():
    rng = np.random.default_rng(0)
    score = np.where(rng.random(4000) < 0.3, rng.choice([-7, -8], 4000), rng.integers(300, 850, 4000))
    is_bad = rng.random(4000) < np.select([score == -7, score == -8, score < 450], [0.9, 0.05, 0.7], 0.1)
    fitted = HedgeRuleClassifier(special_values={"score": [-7, -8]}).fit(pd.DataFrame({"score": score}), is_bad)
    risks = fitted.predict_proba(pd.DataFrame({"score": [-7, -8, 310, 800]}))[:, 1]
    assert risks == pytest.approx([0.9, 0.05, 0.7, 0.1], abs=0.07)
    assert [line.cases for line in get_effect(fitted, "score")[0].lines[-2:]] == [np.sum(score == c) for c in (-8, -7)]
