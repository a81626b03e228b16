"""Migrating, exporting, importing and dropping whole namespaces."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from dibs.client import (
    export,
    export_format,
    notifications,
)
from dibs.client.manual_clock import ManualClock
from dibs.client.sync import Client
from dibs.core.records import Verdict
from dibs.stores.migrations import MigrationProgress

# Seconds between two checks on whether the workers that hold up a migration have stopped.
_WORKER_POLL = 0.2


def migrate(client: Client) -> Iterator[MigrationProgress]:
    """Upgrade the store in bounded steps. Returns an iterator that takes each step and gives the progress.

    The last item is `finished`. While workers of an older dibs are running, it waits and names them in
    `waiting_for`. It is safe to abandon at any point, and to run in several processes at once.
    """
    while True:
        progress = client._session.call(lambda store: store.migrate())
        yield progress
        if progress.finished:
            return
        if progress.waiting_for:
            time.sleep(_WORKER_POLL)


def export_tasks(
    client: Client, write: Callable[[str], object], on_progress: Callable[[int], object] = lambda count: None
) -> int:
    """Pass each line of the namespace's export to `write`, and return the number of tasks.

    `on_progress` is called with the number of tasks written since its last call.
    """
    tasks = 0
    for line in export.export(client._session):
        write(export_format.write(line))
        if isinstance(line, export_format.Task):
            tasks += 1
            on_progress(1)
    return tasks


def check_export(lines: Iterable[str]) -> int:
    """Return the number of tasks in an export. Raises `InvalidTask` if it is damaged or cut short."""
    return sum(isinstance(line, export_format.Task) for line in export_format.read(lines))


class ImportResult(Struct, frozen=True):
    """What `import_tasks` did."""

    imported: int
    """How many tasks it stored."""
    existing: int
    """How many tasks were there already, and were left alone."""
    refused: list[str]
    """The ids of the tasks that it left out, because other unfinished tasks hold their unique strings."""


def import_tasks(
    client: Client, lines: Iterable[str], on_progress: Callable[[int], None] = lambda count: None
) -> ImportResult:
    """Store the tasks of an export that are not there yet, and return the counts. It is safe to repeat.

    It raises `InvalidTask` at a damaged line, by when earlier tasks may be stored: call `check_export` first.
    `on_progress` is called with the number of tasks handled since its last call.
    """
    run = export.Import(client._session, on_progress)
    run.run(export_format.read(lines))
    return ImportResult(
        imported=run.verdicts[Verdict.OK], existing=run.verdicts[Verdict.SKIPPED], refused=run.clashes
    )


def drop_namespace(client: Client) -> None:
    """Delete the client's namespace and all that is in it, running tasks included. It cannot be undone."""
    client._session.call(lambda store: store.drop())


@contextlib.contextmanager
def temporary_store(client: Client, url: str, clock: ManualClock) -> Iterator[None]:
    """Return a context in which the client, and its app, use a new namespace at `url` that runs on `clock`.

    On exit the namespace is deleted, and the client goes back to its own store.
    """
    session = client._session
    if session.framework:
        session.framework.load()
    with contextlib.ExitStack() as undo:
        for name in ("_url", "_namespace", "_opened", "_location", "clock"):
            undo.callback(setattr, session, name, getattr(session, name))
        # The client's own store is set aside and not closed, since closing memory:// would empty it.
        session._opened, session.clock = None, clock._microseconds
        session.configure(url, f"test{os.urandom(6).hex()}", timeout=None, max_payload=None, max_result=None)
        undo.callback(session.store.close)
        undo.callback(session.store.drop)
        undo.callback(notifications.close, session.store)
        yield
