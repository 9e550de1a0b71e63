"""Job executors, which run a sweep's runs or a cross-validation's folds one job at a time.

An executor computes in the calling thread, in a worker process or on a Ray actor, and keeps its tables open between
jobs. Only the driver writes output files and calls MLflow.
"""

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from fuzzy_core.errors import InputError
from pipeline.console import configure_logging
from pipeline.distributed.capacity import SINGLE_THREAD_ENV
from pipeline.distributed.engine import EngineManager, TableCache, TableRequest

PROCESS_BASE_BYTES = 400 * 2**20  # Python, numba, Arrow and scikit-learn, before any rows.
EXECUTOR_BYTES_PER_CELL = 24  # The typed cells, their bins, and the report's sample.
IDLE_TIMEOUT_SECONDS = 600  # An idle worker exits, so that it does not outlive a killed driver.

_worker_table_cache = TableCache(EngineManager())


class JobExecutor:
    """Executor that computes in the calling thread. Subclasses override `run_job` to compute elsewhere.

    Stages read their table from `table_cache`, after `adapt_request` if it is given. Without a `table_cache`, the
    process that runs the stage opens a local copy.
    """

    def __init__(
        self, table_cache: TableCache | None = None, adapt_request: Callable[[TableRequest], TableRequest] | None = None
    ) -> None:
        self._table_cache = table_cache
        self._adapt_request = adapt_request

    def wait_until_ready(self, timeout: float) -> bool:
        """Wait about `timeout` seconds for the executor to start, and return whether it has."""
        return True

    def run_job[Result](self, job: Callable[[], Result]) -> Result:
        """Return `job()`. Both must be picklable."""
        return job()

    def run_stage[Result](self, function: Callable[..., Result], request: TableRequest, *args: Any) -> Result:
        """Return `function(table, *args)` for the table that `request` describes."""
        if self._table_cache is None:
            return self.run_job(partial(_run_stage_on_copy, function, request, *args))
        if self._adapt_request:
            request = self._adapt_request(request)
        return function(self._table_cache.get_table(request), *args)

    def close(self) -> None:
        """Stop the executor, and abort any job in progress."""


def _run_stage_on_copy[Result](function: Callable[..., Result], request: TableRequest, *args: Any) -> Result:
    return function(_worker_table_cache.get_table(request.with_local_engine()), *args)


class ExecutorReply(NamedTuple):
    """The result or error of a job that ran in another process, with its log records."""

    result: Any
    error: Exception | None
    log_records: list[tuple[int, str, bool]]

    def get_result(self) -> Any:
        """Replay the log records, then return the result or raise the error."""
        for level, message, once in self.log_records:
            logging.getLogger(__name__).log(level, message, extra={"once": once})
        if self.error:
            raise self.error
        return self.result


def run_in_worker(job: Callable[[], Any]) -> ExecutorReply:
    """Run `job`, capturing its log records and any InputError for the driver."""
    handler, result, error = BufferingHandler(capacity=10**6), None, None
    with configure_logging(handler):
        try:
            result = job()
        except InputError as input_error:
            error = input_error
    records = [(record.levelno, record.getMessage(), getattr(record, "once", False)) for record in handler.buffer]
    return ExecutorReply(result, error, records)


def preload_modules(modules: Sequence[str]) -> None:
    """Import `modules`, which takes seconds, before the executor takes a job that another could start at once."""
    for module in modules:
        import_module(module)


class ProcessJobExecutor(JobExecutor):
    """Executor with one worker process on this machine, started after `delay_seconds`."""

    def __init__(self, modules: Sequence[str], delay_seconds: float = 0.0, thread_count: int = 1) -> None:
        super().__init__()
        self._modules = modules
        self._delay_seconds = delay_seconds
        self._environment = dict.fromkeys(SINGLE_THREAD_ENV, str(thread_count))
        self._process_pool: Any = None
        self._startup_future: Future[None] | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def wait_until_ready(self, timeout: float) -> bool:
        if self._startup_future is None and not self._closed.wait(self._delay_seconds):
            self._startup_future = self._submit_call(preload_modules, self._modules)
        return self._startup_future is not None and bool(wait([self._startup_future], timeout).done)

    def run_job[Result](self, job: Callable[[], Result]) -> Result:
        try:
            return self._submit_call(run_in_worker, job).result().get_result()
        except BrokenExecutor as error:
            self._process_pool = None
            raise InputError(
                "The job's process was killed, most likely for lack of memory. engine=local runs one job at a time."
            ) from error

    def _submit_call(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        from joblib.externals.loky import ProcessPoolExecutor

        with self._lock:
            if self._closed.is_set():
                raise KeyboardInterrupt
            if self._process_pool is None:
                self._process_pool = ProcessPoolExecutor(
                    max_workers=1,
                    timeout=IDLE_TIMEOUT_SECONDS,
                    env=self._environment,
                    initializer=signal.signal,  # Ctrl-C reaches the worker too, but the driver terminates it.
                    initargs=(signal.SIGINT, signal.SIG_IGN),
                )
            return self._process_pool.submit(function, *args)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._process_pool:
                self._process_pool.shutdown(kill_workers=True)


@dataclass(frozen=True)
class ResourceRequest:
    """What a sweep needs from its executors."""

    table_requests: Sequence[TableRequest]
    max_parallel_jobs: int
    modules: Sequence[str]  # To import before the first job.
    reads_local_files: bool  # Whether a learner's setting names a file, which other nodes may lack.

    @property
    def max_cells(self) -> int:
        return max(request.cell_count for request in self.table_requests)

    @property
    def executor_bytes(self) -> int:
        return PROCESS_BASE_BYTES + EXECUTOR_BYTES_PER_CELL * self.max_cells
