"""An edit changes a task where it stands, and the store then treats it by its new values alone."""

import pytest
from msgspec.structs import replace

from dibs.core.queries import Query
from dibs.core.records import BLOCKING, EXPIRED, SECOND, Edit, Entry, Kind, Permit, Place, Status, Verdict
from tests.stores.driver import ids, insert_params, only, rate, slots, token

GO = "signal:go"
NEW = {"payload": b'{"new":1}', "priority": 7, "queue": "other"}


def lanes(q):
    """The counts of each queue that has tasks."""
    found = {lane.queue: {s: n for s, n in lane.counts.items() if n} for lane in q.store.queue_counts().lanes}
    return {queue: counts for queue, counts in found.items() if counts}


# Each of these puts the task "a" in one state, and returns what frees it to run.


def ready(q):
    q.put("a", spec=b"spec", digest="d", unique="u", labels=("tag:x",), fair="f", expires=99 * SECOND)
    return lambda: None


def just_enqueued(q):
    q.put("a")
    return lambda: None


def delayed(q):
    q.put("a", delay=5 * SECOND)
    return lambda: q.tick(5)


def backing_off(q):
    q.retry(q.start("a"), 5)
    return lambda: q.tick(5)


def waiting_at_a_limit(q):
    holder = q.start("holder", limits=slots(1))
    q.put("a", limits=slots(1))
    assert q.claim() == []
    return lambda: q.complete(holder)


def wanting_a_permit(q):
    holder = q.start("holder", limits=slots(1))
    q.end(q.start("a"), Kind.SUSPENDED, Status.QUEUED, awaits="permit", wanted=Permit("step", slots(1)))
    assert q.claim() == []
    return lambda: q.complete(holder)


def in_a_backlog(q):
    q.start("spender", limits=rate(1, burst=2), cost=2.0)
    q.put("a", limits=rate(1, burst=2), cost=8.0)
    assert (q.claim_all(), q.place("a")) == ([], Place.BACKLOG)
    return lambda: q.clock.advance(2)


def behind_in_an_order_line(q):
    first = q.start("first", order="o")
    q.put("a", order="o")
    return lambda: q.complete(first)


def behind_in_a_debounce_line(q):
    first = q.start("first", debounce="d")
    q.put("a", debounce="d")
    return lambda: q.complete(first)


def parked(q):
    cancelled = q.start("cancelled", unique="u")
    q.cancel("cancelled")
    q.put("a", unique="u")
    return lambda: q.release(cancelled)


def after_a_parent(q):
    parent = q.start("parent")
    q.put("a", after=("parent",))
    return lambda: q.complete(parent)


def awaiting_a_signal(q):
    q.suspend(q.start("a"), GO, delay=9 * SECOND)
    return lambda: q.store.signal("a", GO, b"1")


def reading_a_channel(q):
    q.wait_for(q.start("a"), channels={"news": 0})
    return lambda: q.publish("news", b"1")


def paused(q):
    q.store.pause("", "job", True)
    q.put("a")
    return lambda: q.store.pause("", "job", False)


def dead(q):
    job = q.start("a")
    q.save_step("a", job.token, "done", b"1")
    q.bury(job)
    return lambda: q.replay("a")


def blocking_its_line(q):
    q.bury(q.start("a", order="o"))
    q.put("next", order="o", priority=9)
    return lambda: q.replay("a")


def cancelled_while_it_ran(q):
    job = q.start("a")
    q.cancel("a")
    return lambda: (q.release(job), q.replay("a"))


def failed_upstream(q):
    q.bury(q.start("parent"))
    q.put("a", after=("parent",))
    return lambda: (q.replay("parent"), q.complete(q.take("parent")))


FREE = [ready, just_enqueued]
TIMERS = [delayed, backing_off]
HELD = [waiting_at_a_limit, wanting_a_permit, in_a_backlog, behind_in_an_order_line]
HELD += [behind_in_a_debounce_line, parked, after_a_parent, awaiting_a_signal, reading_a_channel, paused]
FINAL = [dead, blocking_its_line, cancelled_while_it_ran, failed_upstream]


@pytest.mark.parametrize("prepare", FREE + TIMERS + HELD + FINAL)
def test_a_task_takes_its_new_values_and_is_held_back_as_before(q, clock, prepare):
    free = prepare(q)
    before, steps, tallies = q.store.detail("a"), q.steps("a"), q.tallies()
    assert q.edit("a", b"why", **NEW) is Verdict.OK

    after, expected = q.store.detail("a"), replace(before.record, **NEW)
    if expected.place is Place.BACKLOG:
        expected.place, expected.gate = Place.READY, None
    assert (after.record, after.blocker, after.parents) == (expected, before.blocker, before.parents)
    assert after.entries == [*before.entries, Entry(clock.now, Kind.EDITED, b"why")]
    assert (q.steps("a"), q.tallies(), lanes(q)["other"]) == (steps, tallies, {expected.status: 1})
    assert ids(q.store.find(Query(expected.status, "other"))) == ["a"]
    assert "a" not in ids(q.store.find(Query(queue="default")))
    q.audit()

    assert prepare in FREE or q.claim_all() == []
    free()
    assert q.claim_all(queues=["elsewhere"]) == []
    (job,) = q.claim_all()
    assert (job.id, job.payload, job.queue) == ("a", NEW["payload"], "other")
    assert (q.complete(job), lanes(q)["other"]) == (Verdict.OK, {"completed": 1})


@pytest.mark.parametrize("prepare", FREE + TIMERS + HELD)
def test_a_postponed_task_waits_for_its_new_time_whatever_else_frees_it(q, clock, prepare):
    free, status, due = prepare(q), q.status("a"), clock.now + 20 * SECOND
    assert q.edit("a", delay=20 * SECOND) is Verdict.OK
    assert (q.status("a"), q.get("a").run_at) == (status, due)
    assert q.place("a") is (Place.BLOCKED if status is Status.WAITING else Place.TIMER)
    free()
    clock.now = due - 1
    assert (q.claim_all(), q.get("a").wake_at) == ([], due)
    q.audit()
    clock.now = due
    assert ids(q.claim_all()) == ["a"]


@pytest.mark.parametrize("prepare", HELD)
def test_running_a_task_now_gets_it_past_nothing_but_its_time(q, prepare):
    free = prepare(q)
    q.edit("a", delay=20 * SECOND)
    q.edit("a", delay=0)
    assert q.claim_all() == []
    free()
    assert ids(q.claim_all()) == ["a"]


@pytest.mark.parametrize("prepare", TIMERS)
def test_a_timer_is_run_now_without_maintenance_and_fires_no_second_time(q, clock, prepare):
    prepare(q)
    before = q.get("a")
    q.edit("a", delay=0)
    assert q.get("a") == replace(before, place=Place.READY, run_at=clock.now, wake_at=None)
    q.take("a")
    q.tick(5)
    assert (q.status("a"), q.claim()) == (Status.RUNNING, [])


@pytest.mark.parametrize("prepare", FINAL)
def test_a_final_task_takes_no_time(q, clock, prepare):
    prepare(q)
    before = q.store.detail("a")
    assert q.edit("a", delay=0, **NEW) is q.edit("a", run_at=clock.now) is Verdict.CONFLICT
    assert q.store.detail("a") == before


def test_a_task_that_is_running_completed_or_missing_is_not_edited(q):
    job = q.start("a")
    for end in (lambda: None, lambda: q.complete(job)):
        end()
        before = q.store.detail("a")
        assert q.edit("a", **NEW) is q.edit("a", delay=0) is Verdict.WRONG_STATE
        assert q.store.detail("a") == before
    assert (q.edit("nobody", **NEW), lanes(q)) == (Verdict.MISSING, {"default": {"completed": 1}})


@pytest.mark.parametrize(
    "change", [{}, {"payload": b""}, {"priority": 0}, {"queue": "default"}, {"run_at": 0}], ids=str
)
def test_only_the_fields_that_are_given_change(q, change):
    q.put("a", priority=3, queue="first", payload=b"old")
    before = q.get("a")
    assert q.edit("a", **change) is Verdict.OK
    assert (q.get("a"), q.kinds("a")) == (replace(before, **change), [Kind.EDITED])
    assert q.take("a").payload == change.get("payload", b"old")


def test_a_resend_gets_the_first_verdict_and_changes_nothing(q, clock):
    early, late = Edit(token(), "a", b"", priority=1), Edit(token(), "a", b"", priority=2)
    made = Edit(token(), "a", b"", payload=b"first", delay=5 * SECOND)
    assert q.store.edit(early) is Verdict.MISSING
    job = q.start("a")
    assert q.store.edit(late) is Verdict.WRONG_STATE
    q.release(job)
    assert q.store.edit(made) is Verdict.OK
    q.edit("a", payload=b"second")
    q.tick(1)
    before = q.store.detail("a")
    assert [q.store.edit(edit) for edit in (early, late, made)] == [
        Verdict.MISSING,
        Verdict.WRONG_STATE,
        Verdict.OK,
    ]
    assert q.store.detail("a") == before


def test_a_repeated_enqueue_is_compared_with_the_first_payload_and_undoes_no_edit(q):
    q.put("a", payload=b"old", digest="of old")
    q.edit("a", **NEW)
    assert q.put("a", payload=b"old", digest="of old") == q.get("a")
    assert q.take("a").payload == NEW["payload"]


def test_a_new_priority_or_time_reorders_tasks_within_a_group_and_between_groups(q, clock):
    q.store.enqueue(
        [insert_params(task_id, name=task_id[0]) for task_id in ("a1", "a2", "b1", "c1", "d1", "d2")]
    )
    q.edit("a1", priority=-1)
    q.edit("c1", priority=2)
    q.edit("d2", priority=1)
    q.edit("d1", run_at=clock.now - 1)
    assert ids(q.run(6)) == ["c1", "d2", "d1", "a2", "b1", "a1"]


def test_a_task_keeps_its_fair_key_in_its_new_queue(q):
    q.put_many(4, "big", fair="big", queue="other")
    q.put("small", fair="small")
    q.edit("small", queue="other")
    assert "small" in ids(q.run(2, queues=["other"]))


def test_a_limit_serves_its_waiters_by_their_new_priorities(q):
    job = q.start("holder", limits=slots(1))
    for name in "abc":
        q.put(name, name=name, limits=slots(1))
    assert q.claim_all() == []
    q.edit("c", priority=1)
    q.edit("a", priority=-1)
    for name in "cba":
        q.complete(job)
        job = q.take(name)


@pytest.mark.parametrize("change", [{"priority": -1}, {"delay": 99 * SECOND}, {"queue": "paused"}], ids=str)
def test_a_waiter_that_is_edited_out_of_the_way_frees_those_that_it_held_back(q, clock, change):
    limits = rate(1, burst=9)
    q.store.pause("paused", "", True)
    q.start("spender", limits=limits, cost=9.0)
    q.put("costly", name="costly", limits=limits, cost=9.0)
    q.put("cheap", limits=limits)
    assert q.claim_all() == []
    clock.advance(1)
    assert q.claim_all() == []
    q.edit("costly", **change)
    assert ids(q.claim_all()) == ["cheap"]


def test_a_task_obeys_the_pauses_of_its_new_queue_only(q):
    q.store.pause("paused", "", True)
    q.put("in")
    q.put("out", queue="paused")
    q.edit("in", queue="paused")
    q.edit("out", queue="default")
    assert (ids(q.claim_all()), q.store.detail("in").paused) == (["out"], True)
    q.store.pause("paused", "", False)
    assert ids(q.claim_all(queues=["paused"])) == ["in"]


def test_the_figures_of_a_lane_follow_the_task_but_its_totals_stay(q, clock):
    def figures():
        found = q.store.queue_counts().lanes
        return {lane.queue: (lane.delayed, lane.oldest, lane.tallies.get("retried", 0)) for lane in found}

    q.retry(q.start("a"), 5)
    q.edit("a", queue="other")
    assert figures() == {"default": (0, None, 1), "other": (1, None, 0)}
    q.edit("a", queue="third", delay=0)
    assert figures() == {"default": (0, None, 1), "other": (0, None, 0), "third": (0, clock.now, 0)}


def test_no_edit_lets_a_task_overtake_another_in_its_order_line(q, clock):
    for task_id in "abc":
        q.put(task_id, order="o")
    q.edit("a", delay=5 * SECOND, priority=-1)
    q.edit("b", delay=9 * SECOND, queue="other")
    q.edit("c", run_at=0, priority=9)
    assert (q.claim_all(), q.blocker("c")) == ([], "a")
    clock.advance(5)
    q.complete(q.take("a"))
    assert (q.claim_all(), q.blocker("c")) == ([], "b")
    q.tick(4)
    assert ids(q.run(2)) == ["b", "c"]


def test_a_delayed_task_that_is_run_now_joins_the_back_of_its_order_line(q):
    q.put("delayed", order="o", delay=99 * SECOND)
    q.put("first", order="o")
    q.edit("delayed", delay=0, priority=9)
    q.put("last", order="o")
    assert ids(q.run(3)) == ["first", "delayed", "last"]


def test_a_timer_that_has_run_out_joins_its_order_line_in_its_turn(q, clock):
    q.put("first", order="o", delay=SECOND)
    q.put("second", order="o", delay=2 * SECOND)
    clock.advance(3)
    q.edit("second", **NEW)
    q.edit("second", run_at=q.get("second").run_at)
    q.tick()
    assert ids(q.run(2)) == ["first", "second"]


def test_a_pending_debounced_task_is_still_pending_after_an_edit(q, clock):
    options = {"debounce": "d", "quiet": 5 * SECOND, "max_wait": 60 * SECOND}
    q.put("a", **options)
    q.edit("a", delay=0, **NEW)
    taker = q.put("b", payload=b"latest", **options)
    assert (taker.id, taker.queue, taker.run_at) == ("a", "other", clock.now + 5 * SECOND)
    q.tick(5)
    assert [(job.id, job.payload) for job in q.claim_all()] == [("a", b"latest")]


@pytest.mark.parametrize(("quiet", "expected"), [(0, ["a", "b"]), (9, ["b", "a"])])
def test_a_debounce_takes_an_edited_task_out_of_its_order_line_unless_it_makes_it_due(q, quiet, expected):
    q.put("a", debounce="d", order="o")
    q.put("b", order="o")
    q.edit("a", delay=5 * SECOND)
    q.put("again", debounce="d", order="o", quiet=quiet * SECOND)
    q.tick(5)
    assert ids(q.run(2)) == expected


def test_the_time_of_expiry_follows_the_due_time(q, clock):
    for task_id in ("kept", "postponed", "backdated"):
        q.put(task_id, expires=10 * SECOND)
    clock.advance(9)
    q.edit("kept", **NEW)
    q.edit("postponed", delay=SECOND)
    q.edit("backdated", run_at=clock.now - 10 * SECOND)
    assert q.status("backdated") is Status.QUEUED
    q.tick()
    assert q.status("kept", "backdated") == [Status.QUEUED, Status.CANCELLED]
    q.tick(1)
    assert (q.get("kept").error, q.get("postponed").wake_at) == (EXPIRED, clock.now + 10 * SECOND)


def test_a_blocked_task_keeps_its_timeout_and_a_final_one_its_deletion_time(q):
    q.suspend(q.start("blocked"), GO, delay=5 * SECOND)
    q.bury(q.start("dead", keep=5 * SECOND))
    q.tick(4)
    q.edit("blocked", delay=0, **NEW)
    q.edit("dead", **NEW)
    assert q.claim_all() == []
    q.tick(1)
    assert (ids(q.claim_all()), q.get("dead")) == (["blocked"], None)


def test_an_edited_task_keeps_its_labels_and_dependents_and_is_copied_as_it_is(q, another):
    q.bury(q.start("a", order="o", labels=("tag:x",)))
    q.put("child", after=("a",))
    q.edit("a", **NEW)
    for store in (q.copy_to(another()), q):
        assert (store.labelled("tag:x"), store.labelled(BLOCKING)) == (["a"], ["a"])
        assert store.kinds("a") == [Kind.FAILED, Kind.EDITED]
        store.replay("a")
        store.complete(store.take("a", queues=["other"]))
        assert ids(store.claim_all(**only("job"))) == ["child"]


def test_a_resent_enqueue_is_answered_with_the_edited_payload_even_if_that_is_empty(q):
    params = insert_params("a", payload=b"first")
    q.store.enqueue([params])
    assert q.store.edit(Edit(token(), "a", b"note", payload=b"")) is Verdict.OK
    assert [record.payload for record in q.store.enqueue([params]).records] == [b""]
