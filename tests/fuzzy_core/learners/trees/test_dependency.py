import numpy as np
import pytest

from fuzzy_core.learners.trees import split_criteria
from fuzzy_core.learners.trees.split_criteria import RoughDependency, compute_dependency
from tests.reference import trees as reference

ROOT = np.empty((1, 0), np.int64)


def test_dependency_jensen_shen_example(fuzzy_table):
    values = np.array([[-4, -4, -3, 3, 2, 2], [-3, 2, -4, -3, -3, 0], [-5, -1, -3, 0, 0, 0]]) / 10
    columns = [np.array([np.clip(-2 * cells, 0, 1), 1 - 2 * np.abs(cells)]) for cells in values]
    labels, expected = np.array([0, 1, 0, 1, 1, 0]), [2 / 6, 2.4 / 6, 1.6 / 6]
    assert [reference.compute_gamma(np.ones(6), terms, labels, np.ones(6)) for terms in columns] == pytest.approx(
        expected
    )
    data, branches = fuzzy_table(columns, labels, shards=2)
    (sums,) = RoughDependency(1).compute_node_sums(data, branches, ROOT)
    # Memberships are stored in 128ths.
    assert [compute_dependency(sums, branches.get_term_slice(j)) for j in range(3)] == pytest.approx(
        expected, abs=1 / 256
    )


@pytest.mark.parametrize("paths", [ROOT, np.array([[0], [1], [2]]), np.array([[1, 3], [2, 5]])])
@pytest.mark.parametrize("shards", [1, 7])
def test_dependency_matches_reference(fuzzy_table, random_memberships, paths, shards, monkeypatch):
    monkeypatch.setattr(split_criteria, "DEPENDENCY_BLOCK_ROWS", 8)
    columns, labels, weights = random_memberships
    data, branches = fuzzy_table(columns, labels, weights, shards)
    for path, sums in zip(paths, RoughDependency(1).compute_node_sums(data, branches, paths), strict=True):
        node = np.vstack(columns)[path].min(axis=0, initial=1)
        for column in (2, 3):
            terms = branches.get_term_slice(column)
            expected = reference.compute_gamma(node, columns[column], labels, weights)
            assert 0 < expected <= 1
            assert compute_dependency(sums, terms) == pytest.approx(expected, abs=1e-12)
            middle = sums.weight_sums[:, terms][:, 1]
            assert middle / middle.sum() == pytest.approx(
                reference.compute_truth_levels(node, columns[column][1], labels, weights)
            )


def test_find_leaves_truth_level():
    assert RoughDependency(0.8).find_leaves(np.array([[80, 21, 5], [20, 79, 95]])).tolist() == [True, False, True]
