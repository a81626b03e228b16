"""The promise, as rules over the evidence. Each yields a sentence for each violation."""

import math
from collections import Counter
from itertools import pairwise, permutations
from typing import NamedTuple

from dibs.core.records import SECOND, Kind, Rule, Status
from tests.chaos import durable_rules  # noqa: F401 (It adds its rules to the list.)
from tests.chaos.causes import Causes
from tests.chaos.evidence import grouped
from tests.chaos.history import (
    LEASE,
    Acked,
    Branched,
    Fault,
    Indexed,
    LimitChanged,
    Lingered,
    Received,
    Started,
    StepGave,
    StepRan,
    Weighted,
    Wrote,
)
from tests.chaos.rules import RULES, rule, too_many

# How far apart two fair keys may be, in rounds. One cursor keeps them within one round. On PostgreSQL each of
# the three workers may use its own cursor, and have a claim in flight whose stamp is out of order.
SHARE_BOUND = 6
_LATEST_ARRIVAL = 3 * LEASE * SECOND
_ENDS = {
    "doomed": [Status.DEAD_LETTER],
    "poisoned": [Status.DEAD_LETTER],
    "once": [Status.COMPLETED, Status.DEAD_LETTER],
    "trunk": [Status.COMPLETED, Status.CANCELLED],
    "unwanted": [Status.COMPLETED, Status.CANCELLED],
    "withdrawn": [Status.COMPLETED, Status.CANCELLED],
}


class Violation(NamedTuple):
    rule: str
    message: str


def check(evidence):
    return [Violation(rule.__name__, message) for rule in RULES for message in rule(evidence)]


@rule
def no_task_is_lost(evidence):
    for ack in evidence.events[Acked]:
        task = evidence.tasks.get(ack.id)
        if task is None or (task.label != ack.label and not task.debounce):
            yield f"{ack.id} ({ack.label}) was acknowledged, and is gone"
        elif task.status not in _rightful_ends(evidence, task):
            yield f"{task.name} {task.id} is left {task.status}"


def _rightful_ends(evidence, task):
    if _failed_parents(evidence, task):
        return [Status.UPSTREAM_FAILED]
    return _ENDS.get(task.name, [Status.COMPLETED])


def _parents(evidence, task):
    return [evidence.tasks[parent] for parent in task.after if parent in evidence.tasks]


def _failed_parents(evidence, task):
    return sum(p.status.final and p.status is not Status.COMPLETED for p in _parents(evidence, task))


@rule
def no_task_is_doubled(evidence):
    # A debounced task has the label of whichever enqueue came last, and other rules cover it.
    for label, count in Counter(task.label for task in evidence.tasks.values() if not task.debounce).items():
        if label and count > 1:
            yield f"{label} is stored {count} times"


@rule
def one_outcome_from_the_newest_claim(evidence):
    completions = (w for w in evidence.events[Wrote] if w.accepted and w.what == Kind.COMPLETED)
    for task_id, writes in grouped(completions, lambda write: write.id).items():
        task = evidence.tasks.get(task_id)
        if len({write.token for write in writes}) > 1:
            yield f"{task_id} was completed by more than one claim"
        elif task is None or task.status is not Status.COMPLETED:
            yield f"{task_id} was completed, and the store has forgotten it"
    for task in evidence.tasks.values():
        newest = max((grant.fence for grant in evidence.grants_of[task.id]), default=None)
        if task.status is Status.COMPLETED and task.result[0] != newest:
            yield f"{task.id} has the result of claim {task.result[0]}, and its newest is {newest}"


@rule
def no_stale_write_is_accepted(evidence):
    for write in evidence.events[Wrote]:
        attempt = evidence.attempts.get(write.token)
        if not (write.accepted and attempt):
            continue
        if write.what not in ("renewal", "step"):
            # An outcome may be resent at any time, but only the one that ended the attempt.
            if write.what != attempt.kind:
                yield f"{write.id}: {write.what} was taken from a claim that ended as {attempt.kind}"
        elif write.sent > _surely_over(evidence, write.id, attempt):
            yield f"{write.id}: a {write.what} by {attempt.worker} was taken after its claim had ended"


def _surely_over(evidence, task_id, attempt):
    """When a later claim was heard of. The store's own stamp may be older than its commit."""
    grants = evidence.grants_of[task_id]
    if mine := evidence.grants.get(attempt.token):
        later = [grant for grant in grants if grant.fence > mine.fence]
    else:  # A worker also renews a claim whose reply it never got, and so never learned the fence of.
        tokens = [one.token for one in evidence.tasks[task_id].attempts]
        later = [grant for grant in grants if grant.token in tokens[tokens.index(attempt.token) + 1 :]]
    return min((grant.at for grant in later), default=math.inf)


@rule
def one_claim_at_a_time(evidence):
    for fence, count in Counter(grant.fence for grant in evidence.grants.values()).items():
        if count > 1:
            yield f"fence {fence} was given {count} times"
    for task_id, grants in evidence.grants_of.items():
        if len(grants) > 1:
            for older, newer in pairwise(sorted(grants, key=lambda grant: grant.fence)):
                attempt = evidence.attempts.get(older.token)
                if attempt is None or attempt.ended > newer.at:
                    yield f"{task_id}: claim {newer.fence} was granted while {older.fence} held"


@rule
def no_lease_is_cut_short(evidence):
    causes = Causes(evidence)
    renewals = grouped((w for w in evidence.events[Wrote] if w.accepted and w.expiry), lambda w: w.token)
    for attempt in evidence.attempts.values():
        if attempt.kind is Kind.LOST and not causes.stepped_past(attempt):
            expiry = max([attempt.began + LEASE * SECOND, *(w.expiry for w in renewals[attempt.token])])
            if attempt.ended < expiry:
                yield f"{attempt} was taken back {(expiry - attempt.ended) / SECOND:.3f} s early"


@rule
def every_repeat_has_a_cause(evidence):
    for token, count in Counter(start.token for start in evidence.events[Started]).items():
        start, attempt = evidence.starts[token], evidence.attempts.get(token)
        if count > 1:
            yield f"{start.id} started {count} times under one claim"
        if attempt and attempt.kind is Kind.UNSTARTED:
            yield f"{start.id} started, and was given back as unstarted"
    causes = Causes(evidence)
    for task in evidence.tasks.values():
        for attempt in task.attempts:
            if attempt.kind not in (Kind.COMPLETED, Kind.UNSTARTED) and not causes.of(attempt):
                yield f"nothing explains the end of {task.name} {task.id}: {attempt}"


@rule
def one_attempt_means_one_start(evidence):
    for task in evidence.tasks.values():
        if task.name == "once" and len(evidence.starts_of[task.id]) > 1:
            yield f"{task.id} started {len(evidence.starts_of[task.id])} times"


@rule
def a_finished_step_stands(evidence):
    def stored(event):
        task = evidence.tasks.get(event.id)
        return task and task.steps.get(event.step)

    # A claim older than the step's may still be running it; its value is refused.
    for (task_id, step, fence), runs in grouped(
        evidence.events[StepRan], lambda run: (run.id, run.step, run.fence)
    ).items():
        if len(runs) > 1 or fence > (stored(runs[0]) or fence):
            yield f"{task_id}: claim {fence} ran the step {step!r} again"
    for gave in evidence.events[StepGave]:
        if gave.fence != stored(gave):
            yield f"{gave.id}: {gave.step!r} gave the value of claim {gave.fence}, and {stored(gave)} is kept"


@rule
def a_resumed_run_takes_the_same_branch(evidence):
    for task_id, events in grouped(evidence.events[Branched], lambda event: event.id).items():
        if len({event.branch for event in events}) > 1:
            taken = sorted((event.fence, event.branch) for event in events)
            yield f"{task_id} took both branches; by claim: {taken}"


@rule
def large_values_arrive_intact(evidence):
    for received in evidence.events[Received]:
        if not received.intact:
            yield f"{received.id} was given a damaged {received.what}"


@rule
def children_come_with_their_step(evidence):
    children = (task for task in evidence.tasks.values() if "/" in (task.label or ""))
    families = grouped(sorted(children, key=lambda task: task.label), lambda task: task.label.split("/")[0])
    for task in evidence.tasks.values():
        if task.name != "flow":
            continue
        family = families[task.label]
        if len(family) != (2 if "spawn" in task.steps else 0):
            yield f"{task.id} has {len(family)} children, and the steps {sorted(task.steps)}"
        elif task.result and task.result[1:] != _fences(family):
            yield f"{task.id} gathered {task.result[1:]}, and its children have {_fences(family)}"


def _fences(tasks):
    return [task.result and task.result[0] for task in tasks]


@rule
def the_balance_is_exact(evidence):
    credits = sum(task.name == "credit" for task in evidence.tasks.values())
    if evidence.balance is not None and evidence.balance != credits:
        yield f"{credits} credits left a balance of {evidence.balance}"


@rule
def no_limit_is_exceeded(evidence):
    claims = (
        (limit, attempt, evidence.grants[attempt.token].at)
        for task in evidence.tasks.values()
        for limit in task.limits
        for attempt in task.attempts
        if attempt.token in evidence.grants and attempt.kind is not Kind.UNSTARTED
    )
    for limit, group in grouped(claims, lambda claim: claim[0]).items():
        if limit.concurrency:
            yield from too_many(limit, [(heard, attempt.ended) for _, attempt, heard in group])
        if limit.rate:
            yield from _too_fast(evidence, limit, [(attempt.began, heard) for _, attempt, heard in group])


@rule
def an_override_outranks_the_declared_limit(evidence):
    for key, events in grouped(evidence.events[LimitChanged], lambda change: change.key).items():
        changes = {change.began: change for change in sorted(events, key=lambda change: bool(change.ended))}
        unanswered = [change.began for change in changes.values() if not change.ended]
        claims = [
            (attempt, evidence.grants[attempt.token].at)
            for task in evidence.tasks.values()
            if any(limit.key == key for limit in task.limits)
            for attempt in task.attempts
            if attempt.token in evidence.grants
        ]
        for began, until in pairwise([*sorted(changes), math.inf]):
            change = changes[began]
            # A change whose sender was killed or gave up may still arrive after the next one.
            in_doubt = any(0 <= began - at < _LATEST_ARRIVAL for at in unanswered)
            if change.concurrency and not in_doubt:
                spans = [(heard, a.ended) for a, heard in claims if change.ended < a.began and heard < until]
                yield from too_many(Rule(key, change.concurrency), spans)


def _too_fast(evidence, limit, spans):
    """Each span is a time in which a claim was surely made."""
    spans.sort(key=lambda span: span[1])
    for opened, _ in spans:
        for count, closed in enumerate((b for a, b in spans if a >= opened), 1):
            beyond = count - limit.burst - limit.rate * (closed - opened) / limit.per - 1e-3
            # To the limit, a forward step is time that has passed, so each one fills its burst again.
            if beyond > 0 and beyond > limit.burst * len(evidence.forward_steps(opened, closed)):
                yield f"{count} claims passed {limit.key} in {(closed - opened) / SECOND:.3f} s from {opened}"
                break


@rule
def dependents_wait_for_their_parents(evidence):
    for task in evidence.tasks.values():
        parents = _parents(evidence, task)
        for parent in parents:
            for start in evidence.starts_of[task.id]:
                if parent.status is not Status.COMPLETED or start.at < parent.finished_at:
                    yield f"{task.id} started before its parent {parent.id} completed"
        if parents and task.result and Counter(task.result[1:]) != Counter(_fences(parents)):
            yield f"{task.id} was given {task.result[1:]}, and its parents have {_fences(parents)}"


@rule
def each_edge_settles_once(evidence):
    for task in evidence.tasks.values():
        if task.after:
            unfinished = sum(not parent.status.final for parent in _parents(evidence, task))
            failed = _failed_parents(evidence, task)
            found, right = (
                (task.open_edges, task.failed_edges, task.skips),
                (unfinished, failed, min(failed, 1)),
            )
            if found != right:
                yield f"{task.id} counts {found} open edges, failed edges and skips, and not {right}"


@rule
def no_tick_doubles(evidence):
    for at, count in Counter(task.tick for task in evidence.tasks.values() if task.name == "tick").items():
        if count > 1:
            yield f"the tick at {at} was enqueued {count} times"


def _lines(evidence, key):
    return grouped(filter(key, evidence.tasks.values()), key).items()


@rule
def order_is_never_broken(evidence):
    # A debounced task joins its order line only when it is due, so its place there is not known.
    for key, tasks in _lines(evidence, lambda task: not task.debounce and task.order):
        for earlier, later in permutations(tasks, 2):
            claimed = min((grant.at for grant in evidence.grants_of[later.id]), default=math.inf)
            if claimed < _left_its_line(earlier) and evidence.surely_before(earlier.label, later.label):
                yield f"{later.name} {later.id} overtook {earlier.name} {earlier.id} in {key}"


def _left_its_line(task):
    if task.status is Status.DEAD_LETTER and not task.order_skips_dead:
        return task.deleted_at or math.inf
    return task.finished_at if task.status.final else math.inf


@rule
def one_lease_for_each_order_key(evidence):
    for key, tasks in _lines(evidence, lambda task: task.order):
        yield from too_many(Rule(key, concurrency=1), _leases(evidence, tasks))


@rule
def no_successor_runs_beside_its_predecessor(evidence):
    for key, tasks in _lines(evidence, lambda task: task.debounce):
        yield from too_many(Rule(key, concurrency=1), _leases(evidence, tasks))


def _leases(evidence, tasks):
    """The times in which these tasks surely held leases, cancelled ones included."""
    attempts = (attempt for task in tasks for attempt in task.attempts if attempt.token in evidence.grants)
    return [(evidence.grants[attempt.token].at, _held_until(evidence, attempt)) for attempt in attempts]


def _held_until(evidence, attempt):
    if attempt.kind is not Kind.CANCELLED:
        return attempt.ended
    seen = max((event.at for event in evidence.events[Lingered] if event.token == attempt.token), default=0)
    until = min(seen, attempt.began + LEASE * SECOND)
    # A worker that shuts down reports on a handler without waiting for it.
    stops = (f for f in evidence.events[Fault] if f.kind == "terminate" and f.victim == attempt.worker)
    cut_short = any(stop.began < until for stop in stops) or evidence.forward_steps(attempt.began, until)
    return attempt.ended if cut_short else max(attempt.ended, until)


@rule
def the_last_debounced_payload_runs(evidence):
    given = {(event.id, event.fence): event.label for event in evidence.events[Indexed]}
    acks = grouped(evidence.events[Acked], lambda ack: ack.id)
    for key, tasks in _lines(evidence, lambda task: task.debounce):
        # Another rule requires that every task completes.
        runs = sorted((task.result[0], task.id) for task in tasks if task.result)
        for fence, task_id in runs:
            # A task answers for the enqueues that returned it, and the last one to run answers for them all.
            answered = [task.id for task in tasks] if fence == runs[-1][0] else [task_id]
            ran = given[task_id, fence]
            for ack in (ack for one in answered for ack in acks[one]):
                if evidence.surely_before(ran, ack.label):
                    yield f"{task_id} of {key} ran {ran}, and not the later {ack.label}"


@rule
def shares_follow_the_weights(evidence):
    for flood, lead in leads(evidence).items():
        if lead > SHARE_BOUND:
            yield f"one key of {flood} was {lead:.1f} rounds ahead of another"


def leads(evidence):
    """For each flood, the most rounds by which one key led another while all of them had tasks ready."""
    tasks_of, found = dict(_lines(evidence, lambda task: task.fair)), {}
    for flood, events in grouped(evidence.events[Weighted], lambda event: event.key.split("/")[0]).items():
        weights = {event.key: event.weight for event in events}
        starts = [(a.began, key) for key in weights for task in tasks_of.get(key, []) for a in task.attempts]
        counts, found[flood] = Counter(), 0
        for _, claim in sorted(grouped(starts, lambda start: start[0]).items()):
            # Near a key's end, claims in flight may have taken all that is left of it.
            if any(counts[key] > 0.75 * len(tasks_of[key]) for key in weights):
                break
            counts.update(key for _, key in claim)
            rounds = [counts[key] / weight for key, weight in weights.items()]
            if all(counts[key] < len(tasks_of[key]) for key in weights):
                found[flood] = max(found[flood], max(rounds) - min(rounds))
    return found
