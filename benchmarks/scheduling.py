"""Measure what limits, edges, keys and lanes cost, each as a ratio to a simpler workload in the same run.

One worker with 200 slots drains a filled store. The handler is an `async def`, and its result is kept.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare import source_of
from benchmarks.contenders import STORES, Contender
from benchmarks.environments import ROOT, Failed, say
from benchmarks.races import install
from benchmarks.rig import Options, Rig
from benchmarks.servers import Place, Servers
from benchmarks.workloads import WORKLOADS
from tests.support.format_one import COMMIT

RELEASE = "release"  # the plain workload, on the released version


class Row(NamedTuple):
    title: str  # `size` and `tenfold` are filled in
    target: float
    against: str = "plain"


ROWS = {
    "plain": Row("plain tasks, against the release", 1, RELEASE),
    "limit": Row("one limit with room", 3),
    "full-limit": Row("one saturated limit, of 100", 3),
    "tenants": Row("500 tenant limits with room", 3),
    "full-tenants": Row("500 saturated tenant limits, of 1", 3),
    "two-limits": Row("a tenant limit of 2 and a shared one of 100", 3),
    "parents": Row("parents, each with one dependent", 3),
    "fair": Row("`fair` over {size:,} keys", 3),
    "order": Row("`order` over {size:,} keys", 3),
    "debounce": Row("`debounce` over {size:,} keys", 3),
    "queues": Row("2,000 queues, against one", 2),
    "names": Row("2,000 names, against one", 2),
    "limit-queues": Row("one saturated limit over 2,000 queues, against one queue", 2, "full-limit"),
    "many-keys": Row("{tenfold:,} fair keys, against 100", 2, "few-keys"),
    "paused": Row("beside a larger lane that is paused", 2),
    "unserved": Row("beside a larger lane that no worker serves", 2),
}


class Cost(NamedTuple):
    """Seconds for each task. CPU time is that of dibs's processes and the server's together."""

    wall: float
    cpu: float
    enqueue_cpu: float


def contender(store: str, workload: str) -> Contender:
    return Contender("dibs", "dibs_scheduling", store, "", (), 0, settings={"workload": workload})


def template(servers: Servers, store: str, options: Options, name: str) -> str:
    """The PostgreSQL database that has this version's schema installed."""
    prepare = partial(install, contender(store, "plain"), options)
    return servers.template(name, prepare) if store == "postgres" else ""


def drain(who: Contender, place: Place, options: Options, size: int, total: int) -> Cost:
    """Store a workload of this `size`, and run it until `total` tasks have completed."""
    with Rig(who, place.url, options, total) as rig:
        worker = rig.start_worker()
        before = place.cpu()
        enqueues, producer_cpu = rig.ask("store", size)
        enqueue_cpu = producer_cpu + place.cpu() - before
        rig.await_marks("ready")

        before = worker.cpu() + place.cpu()
        began = rig.ask("go")
        # The store is not polled while it is busy with the work.
        rig.await_marks("last")
        ended = rig.until(lambda: rig.ask("last_is_recorded"), "the wait for the last result", 0.002)
        cpu = worker.cpu() + place.cpu() - before
        rig.until(lambda: rig.ask("completed") == total, f"the wait for {total:,} completed tasks", 0.05)
    return Cost((ended - began) / total, cpu / total, enqueue_cpu / enqueues)


def measure(
    store: str, workloads: list[str], servers: Servers, options: Options, release: Path, size: int
) -> dict[str, list[Cost]]:
    """Return the samples of each workload. One that fails is reported, and left out."""
    samples: dict[str, list[Cost]] = {name: [] for name in workloads}
    for turn in range(options.repeat):
        # The order alternates, so that a slow minute falls on all alike.
        for name in list(samples)[:: -1 if turn % 2 else 1]:
            old = name == RELEASE
            own, workload = (replace(options, source=release), "plain") if old else (options, name)
            total = round(size * WORKLOADS[workload].measured)
            try:
                with servers.fresh(store, template(servers, store, own, "old" if old else "new")) as place:
                    cost = drain(contender(store, workload), place, own, size, total)
            except Failed as failure:
                say(f"{STORES[store]}, {name}: failed: {failure}")
                del samples[name]
            else:
                wall, cpu, enqueue = (f"{seconds * 1e6:,.0f} µs" for seconds in cost)
                say(f"{STORES[store]}, {name}: {wall} a task, {cpu} of CPU, {enqueue} of CPU to enqueue")
                samples[name].append(cost)
    return samples


def cells(ours: list[Cost] | None, theirs: list[Cost] | None) -> list[str]:
    if not (ours and theirs):
        return ["**failed**", "", "", ""]
    mine, other = (Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in (ours, theirs))
    return [f"{1 / mine.wall:,.0f}", *(f"{a / b:.2f}x" for a, b in zip(mine, other, strict=True))]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scheduling", description=__doc__)
    parser.add_argument("--store", nargs="+", choices=list(STORES), default=list(STORES))
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS), help="rows")
    parser.add_argument("--size", type=int, default=10_000, help="tasks or keys in a sample (10,000)")
    parser.add_argument("--repeat", type=int, default=3, help="samples of each figure (3)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a sample (120)")
    parser.add_argument("--source", default=str(ROOT / "src"), help="a git revision or a folder (src)")
    arguments = parser.parse_args()
    if arguments.size < 2 or arguments.size % 2 or arguments.repeat < 1:
        parser.error("the size must be even, and the size and the repeats positive")
    size, rows = arguments.size, {name: ROWS[name] for name in arguments.only}
    workloads = list(dict.fromkeys(one for name, row in rows.items() for one in (row.against, name)))

    table = ["| workload | store | tasks/s | wall time | CPU | CPU to enqueue | target |", "| --- " * 7 + "|"]
    failed = False
    with tempfile.TemporaryDirectory(prefix="dibs-versions-") as folder, Servers({}) as servers:
        source = source_of(arguments.source, Path(folder, "new"))
        release = source_of(COMMIT, Path(folder, "old")) if RELEASE in workloads else source
        options = Options(arguments.repeat, scale=1, timeout=arguments.timeout, here=True, source=source)
        for store in arguments.store:
            samples = measure(store, workloads, servers, options, release, size)
            failed |= len(samples) < len(workloads)
            for name, row in rows.items():
                title = row.title.format(size=size, tenfold=10 * size)
                figures = cells(samples.get(name), samples.get(row.against))
                table.append(f"| {' | '.join([title, STORES[store], *figures])} | {row.target}x |")
    print(*table, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
