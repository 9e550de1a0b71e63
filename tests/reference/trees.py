"""Reference implementations of the tree criteria, on memberships from 0 to 1."""

from itertools import combinations

import numpy as np


def compute_gamma(node, terms, labels, weights):
    """Return Wu's gamma, from a node's memberships by [row] and a column's by [term, row]."""
    memberships = np.minimum(node, terms)
    purity = [max(np.maximum(1 - term, labels == label).min() for label in set(labels)) for term in memberships]
    positive = np.minimum(memberships, np.array(purity)[:, None]).max(axis=0)
    return positive @ weights / (node @ weights)


def compute_truth_levels(node, term, labels, weights):
    """Return Wu's beta for each class."""
    memberships = np.minimum(node, term)
    return np.array([np.minimum(memberships, labels == label) @ weights for label in np.unique(labels)]) / (
        memberships @ weights
    )


def compute_min_squared_error(values, weights, count):
    """Return the optimal one-dimensional k-means error, by exhaustive search over cuts of the sorted `values`."""

    def compute_error(rows):
        return weights[rows] @ (values[rows] - np.average(values[rows], weights=weights[rows])) ** 2

    cuts = combinations(range(1, len(values)), count - 1)
    return min(sum(map(compute_error, np.split(np.arange(len(values)), cut))) for cut in cuts)
