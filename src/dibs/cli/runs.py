"""`dibs steps` and `dibs fork`."""

from __future__ import annotations

import shlex
from typing import Any

import click

from dibs import StepInfo
from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.shared import JSON, store_options
from dibs.cli.tables import table


@click.command(short_help="List a task's steps, in the order that they ended.")
@click.argument("task_id", metavar="ID")
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, show_default=True, help="Page size.")
@click.option("--after", metavar="CURSOR", help="Go on from where the last page ended, or from this step.")
@store_options
def steps(
    task_id: str, limit: int, after: str | None, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """List a task's stored steps and waits, a page at a time. --json gives their whole values."""
    page = connect(url, namespace).steps(task_id, after, limit)
    if as_json:
        terminal.emit(page)
    elif page.items:
        headers = ("NAME", "KIND", "ENDED", "TOOK", "TRIES", "VALUE")
        table(headers, map(_row, page), optional=("ENDED", "TRIES", "TOOK"))
        if page.cursor:
            terminal.say_on_stderr(f"There are more: add --after {shlex.quote(page.cursor)}")
    else:
        terminal.say("No steps.")


def _row(step: StepInfo) -> tuple[str, ...]:
    took = "" if step.duration is None else f"{step.duration:.3f} s"
    value = str(step.error) if step.kind == "failed" else terminal.literal(step.value)
    return step.name, step.kind, terminal.when(step.at), took, str(step.tries), terminal.clipped(value, 60)


@click.command(short_help="Run a copy of a task from one of its steps.")
@click.argument("task_id", metavar="ID")
@click.option("--from-step", metavar="NAME", help="The first step to run again.  [default: keep them all]")
@click.option("--payload", metavar="JSON", type=JSON, help="An object that replaces the whole payload.")
@click.option("--steps", "values", metavar="JSON", type=JSON, help="An object of new values, by step name.")
@click.option("--request-id", metavar="TEXT", help="Repeats with this id make one fork, and finish its copy.")
@store_options
def fork(
    task_id: str,
    from_step: str | None,
    payload: Any,
    values: Any,
    request_id: str | None,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Make a new task that has this one's earlier steps, and print its id. The original is untouched."""
    task = connect(url, namespace).fork(task_id, from_step, payload, values, request_id=request_id)
    terminal.answer(as_json, task, task.id)
