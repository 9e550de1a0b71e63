"""One column as bins, the positions that its words may take, and the hedge algebra that places and names them.

Ordinary values take a column's first bins. Then come one bin for missing values, one for each special code, and one
for an ordered category that training did not list.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.numeric_profile import WeightedValues
from fuzzy_core.fuzzy_sets.hedge_algebra import WORD_NAMES, FuzzinessMeasures, compute_word_layout, list_words
from fuzzy_core.fuzzy_sets.membership import Word
from fuzzy_core.fuzzy_sets.vocabulary import create_category_word, create_code_word
from fuzzy_core.learners.hedge.params import TUNING

WORDS = tuple(word for word in list_words(3) if not word.startswith("VL"))  # "very slightly" prints as two hedges.
PLAIN_WORDS = ("VV-", "V-", "-", "L-", "W", "L+", "+", "V+", "VV+")
TAIL_RANKS = np.array([0.0005, 0.002, 0.005, 0.01])
MAX_COUNT_VALUES = 25  # A column of at most this many integers gets words that are named by number.
MIN_TAIL_ROWS = 5
SPIKE_SHARE = 1 / 16  # A value with this share of the rows has a bin of its own, and counts only this much in a rank.
MAX_MAGNITUDE = 1e150  # Keeps differences finite.
MAX_MIDDLE_EDGES = 64
MAX_GIVEN_KNOTS = 30
DAY_DIVISORS = np.array([1, 4, 24, 48, 96, 288, 1440, 86_400])[:, None]
MONTH_STEPS = np.array([120, 12, 6, 3, 1])[:, None]
DAYS_PER_MONTH = 365.2425 / 12
LAST_DAY = 2_900_000  # About the year 9999.


class Measures(NamedTuple):
    """The fuzziness measures that place a column's words (Ho et al. 2012)."""

    fm_low: float  # fm(c-)
    mu_little: float  # mu(L)


class Grid(NamedTuple):
    column: Column
    edges: np.ndarray  # An ordinary value's bin is the number of edges that it reaches.
    values: np.ndarray  # The mean value of each ordinary bin. For categories, their indices.
    knots: np.ndarray  # The values at which a word may hold fully. Empty for categories.
    ranks: np.ndarray  # Of the knots, from 0 to 1.
    spikes: np.ndarray  # Indices of the knots at and just above a value that many rows share.
    is_count: bool = False  # Whether its words are named by their numbers.

    @property
    def missing_bin(self) -> int:
        return len(self.values)

    @property
    def bin_count(self) -> int:
        return len(self.values) + 1 + len(self.column.codes) + bool(self.column.levels)


def create_grid(
    column: Column, profile: WeightedValues | None, row_count: int, given_knots: Sequence[float] = ()
) -> Grid:
    """Numbers get round knots at about equal steps of rank, and `given_knots`, such as those of a previous model."""
    if profile is None or not column.is_numeric:
        indices = np.arange(len(column.levels) or len(column.categories) + column.pooled or 1, dtype=float)
        return Grid(column, indices[1:], indices, np.empty(0), np.empty(0), np.empty(0, np.intp))
    values, shares = (
        np.clip(profile.values, -MAX_MAGNITUDE, MAX_MAGNITUDE),
        profile.weight_sums / profile.weight_sums.sum(),
    )
    capped = _cap_spikes(shares)
    ranks = np.cumsum(capped) - capped / 2
    is_spike = (shares >= SPIKE_SHARE) & (shares > capped)
    has_few_values = len(values) <= (MAX_COUNT_VALUES if column.whole else 3)
    if has_few_values:
        knots = spike_knots = values
    else:
        tails = TAIL_RANKS[row_count * shares[~is_spike].sum() * TAIL_RANKS >= MIN_TAIL_ROWS]
        step_share = max(TUNING.min_grid_share, MIN_TAIL_ROWS / row_count)
        inner = np.linspace(0, 1, int(np.clip(shares[~is_spike].sum() / step_share, 6, TUNING.grid_points)) + 1)[1:-1]
        positions = np.searchsorted(np.cumsum(capped)[:-1], np.r_[tails, inner, 1 - tails])
        points = values[np.unique(np.append(positions, np.flatnonzero(is_spike)))]
        points = np.append(2 * points[0] - points[min(1, len(points) - 1)], points)
        rounded = np.where(
            np.isin(points, values[is_spike]), points, np.append(points[0], _round_points(points, column))
        )[1:]
        knots = np.unique(np.clip(rounded, values[0], values[-1])) + 0.0
        above = np.minimum(np.searchsorted(knots, values[is_spike]) + 1, len(knots) - 1)
        spike_knots = np.append(values[is_spike], knots[above])
    knots = np.union1d(knots, given_knots[:MAX_GIVEN_KNOTS])

    is_frequent = (shares >= SPIKE_SHARE / 2)[:-1]
    middles = (knots[1:] + knots[:-1])[:MAX_MIDDLE_EDGES] / 2  # Two bins show a slope between neighboring knots.
    edges = np.unique(np.concatenate([knots, middles, values[:-1][is_frequent], values[1:][is_frequent]]))
    starts = np.unique(np.searchsorted(values, edges))
    starts = starts[(starts > 0) & (starts < len(values))]
    edges = edges[np.searchsorted(edges, values[starts], side="right") - 1]
    first, last = np.append(0, starts), np.append(starts, len(values)) - 1
    means = np.add.reduceat(values * shares, first) / np.add.reduceat(shares, first)
    is_count = has_few_values or (column.whole and column.kind == "number" and _is_mostly_small(values, shares))
    spikes = np.flatnonzero(np.isin(knots, spike_knots))
    means = np.clip(means, values[first], values[last])
    return Grid(column, edges, means, knots, np.interp(knots, values, ranks), spikes, is_count)


def _cap_spikes(shares: np.ndarray) -> np.ndarray:
    """Return `shares` with the largest lowered until none is over SPIKE_SHARE of their sum, normalized to 1."""
    largest = np.sort(shares)[::-1][: round(1 / SPIKE_SHARE)]
    caps = (1 - np.cumsum(largest) + largest) * SPIKE_SHARE / (1 - SPIKE_SHARE * np.arange(len(largest)))
    is_below = largest <= caps
    capped = np.minimum(shares, caps[is_below.argmax()] if is_below.any() else largest[-1])
    return capped / capped.sum()


def _is_mostly_small(values: np.ndarray, shares: np.ndarray) -> bool:
    """Check that most values are from 0 to 10, as in a count. Many zeros alone do not make an amount a count."""
    rank = max(0.9, 1 - (1 - shares[0]) / 2)
    return bool(values[0] >= 0 and values[np.searchsorted(np.cumsum(shares)[:-1], rank)] <= 10)


def _round_points(points: np.ndarray, column: Column) -> np.ndarray:
    """Return the roundest value near each ascending point but the first, at most halfway to a neighbor."""
    below = np.diff(points) / 2
    above, exact = np.append(below[1:], below[-1:]), points[1:]
    low, high = exact - np.minimum(below, 3 * above), exact + np.minimum(above, 3 * below)
    if column.kind == "number":
        options = _list_round_numbers(exact, low, high, column.whole)
    else:
        options = np.rint(exact * DAY_DIVISORS) / DAY_DIVISORS
    if column.kind == "date":
        months = (
            np.rint(np.clip(exact, -LAST_DAY, LAST_DAY) / DAYS_PER_MONTH / MONTH_STEPS).astype(np.int64) * MONTH_STEPS
        )
        firsts = months.astype("datetime64[M]").astype("datetime64[D]").astype(float)
        options = firsts if column.notation and column.notation.months else np.vstack([firsts, options])
    options = np.vstack([options, exact])
    return options[((low <= options) & (options <= high)).argmax(axis=0), np.arange(len(exact))]


def _list_round_numbers(points: np.ndarray, low: np.ndarray, high: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return by [step, point] the multiple of ..., 50, 10, 5, 1, 0.5, ... that is nearest to lying in each interval."""
    top = np.floor(np.log10(np.maximum(np.abs(low), np.abs(high)) + 1e-100)) + 1
    powers = top - np.arange(15).repeat(2)[:, None]
    powers = np.maximum(powers, 0) if is_integer else powers
    factors, tens = np.tile([5.0, 1.0], 15)[:, None], 10.0 ** np.abs(powers)
    steps = np.where(powers < 0, factors / tens, factors * tens)
    times = factors * np.minimum(np.maximum(np.rint(points / steps), np.ceil(low / steps)), np.floor(high / steps))
    return np.where(powers < 0, times / tens, times * tens)  # Dividing integers gives the decimal's own float.


def get_default_measures() -> Measures:
    return Measures(0.5, TUNING.mu_little)


def compute_semantic_points(fm_low: np.ndarray | float, mu_little: np.ndarray | float) -> np.ndarray:
    """Return the rank of each of WORDS, by [..., word]: the semantically quantifying mapping of Ho et al. (2012)."""
    low, little = np.broadcast_arrays(fm_low, mu_little)
    zero = np.zeros(low.shape)
    cores = compute_word_layout(FuzzinessMeasures(zero, low, zero, 1 - low, zero, little, zero, 1 - little), 3).cores
    return np.stack([cores[word][0] for word in WORDS], axis=-1)


@cache
def get_default_points(measures: Measures) -> np.ndarray:
    return compute_semantic_points(*measures)


def find_nearest_knots(grid: Grid, ranks: np.ndarray) -> np.ndarray:
    return np.searchsorted((grid.ranks[1:] + grid.ranks[:-1]) / 2, ranks)


def find_algebra_knots(grid: Grid, measures: Measures) -> np.ndarray:
    """Return the indices of the knots at which `measures` put the words, and those of the spikes."""
    return np.union1d(find_nearest_knots(grid, get_default_points(measures)), grid.spikes)


def name_words(grid: Grid, knots: Sequence[int], reserved: Collection[str] = ()) -> list[str] | None:
    """Give each knot the word whose default rank is nearest to the middle of its rows, keeping the words in order.

    Return None if the knots outnumber the words that are not `reserved`.
    """
    words = [word for word in WORDS if WORD_NAMES[word] not in reserved]
    if len(knots) > len(words):
        return None
    points = get_default_points(get_default_measures())[[WORDS.index(word) for word in words]]
    positions = grid.knots[list(knots)]
    bounds = np.r_[0, np.interp((positions[1:] + positions[:-1]) / 2, grid.knots, grid.ranks), 1]
    middles = (bounds[1:] + bounds[:-1]) / 2
    costs = np.square(middles[:, None] - points) + 0.01 * ~np.isin(words, PLAIN_WORDS)
    for index in range(1, len(knots)):
        costs[index] += np.append(np.inf, np.minimum.accumulate(costs[index - 1])[:-1])
    chosen = [len(words)]
    for row in costs[::-1]:
        chosen.append(int(row[: chosen[-1]].argmin()))
    return [WORD_NAMES[words[index]] for index in chosen[:0:-1]]


def create_default_words(
    column: Column, profile: WeightedValues | None, extra_names: Collection[str] = ()
) -> tuple[Word, ...]:
    """Return the words for an expert's rule, where the model has none. "High" holds however high the value is.

    A word starts to hold at the default point of the next plainer one, and holds fully at that of the next stronger.
    There are nine plain words, and those of `extra_names` that the algebra has.
    """
    if profile is None or not column.is_numeric:
        return tuple(create_category_word(column, [category]) for category in column.levels or column.categories)
    codes = tuple(create_code_word(column, [code]) for code in column.codes)
    grid = create_grid(column, profile, 1_000)
    if len(grid.knots) < 2:
        return codes
    knots = find_nearest_knots(grid, get_default_points(get_default_measures())).tolist()
    plain, middle = [0, *(WORDS.index(word) for word in PLAIN_WORDS), len(WORDS) - 1], WORDS.index("W")

    def find_slope(index: int) -> tuple[float, float]:
        low = knots[max((other for other in plain if other < index), default=0)]
        high = knots[min((other for other in plain if other > index), default=index)]
        low = min(low, len(grid.knots) - 2) if index > middle else min(low, max(high - 1, 0))
        return float(grid.knots[low]), float(grid.knots[max(high, low + 1)])

    slopes = {WORD_NAMES[word]: find_slope(index) for index, word in enumerate(WORDS)}
    words = [
        Word(name, *((None, slope) if index < middle else (slope, None)))
        for index, (name, slope) in enumerate(slopes.items())
    ]
    rises, falls = slopes["slightly low"], slopes["slightly high"]
    words[middle] = Word("medium", rises if rises[1] <= falls[0] else (falls[0], falls[0]), falls)
    names = {*extra_names, *(WORD_NAMES[word] for word in PLAIN_WORDS)}
    return (*(word for word in words if word.name in names), *codes)
