import pytest

from tests.support.redis_groups import follows
from tests.support.redis_server import RedisServer
from tests.support.waiting import free_port, wait_until


def findings(q):
    return {finding.topic: finding for finding in q.store.diagnose()}


def test_a_safe_server_is_all_well(serve, connect):
    found = findings(connect(serve("--appendonly", "yes", "--appendfsync", "always").url))
    assert {topic: finding.level for topic, finding in found.items()} == dict.fromkeys(
        ("schema", "version", "eviction", "persistence", "memory", "replication"), "ok"
    )


@pytest.mark.parametrize(
    ("options", "topic", "level", "words"),
    [
        ("--maxmemory-policy allkeys-lru", "eviction", "danger", "set maxmemory-policy noeviction"),
        ("--maxmemory-policy volatile-lru", "eviction", "ok", "dibs has none"),
        ("--appendonly no", "persistence", "danger", "set appendonly yes"),
        ("--appendonly yes", "persistence", "warning", "appendfsync everysec"),
        ("--appendonly yes --rename-command CONFIG hidden", "persistence", "warning", "cannot be read"),
        ("--rename-command CONFIG hidden", "persistence", "danger", "add a replica and put wait=1"),
        ("--rename-command INFO hidden", "eviction", "warning", "cannot be read"),
        ("--maxmemory 1", "memory", "danger", "new tasks are refused"),
        ("--replicaof 127.0.0.1 {port}", "replication", "danger", "replica"),
    ],
)
def test_a_setting_is_judged(serve, connect, options, topic, level, words):
    finding = findings(connect(serve(*options.format(port=free_port()).split()).url))[topic]
    assert finding.level == level
    assert words in finding.message


def test_a_hosted_server_without_appendonly_may_rely_on_its_replica(serve, connect, stack, tmp_path):
    primary = serve("--rename-command", "CONFIG", "", "--repl-diskless-sync", "no")
    replica = stack.enter_context(RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", primary.port))
    wait_until(lambda: follows(replica, primary))
    levels = [findings(connect(f"{primary.url}?wait={wait}"))["persistence"].level for wait in range(3)]
    assert levels == ["danger", "warning", "danger"]
