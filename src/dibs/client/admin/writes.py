"""Writes that `Client` does not offer, and the checks that go before them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from dibs.client import (
    bulk_changes,
    changes,
    claims,
    key_values,
    reading,
)
from dibs.client.sync import Client
from dibs.core import codec, validation
from dibs.core.ids import derive, new_id
from dibs.core.model import TaskError
from dibs.core.records import Action, Change, Status, Verdict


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


def deduplicate(client: Client, request: str, write: Callable[[], bytes]) -> bytes:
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


def put_value(client: Client, key: str, value: bytes, seconds: float, *, replace: bool = True) -> None:
    """Keep a small value in the store for `seconds`, for any client of the namespace to `get_value`.

    Without `replace`, a value that the key already has is left as it is.
    """
    kind, keep = _note(key), validation.duration("seconds", seconds, positive=True)
    key_values.send(client._session, [key_values.change(kind, "value", value, keep, None if replace else 0)])


def get_value(client: Client, key: str) -> bytes | None:
    """Return the value that `put_value` has kept under this key, or None if it has none any more."""
    kind = _note(key)
    _, found = client._session.call(lambda store: key_values.get(store, kind, "value"))
    return found.value if found else None


def _note(key: str) -> str:
    return f"note:{derive(validation.text('key', key, validation.MAX_KEY))}"
