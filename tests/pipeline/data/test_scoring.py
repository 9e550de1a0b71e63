"""Rows to score are matched by column name, and parsed with the kinds that the model stored."""

import pickle
from datetime import datetime

import pyarrow as pa
import pytest
from pyarrow import parquet

from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from pipeline.data import DataSettings, create_scoring_reader, open_test_rows, plan_table


def read_for_scoring(path, model, keep=(), parts=1):
    plan = plan_table(DataSettings(str(path)))
    reader = pickle.loads(pickle.dumps(create_scoring_reader(plan, model, keep)))
    pairs = [pair for part in plan.split_into_parts(parts) for pair in reader.read_batches(part)]
    assert all(
        passthrough.schema == reader.passthrough_schema and len(passthrough) == len(inputs)
        for inputs, passthrough in pairs
    )
    return [[row for pair in pairs for row in pair[side].to_pylist()] for side in (0, 1)]


def test_scoring_reader_uses_model_kinds(saved, model_of):
    model = model_of(a="number", code="category", day="date", gap="number")
    path = saved('junk,DAY,code,gap,a\nx,2024-01-31,7,,"1,234"\n')
    assert read_for_scoring(path, model)[0] == [{"a": 1234, "code": "7", "day": datetime(2024, 1, 31), "gap": None}]


def test_scoring_reader_passthrough_verbatim(saved, model_of):
    path = saved("id;a;note\n007;1,50; NA \n1e5;2;\n")
    inputs, passthrough = read_for_scoring(path, model_of(a="number"), keep=["id", "a", "note"], parts=3)
    assert inputs == [{"a": 1.5}, {"a": 2}]
    assert passthrough == [{"id": "007", "a": "1,50", "note": " NA "}, {"id": "1e5", "a": "2", "note": None}]


def test_scoring_reader_casts_typed_file(tmp_path, model_of):
    parquet.write_table(pa.table({"id": [2**60 + 1], "a": ["1.5"], "code": [7.0]}), tmp_path / "a.parquet")
    inputs, passthrough = read_for_scoring(tmp_path / "a.parquet", model_of(a="number", code="category"), keep=["id"])
    assert (inputs, passthrough) == ([{"a": 1.5, "code": "7"}], [{"id": 2**60 + 1}])
    with pytest.raises(InputError, match="'code' must hold dates"):
        read_for_scoring(tmp_path / "a.parquet", model_of(code="date"))


def test_scoring_reader_all_missing_row(saved, model_of):
    assert read_for_scoring(saved("a,b\n1,2\n?,?\n"), model_of())[0] == [{}, {}]
    assert read_for_scoring(saved('a\n1\n""\n2\n'), model_of(a="number"))[0] == [{"a": 1}, {"a": None}, {"a": 2}]
    assert read_for_scoring(saved("a,b\n"), model_of(a="number"))[0] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,other\n1,2\n", "no column 'day', which the model's rules use"),
        ("a,day\n1,2024-01-31\nhigh,2024-01-31\n", "'a' holds numbers, but 'high' in row 2"),
        ("a,day\n1,45322\n", "'day' holds dates, but '45322' in row 1"),
        ("a,day\n1,01/02/2024\n", "data.date_order"),
    ],
)
def test_scoring_reader_invalid_input(saved, model_of, content, message):
    with pytest.raises(InputError, match=message):
        read_for_scoring(saved(content), model_of(a="number", day="date"))


def test_open_test_rows_uses_training_schema(saved, model_of, gather):
    plan = plan_table(DataSettings(str(saved("Y,junk,CODE,w\n1,?!,7,2\n2,3,8,1\n"))))
    shards = open_test_rows(
        plan, model_of(("1", "2", "other"), code="category"), ColumnRoles("y", weight="w"), shards=2
    )
    assert gather(shards, plan).columns == {"code": ["7", "8"], "y": ["1", "2"], "w": [2, 1]}
