import numpy as np
import pytest
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor, load
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import write_model
from fuzzy_core.plots.chart import ACCENT_COLOR, Annotation, Line, Polygon, wrap_label
from fuzzy_core.plots.effects import LOWERING_COLOR, build_effect_charts
from fuzzy_core.plots.features import build_column_charts
from tests.fuzzy_core.model.scorecards import POINT, make_scorecard, make_table, make_targets
from tests.fuzzy_core.plots.test_figures import collect_texts

STANDARD_ERROR = 0.1


@pytest.fixture
def model():
    model = make_scorecard()
    base = model.predictor
    effects = [
        replace(effect, lines=tuple(replace(line, share=0.25, rates=(0.2, 0.8)) for line in effect.lines))
        for effect in base.main_effects
    ]
    rules = tuple(replace(rule, error=STANDARD_ERROR) for rule in base.rules)
    return replace(model, predictor=replace(base, rules=rules, main_effects=tuple(effects)))


def test_curve_interpolates_effects_on_rarer_class(model):
    chart = build_effect_charts(model, "age", {})[0]
    (curve,) = (mark for mark in chart.marks if isinstance(mark, Line) and mark.color == ACCENT_COLOR)
    ages = np.array([18, 20, 30, 40, 60, 90])
    expected = POINT * np.array([25.2, 25.2, 12.6, 0, -10.7, -10.7])
    assert np.interp((ages - 18) / 72, curve.x, curve.y) == pytest.approx(expected)
    (band,) = (mark for mark in chart.marks if isinstance(mark, Polygon))
    assert max(band.y) == pytest.approx(expected[0] + 1.96 * STANDARD_ERROR, abs=1e-3)
    assert dict(chart.y.ticks)[np.log(2)] == "\N{MULTIPLICATION SIGN}2"


def test_bars_show_effect_and_share(model):
    chart = build_effect_charts(model, "home", {})[0]
    bars = [mark for mark in chart.marks if isinstance(mark, Polygon) and mark.color == ACCENT_COLOR]
    assert [text for _, text in chart.y.ticks] == ["own", "rent"]
    assert [max(bar.x) for bar in bars] == pytest.approx([0, 30 * POINT])
    assert [mark.text for mark in chart.marks if isinstance(mark, Annotation)] == ["25%", "25%"]


def test_heat_map_colors_only_cells_with_effect(model):
    chart = build_effect_charts(model, None, {})[-1]
    texts = [mark.text for mark in chart.marks if isinstance(mark, Annotation)]
    assert texts == ["1", "1", "1", "\N{MULTIPLICATION SIGN} 0.901"]
    opacities = [mark.opacity for mark in chart.marks if isinstance(mark, Polygon) and mark.color == LOWERING_COLOR]
    assert np.flatnonzero(opacities).tolist() == [3]


def test_word_chart_shows_partition_once(model):
    (chart,) = build_column_charts(model, [model.columns[0]], {})
    assert [text for _, text in chart.y.ticks] == ["low", "medium", "high"]


def test_wrap_label_breaks_at_underscores():
    assert wrap_label("Horizontal_Distance_To_Fire_Points", 20) == "Horizontal_Distance_\nTo_Fire_Points"
    assert wrap_label("x" * 25 + " y", 20).replace("\n", "") == "x" * 25 + " y"


def test_plot_effects_of_loaded_model(model, tmp_path):
    write_model(model, tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    texts = {text.replace("\n", " ") for text in collect_texts(loaded.plot_effects())}
    assert {"age", "home", "age (down) by home (across)"} <= texts
    assert len(loaded.plot_effects("home").axes) == 2
    with pytest.raises(InputError, match="Did you mean 'home'"):
        loaded.plot_effects(["hom"])


def test_effect_charts_reject_rule_list(model):
    rules = tuple(replace(rule, kind="interaction", error=None) for rule in model.predictor.rules)
    base = replace(model.predictor, rules=rules, main_effects=(), pair_tables=())
    with pytest.raises(InputError, match="not a scorecard"):
        build_effect_charts(replace(model, predictor=base), None, {})


@pytest.mark.parametrize("task", ["multiclass", "poisson"])
def test_plot_effects_of_fitted_model(task):
    X, scores = make_table()
    estimator = HedgeRuleRegressor(loss="poisson") if task == "poisson" else HedgeRuleClassifier()
    estimator.set_params(generations=0).fit(X, make_targets(scores)[task])
    assert {*X, "missing", "Relativity" if task == "poisson" else "Score"} <= collect_texts(estimator.plot_effects())
