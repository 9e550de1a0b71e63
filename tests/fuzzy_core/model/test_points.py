import numpy as np
import pytest
from msgspec.structs import replace

from fuzzy_core import ChiClassifier, HedgeRuleClassifier, load
from fuzzy_core.errors import InputError
from fuzzy_core.model.points import PointsCard
from tests.by_hand import make_regression_model
from tests.fuzzy_core.model.scorecards import EXPECTED_POINTS, ROWS, make_scorecard, make_table, make_targets

X, SCORES = make_table()
Y = make_targets(SCORES)["binary"]


def test_predict_points_matches_manual_totals():
    points = HedgeRuleClassifier().adopt(make_scorecard()).predict_points(ROWS)
    assert points.dtype == np.int64 and points.tolist() == EXPECTED_POINTS


def test_points_card_whole_entries():
    card = PointsCard(make_scorecard())
    assert (card.start_points, card.rule_points.tolist()) == (600, [-25, 11, -30, 3, -7])
    assert (card.get_unknown_points("age"), card.get_unknown_points("home")) == (-2, -12)


def test_points_card_custom_scale():
    card = PointsCard(make_scorecard(base_points=0, base_odds=25, points_to_double=40))
    assert (card.start_points, card.rule_points.tolist()) == (40, [-50, 21, -60, 6, -14])


def test_points_card_counts_against_rarer_class():
    model = make_scorecard()
    card = PointsCard(replace(model, predictor=replace(model.predictor, prior=(0.9, 0.1))))
    assert card.adverse_label == 1 and card.rule_points.tolist() == [25, -11, 30, -3, 7]


@pytest.mark.parametrize("rare_class", ["bad", "written off"])
def test_predict_points_follows_odds_with_class_weight(rare_class, tmp_path):
    settings = {"base_points": 500, "base_odds": 10, "points_to_double": 40, "class_weight": {rare_class: 20}}
    HedgeRuleClassifier(generations=0, **settings).fit(X, np.where(Y == "bad", rare_class, Y)).save(tmp_path / "m.json")
    model = load(tmp_path / "m.json")
    probabilities = model.predict_proba(X)[:, list(model.classes_).index(rare_class)]
    expected = 500 + 40 * np.log2((1 - probabilities) / probabilities / 10)
    assert np.abs(model.predict_points(X) - expected).max() <= len(PointsCard(model.model_).parts) + 0.5


def test_start_from_carries_settings(tmp_path):
    settings = {"base_points": 0, "reason_codes": {"age": {"code": "A1", "text": "Age"}}, "immutable_columns": ["age"]}
    HedgeRuleClassifier(generations=0, **settings).fit(X, Y).save(tmp_path / "m.json")
    retrained = HedgeRuleClassifier(generations=0, start_from=tmp_path / "m.json").fit(X, Y)
    assert {name: retrained.model_.settings[name] for name in settings} == settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_odds": 0}, "base_odds=0"),
        ({"points_to_double": -20}, "points_to_double=-20"),
        ({"base_points": float("nan")}, "base_points=nan"),
        ({"reason_codes": {"age": {"txt": "Age"}}}, "unknown field `txt`"),
        ({"reason_codes": {"age": {}}}, "`code`, a `text` or both"),
        ({"reason_codes": {"agee": {"code": "A"}}}, "reason_codes names 'agee'.*'age'"),
        ({"immutable_columns": ["hme"]}, "immutable_columns names 'hme'.*'home'"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        HedgeRuleClassifier(**settings).fit(X, Y)


def test_points_card_rejects_other_models():
    with pytest.raises(InputError, match="predicts a number"):
        PointsCard(make_regression_model())
    model = make_scorecard()
    base = replace(model.predictor, inference=replace(model.predictor.inference, combine="max"))
    with pytest.raises(InputError, match="those of a chi model do not"):
        ChiClassifier().adopt(replace(model, learner="chi", predictor=base)).predict_points(ROWS)
