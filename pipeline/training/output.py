"""A run's name, output directory, files and printed results."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from fuzzy_core.export import markup
from fuzzy_core.export.document import export_text
from fuzzy_core.export.front import format_front_file_name
from fuzzy_core.model.serialization import serialize_model
from pipeline.config.app import Job
from pipeline.config.schema import RunSettings, get_learner_name, get_table_name
from pipeline.data.storage import Location
from pipeline.data.writing import METRICS_FILE, MODEL_FILE, RULES_FILE, remove_empty_directories, replace_outputs
from pipeline.errors import format_error
from pipeline.report.evaluation import EvaluationReport
from pipeline.results import Metrics, RunResult
from pipeline.tracking import Tracker
from pipeline.training.checkpoint import compute_digest

log = logging.getLogger(__name__)

IMPLICIT_NAME_KEYS = ("learner", "data.path")
MAX_SLUG_LENGTH = 60
MAX_PRINTED_LINES = 250
SIZE_FORMATS = {"rules": ".5g", "conditions": ".5g", "lines": ".5g", "fit_seconds": ".2f"}
SCORE_FORMATS = {"accuracy": ".1%", "balanced_accuracy": ".1%", "auc": ".3f", "log_loss": ".3f", "coverage": ".1%"}
SCORE_FORMATS |= {"r2": ".3f", "rmse": ",.6g", "mae": ",.6g", "poisson_deviance": ".4g", "gamma_deviance": ".4g"}
SCORE_FORMATS |= {"tweedie_deviance": ".4g"}
SCORE_FORMATS |= {"pinball_loss": ",.6g", "share_below": ".1%", "interval_coverage": ".1%"}


def format_overrides(swept: Mapping[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in swept.items())


def format_run_name(settings: RunSettings, swept: Mapping[str, str]) -> str:
    """Format a name such as "max_rules=8, hedge on loans". Swept values come first, as MLflow truncates names."""
    if settings.tracking.run_name:
        return f"{settings.tracking.run_name} {format_overrides(swept)}".strip()
    varied = [
        f"{key.removeprefix('learner.')}={value}" for key, value in swept.items() if key not in IMPLICIT_NAME_KEYS
    ]
    subject = f"{get_learner_name(settings)} on {get_table_name(settings)}"
    if "learner" in swept and varied:
        return f"{get_learner_name(settings)}, {', '.join(varied)}, on {get_table_name(settings)}"
    return ", ".join([*varied, subject])


def format_sweep_name(jobs: Sequence[Job]) -> str:
    tables = dict.fromkeys(get_table_name(job.settings) for job in jobs)
    subject = next(iter(tables)) if len(tables) == 1 else f"{len(tables)} tables"
    swept_keys = ", ".join(jobs[0].swept_overrides) or "settings"
    return jobs[0].settings.tracking.run_name or f"sweep of {swept_keys} on {subject}"


def get_default_output(command: str, runs: Sequence[RunSettings]) -> str:
    """Return an output directory that depends only on the settings, so that repeating a command resumes it."""
    label = f"{command}-{get_table_name(runs[0])}-{get_learner_name(runs[0]) if len(runs) == 1 else 'sweep'}"
    return f"outputs/{_slugify(label)}-{compute_digest(runs)[:6]}"


@dataclass(frozen=True)
class SweepDirectories:
    default_root: str
    has_shared_root: bool  # Whether jobs have the same `output`, and so need a subdirectory each.

    @classmethod
    def from_jobs(cls, command: str, jobs: Sequence[Job], is_search: bool) -> SweepDirectories:
        outputs = {job.settings.output for job in jobs}
        default = get_default_output(command, [job.settings for job in jobs])
        return cls(default, is_search or len(outputs) < len(jobs) or None in outputs)

    def get_root(self, job: Job) -> Location:
        return Location.from_path(job.settings.output or self.default_root)

    def get_job_directory(self, job: Job) -> Location:
        root = self.get_root(job)
        return root / f"{job.number}-{_slugify(_format_swept_values(job))}" if self.has_shared_root else root


def _format_swept_values(job: Job) -> str:
    table_name = get_table_name(job.settings)
    items = ((key, table_name if key == "data.path" else value) for key, value in job.swept_overrides.items())
    return "-".join(value if key in IMPLICIT_NAME_KEYS else f"{key.split('.')[-1]}_{value}" for key, value in items)


def _slugify(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:MAX_SLUG_LENGTH]


@contextmanager
def lock_output_directory(directory: Location) -> Iterator[None]:
    """Hold an exclusive lock on `directory` against other runs on this machine."""
    lock = FileLock(Path(tempfile.gettempdir(), f"hedgerules-{compute_digest(directory.path)}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info(f"Waiting for another run that is writing to {directory}.")
        lock.acquire()
    try:
        yield
    finally:
        if directory.local_path:
            remove_empty_directories(directory.local_path)  # A run that fails early leaves no trace.
        lock.release()


class OutputWriter:
    """Writer that tracks which files a run has produced, and which of them were written to its directory."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._file_contents: dict[str, bytes] = {}
        self._written_names: list[str] = []

    def write_files(self, files: Mapping[str, bytes]) -> None:
        self._file_contents |= files
        replace_outputs(files, self._directory)
        self._written_names += files

    def log_written_files(self) -> None:
        names = dict.fromkeys(file.partition("/")[0] for file in self._written_names)
        log.info(f"Wrote {', '.join(names)} in {self._directory}.")

    def save_fallback_model(self) -> None:
        """Log the model's location after a failure. If writing it failed, save it in a temporary directory."""
        if MODEL_FILE in self._written_names:
            log.info(f"The run did not finish, but its model is saved in {self._directory / MODEL_FILE}.")
        elif MODEL_FILE in self._file_contents:
            fallback_directory = Location.from_path(tempfile.mkdtemp(prefix="hedgerules-model-"))
            model_file = fallback_directory / MODEL_FILE
            try:
                model_file.write_bytes(self._file_contents[MODEL_FILE])
                log.warning(f"The model could not be written to {self._directory}. It is saved in {model_file}.")
            except OSError as error:
                remove_empty_directories(Path(fallback_directory.path))
                log.warning(f"The model could not be saved in {tempfile.gettempdir()} either: {format_error(error)}")

    def log_to_tracker(self, result: RunResult, tracker: Tracker, register: bool = True) -> None:
        if self._directory.local_path and len(self._written_names) == len(self._file_contents):
            tracker.log_result(result, self._directory.local_path, self._written_names, str(self._directory), register)
            return
        with tempfile.TemporaryDirectory(prefix="hedgerules-") as copy:
            replace_outputs(self._file_contents, Path(copy))
            output_uri = str(self._directory) if self._written_names else None
            tracker.log_result(result, Path(copy), list(self._file_contents), output_uri, register)


def build_metrics_file(result: RunResult) -> dict[str, bytes]:
    return {METRICS_FILE: msgspec.json.format(msgspec.json.encode(result.metrics)) + b"\n"}


def build_model_files(result: RunResult) -> dict[str, bytes]:
    """Build rules.txt, and a model file for each point of the Pareto front."""
    files = {RULES_FILE: f"{export_text(result.estimator.model_).rstrip()}\n".encode()}
    for index, point in enumerate(result.estimator.front_):
        files[f"front/{format_front_file_name(index, point.model)}"] = serialize_model(point.model)
    return files


def format_run_result(result: RunResult) -> str:
    size = _format_metrics(result.metrics, SIZE_FORMATS)
    if result.estimator is None:
        lines = [f"Mean of the folds: {size}"]
    else:
        lines = export_text(result.estimator.model_).splitlines()
        if len(lines) > MAX_PRINTED_LINES:
            lines[MAX_PRINTED_LINES:] = ["... (rules.txt has the rest)"]
        lines += ["", f"Model: {size}"]
    if result.validation.trials:
        weighted = f", weighted by {result.validation.weight_column!r}" if result.validation.weight_column else ""
        lines.append(f"Scored by {result.validation}{weighted}: {_format_metrics(result.metrics, SCORE_FORMATS)}")
    if result.validation.ceiling:
        training_scores = _format_metrics(result.validation.ceiling, SCORE_FORMATS)
        lines.append(f"On the saved model's training rows: {training_scores}")
    if result.validation.segments:
        tables = EvaluationReport(result.validation.to_evaluation(result.model))
        lines += ["", markup.render_text(tables.build_segment_blocks()).rstrip()]
    return "\n".join(lines)


def _format_metrics(metrics: Metrics, formats: Mapping[str, str]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {metrics[name]:{formats[name]}}" for name in formats if name in metrics)


def format_weight_note(columns: Collection[str | None]) -> list[str]:
    """Format the footnote of a table of scores from each run's weight column. Return no line if none has one."""
    names = " or ".join(sorted(repr(column) for column in columns if column))
    return [f"Scores are weighted by {names}{' in the runs that name it' if None in columns else ''}."] if names else []


def format_comparison_list(results: Sequence[tuple[str, Metrics]]) -> Iterator[str]:
    """Yield the content of `format_comparison_table` as lines that can be wrapped."""
    for label, metrics in results:
        yield from (label, f"  {_format_metrics(metrics, SCORE_FORMATS | SIZE_FORMATS) or 'failed'}")


def format_comparison_table(results: Sequence[tuple[str, Metrics]]) -> str:
    """Format one line for each (label, metrics) pair. Empty metrics indicate a failed run."""
    names = {name for _, metrics in results for name in metrics}
    formats = {name: spec for name, spec in (SCORE_FORMATS | SIZE_FORMATS).items() if name in names}
    rows = [[format(m[name], spec) if name in m else "" for name, spec in formats.items()] for _, m in results]
    widths = [max(6, *map(len, column)) for column in zip(formats, *rows, strict=True)]
    label_width = max((len(label) for label, _ in results), default=0)

    def format_row(label: str, cells: Iterable[str]) -> str:
        return f"{label:<{label_width}}" + "".join(f"  {cell:>{n}}" for cell, n in zip(cells, widths, strict=True))

    lines = [format_row("", formats)]
    for (label, metrics), row in zip(results, rows, strict=True):
        lines.append(format_row(label, row) if metrics else f"{label:<{label_width}}  failed")
    return "\n".join(lines)
