import numpy as np
import pytest
from msgspec.structs import replace
from sklearn.base import clone

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.errors import InputError
from fuzzy_core.model.decision import ThresholdDecision, create_decision
from tests.awkward import BAD_LABEL, GOOD_LABEL, get_fitted_estimator, make_edge_case_table, make_minimal_estimator


@pytest.mark.parametrize("learner", ESTIMATORS)
@pytest.mark.integration
def test_decide_by_survives_save_and_load(learner, tmp_path):
    model, (X, _) = get_fitted_estimator(learner), make_edge_case_table(300, seed=1)
    risk = model.predict_proba(X)[:, 0]
    for decision in (
        {"threshold": {BAD_LABEL: 1 / 7}},
        {"costs": {BAD_LABEL: {GOOD_LABEL: 6}}},
        {"costs": [[0, 6], [1, 0]]},
    ):
        model.decide_by(**decision).save(tmp_path / "model.json")
        assert (load(tmp_path / "model.json").predict(X) == np.where(risk >= 1 / 7, BAD_LABEL, GOOD_LABEL)).all()
    assert (model.decide_by().predict(X) == np.where(risk >= 0.5, BAD_LABEL, GOOD_LABEL)).all()


def test_threshold_in_fit_finds_rare_class(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(1000) < 10
    X = rng.normal(size=(1000, 1)) + 2 * y[:, None]
    model = clone(make_minimal_estimator("hedge", threshold={np.True_: 0.02})).fit(X, y)
    model.save(tmp_path / "model.json")
    assert load(tmp_path / "model.json").predict(X)[y].mean() >= 0.6 > model.decide_by().predict(X)[y].mean()


def test_choose_labels_multiclass():
    probabilities = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7], [0.2, 0.15, 0.65], [0.0, 0.0, 1.0]])
    assert create_decision({"b": 0.2}, None, "abc").choose_labels(probabilities).tolist() == [1, 1, 2, 2]
    assert create_decision({"c": 0.9}, None, "abc").choose_labels(probabilities).tolist() == [0, 1, 0, 2]
    assert create_decision(None, {"a": {"c": 10}}, "abc").choose_labels(probabilities).tolist() == [0, 1, 0, 2]
    assert create_decision(0.3, None, (2, 7)) == ThresholdDecision(1, 0.3)


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        ({"threshold": {"god": 0.2}}, "Did you mean 'good'"),
        ({"threshold": 20}, "from 0 to 1"),
        ({"threshold": {BAD_LABEL: 0.2, GOOD_LABEL: 0.8}}, "one class"),
        ({"threshold": "high"}, "not a valid setting"),
        ({"threshold": 0.2, "costs": [[0, 1], [1, 0]]}, "not both"),
        ({"costs": [[0, 1]]}, "2 by 2"),
        ({"costs": {BAD_LABEL: {GOOD_LABEL: np.inf}}}, "finite"),
    ],
)
def test_decide_by_rejects_invalid_settings(decision, message):
    with pytest.raises(InputError, match=message):
        get_fitted_estimator("hedge").decide_by(**decision)


def test_model_rejects_unknown_class_index():
    with pytest.raises(ValueError, match="2 classes"):
        replace(get_fitted_estimator("hedge").model_, decision=ThresholdDecision(2, 0.5))
