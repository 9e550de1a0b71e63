"""Lay out a scorecard as document blocks: its start, main effects, pair tables, interactions and instructions."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched, zip_longest
from typing import NamedTuple

import numpy as np
from wcwidth import wcswidth

from fuzzy_core.export.effects import (
    compute_baseline_probabilities,
    format_prediction_name,
    format_target_name,
    get_focus_class,
)
from fuzzy_core.export.formatter import ModelFormatter, build_clauses
from fuzzy_core.export.markup import (
    MAX_LINE_WIDTH,
    MIN_TEXT_WIDTH,
    MULTIPLICATION_SIGN,
    Block,
    Heading,
    Paragraph,
    Table,
    measure_word_width,
)
from fuzzy_core.export.scorecard import (
    WordLabel,
    compute_line_margins,
    find_cell_rules,
    label_conditions,
    label_main_effect,
    sort_main_effect,
    sort_pair_table,
)
from fuzzy_core.export.tables import MAX_EFFECT_EXPONENT, compute_rule_margin
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.decision import ThresholdDecision
from fuzzy_core.model.points import PointsCard
from fuzzy_core.model.rule_base import (
    MAX_TABLE_COLUMNS,
    MainEffect,
    PairTable,
    Rule,
    compute_mean_degrees,
    list_unique_conditions,
    list_unknown_kinds,
)
from fuzzy_core.rounding import count_decimals

EFFECT_DECIMALS = 3  # Those of a saved log-odds weight, so that the print loses no precision.
MAX_AMOUNT_DIGITS = 6
MAX_HEADER_LENGTH = 24

TableColumn = tuple[str, str, Sequence[str]]  # The header, the alignment and the cells.


class LineFigures(NamedTuple):
    """The formatted figures of one line of a main effect, for one output."""

    effect: str
    interval: str
    rate: str
    is_fixed: bool  # Whether the effect was set by hand.


class InteractionRow(NamedTuple):
    clauses: list[str]
    figures: list[list[str]]  # For each rule with this premise, the cells under `list_interaction_headers`.


class EffectScale:
    """Format raw effects as they are printed. This class adds them to a score, as with more than two classes."""

    name = "score"  # Selects the phrases that explain the scale.

    def __init__(self, formatter: ModelFormatter) -> None:
        self.formatter, self.base = formatter, formatter.rule_base
        self.focus = get_focus_class(self.base) or 0  # The index in `Line.rates` of a single output's rate.

    @property
    def header(self) -> str:
        return self.formatter.format_message("Score")

    @property
    def subject(self) -> str:
        """The name of the quantity that the effects change."""
        return self.formatter.model.target

    def format_effect(self, effect: float) -> str:
        return self.formatter.format_number(effect, f"+z.{EFFECT_DECIMALS}f") if effect else "0"

    def format_unknown_effect(self, effect: MainEffect) -> str:
        """Format the effect of a single output's table on a value of a kind that training never saw."""
        degrees = compute_mean_degrees(self.base.rules)
        line_degrees = [degrees.get(line.condition, 0.0) if line.condition else 0.0 for line in effect.lines]
        return self.format_effect(float(self.base.get_line_effects(effect)[:, 0] @ line_degrees))

    def format_interval(self, effect: float, margin: float) -> str:
        return "±" + ("?" if math.isnan(margin) else self.formatter.format_number(margin, ".2f"))

    def format_short_interval(self, effect: float, margin: float) -> str:
        """Format an interval for a cell of a pair table, of which eight must fit a line."""
        return self.format_interval(effect, margin)

    def format_rate(self, rate: float | None) -> str:
        if rate is None:
            return "-"
        return self.formatter.format_target_value(rate) if self.base.target else self.formatter.format_rate(rate)

    def build_start_blocks(self) -> list[Block]:
        formatter, translate = self.formatter, self.formatter.format_message
        columns: list[TableColumn] = [
            (translate("Class"), "l", formatter.class_names),
            (translate("Start"), "r", [*map(self.format_effect, self.base.get_baselines())]),
            (translate("Probability"), "r", [*map(self.format_rate, compute_baseline_probabilities(self.base))]),
            (translate("Overall"), "r", [*map(self.format_rate, self.base.prior)]),
        ]
        return [Paragraph(translate("start score")), _build_table(columns)]


class FactorScale(EffectScale):
    """Effects multiply the odds of the rarer class, or a target with a log link."""

    def __init__(self, formatter: ModelFormatter) -> None:
        super().__init__(formatter)
        self.name = "factor" if self.base.target else "odds"
        self._sign = 1 if self.base.target or self.focus else -1

    @property
    def header(self) -> str:
        return self.formatter.format_message("Relativity" if self.base.target else "Odds")

    @property
    def subject(self) -> str:
        return format_prediction_name(self.formatter) if self.base.target else self.formatter.format_class(self.focus)

    def _format_factor(self, effect: float, digits: int) -> str:
        """Format a factor with `digits` decimals if it is near 1, and else with at least `digits` significant ones."""
        factor = math.exp(np.clip(self._sign * effect, -MAX_EFFECT_EXPONENT, MAX_EFFECT_EXPONENT))
        if not 1e-6 < factor < 1e9:
            return self.formatter.format_number(factor, f".{digits}e")
        return self.formatter.format_number(factor, f",.{max(count_decimals(factor, digits + (factor >= 1)), 0)}f")

    def format_effect(self, effect: float) -> str:
        return f"{MULTIPLICATION_SIGN} {self._format_factor(effect, EFFECT_DECIMALS)}" if effect else "1"

    def _format_bounds(self, effect: float, margin: float) -> list[str]:
        return [self._format_factor(effect + side * self._sign * margin, 2) for side in (-1, 1)]

    def format_interval(self, effect: float, margin: float) -> str:
        low, high = self._format_bounds(effect, margin)
        return self.formatter.format_message("between", low=low, high=high)

    def format_short_interval(self, effect: float, margin: float) -> str:
        return "-".join(self._format_bounds(effect, margin))

    def build_start_blocks(self) -> list[Block]:
        formatter, (baseline,) = self.formatter, self.base.get_baselines()
        parts = {"subject": self.subject, "start": self._format_factor(baseline, EFFECT_DECIMALS + 1)}
        parts["overall"] = self.format_rate(self.base.prior[self.focus])
        if not self.base.target:
            parts["probability"] = self.format_rate(compute_baseline_probabilities(self.base)[self.focus])
        return [Paragraph(formatter.format_message("start amount" if self.base.target else "start odds", **parts))]


class AmountScale(EffectScale):
    """Effects add to a numeric target, in its units."""

    name = "amount"

    def __init__(self, formatter: ModelFormatter) -> None:
        super().__init__(formatter)
        column = formatter.target_column
        weights = [column.to_display_unit(abs(rule.weight)) for rule in self.base.rules if rule.weight]
        start = column.to_display_unit(self.base.baseline[0])
        limit = max(count_decimals(float(np.median(weights or [start])) or 1, MAX_AMOUNT_DIGITS), 0)
        self._decimals = next((n for n in range(limit) if all(round(w, n) == w for w in weights)), limit)
        self._start = round(start, limit)

    @property
    def header(self) -> str:
        return self.formatter.format_message("Effect")

    @property
    def subject(self) -> str:
        return format_prediction_name(self.formatter)

    def _format_amount(self, amount: float, decimals: int, has_sign: bool = True) -> str:
        column = self.formatter.target_column
        value = round(column.to_display_unit(amount), decimals)
        text = column.attach_unit(self.formatter.format_number(value, f"z,.{max(decimals, 0)}f"))
        return f"+{text}" if has_sign and value > 0 else text

    def format_effect(self, effect: float) -> str:
        return self._format_amount(effect, self._decimals) if effect else "0"

    def _count_margin_decimals(self, margin: float) -> int:
        return count_decimals(self.formatter.target_column.to_display_unit(margin), 2)

    def format_short_interval(self, effect: float, margin: float) -> str:
        return "±" + self._format_amount(margin, self._count_margin_decimals(margin), has_sign=False)

    def format_interval(self, effect: float, margin: float) -> str:
        decimals = self._count_margin_decimals(margin)
        low, high = (self._format_amount(effect + side * margin, decimals) for side in (-1, 1))
        return self.formatter.format_message("between", low=low, high=high)

    def build_start_blocks(self) -> list[Block]:
        start = self.formatter.target_column.attach_unit(self.formatter.format_exact(self._start))
        parts = {"subject": self.subject, "start": start, "overall": self.format_rate(self.base.prior[0])}
        return [Paragraph(self.formatter.format_message("start amount", **parts))]


class WholePointsScale(EffectScale):
    """Effects are the whole points of `predict_points`."""

    name = "points"

    def __init__(self, formatter: ModelFormatter) -> None:
        self._card = PointsCard(formatter.model)
        super().__init__(formatter)
        self.focus = self._card.adverse_label

    @property
    def header(self) -> str:
        return self.formatter.format_message("Points")

    @property
    def subject(self) -> str:
        return self.formatter.format_class(self.focus)

    def _format_points(self, points: int) -> str:
        return self.formatter.format_number(points, "+,d") if points else "0"

    def format_effect(self, effect: float) -> str:
        return self._format_points(self._card.to_points(effect))

    def format_unknown_effect(self, effect: MainEffect) -> str:
        return self._format_points(self._card.get_unknown_points(effect.column))

    def format_interval(self, effect: float, margin: float) -> str:
        low, high = map(self._format_points, sorted(self._card.to_points(effect + side * margin) for side in (-1, 1)))
        return self.formatter.format_message("between", low=low, high=high)

    def format_short_interval(self, effect: float, margin: float) -> str:
        return "±" + self.formatter.format_number(abs(self._card.to_points(margin)))

    def build_start_blocks(self) -> list[Block]:
        figures = {"start": self._card.start_points, **self._card.scale._asdict()}
        parts = {name: self.formatter.format_exact(float(value)) for name, value in figures.items()}
        return [Paragraph(self.formatter.format_message("start points", subject=self.subject, **parts))]

    def describe_cutoff(self, threshold: ThresholdDecision | None) -> str:
        """Return the sentence that gives the total at which the decision changes, or "" if it never does."""
        label, probability = (threshold.label, threshold.probability) if threshold else (self.focus, 0.5)
        if not 0 < probability < 1:
            return ""
        scale, odds = self._card.scale, (1 / probability - 1) ** (1 if label == self.focus else -1)
        total = scale.base_points + scale.points_to_double * math.log2(odds / scale.base_odds)
        return self.formatter.format_message("points cut-off", total=self.formatter.format_number(total, "z,.0f"))


def create_effect_scale(formatter: ModelFormatter, points: bool = False) -> EffectScale:
    if points:
        return WholePointsScale(formatter)
    base = formatter.rule_base
    if base.output_count > 1:
        return EffectScale(formatter)
    return AmountScale(formatter) if base.inference.link == "identity" else FactorScale(formatter)


def _build_table(columns: Sequence[TableColumn]) -> Table:
    headers, alignments, cells = zip(*columns, strict=True)
    return Table(headers, list(zip_longest(*cells, fillvalue="")), "".join(alignments), wraps=True)


def _measure_width(columns: Sequence[TableColumn]) -> int:
    """Return the width of a table whose headers and long text cells are wrapped."""
    return sum(
        2 + max(measure_word_width(header), min(max(map(wcswidth, cells)), MIN_TEXT_WIDTH))
        for header, _, cells in columns
    )


def _spread_cells(cells: Sequence[str], labels: Sequence[WordLabel]) -> list[str]:
    """Give each of `cells` as many table rows as its label has parts."""
    return [text for cell, label in zip(cells, labels, strict=True) for text in (cell, *[""] * (len(label.parts) - 1))]


class ScorecardLayout:
    """The blocks of one scorecard. Each method that starts with `build` gives one part of the print."""

    def __init__(self, formatter: ModelFormatter, scale: EffectScale | None = None) -> None:
        self._formatter, self._base, self._translate = formatter, formatter.rule_base, formatter.format_message
        self._scale = scale or create_effect_scale(formatter)
        self._is_multiclass = self._base.output_count > 1
        self._line_rules: dict[tuple[Condition | None, ...], list[Rule]] = {}
        for rule in self._base.rules:
            if rule.kind == "main_effect":
                self._line_rules.setdefault(rule.conditions, []).append(rule)

    def build_blocks(self) -> Iterator[Block]:
        base, translate = self._base, self._translate
        size = translate(
            "one line" if base.n_lines == 1 else "lines", count=self._formatter.format_number(base.n_lines)
        )
        yield Heading(translate("scorecard title", target=self._formatter.model.target, lines=size))
        if not base.rules:
            yield Paragraph(translate("empty scorecard", target=self._formatter.model.target))
        yield from self._scale.build_start_blocks()
        if base.rules:
            yield Paragraph(translate(f"{self._scale.name} lines", subject=self._scale.subject))
        for effect in base.main_effects:
            yield from self.build_main_effect(effect)
        if base.pair_tables:
            yield from (Heading(translate("Pair tables")), Paragraph(translate("pair key")))
        for table in base.pair_tables:
            yield from self.build_pair_table(table)
        if interactions := self.build_interactions():
            yield from (Heading(translate("Interactions")), interactions)
        if base.rules:
            sentences = [*self.describe_columns(), *[translate("wide tables")] * self._is_multiclass]
            yield from (Heading(translate("Reading")), Paragraph(" ".join(sentences)))

    def _format_interval(self, effect: float, margin: float, rules: Sequence[Rule], is_short: bool = False) -> str:
        if any(rule.fixed for rule in rules):
            return self._translate("set by hand")
        if not margin:
            return "" if self._is_multiclass else self._translate("as reference")
        if math.isnan(margin) and not self._is_multiclass:
            return self._translate("cannot be estimated" if any(rule.error for rule in rules) else "not estimated")
        return (self._scale.format_short_interval if is_short else self._scale.format_interval)(effect, margin)

    def _format_exposure(self, exposure: float | None) -> str:
        if exposure is None:
            return ""
        return self._formatter.format_number(exposure, f",.{max(count_decimals(exposure or 100, 3), 0)}f")

    def _format_rate_header(self) -> str:
        formatter = self._formatter
        subject = formatter.model.target if self._base.target else formatter.format_class(self._scale.focus)
        return (
            self._translate("observed", subject=subject)
            if len(subject) <= MAX_HEADER_LENGTH
            else self._translate("Observed")
        )

    def build_main_effect(self, effect: MainEffect) -> Iterator[Table]:
        """Yield a column's table, with its lines in reading order.

        With many classes, a table that is too wide omits the rates, then the intervals, and only then comes in parts.
        """
        effect = sort_main_effect(effect, self._base)
        translate, labels = self._translate, label_main_effect(effect, self._formatter)

        def spread_columns(columns: Sequence[TableColumn]) -> list[TableColumn]:
            return [(header, side, _spread_cells(cells, labels)) for header, side, cells in columns if any(cells)]

        parts = ["  " * bool(i) + part for label in labels for i, part in enumerate(label.parts)]
        names: TableColumn = (effect.column, "l", parts)
        cores, ranges, shares, exposures, pins = ([*spread_columns([c])] for c in self.list_line_columns(effect))
        if not self._is_multiclass:
            effects, intervals, rates, _ = zip(*self.format_line_figures(effect, 0), strict=True)
            estimates = spread_columns([(self._scale.header, "r", effects), (translate("Interval"), "r", intervals)])
            observed = spread_columns([(self._format_rate_header(), "r", rates)])
            yield _build_table([names, *cores, *estimates, *ranges, *shares, *exposures, *observed, *pins])
            return
        with_rates, with_intervals, bare = [], [], []
        for output in self.list_outputs(effect):
            name, figures = self._formatter.format_class(output), self.format_line_figures(effect, output)
            estimates = spread_columns([(name, "r", [f"{line.effect} {line.interval}".rstrip() for line in figures])])
            with_rates += [*estimates, *spread_columns([(translate("Rate"), "r", [line.rate for line in figures])])]
            with_intervals += estimates
            cells = [f"{line.effect} {line.interval}" if line.is_fixed else line.effect for line in figures]
            bare += spread_columns([(name, "r", cells)])
        columns = [names, *cores, *shares, *pins]
        for candidate in ([names, *cores, *ranges, *shares, *pins, *with_rates], [*columns, *with_intervals]):
            if _measure_width(candidate) <= MAX_LINE_WIDTH:
                yield _build_table(candidate)
                return
        for index, column in enumerate(bare):
            if index and _measure_width([*columns, column]) > MAX_LINE_WIDTH:
                yield _build_table(columns)
                columns = [(translate("continued", title=effect.column), "l", parts)]
            columns.append(column)
        yield _build_table(columns)

    def list_line_columns(self, effect: MainEffect) -> list[TableColumn]:
        """Return the cores, counted ranges, shares, exposures and pins of the lines. A column may have no text."""
        translate, labels = self._translate, label_main_effect(effect, self._formatter)
        has_ranges = any(label.counted_range not in ("", label.core or label.word) for label in labels)
        is_pinned = [any(rule.pinned for rule in self._line_rules.get((line.condition,), ())) for line in effect.lines]
        return [
            (translate("Holds fully at"), "l", [label.core for label in labels]),
            (translate("Rows counted"), "l", [label.counted_range * has_ranges for label in labels]),
            (translate("Row share"), "r", [self._formatter.format_rate(line.share) for line in effect.lines]),
            (translate("Exposure"), "r", [self._format_exposure(line.exposure) for line in effect.lines]),
            ("", "l", [translate("pinned line") * flag for flag in is_pinned]),
        ]

    def list_outputs(self, effect: MainEffect) -> list[int]:
        """Return the outputs that `effect` changes."""
        return np.flatnonzero(self._base.get_line_effects(effect).any(axis=0)).tolist()

    def format_line_figures(self, effect: MainEffect, output: int) -> list[LineFigures]:
        base, scale, reference = self._base, self._scale, self._translate("reference")
        sizes, margins = base.get_line_effects(effect)[:, output], compute_line_margins(base, effect)[:, output]
        label, figures = output if self._is_multiclass else scale.focus, []
        for index, (line, size, margin) in enumerate(zip(effect.lines, sizes, margins, strict=True)):
            rules = [rule for rule in self._line_rules.get((line.condition,), ()) if base.get_effect(rule)[0] == output]
            texts = scale.format_effect(size), self._format_interval(size, margin, rules)
            if index == effect.reference:
                texts = (reference, "") if self._is_multiclass else (texts[0], reference)
            rate = scale.format_rate(line.rates[label] if line.rates else None)
            figures.append(LineFigures(*texts, rate, any(rule.fixed for rule in rules)))
        return figures

    def build_pair_table(self, table: PairTable) -> Iterator[Block]:
        table = sort_pair_table(table, self._base)
        rows, columns = (label_conditions(axis, self._formatter) for axis in (table.rows, table.columns))
        title = self._translate("pair title", rows=table.rows[0].column, columns=table.columns[0].column)
        names = [label.defined_word for label in rows]
        cells = zip(*find_cell_rules(self._base, table), strict=True)
        body: list[TableColumn] = [
            (label.defined_word, "r", [*map(self._format_cell, rules)])
            for label, rules in zip(columns, cells, strict=True)
        ]
        for index, part in enumerate(batched(body, MAX_TABLE_COLUMNS, strict=False)):
            yield Paragraph((self._translate("continued", title=title) if index else title) + ":")
            yield _build_table([(table.rows[0].column, "l", names), *part])

    def _format_cell(self, rules: Sequence[Rule]) -> str:
        effect = sum(self._base.get_effect(rule)[1] for rule in rules)
        if not rules:
            return self._scale.format_effect(effect)
        margin = compute_rule_margin(rules[0], self._base) if len(rules) == 1 else math.nan
        return f"{self._scale.format_effect(effect)} ({self._format_interval(effect, margin, rules, is_short=True)})"

    def build_interactions(self) -> Table | None:
        """Return the table of `list_interactions`, or None if it is empty."""
        headers = self.list_interaction_headers()
        rows: list[list[str]] = []
        for clauses, figures in self.list_interactions():
            if self._is_multiclass:  # The consequents start beside the last clause.
                consequents = [[self._translate("consequent", outcome=name), *cells] for name, *cells in figures]
                figures = [*[[]] * (len(clauses) - 1), *consequents]
            rows += [[text or "", *(cells or [""] * len(headers))] for text, cells in zip_longest(clauses, figures)]
        align = "l" * (1 + self._is_multiclass) + "rrrr"
        return Table([self._translate("Rule"), *headers], rows, align, wraps=True) if rows else None

    def list_interaction_headers(self) -> list[str]:
        translate = self._translate
        headers = [self._scale.header, translate("Interval"), translate("Row share")]
        if self._is_multiclass:
            return [translate("Class"), *headers, translate("Rate")]
        return [*headers, self._format_rate_header()]

    def list_interactions(self) -> list[InteractionRow]:
        """Return the rules that are in no main effect or pair table, grouped by premise."""
        base, formatter, translate = self._base, self._formatter, self._translate
        lines = {(line.condition,) for effect in base.main_effects for line in effect.lines}
        cell_rules = {
            rule for table in base.pair_tables for row in find_cell_rules(base, table) for c in row for rule in c
        }
        premises: dict[tuple[Condition, ...], list[Rule]] = {}
        for rule in base.rules:
            if rule not in cell_rules and not (rule.kind == "main_effect" and rule.conditions in lines):
                premises.setdefault(rule.conditions, []).append(rule)
        rows = []
        for conditions, rules in premises.items():
            clauses = [*map(formatter.format_defined_clause, build_clauses(conditions, formatter))]
            clauses = clauses or [translate("always")]
            texts = [translate("next clause" if i else "first clause", clause=text) for i, text in enumerate(clauses)]
            if any(rule.pinned for rule in rules):
                texts[-1] = translate("pinned", rule=texts[-1])
            rows.append(InteractionRow(texts, [*map(self._format_rule_figures, rules)]))
        return rows

    def _format_rule_figures(self, rule: Rule) -> list[str]:
        effect = self._base.get_effect(rule)[1]
        is_complement = rule.rate is not None and not self._is_multiclass and rule.label != self._scale.focus
        return [
            *([self._formatter.format_class(rule.label)] if self._is_multiclass else []),
            self._scale.format_effect(effect),
            self._format_interval(effect, compute_rule_margin(rule, self._base), [rule]),
            "-" if rule.share is None else self._formatter.format_rate(rule.share),
            self._scale.format_rate(1 - (rule.rate or 0) if is_complement else rule.rate),
        ]

    def describe_columns(self) -> Iterator[str]:
        """Yield the sentences that define the tables' columns."""
        formatter, base, translate = self._formatter, self._base, self._translate
        yield translate("score key" if self._is_multiclass else "interval key")
        rows = formatter.format_number(base.rows)
        if base.target:
            yield translate("mean line key", rows=rows, subject=format_target_name(formatter))
        else:
            yield translate("rate line key", rows=rows)
        yield translate("observed key")

    def describe_scoring(self) -> Iterator[str]:
        """Yield the sentences with which a reader computes a row's prediction from the tables."""
        base, translate, name = self._base, self._translate, self._scale.name
        if base.rules:
            yield translate(f"{name} total")
            words = [base.get_word(condition) for condition in base.list_conditions() if condition.word]
            if any(word.rises or word.falls for word in words):
                yield translate(f"{base.curve} degrees")
                yield translate("factor degrees" if isinstance(self._scale, FactorScale) else "amount degrees")
            yield translate("no line")
        if name in ("odds", "score"):
            yield translate(f"{name} probability")

    def describe_unknown_values(self) -> Iterator[str]:
        """Yield the sentences on blanks and categories that training never saw, with each table's effect on them."""
        model = self._formatter.model
        if not model.has_neutral_unknowns:
            return
        columns = [column for column in model.columns if column.name in self._base.used_columns]
        kinds = list_unknown_kinds(columns, list_unique_conditions(self._base.rules))
        if not (names := {column.name for column, kind in zip(columns, kinds, strict=True) if any(kind)}):
            return
        yield self._translate("unknown values")
        if not self._is_multiclass and (effects := [e for e in self._base.main_effects if e.column in names]):
            listed = "; ".join(f"{effect.column} {self._scale.format_unknown_effect(effect)}" for effect in effects)
            yield self._translate("unknown effects", effects=listed)
