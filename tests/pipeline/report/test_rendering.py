import html
import json
import re
import subprocess
import sys
from dataclasses import replace
from string import Formatter

import numpy as np
import pandas as pd
import pytest

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.export.formatter import ENGLISH_FORMATTER, TableFormatter
from pipeline.report.phrases import load_phrases
from pipeline.report.rendering import render_report
from tests.fuzzy_core.model.scorecards import make_scorecard

SEARCH_LEARNERS = ("hedge", "ifrg", "opha_sgerd")
FRONT_LEARNERS = ("hedge", "ifrg")


def extract_text(report, section=None):
    page = report.read_text("utf-8")
    if section:
        page = re.search(f'<section id="{section}".*?</section>', page, re.S)[0]
    page = re.sub(r"<(script|style).*?</\1>|<wbr>", "", page, flags=re.S)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def list_sections(report):
    return set(re.findall('<section id="(.*?)"', report.read_text("utf-8")))


def parse_accuracy(report, name):
    return float(re.search(name + r" ([\d.]+)%", extract_text(report, "cost"))[1]) / 100


@pytest.mark.parametrize("learner", ESTIMATORS)
@pytest.mark.integration
def test_report_has_all_sections(train, learner):
    report = train(learner=learner)
    rule_sections = {"what-if", "recurrence"} if learner != "neighborhood" else set()
    rule_sections |= {"scorecard"} if learner == "hedge" else {"rules", "columns"}
    assert list_sections(report) - {"search"} == {"summary", "scores", "cost", "data"} | rule_sections
    text, metrics = extract_text(report), json.loads(report.with_name("metrics.json").read_text())
    assert ("All rows" in text) == learner.endswith("_tree")
    assert ("Search: " in text) == ("search" in list_sections(report)) == (learner in SEARCH_LEARNERS)
    assert ("Accuracy against size" in text) == (learner in FRONT_LEARNERS)
    assert f"{metrics['accuracy']:.1%} Accuracy" in text
    # The comparison rescores the fold models, so equal accuracy implies that it uses the same split.
    assert parse_accuracy(report, "The rules") == pytest.approx(metrics["accuracy"], abs=6e-4)
    assert min(parse_accuracy(report, "Logistic regression"), parse_accuracy(report, "Gradient boosting")) > 0.8
    assert not re.search(r"\b(nan|inf|None)\b", text)


@pytest.mark.integration
def test_report_counts_rules_on_test_rows(train, credit):
    credit[:100].to_csv("test.csv", index=False)
    report = train("data.test_path=test.csv", rows=credit[100:])
    rows = credit[:100].astype({"opened": "datetime64[s]"})
    counts = load("out/model.json").assess(rows.drop(columns="status"), rows["status"]).sums.rule_cases
    cases, correct = counts[0]
    assert cases and f" {cases} {correct / cases:.1%} " in extract_text(report, "rules")
    assert "counterpart" not in extract_text(report) and "the same 100 held-out rows" in extract_text(report)


@pytest.mark.integration
def test_report_omits_empty_leaves_and_gives_units(train):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"zone": rng.choice(["north", "south"], 200), "size": rng.integers(0, 100, 200)})
    rows["kind"] = np.where(rows["zone"] == "north", rng.choice(["a", "b"], 200), rng.choice(["a", "b", "c"], 200))
    rows["y"] = np.where(rows["zone"] == "north", rows["kind"], np.where(rows["size"] > 50, "high", "low"))
    report = train("validation=none", rows=rows, learner="rough_tree")
    rules, text = load("out/model.json").model_.predictor.rules, extract_text(report, "rules")
    empty_count = sum(not rule.cases for rule in rules)
    assert empty_count and f"left out here: {empty_count}." in text and " 0 rows" not in text
    assert report.read_text("utf-8").count('class="premise') == len(rules) - empty_count
    assert not re.search(r"size is (low|medium|high) (?!\()", text + extract_text(report, "summary"))


@pytest.mark.integration
def test_front_table_names_each_saved_model(train, hedgerules):
    report = train("validation=none", learner="ifrg")
    text, listing = extract_text(report, "cost"), " ".join(hedgerules("rules", "model=out/front").out.split())
    paths = sorted(report.with_name("front").iterdir())
    assert len(paths) > 1 and text.count("This model") == 2  # In the chart's legend and in the table.
    for path in paths:
        model = load(path).model_
        figures = f"{model.n_lines} {len(model.used_columns)} {model.reference.training_scores['accuracy']:.1%}"
        assert figures in text and re.search(rf"{figures} [\d. ]+ out/front/{path.name}", listing)
    assert "needs one model" in hedgerules("rules", "model=out/front", "format=csv", status=2).err


def test_table_formatter_has_one_precision():
    formatter = TableFormatter(make_scorecard())
    assert [*map(formatter.format_rate, (0, 1e-4, 0.89, 0.9996, 1))] == ["0.0%", "<0.1%", "89.0%", ">99.9%", "100.0%"]


@pytest.mark.integration
def test_report_notes_missing_validation(train):
    report = train("validation=none")
    assert "not scored on held-out rows" in extract_text(report)
    assert not {"scores", "recurrence"} & list_sections(report) and "Logistic" not in extract_text(report)


@pytest.mark.integration
def test_report_omits_optimistic_folds(train, monkeypatch):
    def render_with_ceiling(outcome, *arguments):
        scores = {"accuracy": 0.5, "balanced_accuracy": 0.5, "log_loss": 0.7}
        return render_report(
            replace(outcome, metrics=scores, validation=replace(outcome.validation, ceiling=scores)), *arguments
        )

    monkeypatch.setattr("pipeline.report.rendering.render_report", render_with_ceiling)
    report = train()
    assert "expect no better" in extract_text(report) and "50.0% Accuracy" in extract_text(report)
    assert not {"scores", "recurrence"} & list_sections(report)


@pytest.mark.integration
def test_report_notes_sampled_baselines(train, monkeypatch):
    monkeypatch.setattr("pipeline.report.baselines.MAX_SAMPLE_ROWS", 100)
    assert re.search(r"a sample of [3-6]\d training rows", extract_text(train("validation=holdout"), "cost"))


@pytest.mark.integration
def test_report_counts_unseen_class(train, credit):
    rows = credit.copy()
    rows.loc[0, "status"] = "fraud"
    assert "0.42% had a class that the scored model did not know" in extract_text(train(rows=rows), "scores")


@pytest.mark.integration
def test_report_without_signal(train):
    rows = pd.DataFrame({"x": [0, 1] * 20, "y": ["a"] * 20 + ["b"] * 20})
    for learner in ("hedge", "rough_tree"):
        assert "Class balance alone 50.0%" in extract_text(train(rows=rows, learner=learner))


@pytest.mark.integration
def test_report_contains_no_training_row(train, credit):
    marked = credit.assign(debt=credit["debt"] + np.random.default_rng(0).integers(10**5, 10**6, len(credit)) / 10**7)
    page = train(rows=marked).read_text("utf-8")
    inner = marked["debt"].sort_values()[1:-1]  # The model records each column's range.
    assert not [value for value in inner if f"{value:.7f}".rstrip("0") in page]
    assert not [name for name in credit["id"] if name in page]


@pytest.mark.integration
def test_report_omits_unused_column_values(train, credit):
    rows = credit.assign(status=np.where(credit["debt"] > 50, "bad", "good"), ward=["oncology", "maternity"] * 120)
    page = train("learner.max_rules=2", "data.target=status", rows=rows).read_text("utf-8")
    assert "ward" in page and "oncology" not in page


@pytest.mark.integration
def test_summary_has_rules_threshold_and_recall(train, credit):
    rows = credit.assign(status=np.where(np.arange(len(credit)) % 7, credit["status"], "bad"))
    rows[:100].to_csv("test.csv", index=False)
    text = extract_text(train("data.test_path=test.csv", "learner.costs.bad.good=4", rows=rows[100:]), "summary")
    test = rows[:100].astype({"opened": "datetime64[s]"})
    flagged = load("out/model.json").predict(test.drop(columns="status")) == "bad"
    bad = (test["status"] == "bad").to_numpy()
    recall, alarms = (
        ENGLISH_FORMATTER.format_rate(flagged[bad].mean()),
        ENGLISH_FORMATTER.format_rate(flagged[~bad].mean()),
    )
    assert "of rows where debt is " in text and "flagged as bad once its probability passes 20.0%" in text
    assert f"caught {recall} of the true bad rows, and wrongly flagged {alarms} of the good rows" in text
    assert f"cost {(4 * (bad & ~flagged) + (flagged & ~bad)).mean():g} a row" in text


@pytest.mark.integration
def test_summary_starts_with_leakage_warning(train, credit):
    text = extract_text(train("data.target=status", rows=credit.assign(letters=credit["status"] == "bad")), "summary")
    assert text.startswith("In short Column 'letters' alone gives the class away")


@pytest.mark.integration
def test_held_out_rates_use_weights(train):
    rows = pd.DataFrame({"job": ["x"] * 10 + ["y"] * 30, "w": 1, "y": ["bad"] * 8 + ["good"] * 32})
    rows = pd.concat([rows] * 5, ignore_index=True)
    rows.loc[rows["y"] == "good", "w"] = 2
    pd.concat([rows] * 2).to_csv("test.csv", index=False)
    text = extract_text(train("data.test_path=test.csv", "data.weight=w", rows=rows, learner="rough_tree"), "rules")
    assert " 50 66.7% 100 66.7% " in text and "count rows by their weight" in text


@pytest.mark.parametrize("learner", ["hedge", "pythagorean_tree", "neighborhood"])
@pytest.mark.integration
def test_report_in_vietnamese(train, learner):
    report = train("learner.language=vi", "learner.costs.bad.good=2.5", learner=learner)
    page = re.sub('<p class="note settings">.*?</p>', "", report.read_text("utf-8"), flags=re.S)
    report.write_text(page + " ".join(re.findall('data-label="(.*?)"', page)), "utf-8")
    text = extract_text(report).replace("trong rows", "")  # The table's name.
    assert '<html lang="vi">' in page and "2,5" in text
    assert not re.findall(r"(?i)\b(?:the|of|and|is|rows?|rules?|cases?|blank|right|number|category)\b(?!\.txt)", text)
    assert not re.findall(r"\d\.\d{1,2}\b|\b0\.\d", text.rpartition("Tạo bởi")[0])


def test_phrase_files_have_same_placeholders():
    def get_placeholders(language):
        texts = {key: text for key, text in load_phrases(language).items() if not key.startswith("notices.")}
        return {key: {part[1] for part in Formatter().parse(text)} - {None} for key, text in texts.items()}

    assert get_placeholders("vi") == get_placeholders("en")


@pytest.mark.integration
def test_report_escapes_control_characters(train, credit):
    report = train("validation=none", rows=credit.rename(columns={"debt": "debt\x1b[2J"}))
    assert "debt\\x1b[2J" in extract_text(report, "scorecard")
    assert "\x1b" not in report.read_text("utf-8") + report.with_name("rules.txt").read_text("utf-8")


@pytest.mark.integration
def test_report_escapes_user_text(train, hostile):
    report = train(rows=hostile)
    page = report.read_text("utf-8")
    assert page.count("<script") == page.count("</script") == 2
    assert not re.search("<img|<svg onload|<b>status|<!--", page)
    assert all(name in extract_text(report, "what-if") for name in (hostile.columns[1], hostile.columns[4]))


@pytest.mark.integration
def test_report_is_shard_invariant(train):
    assert train("engine.shards=1").read_bytes() == train("engine.shards=7").read_bytes()


@pytest.mark.integration
def test_stale_report_is_removed(train):
    assert train("validation=none", learner="chi").exists()
    assert not train("validation=none", "report=false", learner="chi").exists()


@pytest.mark.integration
def test_report_import_defers_matplotlib():
    check = "import sys, pipeline.report.rendering, fuzzy_core.estimators.base; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
