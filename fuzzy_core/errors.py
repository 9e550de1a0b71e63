"""Errors for invalid input, and the size limits that input is checked against."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_COLUMNS = 10_000
MAX_CLASSES = 1_000
MAX_CATEGORIES = 250  # Per column; rarer categories are pooled.
MAX_SPECIAL_CODES = 16  # Per column.
LOW_CARDINALITY_LIMIT = 20  # The maximum number of distinct values in a low-cardinality column.
MIN_ROWS_PER_VALUE = 10  # In a high-cardinality column, rarer values are never stored or printed.
MAX_MODEL_BYTES = 256 * 2**20


class InputError(ValueError):
    """An error that the user can correct. The message names the cause and the fix."""


def format_suggestion(text: str, candidates: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for the candidate closest to `text`, or "" if none is close."""
    by_casefold = {name.casefold(): name for name in candidates}
    matches = get_close_matches(text.casefold(), by_casefold, n=1)
    return f" Did you mean {by_casefold[matches[0]]!r}?" if matches else ""
