"""python -m tests.chaos --store redis --tasks 100000 --faults 200 --seed 1"""

import shutil
import signal
import sys
import tempfile

import click

from tests.chaos.run import STORES, ResolvedOptions, run


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(STORES), default="sqlite")
@click.option("--tasks", type=click.IntRange(min=1), default=2_000, help="At least this many.")
@click.option("--faults", type=click.IntRange(min=0), default=16)
@click.option("--seed", default=1, help="Fixes the work and the faults, but not their timing.")
@click.option(
    "--credits",
    type=click.IntRange(min=0),
    help="Tasks that use ctx.atomic.  [default: a tenth; on Redis, 0]",
)
@click.option("--unguarded", is_flag=True, help="Remove the token check, to see the checker object.")
def main(store, tasks, faults, seed, credits, unguarded):
    """Strike producers, workers and the store with faults, and check the promise. Exits 1 on a violation."""
    if credits is None:
        credits = 0 if store == "redis" else tasks // 10
    if credits and store == "redis":
        raise click.UsageError("--credits: ctx.atomic needs a SQL store; leave it out on Redis")
    if credits > tasks:
        raise click.UsageError("--credits: they are among the tasks, so raise --tasks")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is cleared away
    folder = tempfile.mkdtemp(prefix="dibs-chaos-")
    report = run(ResolvedOptions(store, tasks, faults, seed, credits, unguarded), folder)
    click.echo(report)
    if report.violations:
        click.echo(f"The store, the histories and the logs are kept in {folder}")
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
