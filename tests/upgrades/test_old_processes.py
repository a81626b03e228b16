"""A migration waits for the workers of format 1, and then shuts out its clients."""

import pytest

import dibs
from tests.support.waiting import wait_until
from tests.upgrades.checks import assert_whole
from tests.upgrades.program import effects

pytestmark = pytest.mark.shared


def test_a_call_names_the_live_workers_and_leaves_them_working(old, new, url, namespace, tmp_path):
    old.start_worker("old-1")
    old.start_worker("old-2")
    progress = new._session.store.migrate()
    assert (progress.revision, progress.waiting_for) == (1, ["old-1", "old-2"])
    with (
        dibs.Client(url, namespace=namespace, timeout=1.5) as client,
        pytest.raises(dibs.StoreUnavailable, match="'old-1', 'old-2'"),
    ):
        client.enqueue("work", {"label": "refused"})
    old.enqueue("work", ["still works"])
    wait_until(lambda: effects(tmp_path))
    old.stop_workers()
    assert [task.result for task in new.client.list(name="work")] == ["still works"]


def test_a_lease_alone_holds_nothing_up(old, new):
    old.enqueue("work", ["claimed"])
    task_id, token = old.claim()
    assert not new._session.store.migrate().waiting_for
    new.client.complete(task_id, token, "done")
    assert new.client.result(task_id) == "done"


def test_a_killed_worker_counts_until_its_announcement_expires(old, new):
    old.die_as_a_worker(600)
    assert new._session.store.migrate().waiting_for == ["killed"]
    old.die_as_a_worker(0.2)
    assert new.client.count() == 0


def test_a_new_worker_takes_over_from_a_busy_old_one(old, new, tmp_path, caplog):
    labels = [f"task {n}" for n in range(40)]
    old.enqueue("slow", labels)
    old.start_worker("old-1")
    wait_until(lambda: len(effects(tmp_path)) == 4)
    with dibs.Worker(new) as worker:
        wait_until(lambda: "'old-1'" in caplog.text)
        old.begin_stopping_workers()
        assert new._session.store.migrate().waiting_for == ["old-1"]
        assert not worker.healthy
        (tmp_path / "go").touch()
        old.stop_workers()
        wait_until(lambda: new.client.count("completed", name="slow") == len(labels))
        wait_until(lambda: worker.healthy)
    assert sorted(effects(tmp_path)) == sorted(labels)
    assert {task.attempts for task in new.client.list(name="slow")} == {1}


def test_an_idle_old_client_changes_nothing_and_gets_an_error(old, new):
    filled, before = old.fill(), old.report()
    old.connect_idle_clients()  # Each round of writes uses up one set of clients.
    old.connect_idle_clients()
    assert not new._session.store.migrate().finished
    assert old.try_every_write() == {}
    new.client.count()  # This takes the remaining steps.
    assert old.try_every_write() == {}
    assert_whole(new, filled, before)
    assert not new.client.workers()
