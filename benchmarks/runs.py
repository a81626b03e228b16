"""Measure what steps, log lines, streams and `Continue` cost, each as a ratio in the same run.

The worker is that of `benchmarks.scheduling`, with 200 slots.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks import races
from benchmarks.contenders import STORES, Contender
from benchmarks.environments import Failed, say
from benchmarks.rig import Options, Rig
from benchmarks.scheduling import drain, template
from benchmarks.servers import Place, Servers
from benchmarks.workloads import SLOTS

# DBOS's best differs between machines, so each of these is measured, and the quickest counts.
DBOS_SETTINGS = [
    {"handler": "function", "slots": 2, "poll": 0.002},
    {"handler": "function", "slots": 8, "poll": 0.01},
    {"handler": "function", "slots": 32, "poll": 0.01},
    {"handler": "coroutine", "slots": 16, "poll": 0.01},
]


class Figure(NamedTuple):
    """Seconds. CPU time is that of the worker's processes and the server's together."""

    wall: float
    cpu: float | None = None


class Row(NamedTuple):
    title: str  # `size` and `tenth` are filled in
    figure: str
    against: str
    target: str
    samples: tuple[str, ...]  # the measurements that give those two figures


def _against_plain(title: str, handler: str, target: str) -> Row:
    return Row(f"{title}, against a plain task", handler, "plain", target, ("plain", handler))


ROWS = {
    "steps": _against_plain("five `astep` calls", "steps", "10x"),
    "blocking-steps": _against_plain("five `step` calls in a plain `def`", "blocking_steps", "none"),
    "dbos": Row("five steps in DBOS, against dibs", "dbos", "steps", "at least {dbos}x", ("steps", "dbos")),
    "lines": _against_plain("five log lines", "lines", "3x"),
    "chunks": _against_plain("five chunks", "chunks", "3x"),
    "resume": Row("passing a stored step, against running it", "passed", "ran", "0.1x", ("resume",)),
    "continue": Row("{size:,} turns with `Continue`, against {tenth:,}", "long", "short", "12x", ("turns",)),
    "stream": Row("from `emit` to a reader, against pickup", "emit", "pickup", "2x", ("latency",)),
    "result": Row("from completion to `result()`, against pickup", "result", "pickup", "2x", ("latency",)),
}
DBOS_TARGETS = {"postgres": 15, "sqlite": 50}


def contender(store: str, handler: str) -> Contender:
    return Contender(
        "dibs", "dibs_runs", store, "", (), 0, settings={"workload": "plain", "handler": handler}
    )


def drained(handler: str, store: str, place: Place, options: Options, size: int) -> dict[str, Figure]:
    # Plain tasks are so quick that it takes more of them to outweigh the worker's first calls.
    total = 5 * size if handler == "plain" else size
    cost = drain(contender(store, handler), place, options, total, total)
    return {handler: Figure(cost.wall, cost.cpu)}


def conversation(name: str, store: str, place: Place, options: Options, size: int) -> dict[str, Figure]:
    cost = drain(contender(store, "conversation"), place, options, size // 10 if name == "short" else size, 1)
    return {name: Figure(cost.wall, cost.cpu)}


def resume(store: str, place: Place, options: Options, size: int) -> dict[str, Figure]:
    """Each figure is for all the steps of one task, and includes its claim."""
    total, figures = min(SLOTS, size), {}
    with Rig(contender(store, "resumed"), place.url, options, total) as rig:
        worker = rig.start_worker()
        rig.ask("store", total)
        rig.await_marks("ready")
        for passes, (name, start) in enumerate([("ran", "go"), ("passed", "resume")], 1):
            if name == "passed":
                rig.until(lambda: rig.ask("signal_all"), "the wait for every task to suspend", 0.05)
            before = worker.cpu() + place.cpu()
            began = rig.ask(start)
            ended, _ = rig.await_marks("passed", passes)[-1]
            figures[name] = Figure((ended - began) / total, (worker.cpu() + place.cpu() - before) / total)
        rig.until(lambda: rig.ask("completed") == total, "the wait for every task to complete", 0.05)
    return figures


def latency(store: str, place: Place, options: Options, size: int) -> dict[str, Figure]:
    with Rig(contender(store, "timed"), place.url, options) as rig:
        rig.start_worker()
        rig.ask("go")
        rig.ask("latencies", 3)  # These start the listeners.
        medians = rig.ask("latencies", max(size // 50, 3))
    return dict(zip(("pickup", "emit", "result"), map(Figure, medians), strict=True))


def dbos(settings: dict, store: str, place: Place, options: Options, size: int) -> dict[str, Figure]:
    who = Contender("DBOS", "dbos", store, "", (), size // 10, settings=settings)
    name = "dbos, {handler}, {slots} slots".format_map(settings)
    return {name: Figure(1 / races.drain(who, place.url, replace(options, here=False)))}


MEASUREMENTS = {
    **{name: [partial(drained, name)] for name in ("plain", "steps", "blocking_steps", "lines", "chunks")},
    "turns": [partial(conversation, "short"), partial(conversation, "long")],
    "resume": [resume],
    "latency": [latency],
    "dbos": [partial(dbos, settings) for settings in DBOS_SETTINGS],
}


def measure(store: str, rows: list[Row], servers: Servers, options: Options, size: int) -> dict[str, Figure]:
    """Return the median of each figure. A measurement that fails is reported, and left out."""
    names = list(dict.fromkeys(name for row in rows for name in row.samples))
    samples: dict[str, dict[str, list[Figure]]] = {name: defaultdict(list) for name in names}
    for turn in range(options.repeat):
        # The order alternates, so that a slow minute falls on all alike.
        for name in list(samples)[:: -1 if turn % 2 else 1]:
            try:
                for sample in MEASUREMENTS[name]:
                    schema = "template1" if name == "dbos" else template(servers, store, options, "new")
                    with servers.fresh(store, schema) as place:
                        figures = sample(store, place, options, size)
                    for key, figure in figures.items():
                        cpu = f", {figure.cpu * 1e6:,.0f} µs of CPU" if figure.cpu else ""
                        say(f"{STORES[store]}, {key}: {figure.wall * 1e6:,.0f} µs{cpu}")
                        samples[name][key].append(figure)
            except Failed as failure:
                say(f"{STORES[store]}, {name}: failed: {failure}")
                del samples[name]
    medians = {key: median(found) for figures in samples.values() for key, found in figures.items()}
    if "dbos" in samples:
        medians["dbos"] = min(medians[key] for key in samples["dbos"])
    return medians


def median(figures: list[Figure]) -> Figure:
    walls, cpus = zip(*figures, strict=True)
    return Figure(statistics.median(walls), None if None in cpus else statistics.median(cpus))


def cells(ours: Figure | None, theirs: Figure | None) -> list[str]:
    if not (ours and theirs):
        return ["**failed**", "", ""]
    cpu = f"{ours.cpu / theirs.cpu:.2f}x" if ours.cpu and theirs.cpu else ""
    return [f"{ours.wall * 1e3:,.3f} / {theirs.wall * 1e3:,.3f}", f"{ours.wall / theirs.wall:.2f}x", cpu]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.runs", description=__doc__)
    parser.add_argument("--store", nargs="+", choices=list(STORES), default=list(STORES))
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS), help="rows")
    parser.add_argument("--size", type=int, default=2_000, help="tasks or turns in a sample (2,000)")
    parser.add_argument("--repeat", type=int, default=3, help="samples of each figure (3)")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for a sample (120)")
    arguments = parser.parse_args()
    if arguments.size < 10 or arguments.repeat < 1:
        parser.error("the size must be at least 10, and the repeats at least 1")
    options, size = Options(arguments.repeat, scale=1, timeout=arguments.timeout, here=True), arguments.size

    table, failed = ["| measure | store | ms | wall time | CPU | target |", "| --- " * 6 + "|"], False
    with Servers({}) as servers:
        for store in arguments.store:
            rows = [ROWS[name] for name in arguments.only if name != "dbos" or store in DBOS_TARGETS]
            figures = measure(store, rows, servers, options, size)
            for row in rows:
                failed |= not {row.figure, row.against} <= figures.keys()
                title = row.title.format(size=size, tenth=size // 10)
                found = cells(figures.get(row.figure), figures.get(row.against))
                target = row.target.format(dbos=DBOS_TARGETS.get(store))
                table.append(f"| {' | '.join([title, STORES[store], *found, target])} |")
    print(*table, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
