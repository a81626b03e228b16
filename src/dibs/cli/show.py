"""`dibs show`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import click

from dibs import Attempt, Client, InvalidTask, LimitInfo, LogEntry, Relative, Status, Task
from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.shared import store_options
from dibs.cli.tables import table
from dibs.cli.terminal import clipped, literal, span, when
from dibs.client import admin

_LONGEST_VALUE = 2_000
_LAST_LINES = 50
_BRANCHES = 10
_DEPTH = 5
# The tree follows at most this many tasks, since each costs a call to the store.
_LOOKUPS = 30

_Side = Literal["parents", "dependents"]
_SIDES: dict[_Side, str] = {"parents": "Runs after", "dependents": "Unfinished tasks that run after it"}


@click.command(short_help="Show one task, and why it is not running.")
@click.argument("task_id", metavar="ID")
@click.option("--full", is_flag=True, help="Cut nothing short; with --json, add all else that is shown.")
@store_options
def show(task_id: str, full: bool, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Show a task, why it is not running, and its attempts, steps, graph, log and traceback.

    ID may be the short id that the dashboard shows.
    """
    client = connect(url, namespace)
    task_id = _whole_id(client, task_id)
    if as_json:
        terminal.emit(client.inspect(task_id) if full else client.get(task_id))
        return
    seen = client.inspect(task_id)
    terminal.fields([*_fields(seen.task, full), *(("limit", _limit(limit)) for limit in seen.limits)])
    terminal.say("", seen.explanation.message)
    if seen.attempts:
        terminal.heading("Attempts")
        headers = ("#", "WORKER", "STARTED", "TOOK", "OUTCOME", "ERROR")
        table(headers, map(_attempt, seen.attempts), optional=("STARTED", "ERROR"))
    if seen.steps:
        terminal.heading("Steps")
        steps = [(step.name, step.kind, when(step.at), _value(step.value, full)) for step in seen.steps]
        table(("NAME", "KIND", "AT", "VALUE"), steps, optional=("AT",))
    for side, title in _SIDES.items():
        if getattr(seen, side):
            terminal.heading(title)
            terminal.say(_label(seen.task), *_Tree(client, side).below(getattr(seen, side)))
    lines = seen.logs if full else seen.logs[-_LAST_LINES:]
    terminal.heading("Log" if lines == seen.logs else f"Log (the last {len(lines)} lines; --full shows all)")
    table(("AT", "LEVEL", "MESSAGE"), map(_line, lines))
    errors = [seen.task.error, *(attempt.error for attempt in reversed(seen.attempts))]
    if trace := next((error.traceback for error in errors if error and error.traceback), None):
        terminal.heading("Last traceback")
        terminal.say(*(f"  {line.expandtabs()}" for line in trace.rstrip("\n").split("\n")))


def _whole_id(client: Client, given: str) -> str:
    """Return the one id that ends with this. If none does, the caller's read says that there is no task."""
    try:
        ids = [task.id for task in admin.scan(client, admin.Selection(short_id=given), slim=True).tasks]
    except InvalidTask:
        return given
    if ids[1:]:
        raise InvalidTask(f"ID: more than one task has this short id; choose from {', '.join(ids[:10])}")
    return ids[0] if ids else given


def _value(value: object, full: bool) -> str:
    text = literal(value)
    if full or len(text) <= _LONGEST_VALUE:
        return text
    return f"{clipped(text, _LONGEST_VALUE)} ({len(text):,} characters; --full shows all)"


def _fields(task: Task, full: bool) -> list[tuple[str, object]]:
    progress = task.progress and " of ".join(f"{n:,}" for n in task.progress if n is not None)
    return [
        ("id", task.id),
        ("name", task.name),
        ("status", task.status),
        ("queue", task.queue),
        ("priority", task.priority),
        ("attempts", f"{task.attempts} of {task.max_attempts}"),
        ("key", task.key),
        ("unique", task.unique),
        ("fair", task.fair),
        ("order", task.order),
        ("debounce", task.debounce),
        ("tags", ", ".join(task.tags) or None),
        ("headers", _value(task.headers, full) if task.headers else None),
        ("on failure", task.on_failure),
        ("spawned by", task.spawned_by),
        ("run", task.root_id if task.spawned_by else None),
        ("created", when(task.created_at)),
        ("due", when(task.run_at)),
        ("started", when(task.started_at)),
        ("finished", when(task.finished_at)),
        ("worker", task.worker),
        ("lease ends", when(task.lease_expires_at)),
        ("progress", progress),
        ("payload", _value(task.payload, full)),
        ("result", _value(task.result, full) if task.status is Status.COMPLETED else None),
        ("error", task.error),
    ]


def _limit(limit: LimitInfo) -> str:
    parts = []
    if limit.concurrency:
        parts.append(f"{limit.running} of {limit.concurrency} slots in use")
    if limit.rate:
        parts.append(f"{limit.available or 0:,.0f} left of {limit.rate:,g} per {span(limit.per)}")
    if limit.held_until:
        parts.append(f"on hold until {when(limit.held_until)}")
    if limit.override:
        parts.append("set by set-limit")
    return f"{limit.key}: {', '.join(parts)}"


def _attempt(attempt: Attempt) -> tuple[object, ...]:
    took = span((attempt.ended_at - attempt.started_at).total_seconds()) if attempt.ended_at else ""
    error = clipped(str(attempt.error or ""), 100)
    return attempt.number, attempt.worker, when(attempt.started_at), took, attempt.outcome, error


def _line(entry: LogEntry) -> tuple[str, str, str]:
    # An event's sentence holds its data already.
    data = [] if entry.event else [f"{name}={literal(value)}" for name, value in entry.data.items()]
    return when(entry.at), entry.level, " ".join([entry.message, *data])


def _label(task: Task | Relative) -> str:
    return f"{task.name} {task.id} {task.status}"


class _Tree:
    """One side of a task's graph, cut off so that a huge one prints at once."""

    def __init__(self, client: Client, side: _Side) -> None:
        self._client = client
        self._side = side
        self._visited: set[str] = set()
        drawn = ("├─ ", "└─ ", "│  ")
        self._fork, self._end, self._stem = drawn if terminal.plain("├") == "├" else ("|- ", "`- ", "|  ")

    def below(self, relatives: list[Relative], depth: int = 1) -> Iterator[str]:
        for at, relative in enumerate(relatives[:_BRANCHES], 1):
            last = at == len(relatives)
            first, *rest = self._branch(relative, depth)
            yield (self._end if last else self._fork) + first
            yield from (("   " if last else self._stem) + line for line in rest)
        if hidden := len(relatives[_BRANCHES:]):
            # An inspection holds no more than 100 on each side.
            yield f"{self._end}and {'at least ' * (len(relatives) >= 100)}{hidden} more"

    def _branch(self, relative: Relative, depth: int) -> list[str]:
        if relative.id in self._visited:
            return [f"{_label(relative)} (as above)"]
        if depth >= _DEPTH or len(self._visited) >= _LOOKUPS:
            return [f"{_label(relative)} (not followed)"]
        self._visited.add(relative.id)
        further = admin.relatives(self._client, relative.id, self._side)
        return [_label(relative), *self.below(further, depth + 1)]
