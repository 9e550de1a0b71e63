"""Byte ranges can be read independently, and together yield each row exactly once."""

import csv
import gzip
import io
import random
from itertools import pairwise

import pyarrow as pa
import pytest

from fuzzy_core.errors import InputError
from pipeline.data import scan
from pipeline.data.formats import csv as blocks
from pipeline.data.formats import csv as delimited
from pipeline.data.formats.csv import BlockSplitter

CELLS = ["x", "", '""', '"a\nb"', '"\n"', '",\r\n,"', '"say ""hi""\n"', '""""', '5" disk', '"q"', '"1,x\n2,y\n"']


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_ROW_BYTES", 64)
    monkeypatch.setattr(blocks, "FOOTER_BYTES", 8)


def parse_rows(data):
    return [row for row in csv.reader(io.StringIO(data.decode(), newline="")) if row]


def read_in_ranges(data, cuts):
    cutter, rows = BlockSplitter("a.csv", b",", block_bytes=100), []
    for start, stop in pairwise([0, *cuts, len(data) + 1]):
        stream = pa.BufferReader(data)
        at = stream.seek(cutter.find_row_start_before(stream, 0, start))
        for block in cutter.iter_blocks(stream, start - at, stop - at, lambda tail: tail):
            rows += parse_rows(block)
    return rows


def test_block_ranges_match_full_parse(short_rows):
    chance = random.Random(0)
    for _ in range(500):
        cells, end = chance.sample(CELLS, chance.randint(1, 3)) + ["x"] * chance.choice([0, 20]), chance.choice("\n\r")
        data = "".join(",".join(chance.choices(cells, k=3)) + chance.choice([end, "\r\n"]) for _ in range(60)).encode()
        assert read_in_ranges(data, sorted(chance.sample(range(len(data)), 6))) == parse_rows(data)


def test_block_splitter_rejects_long_field(short_rows):
    data = b'1,"' + b"2,x\n" * 100 + b'"\n3,y\n'
    for cut in range(70, 400, 13):
        with pytest.raises(InputError, match="row longer than"):
            read_in_ranges(data, [cut])


@pytest.mark.parametrize("name", ["big.csv", "big.csv.gz"])
def test_large_file_streamed_and_spooled(read, saved, monkeypatch, name):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(scan, "SPOOL_MEMORY_BYTES", 1 << 16)
    rows = range(60_000)
    notes = [f"line\n{row},looks like a row,b\nof its own" if row % 3 else "plain" for row in rows]
    text = "n,note,y\n" + "".join(f'{row},"{notes[row]}",a\n' for row in rows) + "0.5,last,b\nTotal,,\n"
    content = gzip.compress(text.encode(), 1) if name.endswith("gz") else text
    table = read(saved(content, name), shards=4, footer=1)
    assert table.columns["n"] == [*rows, 0.5]
    assert table.columns["note"] == [*notes, "last"]
    assert min(table.shard_rows) > 10_000


def test_spool_memory_limit(monkeypatch):
    monkeypatch.setattr(scan, "SPOOL_MEMORY_BYTES", 1 << 20)
    store, before = scan.ArraySpool(), pa.total_allocated_bytes()
    held = [store.store_array(pa.repeat(float(value), 100_000)) for value in range(20)]
    assert pa.total_allocated_bytes() - before <= 1 << 20
    assert [fetch()[-1].as_py() for fetch in held] == list(range(20))
