import numpy as np
import pytest

from fuzzy_core.dataset.binning import BinnedRows, Binning
from fuzzy_core.dataset.dataset import BinnedDataset
from fuzzy_core.fuzzy_sets.vocabulary import FULL_MEMBERSHIP
from fuzzy_core.learners.trees.grower import Branches
from fuzzy_core.shards import LocalShards


@pytest.fixture
def fuzzy_table():
    """Return a factory of (data, branches) from each column's memberships by [term, row], with one bin per row."""

    def build_table(columns, labels, weights=None, shards=1):
        labels = np.array(labels)
        weights = np.full(len(labels), 1) if weights is None else weights
        table = np.rint(np.vstack(columns) * FULL_MEMBERSHIP).astype(np.uint8)
        column = np.repeat(np.arange(len(columns)), [len(terms) for terms in columns])
        branches = Branches((), {str(index): () for index in range(len(columns))}, table, column)
        binning, states = Binning.from_profiles([], {}, 2), []
        for rows in np.array_split(np.arange(len(labels)), shards):
            rows = rows[np.argsort(labels[rows], kind="stable")]
            class_offsets = np.searchsorted(labels[rows], np.arange(labels.max() + 2))
            states.append(
                BinnedRows(binning, np.tile(rows.astype(np.uint8), (len(columns), 1)), class_offsets, weights[rows])
            )
        return BinnedDataset(LocalShards(states), binning, np.bincount(labels, weights), len(labels)), branches

    return build_table


@pytest.fixture
def random_memberships():
    """Four columns of three neighbouring triangles over 60 rows, with three classes and weights."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 60)
    positions = np.clip(labels + rng.normal(0, 0.3, (4, 60)), 0.1, 1.9)
    degrees = np.maximum(1 - np.abs(positions[:, None] - np.arange(3)[:, None]), 0)
    return list(np.rint(degrees * FULL_MEMBERSHIP) / FULL_MEMBERSHIP), labels, rng.integers(1, 300, 60)
