"""Check that the statistics which commands print or save match their names."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import load
from fuzzy_core.dataset.groups import hash_group_column
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.export.document import export_text
from fuzzy_core.model.serialization import write_model
from fuzzy_core.shards import LocalShards
from pipeline.report import baselines, held_out
from tests.pipeline.report.test_rendering import extract_text


def test_hash_group_column_canonicalizes_values():
    table = pa.table({"customer": ["xy7", "XY7", " Xy7", "xy8", "12", "12.0", ""], "y": list("abababa")})
    rows = load_labeled_data(LocalShards([ArrowSource(table)]), ColumnRoles("y", group="customer")).shards
    (keyed,) = rows.map(hash_group_column, "customer")
    assert pd.factorize(keyed.keys)[0].tolist() == [0, 0, 0, 1, 2, 2, 3] and keyed.keys[-1] == 0


@pytest.mark.integration
def test_cross_validation_rejects_model_directory(hedgerules, quick):
    hedgerules("train", *quick)
    metrics = Path("out/metrics.json").read_bytes()
    assert "holds a model" in hedgerules("evaluate", *quick, "validation=auto", "folds=2", status=2).err
    assert Path("out/metrics.json").read_bytes() == metrics


@pytest.mark.parametrize("settings", [[], ["learner=hedge_regressor", "data.target=debt"]])
@pytest.mark.integration
def test_diff_reports_changed_baseline(hedgerules, quick, settings):
    hedgerules("train", *quick, *settings)
    old = load("out/model.json")
    base = old.model_.predictor
    write_model(
        replace(old.model_, predictor=replace(base, baseline=(base.baseline[0] + 2, *base.baseline[1:]))), "new"
    )
    assert "baseline changed" in " ".join(hedgerules("diff", "old=out", "new=new", "tracking=none").out.split())
    assert "baseline changed" not in hedgerules("diff", "old=out", "new=out", "tracking=none").out
    before, after = old.diff(load("new")).baseline.iloc[0]
    assert (after - before if settings else np.log(after / (1 - after) * (1 - before) / before)) == pytest.approx(2)


@pytest.mark.integration
def test_report_ks_matches_metrics(train, credit):
    is_noise = np.random.default_rng(0).random(len(credit)) < 0.25
    rows = credit.assign(status=np.where(is_noise ^ (credit.status == "bad"), "bad", "good"))
    report = train("folds=4", rows=rows)
    expected = json.loads(report.with_name("metrics.json").read_text())["ks"]
    assert f"{expected:.3f} largest KS" in extract_text(report)


@pytest.mark.integration
def test_date_code_prints_as_date(train, credit):
    rows = credit.assign(opened=credit.opened.where(credit.index % 4 > 0, "9999-12-31"))
    rows["status"] = np.where(rows.opened == "9999-12-31", "bad", "good")
    report = train("validation=none", rows=rows)
    estimator = load("out/model.json")
    reasons = estimator.reasons(rows.drop(columns="status")).to_string()
    for text in (extract_text(report), export_text(estimator.model_), reasons):
        assert "9999-12-31" in text and not re.search("2,?932,?896", text)


@pytest.mark.parametrize(
    "settings",
    [
        {"learner": "hedge", "overrides": ["learner.class_weight=balanced"]},
        {
            "learner": "hedge_regressor",
            "overrides": ["data.target=claims", "data.exposure=years", "learner.loss=poisson"],
        },
    ],
)
@pytest.mark.integration
def test_comparison_uses_same_training_rows(train, credit, monkeypatch, settings):
    compare, compared = held_out._compare_baselines, []

    def record_splits(splits, *arguments):
        compared.extend(splits)
        return compare(splits, *arguments)

    monkeypatch.setattr(held_out, "_compare_baselines", record_splits)
    monkeypatch.setattr(baselines, "MAX_SAMPLE_ROWS", 120)
    random = np.random.default_rng(0)
    rows = credit.assign(years=random.uniform(0.5, 1, len(credit)), claims=random.poisson(credit.debt / 20))
    report = train("data.target=status", *settings["overrides"], rows=rows, learner=settings["learner"])
    assert compared and all(split.model.predictor.rows == len(split.training) < 100 for split in compared)
    assert f"a sample of {len(compared[0].training)} training rows" in extract_text(report, "cost")
    assert not re.search("behind|ahead|no clear difference", extract_text(report, "cost"))


@pytest.mark.integration
def test_comparison_omitted_after_start_from(train, credit):
    train("report=false", "validation=none", rows=credit[:120])
    text = extract_text(train("learner.start_from=out/model.json"))
    assert "How it does on held-out rows" in text and "Gradient boosting" not in text
