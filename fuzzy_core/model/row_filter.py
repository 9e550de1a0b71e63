"""A Bloom filter of the rows that a model and its ancestors learned from, with one hash function.

It has no false negatives, so a row that it rejects is certainly unseen. At least a tenth of all other rows match it
too, so a match does not prove that a row was in training. The target is not hashed.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from fuzzy_core.dataset.columns import Column, encode_column, factorize_as_text, get_column_array
from fuzzy_core.dataset.profiling import redact_column_values
from fuzzy_core.dataset.source import Rows, mix_bits_in_place
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.parsing.text import normalize_column_name
from fuzzy_core.shards import Shards

MAX_BITS = 2**18
MIN_BITS_PER_ROW = 4  # The size is rounded up to a power of two, so a filter that is not full has 4 to 8.
MAX_KEY_COLUMNS = 64
MAX_CACHED_CATEGORIES = 2**16
UNIQUE_DUPLICATE_SHARE = 0.02  # Up to this share, the columns of the rules suffice as the key.
MAX_DUPLICATE_SHARE = 0.25  # Above this share, the rows that the filter rejects are not a representative sample.
OVERLAP_STANDARD_ERRORS = 4
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}


class RowFilter(Struct, frozen=True, forbid_unknown_fields=True):
    columns: tuple[Column, ...]  # The key. They hold names, kinds and notations, and no values.
    bits: bytes
    row_count: Annotated[int, Meta(ge=0)]
    duplicate_share: Annotated[float, Meta(ge=0, le=1)]  # Of the training rows, those whose key is not unique.

    def __post_init__(self) -> None:
        if len(self.bits).bit_count() != 1:
            raise ValueError(f"the size of its row filter, {len(self.bits)} bytes, is not a power of two")

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def unpack_bits(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.bits, np.uint8)).astype(bool)

    def find_unseen(self, rows: Rows) -> np.ndarray:
        """Return a mask of the rows that are certainly unseen. None is, if `rows` lacks a key column."""
        if not set(self.column_names) <= set(rows.source.schema.names):
            return np.zeros(len(rows), bool)
        hashes, bits = _hash_rows(rows, self.columns), self.unpack_bits()
        return _is_tracked(hashes, self.row_count) & ~bits[hashes % np.uint64(len(bits))]

    def detect_overlap(self, shards: Shards[Rows]) -> bool:
        """Test whether more rows match than false positives and the population's duplicate keys explain."""
        tracked_count, match_count = shards.total(_count_matches, self)
        miss_rate = (1 - self.unpack_bits().mean()) * (1 - 2 * self.duplicate_share)
        standard_error = math.sqrt(tracked_count * miss_rate * (1 - miss_rate))
        return bool(match_count > tracked_count * (1 - miss_rate) + OVERLAP_STANDARD_ERRORS * standard_error + 1)


def build_row_filter(
    shards: Shards[Rows], row_count: int, used: Sequence[Column], inputs: Sequence[Column]
) -> RowFilter | None:
    """Key the rows by the `used` columns, or by all `inputs` if needed. Return None if no key tells rows apart."""
    row_filter: RowFilter | None = None
    all_columns = list(dict.fromkeys([*used, *inputs]))
    for candidates, limit in ((used, UNIQUE_DUPLICATE_SHARE), (all_columns, MAX_DUPLICATE_SHARE)):
        columns = tuple(map(redact_column_values, candidates[:MAX_KEY_COLUMNS]))
        if columns != (row_filter.columns if row_filter else ()):
            row_filter = _insert_rows(RowFilter(columns, b"\0", 0, 0.0), shards, row_count)
        if row_filter and row_filter.duplicate_share <= limit:
            return row_filter
    return None


def extend_row_filter(
    row_filter: RowFilter | None, shards: Shards[Rows], row_count: int, names: Sequence[str]
) -> RowFilter | None:
    """Add rows to an ancestor's filter. Return None if it has none, or if `names` lacks one of its key columns."""
    if row_filter is None or not set(row_filter.column_names) <= set(names):
        return None
    tracked_count, match_count = shards.total(_count_matches, row_filter)
    detectable_count = tracked_count * (1 - row_filter.unpack_bits().mean())
    new_share = min((tracked_count - match_count) / max(detectable_count, 1), 1)
    extended = _insert_rows(row_filter, shards, max(row_filter.row_count + round(new_share * row_count), row_count))
    return extended if extended.duplicate_share <= MAX_DUPLICATE_SHARE else None


def _insert_rows(row_filter: RowFilter, shards: Shards[Rows], row_count: int) -> RowFilter:
    """Grow the filter for a total of `row_count` rows. Tiling keeps every match, since sizes are powers of two."""
    old_bits = row_filter.unpack_bits()
    size = max(min(1 << (MIN_BITS_PER_ROW * row_count - 1).bit_length(), MAX_BITS), len(old_bits))
    shard_hashes, shard_counts = zip(*shards.map(_count_hashes, row_filter.columns, row_count), strict=True)
    hashes, indices = np.unique(np.concatenate(shard_hashes), return_inverse=True)
    counts = np.bincount(indices, np.concatenate(shard_counts))
    bits = np.tile(old_bits, size // len(old_bits))
    bits[hashes % np.uint64(size)] = True
    duplicate_share = round(float(counts[counts > 1].sum() / counts.sum()), 3) if len(hashes) else 1.0
    return RowFilter(row_filter.columns, np.packbits(bits).tobytes(), row_count, duplicate_share)


def _is_tracked(hashes: np.ndarray, row_count: int) -> np.ndarray:
    """Select the hashes that a filter covers. A large table's covers a sample, which only shrinks as rows are added."""
    bound = math.ceil(2**32 * min(MAX_BITS / 2 / max(row_count, 1), 1))
    return hashes <= np.uint64((bound << 32) - 1)


def _count_hashes(rows: Rows, columns: Sequence[Column], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    hashes = _hash_rows(rows, columns)
    return np.unique(hashes[_is_tracked(hashes, row_count)], return_counts=True)


def _count_matches(rows: Rows, row_filter: RowFilter) -> tuple[int, int]:
    """Count the tracked rows, and those of them that match. Without a key column, no row is tracked."""
    if not set(row_filter.column_names) <= set(rows.source.schema.names):
        return 0, 0
    hashes, bits = _hash_rows(rows, row_filter.columns), row_filter.unpack_bits()
    tracked = hashes[_is_tracked(hashes, row_filter.row_count)]
    return len(tracked), int(bits[tracked % np.uint64(len(bits))].sum())


def _hash_rows(rows: Rows, columns: Sequence[Column]) -> np.ndarray:
    parts, hash_category = [np.empty(0, np.uint64)], lru_cache(MAX_CACHED_CATEGORIES)(_hash_category)
    for batch in rows.source.iter_batches([column.name for column in columns]):
        hashes = np.zeros(batch.num_rows, np.uint64)
        for column in columns:
            hashes += _hash_cells(get_column_array(batch, column.name), column, hash_category)
            hashes += np.uint64(1)
            mix_bits_in_place(hashes)
        parts.append(hashes)
    return np.concatenate(parts)


def _hash_cells(cells: pa.Array, column: Column, hash_category: Callable[..., int]) -> np.ndarray:
    """Hash equal values equally in any storage type. Numbers are compared in single precision."""
    if column.kind == "category":
        texts, indices = factorize_as_text(cells)
        markers = column.notation.missing if column.notation else DEFAULT_MISSING_MARKERS
        return np.array([hash_category(text, markers) for text in texts], np.uint64).take(indices)
    with np.errstate(over="ignore"):
        values = encode_column(cells, column).astype(np.float32)
    values += np.float32(0)
    return np.fmin(values, np.float32(np.inf), out=values).view(np.uint32)


def _hash_category(text: str | None, missing_markers: tuple[str, ...]) -> int:
    text = "" if text is None or text.strip() in missing_markers else normalize_column_name(text)
    with suppress(ValueError):
        text = repr(BOOLEAN_VALUES[text] if text in BOOLEAN_VALUES else float(text))
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())
