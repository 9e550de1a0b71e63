"""Plot each used column's membership functions over its distribution by class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fuzzy_core.dataset.binning import compute_midranks
from fuzzy_core.dataset.columns import Column
from fuzzy_core.dataset.profiling import Distribution
from fuzzy_core.export.formatter import Formatter, ModelFormatter
from fuzzy_core.fuzzy_sets.membership import Condition, compile_conditions, compute_crossover_points
from fuzzy_core.model.model import Model
from fuzzy_core.model.rule_base import RuleBase
from fuzzy_core.plots.chart import (
    CLASS_COLORS,
    GRID_COLOR,
    LABEL_LINE_HEIGHT,
    MUTED_COLOR,
    TEXT_COLOR,
    Annotation,
    Chart,
    ChartAxis,
    Coordinates,
    Line,
    Mark,
    Polygon,
    Ticks,
    create_class_bar,
    create_class_legend,
    create_rectangle,
    format_tick,
    get_class_color,
    wrap_label,
)
from fuzzy_core.rounding import compute_linear_ticks, compute_log_ticks

AXIS_TAIL_FRACTION = 0.005  # The share of rows at each end that may lie off the axis.
LOG_SCALE_MIN_SKEW = 5  # The ratio of the ranges above and below the median from which the axis is logarithmic.
HISTOGRAM_BARS = 30

WORD_TRACK_HEIGHT, CLASS_TRACK_HEIGHT, THIN_CLASS_TRACK_HEIGHT, CATEGORY_BAR_HEIGHT, TRACK_GAP = 21, 38, 17, 19, 5
MAX_CLASS_TRACKS = len(CLASS_COLORS)
MAX_PLOTTED_CATEGORIES = 12
CURVE_POINTS = 161
MISSING_X_RANGE = (1.05, 1.11)  # Missing values are drawn to the right of the others, which span [0, 1].
CHARACTERS_PER_LINE = 50  # Between a chart's margins.


_Track = tuple[str, float, Sequence[Line | Polygon]]  # Name, height in pixels, and marks with y in [0, 1].


def compute_quantiles(distribution: Distribution, shares: Coordinates) -> np.ndarray:
    """Return the quantiles of an ordered column at `shares`, to the nearest bin."""
    cumulative = np.cumsum(distribution.shares[:, :-1].sum(axis=0))
    return distribution.values[np.searchsorted(cumulative, np.asarray(shares) * cumulative[-1])]


def _is_discrete(distribution: Distribution) -> bool:
    values = distribution.values
    return len(values) <= HISTOGRAM_BARS and np.array_equal(distribution.edges, (values[1:] + values[:-1]) / 2)


@dataclass(frozen=True)
class AxisScale:
    """A mapping between a column's values and axis positions in [0, 1]."""

    column: Column
    low: float
    high: float
    is_logarithmic: bool = False
    discrete_values: tuple[float, ...] = ()  # All values of a low-cardinality column.

    @classmethod
    def from_distribution(
        cls, column: Column, distribution: Distribution | None, required_values: Sequence[float]
    ) -> AxisScale:
        """Return a scale that spans nearly all rows, and those `required_values` that are in the column's range."""
        assert column.low is not None and column.high is not None
        low, high, is_log = column.low, column.high, False
        if distribution and len(distribution.values) > 1:
            if _is_discrete(distribution):
                low, high = distribution.values[[0, -1]]
                margin = max(np.diff(distribution.values).min() / 2, (high - low) / 50)
                return cls(column, low - margin, high + margin, discrete_values=tuple(distribution.values))
            bottom, median, top = compute_quantiles(distribution, [AXIS_TAIL_FRACTION, 0.5, 1 - AXIS_TAIL_FRACTION])
            first, last = min([bottom, *required_values]), max([top, *required_values])
            margin = 0.08 * (last - first) or high - low
            is_skewed = top - median > LOG_SCALE_MIN_SKEW * (median - bottom) > 0
            is_log = column.kind == "number" and low > 0 and is_skewed
            low, high = max(first * 0.7 if is_log else first - margin, low), min(last + margin, high)
        return cls(column, low, high, is_log) if high > low else cls(column, low - 1, high + 1)

    def to_positions(self, values: Coordinates) -> np.ndarray:
        if self.is_logarithmic:
            return np.log(np.maximum(values, self.column.low or 0) / self.low) / np.log(self.high / self.low)
        return (np.asarray(values) - self.low) / (self.high - self.low)

    def to_values(self, positions: np.ndarray) -> np.ndarray:
        if self.is_logarithmic:
            return self.low * (self.high / self.low) ** positions
        return self.low + positions * (self.high - self.low)

    def compute_ticks(self, formatter: Formatter, capacity: float) -> Ticks:
        """Return as many ticks as fit without overlap on an axis that is `capacity` characters wide."""
        if self.column.kind == "date":
            values, texts = self._compute_date_ticks()
        else:
            compute = compute_log_ticks if self.is_logarithmic else partial(compute_linear_ticks, max_ticks=7)
            is_few = 0 < len(self.discrete_values) <= 7
            is_even = is_few and np.diff(self.to_positions(self.discrete_values)).min() > 0.1
            values = np.array(self.discrete_values) if is_even else compute(self.low, self.high)
            texts = [self._format_tick(value, formatter) for value in values]
        positions = self.to_positions(values)
        width = max(map(len, texts), default=0) + 1
        step = next(
            (n for n in range(1, len(texts)) if np.diff(positions[::n]).min() * capacity >= width), len(texts) - 1
        )
        return list(zip(positions, texts, strict=True))[:: max(step, 1)]

    def _format_tick(self, value: float, formatter: Formatter) -> str:
        if self.column.kind == "time":
            return self.column.format_value(value)
        return self.column.attach_unit(formatter.localize_number(format_tick(self.column.to_display_unit(value))))

    def _compute_date_ticks(self) -> tuple[np.ndarray, list[str]]:
        """Return ticks and labels in the longest calendar unit of which the axis spans at least two."""
        ends = (np.array([self.low, self.high]) * 86_400).astype("datetime64[s]")
        for unit in "YMDhms":
            first, last = ends.astype(f"datetime64[{unit}]").astype(int)
            if last - first >= 2:
                break
        timestamps = compute_linear_ticks(first + 0.5, last + 0.6, min_step=1).astype(int).astype(f"datetime64[{unit}]")
        days = timestamps.astype("datetime64[s]").astype(float) / 86_400
        return days, list(map(self.column.format_value, days) if unit in "hms" else map(str, timestamps))

    def compute_histogram_outline(
        self, distribution: Distribution, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (x, y) vertices of a histogram of `weights`, which has one entry per bin of `distribution`."""
        if self.discrete_values:
            centers = self.to_positions(self.discrete_values)
            half_width = np.clip(0.4 * np.diff(centers).min(), 0.005, 0.04)
            lefts, rights = centers - half_width, centers + half_width
        else:
            bar_edges = np.linspace(0, 1, HISTOGRAM_BARS + 1)
            edges = self.to_positions(np.array([self.column.low, *distribution.edges, self.column.high], float))
            weights = np.diff(np.interp(bar_edges, edges, np.cumsum([0, *weights])))
            lefts, rights = bar_edges[:-1], bar_edges[1:]
        return np.column_stack([lefts, lefts, rights, rights]).ravel(), np.outer(weights, [0, 1, 1, 0]).ravel()


def sort_columns_by_usage(model: Model) -> list[Column]:
    """Return the used columns, by descending number of training cases in the rules that use them."""
    case_counts = dict.fromkeys(model.used_columns, 0)
    for rule in model.predictor.rules if isinstance(model.predictor, RuleBase) else ():
        for condition in rule.conditions:
            case_counts[condition.column] += rule.cases
    return sorted(model.scorer.columns, key=lambda column: -case_counts[column.name])


def build_column_charts(
    model: Model, columns: Sequence[Column], distributions: Mapping[str, Distribution]
) -> list[Chart]:
    """Return a chart per column. Without `distributions`, as for a loaded model, only the words are drawn."""
    base, formatter = model.predictor, ModelFormatter(model)
    used = _list_plotted_conditions(base) if isinstance(base, RuleBase) else []
    charts = []
    for column in columns:
        conditions = [condition for condition in used if condition.column == column.name]
        conditions = [c for c in conditions if not (c.word and formatter.rule_base.get_word(c).codes)]
        distribution, labels = distributions.get(column.name), formatter.class_names
        if distribution and formatter.target:
            distribution, labels = _merge_into_terciles(distribution, formatter)
        plot = _ColumnPlot(formatter, column, conditions, distribution, labels)
        if column.is_numeric and (conditions or plot.distribution):
            charts.append(plot.build_numeric_chart())
        elif plot.distribution:
            charts.append(plot.build_category_chart(plot.distribution.shares))
    return charts


def _list_plotted_conditions(base: RuleBase) -> list[Condition]:
    """Return the conditions of `base`, without those that only extend a word of a main effect to one side."""
    lines = {line.condition for effect in base.main_effects for line in effect.lines}
    return [c for c in base.list_conditions() if c in lines or Condition(c.column, "is", c.word) not in lines]


def _merge_into_terciles(distribution: Distribution, formatter: ModelFormatter) -> tuple[Distribution, list[str]]:
    """Merge a regression target's strata into terciles, and return the new distribution with the terciles' names."""
    terciles = (3 * compute_midranks(distribution.all_shares.sum(axis=1))).astype(int)
    terciles[0], terciles[-1] = 0, 2  # The midrank of a zero-inflated target's first stratum can exceed 1/3.
    present = np.unique(terciles)
    shares = (terciles == present[:, None]) @ distribution.shares
    names = [("lower rows", "middle rows", "higher rows")[tercile] for tercile in present]
    labels = [formatter.format_message(name, target=formatter.model.target) for name in names]
    return distribution._replace(shares=shares, code_shares=None), labels


@dataclass(frozen=True)
class _ColumnPlot:
    formatter: ModelFormatter
    column: Column
    conditions: list[Condition]
    distribution: Distribution | None
    class_names: list[str]  # Of the distribution's classes.

    def build_numeric_chart(self) -> Chart:
        """Plot one track per word and then one per class. The y coordinates are pixels from the top."""
        points = {point for condition in self.conditions for point in self._compute_crossover_points(condition)}
        crossovers = sorted(filter(np.isfinite, points))
        scale = AxisScale.from_distribution(self.column, self.distribution, crossovers)
        end = MISSING_X_RANGE[1] if self.column.blanks else 1
        marks: list[Mark] = []
        y_ticks, bottom = [], 0.0
        for name, height, track in (*self._build_word_tracks(scale), *self._build_class_tracks(scale)):
            name = wrap_label(name)
            bottom += height + LABEL_LINE_HEIGHT * name.count("\n")
            y_ticks.append((bottom - (height + LABEL_LINE_HEIGHT * name.count("\n") - TRACK_GAP) / 2, name))
            marks.append(Line([0, end], [bottom, bottom], GRID_COLOR, 1))
            marks += [mark._replace(y=bottom - (height - TRACK_GAP) * np.asarray(mark.y)) for mark in track]
        if self.distribution:
            extra_lines = sum(name.count("\n") for _, name in y_ticks[: len(self.conditions)])
            top = WORD_TRACK_HEIGHT * len(self.conditions) + LABEL_LINE_HEIGHT * extra_lines
            positions = scale.to_positions(crossovers)
            marks += [Line([x, x], [top, bottom], MUTED_COLOR, 0.75, dashed=True) for x in positions if 0 < x < 1]
        capacity = (CHARACTERS_PER_LINE - max(len(line) for _, name in y_ticks for line in name.split("\n"))) / end
        x_ticks = list(scale.compute_ticks(self.formatter, capacity))
        if self.column.blanks:
            x_ticks = [(x, text) for x, text in x_ticks if x + len(text) / 2 / capacity < 0.99]
            x_ticks.append((sum(MISSING_X_RANGE) / 2, self.formatter.format_message("blank")))
        marks += [Line([x, x], [bottom, bottom + 3], MUTED_COLOR, 0.75) for x, _ in x_ticks]
        label = self.formatter.format_message("logarithmic") if scale.is_logarithmic else ""
        x, y = ChartAxis(-0.02, end + 0.02, x_ticks, label), ChartAxis(bottom + 3, 0, y_ticks)
        return Chart(self.column.name, x, y, marks, bottom + 3)

    def _compute_crossover_points(self, condition: Condition) -> tuple[float, float]:
        base = self.formatter.rule_base
        corners = compile_conditions([condition], [self.column], base.words, base.curve).corners[0]
        return compute_crossover_points(corners.tolist(), base.curve) if condition.word else (np.inf, np.inf)

    def _compute_degrees(self, condition: Condition, values: np.ndarray) -> np.ndarray:
        base = self.formatter.rule_base
        return compile_conditions([condition], [self.column], base.words, base.curve).compute_degrees(values[None])[0]

    def _build_word_tracks(self, scale: AxisScale) -> Iterator[_Track]:
        x = np.linspace(0, 1, CURVE_POINTS)
        for condition in sorted(self.conditions, key=self._compute_crossover_points):
            degrees = self._compute_degrees(condition, scale.to_values(x))
            track: list[Line | Polygon] = [create_rectangle(*MISSING_X_RANGE, 0, 1, TEXT_COLOR, 0.45)]
            if condition.relation != "is missing":
                track = [Polygon([0, *x, 1], [0, *degrees, 0], TEXT_COLOR, 0.16), Line(x, degrees, TEXT_COLOR, 1.25)]
            yield self.formatter.format_term(condition), WORD_TRACK_HEIGHT, track

    def _build_class_tracks(self, scale: AxisScale) -> Iterator[_Track]:
        """Yield a histogram per class. Each is scaled to fill its track, so that rare classes are visible."""
        if not self.distribution:
            return
        shares = self.distribution.shares
        for label in np.sort(np.argsort(-shares.sum(axis=1), kind="stable")[:MAX_CLASS_TRACKS]):
            x, heights = scale.compute_histogram_outline(self.distribution, shares[label, :-1])
            peak, color = max(heights.max(), shares[label, -1]) or 1, get_class_color(label)
            track = [Polygon(x, heights / peak, color, 0.85)]
            if shares[label, -1]:
                track.append(create_rectangle(*MISSING_X_RANGE, 0, shares[label, -1] / peak, color, 0.85))
            yield self.class_names[label], CLASS_TRACK_HEIGHT if len(shares) <= 4 else THIN_CLASS_TRACK_HEIGHT, track

    def build_category_chart(self, shares: np.ndarray) -> Chart:
        """Plot each category's class distribution. If not all fit, the categories that rules use take priority."""
        codes, totals = np.append(np.arange(self.column.other_code + 1.0), np.nan), shares.sum(axis=0)
        is_used = np.zeros(len(codes), bool)
        for condition in self.conditions:
            if condition.relation != "is present":
                relation = "is" if condition.relation == "is not" else condition.relation
                is_used |= self._compute_degrees(Condition(condition.column, relation, condition.word), codes) > 0
        ranked = [code for code in np.lexsort((-totals, ~is_used)) if totals[code]]
        levels = {self.column.get_category_code(level): rank for rank, level in enumerate(self.column.levels)}
        plotted = sorted(ranked[:MAX_PLOTTED_CATEGORIES], key=lambda code: levels.get(code, len(levels) + code))
        names = [wrap_label(self.formatter.format_value(self.column.name, codes[code]), 18) for code in plotted]
        bars = [("▸ " * int(is_used[code]) + name, shares[:, code]) for code, name in zip(plotted, names, strict=True)]
        if rest := ranked[MAX_PLOTTED_CATEGORIES:]:
            bars.append((self.formatter.format_message("more", count=len(rest)), shares[:, rest].sum(axis=1)))
        marks: list[Mark] = []
        for row, (_, bar) in enumerate(bars):
            share = self.formatter.format_message("of rows", share=self.formatter.format_percent(min(bar.sum(), 1)))
            marks += [*create_class_bar(bar, 0, 1, row, 0.74), Annotation(1.04, row, share, MUTED_COLOR)]
        x = ChartAxis(0, 1.55, [(0, "0%"), (0.5, "50%"), (1, "100%")])
        y = ChartAxis(len(bars) - 0.5, -0.5, [(row, name) for row, (name, _) in enumerate(bars)])
        title, legend = self.column.name, create_class_legend(self.class_names)
        row_height = CATEGORY_BAR_HEIGHT + LABEL_LINE_HEIGHT * max((name.count("\n") for name in names), default=0)
        return Chart(title, x, y, marks, row_height * len(bars), legend=legend)
