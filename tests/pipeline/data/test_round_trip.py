"""Any table, written in any supported form, reads back the same on any number of shards."""

import csv
import gzip
import io
from datetime import datetime

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

WORDS = st.text("abzé貸 ,;|\t\n\"'%-=07", max_size=6).map(lambda middle: f"w{middle}x")
CELLS = [
    st.integers(-(10**12), 10**12),
    st.integers(-(10**9), 10**9).map(lambda cents: cents / 100),
    st.datetimes(datetime(1901, 1, 1), datetime(2100, 1, 1)).map(lambda moment: moment.replace(microsecond=0)),
    WORDS,
]


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 12))
    names = draw(st.lists(WORDS.map(lambda name: " ".join(name.split())), min_size=1, max_size=4, unique=True))
    table = {}
    for name in names:
        cells = draw(st.sampled_from(CELLS))
        table[name] = [draw(cells), *draw(st.lists(st.none() | cells, min_size=rows - 1, max_size=rows - 1))]
    return table | {"class": draw(st.lists(st.sampled_from(["good", "bad"]), min_size=rows, max_size=rows))}


def format_csv(table, format_cell=str, **dialect):
    text = io.StringIO()
    rows = ([cell if cell is None else format_cell(cell) for cell in row] for row in zip(*table.values(), strict=True))
    csv.writer(text, **dialect).writerows([list(table), *rows])
    return text.getvalue()


def format_german(cell):
    if isinstance(cell, datetime):
        return f"{cell:%d.%m.%Y %H:%M:%S}"
    return cell if isinstance(cell, str) else f"{cell:,.2f}".translate(str.maketrans(",.", ".,"))


def write_xlsx(table, path):
    book = openpyxl.Workbook()
    for row in [list(table), *zip(*table.values(), strict=True)]:
        book.active.append(row)
    book.save(path)


def write_arff(table, path):
    def quote_cell(cell):
        return "'" + str(cell).replace("'", "\\'").replace("\n", "\\n") + "'"

    kinds = {str: "string", datetime: "date", int: "integer", float: "real"}
    lines = [f"@attribute {quote_cell(name)} {kinds[type(cells[0])]}" for name, cells in table.items()]
    rows = [
        ", ".join("?" if cell is None else quote_cell(cell) for cell in row)
        for row in zip(*table.values(), strict=True)
    ]
    path.write_bytes("\n".join(["@relation r", *lines, "@data", *rows]).encode())


WRITERS = {
    "a.csv": lambda table, path: path.write_bytes(format_csv(table).encode()),
    "quoted.csv.gz": lambda table, path: path.write_bytes(
        gzip.compress(format_csv(table, quoting=csv.QUOTE_ALL).encode())
    ),
    "german.csv": lambda table, path: path.write_bytes(
        format_csv(table, format_german, delimiter=";").encode("utf-8-sig")
    ),
    "a.tsv": lambda table, path: path.write_bytes(format_csv(table, delimiter="\t").encode("utf-16")),
    "a.xlsx": write_xlsx,
    "a.arff": write_arff,
    "a.parquet": lambda table, path: parquet.write_table(pa.table(table), path, row_group_size=5),
    "a.feather": lambda table, path: feather.write_feather(pa.table(table), path, chunksize=5),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(table=tables(), shards=st.integers(1, 3))
def test_table_round_trip(read, tmp_path_factory, name, table, shards):
    path = tmp_path_factory.mktemp("table") / name
    WRITERS[name](table, path)
    assert read(path, shards).columns == table
