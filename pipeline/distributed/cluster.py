"""The connected cluster's resources, and the pool of shard actors placed on them.

Ray's scheduler chooses the nodes. Each actor's reservation is a placement group of one bundle, which shows at once
whether the resources are free, avoids draining nodes, signals demand to an autoscaler, and ends with the driver.

A job first asks an autoscaler for CPUs only, which any worker can supply. It sizes its shards from the nodes that join.
"""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fuzzy_core.errors import InputError
from pipeline.config.schema import EngineSettings
from pipeline.distributed import rpc
from pipeline.distributed.autoscaler import ResourceWait, has_autoscaler
from pipeline.distributed.capacity import (
    Resources,
    choose_shard_count,
    estimate_missing_cpus,
    estimate_shard_count,
    estimate_shard_memory,
    fits_in_memory,
)
from pipeline.distributed.rpc import ShardActor

log = logging.getLogger(__name__)

AUTOSCALER_TIMEOUT_SECONDS = 15.0  # With no launch in progress. Three of the autoscaler's update intervals.
MIN_STRAGGLER_TIMEOUT_SECONDS = 60.0  # After a node joins. Pods beyond a Kubernetes quota stay pending, and never fail.
SCHEDULER_TIMEOUT_SECONDS = 2.0
RESOURCE_UPDATE_DELAY_SECONDS = 0.5  # The head node's view of freed resources lags.
POLLS_PER_TIMEOUT = 50

ACTOR_START_TIMEOUT_SECONDS = 120.0  # Counted after the actor's resources are reserved.
MAX_START_ATTEMPTS = 3
CLEAR_TIMEOUT_SECONDS = 3.0


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    node_id: str
    resources: Resources

    def release(self) -> None:
        remove_placement_group(self.group)


def get_node_resources() -> list[Resources]:
    """Return the resources of each live node with CPUs. Most head nodes have none, and get no shard."""
    amounts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Resources(amount["CPU"], amount.get("memory", 0)) for amount in amounts if amount.get("CPU")]


def get_free_resources() -> Resources:
    amounts = ray.available_resources()
    return Resources(amounts.get("CPU", 0), amounts.get("memory", 0))


def request_scale_up(cpus: int, wait: ResourceWait) -> None:
    """Request `cpus` free CPUs, and wait until they arrive, the cluster stops growing, or `wait` expires."""
    reservations = _request_reservations(cpus, Resources(1, 0), wait=wait)
    for reservation in reservations:
        reservation.release()
    deadline = time.monotonic() + SCHEDULER_TIMEOUT_SECONDS
    time.sleep(RESOURCE_UPDATE_DELAY_SECONDS)
    while get_free_resources().cpus < len(reservations) and time.monotonic() < deadline:
        time.sleep(SCHEDULER_TIMEOUT_SECONDS / POLLS_PER_TIMEOUT)


def reserve_resources(
    count: int, memory: int, existing: Sequence[Reservation], wait: ResourceWait, after_loss: bool
) -> list[Reservation]:
    """Reserve `memory` bytes for each of `count` more actors, or raise InputError once `wait` has expired.

    A cluster that is too small fails at once, unless `after_loss` indicates that a lost node may be replaced.
    """
    has_logged = False
    while True:
        is_last_attempt = wait.has_expired  # It can use the nodes that joined just before the deadline.
        if granted := _try_reserve_all(count, memory, existing, wait):
            return granted
        _release_lost_reservations(existing)
        nodes = get_node_resources()
        too_small = not fits_in_memory(len(existing) + count, memory, nodes)
        if is_last_attempt or (too_small and nodes and not after_loss):
            raise _make_capacity_error(len(existing) + count, memory, nodes, wait)
        if not has_logged and not wait.has_expired:
            awaited = "a node to join" if too_small else "other jobs to free resources on"
            log.info("Waiting up to %.0f s for %s the cluster.", wait.timeout, awaited)
            has_logged = True
        time.sleep(RESOURCE_UPDATE_DELAY_SECONDS)


def _release_lost_reservations(existing: Sequence[Reservation]) -> None:
    """Release reservations on dead nodes. Ray would reschedule them on the resources that new actors need."""
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    for reservation in existing:
        if reservation.node_id not in alive:
            reservation.release()


def _try_reserve_all(count: int, memory: int, existing: Sequence[Reservation], wait: ResourceWait) -> list[Reservation]:
    """Reserve for all `count` actors or for none, because two jobs with partial reservations could deadlock.

    When no CPU is free, further actors share the CPUs of this pool's nodes.
    """
    granted = _request_reservations(min(count, int(get_free_resources().cpus)), Resources(1, memory))
    if node_ids := {reservation.node_id for reservation in [*existing, *granted]}:
        granted += _request_reservations(count - len(granted), Resources(0, memory), node_ids=node_ids)
    if len(granted) < count and not wait.has_expired and has_autoscaler():
        granted += _request_reservations(count - len(granted), Resources(1, memory), wait=wait)
    if len(granted) == count:
        return granted
    for reservation in granted:
        reservation.release()
    return []


class _ProgressTimer:
    """Decides when pending reservations will not be granted. With a `wait`, the cluster may still be growing."""

    def __init__(self, wait: ResourceWait | None) -> None:
        self._wait = wait
        self._start_time = self._last_progress_time = time.monotonic()
        self._straggler_deadline = math.inf
        self._node_count = len(get_node_resources()) if wait else 0
        self.timeout = AUTOSCALER_TIMEOUT_SECONDS if wait and has_autoscaler() else SCHEDULER_TIMEOUT_SECONDS

    def should_continue(self, has_new_grants: bool) -> bool:
        now = time.monotonic()
        if has_new_grants:
            self._last_progress_time = now
        if self._wait is None:
            return now < self._last_progress_time + self.timeout
        node_count = len(get_node_resources())
        if node_count > self._node_count:  # The other nodes get as long again as this one took.
            self._straggler_deadline = now + max(MIN_STRAGGLER_TIMEOUT_SECONDS, now - self._start_time)
            self.timeout = AUTOSCALER_TIMEOUT_SECONDS if has_autoscaler() else SCHEDULER_TIMEOUT_SECONDS
        if self._wait.poll_launches() or node_count > self._node_count:
            self._last_progress_time = now
        self._node_count = node_count
        is_growing = now < min(self._last_progress_time + self.timeout, self._straggler_deadline)
        return (is_growing or not node_count) and not self._wait.has_expired


def _request_reservations(
    count: int, resources: Resources, node_ids: Collection[str] = (), wait: ResourceWait | None = None
) -> list[Reservation]:
    """Return up to `count` reservations: those granted now or, with a `wait`, while the cluster scales up."""
    bundle = {name: float(amount) for name, amount in zip(("CPU", "memory"), resources, strict=True) if amount}
    selector = [{"ray.io/node-id": f"in({','.join(node_ids)})"}] if node_ids else None
    timer = _ProgressTimer(wait)
    pending = [placement_group([bundle], bundle_label_selector=selector) for _ in range(count)]
    granted = []
    try:
        while pending:
            time.sleep(timer.timeout / POLLS_PER_TIMEOUT)
            tables = [(group, placement_group_table(group)) for group in pending]
            created = [(group, table) for group, table in tables if table["state"] == "CREATED"]
            granted += [Reservation(group, table["bundles_to_node_id"][0], resources) for group, table in created]
            pending = [group for group, table in tables if table["state"] != "CREATED"]
            if not timer.should_continue(has_new_grants=bool(created)):
                break
    finally:
        for group in pending:
            remove_placement_group(group)
    return granted


def _make_capacity_error(actor_count: int, memory: int, nodes: Sequence[Resources], wait: ResourceWait) -> InputError:
    requirement = f"It needs {actor_count} x {memory / 1e9:,.1f} GB for its shards"
    if not nodes:
        message = f"No node with CPUs joined the cluster within engine.wait_seconds={wait.timeout:g}."
    elif fits_in_memory(actor_count, memory, nodes):
        message = (
            f"The cluster stayed too busy for this job. {requirement}, and a free CPU. "
            "Try again later, or raise engine.wait_seconds."
        )
    else:
        total, largest = (function(node.memory for node in nodes) / 1e9 for function in (sum, max))
        message = (
            f"The cluster cannot hold this job. {requirement}, and found {total:,.1f} GB on {len(nodes)} node(s) with "
            f"CPUs to use, at most {largest:,.1f} GB on one. Add nodes, leave columns out with data.ignore, or change "
            "engine.shards."
        )
    return InputError(message + wait.format_launch_status())


@dataclass(eq=False)
class Worker:
    """The driver's view of one actor."""

    actor: Any
    reservation: Reservation
    state_keys: set[int] = field(default_factory=set)  # Of the states that the actor holds.


@dataclass
class TrafficStats:
    """The driver's totals over all calls. An argument counts once for each actor that the driver sends it to."""

    calls: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    driver_seconds: float = 0.0  # CPU time inside calls.

    @contextmanager
    def time_call(self) -> Iterator[None]:
        start_time = time.process_time()
        yield
        self.calls += 1
        self.driver_seconds += time.process_time() - start_time


class ActorPool:
    """Pool in which worker i holds shard i. Any worker can be stopped, because its states are rebuilt on demand."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.workers: dict[int, Worker] = {}
        self.traffic = TrafficStats()
        self.lock = threading.RLock()
        self.fan_out = rpc.FAN_OUT
        self.environment = environment
        self.actor_memory = 0
        self._actor_class = ray.remote(ShardActor)
        self._linked_trees: set[tuple[int, int]] = set()
        self._max_requested_actors = 0
        self._wait_seconds = 0.0

    def get_available_resources(self) -> Resources:
        """Return the cluster's free resources plus those that this pool has reserved."""
        with self.lock:
            parts = [get_free_resources(), *(reservation.resources for reservation in self._get_reservations())]
        return Resources(sum(part.cpus for part in parts), sum(part.memory for part in parts))

    def allocate_actors(self, settings: EngineSettings, cell_count: int, resident_cells: int) -> int:
        """Grow the cluster, choose the shard count from its nodes, start that many actors and return the count.

        The actors have memory for `resident_cells`. All the steps together wait at most `settings.wait_seconds`.
        """
        with self.lock:
            wait = ResourceWait(settings.wait_seconds)
            max_count = settings.shards or estimate_shard_count(cell_count)
            self._request_cpus(max_count, wait)
            count = self._fit_shards_to_nodes(settings.shards, max_count, resident_cells, wait)
            if wait.launch_failures:
                log.warning("Continuing with %d shard(s) on %d node(s).", count, len(get_node_resources()))
            memory = estimate_shard_memory(resident_cells, count)
            if any(reservation.resources.memory < memory for reservation in self._get_reservations()):
                self.close()
                time.sleep(RESOURCE_UPDATE_DELAY_SECONDS)
            self.actor_memory, self._wait_seconds = memory, settings.wait_seconds
            self.start_actors(count, wait=wait)
            return count

    def _request_cpus(self, actor_count: int, wait: ResourceWait) -> None:
        """Ask for `actor_count` CPUs if the cluster can grow. An unmet request is not repeated while it has workers."""
        if not get_node_resources():  # Autoscaler v1 cannot be detected yet, so always make the demand visible.
            log.info("Waiting up to %.0f s for a node to join the cluster, for %d shard(s).", wait.timeout, actor_count)
        elif actor_count > max(self._max_requested_actors, self.get_available_resources().cpus) and has_autoscaler():
            log.info("Asking the autoscaler for resources for %d shard(s).", actor_count)
        else:
            return
        request_scale_up(max(1, actor_count - len(self.workers)), wait)
        self._max_requested_actors = actor_count

    def _fit_shards_to_nodes(self, fixed_count: int | None, max_count: int, cell_count: int, wait: ResourceWait) -> int:
        """Return a shard count that fits the nodes' memory. Ask for more nodes for as long as they can help."""
        previous_node_count = 0
        while True:
            nodes = get_node_resources()
            count = fixed_count or choose_shard_count(max_count, cell_count, nodes, self.get_available_resources())
            memory = estimate_shard_memory(cell_count, count)
            if fits_in_memory(count, memory, nodes):
                return count
            min_memory = memory if fixed_count else estimate_shard_memory(0, 1)
            may_grow = len(nodes) > previous_node_count or wait.launch_failures  # A failed launch may succeed later.
            if wait.has_expired or not (may_grow and fits_in_memory(1, min_memory, nodes) and has_autoscaler()):
                raise _make_capacity_error(count, memory, nodes, wait)
            if not previous_node_count:
                log.info("Asking the autoscaler for more nodes, to hold the table in memory.")
            previous_node_count = len(nodes)
            request_scale_up(int(get_free_resources().cpus) + estimate_missing_cpus(cell_count, count, nodes), wait)

    def start_actors(self, count: int, after_loss: bool = False, wait: ResourceWait | None = None) -> None:
        """Start any of workers 0 to `count` - 1 that is not running, or raise InputError."""
        with self.lock:
            wait = wait or ResourceWait(self._wait_seconds)
            for _ in range(MAX_START_ATTEMPTS):
                missing_shards = [shard for shard in range(count) if shard not in self.workers]
                if not missing_shards or (cause := self._start_workers(missing_shards, wait, after_loss)) is None:
                    return
        raise InputError(
            f"Ray could not start a shard actor: {cause}\n"
            "Every node needs this version of hedgerules. Install it there, or use `hedgerules submit`, which sends it."
        )

    def link_tree(self, count: int) -> bool:
        """Link the first `count` workers as a tree. Return False if any was lost and replaced by an empty one."""
        if (count, self.fan_out) in self._linked_trees:
            return True
        replies = {
            parent: self.workers[parent].actor.link.remote({child: self.workers[child].actor for child in children})
            for parent, children in rpc.iter_tree_parents(range(count), self.fan_out)
        }
        if failures := _collect_failures(replies):
            self.replace_workers({shard: self.workers[shard] for shard in failures})
            return False
        self._linked_trees.add((count, self.fan_out))
        return True

    def find_dead_workers(self, workers: Mapping[int, Worker]) -> dict[int, Worker]:
        """Ping every worker, because a lost actor hides its descendants in the tree."""
        return {shard: workers[shard] for shard in _collect_failures(_ping_workers(workers))}

    def replace_workers(self, lost_workers: Mapping[int, Worker]) -> None:
        with self.lock:
            if shards := [shard for shard, worker in lost_workers.items() if self.workers.get(shard) is worker]:
                count = max(self.workers) + 1
                self._stop_actors(shards)
                time.sleep(RESOURCE_UPDATE_DELAY_SECONDS)
                self.start_actors(count, after_loss=True)

    def close(self) -> None:
        with self.lock:
            replies = {shard: worker.actor.clear.remote() for shard, worker in self.workers.items()}
            _collect_failures(replies, CLEAR_TIMEOUT_SECONDS)
            self._stop_actors(list(self.workers))

    def _stop_actors(self, shards: Sequence[int]) -> None:
        self._linked_trees.clear()
        for shard in shards:
            worker = self.workers.pop(shard)
            ray.kill(worker.actor)
            worker.reservation.release()

    def _get_reservations(self) -> list[Reservation]:
        return [worker.reservation for worker in self.workers.values()]

    def _start_workers(self, shards: Sequence[int], wait: ResourceWait, after_loss: bool) -> str | None:
        """Start the workers of `shards`. Return the first failure's message, or None if all started."""
        reservations = reserve_resources(len(shards), self.actor_memory, self._get_reservations(), wait, after_loss)
        for shard, reservation in zip(shards, reservations, strict=True):
            options = self._actor_class.options(
                num_cpus=reservation.resources.cpus,
                memory=reservation.resources.memory,
                scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group),
            )
            self.workers[shard] = Worker(options.remote(self.environment), reservation)
        replies = _ping_workers({shard: self.workers[shard] for shard in shards})
        if failures := _collect_failures(replies, ACTOR_START_TIMEOUT_SECONDS):
            self._stop_actors(list(failures))
            time.sleep(RESOURCE_UPDATE_DELAY_SECONDS)
        return next(iter(failures.values()), None)


def _ping_workers(workers: Mapping[int, Worker]) -> dict[int, ray.ObjectRef]:
    return {shard: worker.actor.link.remote({}) for shard, worker in workers.items()}


def _collect_failures(replies: Mapping[int, ray.ObjectRef], timeout: float | None = None) -> dict[int, str]:
    """Return, by shard, the error message of each reply that fails or exceeds `timeout` seconds."""
    start_time = time.monotonic()
    failures = {}
    for shard, reply in replies.items():
        try:
            ray.get(reply, timeout=None if timeout is None else max(0.0, start_time + timeout - time.monotonic()))
        except (*rpc.ACTOR_LOST_ERRORS, ActorUnschedulableError, GetTimeoutError) as error:
            failures[shard] = str(error).strip().splitlines()[-1]
    return failures
