"""Cancelling, replaying and deleting: by id, or by filter once the count is confirmed."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import click

from dibs import Client, InvalidState, Status, TaskNotFound
from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.listing import pages
from dibs.cli.shared import DURATION, filter_options, store_options
from dibs.cli.terminal import counted

_FINAL = [status for status in Status if status.final]
_UNFINISHED = [status for status in Status if not status.final]

_ids = click.argument("ids", metavar="[ID]...", nargs=-1)
_key = click.option("--key", metavar="KEY", help="Only tasks with this idempotency key.")
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


class NotConfirmed(click.ClickException):
    pass


@click.command(short_help="Cancel unfinished tasks.")
@_ids
@filter_options
@_key
@click.option("--all", "everything", is_flag=True, help="Every unfinished task.")
@click.option("--reason", metavar="TEXT", help="Kept as each task's error.")
@click.option("--descendants", is_flag=True, help="With ids: all that those tasks have spawned, too.")
@_yes
@store_options
def cancel(
    ids: tuple[str, ...],
    everything: bool,
    reason: str | None,
    descendants: bool,
    yes: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **wanted: Any,
) -> None:
    """Cancel unfinished tasks, by id or by filter. A running handler is told."""
    _check_choice(ids, everything, wanted.values())
    if descendants and not ids:
        raise click.UsageError("--descendants needs the ids of the tasks to start from")
    client = connect(url, namespace)
    if ids:
        said = "Cancelled what was unfinished in and below" if descendants else "Cancelled"
        _each(ids, lambda task_id: client.cancel(task_id, reason, descendants=descendants), said, as_json)
        return
    statuses = _among(wanted["status"], _UNFINISHED, "cancelled")
    agreed = yes or _confirm(client, "Cancel", _count(client, statuses, wanted), statuses)
    done = client.cancel_many(**wanted, reason=reason) if agreed else 0
    terminal.answer(as_json, {"cancelled": done}, f"Cancelled {counted(done)}.")


@click.command(short_help="Run ended tasks again.")
@_ids
@filter_options
@_key
@click.option("--all", "everything", is_flag=True, help="Every dead letter.")
@click.option("--fresh", is_flag=True, help="Forget finished steps and signals too.")
@_yes
@store_options
def replay(
    ids: tuple[str, ...],
    everything: bool,
    fresh: bool,
    yes: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **wanted: Any,
) -> None:
    """Run ended tasks again, and all that they had stopped.

    A filter takes dead letters, unless --status says otherwise.
    """
    _check_choice(ids, everything, wanted.values())
    client = connect(url, namespace)
    if ids:
        _each(ids, lambda task_id: client.replay(task_id, fresh), "Replayed", as_json)
        return
    statuses = _among(wanted["status"] or Status.DEAD_LETTER, _FINAL, "replayed")
    agreed = yes or _confirm(client, "Replay", _count(client, statuses, wanted), statuses)
    done = client.replay_many(**wanted, fresh=fresh) if agreed else 0
    terminal.answer(as_json, {"replayed": done}, f"Replayed {counted(done)}.")


@click.command(short_help="Delete ended tasks.")
@_ids
@filter_options
@click.option("--older-than", type=DURATION, help="Only tasks that ended at least this long ago.")
@click.option("--all", "everything", is_flag=True, help="Every task that has ended.")
@_yes
@store_options
def purge(
    ids: tuple[str, ...],
    older_than: float | None,
    everything: bool,
    yes: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **wanted: Any,
) -> None:
    """Delete ended tasks for good, by id or by filter. Any that a later task may still need is kept."""
    _check_choice(ids, everything, [*wanted.values(), older_than])
    client = connect(url, namespace)
    if ids:
        _delete_each(client, ids, yes, "Purged", as_json)
        return
    statuses = _among(wanted["status"], _FINAL, "purged")
    agreed = yes
    if not yes:
        count = _count(client, statuses, wanted, older_than)
        asked = time.monotonic()
        agreed = _confirm(client, "Delete", count, statuses)
        # Tasks that ended during the prompt were not counted, so move the cut-off back by that long.
        older_than = (older_than or 0) + time.monotonic() - asked
    done = client.purge(older_than=older_than, **wanted) if agreed else 0
    terminal.answer(as_json, {"purged": done}, f"Purged {counted(done)}.")


@click.command(short_help="Delete ended tasks by id.")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@_yes
@store_options
def delete(ids: tuple[str, ...], yes: bool, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Delete ended tasks for good. Deleting a dead letter that blocks its order key lets the next start."""
    _delete_each(connect(url, namespace), ids, yes, "Deleted", as_json)


def _delete_each(client: Client, ids: Iterable[str], yes: bool, done: str, as_json: bool) -> None:
    def delete_one(task_id: str) -> dict[str, object]:
        client.delete(task_id)
        return {"id": task_id, done.lower(): 1}

    found = [client.get(task_id) for task_id in dict.fromkeys(ids)]
    if not yes:
        _confirm(client, "Delete", len(found), dict.fromkeys(task.status for task in found))
    # The newest go first, since a task cannot be deleted before its dependents.
    newest = [task.id for task in sorted(found, key=lambda task: task.created_at, reverse=True)]
    _each(newest, delete_one, done, as_json)


def _check_choice(ids: tuple[str, ...], everything: bool, filters: Iterable[object]) -> None:
    filtered = everything or any(value is not None for value in filters)
    if ids and filtered:
        raise click.UsageError("give ids or filters, not both")
    if not ids and not filtered:
        raise click.UsageError("say which tasks: give ids, a filter such as --name, or --all")


def _among(status: str | None, allowed: list[Status], done: str) -> list[Status]:
    if status is not None and status not in allowed:
        message = f"{status} tasks cannot be {done}; choose from {', '.join(allowed)}"
        raise click.BadParameter(message, param_hint="--status")
    return allowed if status is None else [Status(status)]


def _count(client: Client, statuses: list[Status], wanted: dict[str, Any], age: float | None = None) -> int:
    filters = [{**wanted, "status": status} for status in statuses]
    if age is None:
        return sum(client.count(**some) for some in filters)
    now = client.stats().at
    ends = (task.finished_at for some in filters for page in pages(client, **some) for task in page)
    return sum((now - end).total_seconds() >= age for end in ends if end)


def _confirm(client: Client, verb: str, count: int, statuses: Iterable[Status]) -> bool:
    """Ask the user, and raise unless the answer is yes. Return False if no task matches."""
    if not count:
        return False
    what = f"{counted(count)} ({', '.join(statuses)})"
    question = f"{verb} {what} in {client.url}, namespace {client.namespace}? [y/N] "
    print(terminal.plain(question, sys.stderr), end="", file=sys.stderr, flush=True)
    reply = sys.stdin.buffer.readline() if sys.stdin else b""
    if not (reply and sys.stdin.isatty()):
        terminal.say_on_stderr("")
    if reply.strip().lower() not in (b"y", b"yes"):
        raise NotConfirmed(f"nothing was changed; to {verb.lower()} {what}, answer y or pass --yes")
    return True


def _each(ids: Iterable[str], change: Callable[[str], object], done: str, as_json: bool) -> None:
    """Change each task, and go on after one is refused."""
    refused = False
    for task_id in dict.fromkeys(ids):
        try:
            terminal.answer(as_json, change(task_id), f"{done} task {task_id}.")
        except (TaskNotFound, InvalidState) as error:
            terminal.report(error)
            refused = True
    if refused:
        click.get_current_context().exit(1)
