"""Grow and prune a fuzzy tree, level by level, from sums over the shards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import xlogy

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.binning import Binning
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.fuzzy_sets.partitions import MAX_UNIFORM_WORDS, compute_triangle_corners, list_uniform_word_names
from fuzzy_core.fuzzy_sets.vocabulary import Vocabulary

BISECTION_STEPS = 50

# A weak split may have strong descendants, so the tree grows to this multiple of `max_leaves` before pruning.
OVERGROWTH_FACTOR = 4
MAX_NODE_SUMS_PER_CALL = 2**23


def compute_cluster_centers(values: np.ndarray, weights: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the optimal weighted k-means centers of sorted distinct `values` (Wang and Song 2011)."""
    if len(values) <= cluster_count:
        return values
    scaled = (values - values[0]) / (values[-1] - values[0])
    weight_sum, first_moment, second_moment = (np.append(0, np.cumsum(weights * scaled**power)) for power in range(3))
    start, end = np.triu_indices(len(weight_sum), 1)
    error = np.full((len(weight_sum), len(weight_sum)), np.inf)  # The squared error of the cluster [start, end).
    between = (first_moment[end] - first_moment[start]) ** 2 / (weight_sum[end] - weight_sum[start])
    error[start, end] = second_moment[end] - second_moment[start] - between
    min_errors = error[0]
    last_starts = []
    for _ in range(cluster_count - 1):
        totals = min_errors[:, None] + error
        min_errors = totals.min(axis=0)
        last_starts.append(totals.argmin(axis=0))
    cuts = [len(values)]
    for starts in reversed(last_starts):
        cuts.insert(0, starts[cuts[0]])
    cuts = [0, *cuts[:-1]]
    return np.add.reduceat(weights * values, cuts) / np.add.reduceat(weights, cuts)


@dataclass(frozen=True)
class Branches:
    """The candidate terms, sorted by column. At most two adjacent terms of a column are nonzero at any value."""

    conditions: tuple[Condition, ...]
    words: dict[str, tuple[Word, ...]]
    table: np.ndarray  # Membership by [term, bin].
    column: np.ndarray  # [term]

    @classmethod
    def from_binning(cls, binning: Binning, terms: int, concepts: Mapping[str, tuple[Word, ...]]) -> Branches:
        """Create each column's terms from its `concepts`, its categories, or triangles that peak at k-means centers."""
        names = list_uniform_word_names(MAX_UNIFORM_WORDS)
        vocabulary = Vocabulary(binning, names, "linear", fixed_words=concepts, is_partition=True)
        corners = np.full((len(vocabulary.fuzzy_columns), len(names), 4), np.nan)
        for sets, column in zip(corners, vocabulary.fuzzy_columns, strict=True):
            size = binning.value_bin_counts[column]
            centers = compute_cluster_centers(binning.values[column, :size], binning.weight_sums[column, :size], terms)
            indices = [names.index(name) for name in list_uniform_word_names(len(centers))]
            sets[indices] = compute_triangle_corners(centers)
        words = vocabulary.build_words(corners)
        known = {(column, word.name) for column, column_words in words.items() for word in column_words}
        selected = [term for term, c in enumerate(vocabulary.conditions) if not c.word or (c.column, c.word) in known]
        conditions = tuple(vocabulary.conditions[term] for term in selected)
        return cls(
            conditions, words, vocabulary.build_membership_table(corners)[selected], vocabulary.term_columns[selected]
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """The index of each column's first term, followed by the term count."""
        return np.searchsorted(self.column, np.arange(len(self.words) + 1))

    def get_term_slice(self, column: int) -> slice:
        return slice(self.starts[column], self.starts[column + 1])


@dataclass
class TreeNode:
    path: tuple[int, ...]  # Terms, from the root down.
    weight_sums: np.ndarray  # [class]: weight times membership, in the criterion's unit.
    rows: float  # The effective row count. The children's counts sum to it.
    children: list[TreeNode] = field(default_factory=list)
    gain: float = 0.0  # The log-likelihood that its split adds.


def prune_tree(root: TreeNode, leaf_cost: float, max_leaves: int) -> int:
    """Apply cost-complexity pruning (Breiman et al. 1984), and return the number of leaves lost to `max_leaves`.

    The cost is the lowest value from `leaf_cost` up that satisfies `max_leaves`. Only `leaf_cost` applies to the root's
    split, so a tight limit never removes the whole tree.
    """

    def is_within_limit(cost: float) -> bool:
        return sum(_evaluate_best_subtree(child, cost)[1] for child in root.children) <= max_leaves

    _prune_at_cost(root, leaf_cost)
    if is_within_limit(leaf_cost):
        return 0
    leaf_count = _evaluate_best_subtree(root, 0)[1]
    low = leaf_cost
    high = _evaluate_best_subtree(root, 0)[0] + 1
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_within_limit(middle) else (middle, high)
    for child in root.children:
        _prune_at_cost(child, high)
    return leaf_count - _evaluate_best_subtree(root, 0)[1]


def _evaluate_best_subtree(node: TreeNode, cost: float) -> tuple[float, int]:
    """Return the optimal subtree's gain, net of `cost` per added leaf, and its leaf count."""
    if not node.children:
        return 0.0, 1
    gains, leaves = zip(*(_evaluate_best_subtree(child, cost) for child in node.children), strict=True)
    gain = node.gain - cost * (len(node.children) - 1) + sum(gains)
    return (gain, sum(leaves)) if gain >= 0 else (0.0, 1)


def _prune_at_cost(node: TreeNode, cost: float) -> None:
    if _evaluate_best_subtree(node, cost)[1] == 1:
        node.children = []
    for child in node.children:
        _prune_at_cost(child, cost)


class NodeStatistics(Protocol):
    @property
    def weight_sums(self) -> np.ndarray:
        """The weight sums of each candidate child, by [class, term]."""


class SplitCriterion[Sums: NodeStatistics](Protocol):
    def count_sums_per_term(self, classes: int) -> int:
        """Return the size of a node's statistics per term."""

    def compute_node_sums(self, data: BinnedDataset, branches: Branches, paths: np.ndarray) -> Sequence[Sums]:
        """Return the statistics of the nodes in `paths` [node, depth], from one call to the shards."""

    def score_split(self, sums: Sums, terms: slice) -> float:
        """Score the split into `terms`. Higher is better."""

    def find_leaves(self, weight_sums: np.ndarray) -> np.ndarray:
        """Return a mask of the children that are leaves, from `weight_sums` by [class, child]."""


class GrowthLimits(NamedTuple):
    max_depth: int
    max_leaves: int
    leaf_cost: float
    gain_share: float


class NodeSplit(NamedTuple):
    node: TreeNode
    terms: slice
    weight_sums: np.ndarray  # [class, child]
    gain: float

    @property
    def added_leaves(self) -> int:
        return self.weight_sums.shape[1] - 1


def compute_information_gains(weight_sums: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return each column's H(class) - H(class | term), from `weight_sums` by [class, term]."""
    by_class = np.add.reduceat(weight_sums, starts, axis=1)
    by_term = weight_sums.sum(axis=0)
    totals = by_class.sum(axis=0)
    conditional = np.add.reduceat(xlogy(weight_sums, weight_sums).sum(axis=0) - xlogy(by_term, by_term), starts)
    marginal = xlogy(by_class, by_class).sum(axis=0) - xlogy(totals, totals)
    return np.maximum(conditional - marginal, 0) / np.maximum(totals, 1)


@dataclass(frozen=True)
class TreeGrower[Sums: NodeStatistics]:
    data: BinnedDataset
    branches: Branches
    criterion: SplitCriterion[Sums]
    limits: GrowthLimits

    def grow_tree(self, callback: TrainingCallback) -> TreeNode:
        """Return the root of the unpruned tree."""
        root = TreeNode((), self.data.class_weight_sums.astype(float), self.data.row_count)
        frontier = [root]
        leaf_budget = OVERGROWTH_FACTOR * self.limits.max_leaves - 1
        depth = min(self.limits.max_depth, len(self.branches.words))
        for level in range(depth):
            splits = sorted(self._find_splits(frontier), key=lambda s: -s.gain / s.added_leaves)
            frontier = []
            # Each level but the last may use half of the remaining budget.
            reserve = 0 if level == depth - 1 else leaf_budget // 2
            for split in splits:
                if split.added_leaves <= leaf_budget - reserve:
                    leaf_budget -= split.added_leaves
                    frontier += self._apply_split(split)
            callback.report_progress("tree", level + 1, depth)
        return root

    def _find_splits(self, nodes: list[TreeNode]) -> Iterator[NodeSplit]:
        sums_per_node = len(self.branches.column) * self.criterion.count_sums_per_term(len(self.data.class_weight_sums))
        batch_size = max(MAX_NODE_SUMS_PER_CALL // max(sums_per_node, 1), 1)
        for start in range(0, len(nodes), batch_size):
            batch = nodes[start : start + batch_size]
            paths = np.array([node.path for node in batch], np.int64)
            node_sums = self.criterion.compute_node_sums(self.data, self.branches, paths)
            yield from filter(None, map(self._find_best_split, batch, node_sums, strict=True))

    def _find_best_split(self, node: TreeNode, sums: Sums) -> NodeSplit | None:
        """Return the best split by the criterion among columns with at least `gain_share` of the best net gain."""
        weight_sums = sums.weight_sums.astype(float)
        starts = self.branches.starts
        occupied = np.add.reduceat(weight_sums.any(axis=0).astype(int), starts[:-1])
        usable = (occupied > 1) & (np.diff(starts) <= self.limits.max_leaves)
        usable[self.branches.column[list(node.path)]] = False
        if not usable.any():
            return None
        gains = node.rows * compute_information_gains(weight_sums, starts[:-1])
        net_gains = np.where(usable, gains - self.limits.leaf_cost * (np.diff(starts) - 1), -np.inf)
        shortlist = np.flatnonzero(net_gains >= min(self.limits.gain_share * net_gains.max(), net_gains.max())).tolist()
        best = max(
            shortlist, key=lambda j: (self.criterion.score_split(sums, self.branches.get_term_slice(j)), net_gains[j])
        )
        terms = self.branches.get_term_slice(best)
        return NodeSplit(node, terms, weight_sums[:, terms], gains[best])

    def _apply_split(self, split: NodeSplit) -> list[TreeNode]:
        """Create the node's children, and return those that are not leaves."""
        node = split.node
        sizes = split.weight_sums.sum(axis=0)
        terms = range(split.terms.start, split.terms.stop)
        children = zip(terms, split.weight_sums.T, sizes / sizes.sum(), strict=True)
        node.children = [TreeNode((*node.path, term), sums, node.rows * share) for term, sums, share in children]
        node.gain = split.gain
        is_impure = np.count_nonzero(split.weight_sums, axis=0) > 1
        is_leaf = self.criterion.find_leaves(split.weight_sums)
        return [node.children[child] for child in np.flatnonzero(is_impure & ~is_leaf)]
