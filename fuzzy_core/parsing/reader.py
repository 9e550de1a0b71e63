"""Parsing of a text column as numbers, dates or times. The SQL export and the report's script mirror this module."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.dates import TIME_TYPE, TIMESTAMP_TYPE, DateParser, parse_times
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS, DecimalMark, Notation
from fuzzy_core.parsing.numbers import THOUSANDS_SEPARATORS, NumberParser
from fuzzy_core.parsing.text import (
    PLACEHOLDER_PATTERN,
    PROBE_SIZE,
    keep_where,
    match_regex,
    to_text_dictionary,
    trim_and_mask_missing,
)

ARROW_TYPES = {"number": pa.float64(), "date": TIMESTAMP_TYPE, "time": TIME_TYPE}


class ColumnFormat(Protocol):
    """The attributes of a training column that determine how its text is parsed."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def notation(self) -> Notation | None: ...

    @property
    def missing_markers(self) -> tuple[str, ...]: ...

    @property
    def unit(self) -> str: ...

    @property
    def zone(self) -> str | None: ...

    def infer_decimal_mark(self, sign: DecimalMark) -> DecimalMark | None: ...


class DirectCast(NamedTuple):
    """Text that Arrow's cast parses directly, its values, and the decimal mark that it contains, if any."""

    text: pa.Array
    values: pa.Array
    decimal_mark: DecimalMark | None


def try_direct_cast(text: pa.Array, missing: Sequence[str]) -> DirectCast | None:
    # A failing cast is slow, so try a prefix first.
    if len(text) <= PROBE_SIZE:
        return _cast_text(text) or _cast_text(trim_and_mask_missing(text, missing))
    probe = text[:PROBE_SIZE]
    if direct := _cast_text(probe) and _cast_text(text):
        return direct
    return _cast_text(trim_and_mask_missing(probe, missing)) and _cast_text(trim_and_mask_missing(text, missing))


def _cast_text(text: pa.Array) -> DirectCast | None:
    begin, end = np.frombuffer(text.buffers()[1], np.int32)[[text.offset, text.offset + len(text)]]
    characters = text.buffers()[2][begin:end].to_pybytes() if end > begin else b""
    if characters[4:5] == b"-" and (timestamps := try_cast(text, TIMESTAMP_TYPE)) is not None:
        return DirectCast(text, timestamps, None)
    mark: DecimalMark | None = "." if b"." in characters else "," if b"," in characters else None
    values = try_cast(pc.replace_substring(text, ",", ".") if mark == "," else text, pa.float64())
    return None if values is None else DirectCast(text, values, mark)


def try_cast(values: pa.Array, type_: pa.DataType) -> pa.Array | None:
    try:
        return pc.cast(values, type_)
    except pa.ArrowInvalid:
        return None


def parse_with_notation(text: pa.Array, kind: str, notation: Notation) -> pa.Array:
    """Parse normalized `text` as values of `kind` in exactly this `notation`. Invalid cells become null."""
    if kind == "number":
        return NumberParser(text).parse_values(notation.decimal)
    if kind == "time":
        return parse_times(text)
    return DateParser(text).parse_values(notation.date_order or "dmy", notation.zone)


def parse_missing_markers(kind: str, notation: Notation) -> pa.Array | None:
    """Parse the missing markers that contain digits, such as -999 or 9999-12-31. Return None if there are none."""
    markers = [text for text in notation.missing if text not in DEFAULT_MISSING_MARKERS and any(map(str.isdigit, text))]
    if not markers:
        return None
    marker_array = pa.array(markers)
    values = parse_with_notation(marker_array, kind, notation)
    if kind == "number":  # A setting may have points although the file has commas.
        values = pc.coalesce(values, NumberParser(marker_array).parse_values(THOUSANDS_SEPARATORS[notation.decimal]))
    return values.drop_null()


def parse_text_column(cells: pa.Array, column: ColumnFormat) -> pa.Array:
    """Parse `cells` as `column.kind`. Ambiguous cells use the training format, unless other cells contradict it."""
    missing = (*DEFAULT_MISSING_MARKERS, *column.missing_markers)
    direct = None if pa.types.is_dictionary(cells.type) else try_direct_cast(cells.cast(pa.string()), missing)
    if direct and direct.values.type == ARROW_TYPES[column.kind]:
        mark = direct.decimal_mark
        if mark is None or mark == (column.infer_decimal_mark(mark) or "."):
            return direct.values
    encoded = to_text_dictionary(cells, missing)
    text = encoded.dictionary.take(used := pc.unique(encoded.indices).drop_null())  # Skip unused entries.
    if column.kind == "time":
        values = parse_times(text)
    else:
        values = _parse_number_column(text, column) if column.kind == "number" else _parse_date_column(text, column)
    if values.null_count:
        is_invalid = pc.and_not(values.is_null(), match_regex(text, PLACEHOLDER_PATTERN))
        _reject_invalid_text(text, is_invalid, column, "is not one")
    return values.take(pc.index_in(encoded.indices, used))


def _parse_number_column(text: pa.Array, column: ColumnFormat) -> pa.Array:
    numbers = NumberParser(text)
    if column.unit:
        is_other_currency = pc.and_not(match_regex(numbers.currencies, "."), pc.equal(numbers.currencies, column.unit))
        _reject_invalid_text(text, is_other_currency, column, f"is not in {column.unit}")
    candidates = {mark: numbers.parse_values(mark) for mark in ".,"}
    if inferred_mark := _infer_format(candidates):
        return candidates[inferred_mark]
    with_comma, with_point = (candidates[column.infer_decimal_mark(sign) or "."] for sign in (",", "."))
    return pc.coalesce(pc.if_else(match_regex(text, ","), with_comma, with_point), *candidates.values())


def _parse_date_column(text: pa.Array, column: ColumnFormat) -> pa.Array:
    dates = DateParser(text)
    candidates = {order: dates.parse_values(order, column.zone) for order in ("dmy", "mdy")}
    order = _infer_format(candidates) or (column.notation and column.notation.date_order)
    if not order:
        reason = "could start with the day or the month. Write it as YYYY-MM-DD"
        _reject_invalid_text(text, pc.not_equal(*candidates.values()), column, reason)
    return pc.coalesce(candidates[order or "dmy"], *candidates.values())


def _infer_format(candidates: dict[str, pa.Array]) -> str | None:
    """Return the key of the one of two `candidates` that parses a strict superset of the other's cells, if any."""
    (first_key, first), (second_key, second) = candidates.items()
    min_null_count = pc.coalesce(first, second).null_count
    if first.null_count == second.null_count or min(first.null_count, second.null_count) > min_null_count:
        return None
    return first_key if first.null_count < second.null_count else second_key


def _reject_invalid_text(text: pa.Array, is_invalid: pa.Array, column: ColumnFormat, reason: str) -> None:
    if len(invalid := keep_where(text, is_invalid).drop_null()):
        example = invalid[0].as_py()[:60]
        raise InputError(f"Column {column.name!r} held {column.kind}s in training, but {example!r} {reason}.")
