"""Flatten a model to one text per line, for run parameters and descriptions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import Paragraph
from fuzzy_core.export.scorecard import label_main_effect, sort_main_effect
from fuzzy_core.export.scorecard_blocks import EffectScale, create_effect_scale
from fuzzy_core.export.tables import build_rule_rows
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase


class LineGroup(NamedTuple):
    """The start of a scorecard, one of its tables, or a list of rules."""

    rank: int  # Groups sort by it: the start, main effects, pair tables, then rules.
    title: str
    lines: Sequence[str]


def build_line_groups(model: Model) -> list[LineGroup]:
    """Return every line of `model`. A line has its effect first, since MLflow truncates long values."""
    formatter = ModelFormatter(model)
    if not formatter.is_scorecard:
        return [LineGroup(3, "rule", _format_rule_list(formatter))]
    scale = create_effect_scale(formatter)
    return [
        LineGroup(0, "start", [_format_start(scale)]),
        *_build_main_effect_groups(scale),
        *_build_interaction_groups(scale),
    ]


def _format_rule_list(formatter: ModelFormatter) -> list[str]:
    base, rows = formatter.model.predictor, build_rule_rows(formatter.model)
    if not isinstance(base, RuleBase):
        return [f"IF {row.premise} THEN {row.label} ({row.cases:,} cases)" for row in rows]
    return [
        formatter.format_rule(rule) if rule.shares else f"{rule.weight:.3f}: {formatter.format_rule(rule)}"
        for rule in base.rules
    ]


def _format_start(scale: EffectScale) -> str:
    if scale.base.output_count > 1:
        return _format_effects(dict(enumerate(scale.base.get_baselines())), scale)
    return " ".join(block.text for block in scale.build_start_blocks() if isinstance(block, Paragraph))


def _format_effects(effects_by_output: Mapping[int, float], scale: EffectScale) -> str:
    if scale.base.output_count == 1:
        return scale.format_effect(effects_by_output[0])
    nonzero = {output: effect for output, effect in effects_by_output.items() if effect}
    texts = (f"{scale.formatter.format_class(output)} {scale.format_effect(size)}" for output, size in nonzero.items())
    return ", ".join(texts) or scale.format_effect(0)


def _build_main_effect_groups(scale: EffectScale) -> Iterator[LineGroup]:
    base, formatter = scale.base, scale.formatter
    for effect in (sort_main_effect(effect, base) for effect in base.main_effects):
        prefixes = [f"{_format_effects(dict(enumerate(sizes)), scale)} for" for sizes in base.get_line_effects(effect)]
        prefixes[effect.reference] = "reference:"
        words = [label.defined_word for label in label_main_effect(effect, formatter)]
        yield LineGroup(1, effect.column, [" ".join(parts) for parts in zip(prefixes, words, strict=True)])


def _build_interaction_groups(scale: EffectScale) -> Iterator[LineGroup]:
    base = scale.base
    table_premises = {(line.condition,) for effect in base.main_effects for line in effect.lines}
    rules_by_premise: dict[tuple[Condition, ...], list[Rule]] = {}
    for rule in base.rules:
        if rule.kind != "main_effect" or rule.conditions not in table_premises:
            rules_by_premise.setdefault(rule.conditions, []).append(rule)
    lines_by_group: dict[tuple[int, str], list[str]] = {}
    for conditions, rules in rules_by_premise.items():
        effects: dict[int, float] = {}
        for output, size in map(base.get_effect, rules):
            effects[output] = effects.get(output, 0) + size
        is_cell = rules[0].kind == "pair_table"
        key = (2, " and ".join(sorted(condition.column for condition in conditions))) if is_cell else (3, "rule")
        line = f"{_format_effects(effects, scale)} if {scale.formatter.format_premise(rules[0])}"
        lines_by_group.setdefault(key, []).append(line)
    return (LineGroup(*key, lines) for key, lines in sorted(lines_by_group.items()))
