"""The app of a run. Each result and step value begins with the fence of the claim that made it."""

import asyncio
import contextlib
import os
import time

import dibs
from tests.chaos.history import Raised, Started, StepGave, StepRan, now
from tests.chaos.member import history

app = dibs.App()
# No run of bad luck may end a task, so that any dead letter means something.
patient = app.task(max_attempts=100, backoff=0.05)

Result = list[int]


class Planned(Exception):
    pass


@contextlib.contextmanager
def attempt():
    ctx = dibs.context()
    history.write(Started(ctx.id, ctx._job.token, os.getpid(), now()))
    try:
        yield ctx
    except BaseException as error:
        history.write(Raised(ctx._job.token, type(error).__name__, now()))
        raise


def work(seconds):
    with attempt() as ctx:
        if seconds:
            time.sleep(seconds)
        return [ctx.fence]


@patient
def plain(label: str, seconds: float = 0) -> Result:
    return work(seconds)


@patient
async def nap(label: str, seconds: float = 0) -> Result:
    with attempt() as ctx:
        await asyncio.sleep(seconds)
        return [ctx.fence]


@app.task(max_attempts=1)
def once(label: str, seconds: float) -> Result:
    return work(seconds)


@patient
def flaky(label: str) -> Result:
    with attempt() as ctx:
        if ctx.attempt == 1:
            raise Planned
        return [ctx.fence]


@patient
def doomed(label: str) -> Result:
    with attempt():
        raise dibs.Fatal("as planned")


@patient
def join(label: str, parents: list[Result]) -> Result:
    with attempt() as ctx:
        return [ctx.fence, *(parent[0] for parent in parents)]


@patient
def flow(label: str) -> Result:
    with attempt() as ctx:

        def think() -> Result:
            history.write(StepRan(ctx.id, "think", ctx.fence))
            time.sleep(0.05)
            return [ctx.fence]

        def spawn() -> tuple[int, list[dibs.TaskRef[Result]]]:
            history.write(StepRan(ctx.id, "spawn", ctx.fence))
            return ctx.fence, [nap.enqueue(f"{label}/{side}", 0.1) for side in "ab"]

        history.write(StepGave(ctx.id, "think", ctx.step("think", think)[0]))
        fence, children = ctx.step("spawn", spawn)
        history.write(StepGave(ctx.id, "spawn", fence))
        ctx.sleep("rest", 0.05)
        return [ctx.fence, *(result[0] for result in ctx.gather("children", children))]


@patient
def credit(label: str) -> Result:
    with attempt() as ctx:

        def add(connection) -> Result:
            connection.execute("UPDATE account SET balance = balance + 1")
            return [ctx.fence]

        history.write(StepGave(ctx.id, "credit", ctx.atomic("credit", add)[0]))
        return [ctx.fence]


@patient
def tick() -> Result:
    return work(0)


app.schedule(tick, every=0.25, catch_up=4)
