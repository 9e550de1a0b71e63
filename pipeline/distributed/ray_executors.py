"""Job executors on Ray: dedicated actors for a sweep's runs, and the shard actors for a run's folds."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from threadpoolctl import threadpool_limits

from fuzzy_core.errors import InputError
from pipeline.distributed import cluster
from pipeline.distributed.autoscaler import ResourceWait, has_autoscaler
from pipeline.distributed.capacity import SINGLE_THREAD_ENV, estimate_shard_count, estimate_shard_memory
from pipeline.distributed.engine import Engine
from pipeline.distributed.executors import JobExecutor, ResourceRequest, preload_modules, run_in_worker
from pipeline.distributed.ray_shards import LineageStep, RayEngine, ShardRequest, iter_results
from pipeline.distributed.rpc import SerializedCall, put_if_large, serialize_value

MAX_ACTOR_RESTARTS = 3
MAX_JOBS_SHARING_SHARDS = 4  # Beyond this, the driver's threads wait for each other more than for the shards.
CLOSE_POLL_SECONDS = 0.2


class ExecutorActor:
    """Actor whose only state is a cache of tables, so that Ray can restart it on any node and retry the call."""

    def __init__(self, modules: Sequence[str]) -> None:
        pa.set_cpu_count(1)
        preload_modules(modules)
        threadpool_limits(1)

    def run_job(self, payload: bytes) -> bytes:
        return serialize_value(run_in_worker(pickle.loads(payload)))


class RayJobExecutor(JobExecutor):
    """Executor with its own actor, which Ray starts when a CPU is free."""

    def __init__(self, actor: Any, wait: ResourceWait) -> None:
        super().__init__()
        self._actor = actor
        self._ready_ref = actor.__ray_ready__.remote()
        self._wait = wait

    def wait_until_ready(self, timeout: float) -> bool:
        if ray.wait([self._ready_ref], timeout=timeout)[0]:
            return True
        self._wait.poll_launches()
        if self._wait.has_expired:
            raise InputError(
                "The cluster had no free CPU for this sweep. Try later, or raise engine.wait_seconds."
                + self._wait.format_launch_status()
            )
        return False

    def run_job[Result](self, job: Callable[[], Result]) -> Result:
        try:
            return pickle.loads(ray.get(self._actor.run_job.remote(serialize_value(job)))).get_result()
        except RayTaskError as error:
            raise error.cause from error
        except (RayActorError, OutOfMemoryError) as error:
            raise InputError(
                f"The job lost its actor: {str(error).strip().splitlines()[-1]}\n"
                "Every node needs this version of hedgerules, and memory for the table."
            ) from error

    def close(self) -> None:
        ray.kill(self._actor)


class ShardActorExecutor(JobExecutor):
    """Executor that borrows a shard's actor, because the shards of a run may hold every CPU of the cluster."""

    def __init__(self, pool: cluster.ActorPool, shard: int) -> None:
        super().__init__()
        self._pool = pool
        self._shard = shard
        self._closed = threading.Event()

    def run_job[Result](self, job: Callable[[], Result]) -> Result:
        step = LineageStep(SerializedCall.from_function(job, [], shard_count=0))
        request = ShardRequest(self._pool, self._shard, step, put_if_large(step.call.shared_payload), ())
        while not request.exchange.wait_for_reply(CLOSE_POLL_SECONDS):
            if self._closed.is_set():
                raise KeyboardInterrupt
        return next(iter_results(self._pool, deque([request])))

    def close(self) -> None:
        self._closed.set()


def create_shard_actor_executors(engine: Engine, job_count: int) -> list[JobExecutor]:
    """Create an executor for each shard of `engine`, and for each other free CPU, up to `job_count`."""
    assert isinstance(engine, RayEngine)
    free, memory = engine.pool.get_available_resources(), engine.pool.actor_memory
    max_count = int(min(_count_actor_slots(memory), free.cpus, free.memory // memory))
    count = min(job_count, max(max_count, engine.shard_count))
    engine.pool.start_actors(count)
    return [ShardActorExecutor(engine.pool, shard) for shard in range(count)]


def create_ray_executors(resources: ResourceRequest, environment: Mapping[str, str]) -> list[JobExecutor]:
    """Create an executor for each CPU with enough memory. An autoscaler adds nodes for the actors that are pending."""
    count = resources.max_parallel_jobs
    if not has_autoscaler():
        count = min(count, _count_actor_slots(resources.executor_bytes))
    if count < 2:
        return []
    actor_class = ray.remote(ExecutorActor).options(
        num_cpus=1,
        memory=resources.executor_bytes,
        max_restarts=MAX_ACTOR_RESTARTS,
        max_task_retries=MAX_ACTOR_RESTARTS,
        runtime_env={"env_vars": {**environment, **SINGLE_THREAD_ENV}},  # Importing this module already loads numba.
    )
    wait = ResourceWait(resources.table_requests[0].engine.wait_seconds)
    return [RayJobExecutor(actor_class.remote(resources.modules), wait) for _ in range(count)]


def _count_actor_slots(memory: int) -> int:
    """Count the actors with one CPU and `memory` bytes that the idle cluster could hold."""
    return int(sum(min(node.cpus, node.memory // memory) for node in cluster.get_node_resources()))


def count_jobs_sharing_shards(cell_count: int, max_jobs: int) -> int:
    """Count the jobs whose states fit on one set of shards, which then work for one while the driver runs another."""
    free = cluster.get_free_resources()
    shard_count = max(1, min(estimate_shard_count(cell_count), int(free.cpus)))
    for job_count in range(min(max_jobs, MAX_JOBS_SHARING_SHARDS), 1, -1):
        if shard_count * estimate_shard_memory(job_count * cell_count, shard_count) < free.memory:
            return job_count
    return 1
