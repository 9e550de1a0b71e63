"""Build the document that describes a model: its rules, its words and its inference method."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from msgspec.structs import astuple

from fuzzy_core.errors import InputError
from fuzzy_core.export import markup
from fuzzy_core.export.effects import (
    describe_baseline,
    format_effect,
    format_effect_headers,
    format_rule_rates,
    group_rules,
)
from fuzzy_core.export.formatter import ModelFormatter, is_decreasing
from fuzzy_core.export.markup import Block, Heading, Paragraph, Table
from fuzzy_core.export.scorecard_blocks import ScorecardLayout, WholePointsScale, create_effect_scale
from fuzzy_core.export.tables import apply_decision_to_rule, build_rule_rows, build_word_rows
from fuzzy_core.model.decision import CostDecision, ThresholdDecision, find_class_index
from fuzzy_core.model.model import Model
from fuzzy_core.model.neighborhoods import Axis, Neighborhoods
from fuzzy_core.model.rule_base import Rule, RuleBase
from fuzzy_core.rounding import count_decimals

WEIGHT_DECIMALS = 3

TextFormat = Literal["text", "markdown", "latex", "html"]
RENDERERS = {
    "text": markup.render_text,
    "markdown": markup.render_markdown,
    "latex": markup.render_latex,
    "html": markup.render_html,
}


def build_document(
    model: Model, language: str | None = None, max_rules: int | None = None, points: bool = False
) -> list[Block]:
    """Build the blocks of the print. `max_rules` shortens a list of rules, but never a scorecard."""
    formatter = ModelFormatter(model, language)
    if points or formatter.is_scorecard:
        blocks = _build_scorecard_blocks(formatter, points)
    else:
        blocks = _build_rule_list_blocks(max_rules, formatter)
        blocks += [
            Heading(formatter.format_message("Deciding")),
            Paragraph(" ".join(describe_inference(model, language))),
        ]
    if isinstance(model.decision, CostDecision):
        blocks.append(build_cost_table(model.decision, formatter))
    return blocks


def _build_scorecard_blocks(formatter: ModelFormatter, points: bool) -> list[Block]:
    scale = create_effect_scale(formatter, points)
    layout = ScorecardLayout(formatter, scale)
    blocks = [*layout.build_blocks(), *[Paragraph(describe_weighting(formatter))] * formatter.rule_base.weighted]
    if sentences := describe_inference(formatter.model, formatter.language, points):
        blocks += [Heading(formatter.format_message("Deciding")), Paragraph(" ".join(sentences))]
    if sentences := list(layout.describe_unknown_values()):
        blocks.append(Paragraph(" ".join(sentences)))
    return blocks


def _build_rule_list_blocks(max_rules: int | None, formatter: ModelFormatter) -> list[Block]:
    model, base = formatter.model, formatter.model.predictor
    translate, size = formatter.format_message, model.n_conditions
    rules = translate("one rule" if model.n_rules == 1 else "rules", count=formatter.format_number(model.n_rules))
    conditions = translate("one condition" if size == 1 else "conditions", count=formatter.format_number(size))
    title_key = "amount title" if formatter.target else "title"
    blocks: list[Block] = [Heading(translate(title_key, rules=rules, conditions=conditions, target=model.target))]
    if formatter.has_baseline:
        blocks += _build_effect_blocks(max_rules, formatter)
    elif isinstance(base, RuleBase):
        blocks += _build_rule_blocks(base.rules, max_rules, formatter)
        blocks += _build_word_blocks(base, formatter)
    else:
        blocks += _build_gaussian_blocks(base, formatter)
    return blocks


def describe_inference(model: Model, language: str | None = None, points: bool = False) -> list[str]:
    """Return the sentences that explain how the rules combine into a prediction."""
    formatter, base = ModelFormatter(model, language), model.predictor
    translate = formatter.format_message
    if formatter.target:
        return list(_describe_regression(formatter))
    if points or formatter.is_scorecard:
        scale = create_effect_scale(formatter, points)
        sentences = [*ScorecardLayout(formatter, scale).describe_scoring(), describe_decision(formatter)]
        if isinstance(scale, WholePointsScale) and (cutoff := scale.describe_cutoff(get_effective_threshold(model))):
            sentences.append(cutoff)
    elif formatter.has_baseline:
        sentences = [translate("odds multiply"), translate("in part"), describe_decision(formatter)]
    else:
        sentences = [*_describe_scoring(formatter), describe_link(formatter), describe_decision(formatter)]
    if isinstance(base, RuleBase) and not base.baseline:
        fallback = formatter.format_class(model.choose_labels(np.array([base.prior]))[0])
        sentences.append(translate("fallback", outcome=fallback, shares=formatter.format_class_shares(base.prior)))
    for column, label in (model.settings.get("monotone") or {}).items():
        outcome = formatter.format_class(find_class_index(label, model.classes, "monotone"))
        sentences.append(translate("monotone", outcome=outcome, column=column))
    if sets := model.conformal:
        level, rows = format_exact_percent(sets.level, formatter), formatter.format_number(sets.rows)
        sentences.append(translate("conformal by class" if sets.by_class else "conformal", level=level, rows=rows))
    return sentences


def _describe_regression(formatter: ModelFormatter) -> Iterator[str]:
    model = formatter.model
    if formatter.is_scorecard:
        yield from ScorecardLayout(formatter).describe_scoring()
    elif formatter.rule_base.inference.link == "log":
        yield from (formatter.format_message("factors multiply"), formatter.format_message("in part"))
    else:
        yield formatter.format_message("amounts add")
    if model.offset:
        key = "log offset" if formatter.rule_base.inference.link == "log" else "offset"
        yield formatter.format_message(key, offset=model.offset)
    if model.exposure:
        yield formatter.format_message("exposure", exposure=model.exposure)
    for column, direction in (model.settings.get("monotone") or {}).items():
        key = "never rises" if is_decreasing(direction) else "never falls"
        yield formatter.format_message(key, target=model.target, column=column)
    if model.intervals:
        level = format_exact_percent(model.intervals.level, formatter)
        yield formatter.format_message("intervals", level=level, rows=formatter.format_number(model.intervals.rows))


def format_exact_percent(share: float, formatter: ModelFormatter) -> str:
    return formatter.format_exact(round(100 * share, 9)) + "%"


def describe_link(formatter: ModelFormatter) -> str:
    base = formatter.model.predictor
    if isinstance(base, RuleBase) and base.inference.link == "share":
        return formatter.format_message("share")
    sharpness = base.inference.sharpness if isinstance(base, RuleBase) else base.sharpness
    key = "softmax" if sharpness == 1 else "sharp softmax"
    return formatter.format_message(key, sharpness=formatter.format_exact(sharpness))


def describe_decision(formatter: ModelFormatter) -> str:
    decision, threshold = formatter.model.decision, get_effective_threshold(formatter.model)
    if threshold is None:
        return formatter.format_message("costs" if decision else "likeliest")
    if isinstance(decision, ThresholdDecision):
        key, probability = "threshold", format_exact_percent(threshold.probability, formatter)
    else:
        key, probability = "cost cut-off", formatter.format_rate(threshold.probability, 1)
    return formatter.format_message(key, outcome=formatter.format_class(threshold.label), probability=probability)


def get_effective_threshold(model: Model) -> ThresholdDecision | None:
    """Return the saved threshold, or the one that binary costs imply for the class that costs more to miss."""
    decision = model.decision
    if not isinstance(decision, CostDecision):
        return decision
    if len(model.classes) != 2:
        return None
    regrets = [decision.matrix[true][1 - true] - decision.matrix[true][true] for true in range(2)]
    if min(regrets) <= 0:
        return None
    label = int(regrets[1] >= regrets[0])
    return ThresholdDecision(label, regrets[1 - label] / sum(regrets))


def _describe_scoring(formatter: ModelFormatter) -> Iterator[str]:
    base, initial_scores = formatter.model.predictor, formatter.model.scorer.initial_scores
    scores = (formatter.format_number(score, "z.3f") for score in initial_scores)
    listed = ", ".join(f"{formatter.format_class(label)} ({score})" for label, score in enumerate(scores))
    if isinstance(base, RuleBase):
        yield formatter.format_message(base.inference.conjunction)
        yield formatter.format_message("shares" if any(rule.shares for rule in base.rules) else base.inference.combine)
    else:
        yield formatter.format_message("distance")
    if initial_scores.any():
        is_prior = isinstance(base, RuleBase) and base.inference.sharpness == 1
        yield formatter.format_message("from prior" if is_prior else "offsets", starts=listed)


def describe_weighting(formatter: ModelFormatter) -> str:
    if formatter.target:
        return formatter.format_message("weighted means")
    return formatter.format_message("class weights" if formatter.model.settings.get("class_weight") else "weighted")


def describe_weighted_baseline(formatter: ModelFormatter) -> list[str]:
    return [describe_baseline(formatter), *[describe_weighting(formatter)] * formatter.rule_base.weighted]


def describe_rule_statistics(formatter: ModelFormatter) -> list[str]:
    """Return the sentences that define the statistics in the rule table."""
    base = formatter.rule_base
    sentences = [formatter.format_message("mean key" if base.target else "effect key" if base.baseline else "cases")]
    if base.weighted and not base.baseline:
        sentences.append(describe_weighting(formatter))
    if formatter.model.decision and any(rule.shares for rule in base.rules):
        sentences.append(formatter.format_message("decided first"))
    return sentences


def _format_rule_with_pin(rule: Rule, formatter: ModelFormatter) -> str:
    sentence = formatter.format_rule(rule)
    return formatter.format_message("pinned", rule=sentence) if rule.pinned else sentence


def _build_effect_blocks(max_rules: int | None, formatter: ModelFormatter) -> Iterator[Block]:
    base = formatter.rule_base
    yield Paragraph(" ".join(describe_weighted_baseline(formatter)))
    for title, subject, indices in group_rules(formatter):
        rows = []
        for index in indices:
            if max_rules is None or index < max_rules:
                rule = base.rules[index]
                share = "-" if rule.share is None else formatter.format_rate(rule.share)
                statistics = [format_effect(rule, formatter), share, *format_rule_rates(rule, formatter)]
                rows.append([str(index + 1), *statistics, _format_rule_with_pin(rule, formatter)])
        header = ["#", *format_effect_headers(subject, formatter), formatter.format_message("Rule")]
        if rows:
            yield from (Paragraph(title + ":"), Table(header, rows, "rrrrrl"))
    if base.rules:
        yield Paragraph(" ".join(describe_rule_statistics(formatter)))
    if max_rules is not None and max_rules < base.n_rules:
        yield Paragraph(formatter.format_message("more rules", shown=max_rules))


def _build_rule_blocks(rules: Sequence[Rule], max_rules: int | None, formatter: ModelFormatter) -> Iterator[Block]:
    listed, model = [apply_decision_to_rule(rule, formatter) for rule in rules[:max_rules]], formatter.model
    decimals = 2 if all(round(rule.weight, 2) == rule.weight for rule in listed) else WEIGHT_DECIMALS
    grades = ["For", "Against", "Hesitation"] * model.has_grades
    rows = []
    for number, rule in enumerate(listed, 1):
        rate_text = "-" if rule.rate is None else formatter.format_percent(rule.rate)
        grade = [formatter.format_number(part, ".2f") for part in astuple(rule.grade)] if rule.grade else []
        statistics = (
            formatter.format_number(rule.weight, f".{decimals}f"),
            formatter.format_number(rule.cases),
            rate_text,
        )
        rows.append([str(number), *statistics, *(grade or ["-"] * len(grades)), _format_rule_with_pin(rule, formatter)])
    header = ["#", *map(formatter.format_message, ["Weight", "Cases", "Right", *grades, "Rule"])]
    if rows:
        yield Table(header, rows, "r" * (len(header) - 1) + "l")
        yield Paragraph(" ".join(describe_rule_statistics(formatter)))
    if len(listed) < len(rules):
        yield Paragraph(formatter.format_message("more rules", shown=len(listed)))


def _build_word_blocks(base: RuleBase, formatter: ModelFormatter) -> Iterator[Block]:
    if words := build_word_rows(formatter.model, formatter.language):
        repeats = [False, *(row.column == previous.column for previous, row in pairwise(words))]
        rows = [["" if repeat else row.column, *row[1:]] for row, repeat in zip(words, repeats, strict=True)]
        yield Heading(formatter.format_message("Words"))
        yield Table([*map(formatter.format_message, ("Column", "Word", "Fully", "Fades"))], rows, "llll")
        yield Paragraph(formatter.format_message(base.curve))


def _build_gaussian_blocks(base: Neighborhoods, formatter: ModelFormatter) -> Iterator[Block]:
    rows = []
    for row, gaussian in zip(build_rule_rows(formatter.model, formatter.language), base.clouds, strict=True):
        sentence = formatter.format_message("rule", premise=row.premise, outcome=formatter.format_class(gaussian.label))
        counts = map(formatter.format_number, (gaussian.rows, gaussian.lower, gaussian.boundary))
        rows.append([str(row.number), *counts, sentence])
    yield Table(["#", *map(formatter.format_message, ("Rows", "Certain", "Boundary", "Rule"))], rows, "rrrrl")
    yield Paragraph(formatter.format_message("certain"))
    centroids = []
    for i, axis in enumerate(base.axes):
        name = axis.column if axis.kind == "value" else formatter.format_condition(axis.to_condition())
        moments = ((gaussian.mean[i], gaussian.covariance[i][i]) for gaussian in base.clouds)
        centroids.append([name, *(_format_centroid(axis, mean, variance, formatter) for mean, variance in moments)])
    header = [formatter.format_message("Column"), *(formatter.format_class(gaussian.label) for gaussian in base.clouds)]
    yield from (Heading(formatter.format_message("Centres")), Table(header, centroids, "l" + "r" * len(base.clouds)))


def _format_centroid(axis: Axis, mean: float, variance: float, formatter: ModelFormatter) -> str:
    column = formatter.columns[axis.column]
    if axis.kind != "value" or column.low is None or column.high is None:
        return formatter.format_percent(mean)
    span = column.high - column.low
    center, deviation = column.low + mean * span, math.sqrt(variance) * span
    decimals = count_decimals(deviation or 1, 3)
    decimals = min(decimals, 0) if column.kind == "date" and column.whole else decimals
    center_text = formatter.format_quantity(axis.column, round(center, decimals))
    if column.kind == "number":
        return f"{center_text} ± {formatter.format_quantity(axis.column, round(deviation, decimals))}"
    text = f"{center_text} ± {formatter.format_exact(round(deviation, decimals))}"
    return formatter.format_message("days" if column.kind == "date" else "hours", count=text)


def build_cost_table(costs: CostDecision, formatter: ModelFormatter) -> Table:
    labels, translate = formatter.class_names, formatter.format_message
    header = [translate("True class"), *(translate("Choose", outcome=label) for label in labels)]
    rows = [[label, *map(formatter.format_exact, row)] for label, row in zip(labels, costs.matrix, strict=True)]
    return Table(header, rows, "l" + "r" * len(labels), wraps=formatter.is_scorecard)


def export_text(model: Model, format: TextFormat = "text", language: str | None = None, points: bool = False) -> str:
    if format not in RENDERERS:
        raise InputError(f"format must be one of {', '.join(RENDERERS)}; got {format!r}.")
    return RENDERERS[format](build_document(model, language, points=points))
