import asyncio
from dataclasses import dataclass

from awa import AsyncClient

from benchmarks.drivers.probe import URL, hit

client = AsyncClient(URL)


@dataclass
class Noop:
    sent: float


async def setup() -> None:
    await client.migrate()


async def one(sent: float) -> None:
    await client.insert(Noop(sent))


async def many(count: int) -> None:
    await client.enqueue_many_copy([Noop(0) for _ in range(count)])


async def unacknowledged(total: int) -> int:
    async with await client.transaction() as transaction:
        row = await transaction.fetch_one(
            "SELECT count(*) AS n FROM awa.terminal_jobs WHERE state = 'completed'"
        )
    return total - row["n"]


async def work() -> None:
    @client.task(Noop)
    async def noop(job) -> None:
        hit(job.args.sent)

    await client.start([("default", 1_000)])
    await asyncio.Event().wait()
