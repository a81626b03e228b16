"""One run's stored steps, and the waits that are built on them.

A store keeps all of a task's records as steps. The start of the name tells them apart:

- `step:`, `read:` and `select:` hold the value that a call of that kind returned.
- `sleep:` and `wait:` hold the length of a sleep or of a timeout. The record's time is when it began.
- `signal:` holds a signal, or nothing if the wait for it timed out.
- `failed:` holds a failure that the handler carried on from (`failures.py`).
- `trying:` counts the tries of a step that is under way (`tries.py`).
- `reached:` says how far the latest run got (`repeats.py`).
- `own:` is other state of waits and streams (`events.py` and `stream_parts.py`).

Most writes go through the process's shared writer (`client/writer.py`) to `Store.write`. A step that made
tasks or messages goes to `Store.save_step` instead, and an atomic one to `Store.atomic`. The worker calls
`Journal.load` before the handler starts, if the job says that the task has steps.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import methodcaller
from typing import TypeVar, cast

from dibs.app.control import Gathering, Suspend, TooManySteps
from dibs.app.repeats import Repeats
from dibs.client import channels, cycles, reading, results
from dibs.client.claims import require
from dibs.client.collector import Collector, open_collector
from dibs.client.enlisting import enlist
from dibs.client.framework import BorrowedConnection
from dibs.client.session import StoreSession
from dibs.client.write_batches import PendingWrite
from dibs.client.writer import SharedWriter, TaskWriter
from dibs.core.exchange import Job
from dibs.core.records import SECOND, SIGNAL, Record, Status, Step, Verdict
from dibs.core.writes import NewStep, Write, Written
from dibs.errors import ConfigError, InvalidState, InvalidTask, StoreUnavailable, TaskNotFound, Unsupported
from dibs.stores.contract import StepWrite, Store, Work

T = TypeVar("T")

# Every run reads all of its task's steps, so their number has to be bounded.
MAX_STEPS = 250_000
_RETRY_PAUSE = 0.1  # Seconds between tries, for a store that fails at once.
_WATCHED_PER_CALL = 1_000
_OK = Verdict.OK  # Looking up a member of an enum is slow.
_UNUSED_WRITER = SharedWriter(cast(Store, None))  # A direct call must not need a store.


class Journal:
    """Holds the task's stored steps, and writes under the claim's token.

    A method that waits for the store raises `LeaseLost` if the token is refused. If the store stays
    unavailable, it raises that error and notes it in `outage`.
    """

    # The store error that ends this run. It must not be recorded as the failure of a step.
    outage: Exception | None = None
    outage_uses_attempt = False
    count = 0  # about how many steps the task has
    now = 0  # the store's time at the latest read of the steps, or the latest start of a wait
    _loaded_at = (0, 0.0)  # the store's time and this process's
    has_failures = False  # The task has a `failed:` record.
    _has_read_signals = False
    _cursor = ""  # where the latest read of the steps ended

    def __init__(self, session: StoreSession, job: Job, lease: float, is_stopped: Callable[[], bool]) -> None:
        self._session = session
        self._id = job.id
        self._token = job.token
        self._lease = lease
        self._steps: dict[str, Step] = {}
        self._positions: dict[str, int] = {}
        self.writer = self._new_writer(is_stopped)
        self.repeats = Repeats()
        self.signals_read: set[str] = set()  # the stored names of the signals that the handler has been given
        self.watched: set[str] = set()  # the tasks from which this run has added edges

    def _new_writer(self, is_stopped: Callable[[], bool]) -> TaskWriter:
        return TaskWriter(self._session.writer, self._lease, is_stopped)

    def load(self) -> None:
        """Read the steps of earlier runs. This comes before the handler starts, if there may be any."""
        self.now, steps = reading.steps(self._session, self._id)
        self._steps = {step.name: step for step in steps}
        values = [name for name in self._steps if name.startswith(("step:", "read:", "select:"))]
        self._positions = dict(zip(values, range(len(values)), strict=True))
        self.has_failures = len(values) < len(steps) and any(n.startswith("failed:") for n in self._steps)
        self._loaded_at = self.now, time.monotonic()
        self.count, self._has_read_signals = len(steps), True
        self._cursor = steps[-1].cursor if steps else ""
        self.repeats.resume(steps)

    def time(self) -> int:
        """Estimate the store's time, in a run that has loaded its steps. This is never too late."""
        if self._session.clock:
            return self._session.clock()
        return self._loaded_at[0] + int((time.monotonic() - self._loaded_at[1]) * SECOND)

    def read_signals(self) -> None:
        """Read the store's time, and the signals that have come."""
        self.now, steps = self.ask(lambda: reading.steps(self._session, self._id, self._cursor))
        self._cursor = steps[-1].cursor if steps else self._cursor
        self._steps.update((step.name, step) for step in steps if step.name.startswith(SIGNAL))
        self._has_read_signals = True

    def find(self, name: str) -> Step | None:
        return self._steps.get(name)

    def records(self, *prefixes: str) -> list[Step]:
        """Return the records whose names begin with one of these, in the order that they were stored."""
        return [step for step in list(self._steps.values()) if step.name.startswith(prefixes)]

    def signal(self, name: str) -> Step | None:
        """Return the signal of this name. One that comes after the run's first look wakes the task."""
        if not self._has_read_signals:
            self.read_signals()
        return self._steps.get(SIGNAL + name)

    def position(self, name: str) -> int:
        """Return where a step comes in the order that earlier runs stored theirs, or -1 if they did not."""
        return self._positions.get(name, -1)

    def release(self, name: str) -> None:
        """Free the memory of a step that this run cannot ask for again, or that is being deleted."""
        self._steps.pop(name, None)

    def remember_failure(self, new: NewStep) -> None:
        """Keep a failure that is being stored, since another try of an enclosing step may ask for it."""
        self._steps[new.name] = Step(new.name, new.value, 0)
        self.has_failures = True
        self.count += 1

    def check_room(self) -> None:
        """Raise unless the task may store another step."""
        if self.count >= MAX_STEPS:
            raise TooManySteps(
                f"this task has reached the limit of {MAX_STEPS:,} stored steps and waits. Have its handler "
                "raise dibs.Continue(payload) now and then, which drops them and starts the task afresh"
            )

    def new_write(self) -> Write:
        return Write(self._id, self._token)

    def post(self, write: Write, *, optional: bool = False) -> None:
        """Queue a write that needs no answer. This waits only while the writer is full."""
        part = self.writer.post(write, optional=optional)
        if self.writer.shared.is_full:
            self.writer.wait(part)

    async def apost(self, write: Write, *, optional: bool = False) -> None:
        part = self.writer.post(write, optional=optional)
        if self.writer.shared.is_full and (cancellation := await self.writer.shared.await_done(part)):
            raise cancellation

    def write(self, write: Write) -> PendingWrite:
        return self.checked(self.writer.send(write))

    async def awrite(self, write: Write) -> PendingWrite:
        return await self.await_checked(self.writer.post(write))

    async def await_checked(self, part: PendingWrite) -> PendingWrite:
        """Wait for a write that was posted. A cancellation is raised only once the write is done."""
        if cancellation := await self.writer.shared.await_done(part):
            raise cancellation
        return self.checked(part)

    def checked(self, part: PendingWrite) -> PendingWrite:
        """Return a write that is done, or raise if it was not stored."""
        if part.error:
            # If a value or a chunk is lost, the code that made it runs again. Using an attempt bounds that.
            write = part.write
            is_work = bool(write.appends) or any(step.name.startswith("step:") for step in write.steps)
            raise self.fail(part.error, uses_attempt=is_work)
        if part.written.verdict is not Verdict.OK:
            require(part.written.verdict, self._id)
        return part

    def lost_write(self) -> Exception | None:
        """Return the error that ends this run, if a write has been given up or the store has failed it."""
        if self.writer.error and not self.outage:
            self.fail(self.writer.error, uses_attempt=True)
        return self.outage

    def save(self, name: str, value: bytes, write: Write | None = None) -> Step:
        """Store a wait's record, along with what `write` holds. If it exists, return that one."""
        self.check_room()
        write = write or self.new_write()
        write.steps.append(NewStep(name, value))
        return self.save_step(write)

    def save_step(self, write: Write, made: Collector | None = None) -> Step:
        """Store the last step of the write, with the tasks and messages that it made."""
        if made is None or not (made.inserts or made.messages):
            return self._saved(write.steps[-1], self.writer.send(write))
        step = StepWrite(write, made.inserts, made.messages)
        self._flush()
        return self._accepted(
            *self.ask(lambda: self._session.call(lambda store: store.save_step(step)), uses_attempt=True)
        )

    async def asave_step(self, write: Write) -> Step:
        """Store the last step of the write. A cancellation is raised only once that is done."""
        new, part = write.steps[-1], self.writer.post(write)
        cancellation = await self.writer.shared.await_done(part)
        try:
            return self._saved(new, part)
        finally:
            if cancellation:
                raise cancellation

    def atomic(self, name: str, work: Work, borrowed: BorrowedConnection | None = None) -> Step:
        def transact(store: Store) -> tuple[Verdict, Step | None]:
            if borrowed is None:
                return store.atomic(self._id, self._token, name, work, budget)
            with borrowed.open() as connection:
                if borrowed.holds_store:
                    return store.atomic(self._id, self._token, name, work, budget, connection)
                # This is a test's store. The writes commit right after the step, and only if it is accepted.
                verdict, step = store.save_step(work(connection))
                return verdict, self._accepted(verdict, step)

        budget = self._lease / 3
        self._flush()
        try:
            with self.writer.bypassed():
                reply = self._session.call(transact)
        except (StoreUnavailable, ConfigError) as error:
            # The transaction may have committed, which only a later run can find out.
            raise self.fail(error, uses_attempt=True) from None
        return self._accepted(*reply)

    def _flush(self) -> None:
        """Keep a call that does not go through the writer from overtaking the run's earlier writes."""
        self.writer.flush()
        if self.writer.error:
            raise self.fail(self.writer.error, uses_attempt=True)

    def ask(self, request: Callable[[], T], *, uses_attempt: bool = False) -> T:
        """Retry a store request for as long as a lease, since giving up ends the run."""
        deadline = time.monotonic() + self._lease
        while True:
            try:
                return request()
            except (StoreUnavailable, ConfigError) as error:
                if self.writer.is_stopped() or time.monotonic() >= deadline:
                    raise self.fail(error, uses_attempt=uses_attempt) from None
            time.sleep(_RETRY_PAUSE)

    def fail(self, error: Exception, *, uses_attempt: bool) -> Exception:
        """Mark the run as ended by a store error, and return that error for the caller to raise."""
        self.outage = self.outage or error
        self.outage_uses_attempt |= uses_attempt
        return error

    def _saved(self, new: NewStep, part: PendingWrite) -> Step:
        if part.error or part.written.verdict is not _OK:
            self.checked(part)
        step = (part.written.existing and part.existing(new.name)) or Step(new.name, new.value, part.at)
        # The handler may ask for it again, if this call was cancelled or an enclosing step fails.
        self._steps[new.name] = step
        self.count += 1
        return step

    def _accepted(self, verdict: Verdict, step: Step | None) -> Step:
        if verdict is not Verdict.OK:
            self.writer.refusal = verdict
        require(verdict, self._id)
        assert step is not None
        self._steps[step.name] = step
        self.count += 1
        return step

    def _time_left(self, name: str, length: int) -> int:
        """Return the microseconds left of a wait. The first run to reach it fixed its start and length."""
        began = self.find(name)
        if began is None:
            began = self.save(name, b"%d" % length)
            self.now = began.at
        elif began.at + int(began.value) > self.now:
            self.read_signals()
        return began.at + int(began.value) - self.now

    def sleep(self, name: str, length: int) -> None:
        if (left := self._time_left(f"sleep:{name}", length)) > 0:
            raise Suspend(Status.QUEUED, f"sleep:{name}", left)

    def receive(self, name: str, timeout: int | None) -> bytes:
        """Return the signal's value, or empty bytes if the wait timed out. Raises `Suspend` until then."""
        signal = self.signal(name)
        if signal is None:
            left = None if timeout is None else self._time_left(f"wait:{name}", timeout)
            if left is None or left > 0:
                raise Suspend(Status.WAITING, SIGNAL + name, left)
            # The timeout is stored as an empty signal. Whichever is stored first holds for every later run.
            signal = self.save(SIGNAL + name, b"")
        self.signals_read.add(signal.name)
        return signal.value

    def gather(
        self, wait: str, ids: list[str], failed_before: Collection[str], timeout: int | None = None
    ) -> list[Record]:
        """Return the tasks' records, or raise `Gathering` if one outside `failed_before` is unfinished.

        Only a direct call, which blocks instead, uses `timeout` here.
        """
        pending = [task_id for task_id in dict.fromkeys(ids) if task_id not in failed_before]
        self.watch("gather", pending)
        statuses = self.ask(lambda: reading.statuses(self._session, pending))
        for task_id, status in zip(reversed(pending), reversed(statuses), strict=True):
            if status and not status.final:
                raise Gathering(wait, task_id)
        records = []
        for task_id, record in zip(ids, self.ask(lambda: reading.outcomes(self._session, ids)), strict=True):
            if record is None:
                raise TaskNotFound(task_id)
            if not (record.status.final or task_id in failed_before):  # It was replayed meanwhile.
                raise Gathering(wait, task_id)
            records.append(record)
        return records

    def watch(self, kind: str, ids: Sequence[str]) -> None:
        """Add an edge from each of these tasks, so that its end can wake this one."""
        for start in range(0, len(ids), _WATCHED_PER_CALL):
            parents = ids[start : start + _WATCHED_PER_CALL]
            request = methodcaller("watch", self._id, self._token, parents)
            verdict, other_id = self.ask(partial(self._session.call, request))
            if verdict is Verdict.OK and other_id:
                verdict, other_id = self._finish_search(parents, other_id)
            if verdict is Verdict.PARENT_GONE:
                raise TaskNotFound(other_id or "")
            if verdict is Verdict.CYCLE:
                raise InvalidTask(
                    f"{kind}: task {other_id} is this task or waits for it, so neither could end. That cycle "
                    "may run through an order or debounce key that they share; if so, give that task another "
                    "key"
                )
            require(verdict, self._id)
            self.watched.update(parents)

    def _finish_search(self, parents: Sequence[str], stopped_at: str) -> tuple[Verdict, str | None]:
        """Go on where the store stopped looking for a cycle. If there is one, take the new edges back."""
        rest = parents[parents.index(stopped_at) :]
        if not (other_id := self.ask(lambda: cycles.first_that_waits_for(self._session, self._id, rest))):
            return Verdict.OK, None
        write = self.new_write()
        write.unwatch = [parent for parent in parents if parent not in self.watched]
        self.write(write)
        return Verdict.CYCLE, other_id


class _NoWriter(TaskWriter):
    """Answers every write at once, and stores nothing."""

    def post(self, write: Write, *, optional: bool = False, send_here: bool = False) -> PendingWrite:
        part = PendingWrite(self, write, 0)
        self.answered(part, 0, Written(Verdict.OK, permits=[0] * len(write.acquire)))
        return part


class DirectCallJournal(Journal):
    """The journal of a direct call, which has no task. It stores no step and never suspends."""

    _has_read_signals = True

    def _new_writer(self, is_stopped: Callable[[], bool]) -> TaskWriter:
        return _NoWriter(_UNUSED_WRITER, 0, is_stopped)

    def check_room(self) -> None:
        return

    def save_step(self, write: Write, made: Collector | None = None) -> Step:
        new, aliases = write.steps[-1], {}
        if made and made.inserts and (enlisted := enlist(self._session, made.inserts, None)):
            answers = zip(made.inserts, enlisted.stored.records, strict=True)
            aliases = {one.id: record.id for one, record in answers if record}
        elif made and (outer := open_collector(self._session)):
            outer.add(made.inserts)
        elif made and (inserts := made.inserts):
            records = self._session.call(lambda store: store.enqueue(inserts)).records
            aliases = {one.id: record.id for one, record in zip(inserts, records, strict=True) if record}
        for message in made.messages if made else ():
            channels.publish(self._session, message, None)
        return Step(new.name, new.value, 0, aliases)

    def atomic(self, name: str, work: Work, borrowed: BorrowedConnection | None = None) -> Step:
        if borrowed is None:
            raise Unsupported("atomic: a direct call has no claim to commit under; enqueue the task")
        with borrowed.open() as connection:
            done = work(connection)
            made = Collector()
            made.inserts, made.messages = list(done.inserts), list(done.messages)
            return self.save_step(done.write, made)

    def sleep(self, name: str, length: int) -> None:
        return

    def receive(self, name: str, timeout: int | None) -> bytes:
        if timeout is None:
            raise InvalidState(f"receive: nothing can send {name!r} to a direct call; enqueue the task")
        return b""

    def gather(
        self, wait: str, ids: list[str], failed_before: Collection[str], timeout: int | None = None
    ) -> list[Record]:
        if timeout is None:
            return [results.wait(self._session, task_id, None) for task_id in ids]
        deadline = time.monotonic() + timeout / SECOND
        return [results.wait(self._session, one, max(deadline - time.monotonic(), 0)) for one in ids]
