"""Tests of Delta tables and other formats with a transaction log."""

import json
import pickle
import struct
import subprocess
import sys
import zlib
from datetime import date, datetime

import pyarrow as pa
import pytest
from deltalake import DeltaTable, Schema, convert_to_deltalake, write_deltalake
from pyarrow import fs, parquet

from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, plan_table
from pipeline.data import plan as listing
from pipeline.data.formats import delta

ROWS = pa.table({"n": range(6), "shop name": ["a/b", "a/b", "5% off", None, "5% off", "c"], "y": list("pqpqpq")})


def sort_by_n(columns):
    return pa.table(columns).sort_by("n").to_pydict()


def write_commit(directory, version, *actions):
    (directory / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def read_actions(directory, kind):
    lines = (directory / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delete_by_vector(directory, rows, file_index=0):
    """Delete `rows` as Spark does: keep the Parquet file, and list the rows in a Roaring bitmap."""
    bitmap = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
    stored = struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (directory / "deletion_vector_00000000-0000-0000-0000-000000000000.bin").write_bytes(stored)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap)}
    added = sorted(read_actions(directory, "add"), key=lambda action: action["path"])[file_index]
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 0}
    write_commit(
        directory, 1, {"remove": removed}, {"add": added | {"deletionVector": vector | {"cardinality": len(rows)}}}
    )


@pytest.fixture(params=["local", "remote"])
def storage(request, monkeypatch):
    """Any file system but the local one has its log copied first."""
    if request.param == "remote":
        monkeypatch.setattr(
            listing, "resolve_filesystem", lambda path: (fs.SubTreeFileSystem("/", fs.LocalFileSystem()), path[1:])
        )


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_delta_reads_only_live_rows(read, tmp_path, mapping, storage):
    options = {"partition_by": ["shop name"], "configuration": {"delta.columnMapping.mode": mapping}}
    write_deltalake(tmp_path, ROWS.set_column(0, "n", [range(10, 16)]), **options)
    write_deltalake(tmp_path, ROWS, mode="overwrite")
    table = DeltaTable(tmp_path)
    table.delete("n = 1")
    table.create_checkpoint()
    table.update(new_values={"y": "r"}, predicate="n = 4")
    expected = ROWS.take([0, 2, 3, 4, 5]).to_pydict() | {"y": list("ppqrq")}
    found = read(tmp_path, shards=3).columns
    assert sort_by_n(found) == expected
    assert list(found) == ["n", "shop name", "y"]
    assert read(tmp_path).columns == found


def test_delta_deletion_vectors(read, tmp_path, storage):
    rows = pa.table({"n": range(100), "y": ["p", "q"] * 50})
    write_deltalake(tmp_path, rows, configuration={"delta.enableDeletionVectors": "true"})
    before = plan_table(DataSettings(str(tmp_path))).fingerprint
    delete_by_vector(tmp_path, [0, 33, 34, 60])
    assert read(tmp_path, shards=3).columns["n"] == [n for n in range(100) if n not in (0, 33, 34, 60)]
    plan = plan_table(DataSettings(str(tmp_path)))
    assert plan.fingerprint != before
    assert pickle.loads(pickle.dumps(plan.source_files)) == plan.source_files


def test_delta_added_column_and_partition_types(read, tmp_path):
    write_deltalake(tmp_path, pa.table({"n": [1], "day": [date(2024, 1, 31)], "y": ["p"]}), partition_by=["day"])
    later = pa.table({"n": [2], "day": [date(2024, 2, 1)], "y": ["q"], "score": [0.5]})
    write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    days = [datetime(2024, 1, 31), datetime(2024, 2, 1)]
    assert read(tmp_path, target="y").columns == {"n": [1, 2], "day": days, "y": ["p", "q"], "score": [None, 0.5]}


def test_delta_unreadable_table(read, tmp_path):
    directory = tmp_path / "table"
    write_deltalake(directory, ROWS, partition_by=["y"])
    for around_or_inside in (tmp_path, directory / "y=p"):
        with pytest.raises(InputError, match="Pass the directory that contains its _delta_log"):
            read(around_or_inside)
    next(directory.glob("y=p/*.parquet")).unlink()
    with pytest.raises(InputError, match="not in its directory"):
        read(directory)
    features = {"readerFeatures": ["teleport"], "writerFeatures": ["teleport"]}
    write_commit(directory, 1, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(InputError, match="teleport"):
        read(directory)
    (directory / "_delta_log" / f"{1:020}.json").write_text('{"add": {"pa')
    with pytest.raises(InputError, match="Cannot read the Delta table"):
        read(directory)


@pytest.mark.parametrize(
    ("log", "inside", "kind"),
    [
        ("metadata/v1.metadata.json", "", "Iceberg"),
        ("metadata/00001-a.metadata.json", "data", "Iceberg"),
        (".hoodie/hoodie.properties", "", "Hudi"),
        ("data/.hoodie_partition_metadata", "data", "Hudi"),
    ],
)
def test_plan_rejects_other_transaction_logs(read, saved, tmp_path, log, inside, kind):
    (tmp_path / "data").mkdir()
    parquet.write_table(ROWS, tmp_path / "data" / "0.parquet")
    assert read(tmp_path / inside).shard_rows == [6]
    saved("{}", log)
    with pytest.raises(InputError, match=f"{kind} format"):
        read(tmp_path / inside)


def enable_features(directory, version, *features):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    write_commit(directory, version, {"protocol": protocol})


def prefix_paths(directory, prefix):
    for log_file in (directory / "_delta_log").glob("*.json"):
        actions = [json.loads(line) for line in log_file.read_text().splitlines()]
        for action in actions:
            for kind in {"add", "remove"} & set(action):
                action[kind]["path"] = f"{prefix}/{action[kind]['path']}"
        write_commit(directory, int(log_file.stem), *actions)


@pytest.mark.parametrize("path_form", ["relative", "uri", "no_scheme"])
def test_deletion_vector_applies_to_one_of_equally_named_files(read, tmp_path, storage, path_form):
    directory = tmp_path / "5% é"
    for index, shop in enumerate(["east", "north", "west"]):
        (directory / f"shop={shop}").mkdir(parents=True)
        rows = pa.table({"n": range(10 * index, 10 * index + 10), "y": ["p", "q"] * 5})
        parquet.write_table(rows, directory / f"shop={shop}" / "part-0.parquet")
    partitions = Schema.from_arrow(pa.schema({"shop": pa.string()}))
    convert_to_deltalake(directory, partition_by=partitions, partition_strategy="hive")
    delete_by_vector(directory, [2, 7], file_index=1)
    enable_features(directory, 2, "deletionVectors")
    if path_form != "relative":
        prefix_paths(directory, directory.as_uri().removeprefix("file://" if path_form == "no_scheme" else ""))
    assert sorted(read(directory, target="y").columns["n"]) == [n for n in range(30) if n not in (12, 17)]


def test_absolute_path_outside_the_table_is_rejected(read, tmp_path):
    write_deltalake(tmp_path / "table", ROWS)
    prefix_paths(tmp_path / "table", (tmp_path / "table2").as_uri())
    with pytest.raises(InputError, match=r"table2/.*not in its directory"):
        read(tmp_path / "table")


@pytest.mark.parametrize("prefix", ["s3a://lake", "gs://lake", "abfss://lake@account.dfs.core.windows.net"])
def test_resolve_path_strips_object_store_root(prefix):
    assert delta._resolve_path(f"{prefix}/my%20table/k=a%2520b/0.parquet", "lake/my table") == "k=a%20b/0.parquet"


@pytest.mark.parametrize("feature", ["variantType", "variantType-preview"])
def test_variant_column_is_left_out(read, tmp_path, feature):
    variants = pa.array([{"metadata": b"\x01\x00\x00", "value": b"\x00"}] * 2)
    write_deltalake(tmp_path, pa.table({"n": [1, 2], "event": variants, "y": ["p", "q"]}))
    (metadata,) = read_actions(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][1]["type"] = "variant"
    enable_features(tmp_path, 1, feature, "typeWidening-preview", "variantShredding-preview")
    write_commit(tmp_path, 2, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    table = read(tmp_path)
    assert table.columns == {"n": [1, 2], "y": ["p", "q"]} and "'event'" in table.notices


@pytest.mark.integration
@pytest.mark.parametrize("writer", ["convert_to_deltalake", "timestampNanos"])
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_nanosecond_timestamps_are_read(read, tmp_path, writer, zone):
    times = pa.array([86_400 * 10**9 + 999, -86_400 * 10**9 + 1], pa.timestamp("ns", zone))
    parquet.write_table(pa.table({"time": times, "y": ["p", "q"]}), tmp_path / "0.parquet")
    if writer == "convert_to_deltalake":
        convert_to_deltalake(directory := tmp_path)
        expected = [datetime(1970, 1, 2), datetime(1969, 12, 31)]
    else:  # The switch is process-wide, and reading must not need it.
        script = "import deltalake as d, pyarrow.parquet as p; d.enable_nanosecond_timestamps()\n"
        script += "d.write_deltalake('table', p.read_table('0.parquet'))"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        directory, expected = tmp_path / "table", read(tmp_path / "0.parquet").columns["time"]
    assert [time.replace(tzinfo=None) for time in read(directory).columns["time"]] == [
        time.replace(tzinfo=None) for time in expected
    ]


def test_row_estimate_ignores_tiny_first_commit(tmp_path):
    write_deltalake(tmp_path, pa.table({"n": [0], "y": ["p"]}))
    write_deltalake(tmp_path, pa.table({"n": range(50_000), "y": ["p", "q"] * 25_000}), mode="append")
    assert plan_table(DataSettings(str(tmp_path))).estimated_rows == 50_001
