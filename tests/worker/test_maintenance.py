"""What a worker with a backlog leaves out of its exchanges, and when it must not."""

import math

import pytest

import dibs
from dibs.core.records import BATCH_SIZE
from dibs.worker import engine, pacing
from tests.support.waiting import wait_until


@pytest.fixture
def sent(app, monkeypatch):
    """The worker's exchanges. No notification comes, and no time is long enough to call for maintenance."""
    store, sent = app._session.store, []
    exchange = store.exchange

    def noting(request, timeout=None):
        sent.append(request)
        return exchange(request, timeout)

    monkeypatch.setattr(store, "exchange", noting)
    monkeypatch.setattr(engine.Engine, "notify", lambda self: None)
    monkeypatch.setattr(pacing, "_MAINTENANCE_GAP", 3600)
    return sent


@pytest.fixture
def endless(app):
    """A backlog that never runs out."""

    @app.task
    def endless():
        endless.enqueue()

    endless.enqueue()
    return endless


def test_a_backlog_is_drained_without_maintenance_until_it_runs_out(app, sent):
    work = app.task(name="work")(lambda: None)
    for _ in range(10):
        work.enqueue()
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    assert [request.maintenance for request in sent] == [True, *[False] * 10, True]


@pytest.mark.parametrize("limit", [None, dibs.Limit("api", 1)], ids=["plain", "limited"])
def test_a_claim_may_overlap_the_outcomes_before_it_unless_they_free_slots(app, sent, limit):
    work = app.task(name="work")(lambda: None)
    app.client.enqueue_many([dibs.NewTask(work.name, limit=limit) for _ in range(3)])
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    assert [request.overlap for request in sent if request.outcomes] == [limit is None] * 3
    assert not sent[0].overlap


def test_maintenance_that_was_left_undone_goes_on_in_the_next_exchange(app, sent):
    @app.task
    def work():
        worker._engine._pacing.recover_after = math.inf  # as it is just after a recovery

    app.client.enqueue_many([dibs.NewTask("other", delay=0.001) for _ in range(3 * BATCH_SIZE + 1)])
    wait_until(lambda: not app.client.stats().delayed)
    for _ in range(6):
        work.enqueue()
    worker = dibs.Worker(app, concurrency=1)
    worker.run(until_idle=True)
    assert [request.maintenance for request in sent[:4]] == [True] * 4


def test_a_retry_that_falls_due_overtakes_a_backlog(app, sent, endless):
    @app.task(priority=1)
    def flaky():
        if dibs.context().attempt == 1:
            raise dibs.Retry(delay=0.01)
        return "done"

    ref = flaky.enqueue()
    with dibs.Worker(app, concurrency=1, lease=600):
        assert ref.result(30) == "done"


@pytest.mark.parametrize("told_by", ["a notification", "the time"])
def test_a_timer_set_by_another_process_overtakes_a_backlog(app, sent, endless, monkeypatch, told_by):
    urgent = app.task(name="urgent", priority=1)(lambda: "done")
    if told_by == "the time":
        monkeypatch.setattr(pacing, "_MAINTENANCE_GAP", 0.2)
    with dibs.Worker(app, concurrency=1, lease=600) as worker:
        wait_until(lambda: not all(request.maintenance for request in sent))
        ref = app.client.enqueue(urgent.name, delay=0.01, priority=1)
        if told_by == "a notification":
            worker._engine._pacing.notified = True
        wait_until(lambda: app.client.get(ref).status == "completed")
