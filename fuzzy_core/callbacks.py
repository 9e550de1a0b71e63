"""Progress reporting and checkpoint hooks for a fit."""

from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.profiling import DatasetSummary


class SearchLog(NamedTuple):
    stage: str
    fitness: list[float]  # The best value of the first objective after each generation.
    evaluations: int  # Individuals evaluated, excluding duplicates and those restored from a checkpoint.
    seconds: float


class TrainingCallback:
    """No-op hooks that the pipeline overrides. Use one instance per fit."""

    def on_data_profiled(self, summary: DatasetSummary) -> None:
        """Receive the dataset's `summary`, before learning starts."""

    def report_progress(self, stage: str, done: int, total: int, fitness: float | None = None) -> None:
        """Report that `done` of at most `total` steps have finished, with a search's best `fitness` so far."""

    def save_checkpoint(self, key: str, scores: np.ndarray) -> None:
        """Store a generation's `scores` under `key`. A search is deterministic, so it can resume from these alone."""

    def load_checkpoint(self, key: str) -> np.ndarray | None:
        """Return the scores that an interrupted fit with the same rows and settings stored under `key`, if any."""
        return None
