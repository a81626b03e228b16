"""dibs under the work of `benchmarks.sustained.mix`, written as an application would be."""

import asyncio
import time
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import dibs
from benchmarks.drivers.probe import SETTINGS, URL, mark
from benchmarks.sustained import mix
from benchmarks.sustained.mix import Arrival, Kind
from benchmarks.sustained.starts import record, record_plain

if find_spec("uvloop"):
    asyncio.set_event_loop_policy(import_module("uvloop").EventLoopPolicy())

WORKER = ["-m", "dibs", "worker", f"{__name__}:app", *SETTINGS["flags"]]
RETENTION = SETTINGS["retention"]
FOR_TENANT = {
    "fair": "{order.tenant}",
    "limit": dibs.Limit("tenant:{order.tenant}", concurrency=mix.TENANT_LIMIT),
    "keep": RETENTION,
}

app = dibs.App(URL, timeout=120)
app.on_startup(lambda: mark("ready", time.time()))


@dataclass
class Item:
    sku: str
    title: str
    count: int
    price: float


@dataclass
class Order:
    number: int
    due: float
    tenant: str
    note: str
    items: list[Item]


ITEMS = [Item(**item) for item in mix.ITEMS]


@app.task(name="plain")
async def plain(order: dict[str, Any]) -> int:
    return record_plain(order)


@app.task(**FOR_TENANT)
async def confirm(order: Order) -> int:
    record(order.number, Kind.PLAIN, order.due)
    return len(order.items)


@app.task(**FOR_TENANT, backoff=mix.BACKOFF)
async def notify(order: Order) -> int:
    if dibs.context().attempt == 1:
        record(order.number, Kind.FAILING, order.due)
        raise ConnectionError("the mail server is busy")
    record(order.number, Kind.RETRY, order.due)
    return 1


async def advance(order: Order, stage: int) -> int:
    record(order.number, Kind.STEP, order.due)
    return stage + 1


@app.task(**FOR_TENANT)
async def fulfil(order: Order) -> int:
    record(order.number, Kind.STEPPED, order.due)
    stage = 0
    while stage < mix.STEPS:
        stage = await dibs.context().astep(f"stage {stage}", advance, order, stage)
    return stage


@app.task(**FOR_TENANT)
async def quote(order: Order) -> float:
    record(order.number, Kind.PARENT, order.due)
    return time.time()


@app.task(**FOR_TENANT)
async def choose(order: Order, quoted_at: list[float]) -> int:
    record(order.number, Kind.DEPENDENT, max(quoted_at))
    return len(quoted_at)


@app.task(fair="tenant-{number}", keep=RETENTION)
async def summarize(number: int) -> None:
    record(number, Kind.TICK, dibs.context().tick.timestamp())


async def compare_quotes(order: Order) -> None:
    async with app.batch():
        quotes = [await quote.aenqueue(order) for _ in range(mix.PARENTS)]
        await choose.aenqueue(order, [one.output for one in quotes])


_ENQUEUE = {
    Kind.PLAIN: confirm.aenqueue,
    Kind.FAILING: notify.aenqueue,
    Kind.STEPPED: fulfil.aenqueue,
    Kind.PARENT: compare_quotes,
}


def setup() -> None:
    app.client.count()


async def submit(batch: list[Arrival]) -> None:
    """In the mix each arrival is a call of its own, as in a web server. Plain tasks go as the peers' do."""
    if SETTINGS["part"] == "plain":
        tasks = [dibs.NewTask("plain", {"order": one.payload()}, keep=RETENTION) for one in batch]
        await app.aclient.enqueue_many(tasks)
    else:
        orders = [(one.kind, Order(one.number, one.due, one.tenant, one.note, ITEMS)) for one in batch]
        await asyncio.gather(*(_ENQUEUE[kind](order) for kind, order in orders))


def put_schedules() -> None:
    for number in range(mix.SCHEDULES):
        cron = f"{number % mix.TICK_EVERY}-59/{mix.TICK_EVERY} * * * * *"
        app.client.put_schedule(
            f"summary:{number}", summarize, cron, payload={"number": number}, catch_up=100
        )


def delete_schedules() -> None:
    for number in range(mix.SCHEDULES):
        app.client.delete_schedule(f"summary:{number}")


def retained() -> int:
    return app.client.count("completed")


def unfinished() -> int:
    counts = app.client.stats().counts
    return sum(counts.values()) - counts["completed"]


def completed() -> int:
    return app.client.stats().totals.completed
