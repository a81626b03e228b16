"""Suspended tasks that wait for any of several things, and the publishing that wakes them.

`Tx.write_tasks` lists each such task in `channel_waiters`. Signals wake it in changes.py, and the tasks
that it has gathered wake it in edges.py.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, Record, Wait
from dibs.core.writes import LogId, LogPage, NewMessage
from dibs.stores.batching import fitting
from dibs.stores.sqlite import logs, transitions, wire
from dibs.stores.sqlite.logs import Log
from dibs.stores.sqlite.tx import Tx


def suspend(tx: Tx, task: Record, wait: Wait, until: int | None) -> None:
    """Block the task, unless one of the things that it waits for is there already."""
    if _is_over(tx, task, wait):
        transitions.unblock(tx, task)
    else:
        task.wait = wait
        transitions.block(tx, task, until)


def _is_over(tx: Tx, task: Record, wait: Wait) -> bool:
    if wait.signals and tx.all("has_any_step", task.seq, wire.as_json(wait.signals)):
        return True
    # A task that has ended but whose edge is still open is marked, and wakes this one when that is settled.
    if wait.tasks and tx.all("has_any_edge_closed", task.seq, wire.as_json(wait.tasks)):
        return True
    for log in logs.find(tx, [LogId("", name) for name in wait.channels]).values():
        after = wait.channels[log.name]
        # A reader that has begun must also learn of messages that expired before it could read them.
        if log.last > after and (after > 0 or log.last_expires_at > tx.now):
            return True
    return False


def publish(tx: Tx, messages: Sequence[NewMessage]) -> None:
    entries: defaultdict[LogId, list[logs.NewItem]] = defaultdict(list)
    for message in messages:
        if tx.is_first(f"publish:{message.request}"):
            entries[LogId("", message.channel)].append((message.data, message.keep))
    if entries:
        _wake(tx, logs.append(tx, entries))


def load_log(tx: Tx, page: LogPage) -> None:
    if (log := logs.load(tx, page)) and page.items and not log.task_id:
        _wake(tx, [log])


def maintain_logs(tx: Tx) -> None:
    """Wake the waiters that publishing left, and delete what has expired."""
    due = logs.due(tx)
    # A channel that is empty and due has nothing to offer, or has been left for its waiters.
    unfinished = _wake(tx, [log for log in due if log.task_id == "" and log.dropped < log.last])
    logs.trim(tx, [log for log in due if log.number not in unfinished])


def _wake(tx: Tx, channels: list[Log]) -> set[int]:
    """Wake one batch of the waiters that these channels have passed. Returns the channels that have more."""
    rows, room, unfinished = BATCH_SIZE, EXCHANGE_BYTES, []
    for log in channels:
        found = tx.all("passed_waiters", log.name, log.last, rows + 1)
        count = min(rows, fitting((size for _, size in found), room)) if room > 0 else 0
        rows, room = rows - count, room - sum(size for _, size in found[:count])
        for task in tx.tasks_by_seq([seq for seq, _ in found[:count]]):
            transitions.unblock(tx, task)
        if count < len(found):
            log.wake_at, tx.notify = tx.now, True
            unfinished.append(log)
    logs.save(tx, unfinished)
    return {log.number for log in unfinished}
