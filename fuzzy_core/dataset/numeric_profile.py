"""Profile numeric and date columns: ranges, special codes and outliers.

Codes and outliers are detected from a column's ascending distinct `values` and the row `counts` of each.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import reduce
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.columns import Column, ColumnKind, get_column_array, is_dense_number_array, to_float_array
from fuzzy_core.dataset.messages import WarningMessage, format_list, format_row_count
from fuzzy_core.dataset.source import Rows, read_table
from fuzzy_core.errors import LOW_CARDINALITY_LIMIT, MIN_ROWS_PER_VALUE
from fuzzy_core.shards import Shards

MAX_CODES_PER_TAIL = 4  # Distinct codes.
MIN_CODE_GAP = 2  # In spans of the other values. A closer 99999 is a cap on real amounts, not a code.
MIN_SPIKE_GAP = 10  # The same, for a frequent value that does not match SPECIAL_CODE_PATTERN.
MIN_SPIKE_FRACTION = 0.01
MIN_CODE_ROWS = 3
MIN_OUTLIER_GAP = 20
MAX_MAGNITUDE = 1e150  # Larger magnitudes are clipped to this, so that the square of a span is finite.
HIGH_CARDINALITY_THRESHOLD = 20
SPECIAL_CODE_PATTERN = re.compile(r"9+[5-9](\.9+)?|9+0|7{2,}|8{2,}|6{3,}|3276[78]|65535|214748364[78]|4294967295")
SENTINEL_DATES = ("1899-12-30", "1899-12-31", "1900-01-01", "1970-01-01", "2099-12-31")
PLAUSIBLE_DATE_RANGE = ("1754-01-01", "2200-01-01")

IDENTIFIER_WORDS = {"id", "no", "nr", "num", "number", "key", "code", "ref", "index", "row", "unnamed", "serial", "mã"}
IDENTIFIER_NAME_PATTERN = re.compile(
    r"|#|customer|client|account|patient|member|\w+nummer|(cust|customer|user|row|loan)id|row(names?|num|number)"
)
CALENDAR_YEARS = (1700, 2200)  # A run of integers within this range is a yearly series.
MAX_BINCOUNT_SPAN = 2**16  # Integers within this span are counted without sorting.


def detect_special_codes(values: np.ndarray, counts: np.ndarray, kind: ColumnKind) -> np.ndarray:
    """Return the extreme values that look like codes and are isolated. The caller checks that they repeat."""
    if kind != "number":
        return _detect_sentinel_dates(values) if kind == "date" else values[:0]
    low = _count_negative_codes(values, counts)
    low, high = _count_extreme_codes(values, counts, low)
    return np.concatenate([values[:low], values[len(values) - high :]])


def find_target_codes(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the likely codes of a numeric target. Unlike in an input, a common 0 or round amount is a measurement."""
    is_code = np.isin(values, detect_special_codes(values, counts, "number"))
    others = values[~is_code]
    # A short price list may end in 999.
    has_scale = len(others) > HIGH_CARDINALITY_THRESHOLD or bool((np.diff(others) == 1).all())
    codes = []
    for value, row_count in zip(values[is_code], counts[is_code], strict=True):
        if abs(value) >= 97 and _matches_code_pattern(value):
            is_likely = row_count >= MIN_CODE_ROWS and (value < 0 or has_scale)
        else:
            min_rows = max(MIN_SPIKE_FRACTION / 2 * counts.sum(), 2 * MIN_CODE_ROWS)
            is_likely = value < 0 and has_scale and row_count >= min_rows
        if is_likely:
            codes.append(value)
    return np.array(codes)


def compute_outlier_bounds(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the inlier range. Outliers are a few values beyond a gap of MIN_OUTLIER_GAP spans of the others."""
    values = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    if len(values) < 5:
        return -np.inf, np.inf
    max_rows = max(counts.sum() // 100, 2)
    max_values = max(len(values) // 100, 1 + (len(values) > HIGH_CARDINALITY_THRESHOLD))
    first = min(max_values, np.searchsorted(np.cumsum(counts[:max_values]), max_rows, side="right"))
    last = len(values) - 1 - min(max_values, np.searchsorted(np.cumsum(counts[::-1][:max_values]), max_rows, "right"))
    while True:
        margin = MIN_OUTLIER_GAP * (values[last] - values[first])
        low, high = values[first] - margin, values[last] + margin
        inside = np.searchsorted(values, low), np.searchsorted(values, high, side="right") - 1
        if inside == (first, last):
            return float(low) if low > -MAX_MAGNITUDE else -np.inf, float(high) if high < MAX_MAGNITUDE else np.inf
        first, last = inside


def _matches_code_pattern(value: float) -> bool:
    return bool(SPECIAL_CODE_PATTERN.fullmatch(f"{abs(value):.10g}" if value % 1 == 0 else f"{abs(value):.7g}"))


def _count_negative_codes(values: np.ndarray, counts: np.ndarray) -> int:
    """Count the lowest values that are codes such as -1 or -9, in a column that is otherwise non-negative."""
    count = int(np.searchsorted(values, 0))
    codes, rest = values[:count], values[count:]
    if not 0 < count <= MAX_CODES_PER_TAIL or len(rest) < 3:
        return 0
    step = np.median(np.diff(rest[:HIGH_CARDINALITY_THRESHOLD]))
    # A repeated integer, such as -200, is a code if the gap above it is too wide for the column's tail.
    has_gap = rest[0] / MIN_SPIKE_GAP - codes / MIN_SPIKE_GAP > step
    is_detached = (codes % 1 == 0) & (counts[:count] >= MIN_CODE_ROWS) & has_gap
    is_usual = [code in range(-9, 0) or _matches_code_pattern(code) for code in codes]
    if not (is_detached | is_usual).all():
        return 0
    if (np.diff(values[: count + 1]) != step).any() and len(rest) > count + 1:
        return count
    # The candidates continue the column's step. So does a rating scale or a tail, but those are short or thin out.
    ends_abruptly = count == 1 or counts[0] > 3 * counts[count : count + 3].mean()
    return count if ends_abruptly and step == 1 and len(rest) > HIGH_CARDINALITY_THRESHOLD else 0


def _count_extreme_codes(values: np.ndarray, counts: np.ndarray, known_low: int) -> tuple[int, int]:
    """Count the lowest and the highest values that are codes, far from all values between them."""
    is_spike = (counts >= max(MIN_SPIKE_FRACTION * counts.sum(), 10)) & (len(values) > HIGH_CARDINALITY_THRESHOLD)

    def compute_required_gaps(indices: range) -> list[float]:
        """Return, for the outermost 0, 1, 2... values, the gap that would mark them all as codes."""
        gaps = [0.0]
        for index in indices[:MAX_CODES_PER_TAIL]:
            # Dropping the sign would make 99 a code below 500 to 600.
            is_match = _matches_code_pattern(values[index]) and (values[index] < 0) == (indices.step > 0)
            if not (is_match or is_spike[index]):
                break
            is_negative_whole = indices.step > 0 and values[index] < 0 and values[index] % 1 == 0
            gaps.append(max(gaps[-1], MIN_CODE_GAP if is_match or is_negative_whole else MIN_SPIKE_GAP))
        return gaps

    below = [0.0] * (known_low + 1) if known_low else compute_required_gaps(range(len(values)))
    above = compute_required_gaps(range(len(values) - 1, -1, -1))
    pairs = [(low, high) for low in range(known_low, len(below)) for high in range(len(above))]
    halves = values / 2  # Their differences cannot overflow.
    for low, high in sorted(pairs, key=sum, reverse=True):
        last = len(values) - 1 - high
        if last <= low:
            continue
        span = halves[last] - halves[low]
        low_apart = not below[low] or (halves[low] - halves[low - 1]) / below[low] >= span
        high_apart = not high or (halves[last + 1] - halves[last]) / above[high] >= span
        if low_apart and high_apart:
            return low, high
    return known_low, 0


def _detect_sentinel_dates(days: np.ndarray) -> np.ndarray:
    """Return the sentinel dates, such as 9999-12-31, that are more than ten years from all other dates."""
    earliest, latest = np.array(PLAUSIBLE_DATE_RANGE, "datetime64[D]").astype(float)
    sentinels = np.array(SENTINEL_DATES, "datetime64[D]").astype(float)
    suspect = (days < earliest) | (days > latest) | np.isin(np.floor(days), sentinels)
    codes, rest = days[suspect], days[~suspect]
    if not len(rest) or len(codes) > 2 * MAX_CODES_PER_TAIL:
        return codes[:0]
    return codes[(codes < rest[0] - 3653) | (codes > rest[-1] + 3653)]


class WeightedValues(NamedTuple):
    """A numeric column's ascending distinct values in the profiling sample, and each one's weight sum."""

    values: np.ndarray
    weight_sums: np.ndarray


class ValueHistogram(NamedTuple):
    """Ascending distinct values, with each one's weight sum and row count."""

    values: np.ndarray
    weight_sums: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_values(
        cls, values: np.ndarray, weights: np.ndarray, row_counts: np.ndarray | None = None
    ) -> ValueHistogram:
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, math.inf)
        if high - low < MAX_BINCOUNT_SPAN and (np.rint(values) == values).all():
            indices = (values - low).astype(np.intp)
            distinct = low + np.arange(high - low + 1)
        else:
            distinct, indices = np.unique(values, return_inverse=True)
        counts = np.bincount(indices, row_counts)
        present = np.flatnonzero(counts)
        return cls(distinct[present] + 0.0, np.bincount(indices, weights)[present], counts[present])

    @classmethod
    def from_histograms(cls, parts: Sequence[ValueHistogram]) -> ValueHistogram:
        return parts[0] if len(parts) == 1 else cls.from_values(*map(np.concatenate, zip(*parts, strict=True)))

    def select_values(self, keep: np.ndarray) -> ValueHistogram:
        return ValueHistogram(self.values[keep], self.weight_sums[keep], self.row_counts[keep])

    def extend_to_range(self, low: float, high: float) -> ValueHistogram:
        """Add the table's extremes `low` and `high`, as one row of weight 1 each, if the sample lacks them."""
        before = [low] if low < self.values.min(initial=np.inf) else []
        after = [high] if high > self.values.max(initial=low if before else -np.inf) else []
        ones = [1] * len(before), [1] * len(after)
        sides = ((before, after), ones, ones)
        return ValueHistogram(
            *(np.concatenate([prefix, array, suffix]) for array, (prefix, suffix) in zip(self, sides, strict=True))
        )

    def to_weighted_values(self) -> WeightedValues:
        return WeightedValues(self.values, np.maximum(self.weight_sums, 1))


class InlierRange(NamedTuple):
    """The values that count as measurements: those in [low, high] that are not in `codes`."""

    codes: tuple[float, ...] = ()
    low: float = -math.inf
    high: float = math.inf

    def contains_values(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.low) & (values <= self.high) & ~np.isin(values, self.codes)


class RangeStatistics(NamedTuple):
    """Range of a column's inliers over all rows, and the counts of the excluded cells."""

    low: float = math.inf
    high: float = -math.inf
    has_missing: bool = False
    special_code_count: int = 0
    outlier_count: int = 0

    def merge_with(self, other: RangeStatistics) -> RangeStatistics:
        low = min(self.low, other.low) + 0.0  # Adding 0.0 turns -0.0 into 0.0, whichever shard comes first.
        high = max(self.high, other.high) + 0.0
        counts = self.special_code_count + other.special_code_count, self.outlier_count + other.outlier_count
        return RangeStatistics(low, high, self.has_missing or other.has_missing, *counts)


@dataclass(frozen=True)
class NumericProfile:
    """A numeric column's sample histogram, range and special codes."""

    name: str
    kind: ColumnKind
    sample: ValueHistogram
    range_stats: RangeStatistics
    codes: tuple[float, ...] = ()

    @property
    def histogram(self) -> ValueHistogram:
        return self.sample.extend_to_range(self.range_stats.low, self.range_stats.high)

    def restrict_to_inliers(self, inliers: InlierRange, stats: RangeStatistics) -> NumericProfile:
        sample = self.sample.select_values(inliers.contains_values(self.sample.values))
        return NumericProfile(self.name, self.kind, sample, stats, inliers.codes)

    def to_weighted_values(self) -> WeightedValues:
        """Return the sample's values, extended to the table's range if the column would otherwise seem constant."""
        histogram = self.sample if len(self.sample.values) > 1 else self.histogram
        if np.abs(histogram.values).max(initial=0) > MAX_MAGNITUDE:
            histogram = ValueHistogram.from_values(histogram.values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), *histogram[1:])
        return histogram.to_weighted_values()

    def to_column(self) -> Column:
        low, high = np.clip(self.range_stats[:2], -MAX_MAGNITUDE, MAX_MAGNITUDE).tolist()
        has_missing = self.range_stats.has_missing
        if low > high or (low == high and not has_missing and not self.range_stats.special_code_count):
            return Column(self.name, "constant")
        values = self.to_weighted_values().values
        is_integer = bool((np.rint(values) == values).all())
        is_unique = len(self.sample.values) == self.sample.row_counts.sum() > LOW_CARDINALITY_LIMIT and not self.codes
        if self.kind == "number" and is_integer and is_unique and _is_likely_identifier(self.name, values):
            return Column(self.name, "identifier", blanks=has_missing)
        if len(values) > LOW_CARDINALITY_LIMIT:
            low, high = round_range_outward(low, high)
        return Column(self.name, self.kind, low, high, blanks=has_missing, whole=is_integer, codes=self.codes)


def profile_numeric_columns(
    shards: Shards[Rows],
    sample: Shards[Rows],
    kinds: Mapping[str, ColumnKind],
    declared: Mapping[str, tuple[float, ...]],
) -> dict[str, NumericProfile]:
    """Profile each column without its special codes and outliers. Only a column that has some is read twice."""
    stats = _collect_range_stats(shards, dict.fromkeys(kinds))
    histograms = zip(kinds, *sample.map(_build_column_histograms, list(kinds)), strict=True)
    raw = {
        name: NumericProfile(name, kinds[name], ValueHistogram.from_histograms(parts), stats[name])
        for name, *parts in histograms
    }
    codes = {name: declared[name] if name in declared else _find_candidate_codes(raw[name]) for name in kinds}
    filtered = _exclude_codes_and_outliers(shards, raw, codes)
    rejected = {
        name: raw[name]
        for name in kinds
        if codes[name] and not _are_codes_confirmed(raw[name], filtered[name], name in declared)
    }
    return filtered | _exclude_codes_and_outliers(shards, rejected, dict.fromkeys(rejected, ()))


def find_row_counters(sample: Shards[Rows], columns: Sequence[NumericProfile], row_count: int) -> list[str]:
    """Return the columns of integers that rise or fall with the row index. Up to half may have been filtered out."""
    names = [
        column.name
        for column in columns
        if len(column.sample.values) == column.sample.row_counts.sum() > LOW_CARDINALITY_LIMIT
        and not (column.sample.values % 1).any()
        and column.range_stats.high - column.range_stats.low < 2 * row_count
        and not CALENDAR_YEARS[0] <= column.range_stats.low <= column.range_stats.high <= CALENDAR_YEARS[1]
    ]
    by_shard = sample.map(_read_columns, names) if names else []
    steps = {name: np.diff(np.concatenate(parts)) for name, *parts in zip(names, *by_shard, strict=True)}
    return [name for name in names if (steps[name] > 0).all() or (steps[name] < 0).all()]


def _read_columns(rows: Rows, names: Sequence[str]) -> list[np.ndarray]:
    table = read_table(rows.source, names)
    return [to_float_array(get_column_array(table, name)) for name in names]


def iter_numeric_warnings(profile: NumericProfile, column: Column, is_declared: bool) -> Iterator[WarningMessage]:
    name, stats = column.name, profile.range_stats
    if column.codes and not is_declared:
        codes = [column.format_value(code) for code in column.codes]
        text = (
            f"In column {name!r}, {format_list(codes)} ({format_row_count(stats.special_code_count)}) "
            f"{'looks like a special code' if len(codes) == 1 else 'look like special codes'}, which no word such as "
            "low or high covers. To confirm, list the column's codes in special_values; an empty list undoes this."
        )
        yield WarningMessage.from_text("codes", text, column=name, codes=codes, rows=stats.special_code_count)
    if stats.outlier_count and column.is_numeric:
        text = (
            f"Column {name!r} is far out of its range in {format_row_count(stats.outlier_count)}. Such a value "
            "counts as the lowest or the highest of the others."
        )
        yield WarningMessage.from_text("wild", text, column=name, rows=stats.outlier_count)


def round_range_outward(low: float, high: float) -> tuple[float, float]:
    """Widen the range by at most 1% at each end, so that it does not disclose one row's exact value."""

    def round_value(value: float, rounding: str) -> float:
        size = min((high - low) / 100, abs(value) / 10) or 1
        step = Decimal(10) ** math.floor(math.log10(size))
        return float((Decimal(repr(value)) / step).to_integral_value(rounding) * step) + 0.0

    return round_value(low, ROUND_FLOOR), round_value(high, ROUND_CEILING)


def _find_candidate_codes(profile: NumericProfile) -> tuple[float, ...]:
    values, _, counts = profile.histogram
    return tuple(detect_special_codes(values, counts, profile.kind).tolist())


def _are_codes_confirmed(raw: NumericProfile, filtered: NumericProfile, declared: bool) -> bool:
    """Check that other values remain and, unless `declared`, that the codes repeat and are isolated in all rows."""
    low, high = filtered.range_stats[:2]
    if declared or low > high:
        return low <= high
    if filtered.range_stats.special_code_count < np.clip(raw.sample.row_counts.sum() // 50, 3, MIN_ROWS_PER_VALUE):
        return False
    codes = raw.histogram.select_values(np.isin(raw.histogram.values, filtered.codes))
    values, _, counts = ValueHistogram.from_histograms([filtered.histogram, codes])
    return set(filtered.codes) <= set(detect_special_codes(values, counts, raw.kind).tolist())


def _exclude_codes_and_outliers(
    shards: Shards[Rows], columns: Mapping[str, NumericProfile], codes: Mapping[str, tuple[float, ...]]
) -> dict[str, NumericProfile]:
    ranges = {}
    for name, profile in columns.items():
        sample = profile.sample
        values, _, counts = sample.select_values(~np.isin(sample.values, codes[name])) if codes[name] else sample
        inliers = InlierRange(codes[name], *compute_outlier_bounds(values, counts))
        if inliers.codes or profile.range_stats.low < inliers.low or profile.range_stats.high > inliers.high:
            ranges[name] = inliers
    stats = _collect_range_stats(shards, ranges)
    return {**columns, **{name: columns[name].restrict_to_inliers(ranges[name], stats[name]) for name in ranges}}


def _collect_range_stats(shards: Shards[Rows], columns: Mapping[str, InlierRange | None]) -> dict[str, RangeStatistics]:
    by_shard = shards.map(_compute_shard_range_stats, columns) if columns else []
    return {name: reduce(RangeStatistics.merge_with, parts) for name, *parts in zip(columns, *by_shard, strict=True)}


def _compute_shard_range_stats(rows: Rows, columns: Mapping[str, InlierRange | None]) -> list[RangeStatistics]:
    stats = [RangeStatistics()] * len(columns)
    for batch in rows.source.iter_batches(list(columns)):
        for index, (cells, inliers) in enumerate(zip(batch.columns, columns.values(), strict=True)):
            values = np.from_dlpack(cells) if is_dense_number_array(cells) else to_float_array(cells)
            stats[index] = stats[index].merge_with(_compute_range_stats(values, inliers))
    return stats


def _compute_range_stats(values: np.ndarray, inliers: InlierRange | None) -> RangeStatistics:
    if not len(values):
        return RangeStatistics()
    low, high = float(values.min()), float(values.max())
    if has_missing := math.isnan(low):
        low, high = float(np.fmin.reduce(values, initial=np.inf)), float(np.fmax.reduce(values, initial=-np.inf))
    inliers = inliers or InlierRange()
    is_inside = inliers.low <= low and high <= inliers.high and not any(low <= code <= high for code in inliers.codes)
    if is_inside and math.isfinite(low) and math.isfinite(high):
        return RangeStatistics(low, high, has_missing)
    values = values.astype(np.float64, copy=False)
    finite = values[np.isfinite(values)]
    retained = finite[inliers.contains_values(finite)]
    code_count = int(np.isin(finite, inliers.codes).sum())
    ends = float(retained.min(initial=np.inf)), float(retained.max(initial=-np.inf))
    return RangeStatistics(*ends, has_missing, code_count, len(finite) - len(retained) - code_count)


def _build_column_histograms(rows: Rows, names: Sequence[str]) -> list[ValueHistogram]:
    weights = rows.compute_integer_weights(slice(0, len(rows))).astype(float)
    histograms = []
    for values in _read_columns(rows, names):
        finite = np.isfinite(values)
        selected = slice(None) if finite.all() else finite  # A slice avoids two copies.
        histograms.append(ValueHistogram.from_values(values[selected], weights[selected]))
    return histograms


def _is_likely_identifier(name: str, values: np.ndarray) -> bool:
    """Check unique integers for a second sign of an identifier: the column's `name`, or a long serial run."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    is_count = bool(words) and (words[0] in ("no", "num", "number") and len(words) > 1)  # "number of visits"
    has_id_name = bool(IDENTIFIER_WORDS.intersection(words[:1] + words[-1:])) and not is_count
    is_serial = values[0] >= 10_000 and values[-1] - values[0] < 2 * len(values)
    return bool(has_id_name or is_serial or IDENTIFIER_NAME_PATTERN.fullmatch(name.casefold()))
