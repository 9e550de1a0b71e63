"""Find rows that must share a fold, as a 64-bit key per row: a group's rows, or duplicates. Key 0 means none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import gammainc

from fuzzy_core.dataset.columns import Column, factorize_as_text
from fuzzy_core.dataset.dataset import profile_inputs
from fuzzy_core.dataset.numeric_profile import ValueHistogram
from fuzzy_core.dataset.source import ColumnRoles, Rows, mix_bits
from fuzzy_core.dataset.targets import MEAN_WEIGHT, LabeledData
from fuzzy_core.numerics import kernel
from fuzzy_core.parsing.categories import canonicalize_category
from fuzzy_core.shards import Shards

MAX_SAMPLED_GROUPS = 2**18  # The capacity of a GroupSketch.
MAX_COLLISION_RATE = 1e-3  # A more probable row equals others only because its columns have few values.
COLLISION_SAFETY_FACTOR = 3
DUPLICATE_P_VALUE = 0.01  # A set of duplicates with a lower p-value is significant.
# To limit false positives, significant sets must cover this fraction of rows or pass a familywise test.
MIN_DUPLICATE_FRACTION = 0.01
DUPLICATE_FAMILYWISE_ERROR_RATE = 0.01
MIN_DUPLICATE_ROWS = 10


@dataclass(frozen=True)
class KeyedRows:
    rows: Rows
    keys: np.ndarray  # uint64
    collision_rates: np.ndarray | None = None  # The probability that a random row is a copy of this one.


class GroupSketch(NamedTuple):
    """A bottom-k sample: the groups with the smallest keys, in ascending order. It does not depend on sharding."""

    keys: np.ndarray
    row_counts: np.ndarray
    min_labels: np.ndarray
    max_labels: np.ndarray
    collision_rates: np.ndarray
    is_complete: bool = True  # Whether these are all the groups.

    def merge_with(self, other: GroupSketch) -> GroupSketch:
        keys, rows, lowest, highest, collision_rates = map(np.concatenate, zip(self[:5], other[:5], strict=True))
        order = np.argsort(keys)
        distinct, starts = np.unique(keys[order], return_index=True)
        reductions = (np.add, rows), (np.minimum, lowest), (np.maximum, highest), (np.maximum, collision_rates)
        fields = [distinct, *(operation.reduceat(values[order], starts) for operation, values in reductions)]
        complete = self.is_complete and other.is_complete and len(distinct) <= MAX_SAMPLED_GROUPS
        return GroupSketch._make([*(field[:MAX_SAMPLED_GROUPS] for field in fields), complete])

    def select_groups(self, keep: np.ndarray) -> GroupSketch:
        return GroupSketch._make([*(field[keep] for field in self[:5]), self.is_complete])


class Duplicates(NamedTuple):
    keyed_shards: Shards[KeyedRows]
    groups: GroupSketch  # The significant sets of duplicates.
    row_count: int  # Rows in those sets. An estimate unless `groups.is_complete`.


def find_groups(keyed: Shards[KeyedRows]) -> GroupSketch:
    return reduce(GroupSketch.merge_with, keyed.imap(_sketch_shard_groups))


def hash_group_column(rows: Rows, name: str) -> KeyedRows:
    """Key each row by column `name`. Variants of one category, such as ab1 and AB1, get one key."""
    keys = [np.empty(0, np.uint64)]
    for batch in rows.source.iter_batches([name]):
        texts, indices = factorize_as_text(batch.column(0))
        encoded = [canonicalize_category((text or "").strip()).encode() for text in texts]
        ends = np.cumsum([len(text) for text in encoded])
        keys.append(mix_bits(_hash_texts(np.frombuffer(b"".join(encoded), np.uint8), ends))[indices])
    return KeyedRows(rows, np.concatenate(keys))


def find_duplicates(labeled: LabeledData, roles: ColumnRoles) -> Duplicates | None:
    """Find rows that repeat significantly often, or return None. Identifier columns are not compared.

    Each row's duplicate count is tested against a Poisson distribution. The row's probability is the frequency of its
    rarest value times the square roots of its other values' frequencies. That is far higher than under independence,
    because real columns are correlated.
    """
    row_count = int(labeled.class_counts.sum())
    unweighted = labeled.shards.derive(Rows.with_uniform_weights, MEAN_WEIGHT)
    _, sample, profiles = profile_inputs(replace(labeled, shards=unweighted), roles, 0)
    columns = profiles.features
    keyed = labeled.shards.derive(_hash_input_columns, columns)
    if not columns or find_groups(keyed).row_counts.max(initial=0) < 2:
        return None
    by_shard = sample.map(_count_encoded_values, columns)
    histograms = [ValueHistogram.from_histograms(parts) for parts in zip(*by_shard, strict=True)]
    keyed = keyed.derive(_clear_common_row_keys, columns, histograms)
    groups = find_groups(keyed)
    duplicates = groups.select_groups(groups.row_counts > 1)
    p_values = gammainc(duplicates.row_counts - 1, COLLISION_SAFETY_FACTOR * row_count * duplicates.collision_rates)
    significant = duplicates.select_groups(p_values < DUPLICATE_P_VALUE)
    duplicate_count = round(
        significant.row_counts.sum() / (1.0 if groups.is_complete else float(groups.keys[-1]) / 2**64)
    )
    is_widespread = duplicate_count >= max(MIN_DUPLICATE_FRACTION * row_count, MIN_DUPLICATE_ROWS)
    is_certain = (
        duplicates.row_counts[p_values * row_count < DUPLICATE_FAMILYWISE_ERROR_RATE].sum() >= MIN_DUPLICATE_ROWS
    )
    return Duplicates(keyed, significant, duplicate_count) if is_widespread or is_certain else None


def _sketch_shard_groups(keyed: KeyedRows) -> GroupSketch:
    no_labels = keyed.rows.labels[:0]
    groups = GroupSketch(keyed.keys[:0], np.zeros(0, np.int64), no_labels, no_labels, np.zeros(0, np.float32))
    for start in range(0, len(keyed.keys), 4 * MAX_SAMPLED_GROUPS):
        keys = keyed.keys[start : start + 4 * MAX_SAMPLED_GROUPS]
        selected = start + np.flatnonzero((keys > 0) & (groups.is_complete or keys <= groups.keys[-1]))
        labels = keyed.rows.labels[selected]
        rates = np.ones(len(selected), np.float32) if keyed.collision_rates is None else keyed.collision_rates[selected]
        singletons = GroupSketch(keyed.keys[selected], np.ones(len(selected), np.int64), labels, labels, rates)
        groups = groups.merge_with(singletons)
    return groups


def _canonicalize_floats(cells: np.ndarray) -> np.ndarray:
    """Replace -0.0 with 0.0 and NaN with inf, so that equal cells have equal bits."""
    return np.fmin(cells + 0.0, np.inf)


def _hash_input_columns(rows: Rows, columns: Sequence[Column]) -> KeyedRows:
    keys = [np.empty(0, np.uint64)]
    for block in rows.iter_blocks(columns):
        hashes = np.ones(len(block.labels), np.uint64)
        _hash_rows(_canonicalize_floats(block.values).view(np.uint64), hashes)
        keys.append(mix_bits(hashes))
    return KeyedRows(rows, np.concatenate(keys))


def _count_encoded_values(rows: Rows, columns: Sequence[Column]) -> list[ValueHistogram]:
    values = np.hstack([np.empty((len(columns), 0)), *(block.values for block in rows.iter_blocks(columns))])
    weights = rows.compute_integer_weights(slice(0, len(rows)))
    return [ValueHistogram.from_values(cells, weights) for cells in _canonicalize_floats(values)]


def _clear_common_row_keys(
    keyed: KeyedRows, columns: Sequence[Column], histograms: Sequence[ValueHistogram]
) -> KeyedRows:
    """Estimate each row's collision rate, and set its key to 0 if the rate reaches MAX_COLLISION_RATE."""
    parts = [np.empty(0, np.float32)]
    for block in keyed.rows.iter_blocks(columns):
        product, min_share = np.ones((2, len(block.labels)))
        for cells, histogram in zip(_canonicalize_floats(block.values), histograms, strict=True):
            indices = np.searchsorted(histogram.values, cells).clip(max=len(histogram.values) - 1)
            frequencies = histogram.weight_sums[indices] / histogram.weight_sums.sum()
            shares = np.where(histogram.values[indices] == cells, frequencies, 1 / histogram.row_counts.sum())
            product *= shares
            np.minimum(min_share, shares, out=min_share)
        parts.append(np.sqrt(product * min_share).astype(np.float32))
    collision_rates = np.concatenate(parts)
    return replace(keyed, keys=keyed.keys * (collision_rates < MAX_COLLISION_RATE), collision_rates=collision_rates)


@kernel
def _hash_texts(data: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the FNV-1a hash of each text, or 0 for an empty text."""
    hashes, start = np.zeros(len(ends), np.uint64), 0
    for index, end in enumerate(ends):
        if end > start:
            hashes[index] = 0xCBF29CE484222325
        for byte in data[start:end]:
            hashes[index] = (hashes[index] ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        start = end
    return hashes


@kernel
def _hash_rows(bits: np.ndarray, hashes: np.ndarray) -> None:
    """Combine each column of `bits` [column, row] into `hashes` [row]."""
    for column in range(len(bits)):
        for row in range(len(hashes)):
            # Integer-valued floats differ only in their high bits, which multiplication alone would not spread.
            cell = bits[column, row]
            mixed = (hashes[row] ^ cell ^ (cell >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            hashes[row] = mixed ^ (mixed >> np.uint64(29))
