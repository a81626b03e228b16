"""`dibs pause`, `dibs resume` and `dibs signal`."""

from __future__ import annotations

from typing import Any

import click

from dibs import Client
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing, missing_file
from dibs.cli.shared import JSON, lane_options, store_options


def describe_pause(queue: str | None, name: str | None) -> str:
    tasks = "all tasks" if name is None else f"tasks named {name!r}"
    return tasks if queue is None else f"{tasks} on the queue {queue!r}"


@click.command(short_help="Start no more tasks of a queue or name.")
@lane_options
@store_options
def pause(queue: str | None, name: str | None, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Start no more tasks of a queue, a name or both; with neither, none at all. Running tasks go on."""
    client = for_writing(Client(url, namespace=namespace))
    if absence := missing_file(client):
        terminal.warn(absence)
    client.pause(queue, name)
    terminal.answer(as_json, {"pauses": client.stats().pauses}, f"Paused {describe_pause(queue, name)}.")


@click.command(short_help="Lift pauses.")
@lane_options
@click.option("--exact", is_flag=True, help="Lift only the pause that was set with this queue and name.")
@store_options
def resume(
    queue: str | None, name: str | None, exact: bool, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Lift every pause that lies within a queue, a name or both; with neither, all."""
    client = connect(url, namespace)
    before = client.stats().pauses
    client.resume(queue, name, exact=exact)
    left = client.stats().pauses
    if as_json:
        terminal.emit({"pauses": left})
        return
    lifted = [f"Resumed {describe_pause(gone.queue, gone.name)}." for gone in before if gone not in left]
    terminal.say(*lifted or ["No pause matches."])
    terminal.say(*(f"Still paused: {describe_pause(kept.queue, kept.name)}." for kept in left))


@click.command(short_help="Send a task the value that it waits for.")
@click.argument("task_id", metavar="ID")
@click.argument("name")
@click.argument("value", metavar="[JSON]", type=JSON, default="null")
@store_options
def signal(
    task_id: str, name: str, value: Any, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Send the value that ctx.receive(NAME) returns. One that comes early is kept."""
    client = connect(url, namespace)
    client.signal(task_id, name, value)
    terminal.answer(as_json, client.get(task_id), f"Sent {name!r} to task {task_id}.")
