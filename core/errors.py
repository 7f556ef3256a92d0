"""Errors whose message is written for the user; the command line prints them with no traceback."""

import difflib
from collections.abc import Iterable


class CollabError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(CollabError, ValueError):
    """A setting, file or model name cannot be used."""


class JudgeError(CollabError, RuntimeError):
    """A judge keeps failing, so its reward cannot be trusted."""


class LostProcess(CollabError, RuntimeError):
    """Another process of the launch has stopped answering."""


class Stopped(KeyboardInterrupt):
    """A signal asked training to stop. The one argument is its number."""


def unknown(what: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`."""
    choices = sorted(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = "DefaultCPUAllocator" in str(error)  # which has no error class of its own
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
