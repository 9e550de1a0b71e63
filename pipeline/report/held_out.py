"""The report's held-out results: pooled metrics, per-rule statistics and baselines.

The saved model is fitted on every row, and each fold has different rules. A rule recurs in a fold that has a
similar rule, but its held-out statistics come only from folds that learned identical conditions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from dataclasses import replace as replace_dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column, encode_columns
from fuzzy_core.dataset.dataset import compute_class_weights
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.dataset.targets import LabeledData, format_label, load_labeled_data
from fuzzy_core.errors import InputError
from fuzzy_core.estimators.retraining import deal_unseen_folds
from fuzzy_core.evaluation.metrics import TaskMetrics
from fuzzy_core.export.tables import get_consequent
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.monitoring.model_diff import describe_premises
from fuzzy_core.shards import LocalShards
from pipeline.config.schema import RunSettings, build_estimator
from pipeline.data import open_test_rows
from pipeline.distributed.engine import ShardedTable
from pipeline.report.baselines import (
    BaselineComparison,
    BaselineSplit,
    ReportSample,
    compare_baselines,
    compute_boosting_budget,
    draw_report_sample,
)
from pipeline.results import RunResult, ScoredModel

MIN_RULE_OVERLAP = 0.5
MIN_EFFECT_CORRELATION = 0.7
MAX_MATCH_CANDIDATES = 400  # Per fold.
MAX_OVERLAP_ROWS = 4_000


class RuleStability(NamedTuple):
    overlaps: list[float]  # Per fold, the Jaccard index of the cases with those of the most similar rule.
    cases: int
    rate: float  # The weighted rate of the rule's class, or mean target, among the cases.

    @property
    def recurrences(self) -> int:
        return sum(overlap >= MIN_RULE_OVERLAP for overlap in self.overlaps)


def select_rules_by_support(base: RuleBase, max_count: int) -> list[int]:
    """Return the indices of the `max_count` rules with the most cases, in ascending order."""
    return sorted(sorted(range(base.n_rules), key=lambda index: -base.rules[index].cases)[:max_count])


def compute_test_stability(trial: ScoredModel, indices: Sequence[int]) -> list[RuleStability]:
    """Return the statistics of the rules at `indices` on the test rows."""
    counts = _get_rule_counts(trial)
    return [_create_rule_stability([], counts[index]) for index in indices]


def compute_fold_stability(
    model: Model, indices: Sequence[int], trials: Sequence[ScoredModel], rows: pa.Table
) -> list[RuleStability]:
    """Match the rules at `indices` to each fold's rules by their cases in `rows`, and pool held-out statistics."""
    rows = _thin_rows(rows)
    cases, labels = _compute_case_matrix(model, indices, rows)
    premises = describe_premises(model)
    overlaps, counts = np.zeros((len(indices), len(trials))), np.zeros((len(indices), 2))
    for fold, trial in enumerate(trials):
        assert isinstance(trial.model.predictor, RuleBase)
        if candidates := select_rules_by_support(trial.model.predictor, MAX_MATCH_CANDIDATES):
            other_cases, other_labels = _compute_case_matrix(trial.model, candidates, rows)
            intersection = cases @ other_cases.T
            union = cases.sum(axis=1)[:, None] + other_cases.sum(axis=1) - intersection
            overlap = intersection / np.maximum(union, 1) * (labels[:, None] == other_labels)
            overlaps[:, fold] = overlap.max(axis=1)
            fold_premises, fold_counts = describe_premises(trial.model), _get_rule_counts(trial)
            # Equal conditions can still differ in their cases, if the fold has other special codes or categories.
            identical = {
                position: candidates[candidate]
                for position, candidate in np.argwhere(overlap == 1).tolist()
                if premises[indices[position]] == fold_premises[candidates[candidate]]
            }
            counts[list(identical)] += fold_counts[list(identical.values())]
    return [_create_rule_stability(by_fold, count) for by_fold, count in zip(overlaps.tolist(), counts, strict=True)]


def _thin_rows(rows: pa.Table) -> pa.Table:
    return rows.take(np.arange(0, rows.num_rows, 1 + rows.num_rows // MAX_OVERLAP_ROWS))


def compute_effect_stability(model: Model, fold_models: Sequence[Model], rows: pa.Table) -> dict[str, list[float]]:
    """Return each main effect's correlation on `rows` with that of each fold, or 0 where a fold has none."""
    rows = _thin_rows(rows)
    folds = [_compute_unit_effects(fold_model, model.classes, rows) for fold_model in fold_models]
    return {
        column: [float(np.sum(effect * fold.get(column, 0))) for fold in folds]
        for column, effect in _compute_unit_effects(model, model.classes, rows).items()
    }


def _compute_unit_effects(model: Model, classes: Sequence[object], rows: pa.Table) -> dict[str, np.ndarray]:
    """Return each main effect by [class in `classes`, row], centered and scaled to a norm of 1."""
    base, scorer = model.predictor, model.scorer
    if not (isinstance(base, RuleBase) and isinstance(scorer, RuleScorer) and base.main_effects and base.rules):
        return {}
    blocks = scorer.iter_degree_blocks(encode_columns(rows, scorer.columns))
    firing = np.hstack([scorer.compute_firing(degrees) for _, degrees in blocks])
    votes = scorer.votes
    if not model.is_regression:  # A fold can lack a class, and only differences between classes have an effect.
        votes = votes @ np.array([[own == label for label in classes] for own in model.classes], float)
        votes -= votes.mean(axis=1, keepdims=True)
    effects = {}
    for effect in base.main_effects:
        mask = [rule.kind == "main_effect" and rule.conditions[0].column == effect.column for rule in base.rules]
        scores = votes[mask].T @ firing[mask]
        scores -= scores.mean(axis=1, keepdims=True)
        effects[effect.column] = scores / (np.linalg.norm(scores) or 1)
    return effects


def _get_rule_counts(trial: ScoredModel) -> np.ndarray:
    """Return [rule, (cases, cases * weighted mean)], which can be added across folds whose weights differ in scale."""
    cases = trial.assessment.rule_cases
    return np.column_stack([cases, cases * np.nan_to_num(trial.assessment.rule_means)])


def _create_rule_stability(overlaps: list[float], counts: np.ndarray) -> RuleStability:
    return RuleStability(overlaps, int(counts[0]), float(counts[1] / max(counts[0], 1)))


def _compute_case_matrix(model: Model, indices: Sequence[int], rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the case indicators [rule, row], and each rule's consequent as text."""
    base = model.predictor
    assert isinstance(base, RuleBase)
    scorer = RuleScorer(replace(base, rules=tuple(base.rules[index] for index in indices)), model.columns)
    blocks = scorer.iter_degree_blocks(encode_columns(rows, scorer.columns))
    cases = np.hstack([scorer.compute_case_mask(degrees) for _, degrees in blocks])
    consequents = [format_label(get_consequent(base.rules[index], model)) for index in indices]
    return cases.astype(np.float32), np.array(consequents)


@dataclass(frozen=True)
class HeldOutResults:
    assessment: TaskMetrics  # Pooled over the folds.
    evidence: list[RuleStability]  # For each listed rule.
    comparison: BaselineComparison | None
    sampled: bool  # Whether the baselines had only a sample of the table.
    refitted: bool = False  # Whether the comparison is of rules that were fitted again, to the baselines' rows.
    effect_stability: dict[str, list[float]] = field(default_factory=dict)  # Empty without cross-validation.

    def count_recurrences(self, column: str) -> int:
        """Count the folds whose main effect of `column` has the shape of the saved model's."""
        return sum(correlation >= MIN_EFFECT_CORRELATION for correlation in self.effect_stability[column])


def compute_held_out_results(
    result: RunResult, rule_indices: Sequence[int], table: ShardedTable, settings: RunSettings
) -> HeldOutResults:
    """Compute the held-out results, with per-rule statistics for `rule_indices`."""
    model, trials = result.estimator.model_, result.validation.trials
    features = [column for column in result.summary.columns if column.name in result.summary.distributions]
    names = [*result.summary.distributions, *(name for trial in trials for name in trial.model.used_columns)]
    roles = table.plan.roles
    names += filter(None, (roles.target, roles.exposure))
    labeled = load_labeled_data(table.shards, roles)
    sample = draw_report_sample(labeled, list(dict.fromkeys(names)), settings.seed)
    if result.validation.method == "test":
        test = _draw_test_sample(model, features, table, settings.seed)
        splits, stability = [BaselineSplit(model, sample, test)], compute_test_stability(trials[0], rule_indices)
    else:
        folds = deal_unseen_folds(table.shards, roles, settings.folds, settings.seed, result.validation.previous)
        assignment = folds.get_fold_indices(sample.row_indices)
        splits = []
        for fold, trial in enumerate(trials):
            masks = assignment.get_train_mask(fold), assignment.get_test_mask(fold)
            splits.append(BaselineSplit(trial.model, *map(sample.filter_rows, masks)))
        stability = compute_fold_stability(model, rule_indices, trials, sample.table) if rule_indices else []
    splits = [split for split in splits if len(split.test) and len(set(split.training.labels)) > 1]
    sampled = len(sample) < labeled.class_counts.sum()
    # Rules and baselines must share training rows. Calibration withholds rows from the rules, and the
    # start_from model's rows cannot be given to the baselines.
    refitted = bool(sampled or model.conformal or model.intervals)
    if settings.learner.get("start_from"):
        splits = []
    elif refitted and splits and features:
        splits = _refit_rules(splits[: compute_boosting_budget(splits[0], len(features))[1]], roles, settings)
    comparison = _compare_baselines(splits, features, labeled, settings.seed) if splits and features else None
    metrics = result.validation.to_evaluation(model).overall_metrics
    is_cross = result.validation.method == "cross"
    effects = compute_effect_stability(model, [trial.model for trial in trials], sample.table) if is_cross else {}
    return HeldOutResults(metrics, stability, comparison, sampled, refitted, effects)


def _refit_rules(splits: Sequence[BaselineSplit], roles: ColumnRoles, settings: RunSettings) -> list[BaselineSplit]:
    """Return `splits` with rules fitted to their training samples alone, or none if a sample cannot be fitted."""
    learner = {name: value for name, value in settings.learner.items() if not name.startswith("conformal_")}
    names = splits[0].training.table.schema.names
    weight = "_" * (1 + max(map(len, names)))  # A name that no column has.
    categorical = tuple(name for name in roles.categorical if name in names)
    sample_roles = replace_dataclass(roles.for_scoring(), weight=weight, categorical=categorical)
    refitted = []
    for split in splits:
        table = split.training.table.append_column(weight, pa.array(split.training.weights, pa.float64()))
        try:
            estimator = build_estimator(learner).fit_shards(LocalShards([ArrowSource(table)]), sample_roles)
        except InputError:
            return []
        refitted.append(split._replace(model=estimator.model_))
    return refitted


def _compare_baselines(
    splits: Sequence[BaselineSplit], columns: Sequence[Column], labeled: LabeledData, seed: int
) -> BaselineComparison:
    class_weight = splits[0].model.settings.get("class_weight")
    factors = compute_class_weights(class_weight, labeled) if class_weight else np.ones(len(labeled.classes))
    return compare_baselines(splits, columns, dict(zip(labeled.class_names, factors, strict=True)), seed)


def _draw_test_sample(model: Model, features: list[Column], table: ShardedTable, seed: int) -> ReportSample:
    assert table.test_plan
    roles, engine = table.plan.roles.for_scoring(), table.engine
    shards = open_test_rows(table.test_plan, model, roles, engine.create_shards, engine.shard_count, all_columns=True)
    return draw_report_sample(load_labeled_data(shards, roles), [column.name for column in features], seed)
