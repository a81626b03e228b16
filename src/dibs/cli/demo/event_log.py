"""A file outside the queue, in which the demo's handlers record every run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

READY, RUN, HELD, FREED = "ready", "run", "held", "freed"


class Entry(NamedTuple):
    event: str
    worker: int
    number: int = 0
    fence: int = 0


class EventLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "event_log"
        self._path.touch()
        self._entries: list[Entry] = []
        self._read_up_to = 0

    def write(self, entry: Entry) -> None:
        # A single appending write keeps lines from several processes from mixing.
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{' '.join(map(str, entry))}\n".encode())
        finally:
            os.close(descriptor)

    def read(self, event: str, worker: int | None = None) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(self._read_up_to)
            lines, end, _ = file.read().rpartition(b"\n")
        self._read_up_to += len(lines) + len(end)
        for line in lines.decode().splitlines():
            kind, *numbers = line.split()
            self._entries.append(Entry(kind, *map(int, numbers)))
        return [entry for entry in self._entries if entry.event == event and worker in (None, entry.worker)]


def hold_file(folder: Path, worker: int) -> Path:
    """While this file exists, the worker's handlers stop half-way, so that a fault finds it mid-task."""
    return folder / f"hold-{worker}"
