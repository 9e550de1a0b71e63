"""Convert settings, tables and results to MLflow entities, with the same names for every learner."""

import json
import re
import time
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping
from hashlib import sha256
from itertools import accumulate, count
from pathlib import PurePath
from textwrap import shorten
from typing import Any

import msgspec
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from wcwidth import wrap

from fuzzy_core.export.markup import escape_controls
from fuzzy_core.model.model import Model
from pipeline.config.schema import TARGET_KEY, RunSettings, get_learner_name, get_submitted_job, get_table_name
from pipeline.config.secrets import redact_secrets
from pipeline.data import TablePlan
from pipeline.results import RunResult, ValidationResult
from pipeline.tracking import tags
from pipeline.tracking.model_lines import build_line_groups
from pipeline.tracking.tracker import CheckRecord

MAX_TEXT_LENGTH = 4900  # MLflow rejects longer parameters and descriptions.
MAX_KEY_LENGTH = 200
MAX_LINE_PARAMS = 150
DESCRIPTION_WIDTH = 68  # In a window 1,280 pixels wide, a longer line pushes the run's status out of view.
SECONDS_PER_DAY = 86_400
DESCRIPTION_FORMATS = {"accuracy": ".1%", "auc": ".3f", "log_loss": ".3f", "r2": ".3f", "rmse": ",.6g"}


def get_redacted_config(settings: RunSettings) -> dict[str, Any]:
    def redact(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: redact(item) for name, item in value.items()}
        return _redact_config_value(value) if isinstance(value, str) else value

    return dict(redact(msgspec.json.decode(msgspec.json.encode(settings))))


def _redact_config_value(text: str) -> str:
    """Remove credentials, and replace an uploaded file's path with its path on the submitter's machine."""
    job = get_submitted_job()
    return redact_secrets(job.sources.get(text, text) if job else text)


def build_params(settings: RunSettings) -> list[Param]:
    """Flatten `settings` to parameters. Column names and labels stay in values, because MLflow restricts keys."""
    values = {"learner": get_learner_name(settings), "table": get_table_name(settings)}
    for key, value in get_redacted_config(settings).items():
        values |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    del values[f"learner.{TARGET_KEY}"]
    texts = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in values.items()}
    return build_text_params(texts)


def build_text_params(texts: Mapping[str, str]) -> list[Param]:
    return [Param(key, truncate_text(redact_secrets(text))) for key, text in texts.items()]


def build_line_params(model: Model) -> list[Param]:
    """Build one parameter for each line. Keys sort first on the UI's Compare page, and align two runs by column."""
    texts: dict[str, str] = {}
    omitted: list[str] = []
    for group in build_line_groups(model):
        for number, line in enumerate(group.lines, 1):
            if len(texts) == MAX_LINE_PARAMS:
                omitted.append(line)
                continue
            suffix = f" {number:0{3 if group.rank == 3 else 2}}" if group.rank else ""
            texts[_make_unique(f"{group.rank} {_sanitize_key(group.title)}{suffix}", texts)] = line
    if omitted:
        digest = sha256("\n".join(omitted).encode()).hexdigest()[:8]  # So that Compare shows a difference in them.
        texts["4 more"] = f"{len(omitted):,} more lines (digest {digest}) are in the artifact rules.txt."
    return build_text_params(texts)


def _sanitize_key(text: str) -> str:
    """Replace the characters and path segments that MLflow rejects in a key."""
    return re.sub(r"[^\w .-]|^\.+$|^$", "_", text[:MAX_KEY_LENGTH])


def _make_unique(key: str, used_keys: Container[str]) -> str:
    candidates = (f"{key} {number}" if number > 1 else key for number in count(1))
    return next(candidate for candidate in candidates if candidate not in used_keys)


def build_model_tags(check: CheckRecord) -> dict[str, str]:
    return {tags.MODEL_NAME: check.model_name, tags.MODEL_VERSION: check.model_version}


def build_history_metrics(check: CheckRecord, values: Mapping[str, float]) -> list[Metric]:
    """Build one point of each line in a history run. Its timestamp is the check's date, and its step that in days."""
    timestamp = check.date.timestamp
    return [
        Metric(f"{check.series}/{metric.key}", metric.value, int(timestamp * 1000), int(timestamp // SECONDS_PER_DAY))
        for metric in build_metrics(values)
    ]


def build_validation_tags(validation: ValidationResult) -> list[RunTag]:
    return [RunTag(tags.VALIDATION, validation.method), RunTag(tags.RESULT, str(validation) or "not validated")]


def build_failure_tags(reason: str, failed: bool) -> list[RunTag]:
    """Build the tags of a run that failed or, if `failed` is False, was interrupted."""
    reason = redact_secrets(reason)
    result = f"failed: {shorten(reason, 120, placeholder='...')}" if failed else "interrupted"
    return [RunTag(tags.ERROR, truncate_text(reason)), RunTag(tags.RESULT, result)]


def can_reuse_run(run: Run, settings: RunSettings) -> bool:
    """Check that logging a result in `run` would replace none of its metrics, tags, parameters or models."""
    if run.data.metrics or (run.outputs and run.outputs.model_outputs) or tags.WRITTEN_TO_CALLER & set(run.data.tags):
        return False
    return all(run.data.params.get(param.key, param.value) == param.value for param in build_params(settings))


def build_dataset_input(plan: TablePlan, uri: str | None, context: str) -> DatasetInput:
    job = get_submitted_job()
    original = job.sources.get(uri or "") if job else None
    location = original or (plan.file_paths[0] if len(plan.file_paths) == 1 else uri)
    source = (
        {"uri": redact_secrets(location)} if location else {"tags": {"source": "sklearn.datasets.load_breast_cancer"}}
    )
    kind = "code" if not location else location.partition("://")[0] if "://" in location else "local"
    profile = {"files": len(plan.file_paths), "bytes": plan.size_bytes, "columns": len(plan.column_names)}
    name = PurePath(plan.name).name or plan.name
    table = Dataset(name, plan.fingerprint[:8], kind, json.dumps(source), None, json.dumps(profile))
    return DatasetInput(table, [InputTag("mlflow.data.context", context)])


def build_metrics(values: Mapping[str, float], model_id: str | None = None) -> list[Metric]:
    """Build metrics with distinct, valid keys."""
    values_by_key: dict[str, float] = {}
    for name, value in values.items():
        key = "/".join(map(_sanitize_key, name[:MAX_KEY_LENGTH].split("/", 1)))
        values_by_key[_make_unique(key, values_by_key)] = value
    return [_create_metric(name, value, 0, model_id) for name, value in values_by_key.items()]


def build_curve_metrics(estimator: Any) -> Iterator[Metric]:
    """Yield each search's fitness by generation, and the front's training scores and lines by number of conditions."""
    for search in estimator.searches_:
        for generation, fitness in enumerate(search.fitness):
            yield _create_metric(f"fitness/{search.stage}", fitness, generation)
    for point in estimator.front_:
        score, loss = ("r2", "loss") if point.model.is_regression else ("accuracy", "log_loss")
        yield _create_metric(f"front/training_{score}", point.accuracy, point.model.n_conditions)
        yield _create_metric(f"front/training_{loss}", point.log_loss, point.model.n_conditions)
        yield _create_metric("front/lines", point.model.n_lines, point.model.n_conditions)


def truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."


def format_description(text: str, full_text_location: str) -> str:
    """Format `text` as an indented Markdown block, so that it is shown literally. Wrap it, and truncate it."""
    lines = [f"    {part}\n" for line in redact_secrets(text).splitlines() for part in _wrap_line(line)]
    line_count = bisect_right(list(accumulate(map(len, lines))), MAX_TEXT_LENGTH - 100)
    if line_count == len(lines):
        return "".join(lines)
    notice = f"\nCut after {line_count:,} of {len(lines):,} lines. All are in {full_text_location}."
    return "".join([*lines[:line_count], notice])


def _wrap_line(line: str) -> list[str]:
    indent = " " * 4 * line.startswith(" ")
    return wrap(line, DESCRIPTION_WIDTH, subsequent_indent=indent) or [""]


def format_model_description(result: RunResult, settings: RunSettings, full_text_location: str) -> str:
    """Describe a run or a model version. The UI shows only the first lines, which have the size and the scores."""
    model, metrics = result.estimator.model_, result.metrics
    subject = f"{get_learner_name(settings)} on {get_table_name(settings)}"
    scores = ", ".join(
        f"{name} {metrics[name]:{spec}}" for name, spec in DESCRIPTION_FORMATS.items() if name in metrics
    )
    lines = [f"{subject}: {model.n_lines} lines, {model.n_rules} rules, {model.n_conditions} conditions."]
    lines.append(f"Scored by {result.validation}: {scores}." if result.validation.trials else "Not validated.")
    for group in build_line_groups(model):
        title = {0: "Start", 3: "Rules"}.get(group.rank, group.title)
        lines += ["", escape_controls(title), *(f"  {escape_controls(line)}" for line in group.lines)]
    return format_description("\n".join(lines), full_text_location)


def _create_metric(name: str, value: float, step: int, model_id: str | None = None) -> Metric:
    return Metric(name, float(value), int(time.time() * 1000), step, model_id=model_id)
