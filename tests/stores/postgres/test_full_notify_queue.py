"""Workers also poll, so a server that can queue no more of them fails no call."""

from urllib.parse import quote

import psycopg
import pytest

from dibs.core.records import Rule, Verdict
from dibs.errors import KeyConflict
from tests.stores.driver import ids, insert_params

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def full(q, url, admin, namespace):
    """A URL whose sessions meet the server's error. Before PostgreSQL 17 it takes 8 GB to fill the queue."""
    q.counts()
    admin.execute(f"""
        CREATE SCHEMA {namespace};
        CREATE FUNCTION {namespace}.pg_notify(text, text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            RAISE program_limit_exceeded USING MESSAGE = 'too many notifications in the NOTIFY queue';
        END $$;
        CREATE FUNCTION {namespace}.pg_notification_queue_usage() RETURNS float8 RETURN 1
    """)
    yield f"{url}?options=" + quote(f"-csearch_path=public,{namespace},pg_catalog")
    admin.execute(f"DROP SCHEMA {namespace} CASCADE")


def test_tasks_are_enqueued_claimed_and_completed(full, reach):
    q = reach(full)
    q.tick()
    q.put("a")
    q.tick()
    q.put("b", after=("a",), limits=(Rule("k'\\", 1),))
    q.retry(q.take("a"), delay=5)
    q.clock.advance(5)
    assert q.complete(q.take("a")) is q.complete(q.take("b")) is Verdict.OK
    assert q.counts() == {"completed": 2}
    assert any("NOTIFY queue is 100% full" in finding.message for finding in q.store.diagnose())


@pytest.mark.parametrize("autocommit", [False, True])
def test_the_callers_transaction_commits_and_keeps_its_settings(full, reach, autocommit):
    q = reach(full)
    with psycopg.connect(full, autocommit=autocommit) as connection:
        before = set(connection.execute("SHOW ALL"))
        q.store.enqueue([insert_params("a", digest="1")], connection)
        with pytest.raises(KeyConflict):
            q.store.enqueue([insert_params("a", digest="2")], connection)
        assert set(connection.execute("SHOW ALL")) >= before
        assert len(q.everything()) == autocommit
    assert ids(q.claim()) == ["a"]
