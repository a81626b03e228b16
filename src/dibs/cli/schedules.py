"""The commands that list, store and change schedules."""

from __future__ import annotations

from typing import Any

import click

from dibs import ScheduleInfo
from dibs.cli import terminal
from dibs.cli.connecting import connect, for_writing, missing_file
from dibs.cli.shared import DURATION, JSON, store_options
from dibs.cli.tables import table
from dibs.cli.task_options import destination, keyword_arguments, read_task_options, task_options
from dibs.cli.terminal import when


@click.command(short_help="List the schedules and their next times.")
@click.argument("name", required=False)
@click.option("--next", "upcoming", type=int, default=3, show_default=True, help="Times to list for each.")
@click.option("--limit", type=int, help="List at most this many.  [default: all]")
@click.option("--after", metavar="NAME", help="Start after this name.")
@store_options
def schedules(
    name: str | None,
    upcoming: int,
    limit: int | None,
    after: str | None,
    url: str | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """List the stored schedules and those that live workers declare, with their next times; or only NAME."""
    if name is not None and (limit, after) != (None, None):
        raise click.UsageError("--limit and --after are for a list, so leave out NAME")
    client = connect(url, namespace)
    if name is None:
        found = client.schedules(upcoming, limit=limit, after=after)
    else:
        found = [client.get_schedule(name, upcoming)]
    if as_json or not found:
        absence = "No schedule is stored, and no live worker declares one."
        terminal.answer(as_json, found, absence if after is None else "No schedule comes after that name.")
        return
    rows: list[tuple[object, ...]] = []
    for one in found:
        first, *later = list(map(when, one.upcoming)) or ["paused" if one.paused else "never"]
        source = "store" if one.stored else "code"
        rows.append((one.name, one.task, _rule(one), source, when(one.last_tick), one.skipped, first))
        rows += [("", "", "", "", "", "", tick) for tick in later]
    headers = ("SCHEDULE", "TASK", "WHEN", "FROM", "LAST", "SKIPPED", "NEXT")
    table(headers, rows, optional=("SKIPPED", "LAST", "FROM", "TASK"))
    terminal.say(*(f"{one.name!r} cannot fire: {one.error}" for one in found if one.error))


@click.command("put-schedule", short_help="Store a schedule that any worker fires.")
@click.argument("name")
@click.argument("task")
@click.argument("payload", metavar="[JSON]", type=JSON, default="{}")
@click.option("--cron", metavar="EXPRESSION", help="Such as '0 9 * * 1' or @daily.")
@click.option("--every", type=DURATION, help="Instead of --cron: each multiple of this, such as 5m.")
@click.option("--tz", metavar="ZONE", default="UTC", show_default=True, help="The zone of --cron.")
@click.option(
    "--catch-up", type=int, default=1, show_default=True, help="Missed ticks to run after an outage."
)
@click.option("--skip-if-running", is_flag=True, help="Skip a tick while the last task is unfinished.")
@click.option("--replace/--no-replace", default=True, help="If the name is taken.  [default: replace]")
@task_options
@store_options
def put_schedule(
    name: str,
    task: str,
    payload: Any,
    app: str | None,
    url: str | None,
    namespace: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Store the schedule NAME, which enqueues a task for the handler TASK at each tick.

    JSON is an object of the handler's keyword arguments; - reads it from standard input.
    """
    payload, options = keyword_arguments(payload), read_task_options(given)
    client, handler = destination(task, app, url, namespace)
    if absence := missing_file(for_writing(client)):
        terminal.warn(absence)
    _report(client.put_schedule(name, handler or task, payload=payload, **options), as_json)


@click.command("delete-schedule", short_help="Delete a stored schedule.")
@click.argument("name")
@store_options
def delete_schedule(name: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Delete the stored schedule NAME. The tasks that it has enqueued are left alone."""
    connect(url, namespace).delete_schedule(name)
    terminal.answer(as_json, {"name": name}, f"Deleted the schedule {name!r}.")


@click.command("pause-schedule", short_help="Stop a schedule from ticking.")
@click.argument("name")
@store_options
def pause_schedule(name: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Stop the schedule NAME from ticking until resume-schedule, whether it is stored or in the code."""
    _report(connect(url, namespace).pause_schedule(name), as_json)


@click.command("resume-schedule", short_help="Let a paused schedule tick again.")
@click.argument("name")
@store_options
def resume_schedule(name: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Let the schedule NAME go on from its next tick. The ticks that passed meanwhile do not run."""
    _report(connect(url, namespace).resume_schedule(name), as_json)


@click.command("trigger-schedule", short_help="Enqueue a schedule's task now.")
@click.argument("name")
@store_options
def trigger_schedule(name: str, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Enqueue the task of the schedule NAME now, and print its id. The ticks stay as they are."""
    task = connect(url, namespace).trigger_schedule(name)
    terminal.answer(as_json, task, task.id)


def _rule(schedule: ScheduleInfo) -> str:
    if schedule.every:
        return f"every {schedule.every:.15g}s"
    return f"{schedule.cron} ({schedule.tz})" if schedule.cron else "unknown"


def _report(schedule: ScheduleInfo, as_json: bool) -> None:
    if schedule.upcoming:
        state = f"next ticks at {when(schedule.upcoming[0])}"
    elif schedule.paused:
        state = "is paused"
    elif schedule.error:
        state = f"cannot fire: {schedule.error}"
    else:
        state = "has no next tick" if schedule.stored else "ticks once a worker that declares it is running"
    terminal.answer(as_json, schedule, f"The schedule {schedule.name!r} {state}.")
