"""An edit and another call on the same task take effect one after the other, whichever is first."""

import pytest

from dibs.core.records import BATCH_SIZE, SECOND, Action, Change, Edit, Kind, Place, Status, Verdict
from dibs.stores.postgres.scripts import Statements
from dibs.stores.urls import prefix
from tests.stores import test_debounce as debounce
from tests.stores.driver import claim_request, completion, ids, insert_params, only, slots, token

pytestmark = pytest.mark.stores("postgres")

# A policy on the rows stops the named function or statement between reading a task and locking it.
STOP_IN = """
    CREATE FUNCTION @stop() RETURNS bool LANGUAGE plpgsql SET lock_timeout = 0 AS $$
    DECLARE
        _stack text;
    BEGIN
        GET DIAGNOSTICS _stack = PG_CONTEXT;
        PERFORM pg_advisory_xact_lock_shared(1) WHERE strpos(_stack, '%s') > 0;
        RETURN true;
    END $$;
    CREATE POLICY stop ON @tasks USING (@stop());
    ALTER TABLE @tasks ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    SELECT pg_advisory_lock(1)
"""


def edit_of(task_id, **values):
    return Edit(token(), task_id, b"note", **values)


@pytest.fixture
def editing(uncommitted):
    return lambda task_id, **values: uncommitted(operation="edit", edit=edit_of(task_id, **values))


@pytest.fixture
def owner(role, admin, namespace, reach):
    """A store whose role is no superuser, so that row policies apply to it."""
    admin.execute(f"CREATE SCHEMA {namespace} AUTHORIZATION {namespace}")
    return reach(role)


@pytest.fixture
def edit_during_claim(owner, admin, namespace, background, until_blocked):
    def edit_during_claim(function, edit, **options):
        admin.execute(Statements(namespace, prefix(namespace)).fill(STOP_IN % function))
        until_blocked(claim := background(owner.claim_all, **options))
        try:
            assert (owner.store.edit(edit), claim.done()) == (Verdict.OK, False)
        finally:
            admin.execute("SELECT pg_advisory_unlock(1)")
        return ids(claim.result())

    return edit_during_claim


def test_an_edit_and_a_claim(q, uncommitted, editing, overlap):
    q.put("a")
    claiming = uncommitted(claim_request=claim_request())
    assert overlap(claiming, q.store.edit, edit_of("a", payload=b"late")) is Verdict.WRONG_STATE
    assert q.get("a").payload == b"{}"

    q.put("b")
    (job,) = overlap(editing("b", payload=b"mended"), q.claim)
    assert (job.id, job.payload) == ("b", b"mended")

    q.put("c")
    assert overlap(editing("c", delay=SECOND), q.claim) == []
    q.put("d")
    assert overlap(editing("d", queue="other"), q.claim, queues=["default"]) == []
    assert ids(q.claim(queues=["other"])) == ["d"]


@pytest.mark.parametrize(("name", "stop_in"), [("job", "lock_first"), ("other", "tideq")])
def test_a_claim_does_not_take_a_task_that_left_its_queue_as_it_was_locking_it(
    owner, edit_during_claim, name, stop_in
):
    """With two lanes, some servers, such as 15.18, prevent this by themselves. 14.12 does not."""
    owner.put("t0")
    owner.put("t1", name=name)
    assert edit_during_claim(stop_in, edit_of("t0", queue="other"), queues=["default"]) == ["t1"]
    assert ids(owner.claim()) == ["t0"]


def test_a_claim_takes_a_task_once_that_moved_back_as_it_was_locking_it(owner, edit_during_claim):
    made = owner.put_many(4, limits=slots(9))
    assert sorted(edit_during_claim("read_tasks", edit_of("t0", priority=-1))) == made


def test_an_edited_task_keeps_a_head_while_a_claim_deletes_that_of_its_new_group(q, uncommitted):
    q.put("moved", queue="other")
    q.put("first")
    q.put("another", name="another")
    claiming = uncommitted(claim_request=claim_request(9, queues=["default"]))
    assert q.store.edit(edit_of("moved", queue="default")) is Verdict.OK
    claiming.commit()
    assert ids(q.claim(queues=["default"], **only("job"))) == ["moved"]


def test_an_edit_and_a_cancel(q, uncommitted, editing, overlap):
    q.put_many(2)
    cancelling = uncommitted(operation="change", change=Change(token(), Action.CANCEL, ["t0"]))
    assert overlap(cancelling, q.store.edit, edit_of("t0", delay=0)) is Verdict.CONFLICT
    assert overlap(editing("t1", queue="other", delay=SECOND), q.cancel, "t1") is Verdict.OK
    assert (q.status("t0", "t1"), q.get("t1").queue) == ([Status.CANCELLED] * 2, "other")


def test_an_edit_and_a_debounce(q, uncommitted, editing, overlap):
    debounce.edit(q, "a")
    overlap(uncommitted(debounce.edit_params("b")), q.store.edit, edit_of("a", payload=b"mended", delay=0))
    assert (q.get("a").payload, q.place("a")) == (b"mended", Place.READY)
    assert overlap(editing("a", payload=b"again", priority=7), debounce.edit, q, "c") == "a"
    assert (q.get("a").payload, q.get("a").priority, q.place("a")) == (b"c", 7, Place.TIMER)


def test_payloads_take_effect_in_the_order_of_their_commits(q, connection):
    keys = [f"k{n}" for n in range(BATCH_SIZE + 1)]
    q.store.enqueue([debounce.edit_params(key, debounce=key) for key in keys])
    last = keys[-1]
    q.store.enqueue([debounce.edit_params(f"new {key}", debounce=key) for key in keys], connection)
    assert q.store.edit(edit_of("k0", payload=b"early")) is Verdict.OK
    connection.commit()
    assert q.store.edit(edit_of(last, payload=b"late")) is Verdict.OK
    q.tick()
    assert (q.get("k0").payload, q.get(last).payload) == (b"new k0", b"late")


def test_an_edit_and_a_parents_completion(q, uncommitted, editing, overlap):
    job = q.start("parent")
    q.put("a", after=("parent",))
    overlap(uncommitted(outcomes=[completion(job)]), q.store.edit, edit_of("a", delay=SECOND))
    assert (q.status("a"), q.place("a")) == (Status.QUEUED, Place.TIMER)

    job = q.start("second parent")
    q.put("b", after=("second parent",))
    other = editing("b", delay=SECOND, queue="other")
    assert q.complete(job) is Verdict.OK
    other.commit()
    assert (q.claim(), q.place("b")) == ([], Place.TIMER)
    q.tick(1)
    assert ids(q.claim(queues=["other"])) == ["b"]


def test_an_edit_and_the_completion_of_the_task_before_it_in_line(q, uncommitted, editing, overlap):
    job = q.start("a", order="o")
    q.put_many(2, order="o")
    overlap(editing("t0", queue="other"), q.complete, job)
    overlap(uncommitted(outcomes=[completion(q.take("t0"))]), q.store.edit, edit_of("t1", queue="other"))
    assert ids(q.claim(queues=["other"])) == ["t1"]


def test_an_edited_arrival_keeps_its_turn(q, connection):
    inserts = [insert_params(f"t{n}", order="o") for n in range(BATCH_SIZE + 2)]
    q.store.enqueue(inserts, connection)
    connection.commit()
    assert q.store.edit(edit_of(inserts[-1].id, queue="other")) is Verdict.OK
    q.tick()
    assert ids(sorted(q.everything(), key=lambda task: task.order_position)) == ids(inserts)


def test_a_resend_that_overtakes_its_first_try_changes_nothing(q, uncommitted, overlap, clock):
    q.put("a")
    edit = edit_of("a", delay=SECOND)
    first = uncommitted(operation="edit", edit=edit)
    clock.advance(1)
    assert overlap(first, q.store.edit, edit) is Verdict.OK
    assert (q.get("a").run_at, q.kinds("a")) == (clock.now, [Kind.EDITED])
