"""The Ray engine: shards on actors, with lineage-based recovery.

The driver keeps each state's lineage: the call that created it, and that call's input state. It replays the lineage
on any actor that lacks a state. To recover from a lost actor or node, it starts another actor and retries the call.

Several threads may make calls at once. The pool's lock covers the bookkeeping, never the wait for a result.
"""

import itertools
import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast
from weakref import WeakValueDictionary

import ray

from fuzzy_core.errors import InputError
from fuzzy_core.shards import PerShardArgument, Shards, add_results
from pipeline.config.schema import EngineSettings
from pipeline.distributed.cluster import ActorPool, Worker
from pipeline.distributed.rpc import CallMessage, CallReply, PendingCall, SerializedCall, put_if_large, serialize_value

log = logging.getLogger(__name__)

MAX_CALL_ATTEMPTS = 4
IN_FLIGHT_PER_ACTOR = 2

_state_key_counter = itertools.count()
_live_handles: WeakValueDictionary[int, RayShards[Any]] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class LineageStep:
    """One call on the state that `parent` created. With a `key`, the actor stores the result as a new state."""

    call: SerializedCall
    parent: LineageStep | None = field(default=None, repr=False)
    key: int | None = None


class MessageExchange:
    """Messages in flight to some workers. Their replies update the driver's record of each worker's states."""

    def __init__(
        self, pool: ActorPool, message: CallMessage, payload: bytes | ray.ObjectRef, shared_bytes: int
    ) -> None:
        self.workers = {shard: pool.workers[shard] for shard in message.shards}
        state_keys = set().union(*(worker.state_keys for worker in self.workers.values()))
        self._dropped_keys = [key for key in state_keys if key not in _live_handles]
        self._stored_keys = {message.result_key, *(key for _, key in message.lineage)} - {None}
        self._pool = pool
        self._reply: CallReply | None = None
        parts = message._replace(dropped_keys=self._dropped_keys).split_for_children()
        self._pending_calls = [PendingCall(self.workers[part.shards.start].actor, payload, part) for part in parts]
        pool.traffic.bytes_sent += sum(shared_bytes + call.message_bytes for call in self._pending_calls)

    def wait_for_reply(self, timeout: float) -> bool:
        return all(call.wait_for_reply(timeout) for call in self._pending_calls)

    def get_reply(self) -> CallReply:
        if self._reply is None:
            self._reply = CallReply.from_replies([call.get_reply() for call in self._pending_calls])
            with self._pool.lock:
                self._pool.traffic.bytes_received += sum(call.reply_bytes for call in self._pending_calls)
                if not self._reply.lost_shards:
                    self._update_state_keys(succeeded=self._reply.error is None)
        return self._reply

    def get_lost_workers(self) -> dict[int, Worker]:
        return {shard: self.workers[shard] for shard in self.get_reply().lost_shards}

    def _update_state_keys(self, succeeded: bool) -> None:
        """Record the stored states. After a partial failure, the workers that succeeded must drop theirs later."""
        stored_keys = self._stored_keys if succeeded or len(self.workers) > 1 else ()
        if stored_keys or self._dropped_keys:
            for worker in self.workers.values():
                worker.state_keys.difference_update(self._dropped_keys)
                worker.state_keys.update(key for key in stored_keys if key is not None)


class ShardRequest:
    """One step sent directly to one actor, with the lineage that it lacks. It can be resent to a replacement."""

    def __init__(
        self,
        pool: ActorPool,
        shard: int,
        step: LineageStep,
        payload: bytes | ray.ObjectRef,
        shard_args: Sequence[bytes],
    ) -> None:
        self._pool = pool
        self._shard = shard
        self._step = step
        self._shared_payload = payload
        self._shard_payloads = shard_args
        self.send()

    def send(self) -> None:
        with self._pool.lock:
            self._pool.start_actors(self._shard + 1)
            state_keys = self._pool.workers[self._shard].state_keys
            lineage: list[tuple[SerializedCall, int | None]] = []
            step = self._step.parent
            while step is not None:
                # While this request lives, its state is not dropped.
                self._base_handle = _live_handles.get(cast(int, step.key))
                if self._base_handle is not None and step.key in state_keys:
                    break
                key = None if self._base_handle is None else step.key
                lineage.insert(0, (step.call.select_shard(self._shard), key))
                step = step.parent
            shards = range(self._shard, self._shard + 1)
            state_key, shared_bytes = step.key if step else None, len(self._step.call.shared_payload)
            message = CallMessage(shards, self._shard_payloads, state_key, self._step.key, lineage=lineage)
            self.exchange = MessageExchange(self._pool, message, self._shared_payload, shared_bytes)


def iter_results(pool: ActorPool, requests: deque[ShardRequest]) -> Iterator[Any]:
    """Pop each request and yield its result, so that a caller that sums the results holds only one at a time."""
    while requests:
        reply = requests[0].exchange.get_reply()
        if reply.lost_shards or reply.error is not None:
            _retry_lost_requests(pool, requests)
        yield pickle.loads(requests.popleft().exchange.get_reply().results[0])


def _retry_lost_requests(pool: ActorPool, requests: Sequence[ShardRequest]) -> None:
    """Retry until every request succeeds, or raise. Lost actors are replaced together, to reload in parallel."""
    for attempt in itertools.count(1):
        lost_requests = [request for request in requests if request.exchange.get_reply().lost_shards]
        if not lost_requests:
            break
        lost_workers = dict(item for request in lost_requests for item in request.exchange.get_lost_workers().items())
        _replace_lost_workers(pool, lost_workers, attempt)
        for request in lost_requests:
            request.send()
    for request in requests:
        if (error := request.exchange.get_reply().error) is not None:
            raise error


def _replace_lost_workers(pool: ActorPool, lost_workers: dict[int, Worker], attempt: int) -> None:
    if attempt == MAX_CALL_ATTEMPTS:
        raise InputError(
            f"Shard {min(lost_workers)} lost its actor {MAX_CALL_ATTEMPTS} times in one step, most likely for lack of "
            "memory. Use larger or more nodes. The same command with the same output resumes."
        )
    shards = ", ".join(map(str, sorted(lost_workers)))
    log.warning("Lost the actor of shard %s. Restarting it and retrying the step.", shards)
    pool.replace_workers(lost_workers)


def _identity[Result](part: Result) -> Result:
    return part


class RayShards[State]:
    """Handle on one state in each actor. After the handle is garbage collected, the next call frees the state."""

    def __init__(self, pool: ActorPool, shard_count: int, call: SerializedCall, parent: LineageStep | None) -> None:
        self._pool = pool
        self._shards = range(shard_count)
        self._key = next(_state_key_counter)
        self._step = LineageStep(call, parent, self._key)
        _live_handles[self._key] = self

    @classmethod
    def from_parts[Result](cls, pool: ActorPool, parts: Sequence[Result]) -> RayShards[Result]:
        call = SerializedCall.from_function(_identity, [PerShardArgument(parts)], len(parts))
        return RayShards(pool, len(parts), call, None)

    def __len__(self) -> int:
        return len(self._shards)

    def map[Result](self, function: Callable[..., Result], *args: Any) -> list[Result]:
        with self._pool.traffic.time_call():
            call = SerializedCall.from_function(function, args, len(self))
            return list(map(pickle.loads, self._call_through_tree(call)))

    def imap[Result](self, function: Callable[..., Result], *args: Any) -> Iterator[Result]:
        """Yield the results directly from each actor, because the tree would gather them all in memory."""
        with self._pool.traffic.time_call():
            call = SerializedCall.from_function(function, args, len(self))
            yield from self._call_directly(LineageStep(call, self._step), self._shards)

    def total[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        with self._pool.traffic.time_call():
            call = SerializedCall.from_function(function, args, len(self))
            return reduce(add_results, map(pickle.loads, self._call_through_tree(call, sum_results=True)))

    def derive[Result](self, function: Callable[..., Result], *args: Any) -> Shards[Result]:
        with self._pool.traffic.time_call():
            call = SerializedCall.from_function(function, args, len(self))
            derived: RayShards[Result] = RayShards(self._pool, len(self), call, self._step)
            self._call_through_tree(call, result_key=derived._key)
            return derived

    def _call_directly(self, step: LineageStep, shards: Sequence[int]) -> Iterator[Any]:
        self._pool.start_actors(len(self))
        payload = put_if_large(step.call.shared_payload)
        requests = (
            ShardRequest(self._pool, shard, step, payload, step.call.select_shard(shard).shard_payloads)
            for shard in shards
        )
        return iter_results(self._pool, deque(requests))

    def _call_through_tree(
        self, call: SerializedCall, result_key: int | None = None, sum_results: bool = False
    ) -> Sequence[bytes]:
        message = CallMessage(
            self._shards, call.shard_payloads, self._key, result_key, sum_results, fan_out=self._pool.fan_out
        )
        payload = put_if_large(call.shared_payload)
        for attempt in itertools.count(1):
            exchange = self._send_to_all(message, payload, len(call.shared_payload))
            if not exchange.get_reply().lost_shards:
                break
            lost_workers = exchange.get_lost_workers() | self._pool.find_dead_workers(exchange.workers)
            _replace_lost_workers(self._pool, lost_workers, attempt)
        if (error := exchange.get_reply().error) is not None:
            raise error
        return exchange.get_reply().results

    def _send_to_all(self, message: CallMessage, payload: bytes | ray.ObjectRef, shared_bytes: int) -> MessageExchange:
        """Send `message`, after rebuilding this state on any actor that lacks it and linking the tree."""
        pool = self._pool
        while True:
            with pool.lock:
                pool.start_actors(len(self))
                stale_shards = [shard for shard in self._shards if self._key not in pool.workers[shard].state_keys]
                if not stale_shards and pool.link_tree(len(self)):
                    return MessageExchange(pool, message, payload, shared_bytes)
            list(self._call_directly(self._step, stale_shards))


class RayEngine:
    name = "ray"

    def __init__(self, pool: ActorPool, settings: EngineSettings, cell_count: int, resident_cells: int) -> None:
        self.pool = pool
        self.shard_count = pool.allocate_actors(settings, cell_count, resident_cells)

    def create_shards[ShardInput](self, parts: Sequence[ShardInput]) -> Shards[ShardInput]:
        return RayShards.from_parts(self.pool, parts)

    def map_parts[Result](self, function: Callable[..., Result], parts: Iterable[Any], *args: Any) -> Iterator[Result]:
        """Yield `function(part, *args)` for each part in order, assigning the parts to the actors round-robin."""
        step = LineageStep(SerializedCall.from_function(function, [PerShardArgument(()), *args], shard_count=0))
        payload = put_if_large(step.call.shared_payload)
        in_flight: deque[ShardRequest] = deque()
        results = iter_results(self.pool, in_flight)
        for index, part in enumerate(parts):
            self.pool.start_actors(self.shard_count)
            shard = index % self.shard_count
            in_flight.append(ShardRequest(self.pool, shard, step, payload, [serialize_value([part])]))
            if len(in_flight) == IN_FLIGHT_PER_ACTOR * self.shard_count:
                yield next(results)
        yield from results
