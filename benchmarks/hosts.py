"""Separate hosts on one machine, for the tests and the benchmarks. Needs root, util-linux and iproute2.

Each host has its own name, network, processes and temporary directory. Its one link goes to a switch that joins the
hosts to each other and to nothing else. The namespaces end with the process that made them.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.loopback import OFFLINE_ENV, start_node_with_retries

CLUSTER_DOCS_PATH = Path(__file__).parents[1] / "docs" / "clusters.md"
NAMESPACE_FLAGS = ("--net", "--mount", "--pid", "--uts")
SUBNET = "10.77.0"
TIMEOUT_SECONDS = 600


def wait_until(condition: Callable[[], Any], description: str, interval: float = 0.2) -> Any:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {TIMEOUT_SECONDS} s waiting for {description}.")
        time.sleep(interval)
    return result


class Host:
    def __init__(self, name: str, address: str, root: Path, variables: Mapping[str, str], stack: ExitStack) -> None:
        self.name = name
        self.address = address
        self.home_directory = root / name
        """Where this machine sees the host's home and temporary directory."""
        self.home_directory.mkdir()
        # Or Ray would ask cloud metadata services.
        (self.home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        (self.home_directory / "hosts").write_text(f"127.0.0.1 localhost\n{address or '127.0.0.1'} {name}\n")
        self._mount_point = root / "local"
        self._environment = {**variables, **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self._mount_point))}
        # The host's first process ends when its input closes, and the kernel then ends all the others.
        init_script = (
            'mount -B "$0" "$1"; mount -B "$0/hosts" /etc/hosts; hostname "${0##*/}"; ip link set lo up; echo; cat; :'
        )
        unshare = ["unshare", *NAMESPACE_FLAGS, "--fork", "--mount-proc", "--kill-child"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        init = stack.enter_context(
            subprocess.Popen([*unshare, "sh", "-ec", init_script, self.home_directory, self._mount_point], **pipes)
        )
        if not (init.stdout and init.stdout.readline()):
            raise RuntimeError(f"Could not create the namespaces of host {name!r}.")
        (self.init_process,) = psutil.Process(init.pid).children()

    def start_process(self, *command: object, cwd: Path | None = None, **variables: str) -> subprocess.Popen[str]:
        """Start `command` in the background, appending its output to `log` in the host's home directory."""
        with (self.home_directory / "log").open("a") as log:
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "text": True}
            return subprocess.Popen(
                self._build_nsenter_command(command, cwd), env=self._environment | variables, **options
            )

    def run_command(self, *command: object, status: int = 0, cwd: Path | None = None, **variables: str) -> str:
        """Run `command` and return its output, captured in a file because a daemon would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as output_file:
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output_file, "stderr": output_file}
            arguments = self._build_nsenter_command(command, cwd)
            process = subprocess.run(arguments, env=self._environment | variables, timeout=TIMEOUT_SECONDS, **options)
            output_file.seek(0)
            if process.returncode != status:
                raise RuntimeError(f"On {self.name}, {command} ended with {process.returncode}:\n{output_file.read()}")
            return output_file.read()

    def is_listening(self, port: int) -> bool:
        return bool(self.run_command("ss", "--no-header", "--listening", "--tcp", f"sport = :{port}").strip())

    def _build_nsenter_command(self, command: Sequence[object], cwd: Path | None) -> list[str]:
        nsenter = ["nsenter", f"--target={self.init_process.pid}", *NAMESPACE_FLAGS]
        return [*nsenter, "env", f"--chdir={cwd or self._mount_point}", *map(str, command)]


class Network:
    def __init__(self, root: Path, variables: Mapping[str, str], stack: ExitStack) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        cluster_environment = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "no_proxy": "*"}
        self._environment = {**inherited, **OFFLINE_ENV, **cluster_environment, "PATH": path, **variables}
        self._root = root
        self._stack = stack
        self._host_count = 0
        (root / "local").mkdir()
        self._switch = Host("switch", "", root, self._environment, stack)
        self._run_ip_commands("link add bridge0 type bridge", "link set bridge0 up")

    def add_host(self, name: str) -> Host:
        self._host_count += 1
        host = Host(name, f"{SUBNET}.{self._host_count}", self._root, self._environment, self._stack)
        pair = f"ip link add {name} type veth peer name eth0 netns {host.init_process.pid}"
        subprocess.run(["nsenter", f"--target={self._switch.init_process.pid}", "--net", *pair.split()], check=True)
        self._run_ip_commands(f"link set {name} master bridge0 up")
        host.run_command("sh", "-ec", f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        return host

    def disconnect_host(self, host: Host) -> None:
        """Drop all packets of `host`, which keeps running."""
        self._run_ip_commands(f"link set {host.name} nomaster")

    def add_latency(self, host: Host, milliseconds: float) -> None:
        """Delay the host's link in each direction. Needs Debian's vde-switch and vde-wirefilter."""
        near, far, bridge, hub = (f"{host.name}-{part}" for part in "abch")
        self._run_ip_commands(
            f"tuntap add {near} mode tap", f"tuntap add {far} mode tap", f"link add {bridge} type bridge"
        )
        self._run_ip_commands(
            f"link set {near} master {bridge} up", f"link set {far} master bridge0 up", f"link set {bridge} up"
        )
        hub_socket = self._root / "local" / hub
        self._switch.run_command("vde_switch", "--daemon", "--hub", "--tap", near, "--sock", hub_socket)
        self._switch.start_process(
            "sh", "-c", f"sleep infinity | wirefilter -v {hub_socket}:tap://{far} -d {milliseconds}"
        )
        wait_until(lambda: "LOWER_UP" in self._switch.run_command("ip", "link", "show", far), "the delayed link")
        self._run_ip_commands(f"link set {host.name} master {bridge}")

    def _run_ip_commands(self, *commands: str) -> None:
        self._switch.run_command("sh", "-ec", "; ".join(f"ip {command}" for command in commands))


@contextmanager
def create_network(variables: Mapping[str, str]) -> Iterator[Network]:
    """Yield an empty network whose hosts get the environment `variables`."""
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(prefix="h", dir="/tmp"))  # Keeps socket paths short.
        yield Network(Path(root), variables, stack)


def start_ray(head: Host, workers: Sequence[Host]) -> None:
    """Start Ray with the documented commands. Each worker offers one CPU and 2 GB, to fit on one machine."""
    token, start_head, start_worker = re.findall(
        r"^ray (?:get-auth-token|start) .*", CLUSTER_DOCS_PATH.read_text(), re.MULTILINE
    )
    memory_limits = ["--object-store-memory=200000000", "--memory=2000000000"]
    head.run_command(*shlex.split(token))
    head.run_command(*shlex.split(start_head.replace("HEAD", head.address)), *memory_limits)
    for worker in workers:
        (worker.home_directory / ".ray").mkdir()
        (worker.home_directory / ".ray/auth_token").write_bytes((head.home_directory / ".ray/auth_token").read_bytes())
        command = start_worker.replace("HEAD", head.address).replace("WORKER", worker.address)
        start_node_with_retries(partial(worker.run_command, *shlex.split(command), *memory_limits, "--num-cpus=1"))
