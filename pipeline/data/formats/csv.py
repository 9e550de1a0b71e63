"""Read delimited text as string columns, in blocks of complete rows. Types are inferred later, over the whole table.

A shard can start at any byte, although quoted fields may contain line breaks. An odd run of quotes in the middle or at
the end of a field always leaves the parser outside quotes: it either closes the field or is literal. An odd run at the
start of a field toggles the state, and an even run preserves it. The state at any byte therefore follows from the
nearest preceding closing quote.
"""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import islice
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fuzzy_core.errors import InputError
from pipeline.config.schema import DataSettings
from pipeline.data.columns import DeclaredColumns, check_unique_names
from pipeline.data.formats.csv_dialect import (
    CsvDialect,
    detect_delimiter,
    has_regular_rows,
    read_header,
    read_orange_header,
)
from pipeline.data.formats.encoding import HEAD_BYTES, TextHead, TextSource
from pipeline.data.storage import SMALL_FILE_BYTES, map_with_prefetch

MAX_ROW_BYTES = 1 << 20
FOOTER_BYTES = 1 << 17

_LINE_END_PATTERN = re.compile(rb"[\r\n]")
_QUOTE_RUN_PATTERN = re.compile(rb'"+')

BLOCK_BYTES = 8 << 20
BLOCK_BYTES_PER_COLUMN = 16 << 10
LAYOUT_SAMPLE_ROWS = 200
REUSED_LAYOUT_SAMPLE_ROWS = 5

_EMPTY_ROWS_KEY = b"hedgerules.empty_rows"
_LINE_PATTERN = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)|.+")
_TOTAL_ROW_PATTERN = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtergebnis|итого|合计|合計)\W*", re.IGNORECASE
)


@dataclass(frozen=True)
class BlockSplitter:
    file_name: str
    delimiter: bytes
    block_bytes: int
    multiline: bool = True
    backslash_escapes: bool = False

    def find_row_start_before(self, stream: pa.NativeFile, body_offset: int, offset: int) -> int:
        """Return the offset of a row start at or shortly before `offset`. The first row starts at `body_offset`."""
        begin = offset - MAX_ROW_BYTES
        if begin <= body_offset:
            return body_offset
        window = self._normalize_escapes(stream.read_at(MAX_ROW_BYTES, begin))
        has_opening_quote = False
        for run in _QUOTE_RUN_PATTERN.finditer(window):
            if run.start() and run.end() < len(window) and len(run[0]) % 2:
                if self._is_closing_quote(window, run.start()):
                    end = self._find_row_end(window, run.end())
                    return body_offset if end is None else begin + end
                has_opening_quote = True
        # Without quotes, a line end is a row end: the reader of the previous range rejects a longer row.
        line_end = _LINE_END_PATTERN.search(window)
        return body_offset if has_opening_quote or window.startswith(b'"') or not line_end else begin + line_end.end()

    def iter_blocks(
        self, stream: pa.NativeFile, start: int, stop: int, strip_footer: Callable[[bytes], bytes]
    ) -> Iterator[bytes]:
        """Yield blocks of the rows that start in [`start`, `stop`), relative to the stream's position at a row start.

        `strip_footer` is applied to the last block of the stream.
        """
        remainder = b""
        while stop > 0:
            read_size = min(self.block_bytes, stop) + MAX_ROW_BYTES + FOOTER_BYTES
            data = remainder + stream.read_buffer(read_size - len(remainder))
            is_last = len(data) < read_size
            if is_last:
                data = strip_footer(data) + b"\n"
            normalized = self._normalize_escapes(data)
            if is_last and self._is_quoted(normalized, len(data)):
                raise self._make_unclosed_quote_error(data, len(data))
            boundary = self._find_next_row_start(normalized, min(stop, len(data) if is_last else self.block_bytes))
            if start < boundary:
                yield data[self._find_next_row_start(normalized, start) : boundary]
            if is_last:
                return
            remainder, start, stop = data[boundary:], start - boundary, stop - boundary

    def check_line_breaks(self, block: bytes) -> None:
        """Reject a stray quote that merges the rows up to the next quoted field, which the parser would accept."""
        bounds = re.escape(self.delimiter) + rb"\r\n"
        for cell in re.finditer(rb'"(?<![^%b]")([^"]*+(?:""[^"]*+)*+)" *([^%b ])?' % (bounds, bounds), block):
            if cell[2] and _LINE_END_PATTERN.search(cell[1]):
                raise self._make_unclosed_quote_error(block, cell.start() + 1)

    def _normalize_escapes(self, data: bytes) -> bytes:
        """Replace backslash-escaped quotes with doubled quotes, preserving all offsets."""
        return data.replace(b"\\\\", b"__").replace(b'\\"', b'""') if self.backslash_escapes else data

    def _find_next_row_start(self, data: bytes, offset: int) -> int:
        """Return the first row start at or after `offset`."""
        if offset <= 0:
            return 0
        end = self._find_row_end(data, offset - 1)
        if end is None:
            raise self._make_unclosed_quote_error(data, len(data))
        begin = offset - MAX_ROW_BYTES
        if begin > 0 and (self._find_row_end(data, begin) or end) > offset:
            raise self._make_unclosed_quote_error(data, offset)
        return end

    def _find_row_end(self, data: bytes, offset: int) -> int | None:
        while line_end := _LINE_END_PATTERN.search(data, offset):
            if not self._is_quoted(data, line_end.start()):
                return line_end.end()
            if (offset := data.find(b'"', line_end.end())) < 0:
                break
        return None

    def _is_quoted(self, data: bytes, offset: int) -> bool:
        quoted = False
        while self.multiline and (last := data.rfind(b'"', 0, offset)) >= 0:
            offset = last
            while data.endswith(b'"', 0, offset):
                offset -= 1
            if (last - offset) % 2 == 0:
                if self._is_closing_quote(data, offset):
                    break
                quoted = not quoted
        return quoted

    def _is_closing_quote(self, data: bytes, run: int) -> bool:
        return run > 0 and data[run - 1] not in self.delimiter + b"\r\n"

    def _make_unclosed_quote_error(self, data: bytes, before: int) -> InputError:
        quote = max(data.rfind(b'"', 0, before), 0)
        near = _LINE_END_PATTERN.split(data[quote : quote + 60])[0].decode(errors="replace")
        return InputError(
            f"{self.file_name} has a quote that is never closed, or a row longer than {MAX_ROW_BYTES >> 20} MB, "
            f"at {near!r}. Close or remove the quote."
        )


@dataclass(frozen=True)
class DelimitedLayout:
    """The layout of one text file. Offsets count bytes of its UTF-8 form.

    `field_names` has "" for each field that is skipped, and the rows start at `body_offset`. In `literal_columns` the
    format marks missing values itself, so a string such as NA is a value.
    """

    text: TextSource
    field_names: Sequence[str]
    dialect: CsvDialect
    body_offset: int
    size: int
    rows: int
    footer: int | None = 0
    declared: DeclaredColumns = field(default_factory=DeclaredColumns)
    literal_columns: frozenset[str] = frozenset()
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    high_cardinality_columns: frozenset[str] = frozenset()
    header_line: bytes = b""  # The bytes before the rows, if they are one line that names every field.
    multiline: ClassVar[bool] = True
    null_values: ClassVar[tuple[str, ...]] = ("",)

    @property
    def delimiter(self) -> str:
        return self.dialect.delimiter

    @property
    def names(self) -> list[str]:
        return [name for name in self.field_names if name]

    def apply_to_file(self, text: TextSource, head: TextHead) -> DelimitedLayout | None:
        """Return this layout for another file, or None unless it has the same header line above regular rows."""
        if not self.header_line or not head.data.startswith(self.header_line):
            return None
        dialect = CsvDialect.from_sample(head.data, self.delimiter)
        matches = islice(_LINE_PATTERN.finditer(head.data, self.body_offset), REUSED_LAYOUT_SAMPLE_ROWS)
        lines = [line[0].decode() for line in matches]
        if not has_regular_rows([record for record, _ in dialect.iter_records(lines)], len(self.field_names)):
            return None
        rows = head.estimate_row_count(self.body_offset)
        return replace(self, text=text, dialect=dialect, size=head.total_size, rows=rows)

    def read_tables(self, start: Fraction, stop: Fraction, names: Sequence[str]) -> Iterator[pa.Table]:
        block_bytes = max(BLOCK_BYTES, len(self.field_names) * BLOCK_BYTES_PER_COLUMN)
        dialect, file_name = self.dialect, self.text.file.name
        splitter = BlockSplitter(file_name, dialect.separators, block_bytes, self.multiline, dialect.backslash_escapes)
        begin, end = (self.body_offset + int((self.size - self.body_offset) * fraction) for fraction in (start, stop))
        end = end if stop < 1 else 1 << 62  # The size of compressed or transcoded text is an estimate.
        indices = {name: index for index, name in enumerate(self.field_names)}
        with self.text.open() as stream:
            if stream.seekable():
                position = stream.seek(splitter.find_row_start_before(stream, self.body_offset, begin))
            else:
                position = len(stream.read(self.body_offset))
            blocks = splitter.iter_blocks(stream, begin - position, end - position, self._strip_footer)
            map_blocks = map if self.size <= SMALL_FILE_BYTES else map_with_prefetch
            for table in map_blocks(lambda block: self._parse_block(block, splitter), blocks):
                selected = table.select([indices[name] for name in names]).rename_columns(names)
                # A table with no column would lose its rows with its metadata.
                yield selected.replace_schema_metadata(table.schema.metadata) if names else table.select([])

    def _parse_block(self, block: bytes, splitter: BlockSplitter) -> pa.Table:
        """Parse `block` into one string column for each of `field_names`."""
        return _drop_empty_rows(self._parse_csv(self.dialect.normalize_block(block, len(self.field_names)), splitter))

    def _parse_csv(self, block: bytes, splitter: BlockSplitter) -> pa.Table:
        names = [str(index) for index in range(len(self.field_names))]
        has_quotes = b'"' in block
        invalid_rows: list[pyarrow.csv.InvalidRow] = []

        def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(f' \t"{self.delimiter}'):
                return "skip"
            invalid_rows.append(row)
            return "error"

        if not block.isascii():
            block.decode()  # Arrow would report bad bytes as one more parsing error.
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block or b"\n"),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=has_quotes, invalid_row_handler=handle_invalid_row
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=self.null_values,
                    quoted_strings_can_be_null=len(self.null_values) == 1,  # Quotes make a marker a value.
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            splitter.check_line_breaks(block)
            if not invalid_rows:
                raise
            raise InputError(
                f"A row of {splitter.file_name} has {invalid_rows[0].actual_columns} cells, not {len(names)}: "
                f"{invalid_rows[0].text[:100]!r}. Correct it, or set data.footer (lines to skip at the end), "
                "data.header (the row of names) or data.delimiter."
            ) from None
        if (
            has_quotes
            and self.multiline
            and len(table) != np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        ):
            splitter.check_line_breaks(block)
        return table

    def _strip_footer(self, tail: bytes) -> bytes:
        """Remove the last `footer` non-empty lines of `tail`. If `footer` is None, reject a row of totals."""
        lines = tail[-FOOTER_BYTES:].splitlines(keepends=True)
        padding = b' \t\r\n"' + self.delimiter.encode()
        from_end = (index for index in reversed(range(len(lines))) if lines[index].strip(padding))
        nonempty = list(islice(from_end, self.footer or 1))
        if self.footer is None and nonempty:
            last = lines[nonempty[0]].decode(errors="replace").strip()
            label = last.lstrip(f' "{self.delimiter}').split(self.delimiter)[0].strip(' "')
            if _TOTAL_ROW_PATTERN.fullmatch(label) and tail[-FOOTER_BYTES:].count(label.encode()) == 1:
                raise InputError(
                    f"The last row of {self.text.file.name} looks like a total: {last[:100]!r}. "
                    "Set data.footer=1 to leave it out, or data.footer=0 to keep it."
                )
        footer = lines[nonempty[-1] :] if self.footer and nonempty else []
        return tail[: len(tail) - sum(map(len, footer))].rstrip(b"\r\n")


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    if table.num_columns == 1:  # Its nulls are rows to score. The parser has skipped empty lines.
        return table
    is_empty = None
    for column in table.columns:
        is_missing = pc.or_kleene(pc.is_null(column), pc.utf8_is_space(column))
        is_empty = is_missing if is_empty is None else pc.and_(is_empty, is_missing)
        if not pc.any(is_empty).as_py():
            return table
    filtered = table.filter(pc.invert(is_empty))
    return filtered.replace_schema_metadata({_EMPTY_ROWS_KEY: str(len(table) - len(filtered))})


def get_empty_row_count(table: pa.Table) -> int:
    """Return the number of delimiter-only rows that were skipped while parsing `table`."""
    return int((table.schema.metadata or {}).get(_EMPTY_ROWS_KEY, 0))


def read_delimited_layout(
    text: TextSource, head: TextHead, delimiter: str | None, settings: DataSettings, warnings: list[str]
) -> DelimitedLayout:
    file = text.file
    content = head.data.removeprefix(codecs.BOM_UTF8)
    row_limit = LAYOUT_SAMPLE_ROWS + (settings.header or 0)
    lines = [line[0].decode() for line in islice(_LINE_PATTERN.finditer(content), row_limit)]
    csv.field_size_limit(max(HEAD_BYTES, csv.field_size_limit()))
    if any(line.count('"') % 2 for line in lines):  # Rows may span several lines.
        lines = [line[0].decode() for line in islice(_LINE_PATTERN.finditer(content), 10 * row_limit)]
    dialect = CsvDialect.from_sample(content, delimiter or detect_delimiter(lines, file.suffix))
    sample = list(islice(dialect.iter_records(lines), row_limit))
    records = [record for record, _ in sample]
    if settings.header is None and not settings.names and (orange := read_orange_header(records, file.suffix)):
        header_rows, names, declared = orange
        check_unique_names(names, file.name)
    else:
        header_rows, names = read_header(records, settings, file.name, warnings)
        declared = DeclaredColumns()
    header_text = "".join(lines[: sample[header_rows - 1][1]]) if header_rows else ""
    body_offset = len(head.data) - len(content) + len(header_text.encode())
    is_reusable = header_rows == 1 and all(names) and header_text.endswith("\n") and dialect.delimiter != " "
    return DelimitedLayout(
        text,
        names,
        dialect,
        body_offset,
        head.total_size,
        head.estimate_row_count(body_offset),
        settings.footer,
        declared,
        header_line=head.data[:body_offset] if is_reusable else b"",
    )
