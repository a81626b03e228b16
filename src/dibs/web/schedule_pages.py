"""The pages and forms of schedules. A name may hold any character, so it is never part of a path."""

from __future__ import annotations

import contextlib
import secrets
from itertools import takewhile

from starlette.requests import Request
from starlette.responses import Response

from dibs import Client, Options, ScheduleInfo, ScheduleNotFound
from dibs.web.api import handler_of
from dibs.web.forms import FormValues, Outcome, Redirect, form_route, json_object, number, request_id
from dibs.web.pages import PAGE, page_route, show
from dibs.web.service import Service, service_of

_UPCOMING = 5
_TYPED = ("name", "task", "cron", "tz", "every", "payload", "queue", "catch_up")


def _starting_with(client: Client, start: str, after: str | None) -> list[ScheduleInfo]:
    """Return a page and one more. They come by name, so those that start alike are next to each other."""
    found = client.schedules(1, limit=PAGE + 1, after=after or start or None)
    if start and not after:
        with contextlib.suppress(ScheduleNotFound):
            found.insert(0, client.get_schedule(start, 1))
    return list(takewhile(lambda schedule: schedule.name.startswith(start), found))


def _schedules(request: Request) -> Response:
    client, query = service_of(request).client, request.query_params
    start, after = query.get("start", ""), query.get("after") or None
    found = _starting_with(client, start, after)
    last = found[PAGE - 1].name if found[PAGE:] else None
    return show(
        request, "schedules.html", client.stats(), schedules=found[:PAGE], start=start, after=after, last=last
    )


def _schedule(request: Request) -> Response:
    client = service_of(request).client
    schedule = client.get_schedule(request.query_params.get("name", ""), _UPCOMING)
    return show(request, "schedule.html", client.stats(), schedule=schedule, workers=client.workers())


def _new_schedule(request: Request) -> Response:
    service = service_of(request)
    stats = service.client.stats()
    if service.app:
        names = set(service.app.handlers)
    else:
        names = {name for worker in service.client.workers() for name in worker.names}
        names |= {lane.name for lane in stats.lanes}
    return show(request, "new_schedule.html", stats, names=sorted(names), request_id=secrets.token_hex(8))


def _create(service: Service, given: FormValues) -> Outcome:
    task, catch_up = given.get("task", ""), number(given, "catch_up")
    options: Options = {"queue": given["queue"]} if given["queue"] else {}
    schedule = service.client.put_schedule(
        given["name"] or "",
        handler_of(service, "task", task) or task,
        given.get("cron", "").strip() or None,
        every=number(given, "every"),
        tz=given.get("tz", "").strip() or "UTC",
        payload=json_object(given, "payload") if given.get("payload", "").strip() else None,
        catch_up=1 if catch_up is None else catch_up,
        skip_if_running="skip_if_running" in given,
        # The form has only some of a task's options, so replacing a schedule could lose the others.
        replace=False,
        request_id=request_id(given, *(given.get(field) for field in (*_TYPED, "skip_if_running"))),
        **options,
    )
    return Redirect("/schedules/one", {"name": schedule.name, "done": "create_schedule"})


def _pause(service: Service, given: FormValues) -> Outcome:
    service.client.pause_schedule(given["name"] or "")
    return 1


def _resume(service: Service, given: FormValues) -> Outcome:
    service.client.resume_schedule(given["name"] or "")
    return 1


def _trigger(service: Service, given: FormValues) -> Outcome:
    task = service.client.trigger_schedule(given["name"] or "")
    return Redirect(f"/tasks/{task.id}", {"done": "trigger_schedule"})


def _delete(service: Service, given: FormValues) -> Outcome:
    service.client.delete_schedule(given["name"] or "")
    return Redirect("/schedules", {"done": "delete_schedule"})


ROUTES = [
    page_route("/schedules", _schedules),
    page_route("/schedules/one", _schedule),
    page_route("/schedules/new", _new_schedule),
    form_route("/schedules/create", "create_schedule", _create, *_TYPED),
    form_route("/schedules/pause", "pause_schedule", _pause),
    form_route("/schedules/resume", "resume_schedule", _resume),
    form_route("/schedules/trigger", "trigger_schedule", _trigger),
    form_route("/schedules/delete", "delete_schedule", _delete),
]
