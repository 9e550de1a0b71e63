"""Growth and the genetic search: what they find, and what may and may not change the model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score

from fuzzy_core import HedgeRuleClassifier
from fuzzy_core.model.serialization import serialize_model
from tests.scorecards import make_loans


def make_sharp_segments(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 6))
    risk = -2.5 + 2.5 * (X[:, 0] > 0.9) * (X[:, 1] < -0.2) + 2 * (X[:, 2] > 1.4) + 2 * (X[:, 3] < -1.1) + 0.4 * X[:, 4]
    return X, rng.logistic(size=row_count) < risk


@pytest.mark.integration
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
def test_cross_validated_accuracy_on_bundled_tables(load):
    assert cross_val_score(HedgeRuleClassifier(), *load(return_X_y=True), cv=5).mean() > 0.94


@pytest.mark.parametrize("row_count", [101, 1000, 20_000])
def test_threshold_takes_few_words_which_do_not_fade_at_the_extremes(row_count):
    x = np.linspace(0, 100, row_count)[:, None]
    fitted = HedgeRuleClassifier().fit(x, x[:, 0] > 30)
    assert fitted.n_rules_ <= 6 and fitted.score(x, x[:, 0] > 30) > 0.96
    assert fitted.predict([[1000], [-1000]]).tolist() == [True, False]


@pytest.mark.parametrize("optimiser", ["genetic", "swarm"])
@pytest.mark.integration
def test_search_lowers_the_loss_on_new_rows(optimiser):
    (X, y), (X_new, y_new) = make_sharp_segments(20_000, 0), make_sharp_segments(50_000, 1)
    grown, evolved = (HedgeRuleClassifier(generations=n, max_lines=16, optimiser=optimiser).fit(X, y) for n in (0, 4))
    assert log_loss(y_new, evolved.predict_proba(X_new)) < 0.995 * log_loss(y_new, grown.predict_proba(X_new))
    assert not grown.searches_ and evolved.searches_[0].evaluations >= 8


@pytest.mark.parametrize("column_count", [5, *(pytest.param(n, marks=pytest.mark.integration) for n in (60, 150))])
def test_interaction_that_no_column_shows_alone_is_found(column_count):
    X = np.random.default_rng(0).normal(size=(3000, column_count))
    y = (X[:, 3] > 0) ^ (X[:, -1] > 0)
    fitted = HedgeRuleClassifier().fit(X[:2000], y[:2000])
    assert fitted.score(X[2000:], y[2000:]) > 0.93
    assert any("left out" in notice for notice in fitted.summary_.notices) == (column_count > 100)


@pytest.mark.integration
def test_segment_too_rare_for_a_uniform_sample_is_found():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"amount": rng.lognormal(3, 1.2, 150_000), "noise": rng.normal(size=150_000)})
    is_rare = X["amount"] > X["amount"].quantile(0.999)
    y = rng.random(len(X)) < np.where(is_rare, 0.7, 0.01)
    risks = HedgeRuleClassifier(search_rows=5000).fit(X, y).predict_proba(X)[:, 1]
    assert risks[is_rare].mean() > 0.45 and risks[~is_rare].mean() < 0.011


@pytest.mark.integration
def test_threads_do_not_change_the_model():
    X, y = make_sharp_segments(70_000, 0)
    fits = (HedgeRuleClassifier(n_jobs=count, generations=1).fit(X, y) for count in (None, 2))
    assert len({serialize_model(fitted.model_) for fitted in fits}) == 1


def test_condition_cost_trades_size_for_fit():
    X, y = make_loans(3000)
    fits = [HedgeRuleClassifier(condition_cost=cost, generations=0).fit(X, y) for cost in (0.2, 1, 30)]
    sizes, losses = [fit.n_lines_ for fit in fits], [log_loss(y, fit.predict_proba(X)) for fit in fits]
    assert sizes[0] > sizes[1] > sizes[2] and losses[0] < losses[1] < losses[2]


def test_front_runs_from_small_to_large_and_holds_the_chosen_model():
    X, y = make_loans(4000)
    fitted = HedgeRuleClassifier(generations=1).fit(X, y)
    sizes = [point.model.predictor.n_lines for point in fitted.front_]
    assert len(sizes) >= 3 and sizes == sorted(set(sizes)) and fitted.model_ == fitted.front_[-1].model
    for point in fitted.front_:
        assert fitted.adopt(point.model).score(X, y) == pytest.approx(point.accuracy)
        assert log_loss(y, fitted.predict_proba(X)) == pytest.approx(point.log_loss)


@pytest.mark.parametrize(("shape", "curve"), [("s", "s"), ("triangle", "linear")])
def test_each_shape_is_fitted_as_it_is_scored(shape, curve):
    X, y = make_loans(4000)
    fitted = HedgeRuleClassifier(shape=shape, generations=0).fit(X, y)
    residuals = fitted.predict_proba(X)[:, 1] - y
    assert fitted.model_.predictor.curve == curve and fitted.score(X, y) > 0.73 and abs(residuals.mean()) < 0.002
