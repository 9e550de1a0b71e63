"""Render a document of headings, paragraphs and tables as text, Markdown, LaTeX or HTML, escaping user text."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import zip_longest

from wcwidth import wcswidth, wrap

LINE_WIDTH = 100
MAX_LINE_WIDTH = 120  # In terminal cells. Headings, long words and tables that wrap are broken to fit it.
MAX_WORD_WIDTH = 14  # A word up to this width is broken only if nothing else makes its table fit.
MIN_TEXT_WIDTH = 24  # A table's text columns shrink to this before its numbers are wrapped.
LATEX_LINE_WIDTH = 80  # In characters of \footnotesize.
MAX_UNSTACKED_COLUMNS = 3
MULTIPLICATION_SIGN = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    bullets: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "l" or "r" for each column.
    wraps: bool = False  # Whether the text format wraps cells to fit MAX_LINE_WIDTH.


Block = Heading | Paragraph | Table

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_WORD_BOUNDARY = re.compile("(?<=[_/])")
_LONG_NAME = re.compile(r"(\S{16,})")
_NAME_SEGMENT = re.compile(r"[^_/]{20}(?=[^_/]{4})|[^_/]*[_/]+|[^_/]+")
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$@]|#(?=.)|(?<=.)#|^[-+](?= )|(?<=\d)[.)](?= )|:(?=//)|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$"}
    | {MULTIPLICATION_SIGN: r"$\times$", "÷": r"$\div$", "“": "``", "”": "''", "`": r"\textasciigrave{}"}
)


def escape_controls(text: str) -> str:
    """Replace line breaks and other control characters with their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def render_text(blocks: Iterable[Block]) -> str:
    return _join_blocks(blocks, _render_text_block)


def render_markdown(blocks: Iterable[Block]) -> str:
    return _join_blocks(blocks, _render_markdown_block)


def render_latex(blocks: Iterable[Block]) -> str:
    preamble = "% Needs \\usepackage{array,booktabs,longtable}, and a font that has the text's letters.\n"
    return preamble + _join_blocks(blocks, _render_latex_block)


def render_html(blocks: Iterable[Block], wraps_names: bool = False) -> str:
    """Render `blocks`. With `wraps_names`, the text has the break opportunities of `escape_wrappable`."""
    render_block = partial(_render_html_block, escape_text=escape_wrappable if wraps_names else _escape_html)
    return f'<div class="hedgerules">\n{_join_blocks(blocks, render_block)}</div>\n'


def _join_blocks(blocks: Iterable[Block], render_block: Callable[[Block], Iterator[str]]) -> str:
    return "\n\n".join("\n".join(render_block(block)) for block in blocks) + "\n"


def _pad_table(table: Table, escape_cell: Callable[[str], str]) -> list[list[str]]:
    """Return the header and rows, with each column's cells padded to the same terminal width."""
    rows = [[escape_cell(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(wcswidth, cells)) for cells in zip(*rows, strict=True)]

    def pad_cell(cell: str, width: int, side: str) -> str:
        padding = " " * (width - wcswidth(cell))
        return padding + cell if side == "r" else cell + padding

    return [list(map(pad_cell, row, widths, table.align, strict=True)) for row in rows]


def _wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    """Wrap `text` to `width` terminal cells, preferring to break before a parenthesis."""
    if wcswidth(text) <= width:
        return [text]
    head, separator, tail = text.rpartition(" (")
    if separator and wcswidth(f"{indent}({tail}") <= width:
        return [*_wrap_text(head, width, indent), f"{indent}({tail}"]
    words = (word if wcswidth(word) <= width else _split_word(word, width - len(indent)) for word in text.split(" "))
    text = " ".join(words)
    return wrap(text, width, subsequent_indent=indent, break_on_hyphens=False) or [""]


def _split_word(word: str, width: int) -> str:
    """Insert a space after each underscore or slash at which `word` must break to fit `width`."""
    chunks = [""]
    for part in _WORD_BOUNDARY.split(word):
        if chunks[-1] and wcswidth(chunks[-1] + part) > width:
            chunks.append("")
        chunks[-1] += part
    return " ".join(chunks)


def measure_word_width(text: str) -> int:
    """Return the narrowest width to which `text` wraps at spaces, underscores and slashes."""
    return max(wcswidth(part) for word in text.split(" ") for part in _WORD_BOUNDARY.split(word))


def _fit_column_widths(rows: Sequence[Sequence[str]], align: str) -> list[int]:
    """Return widths that fit MAX_LINE_WIDTH. The widest column shrinks first, and words are broken last."""
    columns = list(zip(*rows, strict=True))
    widths = [max(map(wcswidth, cells)) for cells in columns]
    word_widths = [min(measure_word_width(" ".join(cells)), MAX_WORD_WIDTH) for cells in columns]
    number_widths = [max(wcswidth(part) + 1 for cell in cells[1:] for part in cell.split(" (")) for cells in columns]
    preferred = [
        max(word, number) if side == "r" else MIN_TEXT_WIDTH
        for word, number, side in zip(word_widths, number_widths, align, strict=True)
    ]
    body_widths = [min(max(map(wcswidth, cells[1:]), default=0), MIN_TEXT_WIDTH) for cells in columns]
    with_wrapped_header = list(map(max, word_widths, body_widths, strict=True))
    for floors in (preferred, with_wrapped_header, word_widths, [2] * len(widths)):
        for _ in range(sum(widths) + 2 * len(widths) - MAX_LINE_WIDTH):
            if candidates := [index for index, width in enumerate(widths) if width > floors[index]]:
                widths[max(candidates, key=widths.__getitem__)] -= 1
    return widths


def _wrap_table(table: Table) -> Table:
    """Return a table with escaped cells, in which a row that is too wide continues on further rows."""
    rows = [[escape_controls(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = _fit_column_widths(rows, table.align)
    indents = ["  " * (side == "l" and width > 4) for side, width in zip(table.align, widths, strict=True)]
    wrapped_rows = (map(_wrap_text, row, widths, indents, strict=True) for row in rows)
    header, *body = (line for cells in wrapped_rows for line in zip_longest(*cells, fillvalue=""))
    return Table(header, body, table.align)


def _render_text_block(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        lines = _wrap_text(escape_controls(block.text), MAX_LINE_WIDTH)
        yield from (*lines, "-" * max(map(wcswidth, lines)))
    elif isinstance(block, Paragraph):
        line = escape_controls(block.text)
        fits = len(line) <= LINE_WIDTH and line == line.strip()  # textwrap is slow even if the line fits.
        text = line if fits else textwrap.fill(line, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        yield from (part for line in text.split("\n") for part in _wrap_text(line, MAX_LINE_WIDTH))
        yield from (f"  {escape_controls(bullet)}" for bullet in block.bullets)
    else:
        table = _wrap_table(block) if block.wraps else block
        yield from ("  ".join(["", *row]).rstrip() for row in _pad_table(table, escape_controls))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", escape_controls(text))


def _render_markdown_block(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"### {_escape_markdown(block.text)}"
    elif isinstance(block, Paragraph):
        yield _escape_markdown(block.text)
        yield from (f"- {_escape_markdown(bullet)}" for bullet in block.bullets)
    else:
        header, *rows = _pad_table(block, _escape_markdown)
        dashes = ["-" * max(wcswidth(cell) - 1, 1) for cell in header]
        separator = [line + ":" if side == "r" else ":" + line for line, side in zip(dashes, block.align, strict=True)]
        yield from (f"| {' | '.join(row)} |" for row in (header, separator, *rows))


def _escape_latex(text: str) -> str:
    return escape_controls(text).translate(_LATEX_ESCAPES)


def _render_latex_block(block: Block) -> Iterator[str]:
    if isinstance(block, Heading):
        yield rf"\subsection*{{{_escape_latex(block.text)}}}"
    elif isinstance(block, Paragraph):
        yield "\\\\\n\\hspace*{1em}".join(map(_escape_latex, (block.text, *block.bullets)))
    else:
        header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (block.header, *block.rows))
        is_wide = block.wraps and sum(_measure_latex_columns(block)) > LATEX_LINE_WIDTH
        size = r"\scriptsize\setlength{\tabcolsep}{2pt}" if is_wide else r"\footnotesize\setlength{\tabcolsep}{4pt}"
        yield "{" + size
        yield rf"\begin{{longtable}}{{{(_build_full_width_spec if is_wide else _build_latex_column_spec)(block)}}}"
        yield from (r"\toprule", header, r"\midrule", r"\endhead", *rows, r"\bottomrule", r"\end{longtable}}")


def _measure_latex_columns(table: Table) -> list[int]:
    return [max(map(len, cells)) + 2 for cells in zip(table.header, *table.rows, strict=True)]


def _build_full_width_spec(table: Table) -> str:
    """Return a column spec in which every column wraps, and all of them fill the line."""
    rows = [[escape_controls(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [width + 2 for width in _fit_column_widths(rows, table.align)]
    return "".join(
        rf">{{\ragged{'left' if side == 'r' else 'right'}\arraybackslash}}"
        rf"p{{\dimexpr{width / sum(widths) - 0.0005:.3f}\linewidth-2\tabcolsep\relax}}"
        for width, side in zip(widths, table.align, strict=True)
    )


def _build_latex_column_spec(table: Table) -> str:
    """Return a column spec in which long text columns wrap, sharing the free width of a line."""
    widths = _measure_latex_columns(table)
    is_wrapped = [side == "l" and size > 24 for side, size in zip(table.align, widths, strict=True)]
    free = 1 - sum(size for size, wraps in zip(widths, is_wrapped, strict=True) if not wraps) / LATEX_LINE_WIDTH
    wrapped = rf">{{\raggedright\arraybackslash}}p{{{max(free / max(sum(is_wrapped), 1) - 0.04, 0.2):.2f}\linewidth}}"
    return "".join(wrapped if wraps else side for side, wraps in zip(table.align, is_wrapped, strict=True))


def _escape_html(text: str) -> str:
    return escape(escape_controls(text))


def escape_wrappable(text: str) -> str:
    """Escape `text` for HTML, and let a browser wrap a long name after an underscore, a slash or 20 characters."""
    parts = _LONG_NAME.split(escape_controls(text))
    return "".join(
        "<wbr>".join(map(escape, _NAME_SEGMENT.findall(part) if index % 2 else [part]))
        for index, part in enumerate(parts)
    )


def _render_html_block(block: Block, escape_text: Callable[[str], str]) -> Iterator[str]:
    if isinstance(block, Heading):
        yield f"<h4>{escape_text(block.text)}</h4>"
    elif isinstance(block, Paragraph):
        yield f"<p>{escape_text(block.text)}</p>"
        if block.bullets:
            yield f"<ul>{''.join(f'<li>{escape_text(bullet)}</li>' for bullet in block.bullets)}</ul>"
    else:
        # A page may stack the cells of a wide table on a narrow screen, each under its label.
        labels = block.header if len(block.header) > MAX_UNSTACKED_COLUMNS else ()
        yield '<table class="stack">' if labels else "<table>"
        yield f"<thead>{_render_html_row('th', block.header, block.align, (), escape_text)}</thead><tbody>"
        yield from (_render_html_row("td", row, block.align, labels, escape_text) for row in block.rows)
        yield "</tbody></table>"


def _render_html_row(
    tag: str, cells: Sequence[str], align: str, labels: Sequence[str], escape_text: Callable[[str], str]
) -> str:
    parts = []
    for index, cell in enumerate(cells):
        side = "right" if align[index] == "r" else "left"
        label = f' data-label="{_escape_html(labels[index])}"' if labels else ""
        parts.append(f'<{tag} style="text-align:{side}"{label}>{escape_text(cell)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"
