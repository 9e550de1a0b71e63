"""Draw charts with matplotlib, as a figure or as inline SVG."""

import io
import math
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from html import escape
from itertools import batched
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Bbox, BboxTransform, Transform

from fuzzy_core.export.markup import escape_controls
from fuzzy_core.plots import chart as charts
from fuzzy_core.plots.chart import FONT_SIZE, GRID_COLOR, MUTED_COLOR, TEXT_COLOR, Chart, wrap_label

PIXELS_PER_INCH = 96
POINTS_PER_PIXEL = 72 / PIXELS_PER_INCH
# In pixels. The browser chooses the font of an SVG, so the character width is an estimate.
CHARACTER_WIDTH, LINE_HEIGHT, TOP_MARGIN, RIGHT_MARGIN, ROW_MARGIN = 0.58 * FONT_SIZE, 18, 26, 16, 80
TITLE_CHARACTER_WIDTH, WRAPPED_LINE_HEIGHT, TICK_PADDING = 8.5, FONT_SIZE + 3, 5
LEGEND_KEY_SIZE, LEGEND_ENTRY_PADDING = 9, 26
MAX_LEGEND_LINE_LENGTH = 50
GRID_WIDTH, LABEL_ROTATION = 0.75, 40

FONT_STYLE: dict[str, Any] = {"fontsize": FONT_SIZE * POINTS_PER_PIXEL, "parse_math": False}
TITLE_STYLE: dict[str, Any] = FONT_STYLE | {
    "fontsize": 13 * POINTS_PER_PIXEL,
    "fontweight": "bold",
    "color": TEXT_COLOR,
}
ROTATED_LABEL_STYLE = FONT_STYLE | {"rotation": LABEL_ROTATION, "ha": "right", "rotation_mode": "anchor"}
LEGEND_STYLE: dict[str, Any] = {"handlelength": 0.8, "handletextpad": 0.5, "columnspacing": 1, "borderpad": 0}
SVG_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "font.family": "DejaVu Sans"}
# Markup that must not reach the page: a global style sheet, group IDs that repeat in each chart, and a namespace.
# Each alternative starts at a tag, so none can match user text, in which "<" is escaped.
STANDALONE_MARKUP = re.compile(r'<style .*?</style>|(?<=<g) id="[^"]*"|(?<=<use )xlink:')
FONT_FAMILY = re.compile(r"(<text [^>]*?) font-family: [^;\"]*;?")
_SETTINGS_LOCK = threading.Lock()  # rcParams are global to the process.


class ChartFigure(Figure):
    """A figure that notebooks can display without pyplot, which would keep a reference to it."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def render_figure(panels: Sequence[Chart]) -> Figure:
    """Return a figure with one Axes per chart, in two columns."""
    column_count = min(len(panels), 2)
    heights = [max(chart.height for chart in panels[start : start + 2]) for start in range(0, len(panels), 2)]
    row_margin = max(ROW_MARGIN, *(estimate_layout(chart).height - chart.height for chart in panels))
    width, height = column_count * max(chart.width for chart in panels), sum(heights) + row_margin * len(heights)
    figure = ChartFigure(figsize=(width / PIXELS_PER_INCH, height / PIXELS_PER_INCH), layout="constrained")
    grid = figure.add_gridspec(len(heights), column_count, height_ratios=heights)
    for index, chart in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        axes.set_title(_wrap_title(chart, estimate_layout(chart).left), TITLE_STYLE, loc="left")
        _draw_chart(axes, chart)
    return figure


def render_svg(chart: Chart) -> str:
    """Return a deterministic `svg` element for an HTML page. Text stays text, and inherits the page's font."""
    buffer = io.StringIO()
    with _SETTINGS_LOCK, matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        matplotlib.rcParams.update(_find_changed_defaults() | SVG_SETTINGS | {"svg.hashsalt": chart.title})
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(_create_fixed_figure(chart)).print_svg(buffer, metadata=metadata)
    _, view_box, body = re.split(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', buffer.getvalue(), maxsplit=1)
    body = " ".join(FONT_FAMILY.sub(r"\1", STANDALONE_MARKUP.sub("", body)).split())
    label = escape(escape_controls(chart.title))
    return f'<svg {view_box} width="{chart.width:g}" role="img" aria-label="{label}">{body}'


def _find_changed_defaults() -> dict[Any, Any]:
    """Return the defaults of the rcParams that differ from them. `rcdefaults` would validate all the others too."""
    current, defaults = dict.items(matplotlib.rcParams), matplotlib.rcParamsDefault
    return {key: defaults[key] for key, value in current if key != "backend" and value != dict.get(defaults, key)}


class ChartLayout(NamedTuple):
    """The margins around the plot area of an SVG, and its total height, in pixels."""

    left: float
    right: float
    top: float
    bottom: float
    height: float


def estimate_layout(chart: Chart) -> ChartLayout:
    """Estimate the margins from character counts, which is much faster than a layout engine."""
    bottom = _estimate_x_axis_height(chart) + sum(height for height, _ in _list_legend_rows(chart))
    top = TOP_MARGIN + LINE_HEIGHT * (_wrap_title(chart).count("\n") if chart.show_title else -1)
    return ChartLayout(_estimate_y_axis_width(chart), RIGHT_MARGIN, top, bottom, bottom + chart.height + top)


def _wrap_title(chart: Chart, indent: float = 0) -> str:
    return wrap_label(chart.title, max(int((chart.width - indent) / TITLE_CHARACTER_WIDTH), 10))


def _wrap_x_label(chart: Chart) -> str:
    return wrap_label(chart.x.label, max(int((chart.width - _estimate_y_axis_width(chart)) / CHARACTER_WIDTH), 20))


def _wrap_y_label(chart: Chart) -> str:
    return wrap_label(chart.y.label, max(int((chart.height + LINE_HEIGHT) / CHARACTER_WIDTH), 20))


def _estimate_text_width(texts: Sequence[str]) -> float:
    return CHARACTER_WIDTH * max((len(line) for text in texts for line in text.split("\n")), default=0)


def _estimate_text_height(texts: Sequence[str]) -> float:
    return max((LINE_HEIGHT + WRAPPED_LINE_HEIGHT * text.count("\n") for text in texts if text), default=0)


def _estimate_y_axis_width(chart: Chart) -> float:
    label_width = _estimate_text_height([_wrap_y_label(chart)]) + 4 * bool(chart.y.label)
    return _estimate_text_width([text for _, text in chart.y.ticks]) + 12 + label_width


def _estimate_x_axis_height(chart: Chart) -> float:
    texts = [text for _, text in chart.x.ticks]
    rotated_height = 0.6 * _estimate_text_width(texts) * chart.x.rotate_labels
    return 4 + _estimate_text_height(texts) + rotated_height + _estimate_text_height([_wrap_x_label(chart)])


def _wrap_legend(chart: Chart) -> tuple[list[tuple[str, str]], float]:
    """Return the (wrapped name, color) entries, and the width of one entry."""
    entries = [(wrap_label(name, MAX_LEGEND_LINE_LENGTH), color) for name, color in chart.legend]
    return entries, LEGEND_ENTRY_PADDING + _estimate_text_width([name for name, _ in entries])


def _list_legend_rows(chart: Chart) -> list[tuple[float, Sequence[tuple[str, str]]]]:
    """Return the height and the entries of each row."""
    entries, entry_width = _wrap_legend(chart)
    rows = batched(entries, max(int(chart.width // entry_width), 1), strict=False)
    return [(_estimate_text_height([name for name, _ in row]), row) for row in rows]


def _create_fixed_figure(chart: Chart) -> Figure:
    """Add the artists to a figure without Axes, whose ticks and legend would take three quarters of the time."""
    left, right, top, bottom, height = estimate_layout(chart)
    figure = Figure(figsize=(chart.width / PIXELS_PER_INCH, height / PIXELS_PER_INCH), dpi=72, frameon=False)
    area = Bbox.from_extents(left, bottom, chart.width - right, height - top)
    data_to_pixels = BboxTransform(Bbox.from_extents(chart.x.start, chart.y.start, chart.x.end, chart.y.end), area)
    pixels_to_points = Affine2D().scale(POINTS_PER_PIXEL).frozen()
    xs = [data_to_pixels.transform((value, 0))[0] for value, _ in chart.x.ticks]
    ys = [data_to_pixels.transform((0, value))[1] for value, _ in chart.y.ticks]
    grid = [[(x, area.y0), (x, area.y1)] for x in xs if chart.x.grid]
    grid += [[(area.x0, y), (area.x1, y)] for y in ys if chart.y.grid]
    grid_style: dict[str, Any] = {"colors": GRID_COLOR, "linewidths": GRID_WIDTH * POINTS_PER_PIXEL, "zorder": 0}
    decorations: list[Artist] = [LineCollection(grid, **grid_style), *_create_axis_texts(chart, area, xs, ys)]
    decorations += _create_legend_artists(chart, bottom - _estimate_x_axis_height(chart))
    if chart.show_title:
        decorations.append(Text(0, height - top + 13, _wrap_title(chart), **TITLE_STYLE))
    marks = _create_mark_artists(chart.marks)
    transforms: list[Transform] = [pixels_to_points, data_to_pixels + pixels_to_points]
    for artists, transform in zip((decorations, marks), transforms, strict=True):
        for artist in artists:
            artist.set_transform(transform)
            figure.add_artist(artist)
    return figure


def _create_text_lines(x: float, y: float, text: str, rotation: float = 0, **style: Any) -> Iterator[Text]:
    """Yield one Text per line, since SVG anchors only single lines. (`x`, `y`) is on the first line's baseline."""
    style = {**FONT_STYLE, "color": MUTED_COLOR, "rotation": rotation, "rotation_mode": "anchor", **style}
    sine, cosine = math.sin(math.radians(rotation)), math.cos(math.radians(rotation))
    for index, line in enumerate(text.split("\n") if text else ()):
        yield Text(x + index * WRAPPED_LINE_HEIGHT * sine, y - index * WRAPPED_LINE_HEIGHT * cosine, line, **style)


def _create_axis_texts(chart: Chart, area: Bbox, xs: Sequence[float], ys: Sequence[float]) -> Iterator[Text]:
    """Yield the tick labels at the pixel positions `xs` and `ys`, and the axis labels."""
    rotation, alignment = (LABEL_ROTATION, "right") if chart.x.rotate_labels else (0, "center")
    for x, (_, text) in zip(xs, chart.x.ticks, strict=True):
        yield from _create_text_lines(x, area.y0 - TICK_PADDING - 0.8 * FONT_SIZE, text, rotation, ha=alignment)
    for y, (_, text) in zip(ys, chart.y.ticks, strict=True):
        baseline = y - 0.35 * FONT_SIZE + WRAPPED_LINE_HEIGHT * text.count("\n") / 2
        yield from _create_text_lines(area.x0 - TICK_PADDING, baseline, text, ha="right")
    center_x, center_y = area.corners().mean(axis=0)
    x_label = _wrap_x_label(chart)
    baseline = area.y0 - _estimate_x_axis_height(chart) + _estimate_text_height([x_label]) - FONT_SIZE
    yield from _create_text_lines(center_x, baseline, x_label, ha="center")
    yield from _create_text_lines(FONT_SIZE, center_y, _wrap_y_label(chart), 90, ha="center")


def _create_legend_artists(chart: Chart, top: float) -> Iterator[Artist]:
    entry_width, keys = _wrap_legend(chart)[1], []
    rows = _list_legend_rows(chart)
    for height, row in rows:
        baseline = top - FONT_SIZE - 2
        for index, (name, color) in enumerate(row):
            x = max((chart.width - entry_width * len(rows[0][1])) / 2, 0) + entry_width * index
            keys.append(charts.create_rectangle(x, x + LEGEND_KEY_SIZE, baseline, baseline + LEGEND_KEY_SIZE, color))
            yield from _create_text_lines(x + LEGEND_KEY_SIZE + TICK_PADDING, baseline, name, color=TEXT_COLOR)
        top -= height
    yield from _create_mark_artists(keys)


def _draw_chart(axes: Axes, chart: Chart) -> None:
    axes.set(xlim=chart.x[:2], ylim=chart.y[:2], axisbelow=True, frame_on=False)
    axes.tick_params(length=0, labelcolor=MUTED_COLOR)
    for axis, spec, label in ((axes.xaxis, chart.x, _wrap_x_label(chart)), (axes.yaxis, chart.y, _wrap_y_label(chart))):
        style = ROTATED_LABEL_STYLE if spec.rotate_labels else FONT_STYLE
        if spec.grid:
            axis.grid(color=GRID_COLOR, linewidth=GRID_WIDTH * POINTS_PER_PIXEL, clip_on=False)
        axis.set_ticks([value for value, _ in spec.ticks], [text for _, text in spec.ticks], **style)
        axis.set_label_text(label, FONT_STYLE, color=MUTED_COLOR)
    axes.set(xlim=chart.x[:2], ylim=chart.y[:2])  # set_ticks can widen the limits.
    for artist in _create_mark_artists(chart.marks):
        axes.add_artist(artist)
    if rows := _list_legend_rows(chart):
        legend = axes.legend(
            [Patch(color=color) for _, color in chart.legend],
            [name for _, row in rows for name, _ in row],
            loc="upper center",
            bbox_to_anchor=(0.5, -_estimate_x_axis_height(chart) / chart.height),
            ncols=len(rows[0][1]),
            fontsize=FONT_STYLE["fontsize"],
            frameon=False,
            borderaxespad=0,
            **LEGEND_STYLE,
        )
        for text in legend.get_texts():
            text.set(color=TEXT_COLOR, **FONT_STYLE)


def _create_mark_artists(marks: Sequence[charts.Mark]) -> Iterator[Artist]:
    if polygons := [mark for mark in marks if isinstance(mark, charts.Polygon)]:
        vertices = [np.column_stack([polygon.x, polygon.y]) for polygon in polygons]
        colors = [to_rgba(polygon.color, polygon.opacity) for polygon in polygons]
        yield PolyCollection(vertices, facecolors=colors, linewidths=0, clip_on=False)
    for mark in marks:
        if isinstance(mark, charts.Line):
            width, style = mark.width * POINTS_PER_PIXEL, "--" if mark.dashed else "-"
            yield Line2D(mark.x, mark.y, color=mark.color, lw=width, ls=style, clip_on=False)
        elif isinstance(mark, charts.Scatter):
            size = 2 * mark.radius * POINTS_PER_PIXEL
            yield Line2D(mark.x, mark.y, color=mark.color, marker="o", ms=size, mew=0, ls="", clip_on=False)
        elif isinstance(mark, charts.Annotation):
            alignment: dict[str, Any] = {"ha": mark.align, "va": "center"}
            yield Text(mark.x, mark.y, mark.text, color=mark.color, clip_on=False, **alignment, **FONT_STYLE)
