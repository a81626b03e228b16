"""`dibs.Worker` when the process around it fails it: no threads, a cancelled caller, a closed loop."""

import asyncio
import gc
import threading

import pytest

import dibs
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("memory")


def refuse_once(monkeypatch, name):
    start, refused = threading.Thread.start, []

    def stingy(thread):
        if thread.name == name and not refused:
            refused.append(name)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", stingy)
    return refused


@pytest.fixture
def forever(app):
    @app.task
    async def forever():
        forever.began.set()
        await asyncio.Event().wait()

    forever.began = threading.Event()
    return forever


def test_a_task_that_can_have_no_thread_is_given_back_uncharged(app, monkeypatch):
    async def coroutine():
        pass

    refusals = [refuse_once(monkeypatch, name) for name in ("dibs-0", "dibs-loop", "dibs-timeouts")]
    plain = app.task(name="plain", max_attempts=1)(lambda: None)
    refs = [plain.enqueue(), plain.using(timeout=60).enqueue(), app.task(max_attempts=1)(coroutine).enqueue()]
    dibs.Worker(app).run(until_idle=True)
    assert all(refusals)
    assert [task.status for task in app.client.get_many(refs)] == ["completed"] * 3


@pytest.mark.parametrize("name", ["dibs-listener", "dibs-engine"])
def test_a_worker_that_can_have_no_thread_leaves_nothing_behind(app, monkeypatch, name):
    refuse_once(monkeypatch, name)
    before, worker = set(threading.enumerate()), dibs.Worker(app)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        worker.run(until_idle=True)
    wait_until(lambda: set(threading.enumerate()) <= before)
    worker.run(until_idle=True)


def test_handlers_are_told_to_stop_when_the_engine_fails(app, monkeypatch):
    seen = []

    @app.task
    def work():
        seen.append(dibs.context())
        monkeypatch.setattr("dibs.worker.engine.Engine._exchange_if_due", lambda *_: 1 / 0)
        wait_until(lambda: dibs.context().cancelled)

    work.enqueue()
    with pytest.raises(ZeroDivisionError):
        dibs.Worker(app).run()
    assert seen[0].cancelled


def test_a_coroutine_that_is_cancelled_before_its_first_step_is_not_kept_for_ever(app):
    @app.task(max_attempts=1)
    async def tidy():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    refs = [tidy.enqueue() for _ in range(3)]
    worker = dibs.Worker(app).__enter__()  # not `with`, whose exit would hang on such a task
    assert [ref.result(30) for ref in refs] == [None] * 3
    worker.__exit__()


def test_cancelling_the_exit_ends_the_grace_and_charges_nothing(app, forever):
    async def main():
        async with dibs.Worker(app, grace=3600):
            await asyncio.to_thread(forever.began.wait, 30)
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    ref = forever.enqueue()
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (ref.get().status, ref.get().attempts) == ("queued", 0)


def test_cancelling_the_entry_leaves_no_worker_running(app, monkeypatch):
    worker, entered, go, ended = dibs.Worker(app), threading.Event(), threading.Event(), threading.Event()
    executor = worker._executor
    monkeypatch.setattr(worker, "_executor", lambda loop: (entered.set(), go.wait(30), executor(loop))[-1])
    app.on_shutdown(ended.set)

    async def main():
        asyncio.ensure_future(worker.__aenter__())  # noqa: RUF006
        await asyncio.to_thread(entered.wait, 30)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        go.set()
        assert await asyncio.to_thread(ended.wait, 30)

    asyncio.run(main())


def test_a_closed_loop_stops_the_worker_and_its_tasks_go_back_uncharged(app, forever):
    loop, worker, ref = asyncio.new_event_loop(), dibs.Worker(app), forever.enqueue()
    loop.run_until_complete(worker.__aenter__())
    loop.run_until_complete(asyncio.to_thread(forever.began.wait, 30))
    loop.close()
    later = forever.enqueue()
    wait_until(lambda: not worker.healthy)
    assert [(task.status, task.attempts) for task in app.client.get_many([ref, later])] == [("queued", 0)] * 2
    worker.__exit__()
    worker = loop = None
    gc.collect()  # so that asyncio's word on the abandoned task is not logged in another test
