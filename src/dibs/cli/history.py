"""`dibs history`."""

from __future__ import annotations

from datetime import timedelta
from itertools import dropwhile
from typing import get_args

import click

from dibs.cli import terminal
from dibs.cli.connecting import connect
from dibs.cli.shared import store_options
from dibs.cli.tables import table
from dibs.cli.terminal import span, when
from dibs.client import admin


@click.command(short_help="Show throughput, failures and waits over time.")
@click.option("--period", type=click.Choice(get_args(admin.Period)), default="day", show_default=True)
@click.option("--queue", metavar="QUEUE", help="Only the tasks on this queue.")
@store_options
def history(
    period: admin.Period, queue: str | None, url: str | None, namespace: str | None, as_json: bool
) -> None:
    """Show the last hour by the minute, the last day by the quarter hour, or the last week by the hour.

    SAMPLED is how much of each row a worker was there to record.
    """
    whole = admin.stats_history(connect(url, namespace), period)
    series = whole if queue is None else whole.of_queue(queue)
    buckets = list(dropwhile(lambda bucket: not (bucket.observed or bucket.started), series.buckets))
    if as_json or not (buckets or series.gaps):
        terminal.answer(as_json, series, f"No worker has recorded anything in the last {period}.")
        return
    if buckets:
        headers = ("FROM", "SAMPLED", "STARTED", "COMPLETED", "RETRIED", "DEAD", "WAIT", "RUN")
        table(headers, list(map(_row, buckets)), optional=("RUN", "STARTED", "RETRIED"))
    for gap in series.gaps:
        end = gap.start + timedelta(seconds=gap.seconds)
        counts = f" In that time, {gap.completed:,} completed and {gap.dead_letter:,} became dead letters."
        counts = counts if gap.completed or gap.dead_letter else ""
        terminal.say(f"No worker took samples from {when(gap.start)} to {when(end)}.{counts}")


def _row(bucket: admin.Activity) -> tuple[object, ...]:
    counts = bucket.started, bucket.completed, bucket.retried, bucket.dead_letter
    shown = counts if bucket.observed or any(counts) else ("-",) * len(counts)
    times = span(bucket.mean_wait) or "-", span(bucket.mean_run) or "-"
    return when(bucket.start), f"{bucket.observed / bucket.seconds:.0%}", *shown, *times
