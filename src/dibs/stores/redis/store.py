"""The store contract on Redis: each method is one script."""

from __future__ import annotations

import time
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import DecodeError
from msgspec.msgpack import Decoder, Encoder

from dibs.core.exchange import Exchange, Job, Reply
from dibs.core.fast_paths import allows_fast_insert, allows_fast_insert_with_labels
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
from dibs.errors import ConfigError, Unsupported
from dibs.stores.contract import PAGE_ROWS, Settings, StepWrite, Work, read_answers
from dibs.stores.migrations import MigrationProgress, finish
from dibs.stores.redis import address, doctor, migrations, wire
from dibs.stores.redis.errors import NeedsMigration, UnknownSubscription
from dibs.stores.redis.listener import Listener
from dibs.stores.redis.scripts import CHANNEL, READERS_CHANNEL, Mode, script
from dibs.stores.redis.server import Server
from dibs.stores.urls import prefix

T = TypeVar("T")

_encode = Encoder().encode
_ANY: Decoder[Any] = Decoder()
_BUNDLES = Decoder(list[Bundle])
_KEY_VALUE_PAGE = Decoder(tuple[KeyValuePage, str | None])
_QUEUE_COUNTS = Decoder(QueueCounts, strict=False)  # tallies come as text
_DETAIL: Decoder[Detail | None] = Decoder(Detail | None)
_FOUND = Decoder(list[Record])
_GROUPS = Decoder(tuple[int, list[Group], bytes | None])
_IDS = Decoder(tuple[list[str], str | None])
_LIMIT_STATES = Decoder(list[LimitState])
_HISTORY = Decoder(tuple[list[Entry], str | None])
_LINKS = Decoder(list[tuple[str, str]])
_LOG_IDS = Decoder(list[LogId])
_LOG_PAGES = Decoder(tuple[int, list[LogPage]])
_MADE = Decoder(list[bool])
_POSITION = Decoder(migrations.Position)
_RECORDS = Decoder(list[Record | None])
_Renewed = list[tuple[Verdict, int]]
_Peeked = dict[str, tuple[int, int]] | None
_Ids = list[str] | None
_EXCHANGED = Decoder(
    tuple[int, list[Verdict], _Renewed, int | None, bool, int, _Peeked, _Ids, list[Record], list[Job]]
)
_SEQ_RANGES = Decoder(tuple[list[tuple[int, int]], int | None])
_SHARES = Decoder(list[Share])
_SAVED = Decoder(tuple[Verdict, Step | None, bool])
_STATUSES = Decoder(list[Status | None])
_STEPS = Decoder(tuple[int, list[Step], str | None])
_STORED = Decoder(tuple[int, list[Record | str | None]])
_UPSTREAM = Decoder(list[tuple[str, list[str]]])
_VERDICT = Decoder(Verdict)
_VERDICTS = Decoder(list[Verdict])
_WATCHED = Decoder(tuple[Verdict, str | None])
_WRITTEN = Decoder(tuple[int, list[Written]])

# A store remembers that it has sent the names of up to this many subscriptions.
_MAX_SUBSCRIPTIONS = 1_000


class RedisStore:
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._tag = prefix(settings.namespace)
        self._address = address.parse(settings.url)
        self._server = Server(self._address, self._tag, settings.clock)
        self._sent_subscriptions: set[str] = set()

    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        if connection is not None:
            raise Unsupported(
                "connection: Redis cannot join a SQL transaction; enqueue after your commit, "
                "or keep the queue in SQLite or PostgreSQL"
            )
        if len(inserts) == 1 and allows_fast_insert(task := inserts[0]):
            arguments, data = wire.single_insert(task)
            if (now := self._call("enqueue_one", Mode.ADDS, arguments, self._timeout, data)) is not None:
                return Stored(now, [None])
        fast = all(map(allows_fast_insert_with_labels, inserts))
        reply = self._call("enqueue", Mode.ADDS, (wire.inserts(inserts, fast=fast), fast), self._timeout)
        if type(reply) is int:  # Every task was stored as given, so the reply is only the time.
            return Stored(reply, [None] * len(inserts))
        now, answers = self._read(_STORED, reply)
        # The script does not send back the payloads that it has just been given.
        for params, answer in zip(inserts, answers, strict=True):
            if isinstance(answer, Record) and answer.id == params.id and not answer.payload:
                answer.payload = params.payload
        return Stored(now, read_answers(self, answers))

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        timeout = timeout or self._timeout
        subscription = request.claim_request.subscription_id() if request.claim_request else ""
        was_sent = subscription in self._sent_subscriptions
        try:
            arguments = wire.exchange(request, subscription, with_names=not was_sent)
            packed_jobs, start = self._call("exchange", Mode.WRITES, arguments, timeout)
        except UnknownSubscription:
            self._sent_subscriptions.discard(subscription)
            return self.exchange(request, timeout)
        if not was_sent:
            if len(self._sent_subscriptions) >= _MAX_SUBSCRIPTIONS:
                self._sent_subscriptions.clear()
            self._sent_subscriptions.add(subscription)
        now, settled, renewed, next_at, more, cancels, peeked, recovered, records, jobs = self._read(
            _EXCHANGED, start + b"".join(packed_jobs)
        )
        return Reply(
            now, settled, renewed, jobs, records, next_at, more, cancels, peeked or {}, recovered or []
        )

    def await_write_lock(self, timeout: float) -> None:
        """The server queues its callers, so there is no turn to wait for."""

    def change(self, change: Change) -> list[Verdict]:
        arguments = (change.request, change.action, change.ids, wire.opaque(change.error))
        filters = (change.status, change.older_than)
        return self._run("changes/change", Mode.WRITES, _VERDICTS, *arguments, *filters, change.descendants)

    def edit(self, edit: Edit) -> Verdict:
        data = (wire.opaque(edit.note), wire.opaque(edit.payload))
        placing = (edit.run_at, edit.delay, edit.priority, edit.queue)
        return self._run("changes/edit", Mode.WRITES, _VERDICT, edit.request, edit.task_id, *data, *placing)

    def signal(self, task_id: str, name: str, value: bytes, request: str | None = None) -> Verdict:
        return self._run("changes/signal", Mode.WRITES, _VERDICT, task_id, name, wire.opaque(value), request)

    def pause(self, queue: str, name: str, paused: bool, request: str | None = None) -> None:
        self._run("changes/pause", Mode.WRITES, _ANY, queue, name, paused, request)

    def set_share(self, request: str, key: str, weight: float | None) -> None:
        # It is sent as text, because Lua would print it with fewer digits.
        self._run("changes/set_share", Mode.WRITES, _ANY, request, key, weight and repr(weight))

    def set_limit(self, request: str, key: str, override: Rule | None) -> None:
        self._run("changes/set_limit", Mode.WRITES, _ANY, request, key, override)

    def write(self, batch: WriteBatch) -> tuple[int, list[Written]]:
        writes = list(map(wire.write, batch.writes))
        return self._run("attempts/write", Mode.WRITES, _WRITTEN, batch.writer, batch.number, writes)

    def publish(self, messages: Sequence[NewMessage], connection: Any = None) -> None:
        if connection is not None:
            raise Unsupported(
                "connection: Redis cannot join a SQL transaction; publish after your commit, "
                "or keep the queue in SQLite or PostgreSQL"
            )
        self._run("logs/publish", Mode.ADDS, _ANY, wire.messages(messages))

    def read_logs(self, queries: Sequence[LogQuery]) -> tuple[int, list[LogPage]]:
        return self._run("logs/read", Mode.READS, _LOG_PAGES, list(queries))

    def logs(self, after: LogId | None, limit: int) -> list[LogId]:
        return self._run("logs/list", Mode.READS, _LOG_IDS, after, limit)

    def load_log(self, page: LogPage) -> None:
        self._run("logs/load", Mode.ADDS, _ANY, *wire.log_page(page))

    def spawned(self, parents: Sequence[str], after: str = "") -> list[tuple[str, str]]:
        return self._run("reads/spawned", Mode.READS, _LINKS, list(parents), after)

    def steps(
        self, task_id: str, start: str = "", limit: int = PAGE_ROWS
    ) -> tuple[int, list[Step], str | None]:
        return self._run("reads/steps", Mode.READS, _STEPS, task_id, start, min(limit, PAGE_ROWS))

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        return self._run("reads/history", Mode.READS, _HISTORY, task_id, start)

    def save_step(self, step: StepWrite) -> tuple[Verdict, Step | None]:
        arguments = (wire.write(step.write), wire.inserts(step.inserts), wire.messages(step.messages))
        mode = Mode.ADDS if step.messages else _mode_with(step.inserts)
        verdict, stored, is_new = self._run("attempts/save_step", mode, _SAVED, *arguments)
        if stored and is_new:
            stored.value = step.write.steps[0].value
        return verdict, stored

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float, connection: Any = None
    ) -> tuple[Verdict, Step | None]:
        raise Unsupported(
            "atomic: Redis has no SQL transaction for your writes to share; make them idempotent with "
            "ctx.idempotency_key, or keep the queue in SQLite or PostgreSQL"
        )

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        return self._run("attempts/watch", Mode.WRITES, _WATCHED, task_id, token, list(parents))

    def upstream(self, ids: Sequence[str]) -> dict[str, list[str]]:
        return dict(self._run("reads/upstream", Mode.READS, _UPSTREAM, list(ids)))

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        return self._run("reads/statuses", Mode.READS, _STATUSES, list(ids))

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        return self._run("reads/get", Mode.READS, _RECORDS, list(ids), slim, results)

    def find(self, query: Query) -> list[Record]:
        return self._run("reads/find", Mode.READS, _FOUND, query)

    def seq_ranges(self, since: int | None, until: int | None, before: int | None = None) -> SeqRanges:
        return SeqRanges(*self._run("reads/seq_ranges", Mode.READS, _SEQ_RANGES, since, until, before))

    def ids_ending(self, suffix: str, start: str = "") -> tuple[list[str], str | None]:
        return self._run("reads/ids_ending", Mode.READS, _IDS, suffix, start)

    def groups(self, start: str = "") -> tuple[int, list[Group], str | None]:
        now, groups, last = self._run("reads/groups", Mode.READS, _GROUPS, wire.opaque(bytes.fromhex(start)))
        return now, groups, last.hex() if last else None

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        return self._run("reads/detail", Mode.READS, _DETAIL, task_id, slim, history)

    def queue_counts(self) -> QueueCounts:
        queue_counts = self._run("reads/queue_counts", Mode.READS, _QUEUE_COUNTS)
        # Text is sorted here, because Lua would sort it by the server's locale.
        queue_counts.lanes.sort(key=attrgetter("name", "queue"))
        queue_counts.pauses.sort()
        return queue_counts

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        return self._run("reads/limit_states", Mode.READS, _LIMIT_STATES, after, limit)

    def shares(self, after: str, limit: int) -> list[Share]:
        return self._run("reads/shares", Mode.READS, _SHARES, after, limit)

    def read_key_values(self, query: KeyValueQuery) -> KeyValuePage:
        stopped_at = None
        # An empty page would not tell the caller where to go on from, so expired entries are passed here.
        while True:
            page, stopped_at = self._run(
                "reads/read_key_values", Mode.READS, _KEY_VALUE_PAGE, query, stopped_at
            )
            if stopped_at is None:
                return page

    def write_key_values(self, writes: Sequence[KeyValueWrite]) -> list[bool]:
        mode = _mode_with([params for write in writes for params in write.inserts])
        return self._run("changes/write_key_values", mode, _MADE, list(map(wire.key_value_write, writes)))

    def dump(self, after: int, limit: int) -> list[Bundle]:
        return self._run("transfer/dump", Mode.READS, _BUNDLES, after, limit)

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        return self._run(
            "transfer/load", Mode.ADDS, _VERDICTS, list(map(wire.bundle, bundles)), list(limit_states), fence
        )

    def migrate(self) -> MigrationProgress:
        return migrations.take_step(lambda name, *given: self._run(name, Mode.WRITES, _POSITION, *given))

    def listen(self, readers: bool = False) -> Listener:
        channel = READERS_CHANNEL if readers else CHANNEL
        return Listener(self._server, f"{{{self._tag}}}:{channel}", self._timeout)

    def diagnose(self) -> list[Finding]:
        schema = doctor.schema(*self._run("reads/schema", Mode.READS, _ANY))
        return [schema, *doctor.diagnose(self._server, self._timeout, self._address.wait)]

    def drop(self) -> None:
        cursor = "0"
        while (cursor := self._run("changes/drop", Mode.WRITES, _ANY, cursor)) != "0":
            pass

    def close(self) -> None:
        self._server.close()

    def _run(self, name: str, mode: Mode, decoder: Decoder[T], *arguments: object) -> T:
        return self._read(decoder, self._call(name, mode, arguments, self._timeout))

    def _call(
        self, name: str, mode: Mode, arguments: tuple[object, ...], timeout: float, data: Sequence[bytes] = ()
    ) -> Any:
        """Run a script, after migrating the store if it is older than this dibs. `data` is sent unpacked."""
        packed = _encode(arguments)
        try:
            return self._server.run(script(name, mode), timeout, packed, *data)
        except NeedsMigration:
            pass
        finish(self.migrate, time.monotonic() + timeout)
        return self._server.run(script(name, mode), timeout, packed, *data)

    def _read(self, decoder: Decoder[T], reply: bytes) -> T:
        try:
            return decoder.decode(reply)
        except (DecodeError, UnicodeDecodeError) as error:
            where = self._server.address.shown
            raise ConfigError(
                f"url: {where} holds damaged data ({error}); restore it from a backup"
            ) from None


def _mode_with(inserts: Sequence[InsertParams]) -> Mode:
    """A full server refuses a script that adds tasks, and runs the rest."""
    return Mode.ADDS if inserts else Mode.WRITES
