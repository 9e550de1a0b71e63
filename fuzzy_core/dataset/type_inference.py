"""Infer each column's type and notation from the whole table's evidence, and parse its cells accordingly.

`ColumnTypeResolver` handles files that declare no types, and `infer_stored_text_type` the string columns of frames and
typed files. Both raise an InputError for a format that stays ambiguous.
"""

import math
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column, infer_column_kind, to_float_array
from fuzzy_core.dataset.profiling import MAX_EXACT_INTEGER
from fuzzy_core.dataset.type_evidence import LABEL_TYPES, MAX_DISTINCT_VALUES, ColumnEvidence
from fuzzy_core.errors import InputError
from fuzzy_core.parsing.dates import CENTURY_PIVOT
from fuzzy_core.parsing.notation import DateOrder, DecimalMark, Notation, choose_zone, get_zone, to_local_time
from fuzzy_core.parsing.numbers import THOUSANDS_SEPARATORS
from fuzzy_core.parsing.reader import ARROW_TYPES, parse_missing_markers, parse_with_notation, try_direct_cast
from fuzzy_core.parsing.text import (
    TEXT_DICTIONARY_TYPE,
    UNTYPED_METADATA,
    cast_to_string,
    is_string_type,
    is_text_type,
    keep_where,
    normalize_text_array,
    replace_dictionary,
    to_text_dictionary,
    trim_and_mask_missing,
)

MAX_INVALID_DATE_SHARE = 0.01  # With more non-dates, stored text is categorical and not a date column with typos.
_NARROW_FLOATS = (pa.float16(), pa.float32())
_DECIMAL_MARKS: tuple[DecimalMark, DecimalMark] = (".", ",")
_DATE_ORDERS: tuple[DateOrder, DateOrder] = ("dmy", "mdy")
_DECIMAL_PATTERNS = (".", ",", ".?", ",?")
# Cast to float64, float32 values would gain digits and 64-bit integers would lose some.
_PRESERVED_TYPES = {pa.float32(), pa.int64(), pa.uint64()}


@dataclass(frozen=True)
class ColumnParser:
    """Converter of one column's cells to its inferred type.

    `kind` is "number", "date", "time", "category", "label", or "text" for cells that a model matches itself.
    `missing_markers` apply to this table's cells, and `notation` is what a model will store.
    """

    kind: str
    type: pa.DataType
    missing_markers: tuple[str, ...]
    notation: Notation
    untyped_text: bool = False

    def to_field(self, name: str) -> pa.Field:
        return pa.field(
            name, self.type, metadata=self.notation.to_metadata() | (UNTYPED_METADATA if self.untyped_text else {})
        )

    def matches_assumptions(self, assumed: set[str]) -> bool:
        """Check that cells that were parsed early, under the `assumed` formats, were parsed correctly."""
        return assumed <= ({"number", self.notation.decimal} if self.kind == "number" else {self.kind})

    def convert_column(self, column: pa.Array) -> pa.Array:
        """Convert cells, as a file stores them or as `inspect_column` returned them, to `self.type`."""
        if column.null_count == len(column):
            return pa.nulls(len(column), self.type)
        if self.kind in ("category", "text"):
            return self._convert_categories(column)
        if pa.types.is_dictionary(column.type) and not is_text_type(column.type):
            column = column.dictionary_decode()
        if self.kind == "label" and (is_text_type(column.type) or self.type == TEXT_DICTIONARY_TYPE):
            encoded = to_text_dictionary(column, self.missing_markers)
            if self.type == TEXT_DICTIONARY_TYPE:
                return encoded.view(TEXT_DICTIONARY_TYPE)
            return encoded.dictionary.cast(self.type).take(encoded.indices)
        values = self._parse_text(column) if is_text_type(column.type) else column
        if pa.types.is_decimal(values.type):  # Cast through text, to round exactly as a CSV cell does.
            values = values.cast(pa.string())
        elif get_zone(values.type) and not get_zone(self.type):
            values = to_local_time(values, self.notation.zone)
        elif self.type == pa.float64() and (values.type in _NARROW_FLOATS or pa.types.is_duration(values.type)):
            values = pa.array(to_float_array(values), from_pandas=True)
        if self.type == pa.bool_() != values.type and set(pc.unique(values).to_pylist()) - {0, 1, None}:
            raise InputError("The class column is true and false in one part, but not only 0 and 1 in another.")
        if values.type != self.type:
            values = values.cast(self.type, safe=False)
        if not self._missing_values:
            return values
        compared = to_local_time(values, zone) if (zone := get_zone(values.type)) else values
        is_missing = pc.is_in(compared.cast(self._missing_values.type, safe=False), self._missing_values)
        return keep_where(values, pc.invert(is_missing))

    def _parse_text(self, column: pa.Array) -> pa.Array:
        direct = try_direct_cast(column, self.missing_markers) if column.type == pa.string() else None
        if direct and direct.values.type == self.type and direct.decimal_mark in (None, self.notation.decimal):
            return direct.values
        encoded = to_text_dictionary(column, self.missing_markers)
        return parse_with_notation(encoded.dictionary, self.kind, self.notation).take(encoded.indices)

    def _convert_categories(self, column: pa.Array) -> pa.Array:
        if self.type == pa.string():
            return self._normalize_categories(normalize_text_array(cast_to_string(column), self.missing_markers))
        encoded = to_text_dictionary(column, self.missing_markers)
        return replace_dictionary(encoded, self._normalize_categories(encoded.dictionary)).view(self.type)

    def _normalize_categories(self, words: pa.Array) -> pa.Array:
        """Unify 7.0 with 7 and TRUE with true, since different programs may have written the table's parts."""
        if self.kind == "text":
            return words
        if pc.ends_with(words, ".0").true_count:
            words = pc.replace_substring_regex(words, r"^(-?\d+)\.0$", r"\1")
            words = trim_and_mask_missing(words, self.missing_markers)
        if pc.ascii_is_alpha(words).true_count:
            lower = pc.ascii_lower(words)
            words = pc.if_else(pc.is_in(lower, pa.array(["true", "false"])), lower, words)
        return words

    @cached_property
    def _missing_values(self) -> pa.Array | None:
        values = None if self.kind == "label" else parse_missing_markers(self.kind, self.notation)
        if not values or pa.types.is_integer(self.type) or get_zone(self.type):
            return values
        return values.cast(self.type, safe=False)


def get_declared_kind(type_: pa.DataType) -> str:
    return infer_column_kind(pa.field("", type_))


@dataclass
class ColumnTypeResolver:
    """Type inference for a table. `trained_columns` are a model's columns, whose notation resolves ambiguities."""

    evidence: Mapping[str, ColumnEvidence]
    missing_setting: tuple[str, ...]
    decimal_setting: str | None
    date_order_setting: str | None
    missing_markers: Mapping[str, tuple[str, ...]]
    delimiter: str | None
    warnings: list[str]
    trained_columns: Mapping[str, Column] = field(default_factory=dict)

    def resolve_parsers(self, explicit_kinds: Mapping[str, str | None]) -> dict[str, ColumnParser]:
        """Return a parser for each column in `explicit_kinds`, inferring its kind where that is None."""
        kinds = {name: kind or self._infer_kind(name) for name, kind in explicit_kinds.items()}
        typed = [self.evidence[name] for name, kind in kinds.items() if kind in ARROW_TYPES]
        table_patterns = {pattern for evidence in typed for pattern in evidence.first_examples}
        parsers = {name: self._create_parser(name, kind, table_patterns) for name, kind in kinds.items()}
        names = [name for name, parser in parsers.items() if parser.notation.decimal == ","]
        if names := [name for name in names if self.evidence[name].filter_patterns(",", ",?")]:
            self.warnings.append(f"Read decimal commas in {len(names)} column(s), such as {names[0]!r}.")
        return parsers

    def _infer_kind(self, name: str) -> str:
        evidence = self.evidence[name]
        if evidence.declared_types:
            kinds = {get_declared_kind(type_): file for type_, file in evidence.declared_types.items()}
            if len(kinds) > 1:
                stored = " and ".join(f"as a {kind} in {file}" for kind, file in sorted(kinds.items()))
                raise InputError(f"{name!r} is stored {stored}. Name it in data.numeric or data.categorical.")
            return next(iter(kinds))
        kind = max(ARROW_TYPES, key=lambda kind: evidence.kind_counts[kind])
        invalid_count = evidence.kind_counts.total() - evidence.kind_counts[kind]
        if not invalid_count:
            if kind == "number" and _has_long_codes(evidence):
                return "category"
            if "padded" not in evidence.first_examples or evidence.filter_patterns(*_DECIMAL_PATTERNS):
                return kind
            code = evidence.first_examples["padded"].text
            self.warnings.append(f"Read {name!r} as categories, since {code!r} looks like a code (see data.numeric).")
        elif invalid_count < evidence.kind_counts[kind]:
            # A few codes and a common word, such as 0, 1, 2 and "3+", are categories; so are codes of many forms.
            if len(evidence.words) < MAX_DISTINCT_VALUES and (
                _is_measurement(evidence, kind) or invalid_count <= max(1, evidence.kind_counts[kind] // 100)
            ):
                raise self._make_invalid_cell_error(name, kind, f", or add {name!r} to data.categorical or data.ignore")
            invalid_cell = evidence.get_invalid_cell(kind)
            self.warnings.append(f"Read {name!r} as categories: most cells are {kind}s, but not {invalid_cell}.")
        return "category"

    def _create_parser(self, name: str, kind: str, table_patterns: set[str]) -> ColumnParser:
        evidence, missing = self.evidence[name], self.missing_markers[name]
        notation = Notation(self.missing_setting)
        if kind in ("category", "text"):
            encoded = pa.dictionary(pa.int32(), pa.string(), evidence.is_ordered)
            type_ = pa.string() if evidence.is_high_cardinality and not evidence.is_ordered else encoded
            if evidence.untyped_text:  # Training may still parse it as dates or amounts.
                notation = replace(notation, date_order=self.date_order_setting, decimal=self.decimal_setting or ".")
            return ColumnParser(kind, type_, missing, notation, evidence.untyped_text)
        if kind == "label":
            self._warn_about_similar_labels(name)
            return ColumnParser(kind, _infer_label_type(name, evidence), missing, notation)
        for type_, file in evidence.declared_types.items():
            is_convertible = is_string_type(type_) or (type_, kind) == (pa.bool_(), "number")
            if not is_convertible and get_declared_kind(type_) != kind:
                raise InputError(f"{name!r} must hold {kind}s, but {file} stores it as {type_}. Convert the column.")
        if evidence.kind_counts.total() > evidence.kind_counts[kind]:
            raise self._make_invalid_cell_error(name, kind, "")
        if kind == "number":
            notation = self._infer_number_notation(name, notation, table_patterns)
        elif kind == "date":
            notation = _build_date_notation(evidence, notation, self._infer_date_order(name, table_patterns))
            if zone := _find_zone(evidence):
                return ColumnParser(kind, pa.timestamp("us", zone), missing, notation)
            notation = replace(notation, zone=self.trained_columns[name].zone if name in self.trained_columns else None)
        declared = set(evidence.declared_types)
        is_preserved = len(declared) == 1 and declared <= _PRESERVED_TYPES and not evidence.kind_counts
        return ColumnParser(kind, declared.pop() if is_preserved else ARROW_TYPES[kind], missing, notation)

    def _infer_number_notation(self, name: str, notation: Notation, table_patterns: set[str]) -> Notation:
        examples, currencies = self.evidence[name].first_examples, sorted(self.evidence[name].currencies)
        if len(currencies) > 1:
            one, other = (examples[pattern] for pattern in currencies[:2])
            raise InputError(f"{name!r} mixes currencies: {one}, and {other}. Convert them to one.")
        trained_unit = self.trained_columns[name].unit if name in self.trained_columns else ""
        if currencies and trained_unit not in ("", currencies[0]):
            raise InputError(f"{name!r} was in {trained_unit} in training, but holds {examples[currencies[0]]}.")
        return _build_number_notation(self.evidence[name], notation, self._infer_decimal_mark(name, table_patterns))

    def _warn_about_similar_labels(self, name: str) -> None:
        label_by_key: dict[str, str] = {}
        for label in sorted(self.evidence[name].labels):
            key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            if len(key) > 1 and label_by_key.setdefault(key, label) != label:
                self.warnings.append(
                    f"{label_by_key[key]!r} and {label!r} in {name!r} are two classes. To merge them, spell them alike."
                )

    def _infer_decimal_mark(self, name: str, table_patterns: set[str]) -> DecimalMark:
        examples = self.evidence[name].first_examples
        if mark := self._get_unambiguous_format(name, _DECIMAL_MARKS, self.decimal_setting, "decimal"):
            return mark
        ambiguous = self.evidence[name].filter_patterns(".?", ",?")
        table_formats = table_patterns & set(_DECIMAL_MARKS)
        if not ambiguous:
            return "," if table_formats == {","} else "."
        if name in self.trained_columns and not self._differs_from_training(_DECIMAL_MARKS, "decimal"):
            mark_in_cells: DecimalMark = "." if ambiguous[0] == ".?" else ","
            fallback: DecimalMark = "," if self.delimiter == ";" and "." not in table_patterns else "."
            return self.trained_columns[name].infer_decimal_mark(mark_in_cells) or fallback
        if table_formats == {"."}:
            return "."
        # In a comma-delimited file, decimal commas in other columns say nothing about a number with a point.
        if table_formats == {","} and (self.delimiter != "," or ambiguous == [",?"]):
            return ","
        if not table_formats and self.delimiter != ";" and ambiguous == [".?"]:
            return "."
        if not table_formats and self.delimiter == ",":
            self.warnings.append(f"Read the commas in {name!r} as thousands marks (see data.decimal).")
            return "."
        raise InputError(
            f"In {name!r}, the mark in {examples[ambiguous[0]]} could separate decimals or thousands. "
            "Name the decimal mark: data.decimal=. or data.decimal=,"
        )

    def _infer_date_order(self, name: str, table_patterns: set[str]) -> DateOrder | None:
        examples = self.evidence[name].first_examples
        if "short year" in examples:
            years = f"{1900 + CENTURY_PIVOT} to {1999 + CENTURY_PIVOT}"
            self.warnings.append(f"Read the two-digit years of {name!r} as {years}.")
        if order := self._get_unambiguous_format(name, _DATE_ORDERS, self.date_order_setting, "date_order"):
            return order
        trained = self.trained_columns[name].notation if name in self.trained_columns else None
        if trained and trained.date_order and not self._differs_from_training(_DATE_ORDERS, "date_order"):
            return trained.date_order
        table_formats = [order for order in _DATE_ORDERS if order in table_patterns]
        if len(table_formats) == 1:
            return table_formats[0]
        if "order?" not in examples:
            return None
        raise InputError(
            f"In {name!r}, {examples['order?']} could start with the day or the month. "
            "Set data.date_order=dmy or data.date_order=mdy."
        )

    def _differs_from_training(self, formats: Iterable[str], setting: str) -> bool:
        """Check whether any column is unambiguously in another of `formats` than it was in training."""
        return any(
            getattr(column.notation, setting) not in (None, text_format)
            for name, column in self.trained_columns.items()
            for text_format in self.evidence[name].filter_patterns(*formats)
        )

    def _get_unambiguous_format[Format: (DecimalMark, DateOrder)](
        self, name: str, formats: tuple[Format, Format], configured: str | None, setting: str
    ) -> Format | None:
        """Return the format that is `configured` or that the column's cells prove, or None."""
        examples, observed = self.evidence[name].first_examples, self.evidence[name].filter_patterns(*formats)
        if len(observed) > 1:
            raise InputError(
                f"{name!r} is written in two ways: {examples[formats[0]]}, but {examples[formats[1]]}. "
                f"Write them alike, or add {name!r} to data.ignore."
            )
        if configured and observed and observed != [configured]:
            raise InputError(f"In {name!r}, {examples[observed[0]]} does not fit data.{setting}={configured}")
        return cast(Format | None, configured or next(iter(observed), None))

    def _make_invalid_cell_error(self, name: str, kind: str, other_fixes: str) -> InputError:
        return InputError(
            f"{name!r} holds {kind}s, but {self.evidence[name].get_invalid_cell(kind)} is not one. "
            f"Correct the cell, or list it in data.missing to read it as blank{other_fixes}."
        )


def infer_stored_text_type(name: str, evidence: ColumnEvidence, notation: Notation) -> tuple[str, Notation] | None:
    """Return the kind and notation of a string column of a frame or typed file, or None if it stays categorical.

    The column was stored as text on purpose, so unlike in a CSV, unformatted numbers are not enough. The column's
    current `notation` resolves ambiguous cells.
    """
    counts, cell_count = evidence.kind_counts, evidence.kind_counts.total()
    if counts["time"] == cell_count:
        return "time", notation
    if counts["date"] == cell_count:
        orders = [order for order in _DATE_ORDERS if order in evidence.first_examples]
        order = orders[0] if orders else notation.date_order
        if len(orders) > 1 or (order is None and "order?" in evidence.first_examples):
            problem = "mix day-first and month-first order" if orders else "could start with the day or the month"
            raise InputError(
                f"Column {name!r} holds dates as text that {problem}. Convert it to a date type, as with "
                "pandas.to_datetime(column, format=...), or declare it categorical."
            )
        zone = choose_zone([offset or 0 for offset in evidence.offset_minutes])
        return "date", replace(_build_date_notation(evidence, notation, order), zone=zone)
    if "day" in evidence.first_examples and cell_count - counts["date"] <= max(1, MAX_INVALID_DATE_SHARE * cell_count):
        raise InputError(
            f"Column {name!r} holds dates as text, but {evidence.get_invalid_cell('date').text[:60]!r} is not a date. "
            "Correct the cell, make it null, or declare the column categorical."
        )
    marks = [mark for mark in _DECIMAL_MARKS if mark in evidence.first_examples] or [notation.decimal]
    is_formatted = evidence.currencies or evidence.filter_patterns("%", "comma")
    if counts["number"] < cell_count or not is_formatted or len(marks) > 1 or len(evidence.currencies) > 1:
        return None
    return "number", _build_number_notation(evidence, notation, marks[0])


def _build_number_notation(evidence: ColumnEvidence, notation: Notation, mark: DecimalMark) -> Notation:
    grouped = bool(evidence.filter_patterns("grouped", f"{THOUSANDS_SEPARATORS[mark]}?"))
    unit = min(evidence.currencies, default="%" if "%" in evidence.first_examples else "")
    unit_first = "currency first" in evidence.first_examples
    return replace(notation, decimal=mark, grouped=grouped, unit=unit, unit_first=unit_first)


def _build_date_notation(evidence: ColumnEvidence, notation: Notation, order: DateOrder | None) -> Notation:
    return replace(notation, date_order=order, months=evidence.filter_patterns("date", "day") == ["date"])


def _has_long_codes(evidence: ColumnEvidence) -> bool:
    """Check for a few distinct integers that are all too large for float64 to tell apart."""
    is_long = all(MAX_EXACT_INTEGER <= abs(number) < math.inf for number in evidence.numbers)
    has_few_values = 0 < len(evidence.numbers) < MAX_DISTINCT_VALUES
    return is_long and has_few_values and not evidence.filter_patterns(*_DECIMAL_PATTERNS)


def _find_zone(evidence: ColumnEvidence) -> str | None:
    """Return the time zone of a column in which every date has one, or else None."""
    zones = {get_zone(type_) for type_ in evidence.declared_types if not is_string_type(type_)}
    if None in zones or None in evidence.offset_minutes or not (zones or evidence.offset_minutes):
        return None
    offsets = [offset for offset in evidence.offset_minutes if offset is not None]
    return min(filter(None, zones), default=None) or choose_zone(offsets) or "UTC"


def _is_measurement(evidence: ColumnEvidence, kind: str) -> bool:
    """Check that the cells of `kind` are not look-alike codes, such as the season 2011-12 beside 2012-13."""
    if kind == "number":
        return len(evidence.numbers) == MAX_DISTINCT_VALUES
    return "day" in evidence.first_examples or not any(letter.isdigit() for word in evidence.words for letter in word)


def _infer_label_type(name: str, evidence: ColumnEvidence) -> pa.DataType:
    """Return the labels' type. Text is cast only to a type in which every label round-trips."""
    declared = set(evidence.declared_types)
    if any(get_declared_kind(type_) != "number" and type_ != pa.bool_() for type_ in declared):
        return TEXT_DICTIONARY_TYPE
    if len(declared) == 1 and not evidence.labels:
        return declared.pop()
    if pa.bool_() in declared:
        if others := sorted(label for label in evidence.labels if label.lower() not in ("true", "false", "0", "1")):
            file = evidence.declared_types[pa.bool_()]
            raise InputError(f"{name!r} is true and false in {file}, but {others[0]!r} in another part. Convert one.")
        return pa.bool_()
    for type_, accepts in zip(LABEL_TYPES, (pa.types.is_integer, pa.types.is_boolean, _is_numeric_type), strict=True):
        if type_ not in evidence.lossy_label_types and all(map(accepts, declared)):
            return type_
    return TEXT_DICTIONARY_TYPE


def _is_numeric_type(type_: pa.DataType) -> bool:
    return get_declared_kind(type_) == "number"
