"""Plan in-memory tables as Feather parts, so that they get the same type inference as files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import pyarrow as pa

from fuzzy_core.dataset.source import BATCH_ROWS, ArrowSource
from fuzzy_core.errors import InputError
from fuzzy_core.parsing.text import to_arrow
from pipeline.config.schema import DataSettings
from pipeline.data.formats.detection import read_layout
from pipeline.data.plan import TablePlan
from pipeline.data.storage import MemoryFile

PART_BYTES = 16 << 20  # A shard is sent only the parts that hold its rows.


@dataclass(frozen=True)
class InMemoryPlan(TablePlan):
    """A plan whose parts were hashed at serialization, into `digests`."""

    digests: Sequence[str] = ()

    @cached_property
    def fingerprint(self) -> str:
        return sha256(repr((replace(self.settings, path=None, test_path=None), self.digests)).encode()).hexdigest()


class ClusterPlan(InMemoryPlan):
    """A plan whose rows are in a Ray cluster's object store, and are never copied to the driver."""


def build_in_memory_settings(settings: DataSettings, name: str, digests: Iterable[str]) -> DataSettings:
    """Set `path` to a URI derived from `digests`, since it names the run and its output directory."""
    return replace(settings, path=f"memory://{sha256(''.join(digests).encode()).hexdigest()[:8]}/{name}")


def serialize_feather(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata().unify_dictionaries()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, BATCH_ROWS)
    return sink.getvalue().to_pybytes()


def to_arrow_table(rows: Any) -> pa.Table:
    """Convert a pandas frame (without its index) or an object with Arrow's stream interface, such as a Polars frame."""
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        names = list(map(str, rows.columns))
        return pa.table([_series_to_arrow(rows.iloc[:, index]) for index in range(len(names))], names=names)
    if hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "schema"):
        return ArrowSource(pa.table(rows)).table
    raise InputError(f"table must be a path, a frame, an Arrow table or a Ray Dataset, not a {type(rows).__name__}.")


def _series_to_arrow(series: Any) -> pa.Array:
    try:
        return to_arrow(series)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # Mixed numbers and strings become strings, as in a CSV file.
        return pa.array(series.astype("string"), from_pandas=True).cast(pa.string())


def plan_frame(settings: DataSettings, rows: Any) -> TablePlan:
    settings.validate()
    table, name = to_arrow_table(rows), type(rows).__name__
    if not table.num_rows:
        raise InputError(f"The {name} has no rows.")
    part_rows = max(1, table.num_rows * PART_BYTES // max(table.nbytes, 1))
    contents = [serialize_feather(table.slice(start, part_rows)) for start in range(0, table.num_rows, part_rows)]
    files = tuple(MemoryFile(None, "", f"the {name}", len(content), None, content=content) for content in contents)
    digests = [sha256(content).hexdigest() for content in contents]
    warnings: list[str] = []
    layout = read_layout(files[0], settings, warnings)
    settings = build_in_memory_settings(settings, name, digests)
    return InMemoryPlan(settings, f"the {name}", files, layout, warnings, digests)
