"""python -m tests.chaos --store redis --tasks 1000000 --faults 2000"""

import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos import network
from tests.chaos.history import MIXED
from tests.chaos.report import judge
from tests.chaos.run import STORES, ResolvedOptions, run


@click.command(context_settings={"show_default": True})
@click.option("--store", type=click.Choice(STORES), default="sqlite")
@click.option("--tasks", type=click.IntRange(min=1), default=2_000, help="At least this many.")
@click.option("--faults", type=click.IntRange(min=0), default=21)
@click.option("--seed", default=1, help="Fixes the work and the faults, but not their timing.")
@click.option(
    "--batches",
    type=click.IntRange(min=1),
    help=f"Each has {MIXED} tasks of every shape, and plain ones for the rest.  [default: about one a fault]",
)
@click.option("--no-partitions", is_flag=True, help="Do without test hosts, which need Linux and root.")
@click.option("--unguarded", is_flag=True, help="Remove the token check, to see the checker object.")
@click.option("--keep", is_flag=True, help="Keep the evidence even if it shows no violation.")
@click.option(
    "--check",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Run nothing, and check again the evidence that a run has left in this folder.",
)
def main(store, tasks, faults, seed, batches, no_partitions, unguarded, keep, check):
    """Strike producers, workers and the store with faults, and check the promise. Exits 1 on a violation."""
    if check:
        if not (check / "facts.json").exists():
            raise click.UsageError(f"--check: no run has saved its evidence in {check}")
        click.echo(report := judge(check))
        sys.exit(bool(report.violations))
    if store != "sqlite" and not no_partitions and (obstacle := network.obstacle()):
        raise click.UsageError(
            f"network partitions cannot be made here: {obstacle}. To run without them, give --no-partitions"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is cleared away
    folder = tempfile.mkdtemp(prefix="dibs-chaos-")
    click.echo(f"The evidence and the logs go in {folder}", err=True)
    options = ResolvedOptions(store, tasks, faults, seed, not no_partitions, unguarded, batches)
    click.echo(report := run(options, folder, lambda line: click.echo(line, err=True)))
    if report.violations or keep:
        click.echo(f"To check the evidence again: python -m tests.chaos --check {folder}")
    else:
        shutil.rmtree(folder)
    sys.exit(bool(report.violations))


if __name__ == "__main__":
    main()
