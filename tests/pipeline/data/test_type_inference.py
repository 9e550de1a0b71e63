"""Column type inference for files."""

from datetime import datetime

import pyarrow as pa
import pytest

from fuzzy_core.errors import InputError


@pytest.fixture
def read_column(read, saved):
    """Return a function that reads cells as a CSV column, and checks that sharding does not change the result."""

    def read_cells(cells, delimiter=";", name="x", **settings):
        rows = [f'"{cell}"{delimiter}{"ab"[row % 2]}' for row, cell in enumerate(cells)]
        path = saved("\n".join([f"x{delimiter}y", *rows]))
        whole, split = (read(path, shards, delimiter=delimiter, **settings) for shards in (1, min(len(cells), 5)))
        assert whole.columns == split.columns
        return whole.columns[name]

    return read_cells


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "2", "3", "1.5"], [1, 2, 3, 1.5]),
        (["1.234", "2.500", "1.234,5"], [1234, 2500, 1234.5]),
        (["1,234", "2,500", "1,234.5"], [1234, 2500, 1234.5]),
        (["1,234", "2,500", "0,125"], [1.234, 2.5, 0.125]),
        (["1\u202f234,5", "1'000", "12,34 €"], [1234.5, 1000, 12.34]),
        (["12,34,567.5", "1e3", ".5"], [1234567.5, 1000, 0.5]),
        (["\u22125", "5-", "(5)", "+5", "\uff15"], [-5, -5, -5, 5, 5]),
        (["12.3%", "-7 %", "0.5"], [0.123, -0.07, 0.5]),
        (["1", "None", "n.a.", "-inf"], [1, None, None, float("-inf")]),
    ],
)
def test_inference_parses_numbers(read_column, cells, values):
    assert read_column(cells) == values


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-01 17:30"],
        ["2024/1/31", "2024-02-01T18:30:00+01:00"],
        ["31/01/2024", "01/02/2024 17:30:00"],
        ["1/31/24", "2/1/24 5:30 PM"],
        ["31.01.2024", "1.2.2024 17:30"],
        ["31-Jan-24", "February 1, 2024 17:30:00.000Z"],
    ],
)
def test_inference_parses_dates(read_column, cells):
    assert read_column([*cells, "-"]) == [datetime(2024, 1, 31), datetime(2024, 2, 1, 17, 30), None]


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "3+", "1.50", "3+"],
        ["10001", "94110", "02134"],
        ["+", "-", "None"],
        ["1.2.10", "1.3.11", "2.1.10"],
        ["10-19", "20-29", "30-39"],
        ["2024-01-31", "soon", "later"],
    ],
)
def test_categories_keep_text_on_numeric_shard(read_column, cells):
    assert read_column(cells) == cells


def test_inference_parses_minimum_date(read_column):
    assert read_column(["0001-01-01", "-"]) == [datetime(1, 1, 1), None]


def test_inference_treats_mixed_codes_as_categories(read_column):
    cells = [str(100 + row) for row in range(30)] + [f"A/{row}" for row in range(12)]
    assert read_column(cells) == cells


def test_high_cardinality_text_is_normalized(read_column):
    cells = [f"C{row}" for row in range(300)]
    assert read_column([*cells, " C1 ", "NA", "e\u0301", "7.0"]) == [*cells, "C1", None, "é", "7"]


def test_settings_override_inferred_kind(read_column):
    assert read_column(["01", "2.0", "TRUE"], categorical=["x"]) == ["01", "2", "true"]
    assert read_column(["01", "02"], numeric=["x"]) == [1, 2]
    assert read_column(["1", "2", "oops"], ignore=["x"]) == [None] * 3
    assert read_column(["5", "-999", "-999.0"], missing=["-999"]) == [5, None, None]
    assert read_column(["NA", "EU"], missing=[]) == ["NA", "EU"]


@pytest.mark.parametrize(
    ("cells", "message", "fix", "first"),
    [
        (["1.234", "2.500"], r"'1.234' in row 1 .*data.decimal", {"decimal": ","}, 1234),
        (["1,234", "2,500"], r"'1,234' in row 1 .*data.decimal", {"decimal": ","}, 1.234),
        (["01/02/2024", "03/04/2024"], "data.date_order", {"date_order": "mdy"}, datetime(2024, 1, 2)),
        (["1", "2", "3", "4", "ten"], "'ten' in row 5 .*data.categorical", {"categorical": ["x"]}, "1"),
        (["2024-01-31", "2024-02-01", "2024-02-30"], "'2024-02-30' in row 3", {"ignore": ["x"]}, None),
        (["1.5", "2,5"], "two ways: '1.5' in row 1 .*'2,5' in row 2", {"ignore": ["x"]}, None),
        (["31/01/2024", "01/31/2024"], "two ways", {"ignore": ["x"]}, None),
        (["$5", "€5"], "mixes currencies", {"ignore": ["x"]}, None),
    ],
)
def test_inference_rejects_ambiguous_cells(read_column, cells, message, fix, first):
    with pytest.raises(InputError, match=message):
        read_column(cells)
    assert read_column(cells, **fix)[0] == first


def test_error_reports_global_row_index(read, saved):
    path = saved("x,y\n" + "".join(f"{'?!' if row == 83 else row},a\n" for row in range(1, 101)))
    with pytest.raises(InputError, match="in row 83 below"):
        read(path, shards=7)


def test_decimal_setting_rejects_contradicting_cells(read_column):
    with pytest.raises(InputError, match=r"does not fit data\.decimal"):
        read_column(["1.5", "2.5"], decimal=",")


def test_comma_delimiter_implies_decimal_point(read_column):
    assert read_column(["1.234", "2.500"], delimiter=",") == [1.234, 2.5]
    assert read_column(["1,234", "2,500"], delimiter=",") == [1234, 2500]


def test_ambiguous_format_follows_other_columns(read, saved):
    table = read(saved("a;b;c;d;y\n1.234;0,5;01/02/2024;31/01/2024;p\n"))
    assert (table.columns["a"], table.columns["c"]) == ([1234], [datetime(2024, 2, 1)])


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["2", "7", "-1"], [2, 7, -1]),
        (["true", "false", ""], [True, False, None]),
        (["0.5", "1"], [0.5, 1.0]),
        *[(cells, cells) for cells in (["1", "02"], ["+1", "-1"], ["1.0", "0.0"], ["True", "False"], ["1", "x"])],
    ],
)
def test_labels_are_typed_only_if_lossless(read_column, cells, labels):
    result = read_column(cells, target="x")
    assert [(label, type(label)) for label in result] == [(label, type(label)) for label in labels]


def test_labels_differing_in_case_warn(read, saved):
    assert "'Bad' and 'bad'" in read(saved("x,y\n1,bad\n2,Bad\n3,good\n")).notices


def test_empty_shard_has_schema(read, saved):
    table = read(saved("x,y\n1,a\n2,b\n"), shards=8)
    assert 0 in table.shard_rows
    assert table.schema.field("x").type == pa.float64()
