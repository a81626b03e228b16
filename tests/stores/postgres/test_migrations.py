"""Format 1 is migrated in place, and later versions of dibs share a store."""

import os
import subprocess
import sys
import time
from contextlib import closing, suppress

import psycopg
import pytest

import dibs
from dibs.core.records import DAY, Verdict
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores import migrations, open_store
from dibs.stores.contract import Settings
from dibs.stores.postgres import scripts
from dibs.stores.postgres.migrations import MIGRATIONS, Migration, Step
from dibs.stores.urls import prefix
from tests.stores.driver import ids
from tests.support import format_one
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

FILL = """
import os, sys, dibs
with dibs.Client(os.environ["URL"], namespace=sys.argv[1]) as client:
    plain = client.enqueue("plain", unique="u")
    client.enqueue("child", after=[plain])
    client.enqueue("limited", limit=dibs.Limit("k", 1))
"""
SCHEMA = """
    SELECT concat_ws(' ', relname, relkind, relreplident, reloptions, pg_get_indexdef(c.oid), (
        SELECT array_agg(concat_ws(
            ' ', attname, atttypid, attcollation, attnotnull, attstorage, pg_get_expr(adbin, adrelid)
        ) ORDER BY attnum)
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = c.oid AND attnum > 0 AND relkind = 'r'
    )) FROM pg_class c WHERE starts_with(relname, '@@')
    UNION ALL SELECT conname FROM pg_constraint WHERE starts_with(conname, '@@')
    UNION ALL SELECT proname || regexp_replace(prosrc, ' +', ' ', 'g') FROM pg_proc
    WHERE starts_with(proname, '@@')
    UNION ALL SELECT m::text FROM @meta m
"""
FUNCTION_SETS = "SELECT FROM pg_proc WHERE starts_with(proname, '@@serve')"


@pytest.fixture(scope="module")
def old_environment(tmp_path_factory):
    return format_one.environment(tmp_path_factory.mktemp("format-1"))


@pytest.fixture
def fill_format_1(old_environment, namespace, clock):
    clock.now = time.time_ns() // 1_000 + DAY  # The old dibs reads the server's clock, so be later than that.

    def fill(url):
        subprocess.run(
            [sys.executable, "-c", FILL, namespace], env=old_environment | {"URL": url}, check=True
        )

    return fill


@pytest.fixture
def change_functions(monkeypatch):
    """Makes the stores that are opened from then on act as another version of dibs."""

    def change():
        text = scripts.functions() + " "
        monkeypatch.setattr(scripts, "functions", lambda: text)

    return change


def test_a_namespace_that_was_migrated_through_a_pooler_equals_a_new_one(
    q, fill_format_1, url, pooled, reach, admin, named
):
    fill_format_1(url)
    assert len(reach(pooled).everything()) == 3
    places = dict(admin.execute(named("SELECT name, place FROM @tasks")))
    assert places == {"plain": "ready", "child": "blocked", "limited": "ready"}
    assert [job.name for job in q.claim()] == ["plain", "limited"]
    migrated = set(admin.execute(named(SCHEMA)))
    q.store.drop()
    assert q.store.migrate().finished
    assert set(admin.execute(named(SCHEMA))) == migrated


def test_the_zone_map_holds_every_migrated_task(store, fill_format_1, url, admin, named):
    fill_format_1(url)
    # These take several steps, and their ids are in neither the order of their seqs nor that of their times.
    more = """
        INSERT INTO @tasks SELECT twin.* FROM @tasks x, generate_series(4, 2500) n, jsonb_populate_record(
            x, jsonb_build_object('id', md5(n::text), 'seq', n, 'created_at', -n)
        ) twin WHERE x.name = 'limited'
    """
    admin.execute(named(more))
    assert store.seq_ranges(-600, -599).ranges == [(512, 767)]
    recount = "SELECT seq / 256, min(created_at), max(created_at), count(*) FROM @tasks GROUP BY 1"
    kept = "SELECT block, earliest, latest, tasks FROM @seq_blocks"
    assert sorted(admin.execute(named(kept))) == sorted(admin.execute(named(recount)))


def test_the_first_step_waits_for_an_old_clients_open_transaction(q, fill_format_1, url, reach, named):
    fill_format_1(url)
    old_enqueue = named(
        "SELECT @@enqueue_lone(NULL, %s, 'late', 'default', '{}', '', 0, NULL, NULL, NULL, 0, false, NULL, "
        "NULL, 1)"
    )
    with psycopg.connect(url) as old:
        old.execute(old_enqueue, ["in flight"])
        with pytest.raises(StoreUnavailable, match="waiting for other transactions"):
            reach(url, timeout=2).counts()
        old.commit()
        old.execute("SELECT")
        assert not q.store.migrate().finished
        with pytest.raises(psycopg.ProgrammingError):
            old.execute(old_enqueue, ["too late"])
    assert [task.id for task in q.everything() if task.name == "late"] == ["in flight"]


def test_a_restricted_role_is_told_to_ask_the_owner_and_then_keeps_its_grants(
    role, fill_format_1, url, reach, admin, namespace, change_functions
):
    schema = f"?schema={namespace}"
    fill_format_1(url + schema)
    admin.execute(f"""
        REVOKE ALL ON ALL ROUTINES IN SCHEMA {namespace} FROM PUBLIC;
        GRANT USAGE ON SCHEMA {namespace} TO {namespace};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {namespace} TO {namespace};
        GRANT ALL ON ALL SEQUENCES IN SCHEMA {namespace} TO {namespace};
        GRANT EXECUTE ON ALL ROUTINES IN SCHEMA {namespace} TO {namespace}
    """)
    for task_id in ("after the migration", "after new functions"):
        restricted = reach(role + schema)
        with pytest.raises(ConfigError, match="run `dibs migrate` once as the role that owns them"):
            restricted.counts()
        reach(url + schema).counts()
        assert restricted.complete(restricted.start(task_id, unique=task_id)) is Verdict.OK
        change_functions()
    public = f"""
        SELECT FROM pg_proc WHERE pronamespace = '{namespace}'::regnamespace
            AND has_function_privilege('public', oid, 'EXECUTE')
    """
    assert admin.execute(public).rowcount == 0
    admin.execute(f"DROP SCHEMA {namespace} CASCADE")


def test_the_owner_can_drop_functions_that_an_administrator_installed(
    role, url, reach, admin, namespace, change_functions
):
    admin.execute(f"CREATE SCHEMA {namespace} AUTHORIZATION {namespace}")
    owner = reach(role)
    owner.put("a")
    change_functions()
    reach(f"{url}?schema={namespace}").put("b")
    owner.store.drop()
    admin.execute(f"DROP SCHEMA {namespace} RESTRICT")


def test_versions_share_a_store_and_its_locks_and_unused_functions_are_dropped(
    q, url, reach, admin, named, change_functions
):
    q.put("a")
    change_functions()
    newer = reach(url)
    q.tick()
    with closing(q.store.listen()) as listener:
        listener.wait(0)
        newer.put("b")
        assert listener.wait(30)
    assert (ids(newer.claim(1)), ids(q.claim(1))) == (["a"], ["b"])
    lock_key = "SELECT @lock_key('fence')"
    assert len({admin.execute(one.store._db.sql().fill(lock_key)).fetchone() for one in (q, newer)}) == 1

    admin.execute(named("UPDATE @key_values SET wake_at = 0 WHERE name = '{FUNCTION_SET}'"))
    change_functions()
    reach(url).put("c")
    assert admin.execute(named(FUNCTION_SETS)).rowcount == 2
    assert newer.status("c") == "queued"
    with pytest.raises(StoreUnavailable):
        q.status("c")
    assert q.status("c") == "queued"


def test_a_revision_that_adds_columns_is_applied_under_a_running_worker(
    app, url, namespace, admin, named, monkeypatch
):
    @app.task(limit=dibs.Limit("k", 2))
    def job(n: int) -> int:
        context = dibs.context()
        context.log("line")
        return context.step("double", lambda: 2 * n)

    def work(n):
        app.client.pause(queue=f"unused{n}")
        first = job.using(unique="u").enqueue(n)
        assert job.using(after=[first]).enqueue(n).result(timeout=30) == 2 * n

    with dibs.Worker(app):
        work(1)
        found = admin.execute(named("SELECT tablename FROM pg_tables WHERE starts_with(tablename, '@@')"))
        steps = [
            Step("adding", f"ALTER TABLE {table} ADD later int NOT NULL DEFAULT 7;") for (table,) in found
        ]
        with monkeypatch.context() as newer, closing(open_store(Settings(url, namespace, 30))) as store:
            newer.setattr(migrations, "REVISION", 3)
            newer.setattr("dibs.stores.postgres.migrations.MIGRATIONS", [*MIGRATIONS, Migration(3, 2, steps)])
            store.queue_counts()
        assert admin.execute(named("SELECT version, revision FROM @meta")).fetchone() == (2, 3)
        admin.execute(named("UPDATE @tasks SET later = 8"))
        work(2)
    with closing(open_store(Settings(url, namespace, 30))) as store:
        bundle = store.dump(0, 1)[0]
        app.client.replay(bundle.record.id)
        bundle.record.id, bundle.record.unique = "loaded", None
        assert store.load([bundle], store.limit_states("", 9)) == [Verdict.OK]
    assert dict(admin.execute(named("SELECT later, count(*) FROM @tasks GROUP BY 1"))) == {8: 2, 7: 3}


def test_no_name_is_cut_short_with_the_longest_namespace(url, admin):
    namespace = f"Longest namespace {os.getpid()}"
    with closing(open_store(Settings(url, namespace, 30))) as store:
        store.migrate()
        sql = store._db.sql()
        names = "SELECT proname FROM pg_proc UNION ALL SELECT relname FROM pg_class"
        made = admin.execute(sql.fill(f"SELECT FROM ({names}) n WHERE proname LIKE '@@%_{{FUNCTION_SET}}'"))
        store.drop()
    assert (len(prefix(namespace)), made.rowcount) == (33, scripts.functions().count("CREATE "))


def test_a_step_that_outlasts_its_clients_deadline_still_commits(q, url, reach, monkeypatch):
    q.put("a")
    slow = Migration(3, 2, [Step("building an index", "PERFORM pg_sleep(1.2);")])
    monkeypatch.setattr(migrations, "REVISION", 3)
    monkeypatch.setattr("dibs.stores.postgres.migrations.MIGRATIONS", [*MIGRATIONS, slow])
    store = reach(url, timeout=1).store

    def finished():
        with suppress(StoreUnavailable):
            return store.migrate().finished

    wait_until(finished)


def test_an_old_call_that_was_queued_behind_the_first_step_changes_nothing(
    q, fill_format_1, url, admin, named, background
):
    def until_waiting(count):
        wait_until(lambda: admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount >= count)

    fill_format_1(url)
    # The space keeps `named` from adding the hash, which format 1 does not have.
    pause = named("""CALL @@serve ('pause', NULL, 30000, '["default", "", %s]', NULL)""")
    with psycopg.connect(url, autocommit=True) as old, psycopg.connect(url) as reader:
        old.execute(pause % "false")
        reader.execute(named("SELECT FROM @meta"))
        step = background(q.store.migrate)
        until_waiting(1)
        late = background(old.execute, pause % "true")
        until_waiting(2)
        reader.commit()
        step.result()
        assert isinstance(late.exception(), psycopg.errors.UndefinedFunction)
    assert q.store.queue_counts().pauses == []
