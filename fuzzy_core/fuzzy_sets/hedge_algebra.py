"""The enlarged hedge algebra (Du et al. 2020), and the scaling from its [0, 1] domain to a column's units.

A word is written with its hedges first: "-" and "+" are the primary words, "L" (little) and "V" (very) the hedges,
and "0", "W" and "1" the constants. Parameters may be arrays of any one shape, such as [individual, column].
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.binning import Binning, compute_midranks
from fuzzy_core.numerics import kernel

CONSTANT_WORDS = ("0", "W", "1")
WORD_NAMES = {
    "0": "lowest",
    "VV-": "extremely low",
    "V-": "very low",
    "LV-": "quite low",
    "-": "low",
    "LL-": "fairly low",
    "L-": "slightly low",
    "VL-": "very slightly low",
    "W": "medium",
    "VL+": "very slightly high",
    "L+": "slightly high",
    "LL+": "fairly high",
    "+": "high",
    "LV+": "quite high",
    "V+": "very high",
    "VV+": "extremely high",
    "1": "highest",
}

Interval = tuple[np.ndarray, np.ndarray]

CLIPPED_TAIL_FRACTION = 0.02


class FuzzinessMeasures(NamedTuple):
    """Fuzziness measures. The first five sum to 1, and so do the last three.

    With no width for the constants and the core, this is the plain algebra of Ho et al. (2012).
    """

    fm_zero: np.ndarray  # fm(0)
    fm_low: np.ndarray  # fm(c-)
    fm_middle: np.ndarray  # fm(W)
    fm_high: np.ndarray  # fm(c+)
    fm_one: np.ndarray  # fm(1)
    mu_little: np.ndarray  # mu(L)
    mu_core: np.ndarray  # mu(h0)
    mu_very: np.ndarray  # mu(V)


class WordLayout(NamedTuple):
    intervals: dict[str, Interval]
    cores: dict[str, Interval]


def get_ordered_hedges(word: str) -> tuple[str, str]:
    """Return the hedges that move `word` left and right. V keeps a word's sign and L reverses it."""
    positive = word.endswith("+") == (word.count("L") % 2 == 0)
    return ("L", "V") if positive else ("V", "L")


@cache
def list_words(length: int) -> tuple[str, ...]:
    """List the constants and the words of at most `length` symbols, in semantic order."""

    def expand_word(word: str) -> list[str]:
        if len(word) > length:
            return []
        left, right = get_ordered_hedges(word)
        return [*expand_word(left + word), word, *expand_word(right + word)]

    return ("0", *expand_word("-"), "W", *expand_word("+"), "1")


def compute_word_layout(measures: FuzzinessMeasures, length: int) -> WordLayout:
    cuts = [np.zeros_like(measures.fm_zero), *np.cumsum(measures[:4], axis=0), np.ones_like(measures.fm_zero)]
    intervals = {word: (cuts[index], cuts[index + 1]) for index, word in enumerate(list_words(1))}
    cores = {word: intervals[word] for word in CONSTANT_WORDS}
    hedge_measures = {"L": measures.mu_little, "V": measures.mu_very}
    for word in sorted((word for word in list_words(length) if word not in CONSTANT_WORDS), key=len):
        start, end = intervals[word]
        left, right = get_ordered_hedges(word)
        core_start = start + hedge_measures[left] * (end - start)
        core_end = core_start + measures.mu_core * (end - start)
        cores[word] = core_start, core_end
        intervals[left + word], intervals[right + word] = (start, core_start), (core_end, end)
    return WordLayout(intervals, cores)


class ColumnScaler(NamedTuple):
    """Knots [column, knot], with their positions on [0, 1] by value and by rank."""

    knots: np.ndarray
    value_positions: np.ndarray
    rank_positions: np.ndarray
    knot_counts: np.ndarray

    @classmethod
    def from_binning(cls, binning: Binning, columns: np.ndarray, clip_tails: bool = False) -> ColumnScaler:
        """Build a scaler whose value positions span the column's range, or with `clip_tails` two outer quantiles."""
        knots = binning.values[columns]
        sizes = binning.value_bin_counts[columns]
        by_value = np.ones_like(knots)
        by_rank = np.ones_like(knots)
        for index, (column, size) in enumerate(zip(columns, sizes, strict=True)):
            values = knots[index, :size]
            ranks = compute_midranks(binning.weight_sums[column, :size])
            by_rank[index, :size] = (ranks - ranks[0]) / (ranks[-1] - ranks[0])
            if not clip_tails:
                values[[0, -1]] = binning.columns[column].low, binning.columns[column].high
            quantiles = [CLIPPED_TAIL_FRACTION, 1 - CLIPPED_TAIL_FRACTION]
            low, high = np.interp(quantiles, ranks, values) if clip_tails else values[[0, -1]]
            by_value[index, :size] = np.clip((values - low) / (high - low), 0, 1)
        return cls(knots, by_value, by_rank, sizes)

    def drop_inner_knots(self) -> ColumnScaler:
        """Return a scaler of each column's first and last knots. Without clipped tails or ranks, it is equivalent."""
        ends = np.column_stack([np.zeros_like(self.knot_counts), self.knot_counts - 1])
        knots, by_value, by_rank = (np.take_along_axis(array, ends, axis=1) for array in self[:3])
        return ColumnScaler(knots, by_value, by_rank, np.full(len(ends), 2))

    def to_column_units(self, corners: np.ndarray, rank_share: np.ndarray | float = 0.0) -> np.ndarray:
        """Scale `corners` [individual, column, ...]. A higher `rank_share` moves words towards dense regions."""
        shares = np.empty(corners.shape[:2])
        shares[:] = rank_share
        points = np.ascontiguousarray(corners).reshape(*shares.shape, math.prod(corners.shape[2:]))
        return _interpolate_knots(points, shares, *self).reshape(corners.shape)


@kernel
def _interpolate_knots(
    points: np.ndarray,
    shares: np.ndarray,
    knots: np.ndarray,
    by_value: np.ndarray,
    by_rank: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """Interpolate `points` [individual, column, point] from [0, 1] to their columns' units.

    `knots`, `by_value` and `by_rank` are by [column, knot], with `sizes` knots in use. A knot lies at
    (1 - share) * by_value + share * by_rank, for `shares` by [individual, column].
    """
    units = np.empty(points.shape)
    positions = np.empty(knots.shape[1])
    for individual in range(points.shape[0]):
        for column in range(points.shape[1]):
            share = shares[individual, column]
            size = sizes[column]
            knot = 0
            for i in range(size):
                positions[i] = (1 - share) * by_value[column, i] + share * by_rank[column, i]
            for index in range(points.shape[2]):
                point = points[individual, column, index]
                if abs(point) < np.inf:  # An open side, or an unused word, stays as it is.
                    while knot < size - 2 and positions[knot + 1] <= point:
                        knot += 1
                    while knot > 0 and positions[knot] > point:
                        knot -= 1
                    fraction = (point - positions[knot]) / (positions[knot + 1] - positions[knot])
                    point = knots[column, knot] + fraction * (knots[column, knot + 1] - knots[column, knot])
                units[individual, column, index] = point
    return units
