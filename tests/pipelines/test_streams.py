"""However a task's runs end, every reader of its stream ends up with the chunks that count, once each."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

import dibs
from dibs.app import stream_parts
from dibs.client import streams

pytestmark = pytest.mark.stores("memory")


def kept(chunks):
    found = []
    for chunk in chunks:
        found = [one for one in found if not chunk.withdraws(one)] if chunk.reset else [*found, chunk]
    return [chunk.value for chunk in found]


@pytest.fixture
def run(queue, app):
    """Runs a handler. Returns what a reader saw live, with "!" and the step for a reset, and what counts."""

    def run(function, *, between=lambda ref: None, **options):
        ref = app.task(**options)(function).enqueue()
        reader = streams.StreamReader(app._session, ref, None)
        streams.watch.wait(app._session, waiter := reader.waiter())
        reader.chunks(waiter)  # It has now read the resets, of which there are none yet.
        queue.advance(1_000)
        between(ref)
        queue.advance(1_000)
        assert ref.get().status.final
        live, late = list(streams.follow(reader)), list(ref.stream())
        assert not any(chunk.reset for chunk in late)
        assert kept(live) == kept(late)
        for count, chunk in enumerate(live, 1):
            assert kept([*live[:count], *ref.stream(chunk.cursor)]) == kept(late)
        seen = " ".join(f"!{chunk.step or ''}" if chunk.reset else str(chunk.value) for chunk in live)
        return seen, " ".join(map(str, kept(late)))

    return run


def emit(*values, fails=False):
    for value in values:
        dibs.context().emit(value)
    if fails:
        raise ConnectionError


def is_first():
    return dibs.context().attempt == 1


@pytest.mark.stores("memory", "redis", "postgres")
def test_a_retry_withdraws_what_came_after_the_last_stored_step(run):
    def job():
        ctx = dibs.context()
        emit("a")
        ctx.step("one", emit, "b")
        emit(f"c{ctx.attempt}")
        ctx.step("two", emit, "d", "e", fails=is_first())
        emit("f")

    assert run(job) == ("a b c1 d e !two ! c2 d e f", "a b c2 d e f")


def test_a_resumed_run_repeats_no_chunk_even_if_its_values_change(run):
    runs = []

    def job():
        ctx = dibs.context()
        runs.append(1)
        emit(*["a"] * len(runs), f"run{len(runs)}")
        with contextlib.suppress(TimeoutError):
            ctx.read("note", "box", timeout=1)
        emit("a")
        try:
            ctx.sleep("nap", 1)
        finally:
            emit("finally")

    assert run(job) == ("a run1 a finally",) * 2


@pytest.mark.parametrize("ending", [ConnectionError(), dibs.Snooze(1)])
def test_a_rerun_that_emits_nothing_still_withdraws(run, ending):
    endings = [ending]

    def job():
        if endings:
            emit("a")
            raise endings.pop()

    assert run(job) == ("a !", "")


@pytest.mark.parametrize("fallback", [True, False])
def test_a_failure_that_is_caught_is_withdrawn(run, fallback):
    def job():
        try:
            dibs.context().step("one", emit, "a", fails=True)
        except ConnectionError:
            if fallback:
                dibs.context().step("two", emit, "b")
                dibs.context().sleep("nap", 1)

    assert run(job) == (("a !one b", "b") if fallback else ("a !one", ""))


def test_a_step_that_the_store_refuses_is_withdrawn(run, client):
    def spawn():
        emit("a")
        client.enqueue("child", after=["0" * 32])

    def job():
        with pytest.raises(dibs.InvalidTask):
            dibs.context().step("spawn", spawn)

    assert run(job) == ("a !spawn", "")


def test_each_try_of_a_step_is_a_part(run):
    tries, headings = iter([True, True, False]), iter("xyz")

    def job():
        emit(next(headings))
        dibs.context().using(max_attempts=3, backoff=30).step("ask", lambda: emit("b", fails=next(tries)))

    assert run(job) == ("x b !ask b !ask b", "x b")


def test_a_nested_step_that_was_stored_keeps_its_chunks(run):
    def outer():
        emit("a")
        dibs.context().step("inner", emit, "b")
        emit("c", fails=is_first())

    assert run(lambda: dibs.context().step("outer", outer), name="job") == ("a b c !outer a c", "b a c")


def test_parallel_branches_lose_nothing_and_repeat_nothing(run):
    async def talk(name):
        await dibs.context().aemit(f"{name}1")
        await asyncio.sleep(0)

    async def branch(name):
        emit(f"{name}0")
        await dibs.context().astep(name, talk, name)
        emit(f"{name}2")

    async def job():
        await asyncio.gather(*map(branch, "abc"))
        emit(fails=is_first())
        await dibs.context().asleep("nap", 1)

    assert sorted(run(job)[1].split()) == [f"{name}{n}" for name in "abc" for n in range(3)]


def test_a_step_in_the_background_silences_nothing(run):
    async def later():
        await asyncio.sleep(0.02)

    async def job():
        ctx = dibs.context()
        emit("a")
        behind = asyncio.ensure_future(ctx.astep("behind", later))
        await ctx.astep("own", emit)
        if is_first():
            await behind
        emit("b", fails=is_first())
        await behind

    assert run(job)[1] == "a b"


def test_a_fallback_of_an_earlier_attempt_silences_nothing(run):
    def job():
        ctx = dibs.context()
        try:
            ctx.step("try", emit, fails=is_first())
        except ConnectionError:
            ctx.step("tidy", emit)
            ctx.step("report", emit)
            raise
        ctx.step("tidy", emit)
        emit("done")

    assert run(job)[1] == "done"


@pytest.mark.parametrize("has_step", [True, False])
def test_a_deploy_that_removes_a_wait_loses_no_chunk(run, has_step):
    versions = iter(["old", "new"])

    def job():
        emit("a")
        if next(versions) == "old":
            dibs.context().sleep("nap", 1)
        emit("b")
        if has_step:
            dibs.context().step("say", emit, "c")

    assert run(job)[1] == ("a b c" if has_step else "a b")


def test_a_library_thread_emits_for_the_step_that_is_running(run):
    def job():
        ctx = dibs.context()

        def ask(word):
            thread = threading.Thread(target=contextvars.Context().run, args=(ctx.emit, word))
            thread.start()
            thread.join()

        ctx.step("one", ask, "a")
        ctx.sleep("nap", 1)
        ctx.step("two", ask, "a")

    assert run(job) == ("a a",) * 2


def test_an_atomic_step_commits_its_chunks_with_it(run):
    def job():
        emit("a")
        dibs.context().atomic("write", lambda _: emit("b", "c", fails=is_first()))

    assert run(job) == ("a b c",) * 2


def test_continue_keeps_the_stream(run):
    def job(turn: int = 0):
        emit("a")
        dibs.context().step("say", emit, turn)
        with contextlib.suppress(ConnectionError):
            dibs.context().step("fail", emit, "x", fails=True)
        if turn < 1:
            raise dibs.Continue({"turn": 1})

    assert run(job) == ("a 0 x !fail a 1 x !fail", "a 0 a 1")


def test_a_dead_letter_keeps_its_chunks_until_it_is_replayed(run, client):
    fails = iter([True, False])

    def replay(ref):
        assert kept(ref.stream()) == ["a"]
        client.replay(ref)

    job = lambda: dibs.context().step("ask", emit, "a", fails=next(fails))  # noqa: E731
    assert run(job, name="job", max_attempts=1, between=replay) == ("a !ask a", "a")


def test_a_cursor_from_before_a_fresh_replay_withdraws_everything(queue, app, client):
    ref = app.task(name="job")(lambda: emit("a", "b")).enqueue()
    queue.finish(ref)
    before = list(ref.stream())
    queue.jump(1)
    client.replay(ref, fresh=True)
    queue.finish(ref)
    after = list(ref.stream(before[0].cursor))
    assert (after[0].reset, after[0].part) == (True, None)
    assert kept([before[0], *after]) == kept(ref.stream(after[0].cursor)) == ["a", "b"]


def test_chunks_share_entries_and_stop_at_their_limits(queue, app, client, monkeypatch):
    monkeypatch.setattr(stream_parts, "MAX_CHUNKS", 3_000)

    @app.task
    async def job():
        with pytest.raises(dibs.TooLarge, match="chunk is"):
            emit("x" * (1 << 20))
        with pytest.raises(dibs.TooLarge, match="at most 3,000 chunks"):
            emit(*range(4_000))

    async def read():
        return [chunk async for chunk in ref.astream()]

    queue.finish(ref := job.enqueue())
    chunks = asyncio.run(read())
    assert [chunk.value for chunk in chunks] == list(range(3_000))
    assert any("-" in chunk.cursor for chunk in chunks)


def test_bad_readers_and_bulk_handlers_are_refused(queue, app, client):
    with pytest.raises(dibs.TaskNotFound):
        next(client.stream("0" * 32))
    with pytest.raises(dibs.InvalidTask, match="after: expected the cursor"):
        client.stream("0" * 32, after="soon")

    @app.bulk_task(size=1, max_attempts=1)
    def job(items: list[int]) -> None:
        emit("a")

    with pytest.raises(dibs.TaskFailed, match="a bulk handler has no stream"):
        queue.finish(job.enqueue(1))
