import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks.sustained import figures, mix, report
from benchmarks.sustained.figures import Sample, Tally
from benchmarks.sustained.mix import Kind

ROOT = Path(__file__).parents[2]


def samples(*storage):
    """One for each second from 100, between which the workers use half of a core."""
    return [Sample(100 + n, 0, n / 2, 0, size, 0, 0) for n, size in enumerate(storage)]


def test_arrivals_have_the_stated_rate_shares_tenants_and_size():
    coming = mix.arrivals("mix", producer=1, producers=2, began=1.8e9, rate=1_000)
    arrivals = list(itertools.islice(coming, 9_700))
    starts = [kind for arrival in arrivals for kind in mix.STARTS[arrival.kind]]
    assert sum(kind in mix.TASKS for kind in starts) == 10_000
    assert [starts.count(kind) for kind in (Kind.RETRY, Kind.STEPPED, Kind.DEPENDENT)] == [500, 1_000, 100]
    assert arrivals[-1].due - 1.8e9 == pytest.approx(20, rel=0.05)
    assert 990 <= len({arrival.tenant for arrival in arrivals}) <= 1_000
    assert len(json.dumps(arrivals[-1].payload(), separators=(",", ":"))) == pytest.approx(1_000, abs=30)


def test_a_wait_counts_in_the_window_where_the_task_was_due_and_a_retry_counts_apart():
    taken = samples(1, 1, 1)
    records = [(0, Kind.PLAIN, 100.5, 101.5), (1, Kind.FAILING, 101, 101.25), (1, Kind.RETRY, 101, 102.75)]
    run = figures.of_run(Tally(records, taken), taken, None)
    assert [(window["throughput"], window["p99"]) for window in run["windows"]] == [(0, 1_000), (2, 250)]
    assert run["other_waits"]["retry"]["p50"] == 500
    assert run["periods"][""]["workers"] == 500_000


def test_growth_is_judged_for_each_period_around_a_long_transaction():
    taken = samples(0, 5, 10, 10, 20, 30, 60, 60, 60, 60)
    records = [(n, Kind.PLAIN, 100 + n, 100 + n + (0.5 if n == 5 else 0.125)) for n in range(9)]
    periods = figures.of_run(Tally(records, taken), taken, (3, 6))["periods"]
    found = {name: (period["storage_growth"], period["p99_growth"]) for name, period in periods.items()}
    assert found == {"before": (1, 1), "during": (2, 4), "after": (1, 1)}


@pytest.mark.parametrize(
    ("numbers", "completed", "problem"),
    [
        ([0, 1], 2, None),
        ([0], 1, "plain starts: 1 for 1 arrivals"),
        ([0, 0], 2, "plain starts: 2 for 1 arrivals"),
        ([0, 1, 1], 3, "plain starts: 3 for 2 arrivals"),
        ([0, 1], 1, "the store completed 1 of 2 tasks"),
    ],
)
def test_a_task_that_is_lost_repeated_or_not_completed_is_a_problem(numbers, completed, problem):
    tally = Tally([(number, Kind.PLAIN, 100, 100.5) for number in numbers], samples(1, 1))
    found = tally.problems("plain", [2, 0, 0, 0], completed)
    assert [text.partition(", not")[0] for text in found] == ([problem] if problem else [])


def test_a_missing_tick_is_a_problem():
    ticks = [(number, Kind.TICK, 100, 100.5) for number in range(0, mix.SCHEDULES, mix.TICK_EVERY)]
    taken = samples(1, 1, 1, 1)
    assert Tally(ticks, taken).problems("mix", [0] * 4, None) == []
    assert Tally(ticks[1:], taken).problems("mix", [0] * 4, None) == [
        "1 of 10 ticks did not run exactly once"
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "periods"),
    [
        (["--store", "sqlite", "--capacity-seconds", "3"], [""]),
        (["--long-transaction", "--rate", "100"], ["before", "during", "after"]),
    ],
)
def test_a_short_run_has_every_kind_of_start_and_deletes_what_has_finished(tmp_path, arguments, periods):
    tiny = ["--here", "--seconds", "6", "--workers", "1", "--out", tmp_path]
    command = [sys.executable, "-m", "benchmarks.sustained", *tiny, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    [run] = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert list(run["periods"]) == periods
    assert all(run["starts"].values())
    assert 0 < run["windows"][-1]["retained"] < run["tasks"] / 2
    assert "Every task ran as it should" in (tmp_path / "results.md").read_text()
    assert "p99, ms" in set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


@pytest.mark.parametrize(("p99", "verdict"), [(100, "yes"), (60_000, "**no**: behind")])
def test_a_p99_that_is_steady_but_a_minute_long_has_not_levelled_off(p99, verdict):
    period = {"throughput": 97, "p99": p99, "p99_growth": 1, "storage_growth": 1}
    assert report._verdicts(period, rate=100)[1].startswith(verdict)
