import asyncio
from datetime import timedelta

import pytest

import dibs
from dibs import Debounce
from dibs.client import admin


@pytest.fixture
def runs():
    return []


@pytest.fixture
def reindex(app, runs, elapsed):
    @app.task(debounce=Debounce("doc:{doc}", quiet=5), backoff=30, max_attempts=2)
    def reindex(doc: int, text: str) -> str:
        runs.append((text, elapsed()))
        if text.startswith("bad"):
            raise OSError
        return text

    return reindex


def test_a_burst_runs_once_with_the_last_arguments(queue, client, reindex, runs):
    first = reindex.enqueue(1, "a")
    queue.advance(4)
    assert reindex.enqueue(1, "b") == first != reindex.enqueue(2, "other")
    assert first.get().run_at == queue.now + timedelta(seconds=5)
    why = client.explain(first)
    assert why.reason == "debounce" and "'doc:1'" in why.message and "in 5.0 s" in why.message
    queue.advance(60)
    assert (runs, first.result(0)) == ([("b", 9), ("other", 9)], "b")


def test_steady_enqueues_run_at_ten_times_quiet(queue, reindex, runs):
    for n in range(14):
        reindex.enqueue(1, str(n))
        queue.advance(4)
    queue.advance(60)
    assert runs == [("12", 50), ("13", 57)]


def test_once_it_has_started_enqueues_go_to_one_successor(queue, client, reindex, runs):
    started = reindex.enqueue(1, "bad")
    queue.advance(5)
    successor = reindex.enqueue(1, "b")
    assert reindex.enqueue(1, "c") == successor != started
    queue.advance(10)
    why = client.explain(successor)
    assert (why.reason, why.blocker) == ("debounce", started.id)
    queue.advance(60)
    assert runs == [("bad", 5), ("bad", 35), ("c", 35)]


@pytest.mark.parametrize(("order", "remedy"), [(None, "let that one run, or cancel it"), ("k", "delete it")])
def test_a_replay_is_refused_while_a_successor_is_pending(queue, client, reindex, order, remedy):
    handler = reindex.using(order=order, max_attempts=1)
    dead = handler.enqueue(1, "bad")
    queue.advance(5)
    successor = handler.enqueue(1, "good")
    with pytest.raises(dibs.InvalidState, match=f"debounce key is pending.*{remedy}"):
        client.replay(dead)
    client.delete(dead)
    assert queue.finish(successor) == "good"


@pytest.mark.parametrize("by_id", [False, True])
def test_replaying_many_takes_the_latest_arguments(queue, client, reindex, by_id):
    refs = []
    for text in ("bad 1", "bad 2"):
        refs.append(reindex.using(max_attempts=1).enqueue(1, text))
        queue.advance(5)
    assert (admin.replay_dead_letters(client, refs) if by_id else client.replay_many()) == 1
    assert [ref.get().status for ref in refs] == ["dead_letter", "queued"]


def test_every_route_returns_the_pending_task(queue, app, client, reindex, runs):
    pending = reindex.enqueue(1, "first")
    with app.batch():
        answers = [
            reindex.enqueue(1, "batch"),
            *client.enqueue_many([reindex.new_task({"doc": 1, "text": "t"})]),
        ]

    async def together():
        async with app.batch():
            answers.append(await reindex.aenqueue(1, "async batch"))
        return await asyncio.gather(*(reindex.aenqueue(1, str(n)) for n in range(3)))

    answers += asyncio.run(together())

    @app.task
    def edit() -> dibs.TaskRef[str]:
        return dibs.context().step("reindex", reindex.enqueue, 1, "step")

    answers.append(queue.finish(edit.enqueue()))
    assert [answer.id for answer in answers] == [pending.id] * 7
    queue.advance(60)
    assert runs == [("step", 5)]


def test_repeats_in_one_call_make_one_task(queue, client, reindex, runs):
    tasks = client.enqueue_many(reindex.new_task({"doc": n % 2, "text": str(n)}) for n in range(5))
    assert [task.id for task in tasks] == [tasks[n % 2].id for n in range(5)]
    assert {task.run_at for task in tasks} == {queue.now + timedelta(seconds=5)}
    queue.advance(5)
    assert runs == [("4", 5), ("3", 5)]


@pytest.mark.parametrize("with_others", [False, True])
def test_a_keyed_batch_sent_again_does_not_bring_back_old_arguments(queue, app, reindex, runs, with_others):
    def submit():
        with app.batch(key="k"):
            return [reindex.enqueue(doc, "batch") for doc in ((1, 2, 2) if with_others else (1,))]

    pending = reindex.enqueue(1, "first")
    refs = submit()
    reindex.enqueue(1, "newer")
    assert submit() == refs and refs[0] == pending and len(set(refs)) == 1 + with_others
    assert queue.finish(pending) == "newer"


def test_a_repeated_request_does_not_bring_back_old_arguments(queue, client, reindex):
    def send(text):
        debounce = Debounce("doc:1", 5)
        return client.enqueue("reindex", {"doc": 1, "text": text}, debounce=debounce, request_id=text).id

    (task_id,) = set(map(send, "abcba"))
    assert queue.finish(reindex.ref(task_id)) == "c"


@pytest.mark.stores("memory")
def test_it_cannot_be_a_parent_within_its_batch(app, client, reindex):
    with pytest.raises(dibs.InvalidTask, match="debounced or unique task cannot be a parent"), app.batch():
        client.enqueue("child", after=reindex.enqueue(1, "a"))
    assert client.count() == 0


@pytest.mark.stores("memory", "sqlite", "postgres")
def test_an_atomic_step_returns_the_pending_task(queue, app, reindex):
    @app.task
    def edit() -> dibs.TaskRef[str]:
        return dibs.context().atomic("edit", lambda connection: reindex.enqueue(1, "edited"))

    pending = reindex.enqueue(1, "first")
    assert queue.finish(edit.enqueue()) == pending
    assert queue.finish(pending) == "edited"
