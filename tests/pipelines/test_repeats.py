"""A resumed run repeats no log line, and leaves out no new one."""

import asyncio
import time
from dataclasses import dataclass

import pytest

import dibs

pytestmark = pytest.mark.stores("memory")


def lines(client, ref):
    return [line.message for line in client.logs(ref) if line.event is None]


def test_lines_are_written_once_across_waits_that_have_no_record(queue, app, client):
    child = app.task(name="child")(lambda: dibs.context().sleep("nap", 5))

    @app.task
    def work():
        ctx = dibs.context()
        ctx.log("top")
        ctx.receive("first")
        ctx.log("got first")
        ref = ctx.step("spawn", lambda: ctx.log("inside") or child.enqueue())
        ctx.log("spawned")
        ctx.gather("child", [ref])
        ctx.receive("second")
        ctx.log("got second")
        try:
            ctx.sleep("nap", 5)
        finally:
            ctx.log("end")

    ref = work.enqueue()
    for name in ("first", "second"):
        queue.advance(10)
        client.signal(ref, name)
    queue.finish(ref)
    assert lines(client, ref) == ["top", "got first", "inside", "spawned", "got second", "end"]
    assert {step.kind for step in client.inspect(ref).steps} == {"signal", "step", "sleep"}


def test_a_retry_writes_the_lines_of_the_code_that_failed(queue, app, client):
    @app.task(max_attempts=4)
    def work():
        ctx = dibs.context()
        ctx.log("once")
        ctx.step("zeroth", int)
        ctx.log(f"top {ctx.attempt}")
        if ctx.attempt == 3:
            raise OSError("it did not come to the stored step")
        ctx.step("first", int)
        ctx.log(f"after {ctx.attempt}")
        ctx.step("second", lambda: ctx.log(f"inside {ctx.attempt}") or 1 / (ctx.attempt == 4))

    ref = work.enqueue()
    queue.finish(ref)
    failed = ["once", "top 1", "after 1", "inside 1", "after 2", "inside 2", "top 3"]
    assert lines(client, ref) == [*failed, "after 4", "inside 4"]


@dataclass
class Answer:
    seconds_to_read: float

    def __post_init__(self):
        time.sleep(self.seconds_to_read)


@pytest.mark.parametrize("slow", ["a", "b", "neither"])
def test_parallel_branches_write_each_line_once(queue, app, client, slow):
    async def branch(name):
        ctx = dibs.context()
        for turn in range(3):
            await ctx.astep(f"{name}{turn}", asyncio.sleep, 0)
            await ctx.alog(f"{name}{turn}")
        await ctx.areceive(name, Answer)
        ctx.log(f"{name} done")
        await ctx.astep(f"{name} last", asyncio.sleep, 0)

    @app.task
    async def work():
        await asyncio.gather(branch("a"), branch("b"))

    ref = work.enqueue()
    for name in "ab":
        queue.run_until_idle()
        client.signal(ref, name, {"seconds_to_read": 0.05 * (name == slow)})
    queue.finish(ref)
    assert sorted(lines(client, ref)) == ["a done", "a0", "a1", "a2", "b done", "b0", "b1", "b2"]


def test_a_branch_that_awaits_its_progress_is_not_left_behind_by_a_suspension(queue, app, client):
    async def busy():
        ctx = dibs.context()
        for done in range(100):
            await ctx.aprogress(done)
        ctx.log("reported")

    @app.task
    async def work():
        await asyncio.gather(busy(), dibs.context().areceive("go"))

    ref = work.enqueue()
    queue.run_until_idle()
    assert lines(client, ref) == ["reported"]
    client.signal(ref, "go")
    queue.finish(ref)
    assert lines(client, ref) == ["reported"]


def test_a_branch_that_reports_until_a_wait_ends_does_not_hold_that_wait_up(queue, app, client, monkeypatch):
    monkeypatch.setattr("dibs.app.suspending._LONGEST_HOLD", 0.05)

    async def report():
        while True:
            await dibs.context().aprogress(0)

    @app.task(timeout=20)
    async def work():
        reporter = asyncio.create_task(report())
        dibs.context().log("waiting")
        try:
            return await dibs.context().areceive("go")
        finally:
            reporter.cancel()

    ref = work.enqueue()
    queue.run_until_idle()
    assert client.get(ref).status is dibs.Status.WAITING
    client.signal(ref, "go", 7)
    queue.run_until_idle()
    assert client.get(ref).result == 7


def test_lines_go_on_after_a_stored_failure_and_in_a_changed_handler(queue, app, client):
    version = [1]

    def outer():
        dibs.context().step("nested", int)
        raise KeyError

    @app.task
    def work():
        ctx = dibs.context()
        with pytest.raises(KeyError):
            ctx.step("outer", outer)
        ctx.sleep("nap", 5)
        ctx.log("awake")
        if version == [1]:
            ctx.step("removed", int)
        ctx.sleep("again", 5)
        ctx.step("new", int)
        ctx.log("end")

    ref = work.enqueue()
    queue.advance(6)
    version[0] = 2
    queue.finish(ref)
    assert lines(client, ref) == ["awake", "end"]
