"""Edits of a scorecard's lines and cells, and how they carry into later fits."""

import copy
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor, load
from fuzzy_core.editing.reader import read_rules_file
from fuzzy_core.editing.scorecard import build_proportional_ties
from fuzzy_core.editing.writer import format_rules_file
from fuzzy_core.errors import InputError
from fuzzy_core.model.decision import ConformalIntervals
from fuzzy_core.model.serialization import deserialize_model, serialize_model
from tests.awkward import make_edge_case_table
from tests.fuzzy_core.model.scorecards import HIGH, LOW, RENT, make_scorecard, make_table, make_targets

RELEASED_DIRECTORY = Path(__file__).parents[1] / "model" / "released"
X, SCORES = make_table()
TARGETS = make_targets(SCORES)
TARGETS["interacting"] = SCORES + 3 * (X.age > 50) * (X.home == "own") + np.random.default_rng(2).normal(size=len(X))


@cache
def fit_cached(kind):
    estimator = HedgeRuleClassifier if kind in ("binary", "multiclass") else HedgeRuleRegressor
    return estimator(generations=0, **{"loss": "poisson"} if kind == "poisson" else {}).fit(X, TARGETS[kind])


@pytest.fixture
def edit(tmp_path):
    """Return a function that applies `change(document)` to an estimator's rules file, and returns an edited copy."""

    def apply_edit(estimator, change, y=None, **options):
        document = yaml.load(format_rules_file(estimator.model_), yaml.BaseLoader)
        change(document)
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(document))
        edited = copy.deepcopy(estimator).edit_rules(tmp_path / "rules.yaml", None if y is None else X, y, **options)
        assert deserialize_model(serialize_model(edited.model_)) is not None  # Loading validates the tables.
        return edited

    return apply_edit


@pytest.fixture(params=["start_from", "fit"])
def retrain(request, tmp_path):
    def retrain_estimator(estimator, y):
        estimator.save(tmp_path / "model.json")
        if request.param == "fit":
            return load(tmp_path / "model.json").fit(X[500:], y[500:])
        return type(estimator)(start_from=tmp_path, generations=0).fit(X[500:], y[500:])

    return retrain_estimator


def get_main_effect(estimator, column):
    """Return the definitions of the column's lines, and their effects by [line, output]."""
    base = estimator.model_.predictor
    (effect,) = (effect for effect in base.main_effects if effect.column == column)
    words = [base.get_word(line.condition) if line.condition and line.condition.word else None for line in effect.lines]
    return words, base.get_line_effects(effect)


def find_rule(estimator, kind, column):
    """Return the index and the rule of the largest effect of `kind` whose conditions include `column`."""
    rules = enumerate(estimator.model_.predictor.rules)
    matches = [(i, r) for i, r in rules if r.kind == kind and column in {c.column for c in r.conditions}]
    return max(matches, key=lambda match: abs(match[1].weight))


@pytest.mark.parametrize("kind", TARGETS)
def test_unedited_scorecard_round_trips(kind, edit):
    original = fit_cached(kind)
    assert edit(original, lambda document: None).model_.predictor == original.model_.predictor
    assert kind != "multiclass" or any(rule.weight < 0 for rule in original.model_.predictor.rules)


def test_conformal_intervals_are_dropped_only_if_rules_change(edit, caplog):
    calibrated = copy.deepcopy(fit_cached("interacting"))
    calibrated.adopt(replace(calibrated.model_, intervals=ConformalIntervals(0.9, 100, -1.0, 1.0, 0.0, None)))
    assert edit(calibrated, lambda document: None).model_.intervals == calibrated.model_.intervals
    edited = edit(calibrated, lambda document: document["rules"].pop(0), TARGETS["interacting"])
    assert edited.model_.intervals is None and "prediction intervals were calibrated for the old" in caplog.text


def test_separate_rule_with_conditions_of_line_round_trips(tmp_path):
    model = make_scorecard(pinned=None)
    separate = replace(model.predictor.rules[2], kind="interaction", weight=0.1)
    model = replace(model, predictor=replace(model.predictor, rules=(*model.predictor.rules, separate)))
    (tmp_path / "rules.yaml").write_text(format_rules_file(model), encoding="utf-8")
    assert read_rules_file(tmp_path / "rules.yaml", model).model.predictor == model.predictor


def test_typed_rules_become_lines_and_cells(tmp_path):
    premises = ["[[age, is, low]]", "[[home, is, rent], [age, is, high]]", "[[age, is, medium]]"]
    (tmp_path / "rules.yaml").write_text("rules:\n" + "".join(f"- {{if: {text}, then: good}}\n" for text in premises))
    base = read_rules_file(tmp_path / "rules.yaml", make_scorecard(pinned=None)).model.predictor
    assert [rule.kind for rule in base.rules] == ["main_effect", "pair_table", "interaction"]
    assert [rule.conditions for rule in base.rules[:2]] == [(LOW,), (HIGH, RENT)]
    assert [effect.column for effect in base.main_effects] == ["age"]


def test_build_proportional_ties_leaves_one_scale():
    base = make_scorecard().predictor
    ties = build_proportional_ties(base, [[0, 1]])
    assert ties.shape == (1, 5) and not ties[:, 2:].any()
    assert ties @ [base.get_effect(rule)[1] for rule in base.rules] == pytest.approx(0)


@pytest.mark.parametrize("kind", TARGETS)
def test_edit_keeps_shape_and_errors_of_untouched_columns(kind, edit):
    original = fit_cached(kind)
    index, _ = find_rule(original, "main_effect", "home")
    edited = edit(original, lambda document: document["rules"].pop(index), TARGETS[kind])
    before, after = (get_main_effect(estimator, "debt")[1] for estimator in (original, edited))
    scales = (before * after).sum(axis=0) / np.maximum(np.square(before).sum(axis=0), 1e-12)
    assert after == pytest.approx(before * scales, abs=0.01 * np.abs(before).max()) and (after != before).any()
    assert find_rule(edited, "main_effect", "debt")[1].error == find_rule(original, "main_effect", "debt")[1].error


@pytest.mark.parametrize("kind", ["binary", "multiclass", "poisson"])
@pytest.mark.parametrize("column", ["age", "home"])
def test_deleted_line_stays_zero_after_retraining(kind, column, edit, retrain):
    original = fit_cached(kind)
    index, rule = find_rule(original, "main_effect", column)
    edited = edit(original, lambda document: document["rules"].pop(index), TARGETS[kind])
    base, retrained = original.model_.predictor, retrain(edited, TARGETS[kind])
    if all(effect.column != column for effect in edited.model_.predictor.main_effects):
        assert all(effect.column != column for effect in retrained.model_.predictor.main_effects)
        return
    words, effects = get_main_effect(retrained, column)
    assert words == get_main_effect(original, column)[0] and effects.any()
    assert effects[words.index(base.get_word(rule.conditions[0])), base.get_effect(rule)[0]] == 0


@pytest.mark.parametrize("kind", ["binary", "multiclass", "poisson"])
def test_fixed_line_keeps_weight_and_words_after_retraining(kind, edit, retrain):
    original = fit_cached(kind)
    rules = original.model_.predictor.rules
    index = min(
        (i for i, rule in enumerate(rules) if rule.kind == "main_effect" and rule.conditions[0].column == "age"),
        key=lambda i: rules[i].weight,
    )
    edited = edit(original, lambda document: document["rules"][index].update(weight=0.7), TARGETS[kind])
    retrained = retrain(edited, TARGETS[kind])
    (fixed,) = (rule for rule in retrained.model_.predictor.rules if rule.fixed)
    assert (fixed.kind, fixed.identity) == ("main_effect", rules[index].identity)
    assert fixed.weight == np.copysign(0.7, rules[index].weight)
    assert get_main_effect(retrained, "age")[0] == get_main_effect(original, "age")[0]


def test_edited_interaction_survives_retraining(edit, retrain):
    original, y = fit_cached("interacting"), TARGETS["interacting"]
    base = original.model_.predictor
    index, rule = find_rule(original, "pair_table" if base.pair_tables else "interaction", "home")
    retrained = retrain(edit(original, lambda document: document["rules"][index].update(weight=1.25), y), y)
    (fixed,) = (rule for rule in retrained.model_.predictor.rules if rule.fixed)
    expected_words = set(map(base.get_effective_word, rule.conditions))
    assert abs(fixed.weight) == 1.25
    assert set(map(retrained.model_.predictor.get_effective_word, fixed.conditions)) == expected_words
    retrained = retrain(edit(original, lambda document: document["rules"].pop(index), y), y).model_.predictor
    for other in retrained.rules:
        assert {retrained.get_effective_word(c) for c in other.conditions if c.word} != expected_words


def test_typed_word_outside_partition_takes_default_meaning(edit):
    original = fit_cached("binary")
    names = {word.name for word in original.model_.predictor.words["age"]}
    name = next(name for name in ("very high", "high", "extremely high", "slightly high") if name not in names)

    def add_rule(document):
        document["rules"].append({"if": [["age", "is", name], ["home", "is", "rent"]], "then": "bad", "weight": 0.5})

    with pytest.raises(InputError, match=f"no word '{name}' yet.*need X and y"):
        edit(original, add_rule)
    edited = edit(original, add_rule, TARGETS["binary"])
    (added,) = set(edited.model_.predictor.words["age"]) - set(original.model_.predictor.words["age"])
    assert added.name == name and added.rises[1] > X.age.median() and added.falls is None
    assert get_main_effect(edited, "age")[0] == get_main_effect(original, "age")[0]


def test_custom_words_replace_lines_of_main_effect(edit):
    custom = {"age": {"young": [45, 25], "medium": [25, 45, 45, 70], "old": [45, 70]}}
    edited = edit(fit_cached("binary"), lambda document: document.update(own_words=custom), TARGETS["binary"])
    words, effects = get_main_effect(edited, "age")
    assert [word.name for word in words] == ["young", "medium", "old"]
    assert effects[0, 0] < effects[1, 0] == 0 < effects[2, 0] and not edited.deleted


def test_fixed_line_against_monotone_is_rejected(edit):
    y = TARGETS["binary"]
    original = HedgeRuleClassifier(generations=0, monotone={"age": "good"}).fit(X, y)
    assert edit(original, lambda document: None).model_.predictor == original.model_.predictor
    index, rule = find_rule(original, "main_effect", "age")
    with pytest.raises(InputError, match="breaks the guarantee"):
        edit(original, lambda d: d["rules"][index].update(then=["good", "bad"][rule.label], weight=1), y)
    edited = edit(original, lambda document: document["rules"].pop(index), y)
    assert (np.diff(edited.decision_function(X.iloc[[0] * 60].assign(age=np.arange(20, 80)))) >= -1e-9).all()


def test_reason_settings_round_trip(edit):
    settings = {"reason_codes": {"debt": {"code": "D1", "text": "Debt: too high"}}, "immutable_columns": ["age"]}
    edited = edit(fit_cached("binary"), lambda document: document.update(settings))
    assert settings.items() <= edited.get_params().items()
    assert edit(edited, lambda document: None).model_ == edited.model_
    with pytest.raises(InputError, match="Did you mean 'age'"):
        edit(edited, lambda document: document.update(immutable_columns=["agee"]))


@pytest.mark.parametrize("name", ["1-hedge", "2-hedge"])
def test_start_from_released_file_gives_scorecard(name):
    path = RELEASED_DIRECTORY / f"{name}.json"
    previous = load(path)
    if name == "2-hedge":
        rows, _ = make_edge_case_table(2000)
    else:
        rng = np.random.default_rng(0)
        rows = pd.DataFrame(
            {
                c.name: rng.choice(c.categories, 2000) if c.categories else rng.uniform(c.low, c.high, 2000)
                for c in previous.model_.scorer.columns
            }
        )
    probabilities = previous.predict_proba(rows)
    labels = previous.classes_[(probabilities.cumsum(axis=1) > np.random.default_rng(1).random((2000, 1))).argmax(1)]
    retrained = HedgeRuleClassifier(start_from=path, generations=0, max_rules=40).fit(rows, labels)
    assert retrained.model_.predictor.main_effects
    assert np.abs(retrained.predict_proba(rows) - probabilities).mean() < 0.08
