import resource
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.data.storage import Location
from pipeline.training.output import lock_output_directory


def read_outputs(directory="out"):
    files = (file for file in Path(directory).rglob("*") if file.is_file() and ".checkpoints" not in file.parts)
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def test_output_removes_stale_front_and_keeps_user_files(hedgerules, quick):
    hedgerules("train", *quick)
    previous_names = set(read_outputs())
    user_files = {"front/chosen.json", "notes.txt", "config.yaml"}
    for name in user_files:
        Path("out", name).write_text("mine")
    hedgerules("train", *quick, "learner.max_rules=2")
    hedgerules("train", *quick, "learner.max_rules=2", "output=fresh")
    assert previous_names - set(read_outputs("fresh"))
    assert set(read_outputs()) == set(read_outputs("fresh")) | user_files
    assert all(read_outputs()[name] == b"mine" for name in user_files)


@pytest.mark.integration
def test_output_unchanged_when_disk_is_full(hedgerules, quick):
    hedgerules("train", *quick)
    before = read_outputs()
    max_bytes = len(before["model.json"]) // 2
    result = subprocess.run(
        [sys.executable, "-m", "pipeline", "train", *quick, "seed=1"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "240 rows" in result.stderr and "Free some space" in result.stderr
    assert read_outputs() == before


@pytest.mark.integration
def test_output_lock_blocks_second_run(hedgerules, quick):
    with lock_output_directory(Location.from_path("out")):
        second = subprocess.Popen(
            [sys.executable, "-m", "pipeline", "train", *quick], stderr=subprocess.PIPE, text=True
        )
        assert any("Waiting for another run" in line for line in second.stderr)
        assert not read_outputs()
    second.communicate()
    assert second.returncode == 0 and "model.json" in read_outputs()
