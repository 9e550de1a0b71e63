"""A shard's row source, its labeled rows, and random draws keyed by row index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.dataset.columns import Column, encode_columns, numpy_to_arrow
from fuzzy_core.dataset.messages import CONFIG_HINTS, ErrorHints
from fuzzy_core.numerics import kernel
from fuzzy_core.parsing.text import convert_extension_type, is_extension_type

BATCH_ROWS = 65_536
MAX_DICTIONARY_SIZE = 4_096  # A larger dictionary costs more to look up in each block of rows than it saves.
BLOCK_CELLS = 2**20
STOCHASTIC_ROUNDING_LIMIT = 64  # Rounding a smaller weight to the nearest integer could be off by about 1%.


def draw_uniform(seed: int, purpose: str, indices: np.ndarray) -> np.ndarray:
    """Draw a uniform value in [0, 1) for each index: SplitMix64 (Steele, Lea and Flood 2014) at that position."""
    start = np.random.SeedSequence([seed, crc32(purpose.encode())]).generate_state(1, np.uint64)
    bits = indices.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += start
    mix_bits_in_place(bits)
    bits >>= np.uint64(11)
    return bits.view(np.int64) * 2.0**-53


def mix_bits(bits: np.ndarray) -> np.ndarray:
    mixed = bits.copy()
    mix_bits_in_place(mixed)
    return mixed


@kernel
def mix_bits_in_place(bits: np.ndarray) -> None:
    """Apply SplitMix64's finalizer to a uint64 vector. It diffuses every bit, and maps 0 to 0."""
    for index in range(len(bits)):
        value = bits[index]
        value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits[index] = value ^ (value >> np.uint64(31))


class Source(Protocol):
    """One shard's rows, typed. Every shard of a table has the same schema, an empty shard too.

    Integer, float and decimal columns are numbers; dates and timestamps are dates; text, dictionary and boolean
    columns are categories. A missing value is null or NaN. A fit reads a source about five times.
    """

    @property
    def schema(self) -> pa.Schema: ...

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of every row, always in the same order, in batches of bounded size."""


def read_table(source: Source, names: Sequence[str] | None = None) -> pa.Table:
    """Read the columns `names`, or all columns, into memory."""
    names = source.schema.names if names is None else names
    schema = source.schema
    return pa.Table.from_batches(source.iter_batches(names) if names else [], pa.schema(map(schema.field, names)))


@dataclass(frozen=True)
class ArrowSource:
    """Rows held in memory."""

    table: pa.Table

    def __post_init__(self) -> None:
        """Convert extension types, and the string views that Polars produces, which Arrow's `take` does not support."""
        for index, field in enumerate(self.table.schema):
            if is_extension_type(field.type):
                cells = convert_extension_type(self.table.column(index))
                object.__setattr__(self, "table", self.table.set_column(index, field.name, cells))
        schema = self.table.schema
        if pa.string_view() in schema.types:
            fields = [f.with_type(pa.large_string()) if f.type == pa.string_view() else f for f in schema]
            object.__setattr__(self, "table", self.table.cast(pa.schema(fields)))

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return iter(self.table.select(names).to_batches(BATCH_ROWS))


@dataclass(frozen=True)
class ColumnRoles:
    """User-declared roles of columns. Every other column is an input."""

    target: str
    weight: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    group: str | None = None  # Rows with the same value stay in one fold.
    time: str | None = None  # The latest rows by this column are held out.
    exposure: str | None = None  # A count's time at risk.
    is_regression: bool = False
    hints: ErrorHints = CONFIG_HINTS
    offset: str | None = None  # A fixed term of each row's raw score.

    @property
    def columns_by_role(self) -> dict[str, str]:
        """The columns that have a role, by role."""
        roles = ("target", "weight", "exposure", "offset", "group", "time")
        return {role: name for role in roles if (name := getattr(self, role)) is not None}

    def for_scoring(self) -> ColumnRoles:
        """Keep only the roles that are needed to evaluate a fitted model on labeled rows."""
        return replace(self, ignore=(), categorical=(), group=None, time=None)


@dataclass(frozen=True)
class FilteredSource:
    """The rows of `source` where `mask` is true."""

    source: Source
    mask: np.ndarray

    @property
    def schema(self) -> pa.Schema:
        return self.source.schema

    def iter_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in self.source.iter_batches(names):
            yield batch.take(numpy_to_arrow(np.flatnonzero(self.mask[start : start + batch.num_rows])))
            start += batch.num_rows


def dictionary_encode_source(source: Source, names: Sequence[str]) -> Source:
    """Dictionary-encode the in-memory text columns `names`, so that later passes need not hash them."""
    if isinstance(source, FilteredSource):
        return FilteredSource(dictionary_encode_source(source.source, names), source.mask)
    if not isinstance(source, ArrowSource):
        return source
    columns = dict(zip(source.schema.names, source.table.columns, strict=True))
    columns |= {name: _dictionary_encode_text(columns[name]) for name in names}
    fields = (field.with_type(columns[field.name].type) for field in source.schema)
    return ArrowSource(pa.table(list(columns.values()), schema=pa.schema(fields)))


def _dictionary_encode_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Dictionary-encode each chunk of a low-cardinality string column. Return any other column unchanged."""
    is_text = column.type in (pa.string(), pa.large_string())
    if not is_text or len(column[: 2 * MAX_DICTIONARY_SIZE].unique()) > MAX_DICTIONARY_SIZE:
        return column
    chunks = [pc.dictionary_encode(chunk) for chunk in column.chunks]
    if any(len(chunk.dictionary) > MAX_DICTIONARY_SIZE for chunk in chunks):
        return column
    return pa.chunked_array(chunks, pa.dictionary(pa.int32(), column.type))


class RowBlock(NamedTuple):
    values: np.ndarray  # float64 [columns, rows]
    labels: np.ndarray  # int16 class indices
    weights: np.ndarray  # int64
    targets: np.ndarray | None = None  # float64, for regression, where `labels` are strata.
    exposure: np.ndarray | None = None
    offsets: np.ndarray | None = None

    @classmethod
    def create_empty(cls, columns: Sequence[Column]) -> RowBlock:
        return cls(np.empty((len(columns), 0)), np.empty(0, np.int64), np.empty(0, np.int64))


@dataclass(frozen=True)
class Rows:
    source: Source
    labels: np.ndarray
    row_weights: np.ndarray | None
    class_scale: np.ndarray  # By class, the factor from a row weight to an integer weight.
    row_offset: int = 0  # The first row's index in the whole table.
    targets: np.ndarray | None = None
    exposure: np.ndarray | None = None
    excluded_count: int = 0  # Rows of the shard that had no target or no weight.
    unexposed_targets: np.ndarray | None = None  # The targets of the rows that were excluded for an exposure of 0.
    offsets: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def iter_slices(self) -> Iterator[slice]:
        return (slice(start, min(start + BATCH_ROWS, len(self))) for start in range(0, len(self), BATCH_ROWS))

    def get_global_indices(self, span: slice) -> np.ndarray:
        return np.arange(self.row_offset + span.start, self.row_offset + span.stop)

    def compute_float_weights(self, span: slice) -> np.ndarray:
        scaled = self.class_scale[self.labels[span]]
        return scaled if self.row_weights is None else scaled * self.row_weights[span]

    def compute_integer_weights(self, span: slice) -> np.ndarray:
        """Round the weights to integers. Small weights are rounded stochastically, so that sums stay unbiased."""
        is_roundable = (self.class_scale >= STOCHASTIC_ROUNDING_LIMIT) | (self.class_scale % 1 == 0)
        if self.row_weights is None and is_roundable.all():
            class_weights, labels = np.rint(self.class_scale).astype(np.int64), self.labels[span]
            is_uniform = (class_weights == class_weights[0]).all()
            return np.full(len(labels), class_weights[0]) if is_uniform else class_weights.take(labels)
        exact = self.compute_float_weights(span)
        rounded = np.rint(exact)
        small = np.flatnonzero((exact < STOCHASTIC_ROUNDING_LIMIT) & (exact != rounded))
        if len(small):
            noise = draw_uniform(0, "weights", self.row_offset + (span.start or 0) + small)
            rounded[small] = np.floor(exact[small] + noise)
        return rounded.astype(np.int64)

    def iter_blocks(self, columns: Sequence[Column]) -> Iterator[RowBlock]:
        """Yield all rows, encoded as `columns`, in blocks that fit the CPU cache."""
        step, start = max(BLOCK_CELLS // max(len(columns), 16), 1024), 0
        if not columns:
            yield from (self._create_block(np.empty((0, span.stop - span.start)), span) for span in self.iter_slices())
            return
        for batch in self.source.iter_batches([column.name for column in columns]):
            for offset in range(0, batch.num_rows, step):
                values = encode_columns(batch.slice(offset, step), columns)
                yield self._create_block(values, slice(start, start + values.shape[1]))
                start += values.shape[1]

    def _create_block(self, values: np.ndarray, span: slice) -> RowBlock:
        optional = (_index_optional(array, span) for array in (self.targets, self.exposure, self.offsets))
        return RowBlock(values, self.labels[span], self.compute_integer_weights(span), *optional)

    def count_by_class(self) -> np.ndarray:
        counts = np.zeros(len(self.class_scale), np.int64)
        for span in self.iter_slices():
            counts += np.bincount(self.labels[span], minlength=len(counts))
        return counts

    def sum_weights_by_class(self) -> np.ndarray:
        weight_sums = np.zeros(len(self.class_scale), np.int64)
        for span in self.iter_slices():
            np.add.at(weight_sums, self.labels[span], self.compute_integer_weights(span))
        return weight_sums

    def scale_weights(self, factors: np.ndarray) -> Rows:
        return replace(self, class_scale=self.class_scale * factors)

    def with_dictionaries(self, names: Sequence[str]) -> Rows:
        return replace(self, source=dictionary_encode_source(self.source, names))

    def with_uniform_weights(self, weight: float = 1.0) -> Rows:
        return replace(self, row_weights=None, class_scale=np.full(len(self.class_scale), weight))

    def with_row_offset(self, row_offset: int) -> Rows:
        return replace(self, row_offset=row_offset)

    def draw_sample_mask(self, rates: np.ndarray, seed: int, purpose: str) -> np.ndarray:
        """Draw a mask that includes each row with the probability `rates[label]`."""
        mask, is_uniform = np.zeros(len(self), bool), (rates == rates[0]).all()
        for span in self.iter_slices():
            row_rates = rates[0] if is_uniform else rates.take(self.labels[span])
            mask[span] = draw_uniform(seed, purpose, self.get_global_indices(span)) < row_rates
        return mask

    def sample_rows(self, names: Sequence[str], rates: np.ndarray, seed: int, purpose: str) -> Rows:
        """Copy into memory the columns `names` of the rows that `draw_sample_mask` selects."""
        mask = self.draw_sample_mask(rates, seed, purpose)
        table = read_table(FilteredSource(self.source, mask), names).combine_chunks()
        weights, targets = _index_optional(self.row_weights, mask), _index_optional(self.targets, mask)
        exposure, offsets = _index_optional(self.exposure, mask), _index_optional(self.offsets, mask)
        labels = self.labels[mask]
        return Rows(ArrowSource(table), labels, weights, self.class_scale, 0, targets, exposure, offsets=offsets)


def _index_optional(values: np.ndarray | None, rows: slice | np.ndarray) -> np.ndarray | None:
    return None if values is None else values[rows]
