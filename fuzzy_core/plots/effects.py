"""Plot a scorecard: each main effect as a curve or as bars, and each pair table as a heat map."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fuzzy_core.dataset.profiling import Distribution
from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.markup import MULTIPLICATION_SIGN
from fuzzy_core.export.scorecard import (
    WordLabel,
    compute_line_margins,
    find_cell_rules,
    label_conditions,
    sort_main_effect,
    sort_pair_table,
)
from fuzzy_core.export.scorecard_blocks import EffectScale, FactorScale, create_effect_scale
from fuzzy_core.fuzzy_sets.membership import Condition, Word, compile_conditions
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import MainEffect, PairTable
from fuzzy_core.plots.chart import (
    ACCENT_COLOR,
    CHART_WIDTH,
    LABEL_LINE_HEIGHT,
    MUTED_COLOR,
    TEXT_COLOR,
    Annotation,
    Chart,
    ChartAxis,
    Line,
    Mark,
    Polygon,
    Scatter,
    create_class_legend,
    create_rectangle,
    format_tick,
    get_class_color,
    wrap_label,
)
from fuzzy_core.plots.features import CHARACTERS_PER_LINE, CURVE_POINTS, AxisScale
from fuzzy_core.rounding import compute_linear_ticks, compute_log_ticks

CURVE_HEIGHT, CLASS_BAR_HEIGHT, CELL_WIDTH = 130, 7, 68  # In pixels.
HISTOGRAM_FRACTION = 0.25  # Of the range of the effects.
SHARE_COLOR, RAISING_COLOR, LOWERING_COLOR = "#cbd2d9", "#d55e00", "#0072b2"
MAX_CELL_OPACITY = 0.55  # Dark text stays legible on it.
LABEL_WIDTH, MAX_LABEL_LINES = 20, 3
MAX_LOG_FACTOR = 30.0


class EffectPlot(NamedTuple):
    """A main effect's chart. Without `scale` it has bars, and `positions` are on the y axis."""

    chart: Chart
    scale: AxisScale | None
    positions: list[float | None]  # By line. None for a word on the curve.


def build_effect_charts(
    model: Model, columns: str | Sequence[str] | None, distributions: Mapping[str, Distribution]
) -> list[Chart]:
    """Return the charts of the main effects of `columns`, and of the pair tables that have one of them."""
    formatter = ModelFormatter(model)
    if not formatter.is_scorecard:
        raise InputError(f"This {model.learner} model is a list of rules, not a scorecard. Use plot_words.")
    base = formatter.rule_base
    effects = {effect.column: sort_main_effect(effect, base) for effect in base.main_effects}
    pairs = [
        (sort_pair_table(table, base), (table.rows[0].column, table.columns[0].column)) for table in base.pair_tables
    ]
    known = list(dict.fromkeys([*effects, *(name for _, pair in pairs for name in pair)]))
    names = [columns] if isinstance(columns, str) else list(known if columns is None else columns)
    for name in names:
        if name not in known:
            raise InputError(f"No main effect or pair table has a column {name!r}.{format_suggestion(name, known)}")
    plots = [build_effect_plot(effects[name], formatter, distributions.get(name)) for name in names if name in effects]
    heat_maps = [build_pair_chart(table, formatter) for table, pair in pairs if set(pair) & set(names)]
    return [*(plot.chart for plot in plots), *heat_maps]


def build_effect_plot(effect: MainEffect, formatter: ModelFormatter, distribution: Distribution | None) -> EffectPlot:
    plotter = _EffectPlotter(effect, formatter)
    return plotter.build_curve(distribution) if plotter.curve_lines else plotter.build_bars()


def get_effect_sign(scale: EffectScale) -> int:
    """Return -1 if `scale` prints the odds of the first class, which a positive raw effect lowers, and otherwise 1."""
    return -1 if scale.name == "odds" and not scale.focus else 1


def compute_cell_effects(table: PairTable, formatter: ModelFormatter) -> np.ndarray:
    """Return the raw effects by [row, column]."""
    base = formatter.rule_base
    cells = find_cell_rules(base, table)
    return np.array([[sum(base.get_effect(rule)[1] for rule in cell) for cell in row] for row in cells], float)


def compute_cell_colors(table: PairTable, formatter: ModelFormatter) -> list[list[tuple[str, float]]]:
    """Return (color, opacity) by [row][column]. All of a model's pair tables share one color scale."""
    base = formatter.rule_base
    limit = max((abs(rule.weight) for rule in base.rules if rule.kind == "pair_table"), default=0) or 1
    sizes = get_effect_sign(create_effect_scale(formatter)) * compute_cell_effects(table, formatter) / limit
    return [[*map(get_effect_color, row)] for row in sizes.tolist()]


def get_effect_color(size: float) -> tuple[str, float]:
    """Return the (color, opacity) of an effect that is scaled to [-1, 1]."""
    return RAISING_COLOR if size > 0 else LOWERING_COLOR, MAX_CELL_OPACITY * min(abs(size), 1)


def build_pair_chart(table: PairTable, formatter: ModelFormatter) -> Chart:
    scale, effects = create_effect_scale(formatter), compute_cell_effects(table, formatter)
    marks: list[Mark] = []
    for row, colors in enumerate(compute_cell_colors(table, formatter)):
        for column, color in enumerate(colors):
            box = column - 0.48, column + 0.48, row - 0.47, row + 0.47
            marks += [create_rectangle(*box, SHARE_COLOR, 0.2), create_rectangle(*box, *color)]
            marks.append(Annotation(column, row, scale.format_effect(effects[row, column]), align="center"))
    rows = _format_labels(table.rows, formatter, LABEL_WIDTH, is_defined=True)
    columns = _format_labels(table.columns, formatter, 11, is_defined=True)
    names = {"rows": table.rows[0].column, "columns": table.columns[0].column}
    return Chart(
        formatter.format_message("pair title", **names),
        ChartAxis(-0.5, len(columns) - 0.5, list(enumerate(columns))),
        ChartAxis(len(rows) - 0.5, -0.5, list(enumerate(rows))),
        marks,
        len(rows) * (LABEL_LINE_HEIGHT * max(map(_count_lines, rows)) + 12),
        max(CHART_WIDTH, 150 + CELL_WIDTH * len(columns)),
    )


def _count_lines(text: str) -> int:
    return text.count("\n") + 1


def _format_labels(
    conditions: Sequence[Condition | None], formatter: ModelFormatter, width: int, is_defined: bool = False
) -> list[str]:
    """Wrap each label to `width`. A long set of categories names its first members and counts the rest."""

    def format_label(condition: Condition | None, label: WordLabel) -> str:
        text = wrap_label(label.defined_word if is_defined else label.word, width)
        if not (condition and condition.word and condition.relation == "is") or _count_lines(text) <= MAX_LABEL_LINES:
            return text
        word = formatter.rule_base.get_word(condition)
        if word.others:
            return wrap_label(formatter.format_message("any other value"), width)
        names = [formatter.format_word(condition.column, category) for category in word.categories]
        for count in range(min(len(names) - 1, 6), 0, -1):
            remainder = formatter.format_message("more", count=len(names) - count)
            text = wrap_label(f"{', '.join(names[:count])} + {remainder}", width)
            if _count_lines(text) <= MAX_LABEL_LINES:
                break
        return text

    return list(map(format_label, conditions, label_conditions(conditions, formatter), strict=True))


class _EffectPlotter:
    def __init__(self, effect: MainEffect, formatter: ModelFormatter) -> None:
        self._effect, self._formatter, self._scale = effect, formatter, create_effect_scale(formatter)
        self._column, base = formatter.columns[effect.column], formatter.rule_base
        sizes = get_effect_sign(self._scale) * base.get_line_effects(effect)
        outputs = np.flatnonzero(sizes.any(axis=0)).tolist() or [0]
        self._sizes, self._margins = sizes[:, outputs], compute_line_margins(base, effect)[:, outputs]
        self._colors, self._legend = [ACCENT_COLOR], []
        if base.output_count > 1:
            self._colors = [get_class_color(output) for output in outputs]
            legend = create_class_legend(formatter.class_names)
            self._legend = [legend[output] for output in outputs if legend]
        self._conditions = [line.condition for line in effect.lines]
        self._words = [base.get_effective_word(c) if c and c.word else Word("") for c in self._conditions]
        is_binary = self._column.whole and (self._column.low, self._column.high) == (0, 1)
        self.curve_lines = [i for i, word in enumerate(self._words) if (word.rises or word.falls) and not is_binary]

    def _create_effect_axis(self, max_ticks: int) -> ChartAxis:
        margins = np.nan_to_num(self._margins)
        low, high = min((self._sizes - margins).min(), 0), max((self._sizes + margins).max(), 0)
        padding = 0.06 * (high - low) or 1
        low, high, formatter = low - padding, high + padding, self._formatter
        if isinstance(self._scale, FactorScale):
            first, last = np.exp(np.clip([low, high], -MAX_LOG_FACTOR, MAX_LOG_FACTOR))
            factors = compute_log_ticks(first, last) if last > 4 * first else compute_linear_ticks(first, last, 5)
            ticks = [(0.0, "1")]
            for factor in sorted(factors[factors > 0], key=lambda factor: abs(math.log(factor))):
                if all(abs(math.log(factor) - value) >= (high - low) / (max_ticks + 1) for value, _ in ticks):
                    text = formatter.localize_number(format_tick(factor))
                    ticks.append((math.log(factor), f"{MULTIPLICATION_SIGN}{text}"))
        else:
            ticks = [(value, self._format_amount(value)) for value in compute_linear_ticks(low, high, max_ticks)]
        return ChartAxis(low, high, sorted(ticks), self._scale.header, grid=True)

    def _format_amount(self, value: float) -> str:
        formatter, sign = self._formatter, "+" * int(value > 0)
        if not formatter.target:
            return sign + formatter.localize_number(format_tick(value))
        column = formatter.target_column
        return sign + column.attach_unit(formatter.localize_number(format_tick(column.to_display_unit(value))))

    def build_bars(self) -> EffectPlot:
        """Plot a row of bars for each line, with its share of the rows at the right."""
        labels = _format_labels(self._conditions, self._formatter, LABEL_WIDTH)
        x = self._create_effect_axis(max_ticks=3 if isinstance(self._scale, FactorScale) else 5)
        span, output_count = x.end - x.start, len(self._colors)
        heights = np.array(
            [max(LABEL_LINE_HEIGHT * _count_lines(label), CLASS_BAR_HEIGHT * output_count) + 9 for label in labels]
        )
        centers, thickness = np.cumsum(heights) - heights / 2, 12 if output_count == 1 else CLASS_BAR_HEIGHT
        marks: list[Mark] = [Line([0, 0], [0, heights.sum()], MUTED_COLOR, 1)]
        for index, (line, center) in enumerate(zip(self._effect.lines, centers, strict=True)):
            for output, color in enumerate(self._colors):
                y = center + thickness * (output - (output_count - 1) / 2)
                size, margin = self._sizes[index, output], self._margins[index, output]
                marks.append(create_rectangle(0, size, y - thickness / 2, y + thickness / 2, color, 0.7))
                if margin > 0:
                    marks.append(create_rectangle(size - margin, size + margin, y - 0.6, y + 0.6, TEXT_COLOR))
            left = x.end + 0.08 * span
            marks.append(create_rectangle(left, left + 0.3 * span * line.share, center + 5, center + 9, SHARE_COLOR))
            marks.append(Annotation(left, center - 2, self._formatter.format_rate(line.share)))
        y_axis = ChartAxis(heights.sum(), 0, list(zip(centers, labels, strict=True)))
        x = x._replace(end=x.end + 0.38 * span)
        chart = Chart(self._effect.column, x, y_axis, marks, heights.sum(), legend=self._legend)
        return EffectPlot(chart, None, centers.tolist())

    def build_curve(self, distribution: Distribution | None) -> EffectPlot:
        """Plot the curve on x in [0, 1], and the lines for missing values and special codes to the right of it."""
        slopes = [slope for word in self._words for slope in (word.rises, word.falls) if slope]
        knots = sorted({knot for slope in slopes for knot in slope})
        scale = AxisScale.from_distribution(self._column, distribution, knots)
        if not distribution and 0 < (span := knots[-1] - knots[0]) < (scale.high - scale.low) / 4:
            # Without a distribution the scale has the column's whole range, whose outliers would squeeze the curve.
            scale = AxisScale(self._column, max(scale.low, knots[0] - span / 4), min(scale.high, knots[-1] + span / 4))
            scale = scale if scale.low < scale.high else AxisScale(self._column, knots[0], knots[-1])
        y = self._create_effect_axis(max_ticks=5)
        labels = _format_labels(self._conditions, self._formatter, 10)
        others = [index for index in range(len(labels)) if index not in self.curve_lines]
        capacity = CHARACTERS_PER_LINE - 3 - max(len(text) for _, text in y.ticks)
        widths = np.array([max(map(len, labels[index].split("\n"))) + 1.5 for index in others])
        is_crowded = bool(widths.sum() > capacity / 2)
        widths = np.full(len(others), capacity / 2 / len(others)) if is_crowded else widths
        capacity -= widths.sum()
        positions = dict(zip(others, (1 + (np.cumsum(widths) - widths / 2 + 0.5) / capacity).tolist(), strict=True))
        end = 1 + (widths.sum() + 0.5) / capacity
        ticks = scale.compute_ticks(self._formatter, capacity)
        ticks = [(x, text) for x, text in ticks if not others or x + len(text) / 2 / capacity < 1.01]
        ticks += [(x, labels[index]) for index, x in positions.items()]
        marks: list[Mark] = [Line([0, end], [0, 0], MUTED_COLOR, 1)]
        if distribution:
            bottom = y.start - HISTOGRAM_FRACTION * (y.end - y.start)
            marks += self._build_histogram(scale, distribution, positions, bottom, y.start)
            y = y._replace(start=bottom)
        marks += self._build_curve_marks(scale, knots)
        for index, position in positions.items():
            for output, color in enumerate(self._colors):
                x = position + 0.012 * (output - (len(self._colors) - 1) / 2)
                size, margin = self._sizes[index, output], np.nan_to_num(self._margins[index, output])
                marks += [Line([x, x], [size - margin, size + margin], color, 1.25), Scatter([x], [size], color)]
        label = self._formatter.format_message("logarithmic") if scale.is_logarithmic else ""
        x_axis = ChartAxis(-0.02, end, ticks, label, rotate_labels=is_crowded)
        chart = Chart(self._effect.column, x_axis, y, marks, CURVE_HEIGHT + 15 * len(self._legend), legend=self._legend)
        return EffectPlot(chart, scale, [positions.get(index) for index in range(len(labels))])

    def _build_curve_marks(self, scale: AxisScale, knots: Sequence[float]) -> list[Mark]:
        """The band interpolates the words' margins, which bounds the margin between two words from above."""
        base, lines = self._formatter.rule_base, self.curve_lines
        knots = [knot for knot in knots if scale.low <= knot <= scale.high]
        is_linear = base.curve == "linear" and not scale.is_logarithmic
        grid = scale.to_values(np.linspace(0, 1, 2 if is_linear else CURVE_POINTS))
        # Values next to each knot keep a crisp step vertical.
        values = np.unique([*grid, *knots, *np.nextafter(knots, -np.inf), *np.nextafter(knots, np.inf)])
        values = values[~np.isin(values, self._column.codes)]
        conditions = [condition for index in lines if (condition := self._conditions[index])]
        degrees = compile_conditions(conditions, [self._column], base.words, base.curve).compute_degrees(values[None]).T
        x, sizes = scale.to_positions(values), degrees @ self._sizes[lines]
        margins = degrees @ np.nan_to_num(self._margins[lines])
        is_unbounded = degrees @ np.isnan(self._margins[lines]) > 1e-9
        margins[is_unbounded] = 0
        at_knots = np.isin(values, knots)
        marks: list[Mark] = []
        for color, size, margin, is_dashed in zip(self._colors, sizes.T, margins.T, is_unbounded.T, strict=True):
            band = [*(size - margin), *(size + margin)[::-1]]
            marks += [Polygon([*x, *x[::-1]], band, color, 0.18), Line(x, size, color, dashed=bool(is_dashed.any()))]
            marks.append(Scatter(x[at_knots], size[at_knots], color, 2.5))
        return marks

    def _build_histogram(
        self, scale: AxisScale, distribution: Distribution, positions: Mapping[int, float], bottom: float, top: float
    ) -> list[Mark]:
        x, heights = scale.compute_histogram_outline(distribution, distribution.shares[:, :-1].sum(axis=0))
        shares = {position: self._effect.lines[index].share for index, position in positions.items()}
        factor = (top - bottom) / (max([heights.max(), *shares.values()]) or 1)
        bars = [
            create_rectangle(p - 0.02, p + 0.02, bottom, bottom + factor * s, SHARE_COLOR) for p, s in shares.items()
        ]
        return [Polygon(x, bottom + factor * heights, SHARE_COLOR), *bars]
