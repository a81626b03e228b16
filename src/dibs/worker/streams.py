"""Standard output and error that outlast their reader, so that a closed terminal fails no task."""

from __future__ import annotations

import errno
import io
import os
import sys
from typing import Any


def protect() -> None:
    """Make writes to the standard streams succeed even if nobody can read them."""
    # A standard descriptor that is closed would be given to the next socket or file that is opened.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is getattr(sys, f"__{name}__") and not isinstance(old, _Text):
            setattr(sys, name, new := _reopen(descriptor, old))
            setattr(sys, f"__{name}__", new)


def discard_if_hung_up() -> None:
    """Send output to the null device if its terminal is gone. Subprocesses started later inherit that."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError as error:
            if error.errno == errno.EIO:
                with open(os.devnull, "wb") as null:
                    os.dup2(null.fileno(), descriptor)


def _reopen(descriptor: int, old: io.TextIOWrapper | None) -> _Text:
    file = _File(descriptor, "w", closefd=False)
    if old is None or old.closed:
        return _Text(file, "utf-8", "backslashreplace", line_buffering=True)
    old.flush()
    file.name = old.name
    buffer = file if old.write_through else io.BufferedWriter(file)
    # Each line is written at once, or a kill would lose what a task has printed.
    new = _Text(buffer, old.encoding, old.errors, line_buffering=True, write_through=old.write_through)
    vars(new)["mode"] = "w"
    return new


class _File(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE, errno.EBADF, errno.ECONNRESET):
                raise
            if error.errno == errno.EIO:
                discard_if_hung_up()
            return memoryview(data).nbytes

    def close(self) -> None:
        """Stay open, since other tasks and the log share the stream."""


class _Text(io.TextIOWrapper):
    """Marks a stream that is protected already."""
