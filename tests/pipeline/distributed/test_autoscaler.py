"""Jobs on a cluster that starts with no workers, under Ray's real autoscaler."""

import itertools
import time

import pytest
import ray
from pyarrow import parquet
from ray.util import placement_group_table

from benchmarks.tables import make_loans
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import serialize_model
from pipeline.config.schema import EngineSettings
from pipeline.data import DataSettings, open_table, plan_table
from pipeline.distributed.engine import EngineManager
from pipeline.distributed.ray_shards import RayShards
from tests.autoscaling import QUOTA_ERROR, WORKER_MEMORY_BYTES, run_autoscaling_cluster

pytestmark = [pytest.mark.system, pytest.mark.integration]

TWO_WORKER_CELLS = 320_000_000  # As one shard, these exceed a worker's memory. Two shards need a worker each.


def list_worker_ids():
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def kill_workers(cluster, node_ids):
    for node_id in node_ids:
        cluster.kill_worker(node_id)
    while set(node_ids) & set(list_worker_ids()):
        time.sleep(0.2)


@pytest.fixture(scope="module")
def connected_cluster():
    with run_autoscaling_cluster() as cluster, EngineManager() as engines:
        engines.connect_to_ray(cluster.address)
        yield cluster


@pytest.fixture
def empty_cluster(connected_cluster, monkeypatch):
    monkeypatch.setattr("pipeline.distributed.cluster.AUTOSCALER_TIMEOUT_SECONDS", 5)  # It updates every second here.
    connected_cluster.set_quota(0)
    kill_workers(connected_cluster, list_worker_ids())
    return connected_cluster


@pytest.fixture
def select_engine(empty_cluster):
    with EngineManager() as engines:
        yield lambda **settings: engines.select_engine(
            EngineSettings(address=empty_cluster.address, **settings), TWO_WORKER_CELLS, 1
        )


def get_largest_bundle_memory():
    return max(
        bundle.get("memory", 0) for group in placement_group_table().values() for bundle in group["bundles"].values()
    )


def test_fixed_shards_request_nodes_for_memory(empty_cluster, select_engine):
    empty_cluster.set_quota(3)
    engine = select_engine(shards=2)  # One worker has the CPUs for both.
    assert len({worker.reservation.node_id for worker in engine.pool.workers.values()}) == 2
    with pytest.raises(InputError, match=r"needs 1 x 1\.5 GB.*at most 1\.1 GB on one"):
        select_engine(shards=1, wait_seconds=10**6)
    assert get_largest_bundle_memory() <= WORKER_MEMORY_BYTES


def test_failed_launches_reported_at_one_deadline(empty_cluster, select_engine):
    wait_seconds, start_time = 8, time.monotonic()
    with pytest.raises(InputError, match=f"No node with CPUs joined.*\n.*'worker'.*{QUOTA_ERROR}") as error:
        select_engine(wait_seconds=wait_seconds)
    assert wait_seconds < time.monotonic() - start_time < 2 * wait_seconds
    assert "GB" not in str(error.value)
    assert get_largest_bundle_memory() <= WORKER_MEMORY_BYTES


def test_partial_quota_and_lost_worker_give_local_model(empty_cluster, select_engine, tmp_path, monkeypatch, caplog):
    parquet.write_table(make_loans(3000), tmp_path / "loans.parquet")
    plan = plan_table(DataSettings(path=str(tmp_path / "loans.parquet")))

    def fit_model(shards):
        return serialize_model(HedgeRuleClassifier(generations=1).fit_shards(shards, plan.roles).model_)

    empty_cluster.set_quota(2)
    start_time = time.monotonic()
    engine = select_engine(wait_seconds=300)
    assert time.monotonic() - start_time < 300
    assert engine.shard_count == 2 and QUOTA_ERROR in caplog.text

    lost_node_id = engine.pool.workers[0].reservation.node_id
    call_counter, sum_results = itertools.count(), RayShards.total

    def kill_worker_then_sum(shards, *args):
        if next(call_counter) == 5:
            kill_workers(empty_cluster, [lost_node_id])
        return sum_results(shards, *args)

    monkeypatch.setattr(RayShards, "total", kill_worker_then_sum)
    assert fit_model(open_table(plan, engine.create_shards, 2)) == fit_model(open_table(plan))
    assert "Lost the actor of shard 0" in caplog.text
    assert len(list_worker_ids()) == 2 and lost_node_id not in list_worker_ids()
    assert get_largest_bundle_memory() <= WORKER_MEMORY_BYTES
