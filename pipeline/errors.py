"""Define the errors that are reported as a short message. Any other exception is a bug, and keeps its traceback."""

import errno

from fuzzy_core.errors import InputError


class TrackingError(Exception):
    """MLflow failed after the run had begun."""


class EarlyExit(Exception):
    """A flag such as --cfg has printed what it asked for, and the command has nothing to run."""


EXPECTED_ERRORS = (InputError, OSError, TrackingError)


def format_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. No half-written file was kept. Free some space, or choose another output=."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    return str(error) or type(error).__name__


def get_exit_status(error: BaseException) -> int:
    """Return 1 for a tracking failure, and 2 for an error that the user can correct."""
    return 1 if isinstance(error, TrackingError) else 2
