"""The promise, as rules over the evidence. Each yields a sentence for each violation."""

import math
import traceback
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from dibs.core.records import SECOND, Kind, Status
from tests.chaos import durable_rules, key_rules, option_rules  # noqa: F401 (They add their rules to the list.)
from tests.chaos.history import LEASE, Acked, Branched, Received, Started, StepGave, StepRan, Wrote, grouped
from tests.chaos.rules import RULES, rule

_ENDS = {
    "doomed": [Status.DEAD_LETTER],
    "poisoned": [Status.DEAD_LETTER],
    "once": [Status.COMPLETED, Status.DEAD_LETTER],
    "perishable": [Status.COMPLETED, Status.CANCELLED],
    "trunk": [Status.COMPLETED, Status.CANCELLED],
    "unwanted": [Status.COMPLETED, Status.CANCELLED],
    "withdrawn": [Status.COMPLETED, Status.CANCELLED],
}


class Violation(NamedTuple):
    rule: str
    message: str


def check(evidence):
    violations = []
    for one in RULES:
        try:
            for message in one(evidence):
                violations.append(Violation(one.__name__, message))
        except Exception:  # One rule's fault must not cost the verdicts of the others.
            violations.append(Violation("the_checker_works", traceback.format_exc()))
    return violations


@rule
def no_task_is_lost(evidence):
    for ack in evidence.events[Acked]:
        task = evidence.tasks.get(ack.id)
        if ack.id in evidence.retired:
            continue
        if task is None or (task.label != ack.label and not (task.debounce or task.unique)):
            yield f"{ack.id} ({ack.label}) was acknowledged, and is gone"
        elif task.status not in _rightful_ends(evidence, task):
            yield f"{task.name} {task.id} is left {task.status}"


def _rightful_ends(evidence, task):
    if task.after and _failed_parents(evidence, task):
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
            # A forward step expires the receipt that keeps a resend from storing a deleted task again.
            sent = [write.sent for write in writes]
            if not (task_id in evidence.retired and evidence.forward_steps(min(sent), max(sent))):
                yield f"{task_id} was completed by more than one claim"
        elif task_id not in evidence.retired and (task is None or task.status is not Status.COMPLETED):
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
        if len(grants) > 1 and task_id not in evidence.retired:
            for older, newer in pairwise(sorted(grants, key=lambda grant: grant.fence)):
                attempt = evidence.attempts.get(older.token)
                if attempt is None or attempt.ended > newer.at:
                    yield f"{task_id}: claim {newer.fence} was granted while {older.fence} held"


@rule
def no_lease_is_cut_short(evidence):
    renewals = grouped((w for w in evidence.events[Wrote] if w.accepted and w.expiry), lambda w: w.token)
    for attempt in evidence.attempts.values():
        if attempt.kind is Kind.LOST and not evidence.causes.stepped_past(attempt):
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
    for task in evidence.tasks.values():
        for attempt in task.attempts:
            if attempt.kind not in (Kind.COMPLETED, Kind.UNSTARTED) and not evidence.causes.of(attempt):
                yield f"nothing explains the end of {task.name} {task.id}: {attempt}"


@rule
def one_attempt_means_one_start(evidence):
    for task in evidence.named("once"):
        if len(evidence.starts_of[task.id]) > 1:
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
    for task in evidence.named("flow"):
        family = evidence.families[task.label]
        if len(family) != (2 if "spawn" in task.steps else 0):
            yield f"{task.id} has {len(family)} children, and the steps {sorted(task.steps)}"
        elif task.result and task.result[1:] != _fences(family):
            yield f"{task.id} gathered {task.result[1:]}, and its children have {_fences(family)}"


def _fences(tasks):
    return [task.result and task.result[0] for task in tasks]


@rule
def the_balance_is_exact(evidence):
    credits = len(evidence.named("credit"))
    if evidence.balance is not None and evidence.balance != credits:
        yield f"{credits} credits left a balance of {evidence.balance}"


@rule
def dependents_wait_for_their_parents(evidence):
    for task in (task for task in evidence.tasks.values() if task.after):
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
    for (name, at), count in Counter((t.name, t.tick) for t in evidence.named("tick", "tock")).items():
        if count > 1:
            yield f"the {name} at {at} was enqueued {count} times"
