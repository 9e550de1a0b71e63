"""Report progress: a bar on a terminal, periodic log lines otherwise."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event
from tqdm import tqdm

from pipeline.console import get_raw_stderr

log = logging.getLogger(__name__)

BAR_FORMAT = "{l_bar}{bar}| {n:,}/{total:,} [{elapsed}<{remaining}{postfix}]"
BAR_DELAY_SECONDS = 0.3
LOG_INTERVAL_SECONDS = 3.0


class ProgressReporter:
    """Report the progress of stages that outlast a short delay. Use it in `contextlib.closing`."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: Any = None
        self._stage = ""
        self._last_log_time = time.monotonic()

    def report_progress(self, stage: str, done: int, total: int, note: str = "") -> None:
        if self._quiet:
            return
        if sys.stderr.isatty():
            self._update_bar(stage, done, total, note)
        elif time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            log.info(f"{stage}: {done:,} of {total:,}" + (f", {note}" if note else ""))

    def _update_bar(self, stage: str, done: int, total: int, note: str) -> None:
        if stage != self._stage:
            self.close()
            self._stage = stage
            self._bar = tqdm(
                file=get_raw_stderr(),
                desc=stage,
                total=total,
                bar_format=BAR_FORMAT,
                leave=False,
                delay=BAR_DELAY_SECONDS,
                dynamic_ncols=True,
            )
        self._bar.total = max(total, done, 1)  # An estimate may grow.
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._stage = None, ""


class _CompileListener(event.Listener):
    has_logged = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_logged:
            self.has_logged = True
            log.info("Compiling for this machine. Later runs reuse the result and start faster.")

    def on_end(self, _: event.Event) -> None:
        pass


@contextmanager
def log_compilation() -> Iterator[None]:
    """Log one message if numba compiles a kernel in the block, which happens only on a cache miss."""
    with event.install_listener("numba:compile", _CompileListener()):
        yield
