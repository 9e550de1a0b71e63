"""Tabulate a model's rules and words as records and data frames. pandas is imported only on demand."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict, replace

from fuzzy_core.dataset.targets import Label, format_label
from fuzzy_core.export.formatter import ModelFormatter, build_clause, get_rule_direction
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import Rule, RuleBase, list_unique_conditions

if TYPE_CHECKING:
    import pandas as pd


MAX_EFFECT_EXPONENT = 700
CONFIDENCE_Z = 1.96  # Standard errors on each side of a 95% interval.

Record = dict[str, Any]


class RuleRow(NamedTuple):
    number: int
    premise: str
    label: Label
    weight: float
    cases: int
    correct: int
    conditions: int
    pinned: bool


class WordRow(NamedTuple):
    column: str
    word: str
    core_text: str
    support_text: str


def get_consequent(rule: Rule, model: Model) -> Label:
    """Return the label of the rule's class or, for a regressor, "higher" or "lower"."""
    return model.classes[rule.label] if model.classes else get_rule_direction(rule)


def apply_decision_to_rule(rule: Rule, formatter: ModelFormatter) -> Rule:
    """Relabel a tree leaf with the class that the saved decision predicts, and adjust its statistics."""
    label = formatter.get_decided_label(rule)
    if label == rule.label:
        return rule
    if len(rule.shares) == 2:
        rate = None if rule.rate is None else 1 - rule.rate
        return replace(rule, label=label, correct=rule.cases - rule.correct, rate=rate)
    share = rule.shares[label]  # Only the majority class was counted.
    return replace(rule, label=label, correct=round(share * rule.cases), rate=share if rule.cases else None)


def build_rule_rows(model: Model, language: str | None = None) -> list[RuleRow]:
    """Return one row per rule. For neighborhood rules, `cases` is the size of the class's upper approximation."""
    formatter, base, rows = ModelFormatter(model, language), model.predictor, []
    if not isinstance(base, RuleBase):
        for number, gaussian in enumerate(base.clouds, 1):
            premise = formatter.format_message("nearest", outcome=formatter.format_class(gaussian.label))
            label = model.classes[gaussian.label]
            rows.append(RuleRow(number, premise, label, 1.0, gaussian.upper, gaussian.rows, len(base.axes), False))
        return rows
    for number, rule in enumerate((apply_decision_to_rule(rule, formatter) for rule in base.rules), 1):
        statistics = rule.weight, rule.cases, rule.correct, base.count_conditions(rule), rule.pinned
        rows.append(RuleRow(number, formatter.format_premise(rule), get_consequent(rule, model), *statistics))
    return rows


def build_rule_frame(model: Model, language: str | None = None) -> pd.DataFrame:
    """Return `build_rule_rows` as a data frame, with each rule's precision and learner-specific statistics."""
    import pandas as pd

    frame = pd.DataFrame(build_rule_rows(model, language), columns=list(RuleRow._fields))
    frame.insert(6, "precision", frame["correct"] / frame["cases"].where(frame["cases"] > 0))
    formatter, base = ModelFormatter(model, language), model.predictor
    rules = base.rules if isinstance(base, RuleBase) else ()
    extras = [_compute_rule_statistics(apply_decision_to_rule(rule, formatter), formatter) for rule in rules]
    names = {"number": "rule", "premise": "if", "label": "then"}
    if formatter.target:
        frame = frame.drop(columns=["correct", "precision"])
    frame = frame.join(pd.DataFrame(extras))
    margins = pd.Series([compute_rule_margin(rule, formatter.rule_base) for rule in rules], dtype=float)
    frame["lower"], frame["upper"] = frame["weight"] - margins, frame["weight"] + margins
    frame["kind"] = [rule.kind for rule in rules] if rules else "interaction"
    return frame.rename(columns=names).set_index("rule")


def compute_rule_margin(rule: Rule, base: RuleBase) -> float:
    """Return the half-width of the 95% interval of `rule.weight`, or NaN if it has none."""
    if not rule.error or (rule.rate is not None and not base.is_estimable(rule.rate)):
        return math.nan
    for effect in base.main_effects if rule.kind == "main_effect" else ():
        rates = effect.lines[effect.reference].rates
        if effect.column == rule.conditions[0].column and not (rates and base.is_estimable(rates[rule.label])):
            return math.nan
    return CONFIDENCE_Z * rule.error


def _compute_rule_statistics(rule: Rule, formatter: ModelFormatter) -> dict[str, float]:
    """Return the optional columns. `support` and the rates, which are of the rule's class, use sample weights."""
    base, classes = formatter.rule_base, formatter.model.classes
    if base.target:
        effect = math.exp(min(rule.weight, MAX_EFFECT_EXPONENT)) if base.inference.link == "log" else rule.weight
        mean = math.nan if rule.rate is None else rule.rate
        return {"effect": effect, "support": rule.share or 0.0, "mean": mean, "overall_mean": base.prior[0]}
    statistics = {"odds_ratio": math.exp(min(rule.weight, MAX_EFFECT_EXPONENT))} if base.is_additive else {}
    if rule.share is not None:
        rate = math.nan if rule.rate is None else rule.rate
        statistics |= {"support": rule.share, "rate": rate, "overall_rate": base.prior[rule.label]}
    statistics |= {f"share_{format_label(label)}": share for label, share in zip(classes, rule.shares, strict=False)}
    return statistics | (asdict(rule.grade) if rule.grade else {})


def build_word_rows(model: Model, language: str | None = None) -> list[WordRow]:
    """Return the definition of each used word, sorted by column and position. Self-explanatory words are omitted."""
    formatter, base = ModelFormatter(model, language), model.predictor
    if not isinstance(base, RuleBase):
        return []
    column_indices = {name: index for index, name in enumerate(formatter.columns)}
    conditions = list_unique_conditions(base.rules)
    used = [Condition(c.column, "is", c.word) if c.relation == "is not" else c for c in conditions]
    words = {condition: base.get_effective_word(condition) for condition in used if condition.word}
    words = {c: word for c, word in words.items() if not word.codes and not _is_self_explanatory(c, formatter)}
    ordered = sorted(words, key=lambda c: (column_indices[c.column], words[c].get_corners()[1:3]))
    ranges = {c: format_word_range(words[c], c.column, formatter) for c in ordered}
    rows = [WordRow(c.column, formatter.format_term(c), *texts) for c, texts in ranges.items()]
    return [row for row in rows if row.support_text or row.core_text != row.word]


def _is_self_explanatory(condition: Condition, formatter: ModelFormatter) -> bool:
    is_word = formatter.columns[condition.column].is_numeric and not formatter.rule_base.get_word(condition).numeric
    return not is_word and not build_clause(condition, formatter).definition


def format_word_range(word: Word, name: str, formatter: ModelFormatter) -> tuple[str, str]:
    """Return the text of the word's core, and of the bounds of its support, in the column `name`."""
    column = formatter.columns[name]
    if not column.is_numeric:
        return ", ".join([*word.categories, *[formatter.format_message("another value")] * word.others]), ""
    if word.codes:
        return ", ".join(map(column.format_value, word.codes)), ""
    start, core_start, core_end, end = corners = word.get_corners()
    texts = [formatter.format_quantity(name, corner) if math.isfinite(corner) else "" for corner in corners]
    translate, low, high = formatter.format_message, texts[1], texts[2]
    if low and high:
        core = low if low == high else translate("between", low=low, high=high)
    else:
        prefix = "date " if column.kind in ("date", "time") else ""
        core = translate(prefix + "from" if low else prefix + "up to" if high else "any value", low=low, high=high)
    sides = (texts[0], start == core_start), (texts[3], end == core_end)
    bounds = [translate("at once", value=text) if is_step else text for text, is_step in sides if text]
    return core, translate("both", first=bounds[0], second=bounds[1]) if len(bounds) == 2 else "".join(bounds)


def records_to_frame(records: Sequence[Record], names: Sequence[str], index_levels: int = 1) -> pd.DataFrame:
    """Return a frame indexed by the first `index_levels` of `names`. Other keys of `records` become extra columns."""
    import pandas as pd

    columns = list(dict.fromkeys([*names, *(name for record in records for name in record)]))
    table = pd.DataFrame(list(records), columns=columns)
    return table.set_index(columns[:index_levels]) if index_levels else table
