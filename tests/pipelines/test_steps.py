import asyncio
import contextlib
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import dibs


@dataclass
class Quote:
    price: Decimal
    at: datetime


QUOTE = Quote(Decimal("9.90"), datetime(2030, 1, 1, tzinfo=UTC))


def test_a_finished_step_is_skipped_by_retries_and_replays_but_not_afresh(queue, app, client):
    calls, broken = [], [True]

    @app.task
    def job() -> int:
        count = dibs.context().step("count", lambda: calls.append(1) or len(calls))
        if broken:
            raise OSError
        return count

    ref = job.enqueue()
    for replay, count in ((None, 1), ({}, 1), ({"fresh": True}, 2)):
        if replay is not None:
            client.replay(ref, **replay)
        with pytest.raises(dibs.TaskFailed):
            queue.finish(ref)
        assert (len(calls), ref.get().attempts) == (count, 3)
    broken.clear()
    client.replay(ref)
    assert queue.finish(ref) == 2
    client.replay(ref)
    assert queue.finish(ref) == 3


def test_each_step_has_a_key_of_its_own_that_never_changes(queue, app, client):
    seen = []

    def note(where):
        seen.append((dibs.context().id, where, dibs.context().idempotency_key))
        if where == "b":
            raise OSError

    @app.task
    def job():
        dibs.context().step("a", note, "a")
        note("outside")
        dibs.context().step("b", note, "b")

    first, _ = job.enqueue(), job.enqueue()
    queue.advance(60)
    client.replay(first, fresh=True)
    queue.advance(60)
    assert len(seen) == 21
    assert len(set(seen)) == len({key for *_, key in seen}) == 6


def test_children_are_stored_with_their_step_and_once(queue, app, client):
    @app.task
    def child(n: int) -> Quote:
        return QUOTE

    def spawn() -> list[dibs.TaskRef[Quote]]:
        with app.batch():
            refs = [child.enqueue(1)]
        client.enqueue("child", {"n": 2})
        assert client.count(name="child") == 0
        if dibs.context().attempt == 1:
            raise OSError
        return refs

    @app.task
    def parent() -> list[Quote]:
        ctx = dibs.context()
        refs = [*ctx.step("spawn", spawn), ctx.step("one", child.enqueue, 3)]
        refs += ctx.step("untyped", lambda: {"refs": [child.enqueue(4)]})["refs"]
        if ctx.attempt == 2:
            raise OSError
        return ctx.gather("all", refs)

    assert queue.finish(parent.enqueue()) == [QUOTE] * 3
    assert sorted(task.payload["n"] for task in client.list(name="child")) == [1, 2, 3, 4]


def test_a_unique_child_is_answered_by_its_holder_on_every_run(queue, app):
    @app.task(unique="index", delay=10)
    def index() -> str:
        return dibs.context().id

    @app.task
    def parent() -> list[str]:
        return dibs.context().gather("it", [dibs.context().step("spawn", index.enqueue)])

    holder = index.enqueue()
    assert queue.finish(parent.enqueue()) == [holder.id]


def test_a_direct_call_inside_a_step_adds_its_children_to_that_step(queue, app, client):
    @app.task
    def child(): ...

    @app.task
    def helper():
        dibs.context().step("spawn", child.enqueue)
        raise OSError

    @app.task
    def parent():
        dibs.context().step("help", helper)

    with pytest.raises(dibs.TaskFailed, match="OSError"):
        queue.finish(parent.enqueue())
    assert client.count(name="child") == 0


def test_a_value_is_decoded_by_its_annotation_on_the_first_run_too(queue, app):
    seen = []

    def quote() -> Quote:
        return QUOTE

    def price() -> float:
        return 1

    @app.task
    def job():
        step = dibs.context().step
        seen.append(repr([step("a", quote), step("b", lambda: (1, b"x"), type=tuple[int, bytes])]))
        seen.append(repr(step("c", price)))
        dibs.context().sleep("nap", 1)

    queue.finish(job.enqueue())
    assert seen == [repr([QUOTE, (1, b"x")]), "1.0"] * 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "cannot be stored: object"),
        (QUOTE, "is a Quote.*step's type="),
        ({"a": (QUOTE,)}, "holds one"),
    ],
)
def test_a_value_that_cannot_be_kept_is_not_made_again(queue, app, value, message):
    @app.task
    def job():
        dibs.context().step("quote", lambda: value)

    with pytest.raises(dibs.TaskFailed, match=f"'step:quote' .*{message}") as failure:
        queue.finish(job.enqueue())
    assert failure.value.task.attempts == 1


async def nothing(): ...


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda ctx: [ctx.step("a", int) for _ in "12"], "step 'a' is used twice"),
        (lambda ctx: [ctx.sleep("a", 0) for _ in "12"], "sleep 'a' is used twice"),
        (lambda ctx: ctx.step("a", lambda: ctx.sleep("b", 1)), "cannot wait inside"),
        (lambda ctx: ctx.step("a", lambda: ctx.receive("b")), "cannot wait inside"),
        (lambda ctx: ctx.step("a", lambda: ctx.gather("b", [])), "cannot wait inside"),
        (lambda ctx: ctx.step("a", nothing), "astep"),
        (lambda ctx: ctx.step("a", 5), "expected a function"),
        (lambda ctx: ctx.step("", int), "name"),
        (lambda ctx: ctx.gather("a", ctx.id), "expected a list"),
        (lambda ctx: ctx.gather("a", ["f" * 32]), "TaskNotFound"),
    ],
)
def test_misuse_is_named(queue, app, misuse, message):
    job = app.task(name="job", max_attempts=1)(lambda: misuse(dibs.context()))
    with pytest.raises(dibs.TaskFailed, match=message):
        queue.finish(job.enqueue())


def test_once_its_claim_is_refused_a_handler_starts_no_more_steps(queue, app, client):
    effects = []

    @app.task
    def job():
        ctx = dibs.context()
        with contextlib.suppress(dibs.LeaseLost):
            ctx.step("first", lambda: client.cancel(ctx.id) and None)
        ctx.step("second", effects.append, 1)

    ref = job.enqueue()
    queue.run_until_idle()
    assert (ref.get().status, effects, client.inspect(ref).steps) == ("cancelled", [], [])


def test_concurrent_steps_keep_their_own_keys_and_children(queue, app, client):
    @app.task
    def child(n: int): ...

    @app.task
    async def parent() -> list[str]:
        ctx, together = dibs.context(), asyncio.Barrier(3)

        async def branch(n: int) -> str:
            if ctx.attempt == 1:
                await together.wait()
            await child.aenqueue(n)
            if (ctx.attempt, n) == (1, 1):
                raise OSError
            return ctx.idempotency_key

        return await asyncio.gather(*(ctx.astep(f"b{n}", branch, n) for n in range(3)))

    assert len(set(queue.finish(parent.enqueue()))) == 3
    assert sorted(task.payload["n"] for task in client.list(name="child")) == [0, 1, 2]


@pytest.mark.parametrize("group", [False, True])
def test_a_step_that_outlasts_a_failing_neighbour_is_kept(queue, app, group):
    starts, begun = [], threading.Event()

    def slow() -> None:
        starts.append(1)
        begun.set()
        threading.Event().wait(0.1)

    async def fail():
        await asyncio.to_thread(begun.wait)
        if dibs.context().attempt == 1:
            raise OSError

    @app.task(backoff=0)
    async def job():
        both = dibs.context().astep("slow", slow), fail()
        if not group:
            await asyncio.gather(*both)
            return
        async with asyncio.TaskGroup() as tasks:
            for one in both:
                tasks.create_task(one)

    queue.finish(job.enqueue())
    assert starts == [1]


def test_a_timeout_stops_a_step_that_its_handler_left_running(queue, app):
    @app.task(timeout=0.3, max_attempts=1)
    async def job():
        begun = asyncio.Event()

        async def endless():
            begun.set()
            await asyncio.Event().wait()

        async def fail():
            await begun.wait()
            raise OSError

        await asyncio.gather(dibs.context().astep("endless", endless), fail())

    with pytest.raises(dibs.TaskFailed):
        queue.finish(job.enqueue())


def test_a_wait_in_a_task_group_lets_the_steps_beside_it_finish(queue, app, client):
    events = []

    async def ask():
        events.append("asking")
        await asyncio.sleep(0.05)
        events.append("asked")

    @app.task
    async def job() -> int:
        async with asyncio.TaskGroup() as group:
            answer = group.create_task(dibs.context().areceive("answer", int))
            group.create_task(dibs.context().astep("ask", ask))
        return answer.result()

    ref = job.enqueue()
    queue.run_until_idle()
    assert (ref.get().status, ref.get().attempts, events) == ("waiting", 0, ["asking", "asked"])
    client.signal(ref, "answer", 42)
    assert (queue.finish(ref), events) == (42, ["asking", "asked"])


def test_a_coroutine_that_a_plain_function_returns_is_run_with_its_steps_waits_and_timeout(queue, app):
    async def work(hangs):
        number = await dibs.context().astep("count", len, "abc")
        await dibs.context().asleep("nap", 5)
        if hangs:
            await asyncio.Event().wait()
        return number

    job = app.task(name="job", max_attempts=1)(lambda hangs: work(hangs))
    assert queue.finish(job.enqueue(False)) == 3
    with pytest.raises(dibs.TaskFailed, match="past its timeout"):
        queue.finish(job.using(timeout=0.5).enqueue(True))
