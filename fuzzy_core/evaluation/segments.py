"""Split labeled rows into segments by one column, which need not be an input."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from fuzzy_core.dataset.categorical_profile import read_stored_orders
from fuzzy_core.dataset.columns import DISPLAYABLE_DAY_RANGE, Column, factorize_as_text, infer_column_kind
from fuzzy_core.dataset.source import RowBlock, Rows
from fuzzy_core.dataset.text_columns import infer_text_fields
from fuzzy_core.errors import LOW_CARDINALITY_LIMIT, InputError, format_suggestion
from fuzzy_core.evaluation.metrics import BlockSumsFunction
from fuzzy_core.export.formatter import ModelFormatter
from fuzzy_core.model.model import Model
from fuzzy_core.monitoring.histograms import REFERENCE_SAMPLE_ROWS, assign_bins, compute_bin_edges, format_bin_names
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.parsing.text import is_untyped_text
from fuzzy_core.rounding import find_roundest_number
from fuzzy_core.shards import Shards, add_results

MAX_SEGMENTS = 100  # The remaining categories are pooled.
MAX_CONFUSION_CELLS = 10_000_000  # Summed over a column's segments; limits their number for many classes.
MAX_SEGMENT_VALUES = 10_000  # A column with more is an identifier.
MAX_MONTHLY_SEGMENTS = 24  # Dates over more months are split by year.
QUANTILE_SEGMENTS = 5
TAIL_SHARES = (0.01, 0.05)  # Extra bands at each end, since a quintile would hide a thin tail.
MIN_TAIL_ROWS = 150
BLOCKS_PER_BATCH = 8  # Amortizes the fixed cost of computing each segment's sums.
PERIOD_EPSILON_DAYS = 1e-8  # In days. A period ends this long before the next one starts.


class Segmentation(NamedTuple):
    """The bins of `column`, as `Histogram` describes them."""

    column: Column
    edges: tuple[float, ...]
    names: list[str]


def build_segmentation(
    name: str, model: Model, shards: Shards[Rows], cut_points: Sequence[Any] | None = None
) -> Segmentation:
    """Split column `name` at `cut_points`, by category, value or calendar period, or into quintiles and tails."""
    has_cut_points = cut_points is not None and len(cut_points) > 0
    schema = shards.map(_get_rows_schema)[0]
    if name in schema.names and name not in model.used_columns and is_untyped_text(schema.field(name)):
        parsed_fields = infer_text_fields(shards, shards, schema, [name])
        schema = pa.schema(parsed_fields.get(field.name, field) for field in schema)
    column = _resolve_segment_column(name, model, schema)
    formatter = ModelFormatter(model)
    if not column.is_numeric:
        if has_cut_points:
            raise InputError(f"by gives cut points for {name!r}, which holds categories and not numbers or dates.")
        column = replace(column, levels=column.levels or tuple(read_stored_orders(shards).get(name, ())))
        column = replace(column, categories=_select_segment_categories(column, model, shards))
        return Segmentation(column, (), format_bin_names((), column, formatter))
    results = shards.map(_sample_numeric_values, column, REFERENCE_SAMPLE_ROWS / sum(shards.map(len)))
    distinct, sample = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
    distinct = np.unique(distinct)
    column = replace(column, whole=bool((sample == np.rint(sample)).all()))
    formatter.columns = {name: column}
    if cut_points is not None and has_cut_points:
        starts = _parse_cut_points(column, cut_points)
        edges, names = np.nextafter(starts, -np.inf), _format_band_names(starts.tolist(), column, formatter)
    elif column.kind == "date" and len(periods := _find_calendar_periods(distinct)) in range(1, MAX_SEGMENTS + 1):
        edges, names = _periods_to_days(periods[1:]) - PERIOD_EPSILON_DAYS, list(map(str, periods))
    elif column.kind != "date" and len(distinct) in range(1, LOW_CARDINALITY_LIMIT + 1):
        edges, names = distinct[:-1], [formatter.format_quantity(name, value) for value in distinct.tolist()]
    else:
        edges, names = _compute_band_edges(np.sort(sample), column.whole), []
    names += format_bin_names(edges.tolist(), column, formatter)[len(names) :]
    return Segmentation(column, tuple(edges.tolist()), names)


def _parse_cut_points(column: Column, cut_points: Sequence[Any]) -> np.ndarray:
    """Return the start of each band but the first, in the column's encoding."""
    is_date = column.kind == "date"
    try:
        if is_date:
            seconds = np.array(list(map(str, cut_points)), "datetime64[s]") - np.datetime64(0, "s")
            starts = seconds / np.timedelta64(1, "D")
        else:
            starts = np.array(cut_points, float)
    except TypeError, ValueError:
        starts = np.array([np.nan])
    if starts.ndim != 1 or len(starts) >= MAX_SEGMENTS or not np.isfinite(starts).all() or (np.diff(starts) <= 0).any():
        raise InputError(
            f"by needs up to {MAX_SEGMENTS - 1} increasing {'ISO dates' if is_date else 'numbers'} as the cut points "
            f"of {column.name!r}, or one value for each row; got {len(cut_points):,} values, from {cut_points[0]} to "
            f"{cut_points[-1]}."
        )
    return starts


def _format_band_names(starts: list[float], column: Column, formatter: ModelFormatter) -> list[str]:
    """Name the bands that include their lower bound and exclude their upper one."""
    if column.whole and column.kind != "date" and all(start.is_integer() for start in starts):
        inner = format_bin_names([start - 1 for start in starts], column, formatter)[1 : len(starts)]
    else:
        texts = (formatter.format_quantity(column.name, start) for start in starts)
        inner = [formatter.format_message("between", low=low, high=f"< {high}") for low, high in pairwise(texts)]
    first, last = (formatter.format_quantity(column.name, starts[index]) for index in (0, -1))
    return [f"< {first}", *inner, f"≥ {last}"]


def _compute_band_edges(values: np.ndarray, is_integer: bool) -> np.ndarray:
    """Return the rounded quintiles of the sorted `values`, and edges beyond them at each of `TAIL_SHARES`."""
    quintiles = compute_bin_edges(values, QUANTILE_SEGMENTS)
    edges = set(quintiles)
    for rank in (int(share * len(values)) for share in TAIL_SHARES):
        if quintiles and rank >= MIN_TAIL_ROWS:
            for index in (rank, len(values) - 1 - rank):
                edge = find_roundest_number(float(values[index - rank // 4]), float(values[index + rank // 4]))
                if not quintiles[0] <= edge <= quintiles[-1] and edge < values[-1]:
                    edges.add(float(math.floor(edge)) if is_integer else edge)
    return np.array(sorted(edges))


def compute_segment_sums(
    rows: Rows, by: Sequence[Segmentation], columns: Sequence[Column], sum_block: BlockSumsFunction
) -> list[list[Any]]:
    """Sum `sum_block` over the rows of each [segmentation, segment], in two passes over `rows`."""
    bin_blocks = [
        [
            assign_bins(column, split.edges, split.column).astype(np.uint8)
            for column, split in zip(values, by, strict=True)
        ]
        for values, *_ in rows.iter_blocks([split.column for split in by])
    ]
    bins = np.concatenate([np.empty((len(by), 0), np.uint8), *bin_blocks], axis=1)
    totals = [[sum_block(RowBlock.create_empty(columns))] * len(split.names) for split in by]
    for blocks in batched(rows.iter_blocks(columns), BLOCKS_PER_BATCH, strict=False):
        block = RowBlock._make(
            None if arrays[0] is None else np.concatenate(arrays, -1) for arrays in zip(*blocks, strict=True)
        )
        segments, bins = np.split(bins, [len(block.labels)], axis=1)
        for sums, row_segments in zip(totals, segments, strict=True):
            for index, row_indices in _iter_segment_rows(row_segments, len(blocks[0].labels)):
                subset = RowBlock._make(
                    None if column is None else column.take(row_indices, axis=-1) for column in block
                )
                sums[index] = add_results(sums[index], sum_block(subset))
    return totals


def _iter_segment_rows(segments: np.ndarray, max_rows: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each segment's index and row indices, in chunks of `max_rows` to bound the probability matrix."""
    by_segment = np.split(np.argsort(segments, kind="stable"), np.cumsum(np.bincount(segments))[:-1])
    for index, rows in enumerate(by_segment):
        for start in range(0, len(rows), max_rows):
            yield index, rows[start : start + max_rows]


def _get_rows_schema(rows: Rows) -> pa.Schema:
    return rows.source.schema


def _resolve_segment_column(name: str, model: Model, schema: pa.Schema) -> Column:
    """Return the model's definition of column `name` if its rules use it, or else infer one from `schema`."""
    if name not in schema.names:
        raise InputError(f"The table has no column {name!r}, which by names.{format_suggestion(name, schema.names)}")
    field = schema.field(name)
    used = (column for column in model.scorer.columns if column.name == name)
    kind = infer_column_kind(field)
    return next(used, Column(name, kind, notation=None if kind == "category" else Notation.from_field(field)))


def _select_segment_categories(column: Column, model: Model, shards: Shards[Rows]) -> tuple[str, ...]:
    text_counts = shards.total(_count_text_values, column.name)
    if len(text_counts) > MAX_SEGMENT_VALUES:
        raise InputError(
            f"by names {column.name!r}, which has over {MAX_SEGMENT_VALUES:,} values. Choose a coarser column."
        )
    counts: Counter[str] = Counter()
    for text, row_count in text_counts.items():
        if not np.isnan(code := column.get_category_code(text)):
            counts[(*column.categories, text)[int(code)]] += row_count
    max_count = min(MAX_SEGMENTS, MAX_CONFUSION_CELLS // max(len(model.classes), 1) ** 2)
    largest = sorted(counts, key=lambda text: (-counts[text], text))[:max_count]
    # Ordered categories in their order, and codes as numbers.
    levels = {level: index for index, level in enumerate(column.levels)}
    largest.sort(key=lambda text: (levels.get(text, len(levels)), text.isdigit() * len(text), text.casefold(), text))
    return tuple(largest)


def _count_text_values(rows: Rows, name: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch in rows.source.iter_batches([name]):
        texts, codes = factorize_as_text(batch.column(0))
        for text, count in zip(texts, np.bincount(codes).tolist(), strict=False):
            if text is not None and count:
                counts[text] += count
        if len(counts) > MAX_SEGMENT_VALUES:
            break
    return counts


def _sample_numeric_values(rows: Rows, column: Column, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct days (or up to `LOW_CARDINALITY_LIMIT` + 1 distinct numbers) and a sorted sample."""
    sample_mask = rows.draw_sample_mask(np.full(len(rows.class_scale), rate), 0, "segments")
    distinct, sample = np.empty(0), [np.empty(0)]
    for block in rows.iter_blocks([column]):
        (values,) = block.values
        block_mask, sample_mask = np.split(sample_mask, [len(values)])
        is_ordinary = ~np.isnan(values) & ~np.isin(values, column.codes)
        sample.append(values[block_mask & is_ordinary])
        if column.kind == "date":
            distinct = np.union1d(distinct, np.floor(values[is_ordinary]))
        elif len(distinct) <= LOW_CARDINALITY_LIMIT:
            distinct = np.union1d(distinct, values[is_ordinary])[: LOW_CARDINALITY_LIMIT + 1]
    return distinct, np.sort(np.concatenate(sample))


def _find_calendar_periods(days: np.ndarray) -> np.ndarray:
    dates = np.clip(days, *DISPLAYABLE_DAY_RANGE).astype(np.int64).astype("datetime64[D]")
    months = np.unique(dates.astype("datetime64[M]"))
    return months if len(months) <= MAX_MONTHLY_SEGMENTS else np.unique(months.astype("datetime64[Y]"))


def _periods_to_days(periods: np.ndarray) -> np.ndarray:
    return periods.astype("datetime64[D]").astype(np.int64).astype(float)
