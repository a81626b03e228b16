"""Calls on logs, waits and links read no more rows behind a crowd, whatever the statistics say."""

import psycopg
import pytest

from dibs.core.exchange import Exchange, Outcome
from dibs.core.records import SECOND, Action, Change, Kind, Status, Wait
from dibs.core.writes import LogId, LogQuery, Write, WriteBatch
from dibs.stores.postgres import wire
from tests.stores.driver import insert_params, message, token

pytestmark = pytest.mark.stores("postgres")

TABLES = "@tasks, @logs, @log_items, @new_messages, @channel_waiters, @links"
GROW = """
    INSERT INTO @logs SELECT -n, 0, 0, 0, 2 ^ 60, '', n FROM generate_series(1, 1000) n;
    INSERT INTO @log_items SELECT -1, n, 0, 0, '' FROM generate_series(1, 1000) n;
    INSERT INTO @channel_waiters SELECT 2 ^ 60, n, 'c' FROM generate_series(1, 1000) n;
    INSERT INTO @links SELECT 1, n, 'root' FROM generate_series(1, 1000) n
"""
READ = """
    SELECT relname FROM pg_class WHERE starts_with(relname, '@@')
        AND pg_stat_get_xact_tuples_returned(oid) > 200
"""


@pytest.mark.parametrize("analysed", ["when empty", "when full"])
def test_no_call_reads_the_crowd(store, reach, url, admin, named, call, clock, analysed):
    q = reach(url)
    q.counts()
    if analysed == "when empty":
        admin.execute(named(f"VACUUM ANALYZE {TABLES}"))
    q.put_many(1_000, name="crowd")
    admin.execute(named(GROW))
    if analysed == "when full":
        admin.execute(named(f"ANALYZE {TABLES}"))

    def check(operation, **args):
        with psycopg.connect(url) as connection:
            assert call(connection, operation, **args).startswith("[null")
            assert connection.execute(named(READ)).fetchall() == [], (operation, args)

    def end(job, kind, status, **fields):
        outcome = Outcome(job.id, job.token, kind, status, **fields)
        check("exchange", **wire.exchange(Exchange([outcome], maintenance=True)))

    check("enqueue", inserts=wire.inserts([insert_params("a", spawned_by="root")]))
    job = q.take("a", names={"job": None})
    for _ in range(2):
        check("write", batch=WriteBatch(token(), 1, [Write("a", job.token, appends=[("out", b"chunk")])]))
    end(job, Kind.SUSPENDED, Status.WAITING, wait=Wait(("signal:s",), {"c": 0}))
    check("join", inserts=[], messages=[message("c", b"1", keep=SECOND)])
    check("publish", messages=[message("c", b"2")])
    clock.advance(1)
    check("read_logs", queries=[LogQuery(LogId("", "c")), LogQuery(LogId("a", "out"))])
    check("logs", after=LogId("", "9"), limit=2)
    check("spawned", parents=["root"], after="999")
    end(q.take("a", names={"job": None}), Kind.CONTINUED, Status.QUEUED, payload=b"{}")
    for action in (Action.CANCEL, Action.DELETE):
        check("change", change=Change(token(), action, ["a"], descendants=True))
