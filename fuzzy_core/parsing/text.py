"""Text arrays: normalization, missing values, and conversion from Python objects of mixed types."""

import unicodedata
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.errors import InputError

TEXT_DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
# In the metadata of a dictionary that is only a compact form of plain text.
UNTYPED_METADATA = {b"hedgerules.untyped": b""}
PROBE_SIZE = 256  # The length of the prefix on which an expensive operation is tried first.
# These mean missing in a numeric or date column, but may be valid categories.
PLACEHOLDER_PATTERN = r"(?i)^([-.\x{2013}\x{2014}]+|none|null|nil|[-+]?nan|n[./]?a\.?)$"


def normalize_text(text: str) -> str:
    """Apply NFC normalization, replace no-break spaces, and strip whitespace, NULs and byte order marks."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip().strip("\0\ufeff")


def normalize_column_name(name: str) -> str:
    """Normalize the letter case and whitespace of `name`."""
    return " ".join(normalize_text(name).casefold().split())


def match_regex(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern).fill_null(False)


def keep_where(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Replace `values` with null where `mask` is false."""
    return pc.if_else(mask, values, pa.scalar(None, values.type))


def is_string_type(type_: pa.DataType) -> bool:
    return pa.types.is_string(type_) or pa.types.is_large_string(type_) or pa.types.is_string_view(type_)


def is_text_type(type_: pa.DataType) -> bool:
    """Check whether `type_` is a string type or a dictionary of strings."""
    return is_string_type(type_.value_type if pa.types.is_dictionary(type_) else type_)


def is_untyped_text(field: pa.Field) -> bool:
    """Check whether `field` holds text that was not declared as categorical."""
    return is_string_type(field.type) or UNTYPED_METADATA.keys() <= (field.metadata or {}).keys()


def trim_and_mask_missing(text: pa.Array, missing: Sequence[str]) -> pa.Array:
    text = pc.utf8_trim_whitespace(text)
    is_missing = pc.is_in(text, pa.array(["", *missing], pa.string()))
    return keep_where(text, pc.invert(is_missing)) if is_missing.true_count else text


def has_high_cardinality(text: pa.Array) -> bool:
    """Check whether a prefix of `text` has too few repeated values for dictionary encoding to help."""
    return len(pc.unique(text[:PROBE_SIZE])) > 0.9 * PROBE_SIZE


def normalize_text_array(text: pa.Array, missing: Sequence[str]) -> pa.Array:
    if not pc.all(pc.ascii_is_printable(text), min_count=0).as_py():
        is_non_ascii = pc.invert(pc.ascii_is_printable(text)).fill_null(False)
        normalized = pa.array(map(normalize_text, text.filter(is_non_ascii).to_pylist()), pa.string())
        text = pc.replace_with_mask(text, is_non_ascii, normalized)
    return trim_and_mask_missing(text, missing)


def cast_to_string(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = keep_where(column, pc.invert(pc.is_nan(column)))
    return column.cast(pa.string())


def to_text_dictionary(column: pa.Array, missing: Sequence[str]) -> pa.DictionaryArray:
    """Convert `column` to a dictionary of normalized text, with the `missing` markers as null."""
    encoded = column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(cast_to_string(column))
    return replace_dictionary(encoded, normalize_text_array(cast_to_string(encoded.dictionary), missing))


def replace_dictionary(encoded: pa.DictionaryArray, values: pa.Array) -> pa.DictionaryArray:
    """Replace the dictionary of `encoded` with `values`, which may contain duplicates and nulls."""
    if encoded.type.index_type == pa.int32() and values == encoded.dictionary and not values.null_count:
        return encoded
    distinct = pc.dictionary_encode(values)
    indices = distinct.indices.take(encoded.indices)
    return pa.DictionaryArray.from_arrays(indices, distinct.dictionary, ordered=encoded.type.ordered, safe=False)


class MixedColumnError(InputError, TypeError):
    """scikit-learn expects a TypeError for a cell that is neither text nor a number."""


def objects_to_arrow(cells: Any, name: str, kind: str | None = None) -> pa.Array | pa.ChunkedArray:
    """Convert a NumPy array or a pandas series to Arrow. If `kind` is given, mixed types become text."""
    try:
        return to_arrow(cells)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        if kind is None:
            raise MixedColumnError(f"Column {name!r} mixes kinds of value: {error}. Give it one type.") from None
    return pa.array([_format_object(cell, name, kind) for cell in cells], pa.string())


def to_arrow(cells: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a NumPy array or a pandas series to Arrow's standard types."""
    if hasattr(cells, "iloc"):
        cells = _convert_pandas_types(cells)
    return convert_extension_type(pa.array(cells, from_pandas=True))


def is_extension_type(type_: pa.DataType) -> bool:
    return isinstance(type_.value_type if pa.types.is_dictionary(type_) else type_, pa.BaseExtensionType)


def convert_extension_type(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert the Arrow extension types in which pandas stores intervals and periods. Return others unchanged."""
    if not is_extension_type(cells.type) or "pandas." not in str(cells.type):
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
        values = convert_extension_type(cells.dictionary)
        if not pa.types.is_dictionary(values.type):
            return values.take(cells.indices)
        return pa.DictionaryArray.from_arrays(cells.indices, values.dictionary_decode(), ordered=True)
    return pa.array(_convert_pandas_types(cells.to_pandas()), from_pandas=True)


def _convert_pandas_types(series: Any) -> Any:
    """Make a sparse column dense, a period its start time, and intervals an ordered category of their labels."""
    import pandas as pd

    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    is_boxed = series.dtype == object and pd.api.types.infer_dtype(series) in ("interval", "period")
    if is_boxed or isinstance(series.dtype, pd.IntervalDtype):
        series = series.astype("category")
    if isinstance(series.dtype, pd.CategoricalDtype):
        categories = series.cat.categories
        if isinstance(categories, pd.IntervalIndex):
            ordered = series if series.cat.ordered else series.cat.reorder_categories(categories.sort_values())
            return ordered.cat.rename_categories(str).cat.as_ordered()
        if isinstance(categories, pd.PeriodIndex):
            series = series.astype(categories.dtype)
    return series.dt.to_timestamp() if isinstance(series.dtype, pd.PeriodDtype) else series


def _format_object(cell: object, name: str, kind: str) -> str | None:
    if isinstance(cell, Real | Decimal | np.bool_) and kind == "number":
        return _format_without_decimal_mark(float(str(cell) if isinstance(cell, np.floating) else cell))
    if isinstance(cell, str | Real | Decimal | np.bool_ | np.datetime64 | date | time):
        return str(cell) if cell == cell else None
    if cell is None or type(cell).__name__ == "NAType":  # Avoids importing pandas for pd.NA.
        return None
    raise MixedColumnError(f"Column {name!r} holds a {type(cell).__name__}, where text, a number or a date belongs.")


def _format_without_decimal_mark(number: float) -> str:
    """Format 1.234 as 1234e-3, which parses identically with either decimal mark."""
    if not np.isfinite(number):
        return repr(number)
    negative, digits, exponent = Decimal(repr(number)).as_tuple()
    return f"{'-' * negative}{''.join(map(str, digits))}e{exponent}"
