"""Tasks with one order key run one at a time, in the order in which they joined their line."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dibs.core.queries import Edge
from dibs.core.records import BATCH_SIZE, DAY, SECOND, Kind, Place, Status, Verdict
from tests.stores.driver import LEASE, claim_request, completion, ids, insert_params, only, slots


def line(q, *task_ids, **options):
    q.store.enqueue([insert_params(task_id, order="o", **options) for task_id in task_ids])


def drain(q):
    """Run all that can run, which must start one at a time."""
    started = []
    while jobs := q.claim():
        (job,) = jobs
        q.complete(job)
        started.append(job.id)
    return started


def test_tasks_run_in_enqueue_order_whatever_their_lanes_priorities_and_past_due_times(q, clock):
    inserts = [
        insert_params(f"t{n}", f"n{n % 3}", f"q{n % 2}", order="o", priority=n, run_at=clock.now - n)
        for n in range(6)
    ]
    q.store.enqueue(inserts[:4])
    q.store.enqueue(inserts[4:])
    assert drain(q) == ids(inserts)


def test_other_keys_are_not_held_up(q):
    line(q, "a", "b")
    q.put("other", order="p")
    q.put("plain")
    assert [(job.id, job.order) for job in q.claim()] == [("a", "o"), ("other", "p"), ("plain", None)]


def test_detail_names_the_first_in_line(q):
    line(q, "a", "b", "c")
    q.take("a")
    detail = q.store.detail("c")
    assert (detail.record.status, detail.record.place) == (Status.QUEUED, Place.BEHIND)
    assert (detail.blocker, q.blocker("a")) == (Edge("a", "job", Status.RUNNING), None)
    assert q.get("a").order_position < q.get("b").order_position < detail.record.order_position


def test_one_exchange_completes_a_task_and_claims_the_next(q):
    line(q, "a", "b", "c")
    reply = q.exchange(outcomes=[completion(q.take("a"))], claim_request=claim_request(9))
    assert (ids(reply.jobs), q.get("a").order_position) == (["b"], None)


INTERRUPTIONS = {
    "retry": lambda q, job: q.retry(job, 5),
    "crash": lambda q, job: q.end(job, Kind.CRASHED, Status.RETRY_SCHEDULED, b"died", delay=5 * SECOND),
    "snooze": lambda q, job: q.release(job, delay=5 * SECOND),
    "sleep": lambda q, job: q.end(job, Kind.SUSPENDED, Status.QUEUED, delay=5 * SECOND, awaits="sleep"),
    "signal": lambda q, job: q.suspend(job, "signal:go", delay=5 * SECOND),
    "lost lease": lambda q, job: None,
}


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_a_task_stays_first_through_an_interruption(q, interruption):
    line(q, "a", "b")
    INTERRUPTIONS[interruption](q, q.take("a"))
    line(q, "c", priority=9)
    assert q.claim() == []
    q.tick(LEASE)
    assert drain(q) == ["a", "b", "c"]


def test_a_task_stays_first_while_it_gathers(q):
    line(q, "a", "b")
    job = q.take("a")
    q.put("child")
    q.gather(job, "child")
    assert drain(q) == ["child", "a", "b"]


def test_a_task_stays_first_when_it_is_given_back_with_a_limit(q):
    line(q, "a", "b")
    q.end(q.take("a"), Kind.UNSTARTED, Status.QUEUED, limits=slots(1))
    assert drain(q) == ["a", "b"]


def test_nothing_overtakes_a_first_that_is_paused_unserved_or_limited(q):
    holder = q.start("holder", limits=slots(1))
    line(q, "a", name="other", limits=slots(1))
    line(q, "b")
    assert q.claim() == []
    q.complete(holder)
    assert q.claim(**only("job")) == []
    q.store.pause("", "other", True)
    assert q.claim() == []
    q.store.pause("", "other", False)
    assert drain(q) == ["a", "b"]


def test_a_delayed_task_joins_when_it_is_due(q):
    line(q, "later", delay=2 * SECOND)
    line(q, "sooner", "as soon", delay=SECOND)
    line(q, "now")
    assert (q.get("later").order_position, q.place("now")) == (None, Place.READY)
    q.tick(2)
    line(q, "last")
    assert drain(q) == ["now", "sooner", "as soon", "later", "last"]


def test_a_dependent_joins_when_it_is_free_of_its_parents(q):
    parent = q.start("parent")
    line(q, "child", after=("parent",))
    line(q, "a")
    q.complete(parent)
    line(q, "b")
    assert drain(q) == ["a", "child", "b"]


def test_a_task_may_run_after_one_with_its_own_key(q):
    line(q, "parent")
    line(q, "child", after=("parent",))
    line(q, "other")
    assert drain(q) == ["parent", "other", "child"]


def test_a_large_fan_out_joins_in_enqueue_order(q):
    parent = q.start("parent")
    # The ids sort the other way, in case a store reads its edges by id.
    made = [f"t{9_999 - n}" for n in range(2 * BATCH_SIZE + 20)]
    line(q, *made, after=("parent",))
    q.complete(parent)
    q.tick()
    dependents = [task for task in q.everything() if task.order]
    assert ids(sorted(dependents, key=lambda task: task.order_position)) == made
    assert ids(q.claim()) == made[:1]


def test_cancelling_lets_nothing_overtake(q):
    line(q, "a", "b", "c", "d")
    job = q.take("a")
    q.cancel("b")
    assert (q.claim(), q.blocker("c")) == ([], "a")
    q.complete(job)
    q.cancel("c")
    assert drain(q) == ["d"]


@pytest.mark.parametrize("ending", ["report", "recovery"])
def test_a_cancelled_lease_stays_first_until_it_ends(q, ending):
    line(q, "a", "b")
    job = q.take("a")
    q.cancel("a")
    line(q, "c")
    assert (q.claim(), q.blocker("b")) == ([], "a")
    q.complete(job) if ending == "report" else q.tick(LEASE)
    assert drain(q) == ["b", "c"]


def test_a_task_replayed_under_its_own_cancelled_lease_joins_when_that_ends(q):
    line(q, "a", "b")
    job = q.take("a")
    q.cancel("a")
    assert q.replay("a") is Verdict.OK
    line(q, "c")
    assert q.claim() == []
    q.release(job)
    assert drain(q) == ["b", "c", "a"]


def test_a_parked_task_does_not_hold_up_its_line(q):
    job = q.start("old", unique="u")
    q.cancel("old")
    line(q, "parked", unique="u")
    line(q, "a")
    assert drain(q) == ["a"]
    q.release(job)
    assert drain(q) == ["parked"]


@pytest.mark.parametrize("maintenance", [True, False])
def test_a_task_that_expires_leaves_its_line(q, clock, maintenance):
    line(q, "first", "second", expires=SECOND)
    line(q, "third")
    assert q.get("second").wake_at == clock.now + SECOND
    clock.advance(1)
    assert ids(q.exchange(claim_request=claim_request(9), maintenance=maintenance).jobs) == ["third"]
    assert q.status("first", "second") == [Status.CANCELLED] * 2


@pytest.mark.parametrize("cause", ["error", "lost lease"])
def test_a_dead_letter_blocks_its_key_and_is_kept(q, cause):
    line(q, "a", "b", max_attempts=1, keep=0)
    job = q.take("a")
    q.bury(job) if cause == "error" else q.tick(LEASE)
    q.tick(99 * DAY / SECOND)
    assert (q.claim(), q.get("a").wake_at) == ([], None)
    assert q.store.detail("b").blocker == Edge("a", "job", Status.DEAD_LETTER)


def test_a_dead_letter_blocks_tasks_that_come_later(q):
    q.bury(q.start("a", order="o"))
    line(q, "b")
    assert (q.claim(), q.blocker("b")) == ([], "a")


@pytest.mark.parametrize("fresh", [False, True])
def test_a_dead_letter_is_replayed_in_its_place(q, fresh):
    line(q, "a", "b")
    q.bury(q.take("a"))
    assert q.replay("a", fresh) is Verdict.OK
    assert drain(q) == ["a", "b"]


def test_a_dead_letter_is_revived_in_its_place(q):
    line(q, "a", "b")
    job = q.take("a")
    q.bury(q.start("child"))
    assert q.store.watch("a", job.token, ["child"]) == (Verdict.OK, None)
    q.bury(job, stopped_by="child")
    q.replay("child")
    assert drain(q) == ["child", "a", "b"]


def test_deleting_a_dead_letter_unblocks_its_key(q):
    line(q, "a", "b", "c")
    q.bury(q.take("a"))
    assert q.delete("a") is Verdict.OK
    assert drain(q) == ["b", "c"]


def test_a_dead_letter_that_does_not_block_is_deleted_in_its_time(q):
    line(q, "a", order_skips_dead=True, keep=SECOND)
    line(q, "b")
    q.bury(q.take("a"))
    assert drain(q) == ["b"]
    q.tick(1)
    assert q.get("a") is None


@pytest.mark.parametrize("ending", ["complete", "bury", "cancel"])
def test_other_replays_join_the_back(q, ending):
    line(q, "a", "b", "c", order_skips_dead=True)
    q.cancel("a") if ending == "cancel" else getattr(q, ending)(q.take("a"))
    assert q.replay("a") is Verdict.OK
    assert drain(q) == ["b", "c", "a"]


def test_resends_neither_join_twice_nor_advance_the_line_twice(q):
    for _ in range(2):
        line(q, "a", "b", "c")
    job = q.take("a")
    q.complete(job)
    running = q.take("b")
    assert (q.complete(job), q.claim()) == (Verdict.OK, [])
    q.complete(running)
    assert drain(q) == ["c"]


def test_a_stale_outcome_does_not_advance_the_line(q):
    line(q, "a", "b")
    stale = q.take("a")
    q.tick(LEASE)
    q.take("a")
    assert (q.complete(stale), q.claim()) == (Verdict.STALE, [])


@pytest.mark.parametrize("options", [{}, {"delay": DAY}], ids=["in line", "not yet in line"])
def test_waiting_for_a_task_behind_is_a_cycle(q, options):
    job = q.start("a", order="o")
    line(q, "b", **options)
    assert q.store.watch("a", job.token, ["b"]) == (Verdict.CYCLE, "b")
    assert q.get("a").open_edges == 0


def test_waiting_for_the_dependent_of_a_task_behind_is_a_cycle(q):
    job = q.start("a", order="o")
    line(q, "b")
    q.put("child", after=("b",))
    assert q.store.watch("a", job.token, ["child"]) == (Verdict.CYCLE, "child")


def test_two_lines_cannot_wait_for_each_other(q):
    one, other = q.start("o1", order="o"), q.start("p1", order="p")
    q.put("o2", order="o")
    q.put("p2", order="p")
    q.gather(one, "p2")
    assert q.store.watch("p1", other.token, ["o2"]) == (Verdict.CYCLE, "o2")


def test_waiting_for_a_finished_task_of_the_same_key_is_no_cycle(q):
    line(q, "a", "b")
    q.complete(q.take("a"))
    assert q.store.watch("b", q.take("b").token, ["a"]) == (Verdict.OK, None)


def test_the_tasks_of_a_step_join_in_order(q):
    job = q.start("parent")
    inserts = [insert_params(task_id, order="o") for task_id in "cba"]
    q.save_step("parent", job.token, "spawn", b"v", inserts)
    assert drain(q) == ["c", "b", "a"]


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("commit", [True, False])
def test_a_task_joins_with_the_callers_commit_or_never(q, connection, commit):
    line(q, "a")
    q.store.enqueue([insert_params(task_id, order="o") for task_id in "bc"], connection)
    connection.commit() if commit else connection.rollback()
    line(q, "d")
    assert drain(q) == list("abcd" if commit else "ad")


@pytest.mark.stores("postgres")
def test_an_open_transaction_does_not_hold_up_its_line(q, connection):
    line(q, "a", "b")
    job = q.take("a")
    q.store.enqueue([insert_params("uncommitted", order="o")], connection)
    q.complete(job)
    job = q.take("b")
    connection.commit()
    assert q.claim() == []
    q.complete(job)
    assert drain(q) == ["uncommitted"]


@pytest.mark.parametrize("page", [1, 99])
def test_a_copy_keeps_the_order_of_the_line(q, another, page):
    line(q, "c", delay=SECOND)
    line(q, "a", "b")
    q.tick(1)
    target = q.copy_to(another(), page)
    line(target, "d")
    assert drain(target) == ["a", "b", "c", "d"]
    target.audit()


def test_a_copy_keeps_a_dead_letter_in_its_place(q, another):
    line(q, "a", "b")
    q.bury(q.take("a"))
    target = q.copy_to(another())
    target.tick(99 * DAY / SECOND)
    assert (target.claim(), target.blocker("b")) == ([], "a")
    target.replay("a")
    assert drain(target) == ["a", "b"]


def test_a_copy_is_not_blocked_for_ever_by_a_cancelled_lease(q, another):
    line(q, "a", "b")
    q.take("a")
    q.cancel("a")
    target = q.copy_to(another())
    target.tick(LEASE)
    assert drain(target) == ["b"]


def test_racing_producers_and_workers_keep_each_key_in_order(q):
    started = {key: [] for key in "opq"}

    def work():
        for job in q.claim(2):
            started[job.order].append(job.id)
            q.complete(job)

    def produce(key):
        for n in range(15):
            q.put(f"{key}{n}", order=key)
            work()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(produce, started))
    for _ in range(15):
        work()
    assert started == {key: [f"{key}{n}" for n in range(15)] for key in started}
