"""Failed starts of embedded Ray. `ray.init` is replaced, since a real timeout takes over 30 s."""

import pytest
import ray
from ray._private.node import Node

from fuzzy_core.errors import InputError
from pipeline.distributed import connection

TIMEOUT_MESSAGE = "The current node timed out during startup."


@pytest.fixture
def fail_starts(monkeypatch):
    """Return a function that makes `ray.init` raise the given messages in turn, and returns the log of events."""

    def install_failures(*messages):
        events, pending = [], list(messages)

        def init_ray(**options):
            Node.start_head_processes(object.__new__(Node))
            if pending:
                raise RuntimeError(pending.pop(0))

        monkeypatch.setattr(Node, "start_head_processes", lambda node: events.append("start"))
        monkeypatch.setattr(Node, "kill_all_processes", lambda node, check_alive: events.append("kill"))
        monkeypatch.setattr(connection, "_is_connected", lambda: False)
        monkeypatch.setattr(connection, "_reload_authentication", lambda: None)
        monkeypatch.setattr(ray, "init", init_ray)
        monkeypatch.setattr(ray, "shutdown", lambda: None)
        return events

    return install_failures


def test_embedded_start_retries_timeout(fail_starts):
    events, start_api_server = fail_starts(TIMEOUT_MESSAGE), Node.start_api_server
    with connection.open_ray_session(None):
        assert events == ["start", "kill", "start"]
        assert Node.start_api_server is start_api_server


@pytest.mark.parametrize("messages", [[TIMEOUT_MESSAGE] * connection.MAX_START_ATTEMPTS, ["No space left on device"]])
def test_embedded_start_reports_last_failure(fail_starts, messages):
    events = fail_starts(*messages)
    with pytest.raises(InputError, match=messages[-1]), connection.open_ray_session(None):
        pass
    assert events == ["start", "kill"] * len(messages)
