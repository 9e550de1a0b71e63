import doctest
import re
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

import fuzzy_core
from fuzzy_core import LEARNERS, ChiClassifier, estimator_class, load
from fuzzy_core.errors import InputError
from fuzzy_core.learners.hedge import estimator as hedge
from fuzzy_core.model.serialization import write_model
from tests.samples import make_fast_estimator, make_mixed_table

TABLE = make_mixed_table(100)


@pytest.mark.parametrize("learner", LEARNERS)
def test_docstring_lists_parameters_and_attributes(learner):
    estimator = estimator_class(learner)()
    parameters, attributes = estimator.__doc__.split("\nAttributes\n")
    defaults = {name: repr(value).replace("'", '"') for name, value in estimator.get_params().items()}
    assert dict(re.findall(r"^(\w+) : .*default=(.*)$", parameters, re.MULTILINE)) == defaults
    fitted = make_fast_estimator(learner).fit(
        TABLE.select(["size", "colour"]), TABLE["noise" if estimator.is_regression else "class"]
    )
    assert {name for name in vars(fitted) if name.endswith("_")} <= set(
        re.findall(r"^(\w+) : ", attributes, re.MULTILINE)
    )
    assert fuzzy_core.estimator_class(learner).__name__ in set(fuzzy_core.__all__) & set(dir(fuzzy_core))


def test_fit_hints_name_python_arguments(caplog):
    X, y = TABLE.drop(["class"]), TABLE["class"]
    make_fast_estimator("rough_tree").fit(X.append_column("outcome", y), y)
    assert "leave it out of X" in caplog.text and "data." not in caplog.text
    with pytest.raises(InputError, match=r"use HedgeRuleRegressor\. Otherwise pass another column as y"):
        make_fast_estimator("chi").fit(X, TABLE["size"])
    with pytest.raises(InputError, match="such as HedgeRuleClassifier"):
        make_fast_estimator("hedge_regressor").fit(X, y)
    with pytest.raises(InputError, match="category type in X"):
        make_fast_estimator("rough_tree", hierarchies={"noise": {"few": [1, 2, 3]}}).fit(X, y)


def test_docstring_examples_run():
    assert doctest.testmod(hedge) == (0, 8)


def test_load_external_learner(tmp_path):
    @dataclass(kw_only=True, repr=False, eq=False)
    class FineChi(ChiClassifier):
        learner = "fine_chi"
        words: int = 5

    fitted = FineChi().fit(TABLE.drop(["class"]), TABLE["class"])
    fitted.save(tmp_path / "model.json")
    assert type(load(tmp_path / "model.json")) is FineChi
    write_model(replace(fitted.model_, learner="unregistered"), tmp_path / "model.json")
    with pytest.raises(InputError, match="import its estimator first"):
        load(tmp_path / "model.json")
