import pytest

import dibs
from dibs import InvalidState, NewTask
from dibs.client.writer import alone
from dibs.core.writes import NewStep, Write


def bury(client, task):
    client.fail(task, client.claim(names=[task.name]).token, "no", retry=False)


def finish(client, task, result=None):
    client.complete(task, client.claim(names=[task.name]).token, result)


def test_a_cancelled_task_keeps_the_reason_and_is_never_claimed(client):
    task = client.enqueue("job")
    cancelled = client.cancel(task.id, reason="order withdrawn")
    assert (cancelled.status, cancelled.error.message) == ("cancelled", "order withdrawn")
    assert client.cancel(task.id, reason="again") == cancelled
    assert client.claim() is None


def test_a_completed_task_cannot_be_cancelled(client):
    task = client.enqueue("job")
    finish(client, task, 7)
    with pytest.raises(InvalidState, match="completed already"):
        client.cancel(task)
    assert client.result(task) == 7


def test_cancelling_a_running_task_tells_its_holder_and_takes_no_outcome(client):
    task = client.enqueue("job")
    token = client.claim().token
    assert client.cancel(task).status == "cancelled"
    for write in (client.renew, client.complete):
        with pytest.raises(dibs.LeaseLost, match="cancelled"):
            write(task, token)
    assert (client.get(task).status, client.get(task).result) == ("cancelled", None)


@pytest.mark.parametrize("ending", ["stops", "lease ends"])
@pytest.mark.parametrize("successor", ["replay", "unique", "limit"])
def test_nothing_takes_a_cancelled_runs_place_until_it_has_stopped(frozen, clock, successor, ending):
    options = {"unique": {"unique": "u"}, "limit": {"limit": dibs.Limit("l", 1)}}.get(successor, {})
    task = frozen.enqueue("job", **options)
    token = frozen.claim(lease=10).token
    frozen.cancel(task)
    following = frozen.replay(task) if successor == "replay" else frozen.enqueue("job", **options)
    assert frozen.claim() is None
    if ending == "stops":
        with pytest.raises(dibs.LeaseLost):
            frozen.complete(task, token)
    else:
        clock.advance(11)
    assert frozen.claim().task.id == following.id


def test_replay_resets_the_attempts_and_revives_what_was_stopped(client):
    parent = client.enqueue("parent")
    child = client.enqueue("child", after=parent)
    bury(client, parent)
    with pytest.raises(InvalidState, match="replay that one"):
        client.replay(child)

    again = client.replay(parent)
    assert (again.status, again.attempts, again.error) == ("queued", 0, None)
    assert client.get(child).status == "waiting"
    finish(client, parent)
    assert client.claim().task.id == child.id


@pytest.mark.parametrize(
    ("end", "fresh", "kept"), [("fail", False, 1), ("fail", True, 0), ("complete", False, 0)]
)
def test_replay_keeps_steps_unless_fresh_or_completed(client, end, fresh, kept):
    task = client.enqueue("job", max_attempts=1)
    token = client.claim().token
    client._session.store.write(alone(Write(task.id, token, steps=[NewStep("step:outline", b"1")])))
    getattr(client, end)(task, token, "said")
    client.replay(task, fresh=fresh)
    assert [(step.name, step.value) for step in client.inspect(task).steps] == [("outline", 1)] * kept


def test_replay_is_refused_with_its_cause(client):
    with pytest.raises(InvalidState, match="queued, not final"):
        client.replay(client.enqueue("idle"))

    dead = client.enqueue("dead", unique="u")
    bury(client, dead)
    client.enqueue("holder", unique="u")
    with pytest.raises(InvalidState, match="unique"):
        client.replay(dead)

    parent = client.enqueue("parent")
    client.enqueue("child", after=parent)
    finish(client, parent, 7)
    with pytest.raises(InvalidState, match="needs its present result"):
        client.replay(parent)
    assert client.result(parent) == 7


def test_a_replay_repeated_with_its_request_id_runs_the_task_once_more(client):
    task = client.enqueue("job")
    bury(client, task)
    client.replay(task, request_id="r")
    bury(client, task)
    assert client.replay(task, request_id="r").status == "dead_letter"


def test_purge_takes_only_final_tasks_of_the_status_and_age(frozen, clock):
    old, dead, new, idle = frozen.enqueue_many(map(NewTask, ["old", "dead", "new", "idle"]))
    finish(frozen, old)
    bury(frozen, dead)
    clock.advance(100)
    finish(frozen, new)
    assert frozen.purge(status="completed", older_than=50) == 1
    assert frozen.get_many([old]) == [None]
    with pytest.raises(dibs.InvalidTask, match="status: queued"):
        frozen.purge(status="queued")
    assert frozen.purge() == 2
    assert frozen.list().items == [idle]


def test_purge_takes_a_key_as_the_other_changes_do(client):
    first, second = (client.enqueue("job", key=key) for key in ("a", "b"))
    client.cancel_many()
    assert client.purge(key="a") == 1
    assert [task and task.id for task in client.get_many([first, second])] == [None, second.id]


def test_purge_spares_a_result_that_is_needed_and_takes_a_whole_dead_graph(client):
    parent = client.enqueue("parent")
    child = client.enqueue("child", after=parent)
    client.enqueue("grandchild", after=child)
    finish(client, parent)
    assert client.purge() == 0
    bury(client, child)
    assert client.purge("completed") == 0
    assert client.purge() == 3


def test_changes_by_filter_go_past_one_page_and_spare_the_rest(client):
    client.enqueue_many([NewTask("a", queue="q")] * 1_100 + [NewTask("b", queue="q"), NewTask("a")])
    assert client.cancel_many(queue="q", name="a", reason="all of them") == 1_100
    assert client.replay_many() == 0
    assert client.replay_many("cancelled") == 1_100
    assert client.cancel_many("queued", name="a") == 1_101
    assert client.purge(queue="q") == 1_100
    assert [(task.name, task.status) for task in client.list()] == [("a", "cancelled"), ("b", "queued")]


def test_cancel_many_reaches_every_unfinished_status(client):
    retrying, running, _ = client.enqueue_many([NewTask("job")] * 3)
    client.enqueue("job", after=running)
    client.fail(retrying, client.claim_many(2)[0].token, "no")
    assert client.cancel_many() == client.count("cancelled") == 4


def test_changes_by_key(client):
    client.enqueue_many([NewTask("a", key="k"), NewTask("b", key="k"), NewTask("a", key="other")])
    assert client.cancel_many(key="k") == 2
    assert client.replay_many("cancelled", name="b", key="k") == 1
    assert [(task.name, task.key) for task in client.list("cancelled")] == [("a", "k")]


@pytest.mark.parametrize(
    ("pause", "left"),
    [
        ({"queue": "x"}, ["ya", "yb"]),
        ({"name": "a"}, ["xb", "yb"]),
        ({"queue": "x", "name": "a"}, ["xb", "ya", "yb"]),
        ({}, []),
    ],
)
def test_a_pause_holds_its_lanes_until_resumed(client, pause, left):
    client.enqueue_many(NewTask(name, queue=queue) for queue in "xy" for name in "ab")
    client.pause(**pause)
    assert [lane.queue + lane.name for lane in client.stats().lanes if not lane.paused] == left
    assert [claim.task.queue + claim.task.name for claim in client.claim_many(9)] == left
    client.resume(**pause)
    assert len(client.claim_many(9)) == 4 - len(left)


def test_an_exact_resume_lifts_that_one_pause(client):
    for pause in ({}, {"queue": "x"}, {"queue": "x", "name": "a"}):
        client.pause(**pause)
    client.resume(exact=True)
    client.resume("x", exact=True)
    assert [(pause.queue, pause.name) for pause in client.stats().pauses] == [("x", "a")]


def test_a_signal_is_kept_and_can_be_sent_once(client):
    task = client.enqueue("job")
    for _ in range(2):
        client.signal(task, "approval", {"by": "ann"})
    with pytest.raises(InvalidState, match="another value"):
        client.signal(task, "approval", {"by": "bo"})
    assert [(s.kind, s.name, s.value) for s in client.inspect(task).steps] == [
        ("signal", "approval", {"by": "ann"})
    ]
    client.cancel(task)
    with pytest.raises(InvalidState, match="has ended"):
        client.signal(task, "other")
