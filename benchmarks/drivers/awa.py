import asyncio
import json
from dataclasses import dataclass

from awa import AsyncClient

from benchmarks.drivers.probe import URL, hit

client = AsyncClient(URL)


@dataclass
class Noop:
    sent: float


async def noop(job) -> None:
    hit(job.args.sent)


async def start() -> None:
    client.task(Noop)(noop)
    await client.start([("default", 1_000)])


async def setup() -> None:
    await client.migrate()
    if json.loads(await client.storage_status())["active_engine"] != "queue_storage":
        # A new database moves to the quicker engine when its first worker starts.
        await start()
        await client.shutdown()


async def one(sent: float) -> None:
    await client.insert(Noop(sent))


async def many(count: int) -> None:
    await client.enqueue_many_copy([Noop(0) for _ in range(count)])


async def unacknowledged(total: int) -> int:
    # Its `jobs` view takes minutes after a drain. These receipts are pruned within seconds, so keep it short.
    query = "SELECT coalesce(sum(completed_count), 0)::bigint AS n FROM awa.receipt_completion_batches"
    async with await client.transaction() as transaction:
        return total - (await transaction.fetch_one(query))["n"]


async def work() -> None:
    await start()
    await asyncio.Event().wait()
