"""The clients' methods that take tasks and record their outcomes."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from dibs.client import claims
from dibs.client.claims import as_token, known_id
from dibs.client.methods.base import AsyncMethods, Methods, as_request
from dibs.core import codec, retry, validation
from dibs.core.exchange import Renewal
from dibs.core.model import Claim, TaskError
from dibs.core.options import TaskLike
from dibs.core.validation import Duration
from dibs.errors import InvalidTask, shown


class Claiming(Methods):
    def claim(
        self,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
    ) -> Claim | None:
        """Take the next task that is due, and return its claim, or None if there is none. It does not wait
        for one.

        No one else gets the task until `lease` has passed. `names` and `queues` narrow the choice, and
        `worker` is the name that the task's history shows.
        """
        found = self.claim_many(1, worker, lease, names, queues)
        return found[0] if found else None

    def claim_many(
        self,
        count: int,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
        *,
        request_id: str | None = None,
    ) -> list[Claim]:
        """Take up to `count` tasks as `claim` does, and return their claims.

        A repeated call with the same `worker` and `request_id` returns the same claims with their tokens, so
        make the id unguessable.
        """
        return claims.claim(
            self._session,
            validation.integer("count", count, 1, 20_000),
            claims.default_worker() if worker is None else validation.text("worker", worker),
            validation.duration("lease", lease, positive=True),
            names,
            queues,
            as_request(request_id),
        )

    def renew(self, task_id: TaskLike, token: str, lease: Duration | None = None) -> datetime:
        """Make the lease end `lease` from now, by default the claim's own length, and return that time.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        length = None if lease is None else validation.duration("lease", lease, positive=True)
        return validation.moment(
            claims.renew(self._session, Renewal(known_id(task_id), as_token(token), length))
        )

    def complete(self, task_id: TaskLike, token: str, result: Any = None) -> None:
        """End a claimed task with `result`, a JSON value. Repeating the call changes nothing.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `TooLarge` if the result is over `max_result`.
        """
        data = codec.PLAIN.encode(result, "result", self._session.max_result)
        claims.settle(self._session, retry.completed(known_id(task_id), as_token(token), data))

    def fail(
        self, task_id: TaskLike, token: str, error: str | BaseException | TaskError, retry: bool = True
    ) -> None:
        """End the attempt with an error. The task is retried if `retry` is true and it has attempts left, and
        otherwise becomes a dead letter.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `InvalidTask` if `error` is of another type.
        """
        if isinstance(error, BaseException):
            error = codec.describe(error)
        elif isinstance(error, str):
            error = TaskError("Error", error)
        elif not isinstance(error, TaskError):
            raise InvalidTask(f"error: expected a string or an exception, got {shown(error)}")
        claims.fail(self._session, known_id(task_id), as_token(token), error, retry)

    def release(self, task_id: TaskLike, token: str, delay: Duration = 0) -> None:
        """Give a claimed task back, with no attempt used. Without a `delay`, it keeps its place in the queue.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        wait = validation.duration("delay", delay) or None
        claims.settle(self._session, retry.released(known_id(task_id), as_token(token), wait))


class AsyncClaiming(AsyncMethods):
    _client: Claiming

    async def claim(
        self,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
    ) -> Claim | None:
        """Take the next task that is due, and return its claim, or None if there is none. It does not wait
        for one.

        No one else gets the task until `lease` has passed. `names` and `queues` narrow the choice, and
        `worker` is the name that the task's history shows.
        """
        return await self._in_thread(self._client.claim, worker, lease, names, queues)

    async def claim_many(
        self,
        count: int,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
        *,
        request_id: str | None = None,
    ) -> list[Claim]:
        """Take up to `count` tasks as `claim` does, and return their claims.

        A repeated call with the same `worker` and `request_id` returns the same claims with their tokens, so
        make the id unguessable.
        """
        return await self._in_thread(
            self._client.claim_many, count, worker, lease, names, queues, request_id=request_id
        )

    async def renew(self, task_id: TaskLike, token: str, lease: Duration | None = None) -> datetime:
        """Make the lease end `lease` from now, by default the claim's own length, and return that time.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        return await self._in_thread(self._client.renew, task_id, token, lease)

    async def complete(self, task_id: TaskLike, token: str, result: Any = None) -> None:
        """End a claimed task with `result`, a JSON value. Repeating the call changes nothing.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `TooLarge` if the result is over `max_result`.
        """
        await self._in_thread(self._client.complete, task_id, token, result)

    async def fail(
        self, task_id: TaskLike, token: str, error: str | BaseException | TaskError, retry: bool = True
    ) -> None:
        """End the attempt with an error. The task is retried if `retry` is true and it has attempts left, and
        otherwise becomes a dead letter.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `InvalidTask` if `error` is of another type.
        """
        await self._in_thread(self._client.fail, task_id, token, error, retry)

    async def release(self, task_id: TaskLike, token: str, delay: Duration = 0) -> None:
        """Give a claimed task back, with no attempt used. Without a `delay`, it keeps its place in the queue.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        await self._in_thread(self._client.release, task_id, token, delay)
