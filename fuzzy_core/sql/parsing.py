"""The SQL equivalent of `fuzzy_core.parsing`. It uses TRIM and LIKE, because SQLite has no regular expressions."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import batched
from string import ascii_lowercase, digits

import numpy as np

from fuzzy_core.dataset.columns import Column
from fuzzy_core.parsing.categories import INTERVAL_ZEROS, canonicalize_category
from fuzzy_core.parsing.dates import CENTURY_PIVOT, MONTH_NAMES
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.parsing.numbers import widen_floats
from fuzzy_core.sql.dialects import Dialect, SQLiteDialect, SqlStage, format_literal

DIGITS_LITERAL = format_literal(digits)
CURRENCY_SYMBOLS = "$€£¥₹₫₩₽₺₪₦₱฿"  # For a column that had no sign in training.
MAX_NESTED_CALLS = 12  # SQLite's parser allows a nesting depth of about 30.
_SIGN_FORMS = ("#", "#%", "+#", "+#%", "-#", "-#%", "#-", "(#)", "(#%)")  # See SIGN_PATTERN.
_PLACEHOLDERS = ("none", "null", "nil", "nan", "-nan", "+nan", "na", "na.", "n.a", "n.a.", "n/a", "n/a.")


def build_column_expressions(
    stored: str, alias: str, column: Column, sql: Dialect, cuts: Iterable[float] = ()
) -> tuple[str, str]:
    """Return two expressions: one parses the `stored` cell, and one encodes its result, named `alias`, for scoring.

    `cuts` are the values at which a condition on `column` steps between 0 and 1.
    """
    text = _normalize_whitespace(stored, sql)
    if column.kind == "category":
        return text, _build_category_expression(alias, column, sql)
    casts: dict[str, Callable[[str], str]] = {
        "number": sql.cast_to_float,
        "date": partial(sql.cast_to_days, to_local_time=partial(_to_local_time, column)),
        "time": sql.cast_to_hours,
    }
    parsers = {"number": _build_number_parser, "date": _build_date_parser, "time": _build_time_parser}
    cast_value = casts[column.kind]
    stages, result = parsers[column.kind](column, sql)
    stages = [{"cell": text}, {"t": _nullify_missing(column, sql)}, *stages]
    parsed = sql.compose_stages(stages, f"CASE WHEN s.t IS NOT NULL THEN {result} END")
    value = f"CASE WHEN {sql.is_text(stored, column.kind)} THEN\n      {parsed}\n      ELSE {cast_value(stored)} END"
    replacements = {} if column.kind != "number" else _map_float32_roundings(column, cuts, sql)
    replacements |= dict.fromkeys(filter(math.isfinite, column.missing_values), "NULL")
    cases = " ".join(f"WHEN {sql.format_float(old)} THEN {new}" for old, new in replacements.items())
    return value, f"CASE {alias} {cases} ELSE {alias} END" if cases else alias


def _map_float32_roundings(column: Column, cuts: Iterable[float], sql: Dialect) -> dict[float, str]:
    """Map the float32 rounding of each missing marker, special code or cut to the expression of that constant.

    A database without a float32 type holds 0.7 as 0.699999988, and the others read it by its shortest decimal form.
    """
    replacements = {}
    for constant in (*cuts, *column.codes, *column.missing_values):
        if abs(constant) < float(np.finfo(np.float32).max):
            narrow = np.array([constant], np.float32)
            rounded = float((widen_floats(narrow) if sql.has_float32 else narrow)[0])
            is_marker = constant in column.missing_values
            # An integer near a cut or a code may be a distinct value in a column of another type.
            if rounded != constant and (is_marker or not rounded.is_integer()):
                replacements[rounded] = "NULL" if is_marker else sql.format_float(constant)
    return replacements


def _to_local_time(column: Column, seconds: str) -> str:
    """Convert an expression in Unix `seconds` to local time in the column's zone."""
    transitions, offsets = column.utc_offsets
    cases = " ".join(f"WHEN {seconds} < {end} THEN {offset}" for end, offset in zip(transitions, offsets, strict=False))
    offset = f"CASE {cases} ELSE {offsets[-1]} END" if cases else format_literal(offsets[0])
    return f"{seconds} + {offset}" if column.zone else seconds


def _normalize_whitespace(stored: str, sql: Dialect) -> str:
    spaces = " || ".join(["' '", *(f"{sql.char_function}({ord(space)})" for space in "\t\n\r")])
    text = _build_replace_calls(f"CAST({stored} AS TEXT)", {"\xa0": " "})
    return f"TRIM({text}, {spaces})"


def _build_replace_calls(text: str, replacements: Mapping[str, str]) -> str:
    for old, new in replacements.items():
        text = f"REPLACE({text}, {format_literal(old)}, {format_literal(new)})"
    return text


def _build_replace_stages(replacements: Mapping[str, str]) -> list[SqlStage]:
    """Apply `replacements` with REPLACE, which unlike TRANSLATE is correct where the database treats text as bytes."""
    batches = batched(replacements.items(), MAX_NESTED_CALLS, strict=False)
    return [{"t": _build_replace_calls("s.t", dict(batch))} for batch in batches]


def _format_literal_list(texts: Iterable[str]) -> str:
    return ", ".join(map(format_literal, dict.fromkeys(texts)))


def _nullify_missing(column: Column, sql: Dialect) -> str:
    markers = _format_literal_list((*DEFAULT_MISSING_MARKERS, *column.missing_markers))
    lower = sql.to_lowercase("s.cell")
    is_present = f"s.cell NOT IN ({markers}) AND {lower} NOT IN ({_format_literal_list(_PLACEHOLDERS)})"
    return f"CASE WHEN {is_present} AND TRIM(s.cell, '-.\u2013\u2014') <> '' THEN {lower} END"


def _build_parse_error(column: Column, sql: Dialect) -> str:
    # If the notation is unknown, any text may be a missing marker.
    if column.notation is None and isinstance(sql, SQLiteDialect):
        return "NULL"
    return sql.build_error(f"{format_literal(f'Cannot read a {column.kind} in {column.name}: ')} || s.cell")


def _extract_prefix(characters: str) -> str:
    """Return the longest prefix of `s.t` that consists of `characters`."""
    return f"SUBSTR(s.t, 1, LENGTH(s.t) - LENGTH(LTRIM(s.t, {characters})))"


def _build_category_expression(text: str, column: Column, sql: Dialect) -> str:
    """Return the SQL equivalent of `CategoryEncoder.get_code`."""

    def format_cases(codes: Mapping[str, float]) -> str:
        return " ".join(f"WHEN {format_literal(key)} THEN {'NULL' if math.isnan(c) else c}" for key, c in codes.items())

    encoder, other = column.category_encoder, str(column.other_code)
    if encoder.canonical_codes:
        stages = [{"t": sql.to_lowercase(text)}, *_build_replace_stages(_build_casefold_map(column.categories))]
        if not column.case_only and any(key.startswith(("(", "[")) for key in encoder.canonical_codes):
            interval = _build_replace_calls("s.t", INTERVAL_ZEROS)
            stages.append({"t": f"CASE WHEN SUBSTR(s.t, 1, 1) IN ('(', '[') THEN {interval} ELSE s.t END"})
        if not column.case_only and any(key[-1:].isdigit() for key in encoder.canonical_codes):
            stages += _build_zero_trim_stages()
        other = sql.compose_stages(stages, f"CASE s.t {format_cases(encoder.canonical_codes)} ELSE {other} END")
    return f"CASE COALESCE({text}, '') {format_cases(encoder.exact_codes)}\n      ELSE {other} END"


def _build_casefold_map(categories: Iterable[str]) -> dict[str, str]:
    """Map the case variants and decomposed forms of the non-ASCII letters in `categories`, longest first.

    A database's own LOWER depends on its locale.
    """
    text = unicodedata.normalize("NFC", " ".join(categories))
    folded = text.casefold()
    letters = set(text + folded + "ß" * ("ss" in folded) + "ς" * ("\u03c3" in folded))
    forms = {}
    for letter in (letter for letter in letters if not (letter.isascii() or letter.isspace())):
        for case in (letter, letter.lower(), letter.upper()):
            for form in (case, unicodedata.normalize("NFD", case)):
                if not form.isascii() and canonicalize_category(form) == canonicalize_category(letter):
                    # A to Z are in lower case by now.
                    forms[form.encode().lower().decode()] = canonicalize_category(letter)
    return {form: forms[form] for form in sorted(forms, key=lambda form: (-len(form), form)) if form != forms[form]}


def _build_zero_trim_stages() -> list[SqlStage]:
    """Normalize a number's decimal mark and zeros, as `canonicalize_category` does."""
    mark = f"TRIM(LTRIM(s.t, '-'), {DIGITS_LITERAL})"
    return [
        {"t": f"CASE WHEN {mark} = ',' AND s.t NOT LIKE '%,___' THEN REPLACE(s.t, ',', '.') ELSE s.t END"},
        {"t": f"CASE WHEN {mark} = '.' AND s.t NOT LIKE '%.' THEN RTRIM(RTRIM(s.t, '0'), '.') ELSE s.t END"},
        {"t": f"CASE WHEN {mark} IN ('', '.') THEN COALESCE(NULLIF(LTRIM(s.t, '0'), ''), '0') ELSE s.t END"},
    ]


def _build_number_parser(column: Column, sql: Dialect) -> tuple[list[SqlStage], str]:
    signs = column.unit.strip("%") if column.unit else CURRENCY_SYMBOLS
    replacements = dict.fromkeys([*signs, *"'\u2019\u202f\u2009"], " ") | {"\u2212": "-", "\u2013": "-"}
    cases = ["WHEN s.t LIKE '%.%,%' OR s.t LIKE '%.%.%' THEN ','", "WHEN s.t LIKE '%,%.%' OR s.t LIKE '%,%,%' THEN '.'"]
    for sign in (",", "."):
        if (mark := column.infer_decimal_mark(sign) or ".") != sign:
            shapes = " OR ".join(f"s.digits LIKE '{'_' * width}{sign}___'" for width in (1, 2, 3))
            cases.append(f"WHEN ({shapes}) AND s.digits NOT LIKE '0%' AND s.t NOT LIKE '%e%' THEN '{mark}'")
    stages = [
        *_build_replace_stages(replacements),
        {"digits": "TRIM(s.t, '()+-% ')"},
        {"signs": "REPLACE(REPLACE(s.t, s.digits, '#'), ' ', '')", "t": "REPLACE(s.t, ' ', '')"},
        {"t": "CASE WHEN s.t LIKE '(%)' OR s.t LIKE '%-' THEN '-' || TRIM(s.t, '()-') ELSE s.t END"},
        {"mark": f"CASE {' '.join(cases)} WHEN s.t LIKE '%,%' THEN ',' ELSE '.' END"},
        *_validate_number(),
        {"t": "CASE s.mark WHEN ',' THEN REPLACE(REPLACE(s.t, '.', ''), ',', '.') ELSE REPLACE(s.t, ',', '') END"},
        {"t": "REPLACE(s.t, '%', 'e-2')"},
    ]
    error = _build_parse_error(column, sql)
    return stages, f"CASE WHEN s.is_valid THEN {sql.parse_float('s.t', error)} ELSE {error} END"


def _validate_number() -> list[SqlStage]:
    """Define `is_valid`: whether `signs` and `digits` have a form that `NumberParser` accepts.

    Each database's own cast accepts more, such as 1_000 or 0x10. In `shape`, 9 is any digit, G a group separator, and
    T and D a separator with three or two digits.
    """
    shape = _build_replace_calls("s.digits", dict.fromkeys(digits[:-1], "9"))
    separated = "REPLACE(REPLACE(s.shape, CASE s.mark WHEN ',' THEN '.' ELSE ',' END, 'G'), ' ', 'G')"
    groups = "SUBSTR(s.shape, 1, LENGTH(s.shape) - LENGTH(s.fraction))"
    is_grouped = (
        f"s.lead_length BETWEEN 1 AND 3 AND s.fraction NOT LIKE '9%' AND LTRIM({groups}, 'T') = '' "
        f"OR s.lead_length BETWEEN 1 AND 2 AND s.fraction NOT LIKE '9%' AND LTRIM({groups}, 'D') = 'T'"
    )
    signs = _format_literal_list(_SIGN_FORMS)
    is_finite = f"TRIM(s.fraction, '9.,e+-') = '' AND (s.shape = s.fraction OR {is_grouped})"
    return [
        {"shape": shape},
        {
            "lead_length": "LENGTH(s.shape) - LENGTH(LTRIM(s.shape, '9'))",
            "shape": f"REPLACE(REPLACE(LTRIM({separated}, '9'), 'G999', 'T'), 'G99', 'D')",
        },
        {"fraction": "LTRIM(s.shape, 'TD')"},
        {"is_valid": f"s.signs IN ({signs}) AND (s.digits IN ('inf', 'infinity') OR {is_finite})"},
    ]


def _cast_to_integer(text: str) -> str:
    return f"CAST(NULLIF({text}, '') AS INTEGER)"


def _build_clock_stages(sql: Dialect) -> list[SqlStage]:
    """Define `seconds` since midnight, and leave the text after the time in `t`."""
    decimal = format_literal(digits + ".")
    seconds = f"CAST('0' || {_extract_prefix(decimal)} AS {sql.float_type})"
    is_valid = "s.h < 24 AND s.mins < 60 AND s.secs < 60"
    half = "CASE WHEN s.t LIKE 'am%' THEN s.h % 12 WHEN s.t LIKE 'pm%' THEN s.h % 12 + 12 ELSE s.h END"
    return [
        {"h": _cast_to_integer(_extract_prefix(DIGITS_LITERAL)), "t": f"LTRIM(LTRIM(s.t, {DIGITS_LITERAL}), ':')"},
        {"mins": _cast_to_integer(_extract_prefix(DIGITS_LITERAL)), "t": f"LTRIM(LTRIM(s.t, {DIGITS_LITERAL}), ':')"},
        {"secs": seconds, "t": f"LTRIM(LTRIM(s.t, {decimal}), ' ')"},
        {
            "seconds": f"CASE WHEN {is_valid} THEN ({half} * 60 + s.mins) * 60 + s.secs END",
            "t": "REPLACE(LTRIM(s.t, 'apm '), ':', '')",
        },
    ]


def _build_time_parser(column: Column, sql: Dialect) -> tuple[list[SqlStage], str]:
    error = _build_parse_error(column, sql)
    return _build_clock_stages(sql), f"CASE WHEN s.seconds >= 0 AND s.t = '' THEN s.seconds / 3600 ELSE {error} END"


def _build_date_parser(column: Column, sql: Dialect) -> tuple[list[SqlStage], str]:
    word, separators = format_literal(digits + ascii_lowercase), "'-/., '"
    months = " ".join(f"WHEN '{name[:3]}' THEN {number}" for number, name in enumerate(MONTH_NAMES, 1))
    order = column.notation and column.notation.date_order
    is_named = {part: f"LTRIM(s.{part}, {DIGITS_LITERAL}) <> ''" for part in "ab"}
    layout = (
        f"CASE WHEN LENGTH(s.a) = 4 AND NOT {is_named['a']} THEN 'ymd' WHEN s.c = '' THEN 'my' "
        f"WHEN {is_named['a']} THEN 'mdy' WHEN {is_named['b']} OR s.dotted OR s.one > 12 OR s.one = s.two THEN 'dmy' "
        f"WHEN s.two > 12 THEN 'mdy' ELSE {format_literal(order) if order else 'NULL'} END"
    )
    year, third = _cast_to_integer("s.yy"), _cast_to_integer("s.c")
    century = f"CASE WHEN LENGTH(s.yy) = 4 THEN 0 WHEN {year} < {CENTURY_PIVOT} THEN 2000 ELSE 1900 END"
    stages = [
        {"a": _extract_prefix(word), "t": f"LTRIM(s.t, {word})"},
        {"dotted": "s.t LIKE '.%'", "t": f"LTRIM(s.t, {separators})"},
        {"b": _extract_prefix(word), "t": f"LTRIM(LTRIM(s.t, {word}), {separators})"},
        {
            "c": _extract_prefix(DIGITS_LITERAL),
            "t": f"LTRIM(LTRIM(s.t, {DIGITS_LITERAL}), 't, ')",
            "one": f"CASE SUBSTR(s.a, 1, 3) {months} ELSE {_cast_to_integer('s.a')} END",
            "two": f"CASE SUBSTR(s.b, 1, 3) {months} ELSE {_cast_to_integer('s.b')} END",
        },
        {"layout": layout, "t": "CASE s.t WHEN '' THEN '0:00' ELSE s.t END"},
        {
            "yy": "CASE s.layout WHEN 'ymd' THEN s.a WHEN 'my' THEN s.b ELSE s.c END",
            "mm": "CASE WHEN s.layout IN ('ymd', 'dmy') THEN s.two WHEN s.layout IN ('mdy', 'my') THEN s.one END",
            "dd": f"CASE s.layout WHEN 'dmy' THEN s.one WHEN 'mdy' THEN s.two ELSE COALESCE({third}, 1) END",
        },
        *_build_clock_stages(sql),
    ]
    day = sql.build_epoch_day(f"{year} + {century}", "s.mm", "s.dd", _build_parse_error(column, sql))
    minutes = f"{_cast_to_integer('SUBSTR(s.t, 2, 2)')} * 60 + COALESCE({_cast_to_integer('SUBSTR(s.t, 4)')}, 0)"
    zone = f"CASE SUBSTR(s.t, 1, 1) WHEN '+' THEN {minutes} WHEN '-' THEN -({minutes}) ELSE 0 END"
    # The day is computed for missing values too, so it must not raise an error for them.
    seconds = f"CAST({day} AS {sql.float_type}) * 86400 + s.seconds - 60 * {zone}"
    stages.append({"epoch_seconds": f"CASE WHEN s.t IS NOT NULL THEN {seconds} END"})
    has_zone = f"s.t IN ('z', 'utc') OR RTRIM(s.t, {DIGITS_LITERAL}) IN ('+', '-') AND LENGTH(s.t) IN (3, 5)"
    zoned = _to_local_time(column, "s.epoch_seconds")
    local = f"CASE WHEN s.t = '' THEN s.epoch_seconds WHEN {has_zone} THEN {zoned} END"
    return stages, f"COALESCE({local} / 86400, {_build_parse_error(column, sql)})"
