import numpy as np
import pytest
from scipy.spatial.distance import cdist

from fuzzy_core.learners.neighborhood.approximations import (
    AXIS_RESOLUTION,
    DISTANCE_BLOCK_ROWS,
    MAX_AXES,
    NeighborDistances,
    QuantizedPoints,
    compute_lower_moments,
    compute_neighbor_distances,
    estimate_gaussians,
)
from fuzzy_core.shards import LocalShards, partition_across_shards
from tests.reference import neighborhoods as reference

FOLDS = 2
parametrize_distance = pytest.mark.parametrize("distance", list(reference.SCIPY_METRICS))


def make_points(rows, classes):
    rng = np.random.default_rng(0)
    groups = np.sort(rng.integers(0, classes * FOLDS, rows))
    labels = groups // FOLDS
    coordinates = np.clip(rng.normal(labels * 900, 900, (4, rows)), 0, AXIS_RESOLUTION).astype(np.int16)
    return QuantizedPoints(coordinates, labels, rng.integers(1, 300, rows), groups % FOLDS)


def make_distance_shards(points, distance, count=3):
    shards = LocalShards([None] * count)
    return shards.derive(
        compute_neighbor_distances, points, partition_across_shards(range(len(points.labels)), shards), distance, FOLDS
    )


@parametrize_distance
def test_neighbor_distances_match_full_matrix(distance):
    points = make_points(2 * FOLDS * DISTANCE_BLOCK_ROWS + 300, 2)
    matrix = (
        cdist(points.coordinates.T[:200], points.coordinates.T, reference.SCIPY_METRICS[distance]) / AXIS_RESOLUTION
    )
    max_distance = matrix.max()
    np.fill_diagonal(matrix, np.inf)
    nearest = compute_neighbor_distances(None, points, range(200), distance, FOLDS)
    for label in range(2):
        assert nearest.to_unit_scale(nearest.by_class[:, label]) == pytest.approx(
            matrix[:, points.labels == label].min(1)
        )
    assert nearest.get_distance_range() == pytest.approx([matrix.min(), max_distance])


@pytest.mark.parametrize(("distance", "length"), [("manhattan", 128), ("euclidean", 128**0.5), ("chebyshev", 1)])
def test_neighbor_distances_do_not_overflow(distance, length):
    corners = np.tile(np.array([0, AXIS_RESOLUTION], np.int16), (MAX_AXES, 1))
    points = QuantizedPoints(corners, np.arange(2), np.ones(2, np.int64), np.zeros(2, np.int64))
    assert compute_neighbor_distances(None, points, range(2), distance, FOLDS).get_distance_range() == pytest.approx(
        [length, length]
    )


@parametrize_distance
@pytest.mark.parametrize("held_out", [None, 1])
def test_lower_moments_match_reference(distance, held_out):
    points, radii = make_points(300, 3), np.array([0.0101, 0.1501])
    moments = make_distance_shards(points, distance).total(compute_lower_moments, radii, held_out)
    estimates, is_training = estimate_gaussians(moments), points.folds != held_out
    rows, labels, weights = (
        points.coordinates.T[is_training] / AXIS_RESOLUTION,
        points.labels[is_training],
        points.weights[is_training],
    )
    assert (
        not estimates.uses_whole_class.any()
        and moments.row_counts[2].sum() < moments.row_counts[0].sum() == is_training.sum()
    )
    for index, radius in enumerate(radii):
        for label, lower in enumerate(reference.compute_approximations(rows, labels, distance, radius)[0]):
            count, covariance = lower.sum(), np.cov(rows[lower].T, aweights=weights[lower], ddof=0)
            assert moments.row_counts[1 + index, label] == count
            assert estimates.means[index, label] == pytest.approx(np.average(rows[lower], 0, weights[lower]))
            assert estimates.covariances[index, label] == pytest.approx(covariance * count / (count - 1))


@parametrize_distance
def test_upper_approximations_match_reference(distance):
    points = make_points(300, 3)
    _, upper = reference.compute_approximations(points.coordinates.T / AXIS_RESOLUTION, points.labels, distance, 0.1501)
    assert (
        make_distance_shards(points, distance).total(NeighborDistances.count_upper_approximations, 0.1501).tolist()
        == upper.sum(axis=1).tolist()
    )
