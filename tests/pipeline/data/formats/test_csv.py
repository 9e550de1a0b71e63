"""CSV variants read the same as the clean file, or raise an error that names the setting to use."""

import bz2
import gzip
from datetime import datetime

import pytest

from fuzzy_core.errors import InputError
from pipeline.data.formats import encoding

CLEAN = """\
age,income,opened,city,status
31,1200.5,2020-01-31,Zürich,good
45,,2021-02-03,"Köln, Süd",bad
27,-98000.25,2019-12-01,Zürich,good
"""
COLUMNS = {
    "age": [31, 45, 27],
    "income": [1200.5, None, -98000.25],
    "opened": [datetime(2020, 1, 31), datetime(2021, 2, 3), datetime(2019, 12, 1)],
    "city": ["Zürich", "Köln, Süd", "Zürich"],
    "status": ["good", "bad", "good"],
}
GERMAN = """\
age;income;opened;city;status
31;1.200,5;31.01.2020;Zürich;good
45;;03.02.2021;Köln, Süd;bad
27;-98.000,25;01.12.2019;Zürich;good
"""
SPACED = CLEAN.replace(",,", ",NA,").replace(",", " ").replace("Köln  Süd", "Köln, Süd")
FORMS = {
    "clean": CLEAN,
    "german": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
    "single spaces": SPACED,
    "a space after each row": SPACED.replace("\n", " \r\n"),
    "aligned with spaces": SPACED.replace(" ", "   ")
    .replace(",   ", ", ")
    .replace("\n4", "\n  4")
    .replace("5   ", "5\t"),
    "a blank between two spaces": SPACED.replace("NA", ""),
    "R's row names": "".join(f'"{row}" ' * bool(row) + f"{line}\n" for row, line in enumerate(SPACED.splitlines())),
    "sep line": "sep=;\r\n" + GERMAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "no final line end": CLEAN.rstrip(),
    "title": "Loans, 2024\n\n" + GERMAN,
    "title above tabs": "Loans made in May 2024\n"
    + GERMAN.replace(";", "\t").replace("Köln, Süd", '"Köln, Süd"').replace("\t\t", "\tNA\t"),
    "padded title": "Loans,,,,\n,,,,\nExported:,2024-05-01,by,Ann,\n" + CLEAN,
    "group names": "Person,,Account,,\n" + CLEAN,
    "units": CLEAN.replace("status\n", "status\nyears,EUR,,,\n"),
    "empty rows": CLEAN.replace("bad\n", "bad\n\n  \n,,,,\n") + ", ,,,\n\n",
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "separator after rows only": CLEAN.replace("good\n", "good,\n").replace("bad\n", "bad,\n"),
    "spaces": CLEAN.replace(",", ", ").replace(",  Süd", ", Süd").replace("\n", " \n"),
    "index without a name": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "question mark": CLEAN.replace(",,", ",?,"),
    "NA": CLEAN.replace(",,", ", NA ,"),
    "dash": CLEAN.replace(",,", ",-,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "accounting": CLEAN.replace("1200.5", '"$1,200.50"').replace("-98000.25", '"($98,000.25)"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_csv_variants_match_clean_file(read, saved, form):
    assert read(saved(FORMS[form]), shards=3).columns == COLUMNS


@pytest.mark.parametrize(("name", "pack"), [("a.CSV.GZ", gzip.compress), ("a.txt.bz2", bz2.compress)])
def test_csv_compressed_sharded_read(read, saved, name, pack):
    table = read(saved(pack(GERMAN.encode("utf-16")), name), shards=3)
    assert table.columns == COLUMNS
    assert max(table.shard_rows) < 3


@pytest.mark.parametrize("name", ["a[1].csv", "my loans, (copy) %20.txt", "данные/貸付.csv"])
def test_csv_path_with_glob_characters(read, saved, name):
    saved("x,y\n1,a\n", "a1.csv")
    assert read(saved(CLEAN, name)).columns == COLUMNS


@pytest.mark.parametrize("first", ['"5\\" disk"', "plain"], ids=["seen at once", "seen late"])
def test_csv_backslash_escapes(read, saved, monkeypatch, first):
    monkeypatch.setattr(encoding, "HEAD_BYTES", 32)
    rows = f"note,y\n{first},a\n" + "plain,a\n" * 4 + '"say \\"hi\\" twice",b\n"C:\\\\ \\"x\\" y",b\n'
    assert read(saved(rows), shards=3).columns["note"][-2:] == ['say "hi" twice', 'C:\\ "x" y']


@pytest.mark.parametrize("shards", [1, 4])
def test_csv_escaped_quote_across_shards(read, saved, shards):
    notes = ['5"', 'a", b', 'one"\ntwo', "C:\\", '"hi"']
    rows = "".join('"' + note.replace("\\", "\\\\").replace('"', '\\"') + '",a\n' for note in notes)
    assert read(saved("note,y\n" + rows), shards).columns["note"] == notes


def test_csv_literal_backslash(read, saved):
    rows = 'note,y\n"C:\\",a\n"{""k"": ""\\""v\\""""}",b\n'
    assert read(saved(rows)).columns["note"] == ["C:\\", '{"k": "\\"v\\""}']


def test_csv_single_column_with_spaces(read, saved):
    assert list(read(saved("home city\nNew York\nSan Jose\n")).columns) == ["home city"]


def test_csv_short_header_without_row_names(read, saved):
    with pytest.raises(InputError, match="3 cells, not 2"):
        read(saved("x,z\n1.5,2,a\n2.5,3,b\n"))


def test_csv_special_characters(read, saved):
    table = read(saved('x (m),"a, ""b""",class\n1,"own,\nmortgaged",p\n2,5" disk,q\n'))
    assert table.columns == {"x (m)": [1, 2], 'a, "b"': ["own,\nmortgaged", '5" disk'], "class": ["p", "q"]}


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        (CLEAN.split("\n", 1)[1], "Row 1 .* looks like data.*data.header=0", {"header": 0, "names": list(COLUMNS)}),
        (CLEAN.replace("income", "age"), "Columns 1 and 2 .* 'age'.*data.names", {"names": list(COLUMNS)}),
        (CLEAN + "Total,-96799.75,,,\n", "looks like a total.*data.footer=1", {"footer": 1}),
        (CLEAN + "\nSource: ledger\n3 rows\n\n", "1 cells, not 5: 'Source: ledger'.*data.footer", {"footer": 2}),
        (CLEAN.replace(",,", ",unknown,"), "'unknown' in row 2 .*data.missing", {"missing": ["unknown"]}),
    ],
    ids=["no header", "duplicate names", "total", "notes below", "a word among numbers"],
)
def test_csv_ambiguous_requires_setting(read, saved, content, message, fix):
    with pytest.raises(InputError, match=message):
        read(saved(content), shards=2)
    assert read(saved(content), shards=2, **fix).columns == COLUMNS


def test_csv_headerless_text_table(read, saved):
    with pytest.raises(InputError, match="looks like data"):
        read(saved("low,red,yes\nhigh,red,no\nlow,blue,yes\n"))


@pytest.mark.parametrize("header", ["0,1,2,class", "age,2019,2020,class"])
def test_csv_numeric_column_names(read, saved, header):
    assert list(read(saved(f"{header}\n1.5,2,3,a\n4,5,6,b\n")).columns) == header.split(",")


def test_csv_header_shorter_than_data_row(read, saved):
    assert read(saved(",x,y\n0,1,a\n1,None,b\n2,3,a\n")).columns["x"] == [1, None, 3]


def test_csv_category_named_total(read, saved):
    assert read(saved("loss,y\ntotal,a\npartial,b\ntotal,a\n")).shard_rows == [3]


def test_csv_detection_warnings(read, saved):
    notices = read(saved(("Loans\n" + GERMAN).encode("cp1252"))).notices
    assert all(setting in notices for setting in ("data.encoding", "data.header", "decimal commas"))


def test_csv_settings_override_detection(read, saved):
    path = saved("\n".join(["город цена", "Юг 1,250"]).encode("cp1251"))
    table = read(path, encoding="cp1251", delimiter="space", decimal=",", target="город")
    assert table.columns == {"город": ["Юг"], "цена": [1.25]}


def test_csv_late_non_ascii_character(read, saved):
    rows = "city,y\n" + f"{'x' * 200},a\n" * 11_000 + "Köln,b\n"
    assert read(saved(rows)).columns["city"][-1] == "Köln"
    with pytest.raises(InputError, match=r"data\.encoding=cp1252"):
        read(saved(rows.encode("cp1252")))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        ("\n \n", "a.csv", "is empty"),
        ("a,b\n", "a.csv", "no rows"),
        ('a,b\n1,x\n2,"y\n3,z\n', "a.csv", "never closed"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "a.csv", "never closed"),
        (CLEAN[:-13], "a.csv", "3 cells, not 5"),
        (gzip.compress(CLEAN.encode())[:-20], "a.csv.gz", "Cannot read"),
        (bytes(range(256)) * 4, "a.bin", "is not CSV"),
        ("PAR1 cut short", "a.parquet", "Cannot read"),
        ("PK\x03\x04 cut short", "a.xlsx", "as a workbook"),
        ('{"a": 1}', "a.json", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_csv_corrupt_file(read, saved, content, name, message):
    with pytest.raises(InputError, match=message):
        read(saved(content, name))


@pytest.mark.parametrize(
    "setting", [{"delimiter": ";;"}, {"decimal": "x"}, {"date_order": "ymd"}, {"header": 9}, {"encoding": "klingon"}]
)
def test_csv_invalid_setting(read, saved, setting):
    with pytest.raises(InputError, match=f"data.{next(iter(setting))}"):
        read(saved(CLEAN), **setting)


@pytest.mark.parametrize("row_count", [3, 11_000])
@pytest.mark.parametrize("city", ["Bern", "Köln"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_decoding_error_names_line_of_byte_outside_cp1252(read, saved, row_count, city, suffix):
    content = (f"city,y\n{city},b\n" + f"{'x' * 200},a\n" * row_count).encode("cp1252") + b"Gr\x8dz,b\nWien,a\n"
    with pytest.raises(InputError, match=f"byte 0x8D in line {row_count + 3}, after 'Gr'") as raised:
        read(saved(gzip.compress(content) if suffix else content, f"table.csv{suffix}"))
    assert "data.encoding=cp1252" not in str(raised.value)


@pytest.mark.parametrize(
    ("signature", "name", "format_name"),
    [
        (bytes(12) + bytes.fromhex("c2ea8160b31411cfbd92080009c7318c181f1011"), "a.sas7bdat", "SAS"),
        (bytes(12) + bytes.fromhex("c2ea8160b31411cfbd92080009c7318c181f1011"), "a.sas7bdat.gz", "SAS"),
        (b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!", "a.xpt", "SAS transport"),
        (b"$FL2@(#) SPSS DATA FILE", "a.sav", "SPSS"),
        (b"<stata_dta><header>", "export", "Stata"),
        (b"SQLite format 3\0", "a.db", "SQLite"),
        (gzip.compress(b"X\n"), "a.rds", "R data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named(read, saved, signature, name, format_name):
    content = signature + bytes(range(256))
    with pytest.raises(InputError, match=f": {format_name} files are not supported"):
        read(saved(gzip.compress(content) if name.endswith(".gz") else content, name))
