"""Run training from Python: `pipeline.train`."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports otherwise.

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fuzzy_core.errors import InputError
from pipeline.config.compose import build_run_settings
from pipeline.config.schema import RunSettings
from pipeline.data import TablePlan, plan_table
from pipeline.data.memory import plan_frame
from pipeline.data.storage import Location
from pipeline.distributed.engine import EngineManager, TableCache
from pipeline.distributed.executors import JobExecutor
from pipeline.tracking import open_tracker
from pipeline.training.fitting import check_run_settings
from pipeline.training.output import format_run_name, get_default_output
from pipeline.training.run import TrainingRun

if TYPE_CHECKING:
    from fuzzy_core.estimators.base import RuleEstimator


@dataclass(frozen=True)
class TrainedRun:
    model: RuleEstimator
    """The estimator, fitted on every row."""
    metrics: dict[str, float]
    """As in metrics.json."""
    run_id: str | None
    """The MLflow run, or None with tracking="none"."""
    output: str
    """The directory that contains model.json."""


def train(table: Any = None, /, **settings: Any) -> TrainedRun:
    """Do what `hedgerules train` does: fit, score on held-out rows, write the outputs and record the run.

    It uses the Ray connection and the active MLflow run that the program has, and prints no results.

    Parameters
    ----------
    table : path, URI, pandas frame, Arrow table or Ray Dataset
        The rows, with the column to predict. A Dataset stays on its cluster.
    **settings
        The command's settings, such as ``seed=1``, ``output="out"``, ``tracking="none"`` or ``engine="ray"``.
        ``learner`` is a name or an estimator, which is left unfitted. A section takes a mapping, as in
        ``engine={"name": "ray", "shards": 8}``. A ``data`` setting needs no prefix: ``target="status"``.

    Raises
    ------
    InputError
        If the settings or the table are invalid. The message names the cause.
    """
    is_path = isinstance(table, str | os.PathLike)
    run_settings = build_run_settings(settings | {"data.path": os.fspath(table)} if is_path else settings)
    check_run_settings("train", run_settings)
    tracker = open_tracker(run_settings.tracking, "train")
    with (
        EngineManager() as engines,
        _plan_training_table(None if is_path else table, run_settings, engines) as (run_settings, plan),
    ):
        output = run_settings.output or get_default_output("train", [run_settings])
        run = TrainingRun("train", run_settings, format_run_name(run_settings, {}), Location.from_path(output))
        result, record = run.execute(plan, JobExecutor(TableCache(engines)), tracker)
    return TrainedRun(result.estimator, result.metrics, record.run_id, output)


@contextmanager
def _plan_training_table(
    rows: Any, settings: RunSettings, engines: EngineManager
) -> Iterator[tuple[RunSettings, Callable[[], TablePlan]]]:
    """Yield the settings with `data.path` filled in, and a function that returns the table's plan."""
    if rows is None:
        yield settings, partial(plan_table, settings.data)
        return
    if settings.data.path:
        raise InputError("Give the table once: as the first argument, or as data.path.")
    with ExitStack() as stack:
        if _is_ray_dataset(rows):
            if settings.engine.name == "local":
                raise InputError('A Ray Dataset stays on its cluster. Leave out engine="local", or pass a frame.')
            from pipeline.distributed.dataset import plan_dataset

            settings = replace(settings, engine=replace(settings.engine, name="ray"))
            engines.connect_to_ray(settings.engine.address)
            plan = stack.enter_context(plan_dataset(settings.data, rows))
        else:
            plan = plan_frame(settings.data, rows)
        yield replace(settings, data=plan.settings), lambda: plan


def _is_ray_dataset(rows: Any) -> bool:
    """Check for a Ray Dataset without importing Ray: a caller that has one has already imported it."""
    return "ray.data" in sys.modules and isinstance(rows, sys.modules["ray.data"].Dataset)
