"""An older namespace is brought up to date in place, beside other namespaces and the application's tables."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dibs.core.key_values import KeyValue, KeyValueQuery
from dibs.core.records import Place, Verdict
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores import migrations as rules
from dibs.stores.sqlite import migrations
from dibs.stores.sqlite.migrations import Migration, Schema, Step
from dibs.stores.urls import prefix
from tests.stores.driver import all_seq_ranges, ids, insert_params

pytestmark = pytest.mark.stores("sqlite")

OLD_TASKS = """
UPDATE $meta SET version = 1, seq = 3;
INSERT INTO $tasks (id, seq, name, queue, status, place, priority, run_at, created_at, spec, payload, limits)
VALUES ('a', 1, 'job', 'default', 'queued', 'ready', 0, 1, 1, x'', x'31', NULL),
    ('b', 2, 'job', 'default', 'queued', 'ready', 0, 1, 1, x'', x'32', CAST('[]' AS BLOB)),
    ('c', 3, 'job', 'default', 'queued', 'ready', 0, 1, 1, x'', x'33', NULL);
UPDATE $tasks SET parents = CAST('["gone"]' AS BLOB), tolerant = 1 WHERE id = 'c';
INSERT INTO $lanes VALUES ('job', 'default');
INSERT INTO $counts VALUES ('default', 'job', 'queued', 3);
INSERT INTO $tail VALUES ('buffered', 4, 'other', 'default', 0, 2, NULL, NULL, NULL, 0, 2.5, x'', x'34');
"""
OLD_IDS = ["a", "b", "c", "buffered"]


def create_old(connection, namespace):
    script = Path(__file__).with_name("revision_1.sql").read_text() + OLD_TASKS
    connection.executescript(f"BEGIN; {script} COMMIT;".replace("$", f"{prefix(namespace)}__"))
    return Schema(connection, prefix(namespace))


@pytest.fixture
def own(path):
    """The application's own connection."""
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
        connection.execute("CREATE TABLE orders (n)")
        yield connection


@pytest.fixture
def old(own, namespace):
    return create_old(own, namespace)


def definitions(schema):
    rows = schema.run("SELECT name, sql FROM sqlite_master WHERE tbl_name GLOB '$*'")
    [(start,)] = schema.run("SELECT '$'")
    return {name.replace(start, ""): re.sub(rf'[\s"]|{start}', "", sql or "") for name, sql in rows}


def test_a_migrated_namespace_equals_a_new_one(q, old, own, another):
    q.counts()
    another("new").counts()
    new = Schema(own, prefix("new"))
    assert definitions(old) == definitions(new)
    assert old.state() == new.state() == (2, rules.REVISION, 0, 0)


def test_tasks_come_through(q, old):
    q.put("new")
    assert q.counts() == {"queued": 5}
    assert (q.get("c").runs_after_failure, q.get("buffered").cost) == (True, 2.5)
    assert ids(q.claim()) == [*OLD_IDS, "new"]


@pytest.mark.parametrize("bound", ["EXCHANGE_ROWS", "EXCHANGE_BYTES"])
def test_steps_are_bounded_and_any_client_can_take_the_next(old, another, namespace, monkeypatch, bound):
    monkeypatch.setattr(migrations, bound, 1)
    seen = [another(namespace).store.migrate() for _ in range(10)]
    assert {2, 3, 4} <= {progress.done for progress in seen}
    assert seen[-1].finished


BUSY = """
UPDATE $meta SET seq = 13;
DELETE FROM $tail;
INSERT INTO $tasks (id, seq, name, queue, status, place, priority, run_at, created_at, spec, payload)
SELECT value, 4 + key, 'limited', 'q' || (key % 2), 'queued', 'backlog', 0, 1, 1, x'', x'31'
FROM json_each('["l0", "l1", "l2", "l3"]');
UPDATE $tasks SET gate = 'k', limits = CAST('[["k",1,0.0,1000000,0.0]]' AS BLOB) WHERE name = 'limited';
UPDATE $tasks SET place = 'ready' WHERE id = 'l1';
INSERT INTO $limits VALUES ('k', 1, 0, 1000000, 0, 0, 0, 1, 0, 4, 2);
INSERT INTO $tasks (id, seq, name, queue, status, place, priority, run_at, created_at, spec, payload)
SELECT value, 8 + key, 'child', 'q0', 'waiting', 'blocked', 0, 1, 1, x'', x'31'
FROM json_each('["z", "y", "x"]');
UPDATE $tasks SET parents = CAST('["l0"]' AS BLOB), open_edges = 1 WHERE name = 'child';
INSERT INTO $edges SELECT id, 'l0', 0, 'open' FROM $tasks WHERE name = 'child';
INSERT INTO $tasks (
    id, seq, name, queue, status, place, priority, run_at, created_at, wake_at, spec, payload
) VALUES ('timer', 11, 'child', 'q0', 'queued', 'timer', 0, 9e15, 1, 9e15, x'', x'31');
INSERT INTO $steps VALUES ('l0', 'b', 5, CAST('{}' AS BLOB), x'31'),
    ('l0', 'a', 6, CAST('{}' AS BLOB), x'32');
INSERT INTO $lanes VALUES ('limited', 'q0'), ('limited', 'q1'), ('child', 'q0');
INSERT INTO $counts VALUES ('q0', 'limited', 'queued', 2), ('q1', 'limited', 'queued', 2),
    ('q0', 'child', 'waiting', 3), ('q0', 'child', 'queued', 1), ('q0', 'child', 'timer', 1),
    ('q0', 'child', '+run_le_6', 7), ('q0', 'child', '+dead_letter', 5);
"""


@pytest.mark.parametrize("batch", [1, 500])
def test_backlogs_edges_steps_timers_and_counts_come_through(q, old, own, namespace, monkeypatch, batch):
    own.executescript(BUSY.replace("$", f"{prefix(namespace)}__"))
    monkeypatch.setattr(migrations, "EXCHANGE_ROWS", batch)
    monkeypatch.setattr(migrations, "BATCH_SIZE", batch)
    q.audit()
    assert q.tallies() == {"run_le_6": 7, "dead_letter": 5}
    assert {(task.place, task.gate) for task in q.everything() if task.limits} == {(Place.READY, None)}
    assert definitions(old).keys().isdisjoint({"old_lanes", "old_edges", "old_steps", "counts"})
    assert old.run("SELECT seq FROM $timers") == [(11,)]
    assert [step.cursor for step in q.store.steps("l0")[1]] == ["5:b", "6:a"]
    for task_id in ("l0", "l1", "l2", "l3"):
        [job] = q.claim(names={"limited": None})
        assert (job.id, q.complete(job)) == (task_id, Verdict.OK)
    assert ids(q.claim(names={"child": None})) == ["z", "y", "x"]


SPARSE = """
UPDATE $meta SET seq = 5000;
UPDATE $tail SET seq = 5001, at = 4000;
INSERT INTO $tasks (id, seq, name, queue, status, place, priority, run_at, created_at, spec, payload)
SELECT 's' || value, value, 'job', 'default', 'completed', 'final', 0, 1, value, x'', x''
FROM json_each('[255, 256, 511, 3000, 5000]');
INSERT INTO $counts VALUES ('default', 'job', 'completed', 5);
"""


@pytest.mark.parametrize("batch", [1, 500])
def test_old_tasks_are_found_by_their_enqueue_times(q, old, own, namespace, clock, monkeypatch, batch):
    def lowest_seqs(at):
        return [lowest for lowest, _ in all_seq_ranges(q.store, at, at + 1)]

    own.executescript(SPARSE.replace("$", f"{prefix(namespace)}__"))
    monkeypatch.setattr(migrations, "EXCHANGE_ROWS", batch)
    assert [lowest_seqs(at) for at in (1, 255, 256, 511, 512, 3000)] == [[0], [0], [256], [256], [], [2816]]
    # These fill the block that the migration found unfinished.
    q.put_many(200)
    assert [lowest_seqs(at) for at in (4000, 5000, clock.now)] == [[4864]] * 3


def test_an_old_entry_keeps_its_version_and_its_time_of_expiry(q, old, own, clock):
    old.run("INSERT INTO $cells VALUES ('kind', 'a', 7, 0, ?, x'31')", clock.now + 1)
    own.commit()
    assert q.store.read_key_values(KeyValueQuery("kind")).entries == [KeyValue("a", b"1", 7, 0)]
    clock.advance(1)
    assert q.values() == {}


def test_a_step_that_fails_leaves_nothing_and_says_why(q, old):
    old.run("CREATE TABLE $key_values (mine)")
    before = definitions(old)
    with pytest.raises(ConfigError, match=r"cannot be upgraded .*key_values"):
        q.counts()
    assert definitions(old) == before
    old.run("DROP TABLE $key_values")
    assert ids(q.claim()) == OLD_IDS


def test_other_namespaces_and_the_applications_tables_are_left_alone(q, old, own, namespace):
    neighbour = create_old(own, f"{namespace}2")
    own.execute("CREATE VIEW broken AS SELECT n FROM missing")
    before = definitions(neighbour)
    assert ids(q.claim()) == OLD_IDS
    assert (definitions(neighbour), neighbour.state().revision) == (before, 1)
    assert own.execute("SELECT count(*) FROM orders").fetchall() == [(0,)]


def test_a_long_reader_and_the_migration_do_not_wait_for_each_other(q, old, own):
    own.execute("BEGIN")
    assert old.state().revision == 1
    assert ids(q.claim()) == OLD_IDS
    assert old.run("SELECT id FROM $tail") == [("buffered",)]


def test_a_live_worker_is_waited_for_until_its_announcement_expires(q, old, own, clock):
    old.run("INSERT INTO $cells VALUES ('worker', 'w', 1, 0, ?, ?)", clock.now + 1, b'{"name":"ann"}')
    own.commit()
    for connection in (None, own):
        with pytest.raises(StoreUnavailable, match="'ann'"):
            q.store.enqueue([insert_params("new")], connection)
    assert (old.state().oldest_client, own.in_transaction) == (1, False)
    clock.advance(1)
    assert ids(q.claim()) == OLD_IDS


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("opening", ["SELECT 1", "BEGIN", "INSERT INTO orders VALUES (1)"])
def test_a_first_call_on_the_callers_connection_migrates(q, old, own, opening, ending):
    own.execute(opening).fetchall()
    q.store.enqueue([insert_params("new")], own)
    assert own.execute("PRAGMA writable_schema").fetchall() == [(0,)]
    getattr(own, ending)()
    assert ids(q.claim()) == OLD_IDS + ["new"] * (ending == "commit")


def test_a_half_read_cursor_on_the_callers_connection_gets_a_clear_error(q, old, own):
    own.executemany("INSERT INTO orders VALUES (?)", [(1,), (2,), (3,)])
    with closing(own.execute("SELECT n FROM orders")), pytest.raises(ConfigError, match="half-read cursor"):
        q.store.enqueue([insert_params("new")], own)
    q.store.enqueue([insert_params("new")], own)
    own.commit()
    assert own.execute("SELECT count(*) FROM orders").fetchall() == [(3,)]
    assert ids(q.claim()) == [*OLD_IDS, "new"]


def test_an_additive_revision_is_applied_under_a_running_worker(q, own, another, namespace, monkeypatch):
    def add_columns(schema, _):
        for table in schema.tables():
            schema.run(f"ALTER TABLE {table} ADD COLUMN extra")
            schema.run(f"UPDATE {table} SET extra = 'kept'")

    def announce():
        q.set_value("w", b'{"name":"ann"}', kind="worker", ttl=10**9)

    announce()
    job = q.start("a")
    with monkeypatch.context() as newer:
        third = Migration(revision=3, oldest_client=2, steps=[Step("adding columns", add_columns)])
        newer.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, third])
        newer.setattr(rules, "REVISION", 3)
        assert another(namespace).store.migrate().revision == 3
    announce()
    q.put("child", after=("a",))
    q.put("buffered")
    q.retry(job)
    for _ in range(2):
        for job in q.claim():
            q.complete(job)
    assert q.counts() == {"completed": 3}
    kept = "SELECT extra FROM $tasks WHERE id = 'a' UNION ALL SELECT extra FROM $key_values"
    assert Schema(own, prefix(namespace)).run(kept) == [("kept",)] * 2
