import threading
from datetime import UTC, datetime, timedelta

import pytest

import dibs
from dibs.testing import Harness
from dibs.worker import pacing


def test_advancing_runs_each_task_at_its_time_and_in_order(url):
    with Harness(url=url, start=datetime(2030, 1, 1, tzinfo=UTC)) as queue:
        seen = []

        @queue.app.task(backoff=timedelta(hours=5), max_attempts=2)
        def job(name: str):
            seen.append((name, queue.now.hour))
            if name == "failing":
                raise OSError

        queue.app.schedule(job, "0 4,6 * * *", payload={"name": "tick"})
        job.using(delay=timedelta(hours=2)).enqueue("delayed")
        job.enqueue("failing")
        job.using(priority=1).enqueue("urgent")
        queue.run_until_idle()
        assert seen == [("urgent", 0), ("failing", 0)]
        queue.advance(datetime(2030, 1, 1, 6, tzinfo=UTC))
        assert seen[2:] == [("delayed", 2), ("tick", 4), ("failing", 5), ("tick", 6)]


def test_what_falls_due_during_a_task_takes_its_turn_however_little_real_time_has_passed(monkeypatch):
    monkeypatch.setattr(pacing, "_MAINTENANCE_GAP", 3600)
    with Harness() as queue:
        seen = []

        @queue.app.task
        def job(name: str):
            seen.append(name)
            if name == "slow":
                queue.jump(timedelta(hours=1))

        job.using(delay=timedelta(hours=1), priority=1).enqueue("urgent")
        job.enqueue("slow")
        job.enqueue("last")
        queue.run_until_idle()
        assert seen == ["slow", "urgent", "last"]


def test_the_app_gets_its_own_store_and_clock_back(app):
    job, hooks = app.task(name="job")(lambda: 1), []
    app.on_startup(lambda: hooks.append("up"))
    app.on_shutdown(lambda: hooks.append("down"))
    mine = job.enqueue()
    with pytest.raises(ZeroDivisionError), Harness(app, start=datetime(2001, 1, 1, tzinfo=UTC)) as queue:
        assert app.client.count() == 0
        assert queue.finish(job.enqueue()) == queue.finish(job.enqueue()) == 1
        raise ZeroDivisionError
    assert hooks == ["up", "down"]
    assert [(task.id, task.status) for task in app.client.list()] == [(mine.id, "queued")]
    assert job.enqueue().get().created_at.year > 2001


def test_the_apps_own_store_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = dibs.App()
    with Harness(app) as queue:
        assert queue.finish(app.task(name="job")(lambda: 1).enqueue()) == 1
    assert (list(tmp_path.iterdir()), app.client.url) == ([], "sqlite:///dibs.db")


def test_a_task_that_cannot_end_says_why():
    with Harness() as queue:
        ref = queue.app.task(name="job")(lambda: dibs.context().receive("approval")).enqueue()
        with pytest.raises(TimeoutError, match="waits for the signal 'approval'"):
            queue.finish(ref)


@pytest.mark.parametrize("stuck", ["blocked", "looping"])
def test_tasks_that_never_go_idle_do_not_hang_the_test(stuck):
    let_go = threading.Event()
    with Harness(timeout=0.2) as queue:

        @queue.app.task
        def job():
            let_go.wait(30 if stuck == "blocked" else 0)
            raise dibs.Snooze(0)

        job.enqueue()
        with pytest.raises(TimeoutError, match="still running"):
            queue.run_until_idle()
        let_go.set()


def test_misuse_is_named():
    with pytest.raises(dibs.InvalidTask, match="app: expected"):
        Harness("memory://")
    with pytest.raises(dibs.InvalidTask, match="start"):
        Harness(start=datetime(2030, 1, 1))
    with Harness() as queue:
        with pytest.raises(dibs.InvalidTask, match="cannot go back"):
            queue.advance(queue.now - timedelta(seconds=1))
        with pytest.raises(dibs.InvalidTask, match="ref: expected"):
            queue.finish("an id")
    with pytest.raises(dibs.InvalidState, match="`with` block"):
        queue.run_until_idle()
