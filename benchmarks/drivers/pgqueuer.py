import asyncpg
from pgqueuer import Job, Queries, QueueManager

from benchmarks.drivers.probe import URL, hit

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


async def work() -> None:
    manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(URL)))

    @manager.entrypoint("noop")
    async def noop(job: Job) -> None:
        hit(float(job.payload))

    await manager.run(batch_size=1_000)
