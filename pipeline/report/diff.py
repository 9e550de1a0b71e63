"""Render the differences between two models as document blocks."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuzzy_core.export.effects import format_effect_phrase, format_prediction_name
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import Block, Heading, Paragraph, Table
from fuzzy_core.export.scorecard_blocks import create_effect_scale
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.monitoring.model_diff import CHANGE_STATUSES, FlipCounts, ModelComparison, ModelDiff, RuleChange
from pipeline.report.html_page import MAX_TABLE_RULES, format_name_list
from pipeline.report.phrases import PhraseFormatter

MAX_LISTED_TRANSITIONS = 20
MAX_LISTED_BASELINES = 3


def build_diff_blocks(difference: ModelDiff) -> Iterator[Block]:
    """Yield the summary, then the main effects by column, then the other rules and the flips."""
    summary, *details = _build_rule_blocks(difference)
    if difference.column_changes:
        old, new = (ModelFormatter(m).rule_base.rules for m in (difference.comparison.old, difference.comparison.new))
        other_changes = [
            change
            for change in difference.changes
            if any(n and rules[n - 1].kind != "main_effect" for rules, n in ((old, change.old), (new, change.new)))
        ]
        _, *details = _build_rule_blocks(replace(difference, changes=other_changes))
    yield from (summary, *_build_column_blocks(difference), *details)


def _build_column_blocks(difference: ModelDiff) -> Iterator[Block]:
    """Yield each main effect's status. One that is not kept gets a table, for its class with the largest change."""
    if not difference.column_changes:
        return
    comparison = difference.comparison
    formatter = ModelFormatter(comparison.old, comparison.new.phrasing.language)
    translate, scale = PhraseFormatter(formatter), create_effect_scale(formatter)
    statuses = [[change.column, translate(f"diff.{change.status}")] for change in difference.column_changes]
    yield Table([formatter.format_message("Column"), formatter.format_message("Effect")], statuses, "ll")
    for change in (change for change in difference.column_changes if change.status != "kept"):
        output = int(np.abs(change.new_effects - change.old_effects).max(axis=0).argmax())
        subject = formatter.format_class(output) if change.old_effects.shape[1] > 1 else scale.subject
        yield Heading(f"{change.column}: {scale.header} ({subject})")
        old, new = (map(scale.format_effect, e[:, output].tolist()) for e in (change.old_effects, change.new_effects))
        header = [formatter.format_message("Value"), translate("diff.old"), translate("diff.new")]
        yield Table(header, list(zip(change.values, old, new, strict=True)), "lrr")


def _build_rule_blocks(difference: ModelDiff) -> Iterator[Block]:
    """Yield the summary, the changed rules and the flips, in the new model's language."""
    comparison = difference.comparison
    new = ModelFormatter(comparison.new)
    old = ModelFormatter(comparison.old, new.language)
    translate = PhraseFormatter(new)
    changes = difference.changes
    groups = {status: [change for change in changes if change.status == status] for status in CHANGE_STATUSES}
    counts: dict[str, int] = {status: len(group) for status, group in groups.items()}
    sentences = [*_format_diff_summary(comparison, counts, translate), *_describe_baselines(comparison, old, new)]
    yield Paragraph(" ".join(sentences))
    for status, group in groups.items():
        if group:
            yield Heading(translate(f"diff.{status}"))
            yield from (_format_rule_change(change, old, new) for change in group[:MAX_TABLE_RULES])
        if group[MAX_TABLE_RULES:]:
            yield Paragraph(translate("diff.more", count=len(group) - MAX_TABLE_RULES))
    if difference.counts:
        yield from _build_flip_blocks(difference.counts, comparison, new)


def _format_diff_summary(
    comparison: ModelComparison, counts: dict[str, int], translate: PhraseFormatter
) -> Iterator[str]:
    old, new = comparison.old, comparison.new
    yield translate("diff.rules", old=old.n_rules, new=new.n_rules, **counts)
    if not (isinstance(old.predictor, RuleBase) and isinstance(new.predictor, RuleBase)):
        yield translate("diff.no_words")
    for phrase, model, other in (("diff.new_columns", new, old), ("diff.old_columns", old, new)):
        if names := [f"“{name}”" for name in model.used_columns if name not in other.used_columns]:
            yield translate(phrase, names=format_name_list(names, translate))
    if old.decision != new.decision:
        yield translate("diff.decision")


def _describe_baselines(comparison: ModelComparison, old: ModelFormatter, new: ModelFormatter) -> Iterator[str]:
    """Yield the changes that move every prediction, whatever the rules."""
    translate = PhraseFormatter(new)
    if old.target and new.target:
        before, after = ((format_prediction_name(old), old.target.loss), (format_prediction_name(new), new.target.loss))
        if before != after:
            yield translate("diff.quantity", old=before[0], old_loss=before[1], new=after[0], new_loss=after[1])
    if not comparison.baseline_changed:
        return
    baselines = comparison.baselines
    if not comparison.classes:
        ((first, second),) = baselines.values()
        yield translate("diff.baseline", old=old.format_target_value(first), new=new.format_target_value(second))
        return
    by_change = sorted(baselines, key=lambda name: -abs(baselines[name][1] - baselines[name][0]))
    names = [comparison.focus_class] if comparison.focus_class is not None else by_change[:MAX_LISTED_BASELINES]
    shares = {name: new.format_rate_pair(*baselines[name]) for name in names}
    old_text, new_text = (", ".join(f"{pair[side]} “{name}”" for name, pair in shares.items()) for side in (0, 1))
    yield translate("diff.baseline", old=old_text, new=new_text)


def _format_rule_change(change: RuleChange, old: ModelFormatter, new: ModelFormatter) -> Paragraph:
    translate = PhraseFormatter(new)
    sides = [(formatter, number) for formatter, number in ((old, change.old), (new, change.new)) if number]
    premises = [formatter.format_premise(formatter.rule_base.rules[number - 1]) for formatter, number in sides]
    effects = [_format_rule_effect(formatter, number) for formatter, number in sides]
    if change.old and change.new:
        name = translate("diff.pair" if change.old != change.new else "diff.rule", old=change.old, new=change.new)
    else:
        name = translate("diff.rule", new=change.new) if change.new else translate("diff.old_rule", old=change.old)
    if change.status != "changed":
        return Paragraph(f"{name}: {premises[-1]}", [effects[-1]])
    if change.changes == ("effect",):
        title, versions = premises[-1], effects
    else:
        title = ", ".join(translate(f"diff.{part}") for part in change.changes)
        versions = list(map("; ".join, zip(premises, effects, strict=True)))
    return Paragraph(
        f"{name}: {title}", [translate("diff.was", rule=versions[0]), translate("diff.is", rule=versions[1])]
    )


def _format_rule_effect(formatter: ModelFormatter, number: int) -> str:
    rule = formatter.rule_base.rules[number - 1]
    if formatter.has_baseline:
        return format_effect_phrase(rule, formatter)
    if rule.shares:
        return formatter.format_class_shares(rule.shares)
    outcome, weight = formatter.format_class(rule.label), formatter.format_number(rule.weight, ".2f")
    return PhraseFormatter(formatter)("diff.vote", outcome=outcome, weight=weight)


def _build_flip_blocks(flips: FlipCounts, comparison: ModelComparison, formatter: ModelFormatter) -> Iterator[Block]:
    translate = PhraseFormatter(formatter)
    share = formatter.format_rate(flips.flipped_count / max(flips.row_count, 1))
    counts = {"count": flips.flipped_count, "rows": flips.row_count, "share": share}
    yield Heading(translate("diff.decisions" if comparison.classes else "diff.estimates"))
    if not comparison.classes:
        sides = {side: flips.transitions["", side] for side in ("higher", "lower")}
        tolerance = formatter.format_percent(comparison.tolerance)
        yield Paragraph(translate("diff.moved", tolerance=tolerance, **counts, **sides))
        return
    yield Paragraph(translate("diff.flips", **counts))
    transitions = sorted(flips.transitions.items(), key=lambda item: (-item[1], item[0]))[:MAX_LISTED_TRANSITIONS]
    if transitions:
        header = [translate("diff.old"), translate("diff.new"), translate("check.rows")]
        yield Table(header, [[*pair, formatter.format_number(rows)] for pair, rows in transitions], "llr")
