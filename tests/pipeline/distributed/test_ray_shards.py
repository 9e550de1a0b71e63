import operator
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from threadpoolctl import threadpool_info

from fuzzy_core.errors import InputError
from fuzzy_core.shards import PerShardArgument
from pipeline.distributed.scheduler import run_jobs


@pytest.fixture
def engine(on_cluster):
    return on_cluster(shards=3)


def get_pids(shards):
    return shards.map(lambda _: os.getpid())


def die_once(value, marker):
    if value == 2 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return value


def test_map_and_derive_with_per_shard_arguments(engine):
    derived = engine.create_shards([1, 2, 3]).derive(operator.mul, PerShardArgument([10, 20, 30]))
    assert len(derived) == 3
    assert derived.map(lambda *args: args, "all", PerShardArgument("abc")) == [
        (10, "all", "a"),
        (40, "all", "b"),
        (90, "all", "c"),
    ]


def test_shards_spread_over_worker_nodes(engine):
    nodes = engine.create_shards(range(3)).map(lambda _: ray.get_runtime_context().get_node_id())
    assert set(nodes) == {node["NodeID"] for node in ray.nodes() if node["Resources"].get("CPU")}


def test_shard_count_follows_table_and_cluster(engine, on_cluster):
    assert on_cluster(row_count=1000).shard_count == 1
    assert on_cluster(row_count=400_000).shard_count == 3


@pytest.mark.parametrize("size", [10, 100_000])
def test_arrays_writable_on_actor_and_driver(engine, size):
    array = np.arange(size)
    replies = engine.create_shards([array] * 3).map(
        lambda shard_value, shared_value: (shard_value.flags.writeable, shared_value.flags.writeable, shard_value),
        array,
    )
    assert all(
        shard_value and shared_value and returned.flags.writeable for shard_value, shared_value, returned in replies
    )


class PickleCounter:
    count = 0

    def __reduce__(self):
        PickleCounter.count += 1
        return bytes, (bytes(200_000),)


def test_large_argument_pickled_once_and_counted(engine):
    shards, traffic = engine.create_shards(range(3)), engine.pool.traffic
    sent, calls = traffic.bytes_sent, traffic.calls
    assert shards.map(lambda _, large: len(large), PickleCounter()) == [200_000] * 3
    assert PickleCounter.count == 1
    assert traffic.calls == calls + 1
    assert 600_000 < traffic.bytes_sent - sent < 610_000


def test_table_slice_sent_without_parent(engine):
    table, sent = pa.table({"x": np.arange(100_000)}), engine.pool.traffic.bytes_sent
    slices = [table[:2], table[:0], table[5:6].to_batches()[0]]
    assert engine.create_shards(slices).map(lambda rows: rows) == slices
    assert engine.pool.traffic.bytes_sent - sent < 10_000


def test_actor_uses_one_thread(engine):
    def get_thread_counts(_):
        import numba
        import scipy.linalg  # noqa: F401

        return {pa.cpu_count(), numba.config.NUMBA_NUM_THREADS, *(pool["num_threads"] for pool in threadpool_info())}

    assert engine.create_shards([0]).map(get_thread_counts) == [{1}]


def test_state_freed_with_handle(engine, tmp_path):
    shards = engine.create_shards(range(3))
    directories = shards.derive(lambda _: tempfile.TemporaryDirectory(dir=tmp_path))
    names = directories.derive(lambda directory: Path(directory.name).name)
    assert len(list(tmp_path.iterdir())) == 3
    del directories
    assert all(names.map(len))
    assert list(tmp_path.iterdir()) == []


def test_actor_errors_keep_type_and_traceback(engine):
    def raise_input_error(part):
        if part:
            raise InputError(f"Part {part} is damaged.")

    shards = engine.create_shards(range(3))
    with pytest.raises(InputError) as raised:
        shards.derive(raise_input_error)
    assert (type(raised.value), raised.value.args) == (InputError, ("Part 1 is damaged.",))
    with pytest.raises(ZeroDivisionError) as raised:
        shards.map(lambda part: 1 / part)
    assert "1 / part" in raised.value.__notes__[0]
    assert shards.map(str) == ["0", "1", "2"]


def test_recovery_replays_freed_states(engine, tmp_path):
    large = np.ones(50_000, dtype=int)
    shards = engine.create_shards([large[:1] - 1, large[:1], large[:1] + 1]).derive(lambda one, many: one * many, large)
    shards = shards.derive(lambda many: int(many.mean())).derive(operator.add, PerShardArgument([0, 0, 0]))
    before = get_pids(shards)
    assert shards.map(die_once, tmp_path / "died") == [0, 1, 2]
    assert [old == new for old, new in zip(before, get_pids(shards), strict=True)] == [True, True, False]


def test_recovery_error_is_raised_and_retryable(engine, tmp_path):
    file = tmp_path / "rows"
    file.write_text("rows")
    shards = engine.create_shards([file]).derive(Path.read_text).derive(str.upper)
    file.unlink()
    os.kill(get_pids(shards)[0], signal.SIGKILL)
    with pytest.raises(FileNotFoundError):
        shards.map(str)
    file.write_text("rows")
    assert shards.map(str) == ["ROWS"]


@pytest.fixture
def tree_engine(on_cluster, monkeypatch):
    """Five actors in a tree: 0 > 1 and 2 > (3, 4)."""
    engine = on_cluster(shards=5)
    monkeypatch.setattr(engine.pool, "fan_out", 2)
    return engine


def test_tree_preserves_order_and_reduces_traffic(tree_engine):
    large, traffic = np.ones(100_000, dtype=int), tree_engine.pool.traffic
    shards = tree_engine.create_shards(range(5)).derive(operator.add, PerShardArgument([0, 10, 20, 30, 40]))
    assert shards.map(lambda part, shard_value: (part, shard_value), PerShardArgument("abcde")) == list(
        zip(range(0, 55, 11), "abcde", strict=True)
    )
    sent, received = traffic.bytes_sent, traffic.bytes_received
    sums, count = shards.total(lambda part, shared_value: (part * shared_value, 1), large)
    assert (sums == 110).all() and count == 5
    assert traffic.bytes_sent - sent == pytest.approx(2 * large.nbytes, rel=0.01)
    assert traffic.bytes_received - received == pytest.approx(2 * large.nbytes, rel=0.01)
    with pytest.raises(KeyError, match="33"):
        shards.total(lambda part: {0: 1, 11: 1, 22: 1}[part])


def test_tree_recovers_from_lost_leaf_and_parent(tree_engine, tmp_path):
    shards = tree_engine.create_shards([0, 2, 0, 5, 7]).derive(die_once, tmp_path / "leaf")
    assert shards.total(abs) == 14
    before = get_pids(shards)
    for shard in (2, 3):
        os.kill(before[shard], signal.SIGKILL)
    assert shards.total(abs) == 14
    assert [old == new for old, new in zip(before, get_pids(shards), strict=True)] == [True, True, False, False, True]


def test_concurrent_calls_share_actors(tree_engine):
    shards = tree_engine.create_shards(range(5))
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda k: shards.derive(operator.mul, k).derive(operator.neg).total(abs), range(40))
    assert list(sums) == [10 * k for k in range(40)]
    tree_engine.pool.close()


def test_call_fails_after_max_attempts(engine, monkeypatch):
    monkeypatch.setattr("pipeline.distributed.ray_shards.MAX_CALL_ATTEMPTS", 2)
    shards = engine.create_shards([0])
    with pytest.raises(InputError, match="lost its actor 2 times"):
        shards.map(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert shards.map(str) == ["0"]


def test_map_parts_bounds_prefetch_and_recovers(engine, tmp_path):
    consumed = []
    parts = (consumed.append(number) or number for number in range(40))
    for number, result in enumerate(engine.map_parts(die_once, parts, tmp_path / "died")):
        assert result == number
        assert len(consumed) <= number + 2 * engine.shard_count
    assert number == 39
    assert (tmp_path / "died").exists()


def test_run_jobs_uses_every_free_cpu(engine, on_cluster, tmp_path):
    def wait_for_three_processes(index):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
        return index, os.getpid()

    jobs = [partial(wait_for_three_processes, index) for index in range(6)]
    results = run_jobs(on_cluster(shards=1), jobs, lambda *_: None)
    assert [job for job, _ in results] == list(range(6))
    assert len({pid for _, pid in results}) == 3


def test_oversized_table_rejected_immediately(on_cluster):
    with pytest.raises(InputError, match=r"cannot hold this job.* 6\.4 GB on 3 node"):
        on_cluster(row_count=10**9, wait_seconds=10**6)


def test_streamed_table_needs_no_memory(engine, on_cluster):
    assert on_cluster(row_count=10**9, streamed=True).shard_count == 3


def test_busy_cluster_times_out(on_cluster, engine):
    engine.pool.close()
    competing_group = placement_group([{"CPU": 1}] * 3)
    assert competing_group.wait(30)
    with pytest.raises(InputError, match="too busy"):
        on_cluster(wait_seconds=1)
    remove_placement_group(competing_group)
    assert on_cluster().create_shards([1]).map(str) == ["1"]
