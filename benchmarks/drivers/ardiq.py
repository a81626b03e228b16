from ardiq import Ardiq

from benchmarks.drivers.probe import KEEP, URL, hit
from benchmarks.resp import Counter

app = Ardiq(URL, concurrency=1_000, result_ttl_ms=300_000 if KEEP else 0)


@app.task(name="noop")
async def noop(sent: float) -> int:
    return hit(sent)


one, work, setup = noop.enqueue, app.run, app.queue_size


async def many(count: int) -> None:
    await app.enqueue_many([noop.prepare(0) for _ in range(count)])


async def unacknowledged(total: int) -> int:
    # The length of its streams, from which a task is deleted as it is acknowledged.
    return await app.queue_size()


def results() -> int:
    return Counter(URL).keys("ardiq:*:task:results:*")
