"""What tools and integrations need beyond `Client`. The command line and the dashboard are built on it.

A function that calls the store resends the call as `Client` does, and raises `StoreUnavailable` once the
client's timeout has passed.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from msgspec import Struct

from dibs.client import (
    bulk_changes,
    changes,
    claims,
    export,
    export_format,
    key_values,
    metrics,
    notifications,
    overrides,
    reading,
    search,
    streams,
    threads,
    tree,
    views,
)
from dibs.client.aio import AsyncClient
from dibs.client.bulk_changes import BulkProgress, Counted
from dibs.client.changes import signal_value
from dibs.client.framework import BorrowedConnection, Framework, Location, OpenTransaction
from dibs.client.manual_clock import ManualClock
from dibs.client.preparing import PreparedTask, TaskTemplate
from dibs.client.search import Scan, Selection
from dibs.client.stats_history import Activity, ActivitySeries, Period, StatsHistory, read_history
from dibs.client.streams import StreamPage
from dibs.client.sync import Client
from dibs.core import codec, options, rotation, validation
from dibs.core.ids import derive, new_id
from dibs.core.model import LimitInfo, Page, Relative, Task, TaskError
from dibs.core.records import Action, Change, Status, Verdict
from dibs.stores import urls
from dibs.stores.migrations import MigrationProgress

__all__ = [
    "MAX_BATCH",
    "MAX_DEPTH",
    "MAX_KEY",
    "MAX_NAME",
    "MAX_WEIGHT",
    "METRICS_CONTENT_TYPE",
    "MIN_WEIGHT",
    "Activity",
    "ActivitySeries",
    "BorrowedConnection",
    "BulkProgress",
    "Counted",
    "Framework",
    "ImportResult",
    "Location",
    "ManualClock",
    "MigrationProgress",
    "OpenTransaction",
    "Period",
    "PreparedTask",
    "Scan",
    "Selection",
    "SizeLimits",
    "StatsHistory",
    "StreamPage",
    "TaskTemplate",
    "add_enqueue_hook",
    "async_client",
    "awaited_signals",
    "call_in_thread",
    "cancel_selected",
    "check_export",
    "check_result",
    "checkpoint",
    "count_selected",
    "describe_error",
    "drop_namespace",
    "export_tasks",
    "find_short_id",
    "import_tasks",
    "is_in_memory",
    "is_temporary",
    "limit_info",
    "migrate",
    "once",
    "prometheus_metrics",
    "purge_selected",
    "recall",
    "redact_url",
    "relatives",
    "remember",
    "replay_dead_letters",
    "replay_selected",
    "scan",
    "set_framework",
    "signal_selected",
    "size_limits",
    "spawned",
    "sqlite_path",
    "stats_history",
    "stream_pages",
    "summaries",
    "sync_client",
    "temporary_store",
]

T = TypeVar("T")

MAX_BATCH: int = options.MAX_BATCH
"""The most tasks that `Client.enqueue_many` stores atomically."""
MAX_DEPTH: int = codec.MAX_DEPTH
"""How deeply a payload or a result may be nested."""
MAX_KEY: int = validation.MAX_KEY
"""The most characters in an idempotency key, a unique string or a key template."""
MAX_NAME: int = validation.MAX_NAME
"""The most characters in the name of a task, queue, worker or signal."""
MIN_WEIGHT: float = rotation.MIN_WEIGHT
"""The lowest weight that `Client.set_share` takes."""
MAX_WEIGHT: float = rotation.MAX_WEIGHT
"""The highest weight that `Client.set_share` takes."""
METRICS_CONTENT_TYPE: str = metrics.CONTENT_TYPE
"""The Content-Type with which to serve `prometheus_metrics`."""

# Seconds between two checks on whether the workers that hold up a migration have stopped.
_WORKER_POLL = 0.2


# The client and its settings


class SizeLimits(Struct, frozen=True):
    """The largest values that a client stores, in bytes of JSON."""

    payload: int
    """The client's `max_payload`."""
    result: int
    """The client's `max_result`."""


def size_limits(client: Client) -> SizeLimits:
    """Return the client's limits on payloads and results."""
    return SizeLimits(payload=client._session.max_payload, result=client._session.max_result)


def sync_client(client: Client | AsyncClient) -> Client:
    """Return the `Client` that shares an `AsyncClient`'s store and settings. A `Client` is returned as is."""
    return client._client if isinstance(client, AsyncClient) else client


def async_client(client: Client) -> AsyncClient:
    """Return an `AsyncClient` that shares this client's store and settings."""
    made = AsyncClient()
    made._client = client
    return made


def sqlite_path(client: Client) -> str | None:
    """Return the absolute path of the client's SQLite file, or None for another store. It creates no file."""
    found = urls.sqlite_file(client._session.settings.url)
    return found[0] if found else None


def is_in_memory(client: Client) -> bool:
    """Return whether the client's store is in memory, where no other process can reach it."""
    return client._session.private


def is_temporary(client: Client) -> bool:
    """Return whether the client is inside `temporary_store`, as it is in a test harness."""
    return client._session.clock is not None


def set_framework(client: Client, framework: Framework) -> None:
    """Have the client, and its app, follow a framework's database and join its transactions."""
    client._session.framework = framework


def redact_url(url: str) -> str:
    """Return a store's URL without its passwords, even if it is malformed."""
    return urls.redact(url)


async def call_in_thread(client: Client, function: Callable[..., T], *args: Any, separate: bool = False) -> T:
    """Call `function(*args)`, which uses the client, on one of the client's threads, and return its value.

    An outage of the store then takes no thread from the event loop's executor. With `separate`, the call
    does not queue behind the client's other calls, as suits a health check.
    """
    if separate:
        return await threads.run_in_thread(function, *args, owner=client)
    return await threads.call_store(client._session, function, *args)


# Writes


def add_enqueue_hook(client: Client, hook: Callable[[str, str | None], dict[str, str]]) -> None:
    """Call `hook(name, queue)` for each task that the client, or its app, enqueues.

    What the hook returns is stored with the task, for `dibs.app.introspection.enqueue_metadata` to read.
    """
    client._session.enqueue_hooks.append(hook)


def check_result(client: Client, result: Any) -> None:
    """Raise `InvalidTask` if `client.complete` would refuse this result. The store is not called."""
    codec.PLAIN.encode(result, "result", client._session.max_result)


def describe_error(error: BaseException) -> TaskError:
    """Return an exception's type, message and traceback as a worker records them. It never raises."""
    return codec.describe(error)


def once(client: Client, request: str, write: Callable[[], bytes]) -> bytes:
    """Return `write()`, or the answer that any client got for the same `request` in the last five minutes.

    Two calls that overlap may both write, so use this only where that does no harm.
    """
    return key_values.once(client._session, derive("http", request), write)


def replay_dead_letters(client: Client, task_ids: Iterable[str]) -> int:
    """Replay those of the tasks that are still dead letters, and return how many were replayed.

    The status is checked in the write itself, so an old list cannot rerun a task that has since completed.
    """
    found = reading.fetch(client._session, [claims.known_id(task_id) for task_id in task_ids], slim=True)
    newest_first = sorted(filter(None, found), key=lambda record: -record.seq)
    ids = [task_id for some in bulk_changes.replay_order([newest_first]) for task_id in some]
    verdicts = changes.send(client._session, Change(new_id(), Action.REPLAY, ids, status=Status.DEAD_LETTER))
    claims.finish_cascades(client._session)
    return verdicts.count(Verdict.OK)


def remember(client: Client, key: str, value: bytes, seconds: float, *, replace: bool = True) -> None:
    """Keep a small value in the store for `seconds`, where any client of the namespace can `recall` it.

    Without `replace`, a value that the key already has is left as it is.
    """
    kind, keep = _note(key), validation.duration("seconds", seconds, positive=True)
    client._session.call(
        lambda store: key_values.put(store, kind, "value", value, keep, None if replace else 0)
    )


def recall(client: Client, key: str) -> bytes | None:
    """Return the value that `remember` has kept under this key, or None if it has none any more."""
    kind = _note(key)
    _, found = client._session.call(lambda store: key_values.get(store, kind, "value"))
    return found.value if found else None


def _note(key: str) -> str:
    return f"note:{derive(validation.text('key', key, MAX_KEY))}"


# Selections: count the tasks, have the count confirmed, and change no others


def checkpoint(client: Client) -> str:
    """Return a mark of the present for `Selection.as_of`. Take it before counting the tasks."""
    return search.checkpoint(client._session)


def scan(
    client: Client,
    wanted: Selection,
    *,
    limit: int = 100,
    examine: int = 5_000,
    cursor: str | None = None,
    slim: bool = False,
) -> Scan:
    """Return up to `limit` of the selected tasks, newest first, having looked at no more than `examine`.

    So an empty page need not be the last. With `slim`, payloads and results are left unread.
    """
    limit, examine = validation.integer("limit", limit, 1), validation.integer("examine", examine, 1)
    return search.Search(client._session, wanted, cursor).scan(limit, examine, slim)


def find_short_id(client: Client, short_id: str, cursor: str | None = None) -> Page:
    """Look through a bounded part of the ids, and return the tasks whose ids end with `short_id`.

    So an empty page need not be the last. Payloads and results are left unread.
    """
    return search.by_short_id(client._session, short_id, cursor)


def count_selected(
    client: Client, wanted: Selection, action: Literal["cancel", "replay", "purge"] | None = None
) -> Counted:
    """Return how many tasks are selected, or with `action` how many have a status that it applies to.

    Unless the selection has only a status, a queue and a name, this reads every task that it counts.
    """
    return bulk_changes.count(client._session, wanted, action)


def cancel_selected(client: Client, wanted: Selection, reason: str | None = None) -> Iterator[BulkProgress]:
    """Return an iterator that cancels the selected tasks in batches, and gives the totals so far."""
    return bulk_changes.change(client._session, "cancel", wanted, reason=reason)


def replay_selected(client: Client, wanted: Selection, fresh: bool = False) -> Iterator[BulkProgress]:
    """Return an iterator that replays the selected tasks in batches, and gives the totals so far.

    The status defaults to "dead_letter".
    """
    return bulk_changes.change(client._session, "replay", wanted, fresh=fresh)


def purge_selected(client: Client, wanted: Selection) -> Iterator[BulkProgress]:
    """Return an iterator that deletes the selected final tasks in batches, and gives the totals so far."""
    return bulk_changes.change(client._session, "purge", wanted)


def signal_selected(client: Client, wanted: Selection, name: str, value: Any) -> Iterator[BulkProgress]:
    """Return an iterator that signals the selected tasks that wait for `name`, and gives the totals."""
    name = validation.text("signal", name)
    data = signal_value(client._session, name, value)
    return bulk_changes.signal(client._session, wanted, name, data)


# Reads that leave out payloads and results


def summaries(client: Client, task_ids: Iterable[str]) -> list[Task | None]:
    """Return what `Client.get_many` does, but with each payload and result left as None."""
    found = reading.fetch(client._session, [claims.known_id(task_id) for task_id in task_ids], slim=True)
    return [views.task(record) if record else None for record in found]


def spawned(
    client: Client, task_ids: Iterable[str], limit: int = 100, after: str = ""
) -> dict[str, list[str]]:
    """Return, for each task, the lowest `limit` ids of the tasks that its handler enqueued.

    For the first task, only ids above `after` count. A task that is no longer kept is still listed, and still
    has its children, while any of its descendants is kept.
    """
    parents = list(dict.fromkeys(claims.known_id(task_id) for task_id in task_ids))
    limit = validation.integer("limit", limit, 1)
    return tree.first_children(client._session, parents, limit, after and claims.known_id(after))


def awaited_signals(client: Client, task_id: str) -> list[str]:
    """Return the names of the signals that the task waits for now. A `select` may wait for several."""
    (record,) = reading.fetch(client._session, [claims.known_id(task_id)], slim=True)
    return bulk_changes.awaited_signals(record) if record else []


def stream_pages(client: Client, task_id: str, after: str | None = None) -> AsyncIterator[StreamPage]:
    """Return what `AsyncClient.stream` does, a page at a time. The first page does not wait for a chunk."""
    return streams.pages(streams.StreamReader(client._session, task_id, after))


def relatives(client: Client, task_id: str, side: Literal["parents", "dependents"]) -> list[Relative]:
    """Return that field of `Client.inspect` alone. The list is empty if the task is no longer kept."""
    return reading.relatives(client._session, task_id, side)


def limit_info(client: Client, key: str) -> LimitInfo | None:
    """Return what `Client.limits` gives for this filled key, or None if no such limit is in use."""
    return overrides.limit(client._session, key)


def stats_history(client: Client, period: Period = "day") -> StatsHistory:
    """Return the throughput, failures and wait times of the last hour, day or week, in all and by queue.

    Workers keep them in the store. Raises `InvalidTask` for another period.
    """
    return read_history(client._session, period)


def prometheus_metrics(client: Client) -> str:
    """Return the namespace's figures in Prometheus's text format."""
    return metrics.exposition(client)


# Whole namespaces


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
