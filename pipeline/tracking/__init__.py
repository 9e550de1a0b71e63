"""Record runs in MLflow. Only this package imports MLflow, and not until a run needs it.

MLflow reads some environment variables on import, so other packages must use the functions here, which set them.
"""

from typing import TYPE_CHECKING

from pipeline.config.schema import TrackingSettings
from pipeline.tracking.tracker import CheckDate, CheckRecord, Tracker, set_mlflow_defaults

if TYPE_CHECKING:
    from fuzzy_core.model.model import Model
    from pipeline.tracking.models import JobRuns

__all__ = [
    "CheckDate",
    "CheckRecord",
    "Tracker",
    "fetch_model",
    "get_job_runs",
    "open_tracker",
    "resolve_version",
    "serve_ui",
]


def open_tracker(settings: TrackingSettings, command: str) -> Tracker:
    """Open a tracker. Raise InputError within seconds if the store is unreachable or cannot accept the results."""
    if settings.name == "none":
        return Tracker()
    settings.validate()
    with set_mlflow_defaults():
        from pipeline.tracking.runs import MlflowTracker

        return MlflowTracker.from_settings(settings, command)


def fetch_model(uri: str, settings: TrackingSettings) -> Model:
    """Fetch runs:/ID, runs:/ID/model, runs:/ID/front/FILE or models:/NAME/VERSION, without running logged code."""
    with set_mlflow_defaults():
        from pipeline.tracking.models import read_logged_model

        return read_logged_model(uri, settings)


def resolve_version(uri: str, settings: TrackingSettings) -> tuple[str, str] | None:
    """Return the registered name and version that a models:/ URI refers to now, or None for a logged model's ID."""
    with set_mlflow_defaults():
        from pipeline.tracking.models import find_registered_version

        return find_registered_version(uri, settings)


def get_job_runs(settings: TrackingSettings, job_id: str) -> JobRuns:
    """Return the MLflow runs of the submitted job `job_id`."""
    with set_mlflow_defaults():
        from pipeline.tracking.models import JobRuns

        return JobRuns(settings, job_id)


def serve_ui(settings: TrackingSettings, port: int) -> None:
    with set_mlflow_defaults():
        from pipeline.tracking.ui import run_ui_server

        run_ui_server(settings, port)
