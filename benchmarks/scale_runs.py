"""Run a training command on a generated table, and measure its time and its processes' memory. Linux only."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.tables import write_parts

SAMPLE_SECONDS = 0.5


@dataclass
class Usage:
    seconds: float = 0.0
    driver: int = 0
    """Peak resident bytes, as the kernel recorded them."""
    actors: dict[int, int] = field(default_factory=dict)
    """The same, by process id."""
    all_processes: int = 0
    """The largest sampled sum over all processes, Ray's own too, with shared pages counted once."""

    def sample_memory(self, driver: psutil.Process) -> None:
        total_pss = 0
        for process in [driver, *driver.children(recursive=True)]:
            with suppress(psutil.Error, OSError):  # It has just ended.
                total_pss += process.memory_full_info().pss
                if process.name().startswith("ray::ShardActor"):
                    self.actors[process.pid] = max(self.actors.get(process.pid, 0), _read_peak_rss(process))
        self.all_processes = max(self.all_processes, total_pss)


def _read_peak_rss(process: psutil.Process) -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) * 1024 if match else 0


def measure_module(module: str, *arguments: object, memory: bool = True) -> Usage:
    """Run `python -m MODULE`, timed from its start to its end. Sampling `memory` takes some of a core from it."""
    usage, started = Usage(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", module, *map(str, arguments)], stdout=log, stderr=log)
        while process.returncode is None:
            with suppress(psutil.Error, OSError):  # It has just ended.
                usage.driver = max(usage.driver, _read_peak_rss(psutil.Process(process.pid)))
            if memory:
                usage.sample_memory(psutil.Process(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        usage.seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return usage


def measure_training(table: Path, output: Path, *overrides: str, memory: bool = True) -> tuple[Usage, dict[str, float]]:
    """Run `hedgerules train` without validation or tracking, and return its resource usage and metrics."""
    shutil.rmtree(output, ignore_errors=True)  # Never resume.
    fixed = [f"data.path={table}", "data.target=class", "validation=none", "tracking=none", f"output={output}"]
    usage = measure_module("pipeline", "train", *fixed, *overrides, memory=memory)
    return usage, json.loads((output / "metrics.json").read_text())


def ensure_waveform_parts(directory: Path, rows: int) -> Path:
    """Return the path of a Parquet table of `rows` rows, generating it if it does not exist."""
    table = directory / f"waveform-{rows}"
    if not table.exists():
        write_parts("waveform", rows, directory / f"unfinished-{rows}").rename(table)
    return table
