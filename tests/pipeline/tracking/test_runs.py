import json
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fuzzy_core import load
from pipeline.config.schema import SubmittedJob, TrackingSettings
from pipeline.tracking import get_job_runs
from pipeline.tracking.records import build_metrics, format_description
from pipeline.training.checkpoint import FitCallback


@pytest.fixture
def tracked(quick, store, monkeypatch):
    monkeypatch.setattr("pipeline.tracking.store.RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr("pipeline.tracking.models.RUNS_PER_PAGE", 2)
    monkeypatch.setenv(*SubmittedJob("job", "id").to_env_vars().popitem())
    return [*quick, "tracking=mlflow"]


def get_runs_by_name(store):
    by_name = store.search_runs([store.get_experiment_by_name("hedgerules").experiment_id])
    return {run.info.run_name: run for run in by_name}


def read_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def fetch_job_outputs():
    outputs = get_job_runs(TrackingSettings(), "id").download_outputs()
    return {Path(directory, name): content for directory, by_name in outputs for name, content in by_name.items()}


def test_run_logs_settings_data_metrics_and_files(hedgerules, tracked, store, credit):
    credit.replace({"bad": ">50K", "good": "a(b) 5%"}).to_csv("credit.csv", index=False)
    result = hedgerules("train", *tracked, "validation=holdout", "report=true", "learner.class_weight={>50K:2}")
    run = get_runs_by_name(store)["hedge on credit"]
    run_id, (dataset,) = run.info.run_id, run.inputs.dataset_inputs
    assert run.info.status == "FINISHED" and result.out.endswith(f"MLflow run: runs:/{run_id}\n")
    assert run.data.metrics.items() >= json.loads(Path("out/metrics.json").read_text()).items()
    assert run.data.params.items() >= {"learner": "hedge", "learner.generations": "3", "table": "credit"}.items()
    assert run.data.params["0 start"].startswith("Start from odds") and run.data.tags["result"].endswith(
        "held-out rows"
    )
    assert run.data.tags["data.fingerprint"].startswith(dataset.dataset.digest)
    steps = sorted(point.step for point in store.get_metric_history(run_id, "fitness/words"))
    assert len(steps) >= 2 and steps == list(range(len(steps)))
    logged = read_files(store.download_artifacts(run_id, ""))
    assert logged.items() >= read_files("out").items()
    assert fetch_job_outputs() == read_files("out")
    assert yaml.safe_load(logged[Path("config.yaml")])["learner"]["class_weight"] == {">50K": 2}
    assert b"identifier" in logged[Path("columns.txt")]
    stored_files = read_files("mlartifacts") | {Path("db"): Path("mlflow.db").read_bytes()}
    assert not any(b"C0017" in content or file.suffix in (".pkl", ".nbc") for file, content in stored_files.items())


def test_run_status_after_failure_and_interrupt(hedgerules, tracked, store, monkeypatch):
    hedgerules("train", *tracked, "data.target=nothing", "tracking.run_name=mistake", status=2)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(FitCallback, "save_checkpoint", interrupt)
    hedgerules("train", *tracked, "tracking.run_name=stopped", status=130)
    assert {name: run.info.status for name, run in get_runs_by_name(store).items()} == {
        "mistake": "FAILED",
        "stopped": "KILLED",
    }
    assert "'nothing'" in get_runs_by_name(store)["mistake"].data.tags["error"]
    assert "Ctrl-C" in get_runs_by_name(store)["stopped"].data.tags["error"]


def test_build_metrics_sanitizes_names(store):
    names = ["psi/a(b)", "psi/a[b]", "psi/..", "psi/", "psi/x/../y", "psi/tuổi", f"psi/{'x' * 300}"]
    run_id = store.create_run("0").info.run_id
    store.log_batch(run_id, build_metrics(dict(zip(names, range(7), strict=True))))
    logged = store.get_run(run_id).data.metrics
    assert sorted(logged.values()) == list(range(7)) and logged["psi/tuổi"] == 5


def test_format_description_truncates_at_line():
    rule = "IF debt is high AND income is low THEN bad"
    *lines, separator, notice = format_description(f"{rule}\n" * 500, "the artifact rules.txt").splitlines()
    assert set(lines) == {f"    {rule}"} and not separator
    assert notice == f"Cut after {len(lines)} of 500 lines. All are in the artifact rules.txt."
    assert format_description(rule, "rules.txt").strip() == rule


def test_sweep_and_fold_runs_are_nested(hedgerules, tracked, store):
    hedgerules("evaluate", "-m", *tracked, "validation=auto", "folds=2", "seed=0,1")
    by_name = get_runs_by_name(store)
    names = {run.info.run_id: name for name, run in by_name.items()}
    parents = {name: names.get(run.data.tags.get("mlflow.parentRunId")) for name, run in by_name.items()}
    sweep, jobs = "sweep of seed on credit", ["seed=0, hedge on credit", "seed=1, hedge on credit"]
    folds = {f"fold {fold} of {job}": job for job in jobs for fold in (1, 2)}
    assert parents == {sweep: None} | dict.fromkeys(jobs, sweep) | folds
    accuracies = [by_name[f"fold {fold} of {jobs[0]}"].data.metrics["accuracy"] for fold in (1, 2)]
    assert by_name[jobs[0]].data.metrics["accuracy"] == pytest.approx(sum(accuracies) / 2)
    assert fetch_job_outputs() == read_files("out")


def test_model_version_description_has_scores(hedgerules, tracked, store):
    hedgerules("train", *tracked, "tracking.register=credit", "validation=holdout")
    description = store.get_model_version("credit", "1").description.partition("Start")[0]
    assert all(name in description for name in ("accuracy", "auc", "loss"))


def test_model_loads_from_uri(hedgerules, tracked, store):
    assert "models:/credit/1" in hedgerules("train", *tracked, "tracking.register=credit").err
    description = store.get_model_version("credit", "1").description
    assert description.split(":")[0].strip() == "hedge on credit" and "Not validated" in description
    store.set_registered_model_alias("credit", "champion", "1")
    run = f"runs:/{get_runs_by_name(store)['hedge on credit'].info.run_id}"
    for uri in (run, f"{run}/model", f"{run}/model.json", "models:/credit/1", "models:/credit@champion"):
        assert hedgerules("rules", f"model={uri}").out.strip() == load("out/model.json").rules_text().strip()
    for uri in ("models:/credit/2", "runs:/0123", f"{run}/absent.json"):
        assert "Cannot fetch" in hedgerules("rules", f"model={uri}", status=2).err


def test_model_saved_when_tracking_fails(hedgerules, tracked, store, monkeypatch):
    def fail(client, run_id, file, *_):
        if Path(file).name == "model.json":
            raise MlflowException("The artifact store is gone")

    monkeypatch.setattr(MlflowClient, "log_artifact", fail)
    assert "safe in out" in hedgerules("train", *tracked, status=1).err
    assert load("out/model.json").n_rules_ > 0
    assert get_runs_by_name(store)["hedge on credit"].info.status == "FAILED"
