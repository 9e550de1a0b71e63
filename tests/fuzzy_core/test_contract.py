"""Contracts of every learner: the scikit-learn API, the model file, and independence from sharding."""

import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn.utils.estimator_checks import check_estimator

from fuzzy_core import ESTIMATORS, load
from fuzzy_core.dataset.source import ColumnRoles
from fuzzy_core.errors import InputError
from fuzzy_core.model.serialization import deserialize_model, serialize_model
from tests.samples import make_fast_estimator, make_mixed_table, split_into_shards

pytestmark = pytest.mark.integration
parametrize_learners = pytest.mark.parametrize("learner", ESTIMATORS)
# The dataset tests check this equivalence on the summed statistics instead.
WEIGHTS_AS_REPEATS = {
    "check_sample_weight_equivalence_on_dense_data": "Samples, folds and a model's size count rows, not their weight."
}


@parametrize_learners
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks(learner):
    check_estimator(
        make_fast_estimator(learner), expected_failed_checks=None if "tree" in learner else WEIGHTS_AS_REPEATS
    )


@parametrize_learners
@pytest.mark.parametrize("row_count", [300, 45_000])
def test_model_is_independent_of_sharding(learner, row_count):
    table = (
        make_mixed_table(row_count)
        .append_column("w", [np.random.default_rng(0).lognormal(size=row_count)])
        .sort_by("class")
    )
    settings = {"reference_rows": 2000} if learner == "neighborhood" else {}
    model_files = {
        serialize_model(
            make_fast_estimator(learner, **settings)
            .fit_shards(split_into_shards(table, *cuts), ColumnRoles("class", "w"))
            .model_
        )
        for cuts in ((), (0, 1, row_count // 5, row_count // 5, row_count // 3, row_count - 7))
    }
    assert len(model_files) == 1


@parametrize_learners
@pytest.mark.parametrize("seed", range(3))
def test_save_load_preserves_predictions(learner, seed, tmp_path):
    train, test = make_mixed_table(100 + 150 * seed, seed, classes=2 + seed), make_mixed_table(200, 9).drop(["class"])
    estimator = make_fast_estimator(learner, random_state=seed).fit(train.drop(["class"]), train["class"])
    estimator.save(tmp_path / "model.json")
    loaded = load(tmp_path / "model.json")
    assert (loaded.predict_proba(test) == estimator.predict_proba(test)).all()
    assert (loaded.rules_text(), loaded.get_params()) == (estimator.rules_text(), estimator.get_params())


@parametrize_learners
@pytest.mark.parametrize("columns", [["colour"], ["flag"], ["colour", "flag"], ["noise"]])
def test_fit_accepts_only_discrete_columns(learner, columns):
    table = make_mixed_table()
    probabilities = (
        make_fast_estimator(learner).fit(table.select(columns), table["class"]).predict_proba(table.select(columns))
    )
    assert probabilities.sum(axis=1) == pytest.approx(1)


@parametrize_learners
def test_fit_handles_extreme_magnitudes(learner):
    values = np.random.default_rng(0).normal(size=200)
    for cells in (values * 1e-12, values * 1e15, 1.7e9 + values, np.r_[values[:-2], np.inf, -np.inf]):
        X, y = pa.table({"x": cells}), cells > np.median(cells)
        assert make_fast_estimator(learner).fit(X, y).score(X, y) > 0.85


def test_deserialize_rejects_invalid_files():
    table = make_mixed_table()
    saved = serialize_model(make_fast_estimator("hedge").fit(table.drop(["class"]), table["class"]).model_)
    assert deserialize_model(
        json.dumps(json.loads(saved), indent=4).replace("\n", "\r\n").encode()
    ) == deserialize_model(saved)
    for damaged, message in [
        (saved[: len(saved) // 2], "damaged"),
        (b"\x80\x04pickle", "not a hedgerules model"),
        (saved.replace(b'"label": 0', b'"label": 1', 1), "edited"),
        (saved.replace(b'"format_version": 3', b'"format_version": 99'), "Upgrade"),
    ]:
        with pytest.raises(InputError, match=message):
            deserialize_model(damaged)
