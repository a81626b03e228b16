"""The clients' methods that send signals, and use channels and streams."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from dibs.client import changes, channels, streams
from dibs.client.claims import known_id
from dibs.client.methods.base import AsyncMethods, Methods
from dibs.core import validation
from dibs.core.events import Chunk, Message
from dibs.core.options import TaskLike
from dibs.core.validation import Duration


class Messaging(Methods):
    def signal(self, task_id: TaskLike, name: str, value: Any = None) -> None:
        """Send the value that the task's `ctx.receive(name)` returns. One that comes early is kept.

        `value` is a JSON value, a dataclass or a model. Raises `InvalidState` if the signal already has
        another value, if the wait has timed out, or if the task has ended.
        Raises `TaskNotFound` if the task is not kept.
        """
        task, name = known_id(task_id), validation.text("name", name)
        changes.signal(self._session, task, name, changes.signal_value(self._session, name, value))

    def publish(
        self,
        channel: str,
        value: Any = None,
        keep: Duration | None = None,
        connection: Any = None,
        *,
        request_id: str | None = None,
    ) -> None:
        """Add a message to a channel, and wake the tasks that wait for one. It is kept for `keep` (7 days).

        `value` is a JSON value, a dataclass or a model. In a step, the message is stored with the step, once.
        With `connection`, it is stored in your own SQL transaction, which Redis refuses with `Unsupported`.
        Calls with the same channel and `request_id` within five minutes take effect once. Raises `TooLarge`
        if the value is over `max_result`.
        """
        message = channels.prepare(self._session, channel, value, keep, request_id)
        channels.publish(self._session, message, connection)

    def read(
        self, channel: str, after: str | None = None, limit: int = 100, wait: Duration = 0
    ) -> list[Message]:
        """Return up to `limit` of a channel's messages, from the oldest kept or after the cursor `after`.

        If there is none, it waits up to `wait` for one, and then returns an empty list. Reading removes
        nothing. Raises `MessagesExpired` if messages that came after `after` have expired.
        """
        return channels.read(self._session, channels.prepare_read(channel, after, limit, wait))

    def stream(self, task_id: TaskLike, after: str | None = None) -> Iterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return streams.follow(streams.StreamReader(self._session, task_id, after))


class AsyncMessaging(AsyncMethods):
    _client: Messaging

    async def signal(self, task_id: TaskLike, name: str, value: Any = None) -> None:
        """Send the value that the task's `ctx.receive(name)` returns. One that comes early is kept.

        `value` is a JSON value, a dataclass or a model. Raises `InvalidState` if the signal already has
        another value, if the wait has timed out, or if the task has ended.
        Raises `TaskNotFound` if the task is not kept.
        """
        await self._in_thread(self._client.signal, task_id, name, value)

    async def publish(
        self,
        channel: str,
        value: Any = None,
        keep: Duration | None = None,
        connection: Any = None,
        *,
        request_id: str | None = None,
    ) -> None:
        """Add a message to a channel, and wake the tasks that wait for one. It is kept for `keep` (7 days).

        `value` is a JSON value, a dataclass or a model. In a step, the message is stored with the step, once.
        With `connection`, it is stored in your own SQL transaction, which Redis refuses with `Unsupported`.
        Calls with the same channel and `request_id` within five minutes take effect once. Raises `TooLarge`
        if the value is over `max_result`.
        """
        session = self._client._session
        await channels.apublish(
            session, channels.prepare(session, channel, value, keep, request_id), connection
        )

    async def read(
        self, channel: str, after: str | None = None, limit: int = 100, wait: Duration = 0
    ) -> list[Message]:
        """Return up to `limit` of a channel's messages, from the oldest kept or after the cursor `after`.

        If there is none, it waits up to `wait` for one, and then returns an empty list. Reading removes
        nothing. Raises `MessagesExpired` if messages that came after `after` have expired.
        """
        return await channels.aread(self._client._session, channels.prepare_read(channel, after, limit, wait))

    def stream(self, task_id: TaskLike, after: str | None = None) -> AsyncIterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return streams.afollow(streams.StreamReader(self._client._session, task_id, after))
