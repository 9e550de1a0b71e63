"""Write tables and a run's output files atomically."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow import fs

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.text import is_string_type, match_regex
from pipeline.data.plan import TablePlan
from pipeline.data.storage import MAX_THREADS, Location

_FORMULA_PATTERN = r"^\s*[-+=@]|^[\t\r]"
_NUMBER_OR_SIGN_PATTERN = r"^ *([-+=@]|[-+]\p{Sc}?[.,]?\d[\d.,' \x{a0}\x{202f}]*([eE][-+]?\d+)?[%\p{Sc}]?) *$"

MLFLOW_SCHEMES = ("runs:/", "models:/")  # Of a model source that is not a file.
MODEL_FILE = "model.json"
METRICS_FILE = "metrics.json"
RULES_FILE = "rules.txt"
REPORT_FILE = "report.html"
FRONT_FILE_PATTERN = re.compile(r"\d{2,}-rules_\d+-conditions_\d+(-lines_\d+)?\.json")
TEMPORARY_FILE_PATTERN = re.compile(r"\.[0-9a-f]{12}\.\w+")  # Left by a killed `write_atomically`.

PART_FILE_TEMPLATE = "scored-{:06}.parquet"
PART_FILE_PATTERN = re.compile(r"scored-\d{6,}\.parquet")
SUCCESS_FILE = "_SUCCESS"  # As Spark and Hadoop mark a complete directory.
STAGING_MARKER_FILE = "_STAGING"
STAGING_PREFIX = "_staging-"  # Readers of Parquet directories skip names that start with "_" or ".".


def resolve_table_output(output: str | Path, source: TablePlan) -> Location:
    """Return the location of `output`, after checking that it neither overwrites `source` nor lies inside it."""
    file = Location.from_path(output)
    if file.suffix not in (".csv", ".parquet") or file.is_directory():
        raise InputError(f"output must be a file that ends in .csv or .parquet, not {file}.")
    _check_outside_input(file, source)
    file.check_writable()
    return file


def _check_outside_input(output: Location, source: TablePlan) -> None:
    parts = [Location(part.filesystem, part.path, part.name) for part in source.source_files]
    if any(output.is_same_file(part) or output.is_same_file(_get_parent(part)) for part in parts):
        raise InputError(f"output={output} is the input, which would be lost. Choose another name.")
    directory = Location.from_path(source.name).path if parts[0].local_path else source.name
    if (output.path if output.local_path else output.name).startswith(f"{directory.rstrip('/')}/"):
        raise InputError(f"output={output} is inside the input directory. Choose a path outside it.")


def _get_parent(location: Location) -> Location:
    return replace(location, path=location.path.rpartition("/")[0] or "/")


def _list_entries(directory: Location) -> list[str]:
    """List the paths of the files and directories directly in `directory`, which need not exist."""
    try:
        infos = directory.filesystem.get_file_info(fs.FileSelector(directory.path, allow_not_found=True))
    except OSError as error:
        raise InputError(f"Cannot list {directory}: {error}") from None
    return sorted(info.path for info in infos)


def is_directory_output(output: str) -> bool:
    """Check whether `output` names a directory of parts: it ends in a slash, or has no suffix."""
    location = Location.from_path(output)
    return location.name.endswith("/") or not location.suffix


@dataclass(frozen=True)
class PartDirectory:
    """Picklable handle through which any process writes numbered Parquet parts, which are published together.

    Each part is written atomically under a name that depends only on its index, so a retry replaces it.
    """

    output: Location
    staging: Location

    @classmethod
    def from_output(cls, output: str, source: TablePlan) -> PartDirectory:
        """Check that `output` can be replaced without loss. Nothing is written yet."""
        directory = Location.from_path(output)
        _check_outside_input(directory, source)
        directory.check_writable(as_directory=True)
        name = STAGING_PREFIX + uuid4().hex[:12]
        if local := directory.local_path:
            replace(directory, path=str(local.parent)).check_writable(as_directory=True)
            if local.is_mount() or local == Path.cwd():
                raise InputError(f"output={directory} cannot be replaced as a whole. Name a new directory inside it.")
            parts = cls(directory, Location.from_path(local.with_name(f".{local.name}{name}")))
        else:
            parts = cls(directory, directory / name)
        parts._check_replaceable()
        return parts

    def _check_replaceable(self) -> None:
        output = self.output
        names = [path.rpartition("/")[2] for path in _list_entries(output)]
        for name in names:
            if not (PART_FILE_PATTERN.fullmatch(name) or name == SUCCESS_FILE or name.startswith(STAGING_PREFIX)):
                raise InputError(f"output={output} contains {name}, which predict did not write. Name a new directory.")
        if SUCCESS_FILE in names and not output.local_path:
            raise InputError(
                f"output={output} contains an earlier result, and this store cannot replace a directory atomically. "
                "Delete it, or name a new directory."
            )

    @contextmanager
    def stage_parts(self, part_count: int) -> Iterator[None]:
        """Accept parts during the block, and publish them if it succeeds. Otherwise `output` is left unchanged."""
        prefix = self.staging.path.rpartition("-")[0]
        for path in _list_entries(_get_parent(self.staging)):
            if re.fullmatch(rf"{re.escape(prefix)}-[0-9a-f]{{12}}", path):  # Left by a killed driver.
                self._delete_directory(path)
        (self.staging / STAGING_MARKER_FILE).write_bytes(b"")
        try:
            yield
            self._commit([PART_FILE_TEMPLATE.format(index) for index in range(part_count)])
        finally:
            self._delete_directory(self.staging.path)

    def _delete_directory(self, path: str) -> None:
        with suppress(OSError):
            self.staging.filesystem.delete_dir(path)

    @contextmanager
    def open_part(self, index: int, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
        """Yield a function that appends a batch to part `index`."""
        if not (self.staging / STAGING_MARKER_FILE).is_file():
            raise InputError(
                f"A worker cannot see output={self.output}, or another run is writing it. "
                "On a cluster, a directory of parts must be a URI or on storage that every node shares."
            )
        with open_table_writer(self.staging / PART_FILE_TEMPLATE.format(index), schema) as write:
            yield write

    def _commit(self, names: list[str]) -> None:
        staged = set(self.staging.list_files())
        if missing := set(names) - staged:
            raise InputError(f"The part {min(missing)} of output={self.output} disappeared before it was published.")
        self._check_replaceable()
        if (target := self.output.local_path) and (staging := self.staging.local_path):
            for name in staged.difference(names):  # The marker, and the temporary files of killed actors.
                (staging / name).unlink(missing_ok=True)
            (staging / SUCCESS_FILE).touch()
            _replace_directory(staging, target)
            return
        for name in self.output.list_files():  # From a commit that was interrupted.
            (self.output / name).delete_file()
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            list(pool.map(self._move_part, names))
        (self.output / SUCCESS_FILE).write_bytes(b"")

    def _move_part(self, name: str) -> None:
        """Move a part within the store, which copies it without sending it to this process."""
        try:
            self.output.filesystem.move((self.staging / name).path, (self.output / name).path)
        except OSError as error:
            raise InputError(f"Cannot write {self.output / name}: {error}") from None


def _replace_directory(source: Path, target: Path) -> None:
    """Rename `source` to `target`, so that a reader never sees a mixture of old and new files."""
    previous = source.with_name(f"{source.name}-previous")
    try:
        if target.exists():
            shutil.copymode(target, source)
            target.rename(previous)
        source.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        shutil.rmtree(previous, ignore_errors=True)


@contextmanager
def open_table_writer(output: Location, schema: pa.Schema) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Yield a function that appends a batch to `output`. The file appears only if the block succeeds."""
    with output.open_writer() as file:
        if output.suffix == ".parquet":
            from pyarrow import parquet

            with parquet.ParquetWriter(file, schema) as writer:
                yield writer.write_batch
        else:
            csv_schema = _escape_batch_formulas(pa.RecordBatch.from_pylist([], schema)).schema
            with pyarrow.csv.CSVWriter(file, csv_schema) as writer:
                yield lambda batch: writer.write_batch(_escape_batch_formulas(batch))


def format_csv(table: pa.Table) -> str:
    """Format `table` as CSV text in which no cell is a spreadsheet formula."""
    file = pa.BufferOutputStream()
    batch = pa.record_batch([column.combine_chunks() for column in table.columns], names=table.schema.names)
    pyarrow.csv.write_csv(_escape_batch_formulas(batch), file)
    return file.getvalue().to_pybytes().decode()


def _escape_batch_formulas(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = _escape_formulas(pa.array(batch.schema.names, pa.string())).to_pylist()
    return pa.record_batch([_escape_formulas(column) for column in batch.columns], names=names)


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    if pa.types.is_dictionary(column.type):
        return _escape_formulas(column.dictionary).take(column.indices)
    if not is_string_type(column.type):
        return column
    text = column.cast(pa.string())
    is_formula = match_regex(text, _FORMULA_PATTERN)
    if not is_formula.true_count:
        return text
    needs_escape = pc.and_not(is_formula, match_regex(text, _NUMBER_OR_SIGN_PATTERN))
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", text, ""), text)


def resolve_model_file(source: str) -> Location:
    """Return the model file that `source` names, directly or by its directory."""
    location = Location.from_path(source)
    return location / MODEL_FILE if location.is_directory() else location


def replace_outputs(files: Mapping[str, bytes], directory: Location | Path) -> None:
    """Replace a previous run's outputs once all `files` are written. Unrelated files are left untouched."""
    directory = Location.from_path(directory)
    with ExitStack() as stack:
        for name, content in files.items():
            file = stack.enter_context((directory / name).open_writer())
            file.write(content)
            file.flush()
    existing = directory.list_files()
    stale = list(filter(TEMPORARY_FILE_PATTERN.fullmatch, existing)) if directory.local_path else []
    if MODEL_FILE in files:  # These describe the model that was just replaced.
        front = [f"front/{name}" for name in (directory / "front").list_files() if FRONT_FILE_PATTERN.fullmatch(name)]
        reports = {METRICS_FILE, RULES_FILE, REPORT_FILE}.intersection(existing)
        stale += [name for name in (*front, *reports) if name not in files]
    for name in stale:
        (directory / name).delete_file()
    if directory.local_path:
        remove_empty_directories(directory.local_path / "front")


def remove_empty_directories(*directories: Path) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def check_no_model(output_directory: Location) -> None:
    """Raise InputError if `output_directory` contains a model, whose metrics file would be overwritten."""
    if (output_directory / MODEL_FILE).is_file():
        raise InputError(
            f"output={output_directory} holds a model, whose {METRICS_FILE} would be lost. Choose another directory."
        )
