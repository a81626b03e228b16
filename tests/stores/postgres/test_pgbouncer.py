"""Behind a real PgBouncer in transaction mode, with fewer server connections than clients."""

from contextlib import closing

import psycopg
import pytest

import dibs
from dibs.core.records import Rule, Verdict
from dibs.errors import StoreUnavailable
from tests.stores.driver import insert_params, step_write

pytestmark = pytest.mark.stores("postgres")


def test_everything_works_and_nothing_is_left_on_the_servers_connections(
    q, reach, pooled, ledger, background, admin
):
    far = reach(pooled)
    with psycopg.connect(pooled, prepare_threshold=None) as connection:
        far.store.enqueue([insert_params(f"t{n}", limits=(Rule("k", 4),)) for n in range(24)], connection)

    def work():
        while jobs := far.claim(1):
            (job,) = jobs

            def credit(connection, job=job):
                ledger.add(connection, int(job.id[1:]))
                return step_write(job.id, job.token, "s", b"v")

            assert far.store.atomic(job.id, job.token, "s", credit, 60)[0] is far.complete(job) is Verdict.OK

    for worker in [background(work) for _ in range(6)]:
        worker.result()
    assert (ledger.entries(), q.counts()) == (list(range(24)), {"completed": 24})
    assert not admin.execute("SELECT FROM pg_locks WHERE locktype = 'advisory'").rowcount
    with psycopg.connect(pooled, autocommit=True) as connection:
        for _ in range(3):
            changed = connection.execute("SELECT name FROM pg_settings WHERE source = 'session'")
            assert set(changed) <= {("application_name",), ("transaction_isolation",)}


def test_a_readers_listener_leaves_no_lock_on_the_servers_connections(q, reach, pooled, admin):
    with closing(reach(pooled).store.listen(readers=True)) as listener:
        with pytest.raises(StoreUnavailable, match="pooler"):
            listener.wait(0)
        assert not admin.execute("SELECT FROM pg_locks WHERE locktype = 'advisory'").rowcount


def test_a_listener_that_receives_nothing_says_so_and_a_worker_polls(q, reach, pooled, namespace):
    far = reach(pooled)
    with closing(far.store.listen()) as listener, pytest.raises(StoreUnavailable, match="pooler"):
        listener.wait(0)
    assert [finding.level for finding in far.store.diagnose() if finding.topic == "notifications"] == [
        "warning"
    ]

    with dibs.App(pooled, namespace=namespace) as app:

        @app.task
        def double(n: int) -> int:
            return 2 * n

        with dibs.Worker(app):
            assert [double.enqueue(n).result(timeout=30) for n in (1, 2)] == [2, 4]
