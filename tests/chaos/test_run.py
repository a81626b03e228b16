"""The promise holds under faults on every shared store."""

import os

import pytest
from click.testing import CliRunner

from tests.chaos import faults
from tests.chaos.__main__ import main
from tests.chaos.run import ResolvedOptions, run


@pytest.mark.shared
@pytest.mark.alone  # Other tests can stall a server for most of a lease, which the checker does not excuse.
@pytest.mark.parametrize(
    ("tasks", "count"),
    [(2_000, None), pytest.param(100_000, 200, marks=[pytest.mark.long, pytest.mark.timeout(1_800)])],
)
def test_the_promise_holds_under_faults(store_kind, tmp_path, tasks, count):
    partitions = store_kind != "sqlite" and not os.environ.get("CHAOS_NO_PARTITIONS")
    count = count or (10 if store_kind == "sqlite" else 21)  # enough for every kind
    report = run(ResolvedOptions(store_kind, tasks, count, seed=1, partitions=partitions), tmp_path)

    assert not report.violations, f"{report}\nThe evidence is in {tmp_path}"
    assert report.tasks >= tasks
    assert report.faults.total() == count
    assert bool(report.balance) == (store_kind != "redis")
    assert report.lead is not None, "no flood was sent"
    assert set(report.repeats) & set(report.faults), "no fault found a task running"
    assert ("partition" in report.faults) == partitions


def test_a_seed_fixes_the_faults_and_a_short_run_has_every_kind():
    blows = faults.choose(1, 21, has_server=True, has_hosts=True)
    assert blows == faults.choose(1, 21, True, True) != faults.choose(2, 21, True, True)
    assert {blow.kind for blow in blows} == {blow.kind for blow in faults.choose(1, 200, True, True)}


def test_a_run_that_cannot_have_partitions_says_so_and_stops(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    result = CliRunner().invoke(main, ["--store", "redis"])
    assert result.exit_code == 2
    assert "partitions cannot be made here" in result.output and "--no-partitions" in result.output
