"""Outcomes that wait to be recorded in the store."""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from dibs.core.exchange import Job, Outcome
from dibs.core.records import EXCHANGE_ROWS
from dibs.stores.batching import fitting
from dibs.stores.contract import ROW_OVERHEAD


class Batch(Struct):
    jobs: list[Job] = []
    outcomes: list[Outcome] = []  # one for each job
    is_substitute: bool = False  # a dead letter that stands in for an outcome that the store refused


class Unrecorded:
    """Hands outcomes out in bounded batches, oldest first.

    A batch that fails is halved until a single outcome fails. That one is set aside and retried by itself,
    so an outcome that the store always refuses holds up no other.
    """

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._outcomes: list[Outcome] = []
        self.set_aside: deque[Batch] = deque()
        self._max_rows = EXCHANGE_ROWS

    def __len__(self) -> int:
        return len(self.jobs) + len(self.set_aside)

    def add(self, jobs: list[Job], outcomes: list[Outcome]) -> None:
        self.jobs += jobs
        self._outcomes += outcomes

    def next_batch(self, max_bytes: int) -> Batch:
        """The outcomes to send next. They stay here until `remove` is called."""
        jobs, outcomes = self.jobs[: self._max_rows], self._outcomes[: self._max_rows]
        # The payload counts too, because SQLite writes it again when it stores the outcome. So do the edges
        # and steps that the store deletes with it.
        sizes = [
            len(job.payload)
            + len(ended.data or ended.payload or b"")
            + ROW_OVERHEAD * (len(job.after) + ended.gathered + len(ended.forget))
            for job, ended in zip(jobs, outcomes, strict=True)
        ]
        count = len(sizes) if sum(sizes) < max_bytes else fitting(sizes, max_bytes)
        return Batch(jobs[:count], outcomes[:count])

    def remove(self, batch: Batch) -> None:
        del self.jobs[: len(batch.jobs)], self._outcomes[: len(batch.jobs)]
        self._max_rows = min(2 * self._max_rows, EXCHANGE_ROWS)

    def failed(self, batch: Batch, alone: bool) -> None:
        """`alone` says that the exchange carried nothing but this batch."""
        if alone and len(batch.jobs) == 1:
            self.remove(batch)
            self.set_aside.append(batch)
        else:
            self._max_rows = max(len(batch.jobs) // 2, 1)
