"""The shared writer: one round trip stores the steps, lines and chunks of all of a process's handlers.

While one batch is in flight, the next gathers. A thread that finds the writer idle sends its own write, so a
lone step costs no thread switch. Otherwise a background thread sends batches until none is left.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from dibs.client.write_batches import Batch, PendingWrite
from dibs.core.ids import new_id
from dibs.core.records import RESEND_WINDOW, SECOND, Verdict
from dibs.core.writes import Write, WriteBatch, Written
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores import threads
from dibs.stores.contract import Store

if TYPE_CHECKING:
    import asyncio

# With more batches than this, a caller waits even for a write that needs no answer. That bounds memory.
_MAX_BATCHES = 4
# A store remembers a batch for RESEND_WINDOW. Stopping at half of that, a resend is always recognized.
_LONGEST_PATIENCE = RESEND_WINDOW / SECOND / 2
_LONGEST_PAUSE = 0.2  # seconds between the tries of a batch
_OK = Verdict.OK  # Looking up a member of an enum is slow.

_writers: weakref.WeakSet[SharedWriter] = weakref.WeakSet()


class SharedWriter:
    """Sends the writes of a process to one store, in the order that they were added."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._reset()
        _writers.add(self)

    def _reset(self) -> None:
        self._id = new_id()
        self._number = 0
        self._lock = threading.Lock()
        self._batches: deque[Batch] = deque()  # The first may be in flight, and the last is gathering.
        self._failures = 0  # how many tries in a row have found the store unavailable
        self.is_busy = False  # Some thread is sending, and will see to every batch.

    @property
    def is_full(self) -> bool:
        return len(self._batches) > _MAX_BATCHES

    def add(self, owner: TaskWriter, write: Write, deadline: float, send_here: bool) -> PendingWrite:
        """Queue a write. With `send_here`, this thread makes the first try if no other is sending."""
        with self._lock:
            if owner.error:
                return _given_up(owner, write, owner.error)
            part = self._batches[-1].add(owner, write, deadline) if self._batches else None
            if part is None:
                self._batches.append(Batch())
                part = self._batches[-1].add(owner, write, deadline)
                assert part
            owner.last = part
            if self.is_busy:
                return part
            self.is_busy = True
        more = True
        try:
            if send_here:
                more = self._send_first_batch()
        finally:
            if more:
                self._send_in_background()
        return part

    def wait(self, part: PendingWrite) -> None:
        woken = threading.Lock()
        woken.acquire()
        with self._lock:
            if part.done:
                return
            part.locks += (woken,)
        woken.acquire()

    async def await_done(self, part: PendingWrite) -> asyncio.CancelledError | None:
        """Wait for the write even if this is cancelled, and return that cancellation for the caller to raise.

        A write cannot be taken back, so the caller has to learn what became of it.
        """
        asyncio = sys.modules["asyncio"]  # A coroutine is running, and this is faster than an import.
        cancellation = None
        while True:
            with self._lock:
                if part.done:
                    return cancellation
                woken = asyncio.get_running_loop().create_future()
                part.futures += (woken,)
            try:
                await woken
                return cancellation
            except asyncio.CancelledError as error:
                cancellation = error

    def _send_in_background(self) -> None:
        try:
            threads.start(self._send_all)
        except RuntimeError:  # The system has no thread to spare.
            self._send_all()

    def _send_all(self) -> None:
        while self._send_first_batch():
            if self._failures:
                time.sleep(min(0.01 * self._failures, _LONGEST_PAUSE))

    def _send_first_batch(self) -> bool:
        """Send the first batch once, and return whether any is left. If none is, the writer is idle."""
        with self._lock:
            batch = self._batches[0]
            if batch.sent is None:
                self._number += 1
                batch.sent = WriteBatch(self._id, self._number, [part.write for part in batch.parts.values()])
        try:
            now, answers = self.store.write(batch.sent)
        except Exception as error:
            with self._lock:
                ended = self._after_failure(error)
                more = self.is_busy = bool(self._batches)
        else:
            with self._lock:
                ended = []
                for part, written in zip(batch.parts.values(), answers, strict=True):
                    if not part.done:
                        part.owner.answered(part, now, written)
                        ended.append(part)
                self._batches.popleft()
                self._failures = 0
                more = self.is_busy = bool(self._batches)
        _wake(ended)
        return more

    def _after_failure(self, error: Exception) -> list[PendingWrite]:
        """Give up the writes that are not to be sent again, and return them."""
        first, ended, now = self._batches[0], [], time.monotonic()
        is_outage = isinstance(error, StoreUnavailable | ConfigError)
        if not is_outage and len(first.parts) > 1:
            # The store has refused the whole batch, and perhaps only one of the writes is at fault.
            self._batches.popleft()
            for task_id, part in reversed(first.parts.items()):
                self._batches.appendleft(Batch())
                self._batches[0].parts[task_id] = part
                self._batches[0].close()
            return []
        self._failures = self._failures + 1 if is_outage else 0  # Only an outage is worth a pause.
        for batch in self._batches:
            for task_id, part in list(batch.parts.items()):
                if is_outage:
                    is_over = self._failures > 1 and (now >= part.deadline or part.owner.is_stopped())
                else:
                    is_over = batch is first
                if not part.done and (is_over or part.owner.error):
                    part.owner.gave_up(part, error)
                    ended.append(part)
                    if batch is not first:
                        del batch.parts[task_id]
        self._batches = deque(b for b in self._batches if not all(part.done for part in b.parts.values()))
        if not self._batches:
            self._failures = 0
        return ended

    def _forget_parent(self) -> None:
        """In a forked child, leave the queued writes to the parent, which is still sending them."""
        for batch in self._batches:
            for part in batch.parts.values():
                part.done, part.owner.last = True, None
        self._reset()


class TaskWriter:
    """The writes of one run. They are stored in order, and none is stored after one that was given up.

    Through an outage a write is resent for `patience` seconds, or until `is_stopped` returns true. An
    optional write gets two tries, and giving it up has no consequence. No method raises for what the store
    does: see `PendingWrite.error`, `error` and `refusal`. A `Write` belongs to the writer once it is passed.
    """

    def __init__(self, shared: SharedWriter, patience: float, is_stopped: Callable[[], bool]) -> None:
        self.shared = shared
        self.is_stopped = is_stopped
        self.last: PendingWrite | None = None  # the latest write, until it is done
        self.error: Exception | None = None  # Why a write that was not optional was given up.
        self.refusal: Verdict | None = None  # It is set once the store has refused the token.
        self._patience = min(patience, _LONGEST_PATIENCE)
        self._in_transaction: tuple[int, ...] = ()  # the threads that are inside `bypassed`

    def post(self, write: Write, *, optional: bool = False, send_here: bool = False) -> PendingWrite:
        """Queue the write and return at once. The caller should wait for it if `shared.is_full`."""
        if self._in_transaction and threading.get_ident() in self._in_transaction:
            return self._send_alone(write, optional)
        return self.shared.add(self, write, 0 if optional else time.monotonic() + self._patience, send_here)

    def extend_last(self, line: bytes) -> bool:
        """Add a line to this run's latest write if that is still gathering, and return whether it was."""
        shared = self.shared
        with shared._lock:
            last = self.last
            return last is not None and not self._in_transaction and shared._batches[-1].add_line(last, line)

    def extend_entry(self, log: str, lines: bytes) -> bool:
        """Do as `extend_last` does, for lines that follow that write's last entry in this log."""
        shared = self.shared
        with shared._lock:
            last = self.last
            if last is None or self._in_transaction:
                return False
            return shared._batches[-1].extend_entry(last, log, lines)

    def send(self, write: Write, *, optional: bool = False) -> PendingWrite:
        """Queue the write, and return once it is done."""
        part = self.post(write, optional=optional, send_here=True)
        self.wait(part)
        return part

    def wait(self, part: PendingWrite) -> None:
        """Return once the write is done, or at once if this thread's transaction may be in its way."""
        if not (part.done or threading.get_ident() in self._in_transaction):
            self.shared.wait(part)

    def flush(self) -> None:
        """Wait for every write so far."""
        while last := self.last:
            self.wait(last)
            # An optional write may be given up while an earlier one is still being resent.
            if not last.error:
                return

    async def aflush(self) -> None:
        """Do as `flush` does, in a run that has ended. A cancellation does not stop it."""
        while last := self.last:
            await self.shared.await_done(last)
            if not last.error:
                return

    @property
    def is_bypassed(self) -> bool:
        """Whether this thread is inside `bypassed`."""
        return threading.get_ident() in self._in_transaction

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Make this thread's writes go straight to the store, since it is in a transaction of that store.

        On SQLite, the shared writer can send nothing until the transaction has ended.
        """
        thread = threading.get_ident()
        with self.shared._lock:
            self._in_transaction += (thread,)
        try:
            yield
        finally:
            with self.shared._lock:
                others = list(self._in_transaction)
                others.remove(thread)
                self._in_transaction = tuple(others)

    def answered(self, part: PendingWrite, now: int, written: Written) -> None:
        part.at, part.written, part.done = now, written, True
        if written.verdict is not _OK:
            self.refusal = written.verdict
        if self.last is part:
            self.last = None

    def gave_up(self, part: PendingWrite, error: Exception) -> None:
        part.error, part.done = error, True
        if part.deadline:
            self.error = self.error or error
        if self.last is part:
            # An optional write may be given up while an earlier one is still being resent.
            earlier = (batch.parts.get(part.write.task_id) for batch in reversed(self.shared._batches))
            self.last = next((one for one in earlier if one and one.owner is self and not one.done), None)

    def _send_alone(self, write: Write, optional: bool) -> PendingWrite:
        part = PendingWrite(self, write, 0 if optional else self._patience)
        if self.error:
            return _given_up(self, write, self.error)
        try:
            now, (written,) = self.shared.store.write(alone(write))
        except (StoreUnavailable, ConfigError) as error:
            self.gave_up(part, error)
        else:
            self.answered(part, now, written)
        return part


def alone(write: Write) -> WriteBatch:
    """Return a batch for a write that does not go through a shared writer."""
    return WriteBatch(new_id(), 1, [write])


def _given_up(owner: TaskWriter, write: Write, error: Exception) -> PendingWrite:
    part = PendingWrite(owner, write, 0)
    part.error, part.done = error, True
    return part


def _wake(parts: Iterable[PendingWrite]) -> None:
    """Wake those who wait for these writes, with one call to each event loop."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for part in parts:
        for lock in part.locks:
            lock.release()
        for future in part.futures:
            by_loop.setdefault(future.get_loop(), []).append(future)
    for loop, futures in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop's owner has closed it.
            loop.call_soon_threadsafe(_resolve, futures, context=contextvars.Context())


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


def _reset_in_child() -> None:
    for writer in _writers:
        writer._forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
