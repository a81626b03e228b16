"""One open transaction: the tasks it has read, and the counts it will write at its end."""

from __future__ import annotations

import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dibs.core.fast_paths import is_plain
from dibs.core.records import MAX_ENTRIES, RESEND_WINDOW, Entry, Kind, Place, Record, Status, Step, Verdict
from dibs.stores import migrations
from dibs.stores.sqlite import errors, wire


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


class Tx:
    def __init__(self, connection: sqlite3.Connection, sql: dict[str, str], now: int) -> None:
        self._cursor = connection.cursor(_CURSOR)
        self._cursor.row_factory = None  # the connection may be the caller's, with a factory of its own
        self._sql = sql
        self.now = now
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
        self.fence: int = self._meta[1]
        # Each buffered task counts as a notification. The sum is saved when the buffer is flushed.
        self.notifications: int = self._meta[2] + buffered
        self.cancels: int = self._meta[3]
        self.notify = False  # whether listeners should hear of this transaction
        # Tasks that a limit has let into their lane, for a claim in progress to consider.
        self.admitted: list[Record] = []
        # One object per task, so that a rule which calls another never saves a stale copy.
        self._tasks: dict[str, Record] = {}
        # The state under which each of those tasks is counted, and the changes to the counts table.
        self._counted: dict[str, tuple[Status, Place]] = {}
        self.counts: defaultdict[tuple[str, str, str], int] = defaultdict(int)

    def all(self, name: str, *args: object) -> list[Any]:
        try:
            return self._cursor.execute(self._sql[name], args).fetchall()
        except BaseException:
            # An interrupt can leave the statement running, even past a rollback. A single enqueue would
            # then be acknowledged without a commit.
            self._cursor.close()
            raise

    def one(self, name: str, *args: object) -> Any:
        found = self.all(name, *args)
        return found[0] if found else None

    def value(self, name: str, *args: object) -> Any:
        found = self.all(name, *args)
        return found[0][0] if found else None

    def column(self, name: str, *args: object) -> list[Any]:
        return [row[0] for row in self.all(name, *args)]

    def run(self, name: str, *args: object) -> int:
        return self._cursor.execute(self._sql[name], args).rowcount

    def many(self, name: str, batch: Iterable[Sequence[object]]) -> int:
        return self._cursor.executemany(self._sql[name], batch).rowcount

    @staticmethod
    def check_changed(name: str, *, chosen: int, changed: int) -> None:
        """Abort the transaction unless a conditional update changed every row that it chose."""
        if changed != chosen:
            raise sqlite3.IntegrityError(f"{name} chose {chosen} tasks but changed {changed}")

    def find(self, task_id: str) -> Record | None:
        task = self._tasks.get(task_id)
        if task is None and (row := self.one("task", task_id)):
            task = self._tasks[task_id] = wire.to_record(row)
            self._counted[task_id] = (task.status, task.place)
        elif task is None and self.buffered and (row := self.one("buffered_task", task_id)):
            return wire.from_buffer(row)
        return task

    def task(self, task_id: str) -> Record:
        task = self.find(task_id)
        if task is None:
            raise sqlite3.IntegrityError(f"task {task_id} is indexed but not stored")
        return task

    def forget(self) -> None:
        """Drop the tasks read so far. Call this after any statement that changes tasks directly."""
        self._tasks.clear()
        self._counted.clear()

    def insert(self, task: Record, *, plain: bool) -> None:
        self.seq += 1
        task.seq = self.seq
        self.run("insert_task", *wire.to_row(task), plain)
        self.run("add_lane", task.queue, task.name)
        self._tasks[task.id] = task
        self._recount(task, (task.status, task.place))

    def save(self, task: Record) -> None:
        self.run(
            "save_task",
            *(task.status, task.place, task.run_at, task.wake_at, task.started_at, task.finished_at),
            *(task.attempts, task.claims, task.worker, task.token, task.open_edges, task.failed_edges),
            *(task.awaits, task.stopped_by, wire.rules_column(task.limits), task.gate, task.suspect),
            *(task.replayed, task.progress, task.error, task.result, is_plain(task), task.seq),
        )
        self._recount(task, (task.status, task.place))

    def delete(self, task: Record) -> None:
        self.run("delete_task", task.id)
        del self._tasks[task.id]
        self._recount(task, None)

    def _recount(self, task: Record, state: tuple[Status, Place] | None) -> None:
        for counted, step in ((self._counted.pop(task.id, None), -1), (state, 1)):
            if counted:
                self.counts[task.queue, task.name, counted[0].value] += step
                if counted[1] is Place.TIMER:
                    self.counts[task.queue, task.name, "timer"] += step
        if state:
            self._counted[task.id] = state

    def tally(self, task: Record, total: str) -> None:
        self.counts[task.queue, task.name, f"+{total}"] += 1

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

    def add_step(self, task_id: str, step: Step) -> None:
        self.run("add_step", task_id, step.name, step.value, step.at, wire.pack(step.aliases))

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

    def flush(self) -> None:
        """Write the counts and the meta row. This ends every write."""
        if self.counts:
            self.many("count", [(*key, n) for key, n in self.counts.items() if n])
        meta = [self.seq, self.fence, self.notifications + self.notify, self.cancels]
        if meta != self._meta:
            self.run("save_meta", *meta)
