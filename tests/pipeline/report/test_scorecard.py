"""Test the scorecard's section and form in a browser, on directly constructed models."""

import json
import re
from unittest.mock import ANY

import numpy as np
import pyarrow as pa
import pytest
from markupsafe import Markup
from msgspec.structs import replace
from playwright.sync_api import expect

from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.fuzzy_sets.membership import Word
from pipeline.report.held_out import HeldOutResults, compute_effect_stability
from pipeline.report.phrases import PAGE_DIRECTORY, PhraseFormatter
from pipeline.report.rendering import _create_jinja_environment
from pipeline.report.scorecard import ScorecardSection
from pipeline.report.summary import _format_top_effects
from pipeline.report.what_if import FormField, serialize_scoring_data
from tests.fuzzy_core.model.scorecards import EXPECTED_COVERED, EXPECTED_POINTS, ROWS, make_scorecard
from tests.pipeline.report.test_form import TYPE_CASES
from tests.spelled import make_all_relations_regressor

PAGE = """<meta charset="utf-8"><style>{% include "style.css" %}</style>
{% if scorecard %}{% include "scorecard.html" %}{% endif %}{% include "what_if.html" %}<script>{{ script }}</script>"""


@pytest.fixture
def open_page(browser, tmp_path):
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:

        def render_and_open(model):
            formatter = ModelFormatter(model)
            text = (
                _create_jinja_environment(formatter)
                .from_string(PAGE)
                .render(
                    model=model,
                    scorecard=ScorecardSection(formatter, {}) if formatter.is_scorecard else None,
                    fields=[FormField(column, "", "") for column in model.scorer.columns],
                    scoring=Markup(serialize_scoring_data(model, model.scorer)),
                    script=Markup((PAGE_DIRECTORY / "what_if.js").read_text("utf-8")),
                    **dict.fromkeys(("cross", "weighting", "deciding", "description"), ""),
                )
            )
            (tmp_path / "page.html").write_text(text, "utf-8")
            page.goto((tmp_path / "page.html").as_uri())
            return page

        yield render_and_open


@pytest.mark.system
def test_form_parts_match_points_and_probabilities(open_page):
    page = open_page(model := make_scorecard())
    expected = model.classify_batch(ROWS).probabilities[:, 1]
    for row, values in enumerate(model.encode_batch(ROWS).T):
        (probability,) = page.evaluate(TYPE_CASES, [["" if np.isnan(value) else f"{value:g}" for value in values]])
        assert probability == pytest.approx(expected[row], abs=1e-12)
        *addends, total = page.locator(".parts tbody td:last-child").all_inner_texts()
        assert sum(int(text.replace("\u2212", "-")) for text in addends) == int(total) == EXPECTED_POINTS[row]
        odds = float(page.inner_text(".parts .total td"))
        assert odds == pytest.approx((1 - probability) / probability, rel=1e-3)
        expect(page.locator(".uncovered")).to_have_count(0 if EXPECTED_COVERED[row] else 1)


@pytest.mark.system
def test_scorecard_shows_points_and_heat_map(open_page):
    page = open_page(make_scorecard())
    assert page.locator(".main-effect h3").all_inner_texts() == ["age", "home"]
    assert page.locator("td[data-label=Points]").all_inner_texts() == ["-25", "0", "+11", "0", "-30", "-7"]
    expect(page.locator(".interactions tbody th div").last).to_have_text(re.compile("^AND age is low"))
    cells = page.locator(".heat-map td")
    colors = cells.evaluate_all("cells => cells.map((cell) => getComputedStyle(cell).backgroundColor)")
    assert [color.endswith(", 0)") for color in colors] == [True, True, True, False]
    expect(cells.last).to_contain_text("+3 points")
    table, plot = (page.locator(selector).first.bounding_box() for selector in (".lines", ".plot"))
    assert table["x"] + table["width"] <= plot["x"] and abs(table["y"] - plot["y"]) < 20


@pytest.mark.system
@pytest.mark.parametrize("width", [1280, 390])
def test_form_marks_case_on_charts(open_page, width):
    page = open_page(make_scorecard())
    page.set_viewport_size({"width": width, "height": 900})
    age, home = page.locator(".main-effect").all()
    page.evaluate(TYPE_CASES, [["50", "1"]])
    assert page.locator(".holds th").all_inner_texts() == ["medium", "high", "rent"]
    page.evaluate(TYPE_CASES, [["60", "1"]])
    for card, text, start, size in ((age, "60", "x", "width"), (home, "rent", "y", "height")):
        tick = card.locator("svg").get_by_text(text, exact=True).bounding_box()
        marker = card.locator(".marker").bounding_box()
        assert marker[start] + marker[size] / 2 == pytest.approx(tick[start] + tick[size] / 2, abs=3)
    page.fill("input", "")
    expect(age.locator(".marker")).to_be_hidden()


@pytest.mark.system
def test_form_multiplies_rate_by_exposure(open_page):
    page = open_page(make_all_relations_regressor("poisson")[0])
    page.fill("#exposure input", "2.5")
    rate = float(page.get_attribute(".decision", "data-prediction"))
    assert float(page.get_attribute(".exposure-total", "data-total")) == pytest.approx(2.5 * rate)
    page.fill("#exposure input", "-1")
    expect(page.locator("#result")).to_contain_text("years must be a number")


def test_scorecard_section_aligns_reordered_lines():
    model = make_scorecard()
    base = model.predictor
    words = base.words | {"home": (Word("own", categories=("own",), others=True), base.words["home"][1])}
    table = base.pair_tables[0]
    base = replace(base, words=words, pair_tables=(replace(table, rows=table.columns, columns=table.rows),))
    section = ScorecardSection(ModelFormatter(replace(model, predictor=base)), {})
    card = section.build_effect_cards()[1]
    assert [row[:2] for row in card.tables[0].rows] == [["rent", "-30"], [ANY, "0"]]  # "own" is printed last.
    assert card.chart.y.ticks[0][1] == "rent" and json.loads(card.marker_data)["conditions"][0]["members"] == [1]
    name, cells = section.build_heat_maps()[0].rows[0]
    assert name == "rent" and [cell.points for cell in cells] == ["", "+3"]


def test_effect_stability_is_signed_correlation():
    model = make_scorecard()
    base = model.predictor
    reversed_rules = tuple(replace(rule, label=1 - rule.label) for rule in base.rules)
    folds = [
        model,
        replace(model, predictor=replace(base, rules=reversed_rules)),
        replace(model, predictor=replace(base, rules=base.rules[:2]).drop_empty_tables()),
    ]
    rows = pa.table({"age": [20, 30, 50, 70], "home": ["own", "rent", "rent", "own"]})
    stability = compute_effect_stability(model, folds, rows)
    assert stability == {"age": pytest.approx([1, -1, 1]), "home": pytest.approx([1, -1, 0])}


def test_summary_lists_stable_columns_first():
    model = make_scorecard()
    effects = tuple(
        replace(
            e, lines=tuple(replace(line, share=0.3, rates=(r, 1 - r)) for line, r in zip(e.lines, rates, strict=True))
        )
        for e, rates in zip(model.predictor.main_effects, [(0.3, 0.2, 0.1), (0.1, 0.4)], strict=True)
    )
    formatter = ModelFormatter(replace(model, predictor=replace(model.predictor, main_effects=effects)))
    held_out = HeldOutResults(None, [], None, False, effect_stability={"age": [0.9, 0.1, 0], "home": [1, 1, 0]})
    first, second = _format_top_effects(held_out, formatter, PhraseFormatter(formatter))
    assert first == "40% of rows where home is rent are bad, against 10% where it is own. Found again in 2 of 3 folds."
    assert "where age is" in second and "1 of 3" in second
