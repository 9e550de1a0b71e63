"""Create the executors of a sweep or a cross-validation, and schedule its jobs on them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from pipeline.distributed.engine import Engine, EngineManager, LocalEngine, TableCache, TableRequest, should_use_ray
from pipeline.distributed.executors import JobExecutor, ProcessJobExecutor, ResourceRequest

SMALL_TABLE_CELLS = 5_000_000  # Up to this size a job is fastest on one CPU, with a copy of the table.
TINY_TABLE_CELLS = 100_000
SPAWN_DELAY_SECONDS = 1.0  # On a tiny table, a sweep that ends sooner starts no process.
MIN_SPAWN_WORK_SECONDS = 5.0  # A new process spends about two seconds on imports and on loading kernels.
READY_POLL_SECONDS = 0.2
THREAD_JOIN_TIMEOUT_SECONDS = 15.0  # For interrupted jobs to end their MLflow runs.


def run_on_executors[Result](
    jobs: Sequence[Callable[[JobExecutor], Result]], executors: Sequence[JobExecutor], stop_event: threading.Event
) -> list[Result]:
    """Call each job with the next free executor, and return the results in order.

    The calling thread serves the first executor. After a job fails no other starts, and the error of the first failed
    job is raised. Ctrl-C sets `stop_event` and closes every executor.
    """
    pending = deque(enumerate(jobs))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    startup_errors: list[BaseException] = []

    def consume_jobs(executor: JobExecutor, captured_type: type[BaseException]) -> None:
        while pending and not errors and not stop_event.is_set():
            try:
                if not executor.wait_until_ready(READY_POLL_SECONDS):
                    continue
                index, job = pending.popleft()
            except captured_type as error:  # The executor did not start, or another took the last job.
                startup_errors.append(error)
                return
            try:
                results[index] = job(executor)
            except captured_type as error:
                errors[index] = error

    threads = [threading.Thread(target=consume_jobs, args=(e, BaseException), daemon=True) for e in executors[1:]]
    try:
        for thread in threads:
            thread.start()
        consume_jobs(executors[0], Exception)
        for thread in threads:
            thread.join()
    except BaseException:
        stop_event.set()
        for executor in executors:
            executor.close()
        for thread in threads:
            thread.join(THREAD_JOIN_TIMEOUT_SECONDS)
        raise
    if len(results) < len(jobs):
        raise errors[min(errors)] if errors else startup_errors[-1]
    return [results[index] for index in range(len(jobs))]


def run_jobs[Result](
    engine: Engine, jobs: Sequence[partial[Result]], on_progress: Callable[[int, int], None]
) -> list[Result]:
    """Run independent, picklable `jobs` on the CPUs that `engine` may use, and return the results in order.

    `on_progress` receives the number of finished jobs and the total.
    """
    done_count, lock = 0, threading.Lock()

    def run_and_report(job: Callable[[], Result], executor: JobExecutor) -> Result:
        nonlocal done_count
        result = executor.run_job(job)
        with lock:
            done_count += 1
            on_progress(done_count, len(jobs))
        return result

    on_progress(0, len(jobs))
    pending = [partial(run_and_report, job) for job in jobs]
    results, executors = [], [JobExecutor()]
    if not isinstance(engine, LocalEngine):
        from pipeline.distributed.ray_executors import create_shard_actor_executors

        executors = create_shard_actor_executors(engine, len(jobs))
    elif engine.may_spawn and len(jobs) > 2:
        # The first job compiles the kernels once for all processes, and shows whether starting them is worth the time.
        start_time = time.perf_counter()
        results.append(pending.pop(0)(executors[0]))
        if (time.perf_counter() - start_time) * len(pending) > MIN_SPAWN_WORK_SECONDS:
            from joblib import cpu_count

            count, modules = min(len(pending), cpu_count()), [jobs[0].func.__module__]
            executors += [ProcessJobExecutor(modules, thread_count=cpu_count() // count) for _ in range(count - 1)]
    try:
        return results + run_on_executors(pending, executors, threading.Event())
    finally:
        for executor in executors:
            executor.close()


def create_executors(resources: ResourceRequest, engines: EngineManager, tables: TableCache) -> list[JobExecutor]:
    """Create as many executors as a sweep has resources for. A single executor gives each job the whole engine.

    Each executor of a small table is a process with its own copy. Those of a large table are driver threads that share
    one set of shards.
    """
    requests, sequential = resources.table_requests, [JobExecutor(tables)]
    settings = {replace(request.engine, shards=None) for request in requests}
    uses_ray = {should_use_ray(request.engine, request.cell_count) for request in requests}
    if resources.max_parallel_jobs < 2 or len(settings) > 1 or len(uses_ray) > 1 or requests[0].engine.name == "local":
        return sequential
    if not uses_ray.pop():
        return _create_local_executors(resources, tables) or sequential
    pool = engines.connect_to_ray(requests[0].engine.address)
    from pipeline.distributed import ray_executors

    if resources.max_cells <= SMALL_TABLE_CELLS and not resources.reads_local_files:
        return ray_executors.create_ray_executors(resources, pool.environment) or sequential
    if len({request.cache_key for request in requests}) > 1:
        return sequential
    count = ray_executors.count_jobs_sharing_shards(requests[0].cell_count, resources.max_parallel_jobs)
    return [JobExecutor(tables, lambda request: replace(request, parallel_jobs=count)) for _ in range(count)]


def _create_local_executors(resources: ResourceRequest, tables: TableCache) -> list[JobExecutor]:
    """Create worker processes, and make the driver an executor too so that no job waits for a process to start."""
    import joblib
    import psutil

    max_in_memory = psutil.virtual_memory().available // resources.executor_bytes
    count = min(resources.max_parallel_jobs, joblib.cpu_count(), max_in_memory)
    delay = SPAWN_DELAY_SECONDS if resources.max_cells <= TINY_TABLE_CELLS else 0.0
    workers = [ProcessJobExecutor(resources.modules, delay) for _ in range(count - 1)]
    return [JobExecutor(tables, TableRequest.with_local_engine), *workers] if workers else []
