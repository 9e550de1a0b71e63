"""The words and conditions that a learner may use in a rule.

Words for categories, special codes and ranges are named after their content, so that a user's condition and a learned
one with the same meaning compare equal.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fuzzy_core.dataset.binning import Binning
from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Curve, Word, compile_conditions, fill_membership_tables

FULL_MEMBERSHIP = 128  # Full membership in a look-up table.
OTHER_CATEGORY = "another value"
STEPS_PER_SLOPE = 10
VECTOR_BINS = 16  # Tables are padded to a multiple of this, so that vectorised loops have no scalar remainder.

Slope = tuple[float, float]


class Vocabulary:
    """The conditions available to a search, sorted by column. A term is an index into `conditions`.

    An individual gives only `corners` by [fuzzy column, word, 4], in the columns' units, with NaN for a word that
    it does not use. Categories and two-valued columns have fixed words; `fixed_words` overrides them.
    Each special code has a fixed word too, after the column's others. With `is_partition`, "is present" is listed only
    for a column without words, which it would overlap.
    """

    def __init__(
        self,
        binning: Binning,
        names: Sequence[str],
        curve: Curve,
        fixed_words: Mapping[str, tuple[Word, ...]] | None = None,
        is_partition: bool = False,
    ) -> None:
        self.binning = binning
        self.word_names = tuple(names)
        self.curve = curve
        self.fixed_words = {
            column.name: _create_fixed_words(column, values[:size])
            for column, values, size in zip(binning.columns, binning.values, binning.value_bin_counts, strict=True)
            if not column.is_numeric or size < 3
        } | dict(fixed_words or {})
        self.fuzzy_columns = np.flatnonzero([column.name not in self.fixed_words for column in binning.columns])
        self._code_words = {column.name: create_special_code_words(column) for column in binning.columns}
        self.conditions = [term for column in binning.columns for term in self._list_conditions(column, is_partition)]
        unused = tuple(Word(name, (np.nan, np.nan), (np.nan, np.nan)) for name in names)
        words = {
            column.name: self.fixed_words.get(column.name, unused) + self._code_words[column.name]
            for column in binning.columns
        }
        condition_arrays = compile_conditions(self.conditions, binning.columns, words, curve)
        self.term_columns = condition_arrays.column_indices
        is_tunable = [c.word in self.word_names and c.column not in self.fixed_words for c in self.conditions]
        self.tunable_terms = np.flatnonzero(is_tunable).reshape(len(self.fuzzy_columns), len(names))
        values = pad_bins(binning.values, np.nan)
        self._fixed_table = (condition_arrays.compute_degrees(values) * FULL_MEMBERSHIP + 0.5).astype(np.uint8)
        self.padded_bin_counts = -(-binning.total_bin_counts // VECTOR_BINS) * VECTOR_BINS
        is_value_bin = np.arange(values.shape[1]) < binning.value_bin_counts[:, None]
        self.fuzzy_values = np.where(is_value_bin, values, np.nan)[self.fuzzy_columns]  # [fuzzy column, padded bin]

    def _list_conditions(self, column: Column, is_partition: bool) -> list[Condition]:
        fixed_words = self.fixed_words.get(column.name)
        names = list(self.word_names) if fixed_words is None else [word.name for word in fixed_words]
        names += [word.name for word in self._code_words[column.name]]
        conditions = [Condition(column.name, "is", name) for name in names]
        if column.blanks:
            conditions.append(Condition(column.name, "is missing"))
            if not names or not (is_partition or column.is_numeric):
                conditions.append(Condition(column.name, "is present"))
        return conditions

    def build_membership_tables(self, corners: np.ndarray) -> np.ndarray:
        """Return memberships [individual, term, padded bin], from 0 to `FULL_MEMBERSHIP`, for a batch of `corners`."""
        tables = np.repeat(self._fixed_table[None], len(corners), axis=0)
        fill_membership_tables(
            tables,
            FULL_MEMBERSHIP,
            np.require(corners, float, ["C", "W"]),
            self.tunable_terms,
            self.fuzzy_values,
            self.padded_bin_counts[self.fuzzy_columns],
            self.curve == "s",
        )
        return tables

    def build_membership_table(self, corners: np.ndarray) -> np.ndarray:
        """Return one individual's memberships [term, bin]."""
        return self.build_membership_tables(corners[None])[0, :, : self.binning.width].copy()

    def build_words(self, corners: np.ndarray) -> dict[str, tuple[Word, ...]]:
        """Return each column's words, with `corners` rounded to the fewest digits that preserve their slopes."""
        tuned = {
            self.binning.columns[column].name: _create_rounded_words(self.word_names, sets)
            for column, sets in zip(self.fuzzy_columns, corners, strict=True)
        }
        return {name: (tuned.get(name) or self.fixed_words[name]) + codes for name, codes in self._code_words.items()}

    def decode_premise(self, terms: Sequence[int] | np.ndarray) -> tuple[Condition, ...]:
        """Return the conditions of `terms`, which is padded with -1."""
        return tuple(self.conditions[term] for term in terms if term >= 0)


def pad_bins(by_bin: np.ndarray, fill: float) -> np.ndarray:
    """Pad the last axis of `by_bin` with `fill` to a multiple of `VECTOR_BINS`."""
    return np.pad(by_bin, [*[(0, 0)] * (by_bin.ndim - 1), (0, -by_bin.shape[-1] % VECTOR_BINS)], constant_values=fill)


def create_special_code_words(column: Column) -> tuple[Word, ...]:
    return tuple(Word(column.format_value(code), codes=(code,)) for code in column.codes)


def _create_fixed_words(column: Column, values: np.ndarray) -> tuple[Word, ...]:
    if not column.is_numeric:
        listed = tuple(Word(category, categories=(category,)) for category in column.categories)
        other = OTHER_CATEGORY + "*" * (OTHER_CATEGORY in column.categories)
        return (*listed, Word(other, others=True)) if column.pooled and listed else listed
    if len(values) < 2:  # Beside codes, the one ordinary value needs a word.
        value = float(values[0])
        return (Word(column.format_value(value), (value, value)),) if column.codes else ()
    slope = (float(values[0]), float(values[1]))
    names = [column.format_value(value) for value in slope]
    low, high = names if slope == (column.low, column.high) and len(set(names)) == 2 else ("low", "high")
    return Word(low, falls=slope), Word(high, rises=slope)


def _create_rounded_words(names: Sequence[str], corners: np.ndarray) -> tuple[Word, ...]:
    points = np.unique(corners[np.isfinite(corners)])
    with np.errstate(invalid="ignore"):
        slopes = corners[:, [1, 3]] - corners[:, [0, 2]]
    steepest = slopes[slopes > 0].min(initial=max(np.ptp(points), np.finfo(float).tiny))
    digits = -int(np.floor(np.log10(steepest / STEPS_PER_SLOPE)))

    def round_slope(start: float, end: float) -> tuple[float, float] | None:
        return (round(start, digits) + 0.0, round(end, digits) + 0.0) if np.isfinite(start) else None

    sets = zip(names, corners.tolist(), strict=True)
    return tuple(Word(name, round_slope(a, b), round_slope(c, d)) for name, (a, b, c, d) in sets if not np.isnan(b))


def create_category_word(column: Column, categories: Iterable[str], others: bool = False) -> Word:
    """Create the word for a set of `categories`. With `others`, it also includes all unlisted categories."""
    members = set(categories)
    listed = tuple(category for category in column.levels or column.categories if category in members)
    name = " or ".join([*listed, *[OTHER_CATEGORY] * others])
    while (others or len(listed) > 1) and name in column.categories:
        name += "*"
    return Word(name, categories=listed, others=others)


def create_code_word(column: Column, codes: Iterable[float]) -> Word:
    listed = tuple(sorted({float(code) for code in codes}))
    return Word("code " + " or ".join(map(column.format_value, listed)), codes=listed)


def create_numeric_word(column: Column, rises: Slope | None = None, falls: Slope | None = None) -> Word:
    """Create a word named after its corners, such as "2 or more", for the relations "is" and "is not"."""
    rises = rises and (float(rises[0]), float(rises[1]))
    falls = falls and (float(falls[0]), float(falls[1]))
    low = column.format_value(rises[1]) if rises else ""
    high = column.format_value(falls[0]) if falls else ""
    if low and high:
        parts = [low if low == high else f"{low} to {high}"]
    else:
        parts = [f"{low} or more" if low else f"{high} or less"]
    if rises and not is_crisp(rises, column):
        parts.append(f"from {column.format_value(rises[0])}")
    if falls and not is_crisp(falls, column):
        parts.append(f"until {column.format_value(falls[1])}")
    return Word(", ".join(parts), rises, falls, numeric=True)


def create_range_word(column: Column, low: float | None = None, high: float | None = None) -> Word:
    """Create a crisp word for the closed interval from `low` to `high`. None leaves that side open."""
    rises = None if low is None else (low - _get_resolution(column, low), low)
    falls = None if high is None else (high, high + _get_resolution(column, high))
    return create_numeric_word(column, rises, falls)


def is_crisp(slope: Slope, column: Column) -> bool:
    """Check whether no possible value of `column` lies inside `slope`."""
    return slope[1] - slope[0] <= _get_resolution(column, slope[0])


def _get_resolution(column: Column, value: float) -> float:
    return float(column.whole and value % 1 == 0)
