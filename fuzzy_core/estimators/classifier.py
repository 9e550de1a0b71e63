"""The base class of the classifiers."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import numpy as np
from msgspec import Meta
from sklearn.base import ClassifierMixin

from fuzzy_core.dataset.dataset import ClassWeight
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.base import RuleEstimator
from fuzzy_core.estimators.fitted import plot_charts
from fuzzy_core.evaluation.metrics import ClassificationMetrics, compute_metrics
from fuzzy_core.explanation.importances import compute_margins
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.decision import CostsSetting, ThresholdSetting
from fuzzy_core.model.model import Model
from fuzzy_core.model.points import PointsCard
from fuzzy_core.plots.evaluation import build_calibration_chart, build_confusion_chart
from fuzzy_core.plots.tree import build_tree_charts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 10**6


@dataclass(kw_only=True, repr=False, eq=False)
class RuleClassifier(ClassifierMixin, RuleEstimator):
    """The base class of rule classifiers.

    Parameters
    ----------
    class_weight : "balanced" or dict, default=None
        Multiplies the weight of each class's rows, and so also shifts the probabilities.
    threshold : float or dict, default=None
        Choose a class wherever it has this probability, as in ``{"default": 0.2}``. A bare number is for the second
        of two classes.
    costs : dict or array-like, default=None
        Choose the class with the least expected cost, from ``{true class: {chosen class: cost}}`` or the whole
        matrix.
    conformal_by_class : bool, default=False
        Whether `conformal_level` holds within each class, and not only over all rows.
    base_points : float, default=None
        The points at which the odds against the rarer class are `base_odds`. By default 600. See `predict_points`.
    base_odds : float, default=None
        By default 50, for 50 to 1.
    points_to_double : float, default=None
        The points that double those odds. By default 20.

    Attributes
    ----------
    classes_ : ndarray
        The classes, in the order of the columns of `predict_proba`.
    """

    class_weight: ClassWeight = None
    threshold: ThresholdSetting = None
    costs: CostsSetting = None
    conformal_by_class: bool = False
    base_points: Annotated[float, Meta(ge=-MAX_POINTS, le=MAX_POINTS)] | None = None
    base_odds: Annotated[float, Meta(gt=0, le=MAX_POINTS)] | None = None
    points_to_double: Annotated[float, Meta(gt=0, le=MAX_POINTS)] | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to a NumPy array, pandas frame or Arrow table. Text is categorical, and NaN or None is missing."""
        return self._fit_table(X, y, sample_weight)

    def adopt(self, model: Model) -> Self:
        super().adopt(model)
        self.classes_ = np.array(model.classes)
        return self

    def _predict_proba_blocks(self, X: Any) -> list[np.ndarray]:
        scorer = self._fitted_model.scorer
        return [scorer(values)[0] for values in self._iter_encoded_blocks(X)]

    def predict_proba(self, X: Any) -> np.ndarray:
        return _concatenate_blocks(self._predict_proba_blocks(X))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class, or apply the model's threshold or costs."""
        labels = [self.model_.choose_labels(probabilities) for probabilities in self._predict_proba_blocks(X)]
        return self.classes_[_concatenate_blocks(labels)]

    def predict_points(self, X: Any) -> np.ndarray:
        """Return each row's whole points, as the printed card gives them. More points mean less of the rarer class."""
        card = PointsCard(self._fitted_model)
        return _concatenate_blocks([card.compute_totals(values) for values in self._iter_encoded_blocks(X)])

    def predict_sets(self, X: Any) -> np.ndarray:
        """Return the conformal prediction sets as a boolean array of shape [row, class]."""
        conformal = self._fitted_model.conformal
        if conformal is None:
            raise InputError("This model has no conformal sets. Fit it with conformal_level, or call calibrate.")
        probabilities = self.predict_proba(X)
        return conformal.predict_sets(probabilities, self.model_.choose_labels(probabilities))

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute scores that agree with `predict` under any threshold or costs.

        For two classes, the score is the second class's log-odds minus those of the cutoff, and is positive when
        that class is predicted. For more classes, each has a score and the largest is predicted.
        """
        model = self._fitted_model
        return np.concatenate([compute_margins(model, values) for values in self._iter_encoded_blocks(X)])

    def assess(self, X: Any, y: Any, sample_weight: Any = None) -> ClassificationMetrics:
        """Compute metrics, the confusion matrix and calibration on labeled rows."""
        shards, roles = self._build_labeled_shards(X, y, sample_weight)
        return cast(ClassificationMetrics, compute_metrics(self.model_, shards, roles))

    def plot_tree(self) -> Figure:
        model = self._fitted_model
        return plot_charts(build_tree_charts(model), f"The learner {model.learner} does not grow a tree.")

    def plot_confusion(self, X: Any, y: Any, sample_weight: Any = None) -> Figure:
        confusion, formatter = self.assess(X, y, sample_weight).confusion, ModelFormatter(self.model_)
        return plot_charts([build_confusion_chart(confusion, formatter.class_names, formatter)])

    def plot_calibration(self, X: Any, y: Any, sample_weight: Any = None) -> Figure:
        calibration, formatter = self.assess(X, y, sample_weight).calibration, ModelFormatter(self.model_)
        return plot_charts([build_calibration_chart(calibration, formatter.class_names, formatter)])

    def decide_by(self, threshold: ThresholdSetting = None, costs: CostsSetting = None) -> Self:
        """Set the decision rule without refitting. With neither argument, the most probable class is predicted."""
        checked = self._validate_setting("threshold", threshold), self._validate_setting("costs", costs)
        return self.adopt(self._fitted_model.with_decision(*checked)).set_params(threshold=threshold, costs=costs)

    def calibrate(self, X: Any, y: Any, level: float = 0.9, by_class: bool = False) -> Self:
        """Calibrate `predict_sets` on rows that the model has never seen."""
        return self._calibrate(self._build_labeled_shards(X, y, None), level, by_class)

    def edit_rules(
        self, path: str | os.PathLike[str], X: Any = None, y: Any = None, sample_weight: Any = None, refit: bool = True
    ) -> Self:
        """Apply an edited rules file. Changed rules are refitted on `X` and `y`; `fit` keeps pinned ones."""
        rows = None if X is None or y is None else self._build_labeled_shards(X, y, sample_weight)
        return self._apply_rules_file(path, rows, refit)


def _concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
