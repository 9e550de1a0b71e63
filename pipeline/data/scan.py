"""A shard's two passes over its rows: collect type evidence, then parse."""

import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby
from typing import IO

import pyarrow as pa

from fuzzy_core.dataset.source import BATCH_ROWS
from fuzzy_core.dataset.type_evidence import ColumnEvidence, TableEvidence, inspect_column, inspect_labels
from fuzzy_core.dataset.type_inference import ColumnParser
from fuzzy_core.errors import InputError
from fuzzy_core.parsing.reader import ARROW_TYPES
from fuzzy_core.parsing.text import has_high_cardinality, is_string_type, to_text_dictionary
from pipeline.data.plan import FileSliceReader, RawBatch, TablePart, merge_small_batches
from pipeline.data.storage import SMALL_FILE_BYTES, map_with_prefetch

SPOOL_MEMORY_BYTES = 64 << 20
MAX_CACHED_PART_BYTES = 4 << 20  # A larger part of local, typed files is read again instead of cached,
MAX_CACHED_FILE_BYTES = SMALL_FILE_BYTES  # except for its small files.

ArrayLoader = Callable[[], pa.Array]


class ArraySpool:
    """Array storage that uses SPOOL_MEMORY_BYTES of memory, and then a temporary file."""

    def __init__(self) -> None:
        self._free_bytes = SPOOL_MEMORY_BYTES
        self._lock = threading.Lock()

    def store_array(self, array: pa.Array) -> ArrayLoader:
        """Store `array`, and return a function that loads it."""
        with self._lock:
            if array.nbytes <= self._free_bytes:
                self._free_bytes -= array.nbytes
                return lambda: array
            batch = pa.record_batch([array], names=["cells"])
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            try:
                start = self._file.seek(0, 2)
                size = self._file.write(sink.getvalue())
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot spool the table's rows in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a directory with more free space, or use Parquet."
                ) from None
            return partial(self._load_array, start, size)

    @cached_property
    def _file(self) -> IO[bytes]:
        """An unnamed file, which is removed even if the process is killed."""
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _load_array(self, start: int, size: int) -> pa.Array:
        with self._lock:
            self._file.seek(start)
            stored = self._file.read(size)
        return pa.ipc.open_stream(stored).read_next_batch().column(0)


@dataclass(frozen=True)
class ScanRequest:
    """The columns to read, with each one's kind, if known, and missing markers. `raw_text_columns` stay unparsed."""

    kinds: Mapping[str, str | None]
    missing_markers: Mapping[str, tuple[str, ...]]
    raw_text_columns: frozenset[str] = frozenset()
    cache_rows: bool = True


@dataclass(frozen=True)
class CachedBatch:
    row_count: int
    columns: Mapping[str, ArrayLoader]


type Chunk = CachedBatch | FileSliceReader


@dataclass
class ScanResult:
    evidence: TableEvidence = field(default_factory=TableEvidence)
    chunks: list[Chunk] = field(default_factory=list)
    spool: ArraySpool = field(default_factory=ArraySpool)


def scan_part(part: TablePart, request: ScanRequest) -> ScanResult:
    result = ScanResult()
    is_large = part.size > MAX_CACHED_PART_BYTES

    def get_scan_key(reader: FileSliceReader) -> tuple[object, ...]:
        file, layout = reader.file_slice.file, reader.layout
        is_reread = is_large and bool(layout.types) and file.is_local and file.size > MAX_CACHED_FILE_BYTES
        return request.cache_rows and is_reread, reader.names, layout.types, layout.high_cardinality_columns

    for (is_reread, *_), readers in groupby(part.open_slices(), get_scan_key):
        if is_reread:
            result.chunks += (reread := list(readers))
            _scan_file_slices(iter(reread), replace(request, cache_rows=False), result)
        else:
            _scan_file_slices(readers, request, result)
    return result


def get_scan_evidence(scan: ScanResult) -> TableEvidence:
    return scan.evidence


def collect_part_evidence(part: TablePart, request: ScanRequest) -> TableEvidence:
    return scan_part(part, request).evidence


def _scan_file_slices(readers: Iterator[FileSliceReader], request: ScanRequest, result: ScanResult) -> None:
    """Scan consecutive files that declare the same columns."""
    reader = next(readers)
    file, kinds = reader.file_slice.file, request.kinds
    types = reader.get_declared_types(list(kinds))
    declared = {name: ColumnEvidence() for name in types}
    for name, type_ in types.items():
        declared[name].is_high_cardinality = name in reader.layout.high_cardinality_columns
        declared[name].untyped_text = bool(type_ and is_string_type(type_) and kinds[name] is None)
        if type_ and pa.types.is_dictionary(type_):
            declared[name].is_ordered = type_.ordered
            types[name] = type_ = type_.value_type
        if type_ not in (None, pa.null()):
            declared[name].declared_types[type_] = file.name
    result.evidence.merge(TableEvidence(columns=declared, file_by_column=dict.fromkeys(reader.names, file.name)))
    unresolved = {name for name, type_ in types.items() if _needs_evidence(type_, kinds[name])}

    def inspect_cells(name: str, column: pa.Array) -> tuple[pa.Array, ColumnEvidence]:
        missing = request.missing_markers.get(name, ())
        if name not in unresolved:
            should_encode = is_string_type(column.type) and not has_high_cardinality(column)
            return to_text_dictionary(column, missing) if should_encode else column, ColumnEvidence()
        if kinds[name] == "label":
            return (encoded := to_text_dictionary(column, missing)), inspect_labels(encoded)
        return inspect_column(column.cast(pa.string()), file.name, missing, name in request.raw_text_columns)

    def inspect_batch(batch: RawBatch) -> tuple[Counter[str], dict[str, tuple[pa.Array, ColumnEvidence]]]:
        inspected = {name: inspect_cells(name, column) for name, column in batch.columns.items()}
        for _, evidence in inspected.values():
            evidence.first_examples = {key: batch.locate_cell(cell) for key, cell in evidence.first_examples.items()}
        return batch.rows_by_file, inspected

    names = [name for name in kinds if request.cache_rows or name in unresolved]
    batches = merge_small_batches(batch for each in chain([reader], readers) for batch in each.read_batches(names))
    for rows_by_file, inspected in map_with_prefetch(inspect_batch, batches) if names else ():
        result.evidence.merge(TableEvidence(rows_by_file, {name: inspected[name][1] for name in names}))
        if request.cache_rows:
            loaders = {name: result.spool.store_array(inspected[name][0]) for name in names}
            result.chunks.append(CachedBatch(rows_by_file.total(), loaders))


def _needs_evidence(declared: pa.DataType | None, kind: str | None) -> bool:
    if declared is None:
        return kind not in ("category", "text")
    return is_string_type(declared) and kind in ARROW_TYPES


def split_into_batches(row_count: int, columns: Mapping[str, pa.Array]) -> Iterator[pa.RecordBatch]:
    """Split `columns` into batches of at most BATCH_ROWS rows, which keep their length even with no column."""
    batch = pa.record_batch(dict(columns)) if columns else pa.record_batch({"": pa.nulls(row_count)}).select([])
    return (batch.slice(start, min(BATCH_ROWS, row_count - start)) for start in range(0, row_count, BATCH_ROWS))


class FileSource:
    """One shard's typed rows. `raw_names` maps its column names to the table's; a column with no parser is null."""

    def __init__(self, scan: ScanResult, parsers: Mapping[str, ColumnParser], raw_names: Mapping[str, str]) -> None:
        self._parsers = parsers
        self._raw_names = raw_names
        convert_chunk = partial(self._convert_cached_chunk, spool=scan.spool)
        self._chunks = list(map_with_prefetch(convert_chunk, scan.chunks))
        self.schema = pa.schema(
            parsers[raw_name].to_field(name) if raw_name in parsers else pa.field(name, pa.null())
            for name, raw_name in raw_names.items()
        )

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        raw_names = {name: self._raw_names[name] for name in names}
        for row_count, columns in self._read_columns([raw for raw in raw_names.values() if raw in self._parsers]):
            nulls = pa.nulls(row_count)
            yield from split_into_batches(row_count, {name: columns.get(raw, nulls) for name, raw in raw_names.items()})

    def _read_columns(self, names: Sequence[str]) -> Iterable[tuple[int, dict[str, pa.Array]]]:
        for chunk in self._chunks:
            if isinstance(chunk, CachedBatch):
                yield chunk.row_count, {name: chunk.columns[name]() for name in names}
            else:
                for batch in chunk.read_batches(names):
                    yield batch.row_count, convert_columns(batch.columns, self._parsers)

    def _convert_cached_chunk(self, chunk: Chunk, spool: ArraySpool) -> Chunk:
        """Convert a cached batch to the inferred types. Columns that do not change are not stored again."""
        if isinstance(chunk, FileSliceReader):
            return chunk
        columns = dict(chunk.columns)
        for name, load_array in chunk.columns.items():
            original = load_array()
            converted = self._parsers[name].convert_column(original)
            if converted is not original and converted != original:
                columns[name] = spool.store_array(converted)
        return CachedBatch(chunk.row_count, columns)


def convert_columns(columns: Mapping[str, pa.Array], parsers: Mapping[str, ColumnParser]) -> dict[str, pa.Array]:
    return {name: parsers[name].convert_column(column) for name, column in columns.items()}
