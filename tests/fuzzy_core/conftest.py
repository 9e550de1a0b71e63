import numpy as np
import pytest

from tests.samples import make_fast_estimator, make_mixed_table


@pytest.fixture(scope="session")
def sample():
    """Return a function of (row_count, seed) that generates (X, y). "bad" is the minority class and sorts first."""

    def make_sample(row_count, seed):
        X = make_mixed_table(row_count, seed).drop(["class"]).to_pandas()
        rng = np.random.default_rng([1, seed])
        X["shop"] = rng.choice([f"S{index}" for index in range(40)], row_count)
        risk = 2 * X["size"] + np.log(X["amount"].fillna(1)) + 1.5 * (X["colour"] == "red") + 3 * (X["shop"] == "S7")
        return X, (risk + rng.logistic(size=row_count) > 3).map({True: "bad", False: "good"}).rename("status")

    return make_sample


@pytest.fixture(scope="session")
def fitted(sample):
    """Fit a `hedge` classifier that all tests share and must not modify."""
    estimator = make_fast_estimator("hedge", max_rules=10).fit(*sample(4000, 0))
    assert {"size", "amount", "colour", "shop"} <= set(estimator.model_.used_columns)
    return estimator


@pytest.fixture(scope="session")
def counts(sample):
    """Return a function of (row_count, seed) that generates X, claim counts and exposure in years."""

    def make_claims(row_count, seed):
        X, _ = sample(row_count, seed)
        rng = np.random.default_rng([2, seed])
        years = rng.uniform(0.2, 1, row_count)
        return X, rng.poisson(years * np.exp(0.6 * X["size"] + (X["colour"] == "red"))), years

    return make_claims


@pytest.fixture(scope="session")
def regressor(counts):
    X, claims, years = counts(2000, 0)
    return make_fast_estimator("hedge_regressor", loss="poisson", max_rules=6).fit(X, claims, exposure=years)
