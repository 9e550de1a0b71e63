"""Significance tests on contingency tables, whose `counts` have shape (groups, classes)."""

import numpy as np
from scipy.special import chdtrc, xlogy

PERMUTATION_COUNT = 2_000


def compute_group_p_values(counts: np.ndarray) -> np.ndarray:
    """Compute the G-test p-value of each group's class distribution against the pooled distribution."""
    statistics = _compute_deviances(counts).sum(axis=1)
    return chdtrc(max(np.count_nonzero(counts.sum(axis=0)) - 1, 1), np.maximum(statistics, 0))


def compute_independence_p_value(counts: np.ndarray) -> float:
    """Compute the G-test p-value of independence, with the small-sample correction of Williams (1976)."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    dof = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    if dof < 1:
        return 1.0
    row_count = counts.sum()
    by_group, by_class = (row_count * (1 / counts.sum(axis=axis)).sum() - 1 for axis in (1, 0))
    correction = 1 + by_group * by_class / (6 * row_count * dof)
    return float(chdtrc(dof, max(_compute_deviances(counts).sum() / correction, 0)))


def compute_smoothness_p_value(counts: np.ndarray) -> float:
    """Compute the p-value of the similarity of adjacent groups' class distributions, against a random order.

    A permutation test of the mean square successive difference (von Neumann 1941).
    """
    roots = np.sqrt(counts / counts.sum(axis=1, keepdims=True))  # A variance-stabilizing transform.
    distances = ((roots[:, None] - roots) ** 2).sum(axis=-1)
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(len(counts)), (PERMUTATION_COUNT, 1)), axis=1)
    roughness = distances[orders[:, 1:], orders[:, :-1]].sum(axis=1)
    return float((roughness <= np.trace(distances, 1) * (1 + 1e-9)).mean())


def apply_benjamini_hochberg(p_values: np.ndarray, fdr: float) -> np.ndarray:
    """Return the mask of the tests that pass at the false discovery rate `fdr` (Benjamini and Hochberg 1995)."""
    ascending = np.sort(p_values)
    passing = ascending[ascending <= fdr * np.arange(1, len(ascending) + 1) / len(ascending)]
    return p_values <= passing.max(initial=-1.0)


def _compute_deviances(counts: np.ndarray) -> np.ndarray:
    expected = counts.sum(axis=1, keepdims=True) * (counts.sum(axis=0) / counts.sum())
    return 2 * (xlogy(counts, counts) - xlogy(counts, expected))
