"""Remedies for errors that a handler meets only because it runs in a worker."""

from __future__ import annotations

from msgspec.structs import replace

from dibs.core import codec
from dibs.core.exchange import Outcome

_NO_INPUT = "this process has no input; run `dibs worker --processes 0` in a terminal"
_NOT_MAIN = (
    "only a task that is alone in a child of `dibs worker` runs on the main thread; "
    "give it isolate=True, or use --concurrency 1"
)
# The error's type, a part of its message or traceback, and the remedy.
_REMEDIES = (
    ("BdbQuit", "", f"the debugger was quit, or {_NO_INPUT}"),
    ("SystemExit", ", in do_quit", f"the debugger was quit, or {_NO_INPUT}"),  # from Python 3.14
    ("EOFError", "when reading a line", _NO_INPUT),
    ("ValueError", "only works in main thread", _NOT_MAIN),
    ("RuntimeError", "only works in main thread", _NOT_MAIN),
)


def add(outcome: Outcome) -> None:
    """Add the remedy to a failed outcome's error, if there is one."""
    if error := codec.decode_error(outcome.data):
        for kind, words, remedy in _REMEDIES:
            if error.type.rpartition(".")[2] == kind and words in f"{error.message}{error.traceback}":
                message = f"{error.message} ({remedy})" if error.message else remedy
                outcome.data = codec.encode_error(replace(error, message=message))
