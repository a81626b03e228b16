"""Listing a task's steps, and forking it from one."""

import pytest

import dibs
from dibs.client import fork

one_store = pytest.mark.stores("memory")


@pytest.fixture
def keys():
    return []


@pytest.fixture
def essay(app, keys):
    def say(text):
        keys.append(dibs.context().idempotency_key)
        return text

    @app.task(key="k", priority=3, fair="{topic}")
    def essay(topic: str) -> str:
        ctx = dibs.context()
        plan = ctx.step("plan", say, f"plan {topic}")
        ctx.sleep("think", 60)
        draft = ctx.step("draft", say, f"draft {topic} by {plan}")
        return ctx.step("check", say, f"checked {draft}")

    return essay


def test_steps_come_in_pages_in_the_order_that_they_ended(queue, app, client):
    names = ["z", "a:1", "m", "b", "y"]
    ref = app.task(name="job")(lambda: [dibs.context().step(n, str.upper, n) for n in names]).enqueue()
    queue.finish(ref)
    first = client.steps(ref, limit=2)
    rest = client.steps(ref, first.cursor, 3)
    assert [(step.name, step.value) for step in (*first, *rest)] == [(n, n.upper()) for n in names]
    assert rest.cursor is None
    assert client.steps(ref, "a:1") == client.steps(ref, first[-1].cursor) == rest
    assert first.items + rest.items == client.inspect(ref).steps
    with pytest.raises(dibs.InvalidTask, match="neither a cursor nor"):
        client.steps(ref, "typo")
    with pytest.raises(dibs.TaskNotFound):
        client.steps("gone")


@one_store
def test_a_step_shows_its_start_duration_tries_and_error(queue, app, client):
    errors = [ConnectionError("reset")]

    def flaky():
        if errors:
            raise errors.pop()

    ref = app.task(name="job")(lambda: dibs.context().using(max_attempts=2).step("call", flaky)).enqueue()
    queue.finish(ref)
    (step,) = client.steps(ref)
    assert (step.tries, str(step.error)) == (2, "ConnectionError: reset")
    assert (step.at - step.started_at).total_seconds() == step.duration


def test_a_fork_keeps_the_earlier_steps_and_runs_the_rest(queue, client, essay, keys, elapsed):
    ref = essay.enqueue("cats")
    queue.finish(ref)
    before = client.inspect(ref)
    copy = client.fork(ref, "draft", {"topic": "dogs"})
    assert (copy.status, copy.key, copy.priority, copy.fair) == ("queued", None, 3, "cats")
    assert queue.finish(essay.ref(copy)) == "checked draft dogs by plan cats"
    assert elapsed() == 60, "the sleep that had ended is not slept again"
    assert (len(keys), len(set(keys)), client.inspect(ref)) == (5, 5, before)
    assert [step.name for step in client.steps(copy)] == ["plan", "think", "draft", "check"]


@one_store
def test_values_are_replaced_and_by_default_every_step_is_kept(queue, client, essay, keys):
    ref = essay.enqueue("cats")
    queue.finish(ref)
    assert queue.finish(essay.ref(client.fork(ref, steps={"check": "mine"}))) == "mine"
    assert len(keys) == 3
    again = client.fork(client.fork(ref), "check", steps={"draft": "mine"})
    assert queue.finish(essay.ref(again)) == "checked mine"


@one_store
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"from_step": "typo"}, "from_step: .* no stored step 'typo'"),
        ({"steps": {"typo": 1}}, "steps: .* no stored step 'typo'"),
        ({"from_step": "draft", "steps": {"draft": 1}}, "no stored step 'draft' before 'draft'"),
        ({"steps": {"plan": object()}}, "value of step 'plan' cannot be stored"),
        ({"steps": ["plan"]}, "expected a dict"),
        ({"payload": [1]}, "expected a dict"),
    ],
)
def test_a_fork_that_is_refused_stores_nothing(queue, client, essay, arguments, message):
    ref = essay.enqueue("cats")
    queue.finish(ref)
    with pytest.raises(dibs.InvalidTask, match=message):
        client.fork(ref, **arguments)
    assert client.count() == 1


def test_a_fork_cannot_start_before_its_copy_is_whole(queue, client, essay, keys, monkeypatch):
    ref = essay.enqueue("cats")
    queue.finish(ref)

    def first_page_only(copies):
        yield [next(iter(copies))]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fork, "_pages", first_page_only)
        client.fork(ref, request_id="r")
    queue.advance(3_600)
    (half,) = client.list("waiting")
    assert client.explain(half).reason == "forking"
    monkeypatch.setattr(fork, "PAGE_ROWS", 2)
    assert client.fork(ref, request_id="r").id == half.id
    queue.finish(essay.ref(half))
    assert (client.fork(ref, request_id="r").status, len(keys), client.count()) == ("completed", 3, 2)


def test_a_fork_has_its_parents_results_and_a_run_of_its_own(queue, app, client):
    source = app.task(name="source", keep=100)(lambda: 20)
    double = app.task(name="double")(lambda n: 2 * n)
    child = queue.finish(app.task(name="root")(lambda: double.enqueue(source.enqueue().output)).enqueue())
    assert queue.finish(child) == 40
    copy = client.fork(child)
    assert (copy.spawned_by, copy.root_id, queue.finish(double.ref(copy))) == (None, copy.id, 40)
    queue.advance(200)
    with pytest.raises(dibs.InvalidState, match="no longer kept"):
        client.fork(child)
    assert queue.finish(double.ref(client.fork(child, payload={"n": 1}))) == 2
    with pytest.raises(dibs.InvalidState, match="has not ended"):
        client.fork(double.enqueue(source.using(delay=9).enqueue().output))
