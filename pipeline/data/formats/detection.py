"""Detect a file's format from its content, and read its layout without reading its rows."""

import re

from fuzzy_core.errors import InputError
from pipeline.config.schema import DataSettings
from pipeline.data.formats.arff import is_arff, read_arff_layout
from pipeline.data.formats.columnar import ColumnarLayout, read_feather_layout, read_parquet_layout
from pipeline.data.formats.csv import DelimitedLayout, read_delimited_layout
from pipeline.data.formats.delta import DeltaFile, read_delta_layout
from pipeline.data.formats.encoding import FileText, TextHead, open_as_text
from pipeline.data.storage import SourceFile

FileLayout = DelimitedLayout | ColumnarLayout

SIGNATURE_BYTES = 64
# Formats that cannot be read, by a pattern of their first bytes.
UNSUPPORTED_SIGNATURES = {
    "SAS": rb"\x00{12}\xc2\xea\x81[\x60\x63]",
    "SAS transport": rb"HEADER RECORD\*{7}LIB|\*\*COMPRESSED\*\* ",
    "SPSS": rb"\$FL[23]@\(#\)",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01\x00",
    "R data": rb"RD[ABX][23]\n|X\n\x00\x00\x00[\x02\x03]",
    "MATLAB": rb"MATLAB \d\.\d MAT-file",
    "HDF5": rb"\x89HDF\r\n",
    "NumPy": rb"\x93NUMPY",
    "Python pickle": rb"\x80[\x02-\x05]",
    "Avro": rb"Obj\x01",
    "Arrow IPC stream": rb"\xff{4}",
    "SQLite": rb"SQLite format 3\x00",
    "DuckDB": rb".{8}DUCK.\x00",
    "Microsoft Access": rb"\x00\x01\x00\x00Standard (Jet|ACE) DB",
    "PDF": rb"%PDF-\d",
}
_SIGNATURE_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in UNSUPPORTED_SIGNATURES.items()}
# R compresses these without a suffix that says so, and ORC's signature could start a CSV header.
UNSUPPORTED_SUFFIXES = {".rds": "R data", ".rda": "R data", ".rdata": "R data", ".orc": "ORC"}


def read_layout(
    file: SourceFile, settings: DataSettings, warnings: list[str], first_layout: FileLayout | None = None
) -> FileLayout:
    """Read the layout of `file`. A text file with the header of `first_layout`, its table's first, reuses that."""
    if isinstance(file, DeltaFile):
        return read_delta_layout(file, warnings)
    with file.open() as stream:
        magic = stream.read(SIGNATURE_BYTES)
    if magic.startswith(b"PAR1"):
        return read_parquet_layout(file, warnings)
    if magic.startswith(b"ARROW1"):
        return read_feather_layout(file, warnings)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from pipeline.data.formats.excel import select_sheet

        sheet = select_sheet(file, settings, warnings)
        return read_delimited_layout(sheet, TextHead.from_text(sheet), ",", settings, warnings)
    if file.suffix in (".parquet", ".feather", ".xlsx"):
        raise InputError(f"{file.name} is not a {file.suffix} file, or it is corrupt or compressed. Export it again.")
    if file.suffix in (".json", ".jsonl", ".xml", ".html"):
        raise InputError(f"{file.name}: {file.suffix} files are not supported. Save the table as CSV or Parquet.")
    _reject_unsupported_format(file, magic)
    text, head = open_as_text(file, settings, warnings)
    if isinstance(first_layout, DelimitedLayout) and (layout := first_layout.apply_to_file(text, head)):
        return layout
    if is_arff(head):
        return read_arff_layout(text, head, settings)
    delimiter = settings.get_delimiter() or ("\t" if file.suffix == ".tsv" else None)
    return read_delimited_layout(text, head, delimiter, settings, warnings)


def _reject_unsupported_format(file: SourceFile, magic: bytes) -> None:
    if file.compression:
        with FileText(file).open() as stream:
            magic = stream.read(SIGNATURE_BYTES)
    matches = (name for name, pattern in _SIGNATURE_PATTERNS.items() if pattern.match(magic))
    if format_name := next(matches, UNSUPPORTED_SUFFIXES.get(file.suffix)):
        raise InputError(f"{file.name}: {format_name} files are not supported. Save the table as CSV or Parquet.")
