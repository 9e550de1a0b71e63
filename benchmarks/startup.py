"""Time the start of each command beside its floor: the imports, the cached run, or a bare Ray session.

python -m benchmarks.startup
"""

import argparse
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from sklearn.datasets import load_breast_cancer

from benchmarks.loopback import OFFLINE_ENV
from benchmarks.timing import time_command

HEDGERULES = str(Path(sys.executable).with_name("hedgerules"))
IMPORTS = "import sklearn.base, numba, pyarrow"
TRAIN = [HEDGERULES, "train", "output=out", "tracking=none", "validation=none", "report=false"]
SMALL_COMMANDS = {
    "predict": ["data.path=new.csv", "output=scored.csv"],
    "explain": ["data.path=new.csv", "row=17"],
    "rules": [],
}
BARE_RAY_SCRIPT = """
import ray

@ray.remote(num_cpus=0)
class Importer:
    def import_package(self):
        import fuzzy_core.learners.hedge

ray.init(address="local", include_dashboard=False)
importers = [Importer.remote() for _ in range(2)]
ray.get([importer.import_package.remote() for importer in importers])
ray.shutdown()
"""


def time_isolated_command(command: Sequence[str], directory: Path) -> float:
    """Time `command` offline, with a kernel cache under `directory` that is empty at first."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    environment = {"NUMBA_CACHE_DIR": str(directory / "kernels"), **OFFLINE_ENV}
    if BARE_RAY_SCRIPT in command:
        (directory / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would ask cloud metadata services.
        environment |= {"HOME": str(directory), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return time_command(command, directory, os.environ | environment)


def measure_medians(commands: Mapping[str, Sequence[str]], directory: Path, repeats: int) -> dict[str, float]:
    """Return each command's median time. Runs are interleaved to share load spikes, after one warm-up round."""
    rounds = [
        {name: time_isolated_command(command, directory) for name, command in commands.items()}
        for _ in range(repeats + 1)
    ]
    return {name: median(timings[name] for timings in rounds[1:]) for name in commands}


def print_row(name: str, seconds: float, floor: str, floor_seconds: float) -> None:
    print(f"| {name} | {seconds:.2f} | {floor} | {floor_seconds:.2f} | {seconds / floor_seconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ray-repeats", type=int, default=1, help="0 leaves Ray out")
    options = parser.parse_args()
    commands = {
        "python": [sys.executable, "-c", "pass"],
        "help": [HEDGERULES, "--help"],
        "imports": [sys.executable, "-c", IMPORTS],
        "train": TRAIN,
        **{name: [HEDGERULES, name, "model=model.json", *settings] for name, settings in SMALL_COMMANDS.items()},
    }
    print("| Command | Seconds | Floor | Seconds | Ratio |\n|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        load_breast_cancer(as_frame=True).data.to_csv(directory / "new.csv", index=False)
        first_seconds = time_isolated_command(TRAIN, directory)
        shutil.copy(directory / "out" / "model.json", directory)
        medians = measure_medians(commands, directory, options.repeats)
        print_row("`--help`", medians["help"], "bare Python", medians["python"])
        for command in (*SMALL_COMMANDS, "train"):
            print_row(f"`{command}`, 569 rows", medians[command], f"`{IMPORTS}`", medians["imports"])
        print_row("First `train`, which compiles", first_seconds, "the same, kernels cached", medians["train"])
        if options.ray_repeats:
            sessions = {
                "ours": [*TRAIN, "engine=ray", "engine.shards=2"],
                "bare": [sys.executable, "-c", BARE_RAY_SCRIPT],
            }
            seconds = measure_medians(sessions, directory, options.ray_repeats)
            floor = "`ray.init`, two actors that import the learner, `ray.shutdown`"
            print_row("What embedded Ray adds to `train`", seconds["ours"] - medians["train"], floor, seconds["bare"])


if __name__ == "__main__":
    main()
