"""Workers that compete for the same tasks, and how each learns of the others."""

import contextlib

import dibs
from dibs.worker import background
from dibs.worker.announcer import Announcer
from dibs.worker.config import WorkerConfig
from tests.support.waiting import wait_until


def test_a_peer_has_the_same_names_and_queues_and_a_free_slot(app):
    app.task(name="work")(lambda: None)

    def announce(handlers=app.handlers, queues=None, running=0, starting=False):
        announcer = Announcer(app, WorkerConfig("worker", handlers, queues, 4, 30), processes=2)
        announcer.announce(60_000_000, running, starting)
        return announcer

    first = announce()
    for different in ({"handlers": {}}, {"queues": ["mail"]}, {"running": 8}, {"starting": True}):
        announce(**different)
    assert first.count_peers() == 0
    announce(running=7)
    assert first.count_peers() == 1


def test_a_worker_that_is_woken_in_vain_counts_its_peers_and_still_gets_its_tasks(app, monkeypatch):
    monkeypatch.setattr(background, "POLL", 0.02)
    work = app.task(name="work")(lambda: "done")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(dibs.Worker(app)) for _ in range(3)]
        pacing = workers[0]._engine._pacing
        wait_until(lambda: app.client.enqueue("unserved") and pacing.peers == 2)
        for other in workers[1:]:
            other.stop()
        assert work.enqueue().result(30) == "done"
