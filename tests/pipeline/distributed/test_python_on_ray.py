"""Ray Datasets and sweeps on a cluster that the program has joined."""

import json
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import ray.data

import pipeline
from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.errors import InputError
from pipeline.data import DataSettings
from pipeline.distributed import dataset, engine, scheduler
from pipeline.distributed.engine import EngineManager

# Ray Data uses deprecated APIs, its own and those of pandas.
pytestmark = pytest.mark.filterwarnings("ignore:::ray.data.context", "ignore:::ray.data._internal.pandas_block")


@pytest.fixture(scope="module", autouse=True)
def ray_connection(cluster):
    with EngineManager() as engines:
        engines.connect_to_ray(cluster.address)
        yield


def test_train_on_dataset_matches_file_without_reading_on_driver(hedgerules, quick, credit, monkeypatch):
    hedgerules("train", *quick, "validation=auto", "folds=2")
    hedgerules("predict", "model=out", "data.path=credit.csv", "keep=id", "output=scored.parquet")
    credit = credit.astype({"opened": "datetime64[s]"})
    rows = ray.data.from_arrow([pa.table(credit)[start:stop] for start, stop in [(0, 50), (50, 50), (50, 240)]])
    environment = dict(os.environ)
    with monkeypatch.context() as patch:  # In this process only.
        patch.setattr(dataset.BlockFile, "open", lambda _: pytest.fail("The driver read a block."))
        patch.setattr("pipeline.training.validation.read_table", None)
        learner = HedgeRuleClassifier(generations=3, population=6)
        run = pipeline.train(rows, learner=learner, engine={"shards": 2}, folds=2, tracking="none", report=False)
    assert Path(run.output, "model.json").read_bytes() == Path("out/model.json").read_bytes()
    assert run.metrics["log_loss"] == json.loads(Path("out/metrics.json").read_text())["log_loss"]
    assert ray.is_initialized() and dict(os.environ) == environment

    scored = rows.map_batches(pipeline.Predictor("out", keep=["id"])).to_pandas().sort_values("id", ignore_index=True)
    assert scored.to_dict("list") == pd.read_parquet("scored.parquet").to_dict("list")
    with pytest.raises(InputError, match="stays on its cluster"):
        pipeline.train(rows, engine="local", tracking="none")


@pytest.mark.parametrize("is_large", [False, True])
def test_sweep_on_ray_matches_sequential(hedgerules, quick, monkeypatch, is_large):
    sweep = ["train", "-m", *quick, "seed=0,1,2", "validation=holdout"]
    hedgerules(*sweep, "output=sequential")
    opened_plans, open_table = [], engine.open_table
    monkeypatch.setattr(
        engine, "open_table", lambda plan, *args: (opened_plans.append(plan), open_table(plan, *args))[1]
    )
    monkeypatch.setattr(scheduler, "SMALL_TABLE_CELLS", 0 if is_large else 10**6)
    result = hedgerules(*sweep, "engine=ray", "engine.shards=2", "hydra.launcher.n_jobs=2")
    assert "up to 2 jobs at a time" in result.err and len(opened_plans) == is_large
    files = sorted(Path("sequential").glob("*/model.json"))
    assert len(files) == 3
    for file in files:
        assert Path("out", *file.parts[1:]).read_bytes() == file.read_bytes()


def test_plan_dataset_counts_rows_after_tiny_first_block():
    blocks = [pa.table({"n": range(row_count), "y": ["a"] * row_count}) for row_count in (1, 20_000)]
    with dataset.plan_dataset(DataSettings(), ray.data.from_arrow(blocks)) as plan:
        assert plan.estimated_rows == 20_001
