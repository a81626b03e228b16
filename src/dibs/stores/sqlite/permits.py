"""Permits: the slots and tokens that a running task takes from limits for one of its steps."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.core import token_bucket
from dibs.core.records import Permit, Record
from dibs.core.writes import Write, Written
from dibs.stores.sqlite import limits
from dibs.stores.sqlite.indexes import permit_keys
from dibs.stores.sqlite.limits import Limit
from dibs.stores.sqlite.tx import Tx


def apply(tx: Tx, accepted: list[tuple[Write, int, Written]]) -> None:
    """Do each write's corrections, releases and requests, and put the results in its answer."""
    tx.tasks_by_seq([seq for one, seq, _ in accepted if one.release or one.acquire])
    limits.load(tx, [key for one, _, _ in accepted for key in permit_keys(one.acquire)])
    for one, _, answer in accepted:
        for key, amount in one.corrections:
            _correct(tx, limits.get(tx, key), amount)
        if one.release:
            _release(tx, tx.task(one.task_id), one.release)
        answer.permits = [_acquire(tx, tx.task(one.task_id), permit) for permit in one.acquire]


def give_up(tx: Tx, keys: list[str]) -> None:
    """Give up the permits that have these limits."""
    limits.remove_users(tx, keys)
    limits.free_slots(tx, keys)


def _correct(tx: Tx, limit: Limit, amount: float) -> None:
    state = limit.state
    if state.rule.rate:
        state.tokens = min(state.rule.burst, token_bucket.level(state, tx.now) - amount)
        state.at = max(state.at, tx.now)
        limit.wake(tx.now)
        limits.forget_if_idle(tx, limit)


def _release(tx: Tx, task: Record, steps: Sequence[str]) -> None:
    if released := [permit for permit in task.permits if permit.step in steps]:
        task.permits = tuple(permit for permit in task.permits if permit.step not in steps)
        tx.save(task)
        give_up(tx, permit_keys(released))


def _acquire(tx: Tx, task: Record, permit: Permit) -> int | None:
    """Returns 0 if the task holds the permit, or else when there may be room, if that is known."""
    if any(held.step == permit.step for held in task.permits):
        return 0
    limits.add_user(tx, permit.limits, define=True)
    keys = permit_keys([permit])
    needed = limits.load(tx, keys)
    times = [_opens_at(tx, limit, task, permit) for limit in needed]
    if any(at != tx.now for at in times):
        limits.remove_users(tx, keys)
        return None if None in times else max(filter(None, times))
    for limit in needed:
        token_bucket.spend(limit.state, permit.cost, tx.now)
    task.permits += (permit,)
    tx.save(task)
    return 0


def _opens_at(tx: Tx, limit: Limit, task: Record, permit: Permit) -> int | None:
    if limit.has_waiters and tx.all("has_waiter_up_to", limit.key, -task.priority):
        return None
    return token_bucket.opens_at(limit.state, permit.cost, tx.now)
