"""dibs under one of `benchmarks.workloads`. It uses public names only, so that it runs on any version."""

import asyncio
import itertools
import time
from pathlib import Path

import dibs
from benchmarks.drivers.probe import SETTINGS, URL, mark
from benchmarks.workloads import SLOTS, WORKLOADS

WORKLOAD = WORKLOADS[SETTINGS["workload"]]
WORKER = ["-m", "dibs", "worker", f"{__name__}:app", "--quiet", "--concurrency", str(SLOTS), *WORKLOAD.flags]
_GO, _LAST = Path("go"), Path("last")  # in the rig's folder

app = dibs.App(URL, timeout=120)
client = app.client
_runs = itertools.count(1)
_TOTAL = SETTINGS["total"]


@app.on_startup
def wait_for_the_clock() -> None:
    """A worker claims nothing until this returns, so its start is not measured."""
    mark("ready", time.time())
    while not _GO.exists():
        time.sleep(0.002)


def count_run() -> int:
    """Note that a handler is about to end, and return its number."""
    number = next(_runs)
    if number == _TOTAL:
        _LAST.write_text(dibs.context().id)
        mark("last", time.time())
    return number


async def work(fails: bool = False) -> int:
    if fails and dibs.context().attempt == 1:
        raise dibs.Retry
    if count_run() > _TOTAL > 0:
        # The rest of a large workload is not measured, so it must not keep the worker busy.
        await asyncio.sleep(3_600)
    return 1


for _number in range(WORKLOAD.names):
    app.task(name=f"work{_number}")(work)


def setup() -> None:
    client.count()
    if WORKLOAD.paused:
        client.pause(queue=WORKLOAD.paused)


def store(size: int, queue: str | None = None) -> tuple[int, float]:
    """Enqueue the workload, and return the number of enqueues and the CPU seconds that they took here.

    With a `queue`, the tasks go there, and share no limit with those of another queue.
    """
    total, count, spent = round(size * WORKLOAD.stored), 0, 0.0

    def enqueue(tasks: list[dibs.NewTask]) -> list[dibs.Task]:
        nonlocal count, spent
        began = time.process_time()
        stored = client.enqueue_many(tasks)
        count, spent = count + len(tasks), spent + time.process_time() - began
        return stored

    for first in range(0, total, 1_000):
        batch = [WORKLOAD.options(dibs, n, size) for n in range(first, min(first + 1_000, total))]
        stored = enqueue([_new_task(queue, **options) for options in batch])
        if parents := [task for task, options in zip(stored, batch, strict=True) if "dependent" in options]:
            enqueue([_new_task(queue, after=parent) for parent in parents])
    return count, spent


def _new_task(own_queue, name="work0", fails=False, dependent=False, **options) -> dibs.NewTask:
    if own_queue:
        options["queue"] = own_queue
        if limit := options.get("limit"):
            options["limit"] = dibs.Limit(f"{own_queue}:{limit.key}", limit.concurrency)
    return dibs.NewTask(name, {"fails": fails}, **options)


def go() -> float:
    _GO.touch()
    return time.time()


def last_is_recorded() -> bool:
    """A worker reports outcomes in order, and one task is cheaper to read than the counts of many lanes."""
    return client.get(_LAST.read_text()).result is not None


def completed() -> int:
    return client.count("completed")
