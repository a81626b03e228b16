"""Graphs and limits far larger than one batch. `--long -s` prints the longest store calls at full size."""

import collections
import time

import pytest

import dibs
from dibs.core.records import BATCH_SIZE
from dibs.testing import Harness

SIZES = pytest.mark.parametrize("size", [BATCH_SIZE + 100, pytest.param(10_000, marks=pytest.mark.long)])


@pytest.fixture
def queue(url, request):
    longest = collections.Counter()

    def timed(name, method):
        def call(*args, **kwargs):
            began = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                longest[name] = max(longest[name], round((time.perf_counter() - began) * 1_000))

        return call

    with Harness(url=url, concurrency=16, timeout=None) as harness:
        store = harness.app._session.store
        for name in ("enqueue", "exchange", "change", "write", "save_step", "watch", "get"):
            setattr(store, name, timed(name, getattr(store, name)))
        yield harness
    print(f"\n{request.node.name}: longest calls in ms: {dict(longest.most_common())}")


@pytest.fixture
def total(app):
    @app.task(max_attempts=1)
    def total(terms: list[int]) -> int:
        assert not total.broken
        return sum(terms)

    total.broken = False
    return total


@SIZES
@pytest.mark.parametrize("shape", ["fan", "chain"])
@pytest.mark.usually("sqlite")
def test_a_large_graph_fails_and_is_revived_whole(queue, app, client, total, size, shape):
    with app.batch():
        last = first = total.enqueue([1])
        if shape == "fan":
            last = total.enqueue([total.enqueue([first.output]).output for _ in range(size)])
        for _ in range(size - 1 if shape == "chain" else 0):
            last = total.enqueue([last.output, 1])
    total.broken = True
    queue.run_until_idle()
    assert client.count("upstream_failed") == client.count() - 1
    total.broken = False
    client.replay(first)
    assert queue.finish(last) == size
    assert client.stats().totals.started == client.count() + 1


@SIZES
def test_a_handler_gathers_many_children(queue, app, total, size):
    @app.task
    def parent() -> list[int]:
        refs = dibs.context().step("spawn", lambda: [total.enqueue([n]) for n in range(size)])
        return dibs.context().gather("all", refs)

    assert queue.finish(parent.enqueue()) == list(range(size))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("tenants", [300, pytest.param(100_000, marks=pytest.mark.long)])
def test_each_of_many_tenants_has_a_limit_of_its_own(queue, app, client, tenants):
    runs = collections.Counter()

    @app.task(limit=dibs.Limit("tenant:{tenant}", concurrency=1, rate=1, per=60))
    def job(tenant: int):
        runs[tenant] += 1

    everyone = [*range(tenants), *range(100)]
    for start in range(0, len(everyone), 5_000):
        client.enqueue_many(job.new_task({"tenant": n}) for n in everyone[start : start + 5_000])
    queue.run_until_idle()
    assert (len(runs), runs.total()) == (tenants, tenants)
    queue.advance(121)
    assert (runs.total(), client.limits()) == (tenants + 100, [])
