"""A claim's work does not grow with the lanes, keys and waiters around it. It is counted, not timed."""

from contextlib import contextmanager

import pytest

from dibs.core.exchange import Peek
from dibs.core.records import RESEND_WINDOW, SECOND, Action, Change
from dibs.core.writes import NewStep, Write, WriteBatch
from tests.stores.driver import claim_request, completion, insert_params, slots, token

pytestmark = pytest.mark.stores("memory")

FEW, MANY = 200, 1_600
JOB = {"names": {"job": None}}


@contextmanager
def counting(q):
    """Counts the statements, and the steps of SQLite's virtual machine in tens."""
    connection, counts = q.store._db._writer, {"statements": 0, "steps": 0}

    def count(what):
        counts[what] += 1

    connection.set_progress_handler(lambda: count("steps"), 10)
    connection.set_trace_callback(lambda sql: sql.startswith(("SELECT", "WITH")) and count("statements"))
    try:
        yield counts
    finally:
        connection.set_progress_handler(None, 1)
        connection.set_trace_callback(None)


def cycle(q, size=10, **wanted):
    """The work of an exchange that completes `size` tasks and claims as many."""
    jobs = []
    while len(jobs) < size:
        jobs += q.claim(size - len(jobs), **wanted)
    with counting(q) as counts:
        reply = q.exchange(
            outcomes=[completion(job) for job in jobs],
            claim_request=claim_request(size, **wanted),
            maintenance=True,
            peek=Peek({"job": 5}, wanted.get("queues")),
        )
    assert len(reply.jobs) == size
    return counts


def fill(q, count, options):
    q.store.enqueue([insert_params(f"t{n}", **options(n)) for n in range(count)])


def spread(options, **wanted):
    def prepare(q, count):
        fill(q, count, options)
        return wanted

    return prepare


def behind(options, pause=None, **wanted):
    def prepare(q, count):
        fill(q, count, lambda n: {"priority": 1, **options(n)})
        q.put_many(30, "mine")
        if pause:
            q.store.pause(*pause, True)
        return wanted

    return prepare


def waiting(options):
    def prepare(q, count):
        fill(q, count, lambda n: {"limits": slots(10), **options(n)})
        q.exchange(outcomes=[completion(job) for job in q.claim_all()])
        return {}

    return prepare


def purged(q, count):
    fill(q, count, lambda n: {"queue": f"q{n}"})
    for action in (Action.CANCEL, Action.DELETE):
        for first in range(0, count, 200):
            q.store.change(Change(token(), action, [f"t{n}" for n in range(first, first + 200)]))
    q.put_many(30, "mine")
    return JOB


def held_by_their_own_limits(q, count):
    fill(q, 2 * count, lambda n: {"limits": slots(1, f"k{n // 2}"), "priority": 1})
    while q.claim_all():
        pass
    q.put_many(30, "mine")
    return {}


SURROUNDINGS = {
    "queues": spread(lambda n: {"queue": f"q{n}"}, **JOB),
    "names": spread(lambda n: {"name": f"n{n}"}),
    "fair keys": spread(lambda n: {"fair": f"k{n}"}),
    "fair keys that each have many queues": spread(lambda n: {"fair": f"k{n % 5}", "queue": f"q{n}"}),
    "order keys": spread(lambda n: {"order": f"k{n // 2}"}),
    "limits": spread(lambda n: {"limits": slots(1, f"k{n}")}),
    "unwanted names": behind(lambda n: {"name": f"n{n}"}, **JOB),
    "unwanted queues": behind(lambda n: {"queue": f"q{n}"}, queues=["default"], **JOB),
    "unwanted names in another queue": behind(lambda n: {"name": f"n{n}", "queue": "q"}, queues=["default"]),
    "the keys of a paused queue": behind(lambda n: {"queue": "q", "fair": f"k{n}"}, ("q", "")),
    "the queues of a paused name": behind(lambda n: {"name": "n", "queue": f"q{n}"}, ("", "n")),
    "queues that wait at one limit": waiting(lambda n: {"queue": f"q{n}"}),
    "keys that wait at one limit": waiting(lambda n: {"fair": f"k{n}"}),
    "full limits": held_by_their_own_limits,
    "purged queues": purged,
}


@pytest.mark.parametrize("prepare", SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_an_exchange_costs_the_same_among_many(q, prepare):
    few = cycle(q, **prepare(q, FEW))
    q.store.drop()
    many = cycle(q, **prepare(q, MANY))
    assert many["steps"] < 1.25 * few["steps"]


KINDS = {
    "one limit": lambda n: {"limits": slots(999)},
    "tenant limits": lambda n: {"limits": slots(1, f"k{n // 2}")},
    "queues": lambda n: {"queue": f"q{n}"},
    "fair keys": lambda n: {"fair": f"k{n}"},
    "order keys": lambda n: {"order": f"k{n // 2}"},
    "debounce keys": lambda n: {"debounce": f"k{n}"},
    "parents": lambda n: {"after": (f"t{n - 1}",)} if n % 2 else {},
}


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_tasks_are_read_together(q, options):
    fill(q, 800, options)
    assert cycle(q, 200)["statements"] < 50


@pytest.mark.parametrize("options", [{}, {"order": "o"}, {"debounce": "d"}, {"limits": slots(1)}], ids=str)
def test_a_timer_and_a_retry_each_write_their_task_once(q, clock, options):
    def task_writes(action):
        written = []
        q.store._db._writer.set_trace_callback(written.append)
        action()
        q.store._db._writer.set_trace_callback(None)
        return sum(sql.startswith("UPDATE") and "__tasks " in sql for sql in written)

    q.put("a", delay=SECOND, **options)
    clock.advance(1)
    assert task_writes(lambda: q.exchange(maintenance=True)) == 1
    job = q.take("a")
    assert task_writes(lambda: q.retry(job)) == 1


def test_a_burst_of_timers_over_many_groups_is_shared_at_a_flat_cost(q, clock):
    def steps(groups):
        q.store.drop()
        fill(q, MANY, lambda n: {"fair": f"k{n % groups}", "delay": SECOND})
        q.put("urgent", priority=1, delay=2 * SECOND)
        clock.advance(2)
        with counting(q) as counts:
            q.exchange(maintenance=True)
        assert q.exchange(claim_request=claim_request()).jobs[0].id == "urgent"
        return counts["statements"]

    assert steps(MANY) <= steps(100)


def test_a_batch_of_writes_reads_its_tasks_together_and_leaves_their_rows_alone(q):
    q.put_many(100)
    parts = {"lines": [b"l"], "appends": [("stream", b"c")], "steps": [NewStep("s", b"1")]}
    batch = WriteBatch("w", 1, [Write(job.id, job.token, **parts) for job in q.claim()])
    seen = []
    q.store._db._writer.set_trace_callback(seen.append)
    q.store.write(batch)
    q.store._db._writer.set_trace_callback(None)
    assert sum(sql.startswith("SELECT") for sql in seen) < 10
    assert [sql for sql in seen if "payload" in sql or "__tasks SET" in sql] == []
    assert q.steps("t99") == {"s": b"1"}


def test_old_tasks_are_deleted_together_once_their_slack_is_over(q, clock):
    q.put_many(200, keep=SECOND)
    q.exchange(outcomes=[completion(job) for job in q.claim(200)])
    clock.advance(1)
    assert q.exchange(maintenance=True, deletion_slack=SECOND).next_at == clock.now + SECOND
    assert q.counts() == {"completed": 200}
    clock.advance(1)
    with counting(q) as counts:
        q.exchange(maintenance=True, deletion_slack=SECOND)
    assert (q.counts(), counts["statements"] < 10) == ({}, True)


def test_what_deleted_tasks_leave_is_swept_at_a_flat_cost(q, clock):
    def left():
        tables = q.store._db._writer.execute(
            "SELECT name FROM sqlite_master WHERE name GLOB '*deleted_tasks'"
        )
        return q.store._db._writer.execute(f"SELECT count(*) FROM {tables.fetchone()[0]}").fetchone()[0]

    def delete(count):
        q.put_many(count, f"{clock.now}-", keep=0)
        q.exchange(outcomes=[completion(job) for job in q.claim(count)])
        while q.counts():
            q.tick()

    def steps_to_sweep(younger):
        q.store.drop()
        delete(10)
        clock.advance(100)
        delete(younger)
        clock.now += RESEND_WINDOW - 99 * SECOND
        with counting(q) as counts:
            q.exchange(maintenance=True)
        assert left() == younger
        return counts["steps"]

    assert steps_to_sweep(MANY) < 1.25 * steps_to_sweep(FEW)


def test_an_exchange_deletes_more_old_tasks_than_it_ends(q, clock):
    q.put_many(1_000, "old", keep=SECOND)
    q.exchange(outcomes=[completion(job) for job in q.claim(1_000)])
    q.put_many(600, "new")
    clock.advance(1)
    q.exchange(outcomes=[completion(job) for job in q.claim(600)], maintenance=True)
    assert q.counts() == {"completed": 600}
