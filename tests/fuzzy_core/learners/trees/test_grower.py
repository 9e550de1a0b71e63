import numpy as np
import pytest

from fuzzy_core.learners.trees.grower import TreeNode, compute_cluster_centers, prune_tree
from tests.reference.trees import compute_min_squared_error


@pytest.mark.parametrize("count", [2, 3, 5])
def test_cluster_centers_minimize_error(count):
    rng = np.random.default_rng(count)
    values, weights = np.sort(rng.lognormal(size=12)), rng.integers(1, 50, 12).astype(float)
    centers = compute_cluster_centers(values, weights, count)
    assert len(centers) == count
    assert weights @ ((values[:, None] - centers) ** 2).min(axis=1) == pytest.approx(
        compute_min_squared_error(values, weights, count)
    )


def test_cluster_centers_fewer_values_than_clusters():
    assert compute_cluster_centers(np.array([1.0, 4.0, 9.0]), np.ones(3), 5).tolist() == [1, 4, 9]


def make_node(gain=0.0, *children):
    return TreeNode((), np.ones(2), 1.0, list(children), gain)


def get_shape(node):
    return [get_shape(child) for child in node.children]


def make_tree():
    """Create a weak root split whose children have gains 10 and 3."""
    return make_node(0.1, make_node(10.0, make_node(), make_node()), make_node(3.0, make_node(), make_node()))


@pytest.mark.parametrize(
    ("leaf_cost", "max_leaves", "expected"),
    [(1, 4, [[[], []], [[], []]]), (4, 4, [[[], []], []]), (6, 4, []), (1, 3, [[[], []], []]), (1, 2, [[], []])],
)
def test_prune_tree_cost_and_leaf_limit(leaf_cost, max_leaves, expected):
    root = make_tree()
    prune_tree(root, leaf_cost, max_leaves)
    assert get_shape(root) == expected
