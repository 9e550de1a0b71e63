"""Column definitions, and the encoding of Arrow arrays as float64 values for kernels."""

from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.categories import CategoryEncoder
from fuzzy_core.parsing.notation import DecimalMark, Notation, get_zone, list_utc_offsets, to_local_time
from fuzzy_core.parsing.numbers import widen_floats
from fuzzy_core.parsing.reader import parse_missing_markers, parse_text_column
from fuzzy_core.parsing.text import convert_extension_type, is_text_type

ColumnKind = Literal["number", "date", "time", "category", "identifier", "constant"]
TICKS_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}
OFFSET_MARGIN_DAYS = 3_653  # How far beyond the training range a zone's transitions are listed.
DISPLAYABLE_DAY_RANGE = (-719_162, 2_932_897)  # The years 1 to 9999.


class Column(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, dict=True):
    """An input column, as profiled in training.

    Dates are encoded as days since 1970 in `zone`, times of day as hours, and categories as indices into `categories`.
    """

    name: str
    kind: ColumnKind
    low: float | None = None
    high: float | None = None
    categories: tuple[str, ...] = ()
    pooled: bool = False  # Whether training had categories too rare to list.
    blanks: bool = False
    whole: bool = False  # Whether all profiled values were integers, or whole days.
    codes: tuple[float, ...] = ()  # Special codes: numbers that are treated as categories, outside all fuzzy sets.
    levels: tuple[str, ...] = ()  # For an ordered category, `categories` from lowest to highest.
    notation: Notation | None = None  # None if unknown: it is then inferred from each table that is scored.
    case_only: bool = False  # Whether text matches a category only if it differs in nothing but letter case.

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "date", "time")

    @property
    def unit(self) -> str:
        """The unit symbol in the training data: "%", a currency sign or ""."""
        return self.notation.unit if self.notation else ""

    @property
    def zone(self) -> str | None:
        return self.notation.zone if self.notation else None

    @property
    def missing_markers(self) -> tuple[str, ...]:
        return self.notation.missing if self.notation else ()

    @cached_property
    def utc_offsets(self) -> tuple[list[int], list[int]]:
        """The transitions and offsets of `zone` around the training range, for readers without a zone database."""
        return list_utc_offsets(self.zone, (self.low or 0) - OFFSET_MARGIN_DAYS, (self.high or 0) + OFFSET_MARGIN_DAYS)

    @cached_property
    def constants(self) -> tuple[float, ...]:
        """The values that a float32 cell must match exactly, even if they have more digits than it can hold."""
        return (*self.missing_values, *self.codes, *(end for end in (self.low, self.high) if end is not None))

    def to_display_unit(self, value: float) -> float:
        """Convert `value` to the displayed unit: 0.63 becomes 63 in a column of percentages."""
        return float(Decimal(repr(float(value))) * 100) if self.unit == "%" else value

    def attach_unit(self, number: str) -> str:
        """Add the unit symbol to a formatted `number`, as in the training data: 63%, -$5 or 5 €."""
        if self.notation and self.notation.unit_first:
            return "-" * number.startswith("-") + self.unit + number.removeprefix("-")
        return number + self.unit if self.unit in ("", "%") else f"{number} {self.unit}"

    @property
    def other_code(self) -> int:
        """The code of any category that is not listed."""
        return len(self.categories)

    @cached_property
    def category_encoder(self) -> CategoryEncoder:
        return CategoryEncoder(self.categories, self.missing_markers, self.case_only)

    def get_category_code(self, text: str | None) -> float:
        """Return the index of the category that `text` matches, NaN if it is missing, or else `other_code`."""
        return self.category_encoder.get_code(text)

    @cached_property
    def missing_values(self) -> tuple[float, ...]:
        """The encoded values of the missing markers, so that the marker -999 also matches -999.0."""
        if self.notation is None or not self.is_numeric:
            return ()
        values = parse_missing_markers(self.kind, self.notation)
        return () if values is None else tuple(sorted(set(to_float_array(values).tolist())))

    def infer_decimal_mark(self, sign: DecimalMark) -> DecimalMark | None:
        """Return the decimal mark of an ambiguous number such as 1,234, whose only separator is `sign`.

        This is the training data's mark, unless the training range contradicts it. Return None if it is undetermined.
        """
        if self.notation is None:
            return None
        if self.low is None or self.high is None:
            return self.notation.decimal
        is_small = max(-self.low, self.high) <= 1000
        is_large = self.whole or self.low >= 1000  # Decimals would not fit.
        if sign == self.notation.decimal:
            return sign if is_small or not is_large else None
        if self.notation.grouped or is_large:
            return self.notation.decimal
        return sign if is_small else None

    def format_value(self, value: float) -> str:
        """Format an encoded `value` in the column's units."""
        if np.isnan(value):
            return "blank"
        if self.kind == "category":
            return (*self.categories, "another value")[int(value)]
        if self.kind == "date":
            return _format_date(value, months=bool(self.notation and self.notation.months))
        if self.kind == "time" and np.isfinite(value):
            minutes, seconds = divmod(round(min(max(value, 0), 24) * 3600), 60)
            return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
        return f"{value + 0.0:.12g}"


def create_auxiliary_column(columns: Sequence[Column], name: str) -> Column:
    """Create a numeric column that is not an input, such as an exposure, with the decimal mark of `columns`."""
    has_commas = any(column.notation and column.notation.decimal == "," for column in columns)
    return Column(name, "number", notation=Notation(decimal="," if has_commas else "."))


def _format_date(days: float, months: bool) -> str:
    """Format `days` since 1970, clipped to the years 1 to 9999, which a word's slope may exceed."""
    first, last = (end * 86_400 for end in DISPLAYABLE_DAY_RANGE)
    seconds = round(min(max(float(days) * 86_400, first), last - 1))
    text = str(np.datetime64(seconds, "s")).replace("T", " ").removesuffix(" 00:00:00")
    return text.removesuffix("-01") if months else text


def infer_column_kind(field: pa.Field) -> ColumnKind:
    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_nested(value_type):
        raise InputError(f"Column {field.name!r} holds {value_type}, not single values. Flatten it or leave it out.")
    if pa.types.is_dictionary(field.type):
        return "category"
    if pa.types.is_date(value_type) or pa.types.is_timestamp(value_type):
        return "date"
    if pa.types.is_time(value_type):
        return "time"
    numeric_checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_duration,
        pa.types.is_null,
    )
    return "number" if any(check(value_type) for check in numeric_checks) else "category"


def to_float_array(cells: pa.Array, constants: tuple[float, ...] = ()) -> np.ndarray:
    """Convert `cells` to float64 numbers, local days or hours, with NaN for null. See `Column.constants`."""
    if is_dense_number_array(cells):
        return np.from_dlpack(cells).astype(np.float64, copy=False)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_float32(cells.type):
        return widen_floats(arrow_to_numpy(cells, np.nan), constants)
    if pa.types.is_float16(cells.type):
        return widen_floats(cells.to_numpy(zero_copy_only=False))
    if zone := get_zone(cells.type):
        cells = to_local_time(cells, None if zone == "UTC" else zone)
    if pa.types.is_decimal(cells.type):  # Arrow's own cast can miss the nearest float, and then 99.9 is not 99.9.
        cells = cells.cast(pa.string())
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    if pa.types.is_time(cells.type):
        return to_float_array(cells.cast(pa.time64("ns")).cast(pa.int64())) / 3600e9
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        return to_float_array(cells.cast(pa.int64())) / TICKS_PER_DAY[cells.type.unit]
    return arrow_to_numpy(cells.cast(pa.float64(), safe=False), np.nan)


def is_dense_number_array(cells: pa.Array) -> bool:
    """Check whether `cells` are integers or float64 with no null, which NumPy can view without conversion."""
    return not cells.null_count and (pa.types.is_integer(cells.type) or pa.types.is_float64(cells.type))


def numpy_to_arrow(values: np.ndarray) -> pa.Array:
    """Return an Arrow view of numeric `values`. Unlike `pa.array`, this does not import pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def arrow_to_numpy(cells: pa.Array, fill_value: float) -> np.ndarray:
    """Return a read-only view of numeric `cells`. It uses DLPack, because `to_numpy` spends 0.3 s importing pandas."""
    if cells.null_count:
        cells = pc.fill_null(cells, numpy_to_arrow(np.array([fill_value]))[0].cast(cells.type))
    return np.from_dlpack(cells)


def factorize_as_text(cells: pa.Array) -> tuple[list[str | None], np.ndarray]:
    """Return the distinct values as text, with None last for null, and each row's index into them."""
    encoded = cells if pa.types.is_dictionary(cells.type) else pc.dictionary_encode(cells)
    values = encoded.dictionary
    texts = (values if values.type in (pa.string(), pa.large_string()) else values.cast(pa.string())).to_pylist()
    if pa.types.is_floating(encoded.dictionary.type):
        texts = [None if text == "nan" else text for text in texts]
    return [*texts, None], get_dictionary_indices(encoded)


def get_dictionary_indices(encoded: pa.DictionaryArray) -> np.ndarray:
    """Return the indices as int32, with the dictionary's length for null."""
    indices = encoded.indices
    return arrow_to_numpy(indices if indices.type == pa.int32() else indices.cast(pa.int32()), len(encoded.dictionary))


def encode_column(cells: pa.Array, column: Column) -> np.ndarray:
    """Encode `cells` of any type as float64, in the way that `column` was encoded in training."""
    if column.kind == "number" and is_dense_number_array(cells) and not column.missing_values:
        return to_float_array(cells)
    cells = convert_extension_type(cells)
    if column.kind == "category":
        texts, indices = factorize_as_text(cells)
        return np.array([column.get_category_code(text) for text in texts], dtype=np.float64).take(indices)
    if cells.null_count == len(cells):
        return np.full(len(cells), np.nan)
    if is_text_type(cells.type):
        cells = parse_text_column(cells, column)
    elif pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if get_zone(cells.type):
        cells = to_local_time(cells, column.zone)
    values = to_float_array(cells, column.constants)
    if column.kind == "time" and pa.types.is_duration(cells.type):
        return values * 24
    kind = "number" if pa.types.is_boolean(cells.type) else infer_column_kind(pa.field(column.name, cells.type))
    if kind != column.kind and not np.isnan(values).all():
        raise InputError(f"Column {column.name!r} held {column.kind}s in training, but holds {cells.type} here.")
    if not column.missing_values:
        return values
    return np.where(np.isin(values, column.missing_values), np.nan, values)


def encode_columns(batch: pa.RecordBatch | pa.Table, columns: Sequence[Column]) -> np.ndarray:
    """Encode `columns` of `batch` as float64 [column, row], with NaN for a missing value."""
    values = np.empty((len(columns), batch.num_rows))
    for row, column in zip(values, columns, strict=True):
        row[:] = encode_column(get_column_array(batch, column.name), column)
    return values


def get_column_array(batch: pa.RecordBatch | pa.Table, name: str) -> pa.Array:
    cells = batch.column(name)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
