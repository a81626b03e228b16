"""A worker and the tasks that have fair, order or debounce keys."""

import threading

import pytest

import dibs
from dibs.testing import Harness
from tests.support.waiting import wait_until


def test_until_idle_runs_a_line_to_its_end_unless_it_is_blocked(app):
    @app.task(order="{key}", max_attempts=2, backoff=0)
    def job(key, fails=False):
        assert not fails

    refs = [job.enqueue("free"), job.enqueue("free"), job.enqueue("blocked", True), job.enqueue("blocked")]
    dibs.Worker(app).run(until_idle=True)
    assert [ref.get().status for ref in refs] == ["completed", "completed", "dead_letter", "queued"]


def test_until_idle_waits_for_a_task_that_a_cancelled_run_has_parked(app):
    job = app.task(name="job")(lambda: "ran")
    ref = job.enqueue()
    app.client.claim("gone", lease=0.3)
    ref.cancel()
    app.client.replay(ref)
    dibs.Worker(app).run(until_idle=True)
    assert ref.result(0) == "ran"


@pytest.mark.stores("memory")
def test_until_idle_leaves_a_debounced_task_as_it_does_a_delayed_one(app):
    job = app.task(name="job")(lambda: None)
    refs = [job.using(debounce=dibs.Debounce("key", quiet=600)).enqueue(), job.using(delay=600).enqueue()]
    dibs.Worker(app).run(until_idle=True)
    assert [ref.get().status for ref in refs] == ["queued", "queued"]


def test_the_harness_runs_a_debounced_task_once_it_is_quiet(url):
    with Harness(url=url) as harness:
        job, start = (
            harness.app.task(name="job", debounce=dibs.Debounce("key", quiet=5))(lambda n: n),
            harness.now,
        )
        job.enqueue(1)
        harness.advance(3)
        assert (harness.finish(job.enqueue(2)), (harness.now - start).total_seconds()) == (2, 8)


def test_a_task_that_a_rate_holds_back_starts_though_the_worker_was_full_meanwhile(app):
    gate, limit = threading.Event(), dibs.Limit("api", rate=1, per=0.3)
    limited = app.task(name="limited", limit=limit)(lambda: None)
    blocker = app.task(name="blocker")(lambda: gate.wait(60))
    refs = [limited.enqueue(), limited.enqueue(), blocker.enqueue()]
    with dibs.Worker(app, concurrency=1):
        wait_until(lambda: refs[2].get().status == "running")
        gate.set()
        assert refs[1].result(60) is None


@pytest.mark.stores("memory")
def test_it_warns_once_for_each_handler_whose_task_lacks_a_declared_key(app, caplog):
    app.task(name="lacking", fair="acme", order="line")(lambda: None)
    app.task(name="debounced", debounce=dibs.Debounce("key", quiet=1))(lambda: None)
    app.task(name="untagged", tags=["a"], headers={"b": "c"})(lambda: None)
    app.task(name="whole", fair="acme", order="other", tags=["a"], headers={"b": "c"})(lambda: None).enqueue()
    for _ in range(2):
        app.client.enqueue("lacking", fair="bolt")
        app.client.enqueue("debounced")
        app.client.enqueue("untagged", headers={"b": "d"})
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    warnings = sorted(record.getMessage().split() for record in caplog.records if "declares" in record.msg)
    assert [(words[0], words[5:7]) for words in warnings] == [
        ("debounced", ["debounce=", "that"]),
        ("lacking", ["order=", "that"]),
        ("untagged", ["tags=", "that"]),
    ]
