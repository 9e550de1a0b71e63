"""One run of `train` or `evaluate`.

A run computes in stages. Each stage takes the open table, writes no output, and may run in another process.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.profiling import ColumnDeclarations, DatasetSummary
from fuzzy_core.model.serialization import serialize_model
from pipeline.config.schema import RunSettings, build_estimator, is_regression_learner
from pipeline.console import log_warnings
from pipeline.data import TablePlan
from pipeline.data.storage import Location
from pipeline.data.writing import MODEL_FILE, REPORT_FILE, check_no_model
from pipeline.distributed.engine import ShardedTable, TableRequest, log_summary
from pipeline.distributed.executors import JobExecutor
from pipeline.errors import TrackingError
from pipeline.results import RunResult, ValidationResult, average_metrics
from pipeline.tracking import Tracker
from pipeline.training.checkpoint import discard_checkpoints, open_checkpoints
from pipeline.training.fitting import ModelFitter, carry_decisions, check_test_table, plan_test_table
from pipeline.training.output import OutputWriter, build_metrics_file, build_model_files, lock_output_directory
from pipeline.training.validation import add_segments, check_folds, cross_validate, validate_model

log = logging.getLogger(__name__)


def run_fit_stage(table: ShardedTable, fitter: ModelFitter) -> RunResult:
    """Fit the model on every row, without scoring it."""

    def on_summary(summary: DatasetSummary) -> None:
        log_summary(summary)
        if table.test_plan:
            check_test_table(table, summary)
        check_folds(fitter, table)

    estimator, metrics = fitter.fit(table.shards, "Training", on_summary)
    log_warnings(estimator.summary_.notices)
    return RunResult(estimator.summary_, metrics, ValidationResult(), estimator)


def run_validation_stage(table: ShardedTable, fitter: ModelFitter, fitted: RunResult) -> ValidationResult:
    validation = validate_model(fitter, table, fitted.summary, fitted.model, fitted.metrics)
    return add_segments(validation, fitted.model, table, fitter)


def run_evaluation_stage(table: ShardedTable, fitter: ModelFitter) -> RunResult:
    learner_settings = build_estimator(fitter.settings.learner).resolve_settings(fitter.previous)[0]
    declarations = ColumnDeclarations.from_settings(learner_settings)
    summary = prepare_dataset(table.shards, fitter.roles, None, fitter.settings.seed, declarations).summary
    log_summary(summary)
    validation = cross_validate(fitter, table, summary)
    fit_metrics = average_metrics([trial.fit_metrics for trial in validation.trials])
    result = RunResult(summary, fit_metrics | validation.scores, validation)
    return replace(result, validation=add_segments(validation, result.model, table, fitter))


def run_report_stage(table: ShardedTable, fitter: ModelFitter, result: RunResult) -> bytes:
    from pipeline.report.rendering import render_report

    return render_report(result, table, fitter.settings).encode()


def build_table_request(settings: RunSettings, plan: TablePlan, test_plan: TablePlan | None = None) -> TableRequest:
    """Build the request for a run's table, with a numeric target if the learner is a regressor."""
    if is_regression_learner(settings.learner):
        plan = plan.regression_plan
    return TableRequest(plan, test_plan, settings.engine, tuple(settings.by))


@dataclass(frozen=True)
class TrainingRun:
    command: str
    settings: RunSettings
    name: str
    output_directory: Location
    in_sweep: bool = False  # If so, checkpoints stay until the last job ends, so that resuming repeats no search.
    quiet: bool = False
    stop_event: threading.Event = field(default_factory=threading.Event)

    def execute(
        self, plan_training_table: Callable[[], TablePlan], executor: JobExecutor, parent: Tracker
    ) -> tuple[RunResult, Tracker]:
        """Run the command in a run nested in `parent`. Return the result and that run's tracker."""
        settings = self.settings
        subdirectory = self.output_directory.path.rpartition("/")[2] if self.in_sweep else "."
        with parent.start_run(self.name, settings, subdirectory) as tracker, ExitStack() as stack:
            self.output_directory.check_writable(as_directory=True)
            if self.command == "evaluate":
                check_no_model(self.output_directory)
            settings, plan, previous = stack.enter_context(carry_decisions(settings, plan_training_table()))
            request = build_table_request(settings, plan, plan_test_table(settings))
            tracker.log_inputs(request.plan, request.test_plan)
            with (
                lock_output_directory(self.output_directory),
                open_checkpoints(settings, request.plan, self.output_directory) as checkpoints,
            ):
                fitter = ModelFitter(
                    settings, request.plan.roles, checkpoints, self.quiet, _StopCheck(self.stop_event), previous
                )
                run_stages = self._run_training if self.command == "train" else self._run_evaluation
                try:
                    result = run_stages(executor, request, fitter, tracker)
                except Exception:
                    if self.stop_event.is_set():  # Ctrl-C closed this job's executor.
                        raise KeyboardInterrupt from None
                    raise
                if not self.in_sweep:
                    discard_checkpoints(self.output_directory)
        return result, tracker

    def _run_evaluation(
        self, executor: JobExecutor, request: TableRequest, fitter: ModelFitter, tracker: Tracker
    ) -> RunResult:
        result = executor.run_stage(run_evaluation_stage, request, fitter)
        output = OutputWriter(self.output_directory)
        output.write_files(build_metrics_file(result))
        output.log_written_files()
        output.log_to_tracker(result, tracker)
        return result

    def _run_training(
        self, executor: JobExecutor, request: TableRequest, fitter: ModelFitter, tracker: Tracker
    ) -> RunResult:
        """Fit, validate and report. The model is written first, so that no later failure can lose it."""
        result = executor.run_stage(run_fit_stage, request, fitter)
        output = OutputWriter(self.output_directory)
        try:
            output.write_files({MODEL_FILE: serialize_model(result.estimator.model_)})
            output.write_files(build_model_files(result))
            validation = executor.run_stage(run_validation_stage, request, fitter, result)
            result = replace(result, metrics=result.metrics | validation.scores, validation=validation)
            output.write_files(build_metrics_file(result))
            if self.settings.report:
                output.write_files({REPORT_FILE: executor.run_stage(run_report_stage, request, fitter, result)})
        except BaseException as error:
            output.save_fallback_model()
            if isinstance(error, Exception) and not self.stop_event.is_set():
                with suppress(TrackingError, OSError):  # The first error is the one to report.
                    output.log_to_tracker(result, tracker, register=False)
            raise
        output.log_written_files()
        output.log_to_tracker(result, tracker)
        return result


@dataclass(frozen=True)
class _StopCheck:
    """Callable that tests the stop event. A pickled copy returns False, because worker processes are killed."""

    event: threading.Event | None = None

    def __call__(self) -> bool:
        return self.event is not None and self.event.is_set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _StopCheck, ()
