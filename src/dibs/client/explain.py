"""Working out what a task is doing, or why it is not running, for `Client.explain` and `Client.doctor`."""

from __future__ import annotations

from collections.abc import Callable

from dibs.client.search import Search, Selection
from dibs.client.session import StoreSession
from dibs.core import codec, token_bucket
from dibs.core.model import Explanation, WorkerInfo
from dibs.core.queries import Detail, Edge
from dibs.core.records import (
    DEFAULT_MAX_ATTEMPTS,
    FORKING,
    SECOND,
    SIGNAL,
    Finding,
    LimitState,
    Place,
    Record,
    Status,
    Wait,
)
from dibs.core.validation import moment

_MAX_BLOCKERS = 10_000  # `blocked_keys` counts only this many, newest first.


def explain(detail: Detail, workers: Callable[[], list[WorkerInfo]]) -> Explanation:
    task = detail.record
    if task.status.final:
        return _ended(detail)
    if task.status is Status.RUNNING:
        return _running(detail)
    if task.status is Status.WAITING and not (task.wake_at and task.wake_at <= detail.now):
        return _waiting(detail)
    if task.run_at > detail.now:
        return _not_due(detail)
    return _due(detail, workers)


def span(micros: int) -> str:
    """Return a duration in microseconds as rounded text, such as "3 min"."""
    seconds = abs(micros) / SECOND
    for size, unit in ((86_400, "days"), (3_600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _when(at: int, now: int) -> str:
    return f"in {span(at - now)}, at {moment(at):%Y-%m-%d %H:%M:%S} UTC"


def _named(parents: list[Edge], count: int) -> str:
    some = ", ".join(f"{edge.name} {edge.id} ({edge.status})" for edge in parents[:3])
    return f"{some} and {count - 3:,} more" if count > 3 else some


def _ended(detail: Detail) -> Explanation:
    task = detail.record
    error = codec.decode_error(task.error)
    failed = [edge for edge in detail.parents if edge.status.final and edge.status is not Status.COMPLETED]
    if task.status is Status.COMPLETED:
        message = "It has completed."
    elif task.status is Status.CANCELLED:
        message = (
            f"It was cancelled: {error.message if error else 'no reason was given'}. Replay it to run it."
        )
    elif task.stopped_by and failed:
        message = (
            f"It was stopped by {_named(failed, len(failed))}. Replay the task that failed to revive it."
        )
    elif task.status is Status.UPSTREAM_FAILED:
        message = (
            f"It was stopped by its parent {task.stopped_by}, which has since been replayed. Replay it too."
        )
    else:
        tries = "1 attempt" if task.attempts == 1 else f"{task.attempts} attempts"
        message = f"It is a dead letter after {tries} ({error}). Mend the cause, then replay it."
    if task.status is Status.DEAD_LETTER and task.order_position is not None:
        message += (
            f" Until it is replayed or deleted, no other task with the order key {task.order!r} starts."
        )
    return Explanation(task.status.value, message)


def _running(detail: Detail) -> Explanation:
    task = detail.record
    left = (task.wake_at or 0) - detail.now
    if left <= 0:
        return Explanation(
            "lease_expired",
            f"The lease of {task.worker} ran out {span(left)} ago. The next worker to poll takes it back.",
        )
    elapsed = span(detail.now - (task.started_at or 0))
    return Explanation(
        "running", f"It has been running on {task.worker} for {elapsed} (attempt {task.attempts})."
    )


def _waiting(detail: Detail) -> Explanation:
    task = detail.record
    if task.awaits == FORKING:
        return Explanation(
            "forking",
            "It is a fork, and its steps are being copied. If that has stopped, repeat the fork with the "
            "same request_id, or cancel this task.",
        )
    limit = f"; the wait times out {_when(task.wake_at, detail.now)}" if task.awaits and task.wake_at else ""
    if task.wait:
        return _waiting_for_any(task.wait, detail.parents, limit)
    if task.awaits and task.awaits.startswith(SIGNAL):
        return Explanation("signal", f"It waits for the signal {task.awaits.removeprefix(SIGNAL)!r}{limit}.")
    unfinished = [edge for edge in detail.parents if not edge.status.final]
    if not unfinished:
        return Explanation("parents", "Its parents have ended; the next worker to poll passes that on.")
    return Explanation(
        "parents", f"It waits for {_named(unfinished, max(task.open_edges, len(unfinished)))}{limit}."
    )


def _waiting_for_any(wait: Wait, parents: list[Edge], limit: str) -> Explanation:
    known = {edge.id: f"{edge.name} {edge.id} ({edge.status})" for edge in parents}
    kinds = [
        [f"the signal {name.removeprefix(SIGNAL)!r}" for name in wait.signals],
        [f"a message on the channel {name!r}" for name in wait.channels],
        [f"the end of {known.get(task_id) or f'task {task_id}'}" for task_id in wait.tasks],
    ]
    named = [thing for kind in kinds for thing in kind[:3]]
    rest = sum(map(len, kinds)) - len(named)
    things = ", ".join(named) + (f" and {rest:,} more" if rest else "")
    reasons = [reason for reason, kind in zip(("signal", "channel", "parents"), kinds, strict=True) if kind]
    first = "the first of: " if named[1:] else ""
    return Explanation(
        reasons[0] if len(reasons) == 1 else "select",
        f"It waits for {first}{things or 'a signal whose wait has timed out'}{limit}.",
    )


def _not_due(detail: Detail) -> Explanation:
    task = detail.record
    when = _when(task.run_at, detail.now)
    if task.status is Status.RETRY_SCHEDULED:
        return Explanation(
            "backoff",
            f"It is backing off after attempt {task.attempts} of {task.max_attempts or DEFAULT_MAX_ATTEMPTS} "
            f"({codec.decode_error(task.error)}), and is due again {when}.",
        )
    if task.awaits and task.awaits.startswith("step:"):
        return Explanation("backoff", f"Its step {task.awaits[5:]!r} has failed, and is tried again {when}.")
    if task.awaits:
        return Explanation("sleeping", f"It sleeps in {task.awaits.partition(':')[2]!r}, and wakes {when}.")
    if task.debounce and not (task.claims or task.replayed):
        return Explanation(
            "debounce",
            f"It waits for enqueues with the debounce key {task.debounce!r} to stop, and is due {when}. "
            "Another would replace its arguments, and may postpone it.",
        )
    return Explanation("delayed", f"It is due {when}.")


def _due(detail: Detail, workers: Callable[[], list[WorkerInfo]]) -> Explanation:
    task = detail.record
    if task.place is Place.BEHIND and detail.blocker:
        return _behind(task, detail.blocker)
    if detail.paused:
        return Explanation("paused", f"{task.name!r} on the queue {task.queue!r} is paused. Resume it.")
    if task.place is Place.PARKED:
        return Explanation("stopping", "It waits for a cancelled run of the same work to stop.")
    if held := _held_by_limit(detail):
        return Explanation("limit", held)
    live = workers()
    able = [worker for worker in live if worker.serves(task.queue, task.name)]
    if not able:
        if any(task.name in worker.names for worker in live):
            lack = f"that has the handler {task.name!r} serves the queue {task.queue!r}"
        else:
            lack = f"has a handler named {task.name!r}"
        return Explanation("no_worker", f"It is ready, but no live worker {lack}. Start one.")
    if all(worker.starting for worker in able):
        return Explanation(
            "worker_starting", f"It is ready, and the worker {able[0].name} is still starting."
        )
    if waits_at := _waits_at(detail):
        return Explanation(
            "limit",
            f"It waits its turn at the limit {waits_at!r}, which serves by priority, fair share and age.",
        )
    turns = f" Its fair key, {task.fair!r}, takes turns with the others." if task.fair else ""
    if detail.ahead:
        count = (
            "1 task is" if detail.ahead == 1 else f"{detail.ahead:,}{'+' * (detail.ahead >= 1_000)} tasks are"
        )
        return Explanation(
            "ahead", f"It is ready, and {count} ahead of it on the queue {task.queue!r}.{turns}"
        )
    if task.fair:
        return Explanation(
            "ready", f"It is next for the fair key {task.fair!r}, and starts on that key's turn."
        )
    return Explanation("ready", "It is next, and starts as soon as a worker has a free slot.")


def _behind(task: Record, blocker: Edge) -> Explanation:
    # A task joins its order line only once it is first in its debounce line.
    line, key = ("debounce", task.debounce) if task.order_position is None else ("order", task.order)
    message = f"It waits behind {_named([blocker], 1)}, which has the same {line} key, {key!r}."
    if blocker.status is Status.DEAD_LETTER:
        message += " Replay that dead letter, or delete it."
    elif blocker.status is Status.CANCELLED:
        message += " That task's last run has yet to stop."
    return Explanation(line, message, blocker.id)


def _waits_at(detail: Detail) -> str | None:
    return detail.record.gate if detail.record.place is Place.BACKLOG else detail.waits_at


def _held_by_limit(detail: Detail) -> str | None:
    """Return which limit has no room for the task, and why. The one at which it waits comes first."""
    task, waits_at = detail.record, _waits_at(detail)
    wanted = {rule.key for rule in task.wanted.limits} if task.wanted else ()
    for limit_state in sorted(detail.limit_states, key=lambda one: one.rule.key != waits_at):
        rule, subject, cost = limit_state.rule, "It", task.cost
        if task.wanted and rule.key in wanted:
            subject, cost = f"Its step {task.wanted.step[5:]!r}", task.wanted.cost
        cause = _why_limit_blocks(limit_state, cost, detail.now)
        set_by = " An operator has set that limit." if limit_state.override else ""
        in_backlog = task.place is Place.BACKLOG and rule.key == waits_at
        if rule.rate and cost > rule.burst and (cause or in_backlog):
            return (
                f"{subject} costs {cost:g}, which is more than the burst of the limit {rule.key!r}, now "
                f"{rule.burst:g}. So it starts only when the bucket is full and no other task waits there."
                f"{set_by} Raise the burst to let it take its turn."
            )
        if cause:
            return f"{subject} waits for the limit {rule.key!r}, which {cause}.{set_by}"
    return None


def _why_limit_blocks(limit_state: LimitState, cost: float, now: int) -> str | None:
    opens_at = token_bucket.opens_at(limit_state, cost, now)
    if opens_at is None:
        return f"has {limit_state.used} of {limit_state.rule.concurrency} slots in use"
    if limit_state.held_until > now:
        return f"is on hold for another {span(limit_state.held_until - now)}"
    if opens_at > now:
        return f"has spent its rate, and has room again in {span(opens_at - now)}"
    return None


def blocked_keys(session: StoreSession) -> list[Finding]:
    """Return a warning if dead letters block their order keys, for `Client.doctor`."""
    blockers = Search(session, Selection(blocking=True)).scan(_MAX_BLOCKERS, slim=True).tasks
    if not blockers:
        return []
    others = f", and {len(blockers) - 1:,} more block others" if blockers[1:] else ""
    message = (
        f"the dead letter {blockers[0].id} blocks the order key {blockers[0].order!r}{others}; no task with "
        "such a key starts until you replay or delete its dead letter"
    )
    return [Finding("warning", "order", message)]
