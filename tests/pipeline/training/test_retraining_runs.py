"""Retraining through the command and `pipeline.train`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import pipeline
from fuzzy_core.model.serialization import read_model
from pipeline.training import validation

pytestmark = pytest.mark.integration

FAST_OVERRIDES = ["tracking=none", "report=false", "learner.generations=1"]


@pytest.fixture
def policies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, row_count = np.random.default_rng(3), 2400
    frame = pd.DataFrame({"power": rng.normal(size=row_count).round(3), "age": rng.normal(size=row_count).round(3)})
    frame["zone"] = rng.choice([1, 2, 3, 4], row_count)
    frame["gender"] = rng.choice(["f", "m"], row_count, p=[0.6, 0.4])
    years = rng.uniform(0.5, 2, row_count).round(2)
    score = (frame.power > 0.7) + 0.8 * (frame.zone == 2) + (frame.gender == "m") + 0.9 * (frame.age < -0.8)
    frame["claims"], frame["years"] = rng.poisson(np.exp(score - 1) * years), years
    frame.to_csv("policies.csv", index=False)
    return frame


def train(frame, output, **settings):
    learner = {"generations": 1} | settings.pop("learner", {})
    return pipeline.train(frame, output=output, learner=learner, **{"tracking": "none", "report": False} | settings)


def to_classes(frame):
    return frame.assign(claims=np.where(frame.claims > 0, "some", "zero"))


def train_poisson(hedgerules):
    data = ["data.target=claims", "data.exposure=years", "data.ignore=[gender]", "data.categorical=[zone]"]
    model = ["learner=hedge_regressor", "learner.loss=poisson", "validation=none", "output=old"]
    assert hedgerules("train", "data.path=policies.csv", *data, *model, *FAST_OVERRIDES).status == 0
    return read_model("old/model.json")


def test_train_start_from_carries_data_settings(policies, hedgerules):
    old = train_poisson(hedgerules)
    arguments = ["train", "data.path=policies.csv", "learner.start_from=old", "validation=none", *FAST_OVERRIDES]
    result = hedgerules(*arguments, "output=new")
    new = read_model("new/model.json")
    assert (new.target, new.regression_target) == (old.target, old.regression_target)
    assert [(c.name, c.kind) for c in new.columns] == [(c.name, c.kind) for c in old.columns]
    assert all(text in result.err for text in ("loss=poisson", "exposure column 'years'", "'gender'"))
    hedgerules(*arguments, "learner.new_columns=[gender]", "data.exposure=''", "output=changed")
    changed = read_model("changed/model.json")
    assert "gender" in changed.used_columns and changed.exposure is None
    hedgerules(*arguments, "data.ignore=[]", "output=all")
    hedgerules(*arguments, "data.ignore=age", "output=fewer")
    assert "gender" in read_model("all/model.json").used_columns
    assert [column.name for column in read_model("fewer/model.json").columns] == ["power", "zone"]


def test_edit_retrain_keeps_deletion_and_fixed_weight(policies, hedgerules):
    assert "power" in train_poisson(hedgerules).used_columns
    rules = [{"if": [["zone", "is", "2"]], "then": "higher", "weight": 0.35, "pinned": True}]
    Path("rules.yaml").write_text(yaml.safe_dump({"rules": rules}))
    result = hedgerules(
        "edit", "model=old", "rules=rules.yaml", "retrain=true", "data.path=policies.csv", "output=new.json"
    )
    base = read_model("new.json").predictor
    assert [rule.weight for rule in base.rules if rule.fixed] == [0.35]
    assert not any("power" in {c.column for c in rule.conditions} and rule.weight > 0 for rule in base.rules)
    assert base.target.loss == "poisson" and "gender" not in base.used_columns and "deleted rule" in result.err


def test_train_start_from_scores_only_rows_new_to_the_chain(policies, caplog):
    frame = to_classes(policies)
    train(frame[:1000], "first", target="claims", validation="none")
    train(frame[1000:2000], "second", learner={"start_from": "first"}, validation="none")
    with caplog.at_level("INFO"):
        run = train(frame, "third", learner={"start_from": "second"}, folds=2, report=True)
    (message,) = (text for text in caplog.messages if text.startswith("Scores use only"))
    assert 250 < int(message.split()[4]) <= 400 and "auc" in run.metrics
    repeated = train(frame[:1000], "fourth", learner={"start_from": "second"}, validation="cross", report=True)
    assert "auc" not in repeated.metrics


def test_train_test_table_with_ancestor_rows_gives_no_scores(policies):
    frame = to_classes(policies)
    train(frame[:800], "first", target="claims", validation="none")
    for name, rows, is_scored in (("seen", frame[500:800], False), ("fresh", frame[1600:], True)):
        rows.to_csv(f"{name}.csv", index=False)
        run = train(frame[800:1600], name, learner={"start_from": "first"}, test_path=f"{name}.csv")
        assert ("auc" in run.metrics) == is_scored


def test_validation_keeps_training_scores_under_their_own_names(policies, monkeypatch):
    settings = {"target": "claims", "validation": "holdout"}
    expected = train(to_classes(policies), "plain", **settings).metrics
    monkeypatch.setattr(validation, "CAP_MARGIN", -1.0)
    run = train(to_classes(policies), "lucky", **settings)
    assert (run.metrics["accuracy"], run.metrics["log_loss"]) == (expected["accuracy"], expected["log_loss"])
    rows = to_classes(policies)
    assert run.metrics["training_accuracy"] == pytest.approx(run.model.score(rows, rows.claims))
