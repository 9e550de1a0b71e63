"""Checkpoints of a search. It is deterministic, so replaying the scores of its finished generations restores it."""

import logging
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
import numba
import numpy as np

from fuzzy_core.callbacks import TrainingCallback
from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.files import write_atomically
from pipeline import __version__
from pipeline.config.schema import PERFORMANCE_SETTINGS, RunSettings, build_estimator, get_learner_files
from pipeline.data import TablePlan
from pipeline.data.storage import Location
from pipeline.data.writing import remove_empty_directories, resolve_model_file
from pipeline.progress import ProgressReporter

log = logging.getLogger(__name__)

CHECKPOINT_DIRECTORY = ".checkpoints"
CHECKSUM_BYTES = sha256().digest_size


def compute_digest(*values: Any) -> str:
    return sha256(msgspec.json.encode(values)).hexdigest()[:32]


@dataclass(frozen=True)
class CheckpointStore:
    """Directory of saved scores, named by a digest of the table, the settings and the library versions."""

    directory: Path

    @property
    def has_scores(self) -> bool:
        return any(self.directory.glob("[!.]*.npy"))

    @classmethod
    def from_identity(cls, root: Path, *identity: Any) -> CheckpointStore:
        build = (__version__, np.__version__, numba.__version__, platform.machine())
        checkpoints = cls(root / compute_digest(build, identity))
        checkpoints.directory.mkdir(parents=True, exist_ok=True)
        return checkpoints


def get_checkpoint_directory(output: Location) -> Path:
    """Return a local directory even for a remote `output`, where a write can take longer than a generation."""
    if output.local_path:
        return output.local_path / CHECKPOINT_DIRECTORY
    name = f"hedgerules-{compute_digest(output.name, os.path.expanduser('~'))}{CHECKPOINT_DIRECTORY}"  # noqa: PTH111
    return Path(tempfile.gettempdir(), name)


@contextmanager
def open_checkpoints(settings: RunSettings, plan: TablePlan, output: Location) -> Iterator[CheckpointStore]:
    identity = (plan.fingerprint, get_learner_identity(settings.learner), settings.seed, settings.folds)
    checkpoints = CheckpointStore.from_identity(get_checkpoint_directory(output), *identity)
    if checkpoints.has_scores:
        log.info(f"Resuming from the checkpoint of {output}.")
    try:
        yield checkpoints
    except KeyboardInterrupt:
        if checkpoints.has_scores:
            log.info("The search is checkpointed: the same command resumes it.")
        raise
    finally:
        remove_empty_directories(checkpoints.directory, checkpoints.directory.parent)


def get_learner_identity(learner: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the learner's name and the settings that determine its model, with files replaced by digests."""
    estimator = build_estimator(learner)
    settings = {name: value for name, value in estimator.check_settings().items() if name not in PERFORMANCE_SETTINGS}
    for name, path in get_learner_files(learner).items():
        settings[name] = sha256(resolve_model_file(path).read_bytes()).hexdigest()
    return estimator.learner, settings


def discard_checkpoints(output: Location) -> None:
    shutil.rmtree(get_checkpoint_directory(output), ignore_errors=True)


class FitCallback(TrainingCallback):
    """Callback that checkpoints one fit, reports its progress and passes the dataset summary to `on_summary`."""

    def __init__(
        self,
        checkpoints: CheckpointStore,
        fit_name: str,
        progress: ProgressReporter,
        on_summary: Callable[[DatasetSummary], None] | None,
        should_stop: Callable[[], bool],
    ) -> None:
        self._directory = checkpoints.directory
        self._fit_name = fit_name
        self._progress = progress
        self._on_summary = on_summary
        self._should_stop = should_stop

    def on_data_profiled(self, summary: DatasetSummary) -> None:
        if self._on_summary:
            self._on_summary(summary)

    def report_progress(self, stage: str, done: int, total: int, fitness: float | None = None) -> None:
        if self._should_stop():  # Ctrl-C reaches the main thread only.
            raise KeyboardInterrupt
        note = "" if fitness is None else f"best fitness {fitness:.4f}"
        self._progress.report_progress(f"{self._fit_name}, {stage}", done, total, note)

    def save_checkpoint(self, key: str, scores: np.ndarray) -> None:
        if self._directory.is_dir():  # A fold that runs on another machine cannot reach it.
            np.save(buffer := BytesIO(), scores, allow_pickle=False)
            content = buffer.getvalue()
            with write_atomically(self._get_checkpoint_path(key)) as temporary_path:
                temporary_path.write_bytes(content + sha256(content).digest())

    def load_checkpoint(self, key: str) -> np.ndarray | None:
        """Return None if the file is absent or fails its checksum, so that the generation is scored again."""
        try:
            stored = self._get_checkpoint_path(key).read_bytes()
        except OSError:
            return None
        content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
        return np.load(BytesIO(content), allow_pickle=False) if sha256(content).digest() == checksum else None

    def _get_checkpoint_path(self, key: str) -> Path:
        return self._directory / f"{compute_digest(self._fit_name, key)}.npy"
