"""The clients' methods that manage schedules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from dibs.client import schedules
from dibs.client.methods.base import AsyncMethods, Methods
from dibs.core.model import ScheduleInfo, Task
from dibs.core.options import HasNewTask, Options
from dibs.core.schedules import checked_times
from dibs.core.validation import Duration


class Scheduling(Methods):
    def schedules(
        self, upcoming: int = 3, *, limit: int | None = None, after: str | None = None
    ) -> list[ScheduleInfo]:
        """Return the stored schedules and those that live workers declare, with their next `upcoming` ticks.

        They are sorted by name. For a page of them, give `limit`, and as `after` the last name that you have.
        """
        return schedules.page(self._session, upcoming, limit, after)

    def get_schedule(self, name: str, upcoming: int = 3) -> ScheduleInfo:
        """Return one schedule with its next `upcoming` ticks. Raises `ScheduleNotFound` if there is none."""
        return schedules.get(self._session, name, upcoming)

    def put_schedule(
        self,
        name: str,
        task: str | HasNewTask,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: str = "UTC",
        payload: Mapping[str, Any] | None = None,
        catch_up: int = 1,
        skip_if_running: bool = False,
        replace: bool = True,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> ScheduleInfo:
        """Store a schedule that any worker fires until it is deleted, and return it.

        `task` is a handler's name, or a handler, which checks `payload` and gives its options. The other
        arguments are those of `App.schedule`, and the `Options` of each task. It replaces a stored schedule
        of this name, keeping its pause, and outranks one in the code. With the same times, no tick is lost
        or repeated. Without `replace`, it raises `InvalidState` if another schedule has the name. Calls with
        the same `request_id` take effect once.
        """
        times = checked_times(cron, every, tz)
        new = schedules.define(self._session, task, times, payload, catch_up, skip_if_running, options)
        return schedules.put(self._session, name, new, replace, request_id)

    def delete_schedule(self, name: str, *, request_id: str | None = None) -> None:
        """Delete a stored schedule. The tasks that it has already enqueued are left alone.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if the schedule is only
        declared in code, and `ScheduleNotFound` if there is none.
        """
        schedules.delete(self._session, name, request_id)

    def pause_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Stop a stored or declared schedule from ticking until `resume_schedule`, and return it.

        The pause outlasts deploys and `put_schedule`. Calls with the same `request_id` take effect once.
        Raises `ScheduleNotFound` if there is no such schedule.
        """
        return schedules.set_paused(self._session, name, True, request_id)

    def resume_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Let a paused schedule go on from its next tick, and return it. It does not catch up.

        Calls with the same `request_id` take effect once. Raises `ScheduleNotFound` if there is no such
        schedule.
        """
        return schedules.set_paused(self._session, name, False, request_id)

    def trigger_schedule(self, name: str, *, request_id: str | None = None) -> Task:
        """Enqueue a stored or declared schedule's task now, even if it is paused, and return the task.

        Its ticks stay as they are. Calls with the same `request_id` make one task. Raises `ScheduleNotFound`
        if there is no such schedule.
        """
        return schedules.trigger(self._session, name, request_id)


class AsyncScheduling(AsyncMethods):
    _client: Scheduling

    async def schedules(
        self, upcoming: int = 3, *, limit: int | None = None, after: str | None = None
    ) -> list[ScheduleInfo]:
        """Return the stored schedules and those that live workers declare, with their next `upcoming` ticks.

        They are sorted by name. For a page of them, give `limit`, and as `after` the last name that you have.
        """
        return await self._in_thread(self._client.schedules, upcoming, limit=limit, after=after)

    async def get_schedule(self, name: str, upcoming: int = 3) -> ScheduleInfo:
        """Return one schedule with its next `upcoming` ticks. Raises `ScheduleNotFound` if there is none."""
        return await self._in_thread(self._client.get_schedule, name, upcoming)

    async def put_schedule(
        self,
        name: str,
        task: str | HasNewTask,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: str = "UTC",
        payload: Mapping[str, Any] | None = None,
        catch_up: int = 1,
        skip_if_running: bool = False,
        replace: bool = True,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> ScheduleInfo:
        """Store a schedule that any worker fires until it is deleted, and return it.

        `task` is a handler's name, or a handler, which checks `payload` and gives its options. The other
        arguments are those of `App.schedule`, and the `Options` of each task. It replaces a stored schedule
        of this name, keeping its pause, and outranks one in the code. With the same times, no tick is lost
        or repeated. Without `replace`, it raises `InvalidState` if another schedule has the name. Calls with
        the same `request_id` take effect once.
        """
        return await self._in_thread(
            self._client.put_schedule,
            name,
            task,
            cron,
            every=every,
            tz=tz,
            payload=payload,
            catch_up=catch_up,
            skip_if_running=skip_if_running,
            replace=replace,
            request_id=request_id,
            **options,
        )

    async def delete_schedule(self, name: str, *, request_id: str | None = None) -> None:
        """Delete a stored schedule. The tasks that it has already enqueued are left alone.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if the schedule is only
        declared in code, and `ScheduleNotFound` if there is none.
        """
        await self._in_thread(self._client.delete_schedule, name, request_id=request_id)

    async def pause_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Stop a stored or declared schedule from ticking until `resume_schedule`, and return it.

        The pause outlasts deploys and `put_schedule`. Calls with the same `request_id` take effect once.
        Raises `ScheduleNotFound` if there is no such schedule.
        """
        return await self._in_thread(self._client.pause_schedule, name, request_id=request_id)

    async def resume_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Let a paused schedule go on from its next tick, and return it. It does not catch up.

        Calls with the same `request_id` take effect once. Raises `ScheduleNotFound` if there is no such
        schedule.
        """
        return await self._in_thread(self._client.resume_schedule, name, request_id=request_id)

    async def trigger_schedule(self, name: str, *, request_id: str | None = None) -> Task:
        """Enqueue a stored or declared schedule's task now, even if it is paused, and return the task.

        Its ticks stay as they are. Calls with the same `request_id` make one task. Raises `ScheduleNotFound`
        if there is no such schedule.
        """
        return await self._in_thread(self._client.trigger_schedule, name, request_id=request_id)
