"""A call reads as many pages behind a crowd of other tasks as it does alone, whatever the statistics say."""

import psycopg
import pytest

from dibs.core.exchange import Exchange, Renewal, Reply
from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.queries import Query
from dibs.core.records import DAY, Action, Change, Edit, Rule
from dibs.core.writes import NewStep
from dibs.stores.postgres import wire
from tests.stores.driver import claim_request, completion, insert_params, token
from tests.stores.postgres.batches import batch_of

pytestmark = pytest.mark.stores("postgres")

CROWD = 1_500
GROW = f"""
    INSERT INTO @tasks SELECT twin.* FROM @tasks x, generate_series(1, {CROWD}) n, jsonb_populate_record(
        x, jsonb_build_object('id', x.id || n, 'seq', nextval('@seq'), 'uniq', x.uniq || n)
    ) twin WHERE x.id LIKE 'crowd%';
    INSERT INTO @edges SELECT id, 'anchor', false, 'open' FROM @tasks WHERE id LIKE 'crowd-waiting_%';
    INSERT INTO @entries SELECT n, 0, 0, 0, 'anchor', 'line' FROM generate_series(9, {CROWD}) n;
    INSERT INTO @steps SELECT n, 'anchor', n, '{{}}', '' FROM generate_series(1, {CROWD}) n;
    INSERT INTO @receipts SELECT 2 ^ 60, n, '' FROM generate_series(1, {CROWD}) n;
    INSERT INTO @labels SELECT n, 'tag', 'anchor' FROM generate_series(1, {CROWD}) n;
    INSERT INTO @key_values SELECT 1, 0, 2 ^ 60, 'kind', n, '', 2 ^ 60 FROM generate_series(1, {CROWD}) n;
    INSERT INTO @limits (concurrency, rate, per, burst, used, tokens, at, held_until, users, generation, key)
    SELECT 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, n FROM generate_series(1, {CROWD}) n
"""
TABLES = "@tasks, @edges, @entries, @receipts, @limits, @labels, @key_values, @seq_blocks"
READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)), sum(pg_stat_get_xact_blocks_fetched(oid))
    FROM pg_class WHERE starts_with(relname, '@@')
"""


@pytest.mark.parametrize("analysed", ["never", "when empty", "when full"])
def test_no_call_costs_more_behind_a_crowd(store, reach, url, admin, named, call, clock, analysed):
    q, one = reach(url), (Rule("k", 1),)
    store.queue_counts()
    admin.execute(named("ALTER TABLE @tasks SET (autovacuum_enabled = off)"))
    if analysed == "when empty":
        admin.execute(named(f"VACUUM ANALYZE {TABLES}"))
    q.complete(q.start("crowd-done"))
    q.start("crowd-running")
    q.start("anchor", limits=one)
    q.put("crowd-limited", limits=one)
    q.put("crowd-waiting", after=("anchor",))
    q.put("crowd-delayed", delay=DAY, unique="crowd")
    q.put("crowd-foreign", name="foreign")
    q.put("crowd-behind", priority=-1)

    def costs(connection, stem):
        found = []

        def measure(operation, **args):
            before = connection.execute(named(READ)).fetchone()
            reply = call(connection, operation, **args)
            after = connection.execute(named(READ)).fetchone()
            found.append((operation, after[0] - before[0], after[1] - before[1]))
            connection.commit()
            return reply

        def exchange(**request):
            request = Exchange(**request, maintenance=True, recover=True)
            return wire.decode(measure("exchange", **wire.exchange(request)), Reply).jobs

        measure("enqueue", inserts=wire.inserts([insert_params(f"{stem}plain")]))
        own = (Rule(stem, 1),)
        graph = [
            insert_params(f"{stem}a", unique=stem, limits=own),
            insert_params(f"{stem}b", after=(f"{stem}a",)),
        ]
        measure(
            "enqueue",
            inserts=wire.inserts(
                [*graph, insert_params(f"{stem}c", limits=one), insert_params(f"{stem}d", delay=1)]
            ),
        )
        clock.now += 1
        jobs = exchange(claim_request=claim_request(3, names={"job": None}))
        measure(
            "write", batch=batch_of(jobs[0].id, jobs[0].token, lines=[b"line"], steps=[NewStep("s", b"v")])
        )
        measure("watch", task_id=jobs[2].id, token=jobs[2].token, parents=[jobs[1].id])
        exchange(renewals=[Renewal(job.id, job.token) for job in jobs])
        exchange(outcomes=[completion(job) for job in jobs])
        measure("edit", edit=Edit(token(), f"{stem}c", b"", priority=1, queue="other"))
        entry = KeyValueWrite("kind", stem, b"v", 1, due_at=clock.now)
        measure("write_key_values", writes=wire.key_value_writes([entry]))
        for asked in ({"due": True}, {"names": (stem,)}, {"limit": 1}):
            measure("read_key_values", query=KeyValueQuery("kind", **asked))
        measure("find", query=Query(label="tag", limit=1))
        for action in (Action.CANCEL, Action.REPLAY, Action.CANCEL, Action.DELETE):
            measure("change", change=Change(token(), action, [f"{stem}b", f"{stem}c"]))
        measure("detail", task_id=f"{stem}a", slim=False, history=True)
        measure("statuses", ids=["anchor"])
        measure("get", ids=["anchor"], payloads=True, results=True)
        measure("limit_states", after="1", limit=2)
        measure("find", query=Query(limit=2))
        measure("dump", after=q.get("anchor").seq, limit=2)
        measure("queue_counts")
        return found

    with psycopg.connect(url) as connection:
        alone = costs(connection, "x")
        admin.execute(named(GROW))
        if analysed == "when full":
            admin.execute(named(f"ANALYZE {TABLES}"))
        crowded = costs(connection, "y")
    assert [(a, b) for a, b in zip(alone, crowded, strict=True) if b[1] > a[1] + 300] == []
    assert [(a, b) for a, b in zip(alone, crowded, strict=True) if b[2] > 3 * a[2] + 30] == []
