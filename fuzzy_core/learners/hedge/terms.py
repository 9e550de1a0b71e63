"""The features that a model is a weighted sum of, their look-up tables over the bins, and the lines that they take.

A numeric main effect is a sum of ramps that all start at one knot, its anchor. Each ramp adds one bend, so adding or
dropping a feature adds or drops a word. A categorical main effect is a sum of sets of categories, and its groups are
the categories that no set separates.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from fuzzy_core.fuzzy_sets.membership import evaluate_s_curve
from fuzzy_core.learners.hedge.binning import Grid, find_algebra_knots, get_default_measures
from fuzzy_core.model.rule_base import CATEGORIES_PER_LINE, count_set_lines, count_table_lines

MAX_BINS = 256
LOOKUP, RAMP, MASK = range(3)  # How a kernel computes a term.
MAX_MASK_BINS = 32
SET, GIVEN = -1, -2  # In place of a term's `start`.


class Term(NamedTuple):
    """A condition on one column.

    A ramp holds not at all at knot `start` and fully at knot `end`, so it falls if `start` is the greater. A SET
    holds in the bins that are its `members`. A GIVEN term is the user's look-up table number `end`.
    """

    column: int
    start: int = SET
    end: int = SET
    members: tuple[int, ...] = ()

    @property
    def is_ramp(self) -> bool:
        return self.start >= 0


class Kind(IntEnum):
    INTERCEPT = 0
    MAIN = 1
    CELL = 2  # Of a pair table.
    RULE = 3
    PINNED = 4


Premise = tuple[Term, ...]  # Sorted.


class Feature(NamedTuple):
    kind: Kind
    terms: Premise

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(term.column for term in self.terms)


INTERCEPT = Feature(Kind.INTERCEPT, ())


class Individual(NamedTuple):
    """A whole model."""

    features: tuple[Feature, ...]  # Sorted, so the intercept is first and each column's main effect is contiguous.
    weights: np.ndarray  # By [output, feature]. Zero where an output does not use a feature.

    @classmethod
    def from_columns(cls, weights: Mapping[Feature, np.ndarray]) -> Individual:
        features = sorted(feature for feature, column in weights.items() if column.any() or feature == INTERCEPT)
        return cls(tuple(features), np.column_stack([weights[feature] for feature in features]))

    def to_columns(self) -> dict[Feature, np.ndarray]:
        return dict(zip(self.features, self.weights.T, strict=True))

    def expand_weights(self, features: Sequence[Feature]) -> np.ndarray:
        """Return the weights by [output, feature] for other `features`, with zero for those that the model lacks."""
        columns, zero = self.to_columns(), np.zeros(len(self.weights))
        return np.column_stack([columns.get(feature, zero) for feature in features])


class PackedPremises(NamedTuple):
    """Premises as kernels read them. Terms are sorted by column.

    A LOOKUP term's degree is its entry in `lookups`. A RAMP's is that entry, less an origin and times a slope, clipped
    to between 0 and 1. A MASK's is the bit of the row's bin in an integer.
    """

    lookups: np.ndarray  # float32 [term, bin]
    columns: np.ndarray  # [term]
    forms: np.ndarray  # [term, 3]: LOOKUP; or RAMP, origin and slope; or MASK and its bits.
    terms: np.ndarray  # [premise, condition]: indices of terms, padded with -1.


@dataclass(frozen=True)
class TermSpace:
    """Every column's grid. An array "by bin" without a column has the bins of all columns, from `offsets` on."""

    grids: Sequence[Grid]
    bin_weights: np.ndarray  # By bin: the weight of its rows.
    given_lookups: Sequence[np.ndarray] = ()
    fixed_lines: Mapping[int, Sequence[int]] = field(default_factory=dict)  # Of the columns whose words are fixed.
    _lookups: dict[Term, np.ndarray] = field(default_factory=dict)
    _groups: dict[tuple[int, frozenset[Term]], list[tuple[int, ...]]] = field(default_factory=dict)
    _main_lookups: dict[Term, np.ndarray] = field(default_factory=dict)
    _packed_terms: dict[tuple[Term, bool], tuple[np.ndarray, tuple[float, ...]]] = field(default_factory=dict)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum([0, *(grid.bin_count for grid in self.grids)])

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in zip(self.offsets[:-1].tolist(), self.offsets[1:].tolist(), strict=True)]

    @cached_property
    def shares(self) -> list[np.ndarray]:
        """By [column][ordinary bin]: its share of the weight of the column's ordinary values."""
        weights = [
            self.bin_weights[span][: grid.missing_bin] for span, grid in zip(self.spans, self.grids, strict=True)
        ]
        return [part / max(part.sum(), 1e-300) for part in weights]

    @cached_property
    def algebra_knots(self) -> list[list[int]]:
        """By [column]: the knots at which the default fuzziness measures put its words."""
        return [find_algebra_knots(grid, get_default_measures()).tolist() for grid in self.grids]

    @cached_property
    def special_bins(self) -> list[list[int]]:
        """By [column]: the bins of missing values and special codes that hold rows."""
        return [
            [grid.missing_bin + index for index in np.flatnonzero(self.bin_weights[span][grid.missing_bin :]).tolist()]
            for span, grid in zip(self.spans, self.grids, strict=True)
        ]

    @cached_property
    def default_bins(self) -> list[int]:
        """By [column]: the bin whose group takes in unlisted categories, or -1 for a column with an order."""
        return [
            -1
            if grid.column.is_numeric or grid.column.levels
            else len(shares) - 1
            if grid.column.pooled
            else int(shares.argmax())
            for grid, shares in zip(self.grids, self.shares, strict=True)
        ]

    def apply_s_curves(self, words: Mapping[int, Sequence[int]]) -> TermSpace:
        """Return the space in which a ramp follows an S between each two of a column's `words`, which are knots."""
        grids = list(self.grids)
        for column, indices in words.items():
            if indices:
                grid, knots = grids[column], grids[column].knots[list(indices)]
                positions = np.interp(grid.values, knots, np.arange(len(knots)))
                curved = positions // 1 + [evaluate_s_curve(position % 1) for position in positions]
                grids[column] = grid._replace(values=np.interp(curved, np.arange(len(knots)), knots))
        return TermSpace(grids, self.bin_weights, self.given_lookups, self.fixed_lines)

    def is_special(self, term: Term) -> bool:
        return term.start == SET and term.members[0] >= self.grids[term.column].missing_bin

    def get_lookup(self, term: Term) -> np.ndarray:
        """Return the term's degree in each bin of its column."""
        if (lookup := self._lookups.get(term)) is None:
            grid = self.grids[term.column]
            self._lookups[term] = lookup = np.zeros(grid.bin_count)
            if term.is_ramp:
                lookup[: grid.missing_bin] = evaluate_ramp(grid, term, grid.values)
            elif term.start == SET:
                lookup[list(term.members)] = 1
            else:
                lookup[:] = self.given_lookups[term.end]
        return lookup

    def get_center(self, term: Term) -> float:
        """Return what a main effect subtracts from the term at ordinary values.

        A missing value or special code without a feature of its own then has the column's mean effect.
        """
        if term.start == GIVEN:
            return 0.0
        return float(self.get_lookup(term)[: self.grids[term.column].missing_bin] @ self.shares[term.column])

    def get_main_lookup(self, term: Term) -> np.ndarray:
        if (lookup := self._main_lookups.get(term)) is None:
            self._main_lookups[term] = lookup = self.get_lookup(term).copy()
            lookup[: self.grids[term.column].missing_bin] -= self.get_center(term)
        return lookup

    def compute_ridge(self, terms: Sequence[Term], lookups: np.ndarray) -> np.ndarray:
        """Return the prior precision of main-effect features, from their `terms` and `lookups`.

        It penalizes the effect as a function, by its steps and its spread, and so does not depend on the anchor. An
        indicator of one of two values has 1.
        """
        grid = self.grids[terms[0].column]
        ordinary, special = lookups[:, : grid.missing_bin], lookups[:, grid.missing_bin :]
        if any(term.is_ramp for term in terms):  # At the knots, where an effect could swing unseen by the bins' means.
            ordinary = self._evaluate_at_knots(terms)
        centered = ordinary - ordinary.sum(axis=1, keepdims=True) / ordinary.shape[1]
        steps = (ordinary[:, 1:] - ordinary[:, :-1]) * math.sqrt(0.5)
        local = steps if grid.column.is_numeric or grid.column.levels else centered
        return local @ local.T + centered @ centered.T * (2 / ordinary.shape[1]) + special @ special.T

    def _evaluate_at_knots(self, terms: Sequence[Term]) -> np.ndarray:
        """Return by [term, knot] the degrees of one column's ramps, and 0 for its other terms."""
        knots = self.grids[terms[0].column].knots
        starts, ends = knots[np.array([(term.start, term.end) for term in terms]).clip(0, len(knots) - 1).T[:, :, None]]
        is_ramp = np.array([[term.is_ramp] for term in terms])
        return ((knots - starts) / np.where(is_ramp, ends - starts, np.inf)).clip(0, 1)

    def get_complement(self, term: Term) -> Term | None:
        """Return the term that holds for the other ordinary values, if there is one."""
        if term.is_ramp:
            return Term(term.column, term.end, term.start)
        grid = self.grids[term.column]
        if term.start == GIVEN or self.is_special(term):
            return None
        members = set(term.members)
        others = tuple(index for index in range(grid.missing_bin) if index not in members)
        return Term(term.column, members=others) if others else None

    @cached_property
    def _centered_values(self) -> list[tuple[np.ndarray, float]]:
        """By [column]: its bins' values less their median, in float32 and NaN where not ordinary; and that median."""
        columns = []
        for grid in self.grids:
            values, median = np.full(MAX_BINS, np.nan, np.float32), float(grid.values[len(grid.values) // 2])
            values[: grid.missing_bin] = np.clip(grid.values - median, -1e15, 1e15)
            columns.append((values, median))
        return columns

    def _pack_term(self, term: Term, is_crisp: bool) -> tuple[np.ndarray, tuple[float, ...]]:
        """Return the term's rows of `lookups` and `forms`, in the fastest form that gives its degrees."""
        grid, degrees = self.grids[term.column], self.get_lookup(term)
        degrees = degrees >= 0.5 if is_crisp else degrees
        if term.is_ramp:
            values, median = self._centered_values[term.column]
            start, end = float(grid.knots[term.start]), float(grid.knots[term.end])
            origin, slope = start - median, 1 / (end - start)
            if is_crisp:  # A step, just before the first value at which the ramp holds.
                outside = values[: grid.missing_bin][~degrees[: grid.missing_bin]]
                origin = float(outside[-1 if slope > 0 else 0]) if len(outside) else np.nan
                slope = math.copysign(1e20, slope)
            if max(abs(origin), abs(slope)) <= 1e20:
                computed = (values[: grid.missing_bin] - np.float32(origin)) * np.float32(slope)
                if np.abs(np.minimum(np.maximum(computed, 0), 1) - degrees[: grid.missing_bin]).max() < 1e-5:
                    return values, (RAMP, origin, slope)
        lookup = np.zeros(MAX_BINS, np.float32)
        lookup[: grid.bin_count] = degrees
        if term.start == SET and grid.bin_count <= MAX_MASK_BINS:
            return lookup, (MASK, sum(1 << index for index in term.members), 0)
        return lookup, (LOOKUP, 0, 0)

    def pack_premises(self, premises: Sequence[Premise], is_crisp: bool = False) -> PackedPremises:
        """If `is_crisp`, a term holds fully where its degree is at least a half, and else not at all."""
        indices = {term: index for index, term in enumerate(sorted({term for terms in premises for term in terms}))}
        width = max(max(map(len, premises), default=0), 2)
        rows = [([indices[term] for term in terms] + [-1] * width)[:width] for terms in premises]
        for term in indices:
            if (term, is_crisp) not in self._packed_terms:
                self._packed_terms[term, is_crisp] = self._pack_term(term, is_crisp)
        packed = [self._packed_terms[term, is_crisp] for term in indices]
        return PackedPremises(
            np.array([lookup for lookup, _ in packed], np.float32).reshape(-1, MAX_BINS),
            np.array([term.column for term in indices], np.int64),
            np.array([form for _, form in packed], float).reshape(-1, 3),
            np.array(rows, np.int64).reshape(-1, width),
        )

    def group_categories(self, column: int, terms: Iterable[Term]) -> list[tuple[int, ...]]:
        """Return the groups of a categorical column's bins that none of `terms` separates, by first member.

        A group of ordered categories is a run of consecutive levels.
        """
        key = column, frozenset(terms)
        if (groups := self._groups.get(key)) is None:
            grid, starts = self.grids[column], np.arange(self.grids[column].missing_bin)
            lookups = np.array([0 * starts, *(self.get_lookup(term)[: grid.missing_bin] for term in key[1])])
            order = starts if grid.column.levels else np.lexsort(lookups)
            bounds = [0, *starts[1:][np.diff(lookups[:, order]).any(axis=0)].tolist(), len(order)]
            members = order.tolist()
            self._groups[key] = groups = sorted(tuple(members[start:stop]) for start, stop in pairwise(bounds))
        return groups

    def count_group_lines(self, column: int, members: Sequence[int]) -> int:
        """The group that takes in unlisted categories is printed as "any other value", on one line."""
        return 1 if self.default_bins[column] in members else count_set_lines(len(members))

    def count_condition_lines(self, term: Term) -> int:
        """A set that takes in unlisted categories is printed as "is not" the others."""
        grid = self.grids[term.column]
        if term.start != SET or grid.column.levels or self.is_special(term):
            return 1
        is_long = grid.column.pooled or len(term.members) > CATEGORIES_PER_LINE
        is_negated = is_long and self.default_bins[term.column] in term.members
        return count_set_lines(grid.missing_bin - len(term.members) if is_negated else len(term.members))

    def count_rule_lines(self, terms: Premise) -> int:
        """Two slopes on one column are one condition: a run of its words."""
        line_count, ramp_column = 0, -1
        for term in terms:
            if term.start < 0:
                line_count += self.count_condition_lines(term)
            elif term.column != ramp_column:
                line_count, ramp_column = line_count + 1, term.column
        return line_count

    def count_axis_lines(self, column: int, terms: Iterable[Term]) -> list[int]:
        """Return the lines of each word that `terms` cut a column into, as one axis of a pair table."""
        if self.grids[column].column.is_numeric:
            return [1] * (len({frozenset((term.start, term.end)) for term in terms}) + 1)
        return [self.count_group_lines(column, group) for group in self.group_categories(column, terms)]

    def list_main_lines(self, column: int, terms: Sequence[Term]) -> list[int]:
        """Return the lines of each word of a main effect. `terms` includes those of interactions, which share them."""
        specials = [1] * len(self.special_bins[column])
        if column in self.fixed_lines:
            return list(self.fixed_lines[column])
        if self.grids[column].column.is_numeric:
            return [1] * max(len(list_knots(terms)), 1) + specials
        return self.count_axis_lines(column, terms) + specials

    def count_lines(self, features: Sequence[Feature]) -> int:
        terms = collect_terms(features)
        main_columns = {feature.terms[0].column for feature in features if feature.kind == Kind.MAIN}
        line_count = sum(sum(self.list_main_lines(column, terms[column])) for column in main_columns)
        for pair, cells in collect_tables(features).items():
            axes = [self.count_axis_lines(pair[side], [cell.terms[side] for cell in cells]) for side in (0, 1)]
            line_count += min(count_table_lines(sum(rows), len(columns)) for rows, columns in (axes, axes[::-1]))
        rules = (feature for feature in features if feature.kind >= Kind.RULE)
        return line_count + sum(self.count_rule_lines(rule.terms) for rule in rules)


def evaluate_ramp(grid: Grid, term: Term, values: np.ndarray) -> np.ndarray:
    start, end = grid.knots[term.start], grid.knots[term.end]
    return np.minimum(np.maximum((values - start) / (end - start), 0), 1)


def list_knots(terms: Iterable[Term]) -> list[int]:
    return sorted({knot for term in terms if term.is_ramp for knot in (term.start, term.end)})


def collect_terms(features: Iterable[Feature], kinds: Iterable[Kind] = tuple(Kind)[:-1]) -> dict[int, list[Term]]:
    """Return the distinct terms of the features of these `kinds` by column. By default that excludes pinned rules."""
    terms: dict[int, list[Term]] = defaultdict(list)
    for term in dict.fromkeys(term for feature in features if feature.kind in kinds for term in feature.terms):
        terms[term.column].append(term)
    return terms


def collect_tables(features: Iterable[Feature]) -> dict[tuple[int, ...], list[Feature]]:
    tables = defaultdict(list)
    for feature in features:
        if feature.kind == Kind.CELL:
            tables[feature.columns].append(feature)
    return tables


class Design:
    """Sorted features as matrices. The intercept and the main effects are functions of one column's bin."""

    def __init__(self, space: TermSpace, features: Sequence[Feature]) -> None:
        self.space, self.features = space, tuple(features)
        self.main_count = sum(feature.kind <= Kind.MAIN for feature in features)
        self.blocks: dict[int, slice] = {}  # By column: the features of its main effect.
        self.lookups: dict[int, np.ndarray] = {}  # By column, and then [feature, bin].
        start = 1
        for column, run in groupby(features[1 : self.main_count], lambda feature: feature.terms[0].column):
            self.lookups[column] = np.array([space.get_main_lookup(feature.terms[0]) for feature in run])
            self.blocks[column] = slice(start, start := start + len(self.lookups[column]))

    @cached_property
    def interactions(self) -> PackedPremises:
        return self.space.pack_premises([feature.terms for feature in self.features[self.main_count :]])

    def compute_tables(self, weights: np.ndarray) -> np.ndarray:
        """Return the main effects by [output, bin]."""
        tables = np.zeros((len(weights), self.space.offsets[-1]))
        for column, block in self.blocks.items():
            tables[:, self.space.spans[column]] = weights[:, block] @ self.lookups[column]
        return tables

    def project_histogram(self, histogram: np.ndarray) -> np.ndarray:
        """From sums by [output, bin], return those weighted by the intercept and each main-effect feature."""
        sums = np.empty((len(histogram), self.main_count))
        sums[:, 0] = histogram[:, self.space.spans[0]].sum(axis=1)
        for column, block in self.blocks.items():
            sums[:, block] = histogram[:, self.space.spans[column]] @ self.lookups[column].T
        return sums

    @cached_property
    def main_ridge(self) -> np.ndarray:
        ridge = np.zeros((len(self.features),) * 2)
        for column, block in self.blocks.items():
            terms = [feature.terms[0] for feature in self.features[block]]
            ridge[block, block] = self.space.compute_ridge(terms, self.lookups[column])
        return ridge

    def compute_ridge(self, strengths: Sequence[float]) -> np.ndarray:
        """Return the prior precision by [feature, feature]. `strengths` is for main effects and for interactions."""
        is_interaction = np.arange(len(self.features)) >= self.main_count
        return strengths[0] * self.main_ridge + np.diag(strengths[1] * is_interaction)
