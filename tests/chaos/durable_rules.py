"""The rules for channels, streams, failure hooks, cancelled trees and the options of steps."""

from collections import Counter

from dibs.core.records import Kind, Rule, Status
from tests.chaos.causes import PLANNED
from tests.chaos.history import (
    BOOTH_SLOTS,
    STEP_TRIES,
    STORY,
    Felled,
    Held,
    Logged,
    Published,
    Streamed,
    Tried,
    grouped,
)
from tests.chaos.rules import rule, too_many


@rule
def each_message_is_stored_once(evidence):
    stored = {event.channel: Counter(event.messages) for event in evidence.events[Logged]}
    for task in evidence.named("announcer"):
        for message in task.says:
            count = stored[task.channel][message]
            if count != (f"say {message}" in task.steps):
                yield f"{task.channel} holds {count} of {message}, and {task.id} has {sorted(task.steps)}"
    sendings = grouped(evidence.events[Published], lambda event: (event.channel, event.message))
    for (channel, message), events in sendings.items():
        began, ended = min(event.at for event in events), max(event.at for event in events)
        most = 1 + evidence.repeats(began, ended)
        count = stored[channel][message]
        if not any(event.answered for event in events) <= count <= most:
            yield f"{channel} holds {count} of {message}, which a producer published"


@rule
def no_message_is_lost_or_read_twice(evidence):
    stored = {event.channel: event.messages for event in evidence.events[Logged]}
    for task in evidence.named("reader"):
        if task.result:
            read, messages = task.result[1:], stored[task.channel]
            if read != messages[: len(read)] or set(read) != set(messages):
                yield f"{task.id} read {read}, and {task.channel} holds {messages}"


@rule
def a_finished_stream_has_each_chunk_once(evidence):
    for event in evidence.events[Streamed]:
        if evidence.tasks[event.id].status is Status.COMPLETED and event.chunks != STORY:
            yield f"{'a live' if event.live else 'a late'} reader of {event.id} was left with {event.chunks}"


@rule
def one_hook_for_each_death(evidence):
    hooks = grouped((task for task in evidence.tasks.values() if task.hook_for), lambda task: task.hook_for)
    for task in evidence.tasks.values():
        deaths = task.replays + (task.status is Status.DEAD_LETTER) if task.has_hook else 0
        if len(hooks[task.id]) != deaths:
            yield f"{task.name} {task.id} died {deaths} times, and has {len(hooks[task.id])} hooks"
        if task.hook_for and task.status is not Status.COMPLETED:
            yield f"the hook {task.id} is left {task.status}"


@rule
def no_descendant_outlives_a_cancel(evidence):
    # Labels give the tree, so that this does not rest on the store's own links.
    trees = grouped(evidence.named("trunk", "branch"), lambda task: task.label.partition("~")[0])
    for felled in evidence.events[Felled]:
        for task in trees[evidence.tasks[felled.id].label]:
            # A task that is spawned after the cancel is stored as cancelled.
            never_ran = task.status is Status.CANCELLED and not task.attempts
            if not (never_ran or (task.status.final and task.finished_at <= felled.at)):
                yield f"{task.id} ({task.label}) outlived the cancel of its root, and is {task.status}"


@rule
def a_step_keeps_count_of_its_tries(evidence):
    for task_id, tries in grouped(evidence.events[Tried], lambda event: event.id).items():
        task = evidence.tasks[task_id]
        ended = (a for a in task.attempts if a.kind not in (Kind.COMPLETED, Kind.UNSTARTED))
        cut_short = [attempt for attempt in ended if evidence.causes.of(attempt) != PLANNED]
        # A claim that a fault has ended may have counted one try that it never made. A try that a shutdown
        # cancels is not counted, as docs/reference/step-options.md says.
        uncounted = sum(bool(evidence.causes.terminated(attempt)) for attempt in cut_short)
        if task.status.final and not STEP_TRIES - len(cut_short) <= len(tries) <= STEP_TRIES + uncounted:
            yield f"{task_id} tried its step {len(tries)} times, with {len(cut_short)} interruptions"
        if len({event.key for event in tries}) > 1:
            yield f"the tries of {task_id} had different idempotency keys"


@rule
def no_limit_of_a_step_is_exceeded(evidence):
    # A permit ends with its claim, even if the step goes on.
    held = (event for event in evidence.events[Held] if event.token in evidence.attempts)
    spans = [(event.began, min(event.ended, evidence.attempts[event.token].ended)) for event in held]
    yield from too_many(Rule("booth", BOOTH_SLOTS), spans)
