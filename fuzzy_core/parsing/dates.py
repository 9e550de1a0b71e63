"""Parsing of dates and times: 2024-01-31, 31.01.2024, 1/31/24 5:30 PM, 31 Jan 2024, Dec-2011, 17:48."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.parsing.notation import to_local_time
from fuzzy_core.parsing.text import keep_where, match_regex

TIMESTAMP_TYPE = pa.timestamp("us")
TIME_TYPE = pa.time64("us")
CENTURY_PIVOT = 30  # As in Excel: 29 is 2029, and 30 is 1930.

MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(MONTH_NAMES, 1) for length in (3, 4, 9)}
_CLOCK_PATTERN = r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
TIME_PATTERN = rf"^{_CLOCK_PATTERN}$"
DATE_PATTERN = (
    r"^(?P<first>\d{4}|\d\d?|[a-z]{3,9})(?P<gap>[-/. ]|\. )(?P<second>\d\d?|[a-z]{3,9})(?:[-/. ]|[,.] )"
    rf"(?P<third>\d{{4}}|\d\d?)(?:(?:t|,? +){_CLOCK_PATTERN} ?"
    r"(?P<zone>z|utc|(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
# Three short numbers are a date only as 1/2/24 or 01.02.24; 1.2.10 is a version.
NON_DATE_PATTERN = r"^\d+ \d+ |^(\d[-.]\d\d?|\d\d[-.]\d)[-.]\d\d?( |$)"
# Pairs of a month's pattern and its replacement, which is the first day of that month.
MONTH_PATTERNS = (
    (r"^((?:19|2[01])\d\d)[-/](\d\d|[a-z]{3,9})$", r"\1-\2-01"),
    (r"^(\d\d?)[-/]((?:19|2[01])\d\d)$", r"\2-\1-01"),
    (r"^([a-z]{3,9})(?:[-/ ]|[,.] )(\d{4})$", r"\2-\1-01"),
    (r"^([a-z]{3})-(\d\d)$", r"01-\1-\2"),
)


class _RegexGroups:
    """The named groups of a pattern in each cell."""

    def __init__(self, text: pa.Array, pattern: str) -> None:
        parts = pc.extract_regex(text, pattern)
        self._groups = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))

    def match_group(self, name: str, pattern: str) -> np.ndarray:
        return np.asarray(match_regex(self._groups[name], pattern))

    def parse_float(self, name: str) -> np.ndarray:
        group = self._groups[name]
        return np.asarray(pc.cast(keep_where(group, match_regex(group, r"\d")), pa.float64()).fill_null(0))

    def parse_date_field(self, name: str) -> np.ndarray:
        """Return the group's integer value or month number, or 0 if it has neither."""
        month_numbers = pc.take(
            list(MONTH_NUMBERS.values()), pc.index_in(self._groups[name], pa.array(list(MONTH_NUMBERS)))
        )
        return self.parse_float(name).astype(np.int64) + np.asarray(month_numbers.fill_null(0))

    def parse_microseconds(self) -> np.ndarray:
        """Return the microseconds since midnight."""
        hour = self.parse_float("hour")
        hour = np.where(self.match_group("half", "m"), hour % 12 + 12 * self.match_group("half", "p"), hour)
        seconds = (hour * 60 + self.parse_float("minute")) * 60 + self.parse_float("seconds")
        return np.rint(seconds * 1e6).astype(np.int64)


def parse_times(text: pa.Array) -> pa.Array:
    """Parse each cell as a time of day. Invalid cells become null."""
    parts = _RegexGroups(pc.utf8_lower(text), TIME_PATTERN)
    valid = parts.match_group("hour", ".") & (parts.parse_float("hour") < 24)
    return pa.array(parts.parse_microseconds(), TIME_TYPE, mask=~valid)


class DateParser:
    """Split text into the fields of a date."""

    def __init__(self, text: pa.Array) -> None:
        original = text = pc.utf8_lower(text)
        for pattern, first_day in MONTH_PATTERNS:
            text = pc.replace_substring_regex(text, pattern, first_day)
        self.is_month = np.asarray(pc.not_equal(text, original).fill_null(False))
        self._groups = _RegexGroups(keep_where(text, pc.invert(match_regex(text, NON_DATE_PATTERN))), DATE_PATTERN)
        self._is_year_first = self._groups.match_group("first", r"^\d{4}$")
        self.has_short_year = ~self._is_year_first & self._groups.match_group("third", r"^\d\d$")
        self.has_offset = self._groups.match_group("zone", ".")
        hours = np.abs(self._groups.parse_float("zone_hours"))
        minutes = (hours * 60 + self._groups.parse_float("zone_minutes")).astype(np.int64)
        self.offset_minutes = np.where(self._groups.match_group("zone_hours", "-"), -minutes, minutes)

    def parse_values(self, order: str, zone: str | None = None) -> pa.Array:
        """Parse each cell to local time in `zone`, or to null if invalid. `order` disambiguates 01/02/2024."""
        parts = self._groups
        first, second, third = (parts.parse_date_field(name) for name in ("first", "second", "third"))
        named_first, named_second = parts.match_group("first", "[a-z]"), parts.match_group("second", "[a-z]")
        day_first = named_second | (~named_first & ((order == "dmy") | parts.match_group("gap", r"\.")))
        year = np.where(self.has_short_year, third + np.where(third < CENTURY_PIVOT, 2000, 1900), third)
        year = np.where(self._is_year_first, first, year)
        month = np.where(self._is_year_first | day_first, second, first)
        day = np.where(self._is_year_first, third, np.where(day_first, first, second))
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        valid = (year > 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
        valid &= self._is_year_first | parts.match_group("third", r"\d\d")
        valid &= ~(named_first & named_second) & (parts.parse_float("hour") < 24)
        local = days + parts.parse_microseconds().astype("timedelta64[us]")
        timestamps = pa.array(local - self.offset_minutes.astype("timedelta64[m]"), TIMESTAMP_TYPE, mask=~valid)
        return pc.if_else(self.has_offset, to_local_time(timestamps, zone), timestamps) if zone else timestamps
