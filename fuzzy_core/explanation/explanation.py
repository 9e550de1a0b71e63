"""Format the decompositions of predictions as text and HTML."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from fuzzy_core.dataset.targets import Label
from fuzzy_core.explanation.counterfactuals import Counterfactual
from fuzzy_core.explanation.decomposition import (
    ClassificationDecomposition,
    ConditionDegree,
    EncodedBatch,
    FiredRule,
    RegressionDecomposition,
)
from fuzzy_core.export import markup
from fuzzy_core.export.document import describe_decision, describe_link, format_exact_percent
from fuzzy_core.export.effects import (
    compute_baseline_prediction,
    compute_baseline_probabilities,
    describe_baseline,
    format_effect,
    format_effect_phrase,
    format_prediction_name,
    get_focus_class,
)
from fuzzy_core.export.formatter import ModelFormatter, format_factor
from fuzzy_core.export.markup import MULTIPLICATION_SIGN, Block, Paragraph, Table
from fuzzy_core.export.scorecard_blocks import create_effect_scale
from fuzzy_core.model.model import Model, Scorer

MAX_DISPLAYED_RULES = 12
MAX_DISPLAYED_COLUMNS = 10
MAX_DISPLAYED_CLASSES = 5
MAX_DISPLAYED_CHANGES = 4

MAX_DISPLAYED_ROWS = 10
# By scorer and language. Formatting the rules would dominate the cost of explaining one row.
_TEXT_CACHES: WeakKeyDictionary[Scorer, dict[str | None, dict[object, str]]] = WeakKeyDictionary()


class Document:
    """A mixin that renders `to_blocks` as text in a terminal and as HTML in a notebook."""

    def to_blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return markup.render_text(self.to_blocks()).rstrip()

    def _repr_html_(self) -> str:
        return markup.render_html(self.to_blocks())


class ClassificationExplanation(Document, ClassificationDecomposition):
    def to_blocks(self) -> list[Block]:
        return list(_format_classification(self))


class RegressionExplanation(Document, RegressionDecomposition):
    def to_blocks(self) -> list[Block]:
        return list(_format_regression(self))


class ExplanationList(Document, list[ClassificationExplanation | RegressionExplanation]):
    """The explanations of a batch, in row order."""

    def to_blocks(self) -> list[Block]:
        return self[0].to_blocks() if len(self) == 1 else list(self._format_first_rows())

    def _format_first_rows(self) -> Iterator[Block]:
        for row, explanation in enumerate(self[:MAX_DISPLAYED_ROWS]):
            yield from (markup.Heading(explanation.formatter.format_message("row", row=row)), *explanation.to_blocks())
        if len(self) > MAX_DISPLAYED_ROWS:
            formatter = self[0].formatter
            count = formatter.format_number(len(self) - MAX_DISPLAYED_ROWS)
            yield Paragraph(formatter.format_message("more rows", count=count))


def explain_rows(model: Model, batch: pa.RecordBatch | pa.Table, language: str | None = None) -> ExplanationList:
    text_cache = _TEXT_CACHES.setdefault(model.scorer, {}).setdefault(language, {})
    rows = EncodedBatch(ModelFormatter(model, language, text_cache), batch, model.encode_batch(batch))
    if model.is_regression:
        estimates = model.regress_batch(batch)
        return ExplanationList(RegressionExplanation(rows, estimates, row) for row in range(batch.num_rows))
    scores = model.classify_values(rows.values)
    return ExplanationList(ClassificationExplanation(rows, scores, row) for row in range(batch.num_rows))


def _format_classification(explanation: ClassificationDecomposition) -> Iterator[Block]:
    formatter = explanation.formatter
    yield Paragraph(" ".join(_format_prediction(explanation)), list(_format_anomaly_notes(explanation)))
    if formatter.has_baseline:
        yield from _format_odds_effects(explanation)
    elif not explanation.covered:
        yield Paragraph(formatter.format_message("no rule"))
    else:
        yield from (_format_fired_rule(rule, formatter) for rule in explanation.rules[:MAX_DISPLAYED_RULES])
        if omitted := explanation.rules[MAX_DISPLAYED_RULES:]:
            amounts = _format_contributions(_sum_contributions(rule.adds for rule in omitted), formatter) or "0"
            yield Paragraph(formatter.format_message("weaker rules", count=len(omitted), amounts=amounts))
        if explanation.columns:
            yield from (Paragraph(formatter.format_message("by column")), _build_column_table(explanation))
        yield from (_build_score_table(explanation), Paragraph(describe_link(formatter)))
    changes = [_format_counterfactual(change, formatter) for change in explanation.changes[:MAX_DISPLAYED_CHANGES]]
    yield Paragraph(formatter.format_message("smallest change" if changes else "no change"), changes[:1])
    if changes[1:]:
        yield Paragraph(formatter.format_message("other changes"), changes[1:])
    model = formatter.model
    if immutable := [name for name in model.used_columns if name in (model.settings.get("immutable_columns") or ())]:
        yield Paragraph(formatter.format_message("immutable", columns=", ".join(immutable)))


def _format_regression(explanation: RegressionDecomposition) -> Iterator[Block]:
    formatter = explanation.formatter
    model = formatter.model
    rate, target = formatter.format_target_value(explanation.rate), format_prediction_name(formatter)
    if explanation.exposure is None:
        sentences = [formatter.format_message("prediction", target=target, amount=rate)]
    else:
        units = formatter.format_exact(explanation.exposure)
        amount = formatter.format_target_value(explanation.prediction)
        sentences = [formatter.format_message("prediction", target=model.target, amount=amount)]
        sentences.append(formatter.format_message("exposed", rate=rate, exposure=model.exposure, units=units))
    if explanation.offset is not None:
        offset = formatter.format_number(explanation.offset, ".6g")
        sentences.append(formatter.format_message("with offset", offset=model.offset, value=offset))
    if model.intervals and explanation.interval:
        low, high = map(formatter.format_target_value, explanation.interval)
        level = format_exact_percent(model.intervals.level, formatter)
        sentences.append(formatter.format_message("interval", level=level, low=low, high=high))
    yield Paragraph(" ".join(sentences), list(_format_anomaly_notes(explanation)))
    yield from _format_rule_effects(explanation)
    if explanation.rules:
        start = formatter.format_target_value(compute_baseline_prediction(formatter.rule_base))
        yield Paragraph(formatter.format_message("together amount", target=target, start=start, end=rate))


def _format_rule_effects(explanation: ClassificationDecomposition | RegressionDecomposition) -> Iterator[Block]:
    """Yield a table of the main effects, and then each other rule that holds."""
    formatter = explanation.formatter
    if not explanation.rules:
        yield Paragraph(f"{formatter.format_message('ordinary')} {describe_baseline(formatter)}")
    rules = [fired for fired in explanation.rules if formatter.rule_base.rules[fired.number - 1].kind != "main_effect"]
    if len(rules) < len(explanation.rules):
        yield _build_main_effect_table(explanation)
    yield from (_format_rule_effect(fired, formatter) for fired in rules[:MAX_DISPLAYED_RULES])
    if omitted := rules[MAX_DISPLAYED_RULES:]:
        yield Paragraph(formatter.format_message("weaker effects", count=len(omitted)))


def _build_main_effect_table(explanation: ClassificationDecomposition | RegressionDecomposition) -> Table:
    """Tabulate each column's effect against its reference line, largest first, with the words that make it up."""
    formatter = explanation.formatter
    base, scale = formatter.rule_base, create_effect_scale(formatter)
    effects: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(base.output_count))
    words: dict[str, dict[str, None]] = defaultdict(dict)
    for fired in explanation.rules:
        if (rule := base.rules[fired.number - 1]).kind == "main_effect":
            (condition,), (output, effect) = rule.conditions, base.get_effect(rule)
            effects[condition.column][output] += fired.firing * effect
            is_fuzzy = condition.word and (word := base.get_word(condition)) and (word.rises or word.falls)
            if is_fuzzy and condition.column not in explanation.unknown_columns:
                degree = f" ({formatter.format_percent(fired.firing)})" if fired.firing < 1 else ""
                words[condition.column][formatter.format_term(condition) + degree] = None
    outputs, headers = [0], [scale.header]
    if base.output_count > 1 and isinstance(explanation, ClassificationDecomposition):
        outputs = list(map(formatter.model.classes.index, _get_top_classes(explanation)))
        headers = list(map(formatter.format_class, outputs))
    rows = [
        [
            name,
            explanation.cells[name],
            ", ".join(words[name]),
            *map(scale.format_effect, effects[name][outputs].tolist()),
        ]
        for name in sorted(effects, key=lambda name: -np.abs(effects[name][outputs]).max())
    ]
    return Table(
        [*map(formatter.format_message, ("Column", "Value", "Word")), *headers], rows, "lll" + "r" * len(outputs)
    )


def _format_odds_effects(explanation: ClassificationDecomposition) -> Iterator[Block]:
    formatter = explanation.formatter
    yield from _format_rule_effects(explanation)
    if not explanation.rules:
        return
    base = formatter.rule_base
    starts = dict(zip(formatter.model.classes, compute_baseline_probabilities(base).tolist(), strict=True))
    focus = get_focus_class(base)
    if focus is None:
        yield _build_odds_table(explanation, starts)
    else:
        label, outcome = formatter.model.classes[focus], formatter.format_class(focus)
        start, end = formatter.format_rate_pair(starts[label], explanation.probabilities[label])
        yield Paragraph(formatter.format_message("together", outcome=outcome, start=start, end=end))


def _format_rule_effect(fired: FiredRule, formatter: ModelFormatter) -> Paragraph:
    rule = formatter.rule_base.rules[fired.number - 1]
    heading = formatter.format_message(
        "effect" if fired.firing == 1 else "partial effect",
        number=fired.number,
        effect=format_effect_phrase(rule, formatter, fired.firing),
        firing=_format_decimal(fired.firing, formatter),
        full=format_effect(rule, formatter),
    )
    return Paragraph(heading, [fired.sentence, *(_format_condition_degree(item, formatter) for item in fired.evidence)])


def _build_odds_table(explanation: ClassificationDecomposition, starts: Mapping[Label, float]) -> Table:
    formatter = explanation.formatter
    rows = []
    for label in _get_top_classes(explanation):
        factor = format_factor(explanation.scores[label] - explanation.starts[label], formatter)
        combined = f"{MULTIPLICATION_SIGN} {factor}"
        end = formatter.format_percent(explanation.probabilities[label])
        rows.append([_format_class_name(label, formatter), formatter.format_percent(starts[label]), combined, end])
    return Table([*map(formatter.format_message, ("Class", "Baseline", "Combined", "Probability"))], rows, "lrrr")


def _format_class_name(label: Label, formatter: ModelFormatter) -> str:
    return formatter.format_class(formatter.model.classes.index(label))


def _format_prediction(explanation: ClassificationDecomposition) -> Iterator[str]:
    formatter, prediction = explanation.formatter, explanation.prediction
    probability = formatter.format_percent(explanation.probabilities[prediction])
    yield formatter.format_message(
        "decision", outcome=_format_class_name(prediction, formatter), probability=probability
    )
    if formatter.model.decision:
        yield describe_decision(formatter)
    if formatter.model.conformal:
        outcomes = ", ".join(_format_class_name(label, formatter) for label in explanation.prediction_set or ())
        level = format_exact_percent(formatter.model.conformal.level, formatter)
        yield formatter.format_message("set", level=level, outcomes=outcomes)
    if explanation.grade and explanation.covered:
        parts = {name: formatter.format_number(part, ".2f") for name, part in asdict(explanation.grade).items()}
        yield formatter.format_message("grade", **parts)


def _format_anomaly_notes(explanation: ClassificationDecomposition | RegressionDecomposition) -> Iterator[str]:
    formatter = explanation.formatter
    for column, anomaly in explanation.oddities.items():
        fact = formatter.format_message("fact", column=column, value=explanation.cells[column])
        yield formatter.format_message("unexpected blank" if anomaly == "blank" else anomaly, fact=fact, column=column)
    if explanation.unknown_columns:
        yield formatter.format_message("unknown values")


def _sum_contributions(parts: Iterable[Mapping[Label, float]]) -> dict[Label, float]:
    sums: Counter[Label] = Counter()
    for contributions in parts:
        sums.update(contributions)
    return dict(sums)


def _format_decimal(value: float, formatter: ModelFormatter) -> str:
    return formatter.format_number(value, "z,.3f")


def _format_contributions(contributions: Mapping[Label, float], formatter: ModelFormatter) -> str:
    largest = sorted(contributions, key=lambda label: -abs(contributions[label]))[:MAX_DISPLAYED_CLASSES]
    pairs = ((_format_decimal(contributions[c], formatter), _format_class_name(c, formatter)) for c in largest)
    amounts = (formatter.format_message("amount", amount=amount, outcome=outcome) for amount, outcome in pairs)
    return ", ".join(amounts) + ", …" * (len(contributions) > len(largest))


def _format_fired_rule(rule: FiredRule, formatter: ModelFormatter) -> Paragraph:
    heading = formatter.format_message(
        "adds" if rule.adds else "outvoted",
        number=rule.number,
        amounts=_format_contributions(rule.adds, formatter),
        firing=_format_decimal(rule.firing, formatter),
        weight=formatter.format_exact(round(rule.weight, 3)),
    )
    degrees = [_format_condition_degree(evidence, formatter) for evidence in rule.evidence if rule.adds]
    return Paragraph(heading, [rule.sentence, *degrees])


def _format_condition_degree(evidence: ConditionDegree, formatter: ModelFormatter) -> str:
    fact = formatter.format_message("fact", column=evidence.condition.column, value=evidence.value)
    term = formatter.format_term(evidence.condition)
    if term == evidence.value or evidence.condition.relation == "is missing":
        return f"{fact}."
    phrase = "holds fully" if evidence.degree == 1 else "holds"
    return formatter.format_message(phrase, fact=fact, term=term, degree=_format_decimal(evidence.degree, formatter))


def _get_top_classes(explanation: ClassificationDecomposition) -> list[Label]:
    probabilities = explanation.probabilities
    ranked = sorted(probabilities, key=lambda label: (label != explanation.prediction, -probabilities[label]))
    return ranked[:MAX_DISPLAYED_CLASSES]


def _build_column_table(explanation: ClassificationDecomposition) -> Table:
    """Tabulate the columns' contributions, sorted by their difference between the top two classes."""
    formatter, labels = explanation.formatter, _get_top_classes(explanation)
    parts = sorted(explanation.columns, key=lambda part: -abs(part.adds[labels[0]] - part.adds[labels[1]]))
    lines = [(part.column, part.value, part.adds) for part in parts[:MAX_DISPLAYED_COLUMNS]]
    if omitted := parts[MAX_DISPLAYED_COLUMNS:]:
        lines.append((formatter.format_message("other columns"), "", _sum_contributions(part.adds for part in omitted)))
    rows = [[name, value, *(_format_decimal(sums[c], formatter) for c in labels)] for name, value, sums in lines]
    header = [*map(formatter.format_message, ("Column", "Value")), *(_format_class_name(c, formatter) for c in labels)]
    return Table(header, rows, "l" + "r" * (len(header) - 1))


def _build_score_table(explanation: ClassificationDecomposition) -> Table:
    formatter, starts, rows = explanation.formatter, explanation.starts, []
    has_starts = any(starts.values())
    for label in _get_top_classes(explanation):
        score = explanation.scores[label]
        numbers = [starts[label], score - starts[label], score] if has_starts else [score]
        cells = [_format_decimal(number, formatter) for number in numbers]
        probability = formatter.format_percent(explanation.probabilities[label])
        rows.append([_format_class_name(label, formatter), *cells, probability])
    header = ["Class", *["Start", "Added"] * has_starts, "Score", "Probability"]
    return Table([*map(formatter.format_message, header)], rows, "l" + "r" * (len(header) - 1))


def _format_counterfactual(change: Counterfactual, formatter: ModelFormatter) -> str:
    outcome = _format_class_name(change.prediction, formatter)
    return formatter.format_message("change", column=change.column, old=change.old, new=change.new, outcome=outcome)
