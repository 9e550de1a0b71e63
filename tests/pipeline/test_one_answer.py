"""Generated tables, written in random CSV styles, get the same probabilities through every interface."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import load
from fuzzy_core.dataset.columns import to_float_array
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.rule_base import InferenceConfig, Rule, RuleBase
from fuzzy_core.model.serialization import read_model, write_model
from pipeline.cli import main
from tests.onnx_runtime import run_onnx

MINIMAL_OVERRIDES = ["tracking=none", "validation=none", "engine=local", "report=false", "learner=chi"]
MISSING_MARKER = "-99"
DATE_FORMATS = ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%Y-%m-%d"]


class CsvStyle(NamedTuple):
    delimiter: str
    decimal: str
    grouped: bool
    dates: str
    encoding: str
    alternate_text: bool  # Whether categories are in capitals, and codes have gained or lost zeros.


def draw_style(rng, **fixed):
    delimiter, decimal = [(",", "."), (";", ","), ("\t", "."), (",", ",")][rng.integers(4)]
    dates, encoding = rng.choice(DATE_FORMATS), rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    return CsvStyle(delimiter, decimal, rng.random() < 0.5, str(dates), str(encoding), True)._replace(**fixed)


def draw_rows(rng, row_count):
    frame = pd.DataFrame(
        {
            "amount": rng.uniform(-500, 9000, row_count).round(2),
            "weight": rng.uniform(0.2, 3, row_count).round(3),
            "rate": rng.integers(0, 1000, row_count) / 1000,
            "opened": pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(0, 900, row_count), "D"),
            "ended": pd.to_datetime(rng.integers(0, 1440, row_count), unit="m").time,
            "region": rng.choice(["NA", "EU", "Đà Nẵng", "None"], row_count),
            "zip": rng.choice(["02134", "00501", "7"], row_count),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


def format_cells(frame, style):
    def format_number(value, format_spec, unit=""):
        return format(value, format_spec).translate(str.maketrans(",.", ",." if style.decimal == "." else ".,")) + unit

    formatters = {
        "amount": lambda value: format_number(value, ",.2f" if style.grouped else ".2f", " €"),
        "weight": lambda value: format_number(value, ".3f"),
        "rate": lambda value: format_number(100 * value, ".1f", "%"),
        "opened": lambda value: value.strftime(style.dates),
        "ended": lambda value: value.strftime("%I:%M %p" if style.alternate_text else "%H:%M:%S"),
        "region": lambda value: value.upper() if style.alternate_text else value,
        "zip": lambda value: format_number(float(value), ".1f") if style.alternate_text else value,
    }
    text = pd.DataFrame(
        {name: frame[name].map(formatter, na_action="ignore") for name, formatter in formatters.items()}
    )
    return text.astype(object).fillna(dict.fromkeys(["amount", "weight", "zip"], MISSING_MARKER)).fillna("").astype(str)


def write_csv(text, style, path):
    text.to_csv(path, sep=style.delimiter, encoding=style.encoding, index=False)
    return path


def restore_column(column, cells):
    """Restore the range or categories of `column`, which a model omits for columns that its rules do not use."""
    if column.kind == "category":
        return replace(column, categories=tuple(sorted(cells.unique().to_pylist())))
    return replace(column, low=float(to_float_array(cells).min()), high=float(to_float_array(cells).max()))


def make_probe_model(model, rows):
    """Replace the rules of `model` so that its probabilities depend on every column."""
    words, rules, typed = {}, [], pa.table(rows)
    columns = [restore_column(column, typed[column.name].drop_null().combine_chunks()) for column in model.columns]
    for column in columns:
        category_words = [Word(name, categories=(name,)) for name in column.categories]
        words[column.name] = tuple(category_words) or (Word("high", rises=(column.low, column.high)),)
        conditions = [Condition(column.name, "is", word.name) for word in words[column.name]]
        for condition in (*conditions, Condition(column.name, "is missing")):
            rules.append(Rule((condition,), len(rules) % 2, 0.3 + len(rules) / 23))
    return replace(
        model, columns=tuple(columns), predictor=RuleBase(tuple(rules), words, "linear", InferenceConfig(), (0.5, 0.5))
    )


class Case(NamedTuple):
    model: Path
    rows: pd.DataFrame
    training_style: CsvStyle  # The training file's style, except for the text of categories.
    other_style: CsvStyle
    expected: np.ndarray


@pytest.fixture(scope="module", params=range(4))
def case(request, tmp_path_factory):
    rng, directory = np.random.default_rng(request.param), tmp_path_factory.mktemp("case")
    training_style = draw_style(rng, dates=DATE_FORMATS[request.param])
    training = draw_rows(rng, 150)
    text = format_cells(training, training_style._replace(alternate_text=False))
    path = write_csv(
        text.assign(status=rng.choice(["bad", "good"], len(text))), training_style, directory / "train.csv"
    )
    assert (
        main(
            [
                "train",
                f"data.path={path}",
                f"data.missing=[{MISSING_MARKER}]",
                f"output={directory / 'out'}",
                *MINIMAL_OVERRIDES,
            ]
        )
        == 0
    )
    model = make_probe_model(read_model(directory / "out" / "model.json"), training)
    assert [column.kind for column in model.columns] == ["number"] * 3 + ["date", "time"] + ["category"] * 2
    write_model(model, directory / "model.json")
    rows = draw_rows(rng, 40)
    other_style = draw_style(rng, decimal="," if training_style.decimal == "." else ".")
    return Case(
        directory / "model.json",
        rows,
        training_style,
        other_style,
        model.classify_batch(pa.table(rows)).probabilities[:, 1],
    )


def assert_probabilities_equal(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=1e-13)


@pytest.mark.integration
def test_predict_matches_for_files_and_single_rows(case, hedgerules):
    def predict_file(rows, style):
        path = write_csv(format_cells(rows, style), style, "new.csv")
        hedgerules("predict", f"model={case.model}", f"data.path={path}", "output=scored.parquet")
        return pd.read_parquet("scored.parquet")["p_good"]

    for style in (case.training_style, case.other_style):
        assert_probabilities_equal(predict_file(case.rows, style), case.expected)
    # A single row cannot reveal that 01/02/2024 has a different day and month order than the training file.
    for row, style in enumerate([case.training_style, case.other_style._replace(dates=case.training_style.dates)] * 3):
        assert_probabilities_equal(predict_file(case.rows[row : row + 1], style), case.expected[row : row + 1])


@pytest.mark.integration
def test_estimator_matches_for_text_and_mixed_cells(case):
    model, text = load(case.model), format_cells(case.rows, case.training_style)
    mixed = text.astype(object).where(np.arange(len(text))[:, None] % 2 == np.zeros(7), case.rows.astype(object))
    for X in (
        text,
        text.iloc[:, ::-1],
        text.astype("category"),
        mixed,
        format_cells(case.rows, case.other_style),
        pa.table(text),
    ):
        assert_probabilities_equal(model.predict_proba(X)[:, 1], case.expected)
    assert_probabilities_equal(
        [model.predict_proba(text[row : row + 1])[0, 1] for row in range(10)], case.expected[:10]
    )


def test_explain_and_calibrate_match(case, hedgerules):
    labels = np.where(np.arange(len(case.rows)) % 3, "bad", "good")
    path = write_csv(format_cells(case.rows, case.other_style).assign(status=labels), case.other_style, "new.csv")
    model, arguments = load(case.model), [f"model={case.model}", f"data.path={path}"]
    explanation = json.loads(hedgerules("explain", *arguments, "row=3", "format=json").out)
    assert_probabilities_equal(explanation["probabilities"]["good"], case.expected[3])
    hedgerules("calibrate", *arguments, "output=calibrated.json")
    assert read_model("calibrated.json").conformal == model.calibrate(case.rows, labels).model_.conformal


def test_sql_matches_for_text_and_typed_columns(case, in_database):
    typed = case.rows.assign(
        amount=case.rows["amount"].fillna(float(MISSING_MARKER)), zip=case.rows["zip"].astype(float)
    )
    for rows in (format_cells(case.rows, case.training_style), typed):
        assert_probabilities_equal(in_database(read_model(case.model), pa.table(rows))["p_good"], case.expected)


def test_onnx_matches_for_category_variants_and_missing_markers(case):
    text = format_cells(case.rows, case.other_style)
    variants = case.rows.assign(amount=case.rows["amount"].fillna(float(MISSING_MARKER)), **text[["region", "zip"]])
    for rows in (case.rows, variants):
        outputs = run_onnx(read_model(case.model), pa.table(rows))
        assert_probabilities_equal(outputs["probabilities"][:, 1], case.expected)


@pytest.mark.integration
def test_served_model_matches_for_json_and_csv(case, tmp_path, monkeypatch):
    import mlflow.pyfunc
    from mlflow.pyfunc import scoring_server

    from pipeline.tracking.models import _build_signature

    monkeypatch.setattr(scoring_server, "parse_csv_input", scoring_server.parse_csv_input)  # Restore at teardown.
    signature = _build_signature(read_model(case.model))
    mlflow.pyfunc.save_model(tmp_path, "pipeline.serving", str(case.model), signature=signature, pip_requirements=[])
    served, text = mlflow.pyfunc.load_model(str(tmp_path)), format_cells(case.rows, case.training_style)

    def post_request(body, content_type):
        response = scoring_server.invocations(body, content_type, served, signature.inputs)
        return [row["p_good"] for row in json.loads(response.response)["predictions"]]

    typed = case.rows.assign(opened=case.rows["opened"].dt.strftime("%Y-%m-%d"))
    for rows in (text, typed):
        records = f'{{"dataframe_records": {rows.to_json(orient="records")}}}'
        assert_probabilities_equal(post_request(records, "application/json"), case.expected)
        assert_probabilities_equal(post_request(rows.to_csv(index=False), "text/csv"), case.expected)
    for empty in (text[:0], case.rows[:0]):
        assert list(served.predict(empty)) == ["prediction", "p_bad", "p_good", "covered"]
