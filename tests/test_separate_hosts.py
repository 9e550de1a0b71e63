"""A head, two workers, MLflow on PostgreSQL and an S3-compatible store, each on a host of its own.

The tests share one cluster and run in order: the last leaves it with one worker.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from pyarrow import parquet

from benchmarks.hosts import create_network, start_ray, wait_until
from benchmarks.tables import make_loans
from tests.postgres import run_postgres_server
from tests.ray_settings import BUSY_MACHINE_RAY_ENV

pytestmark = [pytest.mark.system, pytest.mark.hosts, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

ROOT = Path(__file__).parents[1]
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Ray marks a silent host dead after five failed health checks: about 20 s with these values, and 65 s by default.
HEALTH_CHECK_ENV = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "3000"}
HOST_ENVIRONMENT = {"PYTHONPATH": ""} | BUSY_MACHINE_RAY_ENV | HEALTH_CHECK_ENV
# Without thresholds the search does not stall, so it runs long enough for two faults.
SEARCH = ("learner.generations=12", "learner.condition_cost=0", "learner.max_lines=30")
TRAIN = ("train", "validation=none", "report=false", *SEARCH)
S3 = "import boto3, sys; s3 = boto3.client('s3', endpoint_url=sys.argv[1]); "
RUNS = """import json, mlflow, sys
runs = mlflow.MlflowClient(sys.argv[1]).search_runs(["1"])
print(json.dumps({run.data.tags["ray.job"]: run.info.status for run in runs}))"""


def install_wheel(directory):
    """Build and install the wheel, with the checkout's compiled kernels to save a minute."""
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*pip, f"--target={directory}/site", *directory.glob("*.whl")], check=True)
    for kernel in ROOT.glob("fuzzy_core/**/*.nb[ic]"):
        copy = directory / "site" / kernel.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(kernel, copy)
    return directory / "site"


def start_services(network, database):
    storage, tracking = network.add_host("storage"), network.add_host("tracking")
    s3 = f"http://{storage.address}:9000"
    storage.start_process(sys.executable, "-m", "moto.server", f"--host={storage.address}", "--port=9000")
    socket_directory = database["utf8"].split()[0]
    tracking.start_process(
        *(sys.executable, "-m", "mlflow", "server", f"--host={tracking.address}", "--port=5000", "--workers=1"),
        f"--backend-store-uri=postgresql+psycopg://test@/utf8?{socket_directory}",
        "--artifacts-destination=s3://bucket/mlflow",
        MLFLOW_S3_ENDPOINT_URL=s3,
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    return storage, tracking, s3


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("analyst")
    parquet.write_table(make_loans(6000), directory / "loans.parquet", row_group_size=1000)
    wheel = install_wheel(directory)
    with run_postgres_server() as database, create_network(CREDENTIALS | HOST_ENVIRONMENT) as network:
        storage, tracking, s3 = start_services(network, database)
        head, *workers = map(network.add_host, ("head", "worker1", "worker2"))

        def run_on_head(*command, status=0):
            """The dashboard listens on the head's loopback, where an SSH tunnel would end."""
            return head.run_command(sys.executable, *command, status=status, cwd=directory, PYTHONPATH=str(wheel))

        def hedgerules(*arguments, status=0):
            return run_on_head(wheel / "bin/hedgerules", *arguments, status=status)

        hedgerules(*TRAIN, "data.path=loans.parquet", "engine=local", "tracking=none", "output=local")
        start_ray(head, workers)
        wait_until(lambda: storage.is_listening(9000) and tracking.is_listening(5000), "the S3 and MLflow servers")
        upload = "s3.create_bucket(Bucket='bucket'); s3.upload_file('loans.parquet', 'bucket', 'loans.parquet')"
        run_on_head("-c", S3 + upload, s3)
        mlflow = f"http://{tracking.address}:5000"
        yield SimpleNamespace(
            network=network,
            head=head,
            workers=workers,
            directory=directory,
            hedgerules=hedgerules,
            job=(*TRAIN, "engine.shards=2", f"tracking.uri={mlflow}"),
            model=(directory / "local/model.json").read_bytes(),
            uri=lambda key: f"s3://bucket/{key}?scheme=http&endpoint_override={storage.address}:9000&region=us-east-1",
            download=lambda key: run_on_head(
                "-c", S3 + "s3.download_file('bucket', sys.argv[2], 'downloaded')", s3, key
            ),
            statuses=lambda: json.loads(run_on_head("-c", RUNS, mlflow).splitlines()[-1]),
        )


def test_submit_across_hosts_matches_local_and_removes_uploads(site):
    site.hedgerules("submit", "fetch=fetched", *site.job, "data.path=loans.parquet", f"output={site.uri('out')}")
    site.download("out/model.json")
    assert (site.directory / "downloaded").read_bytes() == site.model
    assert (site.directory / "fetched/model.json").read_bytes() == site.model
    for host in (site.head, *site.workers):
        assert list(host.home_directory.rglob("py_modules_files/*/fuzzy_core")), f"{host.name} ran no code of the job"
        assert list(host.home_directory.rglob("loans.parquet")) == []


def find_driver(host):
    for process in host.init_process.children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:4] == ["-m", "pipeline", "train"]:
                return process
    return None


def test_submit_recovers_from_disconnect_and_killed_driver(site):
    output = site.directory / "on-the-head"
    job = (*site.job, f"data.path={site.uri('loans.parquet')}", f"output={output}")

    def count_checkpoints():
        return len(list(output.glob(".checkpoints/*/[!.]*.npy")))

    site.hedgerules("submit", "job=killed", "detach=true", *job)
    driver = wait_until(lambda: find_driver(site.head), "the driver")
    wait_until(lambda: count_checkpoints() or not driver.is_running(), "the first generation", 0.01)
    driver.suspend()
    site.network.disconnect_host(site.workers[1])
    count_at_disconnect = count_checkpoints()
    driver.resume()
    wait_until(
        lambda: count_checkpoints() > count_at_disconnect + 2 or not driver.is_running(), "the search to go on", 0.01
    )
    driver.kill()
    assert "Lost the actor" in site.hedgerules("submit", "attach", "job=killed", status=137)

    assert "Resuming" in site.hedgerules("submit", "job=resumed", "fetch=resumed", *job)
    assert (output / "model.json").read_bytes() == site.model
    assert (site.directory / "resumed/model.json").read_bytes() == site.model
    assert site.statuses().items() >= {"killed": "FAILED", "resumed": "FINISHED"}.items()
