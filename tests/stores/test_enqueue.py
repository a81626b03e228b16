import pytest

from dibs.core.records import DAY, RESEND_WINDOW, SECOND, Place, Rule, Status, Verdict
from dibs.errors import InvalidTask, KeyConflict
from tests.stores.driver import ids, insert_params


@pytest.mark.parametrize(
    "extra", [{}, {"unique": "u", "expires": DAY, "limits": (Rule("k", 2, 1.5, SECOND, 3.25),)}]
)
def test_a_task_is_stored_as_given(q, clock, extra):
    given = {
        "name": "n",
        "queue": "q",
        "payload": b"p",
        "spec": b"s",
        "priority": -7,
        "max_attempts": 9,
        "keep": 400 * DAY + 1,
        "digest": "d",
        "origin": 2**52 - 1,
        "cost": 0.1 + 0.2,
        **extra,
    }
    stored = q.store.enqueue([insert_params("a", **given)])

    assert (stored.now, stored.records) == (clock.now, [None])
    task = q.get("a")
    assert {field: getattr(task, field) for field in given} == given
    assert (task.status, task.run_at, task.created_at) == (Status.QUEUED, clock.now, clock.now)
    assert (task.attempts, task.token, task.result, task.error, task.worker) == (0, None, None, None, None)


def test_no_limits_differs_from_limits_not_given(q):
    q.put("none", limits=())
    q.put("has_no_limits")
    assert (q.get("none").limits, q.get("has_no_limits").limits) == ((), None)
    assert [job.has_no_limits for job in q.claim()] == [False, True]


def test_run_at_wins_over_delay(q, clock):
    clock.now += 123_457
    q.put("a", delay=9 * SECOND, run_at=clock.now + 1)
    q.put("b", delay=9 * SECOND)
    assert [task.run_at - clock.now for task in q.store.get(["a", "b"])] == [1, 9 * SECOND]
    assert q.get("a").place is Place.TIMER


def test_an_empty_batch_stores_nothing(q):
    assert q.store.enqueue([]).records == []
    assert q.everything() == []


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (insert_params("x", after=("nobody",)), InvalidTask),
        (insert_params("x", after=("x",)), InvalidTask),
        (insert_params("x", after=("last",)), InvalidTask),
        (insert_params("keyed", digest="other"), KeyConflict),
        (insert_params("first", digest="other"), KeyConflict),
    ],
    ids=["unknown parent", "own parent", "later parent", "stored key", "key in the batch"],
)
def test_a_refused_batch_leaves_no_trace(q, bad, error):
    q.put("keyed", digest="d", limits=(Rule("k", 1),))
    before = q.store.dump(0, 10), q.limit_states()
    good = [
        insert_params("first", digest="d"),
        insert_params("second", unique="u", limits=(Rule("k", 5), Rule("new", 1))),
    ]

    with pytest.raises(error):
        q.store.enqueue([*good, bad, insert_params("last")])

    assert (q.store.dump(0, 10), q.limit_states()) == before
    assert q.put("successor", unique="u") is None


def test_refusals_name_the_culprit(q):
    q.put("a", digest="d")
    with pytest.raises(KeyConflict) as conflict:
        q.store.enqueue([insert_params("b"), insert_params("a", digest="e")])
    assert conflict.value.task_id == "a"
    with pytest.raises(InvalidTask, match="after: 'report' waits for 'nobody'"):
        q.put("b", name="report", after=("a", "nobody"))


def test_a_key_gives_the_same_task_in_any_status(q):
    q.put("a", digest="d", origin=1)
    assert q.put("a", digest="d", origin=2, priority=5).priority == 0
    job = q.take("a")
    assert q.put("a", digest="d", origin=3).status is Status.RUNNING
    q.complete(job, b"done")
    assert q.put("a", digest="d", origin=4).result == b"done"
    assert q.claim() == []


def test_one_key_twice_in_a_batch_is_one_task(q):
    stored = q.store.enqueue(
        [insert_params("a", digest="d", origin=1), insert_params("a", digest="d", origin=2)]
    )
    assert stored.records == [None, q.get("a")]
    assert ids(q.claim()) == ["a"]


def test_a_resent_batch_stores_nothing_more(q):
    batch = [insert_params("a"), insert_params("b", after=("a",)), insert_params("c", unique="u")]
    first = q.store.enqueue(batch)
    assert first.records == [None, q.get("b"), None]
    before = q.store.dump(0, 10)
    assert ids(q.store.enqueue(batch).records) == ["a", "b", "c"]
    assert q.store.dump(0, 10) == before


@pytest.mark.parametrize("purged", [False, True])
def test_a_resend_does_not_bring_back_a_deleted_task(q, purged):
    q.complete(q.start("a", origin=1, keep=None if purged else 0))
    if purged:
        assert q.delete("a") is Verdict.OK
    q.tick()
    q.tick(RESEND_WINDOW / SECOND - 1)

    assert q.put("a", origin=1) is None
    assert q.get("a") is None


def test_a_new_request_may_use_the_key_of_a_deleted_task(q):
    q.complete(q.start("a", digest="d", origin=1))
    q.delete("a")
    q.put("a", digest="e", origin=2)
    assert q.put("a", digest="d", origin=1) is None
    assert (q.status("a"), q.get("a").digest) == (Status.QUEUED, "e")


def test_a_unique_string_is_held_until_its_task_is_final(q):
    q.put("a", unique="u")
    assert q.put("b", unique="u").id == "a"
    job = q.take("a")
    assert q.put("b", unique="u").id == "a"
    q.retry(job, 5)
    assert q.put("b", unique="u", name="other").id == "a"
    assert q.get("b") is None
    q.tick(5)
    q.complete(q.take("a"))
    assert q.put("b", unique="u") is None
    assert q.status("b") is Status.QUEUED


def test_every_ending_frees_the_unique_string(q):
    q.bury(q.start("dead", unique="u"))
    assert q.put("skipped", unique="u", after=("dead",)).status is Status.UPSTREAM_FAILED
    assert q.put("cancelled", unique="u") is None
    q.cancel("cancelled")
    assert q.put("expired", unique="u", expires=SECOND) is None
    q.tick(1)
    assert q.put("last", unique="u") is None


def test_a_task_that_fails_on_arrival_frees_its_string_within_the_batch(q):
    q.bury(q.start("dead"))
    batch = [
        insert_params("a", after=("dead",)),
        insert_params("b", after=("a",), unique="u"),
        insert_params("c", unique="u"),
    ]
    q.store.enqueue(batch)
    assert q.status("a", "b", "c") == [Status.UPSTREAM_FAILED, Status.UPSTREAM_FAILED, Status.QUEUED]


def test_a_duplicate_in_one_batch_is_answered_by_the_first(q):
    stored = q.store.enqueue([insert_params("a", unique="u"), insert_params("b", unique="u")])
    assert stored.records == [None, q.get("a")]
    assert q.get("b") is None


def test_a_duplicate_cannot_be_a_parent(q):
    q.put("holder", unique="u")
    with pytest.raises(InvalidTask, match="after"):
        q.store.enqueue([insert_params("a", unique="u"), insert_params("b", after=("a",))])
    assert ids(q.everything()) == ["holder"]
