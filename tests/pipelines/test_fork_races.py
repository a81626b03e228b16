"""A fork is a copy of one run. If the original drops its steps meanwhile, the fork is refused."""

import pytest

import dibs
from dibs.client import fork, steps


@pytest.fixture
def rounds(app):
    """A task that stores three steps, waits for a signal, and then continues with the next round or ends."""

    @app.task(key="rounds")
    def rounds(n: int) -> list[int]:
        ctx = dibs.context()
        values = [ctx.step(name, lambda: n) for name in "abc"]
        if ctx.receive("again"):
            raise dibs.Continue({"n": n + 1})
        return values

    return rounds


@pytest.fixture
def original(queue, rounds):
    ref = rounds.enqueue(1)
    queue.run_until_idle()
    return ref


@pytest.fixture(params=["continued", "deleted", "enqueued anew", "replayed afresh"])
def drop_steps(request, queue, client, rounds, original):
    def drop_steps():
        queue.advance(1)
        if request.param == "continued":
            client.signal(original, "again", True)
        else:
            client.cancel(original)
            if request.param == "replayed afresh":
                client.edit(original, payload={"n": 2})
                client.replay(original, fresh=True)
            else:
                client.delete(original)
                if request.param == "enqueued anew":
                    rounds.enqueue(2)
        queue.run_until_idle()

    return drop_steps


def test_steps_that_are_dropped_between_two_pages(client, original, drop_steps, monkeypatch):
    stored = steps.stored

    def interrupted(session, task_id):
        monkeypatch.setattr(steps, "stored", stored)
        pages = stored(session, task_id, page=1)
        yield next(pages)
        drop_steps()
        yield from pages

    monkeypatch.setattr(steps, "stored", interrupted)
    with pytest.raises((dibs.InvalidState, dibs.TaskNotFound), match=original.id):
        client.fork(original)
    assert {task.id for task in client.list()} <= {original.id}


@pytest.mark.stores("memory")
def test_steps_that_are_dropped_before_a_fork_that_was_cut_off_is_repeated(
    client, original, drop_steps, monkeypatch
):
    def first_page_only(copies):
        yield [next(iter(copies))]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fork, "_pages", first_page_only)
        client.fork(original, request_id="r")
    drop_steps()
    with pytest.raises((dibs.InvalidState, dibs.TaskNotFound), match=original.id):
        client.fork(original, request_id="r")


@pytest.mark.stores("memory")
def test_a_task_that_continues_before_its_first_step_is_read(queue, client, rounds, original, monkeypatch):
    stored = steps.stored

    def late(*args):
        monkeypatch.setattr(steps, "stored", stored)
        client.signal(original, "again", True)
        queue.run_until_idle()
        return stored(*args)

    monkeypatch.setattr(steps, "stored", late)
    with pytest.raises(dibs.InvalidState, match="fork it again"):
        client.fork(original, request_id="r")
    copy = client.fork(original, request_id="r")
    client.signal(copy, "again", False)
    assert (copy.payload, queue.finish(rounds.ref(copy))) == ({"n": 2}, [2, 2, 2])
