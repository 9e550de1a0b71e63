"""Plot a model's results on labelled rows, and a column's drift."""

from collections.abc import Sequence

import numpy as np

from fuzzy_core.evaluation.proportions import compute_wilson_interval
from fuzzy_core.export.formatter import ENGLISH_FORMATTER, Formatter, ModelFormatter
from fuzzy_core.monitoring.drift import DistributionShift, compute_psi_terms
from fuzzy_core.plots.chart import (
    ACCENT_COLOR,
    BACKGROUND_COLOR,
    CHART_HEIGHT,
    CHART_WIDTH,
    FONT_SIZE,
    MUTED_COLOR,
    TEXT_COLOR,
    Annotation,
    Chart,
    ChartAxis,
    Line,
    Mark,
    Scatter,
    compute_row_centers,
    create_axis,
    create_percent_axis,
    create_rectangle,
    format_percent_tick,
    localize_axis,
    wrap_label,
)
from fuzzy_core.rounding import compute_linear_ticks

MAX_PLOTTED_CLASSES = 26
MAX_NARROW_CHART_CLASSES = 6
ERROR_COLOR = "#c2410c"

MAX_PLOTTED_BINS = 14
BIN_HEIGHT, BAR_HEIGHT = 19, 7
REFERENCE_COLOR = "#b8c2cc"


def build_confusion_chart(
    confusion: np.ndarray, classes: Sequence[str], formatter: Formatter = ENGLISH_FORMATTER
) -> Chart:
    """Plot `confusion`, of shape (true class, predicted class). Each cell is shaded by its share of its row."""
    totals = confusion.sum(axis=1)
    labels = np.sort(np.argsort(-totals, kind="stable")[:MAX_PLOTTED_CLASSES])
    marks: list[Mark] = []
    for row, true in enumerate(labels):
        for column, predicted in enumerate(labels):
            count = confusion[true, predicted]
            share, color = count / (totals[true] or 1), ACCENT_COLOR if true == predicted else ERROR_COLOR
            fill = (color, 0.08 + 0.92 * share) if count else (MUTED_COLOR, 0.05)
            marks.append(create_rectangle(column - 0.48, column + 0.48, row - 0.47, row + 0.47, *fill))
            text_color = BACKGROUND_COLOR if share > 0.62 else TEXT_COLOR
            if len(labels) <= 3:
                gap = len(labels) * FONT_SIZE / CHART_HEIGHT * 0.65
                marks.append(
                    Annotation(column, row - gap, formatter.format_number(count, ",.0f"), text_color, "center")
                )
                marks.append(
                    Annotation(column, row + gap, f"({formatter.format_percent(share)})", text_color, "center")
                )
            elif count or len(labels) <= MAX_NARROW_CHART_CLASSES:
                marks.append(
                    Annotation(column, row, formatter.localize_number(_format_count(count)), text_color, "center")
                )
    ticks = [(index, wrap_label(classes[label], 18)) for index, label in enumerate(labels)]
    width = CHART_WIDTH if len(labels) <= MAX_NARROW_CHART_CLASSES else 2 * CHART_WIDTH
    is_rotated = max(len(text) for _, text in ticks) * len(labels) > width / 12
    title_key = "largest classes" if len(labels) < len(classes) else "Confusion matrix"
    title = formatter.format_message(title_key, count=len(labels))
    x = ChartAxis(-0.5, len(labels) - 0.5, ticks, formatter.format_message("Decided class"), rotate_labels=is_rotated)
    y = ChartAxis(x.end, x.start, ticks, formatter.format_message("True class"))
    row_height = 22 + 14 * max(text.count("\n") for _, text in ticks)
    return Chart(title, x, y, marks, max(CHART_HEIGHT, row_height * len(labels)), width)


def _format_count(count: float) -> str:
    return f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count / 1e3:.0f}k" if count >= 1e4 else f"{count:.0f}"


def build_calibration_chart(
    calibration: np.ndarray, classes: Sequence[str], formatter: Formatter = ENGLISH_FORMATTER
) -> Chart:
    """Plot observed against predicted rates with 95% intervals, from rows of (count, predicted, observed)."""
    counts, predicted, observed = calibration.T
    minority = int(counts @ observed <= counts.sum() / 2)
    if len(classes) == 2 and not minority:  # A binary chart shows the minority class.
        predicted, observed = 1 - predicted, 1 - observed
    marks: list[Mark] = [Line([0, 1], [0, 1], MUTED_COLOR, 1, dashed=True)]
    for x, low, high in zip(predicted, *compute_wilson_interval(observed, counts), strict=True):
        marks.append(Line([x, x], [low, high], ACCENT_COLOR, 1))
    for x, y, share in zip(predicted, observed, counts / counts.max(), strict=True):
        marks.append(Scatter([x], [y], ACCENT_COLOR, 2 + 3.5 * np.sqrt(share)))
    if len(classes) == 2:
        outcome = classes[minority]
        labels = formatter.format_message("stated", outcome=outcome), formatter.format_message("happened")
    else:
        labels = formatter.format_message("stated likeliest"), formatter.format_message("was right")
    x_axis, y_axis = (localize_axis(create_percent_axis(label), formatter) for label in labels)
    return Chart(formatter.format_message("Calibration"), x_axis, y_axis, marks)


def build_fit_chart(calibration: np.ndarray, formatter: ModelFormatter) -> Chart:
    """Plot the mean target against the mean prediction, from rows of (count, predicted, actual)."""
    _, predicted, actual = calibration.T
    x = create_axis([*predicted, *actual], formatter.format_message("Predicted"), max_ticks=4)
    y = x._replace(label=formatter.format_message("Actual", target=formatter.model.target))
    marks: list[Mark] = [Line(x[:2], x[:2], MUTED_COLOR, 1, dashed=True), Scatter(predicted, actual, ACCENT_COLOR, 3.5)]
    return Chart(formatter.format_message("fit"), localize_axis(x, formatter), localize_axis(y, formatter), marks)


def build_shift_chart(shift: DistributionShift, title: str, periods: tuple[str, str], formatter: Formatter) -> Chart:
    """Plot the reference and current shares of the `MAX_PLOTTED_BINS` bins that contribute most to the PSI."""
    psi_terms = compute_psi_terms(shift.reference_counts, shift.current_counts)
    bins = np.sort(np.argsort(-psi_terms, kind="stable")[:MAX_PLOTTED_BINS])
    reference, current = (counts[bins] / counts.sum() for counts in (shift.reference_counts, shift.current_counts))
    color = ERROR_COLOR if shift.drifted else ACCENT_COLOR
    labels = [wrap_label(shift.bin_names[index], 26) for index in bins]
    centers, height = compute_row_centers(labels, BIN_HEIGHT)
    marks = []
    for center, then, now in zip(centers, reference, current, strict=True):
        marks.append(create_rectangle(0, then, center - BAR_HEIGHT, center, REFERENCE_COLOR))
        marks.append(create_rectangle(0, now, center, center + BAR_HEIGHT, color))
    end = 1.04 * max(reference.max(), current.max())
    x = ChartAxis(0, end, [(share, format_percent_tick(share)) for share in compute_linear_ticks(0, end, 5)], grid=True)
    y = ChartAxis(height, 0, list(zip(centers, labels, strict=True)))
    legend = list(zip(periods, (REFERENCE_COLOR, color), strict=True))
    return Chart(title, localize_axis(x, formatter), y, marks, height, legend=legend)
