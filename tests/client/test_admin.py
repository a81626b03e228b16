"""What an integration can do with the public modules alone."""

from datetime import UTC, datetime, timedelta

import pytest

import dibs
from dibs.app.introspection import HandlerDescription, enqueue_metadata
from dibs.client import admin
from dibs.worker import ManualWorker


@pytest.fixture
def app():
    with dibs.App("memory://") as app:
        yield app


def test_a_prepared_task_has_its_id_before_it_is_stored(app):
    prepared = admin.PreparedTask(app.client, dibs.NewTask("mail", {"to": "ann"}))
    assert app.client.get_many([prepared.id]) == [None]
    assert prepared.store().id == prepared.id
    assert app.client.get(prepared.id).payload == {"to": "ann"}


def test_a_prepared_task_can_be_given_its_id(client):
    def store(number, **options):
        return admin.PreparedTask(
            client, dibs.NewTask("mail", {"n": number}, **options), task_id="abc1"
        ).store()

    assert [(task.id, task.payload) for task in (store(1), store(2))] == [("abc1", {"n": 1})] * 2
    client.delete(client.cancel("abc1"))
    store(3)
    assert client.get("abc1").payload == {"n": 3}
    with pytest.raises(dibs.InvalidTask, match="give only one"):
        store(4, key="k")
    with pytest.raises(dibs.InvalidTask, match="letters and digits"):
        admin.PreparedTask(client, dibs.NewTask("mail"), task_id="a-b")


def test_a_handlers_template_checks_without_hooks_and_keeps_the_options(app):
    @app.task(queue="post", limit=dibs.Limit("to:{to}", concurrency=1))
    def mail(to: str, copies: int = 1) -> None: ...

    described, calls = HandlerDescription(mail), []
    assert described.arguments == {"to": str, "copies": int}
    assert (described.required, described.defaults) == ({"to"}, {"copies": 1})
    admin.add_enqueue_hook(app.client, lambda *args: calls.append(args) or {})
    template = described.template()
    with pytest.raises(dibs.InvalidTask, match="needs the argument 'to'"):
        template.check(app.client, {})
    assert (template.check(app.client, {"to": "ann"}), calls) == (b'{"to":"ann"}', [])
    (task,) = app.client.enqueue_many([template.new_task({"to": "ann"}, key="k")])
    assert (task.id, task.queue, calls) == (template.id_for("k"), "post", [("mail", "post")])


def test_a_slim_listing_pages_without_payloads(app):
    ids = [app.client.enqueue("mail", {"n": n}).id for n in range(3)]
    first = admin.scan(app.client, admin.Selection(), limit=2, slim=True)
    last = admin.scan(app.client, admin.Selection(), limit=2, cursor=first.cursor)
    assert [task.id for task in (*first.tasks, *last.tasks)] == ids[::-1]
    assert last.cursor is None and not any(task.payload for task in first.tasks)


def test_a_manual_worker_runs_a_task_when_the_clock_reaches_it_with_its_metadata(app):
    handler = app.task(name="read", delay=60)(lambda: enqueue_metadata(dibs.context()))
    admin.add_enqueue_hook(app.client, lambda name, queue: {"origin": name})
    clock, worker = admin.ManualClock(datetime(2030, 1, 1, tzinfo=UTC)), ManualWorker(app)
    with admin.temporary_store(app.client, "memory://", clock):
        ref = handler.enqueue()
        assert worker.run_due() == timedelta(seconds=60)
        clock.now = clock.target(60)
        worker.run_due()
        worker.close()
        assert ref.result(0) == {"origin": "read"}
    assert app.client.count() == 0


def test_migrating_a_new_namespace_ends_with_a_usable_store(client):
    *earlier, last = admin.migrate(client)
    assert last.finished and not any(progress.finished for progress in earlier)
    assert client.enqueue("mail").status is dibs.Status.QUEUED
