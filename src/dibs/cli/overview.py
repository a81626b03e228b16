"""The commands that look at a whole namespace."""

from __future__ import annotations

import time

import click

from dibs import Client, Figures, Stats, Status
from dibs.cli import terminal
from dibs.cli.connecting import connect, missing_file
from dibs.cli.pause_signal import describe_pause
from dibs.cli.shared import DURATION, store_options
from dibs.cli.tables import table
from dibs.cli.terminal import span, when

_COUNTED = {
    "WAITING": Status.WAITING,
    "RUNNING": Status.RUNNING,
    "COMPLETED": Status.COMPLETED,
    "DEAD": Status.DEAD_LETTER,
    "CANCELLED": Status.CANCELLED,
    "SKIPPED": Status.UPSTREAM_FAILED,
}


@click.command(short_help="Count tasks by status, queue and name.")
@click.option("--watch", is_flag=True, help="Keep the figures up to date until Ctrl-C.")
@click.option("--every", type=DURATION, default="1", show_default=True, help="How often, with --watch.")
@store_options
def stats(watch: bool, every: float, url: str | None, namespace: str | None, as_json: bool) -> None:
    """Count tasks by status, queue and name, with how long they wait and run."""
    client, before = connect(url, namespace), None
    wanted = click.get_current_context().with_resource(Client(url, namespace=namespace))
    while True:
        # An empty store stands in for a SQLite file only until that is there.
        found = (client if client.url == wanted.url or missing_file(wanted) else wanted).stats()
        if as_json:
            terminal.emit(found)
        else:
            if watch:
                click.clear()
                terminal.say(f"{when(found.at)}{_completion_rate(before, found)}", "")
            print_stats(found)
        if not watch:
            return
        before = found
        time.sleep(max(every, 0.05))


def _completion_rate(before: Stats | None, now: Stats) -> str:
    if before is None or now.at <= before.at:
        return ""
    rate = (now.totals.completed - before.totals.completed) / (now.at - before.at).total_seconds()
    return f"  {rate:,.1f} completed a second"


def print_stats(found: Stats) -> None:
    table(("STATUS", "TASKS"), found.counts.items())
    if found.lanes:
        terminal.say("")
        table(
            ("QUEUE", "NAME", "READY", "DELAYED", *_COUNTED, "OLDEST", "WAIT", "RUN"),
            [(lane.queue, lane.name, *_figures(lane)) for lane in found.lanes],
            optional=("WAIT", "SKIPPED", "CANCELLED", "RUN", "OLDEST", "WAITING", "DELAYED"),
        )
        totals = found.totals
        terminal.say(
            "",
            f"So far: {totals.started:,} started, {totals.completed:,} completed, "
            f"{totals.retried:,} retried, {totals.recovered:,} recovered, "
            f"{terminal.counted(totals.stale, 'stale write')} refused.",
        )
    terminal.say(*(f"Paused: {describe_pause(pause.queue, pause.name)}." for pause in found.pauses))


def _figures(lane: Figures) -> tuple[object, ...]:
    times = (lane.oldest_age, lane.durations.mean_wait, lane.durations.mean_run)
    counts = (lane.counts[status] for status in _COUNTED.values())
    return lane.ready, lane.delayed, *counts, *(span(seconds) or "-" for seconds in times)


@click.command()
@store_options
def workers(url: str | None, namespace: str | None, as_json: bool) -> None:
    """List the live workers and their handlers."""
    live = connect(url, namespace).workers()
    if as_json or not live:
        terminal.answer(as_json, live, "No live workers. Start one with: dibs worker MODULE:APP")
        return
    rows = [
        (
            worker.name,
            "starting"
            if worker.starting
            else f"{worker.running}/{worker.concurrency * max(worker.processes, 1)}",
            worker.processes,
            "all" if worker.queues is None else ", ".join(worker.queues),
            when(worker.started_at),
            when(worker.seen_at),
            ", ".join(worker.names),
        )
        for worker in live
    ]
    headers = ("WORKER", "BUSY", "PROCESSES", "QUEUES", "STARTED", "SEEN", "HANDLERS")
    table(headers, rows, optional=("STARTED", "PROCESSES", "SEEN"))
