"""`dibs publish`, `dibs read` and `dibs stream`."""

from __future__ import annotations

from typing import Any

import click

from dibs import Client, Status, TaskFailed
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing, missing_file
from dibs.cli.shared import DURATION, JSON, store_options


@click.command(short_help="Add a message to a channel.")
@click.argument("channel")
@click.argument("value", metavar="[JSON]", type=JSON, default="null")
@click.option("--keep", type=DURATION, help="How long it can be read.  [default: 7d]")
@click.option("--request-id", metavar="ID", help="Repeats with this id, within 5 minutes, add nothing.")
@store_options
def publish(
    channel: str,
    value: Any,
    keep: float | None,
    request_id: str | None,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Add a message to a channel, and wake the tasks that wait for one."""
    client = for_writing(Client(url, namespace=namespace))
    if absence := missing_file(client):
        terminal.warn(absence)
    client.publish(channel, value, keep, request_id=request_id)
    terminal.answer(as_json, {"channel": channel}, f"Published to {channel!r}.")


@click.command(short_help="Print the messages of a channel.")
@click.argument("channel")
@click.option("--after", metavar="CURSOR", help="Only the messages after this one.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=100, show_default=True)
@click.option("--wait", type=DURATION, help="If there is none, wait this long for one.")
@store_options
def read(
    channel: str,
    after: str | None,
    limit: int,
    wait: float | None,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Print each message's cursor, time and value, oldest first. Reading removes nothing."""
    found = connect(url, namespace).read(channel, after, limit, wait or 0)
    if as_json:
        terminal.emit({"messages": found})
    else:
        lines = [f"{one.cursor}  {terminal.when(one.at)}  {terminal.literal(one.value)}" for one in found]
        terminal.say(*lines or ["No messages."])


@click.command(short_help="Print what a task emits, until it ends.")
@click.argument("task_id", metavar="ID")
@click.option("--after", metavar="CURSOR", help="Only the chunks after this one.")
@store_options
def stream(task_id: str, after: str | None, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Print a task's chunks as they come: strings as running text, and other values as lines of JSON.

    --json prints each chunk on a line, with its cursor. The exit status is 1 if the task has no result.
    """
    client, mid_line = connect(url, namespace), False
    for chunk in client.stream(task_id, after):
        if as_json:
            terminal.emit(chunk)
        elif isinstance(chunk.value, str):
            terminal.write(chunk.value)
            mid_line = not chunk.value.endswith("\n") if chunk.value else mid_line
        else:
            terminal.write("\n" * mid_line)
            mid_line = False
            if chunk.reset:
                what = f"the step {chunk.step!r}" if chunk.step else "the handler"
                terminal.say(
                    f"[reset: what {what} emitted {'last' if chunk.part else 'so far'} is withdrawn]"
                )
            else:
                terminal.say(terminal.literal(chunk.value))
    terminal.write("\n" * mid_line)
    (task,) = client.get_many([task_id])
    if task and task.status.final and task.status is not Status.COMPLETED:
        raise TaskFailed(task)
