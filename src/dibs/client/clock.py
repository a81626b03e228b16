"""Detecting that the store's clock has stepped (jumped), and repairing what a step back leaves behind."""

from __future__ import annotations

import math
import threading

import msgspec

from dibs.client import key_values, registry
from dibs.client.session import StoreSession
from dibs.core import codec
from dibs.core.exchange import Exchange, Renewal
from dibs.core.model import WorkerInfo
from dibs.core.queries import Query
from dibs.core.records import BATCH_SIZE, SECOND, Status

_SMALLEST_STEP = 0.25  # A smaller change, in seconds, is taken for noise.
# A live worker hears from the store every second, and renews as soon as it sees a step.
_TIME_TO_NOTICE = 2.0
_ANNOUNCEMENT_TTL = 30 * SECOND


class StoreClock:
    """Compares the store's time with this process's monotonic clock, which never steps.

    A step forward makes healthy leases look expired, so whoever sees one leaves them alone for a while.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.watching = True
        self._last: int | None = None
        # The store's time less the monotonic time lies between these, in seconds.
        self._low, self._high = -math.inf, math.inf
        self._stepped_at = self._doubted_at = -math.inf
        self._step = 0.0
        self.stepped_back = False  # The caller clears this once it has called `repair`.

    def observe(self, store_now: int, asked_at: float, answered_at: float, overdue: bool = False) -> bool:
        """Note the time in a reply, and return whether it has stepped forward since the last."""
        if not self.watching:
            return False
        low, high = store_now / SECOND - answered_at, store_now / SECOND - asked_at
        with self._lock:
            ahead, behind = low - self._high, self._low - high
            if self._last is None:
                # This first reply has nothing to be compared with, so a lease in it may look expired only
                # because the clock has just stepped.
                self._doubted_at = answered_at if overdue else -math.inf
            elif ahead > _SMALLEST_STEP:
                self._stepped_at, self._step = answered_at, high - self._low
            elif behind > _SMALLEST_STEP:
                self.stepped_back |= store_now < self._last
            else:
                low, high = max(low, self._low), min(high, self._high)
            self._last, self._low, self._high = store_now, low, high
        return ahead > _SMALLEST_STEP

    def doubted_until(self) -> float:
        """Return until when live workers may renew the leases that the first reply showed as expired."""
        return self._doubted_at + _TIME_TO_NOTICE

    def steady_from(self, lease: float) -> float:
        """Return when holders of leases of this length will have had time to renew since the last step."""
        # A step ends no lease earlier than by its own size.
        return self._stepped_at + min(self._step, max(lease, _TIME_TO_NOTICE))

    def trusted_from(self, lease: float) -> float:
        """Return the monotonic time from which a lease that looks expired may be recovered."""
        if self.watching and self._last is None:
            return math.inf
        return max(self.doubted_until(), self.steady_from(lease))

    def latest(self, at: float) -> int | None:
        """Return the latest store time that a call sent `at` sees, unless it is slow or the clock steps."""
        return None if self._last is None else round((at + self._high + _SMALLEST_STEP) * SECOND)


def repair(session: StoreSession, stepped_back: bool) -> bool:
    """Move to the present the limits, announcements and workers' leases that are stamped in the future.

    A caller that has seen no step itself goes by the announcements. Returns whether there was a step.
    Every part is safe to repeat, so all callers may do this at once.
    """
    store = session.store
    now, entries = key_values.every(store, registry.WORKER)
    ahead = [entry for entry in entries if entry.at > now + _SMALLEST_STEP * SECOND]
    if not (stepped_back or ahead):
        return False
    after = ""
    while True:
        limit_states = store.limit_states(after, BATCH_SIZE)
        store.exchange(Exchange(rewind=[state.rule.key for state in limit_states if state.at > now]))
        if not limit_states:
            break
        after = limit_states[-1].rule.key
    _shorten_leases(session, {_worker_name(entry.value) for entry in ahead})
    # The announcements come last, because they show the next caller that an interrupted repair is unfinished.
    for entry in ahead:
        key_values.put(store, registry.WORKER, entry.name, entry.value, _ANNOUNCEMENT_TTL, entry.version)
    return True


def _shorten_leases(session: StoreSession, workers: set[str | None]) -> None:
    """Renew these workers' leases, so that they end one lease from now whether the worker lives or not.

    Other holders are left alone, because `Client.renew` may have promised them any length.
    """
    query = Query(Status.RUNNING, limit=BATCH_SIZE, slim=True)
    while workers and (page := session.store.find(query)):
        renewals = [Renewal(task.id, task.token) for task in page if task.token and task.worker in workers]
        session.store.exchange(Exchange(renewals=renewals))
        query.before = page[-1].seq


def _worker_name(announcement: bytes) -> str | None:
    try:
        return msgspec.json.decode(announcement, type=WorkerInfo).name
    except codec.UNREADABLE:
        return None
