"""The methods of a fitted estimator: input encoding, explanation, monitoring, plotting and export."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import Label
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.estimators.evaluation import evaluate_table
from fuzzy_core.estimators.validation import (
    RANGE_CHECK_ROWS,
    InputValidator,
    build_labeled_shards,
    check_table,
    get_arrow_column,
    get_column_names,
    iter_column_blocks,
    resolve_row_values,
    take_columns,
    try_numeric_array,
)
from fuzzy_core.evaluation.evaluation import EvaluationResult
from fuzzy_core.explanation.explanation import ExplanationList, explain_rows
from fuzzy_core.explanation.importances import compute_cutoff_log_odds, compute_feature_importances
from fuzzy_core.explanation.reason_codes import ReasonCoder
from fuzzy_core.explanation.shapley import ShapleyExplainer
from fuzzy_core.export import markup
from fuzzy_core.export.document import TextFormat, build_document, export_text
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.scorecard import build_pair_frames, build_scorecard_frame
from fuzzy_core.export.tables import build_rule_frame
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Language, Model
from fuzzy_core.model.serialization import write_model
from fuzzy_core.monitoring.drift import PSI_LIMIT, DriftResult, measure_drift, replace_reference
from fuzzy_core.monitoring.model_diff import FLIP_TOLERANCE, ModelComparison, ModelDiff, diff_rules
from fuzzy_core.onnx_export import write_onnx
from fuzzy_core.parsing.numbers import has_float32_rounding
from fuzzy_core.plots.chart import Chart
from fuzzy_core.plots.effects import build_effect_charts
from fuzzy_core.plots.features import build_column_charts, sort_columns_by_usage
from fuzzy_core.plots.training import build_front_charts, build_search_charts
from fuzzy_core.shards import LocalShards, Shards
from fuzzy_core.sql.dialects import DialectName
from fuzzy_core.sql.query import export_sql

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


log = logging.getLogger("hedgerules")
MAX_NOTEBOOK_RULES = 100

NOT_SAVED_HINT = "A model file does not hold it, and not every learner has one."


class FittedEstimator(BaseEstimator):
    """The methods that need only a fitted `Model`, for both classification and regression."""

    is_regression: ClassVar[bool] = False

    def adopt(self, model: Model) -> Self:
        """Replace the fitted model with `model`, such as one from `front_`."""
        if model.is_regression != self.is_regression:
            task = "regression" if model.is_regression else "classification"
            raise InputError(f"{type(self).__name__} cannot adopt a {task} model.")
        self.model_ = model
        self.n_rules_, self.n_conditions_, self.n_lines_ = model.n_rules, model.n_conditions, model.n_lines
        self.n_features_in_ = len(model.columns)
        self.__dict__.pop("feature_names_in_", None)
        self._column_names = [column.name for column in model.columns] if model.named_columns else None
        if model.named_columns:
            self.feature_names_in_ = np.array(self._column_names, dtype=object)
        used = set(model.used_columns)
        self._used_indices = np.flatnonzero([column.name in used for column in model.columns])
        self._is_all_numeric = all(model.columns[index].kind == "number" for index in self._used_indices)
        self._validator = InputValidator(model.scorer.columns)
        return self

    @property
    def _fitted_model(self) -> Model:
        if not hasattr(self, "model_"):  # scikit-learn's check alone takes longer than scoring a row.
            check_is_fitted(self)
        return self.model_

    def _iter_encoded_blocks(self, X: Any) -> Iterable[np.ndarray]:
        """Encode the used columns of `X` as blocks of shape [column, row]."""
        X, indices = self._locate_columns(X)
        validator = self._validator
        array = try_numeric_array(X) if self._is_all_numeric else None
        if array is None or array.dtype == np.float16:
            return [self._encode_columns(X, indices)]
        is_float32, is_small = array.dtype == np.float32, len(array) <= RANGE_CHECK_ROWS
        sample = take_columns(array if is_small else array[:: len(array) // RANGE_CHECK_ROWS], indices)
        # A frame of mixed types was cast to one. Reading its dtypes is slow beside scoring a few rows.
        may_be_cast = not isinstance(X, np.ndarray) and (is_float32 or not is_small or has_float32_rounding(sample))
        if may_be_cast and any(_is_narrower_float(dtype, array.dtype) for dtype in X.dtypes.iloc[indices]):
            return [self._encode_columns(X, indices)]
        validator.warn_out_of_range(validator.clean_values(sample, is_float32))
        if is_small:
            return [sample]
        return (validator.clean_values(block, is_float32) for block in iter_column_blocks(array, indices))

    def explain(self, X: Any, language: Language | None = None) -> ExplanationList:
        """Return a printable list with one explanation for each row of `X`."""
        return explain_rows(self._fitted_model, self._select_columns(*self._locate_columns(X)), language)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's importance, in training order. The importances sum to 1."""
        return compute_feature_importances(self._fitted_model)

    def rule_firing(self, X: Any) -> np.ndarray:
        """Return firing strengths in [0, 1], of shape [row, rule], with rules in the order of `rules_table`."""
        model = self._fitted_model
        scorer = model.scorer
        if not isinstance(scorer, RuleScorer):
            raise InputError(f"A {model.learner} model has no rules in words, and so nothing fires. Use `explain`.")
        blocks = (
            scorer.compute_firing(degrees).T
            for values in self._iter_encoded_blocks(X)
            for _, degrees in scorer.iter_degree_blocks(values)
        )
        return np.concatenate([np.empty((0, model.n_rules)), *blocks])

    def contributions(self, X: Any, outcome: Label | None = None) -> pd.DataFrame:
        """Compute each used column's Shapley value for each row, with the training rows as the background.

        Parameters
        ----------
        X : table
            The rows, as for `predict`.
        outcome : class, optional
            The class whose score is attributed. By default the second of two, or else each row's predicted class.

        Returns
        -------
        pandas.DataFrame
            A column for each input that the rules use, and ``baseline``, the mean training row's score. A row adds up
            to `decision_function`; for a number, to `predict`, or to its logarithm under a Poisson or gamma loss.
        """
        model = self._fitted_model
        shapley = ShapleyExplainer(model)
        if outcome is not None and model.is_regression:
            raise InputError("outcome names a class, but this model predicts a number.")
        label = None if outcome is None else find_class_index(outcome, model.classes, "outcome")
        blocks = [shapley.compute_contributions(values, label) for values in self._iter_encoded_blocks(X)]
        contributions = np.concatenate(blocks, axis=1)
        if len(model.classes) == 2:
            contributions[-1] -= compute_cutoff_log_odds(model.decision)
            contributions *= -1 if label == 0 else 1
        names = [column.name for column in model.scorer.columns]
        baseline = "baseline"
        while baseline in names:
            baseline += "_"
        return _build_output_frame(contributions, [*names, baseline], X)

    def reasons(self, X: Any, reasons: int = 4, language: Language | None = None) -> pd.DataFrame:
        """Return each row's top reason codes as text, in the columns ``reason_1``, ``reason_2`` and so on.

        They name the columns whose `contributions` most support the decision. Missing reasons are None.
        """
        coder = ReasonCoder(self._fitted_model, reasons, language)
        texts = np.array([*coder.texts, None], object)
        indices = np.concatenate([coder(values) for values in self._iter_encoded_blocks(X)], axis=1)
        return _build_output_frame(texts.take(indices), coder.column_names, X)

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        by: Any = (),
        exposure: Any = None,
        offset: Any = None,
        compare: Any = None,
        reference: Mapping[str, Any] | None = None,
    ) -> EvaluationResult:
        """Compute metrics on labeled rows, with frames for calibration, cutoffs, lift, rules and segments.

        `by` is the name of a column of `X`, which need not be an input, a list of such names, a dict from such names
        to cut points, a named Series, or a frame or dict of columns. `reference` maps a column of `by` to the segment
        that `fairness` compares the others with. `compare`, for `double_lift`, is another fitted estimator, or
        predictions per unit of exposure, as an array or the name of a column.
        """
        rows = self._build_labeled_shards(X, y, sample_weight, exposure, offset)
        return evaluate_table(self.model_, X, rows, by, compare, reference, offset)

    def monitor(self, X: Any, reference: Any = None, limit: float = PSI_LIMIT) -> DriftResult:
        """Measure the drift of `X` from the training rows, or from the rows of `reference`."""
        model = self._fitted_model
        if reference is not None:
            model = replace_reference(model, LocalShards([[self._encode_input(reference)]]), iter)
        elif model.reference is None:
            raise InputError(
                "The model stores no histograms of its training rows. Pass a table as reference=, or refit it."
            )
        return measure_drift(model, LocalShards([[self._encode_input(X)]]), iter, limit)

    def diff(self, new: FittedEstimator, X: Any = None, tolerance: float = FLIP_TOLERANCE) -> ModelDiff:
        """Compare the rules with those of `new`, and find the rows of `X` whose prediction flips."""
        import pandas as pd

        comparison = ModelComparison(self._fitted_model, new._fitted_model, tolerance)
        changes = diff_rules(self.model_, new.model_)
        if X is None:
            return ModelDiff(comparison, changes)
        predictions = [comparison.compute_predictions(side.model_, side._encode_input(X)) for side in (self, new)]
        indices, counts = comparison.find_flips(*predictions)
        columns = {}
        if comparison.classes:
            classes = np.array(list(comparison.classes.values()), object)
            decisions = (classes[side.labels[indices]].tolist() for side in predictions)
            columns = dict(zip(("old_prediction", "new_prediction"), decisions, strict=True))
        columns |= dict(zip(comparison.score_names, (side.scores[indices] for side in predictions), strict=True))
        index = X.index[indices] if isinstance(X, pd.DataFrame) else pd.Index(indices, name="row")
        return ModelDiff(comparison, changes, counts, pd.DataFrame(columns, index=index))

    def plot_effects(self, columns: str | Sequence[str] | None = None) -> Figure:
        """Plot each main effect with its 95% interval over the column's distribution, and each pair table."""
        distributions = self.summary_.distributions if hasattr(self, "summary_") else {}
        charts = build_effect_charts(self._fitted_model, columns, distributions)
        return plot_charts(charts, "There is nothing to plot: the model has no main effect and no pair table.")

    def plot_words(self, columns: str | Sequence[str] | None = None) -> Figure:
        """Plot each used column's membership functions over its distribution, which a loaded model lacks."""
        used = {column.name: column for column in sort_columns_by_usage(self._fitted_model)}
        names = [columns] if isinstance(columns, str) else list(used if columns is None else columns)
        for name in names:
            if name not in used:
                raise InputError(f"No rule uses a column {name!r}.{format_suggestion(name, used)}")
        distributions = self.summary_.distributions if hasattr(self, "summary_") else {}
        charts = build_column_charts(self._fitted_model, [used[name] for name in names], distributions)
        return plot_charts(charts, "There is nothing to plot: no rule has a word for a number or a date.")

    def plot_front(self) -> Figure:
        """Plot score against model size for the Pareto front."""
        charts = build_front_charts(self._fitted_model, getattr(self, "front_", []))
        return plot_charts(charts, f"There is no front. {NOT_SAVED_HINT}")

    def plot_search(self) -> Figure:
        """Plot the best fitness by generation, for each search of the fit."""
        charts = build_search_charts(getattr(self, "searches_", []), ModelFormatter(self._fitted_model))
        return plot_charts(charts, f"There is no search of {self.model_.learner} to plot. {NOT_SAVED_HINT}")

    def rules_text(self, format: TextFormat = "text", language: Language | None = None, points: bool = False) -> str:
        """Return the printed model. With `points`, a two-class scorecard has the whole points of `predict_points`."""
        return export_text(self._fitted_model, format, language, points)

    def rules_table(self, language: Language | None = None) -> pd.DataFrame:
        """Return a frame with one row for each rule, indexed by rule number."""
        return build_rule_frame(self._fitted_model, language)

    def get_scorecard(self, language: Language | None = None) -> pd.DataFrame:
        """Return a frame with one row for each line of each main effect, and with many classes for each class too.

        `effect` and its 95% interval from `lower` to `upper` are on the raw scale, against the reference line. With
        two classes, they and `observed` are of the second class. `share` and `observed` describe the training rows
        whose value is in `values`.
        """
        return build_scorecard_frame(self._fitted_model, language)

    def get_pair_tables(self, language: Language | None = None) -> dict[tuple[str, str], pd.DataFrame]:
        """Return each pair table's effects on the raw scale, keyed by the names of its two columns."""
        return build_pair_frames(self._fitted_model, language)

    def rules_sql(
        self,
        table: str,
        keep: Sequence[str] = (),
        dialect: DialectName = "sqlite",
        schema: str | None = None,
        reasons: int = 0,
        points: bool = False,
    ) -> str:
        """Return a SQL query that scores `table`, with `reasons` reason codes and, if `points`, each row's points."""
        keep = [keep] if isinstance(keep, str) else keep
        return export_sql(self._fitted_model, table, keep, dialect, schema, reasons, points)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(self._fitted_model, path)

    def save_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file, with one input for each used column."""
        write_onnx(self._fitted_model, path)

    @property
    def _repr_html_(self) -> Any:
        """The notebook display: the rules once fitted, and scikit-learn's diagram before."""
        if not hasattr(self, "model_"):
            return super()._repr_html_
        return lambda: markup.render_html(build_document(self.model_, max_rules=MAX_NOTEBOOK_RULES))

    def _repr_mimebundle_(self, **kwargs: Any) -> Mapping[str, str]:
        if not hasattr(self, "model_"):
            return super()._repr_mimebundle_(**kwargs)
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _locate_columns(self, X: Any) -> tuple[Any, np.ndarray]:
        """Return the validated `X`, and the indices in it of the model's used columns.

        Named columns are matched by name. Otherwise scikit-learn's rules hold: every column, in training's order.
        """
        model = self._fitted_model
        X = check_table(X)
        names = get_column_names(X)
        if names == self._column_names and X.shape[1] == len(model.columns):
            return X, self._used_indices
        if names and self._column_names:
            return X, np.array(list(model.find_columns(names, model.scorer.columns).values()), np.intp)
        header = X.slice(0, 0).to_pandas() if isinstance(X, pa.Table | pa.RecordBatch) else X
        validate_data(self, header, reset=False, skip_check_array=True)
        return X, self._used_indices

    def _select_columns(self, X: Any, indices: Iterable[int], columns: Sequence[Column] | None = None) -> pa.Table:
        """Read `columns` (by default, the used ones) from `indices` of `X` into an Arrow table."""
        columns = self.model_.scorer.columns if columns is None else columns
        if not columns:
            return pa.table([pa.nulls(X.shape[0])], names=[""]).select([])  # No columns, but all the rows.
        arrays = [get_arrow_column(X, index, c.name, c.kind) for index, c in zip(indices, columns, strict=True)]
        return pa.table(arrays, names=[column.name for column in columns])

    def _encode_input(self, X: Any) -> np.ndarray:
        """Encode the used columns of `X` as one array of shape [column, row]."""
        return self._encode_columns(*self._locate_columns(X))

    def _encode_columns(self, X: Any, indices: np.ndarray) -> np.ndarray:
        values = self.model_.encode_batch(self._select_columns(X, indices))
        self._validator.warn_out_of_range(values)
        self._validator.warn_unseen_categories(values)
        return values

    def _build_labeled_shards(
        self, X: Any, y: Any, sample_weight: Any, exposure: Any = None, offset: Any = None
    ) -> tuple[Shards[Source], ColumnRoles]:
        """Build a shard with every model column in `X`, since an edit may add a rule on an unused one."""
        X, _ = self._locate_columns(X)
        model, names = self.model_, get_column_names(X)
        if names and self._column_names:
            indices = model.find_columns(names, model.columns)
        else:
            indices = {column.name: index for index, column in enumerate(model.columns)}
        table = self._select_columns(
            X, indices.values(), [column for column in model.columns if column.name in indices]
        )
        exposure = None if exposure is None else resolve_row_values(X, exposure, "exposure")
        offset = None if offset is None else resolve_row_values(X, offset, "offset")
        return build_labeled_shards(table, list(indices), y, sample_weight, self.is_regression, exposure, offset)


def _is_narrower_float(dtype: Any, common_dtype: np.dtype) -> bool:
    """Check whether a pandas column's `dtype` is a float type with fewer bits than `common_dtype`."""
    return dtype.kind == "f" and getattr(dtype, "subtype", dtype).itemsize < common_dtype.itemsize


def _build_output_frame(columns: np.ndarray, names: list[str], X: Any) -> pd.DataFrame:
    """Build a frame from `columns` [column, row], with the index of `X` if it has one."""
    import pandas as pd

    index = X.index if isinstance(X, pd.DataFrame) else None
    return pd.DataFrame(columns.T, index=index, columns=names, dtype=columns.dtype, copy=False)


def plot_charts(charts: Sequence[Chart], empty_message: str = "") -> Figure:
    if not charts:
        raise InputError(empty_message)
    from fuzzy_core.plots.figure import render_figure

    return render_figure(charts)
