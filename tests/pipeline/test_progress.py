import subprocess
import sys
from contextlib import closing

import pytest

from pipeline import progress
from pipeline.console import configure_logging
from pipeline.progress import ProgressReporter

KERNEL_SCRIPT = """
from fuzzy_core.numerics import kernel
from pipeline.console import configure_logging
from pipeline.progress import log_compilation

@kernel
def double(x):
    return 2 * x

with configure_logging(), log_compilation():
    double(1), double(1.0)
"""


def report_two_steps():
    with configure_logging(), closing(ProgressReporter()) as reporter:
        for step in (1, 2):
            reporter.report_progress("words", step, 2, "best 0.5")


def test_progress_logs_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    report_two_steps()
    assert capsys.readouterr() == ("", "words: 1 of 2, best 0.5\nwords: 2 of 2, best 0.5\n")


def test_progress_is_silent_for_short_work(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 3600)
    report_two_steps()
    assert capsys.readouterr().err == ""


def test_progress_draws_bar_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    report_two_steps()
    stderr = capsys.readouterr().err
    assert "\rwords:" in stderr and "%|" in stderr


@pytest.mark.integration
def test_compilation_is_logged_once_unless_cached(tmp_path):
    (script := tmp_path / "kernel.py").write_text(KERNEL_SCRIPT)
    first, second = (subprocess.run([sys.executable, script], capture_output=True, text=True) for _ in range(2))
    assert first.stderr.count("Compiling") == 1
    assert (second.returncode, second.stderr) == (0, "")
