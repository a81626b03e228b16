"""The races that READ COMMITTED allows. Most are staged by leaving one side's transaction open."""

import json
from contextlib import closing

import psycopg
import pytest

from dibs.core.exchange import Exchange, Outcome
from dibs.core.records import Action, Change, Kind, Rule, Status, Verdict
from dibs.errors import InvalidTask, StoreUnavailable
from dibs.stores.postgres import wire
from tests.stores.driver import LEASE, claim_request, completion, ids, insert_params, step_write, token
from tests.stores.postgres.batches import batch_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

ONE = (Rule("k", 1),)


@pytest.fixture
def midway(q, url, call, background):
    """Makes one of the store's calls, and returns its connection just short of the commit."""
    with closing(psycopg.connect(url)) as connection:

        def midway(operation, args):
            call(connection, operation, **args)
            return connection

        yield midway


def exchanging(outcomes=(), wanted=None):
    return "exchange", wire.exchange(Exchange(list(outcomes), claim_request=wanted))


def test_a_claim_passes_over_tasks_that_are_being_claimed(q, midway):
    q.put_many(9)
    midway(*exchanging(wanted=claim_request(5)))
    assert ids(q.claim(2)) == ["t5", "t6"]


def test_a_claim_does_not_miss_the_only_task_for_its_being_locked(q, midway, background, until_blocked):
    q.put("a")
    logging = midway("write", {"batch": batch_of("a")})
    until_blocked(claiming := background(q.claim))
    logging.commit()
    assert ids(claiming.result()) == ["a"]


def test_a_resend_that_overtakes_its_first_try_claims_nothing_more(q, midway, background, until_blocked):
    q.put_many(2)
    asked = claim_request(1)
    first = midway(*exchanging(wanted=asked))
    until_blocked(resend := background(q.exchange, claim_request=asked))
    first.commit()
    assert (ids(resend.result().jobs), q.status("t1")) == (["t0"], Status.QUEUED)


def test_two_lanes_cannot_both_take_the_last_slot(q, midway, background, until_blocked):
    q.put("a", name="one", limits=ONE)
    q.put("b", name="two", limits=ONE)
    first = midway(*exchanging(wanted=claim_request(1, names={"one": None})))
    until_blocked(second := background(q.claim, names={"two": None}))
    first.commit()
    assert (second.result(), q.limit_states()["k"].used) == ([], 1)


@pytest.mark.parametrize(
    "ending", [(Kind.COMPLETED, Status.COMPLETED), (Kind.FAILED, Status.RETRY_SCHEDULED)]
)
def test_an_outcome_waits_for_its_limits_before_it_does_any_work(
    q, admin, named, uncommitted, background, until_blocked, ending
):
    job, locker = q.start("a", limits=ONE), named("SELECT xmax::text FROM @tasks WHERE id = 'a'")
    before = admin.execute(locker).fetchone()
    holder = uncommitted(insert_params("b", limits=ONE))
    until_blocked(sent := background(q.exchange, outcomes=[Outcome(job.id, job.token, *ending, b"1")]))
    # A run that was undone would have left its transaction's id in the row.
    assert admin.execute(locker).fetchone() == before
    assert q.renew(job)[0] == Verdict.OK
    holder.commit()
    assert (sent.result().settled, q.limit_states()["k"].used) == ([Verdict.OK], 0)


def test_an_enqueue_waits_in_place_for_its_limits_and_then_like_any_call(
    q, url, named, call, uncommitted, background, admin
):
    q.put("a", limits=ONE)
    holder = uncommitted(insert_params("b", limits=ONE))
    new = [insert_params(task_id, limits=ONE) for task_id in "cd"]
    with psycopg.connect(url) as connection:
        refusal, _ = json.loads(call(connection, "enqueue", lock_timeout=1, inserts=wire.inserts(new)))
    assert refusal[:2] == ["retry", "{}"]  # A call that had not waited would name the limit that it missed.

    sent = background(q.store.enqueue, new)
    wait_until(
        lambda: admin.execute(named("SELECT FROM pg_locks WHERE relation = '@locks'::regclass")).rowcount
    )
    holder.commit()
    sent.result()
    assert q.limit_states()["k"].users == 4


def test_one_task_waits_as_long_for_an_open_transaction_as_many_do(q, midway, background, admin):
    q.store.queue_counts()
    theirs = midway("join", {"inserts": wire.inserts([insert_params("a", origin=1)])})
    ours = background(q.put, "a")
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE 'CALL%'"
    wait_until(lambda: ours.done() or admin.execute(waiting).rowcount)
    theirs.commit()
    assert (ours.result().origin, q.counts()) == (1, {"queued": 1})


@pytest.mark.parametrize("batch", [["a"], ["b", "a"]])
def test_a_resend_that_races_the_deletion_of_its_task_stores_nothing(
    q, midway, background, until_blocked, batch
):
    q.complete(q.start("a"))
    deleting = midway("change", {"change": Change(token(), Action.DELETE, ["a"])})
    until_blocked(resend := background(q.store.enqueue, [insert_params(task_id) for task_id in batch]))
    deleting.commit()
    assert (resend.result().records[-1], q.get("a")) == (None, None)


def test_a_worker_looks_again_soon_for_a_write_that_sent_no_notification(q, midway):
    q.store.queue_counts()
    silent = midway("enqueue", {"inserts": wire.inserts([insert_params("a")])})
    reply = q.exchange(claim_request=claim_request(), maintenance=True)
    assert (reply.jobs, reply.next_at - reply.now) == ([], 5_000)
    silent.rollback()
    assert q.exchange(maintenance=True).next_at is None


def test_one_call_at_a_time_notifies_and_the_others_are_still_found(q, url, named, uncommitted):
    with psycopg.connect(url, autocommit=True) as observer:
        q.exchange(maintenance=True)
        observer.execute(named("LISTEN @@notifications"))
        notifying = uncommitted(insert_params("a"))
        q.exchange(maintenance=True)
        q.put("b")
        silent = uncommitted(insert_params("c"))
        observer.execute(named("NOTIFY @@notifications, 'marker'"), prepare=False)
        notifying.commit()
        assert [heard.payload for heard in observer.notifies(timeout=30, stop_after=2)] == ["marker", ""]
        reply = q.exchange(claim_request=claim_request(3), maintenance=True)
        assert (ids(reply.jobs), reply.next_at - reply.now) == (["a", "b"], 5_000)
        silent.commit()
        assert ids(q.claim()) == ["c"]


def test_the_same_key_or_unique_at_once_stores_one_task(q, together):
    def race(n):
        for round in range(10):
            keyed = [insert_params(f"key{round}-{k}", digest="d", origin=n) for k in range(3)]
            q.store.enqueue([*keyed, insert_params(f"twin{round}-{n}", unique=f"u{round}")])
            q.put(f"plain{round}", origin=n)

    together(4, race)
    assert q.counts() == {"queued": 50}


def test_workers_keep_to_a_limit_while_edges_are_added(q, together):
    running, peaks, limits = [], [], (Rule("k", 2),)
    for n in range(30):
        q.put(f"t{n}", name=f"lane{n % 3}", limits=limits)
        q.put(f"p{n}", name="plain")

    def race(worker):
        if not worker:
            for n in range(30):
                q.put(f"c{n}", name="plain", after=(f"t{n}", f"p{n}"))
        while jobs := q.claim(3):
            limited = [job for job in jobs if job.name != "plain"]
            running.extend(limited)
            peaks.append(len(running))
            for job in limited:
                q.renew(job)
                running.remove(job)
            assert set(q.exchange(outcomes=[completion(job) for job in jobs]).settled) == {Verdict.OK}

    together(4, race)
    assert (max(peaks), q.counts(), q.tallies()["started"]) == (2, {"completed": 90}, 90)


def test_a_deadlock_ends_in_a_retry(q, midway, background, until_blocked):
    q.store.queue_counts()
    other = midway("join", {"inserts": wire.inserts([insert_params("b")])})
    other.execute("SET LOCAL deadlock_timeout = '1min'")
    until_blocked(both := background(q.store.enqueue, [insert_params("a"), insert_params("b")]))
    midway("join", {"inserts": wire.inserts([insert_params("a")])}).commit()
    assert ids(both.result().records) == ["a", "b"]


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_an_open_transaction_holds_up_no_other_task(q, connection, level):
    parent, holder = q.start("parent"), q.start("holder", limits=ONE)
    q.put("next", limits=ONE)
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
    q.store.enqueue(
        [insert_params("plain"), insert_params("child", after=("parent",), unique="u", limits=ONE)],
        connection,
    )

    assert q.renew(parent)[0] is q.complete(parent) is q.complete(holder) is Verdict.OK
    q.put("other", unique="v", limits=ONE)
    q.complete(q.take("next"))
    q.complete(q.take("other"))
    assert q.delete("parent") is Verdict.NEEDED
    q.store.enqueue([insert_params("late", after=("parent",))], connection)
    connection.commit()
    assert ids(q.claim()) == ["plain", "child", "late"]


def test_waiting_for_an_open_transactions_key_holds_up_no_other_task(
    q, reach, url, connection, background, until_blocked
):
    job = q.start("job", limits=ONE)
    q.bury(q.start("dead", unique="u"))
    q.store.enqueue([insert_params("theirs", unique="u")], connection)
    with pytest.raises(StoreUnavailable, match="open transaction"):
        reach(url, timeout=1).put("impatient", unique="u")
    assert q.replay("dead") is Verdict.UNIQUE_TAKEN

    inserts = [insert_params("limited", limits=ONE), insert_params("ours", unique="u")]
    until_blocked(saving := background(q.save_step, "job", job.token, "s", b"v", inserts))
    assert q.renew(job)[0] is q.cancel("job") is Verdict.OK
    connection.commit()
    assert (saving.result(), q.get("limited")) == ((Verdict.CANCELLED, None), None)


@pytest.mark.parametrize("operation", ["load", "enqueue"])
def test_the_holder_of_the_lock_gives_way_to_an_open_transaction(q, url, call, connection, operation):
    q.put("parent")
    q.put("theirs")
    bundles = q.store.dump(q.get("parent").seq, 1)
    q.cancel("theirs")
    q.delete("theirs")
    q.store.enqueue([insert_params("theirs", origin=1)], connection)
    twins = [insert_params("first", after=("parent",), unique="u"), insert_params("second", unique="u")]
    inserts = wire.inserts([*twins, insert_params("theirs", origin=2)])
    args = {"bundles": bundles, "limit_states": [], "fence": 0, "inserts": inserts}
    # The lock timeout is an hour, so the call ends only if it shortens its own wait.
    with psycopg.connect(url, options="-c statement_timeout=20s") as other:
        assert call(other, operation, lock_timeout=3_600_000, **args) == '[["busy"], null]'


def test_a_handlers_transaction_holds_up_nothing_and_its_token_is_checked_last(q, ledger):
    job = q.start("a")

    def work(connection):
        ledger.add(connection, 1)
        assert q.renew(job)[0] is Verdict.OK
        q.tick(LEASE)
        q.take("a")
        return step_write("a", job.token, "s", b"v", [insert_params("spawned")])

    assert q.store.atomic("a", job.token, "s", work, 60) == (Verdict.STALE, None)
    assert (ledger.entries(), q.get("spawned")) == ([], None)


def test_a_parent_is_not_deleted_from_under_an_enqueue(q, midway, background, until_blocked):
    q.complete(q.start("parent"))
    deleting = midway("change", {"change": Change(token(), Action.DELETE, ["parent"])})
    until_blocked(enqueueing := background(q.put, "child", after=("parent",)))
    deleting.commit()
    assert isinstance(enqueueing.exception(), InvalidTask)


def test_clients_that_start_together_make_the_namespace_once(q, reach, url, together):
    clients = [reach(url) for _ in range(4)]
    together(4, lambda n: clients[n].put(f"t{n}"))
    assert len(q.store.exchange(Exchange(claim_request=claim_request(9))).jobs) == 4
