import json
import time

import asyncpg
from pgqueuer import Job, Queries, QueueManager

from benchmarks.drivers.probe import SETTINGS, URL, hit, mark
from benchmarks.sustained.mix import Arrival
from benchmarks.sustained.starts import record_plain

connection: asyncpg.Connection
queries: Queries


async def setup() -> None:
    global connection, queries
    connection = await asyncpg.connect(URL)
    queries = Queries.from_asyncpg_connection(connection)
    if not await connection.fetchval("SELECT to_regclass('pgqueuer')"):
        await queries.install()


async def one(sent: float) -> None:
    await queries.enqueue("noop", str(sent).encode())


async def many(count: int) -> None:
    await queries.enqueue(["noop"] * count, [b"0"] * count, [0] * count)


async def unacknowledged(total: int) -> int:
    return await connection.fetchval("SELECT count(*) FROM pgqueuer")


async def submit(batch: list[Arrival]) -> None:
    payloads = [json.dumps(one.payload(), separators=(",", ":")).encode() for one in batch]
    await queries.enqueue(["plain"] * len(batch), payloads, [0] * len(batch))


async def unfinished() -> int:
    return await unacknowledged(0)


def retained() -> int:
    return 0


async def work() -> None:
    manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(URL)))

    async def noop(job: Job) -> None:
        hit(float(job.payload))

    async def plain(job: Job) -> None:
        record_plain(json.loads(job.payload))

    # Its query for jobs does more for each entrypoint, so it gets only the one that is used.
    handler = plain if "part" in SETTINGS else noop
    manager.entrypoint(handler.__name__)(handler)
    mark("ready", time.time())
    await manager.run(batch_size=1_000)
