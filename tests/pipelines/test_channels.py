"""A task reads each message of a channel once, and a resumed run sees what the first one saw."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pytest

import dibs
from dibs.app.events import Events

pytestmark = pytest.mark.stores("memory")


@dataclass
class Payment:
    cents: int


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr | None = None


def reader_of(app, count, **options):
    @app.task
    def reader():
        return [dibs.context().read(f"m{n}", "box", **options) for n in range(count)]

    return reader


@pytest.mark.stores("memory", "redis", "postgres")
def test_every_task_gets_every_message_once_in_order(queue, app, client):
    reader = reader_of(app, 3)
    client.publish("box", "early")
    refs = [reader.enqueue(), reader.enqueue()]
    for value in (None, "last"):
        queue.run_until_idle()
        assert client.explain(refs[0]) == dibs.Explanation(
            "channel", "It waits for a message on the channel 'box'."
        )
        client.publish("box", value)
    assert [queue.finish(ref) for ref in refs] == [["early", None, "last"]] * 2
    assert refs[0].get().attempts == 1


def test_later_runs_see_the_same_after_a_message_expires_or_comes_late(queue, app, client):
    @app.task
    def job():
        ctx = dibs.context()
        first = ctx.read("first", "box", Payment)
        with pytest.raises(TimeoutError, match="the read 'second' timed out"):
            ctx.read("second", "box", timeout=5)
        ctx.sleep("nap", 100)
        return first.cents, ctx.read("third", "box")

    client.publish("box", Payment(5), keep=10)
    ref = job.enqueue()
    queue.advance(50)
    client.publish("box", "late")
    assert queue.finish(ref) == [5, "late"]


def test_a_message_after_the_deadline_loses_even_if_no_worker_was_there(queue, app, client):
    reader = reader_of(app, 1, timeout=10)
    reader = reader.using(max_attempts=2)
    late = reader.enqueue()
    queue.run_until_idle()
    queue.jump(5)
    in_time = reader.enqueue()
    queue.run_until_idle()
    queue.jump(6)
    client.publish("box", 1)
    queue.jump(100)
    assert queue.finish(in_time) == [1]
    with pytest.raises(dibs.TaskFailed, match="TimeoutError"):
        queue.finish(late)
    client.replay(late)
    assert queue.finish(late) == [1]


def test_concurrent_reads_get_different_messages_and_keep_them(queue, app, client):
    seen = []

    @app.task
    async def coroutines():
        ctx = dibs.context()
        seen.append(await asyncio.gather(*(ctx.aread(f"m{n}", "box") for n in range(8))))
        await ctx.asleep("nap", 1)

    @app.task
    def threads():
        ctx = dibs.context()
        with ThreadPoolExecutor(8) as pool:
            seen.append(list(pool.map(lambda n: ctx.read(f"m{n}", "box"), range(8))))
        ctx.sleep("nap", 1)

    for n in range(8):
        client.publish("box", n)
    for handler in (coroutines, threads):
        seen.clear()
        queue.finish(handler.enqueue())
        assert sorted(seen[0]) == list(range(8))
        assert seen[1] == seen[0]


def test_a_branch_that_reads_one_channel_does_not_stall_another(queue, app, client):
    handled = []

    @app.task
    async def job():
        ctx = dibs.context()

        async def serve(channel):
            for n in range(2):
                await ctx.astep(f"{channel} {n}", handled.append, await ctx.aread(f"{channel} {n}", channel))

        await asyncio.gather(serve("a"), serve("b"), ctx.asleep("nap", 60))

    ref = job.enqueue()
    for count, channel in enumerate("baab"):
        queue.run_until_idle()
        assert len(handled) == count
        client.publish(channel, channel)
    queue.finish(ref)
    assert handled == list("baab")


def test_a_read_that_is_cancelled_leaves_its_message(queue, app, client, monkeypatch):
    store, cancel = Events.store, []

    def store_and_cancel(*args):
        store(*args)
        while cancel:
            cancel.pop()()

    monkeypatch.setattr(Events, "store", store_and_cancel)

    @app.task
    async def job():
        ctx, loop = dibs.context(), asyncio.get_running_loop()
        reading = asyncio.ensure_future(ctx.aread("first", "box"))
        cancel.append(lambda: loop.call_soon_threadsafe(reading.cancel))
        await asyncio.wait([reading])
        return reading.cancelled(), await ctx.aread("second", "box", timeout=0)

    client.publish("box", 1)
    assert queue.finish(job.enqueue()) == [True, 1]


def test_positions_outlive_continue(queue, app, client):
    @app.task
    def job(got: list[int]):
        if len(got) == 3:
            return got
        raise dibs.Continue({"got": [*got, dibs.context().read("next", "box")]})

    for n in range(4):
        client.publish("box", n)
    assert queue.finish(job.enqueue([])) == [0, 1, 2]


def test_after_skips_messages_and_never_goes_back(queue, app, client):
    for n in range(4):
        client.publish("box", n)
    assert queue.finish(reader_of(app, 2, after=client.read("box")[1].cursor).enqueue()) == [2, 3]


def test_a_message_that_does_not_fit_fails_one_attempt_and_is_passed(queue, app, client):
    ref = reader_of(app, 1, type=int).enqueue()
    client.publish("box", "seven")
    client.publish("box", 7)
    assert queue.finish(ref) == [7]
    assert ref.get().attempts == 2
    assert "'seven', which does not fit" in client.inspect(ref).attempts[0].error.message


def test_a_handler_that_catches_a_misfit_meets_it_again(queue, app, client):
    @app.task
    def job():
        ctx, got = dibs.context(), []
        while len(got) < 3:
            try:
                got.append(ctx.read("next", "box", int))
                ctx.sleep("nap", 1)
                break
            except dibs.InvalidTask:
                got.append("misfit")
        return got

    for value in ("a", "b", 7, 8):
        client.publish("box", value)
    ref = job.enqueue()
    assert queue.finish(ref) == ["misfit", "misfit", 7]
    assert sum("does not fit" in line.message for line in client.logs(ref)) == 2


def test_a_task_that_expiry_overtakes_dies_and_a_replay_goes_on(queue, app, client):
    ref = reader_of(app, 2).enqueue()
    client.publish("box", 1, keep=10)
    queue.run_until_idle()
    client.publish("box", 2, keep=10)
    queue.jump(20)
    client.publish("box", 3)
    with pytest.raises(dibs.TaskFailed, match=r"MessagesExpired.*'box'"):
        queue.finish(ref)
    client.replay(ref)
    assert queue.finish(ref) == [1, 3]


def test_a_client_reads_by_cursor_until_expiry_overtakes_it(queue, client):
    for n in range(3):
        client.publish("box", n, keep=10 * (n + 1))
    first, second = client.read("box", limit=2)
    assert (first.value, second.value, first.at) == (0, 1, queue.now)
    queue.jump(25)
    assert [message.value for message in client.read("box")] == [2]
    with pytest.raises(dibs.MessagesExpired) as raised:
        client.read("box", first.cursor, wait=5)
    assert raised.value.cursor == second.cursor
    assert client.read("other") == client.read("other", wait=0.01) == []


def test_a_read_is_not_cut_short_by_the_size_of_a_page(app, client):
    for _ in range(5):
        client.publish("box", "x" * 900_000)
    assert len(client.read("box")) == len(asyncio.run(app.aclient.read("box"))) == 5


def test_a_step_publishes_once_and_only_if_it_is_stored(queue, app, client):
    @app.task
    def job():
        ctx = dibs.context()

        def send():
            with app.batch():
                client.publish("box", ctx.attempt)
            if ctx.attempt == 1:
                raise ConnectionError

        ctx.step("send", send)
        ctx.atomic("also", lambda connection: client.publish("box", "atomic", connection=connection))
        ctx.sleep("nap", 1)

    queue.finish(job.enqueue())
    assert [message.value for message in client.read("box")] == [2, "atomic"]


def test_a_request_id_takes_effect_once_in_each_channel(app, client):
    for channel in ("a", "a", "b"):
        asyncio.run(app.aclient.publish(channel, 1, request_id="hook-1"))
    assert len(client.read("a")) == len(client.read("b")) == 1


def test_models_are_sent_unless_that_would_lose_a_secret(queue, app, client):
    @app.task
    def job() -> list[Login]:
        return [dibs.context().receive("login", Login), dibs.context().read("login", "box", Login)]

    ref = job.enqueue()
    client.signal(ref, "login", Login(user="a"))
    client.publish("box", Login(user="b"))
    assert queue.finish(ref) == [Login(user="a"), Login(user="b")]
    with pytest.raises(dibs.InvalidTask, match="password"):
        client.publish("box", Login(user="c", password="secret"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.publish("", 1), "channel: must not be empty"),
        (lambda client: client.publish("box", "x" * (1 << 20)), "over the 1 MB limit"),
        (lambda client: client.publish("box", object()), "message for 'box'"),
        (lambda client: client.publish("box", 1, keep=0), "keep: must be above zero"),
        (lambda client: client.read("box", after=5), "after: expected the cursor"),
        (lambda client: client.read("box", limit=0), "limit: must be from 1"),
    ],
)
def test_bad_arguments_are_refused(client, call, words):
    with pytest.raises(dibs.InvalidTask, match=words):
        call(client)
    assert client.read("box") == []


def test_a_direct_call_reads_what_is_there_and_cannot_wait(app, client):
    client.publish("box", 1)
    with pytest.raises(dibs.InvalidState, match="the read 'm1' would wait"):
        reader_of(app, 2)()
