"""Stand-ins for a database, the customers' webhook endpoints and a search index.

Each notes what it is sent in a file of $SERVICE_FOLDER. Some calls hang until `recover` is called, so that
run.py can act while they are in flight, however slow the machine is.
"""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

HANGS_AT_ROW = 1_000
HANGS_AT_EVENT = ("ada", 4)


async def save_row(tenant: str, row: int, fence: int) -> None:
    if row >= HANGS_AT_ROW:
        await _hang("database")
    _note("rows", tenant, row, fence)


async def post_webhook(customer: str, event: int) -> None:
    """Every odd event is refused the first time that it is sent."""
    if event % 2 and [customer, event] not in notes("refusals"):
        _note("refusals", customer, event)
        raise ConnectionError(f"{customer}'s endpoint answered 503")
    if (customer, event) == HANGS_AT_EVENT:
        await _hang("webhook")
    _note("webhooks", customer, event)


async def index(document: str, text: str) -> None:
    await _hang(document)
    _note("index", document, text)


def recover() -> None:
    _path("recovered").touch()


def hung() -> dict[str, int]:
    """What has hung, and the id of the process that called it."""
    return dict(notes("hung"))


def notes(name: str) -> list[list[Any]]:
    lines = _path(name).read_text().split("\n") if _path(name).exists() else []
    return [json.loads(line) for line in lines[:-1]]


async def _hang(what: str) -> None:
    if not _path("recovered").exists():
        _note("hung", what, os.getpid())
        while not _path("recovered").exists():
            await asyncio.sleep(0.1)


def _note(name: str, *values: object) -> None:
    with _path(name).open("a") as file:
        file.write(json.dumps(values) + "\n")


def _path(name: str) -> Path:
    return Path(os.environ["SERVICE_FOLDER"], name)
