import json
import re

import numpy as np
import pandas as pd
import pytest

from tests.pipeline.report.test_rendering import extract_text, list_sections

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def homes():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"area": rng.uniform(30, 200, 400).round(1), "view": rng.choice(["sea", "road", "park"], 400)})
    rows["years"] = rng.uniform(0.5, 2, 400).round(2)
    rows["calls"] = rng.poisson(rows["years"] * np.where(rows["view"] == "sea", 3, 0.5))
    return rows.assign(price=(1000 * rows["area"] + 50_000 * (rows["view"] == "sea")) * rng.gamma(100, 0.01, 400))


def test_regression_report_has_errors_and_baselines(train, homes):
    report = train(rows=homes, learner="hedge_regressor")
    metrics = json.loads(report.with_name("metrics.json").read_text())
    assert {"summary", "scorecard", "scores", "cost", "recurrence", "data"} <= list_sections(report)
    assert "price averages" in extract_text(report, "summary") and f"{metrics['r2']:.3f} R²" in extract_text(
        report, "summary"
    )
    assert "Predicted against actual" in extract_text(report, "scores")
    explained = {
        name: float(share)
        for name, share in re.findall(r"(\w+) (-?[\d.]+)% [\d,]+ [\d,]+", extract_text(report, "cost"))
    }
    assert explained["rules"] == pytest.approx(100 * metrics["r2"], abs=0.5)
    assert explained["rows"] == 0 and min(explained["model"], explained["boosting"]) > 85
    assert not re.search(r"\b(nan|inf|None|class|classes)\b", extract_text(report))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["data.target=calls", "data.exposure=years", "learner.loss=poisson"], "calls for each unit of years averages"),
        (["learner.loss=quantile", "learner.quantile=0.9"], "where the aim is 90%"),
        (["learner.loss=gamma", "learner.conformal_level=0.9", "learner.language=vi"], "Các khoảng dự báo 90% chứa"),
    ],
)
def test_regression_summary_matches_loss(train, homes, overrides, expected):
    report = train(*overrides, "validation=holdout", rows=homes, learner="hedge_regressor")
    assert expected in extract_text(report, "summary") and not re.search(r"\b(nan|inf|None)\b", extract_text(report))
