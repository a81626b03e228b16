"""`dibs edit`."""

from __future__ import annotations

from typing import Any

import click

from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing
from dibs.cli.shared import DURATION, INSTANT, JSON, store_options


@click.command(short_help="Change a task's payload, time, priority or queue.")
@click.argument("task_id", metavar="ID")
@click.option("--payload", metavar="JSON", type=JSON, help="An object that replaces the whole payload.")
@click.option("--app", metavar="MODULE:APP", help="Check the payload against this app's handler.")
@click.option("--delay", type=DURATION, help="Make it due after this long. 0 runs it now.")
@click.option("--run-at", type=INSTANT, help="Make it due at this time, such as 2030-01-31T09:00Z.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--queue", metavar="QUEUE", help="Move it to this queue.")
@click.option("--request-id", metavar="TEXT", help="Repeats with this id take effect once.")
@store_options
def edit(
    task_id: str, app: str | None, url: str | None, namespace: str | None, as_json: bool, **changes: Any
) -> None:
    """Change a task that is neither running nor completed. A dead letter then still needs `dibs replay`."""
    if app is None:
        client = connect(url, namespace)
    else:
        from dibs.app.introspection import load_app

        loaded = load_app(app)
        loaded.configure(url, namespace=namespace)
        client = for_writing(loaded.client)
    task = client.edit(task_id, **changes)
    terminal.answer(as_json, task, f"Edited task {task.id}. {client.explain(task)}")
