from datetime import UTC, datetime, timedelta, timezone

import pytest

import dibs
from dibs import NewTask, Status
from dibs.core.validation import moment
from tests.support.waiting import wait_until


def names(claims):
    return [claim.task.name for claim in claims]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"queue": "mail", "priority": -4, "delay": 1.5, "max_attempts": 9, "key": "k", "unique": "u"},
        {"run_at": datetime(2001, 2, 3, 4, 5, 6, 7, timezone(timedelta(hours=2))), "expires": 5},
        {"limit": dibs.Limit("all", concurrency=1), "timeout": 3, "backoff": 2, "keep": 60},
    ],
)
def test_the_task_returned_is_the_task_stored(frozen, options):
    task = frozen.enqueue("send", {"to": "é\0😀", "n": [1, 2.5, None, 2**70]}, **options)
    assert task == frozen.get(task.id) == frozen.get(task)
    assert task.payload == {"to": "é\0😀", "n": [1, 2.5, None, 2**70]}


def test_a_task_has_the_documented_defaults_and_is_frozen(frozen, clock):
    task, now = frozen.enqueue("send"), moment(clock.now)
    assert task == dibs.Task(task.id, "send", "default", {}, Status.QUEUED, 0, 0, 3, now, now)
    assert task.status == "queued"
    with pytest.raises(AttributeError):
        task.status = Status.COMPLETED


def test_order_is_priority_then_due_time_then_arrival(frozen, clock):
    frozen.enqueue("low", priority=-1)
    frozen.enqueue("later", delay=timedelta(seconds=2))
    frozen.enqueue_many([NewTask("first"), NewTask("second")])
    frozen.enqueue("overdue", run_at=moment(clock.now) - timedelta(hours=1))
    frozen.enqueue("high", priority=1, delay=3)
    clock.advance(3)
    assert names(frozen.claim_many(9)) == ["high", "overdue", "first", "second", "later", "low"]


def test_claim_alone_makes_a_delayed_task_due_and_not_early(frozen, clock):
    task = frozen.enqueue("later", delay=10)
    clock.advance(9.999999)
    assert frozen.claim() is None
    clock.advance(0.000001)
    assert frozen.claim().task.id == task.id


def test_a_delay_passes_on_the_stores_own_clock(client):
    task = client.enqueue("later", delay=0.05)
    assert task.run_at - task.created_at == timedelta(seconds=0.05)
    assert abs(task.created_at - datetime.now(UTC)) < timedelta(minutes=1)
    claim = wait_until(client.claim)
    assert claim.task.started_at >= task.run_at


def test_a_key_gives_the_same_task_in_any_status(client):
    first = client.enqueue("charge", {"a": 1, "b": {"x": 1, "y": 2}}, key="order-7")

    def again():
        task = client.enqueue("charge", {"b": {"y": 2, "x": 1}, "a": 1}, key="order-7")
        return task.id, task.status

    assert again() == (first.id, "queued")
    claim = client.claim()
    assert again() == (first.id, "running")
    client.complete(first.id, claim.token, "paid")
    assert again() == (first.id, "completed")
    assert client.count() == 1
    assert client.enqueue("refund", key="order-7").id != first.id


def test_a_key_with_another_payload_stores_nothing_of_the_call(client):
    first = client.enqueue("charge", {"cents": 1}, key="k")
    with pytest.raises(dibs.KeyConflict) as caught:
        client.enqueue_many([NewTask("other"), NewTask("charge", {"cents": 2}, key="k")])
    assert caught.value.task_id == first.id
    assert client.list().items == [first]


def test_a_key_is_free_again_once_its_task_is_purged(client):
    client.cancel(client.enqueue("charge", {"cents": 1}, key="k"))
    assert client.purge() == 1
    task = client.enqueue("charge", {"cents": 2}, key="k")
    assert client.get(task).payload == {"cents": 2}


def test_twins_within_one_call_are_one_task(client):
    tasks = client.enqueue_many([NewTask("a", key="k")] * 2 + [NewTask("b", unique="u")] * 2)
    assert (tasks[0].id, tasks[2].id) == (tasks[1].id, tasks[3].id)
    assert client.count() == 2


def test_a_request_id_stores_once(client):
    first = client.enqueue("a", {"n": 1}, request_id="r")
    assert client.enqueue("a", {"n": 1}, request_id="r").id == first.id
    with pytest.raises(dibs.KeyConflict):
        client.enqueue("a", {"n": 2}, request_id="r")
    assert client.count() == 1


def test_a_unique_string_is_held_until_its_task_ends(client):
    holder = client.enqueue("sync", {"n": 1}, unique="u")
    assert client.enqueue("sync", {"n": 2}, unique="u") == holder
    client.complete(holder, client.claim().token)
    assert client.enqueue("sync", unique="u").id != holder.id


def test_a_task_that_nobody_starts_in_time_expires(frozen, clock):
    task = frozen.enqueue("ping", delay=10, expires=5)
    clock.advance(16)
    assert frozen.claim() is None
    assert (frozen.get(task).status, frozen.get(task).error.type) == ("cancelled", "Expired")


def test_enqueue_many_keeps_order_and_takes_any_iterable(client):
    assert client.enqueue_many([]) == []
    tasks = client.enqueue_many(NewTask("n", {"i": i}) for i in range(1_200))
    assert [task.payload["i"] for task in tasks] == list(range(1_200))
    assert client.get_many(tasks) == tasks
    assert [claim.task.id for claim in client.claim_many(2_000)] == [task.id for task in tasks]


def test_more_than_one_call_can_carry_goes_in_parts(client, monkeypatch):
    monkeypatch.setattr("dibs.client.producing.MAX_BATCH", 3)
    monkeypatch.setattr("dibs.client.producing.MAX_BYTES", 100)
    sizes = [1, 1, 1, 1, 200, 60, 60, 1]
    tasks = client.enqueue_many(NewTask("n", {"s": "x" * size}) for size in sizes)
    assert [len(task.payload["s"]) for task in tasks] == sizes
    assert client.list().items == tasks[::-1]


def test_a_dependent_runs_once_all_its_parents_have_completed(client):
    a, b = client.enqueue("a"), client.enqueue("b")
    child = client.enqueue("child", after=[a, b.id, a])
    assert (child.status, child.after) == ("waiting", (a.id, b.id))
    for claim in client.claim_many(3):
        assert client.get(child).status == "waiting"
        client.complete(claim.task, claim.token)
    assert client.claim().task.id == child.id
    assert client.enqueue("late", after=a).status == "queued"


def test_a_parents_failure_skips_its_descendants_but_not_those_that_run_after_failure(client):
    parent = client.enqueue("parent")
    child = client.enqueue("child", after=parent)
    grandchild = client.enqueue("grandchild", after=child)
    client.enqueue("cleanup", after=grandchild, on_upstream_failure="run")
    client.fail(parent, client.claim().token, "no", retry=False)

    assert client.get(grandchild).status == "upstream_failed"
    assert parent.id in client.get(child).error.message
    assert client.enqueue("late", after=parent).status == "upstream_failed"
    assert names(client.claim_many(9)) == ["cleanup"]


def test_a_wide_fan_out_has_settled_when_complete_returns(client):
    parent = client.enqueue("parent")
    client.enqueue_many(NewTask("child", after=parent) for _ in range(1_200))
    client.complete(parent, client.claim().token)
    assert client.stats().ready == 1_200


def test_a_limit_is_filled_from_the_payload_and_held_across_claims(client):
    limit = dibs.Limit("tenant:{tenant}", concurrency=1)
    client.enqueue_many(NewTask("job", {"tenant": tenant}, limit=limit) for tenant in "aab")
    first = client.claim_many(9)
    assert [claim.task.payload["tenant"] for claim in first] == ["a", "b"]
    assert [(found.key, found.running, found.tasks) for found in client.limits()] == [
        ("tenant:a", 1, 2),
        ("tenant:b", 1, 1),
    ]
    client.complete(first[0].task, first[0].token)
    assert client.claim().task.payload == {"tenant": "a"}


@pytest.mark.parametrize(
    ("options", "succeeds", "days"), [({}, True, 7), ({}, False, 30), ({"keep": timedelta(days=1)}, False, 1)]
)
def test_a_final_task_is_kept_for_its_time(frozen, clock, options, succeeds, days):
    task = frozen.enqueue("job", max_attempts=1, **options)
    (frozen.complete if succeeds else frozen.fail)(task, frozen.claim().token, "said")
    clock.advance(days * 86_400 - 1)
    frozen.claim()
    assert frozen.get(task).status.final
    clock.advance(2)
    frozen.claim()
    with pytest.raises(dibs.TaskNotFound):
        frozen.get(task)
