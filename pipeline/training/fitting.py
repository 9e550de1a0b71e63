"""Validate a run's settings against its table, and fit the configured learner."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.folds import FoldSplitter
from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import Label, load_labeled_data
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.retraining import carry_roles, deal_unseen_folds
from fuzzy_core.evaluation.metrics import compute_metrics
from fuzzy_core.model.model import Model
from fuzzy_core.model.serialization import deserialize_model
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.shards import Shards
from pipeline.config.schema import TARGET_KEY, RunSettings, build_estimator, get_learner_keys, is_regression_learner
from pipeline.console import log_warnings
from pipeline.data import TablePlan, plan_table
from pipeline.data.storage import Location
from pipeline.data.writing import MODEL_FILE, resolve_model_file
from pipeline.distributed.engine import ShardedTable
from pipeline.progress import ProgressReporter
from pipeline.results import Metrics, ScoredModel
from pipeline.training.checkpoint import CheckpointStore, FitCallback

MAX_LISTED_CLASSES = 5

CLASSIFIER, REGRESSOR = "fuzzy_core.HedgeRuleClassifier", "fuzzy_core.HedgeRuleRegressor"
COLUMN_ROLES = ("weight", "exposure", "offset", "group", "time")


class _ModelStub(NamedTuple):
    """The attributes of a model that reading the test rows needs."""

    columns: tuple[Column, ...]
    classes: tuple[Label, ...]
    used_columns: tuple[str, ...] = ()


def check_run_settings(command: str, settings: RunSettings) -> None:
    if command == "evaluate":
        if settings.data.test_path or settings.validation not in ("auto", "cross"):
            raise InputError("evaluate always cross-validates. For data.test_path or another validation, use train.")
        if settings.tracking.register:
            raise InputError("evaluate saves no model to register. Use train.")
    if settings.data.test_path and settings.validation in ("cross", "holdout"):
        raise InputError(f"Give either data.test_path or validation={settings.validation}, not both.")
    if settings.data.exposure and not is_regression_learner(settings.learner):
        raise InputError("data.exposure belongs to a count. Add learner=hedge_regressor learner.loss=poisson.")
    if settings.data.offset and not is_regression_learner(settings.learner):
        raise InputError("data.offset only applies to a numeric target. Add learner=hedge_regressor.")
    if settings.tracking.register and settings.tracking.name == "none":
        raise InputError("tracking.register needs MLflow. Leave out tracking=none.")


def plan_test_table(settings: RunSettings) -> TablePlan | None:
    path = settings.data.test_path
    return plan_table(settings.data, path) if path and settings.validation == "auto" else None


def check_test_table(table: ShardedTable, summary: DatasetSummary) -> None:
    """Check before training that the test table has every input column and matching classes."""
    assert table.test_plan
    name, roles = table.test_plan.name, table.plan.roles.for_scoring()
    training_data = load_labeled_data(table.shards, roles)
    model_stub = cast(Model, _ModelStub(summary.columns, training_data.classes))
    try:
        test_data = load_labeled_data(table.open_test_shards(model_stub, all_columns=True), roles)
    except InputError as error:
        names_column = any(repr(column.name) in str(error) for column in summary.columns)
        hint = " To train without that column, add it to data.ignore." if names_column else ""
        raise InputError(f"{error}\nNothing was trained.{hint}") from None
    if summary.is_regression:
        return
    unknown = [text for text in test_data.class_names if text not in training_data.class_names]
    if len(unknown) == len(test_data.class_names):
        raise InputError(
            f"The classes of {name} ({_format_class_list(unknown)}) are not those of the training table "
            f"({_format_class_list(list(training_data.class_names))}). Use the same labels in both files, or name the "
            "class column with data.target. Nothing was trained."
        )
    if unknown:
        row_count = sum(
            n for text, n in zip(test_data.class_names, test_data.class_counts, strict=True) if text in unknown
        )
        classes = _format_class_list(unknown)
        log_warnings(
            [f"{row_count:,} rows of {name} have a class that training lacks ({classes}). They count as wrong."]
        )


def _format_class_list(classes: list[str]) -> str:
    return ", ".join(map(repr, classes[:MAX_LISTED_CLASSES])) + (", ..." if len(classes) > MAX_LISTED_CLASSES else "")


@contextmanager
def carry_decisions(settings: RunSettings, plan: TablePlan) -> Iterator[tuple[RunSettings, TablePlan, Model | None]]:
    """Yield the settings and the plan with the `start_from` model's decisions, and that model.

    The fits read a copy of its file, because the new model may overwrite the original before the folds are fitted.
    """
    if not (path := settings.learner.get("start_from")):
        yield settings, plan, None
        return
    content = resolve_model_file(path).read_bytes()
    previous = deserialize_model(content, path)
    learner = _select_learner(settings.learner, previous)
    plan = carry_plan(plan, previous, build_estimator(learner).check_settings())
    with tempfile.TemporaryDirectory(prefix="hedgerules-") as directory:
        copy = Location.from_path(directory) / MODEL_FILE
        copy.write_bytes(content)
        yield replace(settings, data=plan.settings, learner=learner | {"start_from": copy.path}), plan, previous


def carry_plan(plan: TablePlan, previous: Model, learner_settings: Mapping[str, Any]) -> TablePlan:
    """Fill the unset `data.*` settings from `previous`. An empty value clears a role, or the exclusions."""
    data = plan.settings
    if data.target is None and previous.target in plan.column_names:
        data = replace(data, target=previous.target)
    markers = next((column.notation.missing for column in previous.columns if column.notation), DEFAULT_MISSING_MARKERS)
    if tuple(data.missing) == DEFAULT_MISSING_MARKERS:
        data = replace(data, missing=list(markers))
    plan = replace(plan, settings=data)
    cleared = [role for role in COLUMN_ROLES if getattr(data, role) == ""] + ["ignore"] * (data.ignore == [])
    roles = carry_roles(plan.roles, plan.column_names, previous, learner_settings, cleared)
    categorical = [name for name in roles.categorical if plan.explicit_kinds.get(name) != "number"]
    columns = {role: getattr(roles, role) for role in COLUMN_ROLES}
    ignore = [name for name in roles.ignore if name in plan.column_names]
    return replace(plan, settings=replace(data, ignore=ignore, categorical=categorical, **columns))


def list_key_columns(model: Model, plan: TablePlan) -> list[str]:
    """List the table's columns that the model's row filter hashes."""
    return [name for name in model.seen_rows.column_names if name in plan.column_names] if model.seen_rows else []


def _select_learner(learner: dict[str, Any], previous: Model) -> dict[str, Any]:
    """Replace the default learner with the regressor if `previous` predicts a number."""
    if learner[TARGET_KEY] != CLASSIFIER or not previous.is_regression:
        return learner
    defaults, accepted = get_learner_keys(learner), get_learner_keys({TARGET_KEY: REGRESSOR})
    changed = {name: value for name, value in learner.items() if value != defaults[f"learner.{name}"].default}
    if any(f"learner.{name}" not in accepted for name in changed):
        return learner  # A classifier's setting was given. The estimator reports the mismatch.
    return changed | {TARGET_KEY: REGRESSOR}


@dataclass(frozen=True)
class ModelFitter:
    """Fits the configured learner. It is small and picklable, so that a fold can be fitted in another process."""

    settings: RunSettings
    roles: ColumnRoles
    checkpoints: CheckpointStore
    quiet: bool = False
    should_stop: Callable[[], bool] = bool
    previous: Model | None = None  # The model that `start_from` names.

    def fit(
        self, shards: Shards[Source], name: str, on_summary: Callable[[DatasetSummary], None] | None = None
    ) -> tuple[Any, Metrics]:
        estimator = build_estimator(self.settings.learner)
        start_time = time.perf_counter()
        with closing(ProgressReporter(self.quiet)) as progress:
            callback = FitCallback(self.checkpoints, name, progress, on_summary, self.should_stop)
            estimator.fit_shards(shards, self.roles, callback)
        return estimator, _collect_fit_metrics(estimator, time.perf_counter() - start_time)

    def create_folds(self, shards: Shards[Source]) -> FoldSplitter:
        return deal_unseen_folds(shards, self.roles, self.settings.folds, self.settings.seed, self.previous)

    def fit_and_score_fold(self, folds: FoldSplitter, fold: int) -> ScoredModel:
        training, held_out = folds.split_fold(fold)
        estimator, metrics = self.fit(training, f"Fold {fold + 1}/{self.settings.folds}")
        return ScoredModel(estimator.model_, compute_metrics(estimator.model_, held_out, self.roles), metrics)


def _collect_fit_metrics(estimator: Any, seconds: float) -> Metrics:
    model = estimator.model_
    metrics = {
        "rows": estimator.summary_.rows,
        "rules": model.n_rules,
        "conditions": model.n_conditions,
        "lines": model.n_lines,
        "fit_seconds": seconds,
    }
    if searches := [search for search in estimator.searches_ if search.stage == "words"]:
        metrics["evaluations"] = sum(int(search.evaluations) for search in searches)
        metrics["search_seconds"] = sum(search.seconds for search in searches)
    return metrics
