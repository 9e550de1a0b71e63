"""The notation that training infers, and its use in scoring."""

from datetime import datetime, time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from fuzzy_core import load
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.parsing.notation import Notation
from fuzzy_core.parsing.text import is_untyped_text
from pipeline.data import DataSettings, open_table, open_test_rows, plan_table
from tests.spelled import make_category_column, make_date_column, make_number_column

LOCAL_SETTINGS = ["tracking=none", "validation=none", "engine=local", "report=false", "output=out"]


def format_csv(cells, delimiter=";"):
    return "\n".join([f"x{delimiter}y", *(f'"{cell}"{delimiter}a' for cell in cells)])


@pytest.mark.parametrize(
    ("cells", "notation"),
    [
        (["1.5", "2"], Notation()),
        (["2024-01-31"], Notation()),
        (["1.234,5 €", "2"], Notation(decimal=",", grouped=True, unit="€")),
        (["-$1,234", "$2.50"], Notation(grouped=True, unit="$", unit_first=True)),
        (["6,5%", "7%"], Notation(decimal=",", unit="%")),
        (["1/31/2024", "1/2/2024"], Notation(date_order="mdy")),
        (["Dec-2011", "2018-01"], Notation(months=True)),
    ],
)
def test_notation_is_shard_invariant(read, saved, cells, notation):
    for shards in (1, 2):
        assert Notation.from_field(read(saved(format_csv(cells)), shards).schema.field("x")) == notation


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["Dec-2011", "2018-01", "-"], [datetime(2011, 12, 1), datetime(2018, 1, 1), None]),
        (["17:48:00", "2:05 am", "NA"], [time(17, 48), time(2, 5), None]),
        *[(cells, cells) for cells in (["2009-10", "2010-11", "2011-12", "2012-13", "2013-14"], ["12:30", "45:10"])],
    ],
)
def test_inference_parses_months_and_times(read, saved, cells, values):
    assert read(saved(format_csv(cells))).columns["x"] == values


@pytest.fixture
def read_test_rows(gather):
    def read_with_model(column, path, classes=("a", "b"), **settings):
        model = SimpleNamespace(columns=[column], used_columns=["x"], classes=classes)
        plan = plan_table(DataSettings(str(path), **settings))
        return gather(open_test_rows(plan, model, ColumnRoles("y")), plan).columns

    return read_with_model


@pytest.mark.parametrize(
    ("column", "cells", "delimiter", "first"),
    [
        (make_number_column(0, 3, decimal=","), ["1,234"], ",", 1.234),
        (make_number_column(0, 9000, decimal=",", grouped=True), ["1.234"], ",", 1234),
        (make_number_column(0, 9000, decimal=",", grouped=True), ["1.234", "2.5"], ",", 1.234),
        (make_number_column(0, 9000), ["1,234"], ";", 1.234),
        (make_number_column(0, 9000), ["1,234"], ",", 1234),
        (make_number_column(0, 9000, is_integer=True), ["1.234"], ";", 1234),
        (make_date_column(date_order="mdy"), ["02/01/2024"], ",", datetime(2024, 2, 1)),
        (make_date_column(date_order="mdy"), ["02/01/2024", "31/01/2024"], ",", datetime(2024, 1, 2)),
    ],
)
def test_ambiguous_format_follows_training(read_test_rows, saved, column, cells, delimiter, first):
    assert read_test_rows(column, saved(format_csv(cells, delimiter)))["x"][0] == first


def test_missing_markers_extend_training_markers(read_test_rows, saved):
    path = saved(format_csv(["-1", "-2", "NA", "3"]))
    assert read_test_rows(make_number_column(0, 9, missing=("-1",)), path, missing=["-2"])["x"] == [None, None, None, 3]


def test_class_label_overrides_missing_marker(read_test_rows, saved):
    assert read_test_rows(make_category_column("p", missing=()), saved("x,y\np,NA\np,?\n"), ("EU", "NA"))["y"] == [
        "NA",
        None,
    ]


def test_open_test_rows_rejects_other_currency(read_test_rows, saved):
    with pytest.raises(InputError, match="was in € in training, but holds '\\$5'"):
        read_test_rows(make_number_column(0, 9, unit="€"), saved(format_csv(["$5"])))


@pytest.mark.integration
def test_train_keeps_category_order(hedgerules):
    levels = ["poor", "fair", "good"]
    grades = pd.Categorical(["good", "poor", "fair"] * 20, levels, ordered=True)
    pd.DataFrame({"grade": grades, "y": grades == "poor"}).to_parquet("a.parquet", row_group_size=25)
    hedgerules("train", "data.path=a.parquet", "learner=chi", *LOCAL_SETTINGS)
    assert load("out/model.json").model_.columns[0].levels == tuple(levels)


def test_labels_merge_boolean_and_integer_parts(read, saved, tmp_path):
    saved("x,y\n1,0\n2,1\n", "parts/1.csv")
    parquet.write_table(pa.table({"x": [3, 4], "y": [True, False]}), tmp_path / "parts/2.parquet")
    parquet.write_table(pa.table({"x": [5], "y": [1]}), tmp_path / "parts/3.parquet")
    assert read(tmp_path / "parts").columns["y"] == [False, True, True, False, True]
    saved("x,y\n1,2\n", "parts/4.csv")
    with pytest.raises(InputError, match=r"true and false in .*2.parquet"):
        read(tmp_path / "parts")


@pytest.mark.integration
def test_edit_uses_training_missing_markers(hedgerules):
    random = np.random.default_rng(0)
    months = np.where(random.random(200) < 0.3, -1, random.integers(0, 60, 200))
    rows = pd.DataFrame({"months": months, "y": np.where((months >= 0) & (months < 20), "bad", "good")})
    rows.to_csv("a.csv", index=False)
    hedgerules("train", "data.path=a.csv", "data.missing=[-1]", "learner.generations=0", *LOCAL_SETTINGS)
    Path("rules.yaml").write_text("rules:\n- if: [[months, is missing]]\n  then: good\n")
    hedgerules("edit", "model=out/model.json", "rules=rules.yaml", "data.path=a.csv", "output=edited.json")
    assert load("edited.json").model_.predictor.rules[0].cases == (months == -1).sum()


def test_extra_columns_use_requested_names(saved, gather):
    plan = plan_table(DataSettings(str(saved("x,Region,age,y\n1,EU,30,a\n")), ignore=["Region"]))
    model = SimpleNamespace(columns=[make_number_column(0, 9)], used_columns=["x"], classes=("a", "b"))
    result = gather(open_test_rows(plan, model, ColumnRoles("y"), extra_columns=["region", "age", "x"]), plan).columns
    assert result == {"x": [1], "y": ["a"], "region": ["EU"], "age": [30]}
    assert gather(open_table(plan, extra_columns=["region"]), plan).columns["Region"] == ["EU"]


def test_untyped_text_excludes_declared_categories(read, tmp_path):
    text = pa.array(["1", "2"] * 50)
    parquet.write_table(
        pa.table({"a": text, "b": text.dictionary_encode(), "c": text, "y": text}), tmp_path / "a.parquet"
    )
    schema = read(tmp_path / "a.parquet", categorical=["c"]).schema
    assert [is_untyped_text(schema.field(name)) for name in "abc"] == [True, False, False]
