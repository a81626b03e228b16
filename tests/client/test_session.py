"""How a client chooses its store, and resends calls that get no answer."""

import logging
import multiprocessing
import socket
import sqlite3
import subprocess
import sys
import threading
import traceback
from contextlib import closing

import pytest

import dibs
from dibs import NewTask
from tests.support.relay import Relay

SECRET = "hunter2"


class Faulty:
    """Wraps the real store, and loses the reply of each call for which `fails(method)` is true."""

    def __init__(self, client, fails):
        self.store, self.fails = client._session.store, fails
        client._session._opened = client._session.settings, self

    def __getattr__(self, method):
        def call(*args):
            reply = getattr(self.store, method)(*args)
            if method not in ("close", "drop") and self.fails(method):
                raise dibs.StoreUnavailable("the reply was lost")
            return reply

        return call


def test_the_environment_is_read_at_the_first_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dibs.Client() as default, dibs.Client() as late, dibs.Client("memory://", namespace="mine") as given:
        assert list(tmp_path.iterdir()) == []
        default.enqueue("job")
        assert (default.url, default.namespace) == ("sqlite:///dibs.db", "dibs")
        monkeypatch.setenv("DIBS_URL", "sqlite:///other.db")
        monkeypatch.setenv("DIBS_NAMESPACE", "theirs")
        assert (late.count(), late.namespace, default.count()) == (0, "theirs", 1)
        assert (given.url, given.namespace) == ("memory://", "mine")
    assert sorted(path.name for path in tmp_path.glob("*.db")) == ["dibs.db", "other.db"]


def test_only_a_client_on_the_same_store_and_namespace_sees_a_task(client, url, namespace, store_kind):
    task = client.enqueue("job", key="k")
    with (
        dibs.Client(url, namespace=namespace) as same,
        dibs.Client(url, namespace=namespace.upper()) as other,
    ):
        assert same.get_many([task]) == [None if store_kind == "memory" else task]
        assert (other.get_many([task]), other.claim(), other.count()) == ([None], None, 0)
        other._session.store.drop()
    assert client.get(task) == task


def test_a_closed_client_connects_again(client):
    task = client.enqueue("job")
    client.close()
    assert client.get(task) == task


@pytest.mark.parametrize("url", ["", "dibs.db", "amqp://127.0.0.1", "sqlite:/dibs.db"])
def test_an_unknown_scheme_is_refused_with_the_known_ones(url):
    with pytest.raises(dibs.ConfigError, match=r"url: .*unknown scheme.*sqlite:///.*redis://"):
        dibs.Client(url).enqueue("job")


@pytest.mark.stores("redis", "postgres")
def test_a_missing_extra_says_what_to_install(url, store_kind):
    code = (
        "import sys; sys.modules.update(redis=None, hiredis=None, psycopg=None, psycopg_pool=None)\n"
        "import dibs; dibs.Client(sys.argv[1]).stats()"
    )
    said = subprocess.run([sys.executable, "-c", code, url], capture_output=True, text=True).stderr
    assert "ConfigError" in said
    assert f"pip install '.[{store_kind}]'" in said


def test_a_file_that_is_not_a_database_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("shopping list\n" * 100)
    with (
        dibs.Client(f"sqlite:///{path}") as client,
        pytest.raises(dibs.ConfigError, match="not a dibs database"),
    ):
        client.enqueue("job")
    assert path.read_text() == "shopping list\n" * 100


def test_a_newer_schema_is_refused(tmp_path):
    with dibs.Client(f"sqlite:///{tmp_path}/q.db") as client:
        client.enqueue("job")
    with closing(sqlite3.connect(tmp_path / "q.db")) as connection, connection:
        connection.execute("UPDATE dibs__meta SET version = 999")
    with (
        dibs.Client(f"sqlite:///{tmp_path}/q.db") as client,
        pytest.raises(dibs.ConfigError, match=r"999.*upgrade"),
    ):
        client.claim()


def assert_secret_is_kept(url, caplog):
    caplog.set_level(logging.DEBUG)
    with dibs.Client(url, timeout=0.2) as client, pytest.raises(dibs.DibsError) as caught:
        client.enqueue("job")
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text + repr(client)


@pytest.mark.parametrize(
    "url",
    ["amqp://ann:{}@127.0.0.1", "ann:{}@127.0.0.1", "amqp://127.0.0.1?password={}", "memory://ann:{}@x"],
)
def test_a_password_in_a_refused_url_reaches_no_message(url, caplog):
    assert_secret_is_kept(url.format(SECRET), caplog)


@pytest.mark.stores("redis", "postgres")
@pytest.mark.parametrize("rest", ["ann:{0}@{1}", "{1}/0?password={0}", "ann:{0}@{1}/0?odd=1"])
def test_a_password_for_a_server_that_is_down_reaches_no_message(url, rest, caplog):
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unanswering.getsockname()[1]}"
        assert_secret_is_kept(f"{url.partition(':')[0]}://{rest.format(SECRET, place)}", caplog)


@pytest.mark.stores("redis")
def test_a_wrong_password_reaches_no_message(url, caplog):
    url = url.replace("://", f"://ann:{SECRET}@")
    assert_secret_is_kept(url, caplog)
    assert dibs.Client(url).url == url.replace(SECRET, "***")


def test_every_write_takes_effect_once_though_its_first_reply_is_lost(client):
    lost = []

    def every_other(method):
        lost.append(method)
        return len(lost) % 2

    Faulty(client, every_other)
    task = client.enqueue("job", backoff=0)
    spare = client.enqueue("spare", key="k")
    client.release(task, client.claim().token)
    client.fail(task, client.claim(names=["job"]).token, "no")
    claim = client.claim(names=["job"])
    client.log(task, "once")
    client.renew(task, claim.token)
    client.complete(task, claim.token, 7)
    assert client.get(spare) == spare
    assert client.replay(task).status == "queued"
    assert [line.event or line.message for line in client.logs(task)] == [
        *("enqueued", "claimed", "released", "claimed", "failed", "claimed", "once", "completed", "replayed")
    ]
    assert (client.cancel_many(), client.purge(), client.count()) == (2, 2, 0)


def test_claims_already_taken_are_returned_when_a_later_round_fails(frozen, clock):
    frozen.enqueue_many([NewTask("job", delay=1)] * 1_200)
    clock.advance(1)
    calls = []
    Faulty(frozen, lambda method: calls.append(method) or len(calls) > 1)
    frozen._session.timeout = 0.05
    assert 0 < len(frozen.claim_many(1_200)) < 1_200


def test_the_hot_calls_each_take_one_store_call(client):
    calls = []
    Faulty(client, calls.append)
    assert client.claim() is None
    client.enqueue_many([NewTask("job")] * 100)
    claim = client.claim_many(100)[0]
    client.complete(claim.task, claim.token)
    assert calls == ["exchange", "enqueue", "exchange", "exchange"]


@pytest.mark.stores("sqlite")
def test_a_locked_file_is_waited_for_until_the_deadline(client, url, namespace):
    client.stats()
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), check_same_thread=False)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with (
            dibs.Client(url, namespace=namespace, timeout=0.1) as hasty,
            pytest.raises(dibs.StoreUnavailable, match=r"unavailable for 0\.1 s.*locked"),
        ):
            hasty.enqueue("refused")
        threading.Timer(0.1, rival.rollback).start()
        task = client.enqueue("patient")
    assert client.list().items == [task]


@pytest.mark.stores("redis")
def test_a_call_rides_out_a_cut_line_and_gives_up_on_a_silent_one(client, redis_server, namespace):
    with Relay(redis_server.port) as relay:
        with dibs.Client(f"redis://127.0.0.1:{relay.port}", namespace=namespace) as far:
            far.enqueue("first")
            relay.cut()
            far.enqueue("second")
            relay.swallow_reply()
            assert far.claim().task.name == "first"
        assert (relay.swallowed, client.count("queued"), client.count("running")) == (1, 1, 1)
        relay.silence()
        with (
            dibs.Client(f"redis://127.0.0.1:{relay.port}", namespace=namespace, timeout=0.3) as far,
            pytest.raises(dibs.StoreUnavailable, match="unavailable for"),
        ):
            far.stats()


@pytest.mark.shared
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_client_in_use_by_a_thread_works_on_both_sides_of_a_fork(client):
    def produce(name):
        for n in range(25):
            assert client.get(client.enqueue(name, {"n": n})).payload == {"n": n}

    def keep_busy():
        while not forked.is_set():
            made.append(client.enqueue("thread"))

    made, forked = [client.enqueue("thread")], threading.Event()
    thread = threading.Thread(target=keep_busy)
    thread.start()
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=produce, args=("child",), daemon=True) for _ in range(4)]
    try:
        for child in children:
            child.start()
    finally:
        forked.set()
        thread.join()
    produce("parent")
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 4
    assert [client.count(name=name) for name in ("child", "parent", "thread")] == [100, 25, len(made)]
    assert len(client.list(limit=100_000).items) == 125 + len(made)
