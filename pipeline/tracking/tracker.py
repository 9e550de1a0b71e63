"""The tracker interface, and defaults for MLflow's environment variables. Importing this does not import MLflow."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.environment import set_environment_defaults

if TYPE_CHECKING:
    from pipeline.config.schema import RunSettings
    from pipeline.data import TablePlan
    from pipeline.results import RunResult


MLFLOW_ENV_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # By default, one call to a dead server blocks for four minutes, silently.
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",  # Or the lock file of whatever project is in the working directory is logged.
}


class CheckDate(NamedTuple):
    text: str  # In ISO 8601: a month or a day.
    timestamp: float  # The position on the time axis, in seconds since the epoch.


@dataclass(frozen=True)
class CheckRecord:
    """The identity of one run of `monitor` or `evaluate model=`."""

    model_name: str
    model_version: str
    is_registered: bool  # If not, the name is a path or URI, and the version a digest.
    date: CheckDate
    series: str  # Checks with the same series and model version are points of one line.
    params: Mapping[str, str]

    @property
    def model_label(self) -> str:
        return f"{self.model_name} {'v' if self.is_registered else '#'}{self.model_version}"


class Tracker:
    """Tracker that records nothing, for tracking=none."""

    run_id: str | None = None

    @property
    def run_url(self) -> str | None:
        """URL or URI of this run, to show to the user."""
        return None

    def start_run(
        self, name: str, settings: RunSettings | None = None, subdirectory: str | None = None
    ) -> AbstractContextManager[Tracker]:
        """Start a nested run that ends with the context. `subdirectory` is relative to the command's output."""
        return nullcontext(self)

    def start_check(self, name: str, check: CheckRecord) -> AbstractContextManager[Tracker]:
        """Start the run of a saved model on new rows, which ends with the context."""
        return nullcontext(self)

    def log_inputs(self, plan: TablePlan, test_plan: TablePlan | None) -> None:
        """Log the tables' names and fingerprints."""

    def log_result(
        self,
        result: RunResult,
        directory: Path,
        files: Sequence[str],
        output_uri: str | None = None,
        register: bool = True,
    ) -> None:
        """Log `result` and `files` from `directory`. If that is a temporary copy, `output_uri` is the original."""

    def log_model_check(
        self,
        plan: TablePlan,
        check: CheckRecord,
        metrics: Mapping[str, float],
        files: Mapping[str, bytes],
        description: str,
        output_uri: str,
    ) -> None:
        """Log a saved model's results on new rows, and add them to its history. Metric names may be any text."""

    def log_sweep(self, comparison: str, description: str, failed: bool, best_run_id: str | None = None) -> None:
        """Log the comparison table of a sweep."""


def set_mlflow_defaults() -> AbstractContextManager[None]:
    return set_environment_defaults(MLFLOW_ENV_DEFAULTS)
