"""Run the manual's examples, and check its links. Servers, clusters and sweeps are tested elsewhere."""

import inspect
import re
import shlex
from pathlib import Path

import pandas as pd
import pyarrow.csv
import pytest

import fuzzy_core
import pipeline
from benchmarks.tables import make_loans

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# Appended to each training command. The last value of a repeated key wins.
SMALL_BUDGET_OVERRIDES = ["learner.generations=1", "learner.population=4", "folds=2"]


def extract_code_blocks(page, *languages):
    matches = re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.S)
    return [text for language, text in matches if language in languages]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=lambda page: page.name
)
@pytest.mark.integration
def test_python_examples_run(page, tmp_path, monkeypatch):
    """Run a page's code blocks in order, in an initially empty namespace."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in extract_code_blocks(page, "python"):
        exec(block, namespace)
    assert any(hasattr(value, "model_") for value in namespace.values())


@pytest.mark.integration
def test_command_examples_run(hedgerules, store):
    table = make_loans(1500).rename_columns({"class": "status"})
    table = table.add_column(0, "id", [range(len(table))])
    for name, rows in {"loans": table[500:], "new": table[:200], "held_out": table[200:500]}.items():
        pyarrow.csv.write_csv(rows, f"{name}.csv")
    for page in ("docs/configuration.md", "README.md", "docs/using-a-model.md"):
        for line in "".join(extract_code_blocks(ROOT / page, "sh", "bash")).splitlines():
            arguments = shlex.split(line.partition(" > ")[0], comments=True)
            if arguments[:1] == ["hedgerules"] and not {"-m", "ui", "submit"} & set(arguments):
                is_training = arguments[1] in ("train", "evaluate") and "--help" not in arguments
                hedgerules(*arguments[1:], *(SMALL_BUDGET_OVERRIDES if is_training else []))
    assert len(pd.read_csv("scored.csv")) == 200
    assert all(fuzzy_core.load(name).n_rules_ for name in ("cautious.json", "sets.json", "edited.json"))


@pytest.mark.parametrize("package", [fuzzy_core, pipeline])
def test_public_signatures_are_inspectable(package):
    for exported in (getattr(package, name) for name in package.__all__):
        methods = inspect.getmembers(exported, inspect.isfunction)
        assert all(inspect.signature(function) for function in (exported, *dict(methods).values()))


def test_api_reference_matches_signatures():
    estimators = [fuzzy_core.HedgeRuleClassifier, fuzzy_core.HedgeRuleRegressor, fuzzy_core.PythagoreanTreeClassifier]
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    calls = re.findall(r"`(\w+)\((.*?)\)`", " ".join(rows))
    assert len(calls) > 25
    for name, documented_text in calls:
        method = next(getattr(estimator, name) for estimator in estimators if hasattr(estimator, name))
        parameters = list(inspect.signature(method).parameters.values())[1:]
        actual = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
        documented = documented_text.replace('"', "'").split(", ") if documented_text else []
        assert documented == actual[: len(documented)], name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]
