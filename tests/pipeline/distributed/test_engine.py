import os
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from fuzzy_core.errors import InputError
from fuzzy_core.shards import PerShardArgument
from pipeline.config.schema import EngineSettings
from pipeline.distributed import executors, scheduler
from pipeline.distributed.engine import MAX_THREADS, MIN_RAY_TRAINING_CELLS, EngineManager, should_use_ray


def select_engine(row_count=100, **settings):
    with EngineManager() as engines:
        return engines.select_engine(EngineSettings(**settings), row_count, 1)


@pytest.mark.integration
def test_select_engine_small_table_does_not_import_ray():
    script = """
import sys
from pipeline.distributed.engine import EngineManager, EngineSettings
with EngineManager() as engines:
    engine = engines.select_engine(EngineSettings(), 20_000, 10)
print(engine.name, engine.create_shards([1, 2]).map(str), "ray" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "local ['1', '2'] False\n"


@pytest.mark.parametrize(
    ("core_count", "cell_count", "is_scoring", "in_job", "expected"),
    [
        (2, 10**11, False, False, False),  # Threads use the same cores, and start at once.
        (64, 71_000_000, False, False, False),
        (64, 500_000_000, False, False, True),
        (64, 500_000_000, True, False, False),
        (64, 10**10, True, False, True),
        (2, 100, False, True, True),  # Folds and sweeps use the workers.
        (2, 100, True, True, False),
        (2, 71_000_000, True, True, True),
    ],
)
def test_should_use_ray_auto(core_count, cell_count, is_scoring, in_job, expected, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: core_count)
    if in_job:
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert should_use_ray(EngineSettings(), cell_count, is_scoring) == expected
    assert should_use_ray(EngineSettings(address="auto"), cell_count, is_scoring)


@pytest.mark.parametrize(
    ("settings", "row_count", "shard_count", "thread_count"),
    [
        ({}, 1000, 1, 1),
        ({}, 300_000, 3, 3),
        ({}, 10**7, MAX_THREADS, MAX_THREADS),
        ({"name": "local"}, 10**7, 1, 1),
        ({"name": "local", "shards": 20}, 1000, 20, 16),
    ],
)
def test_local_engine_thread_count(settings, row_count, shard_count, thread_count, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    engine = select_engine(row_count, **settings)
    assert (engine.shard_count, engine.thread_count) == (shard_count, thread_count)


def test_local_engine_runs_shards_concurrently_in_order(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 3)
    engine, barrier = select_engine(name="local", shards=3), threading.Barrier(3, timeout=30)

    def add_after_barrier(state, addend):
        barrier.wait()
        return state + addend

    shards = engine.create_shards([1, 2, 3]).derive(add_after_barrier, PerShardArgument([10, 20, 30]))
    assert shards.map(add_after_barrier, 100) == [111, 122, 133]
    assert shards.total(add_after_barrier, 0) == 66
    assert list(engine.map_parts(add_after_barrier, range(6), 1)) == [1, 2, 3, 4, 5, 6]


def test_select_engine_local_ignores_size_and_rejects_address():
    assert select_engine(MIN_RAY_TRAINING_CELLS, name="local", shards=3).shard_count == 3
    with pytest.raises(InputError, match=r"Leave out engine\.address"):
        select_engine(name="local", address="127.0.0.1:6379")


def test_select_engine_rejects_dashboard_address():
    with pytest.raises(InputError, match="hedgerules submit"):
        select_engine(address="http://127.0.0.1:8265")


def test_select_engine_rejects_unreachable_address():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Nothing answers"):
            select_engine(address=f"127.0.0.1:{unused_socket.getsockname()[1]}")


@pytest.mark.integration
@pytest.mark.parametrize(("name", "uses_processes"), [("auto", True), ("local", False)])
def test_run_jobs_uses_processes_and_preserves_order(name, uses_processes, monkeypatch):
    # Or the driver would finish these short jobs before a process had started.
    monkeypatch.setattr(
        executors.JobExecutor, "wait_until_ready", lambda _, timeout: not uses_processes or time.sleep(timeout)
    )
    monkeypatch.setattr(scheduler, "MIN_SPAWN_WORK_SECONDS", 0)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    jobs, progress = [partial(lambda index: (10 * index, os.getpid()), index) for index in range(5)], []
    results = scheduler.run_jobs(select_engine(name=name), jobs, lambda *counts: progress.append(counts))
    assert progress == [(done_count, 5) for done_count in range(6)]
    assert [value for value, _ in results] == [0, 10, 20, 30, 40]
    assert any(pid != os.getpid() for _, pid in results) == uses_processes


def test_run_on_executors_raises_error_of_first_failed_job():
    second_started, started = threading.Event(), []

    def fail(index, executor):
        started.append(index)
        if index == 0:
            assert second_started.wait(30)
            time.sleep(0.05)
        second_started.set()
        raise InputError(f"job {index}")

    jobs = [partial(fail, index) for index in range(4)]
    with pytest.raises(InputError, match="job 0"):
        scheduler.run_on_executors(jobs, [executors.JobExecutor(), executors.JobExecutor()], threading.Event())
    assert sorted(started) == [0, 1]
