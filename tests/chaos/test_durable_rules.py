"""The edges of the rules for durable runs, which no trial in test_breakages.py can be made to meet."""

import pytest

from dibs.core.records import Kind, Status
from tests.chaos.history import (
    SERVER,
    STEP_TRIES,
    Held,
    Logged,
    Published,
    Raised,
    Tried,
)
from tests.chaos.test_checker import Story, at, fault


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize("messages", [[1], [], [1, 1], [1, 2]], ids=["once", "lost", "doubled", "no step"])
def test_a_message_must_be_stored_once_with_its_step(story, messages):
    story.done("announcer", channel="news", says=(1, 2), steps={"say 1": 1})
    story.events.append(Logged("news", messages))
    assert story.broken() == (set() if messages == [1] else {"each_message_is_stored_once"})


@pytest.mark.parametrize(
    ("count", "answered", "stepped", "lawful"),
    [
        (1, True, False, True),
        (0, True, False, False),
        (0, False, False, True),
        (2, True, False, False),
        (2, True, True, True),
    ],
)
def test_a_resent_message_must_be_stored_once_unless_the_clock_steps(story, count, answered, stepped, lawful):
    story.events += [Published("news", 7, at(0), False), Published("news", 7, at(2), answered)]
    story.events += [Logged("news", [7] * count), *[fault("clock forward", 1, victim=SERVER)] * stepped]
    assert story.broken() == (set() if lawful else {"each_message_is_stored_once"})


@pytest.mark.parametrize("read", [[1, 2, 3], [1, 3], [1, 2], [1, 2, 2, 3], [2, 1, 3]])
def test_a_reader_must_get_every_message_once_and_in_order(story, read):
    story.done("reader", channel="news").result += read
    story.events.append(Logged("news", [1, 2, 3]))
    assert story.broken() == (set() if read == [1, 2, 3] else {"no_message_is_lost_or_read_twice"})


@pytest.mark.parametrize("hooks", [0, 1, 2, 3])
def test_each_death_must_have_one_hook(story, hooks):
    twice_dead = story.task("doomed", has_hook=True, replays=1)
    twice_dead.status = Status.DEAD_LETTER
    for _ in range(hooks):
        story.done("alert", hook_for=twice_dead.id)
    assert story.broken() == (set() if hooks == 2 else {"one_hook_for_each_death"})


def test_a_task_that_lives_must_have_no_hook(story):
    story.done("alert", hook_for=story.done(has_hook=True).id)
    assert story.broken() == {"one_hook_for_each_death"}


@pytest.mark.parametrize("faults", [0, 1])
@pytest.mark.parametrize("extra", [-2, -1, 0, 1])
def test_a_lost_lease_may_cost_a_step_one_try_and_gains_it_none(story, faults, extra):
    task = story.replaced("stubborn") if faults else story.done("stubborn")
    story.events += [Tried(task.id, "key")] * (STEP_TRIES + extra)
    assert story.broken() == (set() if -faults <= extra <= 0 else {"a_step_keeps_count_of_its_tries"})


@pytest.mark.parametrize("extra", [1, 2])
def test_a_shutdown_gives_back_one_try(story, extra):
    task = story.task("stubborn")
    story.attempt(task, 0, 2, Kind.RELEASED, "Interrupted")
    story.attempt(task, 3, 4, worker="b")
    story.events += [fault("terminate", 1, 2), *[Tried(task.id, "key")] * (STEP_TRIES + extra)]
    assert story.broken() == (set() if extra == 1 else {"a_step_keeps_count_of_its_tries"})


def test_the_tries_of_a_step_must_share_a_key(story):
    task = story.done("stubborn")
    story.events += [Tried(task.id, f"key {number}") for number in range(STEP_TRIES)]
    assert story.broken() == {"a_step_keeps_count_of_its_tries"}


def test_the_limit_of_a_step_must_hold_while_the_claims_do(story):
    story.replaced("caller")
    story.done("caller", ended=9)
    story.done("caller", ended=9)
    story.events += [
        Held("token-1", at(1), at(5)),
        Held("token-3", at(3), at(5)),
        Held("token-4", at(3), at(5)),
    ]
    assert not story.broken()
    story.events.append(Held("token-2", at(3), at(3.5)))
    assert story.broken() == {"no_limit_of_a_step_is_exceeded"}


def test_only_the_handler_may_continue_its_task(story):
    task = story.task()
    story.attempt(task, 0, 1, Kind.CONTINUED)
    story.attempt(task, 2, 3)
    assert story.broken() == {"every_repeat_has_a_cause"}
    story.events.append(Raised("token-1", "Continue", at(1)))
    assert not story.broken()
