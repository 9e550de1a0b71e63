import pyarrow as pa
import pytest

from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.dataset.text_columns import infer_text_fields
from fuzzy_core.errors import InputError
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.parsing.reader import ARROW_TYPES
from tests.samples import split_into_shards


def infer_field(cells, *cuts):
    table = pa.table({"x": cells, "class": [0] * len(cells)})
    rows = load_labeled_data(split_into_shards(table, *cuts), ColumnRoles("class")).shards
    return infer_text_fields(rows, rows, table.schema, ["x"]).get("x")


@pytest.mark.parametrize("cuts", [(), (0, 1)])
@pytest.mark.parametrize(
    ("cells", "kind", "notation"),
    [
        (["01/02/2024", "31/01/2024", "-", None], "date", Notation(date_order="dmy")),
        (["Dec-2011", "2018-01"], "date", Notation(months=True)),
        (["2024-01-31T10:00:00+07:00", "2024-02-01T10:00:00+08:00"], "date", Notation(zone="+07:00")),
        (["17:48", "2:05 am"], "time", Notation()),
        (["1,234", "2,500"], "number", Notation(grouped=True)),
        (["1.234,5 €", "2"], "number", Notation(decimal=",", grouped=True, unit="€")),
        (["$1,234.50", "$2"], "number", Notation(grouped=True, unit="$", unit_first=True)),
        (["6,5%", "7%"], "number", Notation(decimal=",", unit="%")),
        (pa.DictionaryArray.from_arrays([0, 1], ["$5", "$6", "€7"]), "number", Notation(unit="$", unit_first=True)),
    ],
)
def test_infer_text_fields_detects_notation(cells, kind, notation, cuts):
    field = infer_field(cells, *cuts)
    assert (field.type, Notation.from_field(field)) == (ARROW_TYPES[kind], notation)


@pytest.mark.parametrize(
    "cells", [["1.5", "2"], ["$5", "€5"], ["1.5%", "2,5%"], ["1.234.567", "2.345.678"], ["5%", "6%", "high"]]
)
def test_infer_text_fields_keeps_categories(cells):
    assert infer_field(cells) is None


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "could start with the day or the month"),
        (["31/01/2024", "01/31/2024"], "mix day-first and month-first"),
        (["2024-01-31", "2024-02-01", "soon"], "'soon' is not a date"),
    ],
)
def test_infer_text_fields_rejects_invalid_dates(cells, message):
    with pytest.raises(InputError, match=message):
        infer_field(cells)
