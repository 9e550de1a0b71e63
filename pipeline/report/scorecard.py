"""Build the report's scorecard section from the printed tables: add points, charts and cell colors."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, batched
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fuzzy_core.dataset.profiling import Distribution
from fuzzy_core.export.formatter import ModelFormatter, TableFormatter
from fuzzy_core.export.markup import Block, Table
from fuzzy_core.export.scorecard import label_main_effect, sort_main_effect, sort_pair_table
from fuzzy_core.export.scorecard_blocks import InteractionRow, LineFigures, ScorecardLayout, create_effect_scale
from fuzzy_core.fuzzy_sets.membership import compile_conditions
from fuzzy_core.model.points import has_points
from fuzzy_core.model.rule_base import MAX_TABLE_COLUMNS, MainEffect, PairTable
from fuzzy_core.plots.chart import Chart
from fuzzy_core.plots.effects import (
    EffectPlot,
    build_effect_plot,
    compute_cell_colors,
    compute_cell_effects,
    get_effect_color,
)
from pipeline.report.what_if import condition_to_dict

MAX_TABLE_CLASSES = 7  # As many as fit beside a chart on a laptop.


class ClassCell(NamedTuple):
    figures: LineFigures
    color: str  # CSS.


class ClassRow(NamedTuple):
    word: str
    core: str
    counted_range: str
    share: str
    pin: str
    cells: list[ClassCell]


class ClassTable(NamedTuple):
    """A main effect on several classes, with a row for each line and a column for each class."""

    labels: Sequence[int]
    rows: list[ClassRow]


class EffectCard(NamedTuple):
    column: str
    chart: Chart
    tables: Sequence[Table | ClassTable]  # One row for each line. With very many classes, each table has some of them.
    marker_data: str  # JSON with which the form marks its case on the chart and in the tables.


class HeatMapCell(NamedTuple):
    text: str
    points: str
    color: str  # CSS.


class HeatMap(NamedTuple):
    title: str
    header: Sequence[str]
    rows: list[tuple[str, Sequence[HeatMapCell]]]


def _to_css_color(color: str, opacity: float) -> str:
    return f"{color}{round(255 * opacity):02x}"


def _merge_continued_rows(table: Table, row_counts: Sequence[int]) -> Table:
    """Join each run of `row_counts` rows, into which the print breaks a long set of categories."""
    runs = (table.rows[end - count : end] for count, end in zip(row_counts, accumulate(row_counts), strict=True))
    rows = [[" ".join(filter(None, cells)) for cells in zip(*run, strict=True)] for run in runs]
    return Table(table.header, rows, table.align)


def _insert_column(table: Table, index: int, header: str, cells: Sequence[str]) -> Table:
    rows = [[*row[:index], cell, *row[index:]] for row, cell in zip(table.rows, cells, strict=True)]
    align = f"{table.align[:index]}r{table.align[index:]}"
    return Table([*table.header[:index], header, *table.header[index:]], rows, align)


class ScorecardSection:
    """The parts of page/scorecard.html. With two classes, whole points stand beside each effect."""

    def __init__(self, formatter: ModelFormatter, distributions: Mapping[str, Distribution]) -> None:
        formatter = TableFormatter(formatter.model, formatter.language)
        self._formatter, self._base, self._distributions = formatter, formatter.rule_base, distributions
        self._scale, self._layout = create_effect_scale(formatter), ScorecardLayout(formatter)
        self._points = create_effect_scale(formatter, points=True) if has_points(formatter.model) else None

    def build_start_blocks(self) -> list[Block]:
        return [*self._scale.build_start_blocks(), *(self._points.build_start_blocks() if self._points else [])]

    def describe_tables(self) -> str:
        return self._formatter.format_message(f"{self._scale.name} lines", subject=self._scale.subject)

    def describe_columns(self) -> str:
        return " ".join(self._layout.describe_columns())

    def describe_scoring(self) -> str:
        """Return what `describe_inference` omits: how points add up, and the effect of unknown values."""
        sentences = [self._formatter.format_message("points total")] if self._points else []
        return " ".join([*sentences, *self._layout.describe_unknown_values()])

    def build_effect_cards(self) -> list[EffectCard]:
        return [self._build_effect_card(effect) for effect in self._base.main_effects]

    def _build_effect_card(self, effect: MainEffect) -> EffectCard:
        """The table, the points, the chart and the marker must all have the lines in the same order."""
        effect = sort_main_effect(effect, self._base)
        tables = self._build_class_tables(effect) if self._base.output_count > 1 else [self._build_line_table(effect)]
        plot = build_effect_plot(effect, self._formatter, self._distributions.get(effect.column))
        plot = plot._replace(chart=plot.chart._replace(show_title=False))
        return EffectCard(effect.column, plot.chart, tables, self._serialize_marker_data(effect, plot))

    def _build_line_table(self, effect: MainEffect) -> Table:
        row_counts = [len(label.parts) for label in label_main_effect(effect, self._formatter)]
        table = _merge_continued_rows(next(self._layout.build_main_effect(effect)), row_counts)
        if not self._points:
            return table
        points = [*map(self._points.format_effect, self._base.get_line_effects(effect)[:, 0])]
        return _insert_column(table, table.align.index("r"), self._points.header, points)

    def _build_class_tables(self, effect: MainEffect) -> list[ClassTable]:
        outputs, sizes = self._layout.list_outputs(effect), self._base.get_line_effects(effect)
        figures = {output: self._layout.format_line_figures(effect, output) for output in outputs}
        cores, ranges, shares, _, pins = (cells for _, _, cells in self._layout.list_line_columns(effect))
        words = [label.word for label in label_main_effect(effect, self._formatter)]
        sizes, tables = sizes / (np.abs(sizes).max() or 1), []
        for part in np.array_split(outputs, max(math.ceil(len(outputs) / MAX_TABLE_CLASSES), 1)):
            cells = [
                [ClassCell(figures[output][line], _to_css_color(*get_effect_color(size[output]))) for output in part]
                for line, size in enumerate(sizes)
            ]
            tables.append(
                ClassTable(part.tolist(), [*map(ClassRow, words, cores, ranges, shares, pins, cells, strict=True)])
            )
        return tables

    def _serialize_marker_data(self, effect: MainEffect, plot: EffectPlot) -> str:
        """Positions are fractions of the SVG's width for a curve, and of its height for bars."""
        from fuzzy_core.plots.figure import estimate_layout  # Commands that write no page must not import matplotlib.

        columns, chart, layout = self._formatter.model.scorer.columns, plot.chart, estimate_layout(plot.chart)
        if effect.column not in self._base.used_columns:
            return "null"

        def to_fraction(position: float) -> float:
            if not plot.scale:
                return float(layout.top + position) / float(layout.height)
            share = (position - chart.x.start) / (chart.x.end - chart.x.start)
            return float(layout.left + share * (chart.width - layout.left - layout.right)) / chart.width

        conditions = [line.condition for line in effect.lines if line.condition]
        arrays = compile_conditions(conditions, columns, self._base.words, self._base.curve)
        data: dict[str, Any] = {
            "column": int(arrays.column_indices[0]),
            "conditions": [condition_to_dict(arrays, index) for index in range(len(conditions))],
            "positions": [None if position is None else to_fraction(position) for position in plot.positions],
        }
        if plot.scale:
            data["axis"] = {
                "low": float(plot.scale.low),
                "high": float(plot.scale.high),
                "isLogarithmic": bool(plot.scale.is_logarithmic),
                "ends": (to_fraction(0), to_fraction(1)),
                "top": layout.top / layout.height,
                "height": chart.height / layout.height,
            }
        return msgspec.json.encode(data).decode()

    def build_heat_maps(self) -> list[HeatMap]:
        return [heat_map for table in self._base.pair_tables for heat_map in self._build_heat_maps(table)]

    def _build_heat_maps(self, table: PairTable) -> list[HeatMap]:
        """Return a heat map for each printed part of `table`."""
        formatter, table = self._formatter, sort_pair_table(table, self._base)
        effects, colors = compute_cell_effects(table, formatter), compute_cell_colors(table, formatter)
        title = formatter.format_message("pair title", rows=table.rows[0].column, columns=table.columns[0].column)

        def create_cell(text: str, row: int, column: int) -> HeatMapCell:
            effect = effects[row, column]
            points = self._points.format_effect(effect) if self._points and effect else ""
            return HeatMapCell(text, points, _to_css_color(*colors[row][column]))

        heat_maps = []
        parts = (block for block in self._layout.build_pair_table(table) if isinstance(block, Table))
        for part, indices in zip(
            parts, batched(range(len(table.columns)), MAX_TABLE_COLUMNS, strict=False), strict=True
        ):
            rows: list[tuple[str, Sequence[HeatMapCell]]] = [
                (name, [create_cell(text, row, column) for text, column in zip(texts, indices, strict=True)])
                for row, (name, *texts) in enumerate(part.rows)
            ]
            heat_maps.append(HeatMap(title, part.header, rows))
        return heat_maps

    def build_interactions(self) -> tuple[list[str], list[InteractionRow]]:
        """Return the headers of the figures, and a row for each premise."""
        headers, rows = self._layout.list_interaction_headers(), self._layout.list_interactions()
        if not self._points:
            return headers, rows
        point_rows = ScorecardLayout(self._formatter, self._points).list_interactions()
        return [self._points.header, *headers], [
            row._replace(
                figures=[[points[0], *cells] for points, cells in zip(other.figures, row.figures, strict=True)]
            )
            for row, other in zip(rows, point_rows, strict=True)
        ]
