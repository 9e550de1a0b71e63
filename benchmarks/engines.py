"""Wall time of each command on each engine, which shows whether `engine=auto` picks the faster one."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import time_command

ENGINES = ("local", "auto", "ray")
MODEL = "model=local/train"
# By label: the arguments, the output, and the files in the output that must not depend on the engine.
COMMANDS = {
    "train": (("train", "validation=none", "report=false"), "train", "train/model.json"),
    "predict, one file": (("predict", MODEL), "scored.parquet", ""),
    "predict, parts": (("predict", MODEL), "parts", "parts/*"),
    "evaluate": (("evaluate", MODEL), "evaluate", "evaluate/metrics.json"),
    "monitor": (("monitor", MODEL), "monitor", "monitor/drift.json"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a table whose last column is the class")
    table = parser.parse_args().table.resolve()
    print(f"| Command | {' | '.join(f'`{engine}`, s' for engine in ENGINES)} | Same files |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as directory:
        for label, (arguments, output, pattern) in COMMANDS.items():
            command = [sys.executable, "-m", "pipeline", *arguments, f"data.path={table}", "tracking=none"]
            seconds, contents = [], set()
            time_command([*command, f"output=warmup/{output}"], directory)  # Compiles the kernels.
            for engine in ENGINES:
                seconds.append(time_command([*command, f"engine={engine}", f"output={engine}/{output}"], directory))
                files = sorted(Path(directory, engine).glob(pattern)) if pattern else []
                contents.add(tuple(file.read_bytes() for file in files))
            verdict = ("yes" if len(contents) == 1 else "NO") if pattern else "not compared"
            print(f"| {label} | {' | '.join(f'{value:.1f}' for value in seconds)} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
