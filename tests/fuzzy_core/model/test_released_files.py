"""Test that released model files still load. Add files for each new format version, and never rewrite these."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import load
from fuzzy_core.dataset.columns import Column
from fuzzy_core.model.serialization import deserialize_model, read_model, serialize_model

TEST_DIRECTORY = Path(__file__).parent
FORMAT_1_PROBABILITIES = json.loads((TEST_DIRECTORY / "released_probabilities.json").read_text())
FORMAT_1_ROWS = pa.table(
    {"size": [-1, 0.3], "amount": [2, None], "noise": [3, 8], "flag": [0, 1], "colour": ["red", "blue"]}
)
FORMAT_2_SCORES = json.loads((TEST_DIRECTORY / "released_format_2.json").read_text())
FORMAT_2_ROWS = pa.table(
    {
        'net "income"; --\n(k€)': [8.61, 5.02, -7.89, -17.25],
        "debt": [8, 5, 9, 0],
        "select": [date(2020, 4, 23), date(2022, 10, 7), date(2023, 4, 7), date(2019, 7, 28)],
        "<b>home</b> | $x_1$": ["Thuê [nhà]*", "own, mortgaged", "own, mortgaged", "Thuê [nhà]*"],
        "flag": [False] * 4,
    }
)
FORMAT_3_SCORES = json.loads((TEST_DIRECTORY / "released_format_3.json").read_text())
FORMAT_3_ROWS = pa.table(
    {"age": [23, 47.5, 71, None, 60], "debt": [1.5, None, 8.2, 4, 4], "home": ["rent", "own", "own", "family", "boat"]}
)


@pytest.mark.parametrize("name", [*FORMAT_2_SCORES, *FORMAT_3_SCORES])
def test_load_scores_and_round_trip(name):
    path = TEST_DIRECTORY / "released" / f"{name}.json"
    estimator = load(path)
    rows, expected = (FORMAT_2_ROWS, FORMAT_2_SCORES) if name in FORMAT_2_SCORES else (FORMAT_3_ROWS, FORMAT_3_SCORES)
    scores = (estimator.predict if estimator.model_.is_regression else estimator.predict_proba)(rows)
    assert scores == pytest.approx(np.array(expected[name]), abs=1e-8)
    assert json.loads(serialize_model(estimator.model_))["model"] == json.loads(path.read_bytes())["model"]
    assert estimator.rules_text()


def test_load_format_3_points_and_unknown_values():
    estimator = load(TEST_DIRECTORY / "released" / "3-binary.json")
    assert estimator.predict_points(FORMAT_3_ROWS).tolist() == [491, 403, 491, 470, 468]
    assert estimator.model_.classify_batch(FORMAT_3_ROWS).covered.tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("name", FORMAT_1_PROBABILITIES)
def test_load_format_1_scores(name):
    estimator = load(TEST_DIRECTORY / "released" / f"{name}.json")
    assert estimator.predict_proba(FORMAT_1_ROWS) == pytest.approx(np.array(FORMAT_1_PROBABILITIES[name]), abs=1e-8)
    assert estimator.model_.decision and estimator.predict_sets(FORMAT_1_ROWS).any(axis=1).all()
    assert estimator.rules_text()


@pytest.mark.parametrize(
    ("categories", "cell", "code"),
    [
        (("7", "8"), "7.0", 2),
        (("02134", "10001"), "2134", 2),
        (("no", "yes"), "true", 2),
        (("EU", "US"), "NA", 2),
        (("Huế", "Đà Nẵng"), " ĐÀ NẴNG", 1),
        (("AB", "ab"), "Ab", 1),
    ],
)
def test_migration_matches_categories_by_case_only(categories, cell, code):
    model = read_model(TEST_DIRECTORY / "released" / "1-chi.json")
    model = replace(model, columns=(*model.columns, Column("x", "category", categories=categories)))
    assert deserialize_model(serialize_model(model)).columns[-1].get_category_code(cell) == code


def test_migration_sets_pinned_and_rate():
    model = read_model(TEST_DIRECTORY / "released" / "1-hedge.json")
    rules = [replace(rule, rate=None, pinned=False) for rule in model.predictor.rules]
    pin = {"if": [condition.to_parts() for condition in rules[1].conditions], "then": model.classes[rules[1].label]}
    model = replace(model, settings={"pinned": [pin]}, predictor=replace(model.predictor, rules=tuple(rules)))
    migrated = deserialize_model(serialize_model(model))
    assert [index for index, rule in enumerate(migrated.predictor.rules) if rule.pinned] == [1]
    assert [rule.rate for rule in migrated.predictor.rules] == [rule.correct / rule.cases for rule in rules]
    assert deserialize_model(serialize_model(migrated)) == migrated
