"""The tail: a small table of the newest tasks, where a lone enqueue writes one page instead of six.

Its tasks are queued and ready. Every other write begins by filing them among the rest, with their indexes
and counts, so only reads have to know of it.
"""

from __future__ import annotations

import sqlite3
from operator import attrgetter

from dibs.core.records import InsertParams, Record
from dibs.stores.sqlite import rows, schema
from dibs.stores.sqlite.enqueue import is_plain, receipt_key
from dibs.stores.sqlite.tx import Tx

LONGEST = 128
# In bytes. A task here is written twice, and read by every census.
_LARGEST = 8_192


def admits(params: InsertParams) -> bool:
    small = len(params.payload) + len(params.spec) <= _LARGEST
    return small and not params.delay and params.run_at is None and is_plain(params)


def append(connection: sqlite3.Connection, sql: dict[str, str], params: InsertParams, now: int) -> bool:
    """Store the draft in one statement. False if the tail is full or the id is known: nothing is written."""
    values = (
        *(params.id, params.name, params.queue, params.priority, now, params.max_attempts, params.keep),
        *(params.digest, params.origin, params.cost, params.spec, params.payload),
        *(schema.VERSION, LONGEST, params.id, receipt_key(params)),
    )
    return connection.execute(sql["append_to_tail"], values).rowcount == 1


def tasks(tx: Tx) -> list[Record]:
    """Oldest first. Each is newer than every filed task."""
    return sorted(map(rows.from_tail, tx.all("tail")), key=attrgetter("seq")) if tx.unfiled else []


def file(tx: Tx) -> None:
    if not tx.unfiled:
        return
    for step in ("file_tail", "add_tail_lanes", "count_tail", "clear_tail"):
        tx.run(step)
    tx.seq += tx.unfiled
    tx.unfiled = 0
