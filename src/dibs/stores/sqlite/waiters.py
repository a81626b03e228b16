"""Who gets the room that a limit has. This follows "Limits" in docs/internals/scheduling.md, rule by rule."""

from __future__ import annotations

import math
from copy import copy

from dibs.core import token_bucket
from dibs.core.records import ASKED_LATELY, BATCH_SIZE, EXCHANGE_BYTES, LimitState
from dibs.stores.sqlite import limits, turns
from dibs.stores.sqlite.groups import Group, Groups, Member
from dibs.stores.sqlite.limits import Limit
from dibs.stores.sqlite.subscriptions import Subscription
from dibs.stores.sqlite.tx import Tx

# Setting a task aside rewrites its row, so this much payload counts as passing over one more.
_BYTES_PER_PASS = EXCHANGE_BYTES // BATCH_SIZE


class Waiters:
    """The decisions that one claim makes at limits. They change only what is in memory."""

    def __init__(self, tx: Tx, groups: Groups, subscription: Subscription, skips_left: int) -> None:
        self._tx, self._now = tx, tx.now
        self._groups = groups
        self._subscription = subscription
        self.skips_left = skips_left  # how many more tasks and groups the claim may pass over
        # The tasks that were taken out of their groups without starting, by seq. Each maps to the key of the
        # limit whose backlog it is to join, or to None if it has expired.
        self.set_aside: dict[int, str | None] = {}
        self._to_review: dict[str, Limit] = {}
        self._touched: dict[str, Limit] = {}  # the limits whose wake times this claim has to set

    def mark_for_review(self, some_limits: list[Limit]) -> None:
        """Have these limits reviewed."""
        if new := [limit for limit in some_limits if limit.key not in self._touched]:
            self._groups.load_waiters(new)
        for limit in some_limits:
            self._touched[limit.key] = self._to_review[limit.key] = limit

    def review(self) -> None:
        """At each limit where something has changed, open the first waiter if there is room for it."""
        while self._to_review:
            _, limit = self._to_review.popitem()
            first = None if limit.has_no_slot() else self._first_waiter(limit)
            if first and first.closed and self._opens_at(limit, first) == self._now:
                self._groups.set_waiting(first, limit.key, closed=False)
                first.opened_as_first = True

    def admit(self, group: Group) -> bool:
        """Take what the group's head needs from all of its limits, or else move it out of the claim's way."""
        if self._has_expired(group.members[0]):
            self._set_head_aside(group, None)
            return False
        if not group.limit_keys:
            return True
        own_limits = [self._tx.limits[key] for key in group.limit_keys]
        if contested := [limit for limit in own_limits if limit.has_waiters or limit.has_backlog]:
            self.mark_for_review(contested)
        out_of_turn = []
        for limit in own_limits:
            if self._belongs_in_backlog(limit, group):
                self._set_head_aside(group, limit)
                return False
            if self._opens_at(limit, group) != self._now:
                self._refuse(group, limit)
                return False
        # Each limit has room for the group, so looking for their first waiters leaves it as it is.
        for limit in own_limits:
            first = self._first_waiter(limit) if limit.has_waiters else None
            if first and first is not group and _comes_before(limit, first, group):
                if first.wanted or self._opens_for_both_at(limit, first, group) != self._now:
                    self._refuse(group, limit)
                    return False
                out_of_turn.append(limit)
        for limit in own_limits:
            token_bucket.spend(limit.state, group.cost_at(limit), self._now)
            if limit not in out_of_turn:
                turns.count_starts(limit.cursors, group)
        return True

    def open_spare_room(self) -> bool:
        """Open closed waiters for the room that first waiters leave. Returns whether there were any."""
        opened = 0
        for limit in list(self._touched.values()):
            group = None if limit.has_no_slot() else self._first_waiter(limit)
            if group is None or not self._groups.waiters(limit.key).has_other_than(group):
                continue
            # These copies show how the limit would stand if each waiter that is opened were to start.
            state, cursors = copy(limit.state), dict(limit.cursors)
            while group and opened < BATCH_SIZE and _spend_if_room(state, group.cost_at(limit), self._now):
                if group.closed:
                    self._groups.set_waiting(group, limit.key, closed=False)
                    opened += 1
                turns.count_starts(cursors, group)
                group = turns.next_group(self._groups.closed_waiters(limit.key), cursors)
        self.skips_left -= opened
        return opened > 0

    def set_wake_times(self) -> None:
        """End the claim's reviews by saying when each limit needs its next."""
        self._to_review.update(self._touched)
        while self._to_review:
            _, limit = self._to_review.popitem()
            # The completion that frees a slot wakes the limit.
            limit.review_at = None if limit.has_no_slot() else self._next_review(limit)

    def _next_review(self, limit: Limit) -> int | None:
        first, now = self._first_waiter(limit), self._now
        if first is None:
            return token_bucket.opens_at(limit.state, math.inf, now) if limit.has_backlog else None
        opens_at = self._opens_at(limit, first)
        # The claim may have given up before it found the true first waiter, or before it could open it.
        if self.skips_left <= 0 or (first.closed and opens_at == now):
            return now
        times = [opens_at] if opens_at and opens_at > now else []
        has_others = self._groups.waiters(limit.key).has_other_than(first)
        if has_others or limit.has_backlog:
            times.append(now + ASKED_LATELY)
        if has_others and opens_at == now:
            cursors = dict(limit.cursors)
            turns.count_starts(cursors, first)
            second = turns.next_group(self._groups.closed_waiters(limit.key), cursors)
            if second and (both_at := self._opens_for_both_at(limit, first, second)):
                times.append(both_at)
        return min(times, default=None)

    def _first_waiter(self, limit: Limit) -> Group | None:
        """The waiter whose turn it is, after dropping those that should block nobody."""
        waiters = self._groups.waiters(limit.key)
        while (group := turns.next_group(waiters, limit.cursors)) and self.skips_left > 0:
            if group.paused or not self._subscription.anyone_asks_for(group.queue, group.name):
                self.skips_left -= 1
                self._groups.set_waiting(group, None, closed=False)
            elif self._has_expired(group.members[0]):
                self._set_head_aside(group, None)
            elif self._belongs_in_backlog(limit, group):
                self._set_head_aside(group, limit)
            elif len(group.limit_keys) > 1 and (slower := self._slower_limit(limit, group)):
                self._refuse(group, slower)
            else:
                break
        return group

    def _slower_limit(self, limit: Limit, group: Group) -> Limit | None:
        """Another of the group's limits that has room for it later than this one."""
        opens_at = self._opens_at(limit, group) or math.inf
        others = (self._tx.limits[key] for key in group.limit_keys if key != limit.key)
        return next((one for one in others if (self._opens_at(one, group) or math.inf) > opens_at), None)

    def _belongs_in_backlog(self, limit: Limit, group: Group) -> bool:
        rule = limit.state.rule
        if not rule.rate or group.cost_at(limit) <= rule.burst:
            return False
        has_other_waiter = limit.has_waiters and self._groups.waiters(limit.key).has_other_than(group)
        return has_other_waiter or self._opens_at(limit, group) != self._now

    def _refuse(self, group: Group, limit: Limit) -> None:
        self.skips_left -= 1
        self._review_after_change_of(group, limit)
        self._groups.set_waiting(group, limit.key, closed=True)
        limit.has_waiters = True

    def _set_head_aside(self, group: Group, backlog: Limit | None) -> None:
        self._review_after_change_of(group, backlog)
        [head] = self._groups.pop(group)
        self.skips_left -= 1 + head.size // _BYTES_PER_PASS
        self.set_aside[head.seq] = backlog.key if backlog else None
        if backlog:
            backlog.has_backlog = True

    def _review_after_change_of(self, group: Group, joined: Limit | None) -> None:
        if joined:
            self.mark_for_review([joined])
        if group.waits_at is not None:
            self.mark_for_review([limits.get(self._tx, group.waits_at)])

    def _has_expired(self, member: Member) -> bool:
        return member.expires_at is not None and member.expires_at <= self._now

    def _opens_at(self, limit: Limit, group: Group) -> int | None:
        return token_bucket.opens_at(limit.state, group.cost_at(limit), self._now)

    def _opens_for_both_at(self, limit: Limit, first: Group, second: Group) -> int | None:
        """When the limit will have room for both heads. None if time alone will never bring that."""
        state, rule = copy(limit.state), limit.state.rule
        token_bucket.spend(state, first.cost_at(limit), self._now)
        opens_at = token_bucket.opens_at(state, second.cost_at(limit), self._now)
        too_costly = rule.rate and first.cost_at(limit) + second.cost_at(limit) > rule.burst
        return None if too_costly and opens_at != self._now else opens_at


def _comes_before(limit: Limit, one: Group, other: Group) -> bool:
    return turns.sort_key(limit.cursors, one) < turns.sort_key(limit.cursors, other)


def _spend_if_room(state: LimitState, cost: float, now: int) -> bool:
    has_room = token_bucket.opens_at(state, cost, now) == now
    if has_room:
        token_bucket.spend(state, cost, now)
    return has_room
