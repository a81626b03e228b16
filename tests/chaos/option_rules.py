"""The rules for the options of a task, edits, pauses, signals, forks, retention and transactions."""

import math
from bisect import bisect_right

from dibs.core.records import REFUNDED, SECOND, Kind, Rule, Status
from tests.chaos.history import DELAY, EXPIRY, SCHEDULE, SIDE_QUEUE, Acked, Found, Ordered, grouped
from tests.chaos.rules import claims_of, in_force, rule, too_many


@rule
def no_task_starts_before_its_delay(evidence):
    for task in evidence.named("delayed"):
        for attempt in task.attempts[:1]:
            early = task.created_at + DELAY * SECOND - attempt.began
            if early > 0 and not evidence.forward_steps(task.created_at, attempt.began):
                yield f"{task.id} was claimed {early / SECOND:.3f} s before it was due"


@rule
def a_task_expires_only_unstarted_and_in_time(evidence):
    for task in evidence.named("perishable"):
        deadline = task.created_at + EXPIRY * SECOND
        if task.status is Status.CANCELLED:
            if evidence.starts_of[task.id]:
                yield f"{task.id} expired after it had started"
            elif task.finished_at < deadline and not evidence.forward_steps(task.created_at, deadline):
                yield f"{task.id} expired {(deadline - task.finished_at) / SECOND:.3f} s early"
        elif task.attempts and (claimed := task.attempts[0].began) > deadline:
            is_behind = evidence.behind.during(claimed, claimed)  # An expiry then comes late.
            if not is_behind:
                yield f"{task.id} was first claimed {(claimed - deadline) / SECOND:.3f} s after it expired"


@rule
def a_timeout_ends_the_attempt(evidence):
    for task in evidence.named("overdue"):
        if task.result and task.result[1] == 1:
            yield f"{task.id} ran far past its timeout, and completed"


@rule
def a_snooze_uses_no_attempt(evidence):
    for task in evidence.named("snoozer"):
        # A real failure has an error, so one without is a snooze that was taken for a failure.
        snoozed = sum(a.kind is Kind.FAILED and a.error is None for a in task.attempts)
        used = sum(attempt.kind not in REFUNDED for attempt in task.attempts) - snoozed
        if task.status.final and task.used != used:
            yield f"{task.id} has used {task.used} attempts, and not {used}"


@rule
def one_unfinished_task_for_each_unique_string(evidence):
    acks = grouped((ack for ack in evidence.events[Acked] if ".sole" in ack.label), lambda ack: ack.id)
    for unique, tasks in grouped(evidence.named("sole"), lambda task: task.unique).items():
        # A task surely exists from the first time that an enqueue returns it.
        lives = [(min(ack.at for ack in acks[t.id]), t.finished_at or math.inf) for t in tasks if acks[t.id]]
        yield from too_many(Rule(unique, concurrency=1), lives)


@rule
def an_edit_takes_effect_whole(evidence):
    for task in evidence.named("draft"):
        if task.result and task.result[1] != 2:
            yield f"{task.id} was made due by an edit, and ran with its old payload"


@rule
def nothing_starts_in_a_paused_queue(evidence):
    claims = claims_of(evidence, (task for task in evidence.tasks.values() if task.queue == SIDE_QUEUE))
    for _, during in in_force(evidence, SIDE_QUEUE, claims):
        for attempt, _ in during:
            yield f"{attempt} began while its queue was paused"


@rule
def a_paused_schedule_does_not_tick(evidence):
    made = sorted(task.created_at for task in evidence.named("tock"))
    for _, since, until in evidence.settings(SCHEDULE):
        if count := bisect_right(made, until) - bisect_right(made, since):
            yield f"{count} ticks were enqueued in the pause from {since} to {until}"


@rule
def tags_and_headers_are_inherited(evidence):
    found = {event.tag: event.ids for event in evidence.events[Found]}
    for flow in evidence.named("flow"):
        run, tag = [flow, *evidence.families[flow.label]], f"run:{flow.label}"
        for task in run:
            if task.tags != (tag,) or task.origin != flow.label:
                yield f"{task.id} ({task.label}) has the tags {task.tags} and the origin {task.origin}"
        if sorted(found[tag]) != sorted(task.id for task in run):
            yield f"{tag} finds {found[tag]}, and not the {len(run)} tasks of that run"


@rule
def a_signal_arrives_as_it_was_sent(evidence):
    for task in evidence.named("listener"):
        if task.result and task.result[1] != task.number:
            yield f"{task.id} was sent {task.number}, and received {task.result[1]}"


@rule
def a_fork_keeps_only_the_earlier_steps(evidence):
    essays = {task.label: task for task in evidence.named("essay")}
    forks = [task for label, task in essays.items() if label.endswith("+fork")]
    for fork in forks:
        original = essays[fork.label.removesuffix("+fork")]
        shared = [name for name, fence in fork.steps.items() if original.steps[name] == fence]
        if fork.result and shared != ["outline"]:
            yield f"the fork {fork.id} shares {shared} with {original.id}"
    if len(forks) < (made := sum(bool(task.result) for task in evidence.named("forker"))):
        yield f"{made} forks were made, and {len(forks)} are kept"


@rule
def retention_deletes_only_what_is_done_with(evidence):
    for task in evidence.named("fleeting"):
        yield f"{task.id} has outlived its `keep`, and is {task.status}"
    for task_id in evidence.retired:
        if max(evidence.grants_of[task_id], key=lambda grant: grant.fence).token not in evidence.starts:
            yield f"{task_id} was deleted, though its newest claim never ran"
    for task in evidence.named("heir"):
        fences = [grant.fence for grant in evidence.grants_of[task.after[0]]]
        if task.status is not Status.COMPLETED or task.result[1] not in fences:
            errors = [attempt.error for attempt in task.attempts if attempt.kind is Kind.FAILED]
            yield f"{task.id} did not get its parent's result: it is {task.status}, after {errors}"


@rule
def a_task_commits_with_its_transaction(evidence):
    tasks = {task.label for task in evidence.named("shipped")}
    orders = {event.label for event in evidence.events[Ordered] if event.kept}
    for label in sorted(tasks ^ orders):
        yield f"{label} has {'a task and no order' if label in tasks else 'an order and no task'}"
    for event in evidence.events[Ordered]:
        if not event.kept and event.label in tasks:
            yield f"{event.label} was rolled back, and has a task"
