"""A namespace of format 1 is migrated in place, and later revisions roll out under running workers."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

import dibs
from dibs.core import exchange, records
from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.records import SECOND, Rule, Status, Verdict
from dibs.errors import StoreUnavailable
from dibs.stores import migrations, open_store
from dibs.stores.contract import SEQ_BLOCK, Settings
from dibs.stores.redis.migrations import MIGRATIONS, Migration, Step
from tests.stores.driver import Driver, ids
from tests.stores.redis import story
from tests.stores.redis.manual import permissions
from tests.stores.redis.workers import worker
from tests.support import format_one
from tests.support.redis_groups import Cluster, administer, tell
from tests.support.redis_server import RedisServer

FORMAT_1_ACL = "~{dibs* &{dibs* +@read +@write +@scripting +@pubsub +time +info +select +wait +cluster|slots"
LATER = story.NOW + story.WORKER_TTL


@pytest.fixture(scope="module")
def format_1_keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    with RedisServer(folder / "redis") as server, administer(server) as admin:
        command = [sys.executable, "-m", story.__name__, server.url]
        subprocess.run(command, env=format_one.environment(folder), check=True)
        return contents(admin)


@pytest.fixture
def old_server(server, format_1_keys):
    restore(server, format_1_keys)
    return server


@pytest.fixture
def open_at(stack):
    def open_at(url, now=LATER):
        store = open_store(Settings(url, "dibs", 30, lambda: now))
        stack.callback(store.close)
        return Driver(store, None)

    return open_at


def contents(admin):
    return {key: admin.dump(key) for key in admin.scan_iter(count=10_000)}


def restore(server, keys):
    with administer(server) as admin, admin.pipeline(transaction=False) as pipeline:
        for key, value in keys.items():
            pipeline.restore(key, 0, value)
        pipeline.execute()


def everything(q):
    store = q.store
    schedules = store.read_key_values(KeyValueQuery("schedule")).entries
    return store.dump(0, 9_999), q.limit_states(), schedules, store.queue_counts()


def assert_works(q):
    assert [len(job.payload) for job in q.claim(names={"job": None}, max_bytes=250)] == [100] * 3
    assert ids(q.claim(names={"backlog0": None, "backlog1": None})) == ["backlog4", "backlog5"]
    assert q.take("retried", names={"retried": None}).has_steps
    assert (q.steps("retried"), q.steps("running")) == ({"step": b"\xffvalue"}, {"signal:go": b"1"})
    assert q.get("child").runs_after_failure
    assert q.claim(names={"parked": None}) == []
    assert q.complete(exchange.Renewal("cancelled", "cancelled")) is Verdict.CANCELLED
    assert q.bury(exchange.Renewal("running", "running")) is Verdict.OK
    assert sorted(ids(q.claim(names={"parked": None, "child": None}))) == ["child", "parked"]
    q.audit()


def test_a_migrated_namespace_equals_a_new_one(old_server, open_at, admin):
    new = open_at(f"{old_server.url}/1", story.NOW)
    story.tell(
        new.store,
        SimpleNamespace(**vars(records) | vars(exchange)),
        records.InsertParams,
        exchange.ClaimRequest,
        lambda kind, name, value, ttl: new.store.write_key_values([KeyValueWrite(kind, name, value, 1, ttl)]),
        new.save_step,
    )
    migrated = open_at(old_server.url)
    assert everything(migrated) == everything(open_at(f"{old_server.url}/1"))
    with administer(old_server, db=1) as other:
        # Format 1 kept no subscriptions.
        subscriptions = {*other.keys("*subscription*"), *other.keys("*wanted_lanes*")}
        assert set(admin.keys()) == set(other.keys()) - subscriptions
        for key in [
            *admin.keys("{dibs}:group:*"),
            *admin.keys("{dibs}:step_order:*"),
            *admin.keys("{dibs}:key_value_names:*"),
            "{dibs}:heads",
            "{dibs}:seq_blocks",
            "{dibs}:timers",
            "{dibs}:wake:ready",
        ]:
            assert admin.zrange(key, 0, -1, withscores=True) == other.zrange(key, 0, -1, withscores=True)
        assert admin.hgetall("{dibs}:meta") == other.hgetall("{dibs}:meta")
        # The order of a map's fields may differ, so the bytes are compared in any order.
        tasks, expected = (one.hgetall("{dibs}:tasks") for one in (admin, other))
        assert {key: sorted(task) for key, task in tasks.items()} == {
            key: sorted(task) for key, task in expected.items()
        }
    assert_works(migrated)


def test_the_zone_map_of_a_migrated_namespace_follows_the_enqueue_times(old_server, open_at):
    q = open_at(old_server.url)
    q.put_many(9 * SEQ_BLOCK - q.get("parked").seq, "new")
    assert q.store.seq_ranges(story.NOW, story.NOW + 1).ranges == [(1, 8 * SEQ_BLOCK - 1)]
    assert q.store.seq_ranges(LATER, None).ranges == [(7 * SEQ_BLOCK, 9 * SEQ_BLOCK)]


def test_nothing_changes_while_an_old_worker_is_announced(old_server, open_at, admin):
    q, before = open_at(old_server.url, LATER - 1), contents(admin)
    assert q.store.migrate().waiting_for == ["café"]
    with pytest.raises(StoreUnavailable, match="café"):
        q.put("new")
    assert contents(admin) == before


def test_the_first_step_shuts_out_old_clients_and_a_batch_may_run_twice(old_server, open_at, admin):
    q, done = open_at(old_server.url), []
    while not (progress := q.store.migrate()).finished:
        assert admin.hget("{dibs}:meta", "version") == b"2"
        done += [progress.done] if progress.total else []
        # This is what a script that fails after its last write leaves behind.
        position = admin.hget("{dibs}:meta", "position")
        if not q.store.migrate().finished:
            admin.hset("{dibs}:meta", "position", position)
    assert len(done) >= 3 and done == sorted(set(done))
    blocks = [struct.unpack("<dddI", block) for block in admin.zrange("{dibs}:seq_blocks", 0, -1)]
    assert [count for *_, count in blocks] == [SEQ_BLOCK - 1] + [SEQ_BLOCK] * 6
    assert_works(q)


def test_many_clients_may_migrate_at_once(old_server, open_at):
    with ThreadPoolExecutor(6) as pool:
        found = set(pool.map(lambda q: q.status("done"), [open_at(old_server.url) for _ in range(6)]))
    assert found == {Status.COMPLETED}
    assert_works(open_at(old_server.url))


@pytest.mark.parametrize("rules", [FORMAT_1_ACL.split(), permissions()], ids=["format 1", "today"])
def test_either_manuals_permissions_do_even_when_memory_is_full(old_server, open_at, admin, rules):
    tell(old_server, "ACL", "SETUSER", "app", "on", ">secret", *rules)
    admin.config_set("maxmemory", 1)
    assert_works(open_at(old_server.url.replace("//", "//app:secret@")))
    assert admin.acl_log() == []


def test_a_cluster_is_migrated(stack, tmp_path, format_1_keys, open_at):
    cluster = Cluster(stack, tmp_path)
    restore(cluster.primary, format_1_keys)
    for node in cluster.nodes:
        tell(node, "ACL", "SETUSER", "app", "on", ">secret", *FORMAT_1_ACL.split())
    assert_works(open_at(cluster.url.replace("//", "//app:secret@")))


def test_a_damaged_task_does_not_stop_the_migration(old_server, open_at, admin):
    admin.hset("{dibs}:tasks", mapping={"t0": "junk", "t1": b"\x01"})
    q = open_at(old_server.url)
    assert ids(q.claim(1, names={"job": None})) == ["t2"]
    assert q.store.diagnose()[0].level == "danger"


def test_the_steps_of_one_task_are_ordered_over_several_batches(old_server, open_at, admin):
    steps = {
        f"s{n}": {"name": f"s{n}", "value": "v", "at": story.NOW - n, "aliases": []} for n in range(1_200)
    }
    admin.hset(
        "{dibs}:steps:t0", mapping={name: msgspec.msgpack.encode(step) for name, step in steps.items()}
    )
    q, batches = open_at(old_server.url), 0
    while not (progress := q.store.migrate()).finished:
        batches += progress.activity == "ordering steps"
    _, first, rest = q.store.steps("t0")
    assert [step.name for step in first + q.store.steps("t0", rest)[1]] == list(steps)[::-1]
    assert batches >= 3


def test_migrating_creates_an_empty_namespace(q, admin):
    assert q.store.migrate() == migrations.MigrationProgress(migrations.REVISION)
    assert admin.hmget("{dibs}:meta", "version", "revision") == [b"2", b"2"]


def test_an_additive_revision_is_applied_under_a_running_worker(server, admin, stack, tmp_path, monkeypatch):
    (tmp_path / "3.lua").write_text(
        "--#include migrating\nreturn take_step(function() return call('HSET', KEYS[1], 'added', 1) end)"
    )
    third = Migration(revision=3, oldest_client=2, steps=[Step("adding a field", str(tmp_path / "3"))])
    client = stack.enter_context(dibs.Client(server.url))
    with worker(tmp_path, server.url):
        assert client.result(client.enqueue("double", {"n": 1}).id, timeout=60) == 2
        monkeypatch.setattr(migrations, "REVISION", 3)
        monkeypatch.setattr("dibs.stores.redis.migrations.MIGRATIONS", [*MIGRATIONS, third])
        assert client.result(client.enqueue("double", {"n": 2}).id, timeout=60) == 4
    assert admin.hmget("{dibs}:meta", "version", "revision", "added") == [b"2", b"3", b"1"]


def test_fields_of_a_newer_revision_are_ignored_and_survive_a_rewrite(q, admin):
    q.put("a", digest="d", limits=(Rule("k", 1),))
    q.store.write_key_values([KeyValueWrite("kind", "name", b"v", 1, 600 * SECOND)])
    task = admin.hget("{dibs}:tasks", "a")
    admin.hset("{dibs}:tasks", "a", task.replace(b"digest", b"future"))
    limit, entry = maps = [("{dibs}:limit_states", "k"), ("{dibs}:key_values:kind", "name")]
    admin.hset(*limit, admin.hget(*limit) + msgspec.msgpack.encode({"future": 1}))
    admin.hset(*entry, msgspec.msgpack.encode(msgspec.msgpack.decode(admin.hget(*entry)) | {"future": 1}))

    assert q.retry(q.take("a")) is Verdict.OK
    assert q.store.write_key_values([KeyValueWrite("kind", "name", b"w", 2, expect=1)]) == [True]
    assert (q.status("a"), list(q.limit_states())) == (Status.RETRY_SCHEDULED, ["k"])
    assert all(b"future" in admin.hget(key, field) for key, field in [("{dibs}:tasks", "a"), *maps])
