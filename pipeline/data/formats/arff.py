"""Read Weka's ARFF, dense or sparse, and KEEL's .dat format: attribute declarations, then one row per line."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.text import normalize_text
from pipeline.config.schema import DataSettings
from pipeline.data.columns import DeclaredColumns, check_unique_names
from pipeline.data.formats.csv import BlockSplitter, DelimitedLayout
from pipeline.data.formats.csv_dialect import CsvDialect
from pipeline.data.formats.encoding import TextHead, TextSource

ARFF_WEIGHT_COLUMN = "instance weight"  # The column that holds the {5} at the end of a row.
MAX_TWO_DIGIT_YEAR = 2029

_ARFF_KINDS = {
    **dict.fromkeys(("numeric", "real", "integer"), "number"),
    **dict.fromkeys(("{", "string"), "category"),
    "date": "date",
}
_QUOTED_PATTERN = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_ARFF_REGEX_FLAGS = re.IGNORECASE | re.MULTILINE
_ATTRIBUTE_PATTERN = re.compile(
    rf"^[ \t]*@attribute\s+({_QUOTED_PATTERN}|[^\s{{]+)\s*(\{{|[a-z]+)[ \t]*(.*)", _ARFF_REGEX_FLAGS
)
_TOKEN_PATTERN = re.compile(rf"{_QUOTED_PATTERN}|%.*|[{{}}]|[^\s,{{}}%]+")
_COMMA_CELL_PATTERN = re.compile(rf"(?:^|,)\s*+({_QUOTED_PATTERN}|[^,%{{}}]*+)\s*+")
_BRACED_NUMBER_PATTERN = re.compile(rb"\{[ \t]*[-+.\deE]+[ \t]*\}")
# Text in which every quote opens or closes a field, and no field contains an escape.
_SIMPLE_QUOTING_PATTERN = re.compile(rb"""(?:[^'"]*+(?<![^,\r\n])(?:'[^'"\\\n]*+'|"[^'"\\\n]*+"))*+""")
# Java's SimpleDateFormat, in which ARFF declares a date, and the same fields for strptime.
_STRPTIME_DIRECTIVES = {
    **{"yy": "%y", "y": "%Y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "D": "%j", "E": "%a", "EEEE": "%A"},
    **{"H": "%H", "h": "%I", "a": "%p", "m": "%M", "s": "%S", "SSS": "%f", "Z": "%z", "X": "%z"},
}


@dataclass(frozen=True)
class ArffLayout(DelimitedLayout):
    """`sparse_defaults` has the value of each attribute that a sparse row omits. `date_formats` are for strptime."""

    sparse_defaults: tuple[str | None, ...] = ()
    date_formats: Mapping[str, str] = field(default_factory=dict)
    multiline: ClassVar[bool] = False
    null_values: ClassVar[tuple[str, ...]] = ("", "?", "<null>")

    def _parse_block(self, block: bytes, splitter: BlockSplitter) -> pa.Table:
        table = self._try_parse_as_csv(block, splitter) or self._parse_tokenized(block)
        for name, date_format in self.date_formats.items():
            index = self.field_names.index(name)
            table = table.set_column(index, name, self._convert_dates_to_iso(table[index], name, date_format))
        return table

    def _try_parse_as_csv(self, block: bytes, splitter: BlockSplitter) -> pa.Table | None:
        """Parse `block` with Arrow's much faster CSV reader. Return None if it is not CSV apart from its quotes."""
        last_quote = max(block.rfind(b"'"), block.rfind(b'"'))
        if last_quote < 0:
            block = block.replace(b", ", b",")
        markers = (b"%", b"{", b"\t", b"\n,", b"\r,", b" ?", b"? ", b" <null>", b"<null> ")
        if self.declared.weight or block.startswith(b",") or any(marker in block for marker in markers):
            return None
        if _SIMPLE_QUOTING_PATTERN.fullmatch(block, 0, last_quote + 1):
            with suppress(InputError):  # Spaces may separate the cells.
                return self._parse_csv(block.replace(b"'", b'"'), splitter)
        return None

    def _parse_tokenized(self, block: bytes) -> pa.Table:
        rows = [row for line in block.splitlines() if (row := self._parse_row(line.decode()))]
        columns = zip(*rows, strict=True) if rows else [()] * len(self.field_names)
        return pa.table([pa.array(column, pa.string()) for column in columns], list(self.field_names))

    def _parse_row(self, line: str) -> list[str | None]:
        tokens = _tokenize_line(line)
        if not tokens:
            return []
        weight = "1"
        if _ends_in_weight(tokens):
            weight = tokens[-2]
            tokens = tokens[:-3]
            if not self.declared.weight:
                raise self._make_row_error(
                    line, f"has a weight, but the first rows have none. Set 'data.weight={ARFF_WEIGHT_COLUMN}'"
                )
        cells = self._parse_sparse_row(tokens, line) if tokens[0] == "{" else self._parse_dense_row(tokens, line)
        return [weight, *cells] if self.declared.weight else cells

    def _parse_dense_row(self, tokens: list[str], line: str) -> list[str | None]:
        width = len(self.sparse_defaults)
        # KEEL separates by commas alone, so its cells may be empty or hold spaces.
        by_comma = tokens if len(tokens) == width else _COMMA_CELL_PATTERN.findall(line)
        if len(by_comma) != width:
            raise self._make_row_error(line, f"has {len(tokens)} cells, not {width}. Correct it")
        return [self._parse_token(token.strip()) for token in by_comma]

    def _parse_sparse_row(self, tokens: list[str], line: str) -> list[str | None]:
        cells = list(self.sparse_defaults)
        indices = tokens[1:-1:2]
        if tokens[-1] != "}" or len(tokens) % 2 or not all(p.isdecimal() and int(p) < len(cells) for p in indices):
            raise self._make_row_error(line, "is not a list of attribute numbers and values. Correct it")
        for index, token in zip(indices, tokens[2:-1:2], strict=True):
            cells[int(index)] = self._parse_token(token)
        return cells

    def _parse_token(self, token: str) -> str | None:
        return None if token in self.null_values else _unquote_token(token)

    def _convert_dates_to_iso(self, cells: pa.ChunkedArray, name: str, date_format: str) -> pa.Array:
        encoded = pc.dictionary_encode(cells.combine_chunks())
        iso_dates = []
        for cell in encoded.dictionary.to_pylist():
            try:
                iso_dates.append(_parse_datetime(cell.strip(), date_format).isoformat() if cell.strip() else None)
            except ValueError:
                raise InputError(
                    f"{cell!r} in {self.text.file.name} does not fit the date format that {name!r} declares."
                ) from None
        return pa.array(iso_dates, pa.string()).take(encoded.indices)

    def _make_row_error(self, line: str, problem: str) -> InputError:
        return InputError(f"The row {line[:100]!r} of {self.text.file.name} {problem}.")


def is_arff(head: TextHead) -> bool:
    return bool(re.match(rb"(?:\xef\xbb\xbf)?(?:\s|%[^\r\n]*+)*+@relation\b", head.data, re.IGNORECASE))


def read_arff_layout(text: TextSource, head: TextHead, settings: DataSettings) -> ArffLayout:
    file = text.file.name
    data = re.search(rb"(?<![^\r\n])[ \t]*@data\b[^\r\n]*", head.data, re.IGNORECASE)
    body = data.end() if data else 0
    declarations = head.data[:body].decode().replace("\r", "\n")
    attributes = [
        (normalize_text(_unquote_token(name)), type_.lower(), rest)
        for name, type_, rest in _ATTRIBUTE_PATTERN.findall(declarations)
    ]
    if not attributes:
        raise InputError(f"{file} needs @attribute lines and then a @data line. It may be cut short.")
    if any(type_ == "relational" for _, type_, _ in attributes):
        raise InputError(f"{file} is relational ARFF, with a table inside each row. Save it as a flat table.")
    names = [name for name, _, _ in attributes]
    is_weighted = settings.weight == ARFF_WEIGHT_COLUMN or _has_weights(head.data[body:])
    weight = ARFF_WEIGHT_COLUMN if is_weighted and ARFF_WEIGHT_COLUMN not in names else None
    cells = [weight, *names] if weight else names  # First, so that the last attribute stays the default target.
    check_unique_names(cells, file)
    kinds = {name: _ARFF_KINDS[type_] for name, type_, _ in attributes if type_ in _ARFF_KINDS}
    patterns = {name: _get_first_token(rest) for name, type_, rest in attributes if type_ == "date"}
    inputs = _parse_keel_names("input", declarations) or names
    target = next(iter(_parse_keel_names("output", declarations)), None)
    return ArffLayout(
        *(text, cells, CsvDialect(","), body, head.total_size, head.estimate_row_count(body)),
        declared=DeclaredColumns(kinds, target, weight, tuple(name for name in names if name not in inputs)),
        literal_columns=frozenset(name for name, kind in kinds.items() if kind == "category"),
        sparse_defaults=tuple(
            {"{": _get_first_token(rest), "string": None, "date": None}.get(t, "0") for _, t, rest in attributes
        ),
        date_formats={name: _to_strptime_format(pattern, name, file) for name, pattern in patterns.items() if pattern},
    )


def _has_weights(rows: bytes) -> bool:
    lines = (line for line in rows.splitlines() if b"}" in line) if _BRACED_NUMBER_PATTERN.search(rows) else ()
    return any(_ends_in_weight(_tokenize_line(line.decode())) for line in lines)


def _ends_in_weight(tokens: list[str]) -> bool:
    return len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}"


def _tokenize_line(line: str) -> list[str]:
    """Split `line` as Weka does: at commas and whitespace, up to an unquoted %."""
    tokens = _TOKEN_PATTERN.findall(line)
    return tokens[:-1] if tokens and tokens[-1][0] == "%" else tokens


def _get_first_token(text: str) -> str | None:
    return next(map(_unquote_token, _tokenize_line(text)), None)


def _parse_keel_names(keyword: str, declarations: str) -> list[str]:
    line = re.search(rf"^[ \t]*@{keyword}s?[ \t]+(.*)", declarations, _ARFF_REGEX_FLAGS)
    tokens = re.findall(rf"{_QUOTED_PATTERN}|[^,\s]+", line[1]) if line else []
    return [normalize_text(_unquote_token(token)) for token in tokens]


def _unquote_token(token: str) -> str:
    if token[0] not in "'\"" or token[-1] != token[0]:
        return token
    if "\\" not in token:
        return token[1:-1]
    return re.sub(r"\\(.)", lambda escape: {"n": "\n", "t": "\t", "r": "\r"}.get(escape[1], escape[1]), token[1:-1])


def _to_strptime_format(pattern: str, name: str, file: str) -> str:
    def translate_field(part: re.Match[str]) -> str:
        if not part[1]:
            return (part[0].strip("'") or "'").replace("%", "%%")
        if directive := _STRPTIME_DIRECTIVES.get(part[0]) or _STRPTIME_DIRECTIVES.get(part[1]):
            return directive
        raise InputError(f"{file} declares {name!r} as {pattern!r}, and {part[0]!r} is not supported. Use ISO 8601.")

    return re.sub(r"([A-Za-z])\1*|'[^']*'|%", translate_field, pattern)


def _parse_datetime(cell: str, date_format: str) -> datetime:
    timestamp = datetime.strptime(cell, date_format)
    if "%y" in date_format and timestamp.year > MAX_TWO_DIGIT_YEAR:
        timestamp = timestamp.replace(year=timestamp.year - 100)
    return timestamp.astimezone(UTC).replace(tzinfo=None) if timestamp.tzinfo else timestamp
