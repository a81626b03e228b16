"""Claims beside other calls: no group loses its head, no limit is exceeded, and no waiter is forgotten."""

from collections import Counter

import pytest

from dibs.core.records import BATCH_SIZE, Status
from dibs.stores.postgres import wire
from tests.stores.driver import claim_request, completion, ids, insert_params, only, slots
from tests.stores.postgres.batches import batch_of

pytestmark = pytest.mark.stores("postgres")

kinds = pytest.mark.parametrize("options", [{}, {"fair": "key"}], ids=["plain", "fair"])


@kinds
@pytest.mark.parametrize("operation", ["enqueue", "join"])
def test_a_claim_that_empties_a_group_keeps_the_head_of_a_task_on_its_way(q, uncommitted, operation, options):
    q.put("first", **options)
    other = uncommitted(insert_params("second", **options), operation=operation)
    q.tick(2)  # The head of an empty group may stay for a second.
    assert (ids(q.claim()), q.claim()) == (["first"], [])
    other.commit()
    assert ids(q.claim()) == ["second"]


@kinds
def test_a_claim_keeps_the_older_head_that_a_task_on_its_way_relies_on(q, uncommitted, options):
    q.put("first", **options)
    q.tick(1)
    other = uncommitted(insert_params("second", **options), operation="enqueue")
    q.tick(2)
    assert (ids(q.claim()), q.claim()) == (["first"], [])
    other.commit()
    assert ids(q.claim()) == ["second"]


@pytest.mark.parametrize("ahead", [{"priority": 1}, {"run_at": 1}], ids=["urgent", "overdue"])
def test_a_head_moves_to_a_new_task_that_comes_before_it(q, ahead):
    q.put("other", name="other", fair="key")
    q.put("first", fair="key")
    q.tick(1)
    q.store.enqueue([insert_params("last", fair="key"), insert_params("ahead", fair="key", **ahead)])
    assert ids(q.claim()) == ["ahead", "other", "first", "last"]


@kinds
@pytest.mark.parametrize("later", [0, 1])
def test_a_claim_that_empties_a_group_keeps_the_head_of_a_fast_insert(q, named, connection, options, later):
    q.put("first", **options)
    q.tick(later)
    params = wire.fast_insert(q.clock.now, insert_params("second", **options))
    insert = named(f"SELECT @enqueue_one({', '.join(['%s'] * len(params))})")
    assert connection.execute(insert, [param and param.decode() for param in params]).fetchone()[0]
    q.tick(2)  # The head of an empty group may stay for a second.
    assert (ids(q.claim()), q.claim()) == (["first"], [])
    connection.commit()
    assert ids(q.claim()) == ["second"]


def test_a_fast_insert_that_finds_its_limit_busy_is_stored_once(q, uncommitted, overlap):
    q.put("first", limits=slots(2))
    other = uncommitted(claim_request=claim_request(1))
    overlap(other, q.put, "second", limits=slots(2))
    assert [(state.users, state.used) for state in q.limit_states().values()] == [(2, 1)]
    assert (q.counts(), ids(q.claim())) == ({Status.RUNNING: 1, Status.QUEUED: 1}, ["second"])


@kinds
def test_an_enqueue_does_not_wait_for_a_claim_that_is_deleting_its_head(q, uncommitted, options):
    q.put("first", **options)
    q.put("another", name="another")
    other = uncommitted(claim_request=claim_request(9))
    q.put("second", **options)
    other.commit()
    assert ids(q.claim()) == ["second"]


def test_heads_that_open_transactions_add_are_merged(q, connection, admin, named):
    for n in range(20):
        q.store.enqueue([insert_params(f"t{n}", fair="flood")], connection)
    connection.commit()
    q.put("small", fair="small")
    assert sorted(ids(q.claim(2))) == ["small", "t0"]
    assert admin.execute(named("SELECT FROM @heads")).rowcount == 1
    assert ids(q.claim()) == [f"t{n}" for n in range(1, 20)]


def test_claims_that_overlap_both_take_turns(q, uncommitted):
    for key in "ab":
        q.put_many(9, key, fair=key)
    q.claim(2)
    uncommitted(claim_request=claim_request(2))
    assert Counter(job.fair for job in q.claim(4)) == {"a": 2, "b": 2}


def test_a_claim_passes_over_a_busy_limit_and_says_to_ask_again(q, uncommitted):
    q.put_many(2, "limited", limits=slots(2))
    q.put("free")
    other = uncommitted(claim_request=claim_request(1))
    reply = q.exchange(claim_request=claim_request(9))
    assert (ids(reply.jobs), reply.more) == (["free"], True)
    other.commit()
    assert ids(q.claim()) == ["limited1"]


@pytest.mark.parametrize("locked", ["limit", "task"])
def test_a_lone_claim_waits_for_a_waiter_that_is_locked(q, uncommitted, overlap, locked):
    holder = q.start("holder", limits=slots(1))
    q.put("waiter", limits=slots(1))
    assert q.claim() == []
    q.complete(holder)
    if locked == "limit":
        other = uncommitted(insert_params("later", limits=slots(1), delay=1))
    else:
        other = uncommitted(operation="write", batch=batch_of("waiter"))
    assert ids(overlap(other, q.claim)) == ["waiter"]


def test_a_slot_that_is_freed_while_a_claim_closes_a_waiter_wakes_it(q, uncommitted, overlap):
    holder = q.start("holder", limits=slots(1))
    q.put("waiter", limits=slots(1))
    other = uncommitted(claim_request=claim_request(1))
    overlap(other, q.complete, holder)
    assert ids(q.claim()) == ["waiter"]


def test_a_waiter_is_opened_although_another_call_holds_its_head(q, connection, named):
    holder = q.start("holder", limits=slots(1))
    q.put("waiter", limits=slots(1))
    assert q.claim() == []
    q.complete(holder)
    connection.execute(named("SELECT FROM @heads FOR UPDATE"))
    assert q.claim(**only("other")) == []
    connection.commit()
    assert ids(q.claim()) == ["waiter"]


def test_a_claim_keeps_its_reviews_when_more_limits_are_due_than_it_may_review(q):
    count = BATCH_SIZE + 5
    q.store.enqueue([insert_params(f"t{n}", limits=slots(1, f"k{n // 2}")) for n in range(2 * count)])
    q.exchange(outcomes=[completion(job) for job in q.claim_all()])
    assert [q.exchange(claim_request=claim_request(**only("other"))).more for _ in "12"] == [True, False]


def test_workers_and_producers_together_keep_to_every_limit_and_finish_everything(q, together):
    bounds, running, exceeded = {"all": 3, "a": 1, "b": 2}, [], []

    def produce():
        for n in range(40):
            key = "ab"[n % 2]
            q.put(f"t{n}", name=f"n{n % 3}", fair=key, limits=slots(bounds[key], key) + slots(3, "all"))
            q.put(f"plain{n}")

    def work():
        jobs = []
        while jobs or q.counts()[Status.COMPLETED] < 80:
            limited = [key for job in jobs if job.fair for key in (job.fair, "all")]
            running.extend(limited)
            exceeded.extend(Counter(list(running)) - Counter(bounds))
            for job in jobs:
                q.renew(job)
            for key in limited:
                running.remove(key)
            jobs = q.exchange(outcomes=[completion(job) for job in jobs], claim_request=claim_request(3)).jobs

    together(4, lambda n: work() if n else produce())
    assert (exceeded, q.tallies()["started"], q.limit_states()) == ([], 80, {})


def test_a_closed_head_that_outlasts_its_limit_hides_no_later_task(q, connection, named):
    holder = q.start("holder", limits=slots(1))
    q.put("waiter", limits=slots(1))
    assert q.claim() == []
    q.complete(holder)
    # An enqueue holds the head in this way until it finds the limit busy, and is undone.
    connection.execute(named("SELECT FROM @heads FOR UPDATE"))
    q.cancel("waiter")
    connection.rollback()
    assert q.limit_states() == {}
    q.put("later", limits=slots(1))
    assert ids(q.claim()) == ["later"]
