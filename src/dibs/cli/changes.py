"""Cancelling, replaying and deleting: by id, or by filter once the count is confirmed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import click
from msgspec.structs import replace

from dibs import Client, InvalidState, Status, TaskNotFound
from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.shared import DURATION, filter_options, is_filtered, store_options
from dibs.cli.terminal import counted
from dibs.client import admin

_FINAL = [status for status in Status if status.final]
_UNFINISHED = [status for status in Status if not status.final]
# For each bulk change: the verb of its question, the word for what it has done, and the statuses it takes.
_BULK = {
    "cancel": ("Cancel", "cancelled", _UNFINISHED),
    "replay": ("Replay", "replayed", _FINAL),
    "purge": ("Delete", "purged", _FINAL),
}

_ids = click.argument("ids", metavar="[ID]...", nargs=-1)
_as_of = click.option(
    "--as-of", metavar="MARK", help="Only tasks that `count --json` covered as it gave this."
)
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


class NotConfirmed(click.ClickException):
    pass


@click.command(short_help="Cancel unfinished tasks.")
@_ids
@filter_options
@_as_of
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
    _check_choice(ids, everything, wanted)
    if descendants and not ids:
        raise click.UsageError("--descendants needs the ids of the tasks to start from")
    client = connect(url, namespace)
    if ids:
        said = "Cancelled what was unfinished in and below" if descendants else "Cancelled"
        _each(ids, lambda task_id: client.cancel(task_id, reason, descendants=descendants), said, as_json)
        return
    _change_all(client, "cancel", partial(admin.cancel_selected, reason=reason), wanted, yes, as_json)


@click.command(short_help="Run ended tasks again.")
@_ids
@filter_options
@_as_of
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
    _check_choice(ids, everything, wanted)
    client = connect(url, namespace)
    if ids:
        _each(ids, lambda task_id: client.replay(task_id, fresh), "Replayed", as_json)
        return
    wanted["status"] = wanted["status"] or Status.DEAD_LETTER
    _change_all(client, "replay", partial(admin.replay_selected, fresh=fresh), wanted, yes, as_json)


@click.command(short_help="Delete ended tasks.")
@_ids
@filter_options
@_as_of
@click.option("--older-than", type=DURATION, help="Only tasks that ended at least this long ago.")
@click.option("--all", "everything", is_flag=True, help="Every task that has ended.")
@_yes
@store_options
def purge(
    ids: tuple[str, ...],
    everything: bool,
    yes: bool,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **wanted: Any,
) -> None:
    """Delete ended tasks for good, by id or by filter. Any that a later task may still need is kept."""
    _check_choice(ids, everything, wanted)
    client = connect(url, namespace)
    if ids:
        _delete_each(client, ids, yes, "Purged", as_json)
        return
    _change_all(client, "purge", admin.purge_selected, wanted, yes, as_json)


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


def _check_choice(ids: tuple[str, ...], everything: bool, wanted: dict[str, Any]) -> None:
    filtered = everything or is_filtered({**wanted, "as_of": None})
    if ids and (filtered or wanted["as_of"]):
        raise click.UsageError("give ids or filters, not both")
    if not ids and not filtered:
        raise click.UsageError("say which tasks: give ids, a filter such as --name, or --all")


def _change_all(
    client: Client,
    action: Literal["cancel", "replay", "purge"],
    change: Callable[[Client, admin.Selection], Iterable[admin.BulkProgress]],
    wanted: dict[str, Any],
    yes: bool,
    as_json: bool,
) -> None:
    """Count the tasks, have that count confirmed, and change none that is newer."""
    verb, done, allowed = _BULK[action]
    selection, status = admin.Selection(**wanted), wanted["status"]
    if status is not None and status not in allowed:
        message = f"{status} tasks cannot be {done}; choose from {', '.join(allowed)}"
        raise click.BadParameter(message, param_hint="--status")
    agreed, totals = yes, admin.BulkProgress()
    if not yes:
        found = admin.count_selected(client, selection, action)
        agreed = _confirm(client, verb, found.count, [status] if status else allowed)
        selection = replace(selection, as_of=found.as_of)
    if agreed:
        *_, totals = change(client, selection)
    for reason, tasks in totals.refused.items():
        terminal.warn(f"left {counted(tasks)} alone: {reason}")
    terminal.answer(as_json, {done: totals.changed}, f"{done.capitalize()} {counted(totals.changed)}.")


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
