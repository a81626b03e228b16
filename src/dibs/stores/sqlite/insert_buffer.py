"""The insert buffer: a small table of the newest tasks, where a single enqueue writes one page and not six.

Its tasks are queued and ready. Every other write begins by flushing them into the tasks table, with their
indexes and counts, so only reads have to look in the buffer.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from operator import attrgetter

import msgspec

from dibs.core.fast_paths import allows_fast_insert
from dibs.core.records import InsertParams, Record
from dibs.stores import migrations
from dibs.stores.sqlite import groups, wire
from dibs.stores.sqlite.tx import Tx

MAX_TASKS = 128
# A buffered task is written twice, and is read whenever the queues are counted, so it must be small.
_MAX_TASK_BYTES = 8_192


def accepts(params: InsertParams) -> bool:
    return len(params.payload) + len(params.spec) <= _MAX_TASK_BYTES and allows_fast_insert(params)


def append(connection: sqlite3.Connection, sql: dict[str, str], params: InsertParams, now: int) -> bool:
    """Store the task, unless the buffer is full, the id is known or the store is at another revision."""
    values = (
        *(params.id, params.name, params.queue, params.priority, now, params.max_attempts, params.keep),
        *(params.digest, params.origin, params.spec, params.payload),
        *(migrations.REVISION, MAX_TASKS, params.id, params.id, params.origin),
    )
    return connection.execute(sql["append_to_buffer"], values).rowcount == 1


def tasks(tx: Tx) -> list[Record]:
    """The buffered tasks, oldest first. Each is newer than every task in the tasks table."""
    found = tx.all("buffered_tasks") if tx.buffered else []
    return sorted(map(wire.from_buffer, found), key=attrgetter("seq"))


def flush(tx: Tx) -> None:
    if not tx.buffered:
        return
    seqs_by_lane = defaultdict(list)
    for queue, name, seq in msgspec.json.decode(tx.value("buffered_lanes")):
        seqs_by_lane[queue, name].append(seq)
    tx.run("copy_buffered_tasks")
    tx.run("clear_buffer")
    groups.add_stored_tasks(tx, seqs_by_lane)
    tx.seq += tx.buffered
    tx.buffered = 0
