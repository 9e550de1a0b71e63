"""Score rule bases and rule subsets on binned rows under single-winner inference.

`extension_sums` documents the arguments that the kernels share.

Each rule's weighted firing is computed once per block of rows, and stored as an int32 key per row:

    key = 2 * (the firing's float32 bits) + (1 if the rule's class precedes the row's), negated unless it is the row's

The bits of non-negative floats order as the floats do. Over a subset's rules, the maximum key is therefore the
strongest firing for the row's class, the minimum is the strongest for any other, and the earlier class wins a tie.
Rule weights must lie in [0, 1].
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.binning import BinnedRows
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP
from fuzzy_core.learners.common.extension_sums import RuleArrays
from fuzzy_core.numerics import kernel

KEY_BUFFER_SIZE = 2**18  # Rules times rows in one block, sized for the CPU cache.
BLOCK_ROW_RANGE = (256, 2048)
VECTOR_ROWS = 32  # Blocks are padded to a multiple of this, so that vectorised loops have no scalar remainder.
MAX_CACHED_KEYS = 2**23  # Rules times rows.
MARGIN_UNIT = 1024
MARGIN_SMOOTHING = 0.05

type KeyBlock = tuple[np.ndarray, np.ndarray]  # Keys by [rule, padded row], and row weights.


class HitCounts(NamedTuple):
    """The weight of correctly classified rows, by rule base. A row that fires no rule counts as an error.

    `graded` scales each row's weight by MARGIN_UNIT * (1 + margin) / 2, where margin = (a - b) / (a + b +
    MARGIN_SMOOTHING), a is the maximum weighted firing for the row's class, and b the maximum for any other.
    """

    correct: np.ndarray
    graded: np.ndarray


def count_winner_hits(
    rows: BinnedRows,
    table: np.ndarray,
    term_columns: np.ndarray,
    rules: RuleArrays,
    subsets: np.ndarray | None = None,
    is_graded: bool = True,
) -> HitCounts:
    """Score each row of `subsets`, which holds indices into `rules` padded with -1. The default is all rules.

    Unless `is_graded`, the graded counts are 0.
    """
    if subsets is None:
        subsets = np.arange(len(rules.labels))[None]
    used_rules, subsets = compact_indices(subsets, len(rules.labels))
    return _count_hits(_iter_key_blocks(rows, table, term_columns, rules.take(used_rules)), subsets, is_graded)


def _iter_key_blocks(
    rows: BinnedRows, table: np.ndarray, term_columns: np.ndarray, rules: RuleArrays
) -> Iterator[KeyBlock]:
    used_terms, terms = compact_indices(rules.terms, len(table))
    block_rows = min(max(KEY_BUFFER_SIZE // max(len(terms), 1), BLOCK_ROW_RANGE[0]), BLOCK_ROW_RANGE[1])
    block_count = max(len(rows) // block_rows, 1)
    block_rows = (len(rows) // (block_count * VECTOR_ROWS) + 1) * VECTOR_ROWS
    # The last row of `degrees` and of `keys` is the identity element, which the padding index -1 selects.
    degrees = np.full((len(used_terms) + 1, block_rows), FULL_MEMBERSHIP, np.uint8)
    for start in range(0, len(rows), block_rows):
        span = slice(start, start + block_rows)
        keys = np.empty((len(terms) + 1, block_rows), np.int32)
        keys[-1] = 0
        _look_up_degrees(rows.bins, start, table, term_columns, used_terms, degrees)
        _compute_keys(degrees, terms, rules.labels, rules.weights, rows.labels[span], keys)
        yield keys, rows.weights[span]


def _count_hits(blocks: Iterable[KeyBlock], subsets: np.ndarray, is_graded: bool) -> HitCounts:
    hits = np.zeros((2, len(subsets)), np.int64)
    for keys, row_weights in blocks:
        _accumulate_hits(keys, subsets, row_weights, is_graded, hits)
    return HitCounts(*hits)


@kernel
def compact_indices(indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values of 2-D `indices` below `size`, and `indices` as positions among them. -1 stays."""
    positions = np.zeros(size + 1, np.int64)  # 1-based. The index -1 reads the last item.
    distinct = np.empty(size, np.int64)
    compacted = np.empty(indices.shape, np.int64)
    count = 0
    for row in range(indices.shape[0]):
        for slot in range(indices.shape[1]):
            index = indices[row, slot]
            if (index >= 0) & (positions[index] == 0):
                distinct[count] = index
                count += 1
                positions[index] = count
            compacted[row, slot] = (index >= 0) * positions[index] - 1
    return distinct[:count], compacted


@kernel
def _look_up_degrees(
    bins: np.ndarray, start: int, table: np.ndarray, term_columns: np.ndarray, terms: np.ndarray, degrees: np.ndarray
) -> None:
    """Write the memberships of the rows from `start` in `terms` to `degrees` [term, row]."""
    for index in range(len(terms)):
        term = terms[index]
        column = term_columns[term]
        for row in range(min(degrees.shape[1], bins.shape[1] - start)):
            degrees[index, row] = table[term, bins[column, np.uint64(start + row)]]


@kernel
def _compute_keys(
    degrees: np.ndarray,
    terms: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    row_labels: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Write `keys` [rule, row]. `terms` indexes `degrees` [term, row], and `labels` and `weights` are by [rule]."""
    firing = np.empty(keys.shape[1], np.float32)
    padded_labels = np.zeros(keys.shape[1], np.int32)
    for row in range(len(row_labels)):
        padded_labels[row] = row_labels[row]
    for rule in range(len(terms)):
        first = terms[rule, 0] if terms.shape[1] > 0 else -1
        second = terms[rule, 1] if terms.shape[1] > 1 else -1
        scale = np.float32(weights[rule] / (FULL_MEMBERSHIP * FULL_MEMBERSHIP))
        for row in range(len(firing)):
            firing[row] = np.float32(np.int32(degrees[first, row]) * np.int32(degrees[second, row])) * scale
        for position in range(2, terms.shape[1]):
            term = terms[rule, position]
            for row in range(len(firing) if term >= 0 else 0):
                firing[row] *= np.float32(degrees[term, row]) * np.float32(1 / FULL_MEMBERSHIP)
        label = np.int32(labels[rule])
        for row in range(len(firing)):
            key = np.int32(2 * np.float32(firing[row]).view(np.int32) + (label < padded_labels[row]))
            keys[rule, row] = key if label == padded_labels[row] else np.int32(-key)


@kernel
def _accumulate_hits(
    keys: np.ndarray, subsets: np.ndarray, row_weights: np.ndarray, is_graded: bool, hits: np.ndarray
) -> None:
    """Add one block's counts to `hits` [(correct, graded), subset]. `subsets` indexes `keys` [rule, row]."""
    highest, lowest = np.empty(keys.shape[1], np.int32), np.empty(keys.shape[1], np.int32)
    rules = np.empty(subsets.shape[1] + 4, np.int64)
    for subset in range(len(subsets)):
        count = 0
        for slot in range(subsets.shape[1]):
            rules[count] = subsets[subset, slot]
            count += subsets[subset, slot] >= 0
        for slot in range(count, count + 4):
            rules[slot] = -1
        for row in range(len(highest)):
            highest[row], lowest[row] = 0, -1  # A row that fires no rule is an error.
        for slot in range(0, count, 4):  # Four rules a pass, to save loads and stores.
            a, b, c, d = rules[slot], rules[slot + 1], rules[slot + 2], rules[slot + 3]
            for row in range(len(highest)):
                block = keys[a, row], keys[b, row], keys[c, row], keys[d, row]
                highest[row], lowest[row] = max(highest[row], max(block)), min(lowest[row], min(block))
        correct, graded = 0, 0
        for row in range(len(row_weights)):
            correct += row_weights[row] & -np.int64(highest[row] >= np.int32(-lowest[row]))
        for row in range(len(row_weights) if is_graded else 0):
            own = np.int32(highest[row] >> 1).view(np.float32)
            other = np.int32(np.int32(-lowest[row]) >> 1).view(np.float32)
            margin = (own - other) / (own + other + np.float32(MARGIN_SMOOTHING))
            graded += row_weights[row] * np.int32((margin + np.float32(1)) * np.float32(MARGIN_UNIT / 2))
        hits[0, subset] += correct
        hits[1, subset] += graded


class RulePoolShard:
    """A shard's rows and a pool of rules, whose keys are cached if there are at most `MAX_CACHED_KEYS`."""

    def __init__(self, rows: BinnedRows, table: np.ndarray, term_columns: np.ndarray, pool: RuleArrays) -> None:
        self._arguments = rows, table, term_columns, pool
        is_cached = len(rows) * len(pool.labels) <= MAX_CACHED_KEYS
        self._key_blocks = list(_iter_key_blocks(*self._arguments)) if is_cached else None

    def count_hits(self, subsets: np.ndarray, is_graded: bool = False) -> HitCounts:
        if self._key_blocks is None:
            return count_winner_hits(*self._arguments, subsets, is_graded)
        return _count_hits(self._key_blocks, subsets, is_graded)


class SubsetEvaluator:
    """Score genomes in which each gene selects one rule of `pool`, or none in the top `empty_share` of its range."""

    def __init__(
        self, data: BinnedDataset, table: np.ndarray, term_columns: np.ndarray, pool: RuleArrays, empty_share: float
    ):
        self._shards = data.shards.derive(RulePoolShard, table, term_columns, pool)
        self._weight_sum = data.class_weight_sums.sum()
        self._filled_fraction = 1 - empty_share
        self._rule_lengths = (pool.terms >= 0).sum(axis=1)

    def decode_subsets(self, genomes: np.ndarray) -> np.ndarray:
        """Return pool indices by [individual, slot], with -1 for an empty slot or a duplicate."""
        return np.sort(_decode_subsets(genomes, self._filled_fraction, self._rule_lengths)[0], axis=1)

    def evaluate_genomes(
        self, genomes: np.ndarray, graded_share: float = 0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each genome's accuracy, rule count and condition count. `graded_share` mixes in graded accuracy."""
        subsets, (rule_counts, condition_counts) = _decode_subsets(genomes, self._filled_fraction, self._rule_lengths)
        correct, graded = self._shards.total(RulePoolShard.count_hits, subsets, graded_share > 0)
        accuracy = ((1 - graded_share) * correct + graded_share * graded / MARGIN_UNIT) / self._weight_sum
        return accuracy, rule_counts, condition_counts


@kernel
def _decode_subsets(
    genomes: np.ndarray, filled_fraction: float, rule_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return unsorted pool indices by [individual, slot], and sizes by [(rules, conditions), individual]."""
    pool_size = len(rule_lengths)
    subsets = np.empty(genomes.shape, np.int64)
    sizes = np.zeros((2, len(genomes)), np.int64)
    last_user = np.zeros(pool_size + 1, np.int64)  # The 1-based index of the last individual that selected each rule.
    for individual in range(len(genomes)):
        rule_count, condition_count = 0, 0
        for slot in range(genomes.shape[1]):
            gene = genomes[individual, slot]
            rule = min(int(gene / filled_fraction * pool_size), pool_size - 1)
            is_filled = (gene <= filled_fraction) & (pool_size > 0)
            is_new = is_filled & (last_user[rule] <= individual)
            last_user[is_filled * (rule + 1) - 1] = individual + 1
            subsets[individual, slot] = is_new * (rule + 1) - 1
            rule_count += is_new
            condition_count += is_new * rule_lengths[rule] if pool_size else 0
        sizes[0, individual], sizes[1, individual] = rule_count, condition_count
    return subsets, sizes
