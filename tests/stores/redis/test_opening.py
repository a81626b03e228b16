"""URLs, passwords, permissions, and what the namespace already holds."""

import subprocess
import traceback

import pytest

from dibs.errors import ConfigError, StoreUnavailable
from dibs.records import Status
from dibs.stores.redis.address import parse
from dibs.stores.redis.failures import ACL
from dibs.stores.redis.scripts import VERSION
from tests.support.waiting import free_port

SECRET = "hunter2"


def refusal(action, kind=ConfigError):
    with pytest.raises(kind) as caught:
        action()
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:{}@127.0.0.1:port", "bad host or port"),
        ("redis://:{}/x@127.0.0.1", "%2F"),
        ("redis://:12#{}@127.0.0.1", "%23"),
        ("redis://:12?{}@127.0.0.1", "unknown option"),
        ("redis://:{}@[::1", "bad host or port"),
        ("redis://:{}@a..b", "bad host or port"),
        ("redis://:{}@127.0.0.1/first", "not a number"),
        ("redis://127.0.0.1?password={}&ssl_cert_reqs=none", "unknown option"),
        ("rediss://:{}@127.0.0.1?ssl_cert_reqs=maybe", "required or none"),
        ("rediss://:{}@127.0.0.1?ssl_ca_certs=no-such-file", "cannot load"),
        ("unix://:{}@relative.sock", "names no socket"),
        ("redis://:{}@127.0.0.1?wait=all", "wait that is not a number"),
        ("redis://:{}@127.0.0.1?wait=-1", "wait that is not a number"),
        ("redis://:{}@one,two", "several hosts"),
        ("redis://127.0.0.1?sentinel_password={}", "unknown option"),
        ("redis+sentinel://127.0.0.1:1,127.0.0.1:2?sentinel_password={}", "names no primary"),
        ("redis+sentinel://:{}@127.0.0.1:1,127.0.0.1:port/main", "bad host or port"),
        ("redis+sentinel://:{}/x@127.0.0.1:1/main", "%2F"),
        ("redis+cluster://:{}@127.0.0.1:1,127.0.0.1:2/3", "only 0"),
        ("redis+cluster://:{}@127.0.0.1:1,", "bad host or port"),
    ],
)
def test_a_bad_url_is_refused_before_any_connection(connect, url, cause):
    assert cause in refusal(lambda: connect(url.format(SECRET)))


def test_a_url_may_list_hosts_of_any_form():
    found = parse("rediss+sentinel://u:p%2C@[::1]:1,b,c:3/my%20main/2?sentinel_password=s&wait=2")
    assert (found.seeds, found.service, found.wait) == ((("::1", 1), ("b", 26379), ("c", 3)), "my main", 2)
    assert [(one.username, one.password, one.db, bool(one.tls)) for one in (found.server, found.guide)] == [
        ("u", "p,", 2, True),
        ("", "s", 0, True),
    ]


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_one_server_is_not_taken_for_a_group(connect, server, kind):
    url = f"redis+{kind}://127.0.0.1:{server.port}/0"
    assert f"is not a {kind}" in refusal(connect(url).counts)


def test_an_absent_server_is_unavailable(connect):
    q = connect(f"redis://:{SECRET}@127.0.0.1:{free_port()}")
    assert "cannot reach" in refusal(q.counts, StoreUnavailable)


def test_every_form_of_url_reaches_its_database(serve, connect, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r"
    port = serve("--requirepass", "p@ss/#", "--unixsocket", path).port
    password = "p%40ss%2F%23"
    connect(f"redis://:{password}@127.0.0.1:{port}/3").put("a")
    for url in (
        f"valkey://default:{password}@127.0.0.1:{port}/3",
        f"redis://127.0.0.1:{port}?db=3&password={password}",
        f"unix://:{password}@{path}?db=3",
    ):
        assert connect(url).status("a") is Status.QUEUED
    assert connect(f"redis://:{password}@127.0.0.1:{port}").status("a") is None
    assert "DB index" in refusal(connect(f"redis://:{password}@127.0.0.1:{port}/99").counts)


def test_tls_checks_the_certificate(serve, connect, tmp_path, stack):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = ("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate)
    serve("--tls-port", port, *files)
    place = f"127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}"

    assert "not trusted" in refusal(connect(f"rediss://{place}").counts)
    q = connect(f"rediss://{place}&ssl_ca_certs={certificate}")
    listener = q.store.listen()
    stack.callback(listener.close)
    assert [listener.wait(30), listener.wait(0.01), q.claim()] == [True, False, []]
    q.put("a", payload=b"x" * 200_000)
    assert listener.wait(30)
    assert connect(f"valkeys://{place}&ssl_cert_reqs=none").take("a").payload == b"x" * 200_000


def test_a_wrong_missing_or_needless_password_is_named_and_not_shown(connect, server, admin):
    with_password = server.url.replace("//", f"//:{SECRET}@")
    assert "remove them" in refusal(connect(with_password).counts)
    admin.config_set("requirepass", "another")
    for url in (with_password, server.url):
        assert "user name or password" in refusal(connect(url).counts)


def test_a_server_without_auth_does_not_echo_the_password(serve, connect):
    server = serve("--rename-command", "AUTH", "")
    assert "password" in refusal(connect(server.url.replace("//", f"//:{SECRET}@")).counts)


@pytest.fixture
def user(connect, server, admin):
    """A store whose user has the permissions that the error messages advise, changed by `rules`."""

    def user(*rules, options=""):
        admin.execute_command("ACL", "SETUSER", "app", "reset", "on", f">{SECRET}", *ACL.split(), *rules)
        return connect(server.url.replace("//", f"//app:{SECRET}@") + f"/1{options}")

    return user


def test_the_advised_permissions_are_enough(user, stack):
    q = user()
    q.complete(q.start("a"))
    listener = q.store.listen()
    stack.callback(listener.close)
    assert listener.wait(30)
    assert q.store.diagnose()
    q.store.drop()
    assert q.counts() == {}


@pytest.mark.parametrize("rule", ["-zadd", "-@scripting", "resetkeys"])
def test_too_few_permissions_are_refused_before_any_write(user, admin, rule):
    assert "allow it" in refusal(lambda: user(rule).put("a"))
    assert admin.info("keyspace") == {}


def test_a_user_who_may_not_wait_is_refused_before_any_write(user, admin):
    assert "WAIT" in refusal(lambda: user("-wait", options="?wait=1").put("a"))
    assert admin.info("keyspace") == {}


def test_a_user_without_channels_loses_only_the_hints(user):
    q = user("resetchannels")
    q.claim()
    q.complete(q.start("a"))
    assert "cannot listen" in refusal(lambda: q.store.listen().wait(30), StoreUnavailable)


def contents(admin):
    return {key: admin.dump(key) for key in admin.scan_iter()}


def test_a_newer_schema_is_left_alone_even_by_an_open_store(q, admin):
    q.put("a")
    assert admin.hincrby("{dibs}:meta", "version") == VERSION + 1
    before = contents(admin)
    for action in (lambda: q.put("b"), q.claim, q.counts, q.store.drop):
        assert "upgrade dibs" in refusal(action)
    assert contents(admin) == before


@pytest.mark.parametrize(
    "command",
    [
        "SET {dibs}:meta mine",
        "HSET {dibs}:meta version one",
        "HSET {dibs}:meta version 1",
        "RPUSH {dibs}:tasks mine",
    ],
)
def test_foreign_keys_are_left_alone(q, admin, command):
    admin.execute_command(*command.split())
    before = contents(admin)
    for action in (lambda: q.put("a"), q.counts, q.store.drop):
        assert "did not make" in refusal(action)
    assert contents(admin) == before
