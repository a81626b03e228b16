"""The pages that find tasks, and those of a change to all that were found.

A request looks at a bounded number of tasks. A longer search ends with a link to its next part, which
live.js follows by itself.
"""

from __future__ import annotations

import re
from datetime import timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dibs import InvalidTask, Status
from dibs.client import admin
from dibs.web import bulk, error_groups, filters
from dibs.web.filters import EXAMINED
from dibs.web.pages import PAGE, page_route, show, tally
from dibs.web.rendering import address, return_path
from dibs.web.service import prefix, service_of

_GROUPS = 100
_SHORT_ID = re.compile(r"[\N{HORIZONTAL ELLIPSIS}.]*([0-9a-f]{4,31})", re.IGNORECASE)
_RECENT = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
_ACTS_ON = {
    "cancel": [status for status in Status if not status.final],
    "replay": [Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED, Status.COMPLETED],
    "signal": [Status.WAITING],
}


def _tasks(request: Request) -> Response:
    service, query = service_of(request), request.query_params
    client, stats, wanted, cursor = (
        service.client,
        service.client.stats(),
        filters.read(query),
        query.get("cursor"),
    )
    # One box finds a task by its id, its name, its key or its short id.
    if sought := query.get("q", "").strip():
        if (task := client.get_many([sought])[0]) is not None:
            return RedirectResponse(f"{prefix(request)}/tasks/{task.id}", 303)
        is_name = any(lane.name == sought for lane in stats.lanes)
        if not is_name and (short := _SHORT_ID.fullmatch(sought)) and not client.count(key=sought):
            return RedirectResponse(f"{prefix(request)}/short-ids/{short[1].lower()}", 303)
        wanted["name" if is_name else "key"] = sought
    found = admin.scan(client, filters.selection(wanted), limit=PAGE, examine=EXAMINED, cursor=cursor)
    from_start = not cursor or "looked" in query
    return show(
        request,
        "tasks.html",
        stats,
        tasks=found.tasks,
        wanted=wanted,
        counts=filters.maintained_counts(stats, wanted),
        cursor=cursor,
        older=found.cursor,
        examined=EXAMINED if found.cursor and found.examined == EXAMINED else None,
        looked=tally(request, "looked") + found.examined if from_start else None,
        recent={name: (stats.at - length).strftime("%Y-%m-%dT%H:%M:%S") for name, length in _RECENT.items()},
    )


def _short_id(request: Request) -> Response:
    service, query, short_id = service_of(request), request.query_params, request.path_params["id"]
    part = admin.find_short_id(service.client, short_id, query.get("cursor"))
    ids = list(dict.fromkeys([*query.get("found", "").split(), *(task.id for task in part)]))
    tasks = [task for task in service.client.get_many(ids[:PAGE]) if task and task.id.endswith(short_id)]
    # Until every id has been looked at, a match may not be the only one.
    if len(tasks) == 1 and not (part.cursor or query.get("cursor")):
        return RedirectResponse(f"{prefix(request)}/tasks/{tasks[0].id}", 303)
    return show(
        request,
        "short_id.html",
        service.client.stats(),
        short_id=short_id,
        tasks=tasks,
        too_many=len(ids) > PAGE,
        cursor=part.cursor,
    )


def _dead_letters(request: Request) -> Response:
    service, cursor = service_of(request), request.query_params.get("cursor")
    as_of = admin.as_of_now(service.client)
    wanted = admin.Selection(Status.DEAD_LETTER, as_of=as_of)
    found = admin.scan(service.client, wanted, limit=EXAMINED, examine=EXAMINED, cursor=cursor, slim=True)
    if cursor and not found.tasks:
        # This page has been emptied, but newer dead letters may remain.
        first = address("/dead-letters", {**request.query_params, "cursor": None})
        return RedirectResponse(prefix(request) + first, 303)
    groups = error_groups.by_error(found.tasks)
    return show(
        request,
        "dead.html",
        service.client.stats(),
        found=found,
        groups=groups[:_GROUPS],
        more_groups=len(groups[_GROUPS:]),
        cursor=cursor,
        as_of=as_of,
    )


def _confirm(request: Request) -> Response:
    service, action = service_of(request), request.path_params["action"]
    query = request.query_params
    wanted = filters.read(query)
    if action not in _ACTS_ON:
        raise HTTPException(404)
    allowed = _ACTS_ON[action]
    if action != "cancel":
        if wanted["due"]:
            raise InvalidTask(f"due: to {action} tasks, choose them by status")
        wanted["status"] = wanted["status"] or allowed[0]
    if wanted["status"] not in (None, *allowed):
        raise InvalidTask(f"status: to {action} tasks, choose from {', '.join(allowed)}")
    statuses = [wanted["status"]] if wanted["status"] else allowed
    # A long count takes many requests. Each has the first one's `as_of`, and the total so far.
    as_of, stats = query.get("as_of") or admin.as_of_now(service.client), service.client.stats()
    count = filters.count(service.client, stats, wanted, statuses, as_of, query.get("cursor"))
    return show(
        request,
        "confirm.html",
        stats,
        action=action,
        wanted=wanted,
        count=count._replace(tasks=count.tasks + tally(request, "counted")),
        as_of=as_of,
        pattern=error_groups.pattern,
    )


def _change(request: Request) -> Response:
    service = service_of(request)
    change = bulk.find(service.client, request.query_params.get("id", "")[:64])
    return show(request, "change.html", service.client.stats(), change=change, back=return_path(request))


ROUTES = [
    page_route("/tasks", _tasks),
    page_route("/short-ids/{id}", _short_id),
    page_route("/dead-letters", _dead_letters),
    page_route("/confirm/{action}", _confirm),
    page_route("/changes", _change),
]
