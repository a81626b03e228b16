"""A limit's backlog: the tasks that cost more than its burst, kept out of their groups to block nobody."""

from __future__ import annotations

import math

from dibs.core import token_bucket
from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, Place, Record
from dibs.stores.batching import fitting
from dibs.stores.sqlite.limits import Limit
from dibs.stores.sqlite.tx import Tx


def add(tx: Tx, task: Record, limit_key: str) -> None:
    task.place, task.gate = Place.BACKLOG, limit_key
    tx.save(task)


def let_back(tx: Tx, due: list[Limit]) -> list[Limit]:
    """Return to their groups the tasks that can now start. Returns the limits that have more such tasks."""
    found: list[tuple[int, int, Limit]] = []
    with_backlog = [limit for limit in due if limit.has_backlog]
    if not with_backlog:
        return []
    for limit in with_backlog:
        # One more than a batch is read, to learn whether any is left over.
        found += [(*row, limit) for row in _startable(tx, limit, max(1, BATCH_SIZE + 1 - len(found)))]
    count = min(BATCH_SIZE, fitting((size for _, size, _ in found), EXCHANGE_BYTES))
    for task in tx.tasks_by_seq([seq for seq, _, _ in found[:count]]):
        task.place, task.gate = Place.READY, None
        tx.save(task)
        tx.notify = True
    tx.write_tasks()
    for limit in with_backlog:
        limit.has_backlog = bool(tx.all("best_in_backlog", limit.key))
    return [limit for _, _, limit in found[count:]]


def _startable(tx: Tx, limit: Limit, most: int) -> list[tuple[int, int]]:
    """The seqs and sizes of the tasks that fit the burst again, or else of one to take a full bucket."""
    rule = limit.state.rule
    found = tx.all("backlog_costing_up_to", limit.key, rule.burst if rule.rate else math.inf, most)
    if found or limit.has_waiters or token_bucket.opens_at(limit.state, math.inf, tx.now) != tx.now:
        return found
    return tx.all("best_in_backlog", limit.key)
