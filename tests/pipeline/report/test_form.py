"""Test the what-if form in a browser, on directly constructed models."""

import numpy as np
import pytest
from markupsafe import Markup
from msgspec.structs import replace
from playwright.sync_api import expect

from fuzzy_core.dataset.profiling import Distribution
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.model import Phrasing
from fuzzy_core.model.rule_base import Rule
from pipeline.report.phrases import PAGE_DIRECTORY
from pipeline.report.rendering import _create_jinja_environment
from pipeline.report.what_if import FormField, _build_form_field, serialize_scoring_data
from tests.spelled import (
    INVALID_CASES,
    TEXT_CASES,
    encode_expected_value,
    make_all_relations_model,
    make_all_relations_regressor,
    make_number_column,
    make_probe_model,
    make_rule_model,
)

pytestmark = pytest.mark.system

TYPE_CASES = """cases => cases.map((cells) => {
  document.querySelectorAll("#case input, #case select").forEach((field, index) => {
    field.value = cells[index];
    field.dispatchEvent(new Event("input", { bubbles: true }));
  });
  return Number(document.querySelector(".probability[data-label='1']")?.dataset.share ?? -1);
})"""


@pytest.fixture
def page(browser):
    page = browser.new_page()
    yield page
    page.close()


@pytest.fixture
def open_form(page, tmp_path):
    def render_and_open(model):
        fields = [FormField(column, "", "") for column in model.scorer.columns]
        scoring = Markup(serialize_scoring_data(model, model.scorer))
        body = (
            _create_jinja_environment(ModelFormatter(model))
            .get_template("what_if.html")
            .render(fields=fields, scoring=scoring)
        )
        script = (PAGE_DIRECTORY / "what_if.js").read_text("utf-8")
        (tmp_path / "form.html").write_text(f'<meta charset="utf-8">{body}<script>{script}</script>', "utf-8")
        page.goto((tmp_path / "form.html").as_uri())

    return render_and_open


def test_form_parses_text_like_predict(page, open_form):
    for name, (column, cells) in TEXT_CASES.items():
        if column.is_numeric:
            has_commas = column.notation.decimal == ","
            open_form(model := replace(make_probe_model(column), phrasing=Phrasing("vi" if has_commas else "en")))
            expected = model.classify_values(
                np.array([[encode_expected_value(column, value) for value in cells.values()]], float)
            )
            actual = page.evaluate(TYPE_CASES, [[cell] for cell in cells])
            np.testing.assert_allclose(actual, expected.probabilities[:, 1], rtol=0, atol=1e-14, err_msg=name)
    for column, cell in INVALID_CASES:
        open_form(make_probe_model(column))
        page.fill("input", cell)
        expect(page.locator("#result")).to_have_text("x cannot be read. Correct it or empty it.")


@pytest.mark.parametrize(
    ("name", "language", "typed", "expected"),
    [
        ("euros", "en", "4.368,23 €", "Read as 4368.23 €"),
        ("euros", "vi", "14368.23", "Đọc là 14.368,23 €"),
        ("percent", "en", "0.07", "Read as 7%"),
        ("markers", "en", "-7", "Read as blank"),
        ("day first", "en", "1/2/24", "Read as 2024-02-01"),
        ("times", "en", "5:48 PM", "Read as 17:48"),
    ],
)
def test_form_echoes_parsed_value(page, open_form, name, language, typed, expected):
    open_form(replace(make_probe_model(TEXT_CASES[name][0]), phrasing=Phrasing(language)))
    page.fill("input", typed)
    expect(page.locator(".read")).to_have_text(expected)


@pytest.mark.parametrize("language", ["en", "vi"])
@pytest.mark.parametrize("decimal", [".", ","])
def test_form_parses_printed_numbers(page, open_form, language, decimal):
    column = make_number_column(1, 850_000, decimal=decimal, grouped=True, unit="€")
    open_form(model := replace(make_probe_model(column), phrasing=Phrasing(language)))
    formatter = ModelFormatter(model)
    cases = {
        formatter.format_quantity("x", value): value for value in (1, 2.125, 4_500, 250_000, 123_456, 850_000, 990_000)
    }
    cases["250.000 €" if decimal == "," else "250,000 €"] = 250_000  # As the training file wrote it.
    distribution = Distribution(np.empty(0), np.array([2.25]), np.array([[1.0, 0.0]]))
    start = _build_form_field(column, distribution, formatter).initial_value
    assert formatter.localize_number(",") not in start
    expected = model.classify_values(np.array([list(cases.values())], float)).probabilities[:, 1]
    np.testing.assert_allclose(page.evaluate(TYPE_CASES, [[text] for text in cases]), expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize(("curve", "baseline"), [("linear", (0.4, -0.1)), ("s", ())])
def test_form_supports_all_relations(page, open_form, curve, baseline):
    model, rows = make_all_relations_model(curve, baseline)
    open_form(model)
    cases = [["" if np.isnan(value) else f"{value:g}" for value in row] for row in model.encode_batch(rows).T]
    np.testing.assert_allclose(
        page.evaluate(TYPE_CASES, cases), model.classify_batch(rows).probabilities[:, 1], atol=1e-14
    )
    for typed, warnings in (("-9", 0), ("-8", 1)):
        page.fill("input", typed)
        expect(page.locator(".warning")).to_have_count(warnings)


def test_form_lists_weak_rules_of_predicted_class(page, open_form):
    high = (Condition("x", "is", "high"),)
    rules = [Rule(high, 1, 1.0)] * 8 + [Rule(high, 0, 0.5)] * 20
    open_form(make_rule_model([make_number_column(0, 9)], {"x": (Word("high", rises=(1, 2)),)}, rules))
    page.fill("input", "5")
    expect(page.locator(".decision")).to_have_text("bad")
    expect(page.locator(".fired").first).to_contain_text("→ bad")
    expect(page.locator(".against").first).to_contain_text("→ good")


def test_form_consistent_after_wheel_and_history(page, open_form):
    open_form(model := make_probe_model(make_number_column(0, 9)))
    page.fill("input", "5")
    page.hover("input")
    page.mouse.wheel(0, 300)
    expect(page.locator("input")).to_have_value("5")
    page.goto("about:blank")
    page.go_back()
    value = float(page.input_value("input") or "nan")
    actual = float(page.get_attribute(".probability[data-label='1']", "data-share"))
    assert actual == pytest.approx(model.classify_values(np.array([[value]])).probabilities[0, 1])


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_form_shows_regression_interval_and_rules(page, open_form, loss):
    model, rows = make_all_relations_regressor(loss)
    open_form(model)
    expected = model.regress_batch(rows)
    for row in range(0, len(rows), 4):
        page.evaluate(
            TYPE_CASES, [["" if np.isnan(value) else f"{value:g}" for value in model.encode_batch(rows)[:, row]]]
        )
        actual = page.locator(".decision").evaluate("({ dataset }) => `${dataset.prediction},${dataset.ends}`")
        expected_values = [expected.predictions[row], expected.lower[row], expected.upper[row]]
        assert list(map(float, actual.split(","))) == pytest.approx(expected_values, abs=1e-12)
    page.fill("input", "65")
    expect(page.locator(".set")).to_contain_text("90.0% prediction interval")
    expect(page.locator(".lowering").first).to_contain_text("÷" if loss == "poisson" else "\u2212")
    assert ("for one unit of years" in page.inner_text("#result")) == (loss == "poisson")
