"""Detect and parse the numbers, dates and times that a frame or a typed file stores as text."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.dataset.categorical_profile import count_by_class, count_values
from fuzzy_core.dataset.columns import arrow_to_numpy, infer_column_kind, numpy_to_arrow, to_float_array
from fuzzy_core.dataset.messages import ErrorHints, WarningMessage, format_quoted_list
from fuzzy_core.dataset.source import FilteredSource, Rows, Source
from fuzzy_core.dataset.statistical_tests import compute_smoothness_p_value
from fuzzy_core.dataset.type_evidence import ColumnEvidence, collect_text_evidence
from fuzzy_core.dataset.type_inference import infer_stored_text_type
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS, Notation
from fuzzy_core.parsing.reader import ARROW_TYPES, parse_with_notation
from fuzzy_core.parsing.text import match_regex, to_text_dictionary
from fuzzy_core.shards import Shards

NUMBER_PATTERN = r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?"  # A leading zero marks a code.
NUMBER_OR_MISSING_PATTERN = rf"^\s*({NUMBER_PATTERN}|{'|'.join(map(re.escape, DEFAULT_MISSING_MARKERS))})?\s*$"
MIN_NUMERIC_STRING_VALUES = 6
MIN_CODE_DIGITS = 4  # Integers that all have one length, of at least this many digits, are codes such as postcodes.
MAX_SMOOTHNESS_GROUPS = 24
MAX_SMOOTHNESS_P_VALUE = 0.01

# Every date, time and formatted amount matches this pattern. It rejects most other text cheaply.
CANDIDATE_PATTERN = r"\d[-/:, ]\w|\d\.\d+\.\d|\pL[-/., ]+\d{2}|\d ?[%\p{Sc}]|\p{Sc} ?-?\d"

ColumnConverter = Callable[[pa.Array, pa.Field], pa.Array]


@dataclass(frozen=True)
class _ParsedSource:
    """A source whose text columns named in `fields` are converted to those fields' types."""

    source: Source
    fields: Mapping[str, pa.Field]
    convert: ColumnConverter

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.fields.get(stored.name, stored) for stored in self.source.schema)

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in self.source.iter_batches(names):
            for index, name in enumerate(names):
                if (field := self.fields.get(name)) is not None:
                    batch = batch.set_column(index, field, self.convert(batch.column(index), field))
            yield batch


def parse_text_columns(
    rows: Shards[Rows], sample: Shards[Rows], schema: pa.Schema, names: Sequence[str], hints: ErrorHints
) -> tuple[Shards[Rows], Shards[Rows], dict[str, pa.Field], list[WarningMessage]]:
    """Parse those of the text columns `names` that are not categorical. Return rows, sample, new fields, warnings."""
    warnings = []
    if fields := infer_text_fields(rows, sample, schema, names):
        rows, sample = (shards.derive(_parse_rows, fields, _convert_formatted_text) for shards in (rows, sample))
        text = f"Read as dates, times or amounts, though stored as text: {format_quoted_list(list(fields))}."
        warnings.append(WarningMessage.from_text("parsed_text", text, columns=list(fields)))
    if numeric_names := _find_numeric_string_columns(rows, sample, [name for name in names if name not in fields]):
        numeric = {name: schema.field(name).with_type(pa.float64()) for name in numeric_names}
        rows, sample = (shards.derive(_parse_rows, numeric, _convert_numeric_strings) for shards in (rows, sample))
        fields = fields | numeric
        text = (
            "Read as numbers, though stored as text, since their order says something: "
            f"{format_quoted_list(numeric_names)}. To keep one as categories, {hints.make_categorical}."
        )
        warnings.append(WarningMessage.from_text("spelled_numbers", text, columns=numeric_names))
    return rows, sample, fields, warnings


def infer_text_fields(
    rows: Shards[Rows], sample: Shards[Rows], schema: pa.Schema, names: Sequence[str]
) -> dict[str, pa.Field]:
    """Return a typed field for each of the text columns `names` that holds dates, times or amounts."""
    matching = set().union(*sample.map(_find_candidates, names)) if names else set()
    candidates = [
        name
        for name, evidence in _collect_evidence(sample, [name for name in names if name in matching]).items()
        if 2 * max(evidence.kind_counts[kind] for kind in ARROW_TYPES) > evidence.kind_counts.total()
    ]
    fields = {}
    for name, evidence in _collect_evidence(rows, candidates).items():
        if inferred := infer_stored_text_type(name, evidence, Notation.from_field(schema.field(name))):
            fields[name] = pa.field(name, ARROW_TYPES[inferred[0]], metadata=inferred[1].to_metadata())
    return fields


def _parse_rows(rows: Rows, fields: Mapping[str, pa.Field], convert: ColumnConverter) -> Rows:
    def wrap_source(source: Source) -> Source:
        if isinstance(source, FilteredSource):  # Filters stay outermost, where `_remove_filters` expects them.
            return FilteredSource(wrap_source(source.source), source.mask)
        return _ParsedSource(source, fields, convert)

    return replace(rows, source=wrap_source(rows.source))


def _remove_filters(source: Source) -> Source:
    """Return all rows of `source`, because a fold's model must also be able to parse the held-out rows."""
    return _remove_filters(source.source) if isinstance(source, FilteredSource) else source


def _convert_formatted_text(cells: pa.Array, field: pa.Field) -> pa.Array:
    notation = Notation.from_field(field)
    encoded = to_text_dictionary(cells, notation.missing)
    return parse_with_notation(encoded.dictionary, infer_column_kind(field), notation).take(encoded.indices)


def _convert_numeric_strings(cells: pa.Array, field: pa.Field) -> pa.Array:
    return numpy_to_arrow(_parse_numeric_strings(cells))


def _find_candidates(rows: Rows, names: Sequence[str]) -> set[str]:
    return {
        name
        for batch in rows.source.iter_batches(names)
        for name, cells in zip(names, batch.columns, strict=True)
        if match_regex(cells.dictionary if pa.types.is_dictionary(cells.type) else cells, CANDIDATE_PATTERN).true_count
    }


def _collect_evidence(shards: Shards[Rows], names: Sequence[str]) -> dict[str, ColumnEvidence]:
    merged = {name: ColumnEvidence() for name in names}
    for shard_evidence in shards.map(_collect_shard_evidence, names) if names else ():
        for name, evidence in shard_evidence.items():
            merged[name].merge(evidence, Counter())
    return merged


def _collect_shard_evidence(rows: Rows, names: Sequence[str]) -> dict[str, ColumnEvidence]:
    source = _remove_filters(rows.source)
    merged = {name: ColumnEvidence() for name in names}
    for batch in source.iter_batches(names):
        for name, cells in zip(names, batch.columns, strict=True):
            encoded = to_text_dictionary(cells, Notation.from_field(source.schema.field(name)).missing)
            used = pc.dictionary_encode(encoded.indices)  # Drops the dictionary entries that no cell refers to.
            encoded = pa.DictionaryArray.from_arrays(used.indices, encoded.dictionary.take(used.dictionary))
            merged[name].merge(collect_text_evidence(encoded, file=""), Counter())
    return merged


def _find_numeric_string_columns(rows: Shards[Rows], sample: Shards[Rows], names: Sequence[str]) -> list[str]:
    """Return the text columns that hold only numbers, where adjacent numbers have similar class distributions."""
    value_counts = count_values(sample, _filter_parsable_columns(rows, _filter_parsable_columns(sample, names)))
    values = {name: each.values for name, each in value_counts.items() if len(each.values) >= MIN_NUMERIC_STRING_VALUES}
    counts = count_by_class(sample, values)
    return [name for name in values if _is_order_informative(_parse_numeric_strings(values[name]), counts[name][:-1])]


def _filter_parsable_columns(shards: Shards[Rows], names: Sequence[str]) -> list[str]:
    unparsable = set().union(*shards.map(_find_unparsable_columns, names)) if names else set()
    return [name for name in names if name not in unparsable]


def _find_unparsable_columns(rows: Rows, names: Sequence[str]) -> set[str]:
    """Return the columns with a cell that is neither a number nor missing."""
    unparsable = set()
    for batch in _remove_filters(rows.source).iter_batches(names):
        for name, cells in zip(names, batch.columns, strict=True):
            if name not in unparsable and _has_non_numeric_text(cells):
                unparsable.add(name)
    return unparsable


def _has_non_numeric_text(cells: pa.Array) -> bool:
    first = cells[0].as_py() if len(cells) else None
    if first and first[0].isalpha() and first.strip() not in DEFAULT_MISSING_MARKERS:
        return True  # The common case, which avoids compiling the pattern.
    encoded = pc.dictionary_encode(cells)
    matches = arrow_to_numpy(pc.match_substring_regex(encoded.dictionary, NUMBER_OR_MISSING_PATTERN).cast(pa.int8()), 1)
    return not np.append(matches, 1)[arrow_to_numpy(encoded.indices, len(matches))].all()


def _parse_numeric_strings(cells: pa.Array) -> np.ndarray:
    """Return float64 values, with NaN for a missing cell. A dictionary may have unused, non-numeric entries."""
    encoded = pc.dictionary_encode(cells)
    numbers = pc.struct_field(pc.extract_regex(encoded.dictionary, rf"^\s*(?P<number>{NUMBER_PATTERN})\s*$"), 0)
    return np.append(to_float_array(numbers), np.nan)[arrow_to_numpy(encoded.indices, len(numbers))]


def _is_order_informative(numbers: np.ndarray, counts: np.ndarray) -> bool:
    """Test whether `counts`, of shape (numbers, classes), vary smoothly with `numbers`."""
    is_valid = ~np.isnan(numbers)
    values, indices = np.unique(numbers[is_valid], return_inverse=True)
    if len(values) < MIN_NUMERIC_STRING_VALUES or _are_fixed_width_codes(values):
        return False
    row_counts = np.bincount(indices, counts[is_valid].sum(axis=1))
    groups = ((np.cumsum(row_counts) - row_counts / 2) / row_counts.sum() * MAX_SMOOTHNESS_GROUPS).astype(int)
    grouped = np.zeros((MAX_SMOOTHNESS_GROUPS, counts.shape[1]), np.int64)
    np.add.at(grouped, groups[indices], counts[is_valid])
    return compute_smoothness_p_value(grouped[grouped.any(axis=1)]) <= MAX_SMOOTHNESS_P_VALUE


def _are_fixed_width_codes(values: np.ndarray) -> bool:
    digits = {len(f"{end:.0f}") for end in (values[0], values[-1])}
    return not (values % 1).any() and values[0] > 0 and len(digits) == 1 and min(digits) >= MIN_CODE_DIGITS
