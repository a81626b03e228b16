"""Redis rolls nothing back, so a script that fails after a fast completion leaves work to be finished."""

import pytest

from dibs.core.records import DAY, SECOND, Status, Verdict
from dibs.errors import ConfigError
from tests.stores.driver import LEASE, claim_request, completion, ids, slots


@pytest.mark.parametrize("then", ["resend", "recovery"])
@pytest.mark.parametrize("spoiled", ["wake:blocked", "payload"], ids=["maintenance", "claim"])
@pytest.mark.parametrize("holds", [{"limits": slots(1)}, {"order": "o"}], ids=["slot", "line"])
def test_what_a_completed_task_held_is_released_once(clocked, admin, holds, spoiled, then):
    q, key = clocked, f"{{dibs}}:{spoiled}"
    q.put_many(3, **holds)
    job = q.take("t0")
    kept = admin.dump(key)
    # Without its wake times, maintenance reads every index.
    admin.hdel("{dibs}:meta", "wakes")
    admin.set(key, "of the wrong type")
    with pytest.raises(ConfigError):
        q.exchange(outcomes=[completion(job)], claim_request=claim_request(), maintenance=True)
    admin.delete(key)
    if kept:
        admin.restore(key, 0, kept)

    if then == "recovery":
        q.tick(LEASE)
    else:
        assert q.complete(job) is Verdict.OK
    assert ids(q.claim()) == ["t1"]
    assert q.complete(job) is Verdict.OK
    assert (q.status("t0"), q.claim()) == (Status.COMPLETED, [])
    q.audit()


def test_a_late_completion_that_is_sent_twice_beside_recovery_frees_one_slot(clocked):
    q = clocked
    q.put_many(3, limits=slots(1), keep=DAY)
    job = q.take("t0")
    q.clock.advance(LEASE)
    assert q.exchange(outcomes=[completion(job)] * 2, recover=True).settled == [Verdict.OK] * 2
    assert (q.status("t0"), ids(q.claim())) == (Status.COMPLETED, ["t1"])
    q.audit()


def test_a_task_that_a_failed_script_completed_is_deleted_in_time(clocked, admin):
    q = clocked
    job = q.start("a", keep=SECOND)
    q.tick()
    admin.set("{dibs}:heads", "of the wrong type")
    with pytest.raises(ConfigError):
        q.exchange(outcomes=[completion(job)], claim_request=claim_request())
    admin.delete("{dibs}:heads")
    q.tick(1)
    assert q.get("a") is None
