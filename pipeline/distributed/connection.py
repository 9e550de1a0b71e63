"""Join a Ray cluster, or start an embedded one that listens on loopback and makes no outside connection.

Ray keeps settings in process-wide state that outlives `ray.shutdown`. A session restores all that it changes.
"""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import psutil

from fuzzy_core.errors import InputError
from pipeline.config.schema import is_inside_ray_job
from pipeline.environment import override_environment, set_environment_defaults

if TYPE_CHECKING:
    from pipeline.distributed.cluster import ActorPool

log = logging.getLogger(__name__)

COMMON_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # With statistics off, Ray may still post one report.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would rebuild the environment for each worker.
}
EMBEDDED_RAY_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, the one switch that binds every port to loopback.
    "RAY_AUTH_MODE": "token",  # Loopback is open to the machine's other users.
}
HOME_ENV_VAR = "USERPROFILE" if os.name == "nt" else "HOME"
OBJECT_STORE_BYTES = 2**30  # Only large arguments and replies pass through it. Rows never do.
CONNECT_TIMEOUT_SECONDS = 5.0
MAX_START_ATTEMPTS = 3
_AUTH_TOKEN = secrets.token_hex(32)
AUTH_TOKEN_HINT = "Run `ray get-auth-token` on the head node, and put the token in ~/.ray/auth_token or RAY_AUTH_TOKEN."


@contextmanager
def open_actor_pool(address: str | None) -> Iterator[ActorPool]:
    """Open an actor pool on the cluster at `address`, on the current Ray job's cluster, or on an embedded one."""
    with open_ray_session(address) as is_embedded:
        from pipeline.distributed.cluster import ActorPool

        with closing(ActorPool({HOME_ENV_VAR: str(Path.home())} if is_embedded else {})) as pool:
            yield pool


@contextmanager
def open_ray_session(address: str | None) -> Iterator[bool]:
    """Connect to Ray, and yield whether the cluster is embedded. An existing connection is used unchanged."""
    if _is_connected():
        yield False
        return
    is_embedded = address is None and not is_inside_ray_job()
    with ExitStack() as stack:
        import ray  # Before the environment changes, so that Ray's import-time settings are the caller's.

        _override_settings(stack, is_embedded)
        if is_embedded:
            _start_embedded_cluster(stack)
        else:
            _join_cluster(address)
        stack.callback(ray.shutdown)
        yield is_embedded


def _override_settings(stack: ExitStack, is_embedded: bool) -> None:
    """Apply the session's settings until `stack` closes. Ray has no public API for those that it caches."""
    from ray._private import ray_constants, worker

    stack.callback(_reload_authentication)  # Runs last, when the environment is the caller's again.
    stack.enter_context(override_environment(COMMON_RAY_ENV | EMBEDDED_RAY_ENV if is_embedded else COMMON_RAY_ENV))
    stack.enter_context(set_environment_defaults({"PYTHONBREAKPOINT": ""}))  # `ray.init` overwrites it.
    _override_attribute(stack, ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    # Ray would print a lost node's notice on stdout, among the scored rows.
    _override_attribute(stack, worker, "_worker_logs_enabled", False)
    if is_embedded:
        _override_attribute(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
    logger = logging.getLogger("ray")
    stack.callback(logger.setLevel, logger.level)
    for handler in logger.handlers:
        stack.callback(handler.setFormatter, handler.formatter)


def _override_attribute(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _reload_authentication() -> None:
    """Make Ray read RAY_AUTH_MODE and the token again."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _start_embedded_cluster(stack: ExitStack) -> None:
    """Start Ray with a temporary HOME, whose ray_bootstrap_config.yaml disables Ray's cloud metadata requests."""
    log.info("Starting Ray on this machine.")
    home = stack.enter_context(tempfile.TemporaryDirectory(prefix="hedgerules-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    user_base = site.getuserbase()  # The target of `pip install --user`.
    # At Ray's default niceness of 15, workers get almost no CPU time on a busy machine.
    defaults = {"RAY_AUTH_TOKEN": _AUTH_TOKEN, "PYTHONUSERBASE": user_base, "RAY_worker_niceness": "0"}
    stack.enter_context(set_environment_defaults(defaults))
    store_bytes = min(OBJECT_STORE_BYTES, psutil.virtual_memory().available // 8)
    with override_environment({HOME_ENV_VAR: home}):
        for attempt in range(1, MAX_START_ATTEMPTS + 1):
            try:
                with _omit_unused_services():
                    return _init_ray(address="local", include_dashboard=False, object_store_memory=store_bytes)
            except Exception as error:  # Ray raises a bare Exception, for example after a timeout.
                if attempt == MAX_START_ATTEMPTS or "timed out" not in str(error).lower():
                    hint = "Try again, or use engine=local."
                    raise InputError(f"Ray did not start on this machine: {error}\n{hint}") from error
                log.info("Ray timed out while starting, as it can on a busy machine. Starting it again.")


@contextmanager
def _omit_unused_services() -> Iterator[None]:
    """Start no dashboard, autoscaler or log monitor, and a minimal node agent. `ray.init` has no options for this.

    They take most of the startup time. The raylet also exits if a full agent takes too long to import its modules.
    """
    from ray._private import node, utils

    started_nodes = []
    start_head_processes = node.Node.start_head_processes

    def start_and_record(head: node.Node) -> None:
        started_nodes.append(head)
        start_head_processes(head)

    with ExitStack() as stack:
        for name in ("start_api_server", "start_monitor", "start_log_monitor"):
            _override_attribute(stack, node.Node, name, lambda *arguments, **options: None)
        _override_attribute(stack, node.Node, "start_head_processes", start_and_record)
        _override_attribute(stack, utils, "get_dashboard_dependency_error", ImportError)
        try:
            yield
        except BaseException:  # A failed `ray.init` leaves its processes running.
            for head in started_nodes:
                head.kill_all_processes(check_alive=False)
            raise


def _join_cluster(address: str | None) -> None:
    from ray.exceptions import AuthenticationError

    if address is not None and address != "auto":
        _check_address(address)
    try:
        _init_ray(address=address)
    except AuthenticationError as error:
        raise InputError(f"The Ray cluster did not accept this machine's token. {AUTH_TOKEN_HINT}") from error
    except (ConnectionError, RuntimeError) as error:
        raise InputError(
            f"Could not join the Ray cluster: {error.__cause__ or error}\n"
            "engine.address works on one of the cluster's nodes. From elsewhere, use `hedgerules submit`."
        ) from error


def _check_address(address: str) -> None:
    if "/" in address or ":" not in address:
        raise InputError(
            "engine.address is the head node's HOST:PORT (usually port 6379), or auto. "
            "For a dashboard's http:// address, use `hedgerules submit address=...`."
        )
    check_reachable(f"//{address}", "Check engine.address, and that the cluster is running.")


def check_reachable(url: str, hint: str) -> None:
    """Raise InputError with `hint` if `url` accepts no TCP connection. Ray itself would retry for minutes."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"Nothing answers at {url.removeprefix('//')} ({error}). {hint}") from error


def _init_ray(**options: Any) -> None:
    import ray

    _reload_authentication()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # ray.init replaces the command's handler.
