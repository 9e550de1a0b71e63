"""Compute each class's neighborhood approximations and their moments (Yao et al.), without a distance matrix.

A row is in its class's lower approximation if the nearest row of another class is beyond the radius, and in a class's
upper approximation if that class's nearest row is within it (equations 11 and 12). One pass over all pairs therefore
serves every radius.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.profiling import Distribution, compute_mutual_information
from fuzzy_core.dataset.source import Rows
from fuzzy_core.model.neighborhoods import Axis, DistanceMetric, compile_axes
from fuzzy_core.numerics import kernel

AXIS_RESOLUTION = 4_000  # Steps per axis. With MAX_AXES axes, a squared distance still fits in an int32.
MAX_AXES = 128
MAX_COVARIANCE_ENTRIES = 2**17  # In all classes' covariances together.

INFINITE_DISTANCE = 2**31 - 1
MANHATTAN, EUCLIDEAN, CHEBYSHEV = range(len(get_args(DistanceMetric)))
DISTANCE_BLOCK_ROWS = 1024

# Centering keeps the int64 moment sums from overflowing up to 10^10 rows.
COORDINATE_ORIGIN = AXIS_RESOLUTION // 2
COVARIANCE_RIDGE = 1e-7
MIN_DIAGONAL_SHRINKAGE = 0.01
MIN_APPROXIMATION_ROWS = 5


class QuantizedPoints(NamedTuple):
    """Rows as integer coordinates, sorted by class and then by inner validation fold."""

    coordinates: np.ndarray  # int16 [axis, row], from 0 to AXIS_RESOLUTION.
    labels: np.ndarray
    weights: np.ndarray
    folds: np.ndarray


def select_axes(data: Dataset) -> tuple[tuple[Axis, ...], int]:
    """Return the axes with the highest mutual information with the class, and the number of axes dropped."""
    max_axes = min(MAX_AXES, int(np.sqrt(MAX_COVARIANCE_ENTRIES / len(data.classes))))
    distributions = data.summary.distributions
    candidates = {column.name: _create_column_axes(column, distributions[column.name]) for column in data.features}
    axes = [pair for column in data.select_features(max_axes).features for pair in candidates[column.name]]
    relevance = np.array([_compute_axis_relevance(distributions[axis.column], bin_) for axis, bin_ in axes])
    selected = np.sort(np.argsort(-relevance, kind="stable")[:max_axes])
    return tuple(axes[index][0] for index in selected), sum(map(len, candidates.values())) - len(selected)


def _compute_axis_relevance(distribution: Distribution, bin_: int | None) -> float:
    """Return the mutual information of the class with the whole column, or with the indicator of `bin_`."""
    if bin_ is None:
        return distribution.compute_relevance()
    shares = distribution.all_shares
    return compute_mutual_information(np.column_stack([shares[:, bin_], np.delete(shares, bin_, axis=1).sum(axis=1)]))


def _create_column_axes(column: Column, distribution: Distribution) -> Sequence[tuple[Axis, int | None]]:
    """Return (axis, bin) pairs, where the bin is None except for an indicator. Missing numbers take the mean."""
    shares = distribution.shares.sum(axis=0)[:-1].tolist()
    missing = [(Axis(column.name, "missing", blank=1.0), len(shares))] if column.blanks else []
    if column.low is None or column.high is None:
        axes = [
            (Axis(column.name, "category", category, 0.0 if column.blanks else round(shares[code], 4)), code)
            for code, category in enumerate(column.categories)
        ]
        is_binary = len(axes) == 2 and not (column.pooled or column.blanks)
        return axes[1:] if is_binary else axes + missing
    code_bins = enumerate(column.codes, len(shares) + 1)
    codes = [(Axis(column.name, "code", column.format_value(code)), bin_) for bin_, code in code_bins]
    if column.low == column.high:
        return [*missing, *codes]
    middle = np.average(distribution.values, weights=shares if any(shares) else None)
    mean = (middle - column.low) / (column.high - column.low)
    return [(Axis(column.name, blank=round(float(mean), 4)), None), *missing, *codes]


def gather_points(data: Dataset, axes: tuple[Axis, ...], fold_count: int) -> QuantizedPoints:
    """Collect the rows of all shards, and assign them to stratified random folds."""
    columns = [column for column in data.features if any(axis.column == column.name for axis in axes)]
    blocks = [block for shard in data.shards.map(_quantize_shard_rows, columns, axes) for block in shard]
    coordinates, labels, weights = (np.concatenate(parts, axis=-1) for parts in zip(*blocks, strict=True))
    fold_ids = np.empty(len(labels), np.int64)
    fold_ids[np.lexsort((np.random.default_rng(data.seed).random(len(labels)), labels))] = (
        np.arange(len(labels)) % fold_count
    )
    order = np.lexsort((fold_ids, labels))
    return QuantizedPoints(
        coordinates.take(order, axis=1), labels[order].astype(np.int64), weights[order], fold_ids[order]
    )


def _quantize_shard_rows(rows: Rows, columns: list[Column], axes: tuple[Axis, ...]) -> list[tuple[np.ndarray, ...]]:
    arrays = compile_axes(axes, columns)
    return [
        (np.rint(arrays.compute_degrees(values) * AXIS_RESOLUTION).astype(np.int16), labels, weights)
        for values, labels, weights, *_ in rows.iter_blocks(columns)
    ]


@dataclass(frozen=True)
class NeighborDistances:
    """The nearest-neighbor distances of the points in `row_range`, as integers. Euclidean distances are squared."""

    points: QuantizedPoints
    row_range: range
    distance: DistanceMetric
    by_class: np.ndarray  # [row, class]: the distance to the nearest other row of that class.
    other_class_by_fold: np.ndarray  # [row, fold]: the distance to the nearest row of another class in that fold.
    max_distance: int

    def to_unit_scale(self, distances: np.ndarray) -> np.ndarray:
        """Convert integer `distances` to the scale on which each axis has length 1."""
        lengths = np.sqrt(distances, dtype=float) if self.distance == "euclidean" else distances
        return np.where(distances == INFINITE_DISTANCE, np.inf, lengths / AXIS_RESOLUTION)

    def get_distance_range(self) -> np.ndarray:
        """Return the minimum and maximum distance from a row in `row_range` to any other row."""
        return self.to_unit_scale(np.array([self.by_class.min(initial=INFINITE_DISTANCE), self.max_distance]))

    def count_upper_approximations(self, radius: float) -> np.ndarray:
        """Count the rows of `row_range` in each class's upper approximation."""
        labels = self.points.labels[self.row_range]
        within = (self.to_unit_scale(nearest) <= radius for nearest in self.by_class.T)
        return np.array([np.count_nonzero(mask | (labels == label)) for label, mask in enumerate(within)])


def compute_neighbor_distances(
    _: object, points: QuantizedPoints, row_range: range, distance: DistanceMetric, fold_count: int
) -> NeighborDistances:
    """Search all `points` from those in `row_range`. The shard's state is unused."""
    classes = int(points.labels[-1]) + 1
    group_offsets = np.searchsorted(points.labels * fold_count + points.folds, np.arange(classes * fold_count + 1))
    by_class, other_class = (
        np.full((len(row_range), count), INFINITE_DISTANCE, np.int32) for count in (classes, fold_count)
    )
    metric = get_args(DistanceMetric).index(distance)
    max_distance = _update_nearest_distances(
        points.coordinates, points.labels, group_offsets, row_range.start, metric, by_class, other_class
    )
    return NeighborDistances(points, row_range, distance, by_class, other_class, int(max_distance))


@kernel
def _compute_block_distances(
    block: np.ndarray, point: np.ndarray, metric: int, from_origin: np.ndarray, out: np.ndarray
) -> None:
    """Write the distances from `point` [axis] to `block` [axis, row] into `out` [row].

    Additive metrics start at `from_origin` and skip the point's zero coordinates, which most indicator axes are.
    """
    for row in range(len(out)):
        out[row] = from_origin[row]
    for axis in range(len(point)):
        cells = block[axis]
        coordinate = np.int32(point[axis])
        if metric == CHEBYSHEV:
            for row in range(len(out)):
                out[row] = max(out[row], np.int32(abs(np.int32(cells[row] - coordinate))))
        elif coordinate and metric == EUCLIDEAN:
            for row in range(len(out)):
                out[row] += coordinate * (coordinate - 2 * cells[row])
        elif coordinate:
            for row in range(len(out)):
                out[row] += coordinate - 2 * min(coordinate, cells[row])


@kernel
def _update_nearest_distances(
    coordinates: np.ndarray,
    labels: np.ndarray,
    group_offsets: np.ndarray,
    first_row: int,
    metric: int,
    by_class: np.ndarray,
    other_class: np.ndarray,
) -> int:
    """Fill `by_class` and `other_class` (see `NeighborDistances`) from `first_row` on; return the maximum distance.

    `coordinates` is by [axis, row], and `group_offsets` holds the first row of each (class, fold) group.
    """
    axis_count = len(coordinates)
    fold_count = other_class.shape[1]
    max_distance = np.int32(0)
    block = np.empty((axis_count, DISTANCE_BLOCK_ROWS), np.int32)
    point = np.empty(axis_count, np.int32)
    for group in range(len(group_offsets) - 1):
        label = group // fold_count
        fold = group % fold_count
        for start in range(group_offsets[group], group_offsets[group + 1], DISTANCE_BLOCK_ROWS):
            size = min(DISTANCE_BLOCK_ROWS, group_offsets[group + 1] - start)
            from_origin = np.zeros(size, np.int32)
            distances = np.empty(size, np.int32)
            for axis in range(axis_count):
                for row in range(size):
                    block[axis, row] = cell = coordinates[axis, start + row]
                    from_origin[row] += cell * cell if metric == EUCLIDEAN else cell * (metric == MANHATTAN)
            for query in range(len(by_class)):
                for axis in range(axis_count):
                    point[axis] = coordinates[axis, first_row + query]
                _compute_block_distances(block, point, metric, from_origin, distances)
                for row in range(size):
                    max_distance = max(max_distance, distances[row])
                if start <= first_row + query < start + size:
                    distances[first_row + query - start] = INFINITE_DISTANCE
                nearest = np.int32(INFINITE_DISTANCE)
                for row in range(size):
                    nearest = min(nearest, distances[row])
                by_class[query, label] = min(by_class[query, label], nearest)
                if label != labels[first_row + query]:
                    other_class[query, fold] = min(other_class[query, fold], nearest)
    return int(max_distance)


class MomentSums(NamedTuple):
    """Sums by [set, class], where set 0 is the whole class and set 1 + r is its lower approximation at radius r."""

    row_counts: np.ndarray
    products: np.ndarray  # Each [1 + axis, 1 + axis]: the weighted sum of v v', for v = (1, coordinates).


class GaussianEstimates(NamedTuple):
    """Means and covariances by [radius, class]."""

    means: np.ndarray
    covariances: np.ndarray
    uses_whole_class: np.ndarray
    pooled_covariance: np.ndarray  # The within-class covariance, shrunk toward its diagonal.

    def shrink_covariances(self, shrinkage: float) -> np.ndarray:
        """Shrink toward the pooled covariance, as in regularized discriminant analysis (Friedman 1989)."""
        ridge = COVARIANCE_RIDGE * np.eye(len(self.pooled_covariance))
        return (1 - shrinkage) * self.covariances + shrinkage * self.pooled_covariance + ridge


def compute_lower_moments(neighbors: NeighborDistances, radii: np.ndarray, held_out: int | None) -> MomentSums:
    """Sum the moments for ascending `radii`, excluding the fold `held_out` both as members and as neighbors."""
    points = neighbors.points
    _, classes = neighbors.by_class.shape
    folds = np.arange(neighbors.other_class_by_fold.shape[1])
    is_training = points.folds[neighbors.row_range] != held_out
    members = np.arange(neighbors.row_range.start, neighbors.row_range.stop)[is_training]
    distances = neighbors.other_class_by_fold[is_training][:, folds != held_out].min(axis=1)
    set_indices = np.searchsorted(radii, neighbors.to_unit_scale(distances))
    size = 1 + len(points.coordinates)
    rows, products = (np.zeros((1 + len(radii), classes, *shape), np.int64) for shape in ((), (size, size)))
    _accumulate_moments(points.coordinates, points.labels, points.weights, members, set_indices, rows, products)
    return MomentSums(*(np.cumsum(sums[::-1], axis=0)[::-1] for sums in (rows, products)))


def estimate_gaussians(moments: MomentSums) -> GaussianEstimates:
    """Estimate means and covariances, from the whole class where a lower approximation has too few rows."""
    weight_sums = np.maximum(moments.products[..., :1, :1], 1)
    centered_means = moments.products[..., :1, 1:] / weight_sums
    biased_covariances = (
        moments.products[..., 1:, 1:] / weight_sums - centered_means * centered_means.swapaxes(-1, -2)
    ) / AXIS_RESOLUTION**2
    covariances = biased_covariances * (moments.row_counts / np.maximum(moments.row_counts - 1, 1))[..., None, None]
    pooled = np.average(covariances[0], axis=0, weights=weight_sums[0].ravel())
    axis_count = centered_means.shape[-1]
    diagonal_shrinkage = max(axis_count / (axis_count + moments.row_counts[0].sum()), MIN_DIAGONAL_SHRINKAGE)
    uses_whole_class = moments.row_counts[1:] < MIN_APPROXIMATION_ROWS
    chosen = np.where(uses_whole_class, 0, np.arange(1, len(weight_sums))[:, None]), np.arange(weight_sums.shape[1])
    means = (centered_means[..., 0, :] + COORDINATE_ORIGIN) / AXIS_RESOLUTION
    pooled *= 1 - diagonal_shrinkage * (1 - np.eye(axis_count))
    return GaussianEstimates(means[chosen], covariances[chosen], uses_whole_class, pooled)


@kernel
def _accumulate_moments(
    coordinates: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    members: np.ndarray,
    sets: np.ndarray,
    row_counts: np.ndarray,
    products: np.ndarray,
) -> None:
    """Add each of `members` to `row_counts` [set, class] and `products` [set, class, 1 + axis, 1 + axis].

    `coordinates` is by [axis, row], `labels` and `weights` by [row], and `sets` by [member].
    """
    vector = np.ones(1 + len(coordinates), np.int64)
    for index, row in enumerate(members):
        for axis in range(len(coordinates)):
            vector[1 + axis] = coordinates[axis, row] - COORDINATE_ORIGIN
        row_counts[sets[index], labels[row]] += 1
        sums = products[sets[index], labels[row]]
        for i in range(len(vector)):
            weighted = weights[row] * vector[i]
            out = sums[i]
            for j in range(len(vector)):
                out[j] += weighted * vector[j]
