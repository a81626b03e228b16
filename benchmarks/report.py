"""The results as Markdown."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.contenders import CONTENDERS, STORES
from benchmarks.results import Results
from benchmarks.targets import ROWS, TARGETS, Target

Series = dict[str, Any]


def number(value: float) -> str:
    return (
        f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"
    )


def middle(series: Series) -> float:
    return statistics.median(series["samples"])


def groups(results: Results) -> list[tuple[str, str, list[Series]]]:
    """The series of each row and store that has any, with dibs first."""
    found = []
    for row in ROWS:
        for store in [*STORES, ""]:
            members = [series for key, series in results.series.items() if key[:2] == (row, store)]
            if members:
                found.append((row, store, sorted(members, key=lambda s: (s["who"] != "dibs", s["who"]))))
    return found


def markdown(results: Results) -> str:
    verdicts = [line for target in TARGETS if (line := _verdict(target, results))]
    figures = [
        [
            ROWS[row].title,
            STORES.get(store, ""),
            series["who"],
            _figure(series),
            ROWS[row].unit,
            series["run"],
        ]
        for row, store, members in groups(results)
        for series in members
    ]
    settings = {
        (c.name, c.about, "kept" if c.keep else "it can keep none"): None
        for c in CONTENDERS
        if (c.keep or c.rival) and any((row, c.store, c.name) in results.series for row in c.rows)
    }
    runs = [
        f"- Run {name}: `{run['command']}` at {run['began']}, commit {run['commit']}; the pile is "
        f"{round(1_000_000 * run['scale']):,} tasks. {run['hardware']}, load {run['load']} at the start. "
        + ", ".join(f"{what} {version}" for what, version in run["versions"].items())
        + "."
        for name, run in results.used_runs().items()
    ]
    parts = [
        "## Targets",
        table(["work", "store", "dibs", "against", "result", "target", "met", "run"], verdicts),
        "Medians, with the lowest and highest sample. A ratio across runs is only a guide.",
        "## All figures",
        table(["work", "store", "of", "median (range)", "unit", "run"], figures),
        "## Settings",
        table(["queue", "settings", "results"], settings),
        "Redis runs without persistence and PostgreSQL at stock settings, on loopback.",
        "\n".join(runs),
    ]
    return "\n\n".join(parts) + "\n"


def _verdict(target: Target, results: Results) -> list[str] | None:
    row = ROWS[target.row]
    wanted = [*((target.row, who) for who in target.ours), *target.theirs]
    found = {cell: results.series.get((cell[0], target.store, cell[1])) for cell in wanted}
    ours = [series for cell in wanted[: len(target.ours)] if (series := found[cell])]
    theirs = [series for cell in target.theirs if (series := found[cell])]
    if not ours:
        return None
    gaps = [f"{who} not measured" for (_, who), series in found.items() if not series]
    gaps += [f"{series['who']} FAILED" for series in ours + theirs if series["failures"]]
    mine = max(ours, key=lambda series: middle(series) if series["samples"] else float("inf"))
    measured = [series for series in theirs if series["samples"]]
    best = (min if row.unit == "ms" else max)(measured, key=middle, default=None)
    unit = f" {row.unit}".replace(" x", "x").replace(" %", "%") if target.kind == "excess" else "x"
    more = " more" if target.kind == "excess" and target.theirs else ""
    result = met = ""
    if mine["samples"] and (best or not target.theirs):
        score = target.score(middle(mine), middle(best) if best else 0)
        result, met = number(score) + unit + more, "yes" if target.met(score) else "**no**"
    runs = sorted({series["run"] for series in ours + theirs}, key=int)
    return [
        f"{row.title}, {row.unit}",
        STORES.get(target.store, ""),
        _figure(mine) if mine["who"] == "dibs" else f"{mine['who']}: {_figure(mine)}",
        f"{best['who']}: {_figure(best)}" if best else "",
        result,
        f"{'at least' if target.kind == 'speed' else 'at most'} {target.bound:,g}{unit}{more}",
        "; ".join(gaps if met != "**no**" else [met, *gaps]) or met,
        runs[0] if len(runs) == 1 else f"across {', '.join(runs)}",
    ]


def _figure(series: Series) -> str:
    samples, failures = series["samples"], series["failures"]
    parts = [number(middle(series))] if samples else []
    if len(samples) > 1:
        parts.append(f"({number(min(samples))} to {number(max(samples))})")
    if failures:
        reason = failures[-1].replace("`", "'")
        parts.append(f"**FAILED** {len(failures)} of {len(samples) + len(failures)}: `{reason}`")
    return " ".join(parts)


def table(head: list[str], lines: Iterable[Iterable[str]]) -> str:
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
