"""The tail: the newest few tasks, stored by lone enqueues and not yet counted or indexed but by id.

A commit costs by the page, and this one writes two instead of six. The tasks are ready in all but name.
Every other write begins by filing them, so only reads have to know of them.
"""

from __future__ import annotations

import sqlite3
from collections import Counter
from typing import NamedTuple

from dibs.records import Draft
from dibs.stores.sqlite import schema
from dibs.stores.sqlite.enqueue import is_plain, receipt_key
from dibs.stores.sqlite.tx import Tx

LONGEST = 128


class Member(NamedTuple):
    queue: str
    name: str
    priority: int
    run_at: int
    seq: int


def admits(draft: Draft) -> bool:
    return not draft.delay and draft.run_at is None and is_plain(draft)


def append(connection: sqlite3.Connection, sql: dict[str, str], draft: Draft, now: int) -> bool:
    """Store the draft in one statement, or return False and write nothing."""
    values = (
        *(draft.id, draft.name, draft.queue, draft.priority, now, now, draft.max_attempts, draft.keep),
        *(draft.digest, draft.origin, draft.cost, draft.spec, draft.payload),
        *(schema.VERSION, LONGEST, receipt_key(draft)),
    )
    return connection.execute(sql["append_to_tail"], values).rowcount == 1


def members(tx: Tx) -> list[Member]:
    return list(map(Member._make, tx.all("tail", tx.seq))) if tx.unfiled else []


def file(tx: Tx) -> None:
    """Move the tail's tasks to their lanes, and count them."""
    if not tx.unfiled:
        return
    lanes = Counter(row[:2] for row in tx.all("tail", tx.seq))
    tx.run("file_tail", tx.seq)
    tx.many("add_lane", lanes)
    for (queue, name), count in lanes.items():
        tx.counts[queue, name, "queued"] += count
    tx.seq += tx.unfiled
    tx.unfiled = 0
