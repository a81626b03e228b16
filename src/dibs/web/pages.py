"""The dashboard's pages. Each reads maintained counts and a bounded number of tasks."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dibs import LaneFigures, Stats
from dibs.client import admin
from dibs.web import formats
from dibs.web.rendering import ASSETS, page
from dibs.web.service import service_of

PAGE = 50
_QUEUES, _NAMES = 500, 100  # on one page of the overview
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
    "edit": "The task is changed.",
    "edit_replay": "The task is changed and replayed.",
    "run_now": "The task is due now.",
    "fork": "This is the fork. The original is untouched.",
    "set_limit": "The limit is set, and stays so until it is cleared.",
    "clear_limit": "The limit is as the code declares it again.",
    "set_share": "The share is set.",
    "create_schedule": "The schedule is stored.",
    "pause_schedule": "The schedule is paused. The tasks that it has enqueued still run.",
    "resume_schedule": "The schedule goes on from its next tick.",
    "trigger_schedule": "This is the task that the schedule has just enqueued.",
    "delete_schedule": "Deleted the schedule.",
}


def tally(request: Request, name: str, default: int = 0) -> int:
    """Return a count that an earlier request has put in the address."""
    given = request.query_params.get(name, "")
    return int(given) if re.fullmatch("[0-9]{1,12}", given) else default


def show(request: Request, template: str, stats: Stats, /, **values: Any) -> Response:
    count = tally(request, "count", 1)
    notice = _NOTICES.get(request.query_params.get("done", ""), "").format(
        tasks=formats.counted(count, "task")
    )
    client = service_of(request).client
    place = {"namespace": client.namespace, "store": re.split("[:+]", client.url)[0]}
    return page(request, template, stats=stats, now=stats.at, notice=notice, changed=count, **place, **values)


def _overview(request: Request) -> Response:
    service, after = service_of(request), request.query_params.get("after", "")
    stats, workers = service.client.stats(), service.client.workers()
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
        history=admin.stats_history(service.client, "hour"),
        workers=workers,
        limits=service.client.limits(_PREVIEW_ROWS),
        schedules=service.client.schedules(1, limit=_PREVIEW_ROWS),
        preview_rows=_PREVIEW_ROWS,
    )


def _workers(request: Request) -> Response:
    service = service_of(request)
    return show(request, "workers.html", service.client.stats(), workers=service.client.workers())


def _backlog(request: Request) -> Response:
    service, query = service_of(request), request.query_params
    cursor, tenants_cursor = query.get("cursor"), query.get("tenants_cursor")
    blocked = admin.scan(service.client, admin.Selection(blocking=True), limit=PAGE, cursor=cursor, slim=True)
    tenants, skipped = service.client.tenants(tenants_cursor), tally(request, "skip")
    if tenants.items[skipped + PAGE :]:
        more_tenants = {"tenants_cursor": tenants_cursor, "skip": skipped + PAGE}
    else:
        more_tenants = {"tenants_cursor": tenants.cursor} if tenants.cursor else {}
    return show(
        request,
        "backlog.html",
        service.client.stats(),
        blocked=blocked,
        cursor=cursor,
        tenants=tenants.items[skipped : skipped + PAGE],
        is_first=not (tenants_cursor or skipped),
        is_partial=bool(tenants_cursor or tenants.cursor),
        more_tenants=more_tenants,
    )


def _limits(request: Request) -> Response:
    service, query = service_of(request), request.query_params
    after, shares_after = query.get("after") or None, query.get("shares_after") or None
    limits, shares = service.client.limits(PAGE + 1, after), service.client.shares(PAGE + 1, shares_after)
    return show(
        request,
        "limits.html",
        service.client.stats(),
        limits=limits[:PAGE],
        after=after,
        last=limits[PAGE - 1].key if limits[PAGE:] else None,
        shares=shares[:PAGE],
        share_key=query.get("share", ""),
        shares_after=shares_after,
        last_share=shares[PAGE - 1].key if shares[PAGE:] else None,
    )


def _edit_limit(request: Request) -> Response:
    service, key = service_of(request), request.query_params.get("key") or None
    limit = admin.limit_info(service.client, key) if key else None
    return show(request, "edit_limit.html", service.client.stats(), key=key, limit=limit)


def _history(request: Request) -> Response:
    client, query = service_of(request).client, request.query_params
    period, queue = query.get("period") or "day", query.get("queue") or None
    history = admin.stats_history(client, cast(admin.Period, period))
    series = history.of_queue(queue) if queue else history
    return show(
        request, "history.html", client.stats(), history=history, series=series, period=period, queue=queue
    )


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
    page_route("/backlog", _backlog),
    page_route("/workers", _workers),
    page_route("/limits", _limits),
    page_route("/limits/edit", _edit_limit),
    page_route("/history", _history),
    Route("/static/{name}", _asset),
]
