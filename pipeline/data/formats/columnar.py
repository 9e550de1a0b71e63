"""Read formats that declare their column types: Parquet, Feather and scikit-learn's bundled tables."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.dataset.source import BATCH_ROWS
from fuzzy_core.parsing.text import is_string_type, normalize_text
from pipeline.data.columns import DeclaredColumns, check_unique_names
from pipeline.data.storage import SMALL_FILE_BYTES, MemoryFile, SourceFile

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData, FileMetaData, ParquetFile


_SUPPORTED_TYPE_CHECKS = (is_string_type, pa.types.is_primitive, pa.types.is_decimal, pa.types.is_null)

# (file, column indices, start row, stop row) -> batches
BatchReader = Callable[[SourceFile, list[int], int, int], Iterator[pa.RecordBatch]]

MAX_BATCH_CELLS = 4 << 20
MAX_BATCH_BYTES = 64 << 20
LONG_TEXT_BYTES = 256
MAX_UNPROBED_BYTES = 1 << 20  # A column that cannot decode to more needs no dictionary, however long its strings.


@dataclass(frozen=True)
class ColumnarLayout:
    file: SourceFile
    reader: BatchReader
    column_indices: Mapping[str, int]
    types: Mapping[str, pa.DataType]
    rows: int
    high_cardinality_columns: frozenset[str] = frozenset()
    declared: DeclaredColumns = field(default_factory=DeclaredColumns)
    literal_columns: frozenset[str] = frozenset()
    delimiter: None = None

    @property
    def names(self) -> list[str]:
        return list(self.types)

    def read_tables(self, start: Fraction, stop: Fraction, names: Sequence[str]) -> Iterator[pa.Table]:
        indices = [self.column_indices[name] for name in names] or [min(self.column_indices.values())]
        for batch in self.reader(self.file, indices, int(self.rows * start), int(self.rows * stop)):
            yield pa.Table.from_batches([batch.select(range(len(names))).rename_columns(names)])


def build_columnar_layout(
    file: SourceFile, reader: BatchReader, schema: pa.Schema, rows: int, warnings: list[str]
) -> ColumnarLayout:
    names = [normalize_text(name) for name in schema.names]
    check_unique_names(names, file.name)
    indices, types = {}, {}
    for index, (name, type_) in enumerate(zip(names, schema.types, strict=True)):
        values = type_.value_type if pa.types.is_dictionary(type_) else type_
        if not any(check(values) for check in _SUPPORTED_TYPE_CHECKS) or pa.types.is_interval(values):
            warnings.append(f"Left out {name!r}: {values} is not a number, a date or text.")
        elif name and not name.startswith("__index_level_"):
            indices[name] = index
            types[name] = type_
    return ColumnarLayout(file, reader, indices, types, rows)


def slice_batches(batches: Iterable[pa.RecordBatch], start: int, stop: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if start < min(stop, len(batch)):
            yield batch[max(start, 0) : stop]
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


def read_feather_layout(file: SourceFile, warnings: list[str]) -> ColumnarLayout:
    with file.open() as stream:
        schema = pa.ipc.open_file(stream).schema
        narrow = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=[0]))
        offsets = [0, *accumulate(len(narrow.get_batch(index)) for index in range(narrow.num_record_batches))]
    return build_columnar_layout(file, partial(_read_feather_batches, offsets), schema, offsets[-1], warnings)


def _read_feather_batches(
    offsets: list[int], file: SourceFile, indices: list[int], start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    position = {index: rank for rank, index in enumerate(sorted(indices))}
    with file.open() as stream:
        source = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=list(position)))
        first_batch = bisect_right(offsets, start) - 1
        batches = map(source.get_batch, range(first_batch, source.num_record_batches))
        for batch in slice_batches(batches, start - offsets[first_batch], stop - offsets[first_batch]):
            yield batch.select([position[index] for index in indices])


def create_example_file() -> SourceFile:
    """Create an in-memory Parquet file of the breast cancer table (Street, Wolberg and Mangasarian 1993)."""
    from pyarrow import parquet
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    columns = dict(zip(map(str, data.feature_names), data.data.T, strict=True))
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({**columns, "diagnosis": data.target_names[data.target]}), sink)
    content = sink.getvalue().to_pybytes()
    return MemoryFile(None, "", "breast_cancer", len(content), None, content=content)


def read_parquet_layout(file: SourceFile, warnings: list[str]) -> ColumnarLayout:
    with file.open() as stream:
        source = _open_parquet(stream)
        schema = source.schema_arrow
        chunks = _get_text_chunks(source.metadata, set(schema.names))
        encoded = _find_dictionary_columns(stream, source.metadata, chunks)
        reader = partial(_read_parquet_batches, schema.names, encoded)
        layout = build_columnar_layout(file, reader, schema, source.metadata.num_rows, warnings)
    high_cardinality = frozenset(normalize_text(name) for name in chunks if name not in encoded)
    return replace(layout, high_cardinality_columns=high_cardinality)


def read_parquet_schema(file: SourceFile) -> pa.Schema:
    with file.open() as stream:
        return _open_parquet(stream).schema_arrow


def _open_parquet(stream: pa.NativeFile, **options: Any) -> ParquetFile:
    from pyarrow import parquet

    # Spark's INT96 timestamps would be read as nanoseconds, which wrap around outside the years 1677 to 2262.
    return parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us", pre_buffer=False, **options)


def _get_text_chunks(metadata: FileMetaData, flat: set[str]) -> dict[str, ColumnChunkMetaData]:
    """Return the string column chunks of the first row group, by name. `flat` has the top-level names."""
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    return {c.path_in_schema: c for c in chunks if c.physical_type == "BYTE_ARRAY" and c.path_in_schema in flat}


def _find_dictionary_columns(
    stream: pa.NativeFile, metadata: FileMetaData, chunks: dict[str, ColumnChunkMetaData]
) -> set[str]:
    """Return the names of the string columns to read as dictionary arrays."""
    # Parquet stores repeated strings as small codes, so a small chunk implies low cardinality.
    encoded = {name for name, chunk in chunks.items() if chunk.total_uncompressed_size < 3 * chunk.num_values}
    # A dictionary of long strings can outweigh its codes. Reading one row loads the entire dictionary.
    candidates = [
        name
        for name, chunk in chunks.items()
        if name not in encoded
        and chunk.has_dictionary_page
        and (metadata.num_row_groups > 1 or chunk.total_uncompressed_size * chunk.num_values > MAX_UNPROBED_BYTES)
    ]
    if candidates and metadata.row_group(0).num_rows:
        source = _open_parquet(stream, metadata=metadata, read_dictionary=candidates, buffer_size=1 << 16)
        first = next(source.iter_batches(1, [0], candidates, use_threads=False))
        for name in candidates:
            if pa.types.is_dictionary(first[name].type) and len(values := first[name].dictionary):
                chunk = chunks[name]
                is_coded = chunk.total_uncompressed_size < values.nbytes + 4 * chunk.num_values
                if is_coded and pc.max(pc.binary_length(values)).as_py() > LONG_TEXT_BYTES:
                    encoded.add(name)
    return encoded


def _read_parquet_batches(
    stored_names: list[str], encoded: set[str], file: SourceFile, indices: list[int], start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    names = [stored_names[index] for index in indices]
    with file.open() as stream:
        # A buffer keeps memory bounded however large the row groups are.
        buffer_size = 1 << 16 if file.is_local else max((32 << 20) // len(names), 1 << 16)
        read_dictionary = [name for name in names if name in encoded]
        source = _open_parquet(stream, read_dictionary=read_dictionary, buffer_size=buffer_size)
        metadata, use_threads = source.metadata, file.size > SMALL_FILE_BYTES
        for group in range(metadata.num_row_groups):
            rows = metadata.row_group(group).num_rows
            if max(start, 0) < min(stop, rows):
                batches = source.iter_batches(_compute_batch_size(metadata, group, names), [group], names, use_threads)
                yield from (batch.select(names) for batch in slice_batches(batches, start, stop))
            start, stop = start - rows, stop - rows


def _compute_batch_size(metadata: FileMetaData, group: int, names: Sequence[str]) -> int:
    row_group = metadata.row_group(group)
    limit = min(BATCH_ROWS, MAX_BATCH_CELLS // len(names))
    if row_group.total_byte_size * limit <= MAX_BATCH_BYTES * row_group.num_rows:
        return limit
    selected = set(names)
    chunks = map(row_group.column, range(row_group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in selected)
    return max(min(limit, MAX_BATCH_BYTES * row_group.num_rows // max(size, 1)), 1)
