"""dibs, with the extra handlers and fills of the rows that have no peer."""

import asyncio
import time
from importlib import import_module
from importlib.util import find_spec

from msgspec.structs import replace

import dibs
from benchmarks.drivers.probe import SETTINGS, URL, hit, mark

if find_spec("uvloop"):
    asyncio.set_event_loop_policy(import_module("uvloop").EventLoopPolicy())

NAME = SETTINGS.get("name", "noop")
DAY = 86_400
WORKER = ["-m", "dibs", "worker", f"{__name__}:app", *SETTINGS.get("flags", [])]
WORKER += [] if SETTINGS.get("logging") else ["--quiet"]

app = dibs.App(URL, timeout=120 if SETTINGS.get("patient") else None)
client = app.client
app.on_startup(lambda: mark("ready", time.time()))
_completed_before = 0
_REASONS = {"foreign": "no_worker", "delayed": "delayed", "waiting": "parents", "limited": "limit"}


async def coroutine(sent: float) -> int:
    return hit(sent)


def function(sent: float) -> int:
    return hit(sent)


def nap(sent: float) -> int:
    hit(sent)
    time.sleep(0.01)
    return 1


def hang(sent: float) -> None:
    mark("start", time.time())
    time.sleep(600)


handler = app.task(name=NAME)(globals()[SETTINGS["handler"]])


def setup() -> None:
    global _completed_before
    _completed_before = client.count("completed")


def one(sent: float) -> None:
    handler.enqueue(sent)


def many(count: int) -> None:
    client.enqueue_many([dibs.NewTask(NAME, {"sent": 0}) for _ in range(count)])


def results() -> int:
    if any(task.result != 1 for task in client.list("completed", name=NAME).items):
        raise RuntimeError("a completed task has lost its result")
    return client.count("completed") - _completed_before


def unacknowledged(total: int) -> int:
    return total - client.count("completed") + _completed_before


def pause() -> None:
    client.pause()


def resume() -> None:
    client.resume()


def pile(kind: str, total: int) -> str:
    """Store tasks of one kind, straight through the store since that is quicker. Returns the last id."""
    # These are private, and `benchmarks.compare` runs the rest of this file on other versions.
    from dibs.core import building, options
    from dibs.core.ids import new_id

    wanted: options.Options = {}
    if kind == "delayed":
        wanted = {"delay": DAY}
    elif kind == "limited":
        wanted = {"limit": dibs.Limit("full", concurrency=1)}
        client.enqueue("holder", **wanted)
        client.claim(lease=DAY, names=["holder"])
    for done in range(0, total, 5_000):
        if kind == "waiting":
            wanted = {"after": [client.enqueue("parent", delay=DAY)]}
        model = building.insert_params(NAME, b'{"sent":0}', options.resolve(wanted))
        batch = [replace(model, id=new_id()) for _ in range(min(5_000, total - done))]
        client._session.call(lambda store, batch=batch: store.enqueue(batch))
    if (found := client.count(name=NAME)) != total:
        raise RuntimeError(f"stored {found} of {total} tasks")
    if (found := client.explain(batch[-1].id)).reason != _REASONS[kind]:
        raise RuntimeError(f"the pile is not {kind}: {found.reason}, {found.message}")
    return batch[-1].id


def reads(task_id: str) -> dict[str, float]:
    """Milliseconds for each. `list` is the slowest of three first pages, one of which matches nothing."""

    def timed(call, *arguments) -> float:
        began = time.perf_counter()
        call(*arguments)
        return (time.perf_counter() - began) * 1_000

    pages = [timed(client.list, status) for status in (None, client.get(task_id).status, "dead_letter")]
    return {"stats": timed(client.stats), "list": max(pages), "explain": timed(client.explain, task_id)}
