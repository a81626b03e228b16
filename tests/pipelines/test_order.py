import pytest

import dibs
from dibs import NewTask, Order


@pytest.fixture
def runs():
    return []


@pytest.fixture
def failures():
    """How many more times each event fails."""
    return {}


@pytest.fixture
def deliver(app, runs, failures):
    @app.task(order="customer:{customer}", backoff=10)
    def deliver(customer: int, event: str):
        runs.append(event)
        if failures.get(event):
            failures[event] -= 1
            raise ConnectionError

    return deliver


def order_findings(client):
    return [found.message for found in client.doctor() if found.topic == "order"]


def test_tasks_run_in_order_through_retries_and_waits_whatever_their_names(
    queue, app, client, deliver, runs, failures
):
    @app.task(order="customer:1")
    def nap():
        dibs.context().sleep("nap", 100)
        runs.append("nap")

    failures["a"] = 2
    first, _, last = deliver.enqueue(1, "a"), nap.enqueue(), deliver.using(priority=9).enqueue(1, "b")
    deliver.enqueue(2, "other")
    queue.run_until_idle()
    why = client.explain(last)
    assert (why.reason, why.blocker) == ("order", first.id)
    assert first.id in why.message and "'customer:1'" in why.message
    queue.finish(last)
    assert runs == ["a", "other", "a", "a", "nap", "b"]


@pytest.mark.parametrize(("remedy", "then"), [("replay", ["a", "b"]), ("delete", ["b"])])
def test_a_dead_letter_blocks_its_key_and_is_kept(queue, client, deliver, runs, failures, remedy, then):
    failures["a"] = 1
    dead, behind = deliver.using(max_attempts=1, keep=5).enqueue(1, "a"), deliver.enqueue(1, "b")
    queue.advance(60)
    assert "Until it is replayed or deleted" in client.explain(dead).message
    why = client.explain(behind)
    assert why.blocker == dead.id and "Replay that dead letter, or delete it" in why.message
    (warning,) = order_findings(client)
    assert dead.id in warning and "'customer:1'" in warning
    getattr(client, remedy)(dead)
    assert not order_findings(client)
    queue.run_until_idle()
    assert runs == ["a", *then]


def test_with_on_dead_continue_the_line_goes_on_and_a_replay_joins_the_back(
    queue, client, deliver, runs, failures
):
    failures.update(a=1, b=1)
    lenient = deliver.using(order=Order("customer:{customer}", on_dead="continue"))
    dead, _, _ = (
        lenient.using(max_attempts=1).enqueue(1, "a"),
        lenient.enqueue(1, "b"),
        lenient.enqueue(1, "c"),
    )
    queue.run_until_idle()
    assert "order key" not in client.explain(dead).message and not order_findings(client)
    client.replay(dead)
    queue.advance(10)
    assert runs == ["a", "b", "b", "c", "a"]


def test_deleting_a_blocker_that_has_dependents_names_the_remedy(queue, client, deliver, runs, failures):
    failures["a"] = 1
    dead = deliver.using(max_attempts=1).enqueue(1, "a")
    dependent, _ = deliver.using(after=dead).enqueue(2, "never"), deliver.enqueue(1, "b")
    queue.run_until_idle()
    with pytest.raises(dibs.InvalidState, match="first delete its dependents"):
        client.delete(dead)
    for task in (dependent, dead, dead):
        client.delete(task, request_id="r")
    queue.run_until_idle()
    assert runs == ["a", "b"]


def test_replaying_many_pages_keeps_their_order(client, monkeypatch):
    monkeypatch.setattr("dibs.client.changes.BATCH_SIZE", 2)
    tasks = client.enqueue_many(NewTask("job", order="k") for _ in range(5))
    assert client.cancel_many() == client.replay_many("cancelled") == 5
    for task in tasks:
        claim = client.claim()
        assert claim.task.id == task.id
        client.complete(task, claim.token)


@pytest.mark.filterwarnings("ignore:waiting for a result in a handler")
@pytest.mark.parametrize("wait", ["gather", "result", "aresult"])
def test_waiting_for_a_task_behind_is_refused_as_a_cycle(queue, app, deliver, runs, wait):
    @app.task(order="customer:1", max_attempts=1)
    async def parent():
        ctx = dibs.context()
        child = await ctx.astep("spawn", deliver.enqueue, 1, "child")
        with pytest.raises(dibs.InvalidTask, match=f"{child.id}.*order.*another key"):
            if wait == "gather":
                await ctx.agather("child", [child])
            else:
                child.result(5) if wait == "result" else await child.aresult(5)
        runs.append("parent")

    queue.finish(parent.enqueue())
    queue.run_until_idle()
    assert runs == ["parent", "child"]
