"""The engine that holds a table's shards, in process or on Ray, and the open tables. Ray is imported lazily."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

from fuzzy_core.dataset.profiling import DatasetSummary
from fuzzy_core.dataset.source import Source
from fuzzy_core.errors import InputError
from fuzzy_core.model.model import Model
from fuzzy_core.shards import LocalShards, Shards, get_shard_arguments
from pipeline.config.schema import EngineSettings, is_inside_ray_job
from pipeline.console import log_warnings
from pipeline.data import TablePlan, open_table, open_test_rows

if TYPE_CHECKING:
    from pipeline.distributed.cluster import ActorPool

MIN_ROWS_PER_THREAD = 100_000
MAX_THREADS = 8  # The parts of a pass that hold the GIL limit what more threads could gain.
# Ray takes over ten seconds to start its actors, so it beats threads only on more cores than MAX_THREADS, and only when
# one core would need over a minute. Scoring a cell is about five times as fast as training on it.
MIN_RAY_TRAINING_CELLS = 200_000_000
MIN_RAY_SCORING_CELLS = 1_000_000_000
MIN_JOB_SCORING_CELLS = 10_000_000  # In a Ray job, the driver scores fewer cells before an actor could start.
MAX_CACHED_CELLS = 20_000_000  # Tables stay open together up to this size. A larger one stays open alone.


def _imap_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, with at most `thread_count` results computed in advance."""
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=thread_count)


class ThreadShards[State](LocalShards[State]):
    """Shards in this process whose calls run in threads. Kernels, NumPy and Arrow release the GIL."""

    def __init__(self, states: Sequence[State], thread_count: int) -> None:
        super().__init__(states)
        self._thread_count = thread_count

    def imap[Result](self, function: Callable[..., Result], *args: Any) -> Iterator[Result]:
        def call_shard(shard: int) -> Result:
            return function(self._states[shard], *get_shard_arguments(shard, args))

        return _imap_in_threads(call_shard, range(len(self)), self._thread_count)

    def derive[Result](self, function: Callable[..., Result], *args: Any) -> Shards[Result]:
        return ThreadShards(self.map(function, *args), self._thread_count)


@dataclass(frozen=True)
class LocalEngine:
    shard_count: int = 1
    may_spawn: bool = False  # Whether independent jobs may run in other processes.
    thread_count: int = 1
    name: str = "local"

    @classmethod
    def from_settings(cls, settings: EngineSettings, row_count: int) -> LocalEngine:
        """Give each shard a thread, up to the cores. By default `local` has one shard, and `auto` one for each core."""
        is_auto = settings.name == "auto"
        max_count = settings.shards or (min(row_count // MIN_ROWS_PER_THREAD, MAX_THREADS) if is_auto else 1)
        thread_count = min(max_count, _count_cores()) if max_count > 1 else 1
        return cls(settings.shards or thread_count, is_auto, thread_count)

    def create_shards[ShardInput](self, parts: Sequence[ShardInput]) -> LocalShards[ShardInput]:
        return ThreadShards(parts, self.thread_count) if self.thread_count > 1 else LocalShards(parts)

    def map_parts[Result](self, function: Callable[..., Result], parts: Iterable[Any], *args: Any) -> Iterator[Result]:
        return _imap_in_threads(lambda part: function(part, *args), parts, self.thread_count)


class Engine(Protocol):
    """Backend for one table's work. Functions must be importable, and parts and arguments picklable."""

    @property
    def name(self) -> str:
        """`local` or `ray`."""

    @property
    def shard_count(self) -> int:
        """Number of parts to split the table into."""

    def create_shards[ShardInput](self, parts: Sequence[ShardInput]) -> Shards[ShardInput]:
        """Create one shard for each part, in order."""

    def map_parts[Result](self, function: Callable[..., Result], parts: Iterable[Any], *args: Any) -> Iterator[Result]:
        """Yield `function(part, *args)` for each part, in order, with only a few results in memory at a time."""


def _count_cores() -> int:
    """Count the cores that this process may use, within its affinity mask and any container's CPU quota."""
    from joblib import cpu_count

    return int(cpu_count())


def should_use_ray(settings: EngineSettings, cell_count: int, is_scoring: bool = False) -> bool:
    if settings.name != "auto":
        return settings.name == "ray"
    if settings.address:
        return True
    if is_inside_ray_job():
        return not is_scoring or bool(settings.shards) or cell_count >= MIN_JOB_SCORING_CELLS
    min_cells = MIN_RAY_SCORING_CELLS if is_scoring else MIN_RAY_TRAINING_CELLS
    return cell_count >= min_cells and _count_cores() > MAX_THREADS


class EngineManager:
    """Context manager that starts or joins Ray at most once, when a run first needs it."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._pool: ActorPool | None = None
        self._address: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool = None
        self._exit_stack.close()

    def select_engine(
        self,
        settings: EngineSettings,
        row_count: int,
        column_count: int,
        streamed: bool = False,
        is_scoring: bool = False,
    ) -> Engine:
        """Select the engine for a table of about this size. A `streamed` table is scored, and needs no memory."""
        cell_count = row_count * column_count
        if settings.name == "local" and settings.address:
            raise InputError("engine=local runs in this process. Leave out engine.address, or use engine=ray.")
        if not should_use_ray(settings, cell_count, is_scoring or streamed):
            return LocalEngine.from_settings(settings, row_count)
        pool = self.connect_to_ray(settings.address)
        from pipeline.distributed.ray_shards import RayEngine

        return RayEngine(pool, settings, cell_count, resident_cells=0 if streamed else cell_count)

    def connect_to_ray(self, address: str | None) -> ActorPool:
        """Start or join Ray, unless this process is connected already."""
        if self._pool is None:
            from pipeline.distributed.connection import open_actor_pool

            self._pool, self._address = self._exit_stack.enter_context(open_actor_pool(address)), address
        elif address != self._address:
            raise InputError("A sweep uses one Ray cluster. Give every run the same engine.address.")
        return self._pool


@dataclass(frozen=True)
class ShardedTable:
    plan: TablePlan
    test_plan: TablePlan | None
    engine: Engine
    shards: Shards[Source]
    segment_columns: Sequence[str] = ()  # Read even if they are not inputs, to split the scores by.

    @classmethod
    def from_plan(
        cls, plan: TablePlan, test_plan: TablePlan | None, engine: Engine, segment_columns: Sequence[str] = ()
    ) -> ShardedTable:
        if not plan.settings.path:
            log_warnings(["With no data.path, using the breast cancer table that scikit-learn ships."])
        elif plan.settings.target is None:
            prefix = "the last column " if plan.roles.target == plan.column_names[-1] else ""
            role = "the number to predict" if plan.is_regression else "the class"
            log_warnings([f"Using {prefix}{plan.roles.target!r} as {role}. data.target=NAME chooses another."])
        shards = open_table(plan, engine.create_shards, engine.shard_count, segment_columns)
        log_warnings(plan.warnings)
        return cls(plan, test_plan, engine, shards, segment_columns)

    def open_test_shards(self, model: Model, all_columns: bool = False) -> Shards[Source]:
        assert self.test_plan
        engine, roles = self.engine, self.plan.roles.for_scoring()
        shards = open_test_rows(
            self.test_plan, model, roles, engine.create_shards, engine.shard_count, all_columns, self.segment_columns
        )
        log_warnings(self.test_plan.warnings)
        return shards


@dataclass(frozen=True)
class TableRequest:
    """Picklable description of the table that a job needs, and of its engine."""

    plan: TablePlan
    test_plan: TablePlan | None
    engine: EngineSettings
    segment_columns: tuple[str, ...] = ()
    parallel_jobs: int = 1  # How many jobs share its shards.

    @property
    def cell_count(self) -> int:
        return self.plan.estimated_rows * len(self.plan.column_names)

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.plan.name, self.plan.fingerprint, self.plan.is_regression, self.segment_columns, self.engine

    def with_local_engine(self) -> TableRequest:
        return replace(self, engine=EngineSettings(name="local", shards=self.engine.shards))


class TableCache:
    """Thread-safe cache of one process's open tables, so that jobs on one table share its shards."""

    def __init__(self, engines: EngineManager) -> None:
        self._engines = engines
        self._entries: dict[tuple[object, ...], tuple[int, ShardedTable]] = {}
        self._lock = threading.Lock()

    def get_table(self, request: TableRequest) -> ShardedTable:
        with self._lock:
            if request.cache_key not in self._entries:
                if request.cell_count + sum(cell_count for cell_count, _ in self._entries.values()) > MAX_CACHED_CELLS:
                    self._entries.clear()
                row_count = request.plan.estimated_rows * request.parallel_jobs
                engine = self._engines.select_engine(request.engine, row_count, len(request.plan.column_names))
                table = ShardedTable.from_plan(request.plan, None, engine, request.segment_columns)
                self._entries[request.cache_key] = request.cell_count, table
            return replace(self._entries[request.cache_key][1], test_plan=request.test_plan)


def log_summary(summary: DatasetSummary) -> None:
    log_warnings([summary.to_text(), *summary.notices])
