"""One read of the parents of all the tasks that start together, in place of one for each task."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterable

from dibs.client import reading
from dibs.client.session import StoreSession
from dibs.client.threads import run_in_thread
from dibs.core.exchange import Job
from dibs.core.records import Record, Status

_MAX_PARENTS = 16  # A task with more reads them by itself, so that it does not hold up the others.


class SharedParents:
    """The first run to need its parents reads them for all. Add every job before any of them starts."""

    def __init__(self, session: StoreSession) -> None:
        self._session = session
        self._ids: dict[str, None] = {}
        self._records: dict[str, Record] | None = None  # of the parents that have completed
        self._lock = threading.Lock()
        self._loading: asyncio.Future[object] | None = None

    def add(self, job: Job) -> None:
        self._ids.update(dict.fromkeys(job.after))

    def completed(self, job: Job) -> list[Record] | None:
        """Return the task's parents if all have completed. Otherwise it must read them itself."""
        records = self._load()
        parents = [records[parent] for parent in job.after if parent in records]
        return parents if len(parents) == len(job.after) else None

    async def aload(self) -> None:
        """Read on a thread, so that `completed` does not block. The runs must all be on one event loop."""
        if self._records is None:
            self._loading = self._loading or asyncio.ensure_future(run_in_thread(self._load))
            await asyncio.shield(self._loading)

    def _load(self) -> dict[str, Record]:
        with self._lock:
            if self._records is None:
                found: list[Record | None] = []
                # After an error each task reads for itself, so that only those which it concerns meet it.
                with contextlib.suppress(Exception):
                    found = reading.with_results(self._session, list(self._ids))
                self._records = {r.id: r for r in found if r and r.status is Status.COMPLETED}
            return self._records


def share(session: StoreSession, jobs: Iterable[Job]) -> dict[str, SharedParents]:
    """Return the read that each job is to use, by its token. Only the tasks of one handler share one."""
    by_name: dict[str, SharedParents] = {}
    by_token = {}
    for job in jobs:
        # A task with steps may have stored a parent's failure, which outranks the parent's present status.
        if 0 < len(job.after) <= _MAX_PARENTS and not job.has_steps:
            if job.name not in by_name:
                by_name[job.name] = SharedParents(session)
            by_token[job.token] = by_name[job.name]
            by_name[job.name].add(job)
    return by_token
