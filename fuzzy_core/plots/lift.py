"""Plot a lift or a double lift."""

from collections.abc import Sequence

from fuzzy_core.export.effects import format_target_name
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.export.tables import Record
from fuzzy_core.plots.chart import (
    ACCENT_COLOR,
    TEXT_COLOR,
    Chart,
    ChartAxis,
    Line,
    Mark,
    Scatter,
    create_axis,
    format_percent_tick,
    localize_axis,
)

COMPARED_COLOR = "#c2410c"


def build_lift_chart(records: Sequence[Record], formatter: ModelFormatter) -> Chart:
    """Plot each group's actual mean with its 95% interval, its prediction and, in a double lift, the other model's."""
    translate, groups = formatter.format_message, [record["group"] for record in records]
    is_double = "compared" in records[0]
    series = {"predicted": (translate("Predicted"), ACCENT_COLOR)}
    series |= {"compared": (translate("compared"), COMPARED_COLOR)} if is_double else {}
    marks: list[Mark] = [Line(groups, [r[name] for r in records], color, 2) for name, (_, color) in series.items()]
    values = [record[name] for record in records for name in ("actual", *series)]
    for record in records:
        if record["ratio_lower"] <= record["ratio_upper"]:  # Not NaN.
            bounds = [record[name] * record["predicted"] for name in ("ratio_lower", "ratio_upper")]
            marks.append(Line([record["group"]] * 2, bounds, TEXT_COLOR, 1))
            values += bounds
    marks.append(Scatter(groups, [record["actual"] for record in records], TEXT_COLOR, 3))
    label = translate("by disagreement" if is_double else "by prediction")
    x = ChartAxis(0.5, len(groups) + 0.5, [(group, str(group)) for group in groups], label)
    is_regression = formatter.model.is_regression
    y = (
        create_axis(values, format_target_name(formatter))
        if is_regression
        else create_axis(values, translate("Rate"), format_percent_tick)
    )
    legend = [(translate("observed mean"), TEXT_COLOR), *series.values()]
    return Chart(
        translate("double lift" if is_double else "lift"), x, localize_axis(y, formatter), marks, legend=legend
    )
