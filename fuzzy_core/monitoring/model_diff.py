"""Differences between two models' rules and predictions."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import InputError
from fuzzy_core.export.effects import compute_baseline_prediction, compute_baseline_probabilities
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.tables import Record, records_to_frame
from fuzzy_core.fuzzy_sets.membership import Condition, get_matching_categories
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.monitoring.column_diff import (
    CHANGE_STATUSES,
    EFFECT_TOLERANCE,
    ChangeStatus,
    ColumnChange,
    diff_columns,
)
from fuzzy_core.monitoring.histograms import get_score_label
from fuzzy_core.parsing.categories import canonicalize_category

if TYPE_CHECKING:
    import pandas as pd


MAX_MATCH_CANDIDATES = 50  # Per rule. Only a grid of thousands of rules has more.

FLIP_TOLERANCE = 0.1  # A regression prediction flips if its relative change exceeds this.
RULE_DIFF_FIELDS = ("status", "changes", "old_rule", "new_rule", "then", "old_if", "new_if", "old_weight", "new_weight")


class RuleChange(NamedTuple):
    status: ChangeStatus
    old: int | None  # The rule's printed number in each model.
    new: int | None
    changes: tuple[str, ...] = ()  # Of "conditions", "bounds" and "effect".


class _CanonicalCondition(NamedTuple):
    """A condition identified by its bounds, regardless of its word's name."""

    column: str
    side: str  # Such as "high", "low" or "is missing". Conditions on one side of a column are versions of each other.
    bounds: tuple[Any, ...]  # The ends of its slopes, or its categories.


class _CanonicalRule(NamedTuple):
    outcome: str
    conditions: frozenset[_CanonicalCondition]
    votes: dict[str, float]

    @property
    def sides(self) -> frozenset[tuple[str, str]]:
        return frozenset(term[:2] for term in self.conditions)


MatchKeyFunction = Callable[[_CanonicalRule], Iterable[Hashable]]


def diff_rules(old: Model, new: Model) -> list[RuleChange]:
    """Match the two models' rules, and return the changes in the order of `CHANGE_STATUSES`.

    Rules with the same outcome are matched in stages: identical conditions, then the same sides of the same
    columns, then one condition more or less.
    """
    old_rules = dict(enumerate(_canonicalize_rules(old, align_class_names(old, old)), 1))
    new_rules = dict(enumerate(_canonicalize_rules(new, align_class_names(new, old)), 1))
    changes = []
    for old_keys, new_keys in (
        (_get_condition_keys, _get_condition_keys),
        (_get_side_keys, _get_side_keys),
        (_get_side_keys, _get_leave_one_out_keys),
        (_get_leave_one_out_keys, _get_side_keys),
    ):
        for old_number, new_number in _match_rules(old_rules, new_rules, old_keys, new_keys):
            differences = _list_rule_differences(old_rules.pop(old_number), new_rules.pop(new_number))
            changes.append(RuleChange("changed" if differences else "kept", old_number, new_number, differences))
    changes += [RuleChange("added", None, number) for number in new_rules]
    changes += [RuleChange("dropped", number, None) for number in old_rules]
    return sorted(changes, key=lambda change: (CHANGE_STATUSES.index(change.status), change.new or change.old))


def align_class_names(model: Model, old: Model) -> list[str]:
    """Return the class names of `model` as written in `old`, since one table may have True and the other true."""
    names = list(map(format_label, model.classes))
    unmatched = {canonicalize_category(text): text for text in map(format_label, old.classes) if text not in names}
    old_names = set(map(format_label, old.classes))
    return [text if text in old_names else unmatched.pop(canonicalize_category(text), text) for text in names]


def describe_premises(model: Model) -> list[Hashable]:
    """Return a key for each rule. Keys of two models are equal if the conditions have the same bounds or categories."""
    return [rule.conditions for rule in _canonicalize_rules(model, align_class_names(model, model))]


def _get_condition_keys(rule: _CanonicalRule) -> list[Hashable]:
    return [rule.conditions]


def _get_side_keys(rule: _CanonicalRule) -> list[Hashable]:
    return [rule.sides]


def _get_leave_one_out_keys(rule: _CanonicalRule) -> list[Hashable]:
    return [rule.sides - {side} for side in sorted(rule.sides) if len(rule.sides) > 1]


def _match_rules(
    old_rules: dict[int, _CanonicalRule],
    new_rules: dict[int, _CanonicalRule],
    old_keys: MatchKeyFunction,
    new_keys: MatchKeyFunction,
) -> list[tuple[int, int]]:
    """Greedily match the rules that share a key, nearest first, and return pairs of rule numbers."""
    by_key = defaultdict(list)
    for number, rule in old_rules.items():
        for key in old_keys(rule):
            by_key[rule.outcome, key].append(number)
    candidates = sorted(
        (_compute_rule_distance(old_rules[old_number], rule), old_number, new_number)
        for new_number, rule in new_rules.items()
        for key in new_keys(rule)
        for old_number in by_key[rule.outcome, key][:MAX_MATCH_CANDIDATES]
    )
    pairs: dict[int, int] = {}
    matched = set()
    for distance, old_number, new_number in candidates:
        if distance < math.inf and old_number not in pairs and new_number not in matched:
            pairs[old_number] = new_number
            matched.add(new_number)
    return list(pairs.items())


def _compute_rule_distance(old: _CanonicalRule, new: _CanonicalRule) -> float:
    """Sum the relative change of each condition's bounds, from 0 to 1. Disjoint category sets give infinity."""
    old_bounds = {term[:2]: term.bounds for term in old.conditions - new.conditions}
    distance = float(len(old.sides ^ new.sides))
    for term in sorted(new.conditions - old.conditions):
        first, second = old_bounds.get(term[:2], term.bounds), term.bounds
        if term.side in ("one of", "none of"):
            overlap = len({*first} & {*second})
            distance += 1 - overlap / len({*first, *second}) if overlap else math.inf
        else:
            changes = (abs(a - b) / (abs(a) + abs(b)) for a, b in zip(first, second, strict=True) if a != b)
            distance += max(changes, default=0)
    return distance


def _list_rule_differences(old: _CanonicalRule, new: _CanonicalRule) -> tuple[str, ...]:
    max_weight = max(map(abs, [*old.votes.values(), *new.votes.values()]))
    max_change = max(abs(old.votes.get(name, 0) - new.votes.get(name, 0)) for name in old.votes | new.votes)
    shared = old.sides & new.sides
    checks = {
        "conditions": old.sides != new.sides,
        "bounds": any(term[:2] in shared for term in old.conditions ^ new.conditions),
        "effect": max_change > EFFECT_TOLERANCE * max_weight,
    }
    return tuple(name for name, differs in checks.items() if differs)


def _canonicalize_rules(model: Model, labels: list[str]) -> list[_CanonicalRule]:
    """Return the rules in canonical form. A neighborhood model has none."""
    base = model.predictor
    if not isinstance(base, RuleBase):
        return []
    conditions = {condition for rule in base.rules for condition in rule.conditions}
    terms = {condition: _canonicalize_condition(condition, base, model) for condition in conditions}

    def canonicalize_rule(rule: Rule) -> _CanonicalRule:
        outcome = labels[rule.label] if labels else "higher" if rule.weight >= 0 else "lower"
        votes = dict(zip(labels, rule.shares, strict=True)) if rule.shares else {outcome: rule.weight}
        return _CanonicalRule(outcome, frozenset(terms[condition] for condition in rule.conditions), votes)

    return list(map(canonicalize_rule, base.rules))


def _canonicalize_condition(condition: Condition, base: RuleBase, model: Model) -> _CanonicalCondition:
    name, is_negated = condition.column, condition.relation == "is not"
    if not condition.word:
        return _CanonicalCondition(name, condition.relation, ())
    column = next(column for column in model.columns if column.name == name)
    word = base.get_effective_word(condition)
    if word.codes or not column.is_numeric:
        categories = get_matching_categories(condition.relation, word, column)
        members = [*map(repr, word.codes), *categories, *[""] * word.others]
        return _CanonicalCondition(name, "none of" if is_negated else "one of", tuple(sorted(members)))
    if word.rises and word.falls:
        return _CanonicalCondition(name, "outside" if is_negated else "between", (*word.rises, *word.falls))
    if not (word.rises or word.falls):
        return _CanonicalCondition(name, "never" if is_negated else "is present", ())
    side = "high" if bool(word.rises) != is_negated else "low"
    return _CanonicalCondition(name, side, word.rises or word.falls or ())


class ModelPredictions(NamedTuple):
    """One model's predictions by row. `labels` index `ModelComparison.classes`, and are zero for regression."""

    labels: np.ndarray
    scores: np.ndarray  # The prediction, or the probability of `focus_class` or else of the predicted class.


class FlipCounts(NamedTuple):
    """Row counts that can be added across shards."""

    row_count: int
    # Flipped rows by old and new decision. A regression prediction goes to "higher" or "lower".
    transitions: Counter[tuple[str, str]]

    @property
    def flipped_count(self) -> int:
        return self.transitions.total()


@dataclass(frozen=True)
class ModelComparison:
    """Two models to compare. Classes are matched by their text, and need not be the same in both."""

    old: Model
    new: Model
    tolerance: float = FLIP_TOLERANCE

    def __post_init__(self) -> None:
        if self.old.is_regression != self.new.is_regression:
            raise InputError("One model predicts a class and the other a number, so they cannot be compared.")
        if len(self.classes) == len(self.old.classes) + len(self.new.classes) > 0:
            first, second = (format_label(model.classes[0]) for model in (self.old, self.new))
            raise InputError(f"The models have no class in common: the old one has {first!r}, the new one {second!r}.")
        if not self.tolerance >= 0:
            raise InputError(f"tolerance must be zero or more, such as {FLIP_TOLERANCE}; got {self.tolerance}.")

    @property
    def classes(self) -> dict[str, Any]:
        """Both models' class labels, keyed by their text."""
        new, old = (dict(zip(align_class_names(m, self.old), m.classes, strict=True)) for m in (self.new, self.old))
        return old | new | old

    @property
    def focus_class(self) -> str | None:
        """The old model's minority class, or None unless there are two classes."""
        label = get_score_label(self.old)
        return None if label is None or len(self.classes) > 2 else format_label(self.old.classes[label])

    @property
    def score_names(self) -> list[str]:
        name = "prediction" if not self.classes else "p" if self.focus_class is None else f"p_{self.focus_class}"
        return [f"old_{name}", f"new_{name}"]

    @property
    def baselines(self) -> dict[str, tuple[float, float]]:
        """The old and the new prediction for a row on which no rule fires: by class, or under the target's name."""
        old, new = (self._compute_baseline(model) for model in (self.old, self.new))
        return {name: (old.get(name, 0.0), new.get(name, 0.0)) for name in old | new}

    @property
    def baseline_changed(self) -> bool:
        return not all(math.isclose(old, new, rel_tol=1e-9) for old, new in self.baselines.values())

    def _compute_baseline(self, model: Model) -> dict[str, float]:
        base = model.predictor
        if isinstance(base, RuleBase) and base.target:
            return {self.old.target: compute_baseline_prediction(base)}
        shares = list(base.prior)
        if isinstance(base, RuleBase) and base.baseline:
            shares = compute_baseline_probabilities(base).tolist()
        return dict(zip(align_class_names(model, self.old), shares, strict=True))

    def compute_predictions(self, model: Model, values: np.ndarray) -> ModelPredictions:
        """Predict with `model`, which is `old` or `new`, from its encoded `values` [column, row]."""
        if model.is_regression:
            return ModelPredictions(np.zeros(values.shape[1], np.int16), model.predict_targets(values))
        probabilities, _ = model.scorer(values)
        labels = model.choose_labels(probabilities)
        names = align_class_names(model, self.old)
        indices = np.array(list(map(list(self.classes).index, names)), np.int16)
        score_indices = labels if self.focus_class is None else names.index(self.focus_class)
        return ModelPredictions(indices[labels], probabilities[np.arange(len(labels)), score_indices])

    def find_flips(self, old: ModelPredictions, new: ModelPredictions) -> tuple[np.ndarray, FlipCounts]:
        """Return the indices of the rows whose prediction flips, and their counts."""
        if self.classes:
            names = list(self.classes)
            indices = np.flatnonzero(old.labels != new.labels)
            moves = old.labels[indices].astype(np.int64) * len(names) + new.labels[indices]
        else:
            names = ["", "lower", "higher"]
            indices = np.flatnonzero(np.abs(new.scores - old.scores) > self.tolerance * np.abs(old.scores))
            moves = 1 + (new.scores > old.scores)[indices]
        move_counts = zip(*np.unique(moves, return_counts=True), strict=True)
        counts = {(names[move // len(names)], names[move % len(names)]): int(count) for move, count in move_counts}
        return indices, FlipCounts(len(old.scores), Counter(counts))


@dataclass(frozen=True, repr=False)
class ModelDiff:
    comparison: ModelComparison
    changes: list[RuleChange]
    counts: FlipCounts | None = None
    flips: pd.DataFrame | None = None  # The rows that flip, with each model's prediction.

    @property
    def rules(self) -> pd.DataFrame:
        frame = records_to_frame(self.build_rule_records(), RULE_DIFF_FIELDS, index_levels=0)
        return frame.astype({"old_rule": "Int64", "new_rule": "Int64"})

    @cached_property
    def column_changes(self) -> list[ColumnChange]:
        """The main effects of two scorecards with the same classes or link, and otherwise empty."""
        old, new = self.comparison.old, self.comparison.new
        old_names, new_names = (align_class_names(model, old) for model in (old, new))
        order = list(map(new_names.index, old_names)) if set(old_names) == set(new_names) else None
        return diff_columns(old, new, order)

    @property
    def columns(self) -> pd.DataFrame:
        """Each main effect's status, its largest change on the raw scale, and the value at which that is."""
        fields = ("column", "status", "largest_change", "at")
        rows = [(c.column, c.status, c.changes.max(), c.values[c.changes.argmax()]) for c in self.column_changes]
        return records_to_frame([dict(zip(fields, row, strict=True)) for row in rows], fields)

    @property
    def baseline(self) -> pd.DataFrame:
        """Each model's prediction for a row on which no rule fires."""
        records = [{"outcome": name, "old": old, "new": new} for name, (old, new) in self.comparison.baselines.items()]
        return records_to_frame(records, ("outcome", "old", "new"))

    def build_rule_records(self) -> list[Record]:
        formatters = {"old": ModelFormatter(self.comparison.old), "new": ModelFormatter(self.comparison.new)}
        records = []
        for change in self.changes:
            record = dict.fromkeys(RULE_DIFF_FIELDS) | {"status": change.status, "changes": ", ".join(change.changes)}
            for side, formatter in formatters.items():
                if number := getattr(change, side):
                    rule, classes = formatter.rule_base.rules[number - 1], formatter.model.classes
                    record["then"] = classes[rule.label] if classes else "higher" if rule.weight >= 0 else "lower"
                    record[f"{side}_rule"] = number
                    record[f"{side}_if"] = formatter.format_premise(rule)
                    record[f"{side}_weight"] = rule.weight
            records.append(record)
        return records

    def __repr__(self) -> str:
        counts: dict[str, int] = dict(Counter(str(change.status) for change in self.changes))
        if self.comparison.baseline_changed:
            counts["baseline_changed"] = True
        if self.counts:
            counts |= {"rows": self.counts.row_count, "flips": self.counts.flipped_count}
        return f"Difference({', '.join(f'{name}={count}' for name, count in counts.items())})"
