"""Read a workbook's sheet as CSV text, so that titles, totals and numeric strings are handled as in CSV files."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fuzzy_core.errors import InputError
from pipeline.config.schema import DataSettings
from pipeline.data.storage import SourceFile


@dataclass(frozen=True)
class SheetText:
    file: SourceFile
    sheet: str
    decimal: str

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        yield pa.BufferReader(_convert_sheet_to_csv(self))


def select_sheet(file: SourceFile, settings: DataSettings, warnings: list[str]) -> SheetText:
    with _open_workbook(file) as book:
        name = settings.sheet or _find_data_sheet(book, file, warnings)
        if name not in book.sheet_names:
            raise InputError(f"{file.name} has no sheet {name!r}. Set data.sheet to one of {book.sheet_names}.")
    return SheetText(file, name, settings.decimal or ".")


def _find_data_sheet(book: CalamineWorkbook, file: SourceFile, warnings: list[str]) -> str:
    names = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ] or book.sheet_names
    if len(names) == 1:
        return names[0]
    sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    largest = max(sheets, key=lambda sheet: sheet.width * sheet.height)
    candidates = [sheet.name for sheet in sheets if sheet.height > 1 and sheet.width >= max(largest.width - 1, 2)]
    if len(candidates) > 1:
        raise InputError(f"{file.name} has several tables. Set data.sheet to one of {candidates}.")
    warnings.append(f"Read the sheet {largest.name!r} of {file.name} (see data.sheet).")
    return largest.name


@contextmanager
def _open_workbook(file: SourceFile) -> Iterator[CalamineWorkbook]:
    with file.open() as stream:
        content = io.BytesIO(stream.read())
    try:
        yield CalamineWorkbook.from_filelike(content)
    except CalamineError as error:
        raise InputError(
            f"Cannot read {file.name} as a workbook ({error}). Unpack it, remove its password, or save it again."
        ) from None


@lru_cache(maxsize=1)
def _convert_sheet_to_csv(text: SheetText) -> bytes:
    def format_cell(cell: object) -> object:
        if isinstance(cell, bool):
            return str(cell).lower()
        return repr(cell).removesuffix(".0").replace(".", text.decimal) if isinstance(cell, float) else cell

    with _open_workbook(text.file) as book:
        rows = book.get_sheet_by_name(text.sheet, load_merged_cells=False).to_python(skip_empty_area=False)
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(format_cell, row) for row in rows)
    return buffer.getvalue().encode()
