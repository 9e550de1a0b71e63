"""Markers, xdist groups, and the fixtures shared by all tests: the command line, MLflow, a browser and databases."""

import gc
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.loopback import OFFLINE_ENV, run_server
from tests.databases import DATABASES, run_duckdb_query, run_postgresql_query, run_sqlite_query
from tests.postgres import run_postgres_server
from tests.ray_settings import BUSY_MACHINE_RAY_ENV

ROOT = Path(__file__).parents[1]

# Idle OpenMP and OpenBLAS threads sleep. By default they spin, on the cores that other xdist workers need.
THREAD_ENV = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}

os.environ.update(OFFLINE_ENV | BUSY_MACHINE_RAY_ENV | THREAD_ENV)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every child process could compile all its imports from source.
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Child processes run this checkout too, and so share its compiled kernels.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# Tests that use one of these fixtures, directly or through another fixture, are marked `integration`.
INTEGRATION_FIXTURES = {"hedgerules", "cluster", "empty_store", "serving", "browser", "postgres", "in_database"}
# Files that use one of these fixtures run on one xdist worker, so that the service starts once. The first match wins.
SERVICE_FIXTURES = ("cluster", "mlflow_server")
# The groups that take longest start first, so that the workers finish together.
SLOW_GROUPS = ("cluster", "test_separate_hosts", "mlflow_server", "test_autoscaler", "test_tutorial", "test_docs")


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects tests and xdist reads the groups.
def pytest_collection_modifyitems(items):
    """Mark integration tests, and assign each file to an xdist group: its service's, or else one per file."""
    fixtures_by_path, ranks = defaultdict(set), {}
    for item in items:
        fixtures_by_path[item.path].update(item.fixturenames)
    for item in items:
        if INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)
        services = (name for name in SERVICE_FIXTURES if name in fixtures_by_path[item.path])
        group = next(services, item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
        ranks[item] = SLOW_GROUPS.index(group) if group in SLOW_GROUPS else len(SLOW_GROUPS)
    items.sort(key=ranks.get)


def pytest_collection_finish():
    gc.freeze()  # Otherwise the garbage collector keeps traversing the objects of every imported library.


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def hedgerules(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in this process, in `tmp_path`, and asserts its exit `status`."""
    from pipeline.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        result = CommandResult(main([str(argument) for argument in arguments]), *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return run_command


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Create an empty SQLite MLflow store for tests to copy, since creating one takes seconds."""
    from pipeline.config.schema import TrackingSettings
    from pipeline.tracking.store import open_store

    database = tmp_path_factory.mktemp("store") / "mlflow.db"
    open_store(TrackingSettings(uri=f"sqlite:///{database}", experiment="Default"))
    return database


@pytest.fixture
def store(empty_store, tmp_path):
    """Return an MLflow client for the default store in `tmp_path`."""
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{shutil.copy(empty_store, tmp_path / 'mlflow.db')}")


@pytest.fixture(scope="session")
def serving():
    """Return `run_server`, used as `with serving(lambda port: command) as url`."""
    return run_server


@pytest.fixture(scope="session")
def mlflow_server(serving, empty_store, tmp_path_factory):
    """Yield the URL of an MLflow server shared by all tests. Each test must use a separate experiment."""
    directory = tmp_path_factory.mktemp("server")
    shutil.copy(empty_store, directory / "mlflow.db")
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--workers=1",
        f"--backend-store-uri=sqlite:///{directory}/mlflow.db",
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with serving(lambda port: [*command, f"--port={port}"], cwd=directory, env=environment, **discard_output) as url:
        yield url


@pytest.fixture(scope="module")  # Until Playwright stops, its event loop would break `asyncio.run` in other tests.
def browser():
    """Yield headless Chromium with name resolution disabled. Mark its tests `system`."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture(scope="session")
def postgres():
    """Yield a PostgreSQL server's connection strings, keyed by database name. Mark its tests `system`."""
    with run_postgres_server() as connection_strings:
        yield connection_strings


@pytest.fixture(params=DATABASES)
def in_database(request):
    """Return a function that scores an Arrow table with a model's SQL query. Parametrized by database."""
    dialect, _, name = request.param.partition(" ")
    if name:
        run_query = partial(run_postgresql_query, request.getfixturevalue("postgres")[name])
    else:
        run_query = run_sqlite_query if dialect == "sqlite" else run_duckdb_query

    def score_table(model, table, **options):
        from fuzzy_core.sql.query import export_sql

        return run_query(table, export_sql(model, "t", dialect=dialect, **options))

    return score_table
