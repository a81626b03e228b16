"""`Continue` starts a task afresh, and keeps only what has not been used."""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest

import dibs
from dibs.app import journal
from dibs.core.ids import derive

only_memory = pytest.mark.stores("memory")


@dataclass
class State:
    total: int


def test_each_generation_has_its_own_steps_attempts_and_keys(queue, app, client):
    seen, failed = [], set()

    @app.task(max_attempts=2, retry_on=OSError)
    def count(turn: int, state: State):
        ctx = dibs.context()
        ctx.step("once", lambda: seen.append((ctx.generation, ctx.idempotency_key)))
        if turn not in failed:
            failed.add(turn)
            raise OSError
        with contextlib.suppress(Exception):
            if turn < 2:
                raise dibs.Continue({"turn": turn + 1, "state": State(state.total + 10)})
        return state.total

    ref = count.enqueue(0, State(0))
    assert (queue.finish(ref), ref.get().payload) == (20, {"turn": 2, "state": {"total": 20}})
    assert ([n for n, _ in seen], len({key for _, key in seen})) == ([0, 1, 2], 3)
    assert seen[0][1] == derive("effect", client._session.namespace, ref.id, "step:once")
    outcomes = [attempt.outcome for attempt in client.inspect(ref).attempts]
    assert outcomes == ["failed", "continued"] * 2 + ["failed", "completed"]
    assert [line.level for line in client.logs(ref) if line.event == "continued"] == ["info"] * 2


@only_memory
def test_unread_signals_are_kept_and_read_ones_can_be_sent_again(queue, app, client):
    @app.task
    def listen(heard: list[str]):
        heard = [*heard, dibs.context().receive("next")]
        if len(heard) < 2:
            raise dibs.Continue({"heard": heard})
        return [*heard, dibs.context().receive("early")]

    ref = listen.enqueue([])
    client.signal(ref, "early", "kept")
    client.signal(ref, "next", "a")
    queue.run_until_idle()
    client.signal(ref, "next", "b")
    assert queue.finish(ref) == ["a", "b", "kept"]


@only_memory
@pytest.mark.parametrize("payload", [{"turn": "two"}, {"trun": 2}, {}, {"turn": object()}])
def test_a_payload_that_does_not_fit_drops_nothing(queue, app, client, payload):
    @app.task
    def count(turn: int):
        dibs.context().step("paid", int)
        raise dibs.Continue(payload)

    ref = count.enqueue(1)
    with pytest.raises(dibs.TaskFailed, match="Continue: argument 't"):
        queue.finish(ref)
    assert (ref.get().payload, [step.name for step in client.inspect(ref).steps]) == ({"turn": 1}, ["paid"])


@only_memory
def test_middleware_sees_a_run_that_continues_end_normally(queue, app):
    ended = []

    @app.middleware
    def around(ctx):
        yield
        ended.append(ctx.generation)

    @app.task
    async def twice():
        if not dibs.context().generation:
            raise dibs.Continue

    queue.finish(twice.enqueue())
    assert ended == [0, 1]


@only_memory
def test_a_swallowed_wait_is_not_skipped_by_continuing(queue, app):
    @app.task
    async def work():
        await asyncio.gather(dibs.context().areceive("go"), return_exceptions=True)
        raise dibs.Continue

    ref = work.enqueue()
    queue.run_until_idle()
    assert ref.get().status == "waiting"


@only_memory
def test_the_limit_on_steps_names_continue_and_cannot_be_caught(queue, app, monkeypatch):
    monkeypatch.setattr(journal, "MAX_STEPS", 5)
    calls = []

    @app.task
    def loop(turns: int, generations: int):
        ctx = dibs.context()
        for turn in range(turns):
            with contextlib.suppress(Exception):
                ctx.step(str(turn), calls.append, turn)
            if turn == 1:
                ctx.sleep("nap", 1)
        if ctx.generation < generations:
            raise dibs.Continue

    with pytest.raises(dibs.TaskFailed, match=r"limit of 5 stored steps.*dibs\.Continue"):
        queue.finish(loop.enqueue(9, 0))
    assert calls == [0, 1, 2, 3]
    queue.finish(loop.enqueue(4, 3))
