import json
from pathlib import Path

import pytest

from pipeline.training import validation


def read_scores(directory):
    metrics = json.loads(Path(directory, "metrics.json").read_text())
    return {name: value for name, value in metrics.items() if not name.endswith("seconds")}


@pytest.mark.integration
def test_evaluate_matches_train_metrics(hedgerules, quick):
    hedgerules("train", *quick, "validation=auto", "folds=3")
    hedgerules("evaluate", *quick, "validation=auto", "folds=3", "output=cv")
    assert read_scores("cv").keys() == read_scores("out").keys()
    assert (read_scores("cv")["accuracy"], read_scores("cv")["rows"]) == (read_scores("out")["accuracy"], 160)
    assert not Path("cv/model.json").exists()


@pytest.mark.integration
def test_evaluate_sharded_folds_match_copied(hedgerules, quick, monkeypatch):
    hedgerules("evaluate", *quick, "validation=auto", "folds=3")
    monkeypatch.setattr(validation, "MAX_COPIED_CELLS", 0)
    hedgerules("evaluate", *quick, "validation=auto", "folds=3", "engine.shards=4", "output=sharded")
    assert read_scores("sharded") == read_scores("out")


def test_evaluate_rejects_test_path(hedgerules, quick):
    assert "use train" in hedgerules("evaluate", *quick, "validation=auto", "data.test_path=credit.csv", status=2).err
