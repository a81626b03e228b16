"""The HTTP API's operations on schedules. A name may hold any character, so it is never part of a path."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from dibs import ScheduleInfo, Task
from dibs.web.api import api_operation, handler_of, options_of
from dibs.web.messages import Batch, Name, Span, Strict, TaskFields, Write
from dibs.web.service import Service

Upcoming = Annotated[int, Meta(ge=1, le=100, description="How many of the next ticks to give.")]


class SchedulePage(Strict):
    limit: Batch = 100
    after: Name | None = None
    upcoming: Upcoming = 3


class ScheduleQuery(Strict):
    name: Name
    upcoming: Upcoming = 3


class PutSchedule(TaskFields):
    """Give cron, which is read in the zone tz, or every. task names the handler that is to run each tick."""

    name: Name
    task: Name
    cron: Name | None = None
    every: Span | None = None
    tz: Name = "UTC"
    catch_up: Annotated[int, Meta(ge=0, le=1_000)] = 1
    skip_if_running: bool = False
    replace: bool = True


class ScheduleName(Write):
    name: Name


class DeletedSchedule(Struct):
    name: str


@api_operation("GET", "/schedules")
def list_schedules(service: Service, given: SchedulePage) -> list[ScheduleInfo]:
    """List the stored and declared schedules, by name. For the next page, pass the last name as after."""
    return service.client.schedules(given.upcoming, limit=given.limit, after=given.after)


@api_operation("GET", "/schedules/get")
def get_schedule(service: Service, given: ScheduleQuery) -> ScheduleInfo:
    """Read one schedule."""
    return service.client.get_schedule(given.name, given.upcoming)


@api_operation("POST", "/schedules")
def put_schedule(service: Service, given: PutSchedule) -> ScheduleInfo:
    """Store a schedule that any worker fires, in place of any that has its name."""
    return service.client.put_schedule(
        given.name,
        handler_of(service, "task", given.task) or given.task,
        given.cron,
        every=given.every,
        tz=given.tz,
        payload=given.payload,
        catch_up=given.catch_up,
        skip_if_running=given.skip_if_running,
        replace=given.replace,
        request_id=given.request_id,
        **options_of(given),
    )


@api_operation("POST", "/schedules/delete")
def delete_schedule(service: Service, given: ScheduleName) -> DeletedSchedule:
    """Delete a stored schedule. The tasks that it has enqueued are left alone."""
    service.client.delete_schedule(given.name, request_id=given.request_id)
    return DeletedSchedule(given.name)


@api_operation("POST", "/schedules/pause")
def pause_schedule(service: Service, given: ScheduleName) -> ScheduleInfo:
    """Stop a schedule from ticking until it is resumed."""
    return service.client.pause_schedule(given.name, request_id=given.request_id)


@api_operation("POST", "/schedules/resume")
def resume_schedule(service: Service, given: ScheduleName) -> ScheduleInfo:
    """Let a paused schedule go on from its next tick."""
    return service.client.resume_schedule(given.name, request_id=given.request_id)


@api_operation("POST", "/schedules/trigger")
def trigger_schedule(service: Service, given: ScheduleName) -> Task:
    """Enqueue a schedule's task now. Its ticks stay as they are."""
    return service.client.trigger_schedule(given.name, request_id=given.request_id)
