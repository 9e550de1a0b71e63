"""Plan a table: list its files, and assign their parts to shards."""

import hashlib
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property
from itertools import accumulate, pairwise
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from fuzzy_core.dataset.source import BATCH_ROWS, ColumnRoles
from fuzzy_core.dataset.type_evidence import CellExample
from fuzzy_core.errors import InputError, format_suggestion
from pipeline.config.schema import DataSettings
from pipeline.data.columns import find_column
from pipeline.data.formats.columnar import create_example_file
from pipeline.data.formats.csv import DelimitedLayout, get_empty_row_count
from pipeline.data.formats.delta import DELTA_LOG_DIRECTORY, list_delta_files
from pipeline.data.formats.detection import FileLayout, read_layout
from pipeline.data.formats.encoding import FileText
from pipeline.data.storage import SourceFile, escape_uri, resolve_filesystem, strip_credentials

TABLE_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".dat", ".arff"),
    *(".parquet", ".pq", ".feather", ".arrow", ".xlsx", ".xls", ".ods"),
}
MAX_EMPTY_ARCHIVE_BYTES = 128  # A gzip header may hold a file name.
# These formats retain overwritten and deleted rows, and only the transaction log identifies the live ones.
_TRANSACTION_LOG_PATTERNS = {
    "Delta": re.compile(rf"(^|/){DELTA_LOG_DIRECTORY}/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "Hudi": re.compile(r"(^|/)\.hoodie"),
    "Paimon": re.compile(r"(^|/)snapshot/snapshot-\d+$"),
}

MAX_MERGED_BYTES = 8 << 20
MAX_MEAN_CELL_BYTES = 8_000
MAX_TEXT_COLUMN_BYTES = 128 << 20

MAX_HASHED_BYTES = 256 << 20
SAMPLED_FILE_COUNT = 5


def list_files(path: str, warnings: list[str]) -> list[SourceFile]:
    """List the file at `path`, or the part files in that directory in reading order."""
    name = strip_credentials(path)
    try:
        filesystem, root = resolve_filesystem(path)
        info = filesystem.get_file_info(root)
        if info.type == fs.FileType.Directory:
            infos = filesystem.get_file_info(fs.FileSelector(root, recursive=True))
            name = name.rstrip("/")
            if any(info.path.startswith(f"{root}/{DELTA_LOG_DIRECTORY}/") for info in infos):
                return list_delta_files(filesystem, root, name, infos)
            _check_no_transaction_log(filesystem, root, name, infos)
            return _list_part_files(filesystem, root, name, infos, warnings)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot open {name}: {str(error).replace(escape_uri(path), name)}") from None
    if info.type == fs.FileType.NotFound:
        siblings = [] if "://" in path else [file.name for file in Path(root).parent.glob("*")]
        raise InputError(f"{name} does not exist.{format_suggestion(Path(root).name, siblings) or ' Check the path.'}")
    if not info.is_file:
        raise InputError(f"{name} is not a file or a directory. Save the rows to a file first.")
    if not info.size:
        raise InputError(f"{name} is empty. Export the table again.")
    return [SourceFile(filesystem, root, name, info.size, info.mtime_ns)]


def _check_no_transaction_log(filesystem: fs.FileSystem, root: str, name: str, infos: list[fs.FileInfo]) -> None:
    """Reject a directory that is, contains or is a partition of a table with a transaction log."""
    paths = [info.path.removeprefix(root) for info in infos]
    ancestor = PurePosixPath(root)
    while "=" in ancestor.name or ancestor.name == "data":
        log = "metadata" if ancestor.name == "data" else DELTA_LOG_DIRECTORY
        ancestor = ancestor.parent
        with suppress(OSError):  # The parent directory may be unreadable.
            siblings = filesystem.get_file_info(fs.FileSelector(f"{ancestor}/{log}", allow_not_found=True))
            paths += [f"{log}/{info.base_name}" for info in siblings]
    for kind, log_file in _TRANSACTION_LOG_PATTERNS.items():
        if any(map(log_file.search, paths)):
            hint = "Export it as Parquet first."
            if kind == "Delta":
                hint = f"Pass the directory that contains its {DELTA_LOG_DIRECTORY}."
            raise InputError(
                f"{name} holds files of a table in the {kind} format, which may include deleted rows. {hint}"
            )


def _list_part_files(
    filesystem: fs.FileSystem, root: str, name: str, infos: list[fs.FileInfo], warnings: list[str]
) -> list[SourceFile]:
    files = []
    for info in sorted(infos, key=lambda info: (_get_natural_sort_key(info.path), info.path)):
        relative = info.path.removeprefix(root).lstrip("/")
        segments = relative.split("/")
        if info.is_file and info.size and not any(segment.startswith((".", "_", "~$")) for segment in segments):
            partition = _parse_partition_values(segments[:-1])
            files.append(SourceFile(filesystem, info.path, f"{name}/{relative}", info.size, info.mtime_ns, partition))
    files = [file for file in files if not _is_empty_archive(file)]
    if not files:
        raise InputError(f"The directory {name} has no rows. Check the path.")
    tables = [file for file in files if file.suffix in TABLE_SUFFIXES] or files
    if len(tables) < len(files):
        example = next(file.name for file in files if file.suffix not in TABLE_SUFFIXES)
        warnings.append(f"Skipped {len(files) - len(tables)} file(s) not named like a table, such as {example}.")
    return tables


def _is_empty_archive(file: SourceFile) -> bool:
    """Check for a compressed file of zero bytes, which Spark writes for an empty partition."""
    if not file.compression or file.size > MAX_EMPTY_ARCHIVE_BYTES:
        return False
    with file.open() as stream:
        return not pa.CompressedInputStream(stream, file.compression).read(1)


def _get_natural_sort_key(path: str) -> list[str | int]:
    """Return a key that sorts part-2 before part-10."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", path))]


def _parse_partition_values(directory_names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Parse the Hive partition columns in directory names, such as year=2024/."""
    steps = (segment.replace("__HIVE_DEFAULT_PARTITION__", "").partition("=") for segment in directory_names)
    return tuple((unquote(key), unquote(value)) for key, equals, value in steps if equals)


@dataclass(frozen=True)
class FileSlice:
    """The rows of `file` between the fractions `start` and `stop` of its length. Only the first file has a `layout`."""

    file: SourceFile
    start: Fraction
    stop: Fraction
    layout: FileLayout | None = None


@dataclass(frozen=True)
class RawBatch:
    """Consecutive rows, before type inference."""

    rows_by_file: Counter[str]  # In the order of the rows.
    columns: dict[str, pa.Array]

    @property
    def row_count(self) -> int:
        return self.rows_by_file.total()

    def locate_cell(self, cell: CellExample) -> CellExample:
        """Convert the row index of `cell` in this batch to a file and an index among that file's rows in it."""
        row = cell.row
        for file, row_count in self.rows_by_file.items():
            if row < row_count:
                return cell._replace(file=file, row=row)
            row -= row_count
        raise IndexError(f"cell.row={cell.row} is outside a batch of {self.row_count} rows")


def merge_small_batches(batches: Iterable[RawBatch]) -> Iterator[RawBatch]:
    """Concatenate consecutive batches of equal types, since each later step has a fixed cost per batch and column."""
    pending: list[RawBatch] = []
    pending_types: list[pa.DataType] = []
    row_count = byte_count = 0
    for batch in batches:
        types = [cells.type for cells in batch.columns.values()]
        size = sum(cells.get_total_buffer_size() for cells in batch.columns.values())
        row_count, byte_count = row_count + batch.row_count, byte_count + size
        is_mergeable = 2 * size <= MAX_MERGED_BYTES and all(map(_is_concatenable, batch.columns.values()))
        is_full = row_count > BATCH_ROWS or byte_count > MAX_MERGED_BYTES
        if pending and (is_full or not is_mergeable or types != pending_types):
            yield _concatenate_batches(pending)
            pending, row_count, byte_count = [], batch.row_count, size
        if is_mergeable:
            pending.append(batch)
            pending_types = types
        else:
            yield batch
            row_count = byte_count = 0
    if pending:
        yield _concatenate_batches(pending)


def _is_concatenable(cells: pa.Array) -> bool:
    """Unifying dictionaries could reorder ordered levels or overflow narrow indices, and rejects null entries."""
    if not isinstance(cells, pa.DictionaryArray):
        return True
    return not cells.type.ordered and cells.type.index_type == pa.int32() and not cells.dictionary.null_count


def _concatenate_batches(batches: Sequence[RawBatch]) -> RawBatch:
    if len(batches) == 1:
        return batches[0]
    rows_by_file: Counter[str] = Counter()
    for batch in batches:
        rows_by_file.update(batch.rows_by_file)
    columns = {name: pa.concat_arrays([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    return RawBatch(rows_by_file, columns)


@dataclass(frozen=True)
class FileSliceReader:
    file_slice: FileSlice
    layout: FileLayout

    @cached_property
    def names(self) -> list[str]:
        return get_column_names(self.file_slice.file, self.layout)

    def get_declared_types(self, names: Sequence[str]) -> dict[str, pa.DataType | None]:
        return {name: self.layout.types.get(raw) for name, raw in zip(names, self._resolve_names(names), strict=True)}

    def read_batches(
        self, names: Sequence[str], streamed: bool = False, empty_row_counts: list[int] | None = None
    ) -> Iterator[RawBatch]:
        """Yield the columns `names`. Text length is not limited if `streamed`, since the batches are not retained.

        The number of skipped empty rows in each block is appended to `empty_row_counts`.
        """
        raw_names, present = self._resolve_names(names), set(self.layout.names)
        stored = [raw for raw in dict.fromkeys(raw_names) if raw in present]
        for table in self.layout.read_tables(self.file_slice.start, self.file_slice.stop, stored):
            if empty_row_counts is not None:
                empty_row_counts.append(get_empty_row_count(table))
            if count := len(table):
                columns = {key: pa.repeat(value, count) for key, value in self.file_slice.file.partition}
                for raw, cells in zip(stored, table.columns, strict=True):
                    columns[raw] = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
                    if not streamed:
                        self._check_text_length(raw, columns[raw])
                selected = {name: columns[raw] for name, raw in zip(names, raw_names, strict=True)}
                yield RawBatch(Counter({self.file_slice.file.name: count}), selected)

    def _check_text_length(self, name: str, cells: pa.Array) -> None:
        """Reject very long strings, which compress so well that a small file can exhaust memory."""
        if cells.get_total_buffer_size() <= MAX_MEAN_CELL_BYTES * len(cells) or pa.types.is_dictionary(cells.type):
            return
        mean = cells.nbytes // len(cells)
        if mean > MAX_MEAN_CELL_BYTES and mean * self.layout.rows > MAX_TEXT_COLUMN_BYTES:
            raise InputError(
                f"The cells of {name!r} in {self.file_slice.file.name} are texts of about {mean // 1000:,} kB each, "
                f"too long to be categories. Add {name!r} to data.ignore."
            )

    def _resolve_names(self, names: Sequence[str]) -> list[str]:
        columns = self.names
        exact = set(columns)
        file = self.file_slice.file.name
        return [
            name if name in exact else find_column(name, columns, file, "which the first part has") for name in names
        ]


@dataclass(frozen=True)
class TablePart:
    """Consecutive rows of a table. It is small and picklable, and the shard that receives it reads the files."""

    file_slices: tuple[FileSlice, ...]
    settings: DataSettings
    first_layout: FileLayout | None = None  # Set if the table's other files can reuse it.

    @property
    def size(self) -> int:
        return round(sum(item.file.size * (float(item.stop) - float(item.start)) for item in self.file_slices))

    def open_slices(self) -> Iterator[FileSliceReader]:
        for item in self.file_slices:
            layout = item.layout or read_layout(item.file.load_if_small(), self.settings, [], self.first_layout)
            yield FileSliceReader(item, layout)


def get_column_names(file: SourceFile, layout: FileLayout) -> list[str]:
    """Return the partition columns, then the stored ones, so that the last stored column is the default target."""
    stored = layout.names
    if not stored:
        raise InputError(f"{file.name} has no column of numbers, dates or text.")
    return [key for key, _ in file.partition if key not in stored] + stored


@dataclass(frozen=True)
class TablePlan:
    """A table's files and the layout of the first. Opening the table appends to `warnings`."""

    settings: DataSettings
    name: str
    source_files: tuple[SourceFile, ...]
    layout: FileLayout
    warnings: list[str]
    is_regression: bool = field(default=False, kw_only=True)
    """Whether the task is regression."""
    row_count: int | None = field(default=None, kw_only=True)
    """A count or an estimate over all files. None if the first file is representative."""

    @cached_property
    def regression_plan(self) -> TablePlan:
        return replace(self, is_regression=True)

    @property
    def file_paths(self) -> tuple[str, ...]:
        """Absolute paths, or URIs without credentials."""
        return tuple(file.path if file.is_local else file.name for file in self.source_files if file.path)

    @property
    def size_bytes(self) -> int:
        return sum(file.size for file in self.source_files)

    @property
    def estimated_rows(self) -> int:
        if self.row_count is not None:
            return self.row_count
        return self.layout.rows * self.size_bytes // self.source_files[0].size

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return tuple(get_column_names(self.source_files[0], self.layout))

    @cached_property
    def roles(self) -> ColumnRoles:
        settings, declared = self.settings, self.layout.declared
        (target,) = self._resolve_columns([settings.target or declared.target or self.column_names[-1]], "target")
        names = {role: getattr(settings, role) for role in ("group", "time", "exposure", "offset")}
        names["weight"] = settings.weight or declared.weight
        by_role: dict[str, Any] = {role: self._resolve_columns([name], role)[0] for role, name in names.items() if name}
        ignore = self._resolve_columns(settings.ignore or (), "ignore")
        categorical = self._resolve_columns(settings.categorical, "categorical")
        if clash := [role for role in by_role if by_role[role] == target] or ["ignore"] * (target in ignore):
            raise InputError(
                f"{target!r} is the target, so data.{clash[0]} cannot name it. "
                "Set data.target if that is another column."
            )
        if overlap := set(categorical) & set(self._resolve_columns(settings.numeric, "numeric")):
            raise InputError(f"data.categorical and data.numeric both name {min(overlap)!r}. Choose one.")
        # A column with a role must be read, and is never an input.
        role_columns = {target, *by_role.values()}
        ignore = tuple(name for name in dict.fromkeys((*ignore, *declared.ignore)) if name not in role_columns)
        return ColumnRoles(target, ignore=ignore, categorical=categorical, is_regression=self.is_regression, **by_role)

    @property
    def explicit_kinds(self) -> dict[str, str]:
        """The column kinds from the settings, or else from the file's header."""
        kinds = dict(self.layout.declared.kinds)
        kinds |= dict.fromkeys(self._resolve_columns(self.settings.numeric, "numeric"), "number")
        return kinds | dict.fromkeys(self.roles.categorical, "category")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content and the read settings. A large table is hashed by file size and modification time."""
        digest = hashlib.sha256(repr(replace(self.settings, path=None, test_path=None)).encode())
        is_small = self.size_bytes <= MAX_HASHED_BYTES
        for file in self.source_files:
            digest.update(repr(file.identity).encode())
            if is_small:
                with file.open() as stream:
                    while chunk := stream.read(4 << 20):
                        digest.update(chunk)
            else:
                digest.update(repr((file.path, file.mtime_ns)).encode())
        return digest.hexdigest()

    def split_into_parts(self, count: int) -> list[TablePart]:
        """Split the table into `count` consecutive parts of nearly equal stored size."""
        size = self.size_bytes
        bounds = pairwise(size * index // count for index in range(count + 1))
        # Any other layout may hold its file's content, which must not be sent with every part.
        is_text_file = isinstance(self.layout, DelimitedLayout) and isinstance(self.layout.text, FileText)
        first_layout = self.layout if is_text_file and len(self.source_files) > 1 else None
        return [TablePart(tuple(self._iter_file_slices(*span)), self.settings, first_layout) for span in bounds]

    def _iter_file_slices(self, start: int, stop: int) -> Iterable[FileSlice]:
        for index, file in enumerate(self.source_files):
            if max(start, 0) < min(stop, file.size):
                fractions = Fraction(max(start, 0), file.size), Fraction(min(stop, file.size), file.size)
                yield FileSlice(file, *fractions, None if index else self.layout)
            start, stop = start - file.size, stop - file.size

    def _resolve_columns(self, names: Iterable[str], setting: str) -> tuple[str, ...]:
        return tuple(find_column(name, self.column_names, self.name, f"which data.{setting} names") for name in names)


def plan_table(settings: DataSettings, path: str | None = None) -> TablePlan:
    """Plan the table at `path`, or else at data.path, or else the built-in example."""
    settings.validate()
    path = path or settings.path
    warnings: list[str] = []
    files = list_files(path, warnings) if path else [create_example_file()]
    name = strip_credentials(path) if path else files[0].name
    layout = read_layout(files[0], settings, warnings)
    if len(files) > 1 and layout.declared.weight and not settings.weight:
        # Parts without any weighted row need the weight column too.
        settings = replace(settings, weight=layout.declared.weight)
    row_count = _estimate_row_count(files, layout, settings)
    return TablePlan(settings, name, tuple(files), layout, warnings, row_count=row_count)


def _estimate_row_count(files: Sequence[SourceFile], first_layout: FileLayout, settings: DataSettings) -> int:
    """Estimate from files sampled in proportion to their size, so that empty and tiny files have little weight."""

    @cache
    def count_rows(index: int) -> int:
        return (read_layout(files[index], settings, []) if index else first_layout).rows

    if len(files) <= SAMPLED_FILE_COUNT:
        return sum(map(count_rows, range(len(files))))
    indices = sorted(range(len(files)), key=lambda index: files[index].size)
    offsets = list(accumulate(files[index].size for index in indices))
    stratum_bytes = Fraction(offsets[-1], SAMPLED_FILE_COUNT)
    midpoints = (stratum_bytes * Fraction(2 * stratum + 1, 2) for stratum in range(SAMPLED_FILE_COUNT))
    # The largest file represents the last stratum, in case all the others are empty.
    sampled = [indices[bisect_right(offsets, midpoint)] for midpoint in midpoints][:-1] + indices[-1:]
    return round(sum(stratum_bytes * count_rows(index) / files[index].size for index in sampled))
