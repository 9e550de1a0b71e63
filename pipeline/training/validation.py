"""Held-out scores, overall and by segment."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa

from fuzzy_core.dataset.folds import FoldSplitter, assign_folds
from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.dataset.source import ArrowSource, read_table
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.conformal import detect_training_rows
from fuzzy_core.evaluation.evaluation import Segment, evaluate_model
from fuzzy_core.evaluation.metrics import compute_metrics, create_metrics, pool_fold_metrics, prepare_scoring_rows
from fuzzy_core.evaluation.segments import build_segmentation, compute_segment_sums
from fuzzy_core.model.model import Model
from fuzzy_core.shards import LocalShards
from pipeline.config.schema import get_learner_files, is_importable
from pipeline.console import log_warnings
from pipeline.data.columns import find_column
from pipeline.data.memory import ClusterPlan
from pipeline.distributed.engine import ShardedTable
from pipeline.distributed.scheduler import run_jobs
from pipeline.progress import ProgressReporter
from pipeline.results import Metrics, ScoredModel, ValidationResult
from pipeline.training.fitting import ModelFitter

log = logging.getLogger(__name__)

MAX_CROSS_VALIDATION_ROWS = 20_000  # Above this, one fold holds enough rows to give a steady score.
MAX_COPIED_CELLS = 5_000_000  # Up to this size, each fold's worker gets a copy of the table.
CAP_STANDARD_ERRORS = 3
CAP_MARGIN = 0.02
MIN_UNSEEN_ROWS = 20  # In each scored fold of a retraining run.


class NoUnseenRowsError(InputError):
    """Too few rows are known to be new to the `start_from` model."""


def check_folds(fitter: ModelFitter, table: ShardedTable) -> None:
    """Raise InputError before fitting if the requested folds cannot be created."""
    method, roles = fitter.settings.validation, fitter.roles
    if method in ("cross", "holdout") or (method == "auto" and not table.test_plan and (roles.group or roles.time)):
        folds = assign_folds(table.shards, roles, fitter.settings.folds, fitter.settings.seed)
        for fold in range(fitter.settings.folds if method == "cross" else 1):
            folds.split_fold(fold)


def validate_model(
    fitter: ModelFitter, table: ShardedTable, summary: DatasetSummary, model: Model, fit_metrics: Metrics
) -> ValidationResult:
    """Score `model` on the test rows, or else score its learner on folds of the table."""
    method, roles = fitter.settings.validation, fitter.roles
    if method == "none":
        return ValidationResult()
    if table.test_plan:
        test_rows = table.open_test_shards(model, all_columns=True)
        if detect_training_rows(model, test_rows, replace(roles.for_scoring(), is_regression=model.is_regression)):
            log.warning(
                f"The model has no held-out scores, because {table.test_plan.name} holds rows that it or an ancestor "
                "learned from. Remove them from data.test_path."
            )
            return ValidationResult()
        trial = ScoredModel(model, compute_metrics(model, test_rows, roles), fit_metrics)
        return ValidationResult("test", [trial], roles.weight)
    try:
        if method == "holdout" or (method == "auto" and (summary.rows > MAX_CROSS_VALIDATION_ROWS or roles.time)):
            folds = _create_and_log_folds(fitter, table, 1)
            validation = ValidationResult("holdout", [fitter.fit_and_score_fold(folds, 0)], roles.weight, folds.method)
        else:
            validation = cross_validate(fitter, table, summary)
    except NoUnseenRowsError as error:
        log.warning(f"The model has no held-out scores. {error}")
        return ValidationResult()
    except InputError as error:
        if method != "auto":
            raise
        log.warning(f"The model has no held-out scores, because a fold of this table cannot be fitted: {error}")
        return ValidationResult()
    return _add_training_scores(replace(validation, previous=fitter.previous), model, table)


def _add_training_scores(validation: ValidationResult, model: Model, table: ShardedTable) -> ValidationResult:
    """Add the saved model's training scores if the folds' are clearly higher, and so do not describe that model.

    Folds score the learner, whose search may find in a fold what it missed in the saved model. A split by time is
    exempt, since the latest rows may be easier.
    """
    held_out = validation.scores.get("accuracy")
    if held_out is None or validation.split_by == "time":
        return validation
    training = compute_metrics(model, table.shards, table.plan.roles).to_dict()
    standard_error = math.sqrt(training["accuracy"] * (1 - training["accuracy"]) / validation.rows)
    if held_out <= training["accuracy"] + CAP_STANDARD_ERRORS * standard_error + CAP_MARGIN:
        return validation
    log.warning(
        f"The folds' models are right on {held_out:.1%} of held-out rows, but the saved model on only "
        f"{training['accuracy']:.1%} of its own training rows. Expect no better than the training_* scores. "
        "Another seed may do better."
    )
    return replace(validation, ceiling=training)


def cross_validate(fitter: ModelFitter, table: ShardedTable, summary: DatasetSummary) -> ValidationResult:
    """Score every fold: in parallel on copies of a small table, or else sequentially on the shards."""
    folds, fold_indices = _create_and_log_folds(fitter, table, fitter.settings.folds), range(fitter.settings.folds)
    if not _can_copy_table(fitter, table, summary):
        trials = [fitter.fit_and_score_fold(folds, fold) for fold in fold_indices]
        return ValidationResult("cross", trials, fitter.roles.weight, folds.method)
    rows = pa.concat_tables(table.shards.map(read_table))
    jobs = [partial(_fit_fold_on_copy, fold, replace(fitter, quiet=True), rows) for fold in fold_indices]
    with closing(ProgressReporter(fitter.quiet)) as progress:
        trials = run_jobs(table.engine, jobs, partial(progress.report_progress, "Folds"))
    return ValidationResult("cross", trials, fitter.roles.weight, folds.method)


def _can_copy_table(fitter: ModelFitter, table: ShardedTable, summary: DatasetSummary) -> bool:
    """Check whether a fold can be fitted in another process, on a copy of the table."""
    learner = fitter.settings.learner
    is_small = (summary.rows + summary.unlabelled) * len(table.plan.column_names) <= MAX_COPIED_CELLS
    needs_local_files = table.engine.name == "ray" and get_learner_files(learner)
    return is_small and is_importable(learner) and not needs_local_files and not isinstance(table.plan, ClusterPlan)


def _create_and_log_folds(fitter: ModelFitter, table: ShardedTable, scored_count: int) -> FoldSplitter:
    folds = fitter.create_folds(table.shards)
    if fitter.previous:
        counts = [folds.count_held_out(fold) for fold in range(scored_count)]
        if min(counts) < MIN_UNSEEN_ROWS:
            raise NoUnseenRowsError(
                f"Each fold needs {MIN_UNSEEN_ROWS} rows that are known to be new to the start_from model and its "
                f"ancestors, and one has {min(counts)}. To score the model, train with new rows in data.test_path."
            )
        message = f"Scores use only the {sum(counts):,} held-out rows that are known to be new to the start_from model."
        log_warnings([message])
    log_warnings(folds.warnings)
    return folds


def _fit_fold_on_copy(fold: int, fitter: ModelFitter, rows: pa.Table) -> ScoredModel:
    return fitter.fit_and_score_fold(fitter.create_folds(LocalShards([ArrowSource(rows)])), fold)


def add_segments(
    validation: ValidationResult, model: Model, table: ShardedTable, fitter: ModelFitter
) -> ValidationResult:
    if not table.segment_columns:
        return validation
    if not validation.trials:
        log_warnings(["There are no held-out scores for by to split."])
        return validation
    if validation.method == "test":
        evaluation = evaluate_model(model, table.open_test_shards(model), fitter.roles, fitter.settings.by)
        return replace(validation, segments=evaluation.segment_results)
    return replace(validation, segments=list(_pool_fold_segments(validation, model, table, fitter)))


def _pool_fold_segments(
    validation: ValidationResult, model: Model, table: ShardedTable, fitter: ModelFitter
) -> Iterator[Segment]:
    """Yield each segment's metrics, pooled over folds. Segments are defined on the whole table."""
    folds = fitter.create_folds(table.shards)
    by, plan = fitter.settings.by, table.plan
    cut_points = {
        find_column(name, plan.column_names, plan.name, "which by names"): by[name] if isinstance(by, dict) else None
        for name in by
    }
    splits = [build_segmentation(name, model, folds.labeled.shards, points) for name, points in cut_points.items()]
    models, by_fold = [trial.model for trial in validation.trials], []
    for fold, fold_model in enumerate(models):
        rows, sum_block = prepare_scoring_rows(fold_model, folds.split_fold(fold)[1], fitter.roles)
        by_fold.append(rows.total(compute_segment_sums, splits, fold_model.scorer.columns, sum_block))
    for split, *by_segment in zip(splits, *by_fold, strict=True):
        for segment, *fold_sums in zip(split.names, *by_segment, strict=True):
            scored = [
                (fold_model, create_metrics(fold_model, sums))
                for fold_model, sums in zip(models, fold_sums, strict=True)
            ]
            if (metrics := pool_fold_metrics(model, scored)).row_count:
                yield Segment(split.column.name, segment, metrics)
