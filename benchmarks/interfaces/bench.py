"""State shared by the interface benchmarks: tables, their files, fitted models and timers."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import csv

from benchmarks.startup import HEDGERULES, IMPORTS
from benchmarks.tables import make_assays, make_loans, make_questionnaire, make_species
from benchmarks.timing import time_command
from fuzzy_core import estimator_class
from fuzzy_core.estimators.classifier import RuleClassifier

TABLES: dict[str, tuple[Callable[[int], pa.Table], int]] = {
    "tiny": (make_loans, 200),
    "long": (make_loans, 300_000),
    "wide": (make_assays, 5_000),
    "many-class": (make_species, 2_000),
    "categorical": (make_questionnaire, 20_000),
}
MIN_ROWS = 200
REPEAT_THRESHOLD_SECONDS = 0.1
MINIMAL_OVERRIDES = ("validation=none", "report=false", "tracking=none")


class Timing(NamedTuple):
    ours: float
    theirs: float


ResultRows = Iterator[tuple[dict[str, str], dict[str, Timing]]]  # A Markdown table: each line's labels and timings.


def time_once(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def time_best(function: Callable[[], object]) -> float:
    """Return the wall time of `function`, or the best of three calls if it is fast."""
    first = time_once(function)
    return min(first, time_once(function), time_once(function)) if first < REPEAT_THRESHOLD_SECONDS else first


class Bench:
    def __init__(self, directory: Path, learners: Sequence[str], tables: Sequence[str], scale: float) -> None:
        self.directory, self.learners = directory, learners
        self.learner = learners[0]  # For the parts that time one learner only.
        self.tables = {name: TABLES[name][0](max(int(TABLES[name][1] * scale), MIN_ROWS)) for name in tables}
        self.fit_learner, self.write_csv, self.time_startup = (
            cache(self._fit_learner),
            cache(self._write_csv),
            cache(self._time_startup),
        )
        self._warm_up = cache(_warm_up)

    def select_tables(self, *requested: str) -> list[str]:
        """Return the `requested` tables that the user selected, or else the first selected table."""
        return [name for name in requested if name in self.tables] or list(self.tables)[:1]

    def _fit_learner(self, learner: str, name: str) -> tuple[RuleClassifier, float]:
        self._warm_up(learner)
        estimator, table = estimator_class(learner)(), self.tables[name]
        return estimator, time_once(partial(estimator.fit, table.drop_columns("class"), table["class"].to_numpy()))

    def _write_csv(self, name: str) -> Path:
        path = self.directory / f"{name}.csv"
        csv.write_csv(self.tables[name], path)
        return path

    def _time_startup(self, name: str) -> float:
        """Time a Python process that imports the required libraries and reads the table's file."""
        return self.run_command(
            sys.executable, "-c", f"{IMPORTS}.csv; pyarrow.csv.read_csv({str(self.write_csv(name))!r})"
        )

    def run_command(self, *command: str) -> float:
        return time_command(command, self.directory)

    def time_training(self, name: str, *overrides: str, command: Sequence[str] = ("train",)) -> float:
        """Time `command`, which writes to out/. Validation, report and tracking are off unless overridden."""
        shutil.rmtree(self.directory / "out", ignore_errors=True)  # Never resume.
        table = f"data.path={self.write_csv(name)}", f"learner={self.learner}", f"output={self.directory / 'out'}"
        return self.run_command(HEDGERULES, *command, *table, *MINIMAL_OVERRIDES, *overrides)


def _warm_up(learner: str) -> None:
    """Load the learner's kernels, for two classes and for more."""
    for table in (make_loans(MIN_ROWS), make_species(MIN_ROWS, classes=3)):
        rows = table.drop_columns("class")
        estimator_class(learner)().fit(rows, table["class"].to_numpy()).explain(rows[:1])
