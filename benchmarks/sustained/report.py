"""Sustained runs as Markdown."""

from typing import Any

from benchmarks.contenders import STORES
from benchmarks.report import number, table
from benchmarks.sustained.figures import CPU, P99_GROWTH, STORAGE_GROWTH

Run = dict[str, Any]

_KEPT_UP = 0.9  # of the offered rate
_LONGEST_P99 = 5_000  # ms
_COLUMNS = ["tasks/s", "p50, ms", "p99, ms", "CPU for each task, µs (producers + workers + server)"]


def title(run: Run) -> str:
    name = "" if (run["part"], run["name"]) == ("mix", "dibs") else f", {run['name']}"
    return f"{STORES[run['store']]}{name}"


def summary(runs: list[Run]) -> str:
    """A table for each part, with a row for each run or each of its periods."""
    tables = []
    for part, heading in (("mix", "The mix"), ("plain", "Plain tasks")):
        rows = [
            [
                title(run) + (f", {name} a long transaction" if name else ""),
                _shown(run.get("saturated", {}).get("throughput")),
                *_cells(period),
                _shown(period["storage"] / 1e6),
                *_verdicts(period, run["rate"]),
            ]
            for run in runs
            if run["part"] == part
            for name, period in run["periods"].items()
        ]
        head = [
            "run",
            "capacity, tasks/s",
            *_COLUMNS,
            "peak storage, MB",
            "storage levels off",
            "p99 levels off",
        ]
        tables += [f"## {heading}", table(head, rows)] if rows else []
    failures = [f"**FAILED** on {title(run)}: {problem}." for run in runs for problem in run["problems"]]
    return "\n\n".join(tables + failures) + "\n"


def details(run: Run) -> str:
    """One run, window by window."""
    rows = [
        [
            f"{window['to']:.0f}",
            *_cells(window),
            _shown(window["max"]),
            _shown(window["storage"] / 1e6),
            f"{window['retained']:,}",
            _shown(window["memory"] / 1e6),
        ]
        for window in run["windows"]
    ]
    head = ["until, s", *_COLUMNS, "longest wait, ms", "storage, MB", "finished and kept", "workers, MB"]
    plan = run["plan"]
    shares = [f"{kind} {count / run['tasks']:.1%}" for kind, count in run["starts"].items() if count]
    others = [
        f"{kind} {_shown(waits['p50'])} and {_shown(waits['p99'])}"
        for kind, waits in run["other_waits"].items()
        if waits["p50"] is not None
    ]
    versions = ", ".join(f"{what} {version}" for what, version in run["versions"].items())
    notes = [
        f"{run['rate']:,.0f} tasks a second were offered by {plan['producers']} producers to "
        f"{plan['workers']} workers ({run['about']}), with a retention of {plan['retention']:.3g} s.",
        *([f"Its capacity was {at_capacity(run['saturated'])}."] if "saturated" in run else []),
        f"Starts, as shares of the {run['tasks']:,} tasks: {', '.join(shares)}.",
        *([f"Other waits, p50 and p99 in ms: {'; '.join(others)}."] if others else []),
        "**FAILED**: " + "; ".join(run["problems"]) if run["problems"] else "Every task ran as it should.",
        f"`{run['command']}` at {run['began']}, commit {run['commit']}. {run['hardware']}, "
        f"load {run['load']} at the start. {versions}.",
    ]
    return "\n\n".join([f"### {title(run)}: {run['part']}", table(head, rows), "\n".join(notes)]) + "\n"


def at_capacity(capacity: dict[str, Any]) -> str:
    return f"{capacity['throughput']:,.0f} tasks a second, with {_cpu(capacity)} µs of CPU for each"


def _verdicts(period: dict[str, Any], rate: float) -> list[str]:
    """A queue that falls behind catches up once the arrivals stop, so its last waits would look level."""
    kept_up = period["throughput"] >= _KEPT_UP * rate and (period["p99"] or 0) <= _LONGEST_P99
    return [
        _level(period["storage_growth"], STORAGE_GROWTH),
        _level(period["p99_growth"], P99_GROWTH) if kept_up else f"**no**: behind {number(rate)} tasks/s",
    ]


def _cells(period: dict[str, Any]) -> list[str]:
    return [*(_shown(period[name]) for name in ("throughput", "p50", "p99")), _cpu(period)]


def _cpu(period: dict[str, Any]) -> str:
    shares = [period[name] for name in CPU]
    return "" if None in shares else f"{sum(shares):,.0f} ({' + '.join(f'{one:,.0f}' for one in shares)})"


def _shown(value: float | None) -> str:
    return "" if value is None else number(value)


def _level(growth: float | None, bound: float) -> str:
    return "" if growth is None else f"{'yes' if growth <= bound else '**no**'} ({growth:.2f}x)"
