"""Ending and renewing attempts, each under its token."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import msgspec
from msgspec import Struct

from dibs.core.exchange import Outcome, Renewal
from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    KEEP_COMPLETED,
    LOST,
    REFUNDED,
    RUN_BUCKETS,
    Kind,
    Record,
    Status,
    Verdict,
)
from dibs.stores.sqlite import edges, hooks, limits, lines, permits, transitions, waits, wire
from dibs.stores.sqlite.indexes import own_keys, permit_keys
from dibs.stores.sqlite.tx import Tx


class _Holdings(Struct, array_like=True, gc=False):
    """What a running task has to give up when it completes."""

    limits: str | None  # These two are the columns, as JSON.
    permits: str | None
    order: str | None
    order_position: int | None
    debounce: str | None
    debounce_position: int | None


class _Running(Struct, array_like=True, gc=False):
    outcome: int  # the index of the outcome that names this task
    token: str
    seq: int
    queue: str
    name: str
    started_at: int
    holdings: _Holdings | None


_lane_and_start = attrgetter("queue", "name", "started_at")
_read_running = msgspec.json.Decoder(list[_Running]).decode


def settle(tx: Tx, outcomes: Sequence[Outcome]) -> list[Verdict]:
    """Record the completions together, and then each other outcome in its turn."""
    completions = _find_completions(tx, outcomes) if outcomes else []
    if completions:
        _complete(tx, completions, outcomes)
    if len(completions) == len(outcomes):
        return [Verdict.OK] * len(outcomes)
    done = {task.outcome for task in completions}
    return [Verdict.OK if at in done else _settle(tx, outcome) for at, outcome in enumerate(outcomes)]


def renew(tx: Tx, renewal: Renewal, *, linger: bool) -> tuple[Verdict, int]:
    if expiry := tx.value("renew_if_held", tx.now, renewal.lease, renewal.id, renewal.token):
        tx.drop_cached_tasks()
        return Verdict.OK, expiry
    verdict = tx.check_token(renewal.id, renewal.token)
    if verdict is Verdict.CANCELLED and linger:
        expiry = tx.now + (renewal.lease or tx.one("cancelled_lease", renewal.id)[1])
        tx.run("renew_cancelled_lease", expiry, renewal.id)
    return tx.count_if_stale(renewal.id, verdict), expiry or 0


def recover(tx: Tx, task: Record) -> None:
    """End an attempt whose lease has run out."""
    spent = task.attempts >= (task.max_attempts or DEFAULT_MAX_ATTEMPTS)
    status = Status.DEAD_LETTER if spent else Status.RETRY_SCHEDULED
    tx.tally(task, "recovered")
    _apply(tx, task, Outcome(task.id, "", Kind.LOST, status, LOST))


def _find_completions(tx: Tx, outcomes: Sequence[Outcome]) -> list[_Running]:
    """The running tasks whose first outcome with the right token is a completion."""
    running = _read_running(tx.value("running_tasks", wire.as_json([outcome.id for outcome in outcomes])))
    completed = Kind.COMPLETED  # Looking up a member of an enum is slow.
    first = {task.seq: task for task in reversed(running) if outcomes[task.outcome].token == task.token}
    return [task for task in reversed(first.values()) if outcomes[task.outcome].kind is completed]


def _complete(tx: Tx, tasks: list[_Running], outcomes: Sequence[Outcome]) -> None:
    results = [(task.seq, wire.blob_or_null(outcomes[task.outcome].data)) for task in tasks]
    changed = tx.with_rows("complete_tasks", results, tx.now, tx.now, KEEP_COMPLETED)
    tx.check_changed("complete_tasks", chosen=len(tasks), changed=changed)
    tx.drop_cached_tasks()
    tx.notify_readers = True
    _count_completions(tx, tasks)
    _give_up_holdings(tx, tasks)
    if tx.all("any_edges"):
        tx.run("delete_edges", wire.as_json([task.seq for task in tasks]))
        tx.run("mark", wire.as_json([outcomes[task.outcome].id for task in tasks]))


def _count_completions(tx: Tx, tasks: list[_Running]) -> None:
    for (queue, name, started_at), count in Counter(map(_lane_and_start, tasks)).items():
        counts, took = tx.counts[queue, name], max(0, tx.now - started_at)
        counts["running"] -= count
        counts["completed"] += count
        counts["total_completed"] += count
        counts["total_run_time"] += took * count
        counts[wire.RUN_TOTALS[bisect_left(RUN_BUCKETS, took)]] += count


def _give_up_holdings(tx: Tx, tasks: list[_Running]) -> None:
    keys: list[str] = []
    for task in tasks:
        if not (held := task.holdings):
            continue
        keys += wire.rule_keys(held.limits)
        if held.permits:
            keys += permit_keys(wire.to_permits(held.permits))
        if held.order is not None and held.order_position is not None:
            lines.leave(tx, [(lines.order_line(held.order), held.order_position, task.seq)])
        if held.debounce is not None and held.debounce_position is not None:
            lines.leave(
                tx, [(lines.debounce_line(task.name, held.debounce), held.debounce_position, task.seq)]
            )
    if keys:
        limits.remove_users(tx, keys)
        limits.free_slots(tx, keys)


def _settle(tx: Tx, outcome: Outcome) -> Verdict:
    verdict = tx.check_token(outcome.id, outcome.token)
    if verdict is Verdict.OK:
        _apply(tx, tx.task(outcome.id), outcome)
    elif verdict is Verdict.CANCELLED:
        transitions.end_cancelled_lease(tx, outcome.id)
    elif _is_repeat(tx, outcome):
        return Verdict.OK
    return tx.count_if_stale(outcome.id, verdict)


def _is_repeat(tx: Tx, outcome: Outcome) -> bool:
    task = tx.find(outcome.id)
    if task and task.token == outcome.token:
        return outcome.kind is Kind.COMPLETED
    if outcome.kind in tx.column("ended_with", outcome.id, outcome.token):
        return True
    if outcome.kind is Kind.COMPLETED and tx.all("completed_and_deleted", outcome.id, outcome.token):
        return True
    return tx.receipt(f"ended:{outcome.id}:{outcome.token}") == outcome.kind.encode()


def _apply(tx: Tx, task: Record, outcome: Outcome) -> None:
    """End the attempt in any way but by completion."""
    slots, for_steps, task.permits = own_keys(task), permit_keys(task.permits), ()
    if outcome.kind in (Kind.FAILED, Kind.SUSPENDED, Kind.CONTINUED, Kind.CRASHED):
        task.suspect = outcome.kind is Kind.CRASHED
    tx.add_event(task, outcome.kind, outcome.data)
    _end_unfinished(tx, task, outcome)
    limits.free_slots(tx, slots)
    permits.give_up(tx, for_steps)


def _end_unfinished(tx: Tx, task: Record, outcome: Outcome) -> None:
    task.token = None
    if outcome.kind is Kind.CONTINUED:
        _start_afresh(tx, task, outcome)
    elif outcome.kind in REFUNDED:
        task.attempts -= 1
    else:
        task.error = outcome.data
    if outcome.kind is Kind.UNSTARTED:
        task.claims -= 1
        if not task.claims:
            task.started_at = task.worker = None
    if outcome.limits is not None and task.limits is None:
        task.limits = outcome.limits
        limits.add_user(tx, task.limits, define=True)
    if outcome.hold:
        limits.hold(tx, outcome.hold, tx.now + (outcome.delay or 0))
    tx.many("delete_step", [(task.seq, name) for name in outcome.forget])
    task.awaits = outcome.awaits
    later = None if outcome.delay is None else tx.now + outcome.delay

    if outcome.status is Status.DEAD_LETTER:
        task.stopped_by = outcome.stopped_by
        transitions.finish(tx, task, Status.DEAD_LETTER)
        hooks.enqueue_for(tx, task)
        # The task whose failure stopped this one may have been replayed while this outcome was on its way.
        if task.stopped_by and edges.state_of(tx, task.stopped_by) in (edges.OPEN, edges.OK):
            edges.revive(tx, task)
    elif outcome.status is not Status.WAITING:
        task.status, task.wanted = outcome.status, outcome.wanted
        limits.add_user(tx, task.wanted.limits if task.wanted else None, define=True)
        # It has run, so a due time in the future only means that the clock has stepped back.
        task.run_at = min(task.run_at, tx.now) if later is None else later
        if task.status is Status.RETRY_SCHEDULED:
            tx.tally(task, "retried")
        transitions.schedule(tx, task)
    elif outcome.wait:
        waits.suspend(tx, task, outcome.wait, later)
    elif not edges.awaits_signal(task):
        edges.resolve(tx, task, None, later)
    elif tx.step(task.id, task.awaits or ""):
        transitions.unblock(tx, task)
    else:
        transitions.block(tx, task, later)


def _start_afresh(tx: Tx, task: Record, outcome: Outcome) -> None:
    task.attempts, task.error = 0, None
    payload = task.payload if outcome.payload is None else outcome.payload
    tx.replace_payload(task, payload, task.spec if outcome.spec is None else outcome.spec)
    tx.run("delete_steps_but_signals", task.seq)
    if gathered := tx.column("gathered", task.seq):
        edges.unwatch(tx, task, gathered)
