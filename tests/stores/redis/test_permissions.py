"""The manual's ACL allows all that dibs does and little else, and a worker outlives a change of password."""

import contextlib

import pytest
import redis

import dibs
from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.queries import Query
from dibs.core.records import DAY, SECOND, Edit, Rule, Status, Verdict
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores.redis import listener as listening
from tests.stores.driver import insert_params
from tests.stores.redis.manual import permissions
from tests.stores.redis.workers import worker
from tests.support.redis_groups import tell
from tests.support.redis_server import RedisServer
from tests.support.waiting import wait_until


def url_for_user(server, *rules):
    """Makes a user with the manual's permissions, changed by `rules`."""
    tell(server, "ACL", "SETUSER", "app", "reset", "on", ">hunter2", *permissions(), *rules)
    return server.url.replace("//", "//app:hunter2@") + "/1"


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_the_manuals_permissions_allow_every_kind_of_call(stack, tmp_path, connect, monkeypatch, program):
    server = stack.enter_context(RedisServer(tmp_path, program=program))
    q = connect(url_for_user(server) + "?client_name=billing")
    store = q.store
    monkeypatch.setattr(listening, "CHECK_AFTER", 0)
    listener = stack.enter_context(contextlib.closing(store.listen()))
    assert [listener.wait(30), listener.wait(0.01), q.claim()] == [True, False, []]

    job = q.start("a", unique="u", spec=b"s", limits=(Rule("k", 1, 1.0, SECOND, 1.0),))
    assert listener.wait(30)
    q.put("limited", limits=(Rule("k", 1),), expires=DAY)
    q.put("child", after=("a",))
    q.save_step("a", job.token, "s", b"v", [insert_params("later", delay=DAY)])
    store.watch("a", job.token, ["later"])
    assert store.upstream(["child"])
    q.progress("a", job.token, b"half")
    q.log("a", job.token, b"line")
    store.signal("a", "go", b"1")
    store.write_key_values([KeyValueWrite("kind", "name", b"v", 1, DAY, due_at=0)])
    assert store.edit(Edit("request", "limited", b"", priority=-1, queue="other")) is Verdict.OK
    assert all([store.seq_ranges(0, None).ranges, store.ids_ending("a")[0], store.groups()[1]])
    for paused in (True, False):
        store.pause("default", "", paused)
    assert q.renew(job)[0] is q.retry(q.start("retried"), 99) is q.bury(q.start("dead")) is Verdict.OK
    assert q.replay("dead") is q.cancel("dead") is q.delete("dead") is q.complete(job) is Verdict.OK
    q.exchange(maintenance=True)
    assert all([store.find(Query()), store.detail("a"), q.steps("a"), q.counts()])
    assert all(store.read_key_values(KeyValueQuery("kind", due=due)).entries for due in (False, True))
    assert store.load(store.dump(0, 99), store.limit_states("", 99))
    assert store.diagnose()
    assert tell(server, "ACL", "LOG") == []

    url_for_user(server, "+scan")
    store.drop()
    assert (q.counts(), tell(server, "ACL", "LOG")) == ({}, [])


def test_the_manuals_permissions_allow_a_busy_and_an_idle_worker(server, admin, stack, tmp_path):
    url = url_for_user(server)
    client = stack.enter_context(dibs.Client(url))
    with worker(tmp_path, url, check_after=0):
        assert client.result(client.enqueue("double", {"n": 2}).id, timeout=60) == 4
        # Each subscription after the first is the listener's check of an idle connection.
        wait_until(lambda: admin.info("commandstats").get("cmdstat_subscribe", {"calls": 0})["calls"] > 1)
    assert admin.acl_log() == []


def test_the_manuals_permissions_refuse_the_rest(server):
    url_for_user(server)
    forbidden = (
        "FLUSHALL, FLUSHDB, SWAPDB 0 1, KEYS *, SCAN 0, RANDOMKEY, CONFIG GET requirepass, SCRIPT FLUSH, "
        "FUNCTION FLUSH, ACL LIST, CLIENT LIST, HGETALL other, HGETALL {dibs_mail}:tasks, DEL other, "
        "SORT {dibs}:active, EXPIRE {dibs}:tasks 1, PUBLISH {dibs_mail}:hints x, PSUBSCRIBE *"
    )
    for command in forbidden.split(", "):
        with pytest.raises(redis.exceptions.NoPermissionError):
            tell(server, *command.split(), username="app", password="hunter2")


@pytest.mark.parametrize(
    ("rule", "options", "cause"),
    [
        ("-zadd", "", "ZADD"),
        ("-@scripting", "", "eval"),
        ("resetkeys", "", "key"),
        ("-wait", "?wait=1", "WAIT"),
    ],
)
def test_too_few_permissions_are_refused_before_any_write(connect, server, admin, rule, options, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*allow it") as caught:
        connect(url_for_user(server, rule) + options).put("a")
    assert "hunter2" not in str(caught.value)
    assert admin.info("keyspace") == {}


def test_a_user_without_channels_loses_only_the_notifications(connect, server):
    q = connect(url_for_user(server, "resetchannels"))
    q.claim()
    assert q.complete(q.start("a")) is Verdict.OK
    with pytest.raises(StoreUnavailable, match="cannot listen"):
        q.store.listen().wait(30)


def test_a_refused_password_does_not_close_the_connections_that_signed_in(connect, server, admin):
    q = connect(url_for_user(server))
    job = q.start("a")
    admin.execute_command("ACL", "SETUSER", "app", "resetpass", ">another")
    with pytest.raises(StoreUnavailable, match="user name or password"):
        q.store.listen().wait(30)
    assert q.complete(job) is Verdict.OK


def test_a_worker_carries_on_once_its_password_works_again(server, admin, stack, tmp_path):
    client = stack.enter_context(dibs.Client(f"{server.url}/1"))
    with worker(tmp_path, url_for_user(server)) as process:
        assert client.result(client.enqueue("double", {"n": 1}).id, timeout=60) == 2
        admin.execute_command("ACL", "SETUSER", "app", "resetpass", ">another")
        admin.execute_command("CLIENT", "KILL", "USER", "app")
        waiting = client.enqueue("double", {"n": 2})
        wait_until(lambda: sum(entry["count"] for entry in admin.acl_log()) > 5)
        assert (process.poll(), client.get(waiting.id).status) == (None, Status.QUEUED)

        admin.execute_command("ACL", "SETUSER", "app", ">hunter2")
        assert client.result(waiting.id, timeout=60) == 4
    log = (tmp_path / "log").read_text()
    assert "user name or password" in log
    assert "hunter2" not in log
