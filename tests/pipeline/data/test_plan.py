import gzip
import os
import socket

import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from fuzzy_core.dataset.source import ColumnRoles, read_table
from fuzzy_core.errors import MAX_COLUMNS, InputError
from pipeline.data import DataSettings, open_table, plan, plan_table, scan

TABLE = "Income,Branch,W,Status\n1,2,1,a\n3,4,2,b\n"


def plan_path(path, **settings):
    return plan_table(DataSettings(str(path), **settings))


def test_roles_resolve_names_and_default_target(saved):
    roles = plan_path(saved(TABLE), weight="w", ignore=["INCOME"], categorical=["branch "]).roles
    assert roles == ColumnRoles("Status", "W", ("Income",), ("Branch",))


def test_roles_override_ignore(saved):
    roles = plan_path(saved(TABLE), group="branch", time="INCOME", exposure="w", ignore=["Branch"]).roles
    assert roles == ColumnRoles("Status", group="Branch", time="Income", exposure="W")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "statsu"}, "which data.target names. Did you mean 'Status'"),
        ({"ignore": ["zzz"]}, "Its columns are 'Income', 'Branch'"),
        ({"ignore": ["Status"]}, "is the target"),
        ({"group": "Status"}, "data.group cannot name it"),
        ({"categorical": ["W"], "numeric": ["W"]}, "both name 'W'"),
    ],
)
def test_roles_invalid(saved, settings, message):
    with pytest.raises(InputError, match=message):
        open_table(plan_path(saved(TABLE), **settings))


def test_plan_suggests_similar_path(saved):
    with pytest.raises(InputError, match=r"Did you mean 'loans\.csv'"):
        plan_path(saved(TABLE, "loans.csv").with_name("loan.csv"))


def test_fingerprint_ignores_path(saved):
    original = plan_path(saved(TABLE)).fingerprint
    assert plan_path(saved(TABLE, "copy.csv")).fingerprint == original
    assert plan_path(saved(TABLE), categorical=["Branch"]).fingerprint != original
    assert plan_path(saved(TABLE.replace("3", "5"))).fingerprint != original


def test_fingerprint_large_table_uses_mtime(saved, monkeypatch):
    monkeypatch.setattr(plan, "MAX_HASHED_BYTES", 0)
    path = saved(TABLE)
    original = plan_path(path).fingerprint
    assert plan_path(path).fingerprint == original
    os.utime(path, (0, 0))
    assert plan_path(path).fingerprint != original


def test_read_rejects_modified_file(saved):
    before = plan_path(saved(TABLE))
    saved(TABLE + "5,6,1,a\n")
    with pytest.raises(InputError, match="changed while"):
        open_table(before)


def test_read_rejects_same_size_replacement(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_CACHED_PART_BYTES", 0)
    monkeypatch.setattr(scan, "MAX_CACHED_FILE_BYTES", 0)
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table({"x": [1, 2], "y": [0, 1]}), path)
    os.utime(path, (0, 0))
    size = path.stat().st_size
    shards = open_table(plan_path(path))
    parquet.write_table(pa.table({"x": [1, 2], "y": [1, 0]}), path)
    assert path.stat().st_size == size
    with pytest.raises(InputError, match="changed while"):
        shards.map(lambda source: list(source.iter_batches(["y"])))


@pytest.mark.parametrize("rows", [2, 50_000])
def test_read_rejects_same_mtime_replacement(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(scan, "MAX_CACHED_PART_BYTES", 0)
    monkeypatch.setattr(scan, "MAX_CACHED_FILE_BYTES", 0)
    path = tmp_path / "a.parquet"

    def write(first):
        table = pa.table({"x": range(first, first + rows), "y": range(rows)})
        parquet.write_table(table, path, compression="none", use_dictionary=False)
        os.utime(path, (0, 0))
        return path.stat().st_size

    size = write(1)
    shards = open_table(plan_path(path))
    assert write(2) == size
    with pytest.raises(InputError, match="changed while"):
        shards.map(lambda source: list(source.iter_batches(["x"])))


def test_read_accepts_copy_on_other_host(saved, monkeypatch):
    path = saved(TABLE)
    before = plan_path(path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    os.utime(path, (0, 0))
    assert len(open_table(before)) == 1
    os.utime(path, (1, 1))
    with pytest.raises(InputError, match="changed while"):
        open_table(before)


def test_row_estimate_from_sample(saved):
    assert plan_path(saved("x,y\n" + "12345.678,good\n" * 300_000)).estimated_rows == pytest.approx(300_000, rel=0.01)


def test_open_table_too_many_columns(saved):
    count = MAX_COLUMNS + 5
    path = saved(",".join(f"x{place}" for place in range(count)) + "\n" + ",".join("1" * count))
    with pytest.raises(InputError, match="the limit is"):
        open_table(plan_path(path, delimiter=","))


@pytest.mark.parametrize(("suffix", "write"), [("parquet", parquet.write_table), ("csv", csv.write_csv)])
@pytest.mark.parametrize("row_counts", [[0, 9_000], [1, *[3_000] * 12], [0] * 8 + [5_000] * 4])
def test_row_estimate_ignores_empty_and_tiny_first_parts(tmp_path, suffix, write, row_counts):
    rows = pa.table({"n": range(10_000, 19_000), "y": ["a", "b"] * 4_500})
    for index, row_count in enumerate(row_counts):
        write(rows[:row_count], tmp_path / f"part-{index}.{suffix}")
    assert plan_path(tmp_path).estimated_rows == pytest.approx(sum(row_counts), rel=0.1)


def test_empty_compressed_part_is_skipped(read, saved, tmp_path):
    saved(gzip.compress(b""), "part-0.csv.gz")
    saved(gzip.compress(TABLE.encode()), "part-1.csv.gz")
    assert read(tmp_path).columns["Income"] == [1, 3]


@pytest.mark.parametrize("write", [csv.write_csv, parquet.write_table])
def test_open_table_merges_small_files(tmp_path, write):
    for index in range(12):
        table = pa.table({"x": [2 * index, 2 * index + 1], "c": ["a", f"b{index}"], "y": ["p", "q"]})
        write(table, tmp_path / f"part-{index}")
    (batches,) = open_table(plan_path(tmp_path)).map(lambda source: list(source.iter_batches(["x", "c"])))
    assert len(batches) == 1
    assert batches[0]["x"].to_pylist() == list(range(24))
    assert batches[0]["c"].to_pylist()[1::2] == [f"b{index}" for index in range(12)]


@pytest.mark.parametrize("shard_count", [1, 2])
def test_open_table_locates_invalid_cell_in_merged_files(saved, tmp_path, shard_count):
    for index in range(6):
        saved(f"x,y\n1,a\n2,b\n{'oops' if index == 4 else 3},a\n", f"parts/part-{index}.csv")
    with pytest.raises(InputError, match=r"'oops' in row 3 below the header of \S*part-4\.csv"):
        open_table(plan_path(tmp_path / "parts", numeric=["x"]), shards=shard_count)


def test_open_table_detects_layout_of_irregular_part(saved, tmp_path):
    saved("x,z,y\n1,2,a\n3,4,b\n", "parts/part-1.csv")
    saved("x,z,y\nkg,m,\n5,6,a\n7,8,b\n", "parts/part-2.csv")
    saved("x,z,y\n9,10,a,\n11,12,b,\n", "parts/part-3.csv")
    shards = open_table(plan_path(tmp_path / "parts"))
    assert shards.map(lambda source: read_table(source)["x"].to_pylist()) == [[1, 3, 5, 7, 9, 11]]
