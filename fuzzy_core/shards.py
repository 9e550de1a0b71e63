"""The `Shards` protocol, which is a learner's only interface to an engine, and its in-process implementation.

A shard returns additive statistics, never a model of its rows. Its state is a pure function of its source, so an engine
recovers a lost shard by rebuilding it and repeating the call.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class PerShardArgument:
    """An argument that differs by shard: shard i receives `values[i]`."""

    values: Sequence[Any]


def get_shard_arguments(shard: int, args: Sequence[Any]) -> list[Any]:
    return [arg.values[shard] if isinstance(arg, PerShardArgument) else arg for arg in args]


class Shards[State](Protocol):
    """Consecutive ranges of a table's rows. Functions must be importable and must not modify their arguments."""

    def __len__(self) -> int: ...

    def map[Result](self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Return `function(state, *args)` of every shard, in shard order."""

    def imap[Result](self, function: Callable[..., Result], *args: Any) -> Iterator[Result]:
        """Yield the results of `map` lazily, so that the driver need not hold them all."""

    def total[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """Sum the results of `map` with `add_results`. They must be integers, so that the order is irrelevant."""

    def derive[Result](self, function: Callable[..., Result], *args: Any) -> Shards[Result]:
        """Return shards whose state is `function(state, *args)`. It stays on its worker while the handle lives."""


class LocalShards[State]:
    """Shards in this process."""

    def __init__(self, states: Sequence[State]) -> None:
        self._states = states

    def __len__(self) -> int:
        return len(self._states)

    def map[Result](self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return list(self.imap(function, *args))

    def imap[Result](self, function: Callable[..., Result], *args: Any) -> Iterator[Result]:
        return (function(state, *get_shard_arguments(shard, args)) for shard, state in enumerate(self._states))

    def total[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        return reduce(add_results, self.imap(function, *args))

    def derive[Result](self, function: Callable[..., Result], *args: Any) -> Shards[Result]:
        return LocalShards(self.map(function, *args))


def add_results(left: Any, right: Any) -> Any:
    """Add two results: arrays and numbers directly, tuples and lists item by item."""
    if isinstance(left, tuple | list):
        items = [add_results(*pair) for pair in zip(left, right, strict=True)]
        return type(left)(*items) if hasattr(left, "_fields") else type(left)(items)
    return left + right


def partition_across_shards(items: Sequence[Any] | np.ndarray, shards: Shards[Any]) -> PerShardArgument:
    """Split `items` into consecutive slices of near-equal length, one per shard."""
    bounds = [len(items) * shard // len(shards) for shard in range(len(shards) + 1)]
    return PerShardArgument([items[bounds[shard] : bounds[shard + 1]] for shard in range(len(shards))])


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Apply `function` to `items` in at most `threads` threads, preserving the order."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(threads, len(items))) as pool:
        return list(pool.map(function, items))
