"""onnxruntime returns the scorer's results for an exported model."""

import subprocess
import sys
import unicodedata
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from benchmarks.tables import make_loans
from fuzzy_core import HedgeRuleClassifier, HedgeRuleRegressor
from fuzzy_core.dataset.columns import Column
from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.decision import ConformalIntervals
from fuzzy_core.model.rule_base import Rule
from fuzzy_core.model.serialization import read_model
from fuzzy_core.onnx_export import export_onnx
from fuzzy_core.parsing.notation import Notation
from tests.by_hand import make_classification_model, make_loan_model, make_regression_model
from tests.onnx_runtime import create_session, run_onnx

RELEASED_DIRECTORY = Path(__file__).parent / "model" / "released"
RULE_BASE_FILES = sorted(path for path in RELEASED_DIRECTORY.glob("*.json") if "neighborhood" not in path.name)
PREMISES = [
    [["late", "is at least", 2]],
    [["age", "is", "medium"], ["purpose", "is not", ["study", "business"]]],
    [["age", "is not", "low"], ["grade", "is at most", "B"], ["late", "is at most", 4]],
    [["age", "is missing"]],
    [["age", "is at least", "high"], ["purpose", "is present"]],
    [["score", "is", -8]],
    [["score", "is not", -7]],
    [["score", "is at most", 600]],
]


def draw_table(model, row_count=400):
    """Draw values in and beyond each column's range, with word corners, special codes, unseen and missing values."""
    rng, columns = np.random.default_rng(0), {}
    for column in model.scorer.columns:
        if column.is_numeric:
            corners = [corner for word in model.predictor.words.get(column.name, ()) for corner in word.get_corners()]
            margin = (column.high - column.low) / 5
            ordinary = rng.uniform(column.low - margin, column.high + margin, 60)
            candidates = [*ordinary, *corners, *column.codes * 5, *column.missing_values * 5, *[np.nan] * 8]
        else:
            candidates = [*column.categories, *map(str.upper, column.categories), "unseen", None]
        columns[column.name] = [candidates[index] for index in rng.integers(len(candidates), size=row_count)]
        if column.kind == "date":
            days = np.clip(columns[column.name], -1e5, 1e5)
            columns[column.name] = pa.array((days * 86_400).astype("datetime64[s]"), from_pandas=True)
    if model.exposure:
        columns[model.exposure] = rng.uniform(0, 2, row_count).round(1)
    if model.offset:
        columns[model.offset] = rng.normal(size=row_count)
    return pa.table(columns)


def assert_outputs_match(model, table=None):
    table = draw_table(model) if table is None else table
    if model.is_regression:
        result = model.regress_batch(table)
        expected = {"prediction": result.predictions, "lower": result.lower, "upper": result.upper}
    else:
        result = model.classify_batch(table)
        expected = {
            "prediction": np.array(model.classes)[result.labels],
            "probabilities": result.probabilities,
            "prediction_sets": result.prediction_sets,
        }
    expected["covered"] = result.covered if model.has_neutral_unknowns else None
    actual = run_onnx(model, table)
    assert list(actual) == [name for name, values in expected.items() if values is not None]
    for name, values in actual.items():
        assert values.shape == expected[name].shape
        if values.dtype == float:
            np.testing.assert_allclose(values, expected[name], rtol=1e-12, atol=1e-12, equal_nan=False)
        else:
            assert values.tolist() == expected[name].tolist()
    return actual


def make_classifier(classes=("default", "repaid")):
    rules = ((premise, index % len(classes), 1.7 + index / 3) for index, premise in enumerate(PREMISES))
    shares = (1 / len(classes),) * len(classes)
    return make_classification_model(*rules, classes=classes, prior=shares, baseline=shares)


def make_regressor(loss, **target):
    rules = ((premise, (-1) ** index * (index + 1) / 7, 1.0) for index, premise in enumerate(PREMISES))
    return make_regression_model(*rules, loss=loss, baseline=0.5, mean=1.0, **target)


@pytest.mark.parametrize("curve", ["linear", "s"])
@pytest.mark.parametrize("classes", [("default", "repaid"), (3, 5, 8), (False, True), (0.5, 1.5), ("rủi ro", "tốt")])
def test_export_matches_classifier(curve, classes):
    model = make_classifier(classes)
    outputs = assert_outputs_match(replace(model, predictor=replace(model.predictor, curve=curve)))
    assert set(outputs["prediction"].tolist()) == set(classes)


@pytest.mark.parametrize("decision", [{"threshold": {"b": 0.2}}, {"costs": {"a": {"b": 6, "c": 3}}}])
def test_export_applies_decision(decision):
    model = make_classifier(("a", "b", "c"))
    predictions = assert_outputs_match(model.with_decision(**decision))["prediction"]
    assert (predictions != assert_outputs_match(model)["prediction"]).any()


@pytest.mark.parametrize(
    ("loss", "exposure"), [("squared_error", None), ("gamma", None), ("poisson", None), ("poisson", "years")]
)
def test_export_matches_regressor(loss, exposure):
    intervals = ConformalIntervals(0.9, 100, -1.2, 2.0, 0.5, 0.0) if exposure else None
    assert_outputs_match(replace(make_regressor(loss, exposure=exposure), intervals=intervals))


@pytest.mark.parametrize("exposure", [-1.0, np.nan, np.inf])
def test_export_rejects_invalid_exposure(exposure):
    model = make_regressor("poisson", exposure="years")
    table = draw_table(model, 2).drop_columns("years").append_column("years", [[1.0, exposure]])
    with pytest.raises(InvalidArgument, match="The exposure years must be"):
        run_onnx(model, table)


@pytest.mark.parametrize("target", [{"loss": "squared_error"}, {"loss": "tweedie", "power": 1.5, "exposure": "years"}])
def test_export_adds_offset(target):
    model = make_regressor(offset="tariff", **target)
    assert_outputs_match(model)
    table = draw_table(model, 2).drop_columns("tariff").append_column("tariff", [[0.0, np.nan]])
    with pytest.raises(InvalidArgument, match="The offset tariff must be"):
        run_onnx(model, table)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_export_matches_fitted_scorecard_on_unknown_values(task):
    loans = make_loans(3000).to_pandas().drop(columns="customer_id")
    y, day_counts = loans.pop("class"), loans.pop("age") * 100
    X = loans.assign(opened=pd.to_datetime(day_counts, unit="D"), arrears=loans["arrears"].mask(y.index % 9 == 0, 98))
    risk = (
        (y == "default") + (X["housing"] == "rent") * 1.0 + X["card_usage"] + day_counts / 8000 + (X["arrears"] == 98)
    )
    estimator = (HedgeRuleRegressor if task == "regression" else HedgeRuleClassifier)(special_values={"arrears": [98]})
    target = risk if task == "regression" else pd.qcut(risk, 2 + (task == "multiclass"), labels=False)
    model = estimator.fit(X, target).model_
    assert {"housing", "card_usage", "opened", "arrears"} <= set(model.used_columns)
    assert set(assert_outputs_match(model)["covered"].tolist()) == {False, True}


@pytest.mark.parametrize("path", RULE_BASE_FILES, ids=lambda path: path.stem)
def test_export_matches_released_file(path):
    assert_outputs_match(read_model(path))


def test_export_rejects_model_without_rule_base():
    with pytest.raises(InputError, match="no ONNX form"):
        export_onnx(read_model(RELEASED_DIRECTORY / "2-neighborhood.json"))


@pytest.mark.parametrize("case_only", [False, True])
@pytest.mark.parametrize(
    "categories",
    [
        ("own", "Own", "a.c", "(x|y)*", "back\\slash", "two\nlines", "NA", "self employed"),
        ("Đà Nẵng", "Huế", "Straße", "Strasse 2", "İzmir", "ΟΔΟΣ", "서울", "東京"),
        ("0", "7", "02134", "-3", "0.5", "2.25", "1.125", "1000", "12345678900"),
        ("(0, 5]", "(5, 7.5]", "[10, 20)"),
        ("no", "yes"),
        ("false", "true"),
    ],
    ids=lambda categories: categories[0],
)
def test_export_matches_category_variants(categories, case_only):
    column = Column("x", "category", categories=categories, notation=Notation(missing=("?", "-99", "NA")))
    words = tuple(Word(category, categories=(category,)) for category in categories)
    conditions = [*(Condition("x", "is", category) for category in categories), Condition("x", "is missing")]
    rules = tuple(Rule((condition,), 0, index + 1.0) for index, condition in enumerate(conditions))
    model = make_regression_model()
    predictor = replace(model.predictor, rules=rules, words={"x": words})
    model = replace(model, columns=(replace(column, case_only=case_only),), predictor=predictor)
    texts = [*categories, "", "?", "-99", "abc", "x", "TRUE", "0", "1", "n", "2134", ".5", "1.23456789e+10"]
    texts += ["(0.0, 5.0]", "[10.0, 20.0)", "Hu\xea\u0301", "STRASSE", "Straße 2", "self\xa0employed"]
    texts += [convert(text) for text in texts for convert in (str.upper, str.lower, str.casefold)]
    texts += [variant for text in texts for variant in (unicodedata.normalize("NFD", text), text.replace(".", ","))]
    affixes = product(["", " ", "0", "\xa0"], ["", "\t ", "0", "00", ".0", ",00", ",000", ",0000", "."])
    assert_outputs_match(
        model, pa.table({"x": [prefix + t + suffix for prefix, suffix in affixes for t in set(texts)]})
    )


def test_export_treats_numeric_markers_as_missing():
    model = make_classifier()
    columns = tuple(replace(column, notation=Notation(missing=("-999",))) for column in model.columns)
    table = draw_table(replace(model, columns=columns))
    assert -999 in table["age"].to_pylist()
    assert_outputs_match(replace(model, columns=columns), table)


@pytest.mark.parametrize("row_count", [0, 1])
def test_export_accepts_small_batches(row_count):
    model = make_classifier().with_decision(costs={"default": {"repaid": 5}})
    assert_outputs_match(model, draw_table(model)[:row_count])


@pytest.mark.parametrize("model", [make_classification_model(), make_regression_model()], ids=["classes", "number"])
def test_export_without_rules_returns_baseline_for_each_row(model):
    assert len(assert_outputs_match(model, pa.table({"late": [1, 2, 3]}))["prediction"]) == 3


def test_export_declares_inputs_and_default_domain():
    content = export_onnx(make_loan_model())
    inputs = {item.name: (item.type, item.shape) for item in create_session(content).get_inputs()}
    numbers = dict.fromkeys(["late", "age", "score"], ("tensor(double)", ["rows", 1]))
    assert inputs == numbers | dict.fromkeys(["purpose", "grade"], ("tensor(string)", ["rows", 1]))
    assert {node.domain for node in onnx.load_from_string(content).graph.node} == {""}


def test_export_avoids_name_collisions():
    names = ["prediction", "input_prediction", "constant_0", "Less_0"]
    columns = tuple(Column(name, "number", 0, 9, whole=True) for name in names)
    rules = (([[name, "is at least", 2]], 0, 2 + index) for index, name in enumerate(names))
    model = make_classification_model(*rules, columns=columns)
    table = draw_table(model)
    outputs = run_onnx(model, table.rename_columns({"prediction": "input_prediction_"}))
    np.testing.assert_allclose(outputs["probabilities"], model.classify_batch(table).probabilities)


@pytest.mark.integration
def test_import_does_not_load_onnx():
    code = "import sys, fuzzy_core.onnx_export; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
