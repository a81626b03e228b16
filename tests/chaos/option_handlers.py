"""The handlers that use the options of a task, edits, signals, forks and stored schedules.

Workers load the app from here, since this module imports all of the other handlers.
"""

import asyncio

import dibs
from tests.chaos.durable_handlers import app
from tests.chaos.handlers import Result, attempt, nap, patient, work
from tests.chaos.history import DELAY, EXPIRY, SIDE_QUEUE, TIMEOUT, Branched, Fleeting, StepRan
from tests.chaos.member import history, is_first

__all__ = ["app"]


def declared(**options):
    return app.task(max_attempts=100, backoff=0.05, **options)


@declared(delay=DELAY)
def delayed(label: str) -> Result:
    return work(0)


@declared(queue=SIDE_QUEUE, expires=EXPIRY)
def perishable(label: str) -> Result:
    """It expires if it finds its queue paused."""
    return work(0.02)


@declared(timeout=TIMEOUT)
async def overdue(label: str, seconds: float) -> Result:
    with attempt() as ctx:
        if ctx.attempt == 1:
            await asyncio.sleep(seconds)
        return [ctx.fence, ctx.attempt]


@patient
def snoozer(label: str) -> Result:
    with attempt() as ctx:
        if is_first(f"{ctx.id}.snoozed"):
            raise dibs.Snooze(0.05)
        return [ctx.fence]


@patient
async def sole(label: str) -> Result:
    """Several enqueues share its unique string."""
    with attempt() as ctx:
        await asyncio.sleep(0.1)
        return [ctx.fence]


@declared(delay=10 * 86_400)
def draft(label: str, version: int) -> Result:
    """It is due only once the operator has edited it."""
    return [*work(0), version]


def _leave_soon():
    with attempt() as ctx:
        history.write(Fleeting(ctx.id))
        return [ctx.fence]


@declared(keep=0.1)
def fleeting(label: str) -> Result:
    return _leave_soon()


@declared(keep=0.01)
def ancestor(label: str) -> Result:
    """It may be deleted only once its heir has had its result."""
    return _leave_soon()


@declared(delay=DELAY)
def heir(label: str, legacy: Result) -> Result:
    return [*work(0), *legacy]


@patient
def shipped(label: str) -> Result:
    """It is enqueued in the transaction that stores its order."""
    return work(0)


@patient
def listener(label: str, number: int) -> Result:
    """A signal races a child, and it returns the signal's value whichever wins."""
    with attempt() as ctx:

        def spawn() -> tuple[int, dibs.TaskRef[Result]]:
            return ctx.fence, nap.enqueue(f"{label}+rival", 0.1)

        won = ctx.select("race", signals=["go"], tasks=[ctx.step("spawn", spawn)[1]])
        history.write(Branched(ctx.id, won.kind, ctx.fence))
        value = ctx.receive("go", int)
        ctx.sleep("rest", 0.1)
        return [ctx.fence, value]


@patient
def signaller(label: str, task_id: str, number: int) -> Result:
    with attempt() as ctx:
        app.client.signal(task_id, "go", number)
        return [ctx.fence]


@patient
def essay(label: str) -> Result:
    with attempt() as ctx:

        def write(step: str) -> Result:
            history.write(StepRan(ctx.id, step, ctx.fence))
            return [ctx.fence]

        for step in ("outline", "text"):
            ctx.step(step, write, step)
        return [ctx.fence]


@patient
def forker(label: str, task_id: str, result: Result) -> Result:
    """Forks an essay that has completed. If it is cut off, its next attempt repeats the call."""
    with attempt() as ctx:
        original = app.client.get(task_id).payload["label"]
        app.client.fork(task_id, "text", {"label": f"{original}+fork"}, request_id=label)
        return [ctx.fence, *result]


@patient
def tock() -> Result:
    """The task of the stored schedule."""
    return work(0)
