"""How the writes of running handlers are gathered into batches. `client/writer.py` sends them."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from dibs.core.records import EXCHANGE_BYTES, Step, Verdict
from dibs.core.writes import WRITE_ROWS, Write, WriteBatch, Written

if TYPE_CHECKING:
    import asyncio

    from dibs.client.writer import TaskWriter

_JOINED_BYTES = 32 << 10
_UNANSWERED = Written(Verdict.OK)


class PendingWrite:
    """One task's part of a batch, which may hold several of its writes, and in the end the store's answer."""

    __slots__ = ("_names", "at", "deadline", "done", "error", "futures", "locks", "owner", "write", "written")

    def __init__(self, owner: TaskWriter, write: Write, deadline: float) -> None:
        self.owner = owner
        self.write = write
        self.deadline = deadline  # Until then it is resent. This is 0 if all of it may be dropped.
        self.done = False
        self.error: Exception | None = None  # Why it was given up. It may have been stored all the same.
        self.at = 0  # the store's time
        self.written = _UNANSWERED
        # The threads and the coroutines that wait for it.
        self.locks: tuple[threading.Lock, ...] = ()
        self.futures: tuple[asyncio.Future[None], ...] = ()
        self._names: set[str] | None = None

    def existing(self, name: str) -> Step | None:
        """Return the step of this name, if the store had one already."""
        for step in self.written.existing:
            if step.name == name:
                return step
        return None

    def permit(self, step: str) -> int | None:
        """Return the store's answer about this step's permit, as in `Written.permits`."""
        return self.written.permits[[permit.step for permit in self.write.acquire].index(step)]

    def merge(self, later: Write) -> bool:
        """Add a later write, unless the order in which a store applies the fields would change its effect."""
        write = self.write
        if write.acquire and (later.release or later.acquire):
            asked = {permit.step for permit in write.acquire}
            if not asked.isdisjoint([*later.release, *(permit.step for permit in later.acquire)]):
                return False
        if later.steps or later.forget:
            if self._names is None:
                self._names = {step.name for step in write.steps}
            names = [step.name for step in later.steps]
            if not self._names.isdisjoint(name for name in names if name not in later.forget):
                return False
            if not self._names.isdisjoint(later.forget):
                write.steps = [step for step in write.steps if step.name not in later.forget]
                self._names.difference_update(later.forget)
            self._names.update(names)
            write.forget += later.forget
            write.steps += later.steps
        write.lines += later.lines
        write.progress = later.progress or write.progress
        if later.appends:
            append_joined(write, later.appends)
        if later.unwatch or later.corrections or later.release or later.acquire:
            write.unwatch = [*write.unwatch, *later.unwatch]
            write.corrections = [*write.corrections, *later.corrections]
            write.release = [*write.release, *later.release]
            write.acquire = [*write.acquire, *later.acquire]
        return True


class Batch:
    """The writes that go to the store in one call. Once it has been sent, it never changes."""

    def __init__(self) -> None:
        self.parts: dict[str, PendingWrite] = {}  # by task id
        self.sent: WriteBatch | None = None
        self._rows = 0
        self._size = 0

    def close(self) -> None:
        """Take no more writes."""
        self._rows = WRITE_ROWS + 1

    def add(self, owner: TaskWriter, write: Write, deadline: float) -> PendingWrite | None:
        """Return the part that now holds the write, or None if it has to go in the next batch."""
        rows, size = _measure(write)
        rows, size = rows + self._rows, size + self._size
        if self.sent or (self.parts and (rows > WRITE_ROWS or size > EXCHANGE_BYTES)):
            return None
        part = self.parts.get(write.task_id)
        if part is None:
            part = self.parts[write.task_id] = PendingWrite(owner, write, deadline)
        elif part.owner is owner and part.merge(write):
            part.deadline = part.deadline or deadline
        else:
            return None
        self._rows, self._size = rows, size
        return part

    def add_line(self, part: PendingWrite, line: bytes) -> bool:
        """Add a line to a part, if that is in this batch and there is room. This is quicker than `add`."""
        is_open = not self.sent and self._rows < WRITE_ROWS and self._size + len(line) <= EXCHANGE_BYTES
        if is_open := is_open and self.parts.get(part.write.task_id) is part:
            part.write.lines.append(line)
            self._rows += 1
            self._size += len(line)
        return is_open

    def extend_entry(self, part: PendingWrite, log: str, lines: bytes) -> bool:
        """Add to a part's last entry, if that is of this log, in this batch and small. This is quick too."""
        entries = part.write.appends
        if self.sent or not entries or self.parts.get(part.write.task_id) is not part:
            return False
        name, entry = entries[-1]
        if name != log or len(entry) + len(lines) > _JOINED_BYTES or self._size > EXCHANGE_BYTES:
            return False
        entries[-1] = log, entry + lines
        self._size += len(lines)
        return True


def append_joined(write: Write, appends: list[tuple[str, bytes]]) -> None:
    """Add entries to the write, and join small ones of one log. Each is whole lines, which readers split."""
    entries = write.appends
    for log, entry in appends:
        if entries and entries[-1][0] == log and len(entries[-1][1]) + len(entry) <= _JOINED_BYTES:
            entries[-1] = log, entries[-1][1] + entry
        else:
            entries.append((log, entry))


def _measure(write: Write) -> tuple[int, int]:
    """Return the rows and the bytes of a write."""
    rows = size = 0
    for line in write.lines:
        rows, size = rows + 1, size + len(line)
    for step in write.steps:
        rows, size = rows + 1, size + len(step.name) + len(step.value) + len(step.info)
    for _, entry in write.appends:
        rows, size = rows + 1, size + len(entry)
    if write.forget or write.unwatch or write.corrections or write.release or write.acquire:
        rows += sum(map(len, (write.forget, write.unwatch, write.corrections, write.release, write.acquire)))
    return rows + (write.progress is not None), size
