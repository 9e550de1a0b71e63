"""The base class of the regressors."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
import pyarrow as pa
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from fuzzy_core.dataset.columns import create_auxiliary_column
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import validate_exposure, validate_offsets
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.base import RuleEstimator
from fuzzy_core.estimators.fitted import plot_charts
from fuzzy_core.estimators.validation import check_table, get_column_names, resolve_row_values
from fuzzy_core.evaluation.metrics import (
    RegressionMetrics,
    build_exposure_error,
    check_offset_presence,
    compute_metrics,
)
from fuzzy_core.explanation.explanation import ExplanationList, explain_rows
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.model import Language
from fuzzy_core.plots.evaluation import build_fit_chart
from fuzzy_core.plots.lift import build_lift_chart
from fuzzy_core.shards import Shards

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(kw_only=True, repr=False, eq=False)
class RuleRegressor(RegressorMixin, RuleEstimator):
    """The base class of rule regressors.

    `exposure` is the time at risk: a scalar, one number per row, or the name of a column of `X`. After a fit with
    an exposure, it defaults to the column of `X` that has the training column's name.

    `offset` is given in the same ways, and is added to the raw score: under a log link it is a logarithm. A model
    that was fitted with one needs one to predict, and `offset=0` gives the rules' part alone.
    """

    is_regression: ClassVar[bool] = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, offset: Any = None) -> Self:
        """Fit to a NumPy array, pandas frame or Arrow table. Text is categorical, and NaN or None is missing."""
        return self._fit_table(X, y, sample_weight, exposure, offset)

    def predict(self, X: Any, exposure: Any = None, offset: Any = None) -> np.ndarray:
        """Predict each row's target. With no exposure given or in `X`, or with `exposure=1`, that is the rate."""
        model = self._fitted_model
        rates = np.concatenate([model.predict_targets(values) for values in self._iter_encoded_blocks(X)])
        assert model.regression_target
        rates = model.regression_target.apply_offsets(rates, self._resolve_offsets(X, offset))
        exposure = self._resolve_exposure(X, exposure)
        return rates if exposure is None else rates * validate_exposure(exposure, model.exposure or "exposure")

    def explain(self, X: Any, language: Language | None = None, offset: Any = None) -> ExplanationList:
        """Return a printable list with one explanation for each row of `X`."""
        model, table = self._fitted_model, self._select_columns(*self._locate_columns(X))
        if (exposure := self._resolve_exposure(X, None)) is not None:
            table = table.append_column(model.exposure, pa.array(exposure))
        if (offsets := self._resolve_offsets(X, offset)) is not None:
            table = table.append_column(model.offset, pa.array(offsets))
        return explain_rows(model, table, language)

    def _resolve_role(self, X: Any, value: Any, role: str, column: str | None) -> np.ndarray | None:
        """Return one number per row from `value`, or else from the training `column` if `X` has it."""
        if value is None and column is None:
            return None
        X, model = check_table(X), self._fitted_model
        if value is None:
            assert column is not None
            names = get_column_names(X) or []
            indices = model.find_columns(names, [create_auxiliary_column(model.columns, column)]) if names else {}
            if not indices:
                return None
            value = names[indices[column]]
        return resolve_row_values(X, value, role)

    def _resolve_exposure(self, X: Any, exposure: Any) -> np.ndarray | None:
        return self._resolve_role(X, exposure, "exposure", self._fitted_model.exposure)

    def _resolve_offsets(self, X: Any, offset: Any) -> np.ndarray | None:
        model = self._fitted_model
        offsets = self._resolve_role(X, offset, "offset", model.offset)
        check_offset_presence(model, offsets is not None)
        if offsets is None:
            return None
        assert model.regression_target and model.offset
        return validate_offsets(offsets, model.offset, model.regression_target.is_logarithmic)

    def _build_labeled_shards(
        self, X: Any, y: Any, sample_weight: Any, exposure: Any = None, offset: Any = None
    ) -> tuple[Shards[Source], ColumnRoles]:
        offsets = self._resolve_role(X, offset, "offset", self._fitted_model.offset)
        check_offset_presence(self.model_, offsets is not None)
        return super()._build_labeled_shards(X, y, sample_weight, self._resolve_exposure(X, exposure), offsets)

    def predict_interval(self, X: Any, exposure: Any = None, offset: Any = None) -> np.ndarray:
        """Return the conformal intervals as an array of shape [row, (lower, upper)]."""
        intervals = self._fitted_model.intervals
        if intervals is None:
            raise InputError("This model has no intervals. Fit it with conformal_level, or call calibrate.")
        return np.column_stack(intervals.compute_bounds(self.predict(X, exposure, offset)))

    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, offset: Any = None) -> float:
        """Return R squared. As in `evaluate`, rows with an exposure of 0 do not count."""
        exposure = self._resolve_exposure(X, exposure)
        if exposure is not None:
            sample_weight = (exposure > 0) * (1.0 if sample_weight is None else np.asarray(sample_weight, float))
        elif self._fitted_model.exposure is not None:
            raise build_exposure_error(self._fitted_model)
        return float(r2_score(y, self.predict(X, exposure, offset), sample_weight=sample_weight))

    def assess(
        self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, offset: Any = None
    ) -> RegressionMetrics:
        """Compute metrics and calibration on labeled rows."""
        shards, roles = self._build_labeled_shards(X, y, sample_weight, exposure, offset)
        return cast(RegressionMetrics, compute_metrics(self.model_, shards, roles))

    def plot_fit(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, offset: Any = None) -> Figure:
        """Plot the mean prediction against the mean target, by decile of prediction."""
        calibration = self.assess(X, y, sample_weight, exposure, offset).calibration
        return plot_charts([build_fit_chart(calibration, ModelFormatter(self.model_))])

    def plot_lift(
        self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None, offset: Any = None, compare: Any = None
    ) -> Figure:
        """Plot the `lift` of `evaluate`, or with `compare` its `double_lift`."""
        result = self.evaluate(X, y, sample_weight, exposure=exposure, offset=offset, compare=compare)
        records = result.double_lift_records or result.lift_records
        return plot_charts([build_lift_chart(records, ModelFormatter(self.model_))])

    def calibrate(self, X: Any, y: Any, level: float = 0.9, exposure: Any = None, offset: Any = None) -> Self:
        """Calibrate `predict_interval` on rows that the model has never seen."""
        return self._calibrate(self._build_labeled_shards(X, y, None, exposure, offset), level)

    def edit_rules(
        self,
        path: str | os.PathLike[str],
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        refit: bool = True,
        exposure: Any = None,
        offset: Any = None,
    ) -> Self:
        """Apply an edited rules file. Changed rules are refitted on `X` and `y`; `fit` keeps pinned ones."""
        rows = None if X is None or y is None else self._build_labeled_shards(X, y, sample_weight, exposure, offset)
        return self._apply_rules_file(path, rows, refit)
