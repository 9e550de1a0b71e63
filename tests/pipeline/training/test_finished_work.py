"""A run validates its inputs before training, and keeps its model after any later failure."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import fuzzy_core
from fuzzy_core.errors import InputError
from pipeline.training import output, run
from pipeline.training.checkpoint import get_learner_identity


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(fuzzy_core.HedgeRuleClassifier, "_learn", lambda *_: pytest.fail("It trained."))


@pytest.mark.parametrize(
    ("corrupt", "messages"),
    [
        (lambda rows: rows.assign(status=rows.status + "."), ["'bad.', 'good.'", "Use the same labels"]),
        (lambda rows: rows.assign(status="other"), ["'other'", "Use the same labels"]),
        (lambda rows: rows.drop(columns="income"), ["'income'", "data.ignore"]),
        (lambda rows: rows.drop(columns="status"), ["'status'"]),
        (lambda rows: rows.assign(debt="much"), ["'debt'", "'much'"]),
    ],
)
def test_invalid_test_table_rejected_before_training(hedgerules, quick, credit, forbid_training, corrupt, messages):
    corrupt(credit).to_csv("test.csv", index=False)
    error = hedgerules("train", *quick, "validation=auto", "data.test_path=test.csv", status=2).err.split("error: ")[1]
    assert all(message in error for message in [*messages, "Nothing was trained"])
    assert not Path("out").exists()


def test_test_table_may_omit_ignored_columns(hedgerules, quick, credit):
    rows = credit.drop(columns=["id", "income"])
    rows.assign(status=["lost"] * 3 + list(rows.status[3:])).to_csv("test.csv", index=False)
    result = hedgerules("train", *quick, "validation=auto", "data.test_path=test.csv", "data.ignore=income")
    assert "3 rows of test.csv have a class that training lacks ('lost')" in result.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["output=credit.csv/deep/out"], "Choose another output="),
        (["output=s3:/bucket/out"], "s3://bucket/folder"),
        (["validation=cross", "folds=500"], "fewer folds"),
        (["tracking.register=credit"], "tracking=none"),
    ],
)
def test_invalid_settings_rejected_before_training(hedgerules, quick, forbid_training, overrides, message):
    assert message in hedgerules("train", *quick, *overrides, status=2).err


@pytest.mark.parametrize(("error", "status"), [(InputError("No room."), 2), (KeyboardInterrupt(), 130)])
@pytest.mark.parametrize("stage", ["run_validation_stage", "run_report_stage"])
def test_model_kept_after_stage_failure(hedgerules, quick, monkeypatch, stage, error, status):
    def fail(*_):
        raise error

    hedgerules("train", *quick, "seed=1")
    monkeypatch.setattr(run, stage, fail)
    result = hedgerules("train", *quick, "report=true", status=status)
    assert "its model is saved in out/model.json" in result.err and "Wrote" not in result.err
    assert fuzzy_core.load("out/model.json").random_state == 0
    assert Path("out/metrics.json").exists() == (stage == "run_report_stage")  # Never the earlier model's.


def test_model_saved_to_fallback_directory(hedgerules, quick, monkeypatch):
    fit = run.run_fit_stage

    def fit_and_remove_directory(*args):
        run_result = fit(*args)
        shutil.rmtree("out")
        Path("out").touch()
        return run_result

    monkeypatch.setattr(run, "run_fit_stage", fit_and_remove_directory)
    monkeypatch.setattr(output.tempfile, "tempdir", str(Path.cwd()))
    fallback_path = re.search(r"It is saved in (\S+)\.\n", hedgerules("train", *quick, status=2).err)[1]
    assert fuzzy_core.load(fallback_path).n_rules_


@dataclass(kw_only=True, repr=False, eq=False)
class RetrainedClassifier(fuzzy_core.ChiClassifier):
    start_from: str | None = None
    n_jobs: int | None = None


def test_learner_identity_uses_file_content_and_ignores_threads(tmp_path):
    def get_identity(name, content, n_jobs):
        (file := tmp_path / name).write_text(content)
        settings = {"start_from": str(file), "n_jobs": n_jobs}
        return get_learner_identity({"_target_": f"{__name__}.RetrainedClassifier", **settings})

    assert get_identity("a.json", "old", 1) == get_identity("b.json", "old", 2) != get_identity("a.json", "new", 1)


def test_retraining_in_place_starts_folds_from_previous_model(hedgerules, quick, credit, monkeypatch):
    credit[:60].to_csv("earlier.csv", index=False)
    hedgerules("train", "data.path=earlier.csv", *quick[1:])
    previous_model, started_from, fit = (
        Path("out/model.json").read_bytes(),
        [],
        fuzzy_core.HedgeRuleClassifier.fit_shards,
    )

    def record_start_model(self, *args):
        started_from.append(Path(self.start_from).read_bytes())
        return fit(self, *args)

    monkeypatch.setattr(fuzzy_core.HedgeRuleClassifier, "fit_shards", record_start_model)
    hedgerules("train", *quick, "learner.start_from=out", "validation=holdout", "folds=2", "seed=1")
    assert started_from == [previous_model, previous_model] and Path("out/model.json").read_bytes() != previous_model


def test_weighted_scores_name_weight_column(hedgerules, quick, credit):
    assert "weighted" not in hedgerules("train", *quick, "validation=holdout").out.splitlines()[-1]
    credit.assign(w=credit.debt + 1).to_csv("credit.csv", index=False)
    weighted = [*quick, "validation=holdout", "data.target=status", "data.weight=w"]
    assert "held-out rows, weighted by 'w': accuracy" in hedgerules("train", *weighted).out
    assert "Scores are weighted by 'w'." in hedgerules("train", "-m", *weighted, "seed=0,1").out
    edit = ["model=out/model.json", "threshold.bad=0.3", "data.path=credit.csv", "data.weight=w", "output=m.json"]
    assert "Scores are weighted by 'w'." in hedgerules("edit", *edit).out
