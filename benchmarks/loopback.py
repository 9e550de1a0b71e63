"""Real servers and Ray clusters that listen on loopback and contact nothing, for the benchmarks and the tests."""

import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pipeline.environment import override_environment

# These must be in the environment before anything imports Ray or MLflow.
OFFLINE_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_GRAFANA_HOST": "DISABLED",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
START_TIMEOUT_SECONDS = 180
MAX_NODE_START_ATTEMPTS = 3
FAST_HEALTH_CHECK_CONFIG = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@contextmanager
def run_server(command: Callable[[int], Sequence[object]], **options: Any) -> Iterator[str]:
    """Run `command(port)` on a free loopback port and yield its URL. Kill it and its children on exit."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    server = psutil.Popen([str(part) for part in command(port)], **options)
    try:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server exited, or did not listen on port {port} in {START_TIMEOUT_SECONDS} s.")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_node_with_retries[Node](start_node: Callable[[], Node]) -> Node:
    """Call `start_node` again after a timeout. A raylet exits if its agent takes over 15 s to start."""
    for _ in range(MAX_NODE_START_ATTEMPTS - 1):
        try:
            return start_node()
        except Exception as error:  # Ray raises a bare Exception.
            if "timed out during startup" not in str(error):
                raise
    return start_node()


class LoopbackCluster:
    """A head without CPUs, with the Jobs API, to which nodes are added."""

    def __init__(self, directory: Path, node_environment: Mapping[str, str]) -> None:
        from ray.cluster_utils import Cluster

        (directory / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would ask cloud metadata services.
        self.directory = directory
        self._environment = {**node_environment, "HOME": str(directory), "RAY_TMPDIR": str(directory)}
        head = {"num_cpus": 0, "include_dashboard": True, "dashboard_port": 0, "dashboard_agent_listen_port": 0}
        head["include_log_monitor"] = False  # It polls log files for drivers, and hedgerules does not subscribe.
        with override_environment(self._environment):
            self.ray_cluster = Cluster(True, head_node_args={**head, "_system_config": FAST_HEALTH_CHECK_CONFIG})
        self.address, self.dashboard_url = self.ray_cluster.address, f"http://{self.ray_cluster.webui_url}"

    def add_node(self) -> Any:
        with override_environment(self._environment):
            return start_node_with_retries(lambda: self.ray_cluster.add_node(num_cpus=1, memory=2 * 2**30))

    def shutdown(self) -> None:
        with override_environment(self._environment):
            self.ray_cluster.shutdown()


@contextmanager
def run_loopback_cluster(nodes: int, node_environment: Mapping[str, str]) -> Iterator[LoopbackCluster]:
    # Under /tmp, to keep socket paths short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory:
        cluster = LoopbackCluster(Path(directory), node_environment)
        try:
            for _ in range(nodes):
                cluster.add_node()
            yield cluster
        finally:
            cluster.shutdown()
