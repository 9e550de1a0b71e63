"""Choose round numbers for printed values, thresholds and axis ticks."""

import math

import numpy as np

MAX_TICKS = 6


def count_decimals(value: float, significant_digits: int) -> int:
    """Return the `ndigits` for `round` that keeps `significant_digits` of a nonzero `value`. It can be negative."""
    return significant_digits - 1 - math.floor(math.log10(abs(value)))


def round_toward(value: float, direction: int, decimals: int) -> float:
    """Round `value` to `decimals`: up if `direction` is 1, and down if it is -1."""
    return round(direction * math.ceil(direction * value * 10.0**decimals) / 10.0**decimals, decimals)


def find_roundest_number(low: float, high: float) -> float:
    """Return the number in [low, high] with the fewest significant digits, breaking ties toward the midpoint."""
    if low <= 0 <= high:
        return 0.0
    midpoint = low / 2 + high / 2
    candidates = (float(f"{midpoint:.{digits}g}") for digits in range(1, 17))
    return next((candidate for candidate in candidates if low <= candidate <= high), midpoint)


def compute_linear_ticks(low: float, high: float, max_ticks: int = MAX_TICKS, min_step: float = 0.0) -> np.ndarray:
    """Return the multiples in [low, high] of a step of at least `min_step` that is 1, 2 or 5 times a power of ten."""
    min_step = max((high - low) / max_ticks, min_step)
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    return np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1) * step


def compute_log_ticks(low: float, high: float) -> np.ndarray:
    """Return the powers of ten in [low, high], and on a short range also their multiples by 2 and 5."""
    powers = 10.0 ** np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = np.outer(powers, [1, 2, 5] if high < 150 * low else [1]).ravel()
    values = values[(low <= values) & (values <= high)]
    return values[:: math.ceil(len(values) / (MAX_TICKS + 1))]
