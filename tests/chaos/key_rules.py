"""The rules for limits, and for order, debounce and fair keys."""

import math
from bisect import bisect_right
from collections import Counter
from itertools import permutations

from dibs.core.records import SECOND, Kind, Rule, Status
from tests.chaos.history import LEASE, Acked, Changed, Fault, Indexed, Lingered, Weighted, grouped
from tests.chaos.rules import claims_of, in_force, rule, too_many

# How far apart two fair keys may be, in rounds. One cursor keeps them within one round. On PostgreSQL each of
# the three workers that serve the floods may use its own cursor, and have a claim in flight whose stamp is
# out of order.
SHARE_BOUND = 6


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
    limited = grouped(
        ((limit.key, task) for task in evidence.tasks.values() for limit in task.limits), lambda pair: pair[0]
    )
    for key in {change.key for change in evidence.events[Changed]}:
        claims = claims_of(evidence, (task for _, task in limited[key]))
        for concurrency, during in in_force(evidence, key, claims):
            yield from too_many(Rule(key, concurrency), [(heard, attempt.ended) for attempt, heard in during])


def _too_fast(evidence, limit, spans):
    """Each span is a time in which a claim was surely made.

    A window may hold the burst, and what the limit earns between its two ends. This closes a window at the
    end of each span in turn, and keeps track of the opening from which that window would be fullest.
    """
    opens, steps = sorted(began for began, _ in spans), evidence.steps_forward

    def earned(instant, refills):
        # To the limit, a forward step is time that has passed, so each one fills its burst again.
        return limit.rate * (instant - opens[0]) / limit.per + limit.burst * refills

    # For each opening so far: what had been earned by then, less the claims that may have come before it.
    # `best` has the highest of these up to each opening, with that opening.
    levels, best = [], []
    for count, (began, closed) in enumerate(sorted(spans, key=lambda span: span[1])):
        while len(levels) < bisect_right(opens, max(began, closed)):
            opened = opens[len(levels)]
            refills = steps.begun_by(opened) - len(steps.during(opened, opened))
            levels.append(earned(opened, refills) - count)
        later = bisect_right(opens, began)
        levels[later:] = [level - 1 for level in levels[later:]]
        del best[later:]
        for index in range(len(best), len(levels)):
            best.append(max([(levels[index], opens[index]), *best[-1:]]))
        level, opened = best[-1]
        beyond = count + 1 + level - earned(closed, steps.begun_by(closed)) - limit.burst
        if beyond > 1e-3:
            yield f"{beyond:.1f} claims too many passed {limit.key} from {opened} to {closed}"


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
    yield from _overlaps(evidence, lambda task: task.order)


@rule
def no_successor_runs_beside_its_predecessor(evidence):
    yield from _overlaps(evidence, lambda task: task.debounce)


def _overlaps(evidence, key_of):
    """The tasks of one key must not surely hold leases at once, cancelled ones included."""
    lingered = {event.token: event.at for event in evidence.events[Lingered]}
    stopped = {fault.victim: fault.began for fault in evidence.events[Fault] if fault.kind == "terminate"}

    def held_until(attempt):
        if attempt.kind is not Kind.CANCELLED:
            return attempt.ended
        until = min(lingered.get(attempt.token, 0), attempt.began + LEASE * SECOND)
        # A worker that shuts down reports on a handler without waiting for it.
        if stopped.get(attempt.worker, math.inf) < until or evidence.forward_steps(attempt.began, until):
            return attempt.ended
        return max(attempt.ended, until)

    for key, tasks in _lines(evidence, key_of):
        leases = [(heard, held_until(attempt)) for attempt, heard in claims_of(evidence, tasks)]
        yield from too_many(Rule(key, concurrency=1), leases)


@rule
def the_last_debounced_payload_runs(evidence):
    given = {(event.id, event.fence): event.label for event in evidence.events[Indexed]}
    debounced = {task.id for task in evidence.tasks.values() if task.debounce}
    acks = grouped((ack for ack in evidence.events[Acked] if ack.id in debounced), lambda ack: ack.id)
    for key, tasks in _lines(evidence, lambda task: task.debounce):
        # Another rule requires that every task completes.
        runs = sorted((task.result[0], task.id) for task in tasks if task.result)
        for fence, task_id in runs:
            # A task answers for the enqueues that returned it, and the last one to run answers for them all.
            answered = [task.id for task in tasks] if fence == runs[-1][0] else [task_id]
            ran = given[task_id, fence]
            for ack in (ack for one in answered for ack in acks[one]):
                if evidence.surely_before(ran, ack.label) and not evidence.may_have_come_late(ran):
                    yield f"{task_id} of {key} ran {ran}, and not the later {ack.label}"


@rule
def shares_follow_the_weights(evidence):
    for flood, lead in leads(evidence).items():
        if lead > SHARE_BOUND:
            yield f"one key of {flood} was {lead:.1f} rounds ahead of another"


def leads(evidence):
    """For each flood, the most rounds by which one key led another while all of them had tasks ready."""
    tasks_of, found = grouped(evidence.tasks.values(), lambda task: task.fair), {}
    for flood, events in grouped(evidence.events[Weighted], lambda event: event.key.split("/")[0]).items():
        weights = {event.key: event.weight for event in events}
        starts = [(a.began, key) for key in weights for task in tasks_of[key] for a in task.attempts]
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
