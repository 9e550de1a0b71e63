"""A column's text format in the training table: missing markers, decimal mark, date order and time zone.

The model stores it, so that new data is parsed identically. Dates are held as local time in the training zone.
"""

from collections.abc import Collection
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SECONDS_PER_DAY = 86_400
TRANSITION_DAYS = (-25_567, 47_482)  # The years 1900 to 2099.

DecimalMark = Literal[".", ","]
DateOrder = Literal["dmy", "mdy"]

DEFAULT_MISSING_MARKERS = (
    *("?", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
_METADATA_KEY = b"hedgerules.notation"


def get_zone(type_: pa.DataType) -> str | None:
    """Return the time zone of a timestamp type, or None for any other type."""
    return type_.tz if pa.types.is_timestamp(type_) else None


def to_local_time(timestamps: pa.Array, zone: str | None) -> pa.Array:
    """Convert zone-aware `timestamps` to naive ones in `zone`. Naive input is taken as UTC."""
    unit = timestamps.type.unit
    if zone is None:
        return timestamps.cast(pa.timestamp(unit))
    if zone[0] in "+-":  # Older versions of Arrow have no kernel for a fixed offset.
        seconds = int(zone[0] + "1") * (int(zone[1:3]) * 3600 + int(zone[-2:]) * 60)
        return pc.add(timestamps.cast(pa.timestamp(unit)), pa.scalar(seconds, pa.duration("s")))
    return pc.local_timestamp(timestamps.cast(pa.timestamp(unit, zone)))


def choose_zone(offset_minutes: Collection[int]) -> str | None:
    """Return the fixed zone of dates written with these UTC offsets: the offset nearest to UTC, or None for UTC."""
    offset = min(sorted(offset_minutes), key=abs, default=0)
    return f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}" if offset else None


def list_utc_offsets(zone: str | None, first_day: float, last_day: float) -> tuple[list[int], list[int]]:
    """Return the zone's transitions in Unix seconds, and its offsets in seconds before, between and after them."""

    def compute_offsets(seconds: np.ndarray) -> np.ndarray:
        local = to_local_time(pa.array(seconds, pa.timestamp("s")), zone)
        return np.asarray(local.cast(pa.int64())) - seconds

    if zone is None:
        return [], [0]
    first, last = np.clip([first_day, last_day], *TRANSITION_DAYS).astype(np.int64)
    midnights = np.arange(first, last + 1) * SECONDS_PER_DAY
    offsets = compute_offsets(midnights)
    changes = np.flatnonzero(np.diff(offsets))
    minutes = np.arange(0, SECONDS_PER_DAY + 1, 60)
    transitions = [
        int(midnights[day] + minutes[np.argmax(compute_offsets(midnights[day] + minutes) != offsets[day])])
        for day in changes
    ]
    return transitions, offsets[np.append(0, changes + 1)].tolist()


class Notation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    missing: tuple[str, ...] = DEFAULT_MISSING_MARKERS  # The missing markers.
    decimal: DecimalMark = "."
    grouped: bool = False  # Whether the other mark separated thousands.
    unit: str = ""  # "%" or a currency sign.
    unit_first: bool = False  # $5 rather than 5 $.
    date_order: DateOrder | None = None  # None if every date was ambiguous.
    months: bool = False  # Whether dates had no day, as in Dec-2011.
    zone: str | None = None  # The time zone in which dates are held, such as Asia/Tokyo or +09:00. None is UTC.

    @classmethod
    def from_field(cls, field: pa.Field) -> Notation:
        """Read the notation from the metadata of `field`. A typed column gets the defaults and its time zone."""
        notation = msgspec.json.decode((field.metadata or {}).get(_METADATA_KEY, b"{}"), type=cls)
        zone = get_zone(field.type)
        return notation if zone in (None, "UTC") else msgspec.structs.replace(notation, zone=zone)

    def to_metadata(self) -> dict[bytes, bytes]:
        return {_METADATA_KEY: msgspec.json.encode(self)}
