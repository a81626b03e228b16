"""Calls wait only for the keys and tasks that they share, and never in a cycle."""

import pytest

from dibs.core.exchange import Outcome, Renewal
from dibs.core.records import SECOND, Action, Change, Kind, Status, Verdict
from tests.stores.driver import LEASE, claim_request, completion, ids, insert_params, slots, token

pytestmark = pytest.mark.stores("postgres")


def every_feature(key):
    return [
        insert_params(f"{key} limited", limits=slots(1, key), unique=key),
        insert_params(f"{key} ordered", order=key),
        insert_params(f"{key} debounced", debounce=key),
        insert_params(f"{key} retried", limits=slots(2, f"{key} retries")),
        insert_params(f"{key} next in line", order=key),
        insert_params(f"{key} next slot", limits=slots(1, key)),
        insert_params(f"{key} child", after=(f"{key} ordered",)),
    ]


def test_enqueues_on_unrelated_keys_of_one_lane_do_not_wait_for_each_other(q, uncommitted):
    for connection in [uncommitted(*every_feature(key)) for key in "abcd"]:
        connection.commit()
    assert q.counts() == {"queued": 24, "waiting": 4}
    q.audit()


def test_workers_on_unrelated_keys_of_one_lane_do_not_wait_for_each_other(q, uncommitted, clock):
    outcomes = []
    for key in "abcd":
        q.store.enqueue(every_feature(key))
        *jobs, retried = q.claim()
        retry = Outcome(retried.id, retried.token, Kind.FAILED, Status.RETRY_SCHEDULED, b"", 9 * SECOND)
        outcomes.append([*map(completion, jobs), retry])
        q.put(f"{key} timer", order=f"{key} timers", delay=SECOND)
    clock.advance(1)
    workers = [
        uncommitted(outcomes=ended, maintenance=True, recover=True, claim_request=claim_request(2))
        for ended in outcomes
    ]
    for connection in workers:
        connection.commit()
    assert q.counts() == {"completed": 12, "retry_scheduled": 4, "running": 8, "queued": 8}
    q.audit()


def test_keys_take_no_room_in_the_servers_lock_table(uncommitted):
    connection = uncommitted(*(insert_params(f"t{n}", order=f"k{n}", debounce=f"k{n}") for n in range(1_000)))
    assert connection.execute("SELECT FROM pg_locks WHERE pid = pg_backend_pid()").rowcount < 200


def test_a_call_gives_up_what_it_holds_before_it_waits(q, uncommitted, background, until_blocked):
    job = q.start("job", order="taken")
    other = q.start("other")
    holder = uncommitted(insert_params("next", order="taken"))
    until_blocked(waiting := background(q.exchange, outcomes=[completion(other), completion(job)]))
    assert (q.renew(other)[0], waiting.done()) == (Verdict.OK, False)
    holder.commit()
    assert (waiting.result().settled, ids(q.claim())) == ([Verdict.OK] * 2, ["next"])


def test_a_renewal_goes_without_the_recovery_that_needs_a_busy_key(q, uncommitted, clock):
    q.start("lost", order="busy", order_skips_dead=True, max_attempts=1)
    clock.advance(LEASE / 2)
    job = q.start("healthy", order="mine")
    clock.advance(LEASE / 2)
    bulk = uncommitted(insert_params("one", order="busy"), insert_params("two", order="mine"))
    reply = q.exchange(renewals=[Renewal(job.id, job.token)], recover=True)
    assert reply.renewed == [(Verdict.OK, clock.now + LEASE * SECOND)]
    assert (reply.more, q.status("lost")) == (True, Status.RUNNING)
    bulk.commit()
    q.tick()
    assert q.status("lost") is Status.DEAD_LETTER


def test_an_enqueue_that_waits_does_not_hold_its_running_parent(q, uncommitted, background, until_blocked):
    job = q.start("parent")
    holder = uncommitted(insert_params("first", limits=slots(1)))
    until_blocked(waiting := background(q.put, "child", after=("parent",), limits=slots(1)))
    assert (q.renew(job)[0], waiting.done()) == (Verdict.OK, False)
    holder.commit()
    assert waiting.result().status is Status.WAITING


def test_a_cancelled_lease_is_renewed_while_bulk_work_holds_its_task(q, uncommitted, clock):
    job = q.start("parent")
    q.cancel("parent")
    uncommitted(insert_params("child", after=("parent",)))
    clock.advance(1)
    assert q.renew(job, linger=True) == (Verdict.CANCELLED, clock.now + LEASE * SECOND)


def test_a_change_that_overtakes_its_first_try_gets_the_same_verdicts(q, uncommitted, overlap):
    q.put("a")
    change = Change(token(), Action.CANCEL, ["a"])
    first = uncommitted(operation="change", change=change)
    assert overlap(first, q.store.change, change) == [Verdict.OK]


def test_a_change_of_a_missing_task_that_overtakes_its_first_try_does_nothing(q, uncommitted, overlap):
    change = Change(token(), Action.CANCEL, ["a"])
    first = uncommitted(operation="change", change=change)
    q.put("a")
    assert (overlap(first, q.store.change, change), q.status("a")) == ([Verdict.MISSING], Status.QUEUED)


def test_an_outcome_that_overtakes_its_first_try_counts_once(q, uncommitted, overlap):
    job = q.start("a", limits=slots(2))
    q.start("b", limits=slots(2))
    assert overlap(uncommitted(outcomes=[completion(job)]), q.complete, job) is Verdict.OK
    assert ([state.used for state in q.limit_states().values()], q.tallies()["completed"]) == ([1], 1)


def test_a_line_and_an_outcome_at_once_both_enter_the_history(q, holding, overlap):
    job = q.start("a")
    logging = holding("a")
    assert (overlap(logging, q.retry, job), q.kinds("a")) == (Verdict.OK, [Kind.LINE, Kind.FAILED])


def test_a_suspension_sees_a_signal_that_was_being_sent(q, uncommitted, overlap):
    job = q.start("a")
    overlap(
        uncommitted(operation="signal", task_id="a", name="signal:go", value=b"1"),
        q.suspend,
        job,
        "signal:go",
    )
    assert q.status("a") is Status.QUEUED


def test_a_signal_sees_a_suspension_that_was_being_written(q, uncommitted, overlap):
    job = q.start("a")
    suspension = Outcome("a", job.token, Kind.SUSPENDED, Status.WAITING, awaits="signal:go")
    overlap(uncommitted(outcomes=[suspension]), q.store.signal, "a", "signal:go", b"1")
    assert q.status("a") is Status.QUEUED


def test_a_lease_that_is_being_renewed_is_not_recovered(q, uncommitted, clock):
    job = q.start("a")
    clock.advance(LEASE)
    renewing = uncommitted(renewals=[Renewal("a", job.token)])
    q.exchange(recover=True)
    renewing.commit()
    assert q.complete(job) is Verdict.OK


def test_a_renewal_sees_a_recovery_that_was_being_written(q, uncommitted, overlap, clock):
    job = q.start("a")
    clock.advance(LEASE)
    assert overlap(uncommitted(recover=True), q.renew, job) == (Verdict.STALE, 0)


def test_a_task_is_not_parked_behind_a_cancelled_lease_that_was_ending(q, uncommitted, overlap):
    job = q.start("old", unique="u")
    q.cancel("old")
    overlap(uncommitted(outcomes=[completion(job)]), q.put, "new", unique="u")
    assert ids(q.claim()) == ["new"]


def test_a_cancelled_lease_frees_a_task_that_was_being_parked(q, uncommitted, overlap):
    job = q.start("old", unique="u")
    q.cancel("old")
    overlap(uncommitted(insert_params("new", unique="u")), q.complete, job)
    assert ids(q.claim()) == ["new"]


def test_a_cancelled_lease_frees_its_own_task_that_was_being_replayed(q, uncommitted, overlap):
    job = q.start("a")
    q.cancel("a")
    overlap(uncommitted(operation="change", change=Change(token(), Action.REPLAY, ["a"])), q.complete, job)
    assert ids(q.claim()) == ["a"]


def test_a_task_is_parked_behind_a_cancellation_that_was_being_written(q, uncommitted, overlap):
    q.start("old", unique="u")
    cancelling = uncommitted(operation="change", change=Change(token(), Action.CANCEL, ["old"]))
    overlap(cancelling, q.put, "new", unique="u")
    assert (q.status("new"), q.claim()) == (Status.QUEUED, [])


@pytest.mark.parametrize("busy", ["task", "limit", "line", "fence"])
def test_a_renewal_goes_without_the_claim_that_needs_a_lock(q, uncommitted, holding, clock, busy):
    job = q.start("healthy")
    q.put("next", limits=slots(1), order="o", expires=SECOND if busy == "line" else None)
    clock.advance(1)
    other = {
        "task": lambda: holding("next"),
        "limit": lambda: uncommitted(insert_params("bulk", limits=slots(1))),
        "line": lambda: uncommitted(insert_params("bulk", order="o")),
        "fence": lambda: uncommitted(operation="load", bundles=[], limit_states=[], fence=99),
    }[busy]()
    reply = q.exchange(renewals=[Renewal(job.id, job.token)], claim_request=claim_request())
    assert (reply.renewed[0][0], reply.jobs, reply.more) == (Verdict.OK, [], True)
    other.commit()
    assert ids(q.claim()) == ["bulk" if busy == "line" else "next"]


@pytest.mark.parametrize("link", [{"after": ("parent",)}, {"spawned_by": "parent"}], ids=["after", "spawned"])
def test_enqueues_that_overlap_do_not_starve_the_renewal_of_their_parent(
    q, uncommitted, background, until_blocked, link
):
    job = q.start("parent")
    first = uncommitted(insert_params("first", **link))
    until_blocked(renewal := background(q.renew, job))
    second = uncommitted(insert_params("second", **link))
    first.commit()
    assert renewal.result(10)[0] is Verdict.OK
    q.complete(job)
    second.commit()
    assert ids(q.claim()) == ["first", "second"]


def test_a_load_that_does_not_raise_the_fence_holds_up_no_claim(q, uncommitted):
    q.put("a")
    uncommitted(operation="load", bundles=[], limit_states=[], fence=0)
    assert ids(q.claim()) == ["a"]


def test_a_task_that_is_committed_during_its_cancellation_is_admitted_first(
    q, connection, admin, named, overlap
):
    q.put("first")
    q.put("user", limits=slots(1))
    # This stops a cancellation between its first task and its second, until the caller commits.
    admin.execute(
        named("""
        CREATE FUNCTION @@pause() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE TRIGGER pause AFTER UPDATE OF cancels_spawned ON @tasks FOR EACH ROW EXECUTE FUNCTION @@pause()
        """)
    )
    connection.execute("SELECT pg_advisory_xact_lock(1)")
    q.store.enqueue([insert_params("late", limits=slots(1))], connection)
    change = Change(token(), Action.CANCEL, ["first", "late"], descendants=True)
    assert overlap(connection, q.store.change, change) == [Verdict.OK] * 2
    q.audit()
