"""The store contract on SQLite: each method is one transaction."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from dibs.core.exchange import Exchange, Reply
from dibs.core.key_values import KeyValuePage, KeyValueQuery, KeyValueWrite
from dibs.core.queries import Detail, Group, Query, QueueCounts, SeqRanges
from dibs.core.records import (
    Bundle,
    Change,
    Edit,
    Entry,
    Finding,
    InsertParams,
    LimitState,
    Record,
    Rule,
    Share,
    Status,
    Step,
    Stored,
    Verdict,
)
from dibs.core.rotation import fair_hash
from dibs.core.writes import LogId, LogPage, LogQuery, NewMessage, WriteBatch, Written
from dibs.stores.contract import PAGE_BYTES, PAGE_ROWS, Settings, StepWrite, Work, read_answers
from dibs.stores.migrations import MigrationProgress
from dibs.stores.sqlite import (
    changes,
    cycles,
    doctor,
    edges,
    insert_buffer,
    key_values,
    limits,
    links,
    logs,
    reads,
    scans,
    transfer,
    waits,
    writes,
    zone_map,
)
from dibs.stores.sqlite.enqueue import enqueue
from dibs.stores.sqlite.exchange import exchange
from dibs.stores.sqlite.listener import Listener
from dibs.stores.sqlite.runner import Runner
from dibs.stores.sqlite.tx import Tx

# An exchange that waited this many seconds for the write lock recovers no leases. Other workers were
# probably waiting too, and must get the chance to renew theirs.
_STALL = 0.5


class SQLiteStore:
    def __init__(self, settings: Settings) -> None:
        self._runner = runner = Runner(settings)
        self._db, self._read, self._write = runner.database, runner.read, runner.write

    def migrate(self) -> MigrationProgress:
        return self._runner.migrate()

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        single = connection is None and len(inserts) == 1
        if single and insert_buffer.accepts(inserts[0]) and (stored := self._runner.append(inserts[0])):
            return stored

        def store(tx: Tx) -> tuple[int, list[Record | str | None]]:
            # Only the caller's connection can see its own transaction, so nothing can be left for later.
            room, newest = PAGE_BYTES if connection is None else sys.maxsize, tx.seq
            return tx.now, reads.answers(tx, enqueue(tx, inserts), newest, room)

        now, answers = self._write(store) if connection is None else self._runner.write_on(connection, store)
        return Stored(now, read_answers(self, answers))

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        def apply(tx: Tx) -> Reply:
            return exchange(tx, request, recover=request.recover and time.monotonic() - asked < _STALL)

        asked, claim = time.monotonic(), request.claim_request
        if claim is None:
            return self._write(apply, timeout)
        listeners, is_filled = self._runner.listeners.live(), False
        for listener in listeners:
            listener.note_claim(under_way=True)
        try:
            reply = self._write(apply, timeout)
            is_filled = len(reply.jobs) == len(claim.tokens)
            return reply
        finally:
            for listener in listeners:
                listener.note_claim(under_way=is_filled)

    def await_write_lock(self, timeout: float) -> None:
        self._db.await_write_lock(time.monotonic() + timeout)

    def change(self, change: Change) -> list[Verdict]:
        return self._write(lambda tx: changes.change(tx, change))

    def edit(self, edit: Edit) -> Verdict:
        return self._write(lambda tx: changes.edit(tx, edit))

    def signal(self, task_id: str, name: str, value: bytes, request: str | None = None) -> Verdict:
        return self._write(lambda tx: changes.signal(tx, task_id, name, value, request))

    def pause(self, queue: str, name: str, paused: bool, request: str | None = None) -> None:
        def write(tx: Tx) -> None:
            if request and not tx.is_first(f"pause:{request}"):
                return
            tx.run("pause" if paused else "resume", queue, name)
            if paused:
                limits.wake_after_pause(tx)
            else:
                tx.notify = True

        self._write(write)

    def set_share(self, request: str, key: str, weight: float | None) -> None:
        def write(tx: Tx) -> None:
            if not tx.is_first(f"share:{request}"):
                return
            if weight is None:
                tx.run("delete_share", key)
            else:
                tx.run("set_share", key, fair_hash(key), weight)

        self._write(write)

    def set_limit(self, request: str, key: str, override: Rule | None) -> None:
        def write(tx: Tx) -> None:
            if tx.is_first(f"limit:{request}"):
                limits.set_override(tx, key, override)

        self._write(write)

    def write(self, batch: WriteBatch) -> tuple[int, list[Written]]:
        return self._write(lambda tx: (tx.now, writes.write(tx, batch)))

    def publish(self, messages: Sequence[NewMessage], connection: Any = None) -> None:
        if connection is None:
            self._write(lambda tx: waits.publish(tx, messages))
        else:
            self._runner.write_on(connection, lambda tx: waits.publish(tx, messages))

    def read_logs(self, queries: Sequence[LogQuery]) -> tuple[int, list[LogPage]]:
        return self._read(lambda tx: (tx.now, logs.read(tx, queries)))

    def logs(self, after: LogId | None, limit: int) -> list[LogId]:
        start = after or LogId("", "")
        return self._read(
            lambda tx: [LogId(*row) for row in tx.all("log_ids", start.task_id, start.name, limit)]
        )

    def load_log(self, page: LogPage) -> None:
        self._write(lambda tx: waits.load_log(tx, page))

    def spawned(self, parents: Sequence[str], after: str = "") -> list[tuple[str, str]]:
        return self._read(lambda tx: links.spawned(tx, parents, after))

    def steps(
        self, task_id: str, start: str = "", limit: int = PAGE_ROWS
    ) -> tuple[int, list[Step], str | None]:
        return self._read(lambda tx: (tx.now, *reads.steps(tx, task_id, start, limit)))

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        return self._read(lambda tx: reads.history(tx, task_id, start))

    def save_step(self, step: StepWrite) -> tuple[Verdict, Step | None]:
        return self._write(lambda tx: writes.save_step(tx, step))

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float, connection: Any = None
    ) -> tuple[Verdict, Step | None]:
        with self._runner.handler_transaction(budget, connection) as transaction:
            # Nobody can take the task while this holds the write lock, so a stale claim need not run at all.
            verdict, step = self._write(lambda tx: writes.check_step(tx, task_id, token, name))
            if verdict is not Verdict.OK or step:
                transaction.commit = True  # A refusal is counted in the tallies.
                return verdict, step
            made = work(transaction.guarded)
            transaction.stop_timer()
            verdict, step = self.save_step(made)
            transaction.commit = verdict is Verdict.OK
            return verdict, step

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        return self._write(lambda tx: edges.watch(tx, task_id, token, parents))

    def upstream(self, ids: Sequence[str]) -> dict[str, list[str]]:
        return self._read(lambda tx: cycles.upstream(tx, ids))

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        return self._read(lambda tx: reads.statuses(tx, ids))

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        return self._read(lambda tx: reads.get(tx, ids, slim=slim, results=results))

    def find(self, query: Query) -> list[Record]:
        return self._read(lambda tx: reads.find(tx, query))

    def seq_ranges(self, since: int | None, until: int | None, before: int | None = None) -> SeqRanges:
        return self._read(lambda tx: zone_map.seq_ranges(tx, since, until, before))

    def ids_ending(self, suffix: str, start: str = "") -> tuple[list[str], str | None]:
        return self._read(lambda tx: scans.ids_ending(tx, suffix, start))

    def groups(self, start: str = "") -> tuple[int, list[Group], str | None]:
        return self._read(lambda tx: (tx.now, *scans.groups(tx, start)))

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        return self._read(lambda tx: reads.detail(tx, task_id, slim=slim, with_history=history))

    def queue_counts(self) -> QueueCounts:
        return self._read(reads.queue_counts)

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        return self._read(lambda tx: [limits.to_state(row) for row in tx.all("limit_states", after, limit)])

    def shares(self, after: str, limit: int) -> list[Share]:
        return self._read(lambda tx: [Share(*row) for row in tx.all("shares", after, limit)])

    def read_key_values(self, query: KeyValueQuery) -> KeyValuePage:
        return self._read(lambda tx: key_values.read(tx, query))

    def write_key_values(self, writes: Sequence[KeyValueWrite]) -> list[bool]:
        return self._write(lambda tx: key_values.write(tx, writes))

    def dump(self, after: int, limit: int) -> list[Bundle]:
        return self._read(lambda tx: transfer.dump(tx, after, limit))

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        return self._write(lambda tx: transfer.load(tx, bundles, limit_states, fence))

    def listen(self, readers: bool = False) -> Listener:
        if readers:
            listener = Listener(lambda: self._read(lambda tx: tx.reader_notifications))
            self._runner.readers.add(listener)
            return listener
        listener = Listener((lambda: self._read(lambda tx: tx.notifications)) if self._db.path else None)
        self._runner.listeners.add(listener)
        return listener

    def diagnose(self) -> list[Finding]:
        return self._read(lambda tx: doctor.diagnose(self._db.address, tx.revision))

    def drop(self) -> None:
        self._runner.drop()

    def close(self) -> None:
        self._runner.close()
