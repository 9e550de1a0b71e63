from dataclasses import fields

import pytest

from fuzzy_core import estimator_class
from pipeline.report.baselines import MIN_BOOSTING_ROUNDS

SHORT_SEARCH = {"generations": 2, "population": 2, "selection_generations": 5}


@pytest.fixture
def train(hedgerules, credit, tmp_path, monkeypatch):
    """Return a function that trains briefly on a frame, writes to out/, and returns the report's path."""
    monkeypatch.setattr("pipeline.report.baselines.MAX_BOOSTING_ROUNDS", MIN_BOOSTING_ROUNDS)

    def run_training(*overrides, rows=credit, learner="hedge"):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        settings = {field.name for field in fields(estimator_class(learner))}
        search_overrides = [f"learner.{name}={value}" for name, value in SHORT_SEARCH.items() if name in settings]
        defaults = ["data.path=rows.csv", "output=out", "tracking=none", "engine=local", "folds=2"]
        hedgerules("train", *defaults, f"learner={learner}", *search_overrides, *overrides)
        return tmp_path / "out" / "report.html"

    return run_training


@pytest.fixture(scope="session")
def hostile(credit):
    """Return a table with markup, script and template syntax in its column, category and class names."""
    names = {"debt": "<img src=x onerror=alert(1)>", "purpose": "{{ 7*7 }} </script>", "status": "</title><b>status"}
    purposes = {"boat": "</script><script>alert(2)</script>", "tv": '"><svg onload=alert(3)>', "car": "<!-- $a$ &amp;"}
    return credit.replace({"purpose": purposes, "status": {"bad": "<script>alert(4)"}}).rename(columns=names)
