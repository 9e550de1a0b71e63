import numpy as np
import pytest

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.learners.trees.grower import GrowthLimits, TreeGrower
from fuzzy_core.learners.trees.split_criteria import (
    PythagoreanEntropy,
    compute_grades,
    compute_possibilities,
    compute_pythagorean_entropy,
)

# The worked example of Liu et al. Class 1 is the paper's C+.
A1, B1 = np.array([1, 1, 0.59, 0.01]), np.array([1, 0, 1, 0.88])
A, B, LABELS = np.array([A1, 1 - A1]), np.array([B1, 1 - B1]), np.array([0, 1, 0, 1])
CLASSES = np.array([LABELS == 0, LABELS == 1])


def test_grades_match_published_example():
    first, second = compute_grades(CLASSES @ (B1 * A).T)[:, 1].T
    assert first == pytest.approx([0, 0.98, 0.199], abs=5e-4)
    assert second == pytest.approx([0.59, 0, 0.807], abs=5e-4)


def test_entropy_matches_published_example():
    assert compute_pythagorean_entropy(CLASSES @ A.T, 0.5) == pytest.approx(0.9054, abs=5e-5)
    assert compute_pythagorean_entropy(CLASSES @ B.T, 0.5) == pytest.approx(0.7122, abs=5e-5)


def test_grower_builds_published_tree(fuzzy_table):
    data, branches = fuzzy_table([A, B], LABELS, shards=2)
    root = TreeGrower(data, branches, PythagoreanEntropy(0.5, 0.96), GrowthLimits(5, 10, 0, 0)).grow_tree(
        TrainingCallback()
    )
    under_b1, b2 = root.children
    assert [leaf.path for leaf in (*under_b1.children, b2)] == [(2, 0), (2, 1), (3,)]
    assert not b2.children
    weight_sums = np.array([leaf.weight_sums for leaf in under_b1.children]).T
    assert pytest.approx(np.array([[0, 0.98], [0.59, 0]]), abs=0.01) == compute_grades(weight_sums)[:2, 1].T


def test_possibilities_baldwin_transform():
    assert compute_possibilities(np.array([[5, 3, 2]]))[0] == pytest.approx([1, 0.8, 0.6])


def test_grades_clipped_to_unit_circle():
    assert compute_grades(np.array([[99, 1], [99, 1]]))[:, 0, 1] == pytest.approx([0.5**0.5, 0.5**0.5, 0], abs=1e-7)


def test_grades_multiclass_one_versus_rest():
    weight_sums = np.array([[8, 1, 1], [2, 9, 3], [0, 4, 7]])
    for label in range(3):
        against_rest = np.array([weight_sums[label], weight_sums.sum(axis=0) - weight_sums[label]])
        assert compute_grades(weight_sums)[:, label] == pytest.approx(compute_grades(against_rest)[:, 0])


def test_entropy_extremes():
    assert compute_pythagorean_entropy(np.eye(3), 0.3) == pytest.approx(0)
    assert compute_pythagorean_entropy(np.ones((3, 3)), 0.3) == pytest.approx(1)


def test_find_leaves_membership_threshold():
    assert PythagoreanEntropy(0.5, 0.96).find_leaves(np.array([[99, 1], [30, 70]])).tolist() == [False, True]


def test_node_sums_match_reference(fuzzy_table, random_memberships):
    columns, labels, weights = random_memberships
    terms, paths = np.vstack(columns), np.array([[10, 4], [7, 1]])
    node_sums = PythagoreanEntropy(0.5, 1).compute_node_sums(*fuzzy_table(columns, labels, weights, shards=3), paths)
    for path, sums in zip(paths, node_sums, strict=True):
        expected = (np.eye(3)[labels].T * weights * terms[path].prod(axis=0)) @ terms.T
        assert sums.weight_sums / sums.weight_sums.sum() == pytest.approx(expected / expected.sum())
