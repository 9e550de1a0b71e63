import copy

import numpy as np
import pytest
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.monitoring.model_diff import diff_rules
from tests.samples import make_fast_estimator

COLUMNS = (*(Column(name, "number", 0, 100) for name in "xyz"), Column("c", "category", categories=tuple("pqr")))
WORDS = (
    Word("low", falls=(10, 20)),
    Word("high", rises=(60, 70)),
    Word("large", rises=(60, 70)),
    Word("very high", rises=(80, 90)),
)
SETS = tuple(Word(name, categories=tuple(name)) for name in ("p", "pq", "r"))


def make_model(*rules, classes=("a", "b")):
    """Each rule is its conditions, such as "x high, y low"; its class; and its weight."""
    built = tuple(
        Rule(tuple(Condition(part[0], "is", part[2:]) for part in text.split(", ")), classes.index(label), weight)
        for text, label, weight in rules
    )
    base = RuleBase(built, dict.fromkeys("xyz", WORDS) | {"c": SETS}, "linear", InferenceConfig(), (0.3, 0.7))
    return Model("hedge", {}, "t", classes, COLUMNS, base)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (("x high, y low", "a", 1), ("y low, x large", "a", 1.1), ["kept"]),
        (("x high", "a", 1), ("x high", "a", 2), ["changed effect"]),
        (("x high", "a", 1), ("x very high", "a", 1), ["changed bounds"]),
        (("c p", "a", 1), ("c pq", "a", 1), ["changed bounds"]),
        (("x high", "a", 1), ("x high, z low", "a", 1), ["changed conditions"]),
        (("x high, z low", "a", 1), ("x very high", "a", 3), ["changed conditions bounds effect"]),
        (("x high", "a", 1), ("x high", "b", 1), ["added", "dropped"]),
        (("x high", "a", 1), ("x low", "a", 1), ["added", "dropped"]),
        (("c p", "a", 1), ("c r", "a", 1), ["added", "dropped"]),
    ],
)
def test_diff_rules_compares_bounds_not_names(old, new, expected):
    changes = diff_rules(make_model(old), make_model(new, classes=("b", "a")))
    assert [" ".join([change.status, *change.changes]) for change in changes] == expected


def test_diff_rules_matches_identical_rules_first():
    old = make_model(("x high", "a", 1), ("x very high", "a", 1), ("y low", "b", 1))
    new = make_model(("z high", "b", 1), ("x very high, y high", "a", 1), ("x very high", "a", 1))
    expected = [("kept", 2, 3), ("changed", 1, 2), ("added", None, 1), ("dropped", 3, None)]
    assert [change[:3] for change in diff_rules(old, new)] == expected


def test_diff_flips_match_predictions(fitted, sample):
    other = make_fast_estimator("rough_tree").fit(*sample(500, 1))
    X = sample(1000, 2)[0].rename(index="case {}".format)
    diff = fitted.diff(other, X)
    flipped = fitted.predict(X) != other.predict(X)
    assert diff.flips.index.equals(X.index[flipped]) and flipped.any()
    assert diff.flips["new_prediction"].tolist() == other.predict(X)[flipped].tolist()
    assert diff.flips["old_p_bad"].tolist() == fitted.predict_proba(X)[flipped, 0].tolist()
    assert diff.counts.transitions == diff.flips.value_counts(["old_prediction", "new_prediction"]).to_dict()
    assert sorted(diff.rules["old_rule"].dropna()) == fitted.rules_table().index.tolist()
    assert sorted(diff.rules["new_rule"].dropna()) == other.rules_table().index.tolist()


def test_diff_threshold_change(fitted, sample):
    diff = fitted.diff(copy.deepcopy(fitted).decide_by({"bad": 0.2}), sample(500, 1)[0])
    assert set(diff.rules["status"]) == {"kept"} and list(diff.counts.transitions) == [("good", "bad")]


def test_diff_regression_tolerance(fitted, regressor, counts):
    base, X = regressor.model_.predictor, counts(500, 1)[0]
    other = copy.deepcopy(regressor).adopt(replace(regressor.model_, predictor=replace(base, rules=base.rules[1:])))
    diff = regressor.diff(other, X, tolerance=0.05)
    moved = np.abs(other.predict(X) / regressor.predict(X) - 1) > 0.05
    assert diff.flips.index.tolist() == np.flatnonzero(moved).tolist() != []
    assert diff.rules.query("status != 'kept'")[["status", "old_rule"]].to_numpy().tolist() == [["dropped", 1]]
    with pytest.raises(InputError, match="a class and the other a number"):
        fitted.diff(regressor)


def test_diff_matches_classes_across_types(sample):
    X, y = sample(300, 1)
    old, new = (make_fast_estimator("rough_tree").fit(X, labels) for labels in (y == "bad", (y == "bad").astype(str)))
    diff = old.diff(new, X)
    assert set(diff.rules["status"]) == {"kept"} and diff.flips.empty
