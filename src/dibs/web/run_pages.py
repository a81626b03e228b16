"""The page of a run: a bounded part of its tree, and the steps and stream of one of its tasks."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dibs import Client, InvalidTask, Task, TaskNotFound
from dibs.client import admin
from dibs.web import layout
from dibs.web.filters import EXAMINED
from dibs.web.pages import page_route, show
from dibs.web.rendering import address
from dibs.web.service import prefix, service_of

_PAGE, _PREVIEW = 50, 5  # children drawn of the task at the top, and of any other
_ROWS, _DEPTH = 150, 6
_STEPS = 100


@dataclass
class Node:
    id: str
    task: Task | None = None  # None if it is no longer kept
    children: list[Node] = field(default_factory=list)
    has_more: bool = False  # It has children after those that are drawn.


def _tree(client: Client, top: str, after: str) -> list[Node]:
    """Return the nodes to draw, the top one first. Upper generations get the rows, and the rest get links."""
    nodes = [Node(top)]
    generation, depth = list(nodes), 0
    while generation:
        most = _PAGE if depth == 0 else _PREVIEW if depth < _DEPTH else 0
        found = admin.spawned_ids(client, [node.id for node in generation], most + 1, "" if depth else after)
        for node in generation:
            ids = found[node.id]
            node.children = [Node(child) for child in ids[: min(most, _ROWS - len(nodes))]]
            node.has_more = len(ids) > len(node.children)
            nodes += node.children
        generation, depth = [child for node in generation for child in node.children], depth + 1
    for node, task in zip(nodes, admin.get_summaries(client, [node.id for node in nodes]), strict=True):
        node.task = task
    for node in nodes:
        # A store pages children by id, which need not be the order in which they were enqueued.
        node.children.sort(key=lambda child: child.task.created_at.timestamp() if child.task else 0)
    return nodes


def _run(request: Request) -> Response:
    service, query, root_id = service_of(request), request.query_params, request.path_params["id"]
    client, after, steps_after = service.client, query.get("after", ""), query.get("steps_after") or None
    nodes = _tree(client, query.get("under") or root_id, after)
    top = nodes[0]
    root, chosen = admin.get_summaries(client, [root_id, query.get("task") or top.id])
    if root and root.spawned_by:
        whole = address(f"/runs/{root.root_id}", {"task": root_id, "under": root.spawned_by})
        return RedirectResponse(prefix(request) + whole, 303)
    # Stop acts on the run in the address, so the page must show no other.
    if any(task and task.root_id != root_id for task in (chosen, top.task)):
        raise InvalidTask("that task belongs to another run; open the run from the task's own page")
    counted = admin.scan(
        client, admin.Selection(root_id=root_id), limit=EXAMINED, examine=EXAMINED, slim=True
    )
    if not counted.tasks:
        raise TaskNotFound(root_id)
    stats, tasks = service.client.stats(), [node.task for node in nodes if node.task]
    return show(
        request,
        "run.html",
        stats,
        root_id=root_id,
        root=root,
        counts=Counter(task.status for task in counted.tasks),
        partial=counted.cursor is not None,
        top=top,
        after=after,
        timeline=layout.task_timeline(tasks, stats.at),
        task=chosen,
        explanation=chosen and client.explain(chosen.id),
        awaited=admin.awaited_signals(client, chosen.id) if chosen else [],
        steps=chosen and client.steps(chosen.id, steps_after, _STEPS),
        steps_after=steps_after,
    )


ROUTES = [page_route("/runs/{id}", _run)]
