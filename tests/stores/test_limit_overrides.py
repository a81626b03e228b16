"""What an operator sets outranks what tasks declare, until it is cleared."""

from dibs.core.records import DAY, SECOND, Rule
from tests.stores.driver import ids, rate, slots, token


def test_a_raised_limit_lets_waiting_tasks_start_at_once(q):
    q.put_many(5, limits=slots(1))
    assert ids(q.claim()) == ["t0"]
    q.set_limit(slots(3))
    assert ids(q.claim()) == ["t1", "t2"]


def test_a_lowered_limit_starts_nothing_until_enough_tasks_have_ended(q):
    q.put_many(3, limits=slots(2))
    one, other = q.claim()
    q.set_limit(slots(1))
    q.complete(one)
    assert q.claim() == []
    q.complete(other)
    assert ids(q.claim()) == ["t2"]


def test_an_enqueue_does_not_undo_an_override_but_is_remembered(q):
    q.put("a", limits=slots(9))
    q.set_limit(slots(1))
    q.put_many(5, limits=slots(3))
    assert ids(q.claim()) == ["a"]
    state = q.limit_states()["k"]
    assert (state.rule, state.override, state.declared) == (*slots(1), *slots(1), *slots(3))
    q.clear_limit()
    state = q.limit_states()["k"]
    assert (state.rule, state.override, state.declared) == (*slots(3), None, None)
    assert ids(q.claim()) == ["t0", "t1"]


def test_a_bound_that_is_not_set_stays_as_declared(q):
    q.put_many(5, limits=(Rule("k", 2, 1.0, SECOND, 1.0),))
    q.set_limit(rate(50))
    assert q.limit_states()["k"].rule == Rule("k", 2, 50.0, SECOND, 50.0)
    q.set_limit(slots(4))
    assert q.limit_states()["k"].rule == Rule("k", 4, 1.0, SECOND, 1.0)


def test_a_raised_rate_refills_faster_but_mints_no_tokens(q, clock):
    q.put_many(9, limits=rate(1, per=60))
    assert len(q.claim()) == 1
    q.set_limit(rate(4))
    assert q.claim() == []
    clock.advance(0.5)
    assert len(q.claim()) == 2


def test_an_override_is_kept_before_the_first_task_and_after_the_last(q):
    q.set_limit(rate(2))
    for stem in "ab":
        q.tick(99 * DAY / SECOND)
        q.put_many(3, stem, limits=rate(9))
        jobs = q.claim()
        assert ids(jobs) == [f"{stem}0", f"{stem}1"]
        for job in jobs:
            q.complete(job)
        q.cancel(f"{stem}2")


def test_a_replay_declares_its_rule_under_an_override(q):
    q.bury(q.start("a", limits=slots(1)))
    q.set_limit(rate(5))
    q.replay("a")
    assert q.limit_states()["k"].rule == Rule("k", 1, 5.0, SECOND, 5.0)


def test_a_limit_that_nothing_uses_is_forgotten_once_it_is_cleared(q):
    q.set_limit(slots(1))
    q.clear_limit()
    q.clear_limit("never set")
    q.tick()
    assert q.limit_states() == {}


def test_a_resend_does_not_undo_a_later_request(q):
    q.put("a", limits=slots(1))
    setting, clearing = token(), token()
    q.store.set_limit(setting, "k", Rule("k", 2))
    q.store.set_limit(clearing, "k", None)
    q.set_limit(slots(3))
    q.store.set_limit(setting, "k", Rule("k", 2))
    q.store.set_limit(clearing, "k", None)
    assert q.limit_states()["k"].rule == Rule("k", 3)
