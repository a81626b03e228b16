"""A worker's own work does not grow with its handlers and queues."""

import pytest

import dibs
from dibs.client import key_values
from dibs.core import exchange
from dibs.core.records import SECOND
from dibs.worker import config
from dibs.worker.announcer import Announcer

NAMES = [f"handler{number:04}" for number in range(2_000)]
QUEUES = [f"queue{number:04}" for number in range(2_000)]


@pytest.fixture
def large(app):
    for name in NAMES:
        app.task(name=name)(lambda: None)
    return app


@pytest.mark.stores("memory")
def test_the_subscription_is_worked_out_once_for_each_set_of_names(large, monkeypatch):
    made, make = [], exchange.subscription_id
    for module in (exchange, config):
        monkeypatch.setattr(module, "subscription_id", lambda *given: made.append(given) or make(*given))
    bulk = large.bulk_task(size=2, wait=0, name="bulk", queue=QUEUES[0])(lambda items: None)
    for number in range(20):
        large.client.enqueue(NAMES[number], queue=QUEUES[number])
        bulk.enqueue(number)
    dibs.Worker(large, concurrency=1, queues=QUEUES).run(until_idle=True)
    assert large.client.count(status="completed") == 40
    assert len(made) <= 4  # every name; the ordinary ones, with and without the bulk one; and that alone


def test_only_the_first_announcement_lists_them_unless_the_store_loses_it(large, monkeypatch):
    store, sizes = large._session.store, []
    write = store.write_key_values
    monkeypatch.setattr(
        store,
        "write_key_values",
        lambda writes: sizes.extend(len(one.value or b"") for one in writes) or write(writes),
    )
    announcer = Announcer(large, config.WorkerConfig("w", config.local_handlers(large), QUEUES, 1, 30), 0)
    for running in range(3):
        announcer.announce(60 * SECOND, running)
    assert [size < 500 for size in sizes] == [False, True, True, True]
    for running in (2, 3):
        (worker,) = large.client.workers()
        assert (worker.names, worker.queues, worker.running) == (NAMES, QUEUES, running)
        for kind in ("worker", "worker_lists"):
            for entry in key_values.every(store, kind)[1]:
                key_values.put(store, kind, entry.name, None)
        announcer.announce(60 * SECOND, 3)
