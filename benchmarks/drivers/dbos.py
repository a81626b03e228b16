"""DBOS, with a workflow of five steps. It is measured by `benchmarks.runs` only."""

import asyncio
import contextlib
import sqlite3

from dbos import DBOS, DBOSClient

from benchmarks.drivers.probe import SETTINGS, URL, hit

STEPS = 5
client: DBOSClient


@DBOS.step()
def double(number: int) -> int:
    return 2 * number


@DBOS.step()
async def adouble(number: int) -> int:
    return 2 * number


@DBOS.workflow(name="function")
def function(sent: float) -> int:
    result = hit(sent)
    for number in range(STEPS):
        double(number)
    return result


@DBOS.workflow(name="coroutine")
async def coroutine(sent: float) -> int:
    result = hit(sent)
    for number in range(STEPS):
        await adouble(number)
    return result


def _launch() -> None:
    config = {"name": "benchmark", "system_database_url": URL, "log_level": "ERROR"}
    DBOS(config=config | {"application_version": "1", "sys_db_pool_size": SETTINGS["slots"] + 5})
    DBOS.launch()
    DBOS.register_queue("work", worker_concurrency=SETTINGS["slots"], polling_interval_sec=SETTINGS["poll"])


def _setup() -> None:
    global client
    if URL.startswith("sqlite"):
        # DBOS leaves SQLite's rollback journal on. The log is several times faster, and is what dibs uses.
        with contextlib.closing(sqlite3.connect(URL.removeprefix("sqlite:///"))) as db:
            db.execute("PRAGMA journal_mode = WAL")
    _launch()
    DBOS.destroy()
    client = DBOSClient(system_database_url=URL)


# DBOS refuses its blocking calls on an event loop.
async def setup() -> None:
    await asyncio.to_thread(_setup)


async def one(sent: float) -> None:
    options = {"queue_name": "work", "workflow_name": SETTINGS["handler"], "app_version": "1"}
    await client.enqueue_async(options, sent)


async def unacknowledged(total: int) -> int:
    unfinished = ["ENQUEUED", "PENDING"]
    return len(await client.list_workflows_async(status=unfinished, load_input=False, load_output=False))


async def results() -> int:
    return sum(workflow.output == 1 for workflow in await client.list_workflows_async(status="SUCCESS"))


async def work() -> None:
    await asyncio.to_thread(_launch)
    await asyncio.Event().wait()
