"""`on_failure`: one task for each death."""

import pytest

import dibs
from dibs.testing import Harness

one_store = pytest.mark.stores("memory")


@pytest.fixture
def failures():
    return []


@pytest.fixture
def alert(app, failures):
    @app.task(queue="alerts", priority=5)
    def alert(failure: dibs.Failure) -> None:
        failures.append(failure)

    return alert


def decline(order: int, note: str = "") -> None:
    raise ValueError(f"declined {order}")


def test_each_death_gets_one_hook_and_a_retry_none(queue, app, client, alert, failures):
    ref = app.task(on_failure=alert, max_attempts=2, fair="{order}")(decline).enqueue(7, 'é"\\%s')
    queue.advance(60)
    assert failures == [dibs.Failure(ref.id, "decline", {"order": 7, "note": 'é"\\%s'}, ref.get().error)]
    (hook,) = client.list(name="alert")
    assert (hook.queue, hook.priority, hook.fair, hook.spawned_by) == ("alerts", 5, "7", None)
    client.replay(ref)
    queue.advance(60)
    assert len(failures) == 2


def test_a_lost_lease_is_a_death_too(frozen, clock):
    task = frozen.enqueue("job", {"n": 1}, on_failure="alert", max_attempts=1)
    frozen.claim(lease=5)
    clock.advance(6)
    hook = frozen.claim().task
    assert (hook.name, hook.payload["failure"]["task_id"]) == ("alert", task.id)
    assert dibs.TaskError(**hook.payload["failure"]["error"]) == frozen.get(task).error


@one_store
def test_other_endings_get_no_hook(queue, app, client, alert):
    job = app.task(name="job", on_failure=alert)(lambda: None)
    job.enqueue()
    job.using(after=job.using(delay=9).enqueue().cancel()).enqueue()
    queue.advance(60)
    assert (client.count(), client.count(name="alert")) == (3, 0)


def test_a_task_enqueued_by_name_takes_its_handlers_hook(queue, app, client, alert, failures):
    app.task(on_failure="alert", max_attempts=1)(decline)
    task = client.enqueue("decline", {"order": 1})
    client.enqueue("decline", {"order": 2}, on_failure="other")
    queue.advance(0)
    assert [failure.task_id for failure in failures] == [task.id]
    assert [client.count(name="alert", queue="alerts"), client.count(name="other")] == [1, 1]


@one_store
def test_a_hook_that_the_code_no_longer_declares_is_not_used(queue, app, client, alert, failures):
    handler = app.task(on_failure=alert, max_attempts=1)(decline)
    queue.advance(0)
    handler._options = handler.using(on_failure=None)._options
    app.task(name="makes the harness start afresh")(lambda: None)
    client.enqueue("decline", {"order": 1})
    queue.advance(0)
    assert (client.count("dead_letter"), failures) == (1, [])


def test_a_hook_that_could_not_work_is_refused():
    with Harness() as harness:
        app = harness.app
        wrong = app.task(name="wrong")(lambda task_id: None)
        ordered = app.task(name="ordered", order="all")(lambda failure: None)
        app.task(name="ping", on_failure="pong")(lambda failure: None)
        for hook, message in [
            (wrong, "must take one argument"),
            (ordered, "cannot fill its order key"),
            (print, "expected a function marked"),
            ("pong", "leads back to 'pong'"),
            ("ping", "leads back to 'pong'"),
        ]:
            with pytest.raises(dibs.InvalidTask, match=message):
                app.task(name="pong", on_failure=hook)(lambda failure: None)
        with pytest.raises(dibs.InvalidTask, match="leads back"):
            harness.client.enqueue("job", on_failure="job")
        assert (set(app.handlers), harness.client.count()) == ({"wrong", "ordered", "ping"}, 0)
