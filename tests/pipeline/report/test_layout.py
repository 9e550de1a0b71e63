"""Check the report, evaluation and drift pages in a browser, on a laptop and on a phone."""

import re

import numpy as np
import pytest

from fuzzy_core import load
from pipeline.report.drift import render_drift_html
from pipeline.report.evaluation import EvaluationReport

pytestmark = pytest.mark.system

VIEWPORTS = ({"width": 1280, "height": 800}, {"width": 390, "height": 844})
FIND_LAYOUT_FAULTS = r"""() => {
  const MIN_FONT_SIZE = 10.5, faults = [], width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("horizontal overflow");
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = document.createRange();
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, text = node.data.trim();
    if (!text || !parent.checkVisibility() || parent.closest(".settings")) continue;
    range.selectNodeContents(node);
    const box = range.getBoundingClientRect(), svg = parent.closest("svg");
    const scale = svg ? svg.getBoundingClientRect().width / svg.viewBox.baseVal.width : 1;
    const size = scale * parseFloat(getComputedStyle(parent).fontSize);
    if (size < MIN_FONT_SIZE) faults.push(`${size.toFixed(1)} px: ${text}`);
    if (box.left < 0 || box.right > width) faults.push(`clipped: ${text}`);
    if (text.includes("…")) faults.push(`truncated: ${text}`);
    for (const { index, 0: word } of node.data.matchAll(/[\p{L}\d]+/gu)) {
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      if (range.getClientRects().length > 1) faults.push(`broken word: ${word} in ${text}`);
    }
  }
  for (const table of document.querySelectorAll("table:not(.recurrence)")) {
    const texts = [...table.querySelectorAll("td")].map((cell) => cell.textContent.trim());
    const decimals = texts.map((text) => /^[<>]?\d+[.,]?(\d*)%$/.exec(text)?.[1].length);
    if (new Set(decimals.filter((count) => count !== undefined)).size > 1) faults.push(`uneven precision: ${texts}`);
  }
  return faults;
}"""
LONG_NAME = "Horizontal_Distance_To_The_Nearest_Fire_Point_In_Metres"
LONG_CATEGORY = "Bank transfer (automatic), agreed by telephone"
CLASSES = ["Aspen", "Cottonwood/Willow", "Douglas-fir", "Krummholz", "Lodgepole Pine", "Ponderosa Pine", "Spruce/Fir"]
REGRESSION_OVERRIDES = ["data.target=status", "data.exposure=years", "learner.loss=poisson", "validation=holdout"]


def create_rows(credit, task):
    rows = credit.replace({"purpose": {"boat": LONG_CATEGORY}}).astype({"opened": "datetime64[s]"})
    if task == "multiclass":
        rows["status"] = np.take(CLASSES, (rows["debt"].rank(pct=True) * 6.99).astype(int))
    elif task == "regression":
        rng = np.random.default_rng(0)
        rows["years"] = rng.uniform(0.5, 1, len(rows))
        rows["status"] = rng.poisson(rows["years"] * rows["debt"] / 10)
    return rows.rename(columns={"debt": LONG_NAME})


def find_page_faults(page, name):
    faults = []
    for viewport in VIEWPORTS:
        page.set_viewport_size(viewport)
        faults += [f"{name} at {viewport['width']}: {fault}" for fault in page.evaluate(FIND_LAYOUT_FAULTS)]
        finding = page.locator("#summary li, #summary p").first.bounding_box()
        assert finding["y"] + finding["height"] < viewport["height"] * 0.6
    return faults


@pytest.mark.parametrize(
    ("learner", "task", "overrides"),
    [
        ("hedge", "binary", ["learner.costs.bad.good=5", "learner.language=vi"]),
        ("hedge", "multiclass", ["learner.generations=0", "validation=holdout"]),
        ("hedge_regressor", "regression", REGRESSION_OVERRIDES),
        ("rough_tree", "binary", []),
        ("neighborhood", "multiclass", ["validation=none"]),
    ],
)
def test_pages_are_legible(train, credit, browser, learner, task, overrides):
    rows = create_rows(credit, task)
    report = train(*overrides, rows=rows, learner=learner)
    estimator, X = load("out/model.json"), rows.drop(columns="status")
    exposure = {"exposure": rows["years"]} if task == "regression" else {}
    evaluation = EvaluationReport(estimator.evaluate(X, rows["status"], by="purpose", **exposure))
    drift = estimator.monitor(X.assign(**{LONG_NAME: X[LONG_NAME] / 2, "purpose": LONG_CATEGORY}))
    faults = []
    with browser.new_page() as page:
        for name, text in (("evaluation", evaluation.render_html("june")), ("drift", render_drift_html(drift, "june"))):
            page.set_content(text)
            faults += find_page_faults(page, name)
        page.goto(report.as_uri())
        faults += find_page_faults(page, "report")
        assert not faults, "\n".join(faults)
        page.set_viewport_size(VIEWPORTS[0])
        for card in page.locator(".main-effect").all():
            table, plot = (card.locator(selector).bounding_box() for selector in ("table", ".plot"))
            assert table["x"] + table["width"] <= plot["x"] and abs(table["y"] - plot["y"]) < 20
        assert all(cell.bounding_box()["width"] > 500 for cell in page.locator(".rules .premise").all()[:1])
        for media, width in (("screen", 770), ("print", 688)):  # MLflow's artifact viewer, and A4 inside its margins.
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(media=media)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        if learner == "rough_tree":
            assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 15
