"""Ray's real autoscaler on loopback, with a node provider that starts workers on this machine under a quota."""

import json
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import persist_port
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)
from ray.cluster_utils import Cluster

from benchmarks.loopback import FAST_HEALTH_CHECK_CONFIG
from pipeline.environment import override_environment

QUOTA_ERROR = "VcpuLimitExceeded: the test's quota of workers is used up"
COMMAND_STAGES = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")
MAX_WORKERS = 3
WORKER_MEMORY_BYTES = 2**30
OBJECT_STORE_BYTES = 100 * 2**20


def _find_free_ports(names):
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@contextmanager
def use_minimal_agent():
    """Start nodes that neither import the dashboard's modules nor wait for their agents.

    A raylet exits if its agents take 15 s to publish their ports, as they can on a busy machine.
    """
    start_raylet = Node.start_raylet

    def publish_ports_and_start(node, *args, **options):
        for name, port in _find_free_ports(AGENT_PORTS).items():
            setattr(node._ray_params, name, port)
            persist_port(node.get_session_dir_path(), node.node_id, name, port)
        start_raylet(node, *args, **options)

    with (
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
        mock.patch.object(Node, "start_raylet", publish_ports_and_start),
    ):
        yield


def _create_worker_params(resources, **options):
    """Build `RayParams` with the node type's memory, which the fake provider cannot pass on."""
    return RayParams(memory=resources.pop("memory"), resources=resources, **options)


class QuotaNodeProvider(FakeMultiNodeProvider):
    """Runs in the autoscaler's process. A launch fails while the live workers reach the number in `quota_file`."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            if len(self.non_terminated_nodes({})) - 1 >= int(Path(self.provider_config["quota_file"]).read_text()):
                raise RuntimeError(QUOTA_ERROR)
            with use_minimal_agent(), mock.patch("ray._private.parameter.RayParams", _create_worker_params):
                self._create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)

    def non_terminated_nodes(self, tag_filters):
        """Omit the workers whose raylet was killed, as a cloud omits a reclaimed instance."""
        Path(self.provider_config["ready_file"]).touch()
        with self.lock:
            for node_id, entry in list(self._nodes.items()):
                if "node" in entry and entry["node"].all_processes["raylet"][0].process.poll() is not None:
                    self.terminate_node(node_id)
            return super().non_terminated_nodes(tag_filters)


class AutoscalingCluster:
    """A head without CPUs, and up to MAX_WORKERS workers of two CPUs."""

    def __init__(self, directory):
        self._quota_file = directory / "quota"
        self._ready_file = directory / "ready"
        self.set_quota(0)
        (port,) = _find_free_ports(["gcs_server_port"]).values()
        self.address = f"127.0.0.1:{port}"
        worker = {"CPU": 2, "memory": WORKER_MEMORY_BYTES, "object_store_memory": OBJECT_STORE_BYTES}
        config = {
            "cluster_name": "test",
            "max_workers": MAX_WORKERS,
            "upscaling_speed": MAX_WORKERS,
            "idle_timeout_minutes": 60,
            "provider": {
                "type": "external",
                "module": f"{__name__}.{QuotaNodeProvider.__name__}",
                "gcs_address": self.address,
                "quota_file": str(self._quota_file),
                "ready_file": str(self._ready_file),
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{stage}_commands": [] for stage in COMMAND_STAGES},
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": MAX_WORKERS},
            },
        }
        (directory / "cluster.yaml").write_text(json.dumps(config))
        (directory / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would ask cloud metadata services.
        environment = {
            "HOME": str(directory),
            "RAY_TMPDIR": str(directory),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "RAY_NODE_TYPE_NAME": FAKE_HEAD_NODE_TYPE,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_worker_prestart": "0",
            "RAY_worker_niceness": "0",
        }
        head = {
            "num_cpus": 0,
            "gcs_server_port": port,
            "dashboard_agent_listen_port": 0,
            "include_dashboard": False,
            "include_log_monitor": False,
            "autoscaling_config": str(directory / "cluster.yaml"),
            "_system_config": FAST_HEALTH_CHECK_CONFIG | {"enable_autoscaler_v2": True},
        }
        with override_environment(environment), use_minimal_agent(), mock.patch.object(Node, "start_api_server"):
            self._ray_cluster = Cluster(True, head_node_args=head)
        self._autoscaler = psutil.Process(self._ray_cluster.head_node.all_processes["monitor"][0].process.pid)

    def wait_until_ready(self):
        while not self._ready_file.exists():
            assert self._autoscaler.status() != psutil.STATUS_ZOMBIE, "The autoscaler exited. See monitor.err."
            time.sleep(0.1)

    def set_quota(self, worker_count):
        (temporary_file := self._quota_file.with_suffix(".new")).write_text(str(worker_count))
        temporary_file.replace(self._quota_file)

    def kill_worker(self, node_id):
        """Kill the worker's raylet and all its descendants, with no notice to Ray."""
        (raylet,) = (child for child in self._autoscaler.children() if f"--node_id={node_id}" in _get_command(child))
        _kill_process_tree(raylet)

    def shutdown(self):
        _kill_process_tree(self._autoscaler)
        self._ray_cluster.shutdown()


def _get_command(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def _kill_process_tree(root):
    with suppress(psutil.NoSuchProcess):
        root.suspend()  # So that it starts no further child.
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def run_autoscaling_cluster():
    # Under /tmp, to keep socket paths short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as directory:
        cluster = AutoscalingCluster(Path(directory))
        try:
            cluster.wait_until_ready()
            yield cluster
        finally:
            cluster.shutdown()
