"""What every store does. Each method is one atomic operation, and safe to send twice.

A store makes one try, within `Settings.timeout`, and raises `StoreUnavailable` if that fails in a way that
may pass; callers resend. It raises `ConfigError` for what will not pass, and lets no driver's exception
out. It is thread-safe and fork-safe, and connects and migrates on its first call.

These terms recur below.

- A **claim** gives a task to one worker until its **lease** ends. It comes with a secret **token**, which
  every write for that attempt must carry, and a **fence**, a number that grows with each claim. **Recovery**
  takes back a task whose lease has ended.
- A **lane** is the tasks that share a queue and a name. Workers ask for lanes, and operators pause them.
- A **group** is the ready tasks that share a lane, a fair key and a set of limits. Only its best task, its
  **head**, competes with other groups. A group that a limit has refused is a **waiter** at that limit.
- A group is **open** while claims consider its head. A limit that refuses it **closes** it. A claim
  **reviews** a limit that may have room again, which opens the waiter whose turn it is.
- A **subscription** is the names and queues that a claim asks for. A store remembers it under an id, with
  **cursors** that say which fair key has the next turn.
- A **line** is the tasks that share an order key, or a name and a debounce key. Only its first can be ready.
- A **receipt** remembers a request for `RESEND_WINDOW`, so that a resend has no second effect.
- A **cancelled lease** is the claim on a task that was cancelled while it ran. Its code may still be running.
  So until its worker reports or the lease ends, it keeps its limit slots and its places in lines, and any
  task with the same id or unique string is parked.
- An **edge** runs from a parent to a dependent that has not completed, and remembers the parent as open,
  ok or failed. When a parent's status changes it is marked. Each write ends by updating up to `BATCH_SIZE`
  edges of marked parents, so a large graph is settled over many calls, and doing so twice is harmless.

docs/internals/scheduling.md has the rules for groups, limits, lines and timers, which every store follows.
docs/internals/runs.md has those for shared writes, permits, logs, waits, the run tree and failure hooks.
docs/internals/operating.md has those for searches, edits and stored schedules.

A call that could carry any amount of data returns one **page**: it stops after the item that brings it to
`PAGE_BYTES`, so it always makes progress and never holds up the store for long. A short page is therefore
not the last one. `client/reading.py` asks for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from dibs.core.exchange import Exchange, Reply
from dibs.core.key_values import KeyValuePage, KeyValueQuery, KeyValueWrite
from dibs.core.queries import Detail, Group, Query, QueueCounts, SeqRanges
from dibs.core.records import (
    BATCH_SIZE,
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
from dibs.core.writes import LogId, LogPage, LogQuery, NewMessage, Write, WriteBatch, Written
from dibs.stores.migrations import MigrationProgress

PAGE_BYTES = 2 << 20
PAGE_ROWS = 1_000  # of steps or history entries
# Changes and deletions count their work in rows. This much data counts as one more row.
ROW_BYTES = 4_096
# What a step, an edge or a history entry weighs, in bytes, apart from its data.
ROW_OVERHEAD = 256
CHANGE_ROWS = 4 * BATCH_SIZE
# `queue_counts` looks for the oldest ready task in this many groups, counting each priority of a group. If
# there are more, it also looks at the first `BACKLOG_WINDOW` tasks still queued in each lane.
BACKLOG_HEADS = 500
BACKLOG_WINDOW = 50
# One call of a search for a cycle stops once it has read this many tasks and edges.
SEARCH_ROWS = 8 * BATCH_SIZE
SEQ_BLOCK = 256  # A store notes the enqueue times of each block of this many seqs.


class StepWrite(Struct):
    """A `Write` that has exactly one step, with the tasks and messages that the step made."""

    write: Write
    inserts: Sequence[InsertParams] = ()
    messages: Sequence[NewMessage] = ()


# Given the open connection, does the handler's own writes and returns what is to be stored with them.
Work = Callable[[Any], StepWrite]


class Settings(Struct, frozen=True):
    url: str
    namespace: str
    timeout: float = 5.0  # seconds, for one try
    clock: Callable[[], int] | None = None  # stands in for the store's clock, in tests


class Listener(Protocol):
    """Receives notifications that an exchange may find something new. Only `close` is thread-safe."""

    def wait(self, timeout: float) -> bool:
        """Return True once a notification comes, or False after `timeout` seconds.

        Notifications follow a write that makes a task ready, sets a timer, resumes a lane, leaves edges to
        settle or cancels a running task. They may be merged or lost. A store may stay silent unless an
        exchange with `maintenance` has come since the last one. Raises `StoreUnavailable` if it cannot
        listen; the next call tries again, and returns True as soon as it is listening.
        """

    def close(self) -> None:
        """Stop listening, and make a `wait` in another thread return."""


class Store(Protocol):
    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        """Store all of the new tasks, or none.

        If a task's id exists, the reply gives the existing task, or `KeyConflict` is raised if the digests
        differ. If its id and origin have a receipt, it was stored and has been deleted, and is not stored
        again. If an unfinished task holds its unique string, the reply gives that task. Its parents must
        exist or come earlier in the call, or `unknown_parent` is raised. Its rules are declared for its
        limits. If a task that was never claimed is last in its debounce line, that task takes its payload and
        a new due time, and the reply gives that task; a receipt keeps a resend from doing so again.

        With `connection`, the writes join the caller's open transaction, or `Unsupported` is raised.
        """

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        """Record outcomes, renew, recover, do maintenance, settle edges, claim and peek, in that order.

        An outcome or renewal takes effect only if its token is the task's current one, expired or not.
        An outcome whose token has already ended an attempt with the same kind is OK and changes nothing.
        Any outcome ends a cancelled lease.

        A claim takes the best ready tasks of the unpaused lanes asked for: by priority, then by the turn of
        their fair keys, then by due time and seq. It takes from all of a task's limits or none, and gives
        the task the next token and a new fence.

        It leaves a receipt if it took tasks or `repeat` is set. A resend with the same turn claims nothing
        new, and gets the tasks that it still holds, renewed. A request with an earlier turn gets none.

        A claim may stop once its payloads reach `max_bytes`. `undelivered` renews what that request took, by
        its receipt, and `rewind` moves limits to the present; both come before recovery. Callers keep
        outcomes within `EXCHANGE_ROWS` and `EXCHANGE_BYTES`. Nothing is recovered if the time is past
        `recover_until`. With `overlap`, the claim and the peek may be a separate operation beside the rest.
        """

    def await_write_lock(self, timeout: float) -> None:
        """On SQLite, wait up to `timeout` seconds for the write lock to be free. Never raises."""

    def change(self, change: Change) -> list[Verdict]:
        """Cancel, replay or delete each task in turn. A resend gets the first verdicts.

        It stops once it has done `CHANGE_ROWS` of work, so the verdicts may cover only the first ids.
        """

    def edit(self, edit: Edit) -> Verdict:
        """Change the task, and add an EDITED entry to its history. A resend gets the first verdict.

        WRONG_STATE if it is running or completed, and CONFLICT if it is final and the edit has a time.
        """

    def signal(self, task_id: str, name: str, value: bytes, request: str | None = None) -> Verdict:
        """Keep `value` as the step `name`, and wake the task if it awaits it.

        OK if that value is there already, TIMED_OUT if an empty one is, and CONFLICT if another is.
        Otherwise WRONG_STATE if the task is final. A `request` that was OK once is OK again and stores
        nothing, since the task may have read that signal and deleted it.
        """

    def pause(self, queue: str, name: str, paused: bool, request: str | None = None) -> None:
        """Add or remove one pause; "" matches any queue or name.

        It does so once per `request`, since a try that was held up may arrive after the opposite change.
        """

    def set_share(self, request: str, key: str, weight: float | None) -> None:
        """Set a fair key's weight, once per `request`. None forgets it, which makes it 1."""

    def set_limit(self, request: str, key: str, override: Rule | None) -> None:
        """Do `token_bucket.override`, once per `request`. A limit with an override is never deleted."""

    def write(self, batch: WriteBatch) -> tuple[int, list[Written]]:
        """Apply each `Write` whose token holds, and return the time and an answer for each.

        A resend changes nothing, and gets the first verdicts and permits. A write with no token is
        WRONG_STATE if it has steps and the task has ever been claimed.
        """

    def publish(self, messages: Sequence[NewMessage], connection: Any = None) -> None:
        """Append all of the messages to their channels, each once per request, and wake their waiters.

        With `connection`, the writes join the caller's open transaction, or `Unsupported` is raised.
        """

    def read_logs(self, queries: Sequence[LogQuery]) -> tuple[int, list[LogPage]]:
        """The time, and a page of answers, one for each query. The last may have fewer items than asked."""

    def logs(self, after: LogId | None, limit: int) -> list[LogId]:
        """Every log, for an export, in an order of the store's choosing."""

    def load_log(self, page: LogPage) -> None:
        """Store an exported page, and wake its waiters. A log's pages come in order, after its task.

        A log that does not exist starts at the page's `dropped`. Items that do not come straight after the
        log's last position are skipped, and so is a page whose task is not stored.
        """

    def spawned(self, parents: Sequence[str], after: str = "") -> list[tuple[str, str]]:
        """Up to `BATCH_SIZE` links as (parent, child), in the order of `parents` and then by child.

        Of the first parent's children, only those whose ids sort after `after` count.
        """

    def steps(
        self, task_id: str, start: str = "", limit: int = PAGE_ROWS
    ) -> tuple[int, list[Step], str | None]:
        """The time, a page of the task's steps in order, and the `start` of the next if there may be one.

        `start` is empty, or a `Step.cursor`.
        """

    def history(self, task_id: str, start: str = "") -> tuple[list[Entry], str | None]:
        """A page of the task's history, oldest first, and the `start` of the next page if there is one."""

    def save_step(self, step: StepWrite) -> tuple[Verdict, Step | None]:
        """Under the token, apply the write, enqueue its tasks and publish its messages, all or none.

        If the step exists, only return it.
        """

    def atomic(
        self, task_id: str, token: str, name: str, work: Work, budget: float, connection: Any = None
    ) -> tuple[Verdict, Step | None]:
        """As `save_step`, in one transaction with what `work` writes; `Unsupported` without SQL.

        Those writes are rolled back if `work` raises, the token is stale or the step exists. Where the
        transaction blocks renewals, it is ended with `TimeoutError` after `budget` seconds. Calls that
        `work` makes on this store, from its own thread, join the transaction or at least do not wait on it.
        With `connection`, the transaction is on that idle connection of the caller's.
        """

    def watch(self, task_id: str, token: str, parents: Sequence[str]) -> tuple[Verdict, str | None]:
        """Under the token, add an edge from each parent, or bring it up to date.

        If a parent is gone, or the edge would make a cycle, this adds none and returns that parent's id.
        If the search for a cycle stops at `SEARCH_ROWS`, this adds the edges, and returns OK with the parent
        from which the caller must go on with `upstream`. Since the edges come first, of two tasks that close
        a cycle together at least one finds it.
        """

    def upstream(self, ids: Sequence[str]) -> dict[str, list[str]]:
        """What each task waits for: these in order, and then those that they lead to, up to `SEARCH_ROWS`.

        A task waits for its parents and, if it is unfinished, for the first in each line whose key it has.
        """

    def statuses(self, ids: Sequence[str]) -> list[Status | None]:
        """A page of the statuses of the tasks with these ids."""

    def get(self, ids: Sequence[str], slim: bool = False, results: bool = False) -> list[Record | None]:
        """A page of the tasks with these ids.

        With `slim`, payloads are left unread, and so are results unless `results` is set.
        """

    def find(self, query: Query) -> list[Record]:
        """A page of the matching tasks, newest first."""

    def seq_ranges(self, since: int | None, until: int | None, before: int | None = None) -> SeqRanges:
        """A page of ranges that hold every task with `since <= created_at < until` and a seq below `before`.

        They may hold other tasks too. The page may be empty, though more follow.
        """

    def ids_ending(self, suffix: str, start: str = "") -> tuple[list[str], str | None]:
        """Look through some of the ids, and return those that end with these hex digits, in any order.

        Also return the `start` of the next call, if any ids are left. An id may be returned twice.
        """

    def groups(self, start: str = "") -> tuple[int, list[Group], str | None]:
        """The time, a page of the groups in an order of the store's choosing, and the next page's `start`."""

    def detail(self, task_id: str, slim: bool = False, history: bool = True) -> Detail | None:
        """The task and its surroundings, with the first page of its steps and of its history.

        With `slim`, the payload, the result and the steps are left unread.
        """

    def queue_counts(self) -> QueueCounts:
        """The figures of every lane. Each transition updates them, so that this scans no tasks."""

    def limit_states(self, after: str, limit: int) -> list[LimitState]:
        """Limits whose keys sort after `after`, by their UTF-8 bytes."""

    def shares(self, after: str, limit: int) -> list[Share]:
        """The weights of the fair keys that sort after `after`, by their UTF-8 bytes."""

    def read_key_values(self, query: KeyValueQuery) -> KeyValuePage:
        """A page of shared values. Its cost does not depend on how many others there are."""

    def write_key_values(self, writes: Sequence[KeyValueWrite]) -> list[bool]:
        """Make each change whose `expect` holds, with its enqueues, and return whether each was made.

        The writes name distinct entries. One whose entry has its `version` already is a resend, which is
        True and changes nothing. One whose `request` has a receipt gets its first answer, and changes
        nothing. An entry that has expired counts as absent. If an enqueue raises, nothing is changed.
        Callers keep a call within `BATCH_SIZE` writes, `BATCH_SIZE` tasks and `EXCHANGE_BYTES`, unless it
        has only one write.
        """

    def dump(self, after: int, limit: int) -> list[Bundle]:
        """A page of the tasks whose seq is above `after`, oldest first, each with its first pages."""

    def load(
        self, bundles: Sequence[Bundle], limit_states: Sequence[LimitState] = (), fence: int = 0
    ) -> list[Verdict]:
        """Store exported tasks as they were, and raise the fence to at least `fence`.

        SKIPPED if the id exists, UNIQUE_TAKEN if another task holds its string. A parent that has not been
        loaded yet counts as open. Limits that exist are left alone, and the store works out the `used` and
        `users` of the others. A task takes its recorded positions in its lines, where seq breaks a tie.
        """

    def migrate(self) -> MigrationProgress:
        """Take one bounded step towards this version's format, unless older workers are in the way.

        `stores/migrations.py` has the rules. Every other method takes such steps when it finds an old store.
        """

    def listen(self, readers: bool = False) -> Listener:
        """Make a listener, which connects on its first wait.

        With `readers`, it is notified instead after each write that makes a task final or appends to a log,
        for as long as it keeps waiting. While there is no such listener, those writes cost almost no more.
        """

    def diagnose(self) -> list[Finding]:
        """Check the settings that the store's durability depends on, for `dibs doctor`."""

    def drop(self) -> None:
        """Delete the whole namespace. Need not be atomic."""

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""


def read_answers(store: Store, answers: Sequence[Record | str | None]) -> list[Record | None]:
    """Complete the reply to an enqueue, which names by id alone the tasks that did not fit on its page."""
    unread = list({answer for answer in answers if isinstance(answer, str)})
    found: dict[str, Record | None] = {}
    while ids := unread[len(found) : len(found) + BATCH_SIZE]:
        found.update(zip(ids, store.get(ids), strict=False))
    return [found[answer] if isinstance(answer, str) else answer for answer in answers]
