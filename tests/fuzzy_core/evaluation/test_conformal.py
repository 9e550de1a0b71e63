from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.dataset.source import ArrowSource, ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import serialize_model
from fuzzy_core.shards import LocalShards
from tests.awkward import BAD_LABEL, get_fitted_estimator, make_edge_case_table, make_minimal_estimator


def is_covered(model, X, y):
    return model.predict_sets(X)[np.arange(len(y)), np.searchsorted(model.classes_, y)]


@pytest.mark.parametrize("learner", ESTIMATORS)
def test_predict_sets_coverage(learner, tmp_path):
    X, y = make_edge_case_table(10_000, seed=2)
    get_fitted_estimator(learner).calibrate(*make_edge_case_table(4000, seed=1), level=0.95).save(
        tmp_path / "model.json"
    )
    model = load(tmp_path / "model.json")
    assert (model.predict(X) == y).mean() < 0.9  # So the decision alone would fall short.
    assert is_covered(model, X, y).mean() >= 0.94
    assert model.predict_sets(X).sum(axis=1).min() == 1 and model.predict_sets(X).sum(axis=1).mean() < 1.9


def test_calibrate_floor_is_conformal_quantile():
    model, (X, y) = get_fitted_estimator("hedge"), make_edge_case_table(199, seed=1)
    true_probabilities = np.sort(model.predict_proba(X)[np.arange(len(y)), np.searchsorted(model.classes_, y)])
    floor = model.calibrate(X, y, level=0.9).model_.conformal.floors[0]
    assert (
        true_probabilities[19] - 1e-5 < floor <= true_probabilities[19]
    )  # The 20th smallest: (199 + 1) * (1 - 0.9), with no rounding error.


def test_calibrate_by_class_covers_rare_class():
    def make_imbalanced_table(seed):
        X, y = make_edge_case_table(20_000, seed)
        mask = (y != BAD_LABEL) | (X.index % 8 == 0)
        return X[mask], y[mask].to_numpy()

    model, (X, y) = make_minimal_estimator("hedge").fit(*make_imbalanced_table(0)), make_imbalanced_table(2)
    assert is_covered(model.calibrate(*make_imbalanced_table(1)), X, y)[y == BAD_LABEL].mean() < 0.7
    assert is_covered(model.calibrate(*make_imbalanced_table(1), by_class=True), X, y)[y == BAD_LABEL].mean() >= 0.87


def test_fit_conformal_shard_invariant():
    X, y = make_edge_case_table(3000)
    rows = pa.Table.from_pandas(X.assign(risk=y).sort_values("risk"), preserve_index=False)
    models = []
    for cuts in ([0, 3000], [0, 7, 7, 1900, 3000]):
        shards = LocalShards([ArrowSource(rows[start:stop]) for start, stop in pairwise(cuts)])
        models.append(make_minimal_estimator("hedge", conformal_level=0.95).fit_shards(shards, ColumnRoles("risk")))
    assert serialize_model(models[0].model_) == serialize_model(models[1].model_)
    assert (models[0].summary_.rows, models[0].model_.conformal.rows) == (2400, 600)
    assert 0.925 <= is_covered(models[0], *make_edge_case_table(10_000, seed=2)).mean() <= 0.975


def test_calibrate_invalid_input_raises():
    model = get_fitted_estimator("hedge")
    with pytest.raises(InputError, match="no conformal sets"):
        model.predict_sets(make_edge_case_table(5)[0])
    with pytest.raises(InputError, match="at least 99 held-out rows"):
        model.calibrate(*make_edge_case_table(98, seed=1), level=0.99)
    with pytest.raises(InputError, match="between 0 and 1"):
        model.calibrate(*make_edge_case_table(98, seed=1), level=90)
    with pytest.raises(InputError, match="fitted on"):
        model.calibrate(*make_edge_case_table(800))
    X, y = make_edge_case_table(200, seed=1)
    with pytest.raises(InputError, match="classes that the model lacks"):
        model.calibrate(X, y.mask(y.index < 50, "other"))
