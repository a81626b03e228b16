"""Ending and renewing attempts, each under its token."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    KEEP_COMPLETED,
    LOST,
    REFUNDED,
    RUN_BUCKETS,
    Kind,
    Outcome,
    Record,
    Renewal,
    Status,
    Verdict,
)
from dibs.stores.sqlite import edges, limits, transitions, wire
from dibs.stores.sqlite.tx import Tx

_BUCKET_NAMES = [f"+run_le_{index}" for index in range(len(RUN_BUCKETS) + 1)]
# Results up to this size are joined into one value, which must stay far below SQLite's limit of 1 GB.
_SMALL_RESULT = 16_384


def settle(tx: Tx, outcomes: Sequence[Outcome]) -> list[Verdict]:
    done = _complete_plain(tx, outcomes)
    if len(done) == len(outcomes):
        return [Verdict.OK] * len(done)
    return [Verdict.OK if at in done else _settle(tx, outcome) for at, outcome in enumerate(outcomes)]


def renew(tx: Tx, renewal: Renewal, *, linger: bool) -> tuple[Verdict, int]:
    if expiry := tx.value("renew_if_held", tx.now, renewal.lease, renewal.id, renewal.token):
        tx.forget()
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


def _complete_plain(tx: Tx, outcomes: Sequence[Outcome]) -> set[int]:
    """The fast path: complete plain tasks that have no edges in one statement. Returns their positions."""
    ids = [outcome.id for outcome in outcomes]
    # Two outcomes for one task have to be applied in their order.
    if not ids or len(set(ids)) < len(ids):
        return set()
    completed, done, results = Kind.COMPLETED, set(), bytearray()
    spans: dict[int, int] = {}
    starts: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    running = msgspec.json.decode(tx.value("running_plain_tasks", wire.as_json(ids)))
    for at, token, seq, queue, name, started_at in running:
        outcome = outcomes[at]
        data = outcome.data
        if outcome.token == token and outcome.kind is completed and data and len(data) <= _SMALL_RESULT:
            done.add(at)
            spans[seq] = len(results) << 16 | len(data)
            results += data
            starts[queue, name].append(started_at)
    if not done:
        return done
    changed = tx.run("complete_plain_tasks", tx.now, KEEP_COMPLETED, results, wire.as_json(spans))
    tx.check_changed("complete_plain_tasks", chosen=len(done), changed=changed)
    for (queue, name), instants in starts.items():
        tx.counts[queue, name, "running"] -= len(instants)
        tx.counts[queue, name, "completed"] += len(instants)
        for started_at, count in Counter(instants).items():
            _tally_completion(tx, queue, name, started_at, count)
    tx.forget()
    return done


def _tally_completion(tx: Tx, queue: str, name: str, started_at: int, count: int = 1) -> None:
    took = max(0, tx.now - started_at)
    tx.counts[queue, name, "+completed"] += count
    tx.counts[queue, name, "+run_time"] += took * count
    tx.counts[queue, name, _BUCKET_NAMES[bisect_left(RUN_BUCKETS, took)]] += count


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
    return tx.receipt(f"ended:{outcome.id}:{outcome.token}") == outcome.kind.encode()


def _apply(tx: Tx, task: Record, outcome: Outcome) -> None:
    kind, held = outcome.kind, transitions.slots(task)
    if kind in (Kind.COMPLETED, Kind.FAILED, Kind.SUSPENDED, Kind.CRASHED):
        task.suspect = kind is Kind.CRASHED
    if kind is Kind.COMPLETED:
        task.result, task.error = outcome.data, None
        _tally_completion(tx, task.queue, task.name, task.started_at or tx.now)
        transitions.finish(tx, task, Status.COMPLETED)
    else:
        tx.add_event(task, kind, outcome.data)
        _end_unfinished(tx, task, outcome)
    limits.free(tx, held)


def _end_unfinished(tx: Tx, task: Record, outcome: Outcome) -> None:
    task.token = None
    if outcome.kind in REFUNDED:
        task.attempts -= 1
    else:
        task.error = outcome.data
    if outcome.kind is Kind.UNSTARTED:
        task.claims -= 1
        if not task.claims:
            task.started_at = task.worker = None
    if outcome.limits is not None and task.limits is None:
        task.limits = outcome.limits
        limits.add_user(tx, task, define=True)
    if outcome.hold:
        limits.hold(tx, outcome.hold, tx.now + (outcome.delay or 0))
    tx.many("delete_step", [(task.id, name) for name in outcome.forget])
    task.awaits = outcome.awaits
    later = None if outcome.delay is None else tx.now + outcome.delay

    if outcome.status is Status.DEAD_LETTER:
        task.stopped_by = outcome.stopped_by
        transitions.finish(tx, task, Status.DEAD_LETTER)
        # The task whose failure stopped this one may have been replayed while this outcome was on its way.
        if task.stopped_by and edges.state_of(tx, task.stopped_by) in (edges.OPEN, edges.OK):
            edges.revive(tx, task)
    elif outcome.status is not Status.WAITING:
        task.status = outcome.status
        # It has run, so a due time in the future only means that the clock has stepped back.
        task.run_at = min(task.run_at, tx.now) if later is None else later
        if task.status is Status.RETRY_SCHEDULED:
            tx.tally(task, "retried")
        transitions.schedule(tx, task)
    elif not edges.awaits_signal(task):
        edges.resolve(tx, task, None)
    elif tx.step(task.id, task.awaits or ""):
        transitions.unblock(tx, task)
    else:
        transitions.block(tx, task, later)
