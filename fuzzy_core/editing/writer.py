"""Write a model's rules as a rules file, and its edits as estimator parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import yaml

from fuzzy_core.dataset.targets import format_label
from fuzzy_core.editing.scorecard import get_table_key, index_table_premises
from fuzzy_core.export.effects import format_effect_phrase, format_rule_rates
from fuzzy_core.export.formatter import ModelFormatter, get_rule_direction
from fuzzy_core.export.markup import escape_controls
from fuzzy_core.export.tables import format_word_range, get_consequent
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.fuzzy_sets.parser import RuleMeaning, serialize_condition
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase

PLAIN_SCALAR_PATTERN = re.compile(r"(-(?=\d))?\w([\w .()/-]*[\w.)])?")
NAMES_HELP = """\
# Edit this file, then apply it:
#   hedgerules edit model=MODEL rules=THIS_FILE data.path=TABLE output=NEW_MODEL

# Names change how the model is printed, and nothing else. The languages are en and vi. For example:
#   words: {very high: severe}
#   column_words: {age: {low: young, high: old}}"""
CUSTOM_WORDS_HELP = """\
# Your own words for a column, in place of the learned ones: where each starts to hold, and where it holds fully.
# Training again keeps them. For example:
#   own_words: {sodium: {low: [135, 130], high: [145, 150]}}"""
REASONS_HELP = """\
# Your own code and wording for a column's reason, and the columns that `explain` never proposes to change. For example:
#   reason_codes: {arrears: {code: D1, text: Recent late payment}}
#   immutable_columns: [age]"""
RULES_HELP = """\
# Add, change or delete rules. A condition is [column, relation, value]:
#   [income, is, high]                    a word listed at the end; also is not, is at least, is at most
#   [times late, is at least, 2]          a cut point; [0, 2] starts to hold after 0, and holds fully from 2
#   [age, is, [18, 25]]                   a range, or one number or special code
#   [purpose, is, [business, study]]      one category or several; also is not
#   [grade, is at least, D]               an ordered category
#   [income, is missing]                  also is present
# A rule may also have:"""
FITTED_WEIGHT_HELP = """\
#   weight: 1.5    to fix its weight, which also pins it. If the rules change, the other weights are fitted again.
#   pinned: true   to keep the rule when the model is trained again.
# A rule that you delete stays out when the model is trained again."""
SCORECARD_HELP = """\
# Each line of a main effect and each cell of a pair table is a rule. Deleting one sets its effect to 0, as for the
# reference line. The other rules of a table keep their proportions. A word such as very high that is not listed at the
# end takes its default meaning from the table."""
MULTICLASS_HELP = "# With `lowers: true`, a rule makes its class less likely."
REGRESSION_HELP = {
    "identity": "# `then` is higher or lower, and a weight is the amount by which.",
    "log": "# `then` is higher or lower, and a weight is the natural logarithm of the factor by which.",
}
MANUAL_WEIGHT_HELP = "#   weight: 0.8    to set its weight. A new or changed rule needs one."


def format_rules_file(model: Model) -> str:
    phrasing, formatter, base = model.phrasing, ModelFormatter(model), get_editable_rule_base(model)
    lines = [NAMES_HELP, f"language: {phrasing.language}", f"words: {_format_yaml_flow(phrasing.words)}"]
    lines.append(f"column_words: {_format_yaml_flow(phrasing.column_words)}")
    if base and base.is_additive:
        lines += ["", CUSTOM_WORDS_HELP, f"own_words: {_format_yaml_flow(model.settings.get('words') or {})}"]
        lines += ["", REASONS_HELP, f"reason_codes: {_format_yaml_flow(model.settings.get('reason_codes') or {})}"]
        lines.append(f"immutable_columns: {_format_yaml_flow(model.settings.get('immutable_columns') or [])}")
    if base:
        lines += ["", RULES_HELP, FITTED_WEIGHT_HELP if base.is_additive else MANUAL_WEIGHT_HELP]
        lines += [REGRESSION_HELP[base.inference.link]] if base.target else []
        lines += [SCORECARD_HELP] * bool(base.main_effects or base.pair_tables)
        lines += [MULTICLASS_HELP] * (base.is_additive and base.output_count > 1)
        lines.append("rules:" if base.rules else "rules: []")
        table_premises, heading = index_table_premises(base), ""
        for number, rule in enumerate(base.rules, 1):
            if table_premises and heading != (heading := _format_table_heading(rule, base)):
                lines += ["", escape_controls(f"  ## {heading}")]
            lines += _format_rule_lines(number, rule, formatter)
            if rule.kind == "interaction" and frozenset(rule.conditions) in table_premises:
                lines.append("    separate: true  # Not the line or cell with the same conditions.")
    if isinstance(model.predictor, RuleBase):
        lines += ["", "# The words of each column that a rule uses, and where they hold fully."]
        lines += _format_word_lines(model.predictor, formatter)
    return "\n".join(lines) + "\n"


def get_editable_rule_base(model: Model) -> RuleBase | None:
    """Return the rule base, or None for a tree or neighborhood model, whose rules cannot be edited separately."""
    base = model.predictor
    return base if isinstance(base, RuleBase) and not base.tree else None


def _format_yaml_scalar(text: str) -> str:
    """Quote `text` only if the syntax requires it. The reader has no implicit types, so `no` and `1.10` are safe."""
    if PLAIN_SCALAR_PATTERN.fullmatch(text):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**30).strip()


def _format_yaml_flow(value: Any) -> str:
    if isinstance(value, Mapping):
        items = (f"{_format_yaml_flow(key)}: {_format_yaml_flow(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_yaml_flow, value))}]"
    return _format_yaml_scalar(format_label(value))


def _format_table_heading(rule: Rule, base: RuleBase) -> str:
    kind, names = get_table_key(rule)
    if kind != "main_effect":
        return f"Pair table of {' and '.join(names)}" if kind == "pair_table" else "Other rules"
    effect = next(effect for effect in base.main_effects if effect.column == names[0])
    reference = effect.lines[effect.reference].condition
    return f"Main effect of {names[0]}. The reference line: {reference.to_text() if reference else 'any other value'}"


def is_lowering(rule: Rule, model: Model) -> bool:
    """Check whether `rule` has a negative weight for its class, which needs more than two classes."""
    return bool(model.classes) and get_rule_direction(rule) == "lower"


def _format_rule_lines(number: int, rule: Rule, formatter: ModelFormatter) -> Iterator[str]:
    base = formatter.rule_base
    effect = f" ({escape_controls(format_effect_phrase(rule, formatter))})" if base.baseline else ""
    yield f"  # {number}. {escape_controls(formatter.format_rule(rule))}"
    if base.target:
        mean, _ = format_rule_rates(rule, formatter)
        yield f"  # weight {abs(rule.weight):g}, {rule.cases:,} cases, with a mean of {mean}"
    else:
        yield f"  # weight {rule.weight:g}{effect}, {rule.cases:,} cases, {rule.correct:,} of its class"
    yield "  - if:"
    for condition in rule.conditions:
        parts = serialize_condition(condition, formatter.columns[condition.column], base.words[condition.column])
        yield f"      - {_format_yaml_flow(parts)}"
    yield f"    then: {_format_yaml_scalar(format_label(get_consequent(rule, formatter.model)))}"
    if is_lowering(rule, formatter.model):
        yield "    lowers: true"
    if rule.fixed:
        yield f"    weight: {abs(rule.weight)!r}"
    if rule.pinned:
        yield "    pinned: true"


def _format_word_lines(base: RuleBase, formatter: ModelFormatter) -> Iterator[str]:
    """Yield comments that define the used columns' words. Other columns' values may be personal data."""
    for name in formatter.model.used_columns:
        column = formatter.columns[name]
        yield f"# {escape_controls(name)}"
        if not column.is_numeric:
            concepts = [word.name for word in base.words[name] if base.tree and len(word.categories) > 1]
            yield f"#   {', '.join(map(_format_yaml_scalar, [*(column.levels or column.categories), *concepts]))}"
            continue
        if column.codes:
            yield f"#   {'special codes:':<20} {', '.join(map(column.format_value, column.codes))}"
        for word in (word for word in base.words[name] if not word.numeric and not word.codes):
            display_name = formatter.format_word(name, word.name)
            label = word.name if display_name == word.name else f"{word.name} ({display_name})"
            yield escape_controls(f"#   {label + ':':<20} {format_word_range(word, name, formatter)[0]}")


def _serialize_rule(rule: Rule, model: Model) -> dict[str, Any]:
    """Return the rule's conditions and outcome as they are written in a setting."""
    base, columns = model.predictor, {column.name: column for column in model.columns}
    assert isinstance(base, RuleBase)
    conditions = [serialize_condition(c, columns[c.column], base.words[c.column]) for c in rule.conditions]
    return {"if": conditions, "then": get_consequent(rule, model)} | (
        {"lowers": True} if is_lowering(rule, model) else {}
    )


def _serialize_meaning(rule: Rule, base: RuleBase, has_lines: bool = True) -> dict[str, Any]:
    """Return the rule's "meaning", unless it has no fuzzy word and is no line. `has_lines` adds a line's neighbors."""

    def get_word(condition: Condition) -> Word | None:
        return base.get_word(condition) if condition.word else None

    meaning = RuleMeaning(tuple((condition.relation, get_word(condition)) for condition in rule.conditions))
    if rule.kind == "main_effect" and has_lines:
        effect = next(effect for effect in base.main_effects if effect.column == rule.conditions[0].column)
        lines = tuple(get_word(line.condition) for line in effect.lines if line.condition)
        meaning = RuleMeaning(meaning.conditions, lines, effect.reference)
    elif not any(word and (word.rises or word.falls) for _, word in meaning.conditions):
        return {}
    return {"meaning": msgspec.json.decode(msgspec.json.encode(meaning))}  # With lists, as read from a model file.


def list_pinned_rules(model: Model) -> list[dict[str, Any]] | None:
    """Return the `pinned` setting, with the weights that are fixed on the rules."""
    base = model.predictor
    if not isinstance(base, RuleBase) or not any(rule.fixed for rule in base.rules):
        return model.settings.get("pinned")
    return serialize_pinned_rules(model)


def serialize_pinned_rules(model: Model) -> list[dict[str, Any]]:
    base = model.predictor
    assert isinstance(base, RuleBase)
    return [
        _serialize_rule(rule, model)
        | ({"weight": abs(rule.weight)} if rule.fixed else {})
        | _serialize_meaning(rule, base)
        for rule in base.rules
        if rule.fixed or rule.pinned
    ]


def list_deleted_rules(original: Model, edited: Model) -> list[dict[str, Any]]:
    """Return the `deleted` setting after an edit. `original` must hold the words of its own rules.

    A deletion bans the main effect of its column, or the interactions of its columns. It is `exact` if that ban would
    cover a remaining rule.
    """
    before, after = original.predictor, edited.predictor
    assert isinstance(before, RuleBase) and isinstance(after, RuleBase)
    remaining = [_serialize_rule(rule, edited) for rule in after.rules]
    tables = set(map(get_table_key, after.rules))
    column_sets = [set(names) for _, names in tables]
    deleted = list(original.settings.get("deleted") or ())
    for rule in before.rules:
        names = {condition.column for condition in rule.conditions}
        is_exact = any(names <= others if len(names) > 1 else names == others for others in column_sets)
        meaning = _serialize_meaning(rule, before, has_lines=get_table_key(rule) in tables)
        deleted.append(_serialize_rule(rule, original) | ({"exact": True} if is_exact else {}) | meaning)
    return [
        entry for entry in deleted if not any(_is_same_rule(entry, other, after.output_count) for other in remaining)
    ]


def _is_same_rule(first: dict[str, Any], second: dict[str, Any], output_count: int) -> bool:
    """Compare conditions and outputs. With one output, a rule in the opposite direction is the same rule."""
    is_same_output = first["then"] == second["then"] or output_count == 1
    return is_same_output and sorted(map(repr, first["if"])) == sorted(map(repr, second["if"]))
