"""A model of a number, as people read it and edit it."""

import json
import math
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core import HedgeRuleRegressor
from fuzzy_core.editing.reader import read_rules_file
from fuzzy_core.editing.writer import format_rules_file
from fuzzy_core.errors import InputError
from fuzzy_core.explanation.explanation import explain_rows
from fuzzy_core.export.document import export_text
from fuzzy_core.export.tables import build_rule_frame
from tests.by_hand import make_regression_model

LATE = [["late", "is at least", 2]]
YOUNG = [["age", "is", "low"]]
PRICES = make_regression_model((YOUNG, 12_004.5, 270_000), (LATE, -48_250, 190_400))
CLAIMS = make_regression_model(
    (YOUNG, math.log(1.4), 0.15),
    (LATE, math.log(0.5), 0.06),
    loss="poisson",
    baseline=math.log(0.1),
    mean=0.11,
    exposure="years",
)


def normalize_whitespace(text):
    return " ".join(str(text).split())


def test_regression_rule_uses_target_units():
    text = normalize_whitespace(export_text(PRICES))
    assert "Where no rule holds, price is 200,000. The mean over all rows is 250,000." in text
    assert (
        "1 +12,000 10% 270,000 250,000 IF age is low (27 or less, partly below 35) THEN it adds 12,000 to price" in text
    )
    assert "2 -48,200 10% 190,000 250,000 IF late is 2 or more THEN it subtracts 48,200 from price" in text
    assert "THÌ cộng 12.000 vào price" in export_text(PRICES, language="vi")
    text = normalize_whitespace(export_text(CLAIMS))
    assert "price for each unit of years is 0.1." in text and "THEN it multiplies price by 0.500" in text
    assert "the 90% quantile of price" in normalize_whitespace(
        export_text(make_regression_model(loss="quantile", quantile=0.9))
    )
    frame = build_rule_frame(CLAIMS)
    assert frame["then"].tolist() == ["higher", "lower"] and frame["effect"].tolist() == pytest.approx([1.4, 0.5])


def test_regression_rule_keeps_small_effects():
    text = normalize_whitespace(
        export_text(make_regression_model((LATE, 1.25, 2016.3), baseline=2014.84, mean=2015.12))
    )
    assert "price is 2,014.8." in text and "+1.25 10% 2,016.3 2,015.1" in text


def test_regression_explanation_sums_to_prediction():
    rows = pa.table({"age": [31, 60], "late": [3, 0], "years": [0.5, 1.0]})
    first, second = explain_rows(PRICES, rows)
    assert first.prediction == pytest.approx(first.score) == 200_000 + 12_004.5 / 2 - 48_250
    assert "holds to 0.500, so it adds 6,000 to price (+12,000 in full)" in normalize_whitespace(
        first
    ) and "ordinary" in normalize_whitespace(second)
    first, _ = explain_rows(CLAIMS, rows)
    assert first.prediction == pytest.approx(first.rate / 2) == pytest.approx(0.1 * 1.4**0.5 / 4)
    assert "is 0.0296. That is 0.0592 for each unit of years, times 0.5." in normalize_whitespace(first)
    assert json.loads(json.dumps(first.to_dict()))["exposure"] == 0.5


def test_rules_file_regression_direction(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(format_rules_file(PRICES), encoding="utf-8")
    assert read_rules_file(path, PRICES)[:2] == (PRICES, [])
    path.write_text("rules: [{if: [[age, is, low]], then: lower}, {if: [[late, is, 1]], then: lower, weight: 5000}]")
    model, unweighted, _ = read_rules_file(path, PRICES)
    turned, typed = model.predictor.rules
    assert unweighted == [0] and math.copysign(1, turned.weight) == -1 and typed.weight == -5000
    with pytest.raises(InputError, match="price never rises as 'age' rises"):
        read_rules_file(path, replace(PRICES, settings={"monotone": {"age": "lower"}}))
    path.write_text("rules: [{if: [[age, is, low]], then: cheap}]")
    with pytest.raises(InputError, match="higher or lower"):
        read_rules_file(path, PRICES)


def test_regressor_edit_and_plot(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"area": rng.uniform(30, 200, 400), "view": rng.choice(["sea", "road", "park"], 400)})
    y = pd.Series(100 * X["area"] - 4000 * (X["view"] == "road") + rng.normal(0, 300, 400), name="price")
    model = HedgeRuleRegressor(generations=0).fit(X, y)
    labels = {text.get_text() for text in model.plot_words("area").axes[0].get_yticklabels()}
    assert {"lower price", "higher price"} <= labels
    assert model.plot_fit(X, y).axes[0].get_title(loc="left") == "Predicted against actual"
    (tmp_path / "rules.yaml").write_text("rules: [{if: [[view, is, road]], then: lower, pinned: true}]")
    (effect,) = model.edit_rules(tmp_path / "rules.yaml", X, y).rules_table()["effect"]
    assert effect == pytest.approx(y[X["view"] == "road"].mean() - y[X["view"] != "road"].mean(), rel=0.05)
    assert re.search(r"road .*\(pinned\)", model.fit(X, y).rules_text())


@pytest.mark.parametrize(
    ("unit", "weight", "short", "expected_phrase"),
    [
        ({"unit": "$", "unit_first": True}, -1200, "-$1,200", "subtracts $1,200 from"),
        ({"unit": "€"}, 1200, "+1,200 €", "adds 1,200 € to"),
        ({"unit": "%"}, 0.012, "+1.2%", "adds 1.2% to"),
    ],
)
def test_format_change_includes_unit(unit, weight, short, expected_phrase):
    text = normalize_whitespace(export_text(make_regression_model((LATE, weight, 0.5), **unit)))
    assert f" {short} " in text and expected_phrase in text
