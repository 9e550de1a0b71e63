"""Configure logging, and sanitize what is written to standard output and standard error."""

import codecs
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from pipeline.config.secrets import redact_secrets

# Control codes other than tab and newline, and the marks that reorder a line.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ESCAPE_ERROR_HANDLER = "hedgerules-escape"


def escape_control_characters(text: str) -> str:
    """Replace control characters with escape sequences, so that input data cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: rf"\x{ord(match[0]):02x}" if match[0] < " " else rf"\u{ord(match[0]):04x}", text
    )


def _escape_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Replace unencodable characters with JSON escapes, which keeps JSON output equivalent."""
    import json  # Imported lazily to keep --help fast.

    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_ESCAPE_ERROR_HANDLER, _escape_unencodable)


class _SanitizingStream:
    def __init__(self, stream: TextIO, transform: Callable[[str], str] = str) -> None:
        self.unfiltered = stream
        self._transform = transform

    def write(self, text: str) -> int:
        encoding = self.unfiltered.encoding or "utf-8"
        escaped = escape_control_characters(self._transform(text).replace("\r\n", "\n"))
        self.unfiltered.write(escaped.encode(encoding, _ESCAPE_ERROR_HANDLER).decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


@contextmanager
def sanitize_streams() -> Iterator[None]:
    """Escape control and unencodable characters in everything that the block prints, libraries included."""
    stdout, stderr = _SanitizingStream(sys.stdout), _SanitizingStream(sys.stderr, redact_secrets)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield


def get_raw_stderr() -> TextIO:
    """Return standard error without sanitizing, for a progress bar, which moves the cursor."""
    return getattr(sys.stderr, "unfiltered", sys.stderr)


def print_code(text: str) -> None:
    """Print SQL, YAML or markup. A pipe or a file gets UTF-8, since escaping would change the meaning."""
    if escape_control_characters(text) != text:
        log_warnings(["A name holds control codes, which are shown here as text. output=FILE writes them as they are."])
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        print(text, end="")
        return
    sys.stdout.flush()
    sys.stdout.buffer.write(escape_control_characters(text).encode(errors=_ESCAPE_ERROR_HANDLER))


def log_warnings(messages: Iterable[str]) -> None:
    """Log each message at most once per command, even if every run of a sweep reports it."""
    for message in messages:
        logging.getLogger(__name__).info(escape_control_characters(message), extra={"once": True})


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._seen_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "once", False):
            if record.msg in self._seen_messages:
                return
            self._seen_messages.add(record.msg)
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        line = level + escape_control_characters(redact_secrets(record.getMessage())) + "\n"
        if sys.stderr.isatty():
            from tqdm import tqdm

            with tqdm.external_write_mode(get_raw_stderr()):  # Print above the progress bar.
                sys.stderr.write(line)
        else:
            sys.stderr.write(line)
        sys.stderr.flush()


@contextmanager
def configure_logging(handler: logging.Handler | None = None) -> Iterator[None]:
    """Send the pipeline's log records to `handler`, or by default to standard error with secrets redacted."""
    logger = logging.getLogger("pipeline")
    handlers, level, propagates = logger.handlers, logger.level, logger.propagate
    logger.handlers = [handler or _ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Libraries add handlers to the root logger, which would repeat each line.
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagates
