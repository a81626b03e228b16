import asyncio
import contextlib
from decimal import Decimal

import pytest

import dibs


def test_a_sleep_holds_no_slot_and_uses_no_attempt(queue, app, client, elapsed):
    runs = []

    @app.task(max_attempts=1, expires=5, limit=dibs.Limit("one", concurrency=1))
    def job(name: str):
        runs.append((name, elapsed()))
        with contextlib.suppress(Exception):
            dibs.context().sleep("first", 3600)
        dibs.context().sleep("second", 60)

    first, second = job.enqueue("a"), job.enqueue("b")
    queue.advance(3599)
    assert (client.explain(first).reason, first.get().attempts) == ("sleeping", 0)
    queue.finish(second)
    assert runs == [(name, at) for at in (0, 3600, 3660) for name in "ab"]


def test_a_sleep_keeps_the_length_that_it_began_with(queue, app, elapsed):
    lengths = iter([10, 500, 500])

    @app.task
    async def job():
        await dibs.context().asleep("jittered", next(lengths))

    queue.finish(job.enqueue())
    assert elapsed() == 10


@pytest.mark.parametrize("early", [False, True])
def test_a_signal_is_received_typed_whenever_it_is_sent(queue, app, client, early):
    @app.task(max_attempts=1)
    def job() -> Decimal:
        assert dibs.context().receive("go") is None
        return dibs.context().receive("price", Decimal) * 2

    ref = job.enqueue()
    if not early:
        queue.advance(86_400)
        assert (ref.get().status, client.explain(ref).reason) == ("waiting", "signal")
    client.signal(ref, "price", "1.10")
    client.signal(ref, "go")
    assert queue.finish(ref) == Decimal("2.20")


def test_a_signal_that_does_not_fit_can_be_sent_again(queue, app, client):
    job = app.task(name="job")(lambda: dibs.context().receive("count", int))
    ref = job.enqueue()
    client.signal(ref, "count", "many")
    queue.advance(60)
    assert (ref.get().status, "does not fit" in ref.get().error.message) == ("waiting", True)
    client.signal(ref, "count", 3)
    assert queue.finish(ref) == 3


def test_a_task_that_died_of_a_timeout_waits_again_when_replayed(queue, app, client, elapsed):
    job = app.task(name="job", max_attempts=1)(lambda: dibs.context().receive("approval", timeout=600))
    ref = job.enqueue()
    with pytest.raises(dibs.TaskFailed, match="TimeoutError"):
        queue.finish(ref)
    assert elapsed() == 600
    client.replay(ref)
    queue.advance(599)
    client.signal(ref, "approval", "yes")
    assert queue.finish(ref) == "yes"


@pytest.mark.parametrize("acted", [False, True])
def test_a_timeout_that_the_handler_dealt_with_stands_through_a_replay(queue, app, client, acted):
    broken = [True]

    @app.task(max_attempts=1)
    def job() -> str:
        try:
            return dibs.context().receive("approval", timeout=600)
        except TimeoutError:
            if acted:
                dibs.context().step("refund", int)
                assert not broken
        assert not broken
        return "refunded"

    ref = job.enqueue()
    queue.advance(600)
    broken.clear()
    client.replay(ref)
    with pytest.raises(dibs.InvalidState, match="timed out"):
        client.signal(ref, "approval", "shipped")
    assert queue.finish(ref, within=0) == "refunded"


@pytest.mark.parametrize("how", ["caught", "finally", "gathered", "returned"])
def test_nothing_gets_past_a_wait_that_is_not_over(queue, app, client, how):
    published = []

    def caught():
        with contextlib.suppress(BaseException):
            dibs.context().receive("approval")
        if how == "caught":
            dibs.context().step("publish", published.append, 1)

    def final():
        try:
            dibs.context().receive("approval")
        finally:
            dibs.context().step("publish", published.append, 1)

    async def gathered():
        await asyncio.gather(dibs.context().areceive("approval"), return_exceptions=True)
        await dibs.context().astep("publish", published.append, 1)

    ref = app.task({"finally": final, "gathered": gathered}.get(how, caught)).enqueue()
    queue.run_until_idle()
    assert (ref.get().status, published) == ("waiting", [])
    client.signal(ref, "approval")
    queue.finish(ref)
    assert published == ([] if how == "returned" else [1])


def test_a_real_failure_beside_a_wait_is_a_failure(queue, app):
    @app.task(max_attempts=1)
    async def job():
        (suspension,) = await asyncio.gather(dibs.context().asleep("nap", 5), return_exceptions=True)
        raise BaseExceptionGroup("both", [suspension, OSError()])

    with pytest.raises(dibs.TaskFailed, match="both"):
        queue.finish(job.enqueue(), within=0)


@pytest.fixture
def square(app):
    @app.task(max_attempts=1)
    def square(n: int) -> Decimal:
        square.runs.append(n)
        if n in square.broken:
            raise OSError(n)
        return Decimal(n * n)

    square.runs, square.broken = [], set()
    return square


def test_gather_keeps_order_and_needs_no_second_slot(queue, app, square):
    @app.task(max_attempts=1)
    async def parent() -> list[Decimal]:
        ctx = dibs.context()
        refs = await ctx.astep("spawn", lambda: [square.using(delay=9 - n).enqueue(n) for n in range(3)])
        assert await ctx.agather("none", []) == []
        return await ctx.agather("all", [*refs, refs[1].id])

    assert queue.finish(parent.enqueue()) == [0, 1, 4, 1]
    assert square.runs == [2, 1, 0]


def test_gather_can_return_failures(queue, app, square):
    square.broken.add(1)

    @app.task
    def parent(refs: list[dibs.TaskRef[Decimal]]) -> list[str]:
        return [type(x).__name__ for x in dibs.context().gather("all", refs, return_exceptions=True)]

    assert queue.finish(parent.enqueue([square.enqueue(1), square.enqueue(2)])) == ["TaskFailed", "Decimal"]


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_replaying_the_dead_children_revives_all_that_gathered_them(
    queue, app, client, square, order, wrapped
):
    square.broken.update(order)

    @app.task
    def parent() -> Decimal:
        ctx = dibs.context()
        refs = ctx.step("spawn", lambda: [square.using(key=str(n)).enqueue(n) for n in (1, 2, 3)])
        try:
            return sum(ctx.gather("all", refs))
        except dibs.TaskFailed as error:
            if wrapped:
                raise dibs.Fatal("a branch died") from error
            raise

    @app.task
    def root() -> Decimal:
        return dibs.context().gather("it", [dibs.context().step("spawn", parent.enqueue)])[0]

    @app.task
    def report(total: Decimal) -> str:
        return f"total {total}"

    ref = report.enqueue(root.enqueue().output)
    for n in order:
        queue.advance(60)
        assert ref.get().status == "upstream_failed"
        square.broken.remove(n)
        client.replay(client.list(name="square", key=str(n)).items[0])
    queue.advance(60)
    assert ref.result(0) == "total 14"
    assert sorted(square.runs) == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("through", ["itself", "after", "gather"])
def test_a_gather_that_would_never_end_is_refused(queue, app, through):
    @app.task(max_attempts=1)
    def child(parent_id: str):
        dibs.context().gather("parent", [parent_id])

    @app.task(max_attempts=1)
    def parent():
        ctx = dibs.context()
        spawn = child.using(after=ctx.id if through == "after" else None).enqueue
        ctx.gather("child", [ctx.id if through == "itself" else ctx.step("spawn", spawn, ctx.id)])

    with pytest.raises(dibs.TaskFailed, match="neither could end"):
        queue.finish(parent.enqueue())


def test_a_blocking_result_in_a_handler_warns_and_names_gather(queue, app, square):
    done = square.enqueue(3)

    @app.task
    def blocking() -> Decimal:
        return done.result()

    @app.task
    async def awaiting() -> Decimal:
        return await done.aresult()

    for handler in (blocking, awaiting):
        with pytest.warns(RuntimeWarning, match=r"ctx\.gather") as caught:
            assert queue.finish(handler.enqueue()) == 9
        assert [warning.filename for warning in caught if "gather" in str(warning.message)] == [__file__]
