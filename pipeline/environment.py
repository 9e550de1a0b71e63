"""Override environment variables for the duration of a block, and restore the caller's values afterwards."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

_environment_lock = threading.Lock()
# By variable: the original value, then each active (token, override), oldest first. Threads may exit in any order.
_override_stacks: dict[str, list[tuple[object, str | None]]] = {}


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    token = object()
    with _environment_lock:
        for name, value in variables.items():
            _override_stacks.setdefault(name, [(None, os.environ.get(name))]).append((token, value))
            os.environ[name] = value
    try:
        yield
    finally:
        with _environment_lock:
            for name in variables:
                _remove_override(name, token)


def set_environment_defaults(variables: Mapping[str, str]) -> AbstractContextManager[None]:
    """Like `override_environment`, but variables that are already set keep their values."""
    return override_environment({name: os.environ.get(name, value) for name, value in variables.items()})


def _remove_override(name: str, token: object) -> None:
    stack = [entry for entry in _override_stacks.pop(name) if entry[0] is not token]
    if len(stack) > 1:
        _override_stacks[name] = stack
    if (value := stack[-1][1]) is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
