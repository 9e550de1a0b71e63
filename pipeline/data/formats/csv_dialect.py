"""Detect the dialect and the header of delimited text."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import mode

from fuzzy_core.errors import InputError
from fuzzy_core.parsing.notation import DEFAULT_MISSING_MARKERS
from fuzzy_core.parsing.text import normalize_text
from pipeline.config.schema import DataSettings
from pipeline.data.columns import DeclaredColumns, check_unique_names

DELIMITERS = ",;\t|"
DIALECT_SAMPLE_LINES = 40
DIALECT_SAMPLE_CHARACTERS = 20_000

_RFC_QUOTED_PATTERN = rb'"[^"]*+(?:""[^"]*+)*+"'  # A quoted cell as RFC 4180 has it.
_BACKSLASH_QUOTED_PATTERN = rb'"[^"\\]*+(?:\\[\s\S][^"\\]*+)*+"'  # As Spark and R write it.
_SPACED_CELL_PATTERN = re.compile(_RFC_QUOTED_PATTERN + rb"|[^ \t\r\n]+")
_SPACED_ROW_PATTERN = re.compile(rb"(?:[ \t]++|%b)++" % _SPACED_CELL_PATTERN.pattern)

Records = Sequence[Sequence[str]]

MAX_TITLE_ROWS = 50
HEADER_SAMPLE_CELLS = 25  # Per column, to distinguish numbers and dates from words.
_VALUE_PATTERN = re.compile(r"[\W_]*\d[\W\d]*([eET][\W\d]+Z?)?")

MAX_ORANGE_TITLE_ROWS = 8

_ORANGE_KINDS = {"c": "number", "continuous": "number", "d": "category", "discrete": "category"}
_ORANGE_TEXT_TYPES = ("s", "string", "text")
_ORANGE_TYPES = (*_ORANGE_KINDS, *_ORANGE_TEXT_TYPES, "t", "time", "")
_ORANGE_FLAGS_PATTERN = re.compile(r"((class|meta|ignore|weight|[cmiw]|[^\s=]+=(\\ |\S)*)( +|$))*")
_PREFIXED_NAME_PATTERN = re.compile(r"(?:(?=[^#])([cmiw]?)([CDST]?)#)?(.*)", re.DOTALL)


@dataclass(frozen=True)
class CsvDialect:
    """The delimiter and quoting of a file. A space as `delimiter` matches any run of spaces and tabs."""

    delimiter: str
    backslash_escapes: bool = False  # A quote inside a cell is written \" rather than "".
    padded_quotes: bool = False  # Spaces may precede opening quotes.

    @classmethod
    def from_sample(cls, head: bytes, delimiter: str) -> CsvDialect:
        count_valid = partial(cls(delimiter)._count_valid_bytes, head)
        backslashes = b'\\"' in head and count_valid(_BACKSLASH_QUOTED_PATTERN) > count_valid(_RFC_QUOTED_PATTERN)
        return cls(delimiter, backslashes, delimiter != " " and f'{delimiter} "'.encode() in head)

    @property
    def separators(self) -> bytes:
        return b" \t" if self.delimiter == " " else self.delimiter.encode()

    def iter_records(self, lines: Sequence[str]) -> Iterator[tuple[list[str], int]]:
        """Yield each row's fields, and the number of lines consumed up to its end."""
        if self.backslash_escapes:
            lines = [line.replace("\\\\", "\\").replace('\\"', '""') for line in lines]
        padded = True
        if self.delimiter == " ":
            aligned = [line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines]
            # Consecutive spaces are padding, unless the width is uniform only if they enclose an empty field.
            is_uniform = _has_uniform_width(_count_fields(aligned, " "))
            padded = is_uniform or not _has_uniform_width(_count_fields(lines, " ", padded=False))
            lines = aligned if padded else lines
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=padded)
        return ((record, reader.line_num) for record in reader)

    def normalize_block(self, block: bytes, width: int) -> bytes:
        """Rewrite complete rows of `width` fields in RFC 4180 form. Each row is converted independently."""
        start = self._build_boundary_pattern(b"<")
        if self.backslash_escapes and b"\\" in block:
            block = re.sub(start + rb" *(%b)" % _BACKSLASH_QUOTED_PATTERN, _convert_backslash_escapes, block)
        elif b'\\"' in block:  # The sample had no escaped quote, so the style is decided per field.
            end = rb"(?= *%b)" % self._build_boundary_pattern(b"")
            field = rb" *(?:%b%b|(%b)%b)" % (_RFC_QUOTED_PATTERN, end, _BACKSLASH_QUOTED_PATTERN, end)
            block = re.sub(start + field, _convert_backslash_escapes, block)
        if self.padded_quotes:
            block = re.sub(start + rb" *(%b)" % _RFC_QUOTED_PATTERN, rb"\1", block)
        if self.delimiter == " " and _has_padding(block):
            block = _SPACED_ROW_PATTERN.sub(lambda row: _collapse_spaces(row[0], width), block)
        return block

    def _build_boundary_pattern(self, direction: bytes) -> bytes:
        """Return a lookaround for the start of a field if `direction` is "<", or for its end if it is empty."""
        return rb"(?%b![^%b\r\n])" % (direction, re.escape(self.separators))

    def _count_valid_bytes(self, text: bytes, quoted: bytes) -> int:
        """Return the length of the longest prefix of `text` in which every quoted field ends at a field boundary."""
        start, end = self._build_boundary_pattern(b"<"), self._build_boundary_pattern(b"")
        valid = re.match(rb'(?:[^"]++|%b%b%b|(?!%b)")*+' % (start, quoted, end, start), text)
        return valid.end() if valid else 0


def _convert_backslash_escapes(cell: re.Match[bytes]) -> bytes:
    if cell[1] is None:
        return cell[0]
    return re.sub(rb'\\([\\"])', lambda escape: b'""' if escape[1] == b'"' else b"\\", cell[1])


def _has_padding(block: bytes) -> bool:
    paddings = (b"  ", b"\t", b" \n", b" \r", b"\n ", b"\r ")
    return block.startswith(b" ") or any(padding in block for padding in paddings)


def _collapse_spaces(row: bytes, width: int) -> bytes:
    cells = _SPACED_CELL_PATTERN.findall(row) if b'"' in row else row.split()
    return b" ".join(cells) if len(cells) == width else row


def detect_delimiter(lines: Sequence[str], suffix: str) -> str:
    """Return the delimiter that gives all rows the same field count. Ambiguous cases go to CleverCSV."""
    if match := re.match(r'"?sep=([\t -~])', "".join(lines[:1])):
        return match[1]
    is_short = sum(map(len, lines[:DIALECT_SAMPLE_LINES])) < DIALECT_SAMPLE_CHARACTERS
    count = DIALECT_SAMPLE_LINES if is_short else DIALECT_SAMPLE_LINES // 4
    sample = "".join(lines[:count]).replace("\0", "")
    # Only the field count matters, so each quoted field is replaced by a placeholder.
    unquoted = re.sub(r'(?<![^\s,;|])"(?:\\"(?![\s,;|])|""|[^"])*+"', "q", sample).splitlines()
    widths = {delimiter: _count_fields(unquoted, delimiter) for delimiter in DELIMITERS if delimiter in sample}
    uniform = [delimiter for delimiter, counts in widths.items() if _has_uniform_width(counts)]
    if len(uniform) == 1:
        return uniform[0]
    likely = [delimiter for delimiter, counts in widths.items() if counts and mode(counts) > 1]
    if not uniform and _is_space_separated(unquoted, likely, suffix):
        return " "
    if len(likely) == 1 or not widths:
        return likely[0] if likely else ","
    import clevercsv

    dialect = clevercsv.Detector().detect(sample, delimiters=list(DELIMITERS))
    return (dialect and dialect.delimiter) or ","


def _is_space_separated(lines: Sequence[str], candidates: Sequence[str], suffix: str) -> bool:
    widths = [len(cells) for line in lines if (cells := line.split())]
    if not widths or mode(widths) < 2:
        return False
    if suffix == ".csv" and mode(widths) == 2 and len(widths) < DIALECT_SAMPLE_LINES // 2:
        return False  # More likely one column, such as "home city" above "New York".
    if "\t" not in lines[0] and all("\t" in line and "  " not in line for line in lines[-2:] if line):
        return False  # A title above rows that tabs separate.
    if _has_uniform_width(widths) or _has_uniform_width(_count_fields(lines, " ", padded=False)):
        return not any(delimiter in lines[0] for delimiter in candidates if delimiter != "\t")
    # Below a title, or with a few empty fields.
    return not candidates and suffix != ".csv" and widths.count(mode(widths)) > 0.8 * len(widths)


def _count_fields(lines: Sequence[str], delimiter: str, padded: bool = True) -> list[int]:
    return [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=padded) if any(row)]


def _has_uniform_width(widths: Sequence[int]) -> bool:
    """Check that all rows have the same width, above 1. The header may be one shorter, as R writes it."""
    return bool(widths) and widths[0] > 1 and set(widths[1:]) <= {widths[-1]} and widths[-1] - widths[0] in (0, 1)


def read_header(records: Records, settings: DataSettings, file: str, warnings: list[str]) -> tuple[int, list[str]]:
    """Return the number of records before the data, and each field's name ("" for a field to skip)."""
    rows = [[normalize_text(cell) for cell in record] for record in records]
    if not any(map(any, rows)):
        raise InputError(f"{file} is empty. Export the table again.")
    line = _find_header(rows, file) + 1 if settings.header is None else settings.header
    if line > len(rows) or (line and not any(rows[line - 1])):
        raise InputError(f"Row {line} of {file} holds no column names. Check data.header.")
    if settings.header is None and any(any(row) and not row[0].startswith("sep=") for row in rows[: line - 1]):
        warnings.append(f"Took row {line} of {file} as the header and skipped what is above it (see data.header).")
    body = [row for row in rows[line:] if any(row)]
    width = mode(map(len, body)) if body else len(rows[line - 1])
    if settings.names and len(settings.names) != width:
        raise InputError(f"data.names has {len(settings.names)} names, but {file} has {width} columns.")
    names = list(settings.names) or (rows[line - 1] if line else [f"column_{index + 1}" for index in range(width)])
    if settings.header is None and _is_units_row(rows[line:]):
        line += 1
        warnings.append(f"Skipped row {line} of {file}, which seems to give units (data.header={line - 1} keeps it).")
        body = body[1:]
    if line == 1 and rows[1:2] == body[:1] and _has_row_names(names, body, width):
        warnings.append(f"Left out the first column of {file}, which has no name and seems to name the rows.")
        check_unique_names(names, file)
        return line, ["", *names]
    names = _fit_names_to_width(names, body, width)
    check_unique_names(names, file)
    for index, name in enumerate(names):
        if not name and any(_get_column_cells(body, index)):
            warnings.append(f"Left out column {index + 1} of {file}, which has no name (see data.names).")
    return line, names


def has_regular_rows(rows: Records, width: int) -> bool:
    """Check that the first `rows` below a header have `width` fields, and do not start with a row of units."""
    return len(rows) > 1 and all(len(row) == width for row in rows) and not _is_units_row(rows)


def _has_row_names(names: list[str], body: Records, width: int) -> bool:
    """Check for the unnamed first column of unique row names that R's write.table adds."""
    if not 1 < len(names) == width - 1 or not any(_get_column_cells(body, width - 1)):
        return False
    first = _get_column_cells(body, 0)
    return len(set(first)) == len(first) and (all(map(str.isdecimal, first)) or all(map(_is_word, first)))


def _fit_names_to_width(names: list[str], body: Records, width: int) -> list[str]:
    """Pad or truncate `names` to `width` if only the header, or only the rows, have a trailing delimiter."""
    if not any(names[width:]) and not any(any(row[len(names) :]) for row in body):
        return (names + [""] * width)[:width]
    return names


def _find_header(rows: Records, file: str) -> int:
    """Return the index of the row that best matches a header: words above the columns of numbers and dates."""
    counts = [sum(map(bool, row)) for row in rows]
    candidates = [index for index, count in enumerate(counts) if 2 * count > max(counts)]
    first, body = candidates[0], [row for row in rows[candidates[0] + 1 :] if any(row)]
    value_columns = [
        column for column in range(max(map(len, rows))) if _is_value_column(_get_column_cells(body, column))
    ]
    if value_columns:
        if (
            first == 0
            and counts[0] == max(counts)
            and _score_header_row(rows[0], value_columns)[1] == len(value_columns)
        ):
            return 0  # No row can do better.
        scores = {index: _score_header_row(rows[index], value_columns) for index in candidates[:MAX_TITLE_ROWS]}
        best = max(scores, key=lambda index: (scores[index], counts[index]))
        if scores[best][0] and all(count < counts[best] for count in counts[:best]):
            return best
        if _is_range_header(rows[first]):
            return first
    else:
        repeat_count = sum(cell in _get_column_cells(body, column) for column, cell in enumerate(rows[first]) if cell)
        if 2 * repeat_count <= counts[first]:
            return first
    raise InputError(
        f"Row {first + 1} of {file} looks like data, not column names: {', '.join(rows[first][:6])}. "
        "Set data.header=0 if there is no header (data.names=[...] then names the columns), "
        f"or data.header={first + 1} if these are the names."
    )


def _is_units_row(rows: Records) -> bool:
    """Check whether the first row has only units, such as kg or -, above several numeric columns."""
    cells = {index: cell for index, cell in enumerate(rows[0]) if cell} if rows else {}
    return len(cells) > 1 and all(
        cell not in DEFAULT_MISSING_MARKERS
        and not re.search(r"^\W*\d", cell)
        and _is_value_column(_get_column_cells(rows[1:], index))
        for index, cell in cells.items()
    )


def _get_column_cells(rows: Records, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


def _is_word(cell: str) -> bool:
    return cell not in DEFAULT_MISSING_MARKERS and any(map(str.isalpha, cell)) and not _VALUE_PATTERN.fullmatch(cell)


def _is_value_column(column: Sequence[str]) -> bool:
    cells = [cell for cell in column if cell and cell not in DEFAULT_MISSING_MARKERS][-HEADER_SAMPLE_CELLS:]
    return sum(bool(_VALUE_PATTERN.fullmatch(cell)) for cell in cells) > sum(map(_is_word, cells))


def _score_header_row(row: Sequence[str], value_columns: Sequence[int]) -> tuple[bool, int]:
    """Return whether `row` has a word at `value_columns`, and its word count minus its value count there."""
    cells = [row[index] for index in value_columns if index < len(row)]
    words = sum(map(_is_word, cells))
    return words > 0, words - sum(bool(_VALUE_PATTERN.fullmatch(cell)) for cell in cells)


def _is_range_header(row: Sequence[str]) -> bool:
    """Check whether the names are 0, 1, 2 and so on, as in a pandas frame built from an array."""
    numbers = [cell for cell in row if _VALUE_PATTERN.fullmatch(cell)]
    return len(numbers) > 2 and numbers == [str(number) for number in range(len(numbers))]


def read_orange_header(records: Sequence[Sequence[str]], suffix: str) -> tuple[int, list[str], DeclaredColumns] | None:
    """Return the header's row count, names and declarations, or None if it is not in Orange's format."""
    rows = [[normalize_text(cell) for cell in record] for record in records[: MAX_ORANGE_TITLE_ROWS + 3]]
    for offset, (names, types, flags) in enumerate(zip(rows, rows[1:], rows[2:], strict=False)):
        if (not offset or "class" in flags) and _is_three_row_header(names, types, flags, suffix):
            types, flags = (row + [""] * (len(names) - len(row)) for row in (types, flags))
            return offset + 3, names, _parse_orange_declarations(names, types, flags)
    if suffix == ".tab" and rows:
        parts = [match.groups("") for name in rows[0] if (match := _PREFIXED_NAME_PATTERN.match(name))]
        if any(flag or type_ for flag, type_, _ in parts):
            flags, types, names = map(list, zip(*parts, strict=True))
            return 1, names, _parse_orange_declarations(names, [type_.lower() for type_ in types], flags)
    return None


def _is_three_row_header(names: list[str], types: list[str], flags: list[str], suffix: str) -> bool:
    # A type may also be a list of the column's categories.
    is_typed = any(types) and all(type_ in _ORANGE_TYPES or " " in type_ for type_ in types)
    if not is_typed or max(len(types), len(flags)) > len(names) or not all(map(_ORANGE_FLAGS_PATTERN.fullmatch, flags)):
        return False
    if suffix == ".tab" or "continuous" in types:
        return not any(flags) or not all(len(flag) == 1 for flag in flags)  # Or else they are two rows of letters.
    return "class" in flags and "" in flags


def _parse_orange_declarations(names: list[str], types: list[str], flags: list[str]) -> DeclaredColumns:
    def get_flagged(*words: str) -> list[str]:
        return [name for name, flag in zip(names, flags, strict=True) if name and set(flag.split()) & set(words)]

    type_by_name = {name: type_ for name, type_ in zip(names, types, strict=True) if name}
    kinds = {
        name: _ORANGE_KINDS.get(type_, "category")
        for name, type_ in type_by_name.items()
        if type_ in _ORANGE_KINDS or " " in type_
    }
    targets = get_flagged("class", "c")
    weights = get_flagged("weight", "w")
    texts = [name for name, type_ in type_by_name.items() if type_ in _ORANGE_TEXT_TYPES]
    # Orange learns from none of these, nor from a second class column.
    ignore = tuple(dict.fromkeys([*get_flagged("meta", "m", "ignore", "i"), *texts, *targets, *weights]))
    return DeclaredColumns(kinds, next(iter(targets), None), next(iter(weights), None), ignore)
