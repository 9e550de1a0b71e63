"""Read a Ray Dataset as a table. Its blocks stay in the object store, from which each shard reads its part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, TablePlan
from pipeline.data.formats.detection import FileLayout, read_layout
from pipeline.data.memory import ClusterPlan, build_in_memory_settings, serialize_feather, to_arrow_table
from pipeline.data.storage import SourceFile

DATASET_NAME = "Dataset"


class BlockRegistry:
    """Actor that serves block references by index. A reference pickled into a shard's call could never be freed."""

    def __init__(self, blocks: Sequence[ray.ObjectRef]) -> None:
        self._blocks = blocks

    def get_block(self, index: int) -> list[ray.ObjectRef]:
        return [self._blocks[index]]


@dataclass(frozen=True)
class BlockFile(SourceFile):
    registry_name: str = ""
    namespace: str = ""
    block_index: int = 0

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        registry = ray.get_actor(self.registry_name, self.namespace)
        block_refs: list[ray.ObjectRef] = ray.get(registry.get_block.remote(self.block_index))
        yield pa.BufferReader(pa.py_buffer(ray.get(block_refs[0])))


@contextmanager
def plan_dataset(settings: DataSettings, dataset: Any) -> Iterator[TablePlan]:
    """Execute `dataset` once, in order, and yield a plan that is readable until the context exits."""
    settings.validate()
    blocks, sizes, digests, row_count = _materialize_feather_blocks(dataset)
    context, name = ray.get_runtime_context(), f"hedgerules-blocks-{blocks[0].hex()}"
    on_driver_node = NodeAffinitySchedulingStrategy(context.get_node_id(), soft=False)
    actor_class: Any = ray.remote(BlockRegistry)
    registry = actor_class.options(name=name, num_cpus=0, scheduling_strategy=on_driver_node).remote(blocks)
    try:
        label = f"the {DATASET_NAME}"
        files = tuple(
            BlockFile(None, "", label, size, None, registry_name=name, namespace=context.namespace, block_index=index)
            for index, size in enumerate(sizes)
        )
        ray.get(registry.__ray_ready__.remote())
        layout, warnings = ray.get(ray.remote(_read_block_layout).remote(files[0], settings))
        settings = build_in_memory_settings(settings, DATASET_NAME, digests)
        yield ClusterPlan(settings, label, files, layout, warnings, digests, row_count=row_count)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise error.cause from None
        raise
    finally:
        ray.kill(registry)


def _materialize_feather_blocks(dataset: Any) -> tuple[list[ray.ObjectRef], list[int], list[str], int]:
    """Store each non-empty block as Feather. Return the references, sizes, digests and the total row count."""
    options = dataset.context.execution_options
    previous_order, options.preserve_order = options.preserve_order, True  # Folds and samples use row indices.
    try:
        arrow_refs = dataset.to_arrow_refs()
    finally:
        options.preserve_order = previous_order
    convert: Any = ray.remote(num_returns=2)(_convert_block)
    converted = [convert.remote(block) for block in arrow_refs]
    described = zip(converted, ray.get([description for _, description in converted]), strict=True)
    nonempty = [(block, *description) for (block, _), description in described if description]
    if not nonempty:
        raise InputError(f"The {DATASET_NAME} has no rows.")
    blocks, sizes, digests, row_counts = map(list, zip(*nonempty, strict=True))
    return blocks, sizes, digests, sum(row_counts)


def _convert_block(block: Any) -> tuple[np.ndarray | None, tuple[int, str, int] | None]:
    """Return the block's Feather bytes as an array, which workers share in memory, and (size, digest, row count)."""
    if not len(block):
        return None, None
    content = serialize_feather(to_arrow_table(block))
    return np.frombuffer(content, np.uint8), (len(content), sha256(content).hexdigest(), len(block))


def _read_block_layout(file: SourceFile, settings: DataSettings) -> tuple[FileLayout, list[str]]:
    warnings: list[str] = []
    return read_layout(file, settings, warnings), warnings
