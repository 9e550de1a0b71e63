"""Open the MLflow UI on the recorded runs.

  hedgerules ui                                     the default store, mlflow.db in the working directory
  hedgerules ui tracking.uri=sqlite:///other.db port=5001

It prints a link to the runs on each table, and one to each model's drift and scores over time. It listens on this
machine only, and runs until Ctrl-C. With a server's address, it saves those views there and prints their links.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from pipeline.config.command_line import parse_settings
from pipeline.config.schema import TrackingSettings
from pipeline.tracking import serve_ui


@dataclass(kw_only=True)
class Settings:
    tracking: TrackingSettings
    port: Annotated[int, Meta(ge=1, le=65535)] = 5000


def main(arguments: Sequence[str]) -> None:
    settings = parse_settings(Settings, arguments)
    serve_ui(settings.tracking, settings.port)
