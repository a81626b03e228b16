"""Holding back the tasks that are enqueued inside a batch or a step, so that one write stores them all.

A caller gets its ref or `Task` before that write. If the store then finds that an existing task has the same
`unique` string or debounce key, it keeps that task instead, and the caller's id has to be replaced.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self

from dibs.client.session import StoreSession
from dibs.core.ids import derive
from dibs.core.options import MAX_BATCH
from dibs.core.records import InsertParams
from dibs.core.writes import NewMessage
from dibs.errors import InvalidTask, TooLarge

# The most bytes of tasks in one store call. A larger call could block the store until leases expire.
MAX_BYTES = 64 << 20
MAX_MESSAGES = 10_000

_REF = re.compile(rb'"\$task":"(\w+)"')

# This is a context variable because each coroutine of a handler may be in a different step.
current_block: ContextVar[Block | None] = ContextVar("dibs_block", default=None)
_making = threading.Lock()


def size_of(tasks: Sequence[InsertParams]) -> int:
    """Return the bytes of the tasks' payloads, and of their specs, which hold their tags and headers."""
    return sum([len(params.payload) + len(params.spec) for params in tasks])


def open_collector(session: StoreSession, *, of_step: bool = False) -> Collector | None:
    """Return the collector of the innermost block that is open for this store, if there is one."""
    block = current_block.get()
    while block and not (
        block.is_open
        and not (of_step and block.collector and block.collector.is_batch)
        and block.session.shares_store_with(session)
    ):
        block = block.outer
    if block is None:
        return None
    if block.collector is None:
        with _making:
            block.collector = block.collector or Collector()
    return block.collector


class Block:
    """The `with` block of a batch or of a step's function. Whoever opened it stores what it has collected.

    Most steps enqueue nothing, so theirs gets a collector only when one is asked for.
    """

    __slots__ = ("_reset", "collector", "is_open", "outer", "session", "step")

    def __init__(self, session: StoreSession, step: Any = None, collector: Collector | None = None) -> None:
        self.session = session
        self.step = step  # It identifies the innermost step around the block's code, to whoever runs steps.
        self.collector = collector

    def __enter__(self) -> Self:
        self.outer: Block | None = current_block.get()
        if self.outer and self.step is None:
            self.step = self.outer.step
        self.is_open = True
        self._reset = current_block.set(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.is_open = False
        current_block.reset(self._reset)
        if self.collector:
            self.collector.drop_rolled_back()


class Collector:
    """Receives the tasks and messages that are made inside a `Block`."""

    def __init__(self, *, key: str | None = None, connection: Any = None, is_batch: bool = False) -> None:
        self.key = key
        self.connection = connection
        self.is_batch = is_batch  # A batch holds only tasks, while a step holds messages too.
        self.inserts: list[InsertParams] = []
        self.messages: list[NewMessage] = []  # A step publishes these as it is stored.
        self.members: list[InsertParams] = []  # These are the tasks whose ids derive from `key`.
        self.id_setters: dict[str, list[Callable[[str], None]]] = {}
        self._provisional_ids: set[str] = set()
        self._size = 0
        # What was added inside a framework's savepoint, under the test of whether that has been rolled back.
        self._watched: dict[Callable[[], bool], list[object]] = {}
        self._when_stored: list[tuple[InsertParams, Callable[[], None]]] = []
        self._lock = threading.Lock()  # Threads that copy the context share the collector.

    def drop_rolled_back(self) -> None:
        if not self._watched:
            return
        undone = {id(one) for rolled_back, some in self._watched.items() if rolled_back() for one in some}
        self.inserts = [params for params in self.inserts if id(params) not in undone]
        self.members = [params for params in self.members if id(params) not in undone]
        self.messages = [message for message in self.messages if id(message) not in undone]
        self._when_stored = [pair for pair in self._when_stored if id(pair[0]) not in undone]

    def add(
        self,
        tasks: Sequence[InsertParams],
        connection: Any = None,
        rolled_back: Callable[[], bool] | None = None,
    ) -> None:
        """Add all of the tasks or none, since the caller may catch a refusal and go on."""
        with self._lock:
            self._check(tasks, connection)
            for params in tasks:
                if self.key is not None and params.digest is None:
                    params.id = derive("batch", self.key, str(len(self.inserts)))
                    self.members.append(params)
                if params.unique or params.debounce:
                    self._provisional_ids.add(params.id)
                self.inserts.append(params)
            self._size += size_of(tasks)
            if rolled_back:
                self._watched.setdefault(rolled_back, []).extend(tasks)

    def add_message(
        self, message: NewMessage, connection: Any = None, rolled_back: Callable[[], bool] | None = None
    ) -> None:
        if connection is not None and connection is not self.connection:
            raise InvalidTask(
                "connection: a step stores its messages itself; use ctx.atomic and its connection"
            )
        size = len(message.data)
        with self._lock:
            if len(self.messages) >= MAX_MESSAGES:
                raise TooLarge(f"publish: a step can publish at most {MAX_MESSAGES:,} messages; split it")
            if self._size and self._size + size > MAX_BYTES:
                raise TooLarge(f"publish: what this step stores is over {MAX_BYTES >> 20} MB; split it")
            self._size += size
            self.messages.append(message)
            if rolled_back:
                self._watched.setdefault(rolled_back, []).append(message)

    def on_duplicate(self, params: InsertParams, set_id: Callable[[str], None]) -> None:
        """Call `set_id` with the existing task's id, if one turns out to answer for this task."""
        if params.unique or params.debounce:
            self.id_setters.setdefault(params.id, []).append(set_id)

    def adopt_setters(self, other: Collector) -> None:
        """Take over the corrections of ids from a collector whose tasks have been passed on."""
        for proposed_id, setters in other.id_setters.items():
            self.id_setters.setdefault(proposed_id, []).extend(setters)

    def replace_ids(self, aliases: dict[str, str]) -> None:
        """Correct the ids that callers were given. `aliases` maps each duplicate to the existing task."""
        for proposed_id, existing_id in aliases.items():
            for set_id in self.id_setters.get(proposed_id, ()):
                set_id(existing_id)

    def when_stored(self, params: InsertParams, action: Callable[[], None]) -> None:
        """Have `finish` call `action`, unless this task has been rolled back by then."""
        self._when_stored.append((params, action))

    @property
    def has_actions(self) -> bool:
        """Whether `finish` has anything to do."""
        return bool(self._when_stored)

    def finish(self) -> None:
        """Do what has waited for the tasks to be stored. Their ids must have been corrected first."""
        waiting, self._when_stored = self._when_stored, []
        for _, action in waiting:
            action()

    def _check(self, tasks: Sequence[InsertParams], connection: Any) -> None:
        if connection is not None and connection is not self.connection:
            raise InvalidTask(
                "connection: a batch or step stores its tasks itself; pass it to app.batch(connection=...)"
            )
        count = len(self.inserts) + len(tasks)
        if count > MAX_BATCH:
            raise TooLarge(f"batch: over the limit of {MAX_BATCH:,} tasks; split it")
        if count > 1 and self._size + size_of(tasks) > MAX_BYTES:
            raise TooLarge(f"batch: its payloads are over the limit of {MAX_BYTES >> 20} MB; split it")
        added: set[str] = set()
        for params in tasks:
            if self._provisional_ids or added:
                named = [*params.after, *map(bytes.decode, _REF.findall(params.payload))]
                if not (self._provisional_ids.isdisjoint(named) and added.isdisjoint(named)):
                    raise InvalidTask(
                        "after: a debounced or unique task cannot be a parent or an argument within its "
                        "batch, since another task may answer for it; enqueue it first"
                    )
            if params.unique or params.debounce:
                added.add(params.id)
