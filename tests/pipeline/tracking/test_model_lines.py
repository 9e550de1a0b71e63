"""A model's lines as run parameters."""

import pytest
from mlflow.utils.validation import _validate_param
from msgspec.structs import replace

from pipeline.tracking.records import build_line_params
from tests.samples import make_fast_estimator
from tests.scorecards import make_loans


def get_params(model):
    return {param.key: param.value for param in build_line_params(model)}


@pytest.mark.parametrize(("learner", "class_count"), [("hedge", 2), ("hedge", 3), ("hedge_regressor", 9), ("chi", 2)])
def test_line_params_differ_when_any_effect_differs(learner, class_count):
    X, y = make_loans(1500, class_count=class_count)
    X = X.rename(columns={"income": "a/b (%)", "usage": "a/b [%]"})
    settings = {} if learner == "chi" else {"generations": 0}
    model = make_fast_estimator(learner, **settings).fit(X, y).model_
    params, rules = get_params(model), model.predictor.rules
    for key, value in params.items():
        _validate_param(key, value)
    assert max(params) < "data" and len(params) <= 151
    for index in {0, len(rules) // 2, len(rules) - 1} if learner == "chi" else range(len(rules)):
        changed = [*rules[:index], replace(rules[index], weight=rules[index].weight * 0.7), *rules[index + 1 :]]
        assert get_params(replace(model, predictor=replace(model.predictor, rules=tuple(changed)))) != params
