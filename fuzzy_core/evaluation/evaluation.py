"""Evaluate a saved model on labeled rows: metrics, calibration, cutoffs and per-rule results."""

from __future__ import annotations  # `inspect.signature` cannot resolve the TYPE_CHECKING imports.

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import expit

from fuzzy_core.dataset.messages import format_quoted_list
from fuzzy_core.dataset.source import ColumnRoles, Source
from fuzzy_core.dataset.targets import format_label
from fuzzy_core.errors import InputError
from fuzzy_core.evaluation.lift import OUTCOME_FIELDS, OutcomeSums, OutcomeTables
from fuzzy_core.evaluation.metrics import (
    ClassificationMetrics,
    ClassificationSums,
    RegressionMetrics,
    TaskMetrics,
    compute_total_sums,
    create_metrics,
    create_sums_function,
    divide_or_nan,
    load_scoring_rows,
)
from fuzzy_core.evaluation.proportions import FAIRNESS_FIELDS, build_fairness_records, compute_group_rates
from fuzzy_core.evaluation.segments import build_segmentation, compute_segment_sums
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.tables import Record, records_to_frame
from fuzzy_core.model.decision import ThresholdDecision
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.monitoring.drift import FAMILYWISE_ERROR_RATE, compute_homogeneity_p_value
from fuzzy_core.monitoring.histograms import get_score_label
from fuzzy_core.rounding import find_roundest_number
from fuzzy_core.shards import Shards, add_results

if TYPE_CHECKING:
    import pandas as pd


CUTOFF_FIELDS = ("cutoff", "flagged", "rate", "caught", "false_alarms", "ks")
FLAGGED_FRACTIONS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MIN_FLAGGED_ROWS = 10

CALIBRATION_FIELDS = ("rows", "predicted", "actual")
RULE_EVALUATION_FIELDS = ("rule", "if", "outcome", "cases", "share_then", "share_now", "rate_then", "rate_now", "moved")


def compute_cutoff_records(ranking: np.ndarray, label: int, row_count: int) -> list[Record]:
    """Tabulate the cutoffs that flag about each of `FLAGGED_FRACTIONS`, and the one with the largest KS.

    `ranking` is from `ClassificationSums`. KS (Kolmogorov-Smirnov) is the recall of class `label` minus the false
    positive rate.
    """
    negative, positive = ranking if label else ranking[::-1, ::-1]
    if not (positive.any() and negative.any()):
        return []
    occupied = np.flatnonzero(positive + negative)[::-1]
    true_positives = np.cumsum(positive[occupied])
    false_positives = np.cumsum(negative[occupied])
    flagged = (true_positives + false_positives) / (true_positives[-1] + false_positives[-1])
    recall = true_positives / true_positives[-1]
    fpr = false_positives / false_positives[-1]
    ks = recall - fpr
    selected = {
        int(np.abs(flagged - share).argmin()) for share in FLAGGED_FRACTIONS if share * row_count >= MIN_FLAGGED_ROWS
    }
    # Any number between a bin and the next occupied one below it flags the same rows.
    starts = _compute_ranking_edges(len(positive))
    lower_bounds = starts[np.append(occupied[1:] + 1, 0)]
    columns = flagged, true_positives / (true_positives + false_positives), recall, fpr, ks
    records: list[Record] = []
    for index in sorted(selected | {int(np.abs(ks).argmax())}):
        values = (
            find_roundest_number(lower_bounds[index], starts[occupied[index]]),
            *(column[index] for column in columns),
        )
        records.append(dict(zip(CUTOFF_FIELDS, map(float, values), strict=True)))
    return records


def _compute_ranking_edges(bin_count: int) -> np.ndarray:
    """Return each ranking bin's lowest probability. Bins are uniform in z / (1 + |z|) for log-odds z."""
    squashed = 2 * np.arange(1, bin_count) / bin_count - 1
    return np.append(0, expit(squashed / (1 - np.abs(squashed))))


class Segment(NamedTuple):
    column: str
    name: str
    metrics: TaskMetrics


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """Metrics and tables of one evaluation. Rates are of `outcome` for two classes, and are means for regression."""

    model: Model
    overall_metrics: TaskMetrics
    segment_results: Sequence[Segment] = ()
    weighted: bool = False
    unlabelled: int = 0  # Rows excluded for a missing target or zero weight.
    outcome_records: Sequence[Record] = ()
    fairness_records: Sequence[Record] = ()
    lift_records: Sequence[Record] = ()
    double_lift_records: Sequence[Record] = ()

    @property
    def label(self) -> int | None:
        return get_positive_label(self.model)

    @property
    def outcome(self) -> object:
        return None if self.label is None else self.model.classes[self.label]

    @property
    def metrics(self) -> dict[str, float]:
        sizes = {"rules": self.model.n_rules, "conditions": self.model.n_conditions, "lines": self.model.n_lines}
        return {"rows": self.overall_metrics.row_count} | sizes | self.overall_metrics.to_dict()

    @property
    def calibration(self) -> pd.DataFrame:
        return records_to_frame(self.build_calibration_records(), CALIBRATION_FIELDS, index_levels=0)

    @property
    def cutoffs(self) -> pd.DataFrame:
        """Empty unless there are two classes."""
        return records_to_frame(self.build_cutoff_records(), CUTOFF_FIELDS, index_levels=0)

    @property
    def rules(self) -> pd.DataFrame:
        return records_to_frame(self.build_rule_records(), RULE_EVALUATION_FIELDS)

    @property
    def segments(self) -> pd.DataFrame:
        return records_to_frame(self.build_segment_records(), ("column", "segment", "rows"), index_levels=2)

    @property
    def actual_expected(self) -> pd.DataFrame:
        """Each segment's actual and expected totals, and their ratio with its 95% interval."""
        return records_to_frame(list(self.outcome_records), ("column", "segment", *OUTCOME_FIELDS), index_levels=2)

    @property
    def lift(self) -> pd.DataFrame:
        """The same figures in up to ten groups of equal exposure, from the lowest prediction to the highest."""
        return records_to_frame(list(self.lift_records), ("group", *OUTCOME_FIELDS))

    @property
    def double_lift(self) -> pd.DataFrame:
        """Like `lift`, in order of this model's prediction against the `compared` one. Empty without `compare`."""
        return records_to_frame(list(self.double_lift_records), ("group", *OUTCOME_FIELDS, "compared"))

    @property
    def fairness(self) -> pd.DataFrame:
        """A classifier's rates in each segment, and their ratios to the reference segment's, with 95% intervals."""
        return records_to_frame(list(self.fairness_records), FAIRNESS_FIELDS, index_levels=3)

    def build_calibration_records(self) -> list[Record]:
        bins = self.overall_metrics.calibration
        if self.label == 0:
            bins = np.column_stack([bins[::-1, 0], 1 - bins[::-1, 1:]])
        return [dict(zip(CALIBRATION_FIELDS, (round(rows), *means), strict=True)) for rows, *means in bins.tolist()]

    def build_cutoff_records(self) -> list[Record]:
        if self.label is None or not isinstance(self.overall_metrics, ClassificationMetrics):
            return []
        return compute_cutoff_records(self.overall_metrics.sums.ranking, self.label, self.overall_metrics.row_count)

    def build_segment_records(self) -> list[Record]:
        return [
            {"column": column, "segment": name} | metrics.summarize(self.label)
            for column, name, metrics in self.segment_results
        ]

    def build_rule_records(self) -> list[Record]:
        base, formatter = self.model.predictor, ModelFormatter(self.model)
        if not isinstance(base, RuleBase):
            return []
        if isinstance(self.overall_metrics, ClassificationMetrics):
            records = self._compare_rule_rates(base, self.overall_metrics)
        else:
            records = self._compare_rule_means(base, self.overall_metrics)
        return [
            dict(zip(RULE_EVALUATION_FIELDS, (number, formatter.format_premise(rule), *record), strict=True))
            for number, (rule, record) in enumerate(zip(base.rules, records, strict=True), 1)
        ]

    def _compare_rule_rates(self, base: RuleBase, metrics: ClassificationMetrics) -> Iterator[tuple[object, ...]]:
        """Yield each rule's training and current statistics, weighted only if both tables have weights.

        Training rates include class weights, so a model with `class_weight` is compared by row counts.
        """
        sums = metrics.sums
        by_weight = self.weighted and base.weighted and not self.model.settings.get("class_weight")
        level = FAMILYWISE_ERROR_RATE / max(base.n_rules, 1)
        rule_sums = np.column_stack([sums.rule_cases, sums.rule_sums]).tolist()
        for rule, (cases, correct, weight, correct_weight) in zip(base.rules, rule_sums, strict=True):
            if by_weight:
                shares = rule.share or 0.0, weight / int(sums.confusion.sum())
                rates = [math.nan if rule.rate is None else rule.rate, divide_or_nan(correct_weight, weight)]
            else:
                shares = divide_or_nan(rule.cases, base.rows), cases / sums.row_count
                rates = [divide_or_nan(rule.correct, rule.cases), divide_or_nan(correct, cases)]
            label = rule.label if self.label is None else self.label
            rates = rates if label == rule.label else [1 - rate for rate in rates]
            table = np.array([[rule.correct, rule.cases - rule.correct], [correct, cases - correct]])
            moved = bool(rule.cases and cases) and compute_homogeneity_p_value(*table) < level
            yield self.model.classes[label], cases, *shares, *rates, moved

    def _compare_rule_means(self, base: RuleBase, metrics: RegressionMetrics) -> Iterator[tuple[object, ...]]:
        """Yield each rule's training and current mean. No variance is stored, so `moved` is None."""
        columns = metrics.rule_cases.tolist(), metrics.rule_shares.tolist(), metrics.rule_means.tolist()
        for rule, cases, share, mean in zip(base.rules, *columns, strict=True):
            yield self.model.target, cases, rule.share, share, math.nan if rule.rate is None else rule.rate, mean, None

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(f'{name}={value:.6g}' for name, value in self.metrics.items())})"


def get_positive_label(model: Model) -> int | None:
    """Return the index of the positive class of a binary model: the threshold's class, or else the minority class."""
    if isinstance(model.decision, ThresholdDecision) and len(model.classes) == 2:
        return model.decision.label
    return get_score_label(model)


def evaluate_model(
    model: Model,
    shards: Shards[Source],
    roles: ColumnRoles,
    by: Sequence[str] | Mapping[str, Sequence[Any] | None] = (),
    compare: Model | str | None = None,
    reference: Mapping[str, Any] | None = None,
) -> EvaluationResult:
    """Score `model` overall, and on the segments of each column in `by`, which may map it to cut points.

    `compare` is the other side of a double lift: a model, or a column of predictions per unit of exposure.
    `reference` maps columns of `by` to their reference segment, which defaults to the largest.
    """
    cut_points, reference = by if isinstance(by, Mapping) else dict.fromkeys(by), reference or {}
    label = get_positive_label(model)
    has_means = model.is_regression or label is not None
    if compare is not None and not has_means:
        raise InputError(f"compare needs a model of a number or of two classes, but this has {len(model.classes)}.")
    if unknown := [name for name in reference if name not in cut_points or model.is_regression]:
        raise InputError(f"reference names {unknown[0]!r}, but it only applies to a classifier's columns in by.")
    rows, class_indices = load_scoring_rows(model, shards, roles)
    sum_block = create_sums_function(model, class_indices)
    segmentations = [build_segmentation(name, model, rows, points) for name, points in cut_points.items()]
    segment_sums = (
        rows.total(compute_segment_sums, segmentations, model.scorer.columns, sum_block) if segmentations else []
    )
    total = reduce(add_results, segment_sums[0]) if segmentations else compute_total_sums(model, rows, sum_block)
    tables = OutcomeTables(model, rows, label, class_indices == label, compare)
    segments, outcome_records, fairness_records = [], [], []
    for segmentation, by_segment in zip(segmentations, segment_sums, strict=True):
        column = segmentation.column.name
        parts = zip(segmentation.names, by_segment, tables.sum_segments(segmentation), strict=True)
        groups = [(name, sums, outcomes) for name, sums, outcomes in parts if sums.row_count]
        segments += [Segment(column, name, create_metrics(model, sums)) for name, sums, _ in groups]
        if has_means:
            outcome_records += [{"column": column, "segment": n} | tables.build_record(sums) for n, _, sums in groups]
        if not model.is_regression:
            fairness_records += _compare_groups(column, groups, label, reference.get(column))
    return EvaluationResult(
        model,
        create_metrics(model, total),
        segments,
        weighted=roles.weight is not None,
        unlabelled=shards.total(_count_source_rows, roles.target) - total.row_count,
        outcome_records=outcome_records,
        fairness_records=fairness_records,
        lift_records=tables.build_lift_records(is_double=False) if has_means else (),
        double_lift_records=() if compare is None else tables.build_lift_records(is_double=True),
    )


def _compare_groups(
    column: str, groups: Sequence[tuple[str, ClassificationSums, OutcomeSums]], label: int | None, reference: Any
) -> list[Record]:
    rates = {
        name: compute_group_rates(sums.confusion, label, outcomes.squared_weight, outcomes.squared_weight_actual)
        for name, sums, outcomes in groups
    }
    name = max(groups, key=lambda group: group[2].weight)[0] if reference is None else format_label(reference)
    if name not in rates:
        raise InputError(
            f"reference gives {name!r} for {column!r}, whose segments are {format_quoted_list([*rates], 10)}."
        )
    return build_fairness_records(column, rates, name)


def _count_source_rows(source: Source, column: str) -> int:
    return sum(batch.num_rows for batch in source.iter_batches([column]))
