"""Reference implementations of Yao et al., with a full distance matrix."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

SCIPY_METRICS = {"manhattan": "cityblock", "euclidean": "euclidean", "chebyshev": "chebyshev"}


def compute_radius(points, distance, w):
    """Evaluate equation 18 for `points` by [row, axis]."""
    pairs = pdist(points, SCIPY_METRICS[distance])
    return pairs.min() + w * (pairs.max() - pairs.min())


def compute_approximations(points, labels, distance, delta):
    """Return the lower and upper approximations, each by [class, row] (equations 11 and 12)."""
    is_neighbor = cdist(points, points, SCIPY_METRICS[distance]) <= delta
    classes = np.unique(labels)
    lower = [[(labels[neighbours] == label).all() for neighbours in is_neighbor] for label in classes]
    upper = [[(labels[neighbours] == label).any() for neighbours in is_neighbor] for label in classes]
    return np.array(lower), np.array(upper)


def compute_squared_mahalanobis(point, group):
    """Evaluate equation 16."""
    deviation = point - group.mean(axis=0)
    return deviation @ np.linalg.inv(np.cov(group.T)) @ deviation
