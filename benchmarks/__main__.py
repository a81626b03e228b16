"""Measure dibs beside its peers, and write results.md, results.json and chart.svg.

Figures are merged over those already in the folder, and each says which run it came from.
Exits 1 if a measurement failed; a missed target is only reported.
"""

import argparse
import contextlib
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

from benchmarks import chart, report, workers
from benchmarks.contenders import CONTENDERS, STORES, Contender
from benchmarks.environments import ROOT, Failed, say
from benchmarks.million import PILES, Million
from benchmarks.races import RACES, import_time, install
from benchmarks.results import Results
from benchmarks.rig import Options, interrupted, positive
from benchmarks.servers import Servers
from benchmarks.versions import versions

GROUPS = {"peers": [*RACES, "import"], "workers": ["scaling", *workers.SOLOS], "million": list(PILES)}
DRIVERS = list(dict.fromkeys(who.driver for who in CONTENDERS))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)

    def choice(flag: str, choices: list[str], about: str) -> None:
        more = {"nargs": "+", "action": "extend", "metavar": "NAME", "help": about}
        parser.add_argument(flag, choices=choices, **more)

    rows = [row for group in GROUPS.values() for row in group]
    listed = "; ".join(f"{name} = {' '.join(group)}" for name, group in GROUPS.items())
    choice("--only", [*GROUPS, *rows], f"rows or groups of rows: {listed}")
    choice("--store", list(STORES), " ".join(STORES))
    choice("--peer", DRIVERS, " ".join(DRIVERS))
    add = parser.add_argument
    add("--repeat", type=positive(int), default=3, help="samples of each figure (3)")
    add("--scale", type=positive(float), default=1.0, help="multiplies every size, the million too (1)")
    add(
        "--timeout",
        type=positive(float),
        default=30.0,
        help="seconds a sample; 10 times that a pile (30)",
    )
    add("--out", type=Path, default=ROOT / "benchmarks" / "results", help="folder (benchmarks/results)")
    add("--fresh", action="store_true", help="forget the earlier figures")
    add("--here", action="store_true", help="run dibs on this Python, not in an environment like the peers'")
    add("--report", action="store_true", help="measure nothing; print and draw what is there")
    arguments = parser.parse_args()
    arguments.only = {row for name in arguments.only or rows for row in GROUPS.get(name, [name])}
    arguments.store = [store for store in STORES if store in (arguments.store or STORES)]
    arguments.peer = arguments.peer or DRIVERS
    if "dibs" not in arguments.peer:
        arguments.only &= set(GROUPS["peers"])
    return arguments


def measure(arguments: argparse.Namespace, results: Results) -> None:
    options = Options(arguments.repeat, arguments.scale, arguments.timeout, arguments.here)
    rows, stores = arguments.only, arguments.store
    chosen = [who for who in CONTENDERS if who.driver in arguments.peer and who.store in stores]
    heats = [(row, who) for row in RACES if row in rows for who in chosen if row in who.rows]
    imports = [name for name in ("dibs", "Huey") if "import" in rows and name.lower() in arguments.peer]
    drivers = [who.driver for _, who in heats] + [name.lower() for name in imports]
    drivers += ["dibs"] if rows - set(GROUPS["peers"]) else []
    if not drivers:
        sys.exit("benchmarks: none of those peers has one of those rows on those stores; see --help")

    words = [word for word in sys.argv[1:] if not word.endswith(str(arguments.out))]
    found = results.begin(shlex.join(["benchmarks/run", *(w for w in words if w != "--out")]), options.scale)
    for driver in dict.fromkeys(drivers):
        # A failure comes up again at its first measurement, and is recorded there.
        with contextlib.suppress(Failed, OSError):
            found |= versions(driver, options.interpreter(driver))

    with Servers(found) as servers:
        # Every contender has a turn before any has a second, so that a slow minute falls on all alike.
        for turn in range(options.repeat):
            for row, who in reversed(heats) if turn % 2 else heats:
                with results.attempt(who.store, (row, who.name)):
                    results.add(row, who.store, who.name, race(row, who, servers, options))
            for name in imports:
                with results.attempt("", ("import", name)):
                    results.add("import", "", name, import_time(name.lower(), options))
            for store in stores:
                measure_workers(store, rows, servers, results, options)
        for store in stores:
            Million(store, servers, results, options).run([kind for kind in PILES if kind in rows])


def race(row: str, who: Contender, servers: Servers, options: Options) -> float:
    template = "template1"
    if who.store == "postgres":
        template = servers.template(who.driver, partial(install, who, options))
    with servers.fresh(who.store, template) as place:
        return RACES[row](who, place.url, options)


def measure_workers(store: str, rows: set[str], servers: Servers, results: Results, options: Options) -> None:
    for count, name in [(1, "1 worker"), (4, "4 workers")] if "scaling" in rows else []:
        with results.attempt(store, ("scaling", name)), servers.fresh(store) as place:
            results.add("scaling", store, name, workers.napping(store, place.url, options, count))
    for row, solo in workers.SOLOS.items():
        if row in rows:
            with results.attempt(store, (row, "dibs")), servers.fresh(store) as place:
                results.add(row, store, "dibs", solo(store, place.url, options))


def interrupt(*_: object) -> None:
    interrupted.set()
    raise KeyboardInterrupt


def main() -> int:
    arguments = parse()
    if sys.platform != "linux":
        sys.exit("benchmarks: they find and weigh processes through /proc, so they need Linux")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.fresh:
        (arguments.out / "results.json").unlink(missing_ok=True)
    results = Results(arguments.out / "results.json")
    try:
        if not arguments.report:
            measure(arguments, results)
    except KeyboardInterrupt:
        say("interrupted; the figures so far are kept")
        results.failed = True
    table = report.markdown(results)
    (arguments.out / "results.md").write_text(table)
    (arguments.out / "chart.svg").write_text(chart.svg(results))
    print(table)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
