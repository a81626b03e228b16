"""Waiting for replicas, and what a failover that loses writes may not undo."""

import pytest

from dibs.core.records import Action, Change, Status, Verdict
from dibs.errors import StoreUnavailable
from tests.stores.driver import claim_request, completion, ids
from tests.support.redis_groups import frozen, replicated, tell
from tests.support.waiting import wait_until


# Redis 7.0 waits for the whole server's writes; later versions, and Valkey, for the connection's own.
@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_neither_a_write_nor_its_resend_is_acknowledged_before_the_replica_has_it(
    stack, tmp_path, connect, program
):
    primary, replica = replicated(stack, tmp_path, program)
    q, hasty = (connect(f"{primary.url}?wait=1", timeout) for timeout in (30, 0.15))
    done, running = q.start("done"), q.start("running")
    q.put("doomed", name="other")
    asked = claim_request(names={"job": None})
    writes = [
        lambda q: q.put("new"),
        lambda q: q.exchange(claim_request=asked),
        lambda q: q.send(completion(done)),
        lambda q: q.save_step("running", running.token, "s", b"v"),
        lambda q: q.store.change(Change("request", Action.CANCEL, ["doomed"])),
    ]
    with frozen(replica):
        for write in writes:
            for _ in ("first try", "resend"):
                with pytest.raises(StoreUnavailable, match=r"only 0 of 1 replicas|in time"):
                    write(hasty)
        assert q.status("running") is Status.RUNNING
    for write in writes:
        write(q)

    primary.kill()
    copy = connect(replica.url)
    assert copy.counts() == {"completed": 1, "running": 2, "cancelled": 1}
    assert copy.steps("running") == {"s": b"v"}


def test_the_doctor_compares_wait_with_the_replicas(stack, tmp_path, connect):
    primary, _ = replicated(stack, tmp_path)
    levels = [connect(f"{primary.url}?wait={wait}").store.diagnose()[-1].level for wait in range(3)]
    assert levels == ["warning", "ok", "danger"]


def test_fences_grow_across_a_failover_that_lost_claims(stack, tmp_path, connect):
    primary, replica = replicated(stack, tmp_path)
    old, new = connect(primary.url), connect(replica.url)
    old.put_many(500)
    wait_until(lambda: new.get("t499"))
    tell(replica, "REPLICAOF", "NO", "ONE")
    lost = old.claim(500)
    wait_until(lambda: new.store.queue_counts().now > lost[-1].fence)

    again = new.claim(1) + new.claim(1, full=True)
    assert ids(again) == ["t0", "t1"]
    assert lost[-1].fence < again[0].fence < again[1].fence
    assert new.complete(lost[0]) is Verdict.STALE
