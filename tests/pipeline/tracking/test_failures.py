"""A store that fails, or could not take the results."""

from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.gateway import Outage, run_proxy


@pytest.fixture
def tracked(quick, monkeypatch):
    monkeypatch.setattr("pipeline.tracking.store.RETRY_DELAY_SECONDS", 0.01)
    return [*(setting for setting in quick if "learner" not in setting), "learner=chi", "tracking=mlflow"]


def test_tracking_survives_outage(hedgerules, tracked, mlflow_server):
    with run_proxy(mlflow_server, outage := Outage(20)) as uri:
        message = hedgerules("train", *tracked, f"tracking.uri={uri}", "tracking.experiment=outage").err
    client = MlflowClient(mlflow_server)
    (run,) = client.search_runs([client.get_experiment_by_name("outage").experiment_id])
    assert outage.remaining_requests == 0 and message.count("MLflow does not answer") == 1
    assert run.info.status == "FINISHED" and len(run.outputs.model_outputs) == 1
    logged = client.download_artifacts(run.info.run_id, "model.json", ".")
    assert Path(logged).read_bytes() == Path("out/model.json").read_bytes()


def test_old_server_rejected_before_training(hedgerules, tracked, mlflow_server):
    with run_proxy(mlflow_server, lambda path: 404 if "logged-models" in path else None) as uri:
        message = hedgerules("train", *tracked, f"tracking.uri={uri}", status=2).err
    assert "older than MLflow 3" in message and not Path("out").exists()


def test_invalid_registry_name_rejected_before_training(hedgerules, tracked):
    message = hedgerules("train", *tracked, "tracking.register=team/credit", status=2).err
    assert "tracking.register=team-credit" in message and not Path("out").exists()


def test_artifact_upload_failure_reported_before_training(hedgerules, tracked, store, monkeypatch):
    store.create_experiment("on s3", "s3://artifacts/runs")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with run_proxy(None, lambda _: 403) as s3:
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", s3)
        message = hedgerules("train", *tracked, "tracking.experiment=on s3", status=1).err
    assert "Failed to upload" in message and "Nothing was trained" in message
    (run,) = store.search_runs([store.get_experiment_by_name("on s3").experiment_id])
    assert run.info.status == "FAILED"


def test_plugin_uri_passed_to_mlflow(hedgerules, tracked):
    message = hedgerules("train", *tracked, "tracking.uri=absent-plugin:region:server/one", status=2).err
    assert "Cannot use MLflow at absent-plugin:" in message


def test_registry_denial_is_reported_before_training(hedgerules, tracked, mlflow_server):
    with run_proxy(mlflow_server, lambda path: 403 if "registered-models" in path else None) as uri:
        message = hedgerules("train", *tracked, f"tracking.uri={uri}", "tracking.register=denied", status=2).err
    assert "model registry" in message and "403" in message and not Path("out").exists()


def test_unity_catalog_name_needs_three_levels(hedgerules, tracked, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "uc:http://127.0.0.1:9")
    message = hedgerules("train", *tracked, "tracking.register=risk.credit", status=2).err
    assert "CATALOG.SCHEMA.MODEL" in message and not Path("out").exists()


@pytest.mark.parametrize(
    ("endpoint", "status", "model_count"),
    [
        ("model-versions/create", 403, 1),
        ("model-versions/create", 504, 1),
        ("runs/create", 504, 0),
        ("runs/log-inputs", 413, 0),
        ("/rules.txt", 403, 0),
    ],
)
def test_rejected_or_non_idempotent_request_is_sent_once(
    hedgerules, tracked, mlflow_server, tmp_path, endpoint, status, model_count
):
    failed_paths = []

    def get_status(path):
        if path.endswith(endpoint):
            failed_paths.append(path)
            return status

    with run_proxy(mlflow_server, get_status) as uri:
        names = [f"tracking.experiment={tmp_path.name}", "tracking.register=once"]
        hedgerules("train", *tracked, f"tracking.uri={uri}", *names, status=1)
    client = MlflowClient(mlflow_server)
    assert len(failed_paths) == 1
    assert len(client.search_logged_models([client.get_experiment_by_name(tmp_path.name).experiment_id])) == model_count
