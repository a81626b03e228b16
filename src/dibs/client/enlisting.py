"""Tying new tasks and messages to a framework's open transaction, which the caller need not mention."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from dibs.client import joining
from dibs.client.collector import Collector, open_collector
from dibs.client.sending import send
from dibs.client.session import StoreSession
from dibs.core.records import InsertParams, Stored
from dibs.core.writes import NewMessage


class Enlisted:
    """Tasks that are stored only if a transaction commits. The store may not have seen them yet."""

    def __init__(self, session: StoreSession, inserts: Sequence[InsertParams]) -> None:
        self._session, self._inserts = session, inserts
        # The store's answer. Until it has given one, every task is taken to be new.
        self.stored = Stored(time.time_ns() // 1_000, [None] * len(inserts))
        # This corrects the callers' ids if existing tasks turn out to answer for these.
        self.ids = Collector()
        self._waiting: list[Callable[[], None]] | None = []
        self._collector: Collector | None = None  # the batch or step that has taken the tasks over

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once the tasks have been sent to the store, which may be at once or never."""
        if self._waiting is None:
            action()
        elif self._collector:
            self._collector.when_stored(self._inserts[0], action)
        else:
            self._waiting.append(action)

    def collect(self, collector: Collector, rolled_back: Callable[[], bool] | None = None) -> None:
        collector.add(self._inserts, rolled_back=rolled_back)
        collector.adopt_setters(self.ids)
        self.ids = collector
        self._collector = collector
        for action in self._waiting or ():
            self.then(action)

    def send(self, connection: Any) -> None:
        # A transaction that commits inside a step leaves its tasks to be stored with that step.
        if connection is None and (collector := open_collector(self._session)):
            self.collect(collector)
            return
        self.stored = send(self._session, self._inserts, connection)
        answers = zip(self._inserts, self.stored.records, strict=True)
        self.ids.replace_ids({params.id: record.id for params, record in answers if record})
        self._finish()

    def _finish(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for action in waiting:
            action()


def enlist(
    session: StoreSession, inserts: Sequence[InsertParams], connection: Any, by_name: bool = False
) -> Enlisted | None:
    """Hand the tasks to this thread's open transaction. Returns None, with nothing done, if it has none."""
    transaction = session.framework.transaction(connection, by_name) if session.framework else None
    if transaction is None:
        return None
    enlisted, collector = Enlisted(session, inserts), open_collector(session)
    if collector and (collector.is_batch or collector.connection is not None):
        # A batch or an atomic step stores its tasks together, but not those of a savepoint that was undone.
        enlisted.collect(collector, transaction.watch())
    else:
        transaction.write(enlisted.send)
    return enlisted


async def aenlist(
    session: StoreSession, inserts: Sequence[InsertParams], connection: Any, by_name: bool = False
) -> Enlisted | None:
    framework = session.framework
    return await framework.call(enlist, session, inserts, connection, by_name) if framework else None


def enlist_message(session: StoreSession, message: NewMessage, connection: Any) -> bool:
    """As `enlist`, for a message. Returns whether a transaction has taken it."""
    transaction = session.framework.transaction(connection, True) if session.framework else None
    if transaction is None:
        return False

    def publish(connection: Any) -> None:
        if connection is None:
            session.call(lambda store: store.publish([message]))
        else:
            session.store.publish([message], joining.unwrapped(connection, "AsyncClient.publish"))

    collector = open_collector(session, of_step=True)
    if collector and collector.connection is not None:
        collector.add_message(message, rolled_back=transaction.watch())
    else:
        transaction.write(publish)
    return True
