"""SQL dialects: function names, types, casts, and the binding of names inside an expression."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from typing import Literal

from fuzzy_core.dataset.targets import Label
from fuzzy_core.errors import InputError

DialectName = Literal["sqlite", "postgresql", "duckdb"]
UNIX_EPOCH_JULIAN_DAY = 2440587.5
MAX_SQL_OPERANDS = 100  # SQLite allows 127 arguments in a call, and 1,000 chained operators.

SelectList = dict[str, str]  # The expressions of one SELECT, by column name.
ToLocalTime = Callable[[str], str]  # Maps an expression in Unix seconds to one in local seconds.
SqlStage = dict[str, str]  # Expressions by name. Each may refer to the names of previous stages as s.name.


def _quote_text(text: str, quote: str) -> str:
    if "\0" in text:
        raise InputError(f"{text!r} holds a NUL character, which SQL cannot express.")
    return quote + text.replace(quote, quote * 2) + quote


def quote_identifier(name: str) -> str:
    return _quote_text(name, '"')


def format_literal(value: Label) -> str:
    if isinstance(value, str):
        return _quote_text(value, "'")
    if isinstance(value, bool):
        return str(value).upper()
    return f"({value})" if value < 0 else str(value)


def _reduce_operands(operands: Sequence[str], join: Callable[[Sequence[str]], str]) -> str:
    """Apply `join` recursively to batches of at most `MAX_SQL_OPERANDS` operands."""
    while len(operands) > 1:
        batches = batched(operands, MAX_SQL_OPERANDS, strict=False)
        operands = [join(batch) if len(batch) > 1 else batch[0] for batch in batches]
    return operands[0]


def build_function_call(function: str, operands: Sequence[str], whitespace: str = " ") -> str:
    return _reduce_operands(operands, lambda batch: f"{function}({f',{whitespace}'.join(batch)})")


def join_operands(operator: str, operands: Sequence[str], whitespace: str = " ") -> str:
    return _reduce_operands(operands, lambda batch: f"({f'{whitespace}{operator} '.join(batch)})")


def forward_columns(names: Iterable[str]) -> SelectList:
    return {name: name for name in names}


def _forward_stage_names(stages: Sequence[SqlStage], result: str) -> Iterator[SqlStage]:
    """Yield each stage, extended with the previous names that later stages or `result` refer to."""
    bound: SqlStage = {}
    for index, stage in enumerate(stages):
        later = " ".join([*(expr for other in stages[index + 1 :] for expr in other.values()), result])
        yield {name: expr for name, expr in bound.items() if expr in later} | stage
        bound |= {name: f"s.{name}" for name in stage}


class Dialect(ABC):
    float_type = "DOUBLE PRECISION"
    max_function = "GREATEST"
    min_function = "LEAST"
    char_function = "CHR"
    has_float32 = True
    max_identifier_bytes: int | None = None

    def format_float(self, value: float) -> str:
        return format_literal(float(value))

    def to_lowercase(self, text: str) -> str:
        """Lowercase at least the ASCII letters of `text`, in any locale."""
        return f"LOWER({text})"

    def compose_stages(self, stages: Sequence[SqlStage], result: str) -> str:
        """Combine `stages` and `result` into one expression. OFFSET prevents the database from inlining the stages."""
        selects = []
        for index, stage in enumerate(_forward_stage_names(stages, result)):
            columns = ", ".join(f"{expr} AS {name}" for name, expr in stage.items())
            selects.append(f"s{index} AS (SELECT {columns}{f' FROM s{index - 1} s' if index else ''} LIMIT 1 OFFSET 0)")
        return "(WITH " + ",\n        ".join(selects) + f"\n        SELECT {result} FROM s{len(stages) - 1} s)"

    def cast_to_hours(self, cell: str) -> str:
        return f"CAST(EXTRACT(EPOCH FROM CAST({cell} AS TIME)) AS {self.float_type}) / 3600"

    def build_epoch_day(self, year: str, month: str, day: str, otherwise: str) -> str:
        """Return the days since 1970. An invalid date evaluates `otherwise` or raises a database error."""
        return f"COALESCE(MAKE_DATE({year}, {month}, {day}) - DATE '1970-01-01', {otherwise})"

    def parse_float(self, text: str, otherwise: str) -> str:
        """Parse an unformatted number. Invalid `text` evaluates `otherwise` or raises a database error."""
        return f"CAST({text} AS {self.float_type})"

    @abstractmethod
    def cast_to_float(self, cell: str) -> str:
        """Convert a typed cell to a double: a float32 by its shortest decimal form, and a duration to days."""

    @abstractmethod
    def cast_to_days(self, cell: str, to_local_time: ToLocalTime) -> str:
        """Convert a typed date to days since 1970. `to_local_time` applies only to a type with a time zone."""

    @abstractmethod
    def is_text(self, cell: str, kind: str) -> str:
        """Test whether `cell` must be parsed as text, because the cast for `kind` could misread it."""

    @abstractmethod
    def build_error(self, message: str) -> str:
        """Return an expression that aborts the query with `message`."""


class SQLiteDialect(Dialect):
    float_type = "REAL"
    max_function = "MAX"
    min_function = "MIN"
    char_function = "CHAR"
    has_float32 = False

    def cast_to_float(self, cell: str) -> str:
        return f"CAST({cell} AS REAL)"

    def cast_to_days(self, cell: str, to_local_time: ToLocalTime) -> str:
        message = f"'Cannot read a number as a date. Convert it with DATETIME(): ' || {cell}"
        is_text = f"TYPEOF({cell}) IN ('text', 'null')"
        return f"CASE WHEN {is_text} THEN {self._parse_iso_date(cell)} ELSE {self.build_error(message)} END"

    def _parse_iso_date(self, text: str) -> str:
        return f"ROUND((JULIANDAY({text}) - {UNIX_EPOCH_JULIAN_DAY}) * 86400000) / 86400000"

    def cast_to_hours(self, cell: str) -> str:
        return "NULL"

    def build_epoch_day(self, year: str, month: str, day: str, otherwise: str) -> str:
        iso = f"PRINTF('%04d-%02d-%02d', {year}, {month}, {day})"
        return f"CASE WHEN DATE({iso}, '+0 days') = {iso} THEN {self._parse_iso_date(iso)} ELSE {otherwise} END"

    def parse_float(self, text: str, otherwise: str) -> str:
        # A bare CAST would turn any word into 0.
        infinite = f"WHEN {text} IN ('inf', 'infinity') THEN 9e999 WHEN {text} IN ('-inf', '-infinity') THEN -9e999"
        return f"CASE WHEN CAST({text} AS NUMERIC) = {text} THEN CAST({text} AS REAL) {infinite} ELSE {otherwise} END"

    def is_text(self, cell: str, kind: str) -> str:
        if kind == "date":  # SQLite has no date type, so ISO dates skip the text parser.
            # A modifier normalises 2023-02-30 to 2023-03-02, so only a valid date equals its own normal form.
            normal_forms = f"DATE({cell}, '+0 days'), DATETIME({cell}, '+0 days')"
            return f"TYPEOF({cell}) = 'text' AND NOT COALESCE(REPLACE({cell}, 'T', ' ') IN ({normal_forms}), 0)"
        return f"TYPEOF({cell}) = 'text'" if kind == "number" else f"{cell} IS NOT NULL"

    def build_error(self, message: str) -> str:
        return f"JSON_EXTRACT('{{}}', {message})"  # An invalid path is the only error that echoes its text.


class PostgreSQLDialect(Dialect):
    max_identifier_bytes = 63

    def to_lowercase(self, text: str) -> str:
        return f'LOWER({text} COLLATE "C")'

    def cast_to_float(self, cell: str) -> str:
        """Cast through text, because every branch must be valid for any column type when the query is parsed."""
        text = f"CAST({cell} AS TEXT)"
        return (
            f"CASE {self._get_base_type(cell)} "
            f"WHEN 'boolean'::REGTYPE THEN CAST(CAST({text} AS BOOLEAN) AS INTEGER) "
            f"WHEN 'money'::REGTYPE THEN CAST(CAST({text} AS MONEY) AS NUMERIC) "
            f"WHEN 'interval'::REGTYPE THEN {self._extract_seconds(text, 'INTERVAL')} / 86400 "
            f"ELSE NULLIF(CAST({text} AS {self.float_type}), 'NaN') END"
        )

    def cast_to_days(self, cell: str, to_local_time: ToLocalTime) -> str:
        zoned = to_local_time(self._extract_seconds(cell, "TIMESTAMPTZ"))
        is_zoned = f"{self._get_base_type(cell)} = 'timestamptz'::REGTYPE"
        return f"CASE WHEN {is_zoned} THEN {zoned} ELSE {self._extract_seconds(cell, 'TIMESTAMP')} END / 86400"

    def _extract_seconds(self, value: str, type_name: str) -> str:
        return f"CAST(EXTRACT(EPOCH FROM CAST({value} AS {type_name})) AS {self.float_type})"

    def _get_base_type(self, cell: str) -> str:
        """Return the type of `cell`. COALESCE resolves a domain to its base type."""
        return f"PG_TYPEOF(COALESCE({cell}, NULL))"

    def is_text(self, cell: str, kind: str) -> str:
        return f"{self._get_base_type(cell)} IN ('text'::REGTYPE, 'varchar'::REGTYPE, 'bpchar'::REGTYPE)"

    def build_error(self, message: str) -> str:
        return f"CAST({message} AS INTEGER)"


class DuckDBDialect(Dialect):
    def format_float(self, value: float) -> str:
        """Add an exponent, because the literal would otherwise be a DECIMAL, which rounds differently."""
        text = repr(float(value))
        text += "" if "e" in text else "e0"
        return f"({text})" if text.startswith("-") else text

    def compose_stages(self, stages: Sequence[SqlStage], result: str) -> str:
        """Transform a list of one struct. DuckDB would turn a subquery into a join, which reorders the rows."""
        first, *records = (
            "{" + ", ".join(f"{name}: {expr}" for name, expr in stage.items()) + "}"
            for stage in _forward_stage_names(stages, result)
        )
        steps = "".join(f",\n        LAMBDA s: {record})" for record in (*records, result))
        return f"{'LIST_TRANSFORM(' * len(stages)}[{first}]{steps}[1]"

    def cast_to_float(self, cell: str) -> str:
        text = f"CAST({cell} AS VARCHAR)"
        return (
            f"NULLIF(CASE WHEN TYPEOF({cell}) = 'FLOAT' THEN CAST({text} AS DOUBLE) "
            f"WHEN TYPEOF({cell}) = 'INTERVAL' THEN EPOCH(CAST({text} AS INTERVAL)) / 86400 "
            f"ELSE CAST({cell} AS DOUBLE) END, 'NaN')"
        )

    def cast_to_days(self, cell: str, to_local_time: ToLocalTime) -> str:
        zoned = to_local_time(f"EPOCH_US(CAST({cell} AS TIMESTAMPTZ)) / 1e6")
        naive = f"EPOCH_US(CAST({cell} AS TIMESTAMP)) / 86400e6"
        return f"CASE WHEN TYPEOF({cell}) LIKE '%TIME ZONE' THEN ({zoned}) / 86400 ELSE {naive} END"

    def is_text(self, cell: str, kind: str) -> str:
        return f"TYPEOF({cell}) = 'VARCHAR' OR TYPEOF({cell}) LIKE 'ENUM%'"

    def build_error(self, message: str) -> str:
        return f"ERROR({message})"


DIALECTS: dict[str, Dialect] = {"sqlite": SQLiteDialect(), "postgresql": PostgreSQLDialect(), "duckdb": DuckDBDialect()}
