"""Parsing of formatted numbers, such as 1,234.50, 1.234,50, (12), 12-, 7% and $5, and widening of float32 values.

A float32 is widened by its shortest decimal form, so that 0.7 is equal in float32, float64 and a CSV file.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.numerics import kernel
from fuzzy_core.parsing.notation import DecimalMark
from fuzzy_core.parsing.text import keep_where, match_regex

THOUSANDS_SEPARATORS: dict[str, DecimalMark] = {".": ",", ",": "."}
# A mark that could as well separate thousands, as in 1.234.
AMBIGUOUS_NUMBER_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"

FORMATTED_NUMBER_PATTERN = (
    r"^(?P<before>[-+(\p{Sc} ]*)(?P<digits>[\d.,](?:[\d.,' ]*[\d.,])?)(?P<power>[eE][-+]?\d+)?(?P<after>[-)%\p{Sc} ]*)$"
)
SIGN_PATTERN = r"^(\+?#%?|-#%?|#-|\(#%?\))$"

_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(64)])
_FLOAT32_EXACT_INTEGERS = 2.0**24


def build_digits_pattern(mark: str) -> str:
    """Return a regex for digits with the decimal `mark`: ungrouped, in thousands, or with Indian grouping."""
    point, group = rf"[{mark}]", rf"[{THOUSANDS_SEPARATORS[mark]}]"
    integer = rf"\d*|\d{{1,3}}([ ']\d{{3}})+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return rf"^({integer})({point}\d*)?$"


class NumberParser:
    """Split text into the digits, sign, exponent and unit of a number."""

    def __init__(self, text: pa.Array) -> None:
        text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKC"), r"[\x{2212}\x{2013}]", "-")
        text = pc.replace_substring(text, "\u2019", "'")
        before, digits, self._exponent, after = pc.extract_regex(text, FORMATTED_NUMBER_PATTERN).flatten()
        affixes = pc.binary_join_element_wise(before, after, "#")
        signs = pc.replace_substring_regex(affixes, r"[\p{Sc} ]", "")
        self.is_percent = match_regex(signs, "%")
        self._is_negative = match_regex(signs, r"[-(]")
        self._infinities = pc.cast(keep_where(text, match_regex(text, r"(?i)^[-+]?inf(inity)?$")), pa.float64())
        well_formed = pc.and_(match_regex(signs, SIGN_PATTERN), match_regex(digits, r"\d"))
        is_percent_with_exponent = pc.and_(self.is_percent, match_regex(self._exponent, "."))
        self.digits = keep_where(digits, pc.and_not(well_formed, is_percent_with_exponent))
        self.is_currency_first = match_regex(before, r"\p{Sc}")
        self.currencies = pc.replace_substring_regex(affixes, r"\P{Sc}", "")

    def parse_values(self, mark: str) -> pa.Array:
        """Parse each cell with the decimal `mark`. Invalid cells become null."""
        digits = keep_where(self.digits, match_regex(self.digits, build_digits_pattern(mark)))
        digits = pc.replace_substring_regex(digits, rf"[ '{THOUSANDS_SEPARATORS[mark]}]", "")
        digits = pc.replace_substring(digits, mark, ".")
        # Apply the percent sign as an exponent, so that 12.3% equals 0.123 exactly.
        exponent = pc.if_else(self.is_percent, "e-2", self._exponent)
        magnitude = pc.cast(pc.binary_join_element_wise(digits, exponent, ""), pa.float64())
        return pc.coalesce(pc.if_else(self._is_negative, pc.negate(magnitude), magnitude), self._infinities)


def widen_floats(values: np.ndarray, constants: tuple[float, ...] = ()) -> np.ndarray:
    """Convert a float32 or float16 vector to float64. A value that is the rounding of a constant becomes it."""
    if values.dtype == np.float16:
        distinct, indices = np.unique(values, return_inverse=True)
        return distinct.astype(str).astype(np.float64)[indices]
    widened = values.astype(np.float64)
    restore_decimals(widened[None], np.array([constants], np.float64))
    return widened


@kernel
def restore_decimals(values: np.ndarray, constants: np.ndarray) -> None:
    """Apply `widen_floats` in place to `values` [column, row], given `constants` [column, constant] padded with NaN."""
    for column in range(len(values)):
        for row in range(values.shape[1]):
            value = values[column, row]
            restored = _find_shortest_decimal(value)
            for constant in constants[column]:
                if np.float32(constant) == value:
                    restored = constant
                    break
            values[column, row] = restored


@kernel
def has_float32_rounding(values: np.ndarray) -> bool:
    """Check whether a plain cast from float32 may have added digits to any of `values` [column, row]."""
    for value in values.ravel():
        if np.float32(value) == value and (
            abs(value) > _FLOAT32_EXACT_INTEGERS or _find_shortest_decimal(value) != value
        ):
            return True
    return False


@kernel
def _find_shortest_decimal(value: float) -> float:
    """Return the decimal with the fewest digits that rounds to this float32. Six digits cover all shorter ones."""
    if not np.isfinite(value) or (abs(value) <= _FLOAT32_EXACT_INTEGERS and value == np.rint(value)):
        return value
    exponent = math.floor(math.log10(abs(value)))
    for decimal_count in range(5 - exponent, 9 - exponent):
        scale = _POWERS_OF_TEN[abs(decimal_count)]
        candidate = np.rint(value * scale) / scale if decimal_count >= 0 else np.rint(value / scale) * scale
        if np.float32(candidate) == value:
            return candidate
    return value
