"""Read Delta tables. `deltalake` replays the log on the driver, and shards read the live Parquet files.

The row order is therefore fixed, and storage access uses the same credentials and retries as other formats.
"""

import hashlib
import json
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.text import normalize_text
from pipeline.data.formats.columnar import (
    ColumnarLayout,
    build_columnar_layout,
    read_parquet_layout,
    read_parquet_schema,
)
from pipeline.data.storage import SourceFile, map_with_prefetch

if TYPE_CHECKING:
    from deltalake import DeltaTable

DELTA_LOG_DIRECTORY = "_delta_log"
# The protocol forbids reading a table that has any other. Variant columns are nested, and so are left out.
SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNanos", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview"),
    *("variantType", "variantType-preview", "variantShredding", "variantShredding-preview"),
}
_ABSOLUTE_URI = re.compile(r"(?:(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]*):)?(?://(?P<authority>[^/]*))?(?P<path>/.*)")


@dataclass(frozen=True)
class DeltaSchema:
    """The current columns, and the key of each in the data files: a name, or a Parquet field ID if `by_id`."""

    columns: pa.Schema
    physical_names: Mapping[str, str]
    by_id: bool

    def get_field_key(self, stored: pa.Field) -> str:
        return (stored.metadata or {}).get(b"PARQUET:field_id", b"").decode() if self.by_id else stored.name.lower()


@dataclass(frozen=True, kw_only=True)
class DeltaFile(SourceFile):
    """A data file of a Delta table. `live_mask` is false for each row that a deletion vector removes."""

    schema: DeltaSchema = field(repr=False)
    partition_values: Mapping[str, Any]
    live_mask: pa.BooleanArray | None = field(repr=False)

    @property
    def identity(self) -> tuple[object, ...]:
        live = self.live_mask and hashlib.sha256(self.live_mask.to_numpy(zero_copy_only=False).tobytes()).hexdigest()
        types = list(map(str, self.schema.columns.types))
        return self.size, self.partition_values, self.schema.physical_names, types, live


def list_delta_files(filesystem: fs.FileSystem, root: str, name: str, infos: list[fs.FileInfo]) -> list[SourceFile]:
    """List the files of the table's latest version, oldest first. `infos` is the recursive listing of `root`."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    files_by_path = {info.path.removeprefix(f"{root}/"): info for info in infos if info.is_file}
    try:
        with _open_local_log(filesystem, root, files_by_path) as local_root:
            table = DeltaTable(local_root)
            if unknown := set(table.protocol().reader_features or ()) - SUPPORTED_READER_FEATURES:
                raise DeltaError(f"it needs the feature {min(unknown)}")
            schema = _read_delta_schema(table)
            actions = pa.table(table.get_add_actions())
            live = {_resolve_path(uri, root, local_root): mask for uri, mask in _read_deletion_vectors(table).items()}
    except (DeltaError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot read the Delta table {name}: {cause}. Export it as Parquet first.") from None
    if not len(actions):
        raise InputError(f"The Delta table {name} holds no rows.")
    files: list[SourceFile] = []
    needed = actions.select([key for key in ("path", "modification_time", "partition") if key in actions.column_names])
    for action in needed.sort_by([("modification_time", "ascending"), ("path", "ascending")]).to_pylist():
        path = _resolve_path(action["path"], root)
        if path not in files_by_path:
            raise InputError(
                f"The Delta table {name} needs {path}, which is not in its directory. Copy the whole table."
            )
        info = files_by_path[path]
        args = (filesystem, info.path, f"{name}/{path}", info.size, info.mtime_ns)
        mask = live.pop(path, None)
        files.append(DeltaFile(*args, schema=schema, partition_values=action.get("partition") or {}, live_mask=mask))
    if live:
        raise InputError(f"The Delta table {name} has a deletion vector for {min(live)}, which matches no data file.")
    return files


def _resolve_path(uri: str, *roots: str) -> str:
    """Convert a URI from the log to a path relative to one of `roots`. A URI outside them is returned decoded."""
    if not (match := _ABSOLUTE_URI.fullmatch(uri)):
        return posixpath.normpath(unquote(uri))
    path = Path(posixpath.normpath(unquote(match["path"])))
    if match["scheme"] in (None, "file"):
        candidates = [path, path.parent.resolve() / path.name]
    elif match["scheme"] in ("hdfs", "viewfs"):
        candidates = [path]
    else:  # pyarrow's paths start with the bucket. Azure's authority is container@account.
        candidates = [Path(f"/{(match['authority'] or '').partition('@')[0]}{path}")]
    for candidate, root in product(candidates, roots):
        if candidate.is_relative_to(directory := Path("/", root)):
            return candidate.relative_to(directory).as_posix()
    return unquote(uri)


@contextmanager
def _open_local_log(filesystem: fs.FileSystem, root: str, infos: Mapping[str, fs.FileInfo]) -> Iterator[str]:
    """Yield a local directory with the log since its last checkpoint, and the deletion vectors."""
    if isinstance(filesystem, fs.LocalFileSystem):
        yield root
        return
    checkpoint = 0
    if pointer := infos.get(f"{DELTA_LOG_DIRECTORY}/_last_checkpoint"):
        with filesystem.open_input_stream(pointer.path) as stream:
            checkpoint = json.loads(stream.read())["version"]

    def is_needed(path: str) -> bool:
        if version := re.match(rf"{DELTA_LOG_DIRECTORY}/(\d{{20}})\.", path):
            return int(version[1]) >= checkpoint
        return bool(re.match(rf"{DELTA_LOG_DIRECTORY}/|(.*/)?deletion_vector_", path))

    def copy_file(path: str) -> None:
        target = Path(local_root, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with filesystem.open_input_stream(infos[path].path, compression=None) as stream:
            target.write_bytes(stream.read())

    with tempfile.TemporaryDirectory() as local_root:
        paths = (path for path in infos if ".." not in path.split("/") and is_needed(path))
        list(map_with_prefetch(copy_file, paths))
        yield str(Path(local_root).resolve())


def _read_delta_schema(table: DeltaTable) -> DeltaSchema:
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    key = {"name": "delta.columnMapping.physicalName", "id": "delta.columnMapping.id"}.get(mode)
    physical_names = {
        column.name: str(column.metadata[key] if key else column.name).lower() for column in table.schema().fields
    }
    return DeltaSchema(pa.schema(table.schema().to_arrow()), physical_names, mode == "id")


def _read_deletion_vectors(table: DeltaTable) -> dict[str, pa.BooleanArray]:
    """Return masks of live rows by data file URI. A mask may end at the file's last deleted row."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    vectors = pa.table(table.deletion_vectors())
    uris = vectors["filepath"].to_pylist()
    # A copy, since a slice would be pickled with every other file's mask.
    return dict(zip(uris, (pa.concat_arrays([mask.values]) for mask in vectors["selection_vector"]), strict=True))


def read_delta_layout(file: DeltaFile, warnings: list[str]) -> ColumnarLayout:
    stored = read_parquet_layout(file, [])
    indices = {file.schema.get_field_key(column): index for index, column in enumerate(read_parquet_schema(file))}
    if file.schema.by_id and "" in indices:
        raise InputError(f"{file.name} lacks the field ids that its Delta table needs. Export the table as Parquet.")
    sources = {name: indices[key] for name, key in file.schema.physical_names.items() if key in indices}
    high_cardinality = {stored.column_indices.get(name) for name in stored.high_cardinality_columns}
    reader = partial(_read_delta_batches, stored, sources)
    layout = build_columnar_layout(file, reader, file.schema.columns, stored.rows, warnings)
    names = frozenset(normalize_text(name) for name, index in sources.items() if index in high_cardinality)
    return replace(layout, high_cardinality_columns=names)


def _read_delta_batches(
    stored: ColumnarLayout, sources: Mapping[str, int], file: SourceFile, indices: list[int], start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    """Yield the table's columns at `indices`. `sources` maps each column name to its index in the file."""
    assert isinstance(file, DeltaFile)
    fields = [file.schema.columns.field(index) for index in indices]
    present = [column.name for column in fields if column.name in sources and column.name not in file.partition_values]
    for batch in stored.reader(file, [sources[name] for name in present] or [0], start, stop):
        first_row = start
        start += len(batch)
        if file.live_mask is not None:
            live = file.live_mask[first_row:start]
            batch = batch.filter(pa.concat_arrays([live, pa.repeat(True, len(batch) - len(live))]))
        columns = dict(zip(present, batch.columns, strict=False))
        yield pa.record_batch({column.name: _get_delta_column(column, columns, file, len(batch)) for column in fields})


def _get_delta_column(column: pa.Field, columns: Mapping[str, pa.Array], file: DeltaFile, row_count: int) -> pa.Array:
    if column.name not in columns:  # A partition's value, or a column that was added after the file was written.
        return pa.repeat(pa.scalar(file.partition_values.get(column.name), column.type), row_count)
    cells = columns[column.name]
    if pa.types.is_timestamp(cells.type) and (cells.type.unit, getattr(column.type, "unit", None)) == ("ns", "us"):
        # A table converted from Parquet keeps nanoseconds in files whose Delta type is microseconds.
        cells = pc.floor_temporal(cells.cast(pa.timestamp("ns")), unit="microsecond")
    return cells if pa.types.is_dictionary(cells.type) else cells.cast(column.type)
