"""A single enqueue writes to the insert buffer, and reads cannot tell the difference."""

import sys
from contextlib import closing
from pathlib import Path

import pytest

from dibs.core.queries import Query
from dibs.core.records import Status
from dibs.stores.sqlite import insert_buffer
from dibs.stores.urls import prefix
from tests.stores.driver import ids

pytestmark = pytest.mark.stores("sqlite")

FRAME = 4_096 + 24


def test_a_single_enqueue_writes_one_page(q, path):
    q.put_many(2)
    wal = Path(f"{path}-wal")
    before = wal.stat().st_size
    q.put("single")
    assert wal.stat().st_size - before == FRAME


def test_the_buffer_stays_short_with_no_worker(q, namespace, ledger, monkeypatch):
    monkeypatch.setattr(insert_buffer, "MAX_TASKS", 3)
    q.counts()
    lengths = []
    for n in range(6):
        q.put(f"t{n}")
        lengths += ledger.run(f"SELECT count(*) FROM {prefix(namespace)}__insert_buffer")[0]
    assert lengths == [1, 2, 3, 0, 1, 2]
    assert ids(q.claim()) == [f"t{n}" for n in range(6)]


def test_reads_say_the_same_before_and_after_the_buffer_is_flushed(q, clock):
    def reads():
        queue_counts = q.store.queue_counts()
        queue_counts.lanes.sort(key=lambda lane: (lane.queue, lane.name))
        queries = [
            Query(status, queue, name, before, limit)
            for status in (None, Status.QUEUED, Status.RUNNING)
            for queue in (None, "default")
            for name in (None, "job", "new")
            for before in (None, q.get("c").seq)
            for limit in (1, 5)
        ]
        details = [q.store.detail(task.id) for task in q.everything()]
        dumps = [q.store.dump(after, 2) for after in range(q.get("d").seq + 1)]
        return queue_counts, details, [q.store.find(query) for query in queries], dumps

    # A finished task still names a parent that was deleted, and whose id is then used again.
    parent = q.start("b")
    q.put("child", after=("b",))
    q.complete(parent)
    q.complete(q.take("child"))
    q.delete("b")
    q.start("running")
    for priority in range(4):
        q.put(f"p{priority}", priority=priority)
        clock.advance(1)
    q.exchange()
    q.put("a", priority=99)
    q.put("b", priority=3, origin=1, max_attempts=2, keep=5, digest="d", spec=b"s")
    q.put("c", name="new", priority=3)
    q.put("d", queue="other", priority=50)
    before = reads()
    q.exchange()
    assert reads() == before


def test_a_large_task_is_not_written_twice(q, namespace, ledger):
    q.put("large", payload=b"x" * 10_000)
    assert ledger.run(f"SELECT id FROM {prefix(namespace)}__tasks") == [("large",)]


def test_another_process_hears_of_the_buffer_once(q, another, namespace):
    q.put("first")
    with closing(another(namespace).store.listen()) as listener:
        assert listener.wait(30)
        q.put("second")
        assert listener.wait(30)
        q.exchange()
        assert not listener.wait(0.02)


def test_a_transaction_left_open_by_an_interrupt_does_not_swallow_an_enqueue(q, another, namespace):
    q.put("first")
    q.store._db._writer.execute("BEGIN IMMEDIATE")
    q.put("second")
    assert another(namespace).status("second") is Status.QUEUED


def test_an_enqueue_after_an_interrupted_renewal_is_committed(q, another, namespace):
    def interrupt(frame, event, function):
        # Where Ctrl-C lands if it comes while SQLite is at work: the statement has written, but not ended.
        renewing = "RETURNING wake_at" in frame.f_locals.get("sql", "")
        if event == "c_return" and function.__name__ == "execute" and renewing:
            raise KeyboardInterrupt

    job = q.start("first")
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            q.renew(job)
    finally:
        sys.setprofile(None)
    q.put("second")
    assert another(namespace).status("second") is Status.QUEUED
    del caught  # until here its traceback kept the cursor alive, as it does in an `except` block
