import re

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from fuzzy_core import ESTIMATORS

pytestmark = pytest.mark.system

# Type each case into the form, and read back what the page shows.
SCORE_CASES = """cases => cases.map((cells) => {
  for (const label of document.querySelectorAll("#case label")) {
    const field = label.querySelector("input, select"), cell = cells[label.firstChild.textContent];
    const option = (text) => [...field.options].find((each) => each.textContent === text);
    field.value = field.options && cell ? (option(cell) ?? option("(another value)")).value : cell;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const shown = { prediction: document.querySelector(".decision").textContent };
  shown.covered = !document.querySelector(".uncovered");
  for (const bar of document.querySelectorAll(".probability")) {
    shown["p_" + bar.firstChild.textContent] = Number(bar.dataset.share);
  }
  return shown;
})"""


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    yield page
    page.close()


@pytest.fixture
def open_report(page):
    """Return a function that opens a report. Any error, dialog or further request fails the test."""
    errors = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: re.search("^data:|report.html$", request.url) or errors.append(request.url))
    yield lambda report: page.goto(report.as_uri())
    assert not errors


def make_edge_cases(rows):
    """Return rows with missing values, an unseen category and numbers far out of range."""
    cases, random = rows.iloc[:120, 1:-1].astype(object), np.random.default_rng(0)
    cases.iloc[:10, 0], cases.iloc[10:20, 0], cases.iloc[20:30, 3] = 1000, -5, "yacht"
    cases.iloc[-1] = None
    return cases.mask(random.random(cases.shape) < 0.1).fillna("").astype(str).assign(row="a")


def assert_form_matches_predict(page, hedgerules, rows):
    cases = make_edge_cases(rows)
    cases.to_csv("cases.csv", index=False)
    hedgerules("predict", "model=out/model.json", "data.path=cases.csv", "output=scored.parquet")
    actual = pd.DataFrame(page.evaluate(SCORE_CASES, cases.to_dict("records")))
    predicted = pd.read_parquet("scored.parquet").astype({"prediction": str})
    pd.testing.assert_frame_equal(actual, predicted[actual.columns], check_exact=False, rtol=0, atol=1e-12)
    assert actual["prediction"].nunique() > 1


@pytest.mark.parametrize("learner", [learner for learner in ESTIMATORS if learner != "neighborhood"])
def test_form_matches_predict(train, open_report, page, hedgerules, credit, learner):
    rows = credit.assign(status=credit["status"].mask(credit["income"].isna(), "unknown"))
    open_report(train("validation=none", rows=rows, learner=learner))
    assert_form_matches_predict(page, hedgerules, rows)


@pytest.mark.parametrize("decision", ["learner.threshold={bad:0.1}", "learner.costs={bad:{good:9}}"])
def test_form_applies_saved_decision(train, open_report, page, hedgerules, credit, decision):
    open_report(train("validation=none", decision, "learner.conformal_level=0.95"))
    assert_form_matches_predict(page, hedgerules, credit)
    expect(page.locator(".set")).to_contain_text("95.0% prediction set")


def test_form_updates_and_flags_invalid_input(train, open_report, page, credit):
    open_report(train("validation=none", rows=credit.assign(status=np.where(credit["debt"] > 50, "bad", "good"))))
    debt, result = page.locator("#case").get_by_label("debt"), page.locator("#result")
    for typed, decision in (("10", "good"), ("90", "bad")):
        debt.fill(typed)
        expect(page.locator(".decision")).to_have_text(decision)
    debt.fill("1000")
    expect(result).to_contain_text("debt is outside the range")
    debt.clear()
    debt.press("x")
    expect(result).to_have_text("debt cannot be read. Correct it or empty it.")


def test_page_escapes_user_text(train, open_report, page, hedgerules, hostile):
    open_report(train("validation=none", rows=hostile, learner="rough_tree"))
    assert_form_matches_predict(page, hedgerules, hostile)
    expect(page.locator("h1")).to_contain_text(hostile.columns[-1])
    assert page.locator("img, script").count() == 2


def test_report_works_in_mlflow_ui(train, page, mlflow_server, credit):
    from mlflow import MlflowClient

    rows = credit.assign(status=np.where(credit["debt"] > 50, "bad", "good"))
    train("tracking=mlflow", f"tracking.uri={mlflow_server}", "tracking.experiment=report", rows=rows)
    client = MlflowClient(mlflow_server)
    (run,) = client.search_runs(
        [client.get_experiment_by_name("report").experiment_id], "attributes.run_name = 'hedge on rows'"
    )
    page.set_default_timeout(90_000)
    page.goto(f"{mlflow_server}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts")
    page.get_by_text("report.html", exact=True).first.click()
    report = page.frame_locator("iframe")
    for typed, decision in (("10", "good"), ("90", "bad")):
        report.locator("#case").get_by_label("debt").fill(typed)
        expect(report.locator(".decision")).to_have_text(decision)
    report.get_by_role("link", name="Held-out results").click()
    expect(report.get_by_role("img", name="Decisions against the truth")).to_be_in_viewport()
