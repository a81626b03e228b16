"""What is recorded for each way that a handler can end."""

import asyncio
import contextvars
import threading

import pytest

import dibs
from tests.support.waiting import wait_until


def drain(app, **options):
    dibs.Worker(app, **options).run(until_idle=True)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def test_a_failure_is_retried_until_it_passes_or_is_a_dead_letter(app):
    @app.task(backoff=0.01)
    def flaky(passes_on: int) -> int:
        if dibs.context().attempt < passes_on:
            raise OSError("not yet")
        return dibs.context().attempt

    good, bad = flaky.enqueue(3), flaky.enqueue(4)
    drain(app)
    assert good.result(0) == 3
    with pytest.raises(dibs.TaskFailed) as failure:
        bad.result(0)
    dead = failure.value.task
    assert (dead.status, dead.attempts, str(dead.error)) == ("dead_letter", 3, "OSError: not yet")
    assert 'raise OSError("not yet")' in dead.error.traceback
    assert "handler_run.py" not in dead.error.traceback


@pytest.mark.parametrize("coroutine", [False, True])
@pytest.mark.stores("memory")
def test_no_exception_harms_the_worker(app, coroutine):
    errors = [SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit(), Unprintable()]
    errors += [ValueError("\0\ud800" + "x" * 1_000_000)]

    def throw(index):
        if index is not None:
            raise errors[index]

    async def athrow(index):
        throw(index)

    handler = app.task(max_attempts=1)(athrow if coroutine else throw)
    refs = [handler.enqueue(index) for index in [*range(len(errors)), None]]
    drain(app, concurrency=1)
    assert [ref.get().error.type for ref in refs[:-1]] == [type(error).__name__ for error in errors]
    assert refs[-1].get().status == "completed"


@pytest.mark.stores("memory")
def test_an_exit_in_a_subtask_leaves_the_loop_running(app):
    async def leave():
        raise SystemExit

    @app.task(max_attempts=1)
    async def parent(exits: bool):
        if exits:
            await asyncio.create_task(leave())

    first, second = parent.enqueue(True), parent.enqueue(False)
    drain(app, concurrency=1)
    assert (first.get().error.type, second.get().status) == ("SystemExit", "completed")


@pytest.mark.stores("memory")
def test_a_result_that_cannot_be_stored_is_not_produced_again(app):
    runs = []

    @app.task
    def make(kind: str):
        runs.append(kind)
        return {"object": object(), "nan": float("nan"), "huge": "x" * 2_000_000, "nul": "\0"}[kind]

    refs = {kind: make.enqueue(kind) for kind in ("object", "nan", "huge", "nul")}
    drain(app)
    assert refs.pop("nul").result(0) == "\0"
    assert len(runs) == 4
    assert all("result of 'make'" in ref.get().error.message for ref in refs.values())


def test_retry_uses_an_attempt_snooze_none_and_fatal_all(app):
    endings = [dibs.Snooze(0.01), dibs.Snooze(0), dibs.Retry(delay=0.01), dibs.Fatal("declined")]
    attempts = []

    @app.task(max_attempts=9, backoff=3600)
    def pay():
        attempts.append(dibs.context().attempt)
        raise endings.pop(0)

    ref = pay.enqueue()
    drain(app)
    assert (attempts, str(ref.get().error)) == ([1, 1, 1, 2], "Fatal: declined")


@pytest.mark.parametrize(
    ("rule", "attempts"),
    [(OSError, 3), ((KeyError, TypeError), 1), (lambda e: e.errno == 7, 3), (lambda e: 1 / 0, 3)],
)
@pytest.mark.stores("memory")
def test_retry_on_chooses_which_errors_are_retried(app, rule, attempts):
    @app.task(retry_on=rule, backoff=0)
    def fail():
        raise ConnectionError(7, "reset")

    ref = fail.enqueue()
    drain(app)
    assert (ref.get().status, ref.get().attempts) == ("dead_letter", attempts)


@pytest.mark.stores("memory")
def test_a_timeout_stops_a_handler_and_a_return_after_it_does_not_count(app):
    @app.task(timeout=0.05, max_attempts=2, backoff=0)
    def polite():
        wait_until(lambda: dibs.context().cancelled)
        return "half done"

    @app.task(max_attempts=1)
    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "half done"

    refs = [polite.enqueue(), stubborn.using(timeout=0.05).enqueue()]
    drain(app)
    assert [(t.error.type, t.attempts, t.result) for t in app.client.get_many(refs)] == [
        ("TimeoutError", 2, None),
        ("TimeoutError", 1, None),
    ]


@pytest.mark.stores("memory")
def test_an_attempt_lasts_as_long_as_the_thread_its_coroutine_waited_for(app):
    cancelled, release = threading.Event(), threading.Event()

    @app.task(timeout=0.05, max_attempts=1)
    async def blocked():
        try:
            await asyncio.to_thread(release.wait)
        finally:
            cancelled.set()

    ref = blocked.enqueue()
    with dibs.Worker(app, lease=2):
        try:
            cancelled.wait(30)
            expiry = ref.get().lease_expires_at
            wait_until(lambda: (task := ref.get()).status != "running" or task.lease_expires_at > expiry)
            assert ref.get().status == "running"
        finally:
            release.set()
    assert ref.get().error.type == "TimeoutError"


def test_an_unreadable_task_is_a_dead_letter_and_harms_no_other(app):
    @app.task
    def echo(n: int):
        return n

    broken = [echo._params({"n": 1}) for _ in range(3)]
    broken[0].payload, broken[1].payload, broken[2].spec = b"\xff{", b"[]", b"{"
    app._session.store.enqueue(broken)
    good = echo.enqueue(2)
    drain(app)
    assert [task.error.type for task in app.client.get_many(broken)] == ["UnreadableTask"] * 3
    assert good.result(0) == 2


def test_a_handler_sees_its_claim_its_parents_and_writes_to_its_task(app):
    @app.task
    def parent() -> tuple[int, int]:
        return 1, 2

    @app.task(backoff=0)
    async def child():
        ctx = dibs.context()
        seen.append((ctx.id, ctx.attempt, ctx.fence, ctx.idempotency_key, ctx.results))
        await ctx.alog("at work", level="warning", n=ctx.attempt)
        ctx.progress(ctx.attempt, 2)
        if ctx.attempt == 1:
            raise OSError

    seen = []
    first = parent.enqueue()
    ref = child.using(after=first).enqueue()
    drain(app)
    (id_1, one, fence_1, key_1, results), (id_2, two, fence_2, key_2, _) = seen
    assert (id_1, id_2, one, two, results) == (ref.id, ref.id, 1, 2, {first.id: (1, 2)})
    assert (fence_2 > fence_1, key_1) == (True, key_2)
    assert ref.get().progress == (2, 2)
    lines = [(line.level, line.data) for line in app.client.logs(ref) if line.message == "at work"]
    assert lines == [("warning", {"n": 1}), ("warning", {"n": 2})]


@pytest.mark.stores("memory")
def test_one_tasks_context_variables_never_reach_the_next(app):
    user = contextvars.ContextVar("user", default=None)

    @app.task
    def act():
        before = user.get()
        user.set("ann")
        return before

    refs = [act.enqueue() for _ in range(3)]
    drain(app, concurrency=1)
    assert [ref.result(0) for ref in refs] == [None] * 3
