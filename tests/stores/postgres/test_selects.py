"""A SELECT leaves unread the values that it does not return, and costs no more behind a crowd."""

import os
from typing import Any

import pytest

from dibs.core.records import Rule
from dibs.stores.postgres import selects

pytestmark = pytest.mark.stores("postgres")

CROWD = """
    INSERT INTO @tasks SELECT twin.* FROM @tasks x, generate_series(1, 1500) n,
        jsonb_populate_record(x, jsonb_build_object('id', x.id || n, 'seq', nextval('@seq'))) twin
    WHERE x.id LIKE 'crowd%'
"""
ROWS_READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int FROM pg_class WHERE {}"
# PostgreSQL keeps a large value in the table's TOAST table, where it is a row for every 2 KB.
LARGE_VALUES = """oid IN (
    SELECT indexrelid FROM pg_index WHERE indrelid IN (
        SELECT reltoastrelid FROM pg_class WHERE oid IN ('@tasks'::regclass, '@steps'::regclass)
    )
)"""
TASKS = (
    "oid = '@tasks'::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = '@tasks'::regclass)"
)


def rows_read(q, tables, select, *args):
    count = ROWS_READ.format(tables)
    measured = f"json_build_array(({count}), ({select}), ({count}))"
    before, _, after = selects.run(q.store._db, measured, list[Any], *args)
    return after - before


def test_slim_reads_fetch_no_large_value(q):
    job = q.start("a", payload=os.urandom(50_000))
    q.store.save_step(job.id, job.token, "s", os.urandom(50_000))
    q.complete(job, os.urandom(10_000))
    assert rows_read(q, LARGE_VALUES, selects.GET, ["a"], True, True) > 25
    assert 0 < rows_read(q, LARGE_VALUES, selects.GET, ["a"], False, True) < 10
    assert rows_read(q, LARGE_VALUES, selects.GET, ["a"], False, False) == 0
    assert rows_read(q, LARGE_VALUES, selects.FIND, None, None, None, None, 9, False) == 0
    assert rows_read(q, LARGE_VALUES, selects.DETAIL, "a", False, True) == 0
    assert rows_read(q, LARGE_VALUES, selects.CHANGEABLE, ["a"], True) == 0


def test_no_select_reads_the_crowd(q, admin, named):
    q.start("a", limits=(Rule("k", 1),))
    admin.execute(named("ANALYZE @tasks"))
    q.put("crowd-limited", limits=(Rule("k", 1),))
    q.put("crowd-ready")
    admin.execute(named(CROWD))
    costs = [
        rows_read(q, TASKS, *call)
        for call in (
            (selects.STATUSES, ["a"]),
            (selects.GET, ["a"], True, True),
            (selects.FIND, "queued", None, "job", None, 2, True),
            (selects.DUMP, 0, 2),
            (selects.DETAIL, "a", True, True),
            (selects.CHANGEABLE, ["a"], True),
            (selects.BEHIND_LIMITS,),
        )
    ]
    admin.execute(named("DELETE FROM @tasks WHERE id ~ '^crowd.*[0-9]$'"))
    assert 0 < min(costs) <= max(costs) < 30, costs
