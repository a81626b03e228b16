"""`dibs.Worker`, in the caller's process."""

import asyncio
import logging
import threading
import time

import pytest

import dibs
from tests.support.waiting import wait_until


@pytest.fixture
def gate(app):
    """A handler that runs until it is opened or told to stop."""

    @app.task
    def gate():
        gate.entered.append(dibs.context())
        wait_until(lambda: gate.opened.is_set() or dibs.context().cancelled)

    gate.entered, gate.opened = [], threading.Event()
    yield gate
    gate.opened.set()


def test_a_task_that_outlasts_its_lease_runs_once(app, gate):
    ref = gate.enqueue()
    with dibs.Worker(app, lease=1.5), dibs.Worker(app, lease=1.5):
        wait_until(lambda: gate.entered)
        first = ref.get().lease_expires_at
        wait_until(lambda: (app.client.stats().at - first).total_seconds() > 0.5)
        gate.opened.set()
        ref.result(20)
    assert (len(gate.entered), ref.get().attempts) == (1, 1)


def test_a_dead_workers_task_comes_back_by_itself(app):
    work = app.task(name="work")(lambda: dibs.context().attempt)
    ref = work.enqueue()
    dead = app.client.claim("dead", lease=0.2)
    dibs.Worker(app).run(until_idle=True)
    assert ref.result(0) == 2
    with pytest.raises(dibs.LeaseLost):
        app.client.complete(ref, dead.token, 1)


def test_it_claims_only_for_free_slots(app, gate):
    for _ in range(5):
        gate.enqueue()
    with dibs.Worker(app, concurrency=2):
        wait_until(lambda: len(gate.entered) == 2)
        assert (app.client.count("running"), app.client.count("queued")) == (2, 3)
        gate.opened.set()
        wait_until(lambda: app.client.count("completed") == 5)


def test_it_claims_only_its_names_and_queues_best_first(app):
    order = []
    note = app.task(name="note")(lambda n: order.append(n))
    for n, priority in enumerate([0, 5, -1, 5]):
        note.using(queue="mine", priority=priority).enqueue(n)
    others = [note.enqueue(9), app.client.enqueue("unknown", queue="mine")]
    dibs.Worker(app, concurrency=1, queues=["mine"]).run(until_idle=True)
    assert order == [1, 3, 0, 2]
    assert [(task.status, task.attempts) for task in app.client.get_many(others)] == [("queued", 0)] * 2


def test_a_delayed_task_waits_in_the_store_and_starts_no_earlier(app):
    ref = app.task(name="later")(lambda: None).using(delay=0.3).enqueue()
    with dibs.Worker(app):
        ref.result(20)
    assert ref.get().started_at >= ref.get().run_at > ref.get().created_at


def test_cancelling_tells_the_handler_without_waiting_for_a_renewal(app, gate):
    @app.task
    async def forever():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    stopped = threading.Event()
    refs = [gate.enqueue(), forever.enqueue()]
    with dibs.Worker(app, concurrency=2, lease=3600):
        wait_until(lambda: gate.entered and app.client.count("running") == 2)
        for ref in refs:
            assert ref.cancel("changed my mind").status == "cancelled"
        wait_until(lambda: gate.entered[0].cancelled and stopped.is_set())
    assert [ref.get().error.message for ref in refs] == ["changed my mind"] * 2


def test_a_replay_waits_for_the_cancelled_run_to_stop(app):
    @app.task
    def stubborn():
        runs.append(len(ended))
        release.wait(30)
        ended.append(1)

    runs, ended, release = [], [], threading.Event()
    ref = stubborn.enqueue()
    with dibs.Worker(app, lease=1):
        wait_until(lambda: runs)
        ref.cancel()
        replayed = app.client.replay(ref)
        wait_until(lambda: (app.client.stats().at - replayed.run_at).total_seconds() > 1.5)
        release.set()
        ref.result(20)
    assert runs == [0, 1]


def test_stopping_waits_out_the_grace_then_gives_tasks_back_uncharged(app, gate):
    usual, once = gate.enqueue(), gate.using(max_attempts=1).enqueue()
    with dibs.Worker(app, grace=0.1):
        wait_until(lambda: len(gate.entered) == 2)
    assert (usual.get().status, usual.get().attempts) == ("queued", 0)
    assert (once.get().status, once.get().error.type) == ("dead_letter", "Interrupted")


@pytest.mark.stores("memory")
def test_stopping_lets_running_tasks_finish_and_starts_no_more(app, gate):
    first, second = gate.enqueue(), gate.enqueue()
    with dibs.Worker(app, concurrency=1) as worker:
        wait_until(lambda: gate.entered)
        worker.stop()
        gate.opened.set()
    assert (first.get().status, second.get().status) == ("completed", "queued")


def test_it_announces_itself_until_it_stops(app, gate):
    with dibs.Worker(app, queues=["a"], name="w1") as worker:
        wait_until(lambda: worker.healthy)
        assert [(w.name, w.names, w.queues) for w in app.client.workers()] == [("w1", ["gate"], ["a"])]
    assert not worker.healthy
    wait_until(lambda: not app.client.workers(), timeout=5)


@pytest.mark.stores("memory")
def test_worker_hooks_hear_of_each_stage_once_even_if_one_fails(app, caplog):
    events = []

    @app.on_worker
    def hook(event, name):
        events.append(f"{name} {event}")
        if event == "stopping":
            raise KeyError

    app.on_startup(lambda: events.append("startup"))
    with dibs.Worker(app, name="w1"):
        pass
    assert events == ["w1 starting", "startup", "w1 ready", "w1 stopping", "w1 stopped"]
    assert "an on_worker hook failed" in caplog.text


@pytest.mark.stores("memory")
def test_hooks_and_middleware_wrap_the_handlers_in_order(app):
    events = []

    @app.on_startup
    async def connect():
        events.append(("connect", asyncio.get_running_loop()))

    app.on_shutdown(lambda: events.append("close"))

    @app.middleware
    def traced(ctx):
        events.append(ctx.name)
        try:
            yield
        except KeyError:
            raise dibs.Fatal("translated") from None

    @app.task
    async def work():
        events.append(("work", asyncio.get_running_loop()))
        raise KeyError

    ref = work.enqueue()
    dibs.Worker(app).run(until_idle=True)
    loop = events[0][1]
    assert events == [("connect", loop), "work", ("work", loop), "close"]
    assert str(ref.get().error) == "Fatal: translated"


@pytest.mark.stores("memory")
def test_async_with_runs_coroutines_on_the_callers_loop(app):
    @app.task
    async def where() -> int:
        return id(asyncio.get_running_loop())

    async def main():
        async with dibs.Worker(app):
            return await (await where.aenqueue()).aresult(20), id(asyncio.get_running_loop())

    theirs, mine = asyncio.run(main())
    assert theirs == mine


@pytest.mark.stores("memory")
def test_it_leaves_no_thread_behind_and_can_run_again(app, caplog):
    @app.task(timeout=60, isolate=True)
    async def coroutine():
        await asyncio.to_thread(time.monotonic)

    plain = app.task(name="plain")(lambda: None)
    before, worker = set(threading.enumerate()), dibs.Worker(app)
    for _ in range(2):
        plain.enqueue(), coroutine.enqueue()
        with caplog.at_level(logging.WARNING):
            worker.run(until_idle=True)
    assert app.client.count("completed") == 4
    assert "'coroutine' cannot be isolated" in caplog.text
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_what_stops_a_worker_from_starting_is_raised(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with pytest.raises(dibs.ConfigError), dibs.Worker(dibs.App(f"sqlite:///{tmp_path}/notes.txt")):
        pass
    app = dibs.App("memory://")
    app.on_startup(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dibs.Worker(app).run()
    for options in ({"concurrency": 0}, {"lease": 0}, {"queues": []}, {"grace": -1}):
        with pytest.raises(dibs.InvalidTask, match=next(iter(options))):
            dibs.Worker(app, **options)


def test_an_idle_worker_deletes_what_is_past_its_keep(app):
    work = app.task(name="work")(lambda: None)
    work.using(keep=0.05).enqueue()
    kept = work.enqueue()
    with dibs.Worker(app):
        kept.result(30)
        wait_until(lambda: app.client.count() == 1)
    assert kept.get().status == "completed"
