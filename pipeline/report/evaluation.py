"""Render the results of `evaluate model=` as text, JSON and evaluation.html."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from fuzzy_core.evaluation.evaluation import EvaluationResult
from fuzzy_core.evaluation.metrics import ClassificationMetrics
from fuzzy_core.export.document import get_effective_threshold
from fuzzy_core.export.formatter import TableFormatter
from fuzzy_core.export.front import METRIC_ABBREVIATIONS, REGRESSION_LOSSES, get_training_scores
from fuzzy_core.export.markup import Block, Heading, Paragraph, Table
from fuzzy_core.export.tables import Record
from fuzzy_core.plots.chart import Chart
from fuzzy_core.plots.evaluation import (
    build_calibration_chart,
    build_confusion_chart,
    build_fit_chart,
)
from fuzzy_core.plots.lift import build_lift_chart
from fuzzy_core.rounding import count_decimals
from pipeline.report.html_page import MAX_TABLE_RULES, PageItem, build_truncation_note, format_name_list, render_page
from pipeline.report.phrases import PhraseFormatter
from pipeline.report.ratios import build_ratio_blocks

MIN_QUOTED_SEGMENT_ROWS = 30

SUMMARY_METRICS = ("accuracy", "balanced_accuracy", "auc", "ks", "log_loss", "r2", "rmse", "mae", *REGRESSION_LOSSES)
HEADLINE_METRICS = ("auc", "accuracy", *REGRESSION_LOSSES, "r2")  # In order of precedence.
BINARY_ERROR_METRICS = ("false_negative_rate", "false_positive_rate", "error_rate")
BINARY_SEGMENT_METRICS = ("actual", "predicted", "flagged", *BINARY_ERROR_METRICS, "auc")
MULTICLASS_SEGMENT_METRICS = ("error_rate", "balanced_accuracy", "log_loss")
REGRESSION_SEGMENT_METRICS = ("actual", "predicted", "rmse", "mae", "r2", *REGRESSION_LOSSES)


def evaluation_to_dict(evaluation: EvaluationResult) -> dict[str, Any]:
    return {
        "outcome": evaluation.outcome,
        "unlabelled": evaluation.unlabelled,
        "overall": evaluation.overall_metrics.summarize(evaluation.label),
        "training": get_training_scores(evaluation.model),
        "calibration": evaluation.build_calibration_records(),
        "cutoffs": evaluation.build_cutoff_records(),
        "rules": evaluation.build_rule_records(),
        "segments": evaluation.build_segment_records(),
        "actual_expected": evaluation.outcome_records,
        "fairness": evaluation.fairness_records,
        "lift": evaluation.lift_records,
        "double_lift": evaluation.double_lift_records,
    }


class EvaluationReport:
    def __init__(self, evaluation: EvaluationResult) -> None:
        self._evaluation = evaluation
        self._formatter = TableFormatter(evaluation.model)
        self._phrases = PhraseFormatter(self._formatter)
        self._overall = evaluation.overall_metrics.summarize(evaluation.label)
        self._is_regression = evaluation.model.is_regression
        self._outcome_label = None if evaluation.label is None else self._formatter.format_class(evaluation.label)

    def build_blocks(self) -> list[Block]:
        return [*self.build_findings(), self._build_score_table(), *self._build_detail_blocks()]

    def render_html(self, table: str) -> str:
        title = self._phrases("drift.title", target=self._evaluation.model.target, table=table)
        lifts = self._evaluation.lift_records, self._evaluation.double_lift_records
        charts = [*self._build_charts(), *(build_lift_chart(records, self._formatter) for records in lifts if records)]
        items: list[PageItem] = [self._build_score_table(), charts, *self._build_detail_blocks()]
        return render_page(self._phrases("evaluation.kicker"), title, self.build_findings(), items, self._formatter)

    def _build_detail_blocks(self) -> Iterator[Block]:
        yield from self.build_segment_blocks()
        yield from self.build_calibration_blocks()
        yield from self.build_cutoff_blocks()
        yield from self.build_rule_blocks()
        yield from build_ratio_blocks(self._evaluation)

    def build_findings(self) -> list[Paragraph]:
        """Return the main score beside training's, and then the other findings in order of importance."""
        evaluation, translate, overall = self._evaluation, self._phrases, self._overall
        model, training = evaluation.model, get_training_scores(evaluation.model)
        name = next(name for name in HEADLINE_METRICS if name in overall)
        scores = {"now": self._format_metric(name, overall), "then": self._format_metric(name, training)}
        phrase = "evaluation.compared" if name in training else "evaluation.scored"
        findings = [translate(phrase, rows=overall["rows"], metric=self._format_metric_name(name), **scores)]
        findings += self._describe_worst_segment(overall)
        if "actual" in overall:
            means = {name: self._format_metric(name, overall) for name in ("actual", "predicted")}
            phrase = "evaluation.mean" if self._is_regression else "evaluation.rate"
            sentences = [translate(phrase, outcome=self._outcome_label, target=model.target, **means)]
            sentences += self._describe_training_mean()
            sentences += [translate("evaluation.per_unit", exposure=model.exposure)] * bool(model.exposure)
            findings.append(" ".join(sentences))
        findings += self._describe_own_cutoff(overall)
        if drifted := [record["rule"] for record in evaluation.build_rule_records() if record["moved"]]:
            findings.append(translate("evaluation.moved", numbers=format_name_list(drifted, translate)))
        if evaluation.unlabelled:
            findings.append(translate("evaluation.unlabelled", rows=evaluation.unlabelled))
        metrics = evaluation.overall_metrics
        if isinstance(metrics, ClassificationMetrics) and (confusion := metrics.sums.confusion)[-1].any():
            unknown_share = self._formatter.format_rate(confusion[-1].sum() / confusion.sum())
            findings.append(translate("held_out.unknown", share=unknown_share))
        return [*map(Paragraph, findings + [translate("page.weighted")] * evaluation.weighted)]

    def _build_score_table(self) -> Table:
        records = {"check.now": self._overall, "rules.training": get_training_scores(self._evaluation.model)}
        records = {key: record for key, record in records.items() if record}
        rows = [
            [self._format_metric_name(name), *(self._format_metric(name, record) for record in records.values())]
            for name in SUMMARY_METRICS
            if name in self._overall
        ]
        return Table(["", *map(self._phrases, records)], rows, "l" + "r" * len(records))

    def _describe_training_mean(self) -> Iterator[str]:
        """Yield nothing if class weights or offsets make the prior incomparable with the observed mean."""
        model = self._evaluation.model
        if not (model.settings.get("class_weight") or model.offset):
            mean = self._format_metric("actual", {"actual": model.predictor.prior[self._evaluation.label or 0]})
            yield self._phrases("evaluation.training_mean", mean=mean)

    def _describe_own_cutoff(self, overall: Record) -> Iterator[str]:
        model, label = self._evaluation.model, self._evaluation.label
        threshold = get_effective_threshold(model)
        if label is None or self._is_regression or (model.decision and not threshold):
            return
        if math.isnan(caught := 1 - overall["false_negative_rate"]):
            return
        cutoff = threshold.probability if threshold else 0.5
        figures = {"cutoff": 1 - cutoff if threshold and threshold.label != label else cutoff, "caught": caught}
        texts = {name: self._format_metric(name, overall | figures) for name in ("cutoff", "flagged", "caught")}
        yield self._phrases("evaluation.own_cutoff", outcome=self._outcome_label, **texts)

    def _describe_worst_segment(self, overall: Record) -> Iterator[str]:
        """Rank by deviation times the square root of the row count, so that noise in a small segment does not win."""
        has_means, target = "actual" in overall, self._formatter.target
        if target and target.loss == "quantile":  # A quantile is not meant to equal the mean.
            return

        def compute_deviation(record: Record) -> float:
            excess = (
                record["actual"] - record["predicted"] if has_means else record["error_rate"] - overall["error_rate"]
            )
            return (abs(excess) if has_means else excess) * math.sqrt(record["rows"])

        records = [
            record for record in self._evaluation.build_segment_records() if record["rows"] >= MIN_QUOTED_SEGMENT_ROWS
        ]
        if worst := max(
            (record for record in records if compute_deviation(record) > 0), key=compute_deviation, default=None
        ):
            parts = {name: worst[name] for name in ("column", "segment")}
            parts |= {name: self._format_metric(name, worst) for name in ("rows", "actual", "predicted")}
            parts |= {
                name: self._format_metric("error_rate", r) for name, r in (("errors", worst), ("overall", overall))
            }
            yield self._phrases("evaluation.worst_gap" if has_means else "evaluation.worst_errors", **parts)

    def build_calibration_blocks(self) -> Iterator[Block]:
        description_key = self._select_by_task("about_fit", "about_confidence", "about_calibration")
        yield Heading(self._phrases("evaluation.calibration"))
        yield Paragraph(self._phrases(f"evaluation.{description_key}", outcome=self._outcome_label))
        names = ["rows", "predicted", "actual"]
        records = self._evaluation.build_calibration_records()
        rows = [[self._format_metric(name, record) for name in names] for record in records]
        yield Table(list(map(self._format_metric_name, names)), rows, "rrr")

    def build_cutoff_blocks(self) -> Iterator[Block]:
        translate = self._phrases
        if not (records := self._evaluation.build_cutoff_records()):
            return
        best = max(records, key=lambda record: abs(record["ks"]))
        names = ["flagged", "rate", "caught", "false_alarms", "ks"]
        cutoffs = self._format_cutoffs([record["cutoff"] for record in records])
        rows = [
            [cutoff, *(self._format_metric(name, record) for name in names), ""]
            for cutoff, record in zip(cutoffs, records, strict=True)
        ]
        rows[records.index(best)][-1] = translate("evaluation.best")
        keys = ("cutoff", "flagged", "rate_flagged", "caught", "false_positive_rate")
        yield Heading(translate("evaluation.cutoffs"))
        yield Paragraph(translate("evaluation.about_cutoffs", outcome=self._outcome_label))
        yield Table([*(translate(f"evaluation.{key}") for key in keys), "KS", ""], rows, "rrrrrrl")

    def build_rule_blocks(self) -> Iterator[Block]:
        translate, model = self._phrases, self._evaluation.model
        if not (records := self._evaluation.build_rule_records()):
            return
        listed = sorted(records, key=lambda record: (not record["moved"], -record["cases"]))[:MAX_TABLE_RULES]
        rows = [self._format_rule_row(record) for record in sorted(listed, key=lambda record: record["rule"])]
        description_key = self._select_by_task("about_means", "about_own_rates", "about_rates")
        kind = "mean" if self._is_regression else "rate"
        names = (translate(f"evaluation.{key}") for key in ("cases", "share", f"{kind}_then", f"{kind}_now"))
        yield Heading(translate("evaluation.rules"))
        yield Paragraph(translate(f"evaluation.{description_key}", outcome=self._outcome_label, target=model.target))
        yield Table([translate("check.rule"), *names, "", translate("rules.if")], rows, "rrrrrll")
        yield from build_truncation_note(len(records), translate)

    def build_segment_blocks(self) -> Iterator[Block]:
        translate = self._phrases
        metrics = self._select_by_task(REGRESSION_SEGMENT_METRICS, MULTICLASS_SEGMENT_METRICS, BINARY_SEGMENT_METRICS)
        groups = groupby(self._evaluation.build_segment_records(), lambda record: record["column"])
        for index, (column, group) in enumerate(groups):
            records = list(group)
            names = ["rows", *(name for name in metrics if any(name in record for record in records))]
            rows = [[record["segment"], *(self._format_metric(name, record) for name in names)] for record in records]
            yield Heading(translate("evaluation.segments", column=column))
            if self._outcome_label is not None and not index:
                yield Paragraph(translate("evaluation.about_segments", outcome=self._outcome_label))
            yield Table([column, *map(self._format_metric_name, names)], rows, "l" + "r" * len(names))

    def _select_by_task[T](self, regression: T, multiclass: T, binary: T) -> T:
        return regression if self._is_regression else multiclass if self._outcome_label is None else binary

    def _build_charts(self) -> list[Chart]:
        metrics, formatter = self._evaluation.overall_metrics, self._formatter
        if not isinstance(metrics, ClassificationMetrics):
            return [build_fit_chart(metrics.calibration, formatter)]
        return [
            build_calibration_chart(metrics.calibration, formatter.class_names, formatter),
            build_confusion_chart(metrics.confusion, formatter.class_names, formatter),
        ]

    def _format_rule_row(self, record: Record) -> list[str]:
        shares = {when: self._format_metric(f"share_{when}", record) for when in ("then", "now")}
        premise = record["if"]
        if self._outcome_label is None and not self._is_regression:
            label = self._formatter.format_class(self._evaluation.model.classes.index(record["outcome"]))
            premise = self._phrases("evaluation.change", then=premise, now=label)
        return [
            str(record["rule"]),
            self._format_metric("cases", record),
            self._phrases("evaluation.change", **shares),
            self._format_metric("rate_then", record),
            self._format_metric("rate_now", record),
            self._phrases("evaluation.is_moved") if record["moved"] else "",
            premise,
        ]

    def _format_metric_name(self, name: str) -> str:
        if name in ("accuracy", "balanced_accuracy", "log_loss"):
            return self._phrases(f"scores.{name}")
        return METRIC_ABBREVIATIONS.get(name) or self._phrases("check.rows" if name == "rows" else f"evaluation.{name}")

    def _format_metric(self, name: str, record: Record) -> str:
        formatter, value = self._formatter, record.get(name)
        if value is None or math.isnan(value):
            return "-"
        if name in ("rows", "cases"):
            return formatter.format_number(value)
        if name in ("auc", "ks", "r2", "log_loss"):
            return formatter.format_number(value, "z.3f")
        if name in REGRESSION_LOSSES:
            decimals = count_decimals(self._overall[name] or 1, 4)
            return formatter.format_number(value, f",.{max(decimals, 0)}f")
        if self._is_regression and not name.startswith("share"):
            return formatter.format_target_value(value)
        return formatter.format_rate(value)

    def _format_cutoffs(self, probabilities: Sequence[float]) -> list[str]:
        """Format `probabilities` rounded down, so that a printed threshold still flags the rows at its cutoff."""
        decimals = max(count_decimals(min(value, 1 - value) or 1, 3) for value in probabilities)
        floors = (math.floor(value * 10**decimals + 1e-9) / 10**decimals for value in probabilities)
        return [self._formatter.format_number(value, f".{decimals}f") for value in floors]
