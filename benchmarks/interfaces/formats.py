"""Each file format, read as training reads it."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import openpyxl
import pyarrow as pa
from pyarrow import csv, feather, parquet
from python_calamine import CalamineWorkbook

from benchmarks.interfaces.bench import Bench, ResultRows, Timing, time_best
from benchmarks.reading import read_typed_batches

EXCEL_CELLS = 100_000  # Writing the workbook is what takes the time.
PART_COUNT = 20


class Format(NamedTuple):
    write: Callable[[pa.Table, Path], object]
    read: Callable[[Path], object]


def _write_gzip(table: pa.Table, path: Path) -> None:
    with gzip.open(path, "wb", compresslevel=1) as stream:
        csv.write_csv(table, stream)


def _write_parts(table: pa.Table, path: Path) -> None:
    path.mkdir()
    for index, batch in enumerate(table.to_batches(max(len(table) // PART_COUNT, 1))):
        parquet.write_table(pa.table(batch), path / f"part-{index}.parquet")


def _write_arff(table: pa.Table, path: Path) -> None:
    kinds = (f"@attribute {f.name} {'string' if pa.types.is_string(f.type) else 'numeric'}\n" for f in table.schema)
    with path.open("wb") as file:
        file.write(f"@relation table\n{''.join(kinds)}@data\n".encode())
        csv.write_csv(table, file, csv.WriteOptions(include_header=False))


def _read_arff(path: Path) -> pa.Table:
    rows = path.read_bytes().partition(b"@data\n")[2]
    return csv.read_csv(pa.BufferReader(rows), csv.ReadOptions(autogenerate_column_names=True))


def _write_excel(table: pa.Table, path: Path) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [table.column_names, *zip(*table.to_pydict().values(), strict=True)]:
        sheet.append(row)
    book.save(path)


FORMATS = {
    "csv": Format(csv.write_csv, csv.read_csv),
    "csv.gz": Format(_write_gzip, csv.read_csv),
    "tsv": Format(
        partial(csv.write_csv, write_options=csv.WriteOptions(delimiter="\t")),
        partial(csv.read_csv, parse_options=csv.ParseOptions(delimiter="\t")),
    ),
    "arff": Format(_write_arff, _read_arff),
    "xlsx": Format(_write_excel, lambda path: CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()),
    "parquet": Format(parquet.write_table, parquet.read_table),
    "parts": Format(_write_parts, parquet.read_table),
    "feather": Format(feather.write_feather, feather.read_table),
}


def time_formats(bench: Bench) -> ResultRows:
    """Finding the layout, deciding the columns and reading every typed batch, beside a bare read by pyarrow, or by
    calamine for Excel, whose sheet holds the first 100,000 cells. `parts` is a directory of 20 Parquet files."""
    for name in bench.select_tables("long", "wide", "categorical"):
        for suffix in ("csv", "parquet") if name == "wide" else FORMATS:
            (write, read), table, path = (
                FORMATS[suffix],
                bench.tables[name],
                bench.directory / f"format-{name}.{suffix}",
            )
            write(table[: EXCEL_CELLS // table.num_columns] if suffix == "xlsx" else table, path)
            timing = Timing(time_best(partial(read_typed_batches, path)), time_best(partial(read, path)))
            yield {"Table": name, "Format": suffix}, {"Read": timing}
