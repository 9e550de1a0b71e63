"""Timers for function calls and subprocesses."""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


def measure_cpu_seconds(function: Callable[[], object], repeats: int, call_count: int = 1) -> float:
    """Return the CPU time per call in the fastest of `repeats` rounds of `call_count` calls."""
    return min(timeit.repeat(function, "gc.enable()", time.process_time, repeats, call_count)) / call_count


def time_command(command: Sequence[str], cwd: Path | str, env: Mapping[str, str] | None = None) -> float:
    """Run `command` and return its wall time in seconds. If it fails, exit with its output."""
    started = time.perf_counter()
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - started
