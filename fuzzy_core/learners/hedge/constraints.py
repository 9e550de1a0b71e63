"""What the user brings to a fit: own words, monotone directions, pinned and deleted rules, and a previous model."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.fuzzy_sets.membership import Condition, Curve, Relation, Word, compile_conditions
from fuzzy_core.fuzzy_sets.parser import (
    WORD_SYNONYMS,
    RuleMeaning,
    get_monotone_direction,
    parse_condition,
    parse_custom_words,
    serialize_condition,
)
from fuzzy_core.fuzzy_sets.vocabulary import OTHER_CATEGORY, create_code_word
from fuzzy_core.learners.hedge.binning import Grid, create_default_words, create_grid
from fuzzy_core.learners.hedge.params import MIN_PINNED_WEIGHT, DeletedRule, HedgeSettings, PinnedRule
from fuzzy_core.learners.hedge.target import Response
from fuzzy_core.learners.hedge.terms import GIVEN, Feature, Kind, Term, TermSpace
from fuzzy_core.model.rule_base import RuleBase, count_word_lines


class FixedWords(NamedTuple):
    """The lines of a main effect that the search may not change."""

    terms: list[Term]
    reference: int  # An index of `terms`, or their count for the rows on which none holds.


class Pin(NamedTuple):
    output: int
    sign: int
    weight: float | None  # In the units of the saved model, if the user fixed it.


class Deletion(NamedTuple):
    output: int
    columns: frozenset[int]
    term: Term | None  # The condition of a rule that has only one.
    is_exact: bool
    written: frozenset[str]  # Each condition as `serialize_condition` writes it, to recognize a previous rule.


class _ParsedRule(NamedTuple):
    conditions: list[Any]  # Each is (column, condition, word). The last two are None if the column lacks the word.
    meaning: RuleMeaning | None


@dataclass
class UserConstraints:
    """Columns are indices of `grids`. A GIVEN term is an index of `given_conditions` and of `given_lookups`."""

    grids: list[Grid]
    curve: Curve
    monotone: np.ndarray  # By [column]: the sign of the score's change as the column rises, or 0.
    can_interact: np.ndarray  # By [column].
    given_conditions: list[Condition] = field(default_factory=list)
    given_lookups: list[np.ndarray] = field(default_factory=list)
    given_words: dict[int, dict[str, Word]] = field(default_factory=dict)
    fixed_words: dict[int, FixedWords] = field(default_factory=dict)
    pins: dict[Feature, list[Pin]] = field(default_factory=dict)
    deletions: list[Deletion] = field(default_factory=list)
    previous: frozenset[Feature] = frozenset()  # The features of the `start_from` model.

    def create_term(self, column: int, condition: Condition, word: Word, is_saved: bool = True) -> Term:
        """Return the GIVEN term of `condition`. With `is_saved`, `word` becomes one of the model's words."""
        if is_saved and condition.word:
            word = self.given_words.setdefault(column, {}).setdefault(word.name, word)
        if condition not in self.given_conditions:
            self.given_conditions.append(condition)
            self.given_lookups.append(compute_lookup(self.grids[column], condition, word, self.curve))
        return Term(column, GIVEN, self.given_conditions.index(condition))

    def is_deleted(self, base: RuleBase, premise: Sequence[Condition], output: int) -> bool:
        """Check whether the user deleted the rule of `base` that has this `premise` and `output`."""
        columns = {grid.column.name: grid.column for grid in self.grids}
        written = _format_premise(serialize_condition(c, columns[c.column], base.words[c.column]) for c in premise)
        return any((deletion.output, deletion.written) == (output, written) for deletion in self.deletions)

    def list_fixed_terms(self, column: int) -> list[Term]:
        terms, reference = self.fixed_words[column]
        return terms[:reference] + terms[reference + 1 :]

    def count_fixed_lines(self) -> dict[int, list[int]]:
        """Return the lines of each fixed word, by column."""

        def count_lines(term: Term) -> int:
            name = self.given_conditions[term.end].word
            return count_word_lines(self.given_words[term.column][name]) if name else 1

        return {
            column: [*map(count_lines, terms), *[1] * (reference == len(terms))]
            for column, (terms, reference) in self.fixed_words.items()
        }

    def restrict_bounds(
        self, space: TermSpace, response: Response, features: Sequence[Feature], bounds: np.ndarray
    ) -> None:
        """Narrow the weights that each feature may have, in `bounds` by [(lower, upper), output, feature]."""
        for index, feature in enumerate(features if self.pins or self.deletions or self.monotone.any() else ()):
            if feature in self.pins:
                if feature.kind == Kind.PINNED:
                    bounds[:, :, index] = 0
                for output, sign, weight in self.pins[feature]:
                    limits = (
                        (MIN_PINNED_WEIGHT, np.inf) if weight is None else (weight / response.raw_scale or 1e-300,) * 2
                    )
                    bounds[:, output, index] = sorted(sign * limit for limit in limits)
                continue
            for deletion in self.deletions:
                if self._is_banned(space, deletion, feature):
                    # Under a softmax, the other classes' main effects could say what the deleted one said.
                    is_whole_effect = feature.kind == Kind.MAIN and feature.columns[0] not in self.fixed_words
                    bounds[:, slice(None) if is_whole_effect else deletion.output, index] = 0
            for term in feature.terms if feature.kind > Kind.MAIN else ():
                steps = self.monotone[term.column] * np.diff(
                    space.get_lookup(term)[: self.grids[term.column].missing_bin]
                )
                bounds[0, :, index] = np.maximum(bounds[0, :, index], 0 if (steps > 0).any() else -np.inf)
                bounds[1, :, index] = np.minimum(bounds[1, :, index], 0 if (steps < 0).any() else np.inf)

    def _is_banned(self, space: TermSpace, deletion: Deletion, feature: Feature) -> bool:
        """A deleted interaction bans its combination of columns, since complements can say the same in other words.

        A deleted line bans its own effect, or without fixed words the column's, and the interactions within its rows.
        """
        columns = set(feature.columns)
        if deletion.term is None:
            is_match = columns == deletion.columns if deletion.is_exact else columns >= deletion.columns
            return (
                is_match
                and (feature.kind > Kind.MAIN or len(deletion.columns) == 1)
                and not (deletion.is_exact and feature in self.previous)
            )
        column = deletion.term.column
        if feature.kind == Kind.MAIN and column in columns:
            if column in self.fixed_words:
                return feature.terms[0] == deletion.term
            # A column that keeps another rule of the previous model keeps its main effect.
            return not deletion.is_exact and not any(f.columns == (column,) for f in self.previous)
        if deletion.is_exact or feature in self.previous:
            return False
        weights = space.bin_weights[space.spans[column]]
        lookups = (space.get_lookup(term) * weights for term in feature.terms if term.column == column)
        return any(lookup @ space.get_lookup(deletion.term) > lookup.sum() / 2 for lookup in lookups)


def list_named_columns(settings: HedgeSettings, previous: RuleBase | None) -> list[str]:
    pinned = [str(parts[0]) for rule in settings.pinned or () for parts in rule["if"] if parts]
    named = (settings.monotone, settings.words, settings.additive_columns, previous and sorted(previous.used_columns))
    return pinned + [name for names in named for name in names or ()]


def parse_constraints(
    data: Dataset, response: Response, settings: HedgeSettings, previous: RuleBase | None
) -> UserConstraints:
    return _ConstraintParser(data, response, settings, previous).constraints


def list_custom_lines(column: Column, words: Sequence[Word]) -> tuple[list[tuple[Condition, Word]], int]:
    """Return the lines of a main effect in the user's `words`, and the index of its reference line.

    That is the middle word of a partition. Other words leave values without a line, whose index is the line count.
    """
    codes = [create_code_word(column, [code]) for code in column.codes]
    lines = [(Condition(column.name, "is", word.name), word) for word in (*words, *codes)]
    lines += [(Condition(column.name, "is missing"), Word(""))] * column.blanks
    is_partition = all(lower.falls == upper.rises for lower, upper in pairwise([Word(""), *words, Word("")]))
    return lines, (len(words) - 1) // 2 if is_partition else len(lines)


def _format_premise(conditions: Iterable[Sequence[Any]]) -> frozenset[str]:
    return frozenset(repr(list(parts)) for parts in conditions)


def _parse_meaning(rule: PinnedRule | DeletedRule, setting: str) -> RuleMeaning | None:
    try:
        meaning = msgspec.convert(rule.get("meaning"), RuleMeaning | None)
    except msgspec.ValidationError as error:
        raise InputError(f"{setting} has an invalid meaning: {error}. Remove that key.") from None
    if meaning and (len(meaning.conditions) != len(rule["if"]) or not 0 <= meaning.reference <= len(meaning.lines)):
        raise InputError(f"{setting} has a meaning that does not match its conditions. Remove that key.")
    return meaning


def _is_word_of(word: Word, column: Column) -> bool:
    """Check that `word` from another fit suits the kind that `column` has now."""
    return bool(word.categories or word.others) != column.is_numeric


def compute_lookup(grid: Grid, condition: Condition, word: Word, curve: Curve) -> np.ndarray:
    """Return the degree of `condition` in each bin. Categories and codes that the column lacks are ignored."""
    column = grid.column
    values = np.array([*grid.values, np.nan, *column.codes])
    if column.levels:
        values = np.array([*map(column.categories.index, column.levels), np.nan, column.other_code], float)
    if word.categories:
        word = Word(
            word.name, categories=tuple(c for c in word.categories if c in column.categories), others=word.others
        )
    return compile_conditions([condition], [column], {column.name: [word]}, curve).compute_degrees(values[None])[0]


class _ConstraintParser:
    def __init__(self, data: Dataset, response: Response, settings: HedgeSettings, previous: RuleBase | None) -> None:
        self._data, self._response, self._previous = data, response, previous
        self._own_words = {
            (index := self._find_column(name, "words")): parse_custom_words(data.features[index], spec)
            for name, spec in (settings.words or {}).items()
        }
        pins = [self._parse_pin(rule, f"Pinned rule {number}") for number, rule in enumerate(settings.pinned or (), 1)]
        deletions = [parsed for rule in settings.deleted or () if (parsed := self._parse_deletion(rule))]
        edited = [rule for rule, _ in (*pins, *deletions)]
        typed_words = [(index, word) for rule, _ in pins for index, _, word in rule.conditions]
        typed_words += [(r.conditions[0][0], w) for r in edited if r.meaning for w in r.meaning.lines if w]
        grids = [
            self._create_grid(index, [word for column, word in typed_words if column == index])
            for index in range(len(data.features))
        ]
        can_interact = np.ones(len(grids), bool)
        can_interact[[self._find_column(name, "additive_columns") for name in settings.additive_columns or ()]] = False
        curve: Curve = "s" if settings.shape == "s" else "linear"
        self.constraints = UserConstraints(grids, curve, self._parse_monotone(settings.monotone or {}), can_interact)

        for index in range(len(grids)):
            self._fix_words(index, [rule for rule in edited if [c[0] for c in rule.conditions] == [index]])
        for number, (rule, pin) in enumerate(pins, 1):
            self._add_pin(rule.conditions, pin, f"Pinned rule {number}")
        for (conditions, _), deletion in deletions:
            column, condition, word = conditions[0]
            is_single = len(conditions) == 1 and condition
            term = self.constraints.create_term(column, condition, word, is_saved=False) if is_single else None
            self.constraints.deletions.append(deletion._replace(term=term))
        if settings.max_rules and len(pins) > settings.max_rules:
            raise InputError(f"{len(pins)} rules are pinned, but max_rules is {settings.max_rules}.")

    def _find_column(self, name: str, setting: str) -> int:
        names = [column.name for column in self._data.features]
        if name not in names:
            hint = format_suggestion(name, names)
            raise InputError(f"{setting} names {name!r}, which is not a column to learn from.{hint}")
        return names.index(name)

    def _list_previous_words(self, column: Column) -> Sequence[Word]:
        """Return the previous model's words, unless the column now has another kind."""
        words = self._previous.words.get(column.name, ()) if self._previous else ()
        return () if any(bool(word.rises or word.falls) > column.is_numeric for word in words) else words

    def _list_words(self, index: int, typed: Any = None) -> list[Word]:
        """Return the words that the user can name: their own, or else the previous model's and the default ones."""
        column = self._data.features[index]
        if index in self._own_words:
            return [*self._own_words[index], *(create_code_word(column, [code]) for code in column.codes)]
        defaults = create_default_words(column, self._data.profiles.get(column.name), {str(typed)} - {*WORD_SYNONYMS})
        return list({word.name: word for word in (*defaults, *self._list_previous_words(column))}.values())

    def _create_grid(self, index: int, typed_words: Iterable[Word]) -> Grid:
        column = self._data.features[index]
        used = (
            {c.word for c in self._previous.list_conditions() if c.column == column.name} if self._previous else set()
        )
        words = [*typed_words, *self._own_words.get(index, ())]
        words += [word for word in self._list_previous_words(column) if word.name in used]
        corners = dict.fromkeys(corner for word in words for corner in (*(word.rises or ()), *(word.falls or ())))
        return create_grid(column, self._data.profiles.get(column.name), self._data.row_count, list(corners))

    def _parse_condition(
        self, parts: Sequence[Any], setting: str, meaning: tuple[Relation, Word | None] | None = None
    ) -> tuple[int, Condition, Word]:
        """Parse `parts`. The stored `meaning` defines its word, unless the user has defined one of that name."""
        index = self._find_column(str(parts[0]), setting)
        column, (relation, word) = self._data.features[index], meaning or ("is", None)
        is_redefined = word and any(own.name == word.name for own in self._own_words.get(index, ()))
        needs_levels = not column.is_numeric and relation not in ("is", "is not")
        if word and _is_word_of(word, column) and not (is_redefined or needs_levels):
            return index, Condition(column.name, relation, word.name), word
        words = self._list_words(index, parts[-1])
        condition, new_word = parse_condition(parts, self._data.features[index], words, setting)
        return index, condition, new_word or next((word for word in words if word.name == condition.word), Word(""))

    def _parse_pin(self, rule: PinnedRule, setting: str) -> tuple[_ParsedRule, Pin]:
        if not rule["if"] or not all(rule["if"]):
            raise InputError(f"{setting} has no condition.")
        output, sign = self._response.parse_outcome(rule["then"], setting)
        pin, meaning = (
            Pin(output, -sign if rule.get("lowers") else sign, rule.get("weight")),
            _parse_meaning(rule, setting),
        )
        conditions = [
            self._parse_condition(parts, setting, meaning.conditions[position] if meaning else None)
            for position, parts in enumerate(rule["if"])
        ]
        return _ParsedRule(conditions, meaning), pin

    def _parse_deletion(self, rule: DeletedRule) -> tuple[_ParsedRule, Deletion] | None:
        """Return None if the table lacks one of the rule's columns, or all categories of one of its conditions."""
        if not rule["if"] or not all(len(parts) in (2, 3) for parts in rule["if"]):
            raise InputError(f"Each rule in deleted needs conditions such as ['age', 'is', 'low'], not {rule['if']}.")
        indices = {column.name: index for index, column in enumerate(self._data.features)}
        conditions: list[Any] = []
        meaning = _parse_meaning(rule, "A rule in deleted")
        for position, (name, relation, *value) in enumerate(rule["if"]):
            if name not in indices:
                return None
            column = self._data.features[indices[name]]
            if value and not column.is_numeric:
                typed = value[0] if isinstance(value[0], list) else value
                present = [
                    c
                    for c in typed
                    if column.get_category_code(format_label(c)) < column.other_code or c == OTHER_CATEGORY
                ]
                if not present and relation == "is":
                    return None
                value = [present[0] if len(present) == 1 else present]
            conditions.append((indices[name], None, None))
            with suppress(InputError):  # The column no longer has the word, so the deletion applies to all of it.
                stored = meaning.conditions[position] if meaning else None
                conditions[-1] = self._parse_condition([name, relation, *value], "deleted", stored)
        output, columns = self._response.parse_outcome(rule["then"], "deleted")[0], frozenset(c[0] for c in conditions)
        deletion = Deletion(output, columns, None, rule.get("exact", False), _format_premise(rule["if"]))
        return _ParsedRule(conditions, meaning), deletion

    def _parse_monotone(self, setting: Mapping[str, Any]) -> np.ndarray:
        signs, output_count = np.zeros(len(self._data.features), np.int64), self._response.loss.output_count
        if setting and output_count > 1:
            raise InputError(f"monotone needs a table with two classes, and this one has {output_count}.")
        for name, outcome in setting.items():
            column = self._data.features[index := self._find_column(name, "monotone")]
            if not (column.is_numeric or column.levels):
                raise InputError(
                    f"monotone names {name!r}, whose categories have no order. Give it one, as in "
                    f"ordered={{{name}: [lowest, ..., highest]}}."
                )
            signs[index] = self._response.parse_outcome(outcome, f"monotone for {name!r}")[1]
        return signs

    def _fix_words(self, index: int, edited: Sequence[_ParsedRule]) -> None:
        """Fix a column's lines if the user gave its words, or pinned or deleted a line of its main effect."""
        column, previous = self._data.features[index], self._previous
        effect = next((e for e in previous.main_effects if e.column == column.name), None) if previous else None
        stored = [rule.meaning for rule in edited if rule.meaning and rule.meaning.lines]
        conditions = [rule.conditions[0][1] for rule in edited]
        if index in self._own_words:
            lines, reference = list_custom_lines(column, self._own_words[index])
        elif stored:
            missing = Condition(column.name, "is missing"), Word("")
            lines = [(Condition(column.name, "is", word.name), word) if word else missing for word in stored[0].lines]
            reference = stored[0].reference
        elif previous and effect and any(line.condition and line.condition in conditions for line in effect.lines):
            listed = [line.condition for line in effect.lines if line.condition]
            lines, reference = [(c, previous.get_word(c) if c.word else Word("")) for c in listed], effect.reference
        else:
            return
        if all(_is_word_of(word, column) for condition, word in lines if condition.word):
            terms = [self.constraints.create_term(index, *line) for line in lines]
            self.constraints.fixed_words[index] = FixedWords(terms, reference)

    def _add_pin(self, conditions: Sequence[tuple[int, Condition, Word]], pin: Pin, setting: str) -> None:
        constraints, terms = (
            self.constraints,
            tuple(sorted({self.constraints.create_term(*parts) for parts in conditions})),
        )
        column = terms[0].column
        is_line = (
            len(terms) == 1 and column in constraints.fixed_words and terms[0] in constraints.list_fixed_terms(column)
        )
        for index, condition, word in () if is_line else conditions:
            direction = get_monotone_direction(condition.relation, word, self._data.features[index])
            if constraints.monotone[index] and direction not in (None, pin.sign * constraints.monotone[index]):
                raise InputError(f"{setting} goes against a monotone direction.")
        constraints.pins.setdefault(Feature(Kind.MAIN if is_line else Kind.PINNED, terms), []).append(pin)
