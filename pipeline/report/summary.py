"""Write the report's opening summary: warnings, the main rules, the decision threshold and the scores."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fuzzy_core.evaluation.metrics import RegressionMetrics
from fuzzy_core.export.document import describe_weighting, format_exact_percent, get_effective_threshold
from fuzzy_core.export.effects import (
    format_rule_rates,
    format_target_name,
    get_focus_class,
    get_subject_class,
)
from fuzzy_core.export.formatter import ModelFormatter, build_clauses
from fuzzy_core.export.scorecard import label_main_effect
from fuzzy_core.export.scorecard_blocks import create_effect_scale
from fuzzy_core.export.tables import apply_decision_to_rule, get_consequent
from fuzzy_core.model.decision import CostDecision
from fuzzy_core.model.rule_base import MainEffect, Rule, RuleBase
from pipeline.report.held_out import HeldOutResults
from pipeline.report.phrases import PhraseFormatter
from pipeline.results import RunResult

MAX_SUMMARY_REASONS = 3
MIN_QUOTED_SHARE = 0.02  # The rate of a smaller line is too noisy for the summary.
CRITICAL_WARNING_KEYS = ("giveaway",)  # Warnings that invalidate the whole model.
MIN_INFORMATIVE_R2 = 0.2  # Below this, the errors of a count model are mostly Poisson noise.
MIN_INFORMATIVE_AUC = 0.52


class ReportSummary(NamedTuple):
    warnings: list[str]
    reasons_heading: str
    reasons: list[str]
    paragraphs: list[str]


def build_report_summary(
    result: RunResult, held_out: HeldOutResults | None, rule_indices: Sequence[int], formatter: ModelFormatter
) -> ReportSummary:
    """`held_out.evidence` is parallel to `rule_indices`."""
    translate = PhraseFormatter(formatter)
    critical = (warning for warning in result.summary.notices if getattr(warning, "key", "") in CRITICAL_WARNING_KEYS)
    warnings = list(map(translate.format_warning, critical))
    if not formatter.model.used_columns:
        warnings.append(translate("opening.no_rules"))
    paragraphs = [_describe_decision(formatter, translate)]
    if held_out is None:
        warnings.append(translate("opening.ceiling" if result.validation.ceiling else "opening.unscored"))
    elif isinstance(held_out.assessment, RegressionMetrics):
        paragraphs.append(
            " ".join(_describe_regression_metrics(held_out.assessment, result.metrics, formatter, translate))
        )
        no_gain = held_out.comparison and held_out.comparison.standings[0].scores["explained"] <= 0
        # Rules that were refitted to a sample may fail where the saved model does not.
        if formatter.model.used_columns and no_gain and (not held_out.refitted or result.metrics["r2"] <= 0):
            warnings.append(translate("opening.no_better"))
    else:
        confusion = held_out.assessment.sums.confusion[:-1] / held_out.assessment.sums.confusion.sum()
        paragraphs.append(" ".join(_describe_accuracy(confusion, result.metrics, formatter, translate)))
        if len(confusion) == 2 and confusion.sum(axis=1).all():
            paragraphs.append(" ".join(_describe_binary_metrics(confusion, result.metrics, formatter, translate)))
        if formatter.model.used_columns and _is_chance_level(confusion, result.metrics):
            warnings.append(translate("opening.no_better"))
    heading, reasons = "opening.columns", _format_top_effects(held_out, formatter, translate)
    if not reasons:
        evidence = zip(rule_indices, held_out.evidence, strict=True) if held_out else ()
        unstable = {index for index, rule in evidence if 0 < len(rule.overlaps) >= 2 * rule.recurrences}
        heading, reasons = "opening.reasons", _format_top_rules(unstable, formatter, translate)
    if reasons and formatter.rule_base.weighted:
        reasons[-1] += " " + describe_weighting(formatter)
    return ReportSummary(warnings, translate(heading), reasons, [text for text in paragraphs if text])


def _is_chance_level(confusion: np.ndarray, metrics: Mapping[str, float]) -> bool:
    if "auc" in metrics:
        return metrics["auc"] < MIN_INFORMATIVE_AUC
    return metrics["balanced_accuracy"] <= 1 / int(np.count_nonzero(confusion.sum(axis=1)))


def _format_top_effects(
    held_out: HeldOutResults | None, formatter: ModelFormatter, translate: PhraseFormatter
) -> list[str]:
    """Describe the most important main effects, with those that recur in most folds before any other."""
    sentences = []
    for effect in formatter.rule_base.main_effects if formatter.is_scorecard else ():
        if sentence := _format_rate_contrast(effect, formatter, translate):
            is_unstable = False
            if held_out and (fold_count := len(held_out.effect_stability.get(effect.column, ()))):
                count = held_out.count_recurrences(effect.column)
                sentence += " " + translate("opening.recurs", count=count, folds=fold_count)
                is_unstable = 2 * count <= fold_count
            sentences.append((is_unstable, sentence))
    return [sentence for _, sentence in sorted(sentences, key=lambda pair: pair[0])[:MAX_SUMMARY_REASONS]]


def _format_rate_contrast(effect: MainEffect, formatter: ModelFormatter, translate: PhraseFormatter) -> str:
    """Compare the highest and the lowest observed rate. With many classes, use the one whose rates differ most."""
    indices = [index for index, line in enumerate(effect.lines) if line.rates]
    common = [index for index in indices if effect.lines[index].share >= MIN_QUOTED_SHARE]
    indices = common if len(common) > 1 else indices
    if len(indices) < 2:
        return ""
    scale, labels = create_effect_scale(formatter), label_main_effect(effect, formatter)
    rates, label = np.array([effect.lines[index].rates for index in indices]), scale.focus
    if formatter.rule_base.output_count > 1:
        has_effect = formatter.rule_base.get_line_effects(effect).any(axis=0)
        label = int((np.ptp(rates, axis=0) * has_effect).argmax())
    if not np.ptp(rates[:, label]):
        return ""
    parts = {"column": effect.column}
    for end, row in (("high", rates[:, label].argmax()), ("low", rates[:, label].argmin())):
        text = labels[indices[row]]
        parts |= {end: text.counted_range or text.word, f"{end}_rate": scale.format_rate(float(rates[row, label]))}
    if formatter.target:
        return translate("opening.mean_contrast", target=format_target_name(formatter), **parts)
    return translate("opening.contrast", outcome=formatter.format_class(label), **parts)


def _format_top_rules(unstable: Collection[int], formatter: ModelFormatter, translate: PhraseFormatter) -> list[str]:
    """Describe the rules that deviate most from the prior, taking one per consequent before any second.

    The rules at the indices `unstable` are used only if there is no other.
    """
    base = formatter.model.predictor
    if not isinstance(base, RuleBase):
        return []

    def score_rule(rule: Rule) -> float:
        """Return the signed square root of the rule's chi-squared statistic, up to a common factor."""
        prior = base.prior[rule.label]
        deviation = ((rule.rate or 0) - prior) * np.sqrt(rule.share or 0)
        return deviation * np.sign(rule.weight) if base.target else deviation / np.sqrt(prior * (1 - prior))

    decided = enumerate(apply_decision_to_rule(rule, formatter) for rule in base.rules)
    rules = {index: rule for index, rule in decided if rule.conditions and rule.weight and score_rule(rule) > 0}
    stable = [rule for index, rule in rules.items() if index not in unstable]
    ranked = sorted(stable or rules.values(), key=score_rule, reverse=True)
    best_per_consequent = list({get_consequent(rule, formatter.model): rule for rule in reversed(ranked)}.values())
    selected = sorted(ranked, key=lambda rule: rule not in best_per_consequent)[:MAX_SUMMARY_REASONS]
    selected.sort(key=lambda rule: (rule.weight < 0, rule.label != get_focus_class(base), -score_rule(rule)))
    return [_format_top_rule(rule, formatter, translate) for rule in selected]


def _format_top_rule(rule: Rule, formatter: ModelFormatter, translate: PhraseFormatter) -> str:
    rate, overall = format_rule_rates(rule, formatter)
    clauses = map(formatter.format_defined_clause, build_clauses(rule.conditions, formatter))
    premise, share = formatter.format_message("and").join(clauses), formatter.format_rate(rule.share or 0)
    arguments = {"premise": premise, "rate": rate, "overall": overall, "share": share}
    if formatter.target:
        return translate("opening.mean_reason", target=format_target_name(formatter), **arguments)
    return translate(
        "opening.reason", outcome=formatter.format_class(get_subject_class(rule, formatter.rule_base)), **arguments
    )


def _describe_regression_metrics(
    assessment: RegressionMetrics, metrics: Mapping[str, float], formatter: ModelFormatter, translate: PhraseFormatter
) -> Iterator[str]:
    target = assessment.target
    if target.loss == "quantile":
        level = format_exact_percent(target.quantile or 0, formatter)
        yield translate("opening.quantile", share=formatter.format_rate(metrics["share_below"]), level=level)
    elif target.loss == "poisson" and metrics["r2"] < MIN_INFORMATIVE_R2:
        yield translate("opening.count")
    else:
        yield translate("opening.errors", mae=formatter.format_target_value(metrics["mae"]))
        if metrics["r2"] > 0:
            yield translate("opening.r2", share=formatter.format_rate(metrics["r2"]), target=formatter.model.target)
    groups = assessment.calibration
    if len(groups) > 1:
        ends = {"low": groups[0], "high": groups[-1]}
        means = {end: formatter.format_target_value(group[2]) for end, group in ends.items()}
        percents = {end: formatter.format_percent(group[0] / assessment.row_count) for end, group in ends.items()}
        shares = {f"{end}_share": percent for end, percent in percents.items()}
        yield translate("opening.lift", target=format_target_name(formatter), **means, **shares)
    if formatter.model.intervals and "interval_coverage" in metrics:
        level = format_exact_percent(formatter.model.intervals.level, formatter)
        yield translate("opening.intervals", level=level, share=formatter.format_rate(metrics["interval_coverage"]))


def _describe_decision(formatter: ModelFormatter, translate: PhraseFormatter) -> str:
    decision = formatter.model.decision
    threshold = get_effective_threshold(formatter.model)
    if threshold is None:
        return translate("opening.many_costs") if decision else ""
    outcome = formatter.format_class(threshold.label)
    if not isinstance(decision, CostDecision):
        return translate(
            "opening.threshold", outcome=outcome, probability=format_exact_percent(threshold.probability, formatter)
        )
    other = 1 - threshold.label
    return translate(
        "opening.costs",
        outcome=outcome,
        other=formatter.format_class(other),
        miss=formatter.format_exact(decision.matrix[threshold.label][other]),
        alarm=formatter.format_exact(decision.matrix[other][threshold.label]),
        probability=formatter.format_rate(threshold.probability, 1),
    )


def _describe_accuracy(
    confusion: np.ndarray, metrics: Mapping[str, float], formatter: ModelFormatter, translate: PhraseFormatter
) -> Iterator[str]:
    """Compare with a constant prediction. `confusion` has weight shares, of shape (true class, predicted class)."""
    decision = formatter.model.decision
    class_shares = confusion.sum(axis=1)
    majority = int(class_shares.argmax())
    accuracy, baseline = formatter.format_rate_pair(metrics["accuracy"], class_shares[majority])
    yield translate("opening.accuracy", accuracy=accuracy, guess=baseline, outcome=formatter.format_class(majority))
    if metrics["accuracy"] < class_shares[majority] and (decision or formatter.model.settings.get("class_weight")):
        yield translate("opening.trade")
    if isinstance(decision, CostDecision):
        constant = class_shares @ np.array(decision.matrix)
        costs = (float((confusion * decision.matrix).sum()), float(constant.min()))
        cost, min_cost = (formatter.format_exact(float(f"{value:.3g}")) for value in costs)
        yield translate(
            "opening.cost", cost=cost, guess=min_cost, outcome=formatter.format_class(int(constant.argmin()))
        )


def _describe_binary_metrics(
    confusion: np.ndarray, metrics: Mapping[str, float], formatter: ModelFormatter, translate: PhraseFormatter
) -> Iterator[str]:
    threshold = get_effective_threshold(formatter.model)
    label = threshold.label if threshold else int(confusion.sum(axis=1).argmin())
    names = {"outcome": formatter.format_class(label), "other": formatter.format_class(1 - label)}
    flagged = confusion[:, label]
    if flagged.any():
        shares = flagged / confusion.sum(axis=1)
        rates = {"recall": formatter.format_rate(shares[label]), "alarms": formatter.format_rate(shares[1 - label])}
        yield translate("opening.caught", flagged=formatter.format_rate(flagged.sum()), **rates, **names)
        yield translate("opening.precision", precision=formatter.format_rate(flagged[label] / flagged.sum()), **names)
    elif not formatter.model.decision:
        yield translate("opening.never_flags", **names)
    if "auc" in metrics:
        yield translate("opening.ranking", auc=formatter.format_rate(metrics["auc"]), **names)
