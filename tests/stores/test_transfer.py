"""What is dumped from one namespace and loaded into another goes on as if nothing had happened."""

import pytest
from msgspec.structs import replace

from dibs.core.records import SECOND, Rule, Status, Verdict
from tests.stores.driver import LEASE, ids, insert_params

ONE = (Rule("slot", 1),)
SLOW = (Rule("rate", rate=1.0, per=20 * SECOND, burst=1.0),)


@pytest.fixture
def running(q):
    """Fills the store with a task in every state, and gives the claim on the running one."""
    q.complete(q.start("done", limits=SLOW, digest="d"), b"\x00result")
    q.bury(q.start("dead"))
    q.retry(q.start("retrying"), 5)
    q.suspend(q.start("listening"), "signal:go", delay=10 * SECOND)
    gatherer = q.start("gatherer")
    running = q.start("running", limits=ONE, unique="u")
    q.log("running", running.token, b"line")
    q.progress("running", running.token, b"half")
    q.save_step(
        "gatherer", gatherer.token, "s", b"v", [insert_params("spawned"), insert_params("twin", unique="u")]
    )
    q.gather(gatherer, "spawned", "done")
    q.put("skipped", after=("dead",))
    q.put("waiting", after=("running", "done"))
    q.put("limited", limits=ONE)
    q.put("rated", limits=SLOW, expires=99 * SECOND)
    return running


def contents(q):
    return [replace(bundle, record=replace(bundle.record, seq=0)) for bundle in q.store.dump(0, 99)]


@pytest.mark.parametrize("page", [1, 99])
def test_a_copy_equals_its_source_and_goes_on(q, running, another, page):
    target = q.copy_to(another(), page)
    assert (contents(target), target.limit_states()) == (contents(q), q.limit_states())
    target.audit()

    (spawned,) = target.claim()
    assert spawned.fence > running.fence
    assert (target.complete(spawned), target.complete(running)) == (Verdict.OK, Verdict.OK)
    assert sorted(ids(target.claim())) == ["gatherer", "limited", "waiting"]
    target.tick(20)
    assert ids(target.claim()) == ["rated", "retrying", "listening"]
    assert target.delete("dead") is Verdict.NEEDED
    target.replay("dead")
    assert target.status("skipped") is Status.WAITING
    target.audit()


def test_a_copied_lease_still_runs_out(q, running, another):
    target = q.copy_to(another())
    target.tick(LEASE)
    assert (target.status("running"), target.limit_states()["slot"].used) == (Status.RETRY_SCHEDULED, 0)


def test_loading_twice_changes_nothing(q, running):
    before = q.store.dump(0, 99), q.limit_states(), q.store.queue_counts().fence
    others = [replace(limit_state, tokens=77.0) for limit_state in q.limit_states().values()]
    assert set(q.store.load(before[0], others, 1)) == {Verdict.SKIPPED}
    assert (q.store.dump(0, 99), q.limit_states(), q.store.queue_counts().fence) == before


def test_a_load_does_not_take_a_unique_string_from_its_holder(q, another):
    q.complete(q.start("past", unique="u"))
    q.put("present", unique="u")
    target = another()
    target.put("holder", unique="u")
    assert target.store.load(q.store.dump(0, 9)) == [Verdict.OK, Verdict.UNIQUE_TAKEN]
    assert target.put("next", unique="u").id == "holder"


def test_a_parent_that_is_not_loaded_yet_counts_as_open(q, another):
    parent = q.start("parent")
    q.put("child", after=("parent",))
    target = another()
    target.store.load(q.store.dump(0, 9)[1:])
    assert target.status("child") is Status.WAITING
    q.complete(parent)
    target.store.load(q.store.dump(0, 1))
    assert target.take("child").fence > parent.fence


def test_a_copy_keeps_fair_keys_and_overrides(q, another):
    q.put_many(3, "a", fair="a", limits=ONE)
    q.put_many(3, "b", fair="b", limits=ONE)
    q.set_limit((Rule("slot", 4),))
    target = q.copy_to(another())
    assert (contents(target), target.limit_states()) == (contents(q), q.limit_states())
    assert sorted(ids(target.claim())) == ["a0", "a1", "b0", "b1"]
    target.clear_limit("slot")
    assert target.limit_states()["slot"].rule == ONE[0]
