"""Plot the search history and the Pareto front of a fit."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from fuzzy_core.callbacks import SearchLog
from fuzzy_core.evaluation.metrics import LOSS_METRICS
from fuzzy_core.export.formatter import ENGLISH_FORMATTER, Formatter, ModelFormatter
from fuzzy_core.export.front import get_training_scores
from fuzzy_core.model.model import FrontPoint, Model
from fuzzy_core.model.neighborhoods import Neighborhoods
from fuzzy_core.plots.chart import (
    ACCENT_COLOR,
    CLASS_COLORS,
    Chart,
    ChartAxis,
    Coordinates,
    Line,
    Mark,
    Scatter,
    create_axis,
    format_percent_tick,
    format_tick,
    localize_axis,
)

SELECTED_COLOR = CLASS_COLORS[1]


def build_search_charts(searches: Sequence[SearchLog], formatter: Formatter = ENGLISH_FORMATTER) -> list[Chart]:
    return [_build_search_chart(search, formatter) for search in searches if search.fitness]


def _build_search_chart(search: SearchLog, formatter: Formatter) -> Chart:
    steps, fitness = np.arange(1, len(search.fitness) + 1), search.fitness
    marks: list[Mark] = [Line(steps, fitness, ACCENT_COLOR), Scatter(steps[-1:], fitness[-1:], ACCENT_COLOR)]
    x = localize_axis(create_axis(steps, formatter.format_message("Generation"), min_step=1), formatter)
    y = localize_axis(create_axis(fitness, formatter.format_message("Fitness")), formatter)
    title = formatter.format_message("search", stage=formatter.translate_term(search.stage))
    return Chart(title, x, y, marks, height=130)


def build_front_charts(model: Model, front: Sequence[FrontPoint]) -> list[Chart]:
    """Plot accuracy against model size or, for neighborhood rules, both against the radius.

    A threshold or costs do not aim at accuracy, so with them the log loss is plotted instead.
    """
    formatter = Formatter(model.phrasing.language)
    if isinstance(model.predictor, Neighborhoods):
        return _build_radius_charts(model.predictor, formatter)
    if not front:
        return []
    is_scorecard = ModelFormatter(model).is_scorecard
    get_size = attrgetter("model.n_lines" if is_scorecard else "model.n_conditions")
    points = sorted(front, key=get_size)
    sizes = list(map(get_size, points))
    is_selected = np.array([point.model.predictor == model.predictor for point in points])
    size_label = formatter.format_message("lines" if is_scorecard else "Size", count="").strip().capitalize()
    x = create_axis(sizes, size_label, min_step=1)
    title, label, metric = _select_front_metric(model)
    scores = [get_training_scores(point.model)[metric] for point in points]
    format_score = format_percent_tick if metric == "accuracy" else format_tick
    y = create_axis(scores, formatter.format_message(label), format_score)
    return [_build_selection_chart(title, (x, y), (sizes, scores), is_selected, formatter)]


def _select_front_metric(model: Model) -> tuple[str, str, str]:
    """Return the title key, the axis label key and the name of the metric. R² applies only to squared error."""
    if target := model.regression_target:
        if target.loss == "squared_error":
            return "r2 by size", "Training R2", "r2"
        return "own loss by size", "Own loss", LOSS_METRICS[target.loss]
    if model.decision:
        return "loss by size", "Training loss", "log_loss"
    return "accuracy by size", "Training accuracy", "accuracy"


def _build_radius_charts(predictor: Neighborhoods, formatter: Formatter) -> list[Chart]:
    if not predictor.w_curve:
        return []
    w, accuracies, sizes = np.array([(point.w, point.accuracy, point.size) for point in predictor.w_curve]).T
    x = create_axis(w, formatter.format_message("Radius"))
    accuracy = create_axis(accuracies, formatter.format_message("Inner accuracy"), format_percent_tick)
    size = create_axis(sizes, formatter.format_message("Rows"), min_step=1)
    return [
        _build_selection_chart("accuracy by radius", (x, accuracy), (w, accuracies), w == predictor.w, formatter),
        _build_selection_chart("rows by radius", (x, size), (w, sizes), w == predictor.w, formatter),
    ]


def _build_selection_chart(
    title: str,
    axes: tuple[ChartAxis, ChartAxis],
    points: tuple[Coordinates, Coordinates],
    is_selected: np.ndarray,
    formatter: Formatter,
) -> Chart:
    x_values, y_values = points
    marks: list[Mark] = [Line(x_values, y_values, ACCENT_COLOR, 1.25), Scatter(x_values, y_values, ACCENT_COLOR)]
    marks.append(Scatter(np.asarray(x_values)[is_selected], np.asarray(y_values)[is_selected], SELECTED_COLOR, 5.5))
    x, y = (localize_axis(axis, formatter) for axis in axes)
    legend = [(formatter.format_message("This model"), SELECTED_COLOR)] if is_selected.any() else []
    return Chart(formatter.format_message(title), x, y, marks, legend=legend)
