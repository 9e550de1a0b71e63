"""Column names, and the column metadata that a file's header declares."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuzzy_core.errors import InputError, format_suggestion
from fuzzy_core.parsing.text import normalize_column_name


def check_unique_names(names: Sequence[str], file: str) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            positions = " and ".join(str(position) for position, other in enumerate(names, 1) if other == name)
            raise InputError(
                f"Columns {positions} of {file} are all named {name!r}. Rename them in the file, "
                "or name every column with data.names=[...]."
            )


def find_column(requested: str, names: Sequence[str], file: str, purpose: str) -> str:
    """Return the entry of `names` that equals `requested`, or else the only one that differs by case or spacing."""
    if requested in names:
        return requested
    matches = [name for name in names if normalize_column_name(name) == normalize_column_name(requested)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    hint = format_suggestion(requested, names) or f" Its columns are {listed}."
    raise InputError(f"{file} has no column {requested!r}, {purpose}.{hint}")


@dataclass(frozen=True)
class DeclaredColumns:
    """Header metadata, which settings override. `kinds` maps some columns to "number", "date" or "category"."""

    kinds: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    weight: str | None = None
    ignore: tuple[str, ...] = ()
