"""The store contract on PostgreSQL: each write is one transaction, and each read one snapshot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from dibs.core.exchange import ClaimRequest, Exchange, Reply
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
from dibs.core.writes import LogId, LogPage, LogQuery, NewMessage, WriteBatch, Written
from dibs.stores.contract import PAGE_ROWS, Settings, StepWrite, Work
from dibs.stores.migrations import MigrationProgress
from dibs.stores.postgres import doctor, wire
from dibs.stores.postgres.atomic import HandlerTransactions
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.listener import Listener
from dibs.stores.postgres.transactions import CallerTransactions

T = TypeVar("T")

_MOST_SUBSCRIPTIONS = 1_000  # that one store remembers having sent
_FEWEST_TO_OVERLAP = 100  # outcomes and claims. For fewer, a second call costs about what it saves.


class PostgresStore:
    def __init__(self, settings: Settings) -> None:
        self._db = Database(settings)
        self._callers = CallerTransactions(self, self._db)
        self._handlers = HandlerTransactions(self._db)
        self._subscriptions: set[str] = set()  # those whose names and queues the server has been sent

    def migrate(self) -> MigrationProgress:
        return self._db.migrate(self._db.deadline())

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        if connection is not None:
            return self._callers.enqueue(inserts, connection)
        if len(inserts) == 1 and (now := self._db.enqueue_one(inserts[0])) is not None:
            return Stored(now, [None])
        reply = self._db.call("enqueue", {"inserts": wire.inserts(inserts)}, wire.EnqueueReply)
        return wire.stored(self, inserts, reply)

    def try_enqueue(self, inserts: Sequence[InsertParams]) -> Stored | None:
        """As `enqueue`, but returns None, with nothing stored, instead of waiting long for a lock."""
        if len(inserts) == 1 and (now := self._db.enqueue_one(inserts[0])) is not None:
            return Stored(now, [None])
        reply = self._db.try_call("enqueue", {"inserts": wire.inserts(inserts)}, wire.EnqueueReply)
        return wire.stored(self, inserts, reply) if reply else None

    async def aenqueue(self, inserts: Sequence[InsertParams], connection: Any) -> Stored:
        """As `enqueue`, on an asynchronous connection of the caller's."""
        return await self._callers.aenqueue(inserts, connection)

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        deadline, claim = self._db.deadline(timeout), request.claim_request
        if request.overlap and claim and min(len(request.outcomes), len(claim.tokens)) >= _FEWEST_TO_OVERLAP:
            return self._overlap(request, claim, deadline)
        return self._exchange(request, deadline)

    def _overlap(self, request: Exchange, claim: ClaimRequest, deadline: float) -> Reply:
        """Claim on one connection while another does the rest, since each keeps a core of the server busy."""
        rest = wire.exchange(replace(request, claim_request=None, peek=None))
        claiming = partial(self._exchange, Exchange(claim_request=claim, peek=request.peek), deadline)
        reply, claimed = self._db.exchange_during(rest, claiming, deadline)
        return replace(
            claimed,
            now=max(reply.now, claimed.now),
            settled=reply.settled,
            renewed=reply.renewed,
            recovered=reply.recovered,
            next_at=min(reply.next_at or claimed.now + claim.lease, claimed.now + claim.lease),
            more=reply.more or claimed.more or not claim.filled_by(claimed.jobs),
            cancels=max(reply.cancels, claimed.cancels),
        )

    def _exchange(self, request: Exchange, deadline: float) -> Reply:
        subscription = request.claim_request.subscription if request.claim_request else ""
        if subscription in self._subscriptions:
            with suppress(wire.UnknownSubscription):
                args = wire.exchange(request, with_names=False)
                return cast(Reply, self._db.call("exchange", args, Reply, deadline))
        reply = cast(Reply, self._db.call("exchange", wire.exchange(request), Reply, deadline))
        if subscription:
            if len(self._subscriptions) >= _MOST_SUBSCRIPTIONS:
                self._subscriptions.clear()
            self._subscriptions.add(subscription)
        return reply

    def await_write_lock(self, timeout: float) -> None:
        """The server queues its callers, so there is no turn to wait for."""

    def change(self, change: Change) -> list[Verdict]:
        return self._call(list[Verdict], "change", change=change)

    def edit(self, edit: Edit) -> Verdict:
        return self._call(Verdict, "edit", edit=edit)

    def signal(self, task_id: str, name: str, value: bytes, request: str | None = None) -> Verdict:
        return self._call(Verdict, "signal", task_id=task_id, name=name, value=value, request=request)

    def pause(self, queue: str, name: str, paused: bool, request: str | None = None) -> None:
        self._call(bool, "pause", queue=queue, name=name, paused=paused, request=request)

    def set_share(self, request: str, key: str, weight: float | None) -> None:
        self._call(bool, "set_share", request=request, key=key, weight=weight)

    def set_limit(self, request: str, key: str, override: Rule | None) -> None:
        self._call(bool, "set_limit", request=request, key=key, override=override)

    def write(self, batch: WriteBatch) -> tuple[int, list[Written]]:
        return self._call(tuple[int, list[Written]], "write", batch=batch)

    def steps(
        self, task_id: str, start: str = "", limit: int = PAGE_ROWS
    ) -> tuple[int, list[Step], str | None]:
        return self._call(
            tuple[int, list[Step], str | None], "steps", task_id=task_id, start=start, limit=limit
        )

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        return self._call(tuple[list[Entry], str | None], "history", task_id=task_id, start=int(start or 0))

    def save_step(self, step: StepWrite) -> tuple[Verdict, Step | None]:
        reply = self._db.call("save_step", wire.step_write(step), wire.StepReply)
        return wire.saved_step(reply, step.write.steps[0].value)

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float, connection: Any = None
    ) -> tuple[Verdict, Step | None]:
        return self._handlers.atomic(task_id, token, name, work, budget, connection)

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        return self._call(
            tuple[Verdict, str | None], "watch", task_id=task_id, token=token, parents=list(parents)
        )

    def publish(self, messages: Sequence[NewMessage], connection: Any = None) -> None:
        if connection is None:
            self._call(bool, "publish", messages=list(messages))
        else:
            self._callers.enqueue([], connection, messages)

    async def apublish(self, messages: Sequence[NewMessage], connection: Any) -> None:
        """As `publish`, on an asynchronous connection of the caller's."""
        await self._callers.aenqueue([], connection, messages)

    def read_logs(self, queries: Sequence[LogQuery]) -> tuple[int, list[LogPage]]:
        return self._call(tuple[int, list[LogPage]], "read_logs", queries=list(queries))

    def logs(self, after: LogId | None, limit: int) -> list[LogId]:
        return self._call(list[LogId], "logs", after=after, limit=limit)

    def load_log(self, page: LogPage) -> None:
        self._call(bool, "load_log", page=page)

    def spawned(self, parents: Sequence[str], after: str = "") -> list[tuple[str, str]]:
        return self._call(list[tuple[str, str]], "spawned", parents=list(parents), after=after)

    def upstream(self, ids: Sequence[str]) -> dict[str, list[str]]:
        return self._call(dict[str, list[str]], "upstream", ids=list(ids))

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        return self._call(list[Status | None], "statuses", ids=list(ids))

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        results = results or not slim
        return self._call(list[Record | None], "get", ids=list(ids), payloads=not slim, results=results)

    def find(self, query: Query) -> list[Record]:
        return self._call(list[Record], "find", query=query)

    def seq_ranges(self, since: int | None, until: int | None, before: int | None = None) -> SeqRanges:
        return self._call(SeqRanges, "seq_ranges", since=since, until=until, before=before)

    def ids_ending(self, suffix: str, start: str = "") -> tuple[list[str], str | None]:
        return self._call(tuple[list[str], str | None], "ids_ending", suffix=suffix, start=start)

    def groups(self, start: str = "") -> tuple[int, list[Group], str | None]:
        return self._call(tuple[int, list[Group], str | None], "groups", start=start)

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        return self._call(Detail, "detail", task_id=task_id, slim=slim, history=history)

    def queue_counts(self) -> QueueCounts:
        return self._call(QueueCounts, "queue_counts")

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        return self._call(list[LimitState], "limit_states", after=after, limit=limit)

    def shares(self, after: str, limit: int) -> list[Share]:
        return self._call(list[Share], "shares", after=after, limit=limit)

    def read_key_values(self, query: KeyValueQuery) -> KeyValuePage:
        return self._call(KeyValuePage, "read_key_values", query=query)

    def write_key_values(self, writes: Sequence[KeyValueWrite]) -> list[bool]:
        return self._call(list[bool], "write_key_values", writes=wire.key_value_writes(writes))

    def dump(self, after: int, limit: int) -> list[Bundle]:
        return self._call(list[Bundle], "dump", after=after, limit=limit)

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        return self._call(
            list[Verdict], "load", bundles=list(bundles), limit_states=list(limit_states), fence=fence
        )

    def listen(self, readers: bool = False) -> Listener:
        return Listener(self._db, readers)

    def diagnose(self) -> list[Finding]:
        return doctor.diagnose(self._db)

    def drop(self) -> None:
        self._db.drop()

    def close(self) -> None:
        self._handlers.close()
        self._db.close()

    def _call(self, shape: type[T], operation: str, **args: object) -> T:
        """Call `operation` in the SQL's `dispatch`, and decode its value as `shape`."""
        return cast(T, self._db.call(operation, args, shape))
