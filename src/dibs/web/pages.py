"""The dashboard's pages. Each reads maintained counts and a bounded number of tasks."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from dibs import Explanation, InvalidTask, Stats, Status, Task
from dibs.client import admin
from dibs.web import formats, layout
from dibs.web.rendering import ASSETS, page
from dibs.web.service import prefix, service_of
from dibs.web.throughput import BARS, STEP

_PAGE = 50
DEAD_LETTER_PAGE = 500
_PREVIEW_ROWS = 5  # rows of each list on the overview
# Numbers and hexadecimal ids are ignored when errors are grouped.
_VARYING = re.compile(r"\b[0-9a-f-]{8,}\b|\d+")
# A notice comes in the address, so it is chosen from these and never carries a visitor's words.
_NOTICES = {
    "replay": "Replayed {tasks}.",
    "cancel": "Cancelled {tasks}.",
    "signal": "Sent the signal to {tasks}.",
    "pause": "Paused. Tasks that are running will finish.",
    "resume": "Resumed.",
}
_ACTS_ON = {
    "cancel": [status for status in Status if not status.final],
    "replay": [Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED, Status.COMPLETED],
    "signal": [Status.WAITING],
}


def filters(request: Request) -> dict[str, Any]:
    return {name: request.query_params.get(name) or None for name in ("status", "queue", "name", "key")}


def _show(request: Request, template: str, stats: Stats, /, **values: Any) -> Response:
    count = request.query_params.get("count", "")
    tasks = formats.counted(int(count) if re.fullmatch("[0-9]{1,12}", count) else 1, "task")
    notice = _NOTICES.get(request.query_params.get("done", ""), "").format(tasks=tasks)
    client = service_of(request).client
    place = {"namespace": client.namespace, "store": re.split("[:+]", client.url)[0]}
    return page(request, template, stats=stats, now=stats.at, notice=notice, **place, **values)


def _overview(request: Request) -> Response:
    service = service_of(request)
    stats, workers = service.stats(), service.client.workers()
    busiest = sorted(stats.lanes, key=lambda lane: (-lane.ready, -sum(lane.counts.values())))[: 2 * _PAGE]
    lanes = sorted(busiest, key=lambda lane: (lane.queue, lane.name))
    return _show(
        request,
        "overview.html",
        stats,
        lanes=lanes,
        throughput=service.throughput,
        axis_maximum=layout.axis_maximum,
        window=STEP * BARS,
        workers=workers,
        limits=service.client.limits(_PREVIEW_ROWS),
        schedules=service.client.schedules(1),
        preview_rows=_PREVIEW_ROWS,
    )


def _tasks(request: Request) -> Response:
    service, wanted = service_of(request), filters(request)
    stats = service.stats()
    # One box finds a task by its id, its name or its key.
    if sought := request.query_params.get("q", "").strip():
        if (task := service.client.get_many([sought])[0]) is not None:
            return RedirectResponse(f"{prefix(request)}/tasks/{task.id}", 303)
        wanted["name" if any(lane.name == sought for lane in stats.lanes) else "key"] = sought
    cursor = request.query_params.get("cursor")
    found = service.client.list(**wanted, limit=_PAGE, cursor=cursor)
    lanes = [
        x for x in stats.lanes if wanted["queue"] in (None, x.queue) and wanted["name"] in (None, x.name)
    ]
    counts = {status: sum(lane.counts[status] for lane in lanes) for status in stats.counts}
    return _show(request, "tasks.html", stats, found=found, wanted=wanted, counts=counts, cursor=cursor)


def _task(request: Request) -> Response:
    service = service_of(request)
    seen = service.client.inspect(request.path_params["id"])
    stats = service.stats()
    return _show(
        request,
        "task.html",
        stats,
        seen=seen,
        task=seen.task,
        timeline=layout.timeline(seen, stats.at),
        graph=layout.graph(service.client, seen),
        awaited=_awaited(seen.explanation),
    )


def _awaited(explanation: Explanation) -> str | None:
    """Return the name of the signal that the task waits for, which the explanation quotes."""
    quoted = re.search(r"""(['"])(?:\\.|(?!\1)[^\\])*\1""", explanation.message)
    return str(ast.literal_eval(quoted[0])) if quoted and explanation.reason == "signal" else None


def _dead_letters(request: Request) -> Response:
    service, cursor = service_of(request), request.query_params.get("cursor")
    found = admin.list_slim(service.client, Status.DEAD_LETTER, limit=DEAD_LETTER_PAGE, cursor=cursor)
    return _show(request, "dead.html", service.stats(), found=found, groups=_by_error(found), cursor=cursor)


def _by_error(tasks: Iterable[Task]) -> list[list[Task]]:
    groups: dict[tuple[str, str, str], list[Task]] = {}
    for task in tasks:
        kind, message = (task.error.type, task.error.message) if task.error else ("", "")
        groups.setdefault((task.name, kind, _VARYING.sub("#", message[:200])), []).append(task)
    return sorted(groups.values(), key=len, reverse=True)


def _workers(request: Request) -> Response:
    service = service_of(request)
    return _show(request, "workers.html", service.stats(), workers=service.client.workers())


def _limits(request: Request) -> Response:
    service, after = service_of(request), request.query_params.get("after") or None
    found = service.client.limits(_PAGE + 1, after)
    older = found[_PAGE - 1].key if found[_PAGE:] else None
    return _show(request, "limits.html", service.stats(), limits=found[:_PAGE], after=after, older=older)


def _schedules(request: Request) -> Response:
    service = service_of(request)
    return _show(request, "schedules.html", service.stats(), schedules=service.client.schedules())


def _confirm(request: Request) -> Response:
    service, wanted, action = service_of(request), filters(request), request.path_params["action"]
    if action not in _ACTS_ON:
        raise HTTPException(404)
    allowed = _ACTS_ON[action]
    if action != "cancel":
        wanted["status"] = wanted["status"] or allowed[0]
    if wanted["status"] not in (None, *allowed):
        raise InvalidTask(f"status: to {action} tasks, choose from {', '.join(allowed)}")
    statuses = [wanted["status"]] if wanted["status"] else allowed
    count = sum(service.client.count(**{**wanted, "status": status}) for status in statuses)
    return _show(request, "confirm.html", service.stats(), action=action, wanted=wanted, count=count)


async def _asset(request: Request) -> Response:
    if request.path_params["name"] not in ASSETS:
        raise HTTPException(404)
    text, kind = ASSETS[request.path_params["name"]]
    # Pages put a digest of the files in their addresses.
    return Response(text, headers={"Cache-Control": "private, max-age=86400"}, media_type=kind)


def _page(path: str, draw: Callable[[Request], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        return await service_of(request).call(draw, request)

    return Route(path, endpoint, name=draw.__name__)


ROUTES = [
    _page("/", _overview),
    _page("/tasks", _tasks),
    _page("/tasks/{id}", _task),
    _page("/dead-letters", _dead_letters),
    _page("/workers", _workers),
    _page("/limits", _limits),
    _page("/schedules", _schedules),
    _page("/confirm/{action}", _confirm),
    Route("/static/{name}", _asset),
]
