from datetime import date, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fuzzy_core.dataset import categorical_profile
from fuzzy_core.dataset.columns import encode_columns
from fuzzy_core.dataset.dataset import prepare_dataset
from fuzzy_core.dataset.folds import split_train_test
from fuzzy_core.dataset.profiling import ColumnDeclarations
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.dataset.targets import load_labeled_data
from fuzzy_core.errors import MAX_CATEGORIES, MAX_COLUMNS, InputError
from tests.samples import get_single_shard, make_dataset, make_mixed_table, split_into_shards

ROWS = 300
UNIQUE = np.random.default_rng(0).choice(10**7, ROWS, replace=False)


def summarize_with_column(name, cells, rows=ROWS):
    return make_dataset(make_mixed_table(rows).append_column(name, [cells]), rows // 3).summary


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("customer_id", UNIQUE, "identifier"),
        ("Customer Number", UNIQUE, "identifier"),
        ("loanID", np.arange(ROWS), "identifier"),
        ("x", 100_001 + np.arange(ROWS), "identifier"),
        ("x", [f"C{number}" for number in UNIQUE], "identifier"),
        ("balance", UNIQUE, "number"),
        ("number of visitors", UNIQUE, "number"),
        ("x", np.arange(ROWS), "identifier"),
        ("x", np.arange(ROWS, 0, -1), "identifier"),
        ("x", np.flatnonzero(np.arange(ROWS * 5 // 4 + 5) % 5)[:ROWS], "identifier"),
        ("x", np.random.default_rng(0).permutation(ROWS), "number"),
        ("x", np.arange(ROWS) * 5, "number"),
        ("x", [f"Person {row // 5}" for row in range(ROWS)], "identifier"),
        ("x", 2**62 + np.arange(ROWS) % 4, "category"),
        ("x", [-1e308, 1e308] * (ROWS // 2), "number"),
        ("x", [7] * ROWS, "constant"),
        ("x", ["same"] * ROWS, "constant"),
        ("x", [None] * ROWS, "constant"),
        ("x", [1, None] * (ROWS // 2), "number"),
        ("x", [True, False] * (ROWS // 2), "category"),
        ("x", [date(2020, 1, 1) + timedelta(day) for day in range(ROWS)], "date"),
    ],
)
def test_profile_infers_column_kind(name, cells, kind):
    summary = summarize_with_column(name, cells)
    assert summary.columns[-1].kind == kind
    assert any(repr(name) in warning for warning in summary.notices) == (kind in ("identifier", "constant"))


def test_categories_merge_case_variants_except_short_codes():
    column = summarize_with_column("x", ["rent", "rent", " Rent ", "Aa", "aa", ""] * 50).columns[-1]
    assert (column.categories, column.blanks) == (("Aa", "aa", "rent"), True)


def test_categories_pool_rare_values():
    summary = summarize_with_column("x", [f"town {row % 25}" for row in range(ROWS - 2)] + ["hamlet", "farm"])
    assert len(summary.columns[-1].categories) == 25 and summary.columns[-1].pooled
    assert "hamlet" not in summary.to_text()
    assert "'x' (2 rows)" in summary.notices[0]


def test_category_limit_keeps_informative_rare_value():
    rng = np.random.default_rng(0)
    shop = np.r_[rng.integers(400, size=40_000), [400] * 15]
    table = pa.table(
        {"shop": np.char.add("s", shop.astype(str)), "class": (rng.random(len(shop)) < 0.1) | (shop == 400)}
    )
    summary = make_dataset(table, 9_000).summary
    (column,) = summary.columns
    assert len(column.categories) == MAX_CATEGORIES and "s400" in column.categories
    pooled = np.isin(table["shop"], column.categories, invert=True).sum()
    assert f"limit of 250 categories. Pooled the rest, which hold {pooled:,} of" in summary.notices[0]


def test_count_values_is_exact_after_sketch_overflow(monkeypatch):
    monkeypatch.setattr(categorical_profile, "SKETCH_CAPACITY", 64)
    codes = np.random.default_rng(0).zipf(1.3, 5_000)
    table = pa.table({"x": codes.astype(str), "class": np.arange(5_000) % 2}).sort_by("x")
    values, rows = np.unique(codes, return_counts=True)
    expected = {str(value): count for value, count in zip(values, rows, strict=True) if count > 5_000 // 64}
    for cuts in ((), (0, 10, 900, 4_000)):
        result = categorical_profile.count_values(
            load_labeled_data(split_into_shards(table, *cuts), ColumnRoles("class")).shards, ["x"]
        )["x"]
        assert dict(zip(result.values.to_pylist(), result.row_counts, strict=True)) == expected


def test_ordered_levels_from_setting_or_dictionary():
    sizes = pd.Categorical(["M", "S", "L"] * 100, ["S", "M", "L", "XL"], ordered=True)
    assert summarize_with_column("x", pa.array(sizes)).columns[-1].levels == ("S", "M", "L", "XL")
    shards, roles = split_into_shards(make_mixed_table(), 100), ColumnRoles("class")
    declared = ColumnDeclarations(ordered={"colour": ["red", "green", "blue"], "flag": [1, 0]})
    *_, flag, colour = prepare_dataset(shards, roles, None, 0, declared).features
    assert (flag.levels, colour.levels) == (("1", "0"), ("red", "green", "blue"))
    for declared, message in [
        (ColumnDeclarations(ordered={"colour": ["red", "green"]}), "omits 'blue'"),
        (ColumnDeclarations(ordered={"color": ["a", "b"]}), "Did you mean 'colour'"),
        (ColumnDeclarations(ordered={"colour": ["red", "red"]}), "different values"),
        (ColumnDeclarations({"colour": [-9]}), "holds categories"),
        (ColumnDeclarations({"size": ["none"]}), "at most 16 numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare_dataset(shards, roles, None, 0, declared)


def insert_codes(cells, *codes):
    cells = np.array(cells)
    for index, code in enumerate(codes):
        cells[index::15] = code
    return cells


SCORES = np.random.default_rng(1).integers(300, 850, ROWS)
DAYS = np.datetime64("2020-01-01") + SCORES


@pytest.mark.parametrize(
    ("cells", "codes"),
    [
        (insert_codes(SCORES, -99999), [-99999]),
        (insert_codes(SCORES, 9998, 9999, -999), [-999, 9998, 9999]),
        (insert_codes(SCORES % 40, -1), [-1]),
        (insert_codes(SCORES % 8, -7, -8, -9), [-9, -8, -7]),
        (insert_codes(SCORES % 5, 99), [99]),
        (insert_codes(SCORES / 1000, -1), [-1]),
        (insert_codes(-SCORES, 365243), [365243]),
        (insert_codes(DAYS, np.datetime64("9999-12-31")), [2932896]),
        (insert_codes(SCORES, 999), []),  # A cap.
        (SCORES % 11 - 2, []),  # A scale from -2 to 8.
        (SCORES % 3 - 1, []),
        (insert_codes(SCORES - 500, -1), []),
        (insert_codes(SCORES, 0), []),
        (np.r_[SCORES[1:], 9999], []),  # Not repeated.
    ],
)
def test_special_codes_are_detected(cells, codes):
    summary = summarize_with_column("x", cells)
    column = summary.columns[-1]
    assert list(column.codes) == codes
    assert any("special code" in warning for warning in summary.notices) == bool(codes)
    assert not any(column.low <= code <= column.high for code in codes)


def test_special_codes_declared_replace_detected():
    table = pa.table({"x": insert_codes(SCORES, -999, 500), "class": SCORES > 600})
    data = prepare_dataset(split_into_shards(table), ColumnRoles("class"), None, 0, ColumnDeclarations({"x": [500]}))
    assert (data.features[0].codes, data.features[0].low) == ((500,), -1000)
    assert not any("special code" in warning for warning in data.summary.notices)
    assert 500 not in data.profiles["x"].values
    binned = data.bin_features()
    assert (get_single_shard(binned.shards).bins == binned.binning.value_bin_counts[0] + 1).sum() == (
        np.array(table["x"]) == 500
    ).sum()


def test_select_features_is_stable_across_folds():
    cells = np.random.default_rng(0).normal(size=(40, 2_000))
    table = pa.table({f"x{j}": cells[j] for j in range(40)} | {"class": (cells[3] * cells[30] > 0) | (cells[39] > 1)})
    for fold in range(3):
        data = prepare_dataset(
            split_train_test(split_into_shards(table), ColumnRoles("class"), 3, fold, 0)[0],
            ColumnRoles("class"),
            None,
            0,
        )
        selected = {column.name for column in data.select_features(10).features}
        assert {"x39", "x0", "x1", "x2", "x3", "x4", "x5"} <= selected and "x30" not in selected
        assert "left out 30 of the 40" in data.warnings[0]


def test_summary_warns_about_target_leakage():
    (warning,) = summarize_with_column("outcome", make_mixed_table(ROWS)["class"].combine_chunks()).notices
    assert "'outcome' alone gives the class away" in warning


def test_summary_counts_unlabeled_rows():
    table = make_mixed_table(ROWS)
    unlabeled = table[:4].set_column(5, "class", [["", None, " ", None]])
    summary = make_dataset(pa.concat_tables([unlabeled, table]), 2).summary
    assert (summary.rows, summary.unlabelled) == (ROWS, 4)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a"] * ROWS, "only one class"), (UNIQUE / 7, "looks continuous"), ([None] * ROWS, "no rows")],
)
def test_prepare_dataset_rejects_invalid_labels(labels, message):
    with pytest.raises(InputError, match=message):
        make_dataset(make_mixed_table(ROWS).set_column(5, "class", [labels]))


def test_prepare_dataset_rejects_invalid_columns():
    with pytest.raises(InputError, match="Did you mean 'amount'"):
        make_dataset(make_mixed_table(), ignore=("amont",))
    with pytest.raises(InputError, match="over 1,000 distinct"):
        make_dataset(pa.table({"x": np.arange(9000.0), "class": np.arange(9000) % 1500}))
    with pytest.raises(InputError, match="the limit is"):
        make_dataset(pa.table({f"x{j}": [0, 1] for j in range(MAX_COLUMNS + 1)} | {"class": [0, 1]}))
    with pytest.raises(InputError, match="zero or more"):
        make_dataset(make_mixed_table(), weight="size")


def test_bin_features_matches_searchsorted():
    table = make_mixed_table(2000).sort_by("class")
    data = make_dataset(table)
    binned = data.bin_features()
    binning, bins = binned.binning, get_single_shard(binned.shards).bins
    for index, values in enumerate(encode_columns(table, data.features)):
        expected = np.where(
            np.isnan(values), binning.value_bin_counts[index], np.searchsorted(binning.edges[index], values)
        )
        assert (bins[index] == expected).all()
    assert binning.values[2, :9].tolist() == list(range(9))


def test_numeric_strings_require_informative_order():
    rng = np.random.default_rng(0)
    level, shop = rng.integers(40, size=(2, 4_000))
    wet = rng.random(4_000) < (level / 40 + rng.random(40)[shop]) / 2
    humidity = np.where(rng.random(4_000) < 0.05, "NA", level.astype(str))
    texts = {"humidity": humidity, "shop": shop.astype(str), "postcode": (level + 70_100).astype(str)}
    texts |= {"padded": np.char.zfill(level.astype(str), 2), "stray": np.r_[humidity[1:], ["dry"]]}
    table = pa.table(texts | {"typed": pa.array(humidity).dictionary_encode(), "class": wet})
    data = make_dataset(table, 0, 700)
    assert [column.name for column in data.features if column.is_numeric] == ["humidity"]
    assert data.features == make_dataset(table).features and "'humidity'" in data.summary.notices[0]
    (block,) = get_single_shard(make_dataset(table).shards).iter_blocks(data.features)
    assert np.array_equal(block.values, encode_columns(table, data.features), equal_nan=True)
    assert not make_dataset(table, categorical=("humidity",)).features[0].is_numeric
    for fold in range(2):
        training = split_train_test(split_into_shards(table), ColumnRoles("class"), 2, fold, 0)[0]
        assert [c.name for c in prepare_dataset(training, ColumnRoles("class"), None, 0).features if c.is_numeric] == [
            "humidity"
        ]
