"""Describe charts as plain data, so that building one does not import matplotlib."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fuzzy_core.export.formatter import Formatter
from fuzzy_core.rounding import MAX_TICKS, compute_linear_ticks

Coordinates = Sequence[float] | np.ndarray
Ticks = Sequence[tuple[float, str]]

TEXT_COLOR, MUTED_COLOR, ACCENT_COLOR = "#1f2933", "#616e7c", "#1f5f99"
GRID_COLOR, BACKGROUND_COLOR = "#dfe3e8", "#ffffff"
# The first six are Okabe and Ito's, which colour-blind readers can tell apart.
CLASS_COLORS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"),
    *("#7b61b8", "#8c6d31", "#99a832", "#b2263c", "#4d7c80", "#8a8f98"),
)
CHART_WIDTH, CHART_HEIGHT = 360, 180  # In pixels. At a phone's width, the text is not scaled down.
FONT_SIZE = 11
MAX_LABEL_LENGTH = 24  # Per line.
LABEL_LINE_HEIGHT = 14
MAX_WRAPPED_LENGTH = 300  # Only a label of a paragraph's length is truncated.


class ChartAxis(NamedTuple):
    """An axis that runs from `start`, at the left or the bottom, to `end`."""

    start: float
    end: float
    ticks: Ticks = ()
    label: str = ""
    grid: bool = False
    rotate_labels: bool = False


class Line(NamedTuple):
    x: Coordinates
    y: Coordinates
    color: str
    width: float = 1.75
    dashed: bool = False


class Polygon(NamedTuple):
    """A filled polygon."""

    x: Coordinates
    y: Coordinates
    color: str
    opacity: float = 1.0


class Scatter(NamedTuple):
    x: Coordinates
    y: Coordinates
    color: str
    radius: float = 3.0


class Annotation(NamedTuple):
    x: float
    y: float
    text: str
    color: str = TEXT_COLOR
    align: Literal["left", "center", "right"] = "left"


Mark = Line | Polygon | Scatter | Annotation


class Chart(NamedTuple):
    """A chart. `width` is the total width and `height` is that of the plot area, both in pixels."""

    title: str
    x: ChartAxis
    y: ChartAxis
    marks: Sequence[Mark]
    height: float = CHART_HEIGHT
    width: float = CHART_WIDTH
    legend: Sequence[tuple[str, str]] = ()  # (name, color) pairs.
    show_title: bool = True


def create_rectangle(left: float, right: float, bottom: float, top: float, color: str, opacity: float = 1.0) -> Polygon:
    return Polygon([left, right, right, left], [bottom, bottom, top, top], color, opacity)


def get_class_color(label: int) -> str:
    return CLASS_COLORS[label % len(CLASS_COLORS)]


def create_class_bar(shares: np.ndarray, left: float, right: float, center: float, thickness: float) -> list[Polygon]:
    """Return a horizontal bar from `left` to `right`, stacked in proportion to the class `shares`."""
    edges = left + (right - left) * np.cumsum([0, *shares]) / shares.sum()
    bottom, top = center - thickness / 2, center + thickness / 2
    present = np.flatnonzero(shares).tolist()
    return [create_rectangle(edges[label], edges[label + 1], bottom, top, get_class_color(label)) for label in present]


def create_class_legend(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return (name, color) pairs, or an empty list if there are more classes than colors."""
    entries = [(name, get_class_color(label)) for label, name in enumerate(names)]
    return entries if len(names) <= len(CLASS_COLORS) else []


def compute_row_centers(labels: Sequence[str], min_height: float) -> tuple[np.ndarray, float]:
    """Return the center of each wrapped label's row, in pixels from the top, and the total height."""
    heights = np.array([min_height + LABEL_LINE_HEIGHT * label.count("\n") for label in labels])
    return np.cumsum(heights) - heights / 2, float(heights.sum())


def wrap_label(text: str, width: int = MAX_LABEL_LENGTH) -> str:
    """Return `text` in printable lines of at most `width` characters, broken at spaces and punctuation if possible."""
    text = "".join(character if character.isprintable() else " " for character in text)
    text = text if len(text) <= MAX_WRAPPED_LENGTH else text[: MAX_WRAPPED_LENGTH - 1] + "…"
    lines = [""]
    for token in re.findall(r"[^ _/-]+[ _/-]*|[ _/-]+", text):
        for chunk in textwrap.wrap(token, width + token.endswith(" "), drop_whitespace=False):
            if lines[-1] and len((lines[-1] + chunk).rstrip()) > width:
                lines.append("")
            lines[-1] += chunk
    return "\n".join(line.strip() for line in lines)


def format_tick(value: float) -> str:
    for size, suffix in ((1e9, "bn"), (1e6, "M")):
        if size <= abs(value) < 1e4 * size and value % (size / 100) == 0:
            return f"{value / size:,g}{suffix}"
    return f"{value + 0.0:,.10g}"


def create_axis(
    values: Coordinates,
    label: str,
    format_value: Callable[[float], str] = format_tick,
    min_step: float = 0.0,
    max_ticks: int = MAX_TICKS,
) -> ChartAxis:
    """Return an axis that spans `values` with a small margin on both sides."""
    low, high = float(np.min(values)), float(np.max(values))
    margin = max(0.06 * (high - low), min_step / 2) or 0.01 * max(abs(low), 1)
    ticks = [
        (value, format_value(value)) for value in compute_linear_ticks(low - margin, high + margin, max_ticks, min_step)
    ]
    return ChartAxis(low - margin, high + margin, ticks, label, grid=True)


def localize_axis(axis: ChartAxis, formatter: Formatter) -> ChartAxis:
    """Apply the language's number separators to the tick labels."""
    return axis._replace(ticks=[(value, formatter.localize_number(text)) for value, text in axis.ticks])


def create_percent_axis(label: str) -> ChartAxis:
    return ChartAxis(0, 1, [(share, format_percent_tick(share)) for share in np.linspace(0, 1, 5)], label, grid=True)


def format_percent_tick(share: float) -> str:
    return f"{100 * share:.6g}%"
