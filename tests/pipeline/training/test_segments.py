import re
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def by_branch(credit, quick, tmp_path):
    """Return overrides that split the scores by an ignored column, and each branch's row count and rate of bad."""
    rows = credit.assign(branch=np.array(["east", "west", "west"])[credit.index % 3])
    rows.to_csv(tmp_path / "credit.csv", index=False)
    rows.assign(debt=rows["debt"] + 3.33).to_csv(tmp_path / "test.csv", index=False)
    expected = rows["status"].eq("bad").groupby(rows["branch"]).agg(["size", "mean"])
    return [*quick, "data.target=status", "data.ignore=[branch]", "by=[Branch]", "folds=2"], expected


@pytest.mark.parametrize("run", ["evaluate", "train validation=cross", "train data.test_path=test.csv"])
def test_scores_split_by_ignored_column(hedgerules, by_branch, run):
    overrides, expected = by_branch
    command, *extra_overrides = run.split()
    out = hedgerules(command, *overrides, "validation=auto", "learner.threshold.bad=0.5", *extra_overrides).out
    for branch, row_count, rate in expected.itertuples():
        assert re.search(rf"{branch} +{row_count} +{rate:.1%}", out)


@pytest.mark.integration
def test_report_has_segment_tables(hedgerules, by_branch):
    hedgerules("train", *by_branch[0], "validation=cross", "report=true")
    page = Path("out/report.html").read_text("utf-8")
    assert all(part in page for part in ("Cut-offs", "largest KS", "Rows in groups", "By branch", ">west<"))


def test_regression_scores_split_by_column(hedgerules, by_branch):
    overrides = "learner=hedge_regressor", "data.target=debt", "validation=cross"
    assert re.search(r"branch +Rows +Actual +Predicted +RMSE", hedgerules("train", *by_branch[0], *overrides).out)


def test_scores_split_at_cut_points(hedgerules, by_branch, credit):
    out = hedgerules("evaluate", *by_branch[0], "validation=auto", "by={debt:[10]}").out
    assert re.search(rf"< 10 +{(credit['debt'] < 10).sum()} ", out)
