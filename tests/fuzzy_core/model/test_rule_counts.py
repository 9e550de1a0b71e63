import numpy as np
import pandas as pd
import pytest

from tests.awkward import make_minimal_estimator


@pytest.mark.parametrize("learner", ["hedge", "ifrg", "sgerd", "rough_tree"])
def test_case_counts_weighted_share_and_rate(learner):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"job": rng.choice(["x", "y", "z"], 300)})
    y = np.where(rng.random(300) < np.where(X["job"] == "x", 0.9, 0.05), "bad", "good")
    for weights in (np.ones(300), rng.integers(1, 9, 300)):
        model = make_minimal_estimator(learner).fit(X, y, sample_weight=weights).model_
        base = model.predictor
        assert base.rules and (base.rows, base.weighted) == (300, np.ptp(weights) > 0)
        for rule in base.rules:
            cases = np.ones(300, bool)
            for condition in rule.conditions:
                cases &= X["job"].isin(base.get_word(condition).categories) != (condition.relation == "is not")
            correct = cases & (y == model.classes[rule.label])
            assert (rule.cases, rule.correct) == (cases.sum(), correct.sum())
            assert rule.share == pytest.approx(weights[cases].sum() / weights.sum(), rel=1e-5)
            assert rule.rate == pytest.approx(weights[correct].sum() / weights[cases].sum(), rel=1e-5)
