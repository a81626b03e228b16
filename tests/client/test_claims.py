from datetime import timedelta

import pytest

import dibs
from dibs import LeaseLost, NewTask
from dibs.core.codec import Output
from dibs.core.ids import new_id
from dibs.core.records import InsertParams
from dibs.core.validation import moment

WRITES = {
    "renew": lambda client, task, token: client.renew(task, token),
    "complete": lambda client, task, token: client.complete(task, token, "stale"),
    "fail": lambda client, task, token: client.fail(task, token, "stale"),
    "bury": lambda client, task, token: client.fail(task, token, "stale", retry=False),
    "release": lambda client, task, token: client.release(task, token),
}


def assert_refused(client, task, token, writes=WRITES):
    before = client.inspect(task)
    for write in writes:
        with pytest.raises(LeaseLost, match=task.id):
            WRITES[write](client, task.id, token)
    assert client.inspect(task) == before


def test_a_claim_records_its_worker_and_lease(frozen, clock):
    task = frozen.enqueue("job", {"n": 1})
    claim = frozen.claim(worker="w1", lease=timedelta(seconds=45))
    assert claim.task == frozen.get(task)
    assert (claim.task.status, claim.task.worker, claim.task.attempts) == ("running", "w1", 1)
    assert claim.expires_at == claim.task.lease_expires_at == moment(clock.now) + timedelta(seconds=45)
    assert frozen.claim(worker="w2") is None


def test_a_claim_takes_only_the_names_and_queues_asked_for(client):
    for queue in ("x", "y"):
        client.enqueue_many([NewTask("aa", queue=queue), NewTask("bb", queue=queue)])

    def lanes(**wanted):
        return [(claim.task.queue, claim.task.name) for claim in client.claim_many(9, **wanted)]

    assert lanes(names=[]) == lanes(queues=[]) == lanes(names=["a"]) == []
    assert lanes(names=["bb"], queues=["y"]) == [("y", "bb")]
    assert lanes(names="aa") == [("x", "aa"), ("y", "aa")]
    assert lanes(queues="x") == [("x", "bb")]


def test_tokens_are_long_distinct_and_shown_nowhere(client):
    client.enqueue_many([NewTask("job")] * 50)
    claims = client.claim_many(50)
    assert len({claim.token for claim in claims}) == 50
    assert all(len(bytes.fromhex(claim.token)) >= 16 for claim in claims)
    claim = claims[0]
    client.fail(claim.task, claim.token, "no")
    for claim in claims[:2]:
        assert claim.token not in repr((claim, client.inspect(claim.task), client.list(), client.stats()))


def test_a_replaced_worker_changes_nothing(frozen, clock):
    task = frozen.enqueue("report")
    stale = frozen.claim(worker="a", lease=5)
    clock.advance(6)
    fresh = frozen.claim(worker="a")
    assert (fresh.task.id, fresh.task.attempts) == (task.id, 2)
    assert_refused(frozen, task, stale.token)
    frozen.complete(task, fresh.token, "fresh")
    assert_refused(frozen, task, stale.token)
    assert frozen.result(task) == "fresh"


def test_a_late_holder_that_nobody_replaced_may_finish(frozen, clock):
    task = frozen.enqueue("report")
    claim = frozen.claim(lease=5)
    clock.advance(3_600)
    frozen.complete(task, claim.token, "late")
    assert frozen.result(task) == "late"


def test_no_other_string_stands_in_for_a_token(frozen):
    task, other, unclaimed = frozen.enqueue_many([NewTask("job")] * 3)
    mine, theirs = (claim.token for claim in frozen.claim_many(2))
    near = [mine[:-1], mine + "0", mine + "\n", mine + "\0", f" {mine}", mine.encode()]
    for token in ["", "-", "0", "*", "0" * 32, "\ud800", "x" * 10**6, None, 0, theirs, task.id, *near]:
        assert_refused(frozen, task, token)
    for token in ["", "-", None, mine]:
        assert_refused(frozen, unclaimed, token)
    frozen.complete(other, theirs)


def test_repeating_a_completion_changes_nothing(frozen, clock):
    task = frozen.enqueue("job")
    token = frozen.claim().token
    frozen.complete(task, token, "first")
    done = frozen.inspect(task)
    clock.advance(1)
    frozen.complete(task, token, "second")
    assert frozen.inspect(task) == done
    assert_refused(frozen, task, token, ["renew", "fail", "bury", "release"])


def test_repeating_a_failure_spares_the_next_attempt(frozen):
    task = frozen.enqueue("job", backoff=0, max_attempts=2)
    token = frozen.claim().token
    frozen.fail(task, token, "first")
    frozen.claim()
    running = frozen.inspect(task)
    frozen.fail(task, token, "first")
    assert frozen.inspect(task) == running
    assert_refused(frozen, task, token, ["renew", "complete", "release"])


def test_the_fence_grows_with_every_claim_even_past_a_purge(frozen, clock):
    fences = []
    for _ in range(2):
        frozen.enqueue_many([NewTask("job")] * 2)
        fences += [claim.fence for claim in frozen.claim_many(2, lease=1)]
        clock.advance(2)
        for claim in frozen.claim_many(2):
            fences.append(claim.fence)
            frozen.complete(claim.task, claim.token)
        assert frozen.purge() == 2
    assert len(fences) == 8
    assert fences == sorted(set(fences))


def test_renewing_keeps_the_task_for_the_length_given_or_its_own(frozen, clock):
    task = frozen.enqueue("job")
    token = frozen.claim(lease=10).token
    clock.advance(9)
    assert frozen.renew(task, token, 100) == moment(clock.now) + timedelta(seconds=100)
    clock.advance(99)
    assert frozen.claim() is None
    assert frozen.renew(task, token) == moment(clock.now) + timedelta(seconds=10)
    clock.advance(11)
    assert frozen.claim().task.id == task.id


def test_failures_back_off_then_end_in_the_dead_letters(frozen, clock):
    task = frozen.enqueue("job", priority=5, max_attempts=4, backoff=dibs.Backoff(10, 3, 60, 0))
    for wait in (10, 30, 60):
        frozen.fail(task, frozen.claim().token, "busy")
        assert frozen.get(task).status == "retry_scheduled"
        clock.advance(wait - 0.001)
        assert frozen.claim() is None
        clock.advance(0.001)
    frozen.fail(task, frozen.claim().token, "still busy")
    dead = frozen.get(task)
    assert (dead.status, dead.attempts, dead.priority) == ("dead_letter", 4, 5)
    assert dead.error.message == "still busy"


def test_an_exception_is_kept_with_its_type_and_traceback(client):
    task = client.enqueue("job")
    try:
        raise OSError("nul \0, half \ud800 " + "x" * 10**6)
    except OSError as error:
        client.fail(task, client.claim().token, error, retry=False)
    dead = client.get(task)
    assert (dead.status, dead.attempts, dead.error.type) == ("dead_letter", 1, "OSError")
    assert dead.error.message.startswith("nul \0, half \\ud800 ")
    assert len(dead.error.message) < 5_000
    assert "test_an_exception_is_kept" in dead.error.traceback


def test_a_crash_never_starts_a_single_attempt_task_again(frozen, clock):
    task = frozen.enqueue("charge", max_attempts=1)
    frozen.claim(lease=1)
    clock.advance(2)
    assert frozen.claim() is None
    assert (frozen.get(task).status, frozen.get(task).error.type) == ("dead_letter", "LeaseExpired")


def test_releasing_uses_no_attempt_and_keeps_the_turn_unless_delayed(frozen, clock):
    first, second = frozen.enqueue_many([NewTask("job", max_attempts=1)] * 2)
    clock.advance(1)
    frozen.release(first, frozen.claim().token)
    claim = frozen.claim()
    assert (claim.task.id, claim.task.attempts) == (first.id, 1)
    frozen.release(first, claim.token, delay=5)
    assert [claim.task.id for claim in frozen.claim_many(2)] == [second.id]
    clock.advance(5)
    assert frozen.claim().task.attempts == 1


def test_one_claim_sees_past_more_maintenance_than_one_call_does(frozen, clock):
    frozen.enqueue_many([NewTask("other", delay=1)] * 1_200)
    task = frozen.enqueue("mine", delay=2)
    clock.advance(2)
    assert frozen.claim(names=["mine"]).task.id == task.id


def test_a_request_id_gets_the_same_claims_but_only_for_its_worker(client):
    client.enqueue_many([NewTask("job")] * 6)

    def claim(worker):
        return [(claim.task.id, claim.token) for claim in client.claim_many(2, worker, request_id="r")]

    first = claim("a")
    assert len(first) == 2
    assert claim("a") == first
    assert not set(claim("b")) & set(first)
    assert client.count("running") == 4


def test_a_claim_has_its_parents_results_in_place_of_their_outputs(client):
    parent = client.enqueue("parent")
    client.enqueue("child", {"pages": [Output(parent.id)]})
    client.complete(parent, client.claim().token, {"n": 1})
    assert client.claim().task.payload == {"pages": [{"n": 1}]}


@pytest.mark.parametrize(
    ("payload", "spec"),
    [(b"{", b""), (b"", b""), (b'{"a":"\xff"}', b""), (b"[]", b""), (b"[" * 10**5, b""), (b"{}", b"\x80")],
    ids=["cut", "empty", "not text", "not an object", "deep", "options"],
)
def test_an_unreadable_task_goes_to_the_dead_letters_and_harms_nothing(client, payload, spec):
    bad = InsertParams(new_id(), "job", "default", payload, spec)
    client._session.store.enqueue([bad])
    good = client.enqueue("job")
    assert client.claim().task.id == good.id
    assert [(task.id, task.error.type) for task in client.list("dead_letter")] == [(bad.id, "UnreadableTask")]
    assert client.inspect(bad.id).explanation.reason == "dead_letter"


def test_a_stored_backoff_that_makes_no_sense_falls_back_to_the_default(client):
    odd = InsertParams(new_id(), "job", "default", b"{}", b'{"backoff":[-1,0,0,9]}')
    client._session.store.enqueue([odd])
    client.fail(odd.id, client.claim().token, "no")
    assert client.get(odd.id).status == "retry_scheduled"
