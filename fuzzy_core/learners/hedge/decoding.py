"""From features to the words, tables and rules of a saved model."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from fuzzy_core.fuzzy_sets.membership import Condition, Relation, Word
from fuzzy_core.fuzzy_sets.vocabulary import create_category_word, create_code_word, create_numeric_word
from fuzzy_core.learners.hedge.binning import name_words
from fuzzy_core.learners.hedge.constraints import UserConstraints
from fuzzy_core.learners.hedge.terms import (
    GIVEN,
    Design,
    Feature,
    Kind,
    Term,
    collect_tables,
    collect_terms,
    evaluate_ramp,
    list_knots,
)
from fuzzy_core.model.rule_base import CATEGORIES_PER_LINE, PairTable, RuleKind, count_table_lines


class Entry(NamedTuple):
    """A premise of the saved model, whose effect is `contrast` times the features' weights."""

    kind: RuleKind
    conditions: tuple[Condition, ...]
    contrast: np.ndarray
    feature: Feature | None = None  # If it stands for one feature alone.


class MainEffectLayout(NamedTuple):
    conditions: list[Condition | None]  # None is for the rows on which no other holds.
    values: np.ndarray  # Each feature's value on each line, by [line, feature].
    features: list[Feature | None]  # The feature of each line that the user fixed.
    ordered_count: int  # The first lines, which have an order.
    reference: int | None = None  # If it is not free to be the commonest line.


class ScorecardDecoder:
    """The layout of one model. `words` has the words of its columns, by name."""

    def __init__(self, design: Design, constraints: UserConstraints) -> None:
        self._design, self._space, self._constraints = design, design.space, constraints
        self._terms = collect_terms(design.features)
        self._words: dict[int, dict[str, Word]] = {}
        self._partitions: dict[int, dict[int, Word]] = {}  # By column and knot.
        for column in sorted({column for feature in design.features for column in feature.columns}):
            self._name_words(column)
        self.main_effects = {column: self._lay_out_main_effect(column) for column in design.blocks}
        self.pair_tables: list[PairTable] = []
        self.interactions: list[Entry] = []
        for pair, cells in collect_tables(design.features).items():
            self._lay_out_table(pair, cells)
        for feature, contrast in zip(design.features, np.eye(len(design.features)), strict=True):
            if feature.kind >= Kind.RULE:
                conditions = tuple(
                    c for _, run in groupby(feature.terms, attrgetter("column")) for c in self._merge_terms(list(run))
                )
                self.interactions.append(Entry("interaction", conditions, contrast, feature))

    @property
    def words(self) -> dict[str, tuple[Word, ...]]:
        return {self._space.grids[column].column.name: tuple(words.values()) for column, words in self._words.items()}

    def _name_words(self, index: int) -> None:
        """The words of a partition take no name that the user's conditions on the column have."""
        grid, given = self._space.grids[index], self._constraints.given_words.get(index, {})
        column, knots = grid.column, list_knots(self._terms[index])
        slopes = [None, *pairwise(grid.knots[knots].tolist()), None]
        names = None if grid.is_count or not knots else name_words(grid, knots, given)
        partition = {
            knot: Word(names[i], *sides) if names else create_numeric_word(column, *sides)
            for i, (knot, sides) in enumerate(zip(knots, pairwise(slopes), strict=False))
        }
        singles = [create_category_word(column, [category]) for category in column.levels or column.categories]
        codes = [create_code_word(column, [code]) for code in column.codes]
        self._partitions[index] = partition
        self._words[index] = {word.name: word for word in (*partition.values(), *given.values(), *singles, *codes)}

    def _use_word(self, column: int, relation: Relation, word: Word) -> Condition:
        self._words[column].setdefault(word.name, word)
        return Condition(self._space.grids[column].column.name, relation, word.name)

    def _create_special_condition(self, column: int, special_bin: int) -> Condition:
        grid = self._space.grids[column]
        if special_bin == grid.missing_bin:
            return Condition(grid.column.name, "is missing")
        if grid.column.levels:
            return self._use_word(column, "is", create_category_word(grid.column, [], others=True))
        code = grid.column.codes[special_bin - grid.missing_bin - 1]
        return self._use_word(column, "is", create_code_word(grid.column, [code]))

    def _create_group_word(self, index: int, members: Sequence[int]) -> Word:
        column = self._space.grids[index].column
        names = column.levels or column.categories
        listed = [names[member] for member in members if member < len(names)]
        takes_others = self._space.default_bins[index] in members and (
            column.pooled or len(listed) > CATEGORIES_PER_LINE
        )
        return create_category_word(column, listed, takes_others)

    def _create_condition(self, term: Term) -> Condition:
        index, grid = term.column, self._space.grids[term.column]
        if term.start == GIVEN:
            return self._constraints.given_conditions[term.end]
        if self._space.is_special(term):
            return self._create_special_condition(index, term.members[0])
        if term.is_ramp:
            word = self._partitions[index][term.end]
            bound: Relation = "is at least" if term.end > term.start else "is at most"
            return self._use_word(index, bound if word.rises and word.falls else "is", word)
        members, levels = term.members, grid.column.levels
        if levels and 1 < len(members) == members[-1] - members[0] + 1:
            if members[0] == 0:
                return Condition(grid.column.name, "is at most", levels[members[-1]])
            if members[-1] == len(levels) - 1:
                return Condition(grid.column.name, "is at least", levels[members[0]])
        word, complement = self._create_group_word(index, members), self._space.get_complement(term)
        if word.others and complement and complement.members:
            return self._use_word(index, "is not", self._create_group_word(index, complement.members))
        return self._use_word(index, "is", word)

    def _create_run_condition(self, column: int, first_knot: int, last_knot: int) -> Condition:
        """Return the condition that the column has one of the words from `first_knot` to `last_knot`."""
        first, last = self._partitions[column][first_knot], self._partitions[column][last_knot]
        if first == last:
            return self._use_word(column, "is", first)
        if not first.rises:
            return self._use_word(column, "is at most", last)
        if not last.falls:
            return self._use_word(column, "is at least", first)
        if first.numeric:
            return self._use_word(
                column, "is", create_numeric_word(self._space.grids[column].column, first.rises, last.falls)
            )
        return self._use_word(column, "is", Word(f"{first.name} to {last.name}", first.rises, last.falls))

    def _merge_terms(self, terms: Sequence[Term]) -> list[Condition]:
        """Return the conditions for a rule's terms on one column. A rising and a later falling slope are one."""
        if len(terms) == 2 and 0 <= terms[0].start < terms[0].end <= terms[1].end < terms[1].start:
            return [self._create_run_condition(terms[0].column, terms[0].end, terms[1].end)]
        return list(map(self._create_condition, terms))

    def _evaluate_term(self, term: Term, points: Sequence[int]) -> np.ndarray:
        """Return the term's degree at `points`, which are knots of a numeric column and bins of any other."""
        grid = self._space.grids[term.column]
        if grid.column.is_numeric:
            return evaluate_ramp(grid, term, grid.knots[list(points)]) if term.is_ramp else np.zeros(len(points))
        return self._space.get_lookup(term)[list(points)]

    def _lay_out_main_effect(self, column: int) -> MainEffectLayout:
        space, features = self._space, self._design.features
        if fixed := self._constraints.fixed_words.get(column):
            lines = [Feature(Kind.MAIN, (term,)) for term in fixed.terms]
            has_remainder = fixed.reference == len(lines)
            values = np.array(
                [[line == feature for feature in features] for line in [*lines, *[None] * has_remainder]], float
            )
            given: list[Condition | None] = [self._create_condition(term) for term in fixed.terms]
            return MainEffectLayout(
                given + [None] * has_remainder, values, [*lines, *[None] * has_remainder], 0, fixed.reference
            )
        grid, specials = space.grids[column], space.special_bins[column]
        if grid.column.is_numeric:
            points = list(self._partitions[column])
            words = list(self._partitions[column].values())
        else:
            groups = space.group_categories(column, self._terms[column])
            points, words = [group[0] for group in groups], [self._create_group_word(column, group) for group in groups]
        if len(words) < 2:
            points, words = [], []
        conditions: list[Condition | None] = [self._use_word(column, "is", word) for word in words]
        conditions += [self._create_special_condition(column, index) for index in specials] + [None] * (not words)
        values = np.zeros((len(conditions), len(features)))
        for index in range(self._design.blocks[column].start, self._design.blocks[column].stop):
            (term,) = features[index].terms
            values[: len(points), index] = self._evaluate_term(term, points) - space.get_center(term)
            values[len(points) : len(points) + len(specials), index] = space.get_lookup(term)[specials]
        is_ordered = grid.column.is_numeric or bool(grid.column.levels)
        return MainEffectLayout(conditions, values, [None] * len(conditions), len(points) * is_ordered)

    def _lay_out_axis(self, column: int, terms: Sequence[Term]) -> tuple[list[Condition], list[int]]:
        """Return the runs of words that `terms` cut a column into, and a point of each for `_evaluate_term`."""
        grid = self._space.grids[column]
        if not grid.column.is_numeric:
            groups = self._space.group_categories(column, terms)
            words = (self._create_group_word(column, group) for group in groups)
            return [self._use_word(column, "is", word) for word in words], [group[0] for group in groups]
        partition = self._partitions[column]
        slopes = sorted({(min(term.start, term.end), max(term.start, term.end)) for term in terms})
        firsts, lasts = [min(partition), *(high for _, high in slopes)], [*(low for low, _ in slopes), max(partition)]
        return [self._create_run_condition(column, *ends) for ends in zip(firsts, lasts, strict=True)], firsts

    def _lay_out_table(self, pair: Sequence[int], cells: Sequence[Feature]) -> None:
        terms = [[cell.terms[side] for cell in cells] for side in (0, 1)]
        axes = [self._lay_out_axis(*side) for side in zip(pair, terms, strict=True)]
        degrees = [
            np.array([self._evaluate_term(t, points) for t in side])
            for side, (_, points) in zip(terms, axes, strict=True)
        ]
        lines = [self._space.count_axis_lines(*side) for side in zip(pair, terms, strict=True)]
        rows = min((0, 1), key=lambda side: (count_table_lines(sum(lines[side]), len(lines[1 - side])), side))
        self.pair_tables.append(PairTable(tuple(axes[rows][0]), tuple(axes[1 - rows][0])))
        indices = [self._design.features.index(cell) for cell in cells]
        for (row, first), (position, second) in product(enumerate(axes[rows][0]), enumerate(axes[1 - rows][0])):
            contrast = np.zeros(len(self._design.features))
            contrast[indices] = degrees[rows][:, row] * degrees[1 - rows][:, position]
            if contrast.any():
                self.interactions.append(Entry("pair_table", (first, second), contrast))

    def list_entries(self, references: Mapping[int, int]) -> list[Entry]:
        """Return every premise with an effect. `references` has each main effect's reference line, in reading order."""
        entries = []
        for column, reference in references.items():
            layout = self.main_effects[column]
            for index, condition in enumerate(layout.conditions):
                if condition and index != reference:
                    contrast = layout.values[index] - layout.values[reference]
                    entries.append(Entry("main_effect", (condition,), contrast, layout.features[index]))
        return entries + self.interactions
