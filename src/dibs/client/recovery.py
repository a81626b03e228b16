"""How a client's claims recover expired leases without being fooled by a step of the store's clock."""

from __future__ import annotations

import time

from dibs.client import clock
from dibs.client.link import Link
from dibs.records import SECOND, Demand, Exchange, Reply
from dibs.stores.contract import Store

_PAUSE = 0.05


class Recovery:
    """What one client knows of its store's clock, kept from claim to claim."""

    def __init__(self) -> None:
        self._clock = clock.StoreClock()

    def follow_up(self, link: Link, reply: Reply, lease: int) -> bool:
        """Do what a claim's reply shows to be left undone. Returns whether another claim may find more."""
        if self._clock.stepped_back:
            link.call(lambda _: clock.repair(link, stepped_back=True))
            self._clock.stepped_back = False
            return True
        if not reply.overdue or time.monotonic() < self._clock.steady_from(lease / SECOND):
            return False
        # A first look cannot tell an expired lease from a step. Live workers renew while this waits.
        while time.monotonic() < self._clock.doubted_until() and self.exchange(link, None, lease).overdue:
            time.sleep(_PAUSE)
        self.exchange(link, None, lease)
        return True

    def exchange(self, link: Link, demand: Demand | None, lease: int) -> Reply:
        """Recover if the clock can be trusted, do upkeep, and claim."""
        # A test's clock jumps on purpose, to make leases expire.
        self._clock.watching = link.settings.clock is None

        def send(store: Store) -> Reply:
            asked_at = time.monotonic()
            recover = asked_at >= self._clock.trusted_from(lease / SECOND)
            until = self._clock.latest(asked_at)
            try:
                reply = store.exchange(
                    Exchange(demand=demand, upkeep=True, recover=recover, recover_until=until)
                )
            finally:
                if demand:
                    demand.repeat = True
            self._clock.observe(reply.now, asked_at, time.monotonic(), reply.overdue)
            return reply

        return link.call(send)
