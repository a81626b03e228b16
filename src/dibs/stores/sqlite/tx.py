"""One open transaction, with what it has read and what it has yet to write.

Rules change tasks, limits and counts in memory. Each changed row is then written once, together with the
others of its table. `transitions.write_all` does that at the end of every write.
"""

from __future__ import annotations

import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec

from dibs.core.records import (
    MAX_ENTRIES,
    RESEND_WINDOW,
    Entry,
    Kind,
    Place,
    Record,
    Status,
    Step,
    Verdict,
    Wait,
)
from dibs.stores import migrations
from dibs.stores.sqlite import errors, scripts, wire
from dibs.stores.sqlite.indexes import IndexRow, channel_rows, index_row

if TYPE_CHECKING:
    from dibs.stores.sqlite.limits import Limit
    from dibs.stores.sqlite.lines import Spot

_WRITES = (
    *("save_task", "insert_task", "remove_from_members", "remove_from_timers", "remove_from_backlog"),
    *("add_to_members", "add_to_timers", "add_to_backlog", "remove_channel_waiter", "add_channel_waiter"),
    *("remove_from_labels", "add_to_labels"),
)
_SMALL_TASK = 16 << 10
_MAX_ROWS = 64  # in one statement
_read_statuses = msgspec.json.Decoder(dict[str, Status]).decode


class _NamedParameterCursor(sqlite3.Cursor):
    """Python 3.12.0 to 3.12.3 take `?1` for a name, and warn at every use unless they are given a dict."""

    def execute(self, sql: str, args: Any = (), /) -> Any:
        return super().execute(sql, _named(sql, args))

    def executemany(self, sql: str, batch: Iterable[Any], /) -> Any:
        return super().executemany(sql, (_named(sql, args) for args in batch))


def _named(sql: str, args: Sequence[object]) -> Any:
    return dict(zip(_NUMBERS, args, strict=False)) if "?1" in sql else args


_NUMBERS = [str(number) for number in range(1, 50)]
_CURSOR = _NamedParameterCursor if (3, 12) <= sys.version_info < (3, 12, 4) else sqlite3.Cursor


def cursor_on(connection: sqlite3.Connection) -> sqlite3.Cursor:
    cursor = connection.cursor(_CURSOR)
    cursor.row_factory = None  # the connection may be the caller's, with a factory of its own
    return cursor


@lru_cache(maxsize=256)
def _adding_to(counters: tuple[str, ...], count: str) -> str:
    """The statement `count`, made to add to these counters."""
    return count.replace("queued = queued + ?", ", ".join(f"{name} = {name} + ?" for name in counters))


class Tx:
    def __init__(self, connection: sqlite3.Connection, sql: dict[str, str], now: int) -> None:
        self._cursor = cursor_on(connection)
        self._sql = sql
        self.now = now
        # One object for each task, so that a rule which calls another never saves a stale copy.
        self._by_id: dict[str, Record] = {}
        self._by_seq: dict[int, Record] = {}
        # How the counts and the other tables have each of them.
        self._stored: dict[int, tuple[Status, Place, IndexRow | None, Wait | None]] = {}
        self._unwritten: dict[int, Record] = {}
        try:
            oldest_client, revision, buffered, *self._meta = self.one("meta")
        except sqlite3.OperationalError as error:
            if errors.is_schema_mismatch(error):
                raise errors.SchemaNotReady from error
            raise
        migrations.check_oldest_client(oldest_client)
        if revision < migrations.REVISION:
            raise errors.SchemaNotReady
        self.revision: int = revision
        self.buffered: int = buffered  # how many tasks are in the insert buffer
        self.seq: int = self._meta[0]
        self.stored_seq = self.seq  # the highest before this transaction
        self.fence: int = self._meta[1]
        # Each buffered task counts as a notification. The sum is saved when the buffer is flushed.
        self.notifications: int = self._meta[2] + buffered
        self.cancels: int = self._meta[3]
        self.reader_notifications: int = self._meta[4]
        self.notify_readers = False  # whether it has made a task final or appended to a log
        self.notify = False  # whether listeners should hear of this transaction
        # What to add to the counters of each lane.
        self.counts: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(partial(defaultdict, int))
        self.lanes_of_new_tasks: set[tuple[str, str]] = set()
        self.limits: dict[str, Limit] = {}
        # The keys of the groups whose members have changed since their heads were last refreshed.
        self.grown_groups: set[str] = set()
        self.shrunk_groups: set[str] = set()
        # The rest is for lines.py.
        self.firsts: dict[str, Spot | None] = {}  # the first of each line that has been looked up
        self.leaving: list[Spot] = []  # rows to delete
        self.shortened_lines: set[str] = set()  # those whose new first may have to be made ready
        self.joining: set[int] = set()  # the seqs of the tasks that are to join their order lines

    def has_unindexed_changes(self) -> bool:
        """Whether `transitions.write_indexes` has any work."""
        lines = self.leaving or self.shortened_lines or self.joining
        return bool(self._unwritten or self.grown_groups or self.shrunk_groups or lines)

    def _statement(self, name: str) -> str:
        """The statement's text. If it uses the tasks table, that is first brought up to date."""
        sql = self._sql[name]
        if self._unwritten and "__tasks" in sql:
            self.write_tasks()
        return sql

    def _fetch(self, sql: str, args: Sequence[object]) -> list[Any]:
        try:
            return self._cursor.execute(sql, args).fetchall()
        except BaseException:
            # An interrupt can leave the statement running, even past a rollback. A single enqueue would
            # then be acknowledged without a commit.
            self._cursor.close()
            raise

    def all(self, name: str, *args: object) -> list[Any]:
        return self._fetch(self._statement(name), args)

    def one(self, name: str, *args: object) -> Any:
        found = self._fetch(self._statement(name), args)
        return found[0] if found else None

    def value(self, name: str, *args: object) -> Any:
        found = self._fetch(self._statement(name), args)
        return found[0][0] if found else None

    def column(self, name: str, *args: object) -> list[Any]:
        return [row[0] for row in self._fetch(self._statement(name), args)]

    def run(self, name: str, *args: object) -> int:
        return self._cursor.execute(self._statement(name), args).rowcount

    def many(self, name: str, batch: Sequence[Sequence[object]]) -> int:
        return self._cursor.executemany(self._statement(name), batch).rowcount if batch else 0

    def with_rows(self, name: str, rows: Sequence[Sequence[object]], *args: object) -> int:
        """Run a statement with many rows at a time in its `VALUES`. `args` are its parameters before those.

        Each statement gives up the GIL while the write lock is held, and a busy worker is slow to hand it
        back. The counts are powers of two, so that there are few statements to compile.
        """
        changed = done = 0
        while left := len(rows) - done:
            count = min(1 << (left.bit_length() - 1), _MAX_ROWS)
            values = [*args, *chain.from_iterable(rows[done : done + count])]
            changed += self._cursor.execute(scripts.with_rows(self._statement(name), count), values).rowcount
            done += count
        return changed

    @staticmethod
    def check_changed(name: str, *, chosen: int, changed: int) -> None:
        """Abort the transaction unless a conditional update changed every row that it chose."""
        if changed != chosen:
            raise sqlite3.IntegrityError(f"{name} chose {chosen} tasks but changed {changed}")

    def find(self, task_id: str) -> Record | None:
        if task := self._by_id.get(task_id):
            return task
        # A task that is not in memory has no unwritten changes, so this and the next reads write nothing.
        if rows := self._fetch(self._sql["task"], [task_id]):
            return self._remember(rows[0])
        if self.buffered and (row := self.one("buffered_task", task_id)):
            return wire.from_buffer(row)
        return None

    def task(self, task_id: str) -> Record:
        task = self.find(task_id)
        if task is None:
            raise sqlite3.IntegrityError(f"task {task_id} is indexed but not stored")
        return task

    def tasks_by_seq(self, seqs: Sequence[int]) -> list[Record]:
        if missing := {seq for seq in seqs if seq not in self._by_seq}:
            rows = self._fetch(self._sql["tasks_by_seq"], [wire.as_json(sorted(missing))])
            if len(rows) < len(missing):
                raise sqlite3.IntegrityError("a task is indexed but not stored")
            for row in rows:
                self._remember(row)
        return [self._by_seq[seq] for seq in seqs]

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        """The statuses of those of these tasks that exist."""
        found = {task_id: task.status for task_id in ids if (task := self._by_id.get(task_id))}
        if missing := [task_id for task_id in ids if task_id not in found]:
            found |= _read_statuses(self._fetch(self._sql["statuses"], [wire.as_json(missing)])[0][0])
        return found

    def in_memory(self, task_id: str) -> Record | None:
        return self._by_id.get(task_id)

    def _remember(self, row: tuple[Any, ...]) -> Record:
        task = wire.to_record(row)
        self._by_id[task.id] = self._by_seq[task.seq] = task
        self._stored[task.seq] = task.status, task.place, index_row(task), task.wait
        return task

    def drop_cached_tasks(self) -> None:
        """Drop the tasks read so far. Call this after any statement that changes tasks directly."""
        self.write_tasks()
        self._by_id.clear()
        self._by_seq.clear()
        self._stored.clear()

    def insert(self, task: Record) -> None:
        """Give the task its seq. Like `save`, this leaves the writing for later."""
        self.seq += 1
        task.seq = self.seq
        self.lanes_of_new_tasks.add((task.queue, task.name))
        self._by_id[task.id] = self._by_seq[task.seq] = self._unwritten[task.seq] = task

    def save(self, task: Record) -> None:
        self._unwritten[task.seq] = task

    def replace_payload(self, task: Record, payload: bytes, spec: bytes) -> None:
        task.payload, task.spec = payload, spec
        if task.seq in self._stored:
            self._fetch(self._sql["replace_payload"], [payload, spec, task.seq])
        self.save(task)

    def move(self, task: Record, queue: str, priority: int) -> None:
        """Change the queue and priority of a stored task, and take its counts to its new lane."""
        status, place, _, _ = self._stored[task.seq]
        self._count(task, status, place, -1)
        task.queue, task.priority = queue, priority
        self._count(task, status, place, 1)
        self.lanes_of_new_tasks.add((queue, task.name))
        self._fetch(self._sql["move_task"], [queue, priority, task.seq])
        self.save(task)

    def write_tasks(self) -> None:
        """Write the tasks that have changed, with their rows in the tables that index them by place."""
        if not self._unwritten:
            return
        tasks, self._unwritten = self._unwritten, {}
        # The statements run in this order, so that an old row is gone before the same key is added again.
        batches: dict[str, list[Sequence[object]]] = {name: [] for name in _WRITES}
        largest = 0
        for seq, task in tasks.items():
            old_row, old_wait, new_row = None, None, index_row(task)
            if stored := self._stored.get(seq):
                status, place, old_row, old_wait = stored
                self._count(task, status, place, -1)
                batches["save_task"].append(wire.changed_columns(task))
            else:
                batches["insert_task"].append(wire.to_row(task))
                largest = max(largest, len(task.payload) + len(task.spec) + len(task.result or b""))
            self._count(task, task.status, task.place, 1)
            self._stored[seq] = task.status, task.place, new_row, task.wait
            if old_wait != task.wait:
                batches["remove_channel_waiter"] += channel_rows(seq, old_wait)
                batches["add_channel_waiter"] += channel_rows(seq, task.wait)
            if old_row and old_row != new_row:
                table, row = old_row
                batches[f"remove_from_{table}"].append(row[:4])
                if table == "members":
                    self.shrunk_groups.add(row[0])
            if new_row and old_row != new_row:
                table, row = new_row
                batches[f"add_to_{table}"].append(row)
                if table == "members":
                    self.grown_groups.add(row[0])
        for name, batch in batches.items():
            # A statement keeps its last parameters, so large tasks go one at a time.
            together = name.startswith("add_") or (name == "insert_task" and largest <= _SMALL_TASK)
            if batch:
                (self.with_rows if together else self.many)(name, batch)

    def _count(self, task: Record, status: Status, place: Place, step: int) -> None:
        counts = self.counts[task.queue, task.name]
        counts[status.value] += step
        if place is Place.TIMER:
            counts["timers"] += step

    def tally(self, task: Record, total: str) -> None:
        self.counts[task.queue, task.name][f"total_{total}"] += 1

    def check_token(self, task_id: str, token: str) -> Verdict:
        """Whether the token proves the task's current claim."""
        task = self.find(task_id)
        if task is None:
            return Verdict.MISSING
        if task.place is Place.LEASED and task.token == token:
            return Verdict.OK
        if self.value("cancelled_lease", task_id) == token:
            return Verdict.CANCELLED
        return Verdict.STALE

    def count_if_stale(self, task_id: str, verdict: Verdict) -> Verdict:
        if verdict is Verdict.STALE:
            self.tally(self.task(task_id), "stale")
        return verdict

    def add_entry(self, task_id: str, entry: Entry) -> None:
        position = self.value("last_entry", task_id) + 1
        self.run(
            "add_entry",
            *(task_id, position, entry.at, entry.kind, entry.data),
            *(entry.attempt, entry.worker, entry.started_at, entry.token),
        )
        if position > MAX_ENTRIES:
            self.run("trim_entries", task_id, position - MAX_ENTRIES)

    def add_event(self, task: Record, kind: Kind, data: bytes | None = None) -> None:
        """Add to the task's history, with its attempt if this ends one."""
        if task.place is Place.LEASED:
            entry = Entry(self.now, kind, data, task.attempts, task.worker, task.started_at, task.token)
        else:
            entry = Entry(self.now, kind, data)
        self.add_entry(task.id, entry)

    def step(self, task_id: str, name: str) -> Step | None:
        row = self.one("step", task_id, name)
        return wire.to_step(row) if row else None

    def add_step(self, task: Record, step: Step) -> None:
        self.run(
            "add_step",
            task.seq,
            step.name,
            step.position,
            step.at,
            step.info,
            wire.pack(step.aliases),
            step.value,
        )

    def receipt(self, key: str) -> bytes | None:
        value: bytes | None = self.value("receipt", key)
        return value

    def put_receipt(self, key: str, value: bytes = b"") -> None:
        self.run("put_receipt", key, self.now + RESEND_WINDOW, value)

    def is_first(self, key: str) -> bool:
        """Leave a receipt for a request. Returns False if it has one already, so that this is a resend."""
        if self.receipt(key) is not None:
            return False
        self.put_receipt(key)
        return True

    def write_counts(self) -> None:
        """Write the counts and the meta row."""
        self.many("add_lane", list(self.lanes_of_new_tasks))
        # Lanes in which the same counters have changed share a statement, which sets only those.
        batches = defaultdict(list)
        for lane, counts in self.counts.items():
            batches[tuple(counts)].append((*counts.values(), *lane))
        for counters, batch in batches.items():
            self._cursor.executemany(_adding_to(counters, self._sql["count"]), batch)
        meta = [self.seq, self.fence, self.notifications + self.notify, self.cancels]
        meta.append(self.reader_notifications + self.notify_readers)
        if meta != self._meta:
            self.run("save_meta", *meta)
