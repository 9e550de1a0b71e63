"""train, evaluate, predict and monitor through engine.address, and tables in object storage."""

import json
import os
import signal
import subprocess
import sys

import boto3
import pyarrow as pa
import pytest
import ray
from pyarrow import csv, parquet

from benchmarks.tables import make_loans
from fuzzy_core.model.serialization import write_model
from pipeline.commands import predict
from pipeline.config.schema import EngineSettings
from pipeline.data import DataSettings, open_table, plan_table
from pipeline.distributed.cluster import TrafficStats
from pipeline.distributed.engine import EngineManager
from tests.by_hand import make_classification_model

FAST_OVERRIDES = ("tracking=none", "learner.generations=2", "learner.population=4")
S3_KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def pool(cluster):
    with EngineManager() as engines:
        yield engines.connect_to_ray(cluster.address)


@pytest.fixture
def address_override(cluster, pool, monkeypatch):
    """Make all commands in this process share one pool of actors, and return the engine.address override."""
    monkeypatch.setattr(EngineManager, "connect_to_ray", lambda *_: pool)
    return f"engine.address={cluster.address}"


@pytest.fixture
def table(tmp_path):
    csv.write_csv(make_loans(3000).sort_by("class"), tmp_path / "loans.csv")
    return "data.path=loans.csv"


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_commands_on_ray_and_threads_match_local(hedgerules, address_override, table, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.commands.predict.PREDICT_PART_ROWS", 200)
    engines = {"local": ["engine=local"], "threads": ["engine.shards=2"], "ray": [address_override, "engine.shards=2"]}
    for name, engine in engines.items():
        hedgerules("train", table, *FAST_OVERRIDES, *engine, "folds=2", f"output={name}")
        scoring = [table, "model=local/model.json", "tracking=none", *engine]
        for output in ("p.csv", "parts"):
            hedgerules("predict", *scoring, "keep=[customer_id]", f"output={name}/{output}")
        for command in ("evaluate", "monitor"):
            hedgerules(command, *scoring, f"output={name}/{command}")

    def read_results(directory):
        files = [directory / name for name in ("model.json", "p.csv", "evaluate/metrics.json", "monitor/drift.json")]
        log_loss = json.loads((directory / "metrics.json").read_text())["log_loss"]  # From folds that ran in parallel.
        return [file.read_bytes() for file in files], read_files(directory / "parts"), log_loss

    assert read_results(tmp_path / "ray") == read_results(tmp_path / "local") == read_results(tmp_path / "threads")


def test_actors_write_parts_once_despite_killed_actor(hedgerules, address_override, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.commands.predict.PREDICT_PART_ROWS", 25_000)
    write_model(make_classification_model(([["purpose", "is", "car"]], 0, 9)), "model.json")
    parquet.write_table(pa.table({"id": range(100_000), "purpose": ["car", "study"] * 50_000}), "new.parquet")
    command = ["predict", "model=model.json", "data.path=new.parquet", "keep=[id]"]
    hedgerules(*command, "output=local")
    marker = tmp_path / "killed"

    def die_once_while_writing(indexed_part, scorer, directory):
        if indexed_part[0] == 1 and not marker.exists():
            with directory.open_part(1, scorer.build_schema()) as write:
                write(next(scorer.iter_batches(indexed_part[1]))[0])
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return predict._write_part(indexed_part, scorer, directory)  # The actor's module is not patched.

    monkeypatch.setattr(predict, "_write_part", die_once_while_writing)
    monkeypatch.setattr(pool, "traffic", TrafficStats())
    hedgerules(*command, address_override, "engine.shards=2", "output=ray")
    assert marker.exists() and read_files(tmp_path / "ray") == read_files(tmp_path / "local")
    assert parquet.read_table("ray")["id"].to_pylist() == list(range(100_000))
    assert pool.traffic.bytes_received < 20_000  # The scored rows take 3 MB.


def test_actors_read_and_write_object_storage(hedgerules, cluster, address_override, serving, tmp_path, monkeypatch):
    for name, value in S3_KEYS.items():
        monkeypatch.setenv(name, value)
    rows = make_loans(30_000)
    moto = [sys.executable, "-m", "moto.server", "--host=127.0.0.1"]
    with serving(lambda port: [*moto, f"--port={port}"], stderr=subprocess.DEVNULL) as url, EngineManager() as engines:
        s3 = boto3.client("s3", endpoint_url=url, region_name="us-east-1")
        s3.create_bucket(Bucket="tables")
        for first in (0, 15_000):
            parquet.write_table(rows[first : first + 15_000], tmp_path / "part", row_group_size=5000)
            s3.upload_file(tmp_path / "part", "tables", f"loans/{first:05}.parquet")
        uri = f"s3://tables/loans?scheme=http&endpoint_override={url.removeprefix('http://')}&region=us-east-1"
        engine = engines.select_engine(EngineSettings(address=cluster.address, shards=3), *rows.shape)
        engine.pool.traffic = TrafficStats()
        shards = open_table(plan_table(DataSettings(path=uri)), engine.create_shards, 3)
        ages = shards.map(lambda source: sum(batch["age"].to_numpy().sum() for batch in source.iter_batches(["age"])))
        assert len(set(shards.map(lambda _: ray.get_runtime_context().get_node_id()))) == 3
        assert engine.pool.traffic.bytes_sent + engine.pool.traffic.bytes_received < rows.nbytes / 20

        monkeypatch.setattr("pipeline.commands.predict.PREDICT_PART_ROWS", 10_000)
        write_model(make_classification_model(([["purpose", "is", "car"]], 0, 9)), "model.json")
        command = ["predict", "model=model.json", f"data.path={uri}", "keep=[customer_id]", address_override]
        hedgerules(*command, f"output={(output := uri.replace('/loans?', '/scored?'))}")
        keys = [item["Key"] for item in s3.list_objects_v2(Bucket="tables", Prefix="scored/")["Contents"]]
        assert [key for key in keys if key != "scored/"] == [
            "scored/_SUCCESS",
            *(f"scored/scored-00000{index}.parquet" for index in range(3)),
        ]
        assert parquet.read_table(output)["customer_id"].to_pylist() == rows["customer_id"].to_pylist()
        assert "earlier result" in hedgerules(*command, f"output={output}", status=2).err
    assert all(ages)
    assert sum(ages) == rows["age"].to_numpy().sum()
