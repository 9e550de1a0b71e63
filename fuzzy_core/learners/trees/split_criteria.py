"""Split criteria: the fuzzy-rough dependency of Wu, and the weighted Pythagorean fuzzy entropy of Liu et al.

The dependency takes one pass over the rows. A row's membership in the positive region is the maximum over terms of
min(G, purity), and the purities are known only after the pass. But at most two terms are nonzero at a row, and max(a,
b) = a + b - min(a, b). So histograms of G, and of the minimum G of adjacent terms, give the exact sum for any purities.

With more than two classes, the entropy is computed one-versus-rest.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.binning import BinnedRows
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP
from fuzzy_core.learners.common.extension_sums import compute_extension_sums, select_fired_rows
from fuzzy_core.learners.trees.grower import Branches
from fuzzy_core.numerics import kernel
from fuzzy_core.shards import add_results

MEMBERSHIP_LEVELS = np.arange(FULL_MEMBERSHIP + 1)
DEPENDENCY_BLOCK_ROWS = 16_384


class RoughSums(NamedTuple):
    """A node's statistics of G = min(membership in the node, membership in a term), from 0 to FULL_MEMBERSHIP."""

    weight_sums: np.ndarray  # [class, term]: weight times G.
    max_membership: np.ndarray  # [class, term]: the largest G.
    membership_histogram: np.ndarray  # [term, G]
    overlap_histogram: np.ndarray  # [term, min(G, the next term's G)]
    node_weight_sums: np.ndarray  # [class]: weight times membership in the node.


def compute_dependency(sums: RoughSums, terms: slice) -> float:
    """Return the dependency gamma. A term's purity is 1 minus the second highest of the classes' maximum G."""
    purity = FULL_MEMBERSHIP - np.sort(sums.max_membership[:, terms], axis=0)[-2].astype(np.int64)
    term_sums = sums.membership_histogram[terms] * np.minimum(MEMBERSHIP_LEVELS, purity[:, None])
    pair_purity = np.minimum(purity[:-1], purity[1:])
    overlap_sums = sums.overlap_histogram[terms][:-1] * np.minimum(MEMBERSHIP_LEVELS, pair_purity[:, None])
    return float((term_sums.sum() - overlap_sums.sum()) / sums.node_weight_sums.sum())


@dataclass(frozen=True)
class RoughDependency:
    truth_level: float

    def count_sums_per_term(self, classes: int) -> int:
        return 2 * (classes + len(MEMBERSHIP_LEVELS))

    def compute_node_sums(self, data: BinnedDataset, branches: Branches, paths: np.ndarray) -> list[RoughSums]:
        by_shard = data.shards.imap(compute_rough_sums, branches.table, branches.column, branches.starts, paths)
        return list(map(RoughSums, *reduce(_merge_rough_sums, by_shard), strict=True))

    def score_split(self, sums: RoughSums, terms: slice) -> float:
        return compute_dependency(sums, terms)

    def find_leaves(self, weight_sums: np.ndarray) -> np.ndarray:
        return weight_sums.max(axis=0) >= self.truth_level * weight_sums.sum(axis=0)


def compute_rough_sums(
    rows: BinnedRows, table: np.ndarray, term_columns: np.ndarray, starts: np.ndarray, paths: np.ndarray
) -> RoughSums:
    """Return one shard's sums with the node as the first axis. They are zero for the columns on a node's path."""
    by_class = (len(paths), len(rows.class_offsets) - 1, len(table))
    by_degree = (len(paths), len(table), len(MEMBERSHIP_LEVELS))
    sums = RoughSums(*(np.zeros(shape, np.int64) for shape in (by_class, by_class, by_degree, by_degree, by_class[:2])))
    pairs = _find_active_term_pairs(table, starts)
    for node, path in enumerate(paths):
        unused_columns = np.delete(np.arange(len(rows.bins)), term_columns[path])
        for label in np.flatnonzero(np.diff(rows.class_offsets)):
            histogram = np.zeros((len(table) + 1, len(MEMBERSHIP_LEVELS)), np.int64)
            end = rows.class_offsets[label + 1]
            for start in range(rows.class_offsets[label], end, DEPENDENCY_BLOCK_ROWS):
                members = np.arange(start, min(start + DEPENDENCY_BLOCK_ROWS, end), dtype=np.uint64)
                degrees = np.full(len(members), FULL_MEMBERSHIP, np.int64)
                count = select_fired_rows(rows.bins, table, term_columns, path, members, degrees, True)
                node_rows = members[:count], degrees, rows.weights
                sums.node_weight_sums[node, label] += _accumulate_memberships(
                    rows.bins, unused_columns, pairs, *node_rows, histogram, sums.overlap_histogram[node]
                )
            class_sums = sums.weight_sums[node, label], sums.max_membership[node, label]
            _reduce_class_histogram(histogram, *class_sums, sums.membership_histogram[node])
    return sums


def _merge_rough_sums(left: RoughSums, right: RoughSums) -> RoughSums:
    return add_results(left, right)._replace(max_membership=np.maximum(left.max_membership, right.max_membership))


def _find_active_term_pairs(table: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the first nonzero term, its degree and the next term's degree, by [column, bin, 3]."""
    pairs = np.empty((len(starts) - 1, table.shape[1], 3), np.uint32)
    for pair, start, end in zip(pairs, starts, starts[1:], strict=False):
        memberships = np.vstack([table[start:end], np.zeros_like(table[0])])
        bins = np.arange(table.shape[1])
        first = (memberships > 0).argmax(axis=0)
        pair[:] = np.column_stack([start + first, memberships[first, bins], memberships[first + 1, bins]])
    return pairs


@kernel
def _accumulate_memberships(
    bins: np.ndarray,
    columns: np.ndarray,
    pairs: np.ndarray,
    members: np.ndarray,
    degrees: np.ndarray,
    row_weights: np.ndarray,
    histogram: np.ndarray,
    overlap: np.ndarray,
) -> int:
    """Add a node's `members` to `histogram` and `overlap`, each by [term, G], and return their weighted membership.

    `degrees` holds each member's membership in the node, and `pairs` comes from `_find_active_term_pairs`.
    """
    weight_sum = 0
    for member in range(len(members)):
        row = members[member]
        node_degree = np.uint32(degrees[member])
        weight = row_weights[row]
        weight_sum += weight * degrees[member]
        for index in range(len(columns)):
            column = np.uint64(columns[index])
            bin_ = bins[column, row]
            term, degree, next_degree = pairs[column, bin_, 0], pairs[column, bin_, 1], pairs[column, bin_, 2]
            degree = min(degree, node_degree)
            next_degree = min(next_degree, node_degree)
            histogram[term, degree] += weight
            histogram[term + np.uint32(1), next_degree] += weight
            overlap[term, min(degree, next_degree)] += weight
    return weight_sum


@kernel
def _reduce_class_histogram(
    class_histogram: np.ndarray, weight_sums: np.ndarray, max_membership: np.ndarray, histogram: np.ndarray
) -> None:
    """Add `class_histogram` [term, G] to `histogram`, and reduce it to `weight_sums` and `max_membership` [term]."""
    for term in range(len(weight_sums)):
        for degree in range(1, class_histogram.shape[1]):
            histogram[term, degree] += class_histogram[term, degree]
            weight_sums[term] += class_histogram[term, degree] * degree
            max_membership[term] = degree if class_histogram[term, degree] else max_membership[term]


class PythagoreanSums(NamedTuple):
    weight_sums: np.ndarray


def compute_possibilities(weight_sums: np.ndarray) -> np.ndarray:
    """Convert each class's frequencies over the terms to possibilities by [class, term] (equations 2 and 4)."""
    frequency = weight_sums / np.maximum(weight_sums.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return np.minimum(frequency[:, :, None], frequency[:, None, :]).sum(axis=2)


def compute_grades(weight_sums: np.ndarray) -> np.ndarray:
    """Return membership, non-membership and hesitation, each by [class, child] (equations 5 and 6)."""
    possibilities = [compute_possibilities(weight_sums.sum(axis=0) - weight_sums), compute_possibilities(weight_sums)]
    membership, non_membership = np.maximum(1 - np.array(possibilities), 0)
    # A term that is rare on both sides would lie outside the unit circle.
    norm = np.maximum(np.hypot(membership, non_membership), 1)
    membership = membership / norm
    non_membership = non_membership / norm
    return np.array([membership, non_membership, np.sqrt(np.maximum(1 - membership**2 - non_membership**2, 0))])


def compute_pythagorean_entropy(weight_sums: np.ndarray, fuzziness_weight: float) -> float:
    """Return the entropy of equation 7, as a weighted mean over the children and the classes."""
    membership, non_membership, hesitation = compute_grades(weight_sums)
    entropies = fuzziness_weight * (1 - np.abs(membership**2 - non_membership**2)) + (1 - fuzziness_weight) * hesitation
    shares = weight_sums / weight_sums.sum()
    return float(shares.sum(axis=1) @ entropies @ shares.sum(axis=0))


@dataclass(frozen=True)
class PythagoreanEntropy:
    fuzziness_weight: float
    leaf_membership: float

    def count_sums_per_term(self, classes: int) -> int:
        return classes

    def compute_node_sums(self, data: BinnedDataset, branches: Branches, paths: np.ndarray) -> list[PythagoreanSums]:
        totals = data.shards.total(compute_extension_sums, branches.table, branches.column, paths, True)
        return [PythagoreanSums(weight_sums) for weight_sums in totals]

    def score_split(self, sums: PythagoreanSums, terms: slice) -> float:
        return -compute_pythagorean_entropy(sums.weight_sums[:, terms], self.fuzziness_weight)

    def find_leaves(self, weight_sums: np.ndarray) -> np.ndarray:
        """Apply the paper's stopping test. With two classes, each one's membership is the other's non-membership."""
        return compute_grades(weight_sums)[0].max(axis=0) > self.leaf_membership
