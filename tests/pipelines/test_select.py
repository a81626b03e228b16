"""`select` and a gather with a timeout: the earliest event wins, and the losers are left as they were."""

import asyncio
from collections import Counter

import pytest

import dibs
from dibs.client import admin

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def child(app):
    @app.task(max_attempts=1)
    def child(seconds: int, fails: bool = False) -> int:
        dibs.context().sleep("work", seconds)
        if fails:
            raise ValueError("no luck")
        return seconds

    return child


@pytest.mark.stores("memory", "redis", "postgres")
@pytest.mark.parametrize("order", ["signal channel task", "channel task signal", "task signal channel"])
def test_the_earliest_wins_and_nothing_else_is_consumed(queue, app, client, order):
    @app.task
    def job(other: str):
        ctx = dibs.context()
        won = ctx.select("first", signals={"go": int}, channels=["box"], tasks=[other])
        ctx.sleep("nap", 1)
        return won.kind, won.source, won.value, ctx.receive("go"), ctx.select("rest", channels="box").value

    other = client.enqueue("elsewhere")
    ref = job.enqueue(other.id)
    queue.run_until_idle()
    assert client.explain(ref) == dibs.Explanation(
        "select",
        "It waits for the first of: the signal 'go', a message on the channel 'box', the end of elsewhere "
        f"{other.id} (queued).",
    )
    for kind in order.split():
        queue.jump(1)
        if kind == "signal":
            client.signal(ref, "go", 1)
        elif kind == "channel":
            client.publish("box", 2)
        else:
            client.complete(other, client.claim(names=["elsewhere"]).token, 3)
    client.publish("box", "next")
    assert (
        queue.finish(ref)
        == {
            "signal": ["signal", "go", 1, 1, 2],
            "channel": ["channel", "box", 2, 1, "next"],
            "task": ["task", other.id, 3, 1, 2],
        }[order.split()[0]]
    )


def test_a_timeout_beats_later_events_and_closes_no_signal(queue, app, client):
    @app.task
    async def job():
        ctx = dibs.context()
        with pytest.raises(TimeoutError):
            await ctx.aselect("first", signals=["go"], timeout=10)
        return await ctx.areceive("go")

    ref = job.enqueue()
    queue.run_until_idle()
    assert "times out in 10 s" in client.explain(ref).message
    queue.jump(11)
    client.signal(ref, "go", "late")
    assert queue.finish(ref) == "late"


def test_a_signal_that_came_while_the_handler_ran_is_seen(queue, app, client):
    @app.task
    def job():
        ctx = dibs.context()
        with pytest.raises(TimeoutError):
            ctx.select("look", signals=["b", "a"], timeout=0)
        client.signal(ctx.id, "a")
        client.signal(ctx.id, "b")
        return ctx.select("look again", signals=["b", "a"], timeout=0).source

    assert queue.finish(job.enqueue()) == "a"


def test_a_failed_task_wins_and_stays_failed_for_later_runs(queue, app, client, child):
    @app.task
    def job():
        ctx = dibs.context()
        ref = ctx.step("spawn", child.enqueue, 1, fails=True)
        won = ctx.select("first", tasks=[ref])
        ctx.step("replay", lambda: client.replay(ref).id)
        ctx.receive("go")
        return won.source == ref, type(won.value).__name__, won.value.task.error.message

    ref = job.enqueue()
    queue.advance(5)
    client.signal(ref, "go")
    assert queue.finish(ref) == [True, "TaskFailed", "no luck"]


@pytest.mark.stores("memory", "redis", "postgres")
@pytest.mark.parametrize("wait", ["select", "gather"])
def test_the_losers_do_not_hold_up_a_later_gather(queue, app, child, elapsed, wait):
    @app.task
    def job():
        ctx = dibs.context()
        quick, slow, other = ctx.step("spawn", lambda: [child.enqueue(n) for n in (1, 1_000, 10)])
        if wait == "select":
            assert ctx.select("first", tasks=[slow, quick]).value == 1
        else:
            with pytest.raises(TimeoutError, match="the gather 'both' timed out"):
                ctx.gather("both", [quick, slow], timeout=5)
        return ctx.gather("other", [other], timeout=60)

    assert queue.finish(job.enqueue()) == [10]
    assert elapsed() == 10


def test_a_gather_keeps_its_timeout_when_the_tasks_end_late(queue, app, client):
    @app.task
    def job(other: str):
        ctx = dibs.context()
        try:
            found = ctx.gather("all", [other], timeout=5)
        except TimeoutError:
            found = "timed out"
        ctx.sleep("nap", 1)
        return found

    other = client.enqueue("elsewhere")
    ref = job.enqueue(other.id)
    queue.run_until_idle()
    queue.jump(6)
    client.complete(other, client.claim(names=["elsewhere"]).token)
    assert queue.finish(ref) == "timed out"


def test_a_gather_beside_a_select_waits_only_for_its_own_tasks(queue, app, child, elapsed):
    @app.task
    async def job():
        ctx = dibs.context()
        first, second, slow = await ctx.astep("spawn", lambda: [child.enqueue(n) for n in (1, 2, 1_000)])
        found, won = await asyncio.gather(
            ctx.agather("one", [first]), ctx.aselect("any", tasks=[slow, second])
        )
        return found, won.value

    assert queue.finish(job.enqueue()) == [[1], 2]
    assert elapsed() == 2


def test_a_loop_of_selects_makes_a_few_store_calls_for_each_turn(queue, app, child, monkeypatch):
    calls = Counter()
    for name in ("watch", "statuses", "get"):
        method = getattr(app._session.store, name)
        counted = lambda *args, _name=name, _method=method, **kwargs: (  # noqa: E731
            calls.update([_name]) or _method(*args, **kwargs)
        )
        monkeypatch.setattr(app._session.store, name, counted)

    @app.task
    def job():
        ctx, order = dibs.context(), []
        left = ctx.step("spawn", lambda: [child.enqueue(n) for n in range(20, 0, -1)])
        while left:
            won = ctx.select(f"of {len(left)}", tasks=left)
            left.remove(won.source)
            order.append(won.value)
        return order

    ref = job.enqueue()
    queue.advance(20)
    assert calls == {"watch": 20, "statuses": 40, "get": 40}
    assert ref.result(0) == list(range(1, 21))


def test_a_resumed_select_that_lacks_its_winner_is_a_dead_letter(queue, app, client):
    channels = iter(["a", "b"])

    @app.task
    def job():
        dibs.context().select("first", channels=[next(channels)])
        dibs.context().sleep("nap", 1)

    client.publish("a", 1)
    with pytest.raises(dibs.TaskFailed, match="channel 'a', which it no longer waits for"):
        queue.finish(job.enqueue())


def test_a_signal_that_does_not_fit_can_be_sent_again(queue, app, client):
    @app.task
    def job():
        with pytest.raises(dibs.InvalidTask, match="the signal 'go' is 'seven', which does not fit"):
            dibs.context().select("first", {"go": int})
        return dibs.context().select("first", {"go": int}).value

    ref = job.enqueue()
    client.signal(ref, "go", "seven")
    queue.run_until_idle()
    assert "go" in admin.awaited_signals(client, ref.id)
    client.signal(ref, "go", 7)
    assert queue.finish(ref) == 7


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "nothing to wait for"),
        ({"tasks": "abc"}, "tasks: expected a list"),
        ({"signals": 5}, "signals: "),
    ],
)
def test_bad_arguments_are_refused(app, given, words):
    with pytest.raises(dibs.InvalidTask, match=words):
        app.task(name="job")(lambda: dibs.context().select("first", **given))()
