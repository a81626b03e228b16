"""A name and debounce key have one pending task, which runs with the last payload."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from dibs.core.records import DAY, SECOND, Kind, Place, Status, Verdict
from dibs.errors import InvalidTask
from tests.stores.driver import LEASE, ids, insert_params, slots


def edit_params(task_id, quiet=5, max_wait=60, debounce="d", **options):
    """A debounced task whose payload is its own id, so that a run shows which enqueue it serves."""
    times = {"quiet": quiet * SECOND, "max_wait": max_wait * SECOND}
    return insert_params(task_id, payload=task_id.encode(), debounce=debounce, **times, **options)


def edit(q, task_id, **options):
    """Enqueue, and return the id of the task that now has the payload."""
    (record,) = q.store.enqueue([edit_params(task_id, **options)]).records
    return record.id if record else task_id


def begin(q, task_id, **options):
    edit(q, task_id, quiet=0, **options)
    return q.take(task_id)


def runs(q):
    return [(job.id, job.payload.decode()) for job in q.claim()]


def test_a_burst_runs_once_with_the_last_payload_after_a_quiet_time(q, clock):
    for task_id in "abc":
        assert edit(q, task_id) == "a"
        q.tick(4)
        assert runs(q) == []
    assert q.exchange(maintenance=True).next_at <= clock.now + SECOND
    clock.advance(1)
    (job,) = q.claim()
    assert (job.id, job.payload, job.debounce, q.counts()) == ("a", b"c", "d", {"running": 1})


def test_the_start_never_moves_past_max_wait(q, clock):
    began = clock.now
    for n in range(3):
        edit(q, f"t{n}", max_wait=10)
        clock.advance(4)
    assert q.get("t0").run_at == began + 10 * SECOND
    assert edit(q, "late", max_wait=10) == "t0"
    assert runs(q) == [("t0", "late")]


def test_a_delay_beyond_max_wait_is_kept(q, clock):
    edit(q, "a", delay=99 * SECOND)
    clock.advance(1)
    edit(q, "b", delay=99 * SECOND)
    assert q.get("a").run_at == clock.now + 98 * SECOND


def test_a_shorter_quiet_time_brings_the_start_forward(q):
    edit(q, "a")
    edit(q, "b", quiet=0)
    assert runs(q) == [("a", "b")]


def test_an_enqueue_changes_only_the_payload_and_the_due_time(q, clock):
    edit(q, "a", spec=b"first")
    before = q.get("a")
    clock.advance(1)
    other = edit_params("b", queue="other", spec=b"second", priority=3, fair="f", order="o", limits=slots(1))
    due = clock.now + 5 * SECOND
    assert q.store.enqueue([other]).records == [replace(before, payload=b"b", run_at=due, wake_at=due)]
    assert (ids(q.everything()), q.limit_states()) == (["a"], {})


def test_a_payload_of_any_size_replaces_one_of_any_other(q):
    for n, size in enumerate([1, 300_000, 0, 70_000, 2]):
        q.store.enqueue([replace(edit_params(f"t{n}"), payload=b"x" * size)])
        assert q.get("t0").payload == b"x" * size


def test_each_name_and_key_has_its_own_task(q):
    assert [edit(q, "a"), edit(q, "b", name="other"), edit(q, "c", debounce="e")] == ["a", "b", "c"]


def test_the_enqueues_of_one_call_are_merged_too(q):
    stored = q.store.enqueue([edit_params(task_id) for task_id in "abc"])
    assert ids(stored.records[1:]) == ["a", "a"]
    q.tick(5)
    assert runs(q) == [("a", "c")]


def test_a_task_that_is_ready_but_unclaimed_is_postponed(q):
    holder = q.start("holder", limits=slots(1))
    edit(q, "a", limits=slots(1))
    q.put("next", limits=slots(1), delay=5 * SECOND)
    q.tick(5)
    assert runs(q) == []
    q.complete(holder)
    assert (edit(q, "b"), q.place("a")) == ("a", Place.TIMER)
    q.complete(q.take("next"))
    q.tick(5)
    assert runs(q) == [("a", "b")]


def test_a_task_at_its_max_wait_keeps_its_place_in_the_queue(q):
    edit(q, "a", max_wait=5)
    q.tick(6)
    q.put("later")
    q.tick(1)
    edit(q, "b", max_wait=5)
    assert runs(q) == [("a", "b"), ("later", "{}")]


def test_expiry_counts_from_the_postponed_start(q):
    edit(q, "a", expires=2 * SECOND)
    q.tick(6)
    edit(q, "b")
    q.tick(6)
    assert runs(q) == [("a", "b")]


STARTED = {
    "running": lambda q, job: None,
    "retry": lambda q, job: q.retry(job, 20),
    "snooze": lambda q, job: q.release(job, delay=20 * SECOND),
    "signal": lambda q, job: q.suspend(job, "signal:go", delay=20 * SECOND),
}


@pytest.mark.parametrize("state", STARTED)
def test_once_it_has_started_enqueues_go_to_one_successor_that_starts_after_it(q, state):
    STARTED[state](q, begin(q, "a"))
    assert [edit(q, "b"), edit(q, "c")] == ["b", "b"]
    q.tick(5)
    assert (runs(q), q.place("b"), q.blocker("b")) == ([], Place.BEHIND, "a")
    assert edit(q, "d") == "b"
    q.tick(LEASE)
    (job,) = q.claim()
    assert (job.id, job.payload) == ("a", b"a")
    q.complete(job)
    assert runs(q) == [("b", "d")]


@pytest.mark.parametrize("ending", ["complete", "bury"])
def test_a_successor_still_waits_for_its_quiet_time(q, ending):
    job = begin(q, "a")
    edit(q, "b")
    getattr(q, ending)(job)
    assert (runs(q), q.get("a").debounce_position) == ([], None)
    q.tick(5)
    assert runs(q) == [("b", "b")]


def test_a_task_given_back_unstarted_is_pending_again(q):
    q.end(begin(q, "a"), Kind.UNSTARTED, Status.QUEUED)
    assert edit(q, "b", quiet=0) == "a"
    assert runs(q) == [("a", "b")]


def test_the_last_payload_goes_to_the_successor_of_a_task_given_back_unstarted(q):
    job = begin(q, "a")
    edit(q, "b", quiet=0)
    q.end(job, Kind.UNSTARTED, Status.QUEUED)
    assert edit(q, "c", quiet=0) == "b"
    assert [(job.id, job.payload) for job in q.run(2, 9)] == [("a", b"a"), ("b", b"c")]


@pytest.mark.parametrize("ending", ["cancel", "expiry"])
def test_a_task_that_ended_unstarted_takes_no_payload(q, ending):
    edit(q, "a", expires=SECOND)
    q.cancel("a") if ending == "cancel" else q.tick(6)
    assert edit(q, "b", quiet=0) == "b"
    assert runs(q) == [("b", "b")]


def test_a_cancelled_successor_makes_way_for_another(q):
    job = begin(q, "a")
    edit(q, "b")
    q.cancel("b")
    assert (edit(q, "c", quiet=0), runs(q)) == ("c", [])
    q.complete(job)
    assert runs(q) == [("c", "c")]


@pytest.mark.parametrize("ending", ["report", "recovery"])
def test_a_successor_waits_for_a_cancelled_lease(q, ending):
    job = begin(q, "a")
    q.cancel("a")
    assert (edit(q, "b", quiet=0), runs(q), q.blocker("b")) == ("b", [], "a")
    q.complete(job) if ending == "report" else q.tick(LEASE)
    assert runs(q) == [("b", "b")]


def test_a_resend_brings_back_no_older_payload_and_moves_no_start(q, clock):
    for task_id in "abc":
        edit(q, task_id)
    clock.advance(4)
    assert [edit(q, "a"), edit(q, "b")] == ["a", "a"]
    clock.advance(1)
    assert runs(q) == [("a", "c")]


def test_a_resend_with_a_derived_id_is_answered_by_the_task_that_took_its_payload(q):
    derived = {"digest": "digest", "origin": 7}
    assert [edit(q, "a"), edit(q, "b", **derived), edit(q, "c"), edit(q, "b", **derived)] == ["a"] * 4
    assert q.get("a").payload == b"c"


def test_a_resend_makes_no_successor(q):
    for task_id in "ab":
        edit(q, task_id, quiet=0, keep=0)
    job = q.take("a")
    assert (edit(q, "b"), q.counts()) == ("a", {"running": 1})
    q.complete(job)
    q.tick(1)
    edit(q, "b")
    assert q.everything() == []


def test_a_refused_call_replaces_no_payload(q):
    edit(q, "a")
    before = q.get("a")
    with pytest.raises(InvalidTask):
        q.store.enqueue([edit_params("b", quiet=9), insert_params("bad", after=("nobody",))])
    assert q.get("a") == before
    edit(q, "b")
    assert q.get("a").payload == b"b"


def test_a_replay_is_refused_while_a_successor_is_pending(q):
    q.bury(begin(q, "a"))
    edit(q, "b", quiet=0)
    assert (q.replay("a"), q.status("a")) == (Verdict.SUCCESSOR_PENDING, Status.DEAD_LETTER)
    job = q.take("b")
    assert (q.replay("a"), runs(q)) == (Verdict.OK, [])
    q.complete(job)
    assert runs(q) == [("a", "a")]


def test_a_revival_is_refused_while_a_successor_is_pending(q):
    job = begin(q, "a")
    q.bury(q.start("child"))
    q.store.watch("a", job.token, ["child"])
    q.bury(job, stopped_by="child")
    edit(q, "b")
    q.replay("child")
    assert (q.status("a"), q.kinds("a")[-1]) == (Status.DEAD_LETTER, Kind.NOT_REVIVED)


def test_a_replayed_task_takes_no_payload_since_its_steps_belong_to_its_own(q):
    q.bury(begin(q, "a"))
    q.replay("a")
    assert edit(q, "b", quiet=0) == "b"
    assert [(job.id, job.payload) for job in q.run(2, 9)] == [("a", b"a"), ("b", b"b")]


def test_a_step_records_which_task_took_its_payload(q):
    edit(q, "a")
    job = q.start("parent")
    _, step = q.save_step("parent", job.token, "spawn", b"v", [edit_params("b")])
    assert (step.aliases, q.get("a").payload) == ({"b": "a"}, b"b")


def test_waiting_for_ones_own_successor_is_a_cycle(q):
    job = begin(q, "a")
    edit(q, "b")
    edit(q, "unrelated", name="other")
    assert q.store.watch("a", job.token, ["b"]) == (Verdict.CYCLE, "b")
    assert q.store.watch("a", job.token, ["unrelated"]) == (Verdict.OK, None)


def test_a_postponed_task_leaves_its_order_line_and_joins_the_back(q):
    edit(q, "a", order="o")
    q.tick(5)
    q.put_many(2, order="o")
    edit(q, "b", order="o")
    job = q.take("t0")
    q.tick(5)
    q.complete(job)
    assert ids(q.run(2, 9)) == ["t1", "a"]


def test_a_successor_joins_its_order_line_when_it_is_first_to_be_debounced(q):
    job = begin(q, "a", order="o")
    edit(q, "b", quiet=0, order="o")
    q.put("ordered", order="o")
    assert q.get("b").order_position is None
    q.complete(job)
    assert ids(q.run(2, 9)) == ["ordered", "b"]


def test_a_dead_letter_with_both_options_blocks_its_successor_until_it_is_deleted(q):
    job = begin(q, "a", order="o")
    edit(q, "b", quiet=0, order="o")
    q.bury(job)
    q.tick(99 * DAY / SECOND)
    assert (runs(q), q.blocker("b"), q.replay("a")) == ([], "a", Verdict.SUCCESSOR_PENDING)
    assert edit(q, "c", quiet=0, order="o") == "b"
    q.delete("a")
    assert runs(q) == [("b", "c")]


@pytest.mark.stores("sqlite", "postgres")
@pytest.mark.parametrize("commit", [True, False])
def test_a_payload_is_replaced_with_the_callers_commit_or_never(q, connection, commit):
    edit(q, "a")
    q.store.enqueue([edit_params("b")], connection)
    assert q.get("a").payload == b"a"
    connection.commit() if commit else connection.rollback()
    q.tick(5)
    assert runs(q) == [("a", "b" if commit else "a")]


@pytest.mark.stores("postgres")
def test_a_payload_that_commits_during_a_claim_is_not_lost(q, connection):
    edit(q, "a", quiet=0)
    q.store.enqueue([edit_params("b", quiet=0)], connection)
    early = q.claim()
    connection.commit()
    for job in early:
        q.complete(job)
    assert [payload for _, payload in runs(q)] == ["b"]


@pytest.mark.parametrize("page", [1, 99])
def test_a_copy_keeps_the_successor_behind_and_pending(q, another, page):
    job = begin(q, "a")
    edit(q, "b", quiet=0)
    target = q.copy_to(another(), page)
    assert (edit(target, "c", quiet=0), runs(target)) == ("b", [])
    target.complete(job)
    assert runs(target) == [("b", "c")]
    target.audit()


def test_racing_enqueues_make_one_task(q):
    with ThreadPoolExecutor(4) as pool:
        answers = set(pool.map(lambda n: edit(q, f"t{n}"), range(20)))
    assert [*answers] == ids(q.everything())
    assert q.counts() == {"queued": 1}
