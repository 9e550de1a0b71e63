"""Tests of `monitor`, `evaluate model=` and `diff`."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from pyarrow import csv

from benchmarks.tables import make_loans
from fuzzy_core import load
from tests.samples import make_fast_estimator, make_mixed_table

ROOT = Path(__file__).parents[3]
RELEASED = ROOT / "tests" / "fuzzy_core" / "model" / "released"
MARKUP_NAME = "<img src=x> 5%"
JUNE = ("data.path=june.csv", "tracking=none")


def make_month(rows, seed):
    return make_loans(rows, seed).rename_columns({"card_usage": MARKUP_NAME}).to_pandas()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    X = make_month(4000, 0).drop(columns=["customer_id", "region"])
    y = X.pop("class")
    make_fast_estimator("hedge").fit(X, y).save(directory / "old.json")
    make_fast_estimator("rough_tree", language="vi", threshold={"default": 0.3}).fit(X, y).save(directory / "new.json")
    make_fast_estimator("hedge_regressor", max_rules=4).fit(
        X.drop(columns="age"), X["age"] + 30 * (X["arrears"] > 0)
    ).save(directory / "number.json")
    return directory


@pytest.fixture
def june(tmp_path):
    rows = make_month(2000, 1)
    rows[MARKUP_NAME] = rows[MARKUP_NAME] ** 0.5
    rows["region"] = rows["region"].str[:2].replace("R0", "<b>north</b>")
    rows.to_csv(tmp_path / "june.csv", index=False)
    return rows


def read_json(file):
    return json.loads(Path(file).read_text("utf-8"))


def test_monitor_unlabeled_table(hedgerules, models, june, store):
    june.drop(columns="class").to_csv("july.csv", index=False)
    out = hedgerules("monitor", f"model={models}/old.json", "data.path=july.csv", "output=drift").out
    actual, expected = read_json("drift/drift.json"), load(models / "old.json").monitor(june)
    assert actual["drifted"] == [MARKUP_NAME] and f"drifted: “{MARKUP_NAME}”" in " ".join(out.split())
    assert (actual["psi"], actual["score_psi"]) == (expected.psi, expected.score_psi)
    page = Path("drift/drift.html").read_text("utf-8")
    assert "<svg" in page and "<img" not in page and "<script" not in page
    (run,) = store.search_runs([store.get_experiment_by_name("hedgerules").experiment_id], "params.table = 'july'")
    assert run.info.status == "FINISHED" and run.data.metrics["max_psi"] == actual["psi"][MARKUP_NAME]
    assert sum(name.startswith("psi/") for name in run.data.metrics) == len(actual["psi"])
    assert {file.path for file in store.list_artifacts(run.info.run_id)} == {"drift.json", "drift.html"}


def test_monitor_format_1_with_reference(hedgerules):
    csv.write_csv(make_mixed_table(300), "then.csv")
    make_mixed_table(300, 1).to_pandas().eval("size = size + 1").to_csv("june.csv", index=False)
    command = "monitor", f"model={RELEASED}/1-hedge.json", *JUNE, "output=drift"
    assert "reference=TABLE" in hedgerules(*command, status=2).err
    hedgerules(*command, "reference=then.csv")
    assert read_json("drift/drift.json")["drifted"] == ["size"]
    hedgerules("evaluate", *command[1:])
    assert read_json("drift/evaluation.json")["rules"][0]["share_then"] is None


def test_evaluate_saved_model_by_segment(hedgerules, models, june, tmp_path):
    arguments = f"model={models}/old.json", *JUNE, "by=[region,housing,months]"
    out = hedgerules("evaluate", *arguments, f"output={tmp_path.as_uri()}/june").out
    expected = load(models / "old.json").evaluate(june, june["class"], by=["region", "housing", "months"])
    assert read_json("june/metrics.json") == expected.metrics and {"rows", "accuracy", "auc"} < set(expected.metrics)
    actual = read_json("june/evaluation.json")
    pd.testing.assert_frame_equal(pd.DataFrame(actual["segments"]), expected.segments.reset_index())
    assert actual["cutoffs"] == expected.build_cutoff_records()
    assert all(part in out for part in ("Calibration", "largest KS", "then and now", "By region", "<b>north</b>"))
    assert "<b>" not in Path("june/evaluation.html").read_text("utf-8")


@pytest.mark.integration
@pytest.mark.parametrize("model", ["new", "number"])
def test_checks_shard_invariance(hedgerules, models, june, model):
    label = ["data.target=age"] * (model == "number")
    for shards in (1, 3):
        arguments = f"model={models}/{model}.json", *JUNE, "engine=local", f"engine.shards={shards}", f"output={shards}"
        hedgerules("monitor", *arguments)
        out = hedgerules("evaluate", *arguments, *label, "by=[region,income]").out
    assert ("RMSE" if model == "number" else "Hiệu chuẩn") in out
    assert len(files := list(Path("1").iterdir())) == 5
    assert all(file.read_bytes() == Path("3", file.name).read_bytes() for file in files)


def test_diff_writes_flipped_rows(hedgerules, models, june, monkeypatch):
    monkeypatch.setattr("pipeline.commands.diff.DIFF_PART_ROWS", 600)
    pair = f"old={models}/new.json", f"new={models}/old.json"
    out = hedgerules("diff", *pair, *JUNE, "keep=[customer_id]", "output=flips.csv").out
    expected = load(models / "new.json").diff(load(models / "old.json"), june).flips
    actual = pd.read_csv("flips.csv", index_col="row")
    assert actual.pop("customer_id").tolist() == june["customer_id"][expected.index].tolist()
    pd.testing.assert_frame_equal(actual, expected, check_names=False)
    assert f"{len(expected)} of 2,000 decisions flip" in out and "Their thresholds or costs differ" in " ".join(
        out.split()
    )
    same = hedgerules("diff", f"old={models}/number.json", f"new={models}/number.json", *JUNE).out
    assert "0 changed, 0 added, 0 dropped" in same and "0 of 2,000 estimates" in same


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("monitor model={old}", "needs data.path"),
        ("monitor model={old} data.path=thin.csv", "no column"),
        ("monitor model={old} data.path=empty.csv", "no rows"),
        ("monitor model={old} data.path=june.csv limit=0", "limit must be a positive PSI"),
        ("evaluate model={old} data.path=june.csv by=[regoin]", "Did you mean 'region'"),
        ("evaluate model={old} data.path=june.csv output=trained", "holds a model"),
        ("evaluate model={old} data.path=june.csv folds=3", "no setting 'folds'"),
        ("evaluate -m model={old} data.path=june.csv", "does not go with model="),
        ("diff old={old} new={models}/number.json", "a class and the other a number"),
        ("diff old={old} new={released}/1-chi.json", "no class in common"),
        ("diff old={old} new={old} output=flips.csv", "need data.path"),
    ],
)
def test_checks_invalid_arguments(hedgerules, models, june, arguments, cause):
    june[["age", "class"]].to_csv("thin.csv", index=False)
    june[:0].to_csv("empty.csv", index=False)
    Path("trained").mkdir()
    Path("trained/model.json").touch()
    argv = [word.format(old=models / "old.json", models=models, released=RELEASED) for word in arguments.split()]
    assert cause in hedgerules(*argv, "tracking=none", status=2).err


@pytest.mark.system
@pytest.mark.parametrize("width", [390, 1280])
def test_check_pages_fit_viewport(hedgerules, models, june, browser, width):
    hedgerules("monitor", f"model={models}/old.json", *JUNE, "output=out")
    hedgerules("evaluate", f"model={models}/old.json", *JUNE, "by=[region]", "output=out")
    page = browser.new_page(viewport={"width": width, "height": 800})
    for name in ("drift", "evaluation"):
        page.goto(Path(f"out/{name}.html").resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg").count() >= 2 and not page.locator("img, b").count()
    page.close()


def test_monitoring_docs_commands(hedgerules, store):
    for seed, name in enumerate(("loans", "june", "july")):
        csv.write_csv(make_loans(600, seed).rename_columns({"class": "status", "customer_id": "id"}), f"{name}.csv")
    fast = "validation=none", "report=false", "learner.generations=0"
    hedgerules("train", "data.path=loans.csv", "output=out", "tracking=none", *fast)
    for line in re.findall(r"^hedgerules (.*)", (ROOT / "docs" / "monitoring.md").read_text("utf-8"), re.M):
        hedgerules(*shlex.split(line), *(("tracking=none", *fast) if line.startswith("train") else ()))
    assert all(Path(file).exists() for file in ("june/evaluation.html", "drift/drift.json", "flips.csv"))
