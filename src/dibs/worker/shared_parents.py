"""One read of the parents of all the tasks that start together, in place of one for each task."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterable

from dibs.client import reading
from dibs.client.session import StoreSession
from dibs.client.threads import run_in_thread
from dibs.core.records import Job, Record

_MAX_PARENTS = 16  # A task with more reads them by itself, so that it does not hold up the others.


class SharedParents:
    """The first run to need its parents reads them for all. Add every job before any of them starts."""

    def __init__(self, session: StoreSession) -> None:
        self._session = session
        self._ids: dict[str, None] = {}
        self._records: dict[str, Record | None] | None = None
        self._lock = threading.Lock()
        self._loading: asyncio.Future[None] | None = None

    def add(self, job: Job) -> None:
        self._ids.update(dict.fromkeys((job.id, *job.after)))

    def records(self, job: Job) -> list[Record | None] | None:
        """Return the task's own record and then its parents', or None if it must read them itself."""
        self._load()
        return [self._records[task_id] for task_id in (job.id, *job.after)] if self._records else None

    async def aload(self) -> None:
        """Read on a thread, so that `records` does not block. The runs must all be on one event loop."""
        if self._records is None:
            self._loading = self._loading or asyncio.ensure_future(run_in_thread(self._load))
            await asyncio.shield(self._loading)

    def _load(self) -> None:
        with self._lock:
            if self._records is None:
                ids, records = list(self._ids), {}
                # After an error each task reads for itself, so that only those which it concerns meet it.
                with contextlib.suppress(Exception):
                    records = dict(zip(ids, reading.with_results(self._session, ids), strict=True))
                self._records = records


def share(session: StoreSession, jobs: Iterable[Job]) -> dict[str, SharedParents]:
    """Return the read that each job is to use, by its token. Only the tasks of one handler share one."""
    by_name: dict[str, SharedParents] = {}
    by_token = {}
    for job in jobs:
        if 0 < len(job.after) <= _MAX_PARENTS:
            if job.name not in by_name:
                by_name[job.name] = SharedParents(session)
            by_token[job.token] = by_name[job.name]
            by_name[job.name].add(job)
    return by_token
