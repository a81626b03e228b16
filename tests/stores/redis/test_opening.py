"""URLs, passwords, and what the namespace already holds."""

import subprocess
import traceback

import pytest

from dibs.core.records import Status
from dibs.errors import ConfigError, StoreUnavailable
from dibs.stores.migrations import REVISION
from dibs.stores.redis.address import OVERRIDDEN, parse
from tests.stores.redis.manual import MANUAL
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
        ("redis://127.0.0.1?password={}&ssl_cert_reqs=none", "does not use TLS"),
        ("rediss://:{}@127.0.0.1?ssl_cert_reqs=maybe", "required or none"),
        ("rediss://:{}@127.0.0.1?ssl_ca_certs=no-such-file", "cannot load"),
        ("unix://:{}@relative.sock", "names no socket"),
        ("redis://:{}@127.0.0.1?wait=all", "wait that is not a number"),
        ("redis://:{}@127.0.0.1?wait=-1", "wait that is not a number"),
        ("redis://:{}@one,two", "several hosts"),
        ("redis://:{}@one/0;redis://two/0", "several hosts"),
        ("redis://:{}@127.0.0.1?socket_timeot=5", "unknown option 'socket_timeot'"),
        ("redis://:{}@127.0.0.1?parser_class", "unknown option 'parser_class'"),
        ("redis://:{}@127.0.0.1?socket_timeout=soon", "bad value for socket_timeout"),
        ("redis://:{}@127.0.0.1?socket_connect_timeout=0", "out of range"),
        ("redis://:{}@127.0.0.1?client_name=my+app", "without spaces"),
        ("redis://:{}@127.0.0.1/1/2", "not a number"),
        ("rediss://:{}@127.0.0.1?ssl=false", "turns ssl off"),
        ("rediss://:{}@127.0.0.1?ssl_check_hostname=maybe", "true or false"),
        ("rediss://127.0.0.1?ssl_password={}&ssl_min_version=5", "cannot load"),
        ("rediss+socket://:{}@/no/such.sock", "takes no TLS"),
        ("sentinel://:{}@127.0.0.1:1/0;sentinel://127.0.0.1:2/0", "master_name=NAME"),
        ("sentinel://:{}@127.0.0.1:1;sentinel://:other@127.0.0.1:2?master_name=m", "several passwords"),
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
    assert found.nodes == (("::1", 1), ("b", 26379), ("c", 3))
    assert (found.master_name, found.wait, bool(found.tls)) == ("my main", 2, True)
    assert found.options == {"username": "u", "password": "p,", "db": 2}
    assert found.sentinel_options == {"username": None, "password": "s"}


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
        f"redis+socket://:{password}@{path}?virtual_host=3&socket_keepalive=true",
        f"redis://:{password}@127.0.0.1:{port}/3\n",
        f"redis://:{password}@127.0.0.1:{port}/5?db=3&socket_connect_timeout=20&socket_read_size=16",
        f"redis://:{password}@127.0.0.1:{port}/3?socket_keepalive=true&ssl=false",
    ):
        assert connect(url).status("a") is Status.QUEUED
    assert connect(f"redis://:{password}@127.0.0.1:{port}").status("a") is None
    assert "DB index" in refusal(connect(f"redis://:{password}@127.0.0.1:{port}/99").counts)


def test_a_password_in_the_query_is_decoded_once(serve, connect):
    assert connect(serve("--requirepass", "a%41").url + "?password=a%2541").counts() == {}


def test_a_connection_takes_the_client_name(connect, server, admin):
    connect(f"{server.url}?client_name=billing").put("a")
    assert "billing" in [client["name"] for client in admin.client_list()]


def test_options_that_would_break_a_guarantee_are_overridden_and_reported(connect, server, admin):
    options = "decode_responses=True&health_check_interval=1&max_connections=1&protocol=3&socket_timeout=1e-9"
    q = connect(f"{server.url}?{options}")
    assert q.start("a", payload=b"\xff").payload == b"\xff"
    assert "cmdstat_ping" not in admin.info("commandstats")
    names = "decode_responses, health_check_interval, max_connections, protocol, socket_timeout"
    assert f"overrides {names}" in q.store.diagnose()[-1].message


def test_the_manual_lists_every_overridden_option():
    table = MANUAL.read_text().partition("what dibs does instead")[2].partition("\n\n")[0]
    assert {
        name for row in table.splitlines()[2:] for name in row.split("|")[1].split("`")[1::2]
    } == OVERRIDDEN


def self_signed(folder, name):
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    request = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return key, certificate


@pytest.fixture
def tls_server(serve, tmp_path):
    """The part of its URL after the scheme, and its certificate."""
    (key, certificate), port = self_signed(tmp_path, "own"), free_port()
    files = ("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", certificate)
    serve("--tls-port", port, *files)
    return f"127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}", certificate


def test_every_spelling_of_a_tls_option_keeps_its_meaning(tls_server, connect):
    place, _ = tls_server
    for spelling in ("none", "None", "CERT_NONE", "ssl.CERT_NONE"):
        assert connect(f"rediss://{place}&ssl_cert_reqs={spelling}").counts() == {}
    for spelling in ("required", "CERT_REQUIRED", "CERT_OPTIONAL"):
        assert "not trusted" in refusal(connect(f"rediss://{place}&ssl_cert_reqs={spelling}").counts)
    assert connect(f"redis://{place}&ssl=True&ssl_cert_reqs=none&ssl_min_version=772").counts() == {}


def test_a_named_authority_replaces_the_systems(tls_server, connect, tmp_path, monkeypatch):
    place, certificate = tls_server
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert connect(f"rediss://{place}").counts() == {}
    _, other = self_signed(tmp_path, "other")
    assert "not trusted" in refusal(connect(f"rediss://{place}&ssl_ca_certs={other}").counts)


def test_tls_checks_the_name_unless_told_not_to(tls_server, connect):
    url = f"rediss://{tls_server[0]}".replace("127.0.0.1", "localhost") + f"&ssl_ca_certs={tls_server[1]}"
    assert "not trusted" in refusal(connect(url).counts)
    assert connect(f"{url}&ssl_check_hostname=False").counts() == {}


def test_tls_checks_the_certificate(tls_server, connect, stack):
    place, certificate = tls_server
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


def contents(admin):
    return {key: admin.dump(key) for key in admin.scan_iter()}


def test_a_newer_schema_is_left_alone_even_by_an_open_store(q, admin):
    q.put("a")
    assert admin.hincrby("{dibs}:meta", "version") == REVISION + 1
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
