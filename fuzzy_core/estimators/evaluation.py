"""Convert the `by` and `compare` arguments of an estimator's `evaluate` to columns of its table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fuzzy_core.dataset.source import ArrowSource, ColumnRoles, Source, read_table
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.estimators.validation import (
    check_table,
    get_arrow_column,
    get_column_names,
    make_unique_name,
    resolve_row_values,
)
from fuzzy_core.evaluation.evaluation import EvaluationResult, evaluate_model, get_positive_label
from fuzzy_core.model.decision import find_class_index
from fuzzy_core.model.model import Model
from fuzzy_core.shards import Shards


def evaluate_table(
    model: Model,
    X: Any,
    rows: tuple[Shards[Source], ColumnRoles],
    by: Any,
    compare: Any,
    reference: Mapping[str, Any] | None,
    offset: Any,
) -> EvaluationResult:
    """Evaluate `model` on `rows`, which were built from `X`. The other arguments are those of `evaluate`."""
    (shards, roles), table = rows, check_table(X)
    names = get_column_names(table) or [f"x{index}" for index in range(table.shape[1])]
    cut_points: dict[str, Any] = {}
    for name, values in _normalize_by(by).items():
        if values is None and name not in names:
            raise InputError(f"X has no column {name!r}, which by names.{format_suggestion(name, names)}")
        has_cut_points = isinstance(values, list | tuple | np.ndarray) and len(values) != table.shape[0]
        if is_input := name in names and (values is None or has_cut_points):
            column, cut_points[name] = get_arrow_column(table, names.index(name), name), values
        else:
            column, cut_points[name] = _convert_segment_values(name, values, table.shape[0]), None
        shards = shards.derive(_append_column, name, column, is_input)
    if compare is not None:
        values = _predict_compared(model, X, compare, offset) if hasattr(compare, "predict") else compare
        compare = make_unique_name("compare", [*names, *cut_points, *roles.columns_by_role.values()])
        shards = shards.derive(_append_column, compare, pa.array(resolve_row_values(table, values, "compare")), False)
    return evaluate_model(model, shards, roles, cut_points, compare, reference)


def _normalize_by(by: Any) -> dict[str, Any]:
    """Return for each name its cut points, its values, or None for a column of `X` with automatic bands."""
    if isinstance(by, str | list | tuple):
        return dict.fromkeys(map(str, [by] if isinstance(by, str) else by))
    if isinstance(by, Mapping) or hasattr(by, "columns"):
        return {str(name): values for name, values in by.items()}
    return {getattr(by, "name", None) or "segment": by}


def _convert_segment_values(name: str, values: Any, row_count: int) -> pa.Array | pa.ChunkedArray:
    import pandas as pd

    if np.ndim(values) != 1 or len(values) != row_count:
        raise InputError(
            f"by needs for {name!r} one value for each of the {row_count:,} rows, or cut points if it is a column of X."
        )
    return get_arrow_column(pd.Series(values).to_frame(), 0, name)


def _append_column(source: Source, name: str, values: pa.Array, is_input: bool) -> Source:
    """Append the column if `source` lacks it. Otherwise its values must match, unless `is_input`."""
    table = read_table(source)
    if name not in table.schema.names:
        return ArrowSource(table.append_column(name, values))
    if not is_input and table[name].cast(pa.string()) != pa.table({name: values})[name].cast(pa.string()):
        raise InputError(f"by gives other values for {name!r} than the model's column has. Rename it.")
    return source


def _predict_compared(model: Model, X: Any, estimator: Any, offset: Any) -> np.ndarray:
    """Return the predictions of another `estimator` per unit of exposure, or its probabilities of the outcome."""
    if model.is_regression == hasattr(estimator, "predict_proba"):
        raise InputError("compare must be a model of the same kind of target: both numeric, or both of classes.")
    if not model.is_regression:
        outcome = format_label(model.classes[get_positive_label(model) or 0])
        return estimator.predict_proba(X)[:, find_class_index(outcome, estimator.classes_.tolist(), "compare")]
    if isinstance(other := getattr(estimator, "model_", None), Model):
        return estimator.predict(X, exposure=1, offset=offset if other.offset == model.offset else None)
    return estimator.predict(X)
