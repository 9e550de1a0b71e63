"""Track the autoscaler's launches while a job waits for resources."""

import logging
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import ray
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest
from ray.autoscaler.v2.sdk import get_cluster_status

log = logging.getLogger(__name__)

AUTOSCALER_LOG_FILE = "monitor.log"
LOG_TAIL_BYTES = 64 << 10
STATUS_POLL_SECONDS = 0.5


def has_autoscaler() -> bool:
    """Detect an autoscaler by the node group label, which `ray up` and KubeRay set and `ray start` does not."""
    return any(node["Labels"].get("ray.io/node-group") for node in ray.nodes())


class ResourceWait:
    """The deadline of one wait for resources, shared by all its steps, and the launches that failed during it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.launch_failures: dict[str, str] = {}  # The first failure's message, by node type.
        self._deadline = time.monotonic() + timeout
        self._start_timestamp = int(time.time())  # The autoscaler also reports the failures of earlier jobs.
        self._starting_node_count = 0
        self._next_poll_time = 0.0
        self._lock = threading.Lock()

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self._deadline

    def poll_launches(self) -> bool:
        """Log new launch failures, and return whether nodes are starting.

        Ray repeats a failed launch at once, so a pending launch of a node type that has failed is not counted.
        """
        with self._lock:  # A sweep's executors share one wait.
            if time.monotonic() >= self._next_poll_time:
                self._next_poll_time = time.monotonic() + STATUS_POLL_SECONDS
                self._record_status(get_cluster_status(ray.get_runtime_context().gcs_address))
            return self._starting_node_count > 0

    def _record_status(self, status: ClusterStatus) -> None:
        for launch in status.failed_launches:
            node_type = launch.ray_node_type_name
            if node_type not in self.launch_failures and (launch.failed_ts_s or 0) >= self._start_timestamp:
                self.launch_failures[node_type] = _format_launch_failure(launch)
                log.warning(self.launch_failures[node_type])
        pending = (
            launch for launch in status.pending_launches if launch.ray_node_type_name not in self.launch_failures
        )
        self._starting_node_count = len(status.pending_nodes) + sum(launch.count for launch in pending)

    def format_launch_status(self) -> str:
        """Return lines to append to an error: the failed launches, or else the nodes that were still starting."""
        lines = list(self.launch_failures.values())
        if not lines and self._starting_node_count:
            lines = [f"{self._starting_node_count} node(s) were still starting. `ray status` on the head shows them."]
        return "".join(f"\n{line}" for line in lines)


def _format_launch_failure(launch: LaunchRequest) -> str:
    node_type = launch.ray_node_type_name
    reported = re.sub(r"^launch failed with .*? request id \S+:", "", launch.details or "").strip()
    cause = reported or _read_logged_cause(node_type) or f"see {AUTOSCALER_LOG_FILE} in Ray's logs on the head node."
    instance_type = f" ({launch.instance_type_name})" if launch.instance_type_name else ""
    return f"The autoscaler failed to launch a node of type {node_type!r}{instance_type}: {cause}"


def _read_logged_cause(node_type: str) -> str | None:
    """Read a cloud provider's error, which Ray omits from its status, from the log. Only the head node has that."""
    log_file = Path(ray._private.worker.global_worker.node.get_logs_dir_path(), AUTOSCALER_LOG_FILE)
    with suppress(OSError), log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - LOG_TAIL_BYTES))
        tail = file.read().decode(errors="replace")
        if causes := re.findall(rf"Failed to launch \d+ nodes of type {re.escape(node_type)}: (.+)", tail):
            return str(causes[-1])
    return None
