"""The logged model."""

import ast
import json
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from mlflow.artifacts import download_artifacts


def list_imported_packages(source_file):
    for node in ast.walk(ast.parse(source_file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_logged_model_has_metrics_and_requires_every_imported_package(hedgerules, quick, store):
    hedgerules("train", *quick, "tracking=mlflow")
    (logged,) = store.search_logged_models([store.get_experiment_by_name("hedgerules").experiment_id])
    assert logged.status == "READY"
    assert {metric.key for metric in logged.metrics} == set(json.loads(Path("out/metrics.json").read_text()))

    directory = Path(download_artifacts(logged.artifact_location))
    requirements = {line.partition("==")[0] for line in (directory / "requirements.txt").read_text().split()}
    packages = {package for file in directory.rglob("*.py") for package in list_imported_packages(file)}
    packages.discard("onnx")  # Optional: only the ONNX export imports it, when it is called.
    distributions = packages_distributions()
    expected = {distributions[package][0].lower() for package in packages - sys.stdlib_module_names - {"fuzzy_core"}}
    assert "wcwidth" in expected and expected <= requirements
