"""One run's stored steps, and the waits that are built on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dibs.app.control import Suspend
from dibs.client.batch import open_batch
from dibs.client.claims import require
from dibs.client.link import Link
from dibs.client.reading import fetch
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, Unsupported
from dibs.records import SIGNAL, Draft, Record, Status, Step, Verdict
from dibs.stores.contract import Work


class Journal:
    def __init__(self, link: Link, task_id: str, token: str, lease: float) -> None:
        self._link = link
        self._id = task_id
        self._token = token
        self._lease = lease
        self._steps: dict[str, Step] | None = None
        self._now = 0
        self.refused = False  # the store has refused this claim's token

    def find(self, name: str) -> Step | None:
        return (self._load() if self._steps is None else self._steps).get(name)

    def _load(self) -> dict[str, Step]:
        self._now, steps = self._link.call(lambda store: store.steps(self._id))
        self._steps = {step.name: step for step in steps}
        return self._steps

    def save(self, name: str, value: bytes, drafts: Sequence[Draft] = ()) -> Step:
        return self._kept(*self._link.call(lambda s: s.save_step(self._id, self._token, name, value, drafts)))

    def atomic(self, name: str, work: Work) -> Step:
        budget = self._lease / 3
        return self._kept(*self._link.call(lambda s: s.atomic(self._id, self._token, name, work, budget)))

    def _kept(self, verdict: Verdict, step: Step | None) -> Step:
        self.refused |= verdict is not Verdict.OK
        require(verdict, self._id)
        assert step is not None
        return step

    def _left(self, name: str, length: int) -> int:
        """How much is left of a wait, whose start and length are those of the run that first reached it."""
        began = self.find(name)
        if began is None:
            began = self.save(name, b"%d" % length)
            self._now = began.at
        elif began.at + int(began.value) > self._now:
            self._load()
        return began.at + int(began.value) - self._now

    def sleep(self, name: str, length: int) -> None:
        if (left := self._left(f"sleep:{name}", length)) > 0:
            raise Suspend(Status.QUEUED, f"sleep:{name}", left)

    def receive(self, name: str, timeout: int | None) -> bytes:
        """The signal's value; empty if the wait timed out."""
        if signal := self.find(SIGNAL + name):
            return signal.value
        left = None if timeout is None else self._left(f"wait:{name}", timeout)
        if left is None or left > 0:
            raise Suspend(Status.WAITING, SIGNAL + name, left)
        # The timeout takes the signal's place, so one of the two wins, for this run and every later one.
        return self.save(SIGNAL + name, b"").value

    def gather(self, name: str, ids: list[str]) -> list[Record]:
        distinct = list(dict.fromkeys(ids))
        for start in range(0, len(distinct), 1_000):
            self._watch(distinct[start : start + 1_000])
        if any(record and not record.status.final for record in fetch(self._link, distinct, slim=True)):
            raise Suspend(Status.WAITING, f"gather:{name}", None)
        records = []
        for task_id, record in zip(ids, fetch(self._link, ids), strict=True):
            if record is None:
                raise TaskNotFound(task_id)
            if not record.status.final:  # replayed since the first look
                raise Suspend(Status.WAITING, f"gather:{name}", None)
            records.append(record)
        return records

    def _watch(self, ids: list[str]) -> None:
        verdict, culprit = self._link.call(lambda store: store.watch(self._id, self._token, ids))
        if verdict is Verdict.PARENT_GONE:
            raise TaskNotFound(culprit or "")
        if verdict is Verdict.CYCLE:
            raise InvalidTask(f"gather: task {culprit} is this task or waits for it, so neither could end")
        require(verdict, self._id)


class Scratch(Journal):
    """The journal of a plain call: nothing is kept, and nothing can be suspended."""

    def find(self, name: str) -> Step | None:
        return None

    def save(self, name: str, value: bytes, drafts: Sequence[Draft] = ()) -> Step:
        if outer := open_batch(self._link):
            outer.add_all(drafts)
        if outer or not drafts:
            return Step(name, value, 0)
        answers = zip(drafts, self._link.call(lambda store: store.enqueue(drafts)).records, strict=True)
        return Step(name, value, 0, {draft.id: record.id for draft, record in answers if record})

    def atomic(self, name: str, work: Any) -> Step:
        raise Unsupported("atomic: a plain call has no claim to commit under; enqueue the task")

    def sleep(self, name: str, length: int) -> None:
        return

    def receive(self, name: str, timeout: int | None) -> bytes:
        if timeout is None:
            raise InvalidState(f"receive: nothing can send {name!r} to a plain call; enqueue the task")
        return b""

    def gather(self, name: str, ids: list[str]) -> list[Record]:
        from dibs.client.results import wait

        return [wait(self._link, task_id, None) for task_id in ids]
