"""Calls to shard actors: serialization, tree broadcast and reduction, and the actor itself.

Payloads are pickled here, because Ray's serializer returns read-only arrays, for which numba would recompile.

A message addresses a range of shards. The first shard's actor forwards it to at most `fan_out` subranges, executes the
call meanwhile, and merges the replies. The driver and each actor therefore exchange at most `fan_out` messages with
their children in a call. An actor waits only for higher shards, so calls cannot deadlock.
"""

import io
import os
import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from types import MethodType
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray import cloudpickle
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError
from threadpoolctl import threadpool_limits

from fuzzy_core.errors import InputError
from fuzzy_core.shards import PerShardArgument, add_results
from pipeline.distributed.capacity import SINGLE_THREAD_ENV

FAN_OUT = 8  # Two levels reach 72 actors, and three 584.
MAX_INLINE_BYTES = 90_000  # Above about this, Ray would put a copy in its object store for each receiver.
ACTOR_LOST_ERRORS = (RayActorError, ObjectLostError, OutOfMemoryError)


class _ArrowPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Serialize Arrow data as an IPC stream. Pickling a slice would include every row of its parent table."""
        if isinstance(value, MethodType) and isinstance(value.__self__, type):  # cloudpickle would send its bytecode.
            return getattr, (value.__self__, value.__name__)
        if not isinstance(value, pa.Table | pa.RecordBatch):
            return super().reducer_override(value)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, value.schema) as writer:
            writer.write(value)
        return _deserialize_table if isinstance(value, pa.Table) else _deserialize_batch, (sink.getvalue(),)


def _deserialize_table(stream: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()


def _deserialize_batch(stream: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(stream).read_next_batch()


def serialize_value(value: object) -> bytes:
    buffer = io.BytesIO()
    _ArrowPickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


@dataclass(frozen=True)
class SerializedCall:
    """A function and its arguments, pickled once however many actors receive them."""

    shared_payload: bytes
    shard_payloads: Sequence[bytes]  # Each shard's values of the `PerShardArgument` arguments, if any.

    @classmethod
    def from_function(cls, function: Callable[..., Any], args: Sequence[Any], shard_count: int) -> SerializedCall:
        per_shard_args = [arg for arg in args if isinstance(arg, PerShardArgument)]
        shared_args = [PerShardArgument(()) if isinstance(arg, PerShardArgument) else arg for arg in args]
        shards = range(shard_count if per_shard_args else 0)
        shard_payloads = [serialize_value([arg.values[shard] for arg in per_shard_args]) for shard in shards]
        return cls(serialize_value((function, shared_args)), shard_payloads)

    def select_shard(self, shard: int) -> SerializedCall:
        return SerializedCall(self.shared_payload, self.shard_payloads[shard : shard + 1])

    def apply(self, *state: Any) -> Any:
        """Call the function on `state` with the first shard's arguments."""
        function, args = pickle.loads(self.shared_payload)
        values = iter(pickle.loads(self.shard_payloads[0]) if self.shard_payloads else ())
        return function(*state, *(next(values) if isinstance(arg, PerShardArgument) else arg for arg in args))


def make_picklable_error(error: Exception) -> Exception:
    """Return a picklable copy of `error`, with the actor's traceback as a note unless it is an InputError."""
    if isinstance(error, InputError):
        return error
    remote_traceback = "On a shard actor:\n" + "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(serialize_value(error))
    except Exception:  # Not every exception survives pickling.
        copy = RuntimeError(repr(error))
    copy.add_note(remote_traceback)
    return copy


def split_shard_range(shards: range, fan_out: int) -> list[range]:
    """Split `shards` into at most `fan_out` ranges of nearly equal length."""
    range_count = min(fan_out, len(shards))
    starts = [len(shards) * index // range_count for index in range(range_count)]
    return [shards[start:stop] for start, stop in pairwise([*starts, len(shards)])]


def iter_tree_parents(shards: range, fan_out: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each shard that forwards messages, with its children."""
    for subtree in split_shard_range(shards, fan_out):
        if descendants := subtree[1:]:
            yield subtree[0], [child[0] for child in split_shard_range(descendants, fan_out)]
            yield from iter_tree_parents(descendants, fan_out)


class CallMessage(NamedTuple):
    """Instructions for one call. The shared arguments are sent separately, so that they are stored only once."""

    shards: range
    shard_payloads: Sequence[bytes]
    state_key: int | None  # Of the input state of the call, or of `lineage`.
    result_key: int | None = None  # To store the result under. If None, the result is returned.
    sum_results: bool = False
    dropped_keys: Sequence[int] = ()  # Of the states to free.
    lineage: Sequence[tuple[SerializedCall, int | None]] = ()
    """For a single shard: the calls that rebuild the input state, each with the key to store its result under."""
    fan_out: int = FAN_OUT

    def split_for_children(self, skip: int = 0) -> list[CallMessage]:
        """Return the messages for the next level of the tree, without the first `skip` shards."""
        first = self.shards.start
        return [
            self._replace(shards=span, shard_payloads=self.shard_payloads[span.start - first : span.stop - first])
            for span in split_shard_range(self.shards[skip:], self.fan_out)
        ]


class CallReply(NamedTuple):
    results: Sequence[bytes] = ()  # One for each shard in order, or for each subtree if they are summed.
    error: Exception | None = None  # Of the lowest shard that failed.
    lost_shards: Sequence[int] = ()  # Their actors did not reply, so their descendants' status is unknown.

    @classmethod
    def from_replies(cls, replies: Sequence[CallReply]) -> CallReply:
        return cls(
            [result for reply in replies for result in reply.results],
            next((reply.error for reply in replies if reply.error is not None), None),
            [shard for reply in replies for shard in reply.lost_shards],
        )


def put_if_large(payload: bytes) -> bytes | ray.ObjectRef:
    """Put a large `payload` in the object store, from which each node fetches one copy."""
    return ray.put(payload) if len(payload) > MAX_INLINE_BYTES else payload


class PendingCall:
    """One message in flight, with the byte counts of the message and its reply."""

    def __init__(self, actor: Any, payload: bytes | ray.ObjectRef, message: CallMessage) -> None:
        pickled = pickle.dumps(message)
        self.message_bytes = len(pickled)
        self.reply_bytes = 0
        self._shard = message.shards.start
        self._reply_ref = actor.run.remote(payload, pickled)

    def wait_for_reply(self, timeout: float) -> bool:
        return bool(ray.wait([self._reply_ref], timeout=timeout)[0])

    def get_reply(self) -> CallReply:
        try:
            pickled = ray.get(self._reply_ref)
        except ACTOR_LOST_ERRORS:
            return CallReply(lost_shards=[self._shard])
        self.reply_bytes = len(pickled)
        reply: CallReply = pickle.loads(pickled)
        return reply


class ShardActor:
    """Actor that stores states by key. The driver can rebuild all of them."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        os.environ.update({**environment, **SINGLE_THREAD_ENV})  # For libraries that load later,
        threadpool_limits(1)  # and for those that have loaded.
        pa.set_cpu_count(1)
        self._states: dict[int, Any] = {}
        self._children: dict[int, Any] = {}

    def link(self, children: Mapping[int, Any]) -> None:
        """Register the actors of this shard's children."""
        self._children.update(children)

    def run(self, payload: bytes, pickled: bytes) -> bytes:
        """Forward a message to the children, execute this shard's call, and reply for the whole subtree."""
        message: CallMessage = pickle.loads(pickled)
        child_messages = message.split_for_children(skip=1)
        forwarded = put_if_large(payload) if child_messages else payload
        child_calls = [PendingCall(self._children[part.shards.start], forwarded, part) for part in child_messages]
        try:
            result = self._execute_call(SerializedCall(payload, message.shard_payloads), message)
            child_reply = CallReply.from_replies([call.get_reply() for call in child_calls])
            if message.sum_results:
                results = [serialize_value(reduce(add_results, map(pickle.loads, child_reply.results), result))]
            else:
                results = [serialize_value(result), *child_reply.results]
            reply = child_reply._replace(results=results)
        except Exception as error:
            failure = CallReply(error=make_picklable_error(error))
            reply = CallReply.from_replies([failure, *(call.get_reply() for call in child_calls)])
        return serialize_value(reply)

    def _execute_call(self, call: SerializedCall, message: CallMessage) -> Any:
        """Execute the lineage and `call`. Store new states only if every step succeeds, as the driver assumes."""
        for dropped_key in message.dropped_keys:
            self._states.pop(dropped_key, None)
        if message.result_key in self._states and not message.lineage:  # A retry after another actor was lost.
            return None
        state = [] if message.state_key is None else [self._states[message.state_key]]
        new_states = {}
        for step, key in [*message.lineage, (call, message.result_key)]:
            state = [step.apply(*state)]
            if key is not None:
                new_states[key] = state[0]
        self._states |= new_states
        return state[0] if message.result_key is None else None

    def clear(self) -> None:
        """Drop the states so that they delete their temporary files, which killing the process would not."""
        self._states.clear()
