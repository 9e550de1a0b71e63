import json
import pickle

import pytest
from msgspec.structs import replace

from fuzzy_core.errors import InputError
from fuzzy_core.fuzzy_sets.membership import Condition
from fuzzy_core.model.rule_base import Line, MainEffect, PairTable
from fuzzy_core.model.serialization import deserialize_model, serialize_model
from tests.fuzzy_core.model.scorecards import HIGH, LOW, MEDIUM, OWN, RENT, make_scorecard
from tests.spelled import make_number_column, make_probe_model


def test_serialize_model_is_deterministic():
    model = make_probe_model(make_number_column(0.0, 9.0, unit="%"))
    copied = pickle.loads(pickle.dumps(model))
    assert (
        serialize_model(copied) == serialize_model(model) == serialize_model(deserialize_model(serialize_model(model)))
    )
    assert json.loads(serialize_model(copied))["model"]["columns"][0]["notation"] == {"unit": "%"}


def test_serialize_model_keeps_scorecard_fields():
    model = make_scorecard()
    model = replace(model, predictor=replace(model.predictor, rarer_label=0))
    assert deserialize_model(serialize_model(model)).predictor == model.predictor


@pytest.mark.parametrize(
    ("lines", "reference", "message"),
    [
        ([Line(LOW), Line(HIGH)], 2, "no reference line 2"),
        ([Line(LOW), Line(HIGH), Line(OWN)], 0, "not about that column"),
        ([Line(None), Line(LOW), Line(HIGH)], 0, "not about that column"),
        ([Line(LOW), Line(HIGH), Line(HIGH)], 0, "repeat"),
        ([Line(LOW), Line(HIGH, rates=(0.5,))], 0, "number of rates or errors"),
        ([Line(LOW), Line(HIGH, errors=(0.1, 0.1))], 0, "number of rates or errors"),
        ([Line(LOW), Line(MEDIUM)], 1, "rule 2 has the kind 'main_effect'"),
        ([Line(LOW), Line(HIGH), Line(Condition("age", "is", "old"))], 0, "no word 'old'"),
    ],
)
def test_deserialize_model_rejects_invalid_main_effect(lines, reference, message):
    model = make_scorecard()
    effects = (MainEffect("age", tuple(lines), reference), model.predictor.main_effects[1])
    with pytest.raises(InputError, match=f"damaged.*{message}"):
        deserialize_model(serialize_model(replace(model, predictor=replace(model.predictor, main_effects=effects))))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PairTable((), (OWN, RENT)), "one column for its rows"),
        (PairTable((LOW, OWN), (RENT,)), "one column for its rows"),
        (PairTable((LOW,), (OWN, RENT)), "rule 4 has the kind 'pair_table'"),
    ],
)
def test_deserialize_model_rejects_invalid_pair_table(table, message):
    model = make_scorecard()
    with pytest.raises(InputError, match=f"damaged.*{message}"):
        deserialize_model(serialize_model(replace(model, predictor=replace(model.predictor, pair_tables=(table,)))))
