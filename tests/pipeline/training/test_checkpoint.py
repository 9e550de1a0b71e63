import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipeline.training.checkpoint import CheckpointStore, FitCallback

MORE_GENERATIONS = "learner.generations=8"
CHECKPOINT_COUNT = 1
# The real command, paused after its first generation so that the signal arrives during the search.
PAUSING_SCRIPT = f"""
import itertools, sys, time
from pipeline.cli import main
from pipeline.training.checkpoint import FitCallback

save, calls = FitCallback.save_checkpoint, itertools.count(1)

def save_then_pause(*args):
    save(*args)
    if next(calls) == {CHECKPOINT_COUNT}:
        print("paused", flush=True)
        time.sleep(600)

FitCallback.save_checkpoint = save_then_pause
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def scored_keys(monkeypatch):
    """Record the keys of the generations that this process scores rather than loads."""
    keys, save = [], FitCallback.save_checkpoint
    monkeypatch.setattr(FitCallback, "save_checkpoint", lambda self, key, s: (keys.append(key), save(self, key, s)))
    return keys


@pytest.fixture
def interrupted(hedgerules, quick, monkeypatch):
    save = FitCallback.save_checkpoint

    def save_then_interrupt(self, key, scores):
        save(self, key, scores)
        if len(list_checkpoint_files()) == CHECKPOINT_COUNT:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(FitCallback, "save_checkpoint", save_then_interrupt)
        hedgerules("train", *quick, MORE_GENERATIONS, status=130)


def list_checkpoint_files():
    return sorted(Path("out").glob(".checkpoints/*/*.npy"))


def read_model_bytes(directory):
    return Path(directory, "model.json").read_bytes()


@pytest.mark.integration
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 130)])
def test_killed_run_resumes_to_same_model(hedgerules, quick, scored_keys, signal_number, status):
    hedgerules("train", *quick, MORE_GENERATIONS, "output=undisturbed")
    all_keys = scored_keys.copy()
    scored_keys.clear()
    command = [sys.executable, "-c", PAUSING_SCRIPT, "train", *quick, MORE_GENERATIONS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        assert driver.stdout.readline() == "paused\n"
        driver.send_signal(signal_number)
    assert driver.returncode == status
    assert len(list_checkpoint_files()) == CHECKPOINT_COUNT < len(all_keys) and not Path("out/model.json").exists()

    assert "Resuming" in hedgerules("train", *quick, MORE_GENERATIONS, "engine.shards=3", "learner.n_jobs=2").err
    assert scored_keys == all_keys[CHECKPOINT_COUNT:]
    assert read_model_bytes("out") == read_model_bytes("undisturbed") and not list_checkpoint_files()


@pytest.mark.parametrize("change", ["seed=1", "learner.population=7", "data.ignore=[income]", "one cell"])
def test_checkpoint_ignored_after_data_or_settings_change(hedgerules, quick, interrupted, scored_keys, change):
    if change == "one cell":
        Path("credit.csv").write_text(Path("credit.csv").read_text().replace(",63.7,", ",13.7,", 1))
        change = "seed=0"
    assert "Resuming" not in hedgerules("train", *quick, MORE_GENERATIONS, change).err
    after_interruption = len(scored_keys)
    hedgerules("train", *quick, MORE_GENERATIONS, change, "output=fresh")
    assert len(scored_keys) == 2 * after_interruption and read_model_bytes("out") == read_model_bytes("fresh")


@pytest.mark.parametrize("length", [0, 20, -4])
def test_truncated_checkpoint_is_discarded(hedgerules, quick, interrupted, length):
    (file,) = list_checkpoint_files()
    file.write_bytes(file.read_bytes()[:length])
    hedgerules("train", *quick, MORE_GENERATIONS)
    hedgerules("train", *quick, MORE_GENERATIONS, "output=fresh")
    assert read_model_bytes("out") == read_model_bytes("fresh")


def test_checkpoint_with_zeroed_body_is_discarded(tmp_path):
    callback = FitCallback(CheckpointStore(tmp_path), "fit", None, None, bool)
    callback.save_checkpoint("generation 1", scores := np.linspace(1, 2, 50))
    assert np.array_equal(callback.load_checkpoint("generation 1"), scores)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:128].ljust(file.stat().st_size, b"\0"))  # The .npy header stays valid.
    assert callback.load_checkpoint("generation 1") is None
