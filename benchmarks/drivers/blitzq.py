import math
import time

from blitzq import Queue, Worker

from benchmarks.drivers.probe import KEEP, SETTINGS, URL, hit, mark
from benchmarks.resp import Counter
from benchmarks.sustained.mix import Arrival
from benchmarks.sustained.starts import record_plain

RETENTION = math.ceil(SETTINGS.get("retention", 86_400))

queue = Queue("default", URL, mode="reliable", store_results=KEEP, result_ttl=RETENTION)
redis = Counter(URL)


@queue.task(name="noop")
async def noop(sent: float) -> int:
    return hit(sent)


@queue.task(name="plain")
async def plain(order: dict) -> int:
    return record_plain(order)


one = noop.enqueue


async def setup() -> None:
    await queue.queue_stats()


async def many(count: int) -> None:
    await noop.enqueue_many([(0,)] * count)


def unacknowledged(total: int) -> int:
    return redis.ask("XLEN", queue.broker.qkey("default"))


def results() -> int:
    return redis.keys("blitzq:t:*")


async def submit(batch: list[Arrival]) -> None:
    await plain.enqueue_many([(one.payload(),) for one in batch])


def unfinished() -> int:
    return unacknowledged(0)


def retained() -> int:
    """All but a few of its keys are results. To count only those would hold up the server."""
    return redis.ask("DBSIZE")


async def work() -> None:
    mark("ready", time.time())
    await Worker(queue, concurrency=2_000).run()
