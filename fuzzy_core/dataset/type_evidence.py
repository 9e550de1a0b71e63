"""Collect evidence of a column's type from its cells. Evidence is mergeable, so it does not depend on sharding."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.errors import MAX_CLASSES
from fuzzy_core.parsing.dates import MONTH_NUMBERS, TIMESTAMP_TYPE, DateParser, parse_times
from fuzzy_core.parsing.numbers import AMBIGUOUS_NUMBER_PATTERN, NumberParser
from fuzzy_core.parsing.reader import DirectCast, try_cast, try_direct_cast
from fuzzy_core.parsing.text import (
    PLACEHOLDER_PATTERN,
    PROBE_SIZE,
    has_high_cardinality,
    keep_where,
    match_regex,
    to_text_dictionary,
)

MAX_DISTINCT_VALUES = 11  # Distinct values are counted up to here.
CELL_KINDS = ("word", "date", "time", "number")

_POSSIBLE_VALUE_PATTERN = rf"(?i)^([^a-z]|inf|({'|'.join(MONTH_NUMBERS)})\W+\d)"
LABEL_TYPES = (pa.int64(), pa.bool_(), pa.float64())


class CellExample(NamedTuple):
    file: str
    row: int
    text: str

    def __str__(self) -> str:
        return f"{self.text[:60]!r} in row {self.row + 1} below the header of {self.file}"


@dataclass
class ColumnEvidence:
    """Mergeable observations about one column.

    `kind_counts` counts the cells of each of `CELL_KINDS`. `first_examples` has the first cell of each kind, and of
    each of these patterns:

    ".", ","      a number that only this decimal mark explains
    ".?", ",?"    a number such as 1.234, whose mark could separate thousands
    "dmy", "mdy"  a date that only this order explains
    "order?"      a date that either order explains, differently
    "grouped"     a number with several marks
    "day"         a date that is more than a month
    "comma", "padded", "short year", "%", "currency first", and each currency sign
    """

    kind_counts: Counter[str] = field(default_factory=Counter)
    first_examples: dict[str, CellExample] = field(default_factory=dict)
    numbers: set[float] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    currencies: set[str] = field(default_factory=set)
    offset_minutes: set[int | None] = field(default_factory=set)  # UTC offsets; None for a date without one.
    assumed_formats: set[str] = field(default_factory=set)  # Used to parse text early: "number", ".", "," or "date".
    declared_types: dict[pa.DataType, str] = field(default_factory=dict)  # Each stored type, with its first file.
    labels: set[str] = field(default_factory=set)
    lossy_label_types: set[pa.DataType] = field(default_factory=set)  # Types in which a label does not round-trip.
    is_high_cardinality: bool = False  # Such text is not dictionary-encoded.
    is_ordered: bool = False  # Whether the categories are stored in ascending order.
    untyped_text: bool = False  # Stored as text, and not declared categorical by the file or a setting.

    def filter_patterns(self, *patterns: str) -> list[str]:
        """Return those of `patterns` that at least one cell matches."""
        return [pattern for pattern in patterns if pattern in self.first_examples]

    def get_invalid_cell(self, kind: str) -> CellExample:
        """Return an example of a cell that is not of `kind`."""
        return next(self.first_examples[other] for other in CELL_KINDS if other != kind and self.kind_counts[other])

    def merge(self, later: ColumnEvidence, rows_before: Counter[str]) -> None:
        """Add the evidence of `later` rows, which follow `rows_before[file]` rows in each file."""
        self.kind_counts += later.kind_counts
        for pattern, cell in later.first_examples.items():
            self.first_examples.setdefault(pattern, cell._replace(row=cell.row + rows_before[cell.file]))
        self.numbers = _truncate_set(MAX_DISTINCT_VALUES, self.numbers | later.numbers)
        self.words = _truncate_set(MAX_DISTINCT_VALUES, self.words | later.words)
        self.currencies |= later.currencies
        self.offset_minutes |= later.offset_minutes
        self.is_high_cardinality |= later.is_high_cardinality
        self.is_ordered |= later.is_ordered
        self.untyped_text |= later.untyped_text
        self.assumed_formats |= later.assumed_formats
        self.declared_types = later.declared_types | self.declared_types
        self.labels = _truncate_set(MAX_CLASSES, self.labels | later.labels)
        self.lossy_label_types |= later.lossy_label_types


@dataclass
class TableEvidence:
    """The evidence from a consecutive run of rows."""

    rows_by_file: Counter[str] = field(default_factory=Counter)
    columns: dict[str, ColumnEvidence] = field(default_factory=dict)
    file_by_column: dict[str, str] = field(default_factory=dict)

    def merge(self, later: TableEvidence) -> None:
        for name, evidence in later.columns.items():
            self.columns.setdefault(name, ColumnEvidence()).merge(evidence, self.rows_by_file)
        self.rows_by_file += later.rows_by_file
        self.file_by_column = later.file_by_column | self.file_by_column


def _truncate_set(max_size: int, values: set[Any]) -> set[Any]:
    return set(sorted(values)[:max_size])


def inspect_column(
    text: pa.Array, file: str, missing_markers: Sequence[str], keep_text: bool
) -> tuple[pa.Array, ColumnEvidence]:
    """Return the cells and their evidence. Text is parsed if Arrow can cast it directly, unless `keep_text`."""
    if not keep_text and (direct_cast := try_direct_cast(text, missing_markers)):
        return direct_cast.values, _collect_parsed_evidence(direct_cast, file)
    if has_high_cardinality(text):
        evidence = collect_text_evidence(to_text_dictionary(text[:PROBE_SIZE], missing_markers), file)
        # The column is categorical whatever the remaining cells hold.
        if len(evidence.words) == MAX_DISTINCT_VALUES and set(evidence.kind_counts) == {"word"}:
            evidence.kind_counts["word"], evidence.is_high_cardinality = len(text) - text.null_count, True
            return text, evidence
    encoded = to_text_dictionary(text, missing_markers)
    return encoded, collect_text_evidence(encoded, file)


def inspect_labels(encoded: pa.DictionaryArray) -> ColumnEvidence:
    """Collect the labels, and the types in which they would not round-trip to the same text."""
    words = encoded.dictionary
    casts = {type_: try_cast(words, type_) for type_ in LABEL_TYPES}
    lossy_types = {type_ for type_, values in casts.items() if values is None or values.cast(pa.string()) != words}
    return ColumnEvidence(labels=set(words[:MAX_CLASSES].to_pylist()), lossy_label_types=lossy_types)


def _collect_parsed_evidence(direct_cast: DirectCast, file: str) -> ColumnEvidence:
    text, values, mark = direct_cast
    evidence = ColumnEvidence()

    def record_example(pattern: str, predicate: Callable[[pa.Array], pa.Array]) -> bool:
        for cells in (text[:PROBE_SIZE], text):
            if (row := pc.index(predicate(cells), True).as_py()) >= 0:
                evidence.first_examples[pattern] = CellExample(file, row, text[row].as_py())
                return True
        return False

    kind = "date" if values.type == TIMESTAMP_TYPE else "number"
    if not record_example(kind, pc.is_valid):
        return evidence
    evidence.assumed_formats.add(kind)
    evidence.kind_counts[kind] = len(values) - values.null_count
    if kind == "date":
        evidence.first_examples["day"] = evidence.first_examples[kind]
        evidence.offset_minutes.add(None)
        return evidence
    evidence.kind_counts[kind] -= pc.is_nan(values).true_count
    evidence.numbers = _sample_distinct_numbers(values[:PROBE_SIZE])
    if len(evidence.numbers) < MAX_DISTINCT_VALUES:
        evidence.numbers = _sample_distinct_numbers(values)
    if mark:
        evidence.assumed_formats.add(mark)
        if not record_example(mark, partial(_has_unambiguous_mark, mark=mark)):
            record_example(f"{mark}?", lambda cells: pc.match_substring(cells, mark))
    else:
        record_example("padded", _is_zero_padded)
    return evidence


def _has_unambiguous_mark(text: pa.Array, mark: str) -> pa.Array:
    return pc.and_not(pc.match_substring(text, mark), match_regex(text, AMBIGUOUS_NUMBER_PATTERN))


def _is_zero_padded(text: pa.Array) -> pa.Array:
    starts_with_zero = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
    return pc.and_(starts_with_zero, pc.ascii_is_decimal(text)) if starts_with_zero.true_count else starts_with_zero


def _sample_distinct_numbers(values: pa.Array) -> set[float]:
    distinct = pc.unique(values)
    return set(distinct.filter(pc.invert(pc.is_nan(distinct)))[:MAX_DISTINCT_VALUES].to_pylist())


def collect_text_evidence(encoded: pa.DictionaryArray, file: str) -> ColumnEvidence:
    """Classify the cells of `encoded`, whose dictionary must have no unused entries."""
    words = encoded.dictionary
    evidence = ColumnEvidence()
    masks = {"word": ~np.asarray(match_regex(words, PLACEHOLDER_PATTERN))}
    if match_regex(words, _POSSIBLE_VALUE_PATTERN).true_count:
        masks |= _match_number_patterns(words, evidence) | _match_date_patterns(words, evidence)
        has_colon = match_regex(words, ":")
        masks["time"] = np.asarray(parse_times(words).is_valid() if has_colon.true_count else has_colon)
        masks["word"] &= ~(masks["number"] | masks["date"] | masks["time"])
    evidence.words = set(words.filter(masks["word"])[:MAX_DISTINCT_VALUES].to_pylist())
    codes = np.asarray(encoded.indices.fill_null(len(words)))
    for pattern, mask in masks.items():
        if mask.any():
            cells = np.append(mask, False)[codes]
            row = int(cells.argmax())
            evidence.first_examples[pattern] = CellExample(file, row, encoded[row].as_py())
            if pattern in CELL_KINDS:
                evidence.kind_counts[pattern] = int(cells.sum())
    return evidence


def _match_number_patterns(words: pa.Array, evidence: ColumnEvidence) -> dict[str, np.ndarray]:
    numbers = NumberParser(words)
    point, comma = numbers.parse_values("."), numbers.parse_values(",")
    by_point, by_comma = np.asarray(point.is_valid()), np.asarray(comma.is_valid())
    evidence.numbers = _sample_distinct_numbers(pc.coalesce(point, comma))
    masks = {".": by_point & ~by_comma, ",": by_comma & ~by_point, "number": by_point | by_comma}
    for mark in ".,":
        masks[f"{mark}?"] = by_point & by_comma & np.asarray(match_regex(numbers.digits, f"[{mark}]"))
    masks["grouped"] = masks["number"] & np.asarray(match_regex(numbers.digits, "[.,].*[.,]"))
    masks["comma"] = masks["number"] & np.asarray(pc.match_substring(words, ","))
    masks["%"] = masks["number"] & np.asarray(numbers.is_percent)
    masks["currency first"] = masks["number"] & np.asarray(numbers.is_currency_first)
    masks["padded"] = np.asarray(_is_zero_padded(words))
    currencies = keep_where(numbers.currencies, pa.array(masks["number"]))
    evidence.currencies = set(pc.unique(currencies).to_pylist()) - {"", None}
    return masks | {pattern: np.asarray(match_regex(currencies, f"^[{pattern}]+$")) for pattern in evidence.currencies}


def _match_date_patterns(words: pa.Array, evidence: ColumnEvidence) -> dict[str, np.ndarray]:
    if not match_regex(words, r"^\w+\W+\w+\W+\d|^\w+[-/, ]+\w+$|^\w+\. \d").true_count:
        return {"date": np.zeros(len(words), bool)}
    dates = DateParser(words)
    day_first, month_first = dates.parse_values("dmy"), dates.parse_values("mdy")
    by_day, by_month = np.asarray(day_first.is_valid()), np.asarray(month_first.is_valid())
    evidence.offset_minutes = set(np.unique(dates.offset_minutes[(by_day | by_month) & dates.has_offset]).tolist())
    if ((by_day | by_month) & ~dates.has_offset).any():
        evidence.offset_minutes.add(None)
    return {
        "date": by_day | by_month,
        "day": (by_day | by_month) & ~dates.is_month,
        "dmy": by_day & ~by_month,
        "mdy": by_month & ~by_day,
        "order?": np.asarray(pc.not_equal(day_first, month_first).fill_null(False)),
        "short year": dates.has_short_year & (by_day | by_month),
    }
