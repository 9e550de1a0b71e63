"""One real Ray cluster for this directory: a head without CPUs and three workers, on loopback, with a token."""

import os
import secrets
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from benchmarks.loopback import run_loopback_cluster
from pipeline.config.schema import EngineSettings
from pipeline.distributed.engine import EngineManager
from tests.autoscaling import use_minimal_agent

os.environ["RAY_AUTH_MODE"] = "token"  # Older releases of Ray have it off.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))

TEST_DIRECTORY = Path(__file__).parent
NODE_ENV = {
    "RAY_enable_worker_prestart": "0",
    "RAY_worker_niceness": "0",  # At the default of 15, actors get almost no CPU while other tests run.
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "secret-of-the-nodes",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_exit_stack = ExitStack()


@cache
def _get_shared_cluster():
    cluster = _exit_stack.enter_context(run_loopback_cluster(0, NODE_ENV))
    with use_minimal_agent():  # Only the head's agent runs jobs.
        for _ in range(3):
            cluster.add_node()
    return cluster


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """Stop the cluster after this directory's tests, because an idle cluster would slow the rest of the suite."""
    if nextitem is None or TEST_DIRECTORY not in nextitem.path.parents:
        _exit_stack.close()
        _get_shared_cluster.cache_clear()


@pytest.fixture(scope="module")
def cluster():
    return _get_shared_cluster()


@pytest.fixture(scope="module")
def on_cluster(cluster):
    """Yield a factory of engines that share one connection and one actor pool, as the runs of a sweep do."""
    with EngineManager() as engines:

        def create_engine(row_count=1000, streamed=False, **settings):
            return engines.select_engine(EngineSettings(address=cluster.address, **settings), row_count, 10, streamed)

        yield create_engine
