"""A program that uses MLflow itself."""

import os

import mlflow
import pytest

from pipeline.config.app import parse_jobs
from pipeline.config.schema import RunSettings
from pipeline.distributed.jobs.bundle import JobBundle, Submission
from pipeline.tracking import open_tracker


@pytest.fixture
def active_run_id(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    with mlflow.start_run(
        experiment_id=store.create_experiment("theirs", (tmp_path / "artifacts").as_uri()), run_name="theirs"
    ) as run:
        yield run.info.run_id


def start_tracked_run(*overrides):
    (job,) = parse_jobs(RunSettings, overrides)
    with open_tracker(job.settings.tracking, "train").start_run("ours", job.settings) as run:
        return run.run_id


def test_active_run_reused_once_then_nested(active_run_id, store):
    parse_jobs(RunSettings, [])  # Importing scikit-learn sets variables of its own.
    before = dict(os.environ)
    assert start_tracked_run("seed=1") == active_run_id
    second = store.get_run(start_tracked_run("seed=2"))
    assert (second.data.tags["mlflow.parentRunId"], second.info.status) == (active_run_id, "FINISHED")
    first = store.get_run(active_run_id)
    assert (first.info.run_name, first.info.status, first.data.params["seed"]) == ("theirs", "RUNNING", "1")
    assert mlflow.active_run().info.run_id == active_run_id and os.environ == before


def test_active_run_not_reused_with_conflicting_settings(active_run_id, store):
    mlflow.log_param("seed", 42)
    assert store.get_run(start_tracked_run("seed=1")).data.tags["mlflow.parentRunId"] == active_run_id
    assert "mlflow.parentRunId" not in store.get_run(start_tracked_run("tracking.experiment=other")).data.tags


@pytest.mark.parametrize(
    "log",
    [
        lambda: mlflow.log_text("owner: caller", "config.yaml"),
        lambda: mlflow.log_text("{}", "model.json"),
        lambda: mlflow.log_metric("accuracy", 0.5),
        lambda: mlflow.set_tag("validation", "by the caller"),
    ],
    ids=["config", "artifact", "metric", "tag"],
)
def test_active_run_with_content_is_left_unchanged(active_run_id, store, log):
    def get_content():
        artifacts = store.list_artifacts(active_run_id)
        return store.get_run(active_run_id).to_dictionary(), [
            (artifact.path, artifact.file_size) for artifact in artifacts
        ]

    log()
    before = get_content()
    assert store.get_run(start_tracked_run("seed=1")).data.tags["mlflow.parentRunId"] == active_run_id
    assert get_content() == before


def test_experiment_name_variable_is_the_default_experiment(store, monkeypatch):
    def get_experiment_name(*overrides):
        run = store.get_run(start_tracked_run(f"tracking.uri={store.tracking_uri}", *overrides))
        return store.get_experiment(run.info.experiment_id).name

    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    assert get_experiment_name() == "hedgerules"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Shared/credit risk")
    assert get_experiment_name() == "/Shared/credit risk"
    assert get_experiment_name("tracking.experiment=hedgerules") == "hedgerules"


def test_experiment_name_variable_reaches_submitted_job(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "risk, 2024")
    submission = Submission.from_arguments(["train", "tracking.uri=http://127.0.0.1:9"])
    arguments = submission.build_job_arguments(JobBundle(tmp_path), upload=False)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    (job,) = parse_jobs(RunSettings, arguments[1:])
    assert job.settings.tracking.experiment == "risk, 2024"
