"""The commands that let a program in any language be a worker."""

from __future__ import annotations

import time
from typing import Any

import click

from dibs import Claim, Client, Status, TaskError, TaskNotFound
from dibs.cli import terminal
from dibs.cli.connecting import connect, missing_file
from dibs.cli.shared import DURATION, JSON, store_options

_POLL = 0.1
_task_id = click.argument("task_id", metavar="ID")
_token = click.argument("token")


@click.command(short_help="Take a task, with a token and a lease.")
@click.option("--worker", metavar="NAME", help="Who is claiming, for the log.  [default: HOST:PID]")
@click.option("--lease", type=DURATION, default="30s", show_default=True, help="How long the claim lasts.")
@click.option("--name", "names", metavar="NAME", multiple=True, help="Only tasks of this name. Repeatable.")
@click.option("--queue", "queues", metavar="QUEUE", multiple=True, help="Only this queue. Repeatable.")
@click.option("--max", "most", type=int, help="Take up to this many; the JSON is then an array.")
@click.option("--wait", "wait_seconds", type=DURATION, default=0, help="Wait this long for a task to be due.")
@store_options
def claim(
    worker: str | None,
    lease: float,
    names: tuple[str, ...],
    queues: tuple[str, ...],
    most: int | None,
    wait_seconds: float,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Take the best task that is due, and print it with its token.

    Finding none is a success, and prints null with --json.
    """
    deadline = time.monotonic() + wait_seconds
    # A worker may start before the producer that makes the file.
    while time.monotonic() < deadline and missing_file(Client(url, namespace=namespace)):
        time.sleep(_POLL)
    client = connect(url, namespace)
    while True:
        taken = client.claim_many(1 if most is None else most, worker, lease, names or None, queues or None)
        if taken or time.monotonic() >= deadline:
            break
        time.sleep(_POLL)
    if as_json or not taken:
        terminal.answer(as_json, next(iter(taken), None) if most is None else taken, "Nothing to claim.")
        return
    for at, one in enumerate(taken):
        if at:
            terminal.say("")
        _print_claim(one)


def _print_claim(one: Claim) -> None:
    terminal.fields(
        [
            ("id", one.task.id),
            ("name", one.task.name),
            ("payload", terminal.literal(one.task.payload)),
            ("attempt", f"{one.task.attempts} of {one.task.max_attempts}"),
            ("token", one.token),
            ("fence", one.fence),
            ("expires", terminal.when(one.expires_at)),
        ]
    )


@click.command(short_help="Extend a claim's lease.")
@_task_id
@_token
@click.option("--lease", type=DURATION, help="From now.  [default: the claim's own length]")
@store_options
def renew(
    task_id: str, token: str, lease: float | None, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Extend a claim's lease. If this is refused with LeaseLost, stop working on the task."""
    ends = connect(url, namespace).renew(task_id, token, lease)
    sentence = f"The lease on task {task_id} ends at {terminal.when(ends)}."
    terminal.answer(as_json, {"id": task_id, "expires_at": ends}, sentence)


@click.command(short_help="Record a claimed task's result.")
@_task_id
@_token
@click.argument("result", metavar="[JSON]", type=JSON, default="null")
@store_options
def complete(
    task_id: str, token: str, result: Any, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Record a claimed task's result; - reads it from standard input. Repeating this is harmless."""
    client = connect(url, namespace)
    client.complete(task_id, token, result)
    _print_settled(client, task_id, as_json)


@click.command(short_help="Record a claimed task's failure.")
@_task_id
@_token
@click.argument("message")
@click.option("--type", "kind", metavar="NAME", default="Error", show_default=True, help="The error's type.")
@click.option("--retry/--no-retry", default=True, help="--no-retry makes it a dead letter at once.")
@store_options
def fail(
    task_id: str,
    token: str,
    message: str,
    kind: str,
    retry: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """End an attempt with an error. The task is retried if it has attempts left."""
    client = connect(url, namespace)
    client.fail(task_id, token, TaskError(kind, message), retry)
    _print_settled(client, task_id, as_json)


@click.command()
@_task_id
@_token
@click.option("--delay", type=DURATION, default=0, help="Make it due after this long.")
@store_options
def release(
    task_id: str, token: str, delay: float, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Give a claimed task back, with no attempt used."""
    client = connect(url, namespace)
    client.release(task_id, token, delay)
    _print_settled(client, task_id, as_json)


def _print_settled(client: Client, task_id: str, as_json: bool) -> None:
    try:
        task = client.get(task_id)
    except TaskNotFound:
        # The write took effect, and the task's `keep` has run out since.
        terminal.answer(as_json, None, f"Task {task_id} has ended, and is no longer kept.")
        return
    due = f", due at {terminal.when(task.run_at)}" if task.status is Status.RETRY_SCHEDULED else ""
    terminal.answer(as_json, task, f"Task {task_id} is now {task.status}{due}.")
