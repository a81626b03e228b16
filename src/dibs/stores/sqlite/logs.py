"""Append-only logs: channels, and the streams of tasks. `waits.py` wakes the tasks that wait on a channel."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES
from dibs.core.writes import KEEP_EMPTY_CHANNEL, LogId, LogItem, LogPage, LogQuery
from dibs.stores.batching import fitting
from dibs.stores.contract import PAGE_BYTES, ROW_OVERHEAD
from dibs.stores.sqlite import reads, wire
from dibs.stores.sqlite.tx import Tx

NewItem = tuple[bytes, int | None]  # an entry, and how long to keep it if it is a message


class Log(Struct, array_like=True, gc=False):
    """A row of `logs`."""

    number: int
    task_id: str | None  # None once the log has vanished, and only its entries are left to delete
    name: str
    dropped: int
    last: int
    last_expires_at: int  # of a channel's latest message
    wake_at: int | None  # when maintenance next has work here


_read_logs = msgspec.json.Decoder(list[Log]).decode


def find(tx: Tx, ids: Sequence[LogId]) -> dict[LogId, Log]:
    found = _read_logs(tx.value("logs", wire.as_json(ids))) if ids else []
    return {LogId(log.task_id or "", log.name): log for log in found}


def save(tx: Tx, changed: Sequence[Log]) -> None:
    tx.many(
        "save_log",
        [(log.dropped, log.last, log.last_expires_at, log.wake_at or 0, log.number) for log in changed],
    )


def append(tx: Tx, entries: Mapping[LogId, list[NewItem]]) -> list[Log]:
    """Add the entries, making any log that does not exist. Returns the logs."""
    if not entries:
        return []
    found = find(tx, list(entries))
    made: dict[LogId, Log] = {}
    if new := [log_id for log_id in entries if log_id not in found]:
        for number, log_id in enumerate(new, tx.value("highest_log") + 1):
            made[log_id] = Log(number, log_id.task_id, log_id.name, tx.now - 1, tx.now - 1, 0, None)
    items, every = [], found | made
    for log_id, log in every.items():
        for data, keep in entries[log_id]:
            log.last += 1
            expires_at = wire.NULL if keep is None else _expire_last(log, tx.now + keep)
            items.append((log.number, log.last, tx.now, expires_at, wire.as_blob(data)))
    tx.with_rows("add_log_item", items)
    tx.with_rows("insert_log", [(*astuple(log)[:-1], log.wake_at or wire.NULL) for log in made.values()])
    tx.many("save_last", [(log.last, log.number) for log in found.values() if log.task_id])
    save(tx, [log for log in found.values() if not log.task_id])
    tx.notify_readers = True
    return list(every.values())


def _expire_last(log: Log, at: int) -> int:
    """Set when the channel's new last message expires, which is never before the one before it."""
    log.last_expires_at = max(log.last_expires_at, at)
    log.wake_at = min(log.wake_at or log.last_expires_at, log.last_expires_at)
    return log.last_expires_at


def load(tx: Tx, page: LogPage) -> Log | None:
    """Store an exported page. Returns its log, unless that belongs to a task which is not stored."""
    task_id, name = page.log.task_id, page.log.name
    if task_id and not tx.statuses([task_id]):
        return None
    tx.run("add_log", task_id, name, page.dropped)
    log, rows = find(tx, [page.log])[page.log], []
    for item in page.items:
        if item.position == log.last + 1:
            log.last += 1
            expires_at = None if item.expires_at is None else _expire_last(log, item.expires_at)
            rows.append((log.number, log.last, item.at, expires_at, item.data))
    if not task_id and log.wake_at is None:
        log.last_expires_at, log.wake_at = tx.now, tx.now + KEEP_EMPTY_CHANNEL
    tx.many("add_log_item", rows)
    save(tx, [log])
    tx.notify_readers = True
    return log


def read(tx: Tx, queries: Sequence[LogQuery]) -> list[LogPage]:
    found = find(tx, [query.log for query in queries])
    statuses = reads.statuses(tx, [query.log.task_id for query in queries])
    pages, room = [], PAGE_BYTES
    for query, status in zip(queries, statuses, strict=True):
        log, page = found.get(query.log), LogPage(query.log, [], 0, 0, status)
        if log:
            page.dropped, page.last = _last_expired(tx, log), log.last
            page.items = _items(tx, log, max(query.after, page.dropped), query.limit, room)
        pages.append(page)
        room -= sum(ROW_OVERHEAD + len(item.data) for item in page.items)
        if room <= 0:
            break
    return pages


def _items(tx: Tx, log: Log, after: int, limit: int, room: int) -> list[LogItem]:
    if after >= log.last:
        return []
    sizes = tx.column("log_item_sizes", log.number, after, min(limit, room // ROW_OVERHEAD + 1))
    count = fitting((ROW_OVERHEAD + size for size in sizes), room)
    return [LogItem(*row) for row in tx.all("log_items", log.number, after, count)]


def _last_expired(tx: Tx, log: Log) -> int:
    """What `dropped` will be once maintenance has caught up. Messages expire in order, so this bisects."""
    if log.wake_at is None or log.wake_at > tx.now:
        return log.dropped
    kept = range(log.dropped + 1, log.last + 1)
    return log.dropped + bisect_right(kept, tx.now, key=lambda at: tx.value("expiry_of_item", log.number, at))


def due(tx: Tx) -> list[Log]:
    return _read_logs(tx.value("due_logs", tx.now, BATCH_SIZE))


def trim(tx: Tx, due_logs: list[Log]) -> None:
    """Delete one batch of the entries that have expired or vanished, and the logs that are over."""
    rows, room = BATCH_SIZE, EXCHANGE_BYTES
    for log in due_logs:
        vanished = log.task_id is None
        doomed = (log.last if vanished else _last_expired(tx, log)) - log.dropped
        sizes = tx.column("log_item_sizes", log.number, log.dropped, min(doomed, rows))
        count = fitting(sizes, room)
        rows, room, log.dropped = rows - count, room - sum(sizes[:count]), log.dropped + count
        tx.run("delete_log_items", log.number, log.dropped)
        if log.dropped < log.last:
            log.wake_at = tx.now if vanished else tx.value("expiry_of_item", log.number, log.dropped + 1)
        else:
            log.wake_at = None if vanished else _when_to_delete(tx, log)
        if log.wake_at is None:
            tx.run("delete_log", log.number)
        else:
            save(tx, [log])
        if rows <= 0 or room <= 0:
            return


def _when_to_delete(tx: Tx, channel: Log) -> int | None:
    """When to look at an empty channel again, or None if it is to be deleted now."""
    if (at := channel.last_expires_at + KEEP_EMPTY_CHANNEL) > tx.now:
        return at
    return tx.now + KEEP_EMPTY_CHANNEL if tx.all("has_channel_waiter", channel.name) else None
