"""A call leaves unread, and unsent, the large values that its caller does not need."""

import os

import pytest

from dibs.core.exchange import Exchange
from dibs.core.queries import Query
from dibs.core.records import DAY
from dibs.stores.contract import PAGE_BYTES
from dibs.stores.postgres import wire
from tests.stores.driver import completion, insert_params

pytestmark = pytest.mark.stores("postgres")

# PostgreSQL keeps a large value in the table's TOAST table, where it is a row for every 2 KB.
CHUNKS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid))::int FROM pg_index WHERE indrelid IN (
        SELECT reltoastrelid FROM pg_class WHERE oid IN ('@tasks'::regclass, '@steps'::regclass)
    )
"""


def test_slim_reads_fetch_no_large_value(q, connection, call, named):
    def chunks_read(operation, **args):
        (before,) = connection.execute(named(CHUNKS_READ)).fetchone()
        assert '"a"' in call(connection, operation, **args)
        return connection.execute(named(CHUNKS_READ)).fetchone()[0] - before

    job = q.start("a", payload=os.urandom(50_000))
    q.save_step(job.id, job.token, "s", os.urandom(50_000))
    q.complete(job, os.urandom(10_000))
    assert chunks_read("get", ids=["a"], payloads=True, results=True) > 25
    assert 0 < chunks_read("get", ids=["a"], payloads=False, results=True) < 10
    assert chunks_read("get", ids=["a", "a"], payloads=False, results=False) == 0
    assert chunks_read("find", query=Query(slim=True)) == 0
    assert chunks_read("detail", task_id="a", slim=True, history=True) == 0


def test_the_reply_to_an_enqueue_is_one_page_and_the_store_reads_the_rest(q, admin, call):
    payload = b"x" * (PAGE_BYTES // 2)
    holders = [insert_params(f"t{n}", payload=payload, unique=f"u{n}") for n in range(5)]
    copies = [insert_params(f"copy{n}", unique=f"u{n}") for n in range(5)]
    q.store.enqueue(holders)
    assert len(call(admin, "enqueue", inserts=wire.inserts(holders))) < 10_000
    assert len(call(admin, "enqueue", inserts=wire.inserts(copies))) < 1.5 * PAGE_BYTES
    for inserts in (holders, copies):
        answers = q.store.enqueue(inserts).records
        assert [(task.id, task.payload == payload) for task in answers] == [(f"t{n}", True) for n in range(5)]


def test_retention_deletes_few_large_tasks_at_a_time(q):
    q.put_many(6, payload=b"x" * 3_000_000, keep=DAY)
    while jobs := q.claim():
        q.store.exchange(Exchange([completion(job) for job in jobs]))
    assert (q.tick(86_400), q.counts()) == (2, {})
