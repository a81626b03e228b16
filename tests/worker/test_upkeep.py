"""A worker with a backlog leaves upkeep out of most exchanges, but not when something may be due."""

import pytest

import dibs
from dibs.worker import engine
from tests.support.waiting import wait_until


@pytest.fixture
def tended(app, monkeypatch):
    """Whether each exchange had upkeep. No hint is heard, and no time is long enough to call for it."""
    store, tended = app._link.store, []
    exchange = store.exchange

    def noting(request, timeout=None):
        tended.append(request.upkeep)
        return exchange(request, timeout)

    monkeypatch.setattr(store, "exchange", noting)
    monkeypatch.setattr(engine.Engine, "hint", lambda self: None)
    monkeypatch.setattr(engine, "_COAST", 3600)
    return tended


@pytest.fixture
def endless(app):
    """A backlog that never runs out."""

    @app.task
    def endless():
        endless.enqueue()

    endless.enqueue()
    return endless


def test_a_backlog_is_drained_without_upkeep_until_it_runs_out(app, tended):
    work = app.task(name="work")(lambda: None)
    for _ in range(10):
        work.enqueue()
    dibs.Worker(app, concurrency=1).run(until_idle=True)
    assert tended == [True, *[False] * 10, True]


def test_a_retry_that_falls_due_overtakes_a_backlog(app, tended, endless):
    @app.task(priority=1)
    def flaky():
        if dibs.context().attempt == 1:
            raise dibs.Retry(delay=0.01)
        return "done"

    ref = flaky.enqueue()
    with dibs.Worker(app, concurrency=1, lease=600):
        assert ref.result(30) == "done"


@pytest.mark.parametrize("told_by", ["a hint", "the time"])
def test_a_timer_set_by_another_process_overtakes_a_backlog(app, tended, endless, monkeypatch, told_by):
    urgent = app.task(name="urgent", priority=1)(lambda: "done")
    if told_by == "the time":
        monkeypatch.setattr(engine, "_COAST", 0.2)
    with dibs.Worker(app, concurrency=1, lease=600) as worker:
        wait_until(lambda: False in tended)
        ref = app.client.enqueue(urgent.name, delay=0.01, priority=1)
        if told_by == "a hint":
            worker._engine._hinted = True
        wait_until(lambda: app.client.get(ref).status == "completed")
