from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from fuzzy_core.dataset.columns import Column
from fuzzy_core.fuzzy_sets.membership import Condition, Word
from fuzzy_core.model.rule_base import InferenceConfig, RegressionTarget, Rule
from tests.fuzzy_core.model.scorecards import EXPECTED_COVERED, EXPECTED_POINTS, ROWS, make_scorecard


@pytest.mark.parametrize("reasons", [0, 2])
def test_query_points_and_unknown_values(in_database, reasons):
    model = make_scorecard()
    scored = in_database(model, ROWS, points=True, reasons=reasons)
    assert scored["points"].dtype == np.int64 and scored["points"].tolist() == EXPECTED_POINTS
    assert scored["covered"].tolist() == EXPECTED_COVERED
    np.testing.assert_allclose(scored[["p_bad", "p_good"]], model.classify_batch(ROWS).probabilities, atol=1e-12)


def test_query_regression_unknown_values(in_database):
    model = make_scorecard()
    rules = tuple(replace(rule, label=0, weight=model.predictor.get_effect(rule)[1]) for rule in model.predictor.rules)
    fields = {"prior": (1.0,), "baseline": (0.5,), "inference": InferenceConfig(link="log"), "rules": rules}
    model = replace(model, classes=(), predictor=replace(model.predictor, target=RegressionTarget("poisson"), **fields))
    scored, expected = in_database(model, ROWS), model.regress_batch(ROWS)
    assert scored["covered"].tolist() == expected.covered.tolist() == EXPECTED_COVERED
    np.testing.assert_allclose(scored["prediction"], expected.predictions)


def test_query_without_rules(in_database):
    model = make_scorecard()
    model = replace(model, predictor=replace(model.predictor, rules=()).drop_empty_tables())
    scored = in_database(model, ROWS, points=True, reasons=1)
    assert scored["points"].tolist() == [600] * len(ROWS) and scored["covered"].all()
    np.testing.assert_allclose(scored["p_bad"], 1 / 51)
    np.testing.assert_allclose(model.classify_batch(ROWS).probabilities[:, 0], 1 / 51)


def test_query_thousands_of_signed_rules(in_database):
    rng, names, class_count = np.random.default_rng(0), [f"x{index}" for index in range(30)], 26
    words = (Word("low", falls=(0, 1)), Word("medium", (0, 1), (1, 2)), Word("high", rises=(1, 2)))
    weights = rng.normal(size=(len(names), len(words), class_count))
    cells = product(names, words, range(class_count))
    rules = tuple(
        Rule((Condition(name, "is", word.name),), label, weight)
        for (name, word, label), weight in zip(cells, weights.ravel().tolist(), strict=True)
    )
    model = make_scorecard()
    fields = {"prior": (1 / class_count,) * class_count, "baseline": (0.0,) * class_count, "rules": rules}
    base = replace(model.predictor, words=dict.fromkeys(names, words), **fields).drop_empty_tables()
    columns = tuple(Column(name, "number", 0, 2) for name in names)
    model = replace(model, classes=tuple(range(class_count)), columns=columns, predictor=base)
    values = rng.uniform(0, 2, (len(names), 20))
    degrees = np.maximum(1 - np.abs(values[..., None] - np.arange(3)), 0)
    numerators = np.exp(np.einsum("crw,cwk->rk", degrees, weights))
    expected, rows = numerators / numerators.sum(axis=1, keepdims=True), pa.table(list(values), names)
    np.testing.assert_allclose(model.classify_batch(rows).probabilities, expected, atol=1e-12)
    np.testing.assert_allclose(in_database(model, rows).filter(regex="^p_"), expected, atol=1e-12)
