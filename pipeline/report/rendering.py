"""Render report.html."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.evaluation.metrics import ClassificationMetrics, RegressionMetrics
from fuzzy_core.export import markup
from fuzzy_core.export.document import (
    build_cost_table,
    build_document,
    describe_inference,
    describe_rule_statistics,
    describe_weighted_baseline,
    describe_weighting,
)
from fuzzy_core.export.effects import (
    format_effect,
    format_effect_headers,
    format_rule_rates,
    get_subject_class,
    group_rules,
)
from fuzzy_core.export.formatter import ModelFormatter, TableFormatter, build_clauses
from fuzzy_core.export.front import build_front_blocks, format_front_file_name
from fuzzy_core.export.tables import WordRow, apply_decision_to_rule, build_word_rows
from fuzzy_core.model.decision import CostDecision
from fuzzy_core.model.inference import RuleScorer
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.plots.chart import CHART_WIDTH, Chart, get_class_color
from fuzzy_core.plots.evaluation import (
    MAX_PLOTTED_CLASSES,
    build_calibration_chart,
    build_confusion_chart,
    build_fit_chart,
    compute_wilson_interval,
)
from fuzzy_core.plots.features import MAX_CLASS_TRACKS, build_column_charts, sort_columns_by_usage
from fuzzy_core.plots.training import build_front_charts, build_search_charts
from fuzzy_core.plots.tree import build_tree_outline
from pipeline import __version__
from pipeline.config.schema import RunSettings, get_table_name
from pipeline.distributed.engine import ShardedTable
from pipeline.report.evaluation import EvaluationReport
from pipeline.report.held_out import (
    MIN_EFFECT_CORRELATION,
    MIN_RULE_OVERLAP,
    HeldOutResults,
    RuleStability,
    compute_held_out_results,
    select_rules_by_support,
)
from pipeline.report.html_page import render_blocks, render_chart
from pipeline.report.phrases import PAGE_DIRECTORY, PhraseFormatter
from pipeline.report.scorecard import ScorecardSection
from pipeline.report.summary import build_report_summary
from pipeline.report.what_if import build_form_fields, serialize_scoring_data
from pipeline.results import RunResult

MAX_MULTILINE_CONDITIONS = 6  # A longer premise is printed inline.
MAX_LISTED_CATEGORIES = 5

MAX_REPORT_RULES = 150
MAX_REPORT_COLUMNS = 60
MAX_UNINDEXED_COLUMNS = 8  # A scorecard with more main effects starts with links to them.
SPACE_BEFORE_CURRENCY = re.compile(r"(?<=\d) (?=[$£¥₠-₿])|(?<=\N{MULTIPLICATION SIGN}) ")
TARGET_UNIT_METRICS = ("rmse", "mae", "pinball_loss")  # Scores in the target's units.
PERCENT_METRICS = ("accuracy", "balanced_accuracy", "coverage", "explained", "interval_coverage")


class HeldOutRate(NamedTuple):
    """A class's held-out rate among a rule's cases, with its 95% interval and its overall rate."""

    cases: int
    rate: float
    low: float
    high: float
    overall: float


class RuleTableRow(NamedTuple):
    number: int
    rule: Rule
    conditions: list[tuple[str, str]]  # (clause, definition) pairs.
    is_compact: bool
    statistics: list[str]  # One per entry of the table's `headers`.
    subject: int  # The class to which the rates refer.
    evidence: RuleStability | None
    held_out: HeldOutRate | None


class RuleTable(NamedTuple):
    title: str
    headers: list[str]
    rate_header: str
    rules: list[RuleTableRow]
    has_class_column: bool = True

    @property
    def scale(self) -> float:
        """The maximum of the interval axis, chosen so that a rare class's intervals also fill it."""
        rates = [row.held_out for row in self.rules if row.held_out]
        return max((max(rate.high, rate.overall) for rate in rates), default=1.0)


def build_rule_tables(
    indices: Sequence[int], held_out: HeldOutResults | None, formatter: ModelFormatter
) -> list[RuleTable]:
    """Return one table per rule group, for the rules at `indices`. `held_out.evidence` is parallel to `indices`."""
    base = formatter.model.predictor
    if not isinstance(base, RuleBase) or not indices:
        return []
    evidence = dict(zip(indices, held_out.evidence, strict=True)) if held_out else {}
    class_totals = np.ones(1)
    if held_out and isinstance(held_out.assessment, ClassificationMetrics):
        class_totals = held_out.assessment.sums.confusion.sum(axis=1)
    priors = class_totals / class_totals.sum()
    rows = {index: _build_rule_row(index, evidence.get(index), priors, formatter) for index in indices}
    if not base.baseline:
        keys = ("Cases", "Right") if base.rules[0].shares else ("Weight", "Cases", "Right")
        headers = list(map(formatter.format_message, keys))
        return [RuleTable("", headers, headers[-1], list(rows.values()))]
    tables = []
    for title, subject, members in group_rules(formatter):
        headers = format_effect_headers(subject, formatter)
        listed = [rows[index] for index in members if index in rows]
        tables.append(RuleTable(title, headers, headers[2], listed, has_class_column=not subject))
    return [table for table in tables if table.rules]


def _build_rule_row(
    index: int, evidence: RuleStability | None, priors: np.ndarray, formatter: ModelFormatter
) -> RuleTableRow:
    base = formatter.rule_base
    counted_label = base.rules[index].label
    rule = apply_decision_to_rule(base.rules[index], formatter)
    if base.baseline:
        subject = get_subject_class(rule, base)
        support = formatter.format_rate(rule.share or 0)
        statistics = [format_effect(rule, formatter), support, *format_rule_rates(rule, formatter)]
    else:
        subject = rule.label
        rate = rule.rate
        statistics = [formatter.format_number(rule.weight, ".2f")] * (not rule.shares)
        statistics += [formatter.format_number(rule.cases), "-" if rate is None else formatter.format_rate(rate)]
    held_out = None
    if evidence and evidence.cases and not base.target and (subject == counted_label or len(base.prior) == 2):
        rate = evidence.rate if subject == counted_label else 1 - evidence.rate
        low, high = compute_wilson_interval(rate, evidence.cases)
        held_out = HeldOutRate(evidence.cases, rate, float(low), float(high), float(priors[subject]))
    clauses = list(build_clauses(rule.conditions, formatter))
    is_inline = formatter.has_inline_definitions or base.tree
    conditions = [(formatter.format_clause(clause), clause.definition if is_inline else "") for clause in clauses]
    is_compact = len(conditions) > MAX_MULTILINE_CONDITIONS or not is_inline
    return RuleTableRow(index + 1, rule, conditions, is_compact, statistics, subject, evidence, held_out)


def format_column_values(column: Column, formatter: ModelFormatter) -> str:
    """Summarize the values of `column`. Those of an unused column are withheld, since they may be personal data."""
    translate = PhraseFormatter(formatter)
    if column.name not in formatter.model.predictor.used_columns:
        return translate("data.unused")
    if column.low is not None and column.high is not None:
        ends = (end if column.kind == "date" else float(f"{end:.7g}") for end in (column.low, column.high))
        low, high = (formatter.format_quantity(column.name, end) for end in ends)
        values = formatter.format_message("between", low=low, high=high)
    else:
        names = column.levels or column.categories or [formatter.format_message("is present")]
        values = ", ".join(f"“{name}”" for name in names[:MAX_LISTED_CATEGORIES])
        if len(names) > MAX_LISTED_CATEGORIES:
            values = translate("data.and_more", values=values, count=len(names) - MAX_LISTED_CATEGORIES)
    if column.codes:
        codes = ", ".join(formatter.format_value(column.name, code) for code in column.codes)
        values = translate("data.with_codes", values=values, codes=codes)
    return translate("data.with_blanks", values=values) if column.blanks else values


def render_report(result: RunResult, table: ShardedTable, settings: RunSettings) -> str:
    model: Model = result.estimator.model_
    formatter, base = ModelFormatter(model), model.predictor
    listed = select_rules_by_support(base, MAX_REPORT_RULES) if isinstance(base, RuleBase) else []
    empty_leaves = _find_empty_leaves(model)
    listed = [index for index in listed if index not in empty_leaves]
    if formatter.is_scorecard and result.validation.method != "test":
        listed = []  # A fold places its words elsewhere, so only test rows can test a scorecard's rules one by one.
    # Held-out scores above the saved model's training scores do not describe that model, and are omitted.
    is_scored = result.validation.trials and not result.validation.ceiling
    held_out = compute_held_out_results(result, listed, table, settings) if is_scored else None
    has_form = isinstance(base, RuleBase) and model.used_columns
    scripts = ["navigation.js", "what_if.js"] if has_form else ["navigation.js"]
    script = "".join((PAGE_DIRECTORY / name).read_text("utf-8") for name in scripts)
    has_rule_tables = held_out or not formatter.is_scorecard
    tables = build_rule_tables(listed, held_out, TableFormatter(model)) if has_rule_tables else []
    page = _create_jinja_environment(formatter).get_template("report.html")
    return page.render(
        version=__version__,
        table=get_table_name(settings),
        weighted=bool(table.plan.roles.weight),
        model=model,
        summary=result.summary,
        metrics=result.validation.ceiling or result.metrics,  # The opening says when these are training scores.
        validation=result.validation,
        held=held_out,
        held_tables=_render_held_out_tables(result) if held_out else "",
        opening=build_report_summary(result, held_out, listed, formatter),
        scorecard=ScorecardSection(formatter, result.summary.distributions) if formatter.is_scorecard else None,
        listings=tables,
        rules=[row for rule_table in tables for row in rule_table.rules],
        empty_leaf_count=len(empty_leaves),
        tree=build_tree_outline(model),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        **_build_report_charts(result, held_out, formatter),
        **_build_decision_context(formatter, result.summary),
    )


def _find_empty_leaves(model: Model) -> set[int]:
    """Return the indices of a tree's rules that have no training cases, unless none has any."""
    base = model.predictor
    if not (isinstance(base, RuleBase) and base.tree and any(rule.cases for rule in base.rules)):
        return set()
    return {index for index, rule in enumerate(base.rules) if not rule.cases}


def _render_held_out_tables(result: RunResult) -> Markup:
    """Render the calibration, cutoff and segment tables of `evaluate model=`."""
    tables = EvaluationReport(result.validation.to_evaluation(result.model))
    blocks = [*tables.build_calibration_blocks(), *tables.build_cutoff_blocks(), *tables.build_segment_blocks()]
    return render_blocks(blocks)


def _create_jinja_environment(formatter: ModelFormatter) -> Environment:
    environment = Environment(
        loader=FileSystemLoader(PAGE_DIRECTORY),
        # Compiling the templates takes longer than rendering them. The cache is in a private temporary directory.
        bytecode_cache=FileSystemBytecodeCache(pattern=f"hedgerules-{__version__}-%s.cache"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_template_value,
    )
    table_formatter = TableFormatter(formatter.model, formatter.language)
    environment.filters |= {
        "figure": render_chart,
        "blocks": render_blocks,
        "color": get_class_color,
        "number": formatter.format_number,
        "css": "{:.1%}".format,
        "percent": formatter.format_percent,
        "rate": table_formatter.format_rate,
        "amount": table_formatter.format_target_value,
        "breakable": lambda text: Markup(markup.escape_wrappable(text)),
        "values": partial(format_column_values, formatter=formatter),
        "unbroken": partial(SPACE_BEFORE_CURRENCY.sub, "\N{NO-BREAK SPACE}"),
        "score": partial(_format_score, formatter=formatter),
    }
    environment.globals |= {
        "MIN_EFFECT_CORRELATION": MIN_EFFECT_CORRELATION,
        "MIN_RULE_OVERLAP": MIN_RULE_OVERLAP,
        "MAX_REPORT_COLUMNS": MAX_REPORT_COLUMNS,
        "MAX_UNINDEXED_COLUMNS": MAX_UNINDEXED_COLUMNS,
        "MAX_CLASS_TRACKS": MAX_CLASS_TRACKS,
        "formatter": formatter,
        "labels": formatter.class_names,
        "t": PhraseFormatter(formatter),
        "message": formatter.format_message,
    }
    return environment


def _format_score(value: float, name: str, formatter: ModelFormatter) -> str:
    if name in TARGET_UNIT_METRICS:
        return formatter.format_target_value(value)
    return formatter.format_number(value, "z.1%" if name in PERCENT_METRICS else "z.3f")


def _escape_template_value(value: object) -> object:
    """Escape control characters in a string, as the printed rules do."""
    return markup.escape_controls(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _build_report_charts(
    result: RunResult, held_out: HeldOutResults | None, formatter: ModelFormatter
) -> dict[str, Any]:
    models = [point.model for point in result.estimator.front_]
    front_models = {f"front/{format_front_file_name(index, model)}": model for index, model in enumerate(models)}
    charts: dict[str, Any] = {
        "columns": [] if formatter.is_scorecard else _build_column_cards(formatter.model, result.summary),
        "front": build_front_charts(formatter.model, result.estimator.front_),
        "front_table": build_front_blocks(front_models, formatter.model) if front_models else [],
        "searches": build_search_charts(result.estimator.searches_, formatter),
    }
    if held_out and isinstance(held_out.assessment, RegressionMetrics):
        charts["fit"] = build_fit_chart(held_out.assessment.calibration, formatter)
    elif held_out and isinstance(held_out.assessment, ClassificationMetrics):
        confusion = held_out.assessment.confusion
        charts["confusion"] = build_confusion_chart(confusion, formatter.class_names, formatter)
        charts["mistakes"] = list(_iter_top_confusions(confusion)) if charts["confusion"].width > CHART_WIDTH else []
        charts["calibration"] = build_calibration_chart(
            held_out.assessment.calibration, formatter.class_names, formatter
        )
    return charts


def _iter_top_confusions(confusion: np.ndarray) -> Iterator[tuple[int, float, int, float]]:
    """Yield (class, recall, most frequent wrong class, its share), which replace the matrix on narrow screens."""
    totals = confusion.sum(axis=1)
    for label in np.sort(np.argsort(-totals, kind="stable")[:MAX_PLOTTED_CLASSES]).tolist():
        if totals[label]:
            shares = confusion[label] / totals[label]
            errors = shares * (np.arange(len(shares)) != label)
            yield label, shares[label], int(errors.argmax()), errors.max()


def _build_decision_context(formatter: ModelFormatter, summary: DatasetSummary) -> dict[str, Any]:
    """Return the template variables for the form and the inference text. Neighborhood models have no form."""
    model = formatter.model
    if not isinstance(model.scorer, RuleScorer):
        description = render_blocks(build_document(model)[1:])
        return {"fields": [], "description": description, "deciding": [], "baseline": ""}
    costs = [build_cost_table(model.decision, formatter)] if isinstance(model.decision, CostDecision) else []
    return {
        "fields": build_form_fields(model, summary.distributions),
        "scoring": Markup(serialize_scoring_data(model, model.scorer)),
        "baseline": " ".join(describe_weighted_baseline(formatter)) if formatter.has_baseline else "",
        "weighting": describe_weighting(formatter) if formatter.rule_base.weighted else "",
        "basis": describe_rule_statistics(formatter),
        "deciding": describe_inference(model),
        "description": render_blocks(costs) if costs else "",
    }


def _build_column_cards(model: Model, summary: DatasetSummary) -> list[tuple[Chart, list[WordRow]]]:
    columns, words = sort_columns_by_usage(model)[:MAX_REPORT_COLUMNS], build_word_rows(model)
    return [
        (chart, [row for row in words if row.column == column.name])
        for column in columns
        for chart in build_column_charts(model, [column], summary.distributions)
    ]
