"""The calls that wait through a client, for a task to end or a log to grow, and the reads that they share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from dibs.client import reading
from dibs.client.session import StoreSession
from dibs.core.records import Record
from dibs.core.writes import LogPage, LogQuery
from dibs.errors import ConfigError, StoreUnavailable


class Waiter:
    """One call that waits. `client/watch.py` reads for it until it is done.

    `read_at` is when the latest read for it began. A caller that has made one itself passes that time.
    """

    def __init__(self, timeout: float, read_at: float | None = None) -> None:
        self.began = time.monotonic()
        self.deadline = self.began + timeout
        self.read_at = read_at
        self.done = False
        self.error: BaseException | None = None
        self.wake: Callable[[], object] = lambda: None
        # Whether the caller has vanished without setting `done`, as a coroutine does when its loop is closed.
        self.is_gone: Callable[[], bool] = lambda: False

    def finish(self, error: BaseException | None = None) -> None:
        self.error, self.done = error, True
        self.wake()


class TaskWaiter(Waiter):
    """Waits for a task to end."""

    record: Record | None = None  # the ended task, or None for one that is not kept

    def __init__(self, task_id: str, timeout: float, read_at: float | None = None) -> None:
        super().__init__(timeout, read_at)
        self.task_id = task_id


class LogWaiter(Waiter):
    """Waits until the answer to a query is one that `is_news` accepts."""

    page: LogPage

    def __init__(
        self,
        query: LogQuery,
        is_news: Callable[[LogPage], bool],
        timeout: float,
        read_at: float | None = None,
    ) -> None:
        super().__init__(timeout, read_at)
        self.query = query
        self.is_news = is_news


def read_for(session: StoreSession, waiters: Sequence[Waiter]) -> None:
    """Read for all together, and one by one after an error, so that damage fails only those who meet it."""
    try:
        _read_tasks(session, [waiter for waiter in waiters if isinstance(waiter, TaskWaiter)])
        _read_logs(session, [waiter for waiter in waiters if isinstance(waiter, LogWaiter)])
    except (StoreUnavailable, ConfigError):
        raise
    except Exception as error:
        if len(waiters) == 1:
            waiters[0].finish(error)
            return
        for waiter in waiters:
            if not waiter.done:
                read_for(session, [waiter])


def _read_tasks(session: StoreSession, waiters: list[TaskWaiter]) -> None:
    """Answer the waiters whose tasks have ended or are not kept."""
    began = time.monotonic()
    # A new waiter's task has often ended already, so its first read asks for the outcome at once.
    polled = list({waiter.task_id for waiter in waiters if waiter.read_at is not None})
    statuses = zip(polled, reading.statuses(session, polled), strict=True)
    unfinished = {task_id for task_id, status in statuses if status and not status.final}
    wanted = list({waiter.task_id for waiter in waiters} - unfinished)
    records = dict(zip(wanted, reading.outcomes(session, wanted), strict=True))
    for waiter in waiters:
        waiter.read_at = began
        if waiter.task_id in records:
            record = records[waiter.task_id]
            if record is None or record.status.final:
                waiter.record = record
                waiter.finish()


def _read_logs(session: StoreSession, waiters: list[LogWaiter]) -> None:
    began = time.monotonic()
    keys = [(waiter.query.log, waiter.query.after, waiter.query.limit) for waiter in waiters]
    distinct = list(dict.fromkeys(keys))
    pages = dict(zip(distinct, reading.logs(session, [LogQuery(*key) for key in distinct]), strict=True))
    for waiter, key in zip(waiters, keys, strict=True):
        waiter.read_at = began
        if waiter.is_news(pages[key]):
            waiter.page = pages[key]
            waiter.finish()
