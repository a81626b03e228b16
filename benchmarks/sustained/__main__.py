"""Run producers and workers together at half of their capacity, and report what happens over time.

Each run is saved in the folder as JSON, in place of the last one like it. results.md and chart.svg cover all
that are there. Exits 1 if a run failed, or if a task did not run as it should.
"""

import argparse
import json
import re
import shlex
import signal
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.compare import source_of
from benchmarks.contenders import STORES, SUSTAINED_PEERS, Contender
from benchmarks.environments import ROOT, Failed, say
from benchmarks.results import circumstances
from benchmarks.rig import Options, positive
from benchmarks.servers import Servers
from benchmarks.sustained import chart, measure, report
from benchmarks.sustained.measure import Entrant, Plan
from benchmarks.sustained.mix import PARTS
from benchmarks.versions import versions

_SECONDS = {"mix": 600, "plain": 60}
_WINDOWS = 30


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sustained", description=__doc__)
    add, amount, count = parser.add_argument, positive(float), positive(int)
    peers = ["dibs", *(who.driver for who in SUSTAINED_PEERS)]
    add("--store", nargs="+", choices=list(STORES), help="(all)")
    add("--part", choices=list(PARTS), default="mix", help="the whole mix, or plain tasks beside peers (mix)")
    add("--peer", nargs="+", choices=peers, default=peers, help="who runs the plain part (all)")
    add("--source", nargs="+", metavar="VERSION", help="git revisions or folders, to run at one rate (src)")
    add("--seconds", type=amount, help="of each run (600 for the mix, 60 for plain tasks)")
    add("--rate", type=amount, help="tasks a second, instead of half of the lowest capacity")
    add("--capacity-seconds", type=amount, default=12, help="of the run that measures a capacity (12)")
    add("--capacity-only", action="store_true", help="print the capacities, and stop")
    add("--retention", type=amount, help="seconds that a finished task is kept (30, or a sixth of the run)")
    add("--producers", type=count, default=2, help="processes (2)")
    add("--workers", type=count, default=2, help="(2)")
    add("--concurrency", type=count, default=200, help="slots of each dibs worker (200)")
    add("--quiet", action="store_true", help="give dibs's workers --quiet")
    add(
        "--long-transaction",
        nargs="*",
        type=amount,
        metavar="SECONDS",
        help="on PostgreSQL, hold a snapshot and a transaction id: when, and for how long (30%%, 40%%)",
    )
    add("--timeout", type=amount, default=120, help="seconds that a run may take beyond its length (120)")
    add("--out", type=Path, default=ROOT / "benchmarks" / "results" / "sustained", help="folder")
    add("--here", action="store_true", help="run dibs on this Python, not in an environment like the peers'")
    add("--report", action="store_true", help="measure nothing; print and draw what is there")
    arguments = parser.parse_args()
    held = arguments.long_transaction is not None
    arguments.store = arguments.store or (["postgres"] if held else list(STORES))
    if held and arguments.store != ["postgres"]:
        parser.error("--long-transaction is for --store postgres alone")
    if arguments.rate and arguments.capacity_only:
        parser.error("--rate skips the measurement that --capacity-only asks for")
    try:
        arguments.plan = plan_of(arguments)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def plan_of(arguments: argparse.Namespace) -> Plan:
    seconds = arguments.seconds or _SECONDS[arguments.part]
    windows = max(3, min(_WINDOWS, int(seconds / 2)))
    window, held = seconds / windows, None
    if arguments.long_transaction is not None:
        if len(arguments.long_transaction) not in (0, 2):
            raise ValueError("--long-transaction takes a start and a length, or neither")
        start, length = arguments.long_transaction or (0.3 * seconds, 0.4 * seconds)
        held = round(start / window), round((start + length) / window)
        if not held[0] < held[1] <= windows:
            raise ValueError(
                f"the long transaction must last a window ({window:g} s), and end within the run"
            )
    retention = arguments.retention or min(30, seconds / 6)
    sizes = arguments.producers, arguments.workers
    return Plan(arguments.part, windows, window, retention, *sizes, arguments.timeout, held)


def entrants(arguments: argparse.Namespace, store: str, sources: dict[str, Path]) -> list[Entrant]:
    options = Options(repeat=1, scale=1, timeout=arguments.timeout, here=arguments.here)
    flags = ["--concurrency", str(arguments.concurrency), *["--quiet"] * arguments.quiet]
    about = (
        f"{arguments.concurrency:,} slots, `async def`, {'quiet' if arguments.quiet else 'default logging'}"
    )
    ours = Contender("dibs", "dibs_sustained", store, about, (), 0, settings={"flags": flags})
    found = [
        Entrant(replace(ours, name=name), replace(options, source=source), f"version{number}")
        for number, (name, source) in enumerate(sources.items())
        if "dibs" in arguments.peer
    ]
    peers = [who for who in SUSTAINED_PEERS if who.store == store and who.driver in arguments.peer]
    return found + [Entrant(who, options, who.driver) for who in peers if arguments.part == "plain"]


def compete(arguments: argparse.Namespace, field: list[Entrant], servers: Servers, servers_are: dict) -> bool:
    """Run the entrants of one store, one after another at one rate. Returns whether all went well."""
    plan, capacities, well = arguments.plan, {}, True
    for entrant in [] if arguments.rate else field:
        who = entrant.who
        capacities[who.name] = found = measure.capacity(entrant, plan, servers, arguments.capacity_seconds)
        print(f"Capacity of {who.name} on {STORES[who.store]}: {report.at_capacity(found)}", flush=True)
        say(f"  it kept {found['retained']:,} finished tasks, at a retention of {found['retention']:g} s")
    for entrant in [] if arguments.capacity_only else field:
        who, rate = entrant.who, arguments.rate or min(one["throughput"] for one in capacities.values()) / 2
        say(f"running {who.name} on {STORES[who.store]} at {rate:,.0f} tasks/s for {plan.seconds:g} s")
        run = circumstances(shlex.join(["python", "-m", "benchmarks.sustained", *sys.argv[1:]]))
        run |= {"part": plan.part, "store": who.store, "name": who.name, "about": who.about}
        run |= {"plan": asdict(plan), "rate": rate}
        run |= {"saturated": capacities[who.name]} if capacities else {}
        run |= measure.sustain(entrant, plan, servers, rate)
        run["versions"] = versions(who.driver, entrant.options.interpreter(who.driver)) | servers_are
        words = [plan.part, who.store, who.name, *["long transaction"] * bool(plan.held)]
        name = re.sub(r"\W+", "-", " ".join(words).lower())
        (arguments.out / f"{name}.json").write_text(json.dumps(run, indent=1) + "\n")
        print(report.details(run), flush=True)
        well &= not run["problems"]
    return well


def publish(folder: Path) -> None:
    runs = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    runs.sort(
        key=lambda run: (
            (run["part"], list(STORES).index(run["store"]), bool(run["plan"]["held"])),
            (run["name"] != "dibs", run["name"]),
        )
    )
    summary = report.summary(runs)
    (folder / "results.md").write_text("\n".join([summary, *map(report.details, runs)]))
    (folder / "chart.svg").write_text(chart.svg([run for run in runs if run["part"] == "mix"]))
    print(summary)


def main() -> int:
    arguments, well = parse(), True
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments.out.mkdir(parents=True, exist_ok=True)
    servers_are: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="dibs-versions-") as folder, Servers(servers_are) as servers:
        named = enumerate(arguments.source or [])
        sources = {f"dibs at {one}": source_of(one, Path(folder, str(n))) for n, one in named}
        for store in [] if arguments.report else arguments.store:
            try:
                field = entrants(arguments, store, sources or {"dibs": ROOT / "src"})
                well &= compete(arguments, field, servers, servers_are)
            except Failed as failure:
                say(f"FAILED on {STORES[store]}: {failure}")
                well = False
    if not arguments.capacity_only:
        publish(arguments.out)
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())
