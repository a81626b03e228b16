"""The pages about one task."""

from __future__ import annotations

import secrets
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from dibs import InvalidState, InvalidTask
from dibs.client import admin
from dibs.web import forms, layout
from dibs.web.pages import page_route, show
from dibs.web.service import service_of

_STEPS = 100


def _task(request: Request) -> Response:
    service = service_of(request)
    seen = service.client.inspect(request.path_params["id"])
    task, stats = seen.task, service.client.stats()
    run = admin.scan(service.client, admin.Selection(root_id=task.root_id), limit=2, slim=True)
    return show(
        request,
        "task.html",
        stats,
        seen=seen,
        task=task,
        timeline=layout.attempt_timeline(seen, stats.at),
        graph=layout.graph(service.client, seen),
        awaited=admin.awaited_signals(service.client, task.id),
        in_run=bool(task.spawned_by) or len(run.tasks) > 1,
        steps=seen.steps[-_STEPS:],
        after=seen.steps[-_STEPS - 1].cursor if seen.steps[_STEPS:] else None,
    )


def _steps(request: Request) -> Response:
    service, after = service_of(request), request.query_params.get("after") or None
    task = service.client.get(request.path_params["id"])
    found = service.client.steps(task.id, after, _STEPS)
    return show(request, "steps.html", service.client.stats(), task=task, found=found, after=after)


def _value(request: Request) -> Response:
    """Show a payload, a result or a step's value, however long it is."""
    service, query = service_of(request), request.query_params
    task, title = service.client.get(request.path_params["id"]), query.get("of", "payload")
    value: Any
    if title == "step":
        # A step is read as the one after its predecessor, so that no other value is loaded.
        found = service.client.steps(task.id, query.get("after") or None, 1)
        if not found or found[0].cursor != query.get("cursor"):
            raise InvalidState("the task's steps have changed since that link was made; look at it again")
        title, value = f"Step {found[0].name}", found[0].value
    elif title in ("payload", "result"):
        title, value = title.capitalize(), getattr(task, title)
    else:
        raise InvalidTask("of: choose from payload, result, step")
    return show(request, "value.html", service.client.stats(), task=task, title=title, value=value)


def _form(request: Request, template: str, **values: Any) -> Response:
    service = service_of(request)
    task = service.client.get(request.path_params["id"])
    marks = {"drawn": forms.digest(task.payload), "request": secrets.token_hex(8)}
    return show(request, template, service.client.stats(), task=task, marks=marks, **values)


def _fork(request: Request) -> Response:
    return _form(request, "fork.html", step=request.query_params.get("step") or None)


def _edit(request: Request) -> Response:
    steps = service_of(request).client.steps(request.path_params["id"], limit=1)
    return _form(request, "edit.html", has_steps=bool(steps))


ROUTES = [
    page_route("/tasks/{id}", _task),
    page_route("/tasks/{id}/steps", _steps),
    page_route("/tasks/{id}/value", _value),
    page_route("/tasks/{id}/fork", _fork),
    page_route("/tasks/{id}/edit", _edit),
]
