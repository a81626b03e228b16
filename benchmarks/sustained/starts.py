"""The record of every start. Handlers write it outside the queue, to a file for each process."""

import functools
import os
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from benchmarks.sustained.mix import Kind

# The arrival's number, the `Kind`, when it could first have started, and when it did.
_RECORD = struct.Struct("<4d")


@functools.cache
def _file() -> BinaryIO:
    file = Path(f"starts-{os.getpid()}").open("ab", buffering=1 << 16)  # noqa: SIM115

    def flush() -> None:
        while True:
            time.sleep(0.05)
            file.flush()

    threading.Thread(target=flush, daemon=True).start()
    return file


def record(number: int, kind: int, due: float) -> None:
    _file().write(_RECORD.pack(number, kind, due, time.time()))


def record_plain(order: dict[str, Any]) -> int:
    """The whole handler of the plain part, for every queue."""
    record(order["number"], Kind.PLAIN, order["due"])
    return 1


def count(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("starts-*")) // _RECORD.size


def read(folder: Path) -> Iterator[tuple[float, float, float, float]]:
    for path in folder.glob("starts-*"):
        data = path.read_bytes()
        yield from _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size])
