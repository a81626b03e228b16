"""The few things that commands need and `Client` does not offer. Nothing else here looks inside it."""

from __future__ import annotations

from dibs import Client, InvalidState, TaskNotFound
from dibs.client import reading
from dibs.core.ids import new_id
from dibs.core.model import Relative
from dibs.core.records import Action, Change, Verdict
from dibs.stores.urls import redact

__all__ = ["delete", "drop_namespace", "redact", "relatives", "sqlite_path"]


def sqlite_path(client: Client) -> str | None:
    if not client.url.startswith("sqlite:"):
        return None
    from dibs.stores.sqlite.address import parse

    return parse(client.url).path


def delete(client: Client, task_id: str) -> None:
    change = Change(new_id(), Action.DELETE, [task_id])
    (verdict,) = client._session.call(lambda store: store.change(change))
    if verdict is Verdict.MISSING:
        raise TaskNotFound(task_id)
    if verdict is Verdict.NEEDED:
        raise InvalidState(f"cannot purge task {task_id}: a task that runs after it may still need it")
    if verdict is not Verdict.OK:
        raise InvalidState(f"cannot purge task {task_id}: it has not ended; cancel it first")


def drop_namespace(client: Client) -> None:
    client._session.call(lambda store: store.drop())


def relatives(client: Client, task_id: str, side: str) -> list[Relative]:
    return reading.relatives(client._session, task_id, side)
