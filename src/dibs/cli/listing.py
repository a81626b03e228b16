"""`dibs list` and `dibs count`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from dibs import Client, Page, Status, Task
from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.shared import filter_options, is_filtered, store_options
from dibs.cli.tables import table
from dibs.client import admin

_PAGE = 500


@click.command("list", short_help="List tasks, newest first.")
@filter_options
@click.option("--limit", type=click.IntRange(1, 100_000), default=100, show_default=True, help="Page size.")
@click.option("--cursor", metavar="CURSOR", help="Go on from where the last page ended.")
@click.option("--ids", is_flag=True, help="Print only ids, one a line, of every page.")
@store_options
def list_tasks(
    limit: int, ids: bool, url: str | None, namespace: str | None, as_json: bool, **wanted: Any
) -> None:
    """List tasks, newest first, a page at a time."""
    client = connect(url, namespace)
    if ids:
        for page in _pages(client, **wanted):
            terminal.say(*(f'"{task.id}"' if as_json else task.id for task in page))
        return
    page = client.list(limit=limit, **wanted)
    if as_json:
        terminal.emit(page)
    elif page.items:
        headers = ["ID", "NAME", "QUEUE", "STATUS", "TRIES", "CREATED", "DETAIL"]
        rows = [_row(task) for task in page]
        if wanted["blocking"]:
            headers, rows = ["ORDER KEY", *headers], [(task.order or "", *_row(task)) for task in page]
        table(headers, rows, optional=("CREATED", "QUEUE", "DETAIL", "TRIES"))
        if page.cursor:
            terminal.say_on_stderr(f"There are more: add --cursor {page.cursor}")
    else:
        terminal.say("No tasks match." if is_filtered(wanted) else "No tasks.")


@click.command(short_help="Count the tasks that match.")
@filter_options
@store_options
def count(url: str | None, namespace: str | None, as_json: bool, **wanted: Any) -> None:
    """Count the tasks that match. --json also gives as_of, for the --as-of of cancel, replay and purge."""
    found = admin.count_selected(connect(url, namespace), admin.Selection(**wanted))
    terminal.answer(as_json, found, str(found.count))


def _pages(client: Client, cursor: str | None = None, **wanted: Any) -> Iterator[Page]:
    while True:
        page = client.list(limit=_PAGE, cursor=cursor, **wanted)
        yield page
        if (cursor := page.cursor) is None:
            return


def _row(task: Task) -> tuple[str, ...]:
    if task.status is Status.COMPLETED:
        detail = f"-> {terminal.literal(task.result)}"
    else:
        detail = str(task.error) if task.error else terminal.literal(task.payload)
    tries, created = f"{task.attempts}/{task.max_attempts}", terminal.when(task.created_at)
    return task.id, task.name, task.queue, task.status, tries, created, terminal.clipped(detail, 60)
