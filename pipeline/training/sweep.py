"""Run the jobs of `train` and `evaluate`: a single run, or a sweep."""

import logging
import math
import os
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec
from threadpoolctl import threadpool_limits

from fuzzy_core.errors import InputError
from pipeline.config.app import HydraApp, Job
from pipeline.config.overrides import decode_keys
from pipeline.config.schema import RunSettings, get_learner_files, resolve_estimator_class
from pipeline.console import configure_logging, sanitize_streams
from pipeline.data import DataSettings, TablePlan, plan_table
from pipeline.data.storage import Location
from pipeline.distributed.engine import EngineManager, TableCache
from pipeline.distributed.executors import JobExecutor, ResourceRequest
from pipeline.distributed.scheduler import create_executors, run_on_executors
from pipeline.errors import EXPECTED_ERRORS, format_error, get_exit_status
from pipeline.progress import log_compilation
from pipeline.results import Metrics, find_loss_name
from pipeline.tracking import Tracker, open_tracker
from pipeline.training import output
from pipeline.training.checkpoint import get_checkpoint_directory
from pipeline.training.fitting import check_run_settings
from pipeline.training.output import format_comparison_table, format_run_result, format_weight_note
from pipeline.training.run import TrainingRun, build_table_request

log = logging.getLogger(__name__)

SEARCH_RESULT_FILE = "optimization_results.yaml"  # Where Hydra's sweeper plugins put the best settings.


class JobResult(msgspec.Struct):
    """Result of one job, passed through a scratch file because Hydra returns it only to the sweeper."""

    number: int
    label: str
    status: int = 0
    metrics: Metrics = {}
    run_id: str | None = None
    weight_column: str | None = None
    comparison_key: str = ""  # Equal for jobs whose losses can be compared.
    output_directory: str = ""
    checkpoint_directory: str = ""


def run_sweep(command: str, app: HydraApp, scratch: Path) -> int:
    jobs = app.jobs
    _check_sweep(app)
    directories = output.SweepDirectories.from_jobs(command, jobs, app.is_search)
    root = directories.get_root(jobs[0])
    root.check_writable(as_directory=True)
    tracker = open_tracker(jobs[0].settings.tracking, command)
    with tracker.start_run(output.format_sweep_name(jobs)) as parent:
        sweep = Sweep(command, parent, directories, None if app.is_search else len(jobs), scratch)
        with ExitStack() as stack:
            app.run_jobs(_LocalRunner(sweep, jobs, stack) if app.launches_in_process else sweep, scratch)
        status = sweep.report_results()
        search_result = scratch / SEARCH_RESULT_FILE
        if search_result.is_file() and any(not result.status for result in sweep.load_results()):
            (root / SEARCH_RESULT_FILE).write_bytes(decode_keys(search_result.read_text("utf-8")).encode())
    if parent.run_url:
        print(f"MLflow run: {parent.run_url}")
    return status


def _check_sweep(app: HydraApp) -> None:
    if any(key.partition(".")[0] == "tracking" for key in app.jobs[0].swept_overrides):
        raise InputError("A sweep is recorded in one store. Give each tracking setting one value.")
    if app.is_search and any(job.settings.validation == "none" for job in app.jobs):
        raise InputError("A search minimises the held-out loss, so it cannot have validation=none.")


@dataclass(frozen=True)
class Sweep:
    """A sweep's shared state. It is also the picklable job runner that a launcher plugin sends to its workers."""

    command: str
    parent_tracker: Tracker
    directories: output.SweepDirectories
    job_count: int | None
    scratch_directory: Path
    working_directory: Path = field(default_factory=Path.cwd)

    def run_job(self, job: Job) -> float | None:
        if self.working_directory.is_dir():  # A plugin may reuse a worker that started in another directory.
            os.chdir(self.working_directory)
        with sanitize_streams(), configure_logging(), EngineManager() as engines:
            run = replace(self.create_run(job), quiet=True)
            return self.execute_run(job, run, plan_table, JobExecutor(TableCache(engines)))

    def side_by_side[Result](self, launches: Sequence[Callable[[], Result]], max_jobs: int | None) -> list[Result]:
        return [launch() for launch in launches]

    def create_run(self, job: Job) -> TrainingRun:
        name = output.format_run_name(job.settings, job.swept_overrides)
        return TrainingRun(self.command, job.settings, name, self.directories.get_job_directory(job), in_sweep=True)

    def execute_run(
        self, job: Job, run: TrainingRun, get_plan: Callable[[DataSettings], TablePlan], executor: JobExecutor
    ) -> float | None:
        """Execute `run`, save its JobResult and return its loss. A failed job has an infinite loss."""
        result = JobResult(job.number, output.format_overrides(job.swept_overrides))
        log.info(f"Run {job.number + 1}{f' of {self.job_count}' if self.job_count else ''}: {result.label}")
        try:
            run_result, tracker = run.execute(partial(get_plan, job.settings.data), executor, self.parent_tracker)
        except EXPECTED_ERRORS as error:
            log.error(f"{result.label}: {format_error(error)}")
            result.status = get_exit_status(error)
            self._save_result(result)
            return math.inf
        data, quantile = job.settings.data, job.settings.learner.get("quantile")
        power = job.settings.learner.get("power")  # Deviances of different powers are not comparable.
        result.metrics = run_result.metrics
        result.run_id = tracker.run_id
        result.weight_column = run_result.validation.weight_column
        result.comparison_key = repr(
            (data.path, data.test_path, run_result.summary.target, result.weight_column, data.exposure, quantile, power)
        )
        result.output_directory = str(run.output_directory)
        result.checkpoint_directory = str(get_checkpoint_directory(run.output_directory))
        self._save_result(result)
        return run_result.loss

    def _save_result(self, result: JobResult) -> None:
        file = Location.from_path(self.scratch_directory) / f"job-{result.number}.json"
        file.write_bytes(msgspec.json.encode(result))

    def load_results(self) -> list[JobResult]:
        files = self.scratch_directory.glob("job-*.json")
        results = (msgspec.json.decode(file.read_bytes(), type=JobResult) for file in files)
        return sorted(results, key=lambda result: result.number)

    def report_results(self) -> int:
        """Print and record the results, and return the exit status."""
        results = self.load_results()
        finished = [result for result in results if not result.status]
        for result in finished:
            shutil.rmtree(result.checkpoint_directory, ignore_errors=True)
        metrics_by_label = [(result.label, result.metrics) for result in results]
        lines = format_weight_note({result.weight_column for result in finished})
        if best := _find_best_result(finished):
            name = find_loss_name(best.metrics) or ""
            loss = f"{name.replace('_', ' ')} {best.metrics[name]:.4g}"
            lines.append(f"Best run: {best.label} ({loss}), in {best.output_directory}")
        print(text := "\n".join([format_comparison_table(metrics_by_label), *lines]))
        description = "\n".join([*lines, *output.format_comparison_list(metrics_by_label)])
        status = max((result.status for result in results), default=0)
        self.parent_tracker.log_sweep(text, description, bool(status), best.run_id if best else None)
        return status


def _find_best_result(results: Sequence[JobResult]) -> JobResult | None:
    """Return the result with the lowest held-out loss, or None if the losses are not comparable."""
    losses = {find_loss_name(result.metrics) for result in results}
    if len(losses) != 1 or len({result.comparison_key for result in results}) > 1 or not (name := losses.pop()):
        return None
    return min(results, key=lambda result: result.metrics[name])


class _LocalRunner:
    """Job runner that drives each job from this process, in its executor's thread."""

    def __init__(self, sweep: Sweep, jobs: Sequence[Job], stack: ExitStack) -> None:
        self._sweep = sweep
        self._jobs = jobs
        self._exit_stack = stack
        self._engines = stack.enter_context(EngineManager())
        self._table_cache = TableCache(self._engines)
        self._executors: list[JobExecutor] = []
        self._plans: dict[str, TablePlan] = {}
        self._stop_event = threading.Event()
        self._thread_local = threading.local()
        self._hydra_lock = threading.Lock()  # Hydra's state is global.

    def side_by_side[Result](self, launches: Sequence[Callable[[], Result]], max_jobs: int | None) -> list[Result]:
        if not self._executors:
            self._executors = self._create_executors(min(len(launches), max_jobs or len(launches)))
        jobs = [partial(self._launch_job, launch) for launch in launches]
        return run_on_executors(jobs, self._executors, self._stop_event)

    def run_job(self, job: Job) -> float | None:
        run = replace(self._sweep.create_run(job), quiet=len(self._executors) > 1, stop_event=self._stop_event)
        with self._release_hydra_lock() as executor:
            return self._sweep.execute_run(job, run, self._get_plan, executor)

    def _launch_job[Result](self, launch: Callable[[], Result], executor: JobExecutor) -> Result:
        self._thread_local.executor = executor
        with self._hydra_lock:
            return launch()

    @contextmanager
    def _release_hydra_lock(self) -> Iterator[JobExecutor]:
        if not self._executors:  # Hydra's basic launcher calls `run_job` directly.
            yield JobExecutor(self._table_cache)
            return
        self._hydra_lock.release()
        try:
            yield self._thread_local.executor
        finally:
            self._hydra_lock.acquire()

    def _get_plan(self, data: DataSettings) -> TablePlan:
        if repr(data) not in self._plans:
            self._plans[repr(data)] = plan_table(data)
        return self._plans[repr(data)]

    def _create_executors(self, max_jobs: int) -> list[JobExecutor]:
        requests = []
        for job in self._jobs if max_jobs > 1 else ():
            with suppress(InputError):  # The job reports the error when it runs.
                requests.append(build_table_request(job.settings, self._get_plan(job.settings.data)))
        if not requests:
            return [JobExecutor(self._table_cache)]
        learners = [job.settings.learner for job in self._jobs]
        modules = ["pipeline.training.run", *{resolve_estimator_class(learner).__module__ for learner in learners}]
        resources = ResourceRequest(requests, max_jobs, modules, any(map(get_learner_files, learners)))
        executors = create_executors(resources, self._engines, self._table_cache)
        for executor in executors:
            self._exit_stack.callback(executor.close)
        if len(executors) > 1:
            log.info(f"Running up to {len(executors)} jobs at a time.")
            # A fit limits BLAS to one thread and then restores it, which must not happen under another fit.
            self._exit_stack.enter_context(threadpool_limits(1))
        return executors


def run_command(command: str, arguments: Sequence[str]) -> int:
    app = HydraApp(RunSettings, arguments)
    for job in app.jobs:
        check_run_settings(command, job.settings)
    # A launcher plugin's jobs may run on other machines, which share only the working directory.
    scratch_parent = None if app.launches_in_process else Path.cwd()
    with tempfile.TemporaryDirectory(prefix=".hedgerules-", dir=scratch_parent) as scratch, log_compilation():
        if app.is_search or len(app.jobs) > 1:
            return run_sweep(command, app, Path(scratch))
        app.run_jobs(_SingleJobRunner(command, open_tracker(app.jobs[0].settings.tracking, command)), Path(scratch))
    return 0


@dataclass(frozen=True)
class _SingleJobRunner:
    command: str
    tracker: Tracker

    def run_job(self, job: Job) -> float | None:
        settings = job.settings
        directory = Location.from_path(settings.output or output.get_default_output(self.command, [settings]))
        run = TrainingRun(self.command, settings, output.format_run_name(settings, {}), directory)
        with EngineManager() as engines:
            executor = JobExecutor(TableCache(engines))
            run_result, tracker = run.execute(partial(plan_table, settings.data), executor, self.tracker)
        print(format_run_result(run_result))
        if run_result.estimator is not None and len(run_result.estimator.front_) > 1:
            log.info(f"For shorter models: hedgerules rules model={shlex.quote(str(directory / 'front'))}")
        if tracker.run_url:
            print(f"MLflow run: {tracker.run_url}")
        return run_result.loss

    def side_by_side[Result](self, launches: Sequence[Callable[[], Result]], max_jobs: int | None) -> list[Result]:
        return [launch() for launch in launches]
