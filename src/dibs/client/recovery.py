"""How a client's claims recover expired leases without being fooled by a step of the store's clock."""

from __future__ import annotations

import math
import time

from dibs.client import clock
from dibs.client.link import Link
from dibs.records import SECOND, Demand, Exchange, Reply
from dibs.stores.contract import Store

_FRESH = 0.1  # For this many seconds, a reply's word that no lease has expired is taken as still true.
_PAUSE = 0.05


class Recovery:
    """Recovers only after a reply has shown both an expired lease and a clock that has not stepped."""

    def __init__(self) -> None:
        self._clock = clock.StoreClock()
        self._look_at = -math.inf  # when the last reply is too old to go by
        self._checked = False

    def before_claim(self, link: Link, lease: int) -> None:
        """Recover first, so that a task whose lease has expired keeps its turn."""
        if link.settings.clock or time.monotonic() < self._look_at:
            return
        while self.exchange(link, None, lease).overdue and time.monotonic() < self._clock.doubted_until():
            time.sleep(_PAUSE)
        if self._clock.stepped_back or not self._checked:
            link.call(lambda _: clock.repair(link, self._clock.stepped_back))
            self._clock.stepped_back, self._checked = False, True

    def exchange(self, link: Link, demand: Demand | None, lease: int) -> Reply:
        """Do upkeep and claim. The reply is `overdue` if another claim may find more."""
        # A test's clock jumps on purpose, to make leases expire.
        request = Exchange(demand=demand, upkeep=True, recover=link.settings.clock is not None)
        reply = link.call(lambda store: self._send(store, request))
        now = time.monotonic()
        left = math.inf if reply.next_at is None else (reply.next_at - reply.now) / SECOND
        self._look_at = -math.inf if self._clock.stepped_back else now + min(left, _FRESH)
        trusted_from = max(self._clock.doubted_until(), self._clock.steady_from(lease / SECOND))
        if reply.overdue and not request.recover:
            if now >= trusted_from:
                link.call(lambda store: store.exchange(Exchange(recover=True)))
            elif demand:
                reply.next_at = None
        return reply

    def _send(self, store: Store, request: Exchange) -> Reply:
        asked_at = time.monotonic()
        try:
            reply = store.exchange(request)
        finally:
            if request.demand:
                request.demand.repeat = True
        self._clock.observe(reply.now, asked_at, time.monotonic(), reply.overdue)
        return reply
