"""The `neighborhood` learner, and the validation of its hyperparameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.dataset import Dataset
from fuzzy_core.dataset.messages import WarningMessage, format_list
from fuzzy_core.estimators.classifier import RuleClassifier
from fuzzy_core.learners.common.base import Learned, UnitFloat
from fuzzy_core.learners.common.temperature_scaling import LABEL_SMOOTHING
from fuzzy_core.learners.neighborhood.approximations import (
    AXIS_RESOLUTION,
    MomentSums,
    NeighborDistances,
    compute_lower_moments,
    compute_neighbor_distances,
    estimate_gaussians,
    gather_points,
    select_axes,
)
from fuzzy_core.model.inference import scores_to_probabilities
from fuzzy_core.model.neighborhoods import (
    ClassGaussian,
    DistanceMetric,
    Neighborhoods,
    RadiusCurvePoint,
    compute_squared_mahalanobis,
    compute_whitening_matrices,
)
from fuzzy_core.numerics import LOSS_SCALE, to_fixed_point
from fuzzy_core.shards import Shards, partition_across_shards

DecisionRule = Literal["gaussian", "mahalanobis"]
SHARPNESS_GRID = 2.0 ** np.arange(-7, 2)
MAX_VALIDATION_ROWS = 10_000

W_GRID = (0.0, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4)
SHRINKAGE_GRID = (0.02, 0.2, 0.6, 1.0)
INNER_FOLD_COUNT = 5
MOMENT_DECIMALS = 10  # The rounding error is far below COVARIANCE_RIDGE.
MAX_IDENTIFIABLE_ROWS, COARSE_RESOLUTION = 2, 8  # Exact moments of a class this small would disclose its rows.


class Discriminant(NamedTuple):
    """The decision rule: Mahalanobis distance (equation 16), to which "gaussian" adds the volume and the prior."""

    decision: DecisionRule
    prior: np.ndarray

    def compute_offsets(self, whitening: np.ndarray, sharpness: float) -> np.ndarray:
        """Return log det(covariance) - 2 log(prior) / sharpness by [..., class], to add to each squared distance."""
        if self.decision == "mahalanobis":
            return np.zeros(whitening.shape[:-2])
        return -2 * (np.log(np.diagonal(whitening, axis1=-2, axis2=-1)).sum(axis=-1) + np.log(self.prior) / sharpness)


class GridScores(NamedTuple):
    """Cross-validation scores by [radius, shrinkage, sharpness]."""

    accuracy: np.ndarray
    log_loss: np.ndarray


def cross_validate_grid(
    shards: Shards[NeighborDistances],
    fold_count: int,
    radii: np.ndarray,
    shrinkages: Sequence[float],
    discriminant: Discriminant,
) -> GridScores:
    sums = np.zeros((3, len(radii), len(shrinkages), len(SHARPNESS_GRID)), np.int64)
    for fold in range(fold_count):
        estimates = estimate_gaussians(shards.total(compute_lower_moments, radii, fold))
        for index, shrinkage in enumerate(shrinkages):
            whitening = compute_whitening_matrices(estimates.shrink_covariances(shrinkage))
            offsets = np.array([discriminant.compute_offsets(whitening, s) for s in SHARPNESS_GRID])
            sums[:, :, index] += shards.total(_compute_held_out_sums, fold, estimates.means, whitening, offsets)
    weight_sums, correct, loss = sums
    return GridScores(correct / weight_sums, loss / weight_sums / LOSS_SCALE)


def _compute_held_out_sums(
    neighbors: NeighborDistances, fold: int, means: np.ndarray, whitening: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the total weight, the correct weight and the loss of `fold`, each by [radius, sharpness]."""
    points = neighbors.points
    radius_count, classes, _ = means.shape
    rows = np.arange(neighbors.row_range.start, neighbors.row_range.stop)
    step = -(-len(points.labels) * max(classes // 10, 1) // MAX_VALIDATION_ROWS)
    rows = rows[(points.folds[rows] == fold) & (rows % step == 0)]
    coordinates = points.coordinates.take(rows, axis=1) / AXIS_RESOLUTION
    labels = points.labels[rows]
    weights = points.weights[rows]
    gaussians = zip(means, whitening, strict=True)
    distances = np.stack([compute_squared_mahalanobis(coordinates, *gaussian) for gaussian in gaussians], axis=1)
    sums = np.full((3, radius_count, len(SHARPNESS_GRID)), weights.sum())
    uniform_prior = np.full(classes, 1 / classes)
    for index, sharpness in enumerate(SHARPNESS_GRID):
        scores = ((distances + offsets[index].T[..., None]) / -2).reshape(classes, radius_count * len(rows))
        probabilities, _ = scores_to_probabilities(scores, np.zeros(classes), uniform_prior, sharpness, False)
        probabilities = probabilities.reshape(radius_count, len(rows), classes)
        likelihoods = (1 - LABEL_SMOOTHING) * probabilities[:, np.arange(len(rows)), labels] + LABEL_SMOOTHING / classes
        sums[1, :, index] = (probabilities.argmax(axis=2) == labels) @ weights
        sums[2, :, index] = to_fixed_point(-np.log(likelihoods)) @ weights
    return sums


@dataclass(kw_only=True, repr=False, eq=False)
class NeighborhoodSettings:
    """The settings of `neighborhood`.

    Parameters
    ----------
    w : float, default=None
        The radius of a neighbourhood, from the shortest distance (0) to the longest (1). By default it is validated.
    distance : {"euclidean", "manhattan", "chebyshev"}, default="euclidean"
        The metric between rows.
    decision : {"gaussian", "mahalanobis"}, default="gaussian"
        "gaussian" adds each class's volume and prior to the Mahalanobis distance.
    shrinkage : float, default=None
        How far a class's covariance moves to the pooled one, from 0 to 1. By default it is validated.
    reference_rows : int, default=100000
        The maximum number of rows in the neighbor search. A larger table is sampled.
    """

    w: UnitFloat | None = None
    distance: DistanceMetric = "euclidean"
    decision: DecisionRule = "gaussian"
    shrinkage: UnitFloat | None = None
    reference_rows: Annotated[int, Meta(ge=100)] = 100_000


def fit_neighborhoods(data: Dataset, settings: NeighborhoodSettings, callback: TrainingCallback) -> Learned:
    axes, dropped_count = select_axes(data)
    sample = data.sample_rows(settings.reference_rows)
    points = gather_points(sample, axes, INNER_FOLD_COUNT)
    row_ranges = partition_across_shards(range(sample.row_count), data.shards)
    shards = data.shards.derive(compute_neighbor_distances, points, row_ranges, settings.distance, INNER_FOLD_COUNT)
    distance_ranges = np.array(shards.map(NeighborDistances.get_distance_range))
    callback.report_progress("neighbours", 1, 2)
    w_values = sorted({*W_GRID, settings.w or 0.0})
    # Equation 18: radius = min distance + w * (max distance - min distance).
    radii = np.interp(w_values, [0, 1], [distance_ranges[:, 0].min(), distance_ranges[:, 1].max()])
    shrinkages = SHRINKAGE_GRID if settings.shrinkage is None else [settings.shrinkage]
    discriminant = Discriminant(settings.decision, np.array(data.prior))
    scores = cross_validate_grid(shards, INNER_FOLD_COUNT, radii, shrinkages, discriminant)
    accuracy, loss = (score.reshape(len(w_values), -1) for score in scores)
    callback.report_progress("neighbours", 2, 2)
    best_settings = loss.argmin(axis=1)  # For each w, its best shrinkage and sharpness.
    accuracy = accuracy[np.arange(len(w_values)), best_settings]
    chosen = int(loss.min(axis=1).argmin()) if settings.w is None else w_values.index(settings.w)
    shrinkage, sharpness = divmod(best_settings[chosen], len(SHARPNESS_GRID))
    moments = shards.total(compute_lower_moments, radii, None)
    upper = shards.total(NeighborDistances.count_upper_approximations, radii[chosen])
    at_radius = MomentSums(*(sums[[0, 1 + chosen]] for sums in moments))
    gaussians = _build_class_gaussians(at_radius, upper, shrinkages[shrinkage], SHARPNESS_GRID[sharpness], discriminant)
    lower_sizes = moments.row_counts[1:].sum(axis=1).tolist()
    curve = map(RadiusCurvePoint, map(float, w_values), accuracy.round(4).tolist(), lower_sizes, strict=True)
    predictor = Neighborhoods(
        axes=axes,
        clouds=tuple(gaussians),
        sharpness=float(SHARPNESS_GRID[sharpness]),
        prior=data.prior,
        distance=settings.distance,
        w=float(w_values[chosen]),
        radius=float(radii[chosen]),
        w_curve=tuple(curve),
        reference_rows=sample.row_count,
    )
    return Learned(predictor, notices=list(_iter_neighborhood_warnings(data, predictor, dropped_count)))


def _build_class_gaussians(
    moments: MomentSums, upper: np.ndarray, shrinkage: float, sharpness: float, discriminant: Discriminant
) -> list[ClassGaussian]:
    estimates = estimate_gaussians(moments)
    means = estimates.means[0].round(MOMENT_DECIMALS)
    covariances = estimates.shrink_covariances(shrinkage)[0].round(MOMENT_DECIMALS)
    is_identifiable = moments.row_counts[0] <= MAX_IDENTIFIABLE_ROWS
    means[is_identifiable] = np.round(means[is_identifiable] * COARSE_RESOLUTION) / COARSE_RESOLUTION
    covariances[is_identifiable] = estimates.shrink_covariances(1.0)[0].round(MOMENT_DECIMALS)[is_identifiable]
    offsets = discriminant.compute_offsets(compute_whitening_matrices(covariances), sharpness)
    counts = np.column_stack([*moments.row_counts, upper]).tolist()
    return [
        ClassGaussian(
            label,
            tuple(means[label].tolist()),
            tuple(map(tuple, covariances[label].tolist())),
            round(float(offsets[label] - offsets.min()), 4),
            rows,
            lower,
            upper_rows,
            bool(estimates.uses_whole_class[0, label]),
        )
        for label, (rows, lower, upper_rows) in enumerate(counts)
    ]


def _iter_neighborhood_warnings(data: Dataset, predictor: Neighborhoods, dropped_count: int) -> Iterator[str]:
    if (sample_size := predictor.reference_rows) < data.row_count:
        text = (
            f"Neighbourhoods come from a seeded sample of {sample_size:,} "
            f"of the {data.row_count:,} rows (reference_rows)."
        )
        yield WarningMessage.from_text("reference_rows", text, sampled=sample_size, rows=data.row_count)
    if dropped_count:
        text = (
            f"Distances use {len(predictor.axes)} columns and categories, and leave out the {dropped_count:,} weakest."
        )
        yield WarningMessage.from_text("axes", text, used=len(predictor.axes), left_out=dropped_count)
    if fallback_classes := [data.classes[gaussian.label] for gaussian in predictor.clouds if gaussian.whole_class]:
        names = format_list([repr(label) for label in fallback_classes])
        text = f"At w={predictor.w:g}, too few rows are certainly {names}, so the whole class makes the rule."
        yield WarningMessage.from_text("whole_class", text, classes=fallback_classes)


@dataclass(kw_only=True, repr=False, eq=False)
class NeighborhoodRoughClassifier(NeighborhoodSettings, RuleClassifier):
    """Yao et al.: one rule a class, from its neighbourhood lower approximation, and a Mahalanobis decision."""

    learner = "neighborhood"

    def _learn(self, data: Dataset, callback: TrainingCallback) -> Learned:
        return fit_neighborhoods(data, self, callback)
