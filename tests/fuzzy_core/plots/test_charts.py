from xml.etree import ElementTree

import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace
from scipy.stats import binomtest

from fuzzy_core import FuzzyRoughTreeClassifier
from fuzzy_core.plots.chart import Annotation, Chart, ChartAxis, Polygon, Scatter, get_class_color
from fuzzy_core.plots.evaluation import MAX_PLOTTED_CLASSES, build_confusion_chart, compute_wilson_interval
from fuzzy_core.plots.features import build_column_charts
from fuzzy_core.plots.figure import render_svg
from fuzzy_core.plots.tree import MAX_TREE_LINES, build_tree_charts, build_tree_outline

ROW_COUNT = 400
UNIFORM = np.random.default_rng(0).random(ROW_COUNT)
COLUMNS = {
    "even": 100 * UNIFORM,
    "long tail": np.exp(12 * UNIFORM),
    "mostly zero": np.maximum(UNIFORM - 0.7, 0),
    "two values": UNIFORM > 0.8,
    "few values": np.round(4 * UNIFORM),
    "tiny": 1e-9 * UNIFORM,
    "huge": -1e18 + 1e17 * UNIFORM,
    "blanks": np.where(np.arange(ROW_COUNT) % 9, UNIFORM, np.nan),
    "days": np.datetime64("2020-01-01") + (900 * UNIFORM).astype(int),
    "seconds": np.datetime64("2020-01-01T08:00:00") + (90 * UNIFORM).astype(int),
    "many categories": (30 * UNIFORM).astype(int).astype(str),
}


def build_chart(values):
    tree = FuzzyRoughTreeClassifier().fit(pa.table({"x": values}), np.where(UNIFORM > 0.8, "high", "low"))
    (chart,) = build_column_charts(tree.model_, tree.model_.scorer.columns, tree.summary_.distributions)
    return chart


@pytest.mark.parametrize("name", COLUMNS)
def test_column_chart_marks_within_axis(name):
    chart = build_chart(COLUMNS[name])
    positions, texts = zip(*chart.x.ticks, strict=True)
    assert len(set(texts)) == len(texts) >= 2
    x = np.hstack([positions, *(mark.x for mark in chart.marks)])
    assert chart.x.start <= x.min() and x.max() <= chart.x.end
    svg = render_svg(chart)
    assert "nan" not in svg and ElementTree.fromstring(svg).tag == "svg"


@pytest.mark.parametrize(("name", "scale"), [("even", float), ("long tail", np.log)])
def test_column_chart_histogram_matches_ticks(name, scale):
    chart = build_chart(COLUMNS[name])
    (high,) = (mark for mark in chart.marks if isinstance(mark, Polygon) and mark.color == get_class_color(0))
    start = high.x[high.y < high.y.max()].min()
    positions, values = zip(
        *((position, scale(float(text.replace(",", "")))) for position, text in chart.x.ticks), strict=True
    )
    expected = np.polyval(np.polyfit(values, positions, 1), scale(COLUMNS[name][UNIFORM > 0.8].min()))
    assert start == pytest.approx(expected, abs=0.06)


def test_render_svg_orients_axes():
    chart = Chart("title", ChartAxis(0, 10), ChartAxis(0, 10), [Scatter([0, 5, 10], [0, 5, 10], "red")], height=100)
    root = ElementTree.fromstring(render_svg(chart))
    pixels_per_unit = chart.width / float(root.get("viewBox").split()[2])
    x, y = np.array([(float(marker.get("x")), float(marker.get("y"))) for marker in root.iter("use")]).T
    assert np.diff(y) * pixels_per_unit == pytest.approx([-50, -50]) and x[0] < x[1] < x[2]


def test_render_svg_escapes_user_text():
    name = r'"><b> $\x$ & 日本 <g id="a">'
    axis = ChartAxis(0, 1, [(0.5, name)], name)
    chart = Chart(name, axis, axis, [Annotation(0, 0, name)], height=400, width=600, legend=[(name, "red")])
    root = ElementTree.fromstring(render_svg(chart))
    assert [text.text for text in root.iter("text")] == [name] * 7
    assert root.get("aria-label") == name and root.find(".//style") is None


def test_render_svg_ignores_rc_params():
    chart = build_chart(COLUMNS["even"])
    expected = render_svg(chart)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "xtick.top": True}):
        assert render_svg(chart) == expected
        assert matplotlib.rcParams["text.usetex"]


@pytest.mark.parametrize(("correct", "cases"), [(0, 5), (7, 10), (40, 40)])
def test_wilson_interval_matches_scipy(correct, cases):
    expected = binomtest(correct, cases).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct / cases, cases) == pytest.approx(tuple(expected), abs=1e-6)


def test_confusion_chart_keeps_largest_classes():
    chart = build_confusion_chart(np.diag(np.arange(100.0)), [str(label) for label in range(100)])
    assert [int(text) for _, text in chart.y.ticks] == list(range(100 - MAX_PLOTTED_CLASSES, 100))


def parse_row_counts(outline):
    return [int(line.cases_text.split()[0].replace(",", "")) for line in outline.lines]


def test_tree_outline_counts_each_row_once():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 9, (1200, 2)).astype(float)
    tree = FuzzyRoughTreeClassifier().fit(X, X.sum(axis=1) > 8).model_
    base = tree.predictor
    overlapping = replace(base, rules=tuple(replace(rule, cases=rule.cases + 1) for rule in base.rules))
    outline = build_tree_outline(replace(tree, predictor=overlapping))
    counts = parse_row_counts(outline)
    assert counts[0] == 1200 and len(counts) > 3
    for index, line in enumerate(outline.lines):
        children = [
            count for child, count in zip(outline.lines[1:], counts[1:], strict=True) if child.parent_line == index
        ]
        assert line.prediction_text or sum(children) == counts[index]
    without_counts = build_tree_outline(replace(tree, predictor=overlapping, reference=None))
    assert [line.cases_text for line in without_counts.lines] == ["1,200 rows"] + [""] * (len(counts) - 1)


def test_tree_chart_wraps_long_labels():
    name, label = "_".join(["distance"] * 9), "a class with a rather long name"
    tree = FuzzyRoughTreeClassifier().fit(pa.table({name: UNIFORM}), np.where(UNIFORM > 0.5, label, "other"))
    (chart,) = build_tree_charts(tree.model_)
    texts = [mark.text for mark in chart.marks if isinstance(mark, Annotation)]
    assert any(name in text.replace("\n", "") for text in texts) and f"→ {label}".split() in map(str.split, texts)


def test_tree_chart_truncates_large_tree():
    X = np.random.default_rng(0).random((3000, 5))
    tree = FuzzyRoughTreeClassifier().fit(X, (3 * X.sum(axis=1)).astype(int))
    (chart,) = build_tree_charts(tree.model_)
    assert tree.n_rules_ > MAX_TREE_LINES > len(build_tree_outline(tree.model_).lines)
    assert chart.title.startswith("The first")
