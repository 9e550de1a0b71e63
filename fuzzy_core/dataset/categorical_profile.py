"""Profile categorical columns: count their values in bounded memory, and select the categories to list.

Each shard keeps a mergeable Misra-Gries summary (Agarwal et al. 2012), which is exact for a column of at most
SKETCH_CAPACITY values. Otherwise it still holds every value with a frequency above 1 / SKETCH_CAPACITY, and a second
pass counts those. The result does not depend on sharding.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.dataset.columns import Column, arrow_to_numpy, factorize_as_text, get_dictionary_indices, numpy_to_arrow
from fuzzy_core.dataset.messages import WarningMessage, format_list, format_quoted_list, format_row_count
from fuzzy_core.dataset.source import Rows
from fuzzy_core.dataset.statistical_tests import apply_benjamini_hochberg, compute_group_p_values
from fuzzy_core.errors import LOW_CARDINALITY_LIMIT, MAX_CATEGORIES, MIN_ROWS_PER_VALUE, InputError
from fuzzy_core.numerics import kernel
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.parsing.text import normalize_text
from fuzzy_core.shards import Shards

SKETCH_CAPACITY = 2**16
MAX_COUNTED_CLASSES = 32  # Further classes share counters, which only lowers the power of tests.

MAX_CASE_SENSITIVE_LENGTH = 2  # Case distinguishes short codes (Aa, aa), but not words (Rent, rent).
TINY_TABLE_ROWS = 200
# Above TINY_TABLE_ROWS, this many single-row values suggest names rather than categories.
MIN_IDENTIFIER_SINGLETONS = 5
MAX_NORMALIZED_VALUES = 4_096  # With more distinct values, single-row values are dropped before normalization.
IDENTIFIER_PROBE_TABLE_ROWS = 200_000
IDENTIFIER_PROBE_MIN_VALUES = 1_000
# Categories kept by frequency. The remaining slots go first to those most associated with the class.
TOP_CATEGORY_COUNT = 150
CATEGORY_FDR = 0.05


class ValueCounts(NamedTuple):
    values: pa.Array  # Distinct and unordered.
    row_counts: np.ndarray
    null_count: int
    is_complete: bool = True  # Whether every value is present, with its exact count.

    @classmethod
    def from_array(cls, cells: pa.Array) -> ValueCounts:
        values, indices = _factorize_values(cells)
        counts = _count_indices(indices, len(values) + 1)
        return cls(values, counts[:-1], int(counts[-1])).filter_above(0)

    def filter_above(self, threshold: int) -> ValueCounts:
        selected = np.flatnonzero(self.row_counts > threshold)
        if len(selected) == len(self.row_counts):
            return self
        return self._replace(values=self.values.take(numpy_to_arrow(selected)), row_counts=self.row_counts[selected])

    def merge_with(self, other: ValueCounts) -> ValueCounts:
        if not len(self.values):
            values, counts = other.values, other.row_counts
        elif not len(other.values):
            values, counts = self.values, self.row_counts
        elif self.values.equals(other.values):
            values, counts = self.values, self.row_counts + other.row_counts
        else:
            values, indices = _factorize_values(pa.concat_arrays([self.values, other.values]))
            counts = np.bincount(indices, np.concatenate([self.row_counts, other.row_counts])).astype(np.int64)
        merged = ValueCounts(values, counts, self.null_count + other.null_count, self.is_complete and other.is_complete)
        if len(counts) <= SKETCH_CAPACITY:
            return merged
        excess = np.partition(counts, -SKETCH_CAPACITY - 1)[-SKETCH_CAPACITY - 1]
        return merged._replace(row_counts=counts - excess, is_complete=False).filter_above(0)


EMPTY_VALUE_COUNTS = ValueCounts(pa.nulls(0), np.zeros(0, np.int64), 0)


def count_values(shards: Shards[Rows], names: Sequence[str]) -> dict[str, ValueCounts]:
    """Count exactly each value of the columns `names`, or only the frequent values if the sketch overflows."""
    counts = dict.fromkeys(names, EMPTY_VALUE_COUNTS)
    for shard_counts in shards.imap(_count_shard_values, names) if names else ():
        counts = {name: counts[name].merge_with(each) for name, each in zip(names, shard_counts, strict=True)}
    candidates = {name: each.values for name, each in counts.items() if not each.is_complete}
    for name, by_class in count_by_class(shards, candidates).items():
        exact = counts[name]._replace(row_counts=by_class[:-1].sum(axis=1))
        counts[name] = exact.filter_above(by_class.sum() // SKETCH_CAPACITY)
    return counts


def count_by_class(shards: Shards[Rows], values: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
    """Return each column's row counts, of shape (len(values) + 1, classes). The last row counts all other cells."""
    return dict(zip(values, shards.total(_count_shard_by_class, values), strict=True)) if values else {}


def _factorize_values(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values, and each cell's index into them. A null has the index `len(values)`."""
    encoded = cells if pa.types.is_dictionary(cells.type) else pc.dictionary_encode(cells)
    values = encoded.dictionary
    if pa.types.is_string(values.type) or pa.types.is_string_view(values.type):
        values = values.cast(pa.large_string())
    return values, get_dictionary_indices(encoded)


def _count_shard_values(rows: Rows, names: Sequence[str]) -> list[ValueCounts]:
    counts = [EMPTY_VALUE_COUNTS] * len(names)
    for batch in rows.source.iter_batches(names):
        for index, cells in enumerate(batch.columns):
            counts[index] = counts[index].merge_with(ValueCounts.from_array(cells))
    return counts


def _count_shard_by_class(rows: Rows, values_by_column: Mapping[str, pa.Array]) -> list[np.ndarray]:
    class_count = min(len(rows.class_scale), MAX_COUNTED_CLASSES)
    counts = [np.zeros((len(values) + 1, class_count), np.int64) for values in values_by_column.values()]
    start = 0
    for batch in rows.source.iter_batches(list(values_by_column)):
        labels = rows.labels[start : start + batch.num_rows] % class_count
        start += batch.num_rows
        for column_counts, cells, values in zip(counts, batch.columns, values_by_column.values(), strict=True):
            distinct, indices = _factorize_values(cells)
            positions = arrow_to_numpy(pc.index_in(distinct, values.cast(distinct.type)), len(values))
            value_indices = np.append(positions, len(values))
            column_counts += np.bincount(
                value_indices[indices] * class_count + labels, minlength=column_counts.size
            ).reshape(column_counts.shape)
    return counts


def _count_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Count like `np.bincount`, with four sets of counters so that a run of one value does not stall on one."""
    counts = np.zeros((4, size), np.int64)
    _accumulate_counts(indices, counts)
    return counts.sum(axis=0)


@kernel
def _accumulate_counts(indices: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(indices)):
        counts[row & 3, np.uint64(indices[row])] += 1


@dataclass(frozen=True)
class CategoricalProfile:
    """One column's categories, each named by its most frequent variant."""

    name: str
    category_counts: dict[str, int]  # Candidate categories, most frequent first.
    non_missing_count: int
    has_missing: bool
    over_limit_count: int = 0  # Categories that were frequent enough, but exceeded MAX_CATEGORIES.

    @property
    def pooled_row_count(self) -> int:
        return self.non_missing_count - sum(self.category_counts.values())

    def to_column(self) -> Column:
        pooled = self.pooled_row_count > 0
        if pooled and not self.category_counts:
            return Column(self.name, "identifier", blanks=self.has_missing)
        if len(self.category_counts) + pooled + self.has_missing < 2:
            return Column(self.name, "constant")
        categories = tuple(sorted(self.category_counts))
        return Column(self.name, "category", categories=categories, pooled=pooled, blanks=self.has_missing)


def profile_categorical_columns(
    shards: Shards[Rows],
    sample: Shards[Rows],
    names: Sequence[str],
    row_count: int,
    orders: Mapping[str, Sequence[str]],
) -> tuple[dict[str, Column], list[WarningMessage]]:
    """Return the columns and warnings. `orders` are user-declared levels, which override an ordered dictionary's."""
    identifiers = _detect_identifier_columns(sample, names) if row_count > IDENTIFIER_PROBE_TABLE_ROWS else {}
    counts = count_values(shards, [name for name in names if name not in identifiers or name in orders])
    stored_orders = read_stored_orders(shards)
    columns, profiles = dict(identifiers), {}
    for name, each in counts.items():
        if ordered := _build_ordinal_column(
            name, each, orders.get(name) or stored_orders.get(name), declared=name in orders
        ):
            columns[name] = ordered
        else:
            profiles[name] = _build_categorical_profile(name, each, row_count)
    over_limit = {
        name: counts[name].values for name, each in profiles.items() if len(each.category_counts) > MAX_CATEGORIES
    }
    for name, by_class in count_by_class(shards, over_limit).items():
        profiles[name] = _limit_categories(profiles[name], _to_stripped_strings(over_limit[name]), by_class)
    columns |= {name: each.to_column() for name, each in profiles.items()}
    return columns, list(_iter_category_warnings(list(profiles.values()), row_count))


def _detect_identifier_columns(sample: Shards[Rows], names: Sequence[str]) -> dict[str, Column]:
    """Detect from `sample` the evident identifiers of a large table, which would be slow to count."""
    return {
        name: Column(name, "identifier", blanks=null_count > 0)
        for name, (_, row_counts, null_count, _) in count_values(sample, names).items()
        if len(row_counts) >= IDENTIFIER_PROBE_MIN_VALUES and row_counts.max() <= 2 and row_counts.mean() < 1.01
    }


def _to_stripped_strings(values: pa.Array) -> list[str]:
    """Return each value as stripped text, with an empty string for a missing value."""
    texts, indices = factorize_as_text(values)
    return [(texts[index] or "").strip() for index in indices.tolist()]


def _get_merge_key(text: str) -> str:
    text = text if text.isascii() else normalize_text(text)
    return text.casefold() if len(text) > MAX_CASE_SENSITIVE_LENGTH else text


def _build_categorical_profile(name: str, counts: ValueCounts, table_rows: int) -> CategoricalProfile:
    pool_rare = not counts.is_complete or len(counts.row_counts) > MAX_NORMALIZED_VALUES
    candidates = counts.filter_above(1) if pool_rare else counts
    text_counts: Counter[str] = Counter()
    for text, count in zip(_to_stripped_strings(candidates.values), candidates.row_counts.tolist(), strict=True):
        text_counts[text] += count
    missing_count = counts.null_count + text_counts.pop("", 0)
    variants = defaultdict(list)
    for text in sorted(text_counts, key=lambda text: (-text_counts[text], text)):
        variants[_get_merge_key(text)].append(text)
    merged = {texts[0]: sum(text_counts[text] for text in texts) for texts in variants.values()}
    singleton_count = sum(count == 1 for count in merged.values())
    pool_rare |= len(merged) > LOW_CARDINALITY_LIMIT or (
        table_rows > TINY_TABLE_ROWS and singleton_count >= MIN_IDENTIFIER_SINGLETONS
    )
    selected = [text for text in merged if merged[text] >= MIN_ROWS_PER_VALUE or not pool_rare]
    selected.sort(key=lambda text: (-merged[text], text))
    return CategoricalProfile(
        name, {text: merged[text] for text in selected}, table_rows - missing_count, missing_count > 0
    )


def _limit_categories(
    profile: CategoricalProfile, raw_texts: Sequence[str], by_class: np.ndarray
) -> CategoricalProfile:
    """Keep the most frequent categories, then those whose class distribution differs significantly from the table's."""
    texts = list(profile.category_counts)
    index_by_key = {_get_merge_key(text): index for index, text in enumerate(texts)}
    merged = np.zeros((len(texts) + 1, by_class.shape[1]), np.int64)
    np.add.at(merged, [*(index_by_key.get(_get_merge_key(text), -1) for text in raw_texts), -1], by_class)
    p_values = compute_group_p_values(merged)[:-1]
    priority = np.where(apply_benjamini_hochberg(p_values, CATEGORY_FDR), p_values, 1.0)
    priority[:TOP_CATEGORY_COUNT] = -1
    selected = np.sort(np.argsort(priority, kind="stable")[:MAX_CATEGORIES])
    counts = {texts[index]: profile.category_counts[texts[index]] for index in selected}
    return replace(profile, category_counts=counts, over_limit_count=len(texts) - len(counts))


def read_stored_orders(shards: Shards[Rows]) -> dict[str, list[str]]:
    """Return the levels of each ordered dictionary column, lowest first."""
    orders: dict[str, list[str]] = {}
    for shard_orders in shards.imap(_read_dictionary_orders):
        orders |= {name: levels for name, levels in shard_orders.items() if len(levels) > len(orders.get(name, ()))}
    return orders


def _read_dictionary_orders(rows: Rows) -> dict[str, list[str]]:
    """Return the longest dictionary of each ordered dictionary column."""
    names = [field.name for field in rows.source.schema if pa.types.is_dictionary(field.type) and field.type.ordered]
    orders: dict[str, list[str]] = {name: [] for name in names}
    for batch in rows.source.iter_batches(names) if names else ():
        for name, cells in zip(names, batch.columns, strict=True):
            if len(orders[name]) < len(cells.dictionary) <= MAX_CATEGORIES:
                orders[name] = list(dict.fromkeys(filter(None, _to_stripped_strings(cells.dictionary))))
    return orders


def _build_ordinal_column(
    name: str, counts: ValueCounts, levels: Sequence[str] | None, declared: bool
) -> Column | None:
    """Build an ordinal column, or return None. Rare levels are listed too, since "at least" must cover them."""
    if not levels:
        return None
    column = Column(name, "category", categories=tuple(levels), levels=tuple(levels), notation=Notation(missing=()))
    codes = {text: column.get_category_code(text) for text in _to_stripped_strings(counts.values)}
    unlisted = sorted(text for text, code in codes.items() if code == column.other_code)
    if unlisted and declared:
        raise InputError(f"ordered omits {format_quoted_list(unlisted, 5)} of {name!r}. List all values, lowest first.")
    if unlisted or len(codes) + (counts.null_count > 0) < 2:
        return None
    has_missing = counts.null_count > 0 or bool(np.isnan(list(codes.values())).any())
    return Column(name, "category", categories=column.categories, levels=column.levels, blanks=has_missing)


def _iter_category_warnings(columns: Sequence[CategoricalProfile], row_count: int) -> Iterator[WarningMessage]:
    if pooled := {
        each.name: each.pooled_row_count
        for each in columns
        if each.category_counts and each.pooled_row_count and not each.over_limit_count
    }:
        sizes = format_list([f"{name!r} ({format_row_count(count)})" for name, count in pooled.items()])
        yield WarningMessage.from_text("pooled", f"Pooled the rare categories of {sizes}.", rows=pooled)
    for each in columns:
        if each.over_limit_count:
            yield WarningMessage.from_text(
                "category_limit",
                f"Column {each.name!r} reached the limit of {MAX_CATEGORIES} categories. Pooled the rest, which hold "
                f"{each.pooled_row_count:,} of the {row_count:,} rows. Grouping its values would keep more of what "
                "they say.",
                column=each.name,
                limit=MAX_CATEGORIES,
                rows=each.pooled_row_count,
            )
