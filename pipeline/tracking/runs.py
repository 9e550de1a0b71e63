"""The MLflow tracker, which logs runs and ends each with its final status."""

import getpass
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from mlflow.entities import RunTag

from fuzzy_core.export.document import export_text
from pipeline import __version__
from pipeline.config.schema import RunSettings, TrackingSettings, get_submitted_job, get_table_name
from pipeline.config.secrets import redact_secrets
from pipeline.data import TablePlan
from pipeline.data.writing import replace_outputs
from pipeline.errors import TrackingError, format_error
from pipeline.results import RunResult
from pipeline.tracking import records, tags
from pipeline.tracking.models import check_registry, log_model, register_model
from pipeline.tracking.names import build_color_tags, choose_unique_name
from pipeline.tracking.store import TrackingStore, format_root_cause, format_run_url, get_active_run_ids, open_store
from pipeline.tracking.tracker import CheckRecord, Tracker, set_mlflow_defaults
from pipeline.tracking.views import format_equality_filter

log = logging.getLogger(__name__)

NOT_TRAINED_MESSAGE = "Nothing was trained."
NOT_CHECKED_MESSAGE = "No rows were read."
OUTPUT_COMPLETE_MESSAGE = "The output is complete."
INTERRUPTED_MESSAGE = "Interrupted by Ctrl-C or a signal to stop."
HISTORY_DATE = "all"  # Sorts after every date, so that history runs lead a list in descending order.
HISTORY_DESCRIPTION = "Each `monitor` and `evaluate` of this model version adds a point to this run's metrics."


@dataclass
class MlflowTracker(Tracker):
    store: TrackingStore
    command: str
    has_user_name: bool  # Whether `tracking.run_name` is set. Such a name is used as given.
    run_id: str | None = None
    settings: RunSettings | None = None
    status: str = "FINISHED"
    is_external_run: bool = False  # Whether `run_id` is the caller's active run, which must not be ended here.

    @classmethod
    def from_settings(cls, settings: TrackingSettings, command: str) -> MlflowTracker:
        experiment_id, run_id = get_active_run_ids(settings)
        store = open_store(settings, experiment_id)
        if settings.register and command == "train":
            check_registry(store, settings.register)
        return cls(store, command, bool(settings.run_name), run_id, is_external_run=run_id is not None)

    @property
    def run_url(self) -> str | None:
        return self.run_id and format_run_url(self.store.uri, self.store.experiment_id, self.run_id)

    @contextmanager
    def start_run(
        self, name: str, settings: RunSettings | None = None, subdirectory: str | None = None
    ) -> Iterator[MlflowTracker]:
        with _translate_tracking_errors(NOT_TRAINED_MESSAGE):
            run = self._create_training_run(name, settings, subdirectory)
        with run._end_on_exit():
            if settings:
                with _translate_tracking_errors(NOT_TRAINED_MESSAGE):
                    run._call_client("log_batch", params=records.build_params(settings))
                    config = yaml.safe_dump(records.get_redacted_config(settings), allow_unicode=True, sort_keys=False)
                    run._call_client("log_text", config, "config.yaml")  # This also tries the artifact store.
            yield run

    @contextmanager
    def start_check(self, name: str, check: CheckRecord) -> Iterator[MlflowTracker]:
        run_tags = self._build_tags(None) | records.build_model_tags(check)
        run_tags |= {tags.SUBDIRECTORY: ".", tags.DATE: check.date.text}
        with _translate_tracking_errors(NOT_CHECKED_MESSAGE):
            run = self._create_run(name, run_tags, {}, f"checks of {check.model_name}", is_muted=True)
        with run._end_on_exit():
            with _translate_tracking_errors(NOT_CHECKED_MESSAGE):
                run._call_client("log_batch", params=records.build_text_params(check.params))
            yield run

    @contextmanager
    def _end_on_exit(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(TrackingError), _translate_tracking_errors(""):  # The first error is the one to report.
                self._abort_run(error)
            raise
        with _translate_tracking_errors(OUTPUT_COMPLETE_MESSAGE):
            self._end_run(self.status)

    def _create_training_run(self, name: str, settings: RunSettings | None, subdirectory: str | None) -> MlflowTracker:
        """Reuse the caller's active run if that overwrites nothing. Otherwise create a nested run."""
        run_tags = self._build_tags(subdirectory)
        if (
            self.is_external_run
            and settings
            and records.can_reuse_run(self._call_client("get_run"), settings)
            and not self._call_client("list_artifacts")
        ):
            user_tags = [RunTag(key, value) for key, value in run_tags.items() if not key.startswith("mlflow.")]
            self._call_client("log_batch", tags=user_tags)
            return replace(self, settings=settings)
        params = {param.key: param.value for param in records.build_params(settings)} if settings else {}
        color_group = f"runs on {get_table_name(settings)}" if settings and subdirectory else None
        return replace(self._create_run(name, run_tags, params, color_group), settings=settings)

    def _create_run(
        self,
        name: str,
        run_tags: dict[str, str],
        params: Mapping[str, str],
        color_group: str | None,
        is_muted: bool = False,
    ) -> MlflowTracker:
        store, name = self.store, redact_secrets(name)
        with store.lock_run_creation():
            name = name if self.has_user_name else choose_unique_name(store, name, params)
            run_tags = run_tags | (build_color_tags(store, color_group, is_muted) if color_group else {})
            run = store.call_once(store.client.create_run, store.experiment_id, tags=run_tags, run_name=name)
        return replace(self, run_id=run.info.run_id, is_external_run=False)

    def _build_tags(self, subdirectory: str | None) -> dict[str, str]:
        run_tags = {
            tags.SOURCE_NAME: f"hedgerules {self.command}",
            tags.SOURCE_TYPE: "LOCAL",
            tags.PARENT_RUN: self.run_id,
            tags.VERSION: __version__,
            tags.SUBDIRECTORY: subdirectory,
            tags.RESULT: subdirectory and "none yet",
        }
        if job := get_submitted_job():
            run_tags |= {tags.SOURCE_TYPE: "JOB", tags.JOB_NAME: job.name, tags.JOB_ID: job.id}
        with suppress(KeyError, OSError):  # A container's user may have no name.
            run_tags[tags.USER] = getpass.getuser()
        return {key: value for key, value in run_tags.items() if value}

    def _abort_run(self, error: BaseException) -> None:
        failed = isinstance(error, Exception)
        run = self if failed else replace(self, store=replace(self.store, wait_seconds=0))
        reason = format_error(error) if failed else INTERRUPTED_MESSAGE
        run._call_client("log_batch", tags=records.build_failure_tags(reason, failed))
        run._end_run("FAILED" if failed else "KILLED")

    def _end_run(self, status: str) -> None:
        if not self.is_external_run:
            self._call_client("set_terminated", status)

    def log_inputs(self, plan: TablePlan, test_plan: TablePlan | None) -> None:
        inputs = [records.build_dataset_input(plan, plan.settings.path, "training")]
        if test_plan:
            inputs.append(records.build_dataset_input(test_plan, plan.settings.test_path, "testing"))
        with _translate_tracking_errors(NOT_TRAINED_MESSAGE):
            self._call_client("log_inputs", inputs)
            self._call_client("set_tag", tags.FINGERPRINT, plan.fingerprint)

    def log_result(
        self,
        result: RunResult,
        directory: Path,
        files: Sequence[str],
        output_uri: str | None = None,
        register: bool = True,
    ) -> None:
        summary = result.summary
        with _translate_tracking_errors(_describe_result_location(output_uri or str(directory), self.settings)):
            validation_tags = records.build_validation_tags(result.validation)
            self._call_client("log_batch", records.build_metrics(result.metrics), tags=validation_tags)
            self._call_client("log_text", "\n".join([summary.to_text(), *summary.notices, ""]), "columns.txt")
            for file in map(PurePosixPath, files):
                self._call_client("log_artifact", str(directory / file), file.parent.name or None)
            self._call_client("set_tag", tags.UPLOADED, "true")
            if result.estimator is None:
                self._log_folds(result)
            else:
                self._log_model(result, directory / "model.json", register)

    def _log_folds(self, result: RunResult) -> None:
        parent = self._call_client("get_run")
        for fold, trial in enumerate(result.validation.trials, 1):
            with self.start_run(f"fold {fold} of {parent.info.run_name}", self.settings) as run:
                run._call_client("log_inputs", parent.inputs.dataset_inputs if parent.inputs else None)
                run._call_client("log_batch", records.build_metrics(trial.metrics), tags=[RunTag(tags.FOLD, str(fold))])
                run._call_client("log_text", export_text(trial.model), "rules.txt")

    def _log_model(self, result: RunResult, file: Path, register: bool) -> None:
        assert self.settings
        store = self.store
        model = result.estimator.model_
        name = self.settings.tracking.register if register else None
        if not self.is_external_run:
            description = records.format_model_description(result, self.settings, "the artifact rules.txt")
            description_tag = RunTag(tags.DESCRIPTION, description)
            self._call_client("log_batch", params=records.build_line_params(model), tags=[description_tag])
        assert self.run_id
        model_id = log_model(model, file, store, self.run_id)
        metrics = [*records.build_metrics(result.metrics, model_id), *records.build_curve_metrics(result.estimator)]
        self._call_client("log_batch", metrics)
        if name:
            description = records.format_model_description(result, self.settings, "its run's rules.txt")
            version = register_model(store, name, model_id, description)
            log.info(f"Registered as models:/{name}/{version}.")

    def log_model_check(
        self,
        plan: TablePlan,
        check: CheckRecord,
        metrics: Mapping[str, float],
        files: Mapping[str, bytes],
        description: str,
        output_uri: str,
    ) -> None:
        context = "monitoring" if self.command == "monitor" else "evaluation"
        with _translate_tracking_errors(f"The results are safe in {output_uri}."), TemporaryDirectory() as directory:
            self._call_client("log_inputs", [records.build_dataset_input(plan, plan.settings.path, context)])
            self._call_client("log_batch", records.build_metrics(metrics))
            replace_outputs(files, Path(directory))
            self._call_client("log_artifacts", directory)
            self._call_client(
                "log_batch", tags=[RunTag(tags.FINGERPRINT, plan.fingerprint), RunTag(tags.UPLOADED, "true")]
            )
            self._set_description(description, "the artifacts")
            self._open_history_run(check)._call_client("log_batch", records.build_history_metrics(check, metrics))

    def _open_history_run(self, check: CheckRecord) -> MlflowTracker:
        """Find or create the run that accumulates a model version's checks. The UI draws lines only within a run."""
        store, key = self.store, sha256(check.model_label.encode()).hexdigest()[:16]
        with store.lock_run_creation():
            if not (run := store.find_latest_run(format_equality_filter(f"tags.`{tags.HISTORY}`", key))):
                run_tags = records.build_model_tags(check) | build_color_tags(store, f"versions of {check.model_name}")
                run_tags |= {tags.HISTORY: key, tags.DATE: HISTORY_DATE, tags.DESCRIPTION: HISTORY_DESCRIPTION}
                name = f"{check.model_label} over time"
                run = store.call_once(store.client.create_run, store.experiment_id, tags=run_tags, run_name=name)
        history = replace(self, run_id=run.info.run_id)
        if run.info.status == "RUNNING":
            history._end_run("FINISHED")  # A finished run still accepts metrics.
        return history

    def log_sweep(self, comparison: str, description: str, failed: bool, best_run_id: str | None = None) -> None:
        self.status = "FAILED" if failed else "FINISHED"
        with _translate_tracking_errors(OUTPUT_COMPLETE_MESSAGE):
            self._call_client("log_text", comparison, "results.txt")
            self._set_description(description, "the artifact results.txt")
            if failed:
                self._call_client("set_tag", tags.ERROR, "Some of its runs failed.")
            if best_run_id:
                self._call_client("set_tag", tags.BEST_RUN, best_run_id)

    def _set_description(self, text: str, full_text_location: str) -> None:
        self._call_client("set_tag", tags.DESCRIPTION, records.format_description(text, full_text_location))

    def _call_client(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method of `MlflowClient` on this run."""
        return self.store.call_with_retry(lambda: getattr(self.store.client, method)(self.run_id, *args, **options))


def _describe_result_location(directory: str, settings: RunSettings | None) -> str:
    if (job := get_submitted_job()) and settings and settings.output == job.scratch_output:
        return f"The results are kept on the head node, for `hedgerules submit attach job={job.name} fetch=FOLDER`."
    return f"The results are safe in {directory}."


@contextmanager
def _translate_tracking_errors(consequence: str) -> Iterator[None]:
    with set_mlflow_defaults():
        try:
            yield
        except TrackingError as error:  # From a nested run, whose `consequence` is less accurate.
            raise TrackingError(f"{str(error).splitlines()[0]}\n{consequence}") from error
        except Exception as error:  # Each artifact store and plugin has its own exception types.
            raise TrackingError(f"MLflow failed: {format_root_cause(error)}\n{consequence}") from error
