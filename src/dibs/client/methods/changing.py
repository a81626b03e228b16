"""The clients' methods that change stored tasks, one at a time or by a search."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Unpack

from msgspec.structs import replace

from dibs.client import bulk_changes, changes, claims, editing, history, tree, views
from dibs.client.claims import known_id
from dibs.client.fork import fork
from dibs.client.methods.base import AsyncMethods, Methods, as_request
from dibs.client.search import Filters, selection
from dibs.client.writer import alone
from dibs.core import validation
from dibs.core.model import Task
from dibs.core.options import TaskLike
from dibs.core.records import Action, Status
from dibs.core.validation import Duration
from dibs.core.writes import Write


class Changing(Methods):
    def log(self, /, task_id: TaskLike, message: str, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields. This needs no claim.

        Raises `TaskNotFound` if the task is not kept.
        """
        wanted = known_id(task_id)
        batch = alone(Write(wanted, None, lines=[history.encode_line(message, level, data)]))
        claims.require(self._session.call(lambda store: store.write(batch))[1][0].verdict, wanted)

    def cancel(
        self,
        task_id: TaskLike,
        reason: str | None = None,
        *,
        descendants: bool = False,
        request_id: str | None = None,
    ) -> Task:
        """Cancel an unfinished task at once, and return it. If it is running, its handler is told to stop.

        With `descendants`, it also cancels every unfinished task that this one has spawned, at any depth, and
        the task itself may have ended. Calls with the same `request_id` take effect once. Raises
        `InvalidState` if it has ended in another way, and `TaskNotFound` if it is not kept.
        """
        error = changes.cancellation(reason)
        wanted, request = known_id(task_id), as_request(request_id)
        if descendants:
            return views.task(tree.cancel_with_descendants(self._session, wanted, error, request))
        return views.task(changes.change_one(self._session, Action.CANCEL, wanted, error, request))

    def replay(self, task_id: TaskLike, fresh: bool = False, *, request_id: str | None = None) -> Task:
        """Queue a final task again with its attempts reset, revive the tasks that its failure stopped, and
        return it.

        Its steps and signals are kept, unless `fresh` is true or it had completed. Calls with the same
        `request_id` take effect once. Raises `InvalidState`, with the reason, if it is not final or cannot
        run again yet, and `TaskNotFound` if it is not kept.
        """
        action = Action.REPLAY_FRESH if fresh else Action.REPLAY
        return views.task(
            changes.change_one(self._session, action, known_id(task_id), None, as_request(request_id))
        )

    def edit(
        self,
        task_id: TaskLike,
        *,
        payload: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        queue: str | None = None,
        request_id: str | None = None,
    ) -> Task:
        """Change what is given of a task that is neither running nor completed, and return the task.

        It keeps its id, status, keys, tags, parents and steps, so a dead letter still needs a `replay`.
        `payload` replaces the whole payload; an app's client checks it against the handler. `delay=0` makes
        the task due now. Calls with the same `request_id` take effect once. Raises `InvalidState` if the
        status forbids the change, `TooLarge` if the payload is over `max_payload`, and `TaskNotFound` if the
        task is not kept.
        """
        wanted = editing.checked(known_id(task_id), run_at, delay, priority, queue, as_request(request_id))
        return views.task(editing.edit(self._session, wanted, payload))

    def fork(
        self,
        task_id: TaskLike,
        from_step: str | None = None,
        payload: Mapping[str, Any] | None = None,
        steps: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
    ) -> Task:
        """Make a new task that has this one's steps from before `from_step`, by default all, and return it.

        `payload` replaces the whole payload, and `steps` the values of the steps that it names. The fork has
        new idempotency keys and a run of its own, and the original is untouched. Calls with the same
        `request_id` make one fork. Raises `InvalidTask` for a name that is not among the steps,
        `InvalidState` if the task's parents would not let it run, and `TaskNotFound` if it is not kept.
        """
        start = None if from_step is None else validation.text("from_step", from_step)
        return views.task(
            fork(self._session, known_id(task_id), start, payload, steps, as_request(request_id))
        )

    def cancel_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        reason: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Cancel the unfinished tasks that match every filter given, and return how many.

        With no filter, that is all of them. Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is a final one.
        """
        wanted = selection(status, queue, name, key, filters)
        return bulk_changes.change_all(self._session, "cancel", wanted, as_request(request_id), reason=reason)

    def replay_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        fresh: bool = False,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Replay the matching tasks that `replay` would accept, and return how many.

        `status` defaults to "dead_letter". Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is not a final one.
        """
        wanted = selection(status, queue, name, key, filters)
        return bulk_changes.change_all(self._session, "replay", wanted, as_request(request_id), fresh=fresh)

    def purge(
        self,
        status: Status | str | None = None,
        older_than: Duration | None = None,
        *,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete the matching final tasks that ended at least `older_than` ago, and return how many.

        A task that a dependent may still need is kept. Calls with the same filters and `request_id` take
        effect once. Raises `InvalidTask` if `status` is not a final one.
        """
        wanted = replace(selection(status, queue, name, key, filters), older_than=older_than)
        return bulk_changes.change_all(self._session, "purge", wanted, as_request(request_id))

    def delete(self, task_id: TaskLike, *, request_id: str | None = None) -> None:
        """Delete one final task, with its history and steps. If it blocks an order key, the next task starts.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if it has not ended or a
        dependent may still need it, and `TaskNotFound` if it is not kept.
        """
        changes.delete(self._session, known_id(task_id), as_request(request_id))


class AsyncChanging(AsyncMethods):
    _client: Changing

    async def log(self, /, task_id: TaskLike, message: str, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields. This needs no claim.

        Raises `TaskNotFound` if the task is not kept.
        """
        await self._in_thread(self._client.log, task_id, message, level, **data)

    async def cancel(
        self,
        task_id: TaskLike,
        reason: str | None = None,
        *,
        descendants: bool = False,
        request_id: str | None = None,
    ) -> Task:
        """Cancel an unfinished task at once, and return it. If it is running, its handler is told to stop.

        With `descendants`, it also cancels every unfinished task that this one has spawned, at any depth, and
        the task itself may have ended. Calls with the same `request_id` take effect once. Raises
        `InvalidState` if it has ended in another way, and `TaskNotFound` if it is not kept.
        """
        return await self._in_thread(
            self._client.cancel, task_id, reason, descendants=descendants, request_id=request_id
        )

    async def replay(self, task_id: TaskLike, fresh: bool = False, *, request_id: str | None = None) -> Task:
        """Queue a final task again with its attempts reset, revive the tasks that its failure stopped, and
        return it.

        Its steps and signals are kept, unless `fresh` is true or it had completed. Calls with the same
        `request_id` take effect once. Raises `InvalidState`, with the reason, if it is not final or cannot
        run again yet, and `TaskNotFound` if it is not kept.
        """
        return await self._in_thread(self._client.replay, task_id, fresh, request_id=request_id)

    async def edit(
        self,
        task_id: TaskLike,
        *,
        payload: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        queue: str | None = None,
        request_id: str | None = None,
    ) -> Task:
        """Change what is given of a task that is neither running nor completed, and return the task.

        It keeps its id, status, keys, tags, parents and steps, so a dead letter still needs a `replay`.
        `payload` replaces the whole payload; an app's client checks it against the handler. `delay=0` makes
        the task due now. Calls with the same `request_id` take effect once. Raises `InvalidState` if the
        status forbids the change, `TooLarge` if the payload is over `max_payload`, and `TaskNotFound` if the
        task is not kept.
        """
        return await self._in_thread(
            self._client.edit,
            task_id,
            payload=payload,
            run_at=run_at,
            delay=delay,
            priority=priority,
            queue=queue,
            request_id=request_id,
        )

    async def fork(
        self,
        task_id: TaskLike,
        from_step: str | None = None,
        payload: Mapping[str, Any] | None = None,
        steps: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
    ) -> Task:
        """Make a new task that has this one's steps from before `from_step`, by default all, and return it.

        `payload` replaces the whole payload, and `steps` the values of the steps that it names. The fork has
        new idempotency keys and a run of its own, and the original is untouched. Calls with the same
        `request_id` make one fork. Raises `InvalidTask` for a name that is not among the steps,
        `InvalidState` if the task's parents would not let it run, and `TaskNotFound` if it is not kept.
        """
        return await self._in_thread(
            self._client.fork, task_id, from_step, payload, steps, request_id=request_id
        )

    async def cancel_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        reason: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Cancel the unfinished tasks that match every filter given, and return how many.

        With no filter, that is all of them. Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is a final one.
        """
        return await self._in_thread(
            self._client.cancel_many,
            status,
            queue,
            name,
            key,
            reason=reason,
            request_id=request_id,
            **filters,
        )

    async def replay_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        fresh: bool = False,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Replay the matching tasks that `replay` would accept, and return how many.

        `status` defaults to "dead_letter". Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is not a final one.
        """
        return await self._in_thread(
            self._client.replay_many, status, queue, name, key, fresh=fresh, request_id=request_id, **filters
        )

    async def purge(
        self,
        status: Status | str | None = None,
        older_than: Duration | None = None,
        *,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete the matching final tasks that ended at least `older_than` ago, and return how many.

        A task that a dependent may still need is kept. Calls with the same filters and `request_id` take
        effect once. Raises `InvalidTask` if `status` is not a final one.
        """
        return await self._in_thread(
            self._client.purge,
            status,
            older_than,
            queue=queue,
            name=name,
            key=key,
            request_id=request_id,
            **filters,
        )

    async def delete(self, task_id: TaskLike, *, request_id: str | None = None) -> None:
        """Delete one final task, with its history and steps. If it blocks an order key, the next task starts.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if it has not ended or a
        dependent may still need it, and `TaskNotFound` if it is not kept.
        """
        await self._in_thread(self._client.delete, task_id, request_id=request_id)
