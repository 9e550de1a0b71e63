"""The name, date, output directory and tracked run of a check: `monitor` or `evaluate model=` on a saved model."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from itertools import takewhile
from pathlib import PurePath
from typing import Protocol

from fuzzy_core.errors import InputError
from fuzzy_core.export import markup
from fuzzy_core.model.serialization import serialize_model
from pipeline.config.schema import TrackingSettings, get_submitted_job
from pipeline.config.secrets import redact_secrets
from pipeline.data import TablePlan
from pipeline.data.storage import Location
from pipeline.data.writing import check_no_model, replace_outputs
from pipeline.model_io import VersionedModel
from pipeline.tracking import CheckDate, CheckRecord, Tracker, open_tracker

log = logging.getLogger(__name__)

DEFAULT_OUTPUT_ROOT = "outputs"
MAX_SLUG_LENGTH = 60
MIDDLE_DAY = 15
EXTENSION_PATTERN = re.compile(r"(?<=[^/])\.[a-z]\w*(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE)
_YEAR, _MONTH, _DAY = r"((?:19|20)\d\d)", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_DATE = rf"{_YEAR}[-_/]?{_MONTH}(?:[-_/]?{_DAY})?"
# A directory counts only if its whole name is a date: one such as 2025-11-project holds the files of every month.
PATH_DATE_PATTERNS = (
    re.compile(rf"(?<![^\W_]){_DATE}(?![^\W_T])(?=[^/]*$)"),
    re.compile(rf"(?<![^/=]){_DATE}(?![^/])"),
    re.compile(rf"year={_YEAR}/month=(\d\d?)(?:/day=(\d\d?))?(?![^/])"),
)


class CheckSettings(Protocol):
    date: str | None
    output: str | None
    tracking: TrackingSettings


@dataclass(frozen=True)
class ModelCheck:
    command: str
    table_label: str
    output: str | None
    record: CheckRecord
    tracker: Tracker

    def publish_results(
        self, plan: TablePlan, blocks: Sequence[markup.Block], metrics: Mapping[str, float], files: Mapping[str, bytes]
    ) -> None:
        """Print `blocks` and write `files`, then log to MLflow, so that a tracking failure loses no result."""
        print(markup.render_text(blocks), end="")
        directory = Location.from_path(self.output or self._get_default_output(files))
        replace_outputs(files, directory)
        log.info(f"Wrote {', '.join(files)} in {directory}.")
        record = self.record
        self.tracker.log_model_check(plan, record, metrics, files, _format_finding(blocks), str(directory))
        if self.tracker.run_url:
            log.info(f"Added {record.date.text} to the history of {record.model_label}.")
            print(f"MLflow run: {self.tracker.run_url}")

    def _get_default_output(self, files: Mapping[str, bytes]) -> str:
        """Name the directory by a digest of its content, so that it never replaces a different result."""
        digest = sha256(b"".join([repr(self.record.params).encode(), *files.values()])).hexdigest()[:8]
        slug = re.sub(r"[^\w.-]+", "_", self.table_label)[-MAX_SLUG_LENGTH:]
        return f"{DEFAULT_OUTPUT_ROOT}/{self.command}-{slug}-{digest}"


def _format_finding(blocks: Sequence[markup.Block]) -> str:
    """Format the paragraphs before the first table. Tables are too wide for a run's description."""
    leading = takewhile(lambda block: not isinstance(block, markup.Table), blocks)
    paragraphs = [block for block in leading if isinstance(block, markup.Paragraph)]
    return "\n".join(line for block in paragraphs for line in (block.text, *(f"- {text}" for text in block.bullets)))


@contextmanager
def start_model_check(
    command: str,
    versioned: VersionedModel,
    path: str,
    settings: CheckSettings,
    reference: str | None = None,
    compared: VersionedModel | None = None,
) -> Iterator[ModelCheck]:
    """Validate `date` and `output`, and start the tracked run on the table at `path`."""
    directory = Location.from_path(settings.output or DEFAULT_OUTPUT_ROOT)
    directory.check_writable(as_directory=True)
    if command == "evaluate" and settings.output:
        check_no_model(directory)
    path = _get_user_path(path)
    table_label = format_table_label(path)
    params = _build_model_params("model", versioned) | {"learner": versioned.model.learner}
    params |= {"table": table_label, "data.path": path}
    params |= {"reference": _get_user_path(reference)} if reference else {}
    params |= _build_model_params("compare_model", compared) if compared else {}
    name, version = versioned.registered_version or (
        params["model"],
        sha256(serialize_model(versioned.model)).hexdigest()[:6],
    )
    date = parse_date(settings.date) if settings.date else find_path_date(path) or _get_current_date()
    series = f"{command} with reference" if reference else command
    record = CheckRecord(name, version, bool(versioned.registered_version), date, series, params)
    run_name = settings.tracking.run_name or f"{table_label}: {command} {record.model_label}"
    with open_tracker(settings.tracking, command).start_check(run_name, record) as tracker:
        yield ModelCheck(command, table_label, settings.output, record, tracker)


def _get_user_path(path: str) -> str:
    """Return `path` without credentials. In a submitted job, return an uploaded file's path on the submitter."""
    job = get_submitted_job()
    return redact_secrets(job.sources.get(path, path) if job else path)


def _build_model_params(key: str, versioned: VersionedModel) -> dict[str, str]:
    version = {f"{key}_version": versioned.registered_version[1]} if versioned.registered_version else {}
    return {key: _get_user_path(versioned.source)} | version


def _normalize_path(path: str) -> str:
    """Return `path` with forward slashes, and without a scheme, a query or a file extension."""
    path = path.partition("://")[2].partition("?")[0] or path
    return EXTENSION_PATTERN.sub("", PurePath(path).as_posix())


def _match_path_date(path: str) -> re.Match[str] | None:
    """Return the date in the normalized `path` that is nearest to its end, and the longest such."""
    matches = [match for pattern in PATH_DATE_PATTERNS for match in pattern.finditer(path)]
    return max(matches, key=lambda match: (match.end(), -match.start()), default=None)


def format_table_label(path: str) -> str:
    """Return the file's stem with its directory, or with every directory from a dated one: "2026-04/data"."""
    path = _normalize_path(path)
    parts = path.split("/")
    match = _match_path_date(path)
    start = path.count("/", 0, match.start()) if match else max(len(parts) - 2, 0)
    return "/".join(part for part in parts[start:] if part not in ("", ".", "..")) or "table"


def find_path_date(path: str) -> CheckDate | None:
    match = _match_path_date(_normalize_path(path))
    return _create_date(match) if match else None


def parse_date(text: str) -> CheckDate:
    if (match := re.fullmatch(_DATE, text)) and (date := _create_date(match)):
        return date
    raise InputError(f"date must be a month such as 2026-04 or a day such as 2026-04-30; got {text!r}.")


def _create_date(match: re.Match[str]) -> CheckDate | None:
    """Place a month or a day at its middle, where a chart's axis names it in any time zone. Return None if invalid."""
    year, month, day = match.groups()
    try:
        middle = datetime(int(year), int(month), int(day or MIDDLE_DAY), 12, tzinfo=UTC)
    except ValueError:
        return None
    return CheckDate(f"{middle:%Y-%m-%d}" if day else f"{middle:%Y-%m}", middle.timestamp())


def _get_current_date() -> CheckDate:
    now = datetime.now().astimezone()
    return CheckDate(f"{now:%Y-%m-%d}", now.timestamp())
