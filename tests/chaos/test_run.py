"""The promise holds under faults on every shared store, and the checker would notice if it did not."""

import contextlib

import pytest

import dibs
from dibs.client import session
from dibs.stores import open_store
from tests.chaos import faults, history
from tests.chaos.checker import check
from tests.chaos.evidence import Evidence, kept_in
from tests.chaos.history import LEASE, Acked, Fault, History
from tests.chaos.run import ResolvedOptions, run
from tests.chaos.witness import Unguarded, Witness

pytestmark = pytest.mark.shared


@pytest.mark.alone  # Other tests can stall a server for most of a lease, which the checker does not excuse.
@pytest.mark.parametrize(
    ("tasks", "count"),
    [(2_000, 16), pytest.param(100_000, 200, marks=[pytest.mark.long, pytest.mark.timeout(1_800)])],
)
def test_the_promise_holds_under_faults(store_kind, tmp_path, tasks, count):
    credits = 0 if store_kind == "redis" else tasks // 10
    report = run(ResolvedOptions(store_kind, tasks, count, seed=1, credits=credits), tmp_path)

    assert not report.violations, f"{report}\nThe evidence is in {tmp_path}"
    assert report.tasks >= tasks
    assert report.faults.total() == count
    assert report.balance == (credits or None)
    assert report.lead is not None, "no flood was sent"
    assert set(report.repeats) & set(report.faults), "no fault found a task running"


@pytest.mark.parametrize("guarded", [True, False])
def test_the_checker_catches_a_store_with_no_token_check(frozen, clock, tmp_path, monkeypatch, guarded):
    notes = History(tmp_path)
    around = (lambda store: store) if guarded else Unguarded
    monkeypatch.setattr(
        session, "open_store", lambda settings: Witness(around(open_store(settings)), notes, "-")
    )
    monkeypatch.setattr("tests.chaos.witness.now", clock)

    task = frozen.enqueue("errand", {"label": "only"})
    stale = frozen.claim("a", LEASE)
    clock.advance(2 * LEASE)
    notes.write(
        Acked(task.id, "only"), Fault("freeze claimer", "a", clock() - round(2 * LEASE * 1_000_000), clock())
    )
    fresh = frozen.claim("b", LEASE)
    for claim in (stale, fresh):
        with contextlib.suppress(dibs.LeaseLost):
            frozen.complete(task.id, claim.token, [claim.fence])
    notes.close()

    broken = {found.rule for found in check(Evidence(kept_in(frozen._session.store), history.read(tmp_path)))}
    assert broken == (
        set() if guarded else {"no_stale_write_is_accepted", "one_outcome_from_the_newest_claim"}
    )


def test_a_seed_fixes_the_faults_and_a_short_run_has_every_kind():
    blows = faults.choose(1, 16, has_server=True)
    assert blows == faults.choose(1, 16, has_server=True) != faults.choose(2, 16, has_server=True)
    assert {blow.kind for blow in blows} == {blow.kind for blow in faults.choose(1, 200, has_server=True)}
