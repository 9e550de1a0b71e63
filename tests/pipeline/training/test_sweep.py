"""A sweep's results equal those of running its jobs sequentially, with any launcher."""

import json
import time
from pathlib import Path

import pytest

from pipeline.distributed import engine, executors

SWEEP = ["-m", "seed=0,1,2", "validation=holdout"]


def read_results(directory):
    results = {}
    for file in Path(directory).glob("*/model.json"):
        metrics = json.loads(file.with_name("metrics.json").read_text())
        results[file.parent.name] = file.read_bytes(), metrics["log_loss"]
    return results


def test_sweep_loads_table_once(hedgerules, quick, monkeypatch):
    opened_plans, open_table = [], engine.open_table
    monkeypatch.setattr(
        engine, "open_table", lambda plan, *args: (opened_plans.append(plan), open_table(plan, *args))[1]
    )
    result = hedgerules("train", *quick, *SWEEP)
    assert len(opened_plans) == 1 and len(read_results("out")) == 3
    best = min(read_results("out").items(), key=lambda item: item[1][1])[0]
    assert result.out.splitlines()[-1].startswith("Best run: seed=") and result.out.strip().endswith(best)


@pytest.mark.integration
def test_sweep_in_processes_matches_sequential(hedgerules, quick, monkeypatch):
    hedgerules("train", *quick, *SWEEP, "output=sequential")
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    # Or the driver would finish these short jobs before a process had started.
    monkeypatch.setattr(executors.JobExecutor, "wait_until_ready", lambda self, timeout: time.sleep(timeout))
    result = hedgerules("train", *quick, *SWEEP, "engine=auto", "data.target=status,nothing", status=2)
    assert "up to 2 jobs at a time" in result.err and result.err.count("240 rows") == 1
    assert sorted(read_results("out").values()) == sorted(read_results("sequential").values())


@pytest.mark.parametrize("launcher", [["hydra/launcher=basic"], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]])
@pytest.mark.integration
def test_sweep_with_launcher_matches_sequential(hedgerules, quick, launcher):
    sequential = hedgerules("train", *quick, *SWEEP, "output=sequential")
    result = hedgerules("train", *quick, *SWEEP, *launcher)
    assert read_results("out") == read_results("sequential")
    assert [line[:40] for line in result.out.splitlines()[:4]] == [
        line[:40] for line in sequential.out.splitlines()[:4]
    ]
    assert sorted(path.name for path in Path().iterdir()) == ["credit.csv", "out", "sequential"]


@pytest.mark.integration
def test_sweep_reused_workers_follow_working_directory(hedgerules, quick, monkeypatch):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    hedgerules("train", *quick, *SWEEP, *launcher)
    first = read_results("out")
    Path("elsewhere").mkdir()
    Path("credit.csv").rename("elsewhere/credit.csv")
    monkeypatch.chdir("elsewhere")
    hedgerules("train", *quick, *SWEEP, *launcher)
    assert read_results("out") == first


def test_sweep_does_not_rank_different_targets(hedgerules, quick):
    assert "Best" not in hedgerules("train", "-m", *quick, "validation=holdout", "data.target=status,purpose").out
