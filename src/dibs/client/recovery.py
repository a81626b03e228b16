"""How a client's claims recover expired leases without being fooled by a step of the store's clock."""

from __future__ import annotations

import time

from dibs.client import clock
from dibs.client.session import StoreSession
from dibs.core.exchange import ClaimRequest, Exchange, Renewal, Reply
from dibs.core.model import Claim
from dibs.core.records import EXCHANGE_ROWS, SECOND
from dibs.stores.contract import Store

_PAUSE = 0.05


class Recovery:
    """What one client knows of its store's clock, kept from claim to claim."""

    def __init__(self) -> None:
        self._clock = clock.StoreClock()

    def follow_up(self, session: StoreSession, reply: Reply, lease: int, held: list[Claim]) -> bool:
        """Do the repair or recovery that a claim's reply calls for, and return whether to claim again."""
        if self._clock.stepped_back:
            session.call(lambda _: clock.repair(session, stepped_back=True))
            self._clock.stepped_back = False
            return True
        if not reply.overdue or time.monotonic() < self._clock.steady_from(lease / SECOND):
            return False
        # A client's first reply cannot tell an expired lease from a step of the clock, so it waits for live
        # workers to renew. It renews the caller's own claims too, or the wait might outlast them.
        renewals = [Renewal(claim.task.id, claim.token) for claim in held[-EXCHANGE_ROWS:]]
        request = Exchange(renewals=renewals, maintenance=True)
        while time.monotonic() < self._clock.doubted_until() and self._send(session, request, lease).overdue:
            time.sleep(_PAUSE)
        self._send(session, request, lease)
        return True

    def exchange(self, session: StoreSession, claim_request: ClaimRequest) -> Reply:
        """Run maintenance and claim, recovering expired leases first if the clock can be trusted."""
        return self._send(
            session, Exchange(claim_request=claim_request, maintenance=True), claim_request.lease
        )

    def _send(self, session: StoreSession, request: Exchange, lease: int) -> Reply:
        # A test's clock jumps on purpose, to make leases expire.
        self._clock.watching = session.settings.clock is None

        def send(store: Store) -> Reply:
            asked_at = time.monotonic()
            request.recover = asked_at >= self._clock.trusted_from(lease / SECOND)
            request.recover_until = self._clock.latest(asked_at)
            try:
                reply = store.exchange(request)
            finally:
                if request.claim_request:
                    request.claim_request.repeat = True
            self._clock.observe(reply.now, asked_at, time.monotonic(), reply.overdue)
            return reply

        return session.call(send)
