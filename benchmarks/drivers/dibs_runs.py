"""dibs with handlers that use steps, logs, streams and `Continue`, on the app of `dibs_scheduling`."""

import asyncio
import itertools
import random
import statistics
import time

import dibs
from benchmarks.drivers import dibs_scheduling as base
from benchmarks.drivers.dibs_scheduling import app, client, completed, count_run, go, last_is_recorded, setup
from benchmarks.drivers.probe import SETTINGS, mark

__all__ = ["app", "completed", "go", "last_is_recorded", "setup"]

WORKER = [word.replace(base.__name__, __name__) for word in base.WORKER]
WRITES = 5  # steps, lines or chunks in a task
STORED_STEPS = 50
TURNS_PER_GENERATION = 20
_passes = itertools.count(1)


def double(number: int) -> int:
    return 2 * number


async def adouble(number: int) -> int:
    return 2 * number


@app.task
async def plain() -> int:
    return count_run()


@app.task
async def steps() -> int:
    ctx = dibs.context()
    for number in range(WRITES):
        await ctx.astep(f"step {number}", adouble, number)
    return count_run()


@app.task
def blocking_steps() -> int:
    ctx = dibs.context()
    for number in range(WRITES):
        ctx.step(f"step {number}", double, number)
    return count_run()


@app.task
async def lines() -> int:
    ctx = dibs.context()
    for number in range(WRITES):
        ctx.log("working", number=number)
    return count_run()


@app.task
async def chunks() -> int:
    ctx = dibs.context()
    for number in range(WRITES):
        ctx.emit(f"token {number}")
    return count_run()


@app.task
async def resumed() -> None:
    """It runs its steps and waits. After the signal it passes them all."""
    ctx = dibs.context()
    for number in range(STORED_STEPS):
        await ctx.astep(f"step {number}", adouble, number)
    if next(_passes) % SETTINGS["total"] == 0:
        mark("passed", time.time())
    await ctx.areceive("again")


@app.task
async def conversation(turns: int) -> int:
    """Each turn is a step and a wait, so each resumes the run."""
    ctx = dibs.context()
    for number in range(min(turns, TURNS_PER_GENERATION)):
        await ctx.astep(f"reply {number}", adouble, number)
        await ctx.asleep(f"pause {number}", 0.001)
    if turns > TURNS_PER_GENERATION:
        raise dibs.Continue({"turns": turns - TURNS_PER_GENERATION})
    return count_run()


@app.task
async def timed() -> tuple[float, float]:
    """Emits the time, and returns when it began and ended. It pauses so that its reader is waiting."""
    began = time.time()
    await asyncio.sleep(random.uniform(0.02, 0.04))
    dibs.context().emit(time.time())
    await asyncio.sleep(random.uniform(0.02, 0.04))
    return began, time.time()


def store(size: int) -> tuple[int, float]:
    """Enqueue `size` tasks, or one conversation of that many turns. The enqueue is not measured."""
    name = SETTINGS["handler"]
    tasks = [dibs.NewTask(name, {"turns": size})] if name == "conversation" else [dibs.NewTask(name)] * size
    return len(client.enqueue_many(tasks)), 0


def signal_all() -> bool:
    """Once every task waits, make them all ready behind a pause."""
    if client.count("waiting") < SETTINGS["total"]:
        return False
    client.pause()
    for task in client.list(limit=SETTINGS["total"]):
        client.signal(task, "again")
    return True


def resume() -> float:
    began = time.time()
    client.resume()
    return began


def latencies(count: int) -> list[float]:
    """The median seconds from an enqueue to its handler, an emit to its reader, and a return to `result`."""
    found = []
    for _ in range(count):
        time.sleep(random.uniform(0.02, 0.04))
        sent = time.time()
        ref = timed.enqueue()
        for chunk in ref.stream():
            streamed = time.time() - chunk.value
            break
        began, ended = ref.result(60)
        found.append((began - sent, streamed, time.time() - ended))
    return [statistics.median(column) for column in zip(*found, strict=True)]
