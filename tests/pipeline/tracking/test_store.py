import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

pytestmark = pytest.mark.integration


def test_concurrent_runs_create_store_once(hedgerules, quick):
    tracking = ["tracking=mlflow", "tracking.uri=sqlite:///new é/runs.db"]
    command = [sys.executable, "-m", "pipeline", "train", *quick, *tracking]
    drivers = [subprocess.Popen([*command, f"output=out{n}"], stderr=subprocess.PIPE, text=True) for n in range(3)]
    stderr = "".join(driver.communicate()[1] for driver in drivers)
    assert [driver.returncode for driver in drivers] == [0, 0, 0], stderr
    assert stderr.count("Creating the MLflow store") == 1 and "Warning" not in stderr
    runs = MlflowClient(f"sqlite:///{Path('new é/runs.db').resolve()}").search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3
    assert len(list(Path("new é/mlartifacts").glob("*/artifacts/model.json"))) == 3


def test_unreachable_server_reported_without_password(hedgerules, quick):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://ann:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        stderr = hedgerules("train", *quick, "tracking=mlflow", f"tracking.uri={uri}", status=2).err
    assert "Connection refused" in stderr and "tracking=none" in stderr and "hunter2" not in stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(("uri", "message"), [("mlruns", "sqlite:///"), ("sqlite:///credit.csv", "not a database")])
def test_invalid_store_uri_rejected(hedgerules, quick, uri, message):
    before = Path("credit.csv").read_bytes()
    assert message in hedgerules("train", *quick, "tracking=mlflow", f"tracking.uri={uri}", status=2).err
    assert Path("credit.csv").read_bytes() == before


PRINT_ENV_ON_IMPORT = """
import os, sys
from pipeline.cli import main
def watch(event, details):
    if event == "import" and details[0] == "mlflow":
        print(repr(os.environ["MLFLOW_DISABLE_TELEMETRY"]), repr(os.environ["MLFLOW_MODEL_CATALOG_URI"]), flush=True)
        os._exit(0)
sys.addaudithook(watch)
main(sys.argv[1:])"""


@pytest.mark.parametrize("command", [["train"], ["ui"], ["rules", "model=runs:/0"]])
def test_telemetry_disabled_before_mlflow_import(command, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
    stdout = subprocess.check_output(
        [sys.executable, "-c", PRINT_ENV_ON_IMPORT, *command], env=environment, cwd=tmp_path
    )
    assert stdout.split() == [b"'true'", b"''"]
