"""Category matching that tolerates reformatting by other programs: 7 as 7.0, 02134 as 2134, true as TRUE or 1."""

import math
import re
from collections.abc import Sequence

from fuzzy_core.parsing.text import normalize_text

BOOLEAN_PAIRS = (("false", "true"), ("0", "1"), ("f", "t"), ("no", "yes"), ("n", "y"))
# pandas writes the interval (0, 5] as (0.0, 5.0] if its column has a null.
INTERVAL_ZEROS = {".0, ": ", ", ".0]": "]", ".0)": ")"}
_NUMBER_PATTERN = re.compile(r"(-?\d+)(?:\.(\d+)|,(\d\d?|\d{4,}))?", re.ASCII)  # 1,000 may be a thousand.
# Arrow's format for a long integer code that is stored as a float.
_LARGE_FLOAT_PATTERN = re.compile(r"-?\d(\.\d+)?e\+1[0-5]", re.ASCII)


def canonicalize_category(text: str) -> str:
    """Normalize the letter case, the Unicode form and a number's leading and trailing zeros."""
    text = text.lower() if text.isascii() else normalize_text(text).casefold()
    if text.startswith(("(", "[")):
        for old, new in INTERVAL_ZEROS.items():
            text = text.replace(old, new)
    if not text[-1:].isdigit():
        return text
    if _LARGE_FLOAT_PATTERN.fullmatch(text):
        text = f"{float(text):f}"
    if not (number := _NUMBER_PATTERN.fullmatch(text)):
        return text
    decimals = (number[2] or number[3] or "").rstrip("0")
    return f"{number[1]}.{decimals}".removesuffix(".").lstrip("0") or "0"


class CategoryEncoder:
    """Map text to a category's code, or to NaN if it is missing.

    `exact_codes`, keyed by the text, take precedence over `canonical_codes`, keyed by its canonical form. In both, a
    category overrides a `missing` marker. With `case_only`, the canonical form is just the case-folded text.
    """

    def __init__(self, categories: Sequence[str], missing: Sequence[str], case_only: bool = False) -> None:
        codes = {text: code for code, text in enumerate(categories)}
        self.other_code = len(categories)
        self.canonicalize = str.casefold if case_only else canonicalize_category
        self.exact_codes = dict.fromkeys(["", *missing], math.nan) | codes
        self.canonical_codes: dict[str, float] = {}
        for text, code in codes.items():
            self.canonical_codes.setdefault(self.canonicalize(text), code)
        self.canonical_codes |= codes if case_only else self._build_boolean_aliases()
        numeric_markers = map(self.canonicalize, filter(_NUMBER_PATTERN.fullmatch, missing))
        self.canonical_codes = dict.fromkeys(numeric_markers, math.nan) | self.canonical_codes

    def get_code(self, text: str | None) -> float:
        text = (text or "").strip()
        code = self.exact_codes.get(text)
        return self.canonical_codes.get(self.canonicalize(text), self.other_code) if code is None else code

    def _build_boolean_aliases(self) -> dict[str, float]:
        """Map true and false to any boolean pair of categories, and any boolean pair to true and false."""
        pair = next((pair for pair in BOOLEAN_PAIRS if set(pair) == set(self.canonical_codes)), None)
        if pair is None:
            return {}
        alias_pairs = BOOLEAN_PAIRS if pair == BOOLEAN_PAIRS[0] else BOOLEAN_PAIRS[:1]
        return {
            alias: self.canonical_codes[category]
            for other in alias_pairs
            for category, alias in zip(pair, other, strict=True)
        }
