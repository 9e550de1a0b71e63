import subprocess
import sys

import pytest

from pipeline.cli import _find_commands


def list_imported_modules(*arguments):
    """Run a command in a subprocess, and return the names of the modules that it imported."""
    script = "import sys; from pipeline.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(process.stdout.splitlines()[-1].split())


def test_help_lists_every_command(hedgerules):
    commands = {line.split()[0] for line in hedgerules("--help").out.splitlines() if line.startswith("  ")}
    assert commands >= {"train", "evaluate", "predict", "rules", "submit", "ui"}


@pytest.mark.parametrize("command", _find_commands())
def test_command_help_includes_example(hedgerules, command):
    help_text = hedgerules(command, "--help").out
    assert f"hedgerules {command}" in help_text and "Settings" in help_text


def test_help_shows_selected_learner(hedgerules):
    assert "IFRGClassifier" in hedgerules("train", "learner=ifrg", "--help").out


def test_unknown_command_suggests_match(hedgerules):
    assert "Did you mean 'train'?" in hedgerules("trian", status=2).err


@pytest.mark.integration
def test_help_skips_heavy_imports():
    assert not list_imported_modules("--help") & {"numpy", "pyarrow", "hydra", "numba"}


@pytest.mark.integration
def test_predict_skips_training_imports(hedgerules, quick):
    hedgerules("train", *quick)
    modules = list_imported_modules("predict", "model=out/model.json", "data.path=credit.csv", "output=scored.csv")
    assert "numba" in modules
    assert not modules & {"ray", "mlflow", "sklearn", "matplotlib"}
