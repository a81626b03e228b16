"""Lines keep their order and never stall, however calls and callers' transactions overlap."""

import pytest

from dibs.core.records import BATCH_SIZE, SECOND, Action, Change, Place, Status, Verdict
from tests.stores.driver import claim_request, completion, ids, insert_params, slots, step_write, token
from tests.stores.test_debounce import begin, edit, edit_params, runs

pytestmark = pytest.mark.stores("postgres")


def test_a_task_does_not_stay_behind_one_that_was_completing(q, uncommitted, overlap):
    overlap(uncommitted(outcomes=[completion(q.start("a", order="o"))]), q.put, "b", order="o")
    assert ids(q.claim()) == ["b"]


def test_a_completion_sees_a_task_that_was_joining(q, uncommitted, overlap):
    job = q.start("a", order="o")
    overlap(uncommitted(insert_params("b", order="o")), q.complete, job)
    assert ids(q.claim()) == ["b"]


def test_two_tasks_cannot_both_be_first(q, uncommitted, overlap):
    overlap(uncommitted(insert_params("a", order="o")), q.put, "b", order="o")
    assert ids(q.claim()) == ["a"]


def test_a_line_goes_on_when_its_first_two_end_at_once(q, uncommitted, overlap):
    job = q.start("a", order="o")
    q.put_many(2, order="o")
    overlap(uncommitted(operation="change", change=Change(token(), Action.CANCEL, ["t0"])), q.complete, job)
    assert ids(q.claim()) == ["t1"]


def test_a_timer_does_not_overtake_one_that_another_call_has_in_hand(q, holding, clock):
    q.put_many(2, order="o", delay=SECOND)
    q.put("unrelated", order="p", delay=SECOND)
    other = holding("t0")
    clock.advance(1)
    assert ids(q.claim()) == ["unrelated"]
    other.commit()
    q.tick()
    assert ids(q.run(2, 9)) == ["t0", "t1"]


def test_timers_of_one_instant_join_in_seq_order_across_batches(q, admin, named):
    made = q.put_many(BATCH_SIZE + 9, order="o", delay=SECOND)
    admin.execute(named("UPDATE @tasks SET wake_at = wake_at - 1 WHERE id = 't0'"))
    admin.execute(
        named("UPDATE @tasks SET wake_at = wake_at + 1 WHERE id = 't0'")
    )  # Its row is now the last.
    q.tick(1)
    assert ids(sorted(q.everything(), key=lambda task: task.order_position)) == made


def test_an_arrival_does_not_overtake_one_that_another_call_has_in_hand(q, connection, holding):
    q.store.enqueue([insert_params(task_id, order=task_id[0]) for task_id in ("a1", "a2", "b1")], connection)
    connection.commit()
    other = holding("a1")
    q.put("a3", order="a")
    assert ids(q.claim()) == ["b1"]
    other.commit()
    assert ids(q.run(3, 9)) == ["a1", "a2", "a3"]


def test_a_dependent_does_not_overtake_one_that_another_call_has_in_hand(q, holding):
    job = q.start("parent")
    q.put_many(3, order="o", after=("parent",))
    other = holding("t1")
    q.complete(job)
    assert q.status("t0", "t1", "t2") == [Status.QUEUED, Status.WAITING, Status.WAITING]
    other.commit()
    assert ids(q.run(3, 9)) == ["t0", "t1", "t2"]


def test_a_successor_does_not_stay_behind_a_task_that_was_completing(q, uncommitted, overlap):
    completing = uncommitted(outcomes=[completion(begin(q, "a"))])
    assert edit(q, "b") == "b"
    q.clock.advance(5)
    assert ids(overlap(completing, q.claim)) == ["b"]


def test_an_enqueue_sees_a_pending_task_that_was_being_claimed(q, uncommitted, overlap):
    edit(q, "a", quiet=0)
    assert overlap(uncommitted(claim_request=claim_request()), edit, q, "b") == "b"
    assert (q.get("a").payload, q.get("b").payload) == (b"a", b"b")


def test_an_enqueue_sees_a_pending_task_that_was_being_cancelled(q, uncommitted, overlap):
    edit(q, "a")
    cancelling = uncommitted(operation="change", change=Change(token(), Action.CANCEL, ["a"]))
    assert overlap(cancelling, edit, q, "b") == "b"


def test_a_resend_that_overtakes_its_first_try_moves_no_start(q, uncommitted, overlap, clock):
    edit(q, "a")
    first = uncommitted(edit_params("b"))
    clock.advance(1)
    assert (overlap(first, edit, q, "b"), q.get("a").run_at) == ("a", clock.now + 4 * SECOND)


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_an_open_transaction_holds_up_its_debounce_key_and_nothing_else(q, connection, level):
    job = begin(q, "a")
    edit(q, "b", quiet=0, order="o", limits=slots(1))
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
    (pending,) = q.store.enqueue([edit_params("c", quiet=0)], connection).records
    assert (pending.id, pending.payload) == ("b", b"c")

    assert q.complete(job) is Verdict.OK
    q.put("ordered", order="o", limits=slots(1))
    edit(q, "other", quiet=0, debounce="other")
    jobs = q.claim()
    assert sorted(ids(jobs)) == ["ordered", "other"]
    q.exchange(outcomes=[completion(job) for job in jobs])
    assert q.claim() == []
    connection.commit()
    assert runs(q) == [("b", "c")]
    q.audit()


def test_a_pending_task_runs_as_it_was_after_a_rollback(q, connection):
    edit(q, "a", quiet=0)
    q.store.enqueue([edit_params("b", quiet=0)], connection)
    assert runs(q) == []
    connection.rollback()
    q.tick(1)
    assert runs(q) == [("a", "a")]


def test_more_held_tasks_than_a_claim_takes_do_not_stop_it(q, connection):
    q.store.enqueue([edit_params(f"a{n}", quiet=0, debounce=f"k{n}") for n in range(5)])
    q.put("free")
    q.store.enqueue([edit_params(f"b{n}", quiet=0, debounce=f"k{n}") for n in range(5)], connection)
    replies = [q.exchange(claim_request=claim_request(1)) for _ in range(3)]
    assert [(ids(reply.jobs), reply.more) for reply in replies] == [([], True), ([], True), (["free"], False)]
    connection.commit()
    assert sorted(runs(q)) == [(f"a{n}", f"b{n}") for n in range(5)]


def test_a_claim_does_not_start_a_task_whose_replacement_has_yet_to_be_applied(q, connection, admin, named):
    edit(q, "a", quiet=0)
    q.store.enqueue([edit_params("b", quiet=0)], connection)
    connection.commit()
    # Another worker has begun to apply it.
    connection.execute("SET dibs.keys = '{}'")
    connection.execute(named("SELECT @lock_keys(ARRAY[@debounce_line('job', 'd')])"))
    assert runs(q) == []
    connection.rollback()
    assert runs(q) == [("a", "b")]


def test_a_resent_claim_keeps_a_task_whose_key_an_open_transaction_has(q, connection):
    edit(q, "a", quiet=0)
    asked = claim_request()
    jobs = q.exchange(claim_request=asked).jobs
    q.store.enqueue([edit_params("b")], connection)
    assert q.exchange(claim_request=asked).jobs == jobs != []


def test_an_enqueue_waits_for_the_transaction_that_made_the_pending_task(q, connection, overlap):
    q.store.enqueue([edit_params("a")], connection)
    assert q.store.enqueue([edit_params("b")], connection).records[0].id == "a"
    assert overlap(connection, edit, q, "c") == "a"
    q.tick(5)
    assert runs(q) == [("a", "c")]


@pytest.mark.parametrize("later", [None, "c"])
def test_the_last_payload_runs_though_its_task_is_cancelled_before_the_commit(q, connection, later):
    edit(q, "a")
    q.store.enqueue([edit_params("b")], connection)
    assert q.cancel("a") is Verdict.OK
    if later:
        q.store.enqueue([edit_params(later)], connection)
    connection.commit()
    q.tick()
    q.tick(5)
    assert (runs(q), q.counts()) == ([(later or "b", later or "b")], {"cancelled": 1, "running": 1})


def test_the_last_payload_runs_though_the_callers_snapshot_is_out_of_date(q, connection):
    edit(q, "a", quiet=0)
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    job = q.take("a")
    q.store.enqueue([edit_params("b", quiet=0)], connection)
    connection.commit()
    assert (runs(q), q.place("b")) == ([], Place.BEHIND)
    q.complete(job)
    assert runs(q) == [("b", "b")]


def test_a_replay_is_refused_while_an_open_transaction_adds_a_successor(q, connection):
    q.bury(begin(q, "a"))
    q.store.enqueue([edit_params("b")], connection)
    assert q.replay("a") is Verdict.SUCCESSOR_PENDING


@pytest.mark.parametrize("lost", [False, True])
def test_a_handlers_transaction_joins_lines_only_with_its_step(q, lost):
    job = q.start("job", order="o")
    edit(q, "a")

    def work(connection):
        q.store.enqueue([insert_params("first", order="o"), edit_params("b")], connection)
        if lost:
            q.release(job)
        return step_write("job", job.token, "s", b"v", [insert_params("second", order="o"), edit_params("c")])

    verdict, step = q.store.atomic("job", job.token, "s", work, 60)
    assert (verdict, step and step.aliases) == ((Verdict.STALE, None) if lost else (Verdict.OK, {"c": "a"}))
    q.complete(job)
    assert ids(q.run(1 if lost else 2, 9)) == (["job"] if lost else ["first", "second"])
    q.tick(5)
    assert runs(q) == [("a", "a" if lost else "c")]
