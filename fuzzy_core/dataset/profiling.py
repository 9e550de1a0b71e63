"""Profile each input column over the whole table, and summarize the result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from fuzzy_core.dataset.categorical_profile import profile_categorical_columns
from fuzzy_core.dataset.columns import TICKS_PER_DAY, Column, ColumnKind
from fuzzy_core.dataset.messages import (
    CONFIG_HINTS,
    MAX_LISTED_COLUMNS,
    ErrorHints,
    WarningMessage,
    format_list,
    format_quoted_list,
    format_row_count,
)
from fuzzy_core.dataset.numeric_profile import (
    NumericProfile,
    WeightedValues,
    find_row_counters,
    iter_numeric_warnings,
    profile_numeric_columns,
)
from fuzzy_core.dataset.source import Rows
from fuzzy_core.dataset.targets import Label, format_label
from fuzzy_core.errors import MAX_CATEGORIES, MAX_SPECIAL_CODES, InputError, format_suggestion
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.parsing.numbers import widen_floats
from fuzzy_core.shards import Shards

SpecialValues = dict[str, list[float | str]] | None
OrderedLevels = dict[str, list[Label]] | None
MAX_EXACT_INTEGER = 2**53
MIN_FLOAT_STEPS = 2**16  # Float64 steps that larger integers must span, or else their values would collide.

LEAKAGE_THRESHOLD = 0.99  # The fraction of the majority-class error that one column must remove to be flagged.
MISSINGNESS_LEAKAGE_THRESHOLD = 0.9  # The same for a column's missingness, which is seldom a real cause.
REGRESSION_LEAKAGE_THRESHOLD = 0.9  # The same for regression strata, whose edges fall inside the bins.
LEAKAGE_MIN_ROWS_PER_BIN = 3
MAX_LISTED_CATEGORIES = 5
VALUE_FIELDS = ("low", "high", "categories", "pooled", "codes", "levels")


@dataclass(frozen=True)
class ColumnDeclarations:
    """User-declared special codes and category orders, by column."""

    special_values: Mapping[str, Sequence[float | str]] = field(default_factory=dict)
    ordered: Mapping[str, Sequence[Label]] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Mapping[str, object]) -> ColumnDeclarations:
        declared_values = (settings.get(name) for name in ("special_values", "ordered"))
        return cls(*(value if isinstance(value, Mapping) else {} for value in declared_values))

    def select_columns(self, names: Collection[str]) -> ColumnDeclarations:
        codes = {name: values for name, values in self.special_values.items() if name in names}
        return ColumnDeclarations(codes, {name: values for name, values in self.ordered.items() if name in names})


class ColumnProfiles(NamedTuple):
    columns: tuple[Column, ...]
    profiles: dict[str, WeightedValues]
    warnings: tuple[WarningMessage, ...]

    @property
    def features(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.kind not in ("identifier", "constant"))


def profile_columns(
    shards: Shards[Rows],
    sample: Shards[Rows],
    schema: pa.Schema,
    kinds: Mapping[str, ColumnKind],
    row_count: int,
    declared: ColumnDeclarations,
) -> ColumnProfiles:
    """Profile the columns in `kinds`. Ranges and categories come from all rows, and distributions from `sample`."""
    orders = {name: _validate_levels(name, levels, kinds) for name, levels in declared.ordered.items()}
    numeric_kinds = {name: kind for name, kind in kinds.items() if kind != "category" and name not in orders}
    codes = {}
    for name, declared_values in declared.special_values.items():
        _check_input_column("special_values", name, kinds)
        codes[name] = _validate_special_codes(name, declared_values, numeric_kinds, schema)
    numeric = profile_numeric_columns(shards, sample, numeric_kinds, codes)
    numeric = {
        name: each for name, each in numeric.items() if not _loses_float_precision(each, schema.field(name).type)
    }
    categorical = [name for name in kinds if name not in numeric]
    columns, warnings = profile_categorical_columns(shards, sample, categorical, row_count, orders)
    for name, each in numeric.items():
        columns[name] = each.to_column()
        warnings += iter_numeric_warnings(each, columns[name], is_declared=name in codes)
    undeclared = [numeric[name] for name in numeric if columns[name].kind == "number" and name not in codes]
    counters = find_row_counters(sample, undeclared, row_count)
    if any(column.kind not in ("identifier", "constant") for name, column in columns.items() if name not in counters):
        columns |= {name: Column(name, "identifier", blanks=columns[name].blanks) for name in counters}
    profiled = [columns[name] for name in kinds]
    profiles = {name: each.to_weighted_values() for name, each in numeric.items() if columns[name].is_numeric}
    usable = (
        replace(_convert_nullable_identifier(column), notation=Notation.from_field(schema.field(column.name)))
        for column in profiled
    )
    return ColumnProfiles(tuple(usable), profiles, (*_iter_exclusion_warnings(profiled), *warnings))


def _convert_nullable_identifier(column: Column) -> Column:
    """Turn an identifier with missing values into a column with no categories, so that rules can test for missing."""
    if column.kind == "identifier" and column.blanks:
        return Column(column.name, "category", pooled=True, blanks=True)
    return column


def _iter_exclusion_warnings(columns: Sequence[Column]) -> Iterator[WarningMessage]:
    identifiers = [column for column in columns if column.kind == "identifier"]
    reason = "many values, each in very few rows"
    by_key = {
        "identifier": (f"Left out as identifier ({reason})", [column for column in identifiers if not column.blanks]),
        "presence": (
            f"Rules may only ask whether the cell is filled, as in an identifier ({reason})",
            [column for column in identifiers if column.blanks],
        ),
        "constant": ("Left out as constant (it never varies)", [each for each in columns if each.kind == "constant"]),
    }
    for key, (prefix, excluded) in by_key.items():
        if names := [column.name for column in excluded]:
            yield WarningMessage.from_text(key, f"{prefix}: {format_quoted_list(names)}.", columns=names)


def _loses_float_precision(profile: NumericProfile, stored_type: pa.DataType) -> bool:
    """Check whether the column holds 64-bit integer codes that float64 cannot tell apart."""
    low, high = profile.range_stats[:2]
    size = max(abs(low), abs(high))
    is_large = pa.types.is_integer(stored_type) and size >= MAX_EXACT_INTEGER
    return is_large and 0 <= high - low < MIN_FLOAT_STEPS * np.spacing(size)


def _check_input_column(setting: str, name: str, inputs: Collection[str]) -> None:
    if name not in inputs:
        raise InputError(f"{setting} names {name!r}, which is not an input column.{format_suggestion(name, inputs)}")


def _validate_levels(name: str, declared_values: Sequence[Label], inputs: Collection[str]) -> list[str]:
    _check_input_column("ordered", name, inputs)
    levels = [format_label(level).strip() for level in declared_values]
    if not 2 <= len(set(levels)) == len(levels) <= MAX_CATEGORIES or "" in levels:
        raise InputError(f"ordered must give {name!r} from 2 to {MAX_CATEGORIES} different values, not {levels}.")
    return levels


def _validate_special_codes(
    name: str, values: Sequence[float | str], numeric_kinds: Mapping[str, ColumnKind], schema: pa.Schema
) -> tuple[float, ...]:
    if name not in numeric_kinds:
        raise InputError(f"special_values names {name!r}, which holds categories, not numbers or dates.")
    try:
        if numeric_kinds[name] == "date":
            codes = np.array([str(code) for code in values], "datetime64[us]").astype(np.int64) / TICKS_PER_DAY["us"]
        else:
            codes = np.array(values, float)
            if pa.types.is_float32(schema.field(name).type):
                codes = widen_floats(codes.astype(np.float32))
    except ValueError:
        codes = np.array([np.nan])
    if not np.isfinite(codes).all() or len(codes) > MAX_SPECIAL_CODES:
        example = "dates such as '9999-12-31'" if numeric_kinds[name] == "date" else "numbers"
        raise InputError(
            f"special_values must give {name!r} at most {MAX_SPECIAL_CODES} {example}, not {list(values)}."
        )
    return tuple((np.unique(codes).astype(float) + 0.0).tolist())


class Distribution(NamedTuple):
    """A column's bins, and the weight fraction in each, of shape (classes, bins). The last bin holds missing values."""

    edges: np.ndarray
    values: np.ndarray
    shares: np.ndarray
    code_shares: np.ndarray | None = None  # Shape (classes, special codes). Not included in `shares`.

    @property
    def all_shares(self) -> np.ndarray:
        """`shares`, followed by `code_shares`."""
        return self.shares if self.code_shares is None else np.hstack([self.shares, self.code_shares])

    def compute_relevance(self) -> float:
        return compute_mutual_information(self.all_shares)

    def has_target_leakage(self, row_count: int, threshold: float = LEAKAGE_THRESHOLD) -> bool:
        return _exceeds_error_reduction(self.all_shares, row_count, threshold)

    def has_missingness_leakage(self, row_count: int) -> bool:
        missing = self.shares[:, -1]
        shares = np.column_stack([missing, self.all_shares.sum(axis=1) - missing])
        return _exceeds_error_reduction(shares, row_count, MISSINGNESS_LEAKAGE_THRESHOLD)


def compute_mutual_information(shares: np.ndarray) -> float:
    """Compute the mutual information of class and bin from joint frequencies of shape (classes, bins)."""
    expected = shares.sum(axis=1, keepdims=True) * shares.sum(axis=0)
    is_positive = shares > 0
    return float((shares[is_positive] * np.log(shares[is_positive] / expected[is_positive])).sum())


def _exceeds_error_reduction(shares: np.ndarray, row_count: int, threshold: float) -> bool:
    if row_count < LEAKAGE_MIN_ROWS_PER_BIN * np.count_nonzero(shares.sum(axis=0)):
        return False
    baseline_error = 1 - shares.sum(axis=1).max()
    return bool(1 - shares.max(axis=0).sum() <= (1 - threshold) * baseline_error)


@dataclass(frozen=True)
class DatasetSummary:
    """A profiled table. `columns` and `distributions` cover all inputs, so outputs must filter by `used_columns`."""

    target: str
    class_rows: dict[str, int]
    unlabelled: int
    columns: tuple[Column, ...]
    distributions: dict[str, Distribution]  # From a sample, for every column that rules may use.
    profiling_warnings: tuple[str, ...] = ()
    learner_warnings: tuple[str, ...] = ()
    used_columns: frozenset[str] = frozenset()  # The columns that the fitted model's rules use.
    is_regression: bool = False  # If true, `class_rows` counts the target's strata.
    hints: ErrorHints = CONFIG_HINTS

    @property
    def rows(self) -> int:
        return sum(self.class_rows.values())

    @property
    def notices(self) -> list[str]:
        return [*self._iter_data_warnings(), *self.learner_warnings]

    def _iter_data_warnings(self) -> Iterator[str]:
        outcome = "target" if self.is_regression else "class"
        if self.unlabelled:
            text = f"Left out {format_row_count(self.unlabelled)} with no {outcome} or no weight."
            yield WarningMessage.from_text("unlabelled", text, rows=self.unlabelled)
        yield from self.profiling_warnings
        hint = f"If it is not known when the decision is made, {self.hints.exclude_column}."
        threshold = REGRESSION_LEAKAGE_THRESHOLD if self.is_regression else LEAKAGE_THRESHOLD
        for name, distribution in self.distributions.items():
            is_leak = distribution.has_target_leakage(self.rows, threshold)
            if is_leak or distribution.has_missingness_leakage(self.rows):
                qualifier = "" if is_leak else " in most rows, by being filled or blank"
                text = f"Column {name!r} alone gives the {outcome} away{qualifier}. {hint}"
                yield WarningMessage.from_text("giveaway", text, column=name)

    def to_text(self) -> str:
        classes = [f"{_escape_unprintable(label)} ({count:,})" for label, count in self.class_rows.items()]
        target = f"Classes in {self.target!r}: {format_list(classes, 12)}"
        if self.is_regression:
            target = f"The target is the number in {self.target!r}."
        lines = [f"{self.rows:,} rows, {len(self.columns):,} input columns. {target}"]
        listed = self.columns[:MAX_LISTED_COLUMNS]
        width = max((len(_escape_unprintable(column.name)) for column in listed), default=0)
        for column in listed:
            describe = describe_column_values if column.name in self.used_columns else describe_column_type
            lines.append(f"  {_escape_unprintable(column.name):<{width}}  {column.kind:<10}  {describe(column)}")
        if len(self.columns) > len(listed):
            lines.append(f"  and {len(self.columns) - len(listed):,} more")
        return "\n".join(lines)


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def copy_column_values(column: Column, profiled: Column) -> Column:
    """Return `column` with the kind, range and categories of `profiled`."""
    return replace(column, **{field: getattr(profiled, field) for field in ("kind", "blanks", "whole", *VALUE_FIELDS)})


def redact_column_values(column: Column) -> Column:
    empty = Column(column.name, column.kind)
    return replace(column, **{field: getattr(empty, field) for field in VALUE_FIELDS})


def describe_column_type(column: Column) -> str:
    """Describe a column's type without disclosing any value."""
    if column.kind == "category":
        count = len(column.categories)
        if not count:
            return "filled or blank" if column.pooled else "categories"
        description = f"{count} {'ordered ' * bool(column.levels)}{'category' if count == 1 else 'categories'}"
    elif column.kind == "date":
        description = "days" if column.whole else "days and times"
    elif column.kind == "number":
        description = "whole numbers" if column.whole else "numbers with fractions"
    elif column.kind == "time":
        description = "times of day"
    else:
        return "left out"
    return description + (", with blanks" if column.blanks else "")


def describe_column_values(column: Column) -> str:
    """Describe a column's range or first categories, or only its type if they were redacted."""
    if column.low is not None and column.high is not None:
        ends = [end if column.kind == "date" else float(f"{end:.7g}") for end in (column.low, column.high)]
        description = " to ".join(map(column.format_value, ends))
    elif column.categories:
        description = format_quoted_list(column.categories, MAX_LISTED_CATEGORIES)
    else:
        return describe_column_type(column)
    if column.codes:
        description += f", special codes {format_list([column.format_value(code) for code in column.codes])}"
    return description + (", with blanks" if column.blanks else "")
