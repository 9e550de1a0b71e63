"""The `hedgerules` command: find the command's module, run it, and turn errors into exit statuses."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from fuzzy_core.errors import InputError, format_suggestion
from pipeline import __version__
from pipeline.config.secrets import redact_secrets
from pipeline.console import configure_logging, escape_control_characters, sanitize_streams
from pipeline.errors import EXPECTED_ERRORS, EarlyExit, format_error, get_exit_status

log = logging.getLogger(__name__)

HELP_FLAGS = {"-h", "--help"}
INTERRUPTED_EXIT_STATUS = 130
GC_THRESHOLD = 20_000
USAGE = """\
usage: hedgerules COMMAND [key=value ...]

Classifiers that people can read: a few fuzzy rules in plain words.

{commands}

`hedgerules COMMAND --help` shows a command's settings. To start: hedgerules train output=out"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if argv is None:
        sys.excepthook = _print_redacted_traceback
        # Imports allocate many objects and no garbage. Collecting, also at exit, takes a fifth of a short command.
        gc.set_threshold(GC_THRESHOLD)
        atexit.register(gc.freeze)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as for SIGINT.
    try:
        with sanitize_streams(), configure_logging():
            return _run_with_error_handling(list(sys.argv[1:] if argv is None else argv))
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


def _print_redacted_traceback(error_type: type, error: BaseException, trace: object) -> None:
    """Print a traceback with secrets redacted and control characters escaped: it may quote input data."""
    sys.stderr.write(escape_control_characters(redact_secrets("".join(traceback.format_exception(error)))))


def _run_with_error_handling(argv: list[str]) -> int:
    try:
        status = _dispatch_command(argv)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except EarlyExit:
        return 0
    except EXPECTED_ERRORS as error:
        log.error(format_error(error))
        return get_exit_status(error)
    except KeyboardInterrupt:
        log.info("Interrupted.")
        return INTERRUPTED_EXIT_STATUS


def _dispatch_command(argv: list[str]) -> int:
    if not argv or argv[0] in HELP_FLAGS:
        print(_format_usage())
        return 0
    name, *arguments = argv
    if name == "--version":
        print(f"hedgerules {__version__}")
        return 0
    if name not in (commands := _find_commands()):
        hint = format_suggestion(name, commands)
        raise InputError(f"{name!r} is not a command.{hint} Choose from: {', '.join(commands)}.")
    command = importlib.import_module(f"pipeline.commands.{name}")
    if HELP_FLAGS.intersection(arguments):
        from pipeline.config.command_line import format_settings_help

        overrides = [argument for argument in arguments if argument not in HELP_FLAGS]
        schema = command.schema_for(overrides) if hasattr(command, "schema_for") else command.Settings
        print(command.__doc__, format_settings_help(schema, overrides), sep="\n", end="")
        return 0
    return command.main(arguments) or 0


def _find_commands() -> dict[str, Path]:
    return {file.stem: file for file in sorted(Path(__file__).with_name("commands").glob("[!_]*.py"))}


def _format_usage() -> str:
    """Format the usage text. Command docstrings are read from source, since importing them is slow."""
    lines = []
    for name, file in _find_commands().items():
        summary = file.read_text("utf-8").partition("\n")[0].strip('"')
        lines.append(f"  {name:<10}{summary}")
    return USAGE.format(commands="\n".join(lines))
