"""The clients' methods that read and search for tasks."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

from dibs.client import claims, history, reading, registry, results, views
from dibs.client.claims import known_id
from dibs.client.explain import explain
from dibs.client.methods.base import AsyncMethods, Methods
from dibs.client.search import Filters, Search, selection
from dibs.client.steps import step_info, step_page
from dibs.core import codec, validation
from dibs.core.model import Explanation, Inspection, LogEntry, Page, Relative, StepPage, Task
from dibs.core.options import TaskLike
from dibs.core.records import Status
from dibs.core.validation import Duration
from dibs.errors import InvalidTask, shown

_MAX_PAGE = 100_000


class Inspecting(Methods):
    def get(self, task_id: TaskLike) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return views.task(results.record(self._session, known_id(task_id)))

    def get_many(self, task_ids: Iterable[TaskLike]) -> builtins.list[Task | None]:
        """Return the tasks in the order asked for, with None for each that is not kept.

        Raises `InvalidTask` if it is given one id in place of a list.
        """
        if isinstance(task_ids, str) or not isinstance(task_ids, Iterable):
            raise InvalidTask(f"task_ids: expected a list of refs, tasks or ids, got {shown(task_ids)}")
        found = reading.fetch(self._session, [claims.as_id(task_id) for task_id in task_ids])
        return [views.task(record) if record else None for record in found]

    def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        """Wait for the task to end, and return its result as JSON values.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept.
        """
        return results.read(results.wait(self._session, known_id(task_id), timeout), codec.PLAIN)

    def list(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
        **filters: Unpack[Filters],
    ) -> Page:
        """Return a page of up to `limit` tasks that match every filter given, newest first.

        `Filters` has the other filters: a tag, a run, a period, an error's text and a short id. To get the
        next page, pass the page's `cursor` with the same filters.
        """
        size = validation.integer("limit", limit, 1, _MAX_PAGE)
        found = Search(self._session, selection(status, queue, name, key, filters), cursor).scan(size)
        return Page(found.tasks, found.cursor)

    def count(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Return how many tasks match every filter given.

        The store keeps counts by status, queue and name. With any other filter, this reads the tasks.
        """
        return Search(self._session, selection(status, queue, name, key, filters)).count()

    def logs(self, task_id: TaskLike) -> builtins.list[LogEntry]:
        """Return the task's history, oldest first: each claim and ending, among the lines written by `log`.

        Raises `TaskNotFound` if the task is not kept.
        """
        return history.logs(reading.detail(self._session, known_id(task_id), slim=True))

    def steps(self, task_id: TaskLike, after: str | None = None, limit: int = 100) -> StepPage:
        """Return a page of up to `limit` of the task's stored steps and waits, in the order that they ended.

        `after` is the `cursor` of a page or of a step, or a step's name. Raises `TaskNotFound` if the task is
        not kept.
        """
        size = validation.integer("limit", limit, 1, _MAX_PAGE)
        return step_page(self._session, known_id(task_id), after, size)

    def explain(self, task_id: TaskLike) -> Explanation:
        """Return what the task is doing, or why it is not running.

        Raises `TaskNotFound` if the task is not kept.
        """
        return explain(
            reading.detail(self._session, known_id(task_id), slim=True, history=False),
            partial(registry.workers, self._session),
        )

    def inspect(self, task_id: TaskLike) -> Inspection:
        """Return the task with its attempts, history, steps, relatives and limits.

        All of it is read at one instant, except for history or steps beyond the first 2 MB or 1,000 steps.
        Raises `TaskNotFound` if the task is not kept.
        """
        detail = reading.detail(self._session, known_id(task_id))
        return Inspection(
            task=views.task(detail.record),
            explanation=explain(detail, partial(registry.workers, self._session)),
            attempts=history.attempts(detail),
            logs=history.logs(detail),
            steps=[info for step in detail.steps if (info := step_info(step))],
            parents=[Relative(edge.id, edge.name, edge.status) for edge in detail.parents],
            dependents=[Relative(edge.id, edge.name, edge.status) for edge in detail.dependents],
            limits=[views.limit(limit_state, detail.now) for limit_state in detail.limit_states],
        )


class AsyncInspecting(AsyncMethods):
    _client: Inspecting

    async def get(self, task_id: TaskLike) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return await self._in_thread(self._client.get, task_id)

    async def get_many(self, task_ids: Iterable[TaskLike]) -> builtins.list[Task | None]:
        """Return the tasks in the order asked for, with None for each that is not kept.

        Raises `InvalidTask` if it is given one id in place of a list.
        """
        return await self._in_thread(self._client.get_many, task_ids)

    async def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        """Wait for the task to end, and return its result as JSON values.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept.
        """
        return results.read(
            await results.await_end(self._client._session, known_id(task_id), timeout), codec.PLAIN
        )

    async def list(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
        **filters: Unpack[Filters],
    ) -> Page:
        """Return a page of up to `limit` tasks that match every filter given, newest first.

        `Filters` has the other filters: a tag, a run, a period, an error's text and a short id. To get the
        next page, pass the page's `cursor` with the same filters.
        """
        return await self._in_thread(self._client.list, status, queue, name, key, limit, cursor, **filters)

    async def count(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Return how many tasks match every filter given.

        The store keeps counts by status, queue and name. With any other filter, this reads the tasks.
        """
        return await self._in_thread(self._client.count, status, queue, name, key, **filters)

    async def logs(self, task_id: TaskLike) -> builtins.list[LogEntry]:
        """Return the task's history, oldest first: each claim and ending, among the lines written by `log`.

        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.logs, task_id)

    async def steps(self, task_id: TaskLike, after: str | None = None, limit: int = 100) -> StepPage:
        """Return a page of up to `limit` of the task's stored steps and waits, in the order that they ended.

        `after` is the `cursor` of a page or of a step, or a step's name. Raises `TaskNotFound` if the task is
        not kept.
        """
        return await self._in_thread(self._client.steps, task_id, after, limit)

    async def explain(self, task_id: TaskLike) -> Explanation:
        """Return what the task is doing, or why it is not running.

        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.explain, task_id)

    async def inspect(self, task_id: TaskLike) -> Inspection:
        """Return the task with its attempts, history, steps, relatives and limits.

        All of it is read at one instant, except for history or steps beyond the first 2 MB or 1,000 steps.
        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.inspect, task_id)
