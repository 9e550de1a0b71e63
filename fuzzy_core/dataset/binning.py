"""Bin each column to one byte per cell, so that a membership function becomes a lookup table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.numeric_profile import WeightedValues
from fuzzy_core.dataset.source import Rows
from fuzzy_core.numerics import kernel

BINNING_BLOCK_ROWS = 512  # Rows binned at a time, sized for the L1 cache.
BINNING_RANK_SHARE = 0.75  # Weight of rank against value in bin spacing, so that a long tail gets bins too.


@dataclass(frozen=True)
class Binning:
    """Bin layout: column j has `value_bin_counts[j]` value bins, one missing bin, then one per special code."""

    columns: tuple[Column, ...]
    value_bin_counts: np.ndarray  # [columns]
    edges: np.ndarray  # [columns, width]: a value's bin is the number of edges below it.
    values: np.ndarray  # [columns, width]: each bin's representative value, or NaN.
    weight_sums: np.ndarray  # [columns, width]: a numeric column's weight in each bin, in the profiling sample.

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @cached_property
    def total_bin_counts(self) -> np.ndarray:
        """Each column's bin count, including the missing and special-code bins."""
        return self.value_bin_counts + [1 + len(column.codes) for column in self.columns]

    @cached_property
    def special_codes(self) -> np.ndarray:
        """Special codes, of shape (columns, codes), padded with NaN."""
        codes = np.full((len(self.columns), max((len(column.codes) for column in self.columns), default=0)), np.nan)
        for padded, column in zip(codes, self.columns, strict=True):
            padded[: len(column.codes)] = column.codes
        return codes

    @classmethod
    def from_profiles(cls, columns: Sequence[Column], profiles: Mapping[str, WeightedValues], max_bins: int) -> Binning:
        """Plan at most `max_bins` bins in all for each numeric column. With few values, each gets its own bin."""
        plans = [
            _plan_numeric_bins(profiles[c.name], max_bins - 1 - len(c.codes))
            if c.is_numeric
            else _plan_category_bins(c)
            for c in columns
        ]
        sizes = np.array([len(values) for _, values, _ in plans], np.int64)
        width = max((size + len(column.codes) for size, column in zip(sizes, columns, strict=True)), default=0) + 1
        shape = (len(columns), int(width))
        binning = cls(tuple(columns), sizes, np.full(shape, np.inf), np.full(shape, np.nan), np.zeros(shape))
        for index, plan in enumerate(plans):
            for padded, part in zip((binning.edges, binning.values, binning.weight_sums), plan, strict=True):
                padded[index, : len(part)] = part
            codes = columns[index].codes
            binning.values[index, sizes[index] + 1 :][: len(codes)] = codes
        return binning


def compute_midranks(weight_sums: np.ndarray) -> np.ndarray:
    """Return, for each value, the fraction of the total weight that lies below the middle of its weight."""
    return (np.cumsum(weight_sums, axis=-1) - weight_sums / 2) / weight_sums.sum(axis=-1, keepdims=True)


def _plan_category_bins(column: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    codes = np.arange(column.other_code + 1.0)
    return codes[1:] - 0.5, codes, np.empty(0)


def _plan_numeric_bins(profile: WeightedValues, max_bins: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the edges, representative values and weight sums of at most `max_bins` bins."""
    values, weight_sums = profile
    if len(values) <= max_bins:
        return (values[1:] + values[:-1]) / 2, values, weight_sums
    spread = (values - values[0]) / (values[-1] - values[0])
    groups = np.floor(
        (BINNING_RANK_SHARE * compute_midranks(weight_sums) + (1 - BINNING_RANK_SHARE) * spread) * max_bins
    )
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    group_weights = np.add.reduceat(weight_sums, starts)
    means = np.add.reduceat(values * weight_sums, starts) / group_weights
    return (values[starts[1:]] + values[starts[1:] - 1]) / 2, means, group_weights


@dataclass(frozen=True)
class BinnedRows:
    """A shard's rows sorted by class, so that a sum by class is a sum over a run of rows."""

    binning: Binning
    bins: np.ndarray  # uint8 [columns, rows]
    class_offsets: np.ndarray  # Class c has the rows class_offsets[c]:class_offsets[c + 1].
    weights: np.ndarray  # int64 [rows]

    def __len__(self) -> int:
        return len(self.weights)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.class_offsets) - 1, dtype=np.int16), np.diff(self.class_offsets))

    @cached_property
    def histograms(self) -> np.ndarray:
        """Weight sums, of shape (classes, columns, bins)."""
        histograms = np.zeros((len(self.class_offsets) - 1, len(self.bins), self.binning.width), np.int64)
        _accumulate_histograms(self.bins, self.class_offsets, self.weights, histograms)
        return histograms


def get_class_histograms(rows: BinnedRows) -> np.ndarray:
    return rows.histograms


def bin_rows(rows: Rows, binning: Binning) -> BinnedRows:
    starts = np.concatenate([[0], np.cumsum(rows.count_by_class())])
    bins, weights = np.empty((len(binning.columns), len(rows)), np.uint8), np.empty(len(rows), np.int64)
    next_positions = starts[:-1].copy()
    is_numeric = np.array([column.is_numeric for column in binning.columns], bool)
    plan = binning.edges, binning.value_bin_counts, binning.special_codes, is_numeric
    scratch = np.empty(BINNING_BLOCK_ROWS, np.int64)
    for block in rows.iter_blocks(binning.columns):
        positions = np.empty(len(block.labels), np.uint64)
        _bin_block(block.values, block.labels, block.weights, *plan, next_positions, bins, weights, positions, scratch)
    return BinnedRows(binning, bins, starts, weights)


@kernel
def _bin_block(
    values: np.ndarray,
    labels: np.ndarray,
    block_weights: np.ndarray,
    edges: np.ndarray,
    sizes: np.ndarray,
    codes: np.ndarray,
    is_numeric: np.ndarray,
    next_positions: np.ndarray,
    bins: np.ndarray,
    weights: np.ndarray,
    positions: np.ndarray,
    bin_indices: np.ndarray,
) -> None:
    """Bin a block into `bins` and `weights`, writing each row at its class's entry of `next_positions`.

    `positions` [row] and `bin_indices` [BINNING_BLOCK_ROWS] are scratch space.
    """
    for row in range(len(labels)):
        positions[row] = next_positions[labels[row]]
        weights[positions[row]] = block_weights[row]
        next_positions[labels[row]] += 1
    for column in range(len(values)):
        size, out = sizes[column], bins[column]
        for start in range(0, len(labels), BINNING_BLOCK_ROWS):
            cells = values[column, start : start + BINNING_BLOCK_ROWS]
            if is_numeric[column]:
                for row in range(len(cells)):
                    bin_indices[row] = 0
                for index in range(size - 1):  # Counting vectorizes, and is faster than binary search.
                    edge = edges[column, index]
                    for row in range(len(cells)):
                        bin_indices[row] += edge < cells[row]
            else:
                for row in range(len(cells)):
                    bin_indices[row] = min(cells[row], size - 1) if cells[row] == cells[row] else 0
            for index in range(codes.shape[1]):
                for row in range(len(cells)):
                    bin_indices[row] = size + 1 + index if cells[row] == codes[column, index] else bin_indices[row]
            for row in range(len(cells)):
                out[positions[start + row]] = bin_indices[row] if cells[row] == cells[row] else size


@kernel
def _accumulate_histograms(bins: np.ndarray, starts: np.ndarray, weights: np.ndarray, histograms: np.ndarray) -> None:
    for label in range(len(starts) - 1):
        for column in range(len(bins)):
            for row in range(starts[label], starts[label + 1]):
                histograms[label, column, bins[column, row]] += weights[row]
