"""The loops over one block's binned rows. `bins` is uint8 by [column, row], and `offsets` has each column's first bin.

A block is the same under any sharding, so its sums may be reordered.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fuzzy_core.learners.hedge.terms import MASK, MAX_BINS, RAMP, PackedPremises
from fuzzy_core.numerics import kernel, reordering_kernel

CHUNK_ROWS = 512  # Whose degrees stay in the processor's cache.
FIRING_CELLS = 2**17  # Of a firing matrix, for the same reason.
MIN_FIRING_ROWS = 128
MIN_PRODUCT_STATISTICS = 6  # From this many on, a matrix product sums faster than a loop.
FLOAT32_ROWS = 8 * CHUNK_ROWS  # In a longer float32 sum of equal values, rounding errors would add up to a bias.
LANES = 8  # float32 items that one instruction adds.
GROUP_COLUMNS = 4  # Visited together, so that consecutive rows in one bin need not wait for each other.


def fire_chunks(
    bins: np.ndarray, premises: PackedPremises, factors: np.ndarray | None = None, min_rows: int = MIN_FIRING_ROWS
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield spans of rows, each with the firing by [premise, row], times the rows' `factors`."""
    premise_count, row_count, degrees = len(premises.terms), bins.shape[1], _allocate_degrees(premises)
    step = max(FIRING_CELLS // max(premise_count, 1), min_rows) // 16 * 16 | 16  # Never a power of two.
    factors = np.ones(row_count, np.float32) if factors is None else factors
    for start in range(0, row_count if premise_count else 0, step):
        firing = np.empty((premise_count, min(step, row_count - start)), np.float32)
        _fire_premises(bins, start, *premises, degrees, factors, firing)
        yield slice(start, start + step), firing


def add_interactions(bins: np.ndarray, premises: PackedPremises, weights: np.ndarray, scores: np.ndarray) -> None:
    """To `scores` [output, row], add `weights` [output, premise] times the firing."""
    if len(premises.terms):
        _add_interactions(bins, *premises, _allocate_degrees(premises), weights, scores)


def sum_firing(
    bins: np.ndarray,
    premises: PackedPremises,
    amounts: np.ndarray,
    squared_count: int = 0,
    is_needed: np.ndarray | None = None,
) -> np.ndarray:
    """Return `amounts` [statistic, row] times the firing, summed by [statistic, premise] where that `is_needed`.

    The last `squared_count` statistics are multiplied by the square of the firing.
    """
    sums = np.zeros((len(amounts), len(premises.terms)))
    if is_needed is None and len(amounts) >= MIN_PRODUCT_STATISTICS:
        linear_count = len(amounts) - squared_count
        for span, firing in fire_chunks(bins, premises):
            sums[:linear_count] += amounts[:linear_count, span] @ firing.T
            if squared_count:
                sums[linear_count:] += amounts[linear_count:, span] @ np.square(firing, out=firing).T
    elif sums.size:
        is_needed = np.ones(sums.shape, bool) if is_needed is None else is_needed
        amounts = np.ascontiguousarray(amounts, np.float32)
        _sum_firing(bins, *premises, _allocate_degrees(premises), is_needed, amounts, len(sums) - squared_count, sums)
    return sums


def _allocate_degrees(premises: PackedPremises) -> np.ndarray:
    """A row for each term, then one for a column's values, one for a premise's firing, and ones for the index -1."""
    degrees = np.empty((len(premises.lookups) + 3, CHUNK_ROWS + 16), np.float32)
    degrees[-1] = 1
    return degrees


def add_main_effects(
    bins: np.ndarray, offsets: np.ndarray, columns: np.ndarray, tables: np.ndarray, intercepts: np.ndarray
) -> np.ndarray:
    """Return by [output, row] the `intercepts` plus the `tables` [output, bin] of `columns`."""
    if len(intercepts) == 1:
        scores = np.full((1, bins.shape[1]), intercepts[0])
        _add_lookups(bins, offsets, columns, tables[0], scores[0])
        return scores
    scores, lanes = np.empty((len(intercepts), bins.shape[1]), np.float32), _allocate_lanes(len(intercepts), offsets)
    for first in range(0, len(tables), LANES):
        lanes[first // LANES, : offsets[-1], : len(tables) - first] = tables[first : first + LANES].T
    _add_lanes_by_bin(bins, *_pad_columns(offsets, columns), lanes, lanes[0, -CHUNK_ROWS:], scores, np.empty((0, 0, 0)))
    scores += intercepts[:, None]
    return scores


def sum_by_bin(bins: np.ndarray, offsets: np.ndarray, columns: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Return `amounts` [statistic, row] summed by [statistic, bin], for `columns` only."""
    lanes, amounts = _allocate_lanes(len(amounts), offsets), np.ascontiguousarray(amounts, np.float32)
    sums = np.zeros((len(lanes), offsets[-1], LANES))
    _add_lanes_by_bin(bins, *_pad_columns(offsets, columns), lanes, lanes[0, -CHUNK_ROWS:], amounts, sums)
    return sums.transpose(0, 2, 1).reshape(-1, offsets[-1])[: len(amounts)]


def _allocate_lanes(count: int, offsets: np.ndarray) -> np.ndarray:
    """Return aligned zeros by [group of LANES, bin, lane]. Bins for padding follow the table's, and then a chunk."""
    shape = -(-count // LANES), int(offsets[-1]) + MAX_BINS + CHUNK_ROWS, LANES
    buffer = np.zeros(math.prod(shape) + LANES, np.float32)
    start = -(buffer.__array_interface__["data"][0] // buffer.itemsize) % LANES
    return buffer[start : start - LANES].reshape(shape)


def _pad_columns(offsets: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `columns` and their first bins, padded to a multiple of GROUP_COLUMNS."""
    padded = np.full(-(-len(columns) // GROUP_COLUMNS) * GROUP_COLUMNS, -1)
    padded[: len(columns)] = columns
    return np.maximum(padded, 0), offsets[padded]


def add_parent_histograms(
    bins: np.ndarray, start: int, offsets: np.ndarray, firing: np.ndarray, amounts: np.ndarray, sums: np.ndarray
) -> None:
    """To `sums` [parent, bin, 2], add `amounts` [2, row] times `firing` [parent, row] of the rows from `start` on."""
    indices = np.ascontiguousarray(bins[:, start : start + firing.shape[1]].T + offsets[:-1].astype(np.uint32))
    _add_parent_histograms(indices, firing, amounts, start, np.empty(len(indices), np.uint32), sums)


_define_intrinsic: Callable[..., Callable[..., None]] = intrinsic  # A caller does not pass the typing context.


def _get_vector_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, width: int) -> Any:
    """Return the address of vector number `index` in a C-contiguous float32 array of vectors of `width` items."""
    data = context.make_array(array_type)(context, builder, array).data
    address = builder.gep(data, [builder.mul(index, index.type(width))])
    return builder.bitcast(address, ir.VectorType(ir.FloatType(), width).as_pointer())


@_define_intrinsic
def _add_lanes(typing_context: Any, target: Any, target_index: Any, source: Any, source_index: Any) -> Any:
    """Add one vector of LANES items to another, in one instruction. numba vectorizes only longer loops."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_vector_address(context, builder, target, arguments[0], arguments[1], LANES)
        addend = builder.load(_get_vector_address(context, builder, source, arguments[2], arguments[3], LANES), align=4)
        builder.store(builder.fadd(builder.load(address, align=4), addend), address, align=4)

    return types.void(target, types.intp, source, types.intp), generate


@_define_intrinsic
def _add_pair(typing_context: Any, target: Any, index: Any, first: Any, second: Any) -> Any:
    """Add `first` and `second` to pair number `index` of `target`, in one instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _get_vector_address(context, builder, target, arguments[0], arguments[1], 2)
        pair = ir.VectorType(ir.FloatType(), 2)(None)
        for lane, value in enumerate(arguments[2:]):
            pair = builder.insert_element(pair, value, ir.IntType(32)(lane))
        builder.store(builder.fadd(builder.load(address, align=4), pair), address, align=4)

    return types.void(target, types.intp, types.float32, types.float32), generate


@kernel
def _compute_degrees(
    bins: np.ndarray,
    start: int,
    count: int,
    lookups: np.ndarray,
    columns: np.ndarray,
    forms: np.ndarray,
    degrees: np.ndarray,
) -> None:
    """Fill `degrees` [term, row] for `count` rows from `start` on. A look-up is slow, so a column's ramps share one."""
    first, values, decoded_column = np.uint64(start), len(lookups), -1
    for term in range(len(lookups)):
        column, form = columns[term], forms[term, 0]
        if form == MASK:
            mask = np.uint32(forms[term, 1])
            for row in range(count):
                shift = np.uint32(bins[column, first + np.uint64(row)] & np.uint8(31))
                degrees[term, row] = np.int32(np.uint32(mask >> shift) & np.uint32(1))
            continue
        if form != RAMP or column != decoded_column:
            target = values if form == RAMP else term
            decoded_column = column if form == RAMP else decoded_column
            for row in range(count):
                degrees[target, row] = lookups[term, bins[column, first + np.uint64(row)]]
        if form == RAMP:
            origin, slope = np.float32(forms[term, 1]), np.float32(forms[term, 2])
            for row in range(count):
                degree = (degrees[values, row] - origin) * slope
                degree = degree if degree > np.float32(0) else np.float32(0)  # A missing value is NaN.
                degrees[term, row] = degree if degree < np.float32(1) else np.float32(1)


@kernel
def _fire_premises(
    bins: np.ndarray,
    start: int,
    lookups: np.ndarray,
    columns: np.ndarray,
    forms: np.ndarray,
    terms: np.ndarray,
    degrees: np.ndarray,
    factors: np.ndarray,
    firing: np.ndarray,
) -> None:
    for first in range(0, firing.shape[1], CHUNK_ROWS):
        count, offset, position = min(CHUNK_ROWS, firing.shape[1] - first), np.uint64(first), np.uint64(start + first)
        _compute_degrees(bins, start + first, count, lookups, columns, forms, degrees)
        for premise in range(len(terms)):
            one, two = _multiply_degrees(terms, premise, count, degrees), terms[premise, 1]
            for row in range(count):
                product = degrees[one, row] * degrees[two, row] * factors[position + np.uint64(row)]
                firing[premise, offset + np.uint64(row)] = product


@kernel
def _multiply_degrees(terms: np.ndarray, premise: int, count: int, degrees: np.ndarray) -> int:
    """Return the row of `degrees` that has the product of all the premise's terms but its second."""
    factor, product = terms[premise, 0], len(degrees) - 2
    for slot in range(2, terms.shape[1]):
        term = terms[premise, slot]
        if term >= 0 and factor == product:
            for row in range(count):
                degrees[product, row] *= degrees[term, row]
        elif term >= 0:
            for row in range(count):
                degrees[product, row] = degrees[factor, row] * degrees[term, row]
            factor = product
    return factor


@reordering_kernel
def _add_interactions(
    bins: np.ndarray,
    lookups: np.ndarray,
    columns: np.ndarray,
    forms: np.ndarray,
    terms: np.ndarray,
    degrees: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
) -> None:
    for first in range(0, bins.shape[1], CHUNK_ROWS):
        count, offset = min(CHUNK_ROWS, bins.shape[1] - first), np.uint64(first)
        _compute_degrees(bins, first, count, lookups, columns, forms, degrees)
        for premise in range(len(terms)):
            one, two = _multiply_degrees(terms, premise, count, degrees), terms[premise, 1]
            for output in range(len(scores)):
                weight = weights[output, premise]
                for row in range(count if weight != 0 else 0):
                    scores[output, offset + np.uint64(row)] += weight * degrees[one, row] * degrees[two, row]


@reordering_kernel
def _sum_firing(
    bins: np.ndarray,
    lookups: np.ndarray,
    columns: np.ndarray,
    forms: np.ndarray,
    terms: np.ndarray,
    degrees: np.ndarray,
    is_needed: np.ndarray,
    amounts: np.ndarray,
    linear_count: int,
    sums: np.ndarray,
) -> None:
    for first in range(0, bins.shape[1], CHUNK_ROWS):
        count, offset = min(CHUNK_ROWS, bins.shape[1] - first), np.uint64(first)
        _compute_degrees(bins, first, count, lookups, columns, forms, degrees)
        for premise in range(len(terms)):
            one, two = _multiply_degrees(terms, premise, count, degrees), terms[premise, 1]
            for statistic in range(linear_count):
                linear = np.float32(0)
                for row in range(count if is_needed[statistic, premise] else 0):
                    linear += amounts[statistic, offset + np.uint64(row)] * degrees[one, row] * degrees[two, row]
                sums[statistic, premise] += linear
            for statistic in range(linear_count, len(amounts)):
                quadratic = np.float32(0)
                for row in range(count):
                    firing = degrees[one, row] * degrees[two, row]
                    quadratic += amounts[statistic, offset + np.uint64(row)] * firing * firing
                sums[statistic, premise] += quadratic


@kernel
def _add_lookups(
    bins: np.ndarray, offsets: np.ndarray, columns: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    for index in range(0, len(columns), 2):
        one, two = columns[index], columns[min(index + 1, len(columns) - 1)]
        one_offset, two_offset = np.uint64(offsets[one]), np.uint64(offsets[two])
        if one == two:
            for row in range(len(out)):
                out[row] += table[one_offset + bins[one, row]]
        else:
            for row in range(len(out)):
                out[row] += table[one_offset + bins[one, row]] + table[two_offset + bins[two, row]]


@kernel
def _add_lanes_by_bin(
    bins: np.ndarray,
    columns: np.ndarray,
    starts: np.ndarray,
    lanes: np.ndarray,
    chunk: np.ndarray,
    amounts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's `amounts` [statistic, row] to its bins in `sums`, by way of `lanes`.

    Without `sums`, go the other way: set each row's `amounts` to the sum of its bins in `lanes`.
    `starts` has the first bin of each of `columns`, and `chunk` [row, lane] is scratch space.
    """
    gathers = len(sums) == 0
    for first in range(0, bins.shape[1], len(chunk)):
        count, offset = min(len(chunk), bins.shape[1] - first), np.uint64(first)
        for group in range(len(lanes)):
            lane_count = min(LANES, len(amounts) - group * LANES)
            if gathers:
                for row in range(count):
                    for lane in range(LANES):
                        chunk[row, lane] = 0
            else:
                for lane in range(lane_count):
                    for row in range(count):
                        chunk[row, lane] = amounts[group * LANES + lane, offset + np.uint64(row)]
            for index in range(0, len(columns), GROUP_COLUMNS):
                base = group * lanes.shape[1]
                sources = columns[index], columns[index + 1], columns[index + 2], columns[index + 3]
                bases = (
                    base + starts[index],
                    base + starts[index + 1],
                    base + starts[index + 2],
                    base + starts[index + 3],
                )
                for row in range(count):
                    position = offset + np.uint64(row)
                    one, two = bases[0] + bins[sources[0], position], bases[1] + bins[sources[1], position]
                    three, four = bases[2] + bins[sources[2], position], bases[3] + bins[sources[3], position]
                    if gathers:
                        _add_lanes(chunk, row, lanes, one)
                        _add_lanes(chunk, row, lanes, two)
                        _add_lanes(chunk, row, lanes, three)
                        _add_lanes(chunk, row, lanes, four)
                    else:
                        _add_lanes(lanes, one, chunk, row)
                        _add_lanes(lanes, two, chunk, row)
                        _add_lanes(lanes, three, chunk, row)
                        _add_lanes(lanes, four, chunk, row)
            for lane in range(lane_count if gathers else 0):
                for row in range(count):
                    amounts[group * LANES + lane, offset + np.uint64(row)] = chunk[row, lane]
            is_due = (first + count) % FLOAT32_ROWS == 0 or first + count == bins.shape[1]
            for index in range(sums.shape[1] if is_due else 0):
                for lane in range(lane_count):
                    sums[group, index, lane] += lanes[group, index, lane]
                    lanes[group, index, lane] = 0


@kernel
def _add_parent_histograms(
    indices: np.ndarray, firing: np.ndarray, amounts: np.ndarray, start: int, cases: np.ndarray, sums: np.ndarray
) -> None:
    """`indices` has the bins by [row, column], and `cases` is room for a parent's rows."""
    for parent in range(len(firing)):
        count, base = np.uint64(0), parent * sums.shape[1]
        for row in range(firing.shape[1]):
            cases[count] = row
            count += np.uint64(firing[parent, row] > 0)
        for position in range(count):
            case = cases[position]
            first = amounts[0, np.uint64(start) + case] * firing[parent, case]
            second = amounts[1, np.uint64(start) + case] * firing[parent, case]
            for column in range(indices.shape[1]):
                _add_pair(sums, base + np.int64(indices[case, column]), first, second)


@kernel
def add_slope_sums(
    column_bins: np.ndarray, slopes: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, sums: np.ndarray
) -> None:
    """To `sums` [bin, slope, slope + 2], add h * S * S' for each slope S', then h * S, then g * S."""
    slope_count = len(slopes)
    for slope in range(slope_count):
        for row in range(len(column_bins)):
            if slopes[slope, row] != 0:
                index, weighted = column_bins[row], hessian[row] * slopes[slope, row]
                for other in range(slope_count):
                    sums[index, slope, other] += weighted * slopes[other, row]
                sums[index, slope, slope_count] += weighted
                sums[index, slope, slope_count + 1] += gradient[row] * slopes[slope, row]


@kernel
def round_to_integers(values: np.ndarray, unit: float, limit: float, out: np.ndarray) -> None:
    """Write `values` times `unit` to `out`, rounded and clipped to `limit`. NaN becomes `limit`."""
    for index in range(len(values)):
        scaled = np.rint(values[index] * unit)
        out[index] = max(scaled, -limit) if scaled < limit else limit
