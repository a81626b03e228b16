import asyncio
import dataclasses
import enum
import math
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from threading import get_ident
from typing import Any

import msgspec
import pydantic
import pytest

import dibs


@dataclasses.dataclass
class Line:
    sku: str
    price: Decimal


class Order(msgspec.Struct):
    lines: list[Line]


class Customer(pydantic.BaseModel):
    name: str
    since: datetime


class Colour(enum.Enum):
    RED = "red"


WHEN = datetime(2030, 1, 2, 3, 4, 5, 6, tzinfo=UTC)
VALUES = [
    (datetime, WHEN),
    (uuid.UUID, uuid.UUID(int=7)),
    (Decimal, Decimal("0.10")),
    (bytes, b"\0\xff"),
    (tuple[int, str], (1, "a")),
    (dict[int, str], {1: "a"}),
    (set[int], {1, 2}),
    (Colour, Colour.RED),
    (Order, Order([Line("a", Decimal("1.50"))])),
    (Customer, Customer(name="é", since=WHEN)),
    (list[Customer] | None, [Customer(name="a", since=WHEN)]),
    (int, 2**70),
    (str, "\0 \U0001f600"),
    (Any, {"a": [1, 2.5, None, True]}),
]


def drain(app):
    dibs.Worker(app).run(until_idle=True)


def test_every_annotated_value_comes_back_equal(app):
    refs, seen = [], {}
    for index, (annotation, value) in enumerate(VALUES):

        def echo(value, index):
            seen[index] = value
            return value

        echo.__annotations__ = {"value": annotation, "return": annotation}
        refs.append(app.task(name=f"echo{index}")(echo).enqueue(value, index))
    drain(app)
    for index, (_, value) in enumerate(VALUES):
        assert (seen[index], refs[index].result(0)) == (value, value)
        assert type(seen[index]) is type(refs[index].result(0)) is type(value)


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "argument 'order' of 'charge' is missing"),
        ((1,), {"order": 2}, "argument 'order' of 'charge' is given twice"),
        ((1,), {"pence": 2}, "argument 'pence' of 'charge' is unknown"),
        ((1, 2, 3, 4), {}, "takes 3 positional"),
        (("1",), {}, "argument 'order' of 'charge' does not fit"),
        ((True,), {}, "argument 'order' of 'charge' does not fit"),
        ((1, math.nan), {}, "argument 'rate' of 'charge' is nan"),
        ((1,), {"note": (1, 2)}, "argument 'note' of 'charge' is a tuple"),
        ((1,), {"note": WHEN}, "argument 'note' of 'charge' is a datetime"),
        ((1,), {"note": "x" * 2_000_000}, "over the 1 MB limit"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_stored(app, args, kwargs, message):
    @app.task
    def charge(order: int, rate: float = 1.0, note=None): ...

    with pytest.raises(dibs.InvalidTask, match=message):
        charge.enqueue(*args, **kwargs)
    assert app.client.count() == 0


@pytest.mark.stores("memory")
def test_a_positional_argument_does_not_stand_in_for_a_keyword_only_one(app):
    @app.task
    def charge(order: int = 0, *, pence: int): ...

    with pytest.raises(dibs.InvalidTask, match="argument 'pence' of 'charge' is missing"):
        charge.enqueue(1)


def test_a_payload_that_does_not_fit_is_a_dead_letter_that_can_be_replayed(app):
    task = app.client.enqueue("resize", {"width": "wide"})

    @app.task
    def resize(width: int): ...

    drain(app)
    dead = app.client.get(task)
    assert (dead.status, dead.attempts, dead.payload) == ("dead_letter", 1, {"width": "wide"})
    assert "'width'" in dead.error.message

    del app._handlers["resize"]
    app.task(name="resize")(lambda width: width)
    app.client.replay(task)
    drain(app)
    assert app.client.result(task, 0) == "wide"


def test_using_changes_one_enqueue_and_not_the_handler(app):
    @app.task(queue="mail", priority=1)
    def send(): ...

    urgent, usual = send.using(priority=9).enqueue().get(), send.enqueue().get()
    assert (urgent.queue, urgent.priority, usual.priority) == ("mail", 9, 1)


def test_a_key_gives_the_same_task_however_the_arguments_are_passed(app):
    @app.task
    def charge(order: int, cents: int): ...

    once = charge.using(key="order-7")
    assert once.enqueue(7, 12) == once.enqueue(cents=12, order=7)
    assert app.client.enqueue("charge", {"order": 7, "cents": 12}, key="order-7").id == once.enqueue(7, 12).id
    with pytest.raises(dibs.KeyConflict):
        once.enqueue(7, 13)


def test_a_task_enqueued_by_name_takes_what_its_handler_declares(app):
    runs = []

    @app.task(max_attempts=5, backoff=0, limit=dibs.Limit("t:{tenant}", concurrency=1))
    def flaky(tenant: str = "acme"):
        runs.append([limit.key for limit in app.client.limits()])
        raise OSError

    task = app.client.enqueue("flaky")
    drain(app)
    assert runs == [["t:acme"]] * 5
    assert app.client.get(task).max_attempts == 5


def test_a_declared_handler_is_typed_but_never_claimed(app):
    @app.declare(queue="research")
    def search(query: str) -> tuple[str, ...]: ...

    ref = search.enqueue("x")
    drain(app)
    claim = app.client.claim(queues=["research"])
    app.client.complete(claim.task.id, claim.token, ["a"])
    assert ref.result(0) == search.ref(ref.id).result(0) == ("a",)


def test_coroutines_enqueue_wait_and_cancel(app):
    @app.task
    async def double(n: int) -> int:
        return 2 * n

    async def main():
        later = await double.using(delay=60).aenqueue(1)
        async with dibs.Worker(app):
            refs = await asyncio.gather(*(double.aenqueue(n) for n in range(20)))
            assert [await ref.aresult(20) for ref in refs] == list(range(0, 40, 2))
        await later.acancel("no")
        return await later.aget()

    assert asyncio.run(main()).status == "cancelled"


def test_a_ref_can_be_an_argument_and_a_result(app):
    @app.task
    def when() -> datetime:
        return WHEN

    @app.task
    def spawn() -> dibs.TaskRef[datetime]:
        return when.enqueue()

    @app.task
    def name(ref):
        return ref.get().name

    spawned, named = spawn.enqueue(), name.enqueue(when.enqueue())
    drain(app)
    assert (spawned.result(0).result(0), named.result(0)) == (WHEN, "when")


@pytest.mark.stores("memory")
def test_a_result_that_holds_a_ref_is_decoded_once(app):
    @dataclasses.dataclass
    class Receipt:
        mail: dibs.TaskRef[int]

        def __post_init__(self):
            made.append(self)

    @app.task
    def mail() -> int:
        return 7

    @app.task
    def order() -> Receipt:
        return Receipt(mail.enqueue())

    made, ref = [], order.enqueue()
    drain(app)
    made.clear()
    assert (ref.result(0).mail.result(0), len(made)) == (7, 1)


def test_a_coroutine_reports_progress_without_blocking_its_loop(app, monkeypatch):
    store, writers = app._session.store, []
    write = store.write
    monkeypatch.setattr(store, "write", lambda *args: writers.append(get_ident()) or write(*args))

    @app.task(max_attempts=1)
    async def work():
        ctx = dibs.context()
        await ctx.aprogress(1)
        first = (await app.aclient.get(ctx.id)).progress
        await ctx.aprogress(2, 3)
        with pytest.raises(dibs.InvalidTask, match="total"):
            await ctx.aprogress(3, "all")
        return [*first, get_ident() in writers]

    ref = work.enqueue()
    drain(app)
    assert (ref.result(0), ref.get().progress, len(writers)) == ([1, None, False], (2, 3), 2)


def test_a_direct_call_needs_no_store():
    app = dibs.App("nowhere://")

    @app.task
    def work(n: int):
        ctx = dibs.context()
        ctx.log("hello")
        ctx.progress(1, 2)
        ctx.sleep("nap", 3600)
        return ctx.step("twice", lambda: [n, n]), ctx.attempt, len(ctx.idempotency_key), ctx.results

    @app.task
    async def awork():
        return await dibs.context().astep("one", asyncio.sleep, 0, 1)

    assert (work(2), asyncio.run(awork())) == (([2, 2], 1, 32, {}), 1)
    with pytest.raises(dibs.InvalidState, match="is for handlers"):
        dibs.context()


def test_annotations_may_be_strings_that_name_local_classes():
    app = dibs.App("memory://")

    @dataclasses.dataclass
    class Point:
        x: int

    @app.task
    def move(point: "Point") -> "list[Point]":
        return [Point(point.x + 1)]

    @app.task
    def lost(thing: "Missing"): ...  # noqa: F821

    ref = move.enqueue(Point(1))
    drain(app)
    assert ref.result(0) == [Point(2)]
    with pytest.raises(dibs.InvalidTask, match=r"'thing' of 'lost'.*Missing"):
        lost.enqueue(1)


def test_what_cannot_be_a_handler_is_refused_where_it_is_declared():
    app = dibs.App("memory://")
    app.task(name="taken")(lambda: None)

    def generator():
        yield

    for declare, message in [
        (lambda: app.task(name="taken")(lambda: None), "already has a handler 'taken'"),
        (lambda: app.task(name="a")(lambda *args: None), "stored by name"),
        (lambda: app.task(generator), "generator"),
        (lambda: app.task("name"), "write name="),
        (lambda: app.task(retries=3), "retries: unknown option"),
        (lambda: app.task(retry_on="OSError"), "retry_on"),
    ]:
        with pytest.raises(dibs.InvalidTask, match=message):
            declare()


def test_configure_points_an_app_at_a_store_later(url, namespace, client):
    app = dibs.App()
    hello = app.task(name="hello")(lambda: None)
    app.configure(url, namespace=namespace)
    with app:
        assert hello.enqueue().get().name == "hello"
        assert (app.client.url, app.client.namespace) == (client.url, namespace)


def test_arguments_can_be_passed_by_their_documented_names(app):
    @app.task
    def child() -> int:
        dibs.context().log(message="from a function", level="info")
        return 1

    @app.task(max_attempts=1)
    def parent(child_id: str) -> list[int]:
        return dibs.context().gather(name="all", refs=[child.ref(id=child_id)])

    @app.task(max_attempts=1)
    async def aparent(child_id: str) -> list[int]:
        await dibs.context().alog(message="from a coroutine")
        return await dibs.context().agather(name="all", refs=[child_id])

    first = child.enqueue()
    plain, coroutine = parent.enqueue(first.id), aparent.enqueue(first.id)
    dibs.Worker(app).run(until_idle=True)

    assert plain.result(0) == coroutine.result(0) == [1]
    assert "from a function" in [line.message for line in app.client.logs(first)]
    assert "from a coroutine" in [line.message for line in app.client.logs(coroutine)]
