"""Format and group the effects of additive rules, for the printed rules, explanations and the report alike."""

import math
from typing import NamedTuple

import numpy as np

from fuzzy_core.export.formatter import (
    ModelFormatter,
    format_change,
    format_change_phrase,
    format_factor,
    get_rule_direction,
)
from fuzzy_core.export.markup import MULTIPLICATION_SIGN
from fuzzy_core.model.rule_base import Rule, RuleBase

MAX_HEADER_LENGTH = 16
CLASS_BALANCE_TOLERANCE = 0.01  # Below this difference in priors, there is no minority class.


class RuleGroup(NamedTuple):
    title: str
    subject: str  # The quantity in the rate column. Empty if it differs between rules.
    rule_indices: list[int]  # By descending absolute weight.


def get_focus_class(base: RuleBase) -> int | None:
    """Return the class for which a binary model's effects and rates are reported (the minority), or else None."""
    if len(base.prior) != 2:
        return None
    if base.rarer_label is not None:
        return base.rarer_label
    if abs(base.prior[0] - base.prior[1]) < CLASS_BALANCE_TOLERANCE:
        return base.rules[0].label if base.rules else 1
    return int(np.argmin(base.prior))


def get_subject_class(rule: Rule, base: RuleBase) -> int:
    focus = get_focus_class(base)
    return rule.label if focus is None else focus


def group_rules(formatter: ModelFormatter) -> list[RuleGroup]:
    """Group the rules by the direction of their effect. A multiclass model has one group, sorted by class."""
    base, translate = formatter.rule_base, formatter.format_message
    focus = get_focus_class(base)
    indices = sorted(range(base.n_rules), key=lambda index: -abs(base.rules[index].weight))
    groups = []
    if base.target:
        for direction in ("higher", "lower"):
            members = [index for index in indices if get_rule_direction(base.rules[index]) == direction]
            title = translate(f"make {direction}", target=formatter.model.target)
            groups.append(RuleGroup(title, translate("Mean"), members))
    elif focus is None:
        order = list(dict.fromkeys(rule.label for rule in base.rules))
        indices.sort(key=lambda index: order.index(base.rules[index].label))
        groups.append(RuleGroup(translate("raise own odds"), "", indices))
    else:
        outcome = formatter.format_class(focus)
        for key, is_focus in (("raise odds", True), ("lower odds", False)):
            members = [index for index in indices if (base.rules[index].label == focus) == is_focus]
            groups.append(RuleGroup(translate(key, outcome=outcome), outcome, members))
    return [group for group in groups if group.rule_indices]


def format_effect_headers(subject: str, formatter: ModelFormatter) -> list[str]:
    """Return the headers of the effect, support, rate and overall rate columns."""
    translate = formatter.format_message
    rate_header = subject if 0 < len(subject) <= MAX_HEADER_LENGTH else translate("Rate")
    return [translate("Effect" if formatter.target else "Odds"), translate("Share"), rate_header, translate("Overall")]


def format_effect(rule: Rule, formatter: ModelFormatter, firing: float = 1.0) -> str:
    """Format the effect of `rule` for a table: a sign followed by a factor or an amount."""
    if formatter.target:
        return format_change(firing * rule.weight, formatter)
    raises = rule.label == get_subject_class(rule, formatter.rule_base)
    return f"{MULTIPLICATION_SIGN if raises else '÷'} {format_factor(firing * rule.weight, formatter)}"


def format_effect_phrase(rule: Rule, formatter: ModelFormatter, firing: float = 1.0) -> str:
    """Format the effect of `rule` for a sentence, such as "multiplies the odds of default by 3.40"."""
    if formatter.target:
        return format_change_phrase(firing * rule.weight, formatter)
    subject = get_subject_class(rule, formatter.rule_base)
    phrase = "multiplies" if rule.label == subject else "divides"
    factor = format_factor(firing * rule.weight, formatter)
    return formatter.format_message(phrase, outcome=formatter.format_class(subject), factor=factor)


def format_rule_rates(rule: Rule, formatter: ModelFormatter) -> tuple[str, str]:
    """Format the subject class's rate, or the target's mean, among the rule's cases and among all rows."""
    base = formatter.rule_base
    if base.target:
        return _format_rule_means(rule.rate, formatter)
    subject = get_subject_class(rule, base)
    if rule.rate is None:
        return "-", formatter.format_rate(base.prior[subject])
    return formatter.format_rate_pair(rule.rate if subject == rule.label else 1 - rule.rate, base.prior[subject])


def _format_rule_means(mean: float | None, formatter: ModelFormatter) -> tuple[str, str]:
    format_value, overall = formatter.format_target_value, formatter.rule_base.prior[0]
    if mean is None:
        return "-", format_value(overall)
    pairs = [(format_value(mean, extra_digits), format_value(overall, extra_digits)) for extra_digits in range(3)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def compute_baseline_prediction(base: RuleBase) -> float:
    return math.exp(base.baseline[0]) if base.inference.link == "log" else base.baseline[0]


def format_target_name(formatter: ModelFormatter) -> str:
    """Return the name of a regression target, such as "price" or "claims for each unit of years"."""
    target, exposure = formatter.model.target, formatter.model.exposure
    return formatter.format_message("per exposure", target=target, exposure=exposure) if exposure else target


def format_prediction_name(formatter: ModelFormatter) -> str:
    """Return the name of the predicted quantity: the target, or a phrase such as "the 90% quantile of price"."""
    if formatter.target is None or formatter.target.loss != "quantile":
        return format_target_name(formatter)
    level = formatter.format_exact(round(100 * (formatter.target.quantile or 0), 9))
    return formatter.format_message("quantile", level=level, target=format_target_name(formatter))


def compute_baseline_probabilities(base: RuleBase) -> np.ndarray:
    odds = np.exp(np.subtract(base.baseline, max(base.baseline)))
    return odds / odds.sum()


def describe_baseline(formatter: ModelFormatter) -> str:
    base, translate = formatter.rule_base, formatter.format_message
    if base.target:
        amount, overall = map(formatter.format_target_value, (compute_baseline_prediction(base), base.prior[0]))
        return translate("baseline amount", target=format_prediction_name(formatter), amount=amount, overall=overall)
    probabilities = compute_baseline_probabilities(base)
    focus = get_focus_class(base)
    if focus is None:
        return translate("baselines", shares=formatter.format_class_shares(probabilities))
    probability, overall = formatter.format_rate_pair(probabilities[focus], base.prior[focus])
    return translate("baseline", outcome=formatter.format_class(focus), probability=probability, overall=overall)
