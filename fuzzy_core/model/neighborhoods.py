"""The neighbourhood rules of Yao et al.: one Gaussian per class, stored as its mean and covariance."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, ConditionArrays, Word, compile_conditions
from fuzzy_core.fuzzy_sets.vocabulary import create_special_code_words
from fuzzy_core.model.inference import scores_to_probabilities
from fuzzy_core.numerics import kernel

DistanceMetric = Literal["manhattan", "euclidean", "chebyshev"]


class Axis(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One coordinate of a row, from 0 to 1.

    A "value" is a number or date, scaled by its column's range and clipped. A "category" is 1 for that category,
    "missing" is 1 for a missing value, and a "code" is 1 for the special code named by `category`. A missing value has
    the coordinate `blank`, as does a special code on a "value" axis.
    """

    column: str
    kind: Literal["value", "category", "missing", "code"] = "value"
    category: str = ""
    blank: float = 0.0

    def to_condition(self) -> Condition:
        if self.kind == "missing":
            return Condition(self.column, "is missing")
        return Condition(self.column, "is", self.category or "high")


class ClassGaussian(Struct, frozen=True, forbid_unknown_fields=True):
    """IF a row is nearest to this Gaussian THEN it has the class with index `label`.

    Of the class's `rows`, `lower` have no other class in their neighbourhood, and `upper` rows of any class have this
    one in theirs. The moments are the lower approximation's, or the whole class's where that was too small.
    """

    label: int
    mean: tuple[float, ...]  # By axis.
    covariance: tuple[tuple[float, ...], ...]  # After shrinkage, so never singular.
    offset: float  # Added to the squared distance; 0 in the paper's decision.
    rows: int
    lower: int
    upper: int
    whole_class: bool

    @property
    def boundary(self) -> int:
        return self.upper - self.lower


class RadiusCurvePoint(Struct, frozen=True, forbid_unknown_fields=True):
    """For one w: the accuracy in inner validation, and the rule size, which is the rows in all lower approximations."""

    w: float
    accuracy: float
    size: int


class Neighborhoods(Struct, frozen=True, forbid_unknown_fields=True, tag="neighborhoods", tag_field="form"):
    """Probabilities are the softmax of -`sharpness` / 2 times each class's squared distance plus its offset."""

    axes: tuple[Axis, ...]
    clouds: tuple[ClassGaussian, ...]  # One for each class, in order.
    sharpness: float
    prior: tuple[float, ...]
    distance: DistanceMetric
    w: float
    radius: float  # delta = dmin + w (dmax - dmin)
    w_curve: tuple[RadiusCurvePoint, ...]
    reference_rows: int  # The number of rows searched for neighbours: all, or a seeded sample of a large table.

    @property
    def n_rules(self) -> int:
        return len(self.clouds)

    @property
    def n_conditions(self) -> int:
        """Each rule states a centre for each axis."""
        return len(self.clouds) * len(self.axes)

    @property
    def used_columns(self) -> set[str]:
        return {axis.column for axis in self.axes}


def compile_axes(axes: Sequence[Axis], columns: Sequence[Column]) -> ConditionArrays:
    """Compile `axes` to conditions whose degrees are the coordinates [axis, row]."""
    words = {column.name: _build_axis_words(column) for column in columns}
    arrays = compile_conditions([axis.to_condition() for axis in axes], columns, words, "linear")
    missing_degrees = np.array([axis.blank for axis in axes])
    is_value = np.array([axis.kind == "value" for axis in axes], bool)
    code_degrees = np.where(is_value[:, None], missing_degrees[:, None], arrays.code_degrees)
    return arrays._replace(missing_degrees=missing_degrees, code_degrees=code_degrees)


def _build_axis_words(column: Column) -> list[Word]:
    if column.low is not None and column.high is not None:
        return [Word("high", rises=(column.low, column.high)), *create_special_code_words(column)]
    return [Word(category, categories=(category,)) for category in column.categories]


def compute_whitening_matrices(covariances: np.ndarray) -> np.ndarray:
    """Return, for each covariance, the lower triangular L such that L'L is its inverse."""
    return np.linalg.inv(np.linalg.cholesky(covariances))


class NeighborhoodScorer:
    """Class Gaussians compiled to arrays. It takes float64 values [column, row] in the order of its `columns`."""

    def __init__(self, predictor: Neighborhoods, columns: Sequence[Column]) -> None:
        used = predictor.used_columns
        shape = (len(predictor.prior), len(predictor.axes))
        self.columns = [column for column in columns if column.name in used]
        self.condition_arrays = compile_axes(predictor.axes, self.columns)
        self.prior = np.array(predictor.prior)
        self.sharpness = predictor.sharpness
        try:
            self.offsets = np.reshape([gaussian.offset for gaussian in predictor.clouds], shape[0])
            self.means = np.reshape([gaussian.mean for gaussian in predictor.clouds], shape)
            covariances = np.reshape([gaussian.covariance for gaussian in predictor.clouds], (*shape, shape[1]))
            self.whitening_matrices = compute_whitening_matrices(covariances)
        except ValueError as error:
            raise LookupError(f"its class moments do not fit its axes ({error})") from None
        self.initial_scores = self.offsets / -2

    def compute_coordinates(self, values: np.ndarray) -> np.ndarray:
        return self.condition_arrays.compute_degrees(np.ascontiguousarray(values, np.float64))

    def compute_distances(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distances [class, row], without the offsets."""
        return compute_squared_mahalanobis(coordinates, self.means, self.whitening_matrices)

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = (self.compute_distances(self.compute_coordinates(values)) + self.offsets[:, None]) / -2
        # Shift the maximum to 1, because all-zero scores would mark the row as not covered.
        scores -= scores.max(axis=0) - 1
        return scores_to_probabilities(scores, np.zeros(len(self.prior)), self.prior, self.sharpness, False)


@kernel
def compute_squared_mahalanobis(coordinates: np.ndarray, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Evaluate Definition 8 for each [class, row]. A matrix product's rounding would depend on the row's position."""
    axes, rows = coordinates.shape
    distances = np.zeros((len(means), rows))
    centred = np.empty((axes, 256))
    whitened = np.empty(256)
    for start in range(0, rows, 256):
        size = min(256, rows - start)
        for label in range(len(means)):
            out = distances[label, start : start + size]
            for axis in range(axes):
                cells = coordinates[axis, start : start + size]
                mean = means[label, axis]
                for row in range(size):
                    centred[axis, row], whitened[row] = cells[row] - mean, 0.0
                for other_axis in range(axis + 1):
                    factor = factors[label, axis, other_axis]
                    deviations = centred[other_axis]
                    for row in range(size):
                        whitened[row] += factor * deviations[row]
                for row in range(size):
                    out[row] += whitened[row] * whitened[row]
    return distances
