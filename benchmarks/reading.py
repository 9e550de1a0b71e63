"""Time reading and typing a table, beside a bare read of the same files by pyarrow.

python -m benchmarks.reading
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import pyarrow as pa
from pyarrow import csv, dataset, parquet

from benchmarks.tables import GENERATORS
from pipeline.data import DataSettings, open_table, plan_table

WRITERS = {"csv": csv.write_csv, "parquet": parquet.write_table}
PART_COUNT = 1_000
PART_ROWS = 100


def read_with_pyarrow(path: Path) -> int:
    if path.is_dir():
        return len(dataset.dataset(path, format=path.suffix[1:]).to_table())
    return len(csv.read_csv(path))


def read_typed_batches(path: Path) -> int:
    """Read as training does: detect the dialect, infer column types, and iterate over the typed batches."""
    shards = open_table(plan_table(DataSettings(str(path))))
    return sum(shards.map(lambda source: sum(map(len, source.iter_batches(source.schema.names)))))


def write_parts(table: pa.Table, directory: Path) -> None:
    """Write PART_ROWS rows to each file, in the format that the suffix of `directory` names."""
    directory.mkdir()
    for start in range(0, len(table), PART_ROWS):
        WRITERS[directory.suffix[1:]](table.slice(start, PART_ROWS), directory / f"part-{start}{directory.suffix}")


def time_read(read: Callable[[Path], int], path: Path, row_count: int) -> float:
    start = time.perf_counter()
    if read(path) != row_count:
        raise RuntimeError(f"{read.__name__} lost rows of {path.name}")
    return time.perf_counter() - start


def print_comparison(name: str, files: str, table: pa.Table, path: Path, repeats: int) -> None:
    readers = read_with_pyarrow, read_typed_batches
    rounds = [[time_read(read, path, len(table)) for read in readers] for _ in range(repeats)]
    theirs, ours = map(median, zip(*rounds, strict=True))
    shape = f"{len(table):,} | {table.num_columns}"
    print(f"| {name} | {files} | {shape} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each single file")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Table | Files | Rows | Columns | pyarrow, s | hedgerules, s | Ratio |\n|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for name, make_table in GENERATORS.items():
            table, path = make_table(options.rows, 0), Path(directory, f"{name}.csv")
            csv.write_csv(table, path)
            print_comparison(name, "1 csv", table, path, options.repeats)
            table = make_table(PART_COUNT * PART_ROWS, 0)
            for suffix in WRITERS:
                write_parts(table, path := Path(directory, f"{name}-parts.{suffix}"))
                print_comparison(name, f"{PART_COUNT:,} {suffix}", table, path, options.repeats)


if __name__ == "__main__":
    main()
