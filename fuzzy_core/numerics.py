"""Kernel compilation, and sums that do not depend on the order of addition.

A kernel may only call kernels of the same file, because numba's cache does not detect changes in other files.

Exact sums use a superaccumulator (Neal 2015): mantissas are added as integers, separately for each exponent. A sum is
one Python integer, in units of 2 ** -1075.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import numba
import numpy as np

MANTISSA_LOW_BITS = 26  # A mantissa is added in two halves, so that int64 has room for 2^36 rows.
EXACT_SUM_SCALE = 2**1075

MIN_PROBABILITY = 1e-15
LOSS_SCALE = 2**16


def kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` lazily without fastmath, so that a row's result is independent of its position in a block."""
    return _compile_kernel(function, False)


def reordering_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` with reassociated, vectorised sums. Its input must not depend on the shard count."""
    return _compile_kernel(function, {"reassoc", "contract"})


def _compile_kernel[Function: Callable[..., object]](function: Function, fastmath: bool | set[str]) -> Function:
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    with suppress(RuntimeError):  # Without a writable cache directory, every process compiles.
        compiled.enable_caching()
    # Pickle by name. numba would send the bytecode, and each process that received it would compile it with no cache.
    compiled.__reduce_ex__ = lambda protocol: function.__qualname__  # type: ignore[method-assign]
    return cast(Function, compiled)


def compute_exact_sums(amounts: np.ndarray, groups: np.ndarray | None = None, count: int = 1) -> np.ndarray:
    """Sum finite `amounts` [kind, row] by `groups` into integers [group, kind]. `sums_to_floats` converts them."""
    bits = np.ascontiguousarray(amounts, np.float64).view(np.int64)
    groups = np.zeros(bits.shape[1], np.int64) if groups is None else groups.astype(np.int64)
    min_exponent, max_exponent = _find_exponent_range(bits)
    halves = np.zeros((count, len(bits), max_exponent - min_exponent + 1, 2), np.int64)
    _accumulate_mantissas(bits, groups, min_exponent, halves)
    sums = np.zeros((count, len(bits)), object)
    nonzero = np.nonzero(halves[..., 0] | halves[..., 1])
    for group, kind, exponent, (high, low) in zip(
        *(array.tolist() for array in (*nonzero, halves[nonzero])), strict=True
    ):
        sums[group, kind] += ((high << MANTISSA_LOW_BITS) + low) << (min_exponent + exponent)
    return sums


def sums_to_floats(sums: np.ndarray) -> np.ndarray:
    return np.array([_sum_to_float(exact_sum) for exact_sum in sums.flat]).reshape(sums.shape)


def _sum_to_float(exact_sum: int) -> float:
    try:
        return exact_sum / EXACT_SUM_SCALE
    except OverflowError:
        return math.inf if exact_sum > 0 else -math.inf


@kernel
def _find_exponent_range(bits: np.ndarray) -> tuple[int, int]:
    min_exponent, max_exponent = 2047, 1
    for kind in range(len(bits)):
        for row in range(bits.shape[1]):
            exponent = max(bits[kind, row] >> 52 & 2047, 1)
            min_exponent = min(min_exponent, exponent if bits[kind, row] << 1 else 2047)
            max_exponent = max(max_exponent, exponent)
    return min(min_exponent, max_exponent), max_exponent


@kernel
def _accumulate_mantissas(bits: np.ndarray, groups: np.ndarray, min_exponent: int, halves: np.ndarray) -> None:
    """Add the mantissas' halves to `halves` [group, kind, exponent - min_exponent, half]."""
    for kind in range(len(bits)):
        for row in range(bits.shape[1]):
            exponent = bits[kind, row] >> 52 & 2047
            mantissa = (bits[kind, row] & (2**52 - 1)) | (np.int64(exponent > 0) << 52)
            sign, index = -1 if bits[kind, row] < 0 else 1, max(exponent - min_exponent, 0)
            halves[groups[row], kind, index, 0] += sign * (mantissa >> MANTISSA_LOW_BITS)
            halves[groups[row], kind, index, 1] += sign * (mantissa & (2**MANTISSA_LOW_BITS - 1))


def to_fixed_point(values: np.ndarray) -> np.ndarray:
    return np.rint(values * LOSS_SCALE).astype(np.int64)


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, MIN_PROBABILITY))
