"""A store deletes a task's edges with its outcome while renewals wait, so edges count towards a batch."""

import asyncio

import pytest

import dibs
from dibs.worker import pacing

pytestmark = pytest.mark.stores("memory")

PARENTS, JOINS = 100, 8


@pytest.mark.parametrize("wait", ["after", "gather"])
def test_the_outcomes_of_wide_joins_are_recorded_a_few_at_a_time(app, monkeypatch, wait):
    monkeypatch.setattr(pacing, "EXCHANGE_BYTES", 32 << 10)
    part = app.task(name="part")(lambda: None)
    parents = [part.enqueue().id for _ in range(PARENTS)]
    dibs.Worker(app).run(until_idle=True)
    all_started = asyncio.Barrier(JOINS)

    @app.task
    async def join():
        if wait == "gather":
            await dibs.context().agather("parts", parents)
        await all_started.wait()

    for _ in range(JOINS):
        join.using(after=parents if wait == "after" else None).enqueue()
    exchange, sizes = app._session.store.exchange, []

    def counted(request, timeout=None):
        sizes.append(len(request.outcomes))
        return exchange(request, timeout)

    monkeypatch.setattr(app._session.store, "exchange", counted)
    dibs.Worker(app, concurrency=JOINS).run(until_idle=True)
    assert (app.client.count("completed", name="join"), sum(sizes)) == (JOINS, JOINS)
    assert max(sizes) <= 2
