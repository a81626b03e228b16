"""When a worker makes its next exchange, and how much goes into it.

These are pure rules: every instant is passed in, on the monotonic clock, and nothing here calls a store.
"""

from __future__ import annotations

import math
import random
from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct

from dibs.core.exchange import ClaimRequest, Reply
from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, EXCHANGE_ROWS, SECOND

POLL = 1.0  # Seconds between polls. Notifications can be lost, so the worker also polls.
FAST_POLL = 0.1  # The same, when there are no notifications or no free slot to answer one with.
_MAINTENANCE_GAP = 0.05  # For this long after maintenance, a worker with a backlog leaves it out.
_RECOVERY_GAP = 0.25  # The least time between the recoveries of a worker that is running tasks.
_OVERDUE_POLL = 0.02  # The longest wait while the store has overdue work.
_FIRST_CLAIM_SIZE = 16
_SMALLEST_HALF = 128  # Below this claim size, a second exchange costs more than the overlap saves.
_LONGEST_GATHERING = 0.004
_BUSY_SHARE = 1 / 3  # Outcomes are gathered only while exchanges take more of the time than this.
_SKIPPED_GATHERINGS = 8  # after one that gathered nothing
_ENOUGH_OUTCOMES = 32  # With this many, an exchange's fixed cost no longer matters much.
_FIRST_BACKOFF = 0.002  # after an empty claim; it doubles with each further one
_BACKOFF_PER_PEER = 0.015  # So workers that are alike make about 100 empty claims a second between them.
_FEWEST_BYTES = 16 << 10
_LONGEST_TIMEOUT = 600.0


class Part(StrEnum):
    """The things that an exchange can do. They travel together until one of them keeps failing."""

    OUTCOMES = "outcomes"
    SET_ASIDE = "set aside"  # one outcome that has failed by itself before
    CLAIM = "claim"
    MAINTENANCE = "maintenance"


class Pending(Struct):
    """What the worker has to send."""

    outcomes: bool = False
    set_aside: bool = False
    room: int = 0  # for new tasks
    resend: bool = False  # a claim went unanswered


class _Tries(Struct):
    timeout: float
    failures: int = 0  # in a row
    last_at: float = 0.0
    retry_at: float = 0.0


class Pacing:
    """The engine asks `next_parts` what to send, and reports back with `answered` or `failed`."""

    def __init__(self, slots: int, renewal_interval: float, timeout: float) -> None:
        self._interval = renewal_interval
        self._first_timeout = timeout
        self._tries = {part: _Tries(timeout) for part in Part}
        # With many slots, half are filled at a time, so that the store and the handlers work side by side.
        self._largest_claim = min(max(slots // 2, _SMALLEST_HALF), EXCHANGE_ROWS)
        self.claim_size = _FIRST_CLAIM_SIZE
        self.max_bytes = EXCHANGE_BYTES // 4  # It grows once the connection has proved quick.
        self.claim_again = True  # Another claim may find tasks without any notification.
        self.claim_filled = False
        self.notified = True  # A notification has come since the last exchange with maintenance.
        self.skipped_maintenance = False
        self.answered_at: float | None = None
        self.due_at = 0.0  # when the store next has a timer or a lease that ends
        self.maintain_at = 0.0  # From then on, any exchange includes maintenance.
        self.recover_after = 0.0  # Until then, the worker takes back no expired lease.
        self.peers = 0  # the other workers that have room for the same tasks
        self.empty_claims = 0  # in a row, of those that were made sooner than a poll
        self._backoff_until = 0.0  # Until then, no notification or timer starts an exchange.
        # These are moving averages: of an exchange's time, and of that from one answer to the next.
        self._usual_time = self._usual_period = 0.0
        self._gatherings_to_skip = 0

    def failures(self, parts: Collection[Part] = tuple(Part)) -> int:
        """The longest run of failures that any of these parts is in."""
        return max(self._tries[part].failures for part in parts)

    def timeout(self, parts: Collection[Part]) -> float:
        return max(self._tries[part].timeout for part in parts)

    def is_isolated(self, part: Part) -> bool:
        """Whether the part goes by itself, so that it cannot take the others down with it."""
        return part is Part.SET_ASIDE or self._tries[part].failures >= 2

    def gathering_time(self) -> float:
        """The longest that outcomes should now wait for others. Tell `gathered` what came of it.

        Tasks that start together often end together. With no wait, the first to end gets an exchange to
        itself, and the others need a second. That frees each slot soonest while exchanges are quick or few.
        Once they take much of the time, fewer and larger ones are quicker, and they spare the store.
        """
        if self._usual_time < _BUSY_SHARE * self._usual_period:
            return 0.0
        if self._gatherings_to_skip:
            self._gatherings_to_skip -= 1
            return 0.0
        return min(self._usual_time, _LONGEST_GATHERING)

    def wants_more(self, ended: int, running: int) -> bool:
        """Whether more outcomes could come and would be worth waiting for, with no new task kept waiting."""
        return bool(running) and ended < _ENOUGH_OUTCOMES and (self.claim_filled or not self.notified)

    def gathered(self, outcomes: int) -> None:
        """Note how many outcomes the wait added. After a wait that added none, the next few are skipped."""
        self._gatherings_to_skip = 0 if outcomes else _SKIPPED_GATHERINGS

    def next_parts(self, pending: Pending, listening: bool, now: float) -> tuple[list[Part], float]:
        """The parts of the exchange to make now; or none, and when to ask again."""
        times = self._times(pending, listening)
        due = [part for part, at in times.items() if at <= now]
        if not due:
            return [], min(times.values())
        if any(map(self.is_isolated, due)):
            longest_waiting = min(due, key=lambda part: self._tries[part].last_at)
            if self.is_isolated(longest_waiting):
                return [longest_waiting], now
        # An exchange is being made anyway, so a claim and maintenance come along if they can be of use.
        run_maintenance = self.notified or now >= self.maintain_at
        for part, wanted in ((Part.CLAIM, Part.CLAIM in times), (Part.MAINTENANCE, run_maintenance)):
            if wanted and part not in due and not self._tries[part].failures:
                due.append(part)
        return [part for part in due if not self.is_isolated(part)], now

    def _times(self, pending: Pending, listening: bool) -> dict[Part, float]:
        """When each part that has something to do calls for an exchange."""
        poll_at = (self.answered_at or 0.0) + (POLL if listening and not self.notified else FAST_POLL)
        # Maintenance that was left out gets an exchange of its own only if no other comes to carry it.
        owed_at = self.maintain_at + _MAINTENANCE_GAP if self.skipped_maintenance else math.inf
        times = {Part.MAINTENANCE: max(min(poll_at, self.due_at, owed_at), self._backoff_until)}
        if pending.outcomes:
            times[Part.OUTCOMES] = 0.0
        if pending.set_aside:
            times[Part.SET_ASIDE] = 0.0
        if pending.resend:
            times[Part.CLAIM] = 0.0
        # A worker that cannot record the work it has done takes no more.
        elif pending.room and not (pending.outcomes and self._tries[Part.OUTCOMES].failures):
            # Only maintenance clears a notification, so while that fails the claims go by the poll.
            notified = self.notified and not self._tries[Part.MAINTENANCE].failures
            woken_at = max(0.0 if notified else poll_at, self._backoff_until)
            times[Part.CLAIM] = 0.0 if self.claim_again else woken_at
        for part in times:
            if self._tries[part].failures:
                times[part] = self._tries[part].retry_at
        return times

    def failed(self, parts: Collection[Part], asked_at: float, now: float, store_is_up: bool) -> None:
        """`store_is_up` says that the store answered a renewal while this exchange waited."""
        timeout = self.timeout(parts)
        if now - asked_at >= 0.9 * timeout:
            # The exchange may be too large for the connection. One value cannot be split, so wait longer.
            self.max_bytes = max(self.max_bytes // 4, _FEWEST_BYTES)
            timeout = min(
                2 * timeout, _LONGEST_TIMEOUT if store_is_up else max(4 * self._first_timeout, timeout)
            )
        pause = min(0.01 * 2 ** min(self.failures(parts), 10), self._interval / 2, 1.0)
        retry_at = now + pause * random.uniform(0.5, 1)
        for part in parts:
            self._tries[part] = _Tries(timeout, self._tries[part].failures + 1, now, retry_at)
        if Part.CLAIM in parts:
            self.claim_size = 1
        self.claim_filled = False

    def answered(
        self,
        parts: Collection[Part],
        claim_request: ClaimRequest | None,
        reply: Reply,
        asked_at: float,
        now: float,
    ) -> None:
        took, maintained = now - asked_at, Part.MAINTENANCE in parts
        if took > self._interval or (maintained and self._tries[Part.MAINTENANCE].failures):
            self.defer_recovery(now)
        quick = min(self._interval, self._first_timeout) / 2
        if took > quick:
            self.max_bytes = max(self.max_bytes // 2, _FEWEST_BYTES)
        elif took < quick / 2:
            self.max_bytes = min(self.max_bytes * 2, EXCHANGE_BYTES)
        # A resend or a claim for no task asks for nothing new, so an empty answer proves nothing.
        asked_for_new = bool(claim_request and claim_request.tokens and not claim_request.repeat)
        claiming_works = asked_for_new or bool(reply.jobs)
        for part in parts:
            failures = self._tries[part].failures if part is Part.CLAIM and not claiming_works else 0
            self._tries[part] = _Tries(max(self._first_timeout, 2 * took), failures, now)
        self._usual_time += (took - self._usual_time) / 8
        self._usual_period += (now - (self.answered_at or asked_at) - self._usual_period) / 8
        self._back_off(Part.OUTCOMES not in parts and asked_for_new, reply, asked_at, now)
        self.answered_at = now
        self.claim_filled = bool(claim_request and reply.jobs and claim_request.filled_by(reply.jobs))
        if claiming_works:
            wanted = max(_FIRST_CLAIM_SIZE, 4 * len(reply.jobs), self.claim_size // 2)
            self.claim_size = min(wanted, self._largest_claim)
        if maintained and reply.overdue:
            # Maintenance deletes one batch of old tasks, so with larger claims it would never catch up.
            self.claim_size = min(self.claim_size, BATCH_SIZE)
        # Maintenance may make tasks ready, but if it is failing then another claim would not include it.
        maintenance_owed = not (maintained or self._tries[Part.MAINTENANCE].failures)
        self.claim_again = self.claim_filled or reply.more or maintenance_owed or not asked_for_new
        self._schedule_maintenance(maintained, reply, now)

    def _back_off(self, only_to_claim: bool, reply: Reply, asked_at: float, now: float) -> None:
        """A notification or a timer wakes every worker, so one that keeps finding nothing answers later.

        `only_to_claim` says that the exchange asked for tasks and had no outcomes to record.
        """
        was_poll = self.answered_at is None or asked_at >= self.answered_at + POLL
        if reply.jobs or reply.more or reply.overdue or was_poll:
            self.empty_claims, self._backoff_until = 0, 0.0
        elif only_to_claim:
            longest = min(self.peers * _BACKOFF_PER_PEER, POLL)
            pause = min(_FIRST_BACKOFF * 2 ** min(self.empty_claims, 10), longest)
            self._backoff_until = now + pause * random.uniform(0.5, 1)
            self.empty_claims += 1

    def defer_recovery(self, now: float) -> None:
        """The store was away or slow. Other workers were shut out too, and have leases to renew."""
        self.recover_after = max(self.recover_after, now + self._interval)

    def recovered(self, now: float, busy: bool) -> None:
        self.due_at = 0.0
        if busy:  # Recovery renews every lease, which is too costly to do without a pause.
            self.recover_after = max(self.recover_after, now + _RECOVERY_GAP)

    def _schedule_maintenance(self, maintained: bool, reply: Reply, now: float) -> None:
        self.skipped_maintenance = not maintained
        overdue = maintained and reply.overdue
        if overdue or not self.claim_filled:
            self.maintain_at = 0.0
        elif maintained:
            self.maintain_at = now + _MAINTENANCE_GAP
        if reply.more:
            self.due_at = now
        elif overdue:  # It may be an expired lease that must not be recovered yet.
            self.due_at = now + min(max(self.recover_after - now, 0), _OVERDUE_POLL)
        elif maintained:
            self.due_at = math.inf if reply.next_at is None else now + (reply.next_at - reply.now) / SECOND
