"""Errors that a user can correct."""

from pickle import UnpicklingError
from traceback import walk_tb


class UserError(Exception):
    """Invalid input or configuration. The command line prints the message without a traceback."""


class BusyError(UserError):
    """Another process holds the requested lock."""


class FingerprintMismatchError(UserError):
    """A stored result was computed from other inputs than the current ones."""


def describe_corrupt_numba_cache(error: Exception) -> str | None:
    """Return a message if `error` came from a truncated file of numba's cache, which numba does not name."""
    if isinstance(error, EOFError | UnpicklingError):
        for frame, _ in walk_tb(error.__traceback__):
            if frame.f_globals["__name__"] == "numba.core.caching" and (
                directory := getattr(frame.f_locals.get("self"), "cache_path", None)
            ):
                return f"{directory}: numba's cache is corrupt ({error}). Delete its *.nbi and *.nbc files"
    return None
