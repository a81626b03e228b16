"""The leases that a worker holds, and their renewal."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from dibs.client.clock import StoreClock
from dibs.client.session import StoreSession
from dibs.core.exchange import ClaimRequest, Exchange, Job, Renewal
from dibs.core.records import EXCHANGE_BYTES, EXCHANGE_ROWS, Verdict
from dibs.stores.batching import fitting
from dibs.worker.stops import Stop

log = logging.getLogger("dibs.worker")

# A renewal sends no payload, but SQLite reads the whole row while it holds the write lock.
_BYTES_PER_CALL = 16 * EXCHANGE_BYTES


class Leases:
    """A task's lease is renewed from its claim until its outcome is recorded.

    Renewals go in exchanges of their own, so they never wait for a payload or a result to be sent.
    The engine sends them between its other exchanges, and a standby thread does when the engine is late.
    """

    def __init__(self, session: StoreSession, length: float, clock: StoreClock) -> None:
        self._session = session
        self._length = length
        self._clock = clock
        self.interval = length / 4
        self._first_timeout = self._timeout = max(min(self.interval, session.settings.timeout), 0.25)
        self._retry_pause = min(self.interval / 4, 0.5)
        self._round_trip = 0.0  # of the last renewal or recovery, up to `interval`
        self._lock = threading.Lock()
        self._jobs: dict[str, Job] = {}  # by token
        self.undelivered: ClaimRequest | None = None  # a claim whose reply has not arrived
        self.refused: dict[str, Stop] = {}  # by token: why the code of that attempt must stop
        self.recovered: list[str] = []  # the ids of the tasks whose expired leases it has taken back
        # Instants on the monotonic clock. `_renewed_at` is when the last answered renewal was sent.
        self._renewed_at = self._sent_at = time.monotonic()
        self.renew_at = self._renewed_at + self.interval
        self.answered_at = 0.0
        self._added_late_at = -math.inf  # when tasks were last added that had to be renewed

    @property
    def kill_deadline(self) -> float:
        """When any code that still runs must be dead, since the store may be about to hand its task on."""
        return self._renewed_at + self._length - min(self._length / 20, 0.5)

    @property
    def stop_deadline(self) -> float:
        """When code is asked to stop, so that it can do so before it is killed."""
        return self.kill_deadline - min(self._length / 10, 1.5)

    @property
    def _late_at(self) -> float:
        return self._renewed_at + 1.25 * self.interval

    def add(self, jobs: Sequence[Job], asked_at: float) -> bool:
        """Take on the tasks of a claim. Returns False if leases must be renewed before any task may start."""
        with self._lock:
            for job in jobs:
                self._jobs[job.token] = job
            self.undelivered = None
            # A renewal sent since the claim moves the kill deadline, though it did not name these tasks.
            now = time.monotonic()
            if jobs and (self._sent_at > asked_at or now >= self._late_at):
                self._added_late_at = now
            # The first tasks of a bulk call start only with a later claim, so this outlasts their own.
            return self._added_late_at < self._renewed_at and now < self._late_at

    def remove(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                self._jobs.pop(job.token, None)
            if self.refused:
                self.refused = {token: why for token, why in self.refused.items() if token in self._jobs}

    def renew(self, recover: bool = False) -> bool:
        """Renew every lease, and return whether the store answered.

        With `recover`, also take back the leases that have expired. The renewals come first in that same
        exchange, so a worker never takes back its own.
        """
        with self._lock:
            sent_at = self._sent_at = time.monotonic()
            jobs = [job for token, job in self._jobs.items() if self.refused.get(token) is not Stop.LOST]
            undelivered = self.undelivered
        try:
            while jobs or undelivered or recover:
                count = fitting((len(job.payload) for job in jobs[:EXCHANGE_ROWS]), _BYTES_PER_CALL)
                batch, jobs = jobs[:count], jobs[count:]
                self._send(batch, undelivered, recover and not jobs)
                undelivered, recover = None, recover and bool(jobs)
        except Exception as error:
            if self._timeout == self._first_timeout:
                log.warning("leases could not be renewed, and will be tried again: %s", error)
            self._timeout = 2 * self._first_timeout
            self.renew_at = time.monotonic() + self._retry_pause
            return False
        with self._lock:
            self._renewed_at = max(self._renewed_at, sent_at)
            self._timeout, self.renew_at = self._first_timeout, self._renewed_at + self.interval
        return True

    def _send(self, jobs: list[Job], undelivered: ClaimRequest | None, recover: bool) -> None:
        renewals = [Renewal(job.id, job.token) for job in jobs]
        request = Exchange(renewals=renewals, undelivered=undelivered, recover=recover, linger=True)
        asked_at = time.monotonic()
        # Without the round trip, a connection that has slowed would look like a step of the store's clock.
        request.recover_until = self._clock.latest(asked_at + self._round_trip)
        reply = self._session.store.exchange(request, self._timeout)
        self.answered_at = time.monotonic()
        self.recovered += reply.recovered
        self._round_trip = min(self.answered_at - asked_at, self.interval)
        self._clock.observe(reply.now, asked_at, self.answered_at)
        # The task of a cancelled attempt keeps a lease for as long as its code runs.
        refused = {
            job.token: Stop.CANCELLED if verdict is Verdict.CANCELLED else Stop.LOST
            for job, (verdict, _) in zip(jobs, reply.renewed, strict=True)
            if verdict is not Verdict.OK
        }
        with self._lock:
            self.refused = self.refused | refused

    @contextlib.contextmanager
    def standby(self) -> Iterator[None]:
        """Inside this block, a thread renews the leases whenever nobody else has done so in time."""
        done = threading.Event()

        def renew_when_late() -> None:
            while not done.wait(max(self._late_at - time.monotonic(), self._retry_pause / 2)):
                if time.monotonic() >= self._late_at:
                    self.renew()

        thread = threading.Thread(target=renew_when_late, name="dibs-renewer", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(self._timeout)
