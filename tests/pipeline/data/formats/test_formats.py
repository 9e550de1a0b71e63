"""Tests of workbooks, columnar files and directories of parts."""

import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, open_table, plan_table, scan


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_excel_selects_data_sheet(read, tmp_path):
    rows = [["Loans"], [], [None, "n", "day", "ok", "y"], [None, 1.234, date(2020, 1, 31), True, 1], []]
    rows.append([None, " 1,200.5", "2020-02-01", "FALSE", 0])
    table = read(write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"], ["first"]], Data=rows), shards=2)
    days = [datetime(2020, 1, 31), datetime(2020, 2, 1)]
    assert table.columns == {"n": [1.234, 1200.5], "day": days, "ok": ["true", "false"], "y": [1, 0]}
    assert "sheet 'Data'" in table.notices and "row 3" in table.notices


def test_excel_multiple_tables(read, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", old=[["x", "y"], [1, "a"], [2, "b"]], new=[["x", "y"], [3, "a"]])
    for sheet in (None, "newer"):
        with pytest.raises(InputError, match=r"data.sheet to one of \['old', 'new'\]"):
            read(path, sheet=sheet)
    assert read(path, sheet="new").columns["x"] == [3]


@pytest.mark.parametrize("held_bytes", [0, 1 << 20], ids=["read again", "held"])
@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_columnar_declared_types(read, tmp_path, monkeypatch, write, held_bytes):
    monkeypatch.setattr(scan, "MAX_CACHED_PART_BYTES", held_bytes)
    monkeypatch.setattr(scan, "MAX_CACHED_FILE_BYTES", held_bytes)
    stored = {
        "price": [Decimal("0.10"), None],
        "small": pa.array([0.5, 2], pa.float32()),
        "zip": pa.array(["10001", " NA "], pa.large_string()),
        "tags": [[1], [2]],
        "grade": pa.array([3, 4]).dictionary_encode(),
        "day": [date(2020, 1, 31), None],
        "seen": pa.array([0, 10**9], pa.timestamp("ns", "Asia/Tokyo")),
        "ok": [True, None],
        "nothing": [None, None],
        "y": pa.array([2, 2**63], pa.uint64()),
        "__index_level_0__": [5, 9],
    }
    write(pa.table(stored), tmp_path / "table")
    table = read(tmp_path / "table", shards=2)
    assert table.columns == {
        "price": [0.1, None],
        "small": [0.5, 2],
        "zip": ["10001", None],
        "grade": [3, 4],
        "day": [datetime(2020, 1, 31), None],
        "seen": [datetime(1970, 1, 1, tzinfo=UTC), datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)],
        "ok": ["true", None],
        "nothing": [None, None],
        "y": [2, 2**63],
    }
    assert "Left out 'tags'" in table.notices


def test_parquet_split_across_row_groups(read, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_CACHED_PART_BYTES", 0)
    monkeypatch.setattr(scan, "MAX_CACHED_FILE_BYTES", 0)
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"n": range(100_000), "y": ["a", "b"] * 50_000}), path, row_group_size=70_000)
    table = read(path, shards=3)
    assert table.columns["n"] == list(range(100_000))
    assert max(table.shard_rows) - min(table.shard_rows) < 5
    plan, before = plan_table(DataSettings(str(path))), pa.total_allocated_bytes()
    shards = open_table(plan)
    assert shards.map(lambda source: sum(map(len, source.iter_batches(["n"])))) == [100_000]
    assert pa.total_allocated_bytes() - before < 100_000
    assert len(pickle.dumps(plan.split_into_parts(3))) < 5_000


def test_directory_mixed_formats(read, saved, tmp_path):
    saved("x,c,y\n1,a,0\n", "parts/part-1.csv")
    saved("Y;extra;C;X\n1;e;b;2,5\n", "parts/part-2.csv")
    saved("x,c,y\n", "parts/part-3.csv")
    parquet.write_table(pa.table({"c": ["c"], "y": [1], "x": [3]}), tmp_path / "parts/part-10.parquet")
    for clutter in ("_SUCCESS", ".part-1.csv.crc", "README.md"):
        saved("not rows", f"parts/{clutter}")
    table = read(tmp_path / "parts", shards=4)
    assert table.columns == {"x": [1, 2.5, 3], "c": ["a", "b", "c"], "y": [0, 1, 1]}
    assert "README.md" in table.notices and "'extra'" in table.notices


def test_directory_partition_columns(read, tmp_path):
    parquet.write_to_dataset(pa.table({"x": [1, 2], "year": [2023, 2024], "y": ["a/b", "c"]}), tmp_path, ["year", "y"])
    assert read(tmp_path, target="y").columns == {"year": [2023, 2024], "y": ["a/b", "c"], "x": [1, 2]}


def test_directory_inconsistent_parts(read, tmp_path):
    parquet.write_table(pa.table({"x": [1], "y": ["a"]}), tmp_path / "1.parquet")
    parquet.write_table(pa.table({"x": ["2"], "y": ["b"]}), tmp_path / "2.parquet")
    with pytest.raises(InputError, match=r"as a category in .*2\.parquet.*data\.numeric"):
        read(tmp_path)
    assert read(tmp_path, numeric=["x"]).columns["x"] == [1, 2]
    parquet.write_table(pa.table({"y": ["b"]}), tmp_path / "2.parquet")
    with pytest.raises(InputError, match=r"2\.parquet has no column 'x'"):
        read(tmp_path)


def test_default_table_is_breast_cancer(read):
    table = read(None, shards=2)
    assert (sum(table.shard_rows), len(table.columns)) == (569, 31)
    assert table.columns["diagnosis"].count("malignant") == 212


def test_parquet_int96_out_of_range_dates(read, tmp_path):
    days = [datetime(9999, 12, 31), datetime(1600, 1, 1), datetime(2024, 5, 1, 12, 30)]
    table = pa.table({"ends": days, "y": [0, 1, 0]})
    parquet.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read(tmp_path / "a.parquet").columns["ends"] == days


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
def test_columnar_ordered_categories(tmp_path, write):
    grades = pa.DictionaryArray.from_arrays([2, 0, 1, 0], ["poor", "fair", "good"], ordered=True)
    write(pa.table({"grade": grades, "y": [0, 1, 0, 1]}), tmp_path / "table")
    shards = open_table(plan_table(DataSettings(str(tmp_path / "table"))), shards=2)
    for cells in shards.map(lambda source: next(source.iter_batches(["grade"]))["grade"]):
        assert cells.type.ordered
        assert cells.dictionary.to_pylist() == ["poor", "fair", "good"]


def write_long_strings(path, **options):
    texts = [f"{number} " + "word " * 10_000 for number in range(5)]
    body = pa.DictionaryArray.from_arrays([row % 5 for row in range(3_000)], texts)
    table = pa.table({"body": body, "y": [0, 1] * 1_500})
    parquet.write_table(table, path, compression="zstd", store_schema=False, **options)
    return path


def test_parquet_repeated_long_strings(tmp_path):
    shards = open_table(plan_table(DataSettings(str(write_long_strings(tmp_path / "a.parquet")))))
    assert shards.map(lambda source: sum(batch.nbytes for batch in source.iter_batches(["body"])))[0] < 1 << 20


def test_parquet_rejects_oversized_strings(read, tmp_path):
    path = write_long_strings(tmp_path / "a.parquet", use_dictionary=False)
    with pytest.raises(InputError, match=r"'body' .* 50 kB each.*data\.ignore"):
        read(path)
    assert read(path, ignore=["body"]).shard_rows == [3_000]
