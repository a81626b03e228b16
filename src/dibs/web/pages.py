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
from dibs.web import drawing, formats
from dibs.web.rendering import ASSETS, page
from dibs.web.service import prefix, service
from dibs.web.throughput import BARS, STEP

_PAGE = 50
DEAD_LETTER_PAGE = 500
_GLANCE = 5  # rows of each list on the overview
# What differs between two cases of one error: numbers, and ids in hex.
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
    client = service(request).client
    place = {"namespace": client.namespace, "store": re.split("[:+]", client.url)[0]}
    return page(request, template, stats=stats, now=stats.at, notice=notice, **place, **values)


def _overview(request: Request) -> Response:
    shared = service(request)
    stats, workers = shared.stats(), shared.client.workers()
    busiest = sorted(stats.lanes, key=lambda lane: (-lane.ready, -sum(lane.counts.values())))[: 2 * _PAGE]
    lanes = sorted(busiest, key=lambda lane: (lane.queue, lane.name))
    return _show(
        request,
        "overview.html",
        stats,
        lanes=lanes,
        throughput=shared.throughput,
        ceiling=drawing.ceiling,
        window=STEP * BARS,
        workers=workers,
        limits=shared.client.limits(_GLANCE),
        schedules=shared.client.schedules(1),
        glance=_GLANCE,
    )


def _tasks(request: Request) -> Response:
    shared, wanted = service(request), filters(request)
    stats = shared.stats()
    # One box finds a task by its id, its name or its key.
    if sought := request.query_params.get("q", "").strip():
        if (task := shared.client.get_many([sought])[0]) is not None:
            return RedirectResponse(f"{prefix(request)}/tasks/{task.id}", 303)
        wanted["name" if any(lane.name == sought for lane in stats.lanes) else "key"] = sought
    cursor = request.query_params.get("cursor")
    found = shared.client.list(**wanted, limit=_PAGE, cursor=cursor)
    lanes = [
        x for x in stats.lanes if wanted["queue"] in (None, x.queue) and wanted["name"] in (None, x.name)
    ]
    counts = {status: sum(lane.counts[status] for lane in lanes) for status in stats.counts}
    return _show(request, "tasks.html", stats, found=found, wanted=wanted, counts=counts, cursor=cursor)


def _task(request: Request) -> Response:
    shared = service(request)
    seen = shared.client.inspect(request.path_params["id"])
    stats = shared.stats()
    return _show(
        request,
        "task.html",
        stats,
        seen=seen,
        task=seen.task,
        timeline=drawing.timeline(seen, stats.at),
        graph=drawing.graph(shared.client, seen),
        awaited=_awaited(seen.explanation),
    )


def _awaited(explanation: Explanation) -> str | None:
    """The name of the signal that the task waits for, which the sentence quotes."""
    quoted = re.search(r"""(['"])(?:\\.|(?!\1)[^\\])*\1""", explanation.message)
    return str(ast.literal_eval(quoted[0])) if quoted and explanation.reason == "signal" else None


def _dead_letters(request: Request) -> Response:
    shared, cursor = service(request), request.query_params.get("cursor")
    found = admin.list_slim(shared.client, Status.DEAD_LETTER, limit=DEAD_LETTER_PAGE, cursor=cursor)
    return _show(request, "dead.html", shared.stats(), found=found, groups=_by_error(found), cursor=cursor)


def _by_error(tasks: Iterable[Task]) -> list[list[Task]]:
    groups: dict[tuple[str, str, str], list[Task]] = {}
    for task in tasks:
        kind, message = (task.error.type, task.error.message) if task.error else ("", "")
        groups.setdefault((task.name, kind, _VARYING.sub("#", message[:200])), []).append(task)
    return sorted(groups.values(), key=len, reverse=True)


def _workers(request: Request) -> Response:
    shared = service(request)
    return _show(request, "workers.html", shared.stats(), workers=shared.client.workers())


def _limits(request: Request) -> Response:
    shared, after = service(request), request.query_params.get("after") or None
    found = shared.client.limits(_PAGE + 1, after)
    older = found[_PAGE - 1].key if found[_PAGE:] else None
    return _show(request, "limits.html", shared.stats(), limits=found[:_PAGE], after=after, older=older)


def _schedules(request: Request) -> Response:
    shared = service(request)
    return _show(request, "schedules.html", shared.stats(), schedules=shared.client.schedules())


def _confirm(request: Request) -> Response:
    shared, wanted, action = service(request), filters(request), request.path_params["action"]
    if action not in _ACTS_ON:
        raise HTTPException(404)
    allowed = _ACTS_ON[action]
    if action != "cancel":
        wanted["status"] = wanted["status"] or allowed[0]
    if wanted["status"] not in (None, *allowed):
        raise InvalidTask(f"status: to {action} tasks, choose from {', '.join(allowed)}")
    statuses = [wanted["status"]] if wanted["status"] else allowed
    count = sum(shared.client.count(**{**wanted, "status": status}) for status in statuses)
    return _show(request, "confirm.html", shared.stats(), action=action, wanted=wanted, count=count)


async def _asset(request: Request) -> Response:
    if request.path_params["name"] not in ASSETS:
        raise HTTPException(404)
    text, kind = ASSETS[request.path_params["name"]]
    # Pages put a digest of the files in their addresses.
    return Response(text, headers={"Cache-Control": "private, max-age=86400"}, media_type=kind)


def _page(path: str, draw: Callable[[Request], Response]) -> Route:
    async def endpoint(request: Request) -> Response:
        return await service(request).call(draw, request)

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
