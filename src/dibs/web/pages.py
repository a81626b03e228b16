"""The dashboard's pages. Each reads maintained counts and a bounded number of tasks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from dibs import InvalidTask, LaneFigures, Stats, Status
from dibs.client import admin
from dibs.web import bulk, error_groups, filters, formats, layout
from dibs.web.filters import EXAMINED
from dibs.web.rendering import ASSETS, address, page, return_path
from dibs.web.service import prefix, service_of
from dibs.web.throughput import BARS, STEP

_PAGE = 50
_QUEUES, _NAMES = 500, 100  # on one page of the overview
_GROUPS = 100
_PREVIEW_ROWS = 5  # rows of each list on the overview
# A notice comes in the address, so it is chosen from these and never carries a visitor's words.
_NOTICES = {
    "replay": "Replayed {tasks}.",
    "cancel": "Cancelled {tasks}.",
    "signal": "Sent the signal to {tasks}.",
    "pause": "Paused. Tasks that are running will finish.",
    "resume": "That pause is lifted.",
    "stop": "Stopped the run. Its unfinished tasks are cancelled.",
    "delete": "Deleted the task.",
    "fork": "This is the fork. The original is untouched.",
    "set_limit": "The limit is set, and stays so until it is cleared.",
    "clear_limit": "The limit is as the code declares it again.",
    "set_share": "The share is set.",
}
_ACTS_ON = {
    "cancel": [status for status in Status if not status.final],
    "replay": [Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED, Status.COMPLETED],
    "signal": [Status.WAITING],
}


def show(request: Request, template: str, stats: Stats, /, **values: Any) -> Response:
    given = request.query_params.get("count", "")
    count = int(given) if re.fullmatch("[0-9]{1,12}", given) else 1
    notice = _NOTICES.get(request.query_params.get("done", ""), "").format(
        tasks=formats.counted(count, "task")
    )
    client = service_of(request).client
    place = {"namespace": client.namespace, "store": re.split("[:+]", client.url)[0]}
    return page(request, template, stats=stats, now=stats.at, notice=notice, changed=count, **place, **values)


def _overview(request: Request) -> Response:
    service, after = service_of(request), request.query_params.get("after", "")
    stats, workers = service.stats(), service.client.workers()
    following = sorted(queue for queue in stats.queues if queue > after)
    lanes: dict[str, list[LaneFigures]] = {queue: [] for queue in following[:_QUEUES]}
    for lane in stats.lanes:
        if lane.queue in lanes:
            lanes[lane.queue].append(lane)
    # Every queue has a row. A queue's only name is on that row, and the other names compete for the rest.
    rivals = [lane for some in lanes.values() if some[1:] for lane in some]
    busiest = sorted(rivals, key=lambda lane: (-lane.ready, -sum(lane.counts.values())))[:_NAMES]
    listed: dict[str, list[LaneFigures]] = {}
    for lane in sorted(busiest, key=lambda lane: lane.name):
        listed.setdefault(lane.queue, []).append(lane)
    return show(
        request,
        "overview.html",
        stats,
        lanes=lanes,
        listed=listed,
        after=after,
        last=following[_QUEUES - 1] if following[_QUEUES:] else None,
        throughput=service.throughput,
        axis_maximum=layout.axis_maximum,
        window=STEP * BARS,
        workers=workers,
        limits=service.client.limits(_PREVIEW_ROWS),
        schedules=service.client.schedules(1),
        preview_rows=_PREVIEW_ROWS,
    )


def _tasks(request: Request) -> Response:
    service, wanted = service_of(request), filters.read(request.query_params)
    client, stats = service.client, service.stats()
    # One box finds a task by its id, its name or its key.
    if sought := request.query_params.get("q", "").strip():
        if (task := client.get_many([sought])[0]) is not None:
            return RedirectResponse(f"{prefix(request)}/tasks/{task.id}", 303)
        wanted["name" if any(lane.name == sought for lane in stats.lanes) else "key"] = sought
    cursor = request.query_params.get("cursor")
    if wanted["due"] or wanted["root"] or wanted["error"]:
        scan = admin.scan(client, filters.selection(wanted), limit=_PAGE, examine=EXAMINED, cursor=cursor)
        tasks, older, cut_short = scan.tasks, scan.cursor, bool(scan.cursor) and scan.examined == EXAMINED
    else:
        indexed = {name: wanted[name] for name in ("status", "queue", "name", "key")}
        found = client.list(**indexed, limit=_PAGE, cursor=cursor)
        tasks, older, cut_short = found.items, found.cursor, False
    return show(
        request,
        "tasks.html",
        stats,
        tasks=tasks,
        wanted=wanted,
        counts=filters.maintained_counts(stats, wanted),
        cursor=cursor,
        older=older,
        examined=EXAMINED if cut_short else None,
    )


def _dead_letters(request: Request) -> Response:
    service, cursor = service_of(request), request.query_params.get("cursor")
    as_of = admin.checkpoint(service.client)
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
        service.stats(),
        found=found,
        groups=groups[:_GROUPS],
        more_groups=len(groups[_GROUPS:]),
        cursor=cursor,
        as_of=as_of,
    )


def _workers(request: Request) -> Response:
    service = service_of(request)
    return show(request, "workers.html", service.stats(), workers=service.client.workers())


def _limits(request: Request) -> Response:
    service, query = service_of(request), request.query_params
    after, shares_after = query.get("after") or None, query.get("shares_after") or None
    limits, shares = service.client.limits(_PAGE + 1, after), service.client.shares(_PAGE + 1, shares_after)
    return show(
        request,
        "limits.html",
        service.stats(),
        limits=limits[:_PAGE],
        after=after,
        last=limits[_PAGE - 1].key if limits[_PAGE:] else None,
        shares=shares[:_PAGE],
        shares_after=shares_after,
        last_share=shares[_PAGE - 1].key if shares[_PAGE:] else None,
    )


def _edit_limit(request: Request) -> Response:
    service, key = service_of(request), request.query_params.get("key") or None
    limit = admin.limit_info(service.client, key) if key else None
    return show(request, "edit_limit.html", service.stats(), key=key, limit=limit)


def _schedules(request: Request) -> Response:
    service = service_of(request)
    return show(request, "schedules.html", service.stats(), schedules=service.client.schedules())


def _confirm(request: Request) -> Response:
    service, action = service_of(request), request.path_params["action"]
    wanted = filters.read(request.query_params)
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
    as_of, stats = admin.checkpoint(service.client), service.stats()
    return show(
        request,
        "confirm.html",
        stats,
        action=action,
        wanted=wanted,
        count=filters.count(service.client, stats, wanted, statuses, as_of),
        examined=EXAMINED,
        as_of=as_of,
        pattern=error_groups.pattern,
    )


def _change(request: Request) -> Response:
    service = service_of(request)
    change = bulk.find(service.client, request.query_params.get("id", "")[:64])
    return show(request, "change.html", service.stats(), change=change, back=return_path(request))


async def _asset(request: Request) -> Response:
    if request.path_params["name"] not in ASSETS:
        raise HTTPException(404)
    text, kind = ASSETS[request.path_params["name"]]
    # Pages put a digest of the files in their addresses.
    return Response(text, headers={"Cache-Control": "private, max-age=86400"}, media_type=kind)


def page_route(path: str, draw: Callable[[Request], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        return await service_of(request).read(draw, request)

    return Route(path, endpoint, name=draw.__name__)


ROUTES = [
    page_route("/", _overview),
    page_route("/tasks", _tasks),
    page_route("/dead-letters", _dead_letters),
    page_route("/workers", _workers),
    page_route("/limits", _limits),
    page_route("/limits/edit", _edit_limit),
    page_route("/changes", _change),
    page_route("/schedules", _schedules),
    page_route("/confirm/{action}", _confirm),
    Route("/static/{name}", _asset),
]
