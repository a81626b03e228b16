"""The few things that the routes need and `Client` does not offer. Nothing else here looks inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from dibs import App, AsyncClient, Client, NewTask, Page, Status, Task
from dibs.client import changes, claims, producing, reading, views
from dibs.core.ids import derive, new_id
from dibs.core.model import Relative
from dibs.core.records import RESEND_WINDOW, SIGNAL, Action, Change, Query, Verdict


def client_of(source: App | Client | AsyncClient) -> Client:
    if isinstance(source, App):
        return source.client
    return source._client if isinstance(source, AsyncClient) else source


def largest_value(client: Client) -> int:
    return max(client._session.max_payload, client._session.max_result)


def enqueue(client: Client, task: NewTask, request_id: str | None) -> Task:
    return producing.submit(client._session, producing.order(client._session, [task], request_id=request_id))[
        0
    ]


def once(client: Client, request: str, write: Callable[[], bytes]) -> bytes:
    """The answer to a write that has no receipt of its own, kept in the store for any server to repeat.

    Two that overlap may both write, so this is only for writes that do no harm side by side.
    """
    session, kind = client._session, f"request:{derive('http', request)}"
    _, kept = session.call(lambda store: store.key_values(kind))
    if kept:
        return kept[0].value
    answer = write()
    session.call(lambda store: store.put_key_value(kind, "answer", answer, RESEND_WINDOW, expect=0))
    return answer


def dead_letters(client: Client, most: int, cursor: str | None) -> Page:
    """As `list`, without the payloads, of which this many could fill the memory."""
    wanted = Query(Status.DEAD_LETTER, before=changes.read_cursor(cursor), slim=True)
    found = changes.find_up_to(client._session, wanted, None, most + 1)
    return Page([views.task(r) for r in found[:most]], str(found[most - 1].seq) if found[most:] else None)


def awaiting(
    client: Client, signal: str, queue: str | None, name: str | None, key: str | None
) -> Iterator[str]:
    """The ids of the matching tasks that wait for this signal now."""
    wanted = replace(changes.query(Status.WAITING, queue, name), slim=True)
    for page in changes.pages(client._session, wanted, key):
        yield from (record.id for record in page if record.awaits == SIGNAL + signal)


def replay_dead(client: Client, ids: list[str]) -> int:
    """Replay those that are still dead letters, so that an old page cannot rerun what has since completed."""
    wanted = [claims.known_id(task_id) for task_id in ids]
    change = Change(new_id(), Action.REPLAY, wanted, status=Status.DEAD_LETTER)
    verdicts = changes.send(client._session, change)
    claims.finish_cascades(client._session)
    return verdicts.count(Verdict.OK)


def relatives(client: Client, task_id: str, side: str) -> list[Relative]:
    return reading.relatives(client._session, task_id, side)
