"""A value gives the same score in every type and form that holds it."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import HedgeRuleClassifier, load
from fuzzy_core.dataset.columns import Column, encode_column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.rule_base import Rule
from fuzzy_core.parsing.numbers import widen_floats
from fuzzy_core.sql.query import export_sql
from pipeline import Predictor, train
from tests.awkward import make_minimal_estimator
from tests.databases import run_sqlite_query
from tests.spelled import make_date_column, make_number_column, make_probe_model, make_rule_model

ROW_COUNT = 300
SETTINGS = {"tracking": "none", "validation": "none", "engine": "local", "report": False, "learner": "chi"}
ARGUMENTS = ["tracking=none", "validation=none", "engine=local", "report=false", "learner=chi"]
RATIOS = np.array([0.1, 0.3, 0.35, 0.6, 0.9])
DAYS = pd.Series(np.random.default_rng(0).integers(0, 900, ROW_COUNT))
TIMESTAMPS = pd.Timestamp("2021-03-01") + pd.to_timedelta(DAYS, "D")
LABELS = np.where(DAYS >= 450, "late", "early")


def build_estimator(model):
    return HedgeRuleClassifier().adopt(model)


def build_cut_model():
    """Build a model with cuts that float32 rounds across: 0.35 rounds down and 0.6 rounds up."""
    words = (Word("high", rises=(0.35, 0.35)), Word("low", falls=(0.6, 0.6)))
    rules = [Rule((Condition("x", "is", word.name),), 1, 1 + index) for index, word in enumerate(words)]
    return make_rule_model([make_number_column(0.1, 0.9), Column("z", "number", 0, 1)], {"x": words}, rules)


def test_widen_floats_matches_shortest_text():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=20_000) * 10.0 ** rng.integers(-9, 15, 20_000)).astype(np.float32)
    values = np.append(values, np.array([0, np.inf, np.nan, 0.7, 1e-3, 1e10, 16_777_216], np.float32))
    np.testing.assert_array_equal(widen_floats(values), values.astype(str).astype(float))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("repeat_count", [1, 500])
def test_predict_float32_matches_float64(repeat_count):
    estimator = build_estimator(build_cut_model())
    frame = pd.DataFrame({"x": np.tile(RATIOS, repeat_count), "z": 0.25})
    expected = estimator.predict_proba(frame)
    assert len(np.unique(expected[:, 1])) == 3
    dtypes = ("float32", "float16", "Float32", "float32[pyarrow]", pd.SparseDtype("float32"))
    mixed_frames = [frame.astype({"x": dtype}) for dtype in dtypes]
    for X in (frame.to_numpy(np.float32), frame.astype("float32"), pa.table(mixed_frames[0]), *mixed_frames):
        np.testing.assert_array_equal(estimator.predict_proba(X), expected)


def test_sql_float32_matches_float64(in_database):
    model = build_cut_model()
    expected = model.classify_batch(pa.table({"x": RATIOS})).probabilities[:, 1]
    scored = in_database(model, pa.table({"x": RATIOS.astype(np.float32)}))
    np.testing.assert_allclose(scored["p_good"], expected, rtol=0, atol=1e-14)


def test_encode_float32_matches_codes_with_more_digits():
    codes = (999_999_999.0, float(np.float32(99.9)))  # Format 2 stored the second for a float32 column.
    column = replace(make_number_column(0, 9), codes=codes)
    assert tuple(encode_column(pa.array(np.array(codes, np.float32)), column)) == codes


@pytest.mark.integration
def test_float32_training_rows_are_in_range(hedgerules):
    frame = pd.DataFrame({"x": RATIOS[DAYS // 180].astype(np.float32), "y": LABELS})
    frame.to_parquet("rows.parquet")
    frame.to_csv("rows.csv", index=False)
    hedgerules("train", "data.path=rows.parquet", "output=out", *ARGUMENTS)
    for suffix in ("csv", "parquet"):
        result = hedgerules("predict", "model=out/model.json", f"data.path=rows.{suffix}", f"output={suffix}.csv")
        assert "outside the training range" not in result.out + result.err
    pd.testing.assert_frame_equal(pd.read_csv("csv.csv"), pd.read_csv("parquet.csv"))


TEXT_COLUMNS = {
    "iso": TIMESTAMPS.dt.strftime("%Y-%m-%d"),
    "day first": TIMESTAMPS.dt.strftime("%d/%m/%Y %H:%M"),
    "months": TIMESTAMPS.dt.strftime("%b-%Y"),
    "offsets": TIMESTAMPS.dt.tz_localize("Asia/Kolkata").astype(str),
    "times": DAYS.map(lambda minutes: f"{minutes // 60:02}:{minutes % 60:02}"),
    "dollars": DAYS.map(lambda value: f"${value * 7.25:,.2f}"),
    "percent": DAYS.map(lambda value: f"{value / 10}%"),
}


@pytest.mark.parametrize("name", TEXT_COLUMNS)
@pytest.mark.integration
def test_fit_text_column_matches_csv_file(name, hedgerules):
    frame = pd.DataFrame({"x": TEXT_COLUMNS[name].mask(DAYS % 20 == 0), "y": LABELS})
    frame.to_csv("rows.csv", index=False)
    frame.to_parquet("rows.parquet")
    for suffix in ("csv", "parquet"):
        hedgerules("train", f"data.path=rows.{suffix}", f"output={suffix}", *ARGUMENTS)
    expected = load("csv/model.json")
    assert expected.model_.columns[0].is_numeric
    for estimator in (load("parquet/model.json"), type(expected)().fit(frame[["x"]], LABELS)):
        assert estimator.model_.columns == expected.model_.columns
        np.testing.assert_array_equal(estimator.predict_proba(frame), expected.predict_proba(frame))


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["01/02/2024", "03/04/2024"] * 150, "day or the month"), ([*TEXT_COLUMNS["iso"][1:], "soon"], "'soon'")],
)
def test_fit_rejects_unclear_text_dates(cells, message):
    with pytest.raises(InputError, match=message):
        make_minimal_estimator("chi").fit(pd.DataFrame({"x": cells}), LABELS)


def test_train_splits_by_text_dates(tmp_path):
    frame = pd.DataFrame({"x": DAYS % 7, "y": DAYS % 7 > 3})
    settings = SETTINGS | {"validation": "holdout", "target": "y", "time": "day"}
    typed, text = (
        train(frame.assign(day=cells), output=str(tmp_path / name), **settings)
        for name, cells in (("typed", TIMESTAMPS), ("text", TEXT_COLUMNS["iso"]))
    )
    assert text.model.model_.predictor == typed.model.model_.predictor


def test_evaluate_segments_text_dates_by_period():
    X = DAYS.to_frame("x")
    estimator = make_minimal_estimator("chi").fit(X, LABELS)
    typed, text = (estimator.evaluate(X, LABELS, by={"day": cells}) for cells in (TIMESTAMPS, TEXT_COLUMNS["iso"]))
    pd.testing.assert_frame_equal(text.segments, typed.segments)


def test_fit_excludes_row_counter():
    X = pd.DataFrame({"position": np.arange(1, ROW_COUNT + 1), "x": np.sort(DAYS) % 7})
    y = np.sort(LABELS)
    assert make_minimal_estimator("chi").fit(X, y).model_.used_columns == ["x"]
    estimator = make_minimal_estimator("hedge", special_values={"position": []}).fit(X, y)
    assert "position" in estimator.model_.used_columns


@pytest.mark.parametrize("source", ["frame", "parquet", "csv"])
@pytest.mark.integration
def test_predict_naive_times_use_training_zone(source, hedgerules):
    local = pd.Timestamp("2024-05-01") + pd.to_timedelta(DAYS * 3, "min")
    frame = pd.DataFrame({"x": local.dt.tz_localize("Australia/Perth"), "y": LABELS})
    if source == "frame":
        make_minimal_estimator("chi").fit(frame[["x"]], LABELS).save("model.json")
    else:
        getattr(frame, f"to_{source}")(f"rows.{source}", index=False)
        hedgerules("train", f"data.path=rows.{source}", "output=out", *ARGUMENTS)
        load("out/model.json").save("model.json")
    estimator = load("model.json")
    expected = estimator.predict_proba(frame)[:, 1]
    assert estimator.score(frame, LABELS) > 0.9
    utc = frame["x"].dt.tz_convert("UTC")
    for cells in (
        local,
        local.astype(str),
        utc,
        utc.astype(str),
        local.astype(str).where(DAYS % 2 > 0, utc.astype(str)),
    ):
        np.testing.assert_array_equal(estimator.predict_proba(cells.to_frame("x"))[:, 1], expected)
        for suffix in ("csv", "parquet"):
            getattr(cells.to_frame("x"), f"to_{suffix}")(f"new.{suffix}", index=False)
            hedgerules("predict", "model=model.json", f"data.path=new.{suffix}", "output=scored.parquet")
            np.testing.assert_array_equal(pd.read_parquet("scored.parquet")["p_late"], expected)


BANDS = pd.cut(DAYS, [-1, 90, 450, 700, 1000])
PANDAS_COLUMNS = {
    "cut": (BANDS, "category"),
    "interval": (BANDS.astype("interval"), "category"),
    "interval objects": (BANDS.astype(object), "category"),
    "ordered": (BANDS.cat.rename_categories(["none", "few", "many", "all"]), "category"),
    "period": (TIMESTAMPS.dt.to_period("M"), "date"),
    "period category": (TIMESTAMPS.dt.to_period("W").astype("category"), "date"),
    "timedelta": (pd.to_timedelta(DAYS, "h"), "number"),
    "sparse": (DAYS.where(DAYS >= 450, 0).astype(pd.SparseDtype(int, 0)), "number"),
    "nullable integer": (DAYS.astype("Int64").mask(DAYS < 20), "number"),
    "nullable boolean": ((DAYS >= 450).astype("boolean").mask(DAYS < 20), "category"),
    "arrow float": (DAYS.astype("float32[pyarrow]"), "number"),
    "arrow date": (TIMESTAMPS.astype("date32[pyarrow]"), "date"),
    "arrow string": (pd.Series(LABELS, dtype=pd.ArrowDtype(pa.string())), "category"),
}


@pytest.mark.parametrize("name", PANDAS_COLUMNS)
@pytest.mark.integration
def test_pandas_dtype_as_input_and_segment(name, tmp_path):
    cells, kind = PANDAS_COLUMNS[name]
    X = cells.to_frame("x")
    estimator = make_minimal_estimator("chi").fit(X, LABELS)
    assert estimator.model_.columns[0].kind == kind
    assert estimator.score(X, LABELS) > 0.9
    for by in ("x", cells.rename("segment")):
        assert len(estimator.evaluate(X, LABELS, by=by).segments) > 1
    run = train(X.assign(y=LABELS), target="y", output=str(tmp_path / "out"), **SETTINGS)
    np.testing.assert_array_equal(run.model.predict(X), estimator.predict(X))
    if name not in ("sparse", "interval objects"):  # Arrow has no conversion for these.
        table = pa.table(X)
        np.testing.assert_array_equal(estimator.predict_proba(table), estimator.predict_proba(X))
        assert make_minimal_estimator("chi").fit(table, LABELS).model_.columns == estimator.model_.columns


def test_interval_categories_are_ordered():
    expected = tuple(map(str, BANDS.cat.categories))
    estimator = make_minimal_estimator("chi").fit(BANDS.astype("interval").to_frame("x"), LABELS)
    assert estimator.model_.columns[0].levels == expected
    X = DAYS.to_frame("x")
    segments = make_minimal_estimator("chi").fit(X, LABELS).evaluate(X, LABELS, by=BANDS.rename("band")).segments
    assert tuple(segments.index.get_level_values(-1)) == expected


KEPT_COLUMNS = {
    "id": pa.array([2**62 + 1, None, 2**62 + 2]),
    "seen": pa.array([datetime(2024, 1, 1, tzinfo=UTC)] * 3, pa.timestamp("ms", "Asia/Seoul")),
}


@pytest.mark.parametrize("name", KEPT_COLUMNS)
def test_predictor_keeps_columns_or_rejects_numpy_batch(name):
    table = pa.table({"x": [1.0, 2.0, 3.0], name: KEPT_COLUMNS[name]})
    predictor = Predictor(build_estimator(make_probe_model(make_number_column(0, 9))), keep=[name])
    assert predictor(table)[name].equals(table[name])
    with pytest.raises(InputError, match=f"'{name}'.*batch_format=\"pyarrow\""):
        predictor({column: table[column].to_numpy() for column in table.column_names})


def test_predictor_rejects_numpy_times_for_zoned_model():
    batch = {"x": np.array(["2024-01-01"], "datetime64[us]")}
    assert len(Predictor(build_estimator(make_probe_model(make_date_column())))(batch)) == 1
    with pytest.raises(InputError, match="time zone"):
        Predictor(build_estimator(make_probe_model(make_date_column(zone="Asia/Seoul"))))(batch)


@pytest.mark.parametrize("cell", [1_700_000_000, 2_460_000.5, "1700000000", "20240201"])
def test_sqlite_rejects_number_in_date_column(cell):
    with pytest.raises(pd.errors.DatabaseError, match="Cannot read"):
        run_sqlite_query(pa.table({"x": [cell]}), export_sql(make_probe_model(make_date_column()), "t"))


@pytest.mark.system
@pytest.mark.parametrize(
    ("cell", "value"),
    [("TRUE", 1.0), ("CAST(1234.5 AS MONEY)", 1234.5), ("INTERVAL '36 hours'", timedelta(hours=36))],
)
def test_postgresql_scores_other_types_with_long_labels(postgres, cell, value):
    import psycopg

    model = replace(make_probe_model(make_number_column(0, 2000)), classes=("é" * 31 + " one", "é" * 31 + " two"))
    with psycopg.connect(postgres["utf8"]) as database:
        database.execute(f"CREATE TEMPORARY TABLE t AS SELECT {cell} AS x")
        database.execute(f"CREATE TEMPORARY TABLE scored AS {export_sql(model, 't', dialect='postgresql')}")
        row = database.execute("SELECT * FROM scored").fetchone()
    assert row[1:3] == pytest.approx(model.classify_batch(pa.table({"x": [value]})).probabilities[0], abs=1e-14)
