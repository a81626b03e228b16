from blitzq import Queue, Worker

from benchmarks.drivers.probe import KEEP, URL, hit
from benchmarks.resp import Counter

queue = Queue("default", URL, mode="reliable", store_results=KEEP)
redis = Counter(URL)


@queue.task(name="noop")
async def noop(sent: float) -> int:
    return hit(sent)


one = noop.enqueue


async def setup() -> None:
    await queue.queue_stats()


async def many(count: int) -> None:
    await noop.enqueue_many([(0,)] * count)


def unacknowledged(total: int) -> int:
    return redis.ask("XLEN", queue.broker.qkey("default"))


def results() -> int:
    return redis.keys("blitzq:t:*")


async def work() -> None:
    await Worker(queue, concurrency=2_000).run()
