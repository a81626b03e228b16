"""The store contract on PostgreSQL: each write is one transaction, and each read one snapshot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from dibs.core.records import (
    Action,
    Bundle,
    Change,
    Detail,
    Entry,
    Exchange,
    Finding,
    InsertParams,
    KeyValue,
    LimitState,
    Query,
    QueueCounts,
    Record,
    Reply,
    Status,
    Step,
    Stored,
    Verdict,
)
from dibs.stores.contract import Settings, Work
from dibs.stores.postgres import doctor, selects, wire
from dibs.stores.postgres.atomic import Lender
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.exchange import exchange
from dibs.stores.postgres.joined import Joiner
from dibs.stores.postgres.listener import Listener

T = TypeVar("T")


class PostgresStore:
    def __init__(self, settings: Settings) -> None:
        self._db = Database(settings)
        self._joiner = Joiner(self._db)
        self._lender = Lender(self._db)

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        if connection is not None:
            return self._joiner.enqueue(inserts, connection)
        if len(inserts) == 1 and (now := self._db.enqueue_lone(inserts[0])) is not None:
            return Stored(now, [None])
        return self._call(Stored, "enqueue", wire.inserts(inserts))

    async def aenqueue(self, inserts: Sequence[InsertParams], connection: Any) -> Stored:
        """As `enqueue`, on an asynchronous connection of the caller's."""
        return await self._joiner.aenqueue(inserts, connection)

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        return exchange(self._db, request, timeout)

    def await_turn(self, timeout: float) -> None:
        """The server queues its callers, so there is no turn to wait for."""

    def change(self, change: Change) -> list[Verdict]:
        if len(change.ids) > 1:
            count = self._select(int, selects.CHANGEABLE, change.ids, change.action is not Action.CANCEL)
            change = replace(change, ids=change.ids[:count])
        return self._call(list[Verdict], "change", change)

    def signal(self, task_id: str, name: str, value: bytes) -> Verdict:
        verdict = self._call(Verdict, "signal", task_id, name, value)
        if verdict is Verdict.CONFLICT and self._select(bool, selects.STEP_IS_EMPTY, task_id, name):
            return Verdict.TIMED_OUT
        return verdict

    def pause(self, queue: str, name: str, paused: bool) -> None:
        self._call(bool, "pause", queue, name, paused)

    def log(self, task_id: str, token: str | None, request: str, data: bytes) -> Verdict:
        return self._call(Verdict, "log", task_id, token, request, data)

    def progress(self, task_id: str, token: str, data: bytes) -> Verdict:
        return self._call(Verdict, "progress", task_id, token, data)

    def steps(self, task_id: str, start: str = "") -> tuple[int, list[Step], str | None]:
        return self._select(tuple[int, list[Step], str | None], selects.STEPS, task_id, start)

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        return self._select(tuple[list[Entry], str | None], selects.HISTORY, task_id, int(start or 0))

    def save_step(
        self, task_id: str, token: str, name: str, value: bytes, inserts: Sequence[InsertParams] = ()
    ) -> tuple[Verdict, Step | None]:
        args = task_id, token, name, value, wire.inserts(inserts)
        return self._call(tuple[Verdict, Step | None], "save_step", *args)

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float
    ) -> tuple[Verdict, Step | None]:
        return self._lender.atomic(task_id, token, name, work, budget)

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        return self._call(tuple[Verdict, str | None], "watch", task_id, token, list(parents))

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        return self._select(list[Status | None], selects.STATUSES, list(ids))

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        return self._select(list[Record | None], selects.GET, list(ids), not slim, results or not slim)

    def find(self, query: Query) -> list[Record]:
        filters = query.status, query.queue, query.name, query.before
        return self._select(list[Record], selects.FIND, *filters, query.limit, not query.slim)

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        return self._select(Detail, selects.DETAIL, task_id, not slim, history)

    def queue_counts(self) -> QueueCounts:
        queue_counts = self._call(QueueCounts, "queue_counts")
        lanes = {(lane.queue, lane.name): lane for lane in queue_counts.lanes}
        for queue, name, due in self._select(list[tuple[str, str, int]], selects.BEHIND_LIMITS):
            if lane := lanes.get((queue, name)):
                lane.oldest = due if lane.oldest is None else min(lane.oldest, due)
        return queue_counts

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        return self._call(list[LimitState], "limit_states", after, limit)

    def key_values(self, kind: str) -> tuple[int, list[KeyValue]]:
        return self._call(tuple[int, list[KeyValue]], "key_values", kind)

    def put_key_value(
        self,
        kind: str,
        name: str,
        value: bytes,
        ttl: int,
        expect: int | None = None,
        inserts: Sequence[InsertParams] = (),
    ) -> bool:
        return self._call(bool, "put_key_value", kind, name, value, ttl, expect, wire.inserts(inserts))

    def dump(self, after: int, limit: int) -> list[Bundle]:
        return self._select(list[Bundle], selects.DUMP, after, limit)

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        return self._call(list[Verdict], "load", list(bundles), list(limit_states), fence)

    def listen(self) -> Listener:
        return Listener(self._db)

    def diagnose(self) -> list[Finding]:
        return doctor.diagnose(self._db)

    def drop(self) -> None:
        self._db.drop()

    def close(self) -> None:
        self._lender.close()
        self._db.close()

    def _call(self, shape: type[T], operation: str, *args: object) -> T:
        return cast(T, self._db.call(operation, args, shape))

    def _select(self, shape: type[T], select: str, *args: object) -> T:
        return cast(T, selects.run(self._db, select, shape, *args))
