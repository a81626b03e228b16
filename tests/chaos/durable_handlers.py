"""The handlers that use channels, streams, step options, `Continue` and the run tree."""

import asyncio
import contextlib
import time

import dibs
from tests.chaos.handlers import Planned, Result, app, attempt, patient
from tests.chaos.history import BOOTH_SLOTS, STEP_TRIES, Held, Tried, now
from tests.chaos.member import history, is_first

__all__ = ["app"]

_BOOTH = dibs.Limit("booth", concurrency=BOOTH_SLOTS)
_READS_PER_GENERATION = 3


@patient
def announcer(label: str, channel: str, messages: list[int]) -> Result:
    with attempt() as ctx:

        def say(message: int) -> Result:
            app.client.publish(channel, message)
            time.sleep(0.1)
            return [ctx.fence]

        for message in messages:
            ctx.step(f"say {message}", say, message)
        return [ctx.fence]


@patient
def reader(label: str, channel: str, count: int, selects: bool, seen: list[int]) -> Result:
    """Returns all that it has read, over several generations, once that is `count` different messages."""
    with attempt() as ctx:
        for number in range(_READS_PER_GENERATION):
            if selects:
                message = ctx.select(f"read {number}", signals=["never"], channels=[channel]).value
            else:
                message = ctx.read(f"read {number}", channel)
            seen = [*seen, message]
            if len(set(seen)) == count:
                return [ctx.fence, *seen]
        raise dibs.Continue(
            {"label": label, "channel": channel, "count": count, "selects": selects, "seen": seen}
        )


@patient
async def narrator(label: str) -> Result:
    """Emits `history.STORY`, though a try of a step fails, and so does an attempt."""
    with attempt() as ctx:

        async def tell(*chunks: int, fails_once: bool = False) -> Result:
            for chunk in chunks:
                ctx.emit(chunk)
                await asyncio.sleep(0.04)
            if fails_once and is_first(f"{ctx.id}.stumbled"):
                raise Planned
            return [ctx.fence]

        ctx.emit(0)
        await ctx.using(max_attempts=100, backoff=0.01).astep("begin", tell, 1, 2, fails_once=True)
        ctx.emit(3)
        await ctx.asleep("breathe", 0.05)
        ctx.emit(4)
        await ctx.astep("go on", tell, 5, 6)
        await tell(7)
        if ctx.attempt == 1:
            raise Planned
        ctx.emit(8)
        return [ctx.fence]


@patient
async def stubborn(label: str) -> Result:
    """Its step fails on every try, and it goes on without it."""
    with attempt() as ctx:

        async def fail() -> Result:
            history.write(Tried(ctx.id, ctx.idempotency_key))
            await asyncio.sleep(0.03)
            raise Planned

        with contextlib.suppress(Planned, dibs.StepInterrupted):
            await ctx.using(max_attempts=STEP_TRIES, backoff=0.05).astep("call", fail)
        await ctx.asleep("rest", 0.05)
        return [ctx.fence]


@patient
async def caller(label: str) -> Result:
    with attempt() as ctx:

        async def call() -> Result:
            began = now()
            await asyncio.sleep(0.05)
            history.write(Held(ctx._job.token, began, now()))
            return [ctx.fence]

        for name in ("first", "second"):
            await ctx.using(limit=_BOOTH).astep(name, call)
        return [ctx.fence]


@patient
async def trunk(label: str) -> Result:
    """The root of a tree, which the operator cancels as it grows."""
    return await _grow(label)


@patient
async def branch(label: str) -> Result:
    return await _grow(label)


async def _grow(label):
    with attempt() as ctx:
        if label.count("~") == 3:
            await ctx.asleep("leaf", 2)
            return [ctx.fence]

        async def spawn() -> Result:
            await branch.aenqueue(f"{label}~0")
            return [ctx.fence]

        await ctx.astep("spawn", spawn)
        await asyncio.sleep(0.04)
        # No token guards an enqueue outside a step, so this one can come after the cancel.
        await branch.using(key=label).aenqueue(f"{label}~1")
        return [ctx.fence]
