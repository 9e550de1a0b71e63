"""Convert and validate an estimator's input arrays, frames and Arrow tables."""

import logging
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.messages import ESTIMATOR_HINTS
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles, Source
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.numerics import kernel
from fuzzy_core.parsing.numbers import restore_decimals
from fuzzy_core.parsing.text import objects_to_arrow
from fuzzy_core.shards import LocalShards, Shards

SMALL_FRAME_CELLS = 2_000
INPUT_BLOCK_ROWS = 960  # Not a power of two, whose columns would all share the same few cache lines.

log = logging.getLogger("hedgerules")
RANGE_CHECK_ROWS = 1_000
MAX_OUT_OF_RANGE_FRACTION = 0.2  # New rows of a small table often pass its ends, but not this many of them.


def get_column_names(X: Any) -> list[str] | None:
    """Return the column names of a validated `X`, or None unless all are strings, as in scikit-learn."""
    if isinstance(X, np.ndarray):
        return None
    names = X.schema.names if isinstance(X, pa.Table | pa.RecordBatch) else X.columns.tolist()
    return names if names and all(isinstance(name, str) for name in names) else None


def check_2d_array(X: Any) -> np.ndarray:
    """Validate `X` as a two-dimensional array of numbers or objects."""
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size:
        return X  # scikit-learn's check alone takes longer than scoring a row.
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.asarray(X, dtype=object)  # Otherwise NumPy converts the numbers to strings.
    return check_array(X, dtype=None, ensure_all_finite=False)


def get_arrow_column(X: Any, index: int, name: str, kind: str | None = None) -> pa.Array | pa.ChunkedArray:
    """Convert column `index` of a validated `X` to Arrow. `kind` is the model's column kind, if known."""
    if isinstance(X, pa.Table | pa.RecordBatch):
        return X.column(int(index))
    return objects_to_arrow(X[:, index] if isinstance(X, np.ndarray) else X.iloc[:, index], name, kind)


def check_table(X: Any) -> Any:
    """Validate `X`, and return it as an Arrow table, a pandas frame or a two-dimensional array."""
    if isinstance(X, pa.Table | pa.RecordBatch) or (hasattr(X, "columns") and hasattr(X, "iloc")):
        return X
    return pa.table(X) if hasattr(X, "columns") else check_2d_array(X)


def try_numeric_array(X: Any) -> np.ndarray | None:
    """Return a validated `X` as a numeric array, or None if it must be read column by column."""
    if isinstance(X, pa.Table | pa.RecordBatch):
        return None
    if not isinstance(X, np.ndarray):
        # Asking a small frame for its types takes longer than trying it.
        if X.size > SMALL_FRAME_CELLS and not all(
            isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in X.dtypes
        ):
            return None
        X = X.to_numpy()
    return X if X.dtype.kind in "fiu" else None


def take_columns(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Copy the columns at `indices` to a float64 array of shape [column, row]."""
    return np.ascontiguousarray(array.T[indices], np.float64)


def iter_column_blocks(array: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the columns at `indices` in cache-sized blocks of shape [column, row]."""
    use_kernel = len(array) > INPUT_BLOCK_ROWS and array.flags.c_contiguous and array.dtype in (np.float32, np.float64)
    for start in range(0, max(len(array), 1), INPUT_BLOCK_ROWS):
        block = array[start : start + INPUT_BLOCK_ROWS]
        yield _transpose_columns(block, indices) if use_kernel else take_columns(block, indices)


@kernel
def _transpose_columns(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Copy the columns at `indices` of `array` [row, column] to a float64 array [column, row]."""
    values = np.empty((len(indices), len(array)))
    for row in range(len(array)):
        for column in range(len(indices)):
            values[column, row] = array[row, np.uint64(indices[column])]
    return values


def build_labeled_shards(
    X: Any,
    names: list[str],
    y: Any,
    sample_weight: Any,
    is_regression: bool = False,
    exposure: Any = None,
    offset: Any = None,
) -> tuple[Shards[Source], ColumnRoles]:
    """Combine a validated `X`, its targets and weights into one shard. `exposure` and `offset` may name columns."""
    target = make_unique_name(_get_series_name(y, "target" if is_regression else "class"), names)
    extras = {target: _convert_targets(y, is_regression)}
    weight = None if sample_weight is None else make_unique_name("sample_weight", [*names, target])
    if weight:
        extras[weight] = pa.array(_check_1d_floats(sample_weight, "sample_weight"))
    by_role: dict[str, Any] = {"exposure": exposure, "offset": offset}
    for role, value in by_role.items():
        if _is_column_of(X, value, role):
            by_role[role] = value.name
        elif value is not None and not isinstance(value, str):
            # np.log(frame["tariff"]) keeps the name "tariff", and scoring must not read that column as the offset.
            name = role if role == "offset" else _get_series_name(value, role)
            by_role[role] = make_unique_name(name, [*names, *extras])
            extras[by_role[role]] = pa.array(resolve_row_values(X, value, role))
    check_consistent_length(X, *extras.values())
    if hasattr(X, "iloc"):  # `items` takes a fraction of the time of `iloc`.
        arrays = [objects_to_arrow(series, name) for name, (_, series) in zip(names, X.items(), strict=True)]
    else:
        arrays = [get_arrow_column(X, index, name) for index, name in enumerate(names)]
    table = pa.table([*arrays, *extras.values()], names=[*names, *extras])
    roles = ColumnRoles(target, weight, is_regression=is_regression, hints=ESTIMATOR_HINTS, **by_role)
    return LocalShards([ArrowSource(table)]), roles


def resolve_row_values(X: Any, value: Any, role: str) -> np.ndarray:
    """Return one number per row, from a scalar, an array or the name of a column of `X`."""
    if isinstance(value, str):
        names = get_column_names(X) or []
        if value not in names:
            raise InputError(f"X has no column {value!r} for the {role}.{format_suggestion(value, names)}")
        value = get_arrow_column(X, names.index(value), value)
    elif isinstance(value, Real):
        value = np.full(X.shape[0], value)
    numbers = _check_1d_floats(value, role)
    if len(numbers) != X.shape[0]:
        raise InputError(f"{role} has {len(numbers):,} numbers, but X has {X.shape[0]:,} rows.")
    return numbers


def _is_column_of(X: Any, value: Any, role: str) -> bool:
    """Test whether `value` is a Series with the name and the values of a column of `X`."""
    name = getattr(value, "name", None)
    if not isinstance(name, str) or name not in (get_column_names(X) or []):
        return False
    return np.array_equal(resolve_row_values(X, name, role), resolve_row_values(X, value, role), equal_nan=True)


def _get_series_name(series: Any, default: str) -> str:
    return series.name if isinstance(getattr(series, "name", None), str) else default


def make_unique_name(name: str, existing: list[str]) -> str:
    return make_unique_name(name + "_", existing) if name in existing else name


def _convert_targets(y: Any, is_regression: bool) -> pa.Array | pa.ChunkedArray:
    if isinstance(y, pa.Array | pa.ChunkedArray):
        return y
    targets = y if hasattr(y, "iloc") and y.ndim == 1 else column_or_1d(y, warn=True)
    if is_regression:
        return objects_to_arrow(targets, _get_series_name(y, "target"), "number")
    if getattr(targets.dtype, "kind", "") == "f":
        present = np.asarray(targets, dtype=float)
        present = present[~np.isnan(present)]
        if np.isfinite(present).all() and (present % 1).any():
            raise InputError("Unknown label type: continuous. To predict a number, use HedgeRuleRegressor.")
        check_classification_targets(present)
    return pa.array(targets, from_pandas=True)


def _check_1d_floats(values: Any, name: str) -> np.ndarray:
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers: {error}.") from None
    if numbers.ndim != 1:
        raise InputError(f"{name} must hold one number for each row; got shape {numbers.shape}.")
    return numbers


class InputValidator:
    """Cleans encoded float64 values [column, row], and warns about values unlike the training data."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._missing_markers = _pad_rows([column.missing_values for column in columns])

        self._constants = _pad_rows([column.constants for column in columns])
        ranges = [(-np.inf, np.inf) if column.low is None else (column.low, column.high) for column in columns]
        self._valid_ranges = _pad_rows(
            [(*bounds, *column.codes) for bounds, column in zip(ranges, columns, strict=True)]
        )

    def clean_values(self, values: np.ndarray, is_float32: bool) -> np.ndarray:
        """Restore the decimals of values that were float32, and set missing-value markers to NaN, in place."""
        if is_float32:
            restore_decimals(values, self._constants)
        if self._missing_markers.size:
            _mask_markers(values, self._missing_markers)
        return values

    def warn_out_of_range(self, values: np.ndarray) -> None:
        if _compute_max_outside_fraction(values, self._valid_ranges) <= MAX_OUT_OF_RANGE_FRACTION:
            return
        for index, column in enumerate(self._columns):
            share = _compute_max_outside_fraction(values[index : index + 1], self._valid_ranges[index : index + 1])
            if share > MAX_OUT_OF_RANGE_FRACTION:
                log.warning(
                    f"Column {column.name!r} is outside the training range in {share:.0%} of the rows. Check its units."
                )

    def warn_unseen_categories(self, values: np.ndarray) -> None:
        for codes, column in zip(values, self._columns, strict=True):
            if column.categories and (count := np.count_nonzero(codes == column.other_code)):
                log.warning(f"Column {column.name!r} has {count:,} cells in a category rare or unseen in training.")


def _pad_rows(rows: Sequence[Sequence[float | None]]) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows), default=0)), np.nan)
    for out, row in zip(table, rows, strict=True):
        out[: len(row)] = row
    return table


@kernel
def _mask_markers(values: np.ndarray, markers: np.ndarray) -> None:
    """Set to NaN each of `values` [column, row] that equals one of its column's `markers` [column, marker]."""
    for column in range(len(values)):
        column_values = values[column]
        for marker in markers[column]:
            for row in range(len(column_values)):
                column_values[row] = np.nan if column_values[row] == marker else column_values[row]


@kernel
def _compute_max_outside_fraction(values: np.ndarray, ranges: np.ndarray) -> float:
    """Return the largest sampled out-of-range fraction of a column. `ranges` is [column, (low, high, *codes)]."""
    step = max(values.shape[1] // RANGE_CHECK_ROWS, 1)
    max_count = 0
    for column in range(len(values)):
        count = 0
        for row in range(0, values.shape[1], step):
            value = values[column, row]
            outside = value < ranges[column, 0] or value > ranges[column, 1]
            for index in range(2, ranges.shape[1]):
                outside = outside and value != ranges[column, index]
            count += outside
        max_count = max(max_count, count)
    return max_count / max((values.shape[1] + step - 1) // step, 1)
