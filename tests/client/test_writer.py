"""The shared writer, over a real store whose `write` can be held up or made to fail."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dibs
from dibs.client import write_batches
from dibs.client.writer import SharedWriter, TaskWriter
from dibs.core.records import Verdict
from dibs.core.writes import LogId, LogQuery, NewStep, Write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


class Gate:
    """Passes each batch on to the store once it is open, after raising any errors that it has been given."""

    def __init__(self, store):
        self._write, self.batches, self.errors = store.write, [], []
        self.open = threading.Event()
        self.open.set()

    def write(self, batch):
        self.batches.append(batch)
        assert self.open.wait(30)
        if self.errors:
            raise self.errors.pop(0)
        return self._write(batch)


class Running:
    """A claimed task and its writer."""

    def __init__(self, client, shared, patience=30):
        self._client, self.id = client, client.enqueue("work").id
        self._token = client.claim().token
        self.writer = TaskWriter(shared, patience, lambda: False)

    def write(self, *steps, **fields):
        return Write(self.id, self._token, steps=[NewStep(name, b"1") for name in steps], **fields)

    @property
    def steps(self):
        return [step.name for step in self._client._session.store.steps(self.id)[1]]


@pytest.fixture
def gate(client):
    return Gate(client._session.store)


@pytest.fixture
def running(client, gate):
    shared = SharedWriter(gate)
    return lambda **settings: Running(client, shared, **settings)


def hold(gate, task):
    """Leave one write in flight, so that those after it gather."""
    gate.open.clear()
    task.writer.post(task.write("first"))
    wait_until(lambda: gate.batches)


def test_threads_and_coroutines_share_the_batch_that_gathers(gate, running):
    first, *tasks = [running() for _ in range(7)]
    hold(gate, first)

    async def coroutines():
        parts = [task.writer.post(task.write("step")) for task in tasks[3:]]
        await asyncio.gather(*map(first.writer.shared.await_done, parts))

    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(task.writer.send, task.write("step")) for task in tasks[:3]]
        waiting.append(pool.submit(asyncio.run, coroutines()))
        wait_until(lambda: all(task.writer.last for task in tasks))
        assert not any(future.done() for future in waiting)
        gate.open.set()
    assert [len(batch.writes) for batch in gate.batches] == [1, 6]
    assert [task.steps for task in tasks] == [["step"]] * 6


def test_a_lone_write_is_sent_by_its_own_thread(gate, running, monkeypatch):
    task, senders, write = running(), [], gate.write
    monkeypatch.setattr(gate, "write", lambda batch: senders.append(threading.get_ident()) or write(batch))
    task.writer.send(task.write("step"))
    assert (senders, task.steps) == ([threading.get_ident()], ["step"])


def test_one_tasks_writes_take_effect_in_order_when_they_are_merged(gate, running):
    task = running()
    hold(gate, task)
    for write in [task.write("b"), task.write("gone"), task.write(forget=["gone", "first"]), task.write("a")]:
        task.writer.post(write)
    gate.open.set()
    task.writer.flush()
    assert (len(gate.batches), task.steps) == (2, ["b", "a"])


@pytest.mark.parametrize("bound", ["WRITE_ROWS", "EXCHANGE_BYTES"])
def test_batches_are_bounded_and_so_is_their_number(client, gate, running, monkeypatch, bound):
    monkeypatch.setattr(write_batches, bound, 3)
    task = running()
    hold(gate, task)
    for _ in range(12):
        assert not task.writer.shared.is_full or len(task.writer.shared._batches) == 5
        task.writer.extend_last(b"1") or task.writer.post(task.write(lines=[b"1"]))
    assert task.writer.shared.is_full
    gate.open.set()
    task.writer.flush()
    assert [len(batch.writes[0].lines) for batch in gate.batches] == [0, 3, 3, 3, 3]


def test_the_same_batch_is_resent_through_an_outage(gate, running):
    task = running()
    gate.errors = [dibs.StoreUnavailable("down")] * 3
    assert task.writer.send(task.write("step")).error is None
    assert (len(gate.batches), {batch.number for batch in gate.batches}, task.steps) == (4, {1}, ["step"])


def test_nothing_is_stored_after_a_write_that_was_given_up_but_other_tasks_go_on(gate, running):
    hasty, patient = running(patience=0.001), running()
    hold(gate, hasty)
    gate.errors = [dibs.StoreUnavailable("down")] * 2
    hasty.writer.post(hasty.write("second"))
    patient.writer.post(patient.write(lines=[b"dropped"]), optional=True)
    patient.writer.post(patient.write("step"))
    gate.open.set()
    patient.writer.flush()
    assert hasty.writer.send(hasty.write("third")).error is hasty.writer.error is not None
    assert (hasty.steps, patient.steps) == ([], ["step"])


def test_a_line_gets_two_tries_and_losing_it_stops_nothing(gate, running):
    task = running()
    gate.errors = [dibs.StoreUnavailable("down")] * 2
    assert task.writer.send(task.write(lines=[b"1"]), optional=True).error
    assert (task.writer.send(task.write("step")).error, task.steps) == (None, ["step"])


@pytest.mark.parametrize("is_async", [False, True])
def test_an_outcome_waits_for_a_chunk_although_a_later_line_is_dropped(url, monkeypatch, is_async):
    app = dibs.App(url)
    gate = Gate(app._session.store)
    monkeypatch.setattr(app._session.store, "write", gate.write)

    def write_in_an_outage():
        ctx = dibs.context()
        ctx._open_journal()
        gate.open.clear()
        gate.errors = [dibs.StoreUnavailable("down")] * 8
        ctx._journal.writer.post(Write(ctx._job.id, ctx._job.token, appends=[("log", b"chunk")]))
        wait_until(lambda: gate.batches)
        ctx.log("line")
        gate.open.set()

    async def coroutine():
        write_in_an_outage()

    task = app.task(name="work")(coroutine if is_async else write_in_an_outage).enqueue()
    with app, dibs.Worker(app):
        task.result(timeout=30)
        _, (page,) = app._session.store.read_logs([LogQuery(LogId(task.id, "log"))])
    assert [item.data for item in page.items] == [b"chunk"]


def test_a_write_that_the_store_refuses_fails_alone(client, gate, running):
    first, bad, good, stale = running(), running(), running(), running()
    client.cancel(stale.id)
    hold(gate, first)
    bad.writer.post(bad.write("\ud800"))
    for task in (good, stale):
        task.writer.post(task.write("step"))
    gate.open.set()
    stale.writer.flush()
    assert (bool(bad.writer.error), good.steps, stale.writer.refusal) == (True, ["step"], Verdict.CANCELLED)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_queued_writes_to_its_parent_and_sends_its_own(gate, running):
    task = running()
    hold(gate, task)
    if (pid := os.fork()) == 0:
        try:
            gate.open = threading.Event()
            gate.open.set()
            task.writer.flush()
            task.writer.send(task.write("child"))
        finally:
            os._exit(0)
    wait_until(lambda: task.steps == ["child"])
    os.waitpid(pid, 0)
    gate.open.set()
    task.writer.flush()
    assert task.steps == ["child", "first"]


def test_a_step_that_is_cancelled_during_its_write_is_stored_and_lines_precede_the_outcome(url, monkeypatch):
    app, calls = dibs.App(url), []
    gate = Gate(app._session.store)
    monkeypatch.setattr(app._session.store, "write", gate.write)
    monkeypatch.setattr(app._session.store, "steps", None)  # A first run reads none.

    async def pay():
        calls.append("paid")
        return 7

    @app.task(max_attempts=1)
    async def work():
        ctx = dibs.context()
        gate.open.clear()
        paying = asyncio.create_task(ctx.astep("pay", pay))
        while not gate.batches:
            await asyncio.sleep(0.001)
        paying.cancel()
        assert not (await asyncio.wait([paying], timeout=0.02))[0]
        gate.open.set()
        await asyncio.wait([paying])
        value = await ctx.astep("pay", pay)
        gate.errors.append(dibs.StoreUnavailable("down"))
        ctx.log("last")
        return paying.cancelled(), value

    ref = work.enqueue()
    dibs.Worker(app).run(until_idle=True)
    assert (ref.result(0), calls) == ([True, 7], ["paid"])
    assert "last" in [line.message for line in app.client.logs(ref)]


def test_a_task_does_not_complete_without_the_chunks_that_it_emitted(url, monkeypatch):
    app = dibs.App(url)
    gate = Gate(app._session.store)
    monkeypatch.setattr(app._session.store, "write", gate.write)

    @app.task
    def work():
        gate.errors += [dibs.InvalidTask("refused")] * (dibs.context().attempt == 1)
        gate.open.clear()
        dibs.context().emit("text")
        threading.Timer(0.05, gate.open.set).start()

    ref = work.enqueue()
    dibs.Worker(app).run(until_idle=True)
    assert (ref.get().attempts, [chunk.value for chunk in ref.stream()]) == (2, ["text"])
