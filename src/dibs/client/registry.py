"""Reading the announcements of workers. Recovery does not depend on them."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec.structs import replace

from dibs.client import key_values
from dibs.client.session import StoreSession
from dibs.core import codec
from dibs.core.model import WorkerInfo
from dibs.core.records import Finding, Status
from dibs.core.validation import moment

WORKER = "worker"
# A worker with very many handlers or queues lists them once under this kind, and not in each announcement.
WORKER_LISTS = "worker_lists"


class _ListsKey(msgspec.Struct):
    lists: str = ""  # the name of the announcement's `WORKER_LISTS` entry, if it has one


def workers(session: StoreSession) -> list[WorkerInfo]:
    found, lists = [], None
    for entry in session.call(lambda store: key_values.every(store, WORKER))[1]:
        try:
            info = replace(msgspec.json.decode(entry.value, type=WorkerInfo), seen_at=moment(entry.at))
            key = msgspec.json.decode(entry.value, type=_ListsKey).lists
        except codec.UNREADABLE:
            continue
        if key:
            lists = _worker_lists(session) if lists is None else lists
            names, queues = lists.get(key, ([], []))
            info = replace(info, names=names, queues=queues)
        found.append(info)
    return found


def _worker_lists(session: StoreSession) -> dict[str, tuple[list[str], list[str] | None]]:
    found = {}
    for entry in session.call(lambda store: key_values.every(store, WORKER_LISTS))[1]:
        with contextlib.suppress(*codec.UNREADABLE):
            found[entry.name] = msgspec.json.decode(entry.value, type=tuple[list[str], list[str] | None])
    return found


def unserved(session: StoreSession) -> list[Finding]:
    """Return a warning for each lane that has unfinished tasks and no live worker, or else one "ok"."""
    live = workers(session)
    findings = []
    for lane in session.call(lambda store: store.queue_counts()).lanes:
        waiting = sum(lane.counts.get(status, 0) for status in Status if not status.final)
        if waiting and not any(worker.serves(lane.queue, lane.name) for worker in live):
            message = (
                f"no live worker handles {lane.name!r} on the queue {lane.queue!r} ({waiting:,} unfinished)"
            )
            findings.append(Finding("warning", "workers", message))
    starting = sum(worker.starting for worker in live)
    count = f"{len(live)} live ({starting} still starting)" if starting else f"{len(live)} live"
    return findings or [Finding("ok", "workers", f"{count}, and every unfinished task has a handler")]
