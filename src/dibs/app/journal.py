"""One run's stored steps, and the waits that are built on them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from dibs.app.control import Suspend
from dibs.client import reading, results
from dibs.client.claims import require
from dibs.client.collector import open_collector
from dibs.client.session import StoreSession
from dibs.core.records import SIGNAL, InsertParams, Record, Status, Step, Verdict
from dibs.errors import ConfigError, InvalidState, InvalidTask, StoreUnavailable, TaskNotFound, Unsupported
from dibs.stores.contract import Work

T = TypeVar("T")

_RETRY_PAUSE = 0.1  # Seconds between tries, for a store that fails at once.
_WATCHED_PER_CALL = 1_000


class Journal:
    """Reads the task's steps once, and writes new ones under the claim's token."""

    def __init__(
        self, session: StoreSession, task_id: str, token: str, lease: float, is_stopped: Callable[[], bool]
    ) -> None:
        self._session = session
        self._id = task_id
        self._token = token
        self._lease = lease
        self._is_stopped = is_stopped
        self._loading = threading.Lock()
        self._steps: dict[str, Step] = {}
        self._positions: dict[str, int] = {}
        self._now = 0
        self.loaded = False
        self.refused = False  # The store has refused this claim's token.
        # The store error that ends this run. It must not be recorded as the failure of a step.
        self.outage: Exception | None = None
        self.outage_uses_attempt = False

    def load(self) -> None:
        with self._loading:
            if not self.loaded:
                self._read_steps()
                values = (name for name in self._steps if name.startswith("step:"))
                self._positions = {name: position for position, name in enumerate(values)}
                self.loaded = True

    def _read_steps(self) -> None:
        self._now, steps = self.ask(lambda: reading.steps(self._session, self._id))
        self._steps = {step.name: step for step in steps}

    def find(self, name: str) -> Step | None:
        if not self.loaded:
            self.load()
        return self._steps.get(name)

    def position(self, name: str) -> int:
        """Return where a step comes in the order that earlier runs stored theirs, or -1 if they did not."""
        return self._positions.get(name, -1)

    def release(self, name: str) -> None:
        """Free the memory of a step that this run cannot ask for again."""
        self._steps.pop(name, None)

    def save(self, name: str, value: bytes, inserts: Sequence[InsertParams] = ()) -> Step:
        def send() -> tuple[Verdict, Step | None]:
            return self._session.call(
                lambda store: store.save_step(self._id, self._token, name, value, inserts)
            )

        # If a step's value is lost, its function runs again. Using an attempt bounds the repeats.
        return self._accepted(*self.ask(send, uses_attempt=name.startswith("step:")))

    def atomic(self, name: str, work: Work) -> Step:
        budget = self._lease / 3
        try:
            reply = self._session.call(lambda store: store.atomic(self._id, self._token, name, work, budget))
        except (StoreUnavailable, ConfigError) as error:
            # The transaction may have committed, which only a later run can find out.
            raise self.fail(error, uses_attempt=True) from None
        return self._accepted(*reply)

    def ask(self, request: Callable[[], T], *, uses_attempt: bool = False) -> T:
        """Retry a store request for as long as a lease, since giving up ends the run."""
        deadline = time.monotonic() + self._lease
        while True:
            try:
                return request()
            except (StoreUnavailable, ConfigError) as error:
                if self._is_stopped() or time.monotonic() >= deadline:
                    raise self.fail(error, uses_attempt=uses_attempt) from None
            time.sleep(_RETRY_PAUSE)

    def fail(self, error: Exception, *, uses_attempt: bool) -> Exception:
        """Mark the run as ended by a store error, and return that error for the caller to raise."""
        self.outage = self.outage or error
        self.outage_uses_attempt |= uses_attempt
        return error

    def _accepted(self, verdict: Verdict, step: Step | None) -> Step:
        self.refused |= verdict is not Verdict.OK
        require(verdict, self._id)
        assert step is not None
        # The handler may ask for it again, if this call was cancelled or an enclosing step fails.
        self._steps[step.name] = step
        return step

    def _time_left(self, name: str, length: int) -> int:
        """Return the microseconds left of a wait. The first run to reach it fixed its start and length."""
        began = self.find(name)
        if began is None:
            began = self.save(name, b"%d" % length)
            self._now = began.at
        elif began.at + int(began.value) > self._now:
            self._read_steps()
        return began.at + int(began.value) - self._now

    def sleep(self, name: str, length: int) -> None:
        if (left := self._time_left(f"sleep:{name}", length)) > 0:
            raise Suspend(Status.QUEUED, f"sleep:{name}", left)

    def receive(self, name: str, timeout: int | None) -> bytes:
        """Return the signal's value, or empty bytes if the wait timed out. Raises `Suspend` until then."""
        if signal := self.find(SIGNAL + name):
            return signal.value
        left = None if timeout is None else self._time_left(f"wait:{name}", timeout)
        if left is None or left > 0:
            raise Suspend(Status.WAITING, SIGNAL + name, left)
        # The timeout is stored as an empty signal. Whichever is stored first holds for every later run.
        return self.save(SIGNAL + name, b"").value

    def gather(self, name: str, ids: list[str], failed_before: Collection[str]) -> list[Record]:
        """Return the tasks' records, or raise `Suspend` if one outside `failed_before` is unfinished."""
        pending = [task_id for task_id in dict.fromkeys(ids) if task_id not in failed_before]
        for start in range(0, len(pending), _WATCHED_PER_CALL):
            self._watch(pending[start : start + _WATCHED_PER_CALL])
        if any(
            status and not status.final
            for status in self.ask(lambda: reading.statuses(self._session, pending))
        ):
            raise Suspend(Status.WAITING, f"gather:{name}", None)
        records = []
        for task_id, record in zip(ids, self.ask(lambda: reading.outcomes(self._session, ids)), strict=True):
            if record is None:
                raise TaskNotFound(task_id)
            if not (record.status.final or task_id in failed_before):  # It was replayed meanwhile.
                raise Suspend(Status.WAITING, f"gather:{name}", None)
            records.append(record)
        return records

    def _watch(self, ids: list[str]) -> None:
        verdict, other_id = self.ask(
            lambda: self._session.call(lambda s: s.watch(self._id, self._token, ids))
        )
        if verdict is Verdict.PARENT_GONE:
            raise TaskNotFound(other_id or "")
        if verdict is Verdict.CYCLE:
            raise InvalidTask(
                f"gather: task {other_id} is this task or waits for it, so neither could end. That cycle may "
                "run through an order or debounce key that they share; if so, give that task another key"
            )
        require(verdict, self._id)


class DirectCallJournal(Journal):
    """The journal of a direct call, which has no task. It stores no step and never suspends."""

    def load(self) -> None:
        self.loaded = True

    def save(self, name: str, value: bytes, inserts: Sequence[InsertParams] = ()) -> Step:
        if outer := open_collector(self._session):
            outer.add(inserts)
        if outer or not inserts:
            return Step(name, value, 0)
        answers = zip(inserts, self._session.call(lambda store: store.enqueue(inserts)).records, strict=True)
        return Step(name, value, 0, {params.id: record.id for params, record in answers if record})

    def atomic(self, name: str, work: Any) -> Step:
        raise Unsupported("atomic: a direct call has no claim to commit under; enqueue the task")

    def sleep(self, name: str, length: int) -> None:
        return

    def receive(self, name: str, timeout: int | None) -> bytes:
        if timeout is None:
            raise InvalidState(f"receive: nothing can send {name!r} to a direct call; enqueue the task")
        return b""

    def gather(self, name: str, ids: list[str], failed_before: Collection[str]) -> list[Record]:
        return [results.wait(self._session, task_id, None) for task_id in ids]
