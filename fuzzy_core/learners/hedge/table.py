"""The binned table on its shards: blocks of rows, weighted samples of them, and the driver's handle.

Rows are kept in blocks whose bounds depend only on the whole table's length. A block is summed in floating point, and
its sums become integers before blocks are added. So the totals do not depend on where the table was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.source import Rows, draw_uniform
from fuzzy_core.learners.hedge.binning import Grid
from fuzzy_core.learners.hedge.shard import Block, Sampling, Shard, Sums
from fuzzy_core.learners.hedge.target import Response
from fuzzy_core.learners.hedge.terms import MAX_BINS
from fuzzy_core.numerics import kernel
from fuzzy_core.shards import PerShardArgument, Shards

BLOCK_ROWS = 32_000  # The least. Not a power of two, whose columns would share the same few cache lines.
MAX_BLOCK_GROWTH = 4
MIN_BLOCK_COUNT = 32  # Blocks grow only as far as this many remain.
MIN_MERGED_ROWS = 8_000  # Of a block.
MAX_DISTINCT_SHARE = 0.9  # Identical rows are merged if that leaves at most this share of a block.


class Marginals(NamedTuple):
    """Sums over the whole table."""

    counts: np.ndarray  # By [bin].
    weights: np.ndarray  # By [bin].
    lifts: np.ndarray  # By [output, bin]: the negative gradient of the baseline alone.


class BinnedTable(NamedTuple):
    """The driver's handle on the binned shards, or on a weighted sample that stands for them."""

    shards: Shards[Shard]
    response: Response
    marginals: Marginals
    stored_rows: int  # After sampling and merging.

    @classmethod
    def from_dataset(cls, data: Dataset, grids: Sequence[Grid], response: Response, thread_count: int) -> BinnedTable:
        shards = data.shards.derive(_bin_rows, grids, response, data.seed, thread_count)
        shards = _complete_blocks(shards)
        marginals = Marginals(*_compute_total(shards, response, Shard.sum_marginals))
        shards = shards.derive(_add_rarities, (1 / np.maximum(marginals.counts, 1)).astype(np.float32))
        return cls(shards, response, marginals, shards.total(_count_rows))

    def compute_total(self, method: Callable[..., Sums], *args: Any) -> Sums:
        """Add one of `Shard`'s `sum_*` methods over all blocks."""
        return _compute_total(self.shards, self.response, method, *args)

    def draw_sample(self, sampling: Sampling) -> BinnedTable:
        """Keep each row with its rate under the baseline model, and divide its weight by that rate."""
        shards = self.shards.derive(_sample_rows, sampling)
        *row_offsets, row_count = accumulate(shards.map(_count_rows), initial=0)
        shards = shards.derive(_cut_sample, PerShardArgument(row_offsets), row_count)
        return self._replace(shards=_complete_blocks(shards, merges_rows=False), stored_rows=row_count)


def _compute_total(shards: Shards[Shard], response: Response, method: Callable[..., Sums], *args: Any) -> Sums:
    return tuple(part / response.unit for part in shards.total(Shard.sum_blocks, method, *args).sums)


def _bin_rows(rows: Rows, grids: Sequence[Grid], response: Response, seed: int, thread_count: int) -> Shard:
    bins = np.empty((len(grids), len(rows)), np.uint8)
    targets, weights, uniforms = np.empty((3, len(rows)), np.float32)
    lookups = [_list_search_edges(grid) if grid.column.is_numeric else _map_category_bins(grid) for grid in grids]
    start, positions = 0, np.empty(256, np.uint64)
    for batch in rows.iter_blocks([grid.column for grid in grids]):
        span = slice(start, start := start + len(batch.labels))
        targets[span], weights[span] = response.get_targets_and_weights(batch)
        uniforms[span] = draw_uniform(seed, "hessian", rows.get_global_indices(span))
        for grid, lookup, values, out in zip(grids, lookups, batch.values, bins, strict=True):
            if grid.column.is_numeric:
                _bin_numbers(values, lookup, grid.missing_bin, np.array(grid.column.codes, float), positions, out[span])
            else:
                _bin_categories(values, lookup, grid.missing_bin, out[span])
    table = Block(bins, targets, weights, uniforms, uniforms)
    offsets = np.cumsum([0, *(grid.bin_count for grid in grids)])
    return _cut_blocks(Shard(response, offsets, thread_count, [], table), table, rows.row_offset, response.row_count)


def _cut_blocks(shard: Shard, rows: Block, row_offset: int, row_count: int) -> Shard:
    """Return `shard` with these `rows`, which start at `row_offset` in a table of `row_count`."""
    size = BLOCK_ROWS * int(np.clip(row_count // (BLOCK_ROWS * MIN_BLOCK_COUNT), 1, MAX_BLOCK_GROWTH))
    first = -row_offset % size
    blocks = [rows.select_rows(slice(start, start + size)) for start in range(first, len(rows.targets), size)]
    return replace(shard, blocks=blocks, leading_rows=rows.select_rows(slice(first)))


def _complete_blocks(shards: Shards[Shard], merges_rows: bool = True) -> Shards[Shard]:
    """Move each shard's leading rows to the shard on which their block starts."""
    appended: list[list[Block]] = [[] for _ in range(len(shards))]
    owner = 0
    for index, (leading_rows, has_block) in enumerate(shards.imap(_get_leading_rows)):
        appended[owner] += [leading_rows] if len(leading_rows.targets) else []
        owner = index if has_block else owner
    return shards.derive(_append_rows, PerShardArgument(appended), merges_rows)


def _get_leading_rows(shard: Shard) -> tuple[Block, bool]:
    return shard.leading_rows, bool(shard.blocks)


def _append_rows(shard: Shard, parts: Sequence[Block], merges_rows: bool) -> Shard:
    last = [Block.concatenate([*shard.blocks[-1:], *parts])] if parts else shard.blocks[-1:]
    blocks = [_merge_identical_rows(block) if merges_rows else block for block in (*shard.blocks[:-1], *last)]
    return replace(shard, blocks=blocks, leading_rows=shard.leading_rows.select_rows(slice(0)))


def _merge_identical_rows(block: Block) -> Block:
    """Replace the rows that have the same bins, target and weight by one, if that pays. Rows are compared by hash."""
    row_count = len(block.targets)
    if row_count < MIN_MERGED_ROWS:
        return block
    hashes = block.targets.view(np.uint32).astype(np.uint64) << np.uint64(32) | block.weights.view(np.uint32)
    _hash_rows(block.bins, hashes)
    encoded = pa.array(hashes).dictionary_encode()
    if len(encoded.dictionary) > MAX_DISTINCT_SHARE * row_count:
        return block
    groups, rows = encoded.indices.to_numpy(), np.zeros(len(encoded.dictionary), np.intp)
    np.maximum.at(rows, groups, np.arange(row_count))
    merged, counts = block.select_rows(rows), np.bincount(groups).astype(np.float32)
    return merged._replace(weights=merged.weights * counts, counts=counts, square_factors=1 / counts)


def _add_rarities(shard: Shard, bin_rarities: np.ndarray) -> Shard:
    blocks = [block._replace(rarities=np.zeros_like(block.weights)) for block in shard.blocks]
    for block in blocks:
        _find_rarities(block.bins, shard.offsets, bin_rarities, block.rarities)
    return replace(shard, blocks=blocks)


def _count_rows(shard: Shard) -> int:
    return sum(len(block.targets) for block in shard.blocks)


def _sample_rows(shard: Shard, sampling: Sampling) -> Shard:
    """A sampled row's square factor also covers the variance that sampling adds."""
    blocks = []
    for block in shard.blocks:
        lifts, hessian = shard.compute_baseline_derivatives(block)
        rates = np.minimum(sampling.compute_rates(block, lifts, hessian, slice(None)), 1)
        rows = np.flatnonzero(block.uniforms < rates)
        kept, rates = block.select_rows(rows), rates[rows]
        counts, factors = kept.get_multiplicities()
        parts = kept.weights / rates, kept.uniforms / rates, kept.rarities, counts / rates, rates * factors + 1 - rates
        blocks.append(Block(kept.bins, kept.targets, *parts))
    return replace(shard, blocks=blocks)


def _cut_sample(shard: Shard, row_offset: int, row_count: int) -> Shard:
    return _cut_blocks(shard, Block.concatenate(shard.blocks or [shard.leading_rows]), row_offset, row_count)


def _list_search_edges(grid: Grid) -> np.ndarray:
    """Return the grid's edges, padded with NaN to one less than a power of two."""
    return np.append(grid.edges, [np.nan] * (2 ** max(len(grid.edges).bit_length(), 1) - 1 - len(grid.edges)))


def _map_category_bins(grid: Grid) -> np.ndarray:
    """Return the bin of each category's code."""
    column = grid.column
    if not column.levels:
        return np.minimum(np.arange(MAX_BINS), grid.missing_bin - 1).astype(np.uint8)
    return np.array([*map(column.levels.index, column.categories), grid.bin_count - 1], np.uint8)


@kernel
def _bin_numbers(
    values: np.ndarray, edges: np.ndarray, missing_bin: int, codes: np.ndarray, positions: np.ndarray, out: np.ndarray
) -> None:
    """Write each value's bin to `out`, by a binary search without branches on `len(positions)` rows at a time."""
    for start in range(0, len(values), len(positions)):
        count, first = min(len(positions), len(values) - start), np.uint64(start)
        for row in range(count):
            positions[row] = 0
        step = np.uint64(len(edges) + 1) >> np.uint64(1)
        while step:
            for row in range(count):
                edge = edges[positions[row] + step - np.uint64(1)]
                positions[row] += step * np.uint64(values[first + np.uint64(row)] >= edge)
            step >>= np.uint64(1)
        for row in range(count):
            value = values[first + np.uint64(row)]
            out[first + np.uint64(row)] = positions[row] if value == value else np.uint64(missing_bin)
    for index in range(len(codes)):
        for row in range(len(values)):
            if values[row] == codes[index]:
                out[row] = missing_bin + 1 + index


@kernel
def _bin_categories(codes: np.ndarray, lookup: np.ndarray, missing_bin: int, out: np.ndarray) -> None:
    for row in range(len(codes)):
        out[row] = lookup[np.uint8(codes[row])] if codes[row] == codes[row] else missing_bin


@kernel
def _hash_rows(bins: np.ndarray, hashes: np.ndarray) -> None:
    """Mix each row's bins into its entry of `hashes`."""
    for column in range(len(bins)):
        for row in range(len(hashes)):
            mixed = hashes[row] * np.uint64(0x9E3779B97F4A7C15)
            hashes[row] = mixed ^ (mixed >> np.uint64(29)) ^ np.uint64(bins[column, row])


@kernel
def _find_rarities(bins: np.ndarray, offsets: np.ndarray, bin_rarities: np.ndarray, rarities: np.ndarray) -> None:
    for column in range(len(bins)):
        offset = np.uint64(offsets[column])
        for row in range(len(rarities)):
            rarities[row] = max(rarities[row], bin_rarities[offset + bins[column, row]])
