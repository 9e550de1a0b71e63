import csv

import pyarrow as pa
import pytest
from pyarrow import parquet

from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, open_table_writer, plan_table
from pipeline.data.storage import Location
from pipeline.data.writing import resolve_table_output

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "-1\n=2", "-bad"]
HARMLESS = ["-1", "+1.5e-3", "-1.234,5", "-5%", "-", "+", "a=b", 'say "hi",\nok']
BATCH = pa.record_batch({"=name": FORMULAS + HARMLESS, "label": pa.array(HARMLESS + FORMULAS).dictionary_encode()})


def write_batches(path, batches=(BATCH,), source=None):
    with open_table_writer(
        resolve_table_output(path, source) if source else Location.from_path(path), BATCH.schema
    ) as write_batch:
        for batch in batches:
            write_batch(batch)
    return path


def test_csv_writer_escapes_formulas(tmp_path):
    with write_batches(tmp_path / "new/out.csv", [BATCH[:3], BATCH[3:]]).open(newline="") as file:
        kept, labels = zip(*csv.reader(file), strict=True)
    defused = [f"'{cell}" for cell in FORMULAS]
    assert list(kept) == ["'=name", *defused, *HARMLESS]
    assert list(labels) == ["label", *HARMLESS, *defused]


def test_parquet_writer_preserves_values(tmp_path):
    assert parquet.read_table(write_batches(tmp_path / "out.parquet")).to_pydict() == BATCH.to_pydict()


def test_writer_empty_table(tmp_path):
    assert write_batches(tmp_path / "out.csv", []).read_text().count("label") == 1


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_writer_failure_preserves_old_file(saved, tmp_path, name):
    def failing():
        yield BATCH
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_batches(saved("old", name), failing())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_output_overlapping_input(saved, tmp_path):
    path = saved("x,y\n1,a\n", "parts/1.csv")
    (tmp_path / "link.csv").symlink_to(path)
    for source, output in [(path, path), (path, tmp_path / "link.csv"), (path.parent, path.with_name("2.csv"))]:
        with pytest.raises(InputError, match="the input"):
            write_batches(output, source=plan_table(DataSettings(str(source))))
    assert [file.read_text() for file in path.parent.iterdir()] == ["x,y\n1,a\n"]


def test_output_unknown_format(saved, tmp_path):
    with pytest.raises(InputError, match=r"\.csv or \.parquet"):
        write_batches(tmp_path / "out.xlsx", source=plan_table(DataSettings(str(saved("x,y\n1,a\n")))))
