"""The app of a run. Each result and step value begins with the fence of the claim that made it."""

import asyncio
import contextlib
import json
import os
import random
import time

import dibs
from dibs.app.control import Suspend
from dibs.core.records import SECOND
from tests.chaos.history import (
    STEP,
    Branched,
    Indexed,
    Lingered,
    Raised,
    Received,
    Started,
    StepGave,
    StepRan,
    now,
)
from tests.chaos.member import history, is_first, shared

app = dibs.App()
# No run of bad luck may end a task, so that any dead letter means something.
patient = app.task(max_attempts=100, backoff=0.05)

Result = list[int]
LargeResult = tuple[int, str]
_LARGE = 250_000  # bytes


class Planned(Exception):
    pass


@contextlib.contextmanager
def attempt():
    ctx = dibs.context()
    history.write(Started(ctx.id, ctx._job.token, os.getpid(), now()))
    try:
        yield ctx
    except Suspend as suspension:
        history.write(Raised(ctx._job.token, "Suspend", now()))
        # A sleep that resumes while the clock is a day back asks for another day. If the step is undone
        # before that is recorded, it stays late, as docs/reference/guarantee.md says. A run cannot wait.
        if (suspension.delay or 0) > STEP * SECOND / 2:
            suspension.delay = SECOND // 2
        raise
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


@patient
def alert(failure: dibs.Failure) -> Result:
    return work(0)


mortal = app.task(max_attempts=100, backoff=0.05, on_failure=alert)


@app.task(max_attempts=1, on_failure=alert)
def once(label: str, seconds: float) -> Result:
    return work(seconds)


@patient
def flaky(label: str) -> Result:
    with attempt() as ctx:
        if ctx.attempt == 1:
            raise Planned
        return [ctx.fence]


@mortal
def doomed(label: str) -> Result:
    with attempt():
        raise dibs.Fatal("as planned")


@patient
def join(label: str, parents: list[Result]) -> Result:
    with attempt() as ctx:
        return [ctx.fence, *(parent[0] for parent in parents)]


@app.task(max_attempts=100, backoff=0.05, tags=["run:{label}"])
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
def pay(label: str) -> Result:
    """The card is declined only once, so a resumed run that tried it again would pay both ways."""
    with attempt() as ctx:

        def card() -> Result:
            if is_first(f"{ctx.id}.declined"):
                raise Planned
            return [ctx.fence]

        def wallet() -> Result:
            history.write(Branched(ctx.id, "wallet", ctx.fence), StepRan(ctx.id, "wallet", ctx.fence))
            return [ctx.fence]

        try:
            ctx.step("card", card)
        except Planned:
            history.write(StepGave(ctx.id, "wallet", ctx.step("wallet", wallet)[0]))
        else:
            history.write(Branched(ctx.id, "card", ctx.fence))
        ctx.sleep("settle", 0.3)
        return [ctx.fence]


def large_text(label):
    """It begins with the label that it is made from, so that any reader can check it."""
    return f"{label} {random.Random(label).randbytes(_LARGE // 2).hex()}"


def receive(ctx, what, text):
    history.write(Received(ctx.id, what, text == large_text(text.partition(" ")[0])))


@patient
def large_payload(label: str, text: str) -> Result:
    with attempt() as ctx:
        receive(ctx, "payload", text)
        return [ctx.fence]


@patient
async def large_result(label: str) -> LargeResult:
    with attempt() as ctx:
        await asyncio.sleep(0.2)  # so that many end together
        return ctx.fence, large_text(label)


@patient
def large_join(label: str, parents: list[LargeResult]) -> Result:
    with attempt() as ctx:
        for _, text in parents:
            receive(ctx, "parent's result", text)
        return [ctx.fence, *(fence for fence, _ in parents)]


@patient
def large_step(label: str) -> Result:
    with attempt() as ctx:

        def fetch() -> LargeResult:
            history.write(StepRan(ctx.id, "fetch", ctx.fence))
            return ctx.fence, large_text(label)

        fence, text = ctx.step("fetch", fetch)
        history.write(StepGave(ctx.id, "fetch", fence))
        receive(ctx, "step value", text)
        ctx.sleep("rest", 0.3)
        return [ctx.fence]


@patient
async def bystander(label: str) -> Result:
    """Holds a lease for as long as the opening lasts."""
    with attempt() as ctx:
        while not shared("begun").exists():
            await asyncio.sleep(0.1)
        return [ctx.fence]


@patient
def credit(label: str, account: int) -> Result:
    with attempt() as ctx:

        def add(connection) -> Result:
            connection.execute(f"UPDATE account SET balance = balance + 1 WHERE number = {account:d}")
            return [ctx.fence]

        history.write(StepGave(ctx.id, "credit", ctx.atomic("credit", add)[0]))
        return [ctx.fence]


@mortal
def mended(label: str) -> Result:
    """It dies once, and the operator replays it."""
    with attempt() as ctx:
        if is_first(f"{ctx.id}.died"):
            raise dibs.Fatal("as planned")
        return [ctx.fence]


@mortal
def poisoned(label: str) -> Result:
    """It dies, and the operator deletes it."""
    with attempt():
        raise dibs.Fatal("as planned")


@patient
def unwanted(label: str) -> Result:
    """The operator cancels it, usually before it starts."""
    return work(0)


@patient
async def withdrawn(label: str) -> Result:
    """The operator cancels it while it runs, and it is slow to stop."""
    with attempt() as ctx:
        try:
            await asyncio.sleep(0.6)
        except asyncio.CancelledError:
            await asyncio.sleep(0.1)
            history.write(Lingered(ctx._job.token, now()))
            raise
        return [ctx.fence]


@app.task(max_attempts=100, backoff=0.05, debounce=dibs.Debounce("{document}", quiet=0.03))
async def reindex(label: str, document: str) -> Result:
    with attempt() as ctx:
        history.write(Indexed(ctx.id, label, ctx.fence))
        await asyncio.sleep(0.25)  # so that the next edit often finds it running
        return [ctx.fence]


@app.task(max_attempts=100, backoff=0.05, queue="flood")
async def flooded(label: str) -> Result:
    with attempt() as ctx:
        await asyncio.sleep(0.03)
        return [ctx.fence]


@app.bulk_task(size=8, wait=0.05, max_attempts=100, backoff=0.05)
def bundled(labels: list[str]) -> list[Result | Exception]:
    """Some tasks of a call fail, and the others complete."""
    members, results = dibs.context().members, []
    history.write(*(Started(task.id, task._job.token, os.getpid(), now()) for task in members))
    time.sleep(0.05)
    for label, task in zip(labels, members, strict=True):
        history.write(Received(task.id, "item", json.loads(task._job.payload) == {"item": label}))
        fails = task.attempt == 1 and label.endswith("3")
        if fails:
            history.write(Raised(task._job.token, "Planned", now()))
        results.append(Planned() if fails else [task.fence])
    return results


@patient
def tick() -> Result:
    return work(0)


app.schedule(tick, every=0.5, catch_up=4)
