"""Embedded Ray, observed from another process during a real sweep."""

import ipaddress
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.ray_settings import BUSY_MACHINE_RAY_ENV

pytestmark = pytest.mark.integration

SWEEP = "train -m seed=0,1 engine=ray engine.shards=3 tracking=none validation=none learner=chi output=out"
# Should Ray ever ask a metadata service or post a report, the request ends on loopback.
LOOPBACK_PROXY_ENV = dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9") | {
    "no_proxy": "127.0.0.1,localhost"
}


def build_environment(home):
    """Return an environment without the Ray settings that the product must apply itself."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | BUSY_MACHINE_RAY_ENV | LOOPBACK_PROXY_ENV | {"HOME": str(home)}


class ProcessObserver:
    def __init__(self):
        self.processes, self.environments, self.addresses, self.bootstrap = {}, {}, set(), set()

    def sample_processes(self, driver):
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error, OSError):
                name = Path(next(iter(process.cmdline()), self.processes.get(process, ""))).name  # Ray retitles it.
                self.processes[process] = name
                sockets = process.net_connections("tcp")
                self.addresses |= {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
                is_dashboard = any(word.endswith("dashboard.py") for word in process.cmdline())
                if (name in ("gcs_server", "raylet") or is_dashboard) and (environment := process.environ()):
                    self.environments["dashboard" if is_dashboard else name] = environment
                    self.bootstrap.add(Path(environment["HOME"], "ray_bootstrap_config.yaml").read_text())


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_embedded_ray_starts_once_on_loopback_and_cleans_up(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    observer = ProcessObserver()
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "pipeline", *SWEEP.split()]
        driver = psutil.Popen(command, cwd=tmp_path, env=build_environment(home), stderr=log)
        while driver.poll() is None:
            observer.sample_processes(driver)
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                driver.wait(0.4)

    assert driver.returncode == 0, (tmp_path / "log").read_text()
    assert len(list(tmp_path.glob("out/*/model.json"))) == 2
    names = list(observer.processes.values())
    assert names.count("gcs_server") == 1
    assert any(name.startswith(("ray::ShardActor", "ray::ExecutorActor")) for name in names)
    assert observer.addresses
    assert all(map(is_loopback, observer.addresses)), observer.addresses
    assert set(observer.environments) == {"gcs_server", "raylet"}
    for environment in observer.environments.values():
        assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
        assert environment["RAY_USAGE_STATS_REPORT_URL"] == "http://127.0.0.1:9/"
        assert environment["RAY_AUTH_MODE"] == "token"
        assert len(environment["RAY_AUTH_TOKEN"]) == 64
    assert observer.bootstrap == {"{}"}
    assert list(home.glob("*ray*")) == []
    _, alive = psutil.wait_procs(list(observer.processes), timeout=60)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


PRINT_RAY_STATE = """
import json, logging, os, sys
from pipeline.distributed.connection import open_ray_session

def print_state():
    import ray
    from ray._private import ray_constants, worker
    from ray._raylet import AuthenticationTokenLoader, get_authentication_mode

    print(json.dumps({
        "token": AuthenticationTokenLoader.instance().get_raw_token(),
        "auth_mode": int(get_authentication_mode()),
        "binds_all_interfaces": ray_constants.ENABLE_RAY_CLUSTER,
        "uv_runtime_env": ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV,
        "worker_logs": worker._worker_logs_enabled,
        "log_level": logging.getLogger("ray").level,
        "environment": dict(os.environ),
    }))

if "before" in sys.argv:
    print_state()
if "session" in sys.argv:
    with open_ray_session(None):
        print_state()
    print_state()
"""


@pytest.mark.parametrize(("imports_first", "auth_mode"), [(False, "token"), (True, "disabled")])
def test_embedded_session_restores_ray_state(tmp_path, imports_first, auth_mode):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_text("token-of-the-caller")
    variables = build_environment(tmp_path) | {"RAY_AUTH_MODE": auth_mode}

    def get_states(*steps):
        output = subprocess.check_output([sys.executable, "-c", PRINT_RAY_STATE, *steps], env=variables, text=True)
        return [json.loads(line) for line in output.splitlines()]

    before, during, after = (
        get_states("before", "session") if imports_first else get_states("before") + get_states("session")
    )
    assert len(during["token"]) == 64 and during["auth_mode"] and not during["binds_all_interfaces"]
    assert after == before
