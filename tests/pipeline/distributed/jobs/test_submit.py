"""hedgerules submit: against the real Jobs API with a token, and a real MLflow server."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pyarrow import csv
from ray.job_submission import JobSubmissionClient

from benchmarks.tables import make_loans
from fuzzy_core.model.serialization import write_model
from pipeline.commands.evaluate import ModelSettings
from pipeline.config.app import parse_jobs
from pipeline.config.command_line import parse_settings
from pipeline.config.schema import RunSettings, SubmittedJob
from pipeline.distributed.jobs.bundle import JobBundle, Submission
from tests.by_hand import make_classification_model
from tests.gateway import Outage, run_proxy

FAST_OVERRIDES = ("learner=chi", "validation=none", "report=false", "engine=local")
SERVER = "tracking.uri=http://127.0.0.1:9"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "")  # So that what submit sets is undone.
    Path("data").mkdir()
    Path(".gitignore").write_text("data/\n")
    csv.write_csv(make_loans(500), "data/loans (2024); final.csv")
    write_model(make_classification_model(([["purpose", "is", "car"]], 0, 9)), "model.json")
    return "data.path=data/loans (2024); final.csv"


@pytest.fixture
def submit(hedgerules, cluster):
    return lambda *arguments, status=0: hedgerules(
        "submit", f"address={cluster.dashboard_url}", *arguments, status=status
    )


def find_table_copies(cluster):
    assert list(cluster.directory.rglob("py_modules_files/*/pipeline"))
    return list(cluster.directory.rglob("loans (2024)*"))


def test_submit_uploads_table_and_fetches_outputs(submit, hedgerules, table, cluster, mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret-of-the-submitter")
    hedgerules("train", table, *FAST_OVERRIDES, "tracking=none", "output=here")  # First: its kernels go with the job.
    result = submit("job=whole", "train", table, *FAST_OVERRIDES, "tracking.experiment=submitted", "output=out")
    assert Path("out/model.json").read_bytes() == Path("here/model.json").read_bytes()

    client = MlflowClient(mlflow_server)
    (run,) = client.search_runs([client.get_experiment_by_name("submitted").experiment_id])
    assert run.info.status == "FINISHED"
    assert f"MLflow run: {mlflow_server}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}" in result.out
    original = str(Path(table.partition("=")[2]).resolve())
    assert (run.data.tags["ray.job"], run.data.params["data.path"]) == ("whole", original)
    assert original in run.inputs.dataset_inputs[0].dataset.source
    assert find_table_copies(cluster) == []
    assert "already has a job 'whole'" in submit("job=whole", "train", table, status=2).err
    assert "succeeded" in submit("status", "job=whole").out
    submit("attach", "job=whole", "fetch=again")
    assert Path("again/rules.txt").read_bytes() == Path("here/rules.txt").read_bytes()

    artifacts = Path(client.download_artifacts(run.info.run_id, "", "."))
    job = JobSubmissionClient(cluster.dashboard_url).get_job_info("whole")
    exposed_text = f"{result} {run} {job!r} {(artifacts / 'config.yaml').read_text()}"
    for secret in (os.environ["RAY_AUTH_TOKEN"], "secret-of-the-submitter", "secret-of-the-nodes"):
        assert secret not in exposed_text


def test_submit_fetches_model_after_mlflow_outage(submit, hedgerules, table, mlflow_server):
    Path("concepts.yaml").write_text("purpose: {private: [car, home], work: [study, business]}")
    learner = (
        "learner=rough_tree",
        "learner.hierarchies=concepts.yaml",
        "validation=none",
        "report=false",
        "engine=local",
    )
    hedgerules("train", table, *learner, "tracking=none", "output=here")
    with run_proxy(mlflow_server, outage := Outage()) as uri:
        tracking = (f"tracking.uri={uri}", "tracking.wait_seconds=0", "tracking.experiment=lost")
        assert "attach job=lost fetch=" in submit("job=lost", "train", table, *learner, *tracking, status=1).out
        submit("attach", "job=lost", "fetch=during", status=1)
        outage.end()
        submit("attach", "job=lost", "fetch=after", status=1)
    for directory in ("during", "after"):
        assert Path(directory, "model.json").read_bytes() == Path("here/model.json").read_bytes()
    client = MlflowClient(mlflow_server)
    (run,) = client.search_runs([client.get_experiment_by_name("lost").experiment_id])
    assert run.info.status == "FAILED" and "exit status 1" in run.data.tags["error"]


def test_submit_predict_uploads_model_and_writes_parts(submit, hedgerules, table, cluster, tmp_path):
    command = ("predict", "model=model.json", table, "keep=[customer_id]")
    hedgerules(*command, "output=here")
    assert "Scored 500 rows" in submit(*command, "engine.shards=1", f"output={tmp_path}/there").out
    assert Path("there/scored-000000.parquet").read_bytes() == Path("here/scored-000000.parquet").read_bytes()
    assert find_table_copies(cluster) == []


def test_submit_monitor_fetches_outputs(submit, hedgerules, table, mlflow_server):
    csv.write_csv(make_loans(400), "june.csv")
    command = ("monitor", "model=model.json", table, "reference=june.csv")
    hedgerules(*command, "tracking=none", "output=here")
    submit(*command, f"tracking.uri={mlflow_server}", "tracking.experiment=monitored", "output=out")
    assert Path("out/drift.json").read_bytes() == Path("here/drift.json").read_bytes()


def test_submit_detached_job_status_and_stop(submit, table, tmp_path, cluster):
    long_run = (
        "engine=local",
        "learner=ifrg",
        "learner.generations=1000000",
        "tracking=none",
        f"output={tmp_path}/out",
    )
    name = submit("detach=true", "train", table, *long_run).out.strip()
    while f"{name}  running" not in (listed := submit("status").out):
        assert f"{name}  pending" in listed
        time.sleep(0.3)
    assert "stopped" in submit("stop", f"job={name}").out
    submit("attach", f"job={name}", status=130)
    assert find_table_copies(cluster) == []
    assert "no job 'other'" in submit("stop", "job=other", status=2).err


@pytest.mark.parametrize("token", ["", "f" * 64])
def test_submit_rejects_wrong_token(cluster, tmp_path, token):
    command = [sys.executable, "-m", "pipeline", "submit", f"address={cluster.dashboard_url}", "status"]
    environment = os.environ | {"RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "ray get-auth-token" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def get_submit_error(hedgerules):
    """Yield a function that submits to an address with no listener, and returns the error message."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"address=http://127.0.0.1:{unused_socket.getsockname()[1]}"
        yield lambda *arguments: hedgerules("submit", address, *arguments, status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "results would be lost"),
        (["train", "tracking=none", "output=out"], "results would be lost"),
        (["train", "tracking.uri=sqlite:///runs.db"], "results would be lost"),
        (["train", "output=/shared/out"], "MLflow store would be lost"),
        (["fetch=out", "train", "tracking=none", "output=/shared/out"], "fetched from an MLflow server"),
        (["train", SERVER, "learner.max_rule=3"], "Did you mean 'learner.max_rules'"),
        (["train", SERVER, "data.path=nowhere.csv"], "nowhere.csv"),
        (["train", SERVER, "engine.address=auto"], "Leave out engine.address"),
        (["train", SERVER, "tracking.register=team/credit"], "team-credit"),
        (["job=a/b", "train", SERVER], "not a job's name"),
        (["train", "tracking=none", "output=s3://bucket/out"], "Nothing answers"),
        (["predict", "model=model.json", "data.path=data", SERVER, "output=scored.csv"], "would be lost"),
        (["fetch=out", "predict", "model=model.json", "data.path=data", SERVER, "output=/out"], "records none"),
        (["predict", "model=absent.json", "data.path=data", "output=/out"], "absent.json"),
        (["predict", "model=models:/credit/1", "data.path=data", "output=/out"], "cluster cannot reach"),
        (["monitor", "model=model.json", SERVER], "needs data.path"),
        (["evaluate", "model=model.json", "data.path=data", "output=out"], "results would be lost"),
        (["trian", SERVER], "Did you mean 'train'"),
        (["stop"], "needs job=NAME"),
        (["train", SERVER], "Nothing answers"),
    ],
)
def test_submit_validates_before_upload(get_submit_error, arguments, message):
    assert message in get_submit_error(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "tracking.uri=http://ann:hunter2@127.0.0.1:9"],
        ["train", "tracking.uri=${oc.env:STORE}"],
        ["train", SERVER, "data.path=s3://key:hunter2@bucket/table?endpoint_override=127.0.0.1:9&region=us-east-1"],
        ["address=http://ann:hunter2@127.0.0.1:9", "status"],
    ],
)
def test_submit_rejects_and_redacts_secrets(get_submit_error, arguments, monkeypatch):
    monkeypatch.setenv("STORE", "http://ann:hunter2@127.0.0.1:9")
    message = get_submit_error(*arguments)
    assert "secret" in message or "credentials" in message
    assert "hunter2" not in message


def test_submit_rejects_oversized_upload(get_submit_error, table, monkeypatch):
    monkeypatch.setattr("pipeline.distributed.jobs.bundle.MAX_UPLOAD_BYTES", 1000)
    assert "storage that every node can read" in get_submit_error("train", table, SERVER)
    assert "Nothing answers" in get_submit_error("upload=false", "train", table, SERVER)


def test_bundle_uploads_both_models_of_evaluation(tmp_path, table, monkeypatch):
    Path("other").mkdir()
    Path("other/model.json").write_text("the other model")
    arguments = ["evaluate", "model=model.json", "compare_model=other", table, "reference={purpose:car}", SERVER]
    Path("bundle").mkdir()
    bundle = JobBundle(tmp_path / "bundle")
    job_arguments = Submission.from_arguments(arguments, ModelSettings).build_job_arguments(bundle, upload=True)

    monkeypatch.chdir(bundle.build_runtime_env(SubmittedJob("job", "id"))["py_modules"][0])
    settings = parse_settings(ModelSettings, job_arguments[1:])
    assert Path(settings.model).read_bytes() == (tmp_path / "model.json").read_bytes()
    assert Path(settings.compare_model).read_text() == "the other model"
    assert Path(settings.data.path).is_file() and settings.reference == {"purpose": "car"}


def test_bundle_rewrites_sweep_and_config_paths(tmp_path, monkeypatch):
    for file in ("a/part-0.csv", "a/part-1.csv", "b, c.csv"):
        Path(file).parent.mkdir(exist_ok=True)
        csv.write_csv(make_loans(50), file)
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/seven.yaml").write_text("# @package _global_\nseed: 7\n")
    arguments = ["train", "-m", "data.path=a,'b, c.csv'", "-cd", "mine", "experiment=seven", SERVER]
    Path("bundle").mkdir()
    bundle = JobBundle(tmp_path / "bundle")
    job_arguments = Submission.from_arguments(arguments).build_job_arguments(bundle, upload=True)
    work_directory, *_, code = bundle.build_runtime_env(SubmittedJob("job", "id"))["py_modules"]

    monkeypatch.chdir(work_directory)
    directory, file = (
        job.settings for job in parse_jobs(RunSettings, job_arguments[job_arguments.index("train") + 1 :])
    )
    assert sorted(part.name for part in Path(directory.data.path).iterdir()) == ["part-0.csv", "part-1.csv"]
    assert Path(file.data.path).read_bytes() == (tmp_path / "b, c.csv").read_bytes()
    assert directory.seed == 7
    assert Path(code, "conf", "config.yaml").exists()
