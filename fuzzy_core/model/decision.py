"""Decision rules (thresholds and costs), and conformal prediction sets and intervals."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from fuzzy_core.dataset.targets import Label, format_label
from fuzzy_core.errors import InputError, format_suggestion

Probability = Annotated[float, Meta(ge=0, le=1)]
CoverageLevel = Annotated[float, Meta(gt=0, lt=1)]
ThresholdSetting = float | dict[Any, float] | None
CostsSetting = dict[Any, dict[Any, float]] | list[list[float]] | None


class ThresholdDecision(Struct, frozen=True, forbid_unknown_fields=True, tag="threshold", tag_field="form"):
    """Predict the class with index `label` if it reaches `probability`, and otherwise the most probable other class."""

    label: int
    probability: Probability

    def choose_labels(self, probabilities: np.ndarray) -> np.ndarray:
        adjusted = probabilities.copy()
        adjusted[:, self.label] = np.where(probabilities[:, self.label] >= self.probability, np.inf, -np.inf)
        return adjusted.argmax(axis=1)


class CostDecision(Struct, frozen=True, forbid_unknown_fields=True, tag="costs", tag_field="form"):
    """Predict the class with the minimum expected cost."""

    matrix: tuple[tuple[float, ...], ...]  # By [true class, chosen class].

    def compute_expected_costs(self, probabilities: np.ndarray) -> np.ndarray:
        """Return costs [predicted class, row]. A matrix product's rounding would depend on the row's position."""
        pairs = zip(self.matrix, probabilities.T, strict=True)
        return np.asarray(sum(np.outer(costs, probability) for costs, probability in pairs))

    def choose_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.argmin(self.compute_expected_costs(probabilities), axis=0)


Decision = ThresholdDecision | CostDecision


class ConformalSets(Struct, frozen=True, forbid_unknown_fields=True):
    """A row's set holds the predicted class, and every class whose probability reaches its entry in `floors`."""

    level: CoverageLevel
    floors: tuple[Probability, ...]
    rows: int  # The number of calibration rows.
    by_class: bool  # Whether the level holds within each class, and not only over all rows.

    def predict_sets(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the set membership mask [row, class]."""
        members = probabilities >= self.floors
        members[np.arange(len(labels)), labels] = True
        return members


class ConformalIntervals(Struct, frozen=True, forbid_unknown_fields=True):
    """Prediction intervals. Each bound is the prediction plus `low` or `high` times `prediction ** power`."""

    level: CoverageLevel
    rows: int  # The number of calibration rows.
    low: float
    high: float
    power: Annotated[float, Meta(ge=0, le=1)]
    floor: float | None  # The minimum of both bounds.

    def compute_bounds(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = predictions**self.power
        floor = -np.inf if self.floor is None else self.floor
        return np.maximum(predictions + self.low * scale, floor), np.maximum(predictions + self.high * scale, floor)


def create_decision(threshold: ThresholdSetting, costs: CostsSetting, classes: Sequence[Label]) -> Decision | None:
    if threshold is not None and costs is not None:
        raise InputError("Set threshold or costs, not both: each one determines the predicted class.")
    if threshold is not None:
        return _parse_threshold(threshold, classes)
    return _parse_costs(costs, classes) if costs else None


def find_class_index(label: Label, classes: Sequence[Label], named_by: str) -> int:
    """Return the index of `label` in `classes`, compared as text. `named_by` is the setting to name in an error."""
    for texts in ([format_label(candidate) for candidate in classes], [str(candidate) for candidate in classes]):
        if format_label(label) in texts:
            return texts.index(format_label(label))
    hint = format_suggestion(format_label(label), texts) or f" The classes are {', '.join(map(repr, texts[:12]))}."
    raise InputError(f"{named_by} names the class {format_label(label)!r}, which the model does not have.{hint}")


def _parse_threshold(setting: float | Mapping[Any, float], classes: Sequence[Label]) -> ThresholdDecision:
    if not isinstance(setting, Mapping) and len(classes) == 2:
        setting = {classes[1]: setting}  # As in scikit-learn, the second class is the positive one.
    if not isinstance(setting, Mapping) or len(setting) != 1:
        raise InputError(f"threshold must name one class, as in {{{classes[-1]}: 0.2}}. For several, give costs.")
    ((label, probability),) = setting.items()
    if not 0 <= probability <= 1:
        raise InputError(f"threshold is a probability, from 0 to 1, not {probability}.")
    return ThresholdDecision(find_class_index(label, classes, "threshold"), float(probability))


def _parse_costs(
    setting: Mapping[Any, Mapping[Any, float]] | Sequence[Sequence[float]], classes: Sequence[Label]
) -> CostDecision:
    class_count = len(classes)
    matrix = 1 - np.eye(class_count)
    if isinstance(setting, Mapping):
        for actual, row in setting.items():
            for predicted, cost in row.items():
                matrix[find_class_index(actual, classes, "costs"), find_class_index(predicted, classes, "costs")] = cost
    elif len(setting) == class_count and all(len(row) == class_count for row in setting):
        matrix[:] = setting
    else:
        raise InputError(
            f"costs must be {class_count} by {class_count}: a row for each true class, a column for each chosen one."
        )
    if not np.isfinite(matrix).all():
        raise InputError(f"costs must be finite numbers, got {matrix[~np.isfinite(matrix)][0]}.")
    return CostDecision(tuple(map(tuple, matrix.tolist())))
