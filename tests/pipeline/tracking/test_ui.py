import json
import queue
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from mlflow import MlflowClient
from playwright.sync_api import expect

from tests.gateway import run_proxy

TIMEOUT_SECONDS = 300
TRAINING = ("validation=holdout", "report=false", "engine=local")
MONTHS = ("2026-04", "2026-05", "2026-06")
CREDIT_RUNS = ("hedge on credit", "max_lines=6, hedge on credit")
LONG_DISTRICTS = [f"{side}_of_the_State_University_and_the_Railroad" for side in ("North", "South", "East", "West")]


def test_ui_requires_store(hedgerules):
    assert "no MLflow store" in hedgerules("ui", status=2).err


def test_ui_requires_free_port(hedgerules, store):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is in use" in hedgerules("ui", f"port={listener.getsockname()[1]}", status=2).err


@pytest.fixture
def context(browser):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(TIMEOUT_SECONDS * 1000)
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    yield context
    expect.set_options(timeout=None)
    context.close()


def record_credit_runs(hedgerules, credit, client, *tracking):
    """Train two models on credit.csv, then check the first by its alias on three months, out of order."""
    credit.to_csv("credit.csv", index=False)
    training = ("train", "data.path=credit.csv", "learner.generations=0", *TRAINING, *tracking)
    hedgerules(*training, "output=out/0", "tracking.register=risk")
    hedgerules(*training, "output=out/1", "learner.max_lines=6")
    client.set_registered_model_alias("risk", "champion", "1")
    for index in (1, 0, 2):
        Path(MONTHS[index]).mkdir()
        credit.assign(debt=credit["debt"] / (1 + index)).to_csv(f"{MONTHS[index]}/data.csv", index=False)
        for command in ("monitor", "evaluate"):
            hedgerules(command, "model=models:/risk@champion", f"data.path={MONTHS[index]}/data.csv", *tracking)


def record_house_runs(hedgerules):
    """Train two regressors that differ only in the size of one effect."""
    district = np.resize(LONG_DISTRICTS, 200)
    for effect in (19_700, 17_200):
        price = 100_000 + effect * (district == LONG_DISTRICTS[0]) + np.random.default_rng(0).normal(0, 10, 200)
        pd.DataFrame({"district": district, "price": price}).to_csv("houses.csv", index=False)
        hedgerules("train", "data.path=houses.csv", "learner=hedge_regressor", "learner.generations=0", *TRAINING)


def parse_links(lines):
    return dict(line.strip().split(": ", 1) for line in lines)


@contextmanager
def run_ui():
    """Yield a function that reads printed lines. Check that the UI uses only loopback, and prints no error."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command, lines = [sys.executable, "-m", "pipeline", "ui", f"port={port}"], queue.Queue()
    with Path("ui.err").open("w") as errors:
        ui = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
    threading.Thread(target=lambda: [*map(lines.put, ui.stdout)], daemon=True).start()
    try:
        assert f"http://127.0.0.1:{port}" in lines.get(timeout=TIMEOUT_SECONDS)
        assert {c.laddr.ip for c in ui.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        yield lambda count: [lines.get(timeout=TIMEOUT_SECONDS) for _ in range(count)]
        assert requests.get(f"http://127.0.0.1:{port}/ajax-api/3.0/mlflow/assistant/providers").status_code == 404
    finally:
        ui.terminate()
    assert ui.wait() == 0 and lines.empty() and not Path("ui.err").read_text()


def get_chart(page, index):
    return page.locator(".js-plotly-plot").nth(index)


def assert_credit_comparison(page):
    for index, name in enumerate(("auc", "lines")):
        bars = get_chart(page, index).locator(".bartext")
        expect(bars).to_have_count(len(CREDIT_RUNS))
        expected = [json.loads(file.read_text())[name] for file in Path("out").glob("*/metrics.json")]
        assert sorted(map(float, bars.all_text_contents())) == pytest.approx(sorted(expected), abs=0.01)
        expect(bars.last).to_be_in_viewport(ratio=0.9)
    colors = get_chart(page, 0).locator(".point path").evaluate_all("bars => bars.map(bar => bar.style.fill)")
    assert len(set(colors)) == len(CREDIT_RUNS)
    for name in CREDIT_RUNS:
        expect(page.get_by_role("link", name=name, exact=True)).to_be_in_viewport()
    expect(page.get_by_role("link", name="risk v1")).to_have_count(0)


def assert_monthly_lines(page):
    def read_results(pattern):
        return [json.loads(file.read_text()) for file in sorted(Path("outputs").glob(pattern))]

    drift = [max(result["psi"].values()) for result in read_results("monitor-*/drift.json")]
    scores = [result["auc"] for result in read_results("evaluate-*/metrics.json")]
    for index, expected in enumerate((drift, scores)):
        chart = get_chart(page, index)
        expect(chart.locator(".scatterlayer .point")).to_have_count(len(MONTHS))
        expect(chart.locator(".scatterlayer .js-line").first).to_be_in_viewport(ratio=0.9)
        expect(chart.locator(".xtick").first).to_contain_text("2026")
        assert chart.evaluate("chart => chart.data.find(line => line.y?.length).y") == pytest.approx(expected)
    for month in MONTHS:
        expect(page.get_by_role("link", name=f"{month}/data: monitor risk v1")).to_be_in_viewport()
    expect(page.get_by_role("link", name="on credit")).to_have_count(0)


def assert_status_in_viewport(page, run_name, description):
    page.get_by_role("link", name=run_name, exact=True).click()
    expect(page.locator("pre", has_text=description)).to_be_visible()
    expect(page.get_by_text("Finished", exact=True)).to_be_in_viewport(ratio=1)


def assert_compare_shows_effects(page):
    for row in page.locator("[role=row]", has_text="on houses").all():
        row.get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    cells = page.locator("tr.diff-row", has_text=f"for {LONG_DISTRICTS[0]}").locator("td")
    expect(cells).to_have_count(2)
    effects = [float(text.split()[0].replace(",", "")) for text in cells.all_text_contents()]
    assert sorted(effects) == pytest.approx([17_200, 19_700], rel=0.01)


@pytest.mark.system
def test_ui_views_on_sqlite(hedgerules, store, credit, context):
    record_credit_runs(hedgerules, credit, store)
    hedgerules("train", "data.path=credit.csv", "data.target=stats", "learner=chi", *TRAINING, status=2)
    hedgerules("train", "data.path=cerdit.csv", *TRAINING, status=2)
    with run_ui() as read_lines:
        links = parse_links(read_lines(2))
        assert list(links) == ["Runs on credit", "risk over time"]
        credit_page, page = context.new_page(), context.new_page()
        credit_page.goto(links["Runs on credit"])
        assert_credit_comparison(credit_page)
        expect(credit_page.locator("[role=row]").get_by_text("failed: ")).to_be_in_viewport()

        record_house_runs(hedgerules)
        page.goto(parse_links(read_lines(1))["Runs on houses"])
        assert_status_in_viewport(page, "hedge_regressor on houses (2)", LONG_DISTRICTS[1])
        page.go_back()
        expect(get_chart(page, 0).locator(".bartext")).to_have_text(["1.00", "1.00"])
        assert_compare_shows_effects(page)

        page.goto(links["risk over time"])
        assert_monthly_lines(page)
        page.close()
        credit_page.reload()
        assert_credit_comparison(credit_page)
        credit_page.close()


@pytest.mark.system
def test_ui_views_on_tracking_server(hedgerules, mlflow_server, credit, context):
    tracking = f"tracking.uri={mlflow_server}", "tracking.experiment=views"
    record_credit_runs(hedgerules, credit, MlflowClient(mlflow_server), *tracking)
    with run_proxy(mlflow_server, lambda path: 403 if "set-experiment-tag" in path else None) as read_only_uri:
        result = hedgerules("ui", *tracking, f"tracking.uri={read_only_uri}")
    assert "could not be saved" in result.err and result.out.count("searchFilter=") == 2

    links = parse_links(hedgerules("ui", *tracking).out.splitlines())
    context.add_init_script("localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')")
    page = context.new_page()
    page.goto(links["risk over time"])
    assert_monthly_lines(page)
    page.goto(links["Runs on credit"])
    assert_credit_comparison(page)
    assert_status_in_viewport(page, "hedge on credit", "debt")
