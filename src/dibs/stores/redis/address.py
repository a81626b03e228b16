"""What a Redis URL says. Messages quote only the redacted URL, since a typo can put a password anywhere."""

from __future__ import annotations

import re
import socket
import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import Struct
from redis.connection import URL_QUERY_ARGUMENT_PARSERS, parse_url

from dibs.errors import ConfigError
from dibs.stores.urls import redact

# Accepted so that a URL can be shared with other programs. They would change how dibs times, resends,
# pools or decodes its calls, so they are never passed to redis-py.
OVERRIDDEN = {
    *("socket_timeout", "timeout", "retry_on_timeout", "retry_on_error", "health_check_interval"),
    *("max_connections", "protocol", "decode_responses", "encoding", "encoding_errors", "legacy_responses"),
}
_PASSED_ON = {"username", "password", "client_name", "socket_keepalive", "socket_read_size"}
_GENERAL = {"db", "virtual_host", "wait", "ssl", "socket_connect_timeout", *_PASSED_ON, *OVERRIDDEN}
_SENTINEL = {"master_name", "sentinel_username", "sentinel_password"}
_TLS = {
    *("ssl_ca_certs", "ssl_ca_path", "ssl_ca_data", "ssl_certfile", "ssl_keyfile", "ssl_password"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_min_version", "ssl_ciphers"),
}
_ESCAPES = "in a password, write / ? # [ ] as %2F %3F %23 %5B %5D"
# Credentials, hosts, path and query. The standard parser cannot take a list of hosts.
_PARTS = re.compile(r"([^/?]*@)?([^/?]*)([^?]*)\??(.*)")

Node = tuple[str, int]


class Address(Struct, frozen=True):
    shown: str  # the URL without its passwords
    kind: str  # "sentinel", "cluster", "unix", or "" for one server over TCP
    nodes: tuple[Node, ...]  # for a Unix socket, its path and 0
    options: dict[str, Any]  # for a redis-py connection to a server that holds data
    sentinel_options: dict[str, Any]  # for one to a sentinel
    master_name: str
    tls: ssl.SSLContext | None
    connect_timeout: float
    wait: int  # how many replicas must acknowledge each write
    overridden: list[str]

    def __repr__(self) -> str:
        return f"Address({self.shown!r})"


class _BadUrl(Exception):
    """Its message completes a sentence that begins with the URL."""


def parse(url: str) -> Address:
    try:
        # A URL that was read from a file often ends in a line break.
        return _parse(re.sub(r"[\t\r\n]", "", url))
    except _BadUrl as problem:
        raise ConfigError(f"url: {redact(url)!r} {problem}") from None


def _parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    kind = scheme.rpartition("+")[2].replace("socket", "unix")
    kind = kind if kind in ("sentinel", "cluster", "unix") else ""
    if "#" in url:
        raise _BadUrl(f"has a #; {_ESCAPES}")
    credentials, hosts, path, query = _split(rest, scheme)
    if kind in ("", "unix") and ("," in hosts or f";{scheme}://" in hosts + path):
        raise _BadUrl("names several hosts; write redis+sentinel://HOSTS/NAME or redis+cluster://HOSTS")
    servers = [_server(credentials, host, kind) for host in hosts.split(",")]
    nodes = tuple((server.pop("host"), server.pop("port")) for server in servers)

    given = dict(parse_qsl(query, keep_blank_values=True))
    secure = scheme.startswith(("rediss", "valkeys"))
    if secure and not _flag(given, "ssl", True):
        raise _BadUrl("has a scheme for TLS, but turns ssl off; remove one of them")
    secure = _flag(given, "ssl", secure)
    values = {name: _value(name, text, kind, secure, redact(url)) for name, text in given.items()}

    master_name = given.get("master_name", "")
    if kind == "unix":
        nodes, path = ((unquote(path), 0),), ""
        if secure or not hasattr(socket, "AF_UNIX"):
            raise _BadUrl("names a Unix socket, which takes no TLS and needs Unix; write redis[s]://HOST")
        if hosts.partition(":")[0] or not nodes[0][0] or "\0" in nodes[0][0]:
            raise _BadUrl("names no socket; write unix:///path/to/redis.sock")
    elif kind == "sentinel" and not master_name:
        if scheme != "sentinel":
            master_name, _, path = path.strip("/").partition("/")
            master_name = unquote(master_name)
        if not master_name:
            raise _BadUrl("names no primary; write redis+sentinel://HOSTS/NAME, or add ?master_name=NAME")
    db = _count(given.get("db", given.get("virtual_host", path.strip("/") or "0")), "database", "/0 or ?db=0")
    if db and kind == "cluster":
        raise _BadUrl("has a database, but a cluster has only 0; use a namespace instead")
    return Address(
        shown=redact(url),
        kind=kind,
        nodes=nodes,
        options={name: values[name] for name in _PASSED_ON & values.keys()} | servers[0] | {"db": db},
        sentinel_options={name: given.get(f"sentinel_{name}") for name in ("username", "password")},
        master_name=master_name,
        tls=_tls_context(given) if secure else None,
        connect_timeout=values.get("socket_connect_timeout", float("inf")),
        wait=_count(given.get("wait", "0"), "wait", "?wait=1 to wait for one replica"),
        overridden=sorted(OVERRIDDEN & given.keys()),
    )


def _split(rest: str, scheme: str) -> tuple[str, str, str, str]:
    """The credentials, hosts, path and query. Celery gives each sentinel a whole URL; those are merged."""
    urls = rest.split(";sentinel://") if scheme == "sentinel" else [rest]
    credentials, hosts, paths, queries = zip(*(_PARTS.findall(one)[0] for one in urls), strict=True)
    if len(set(credentials) - {""}) > 1 or len(set(paths) - {"", "/"}) > 1:
        raise _BadUrl("has several passwords or databases; give every sentinel's URL the same")
    return max(credentials), ",".join(hosts), max(paths), "&".join(queries)


def _server(credentials: str, host: str, kind: str) -> dict[str, Any]:
    """The host and port, and any user name and password."""
    defaults = {"host": "localhost", "port": 26379 if kind == "sentinel" else 6379}
    try:
        server: dict[str, Any] = defaults | parse_url(f"redis://{credentials}{host}")  # type: ignore[no-untyped-call]
        server["host"].encode("idna")
        if host or kind in ("", "unix"):
            return server
    except ValueError:
        pass
    raise _BadUrl(f"has a bad host or port; {_ESCAPES}")


def _value(name: str, text: str, kind: str, secure: bool, shown: str) -> Any:
    """An option's value, converted as redis-py does."""
    if name in _TLS and not secure:
        raise _BadUrl(f"has {name}, but does not use TLS; write rediss://, or remove the option")
    known = _GENERAL | _TLS | (_SENTINEL if kind == "sentinel" else set())
    if name not in known:
        if name not in shown:
            raise _BadUrl(f"has an unknown option; {_ESCAPES}")
        raise _BadUrl(f"has the unknown option {name!r}; it takes {', '.join(sorted(known))}")
    if name == "client_name" and not re.fullmatch(r"[!-~]*", text):
        raise _BadUrl("has a client_name that Redis refuses; write it in ASCII, without spaces")
    convert: Any = int if name == "socket_read_size" else URL_QUERY_ARGUMENT_PARSERS.get(name, str)
    try:
        value = convert(text)
    except ValueError:
        raise _BadUrl(f"has a bad value for {name}; see the options in docs/reference/redis.md") from None
    if name in ("socket_connect_timeout", "socket_read_size") and not 0 < value < 2**30:
        raise _BadUrl(f"has a {name} that is out of range; write a number above 0")
    return value


def _count(text: str, what: str, example: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise _BadUrl(f"has a {what} that is not a number; write {example}")
    return int(text)


def _flag(given: dict[str, str], name: str, default: bool) -> bool:
    text = given.get(name, str(default)).lower()
    if text not in ("true", "yes", "1", "false", "no", "0"):
        raise _BadUrl(f"has a bad value for {name}; write true or false")
    return text in ("true", "yes", "1")


def _tls_context(given: dict[str, str]) -> ssl.SSLContext:
    """The TLS settings. Authorities that the URL names replace the system's, whereas redis-py adds them."""
    checks = given.get("ssl_cert_reqs", "required").lower().removeprefix("ssl.").removeprefix("cert_")
    if checks not in ("required", "optional", "none"):
        raise _BadUrl("has a bad value for ssl_cert_reqs; write required or none")
    try:
        context = ssl.create_default_context(
            cafile=given.get("ssl_ca_certs"), capath=given.get("ssl_ca_path"), cadata=given.get("ssl_ca_data")
        )
        if "ssl_certfile" in given:
            # Given no password at all, OpenSSL would ask for one on the terminal.
            password = given.get("ssl_password", "")
            context.load_cert_chain(given["ssl_certfile"], given.get("ssl_keyfile"), password)
        if "ssl_min_version" in given:
            context.minimum_version = ssl.TLSVersion(int(given["ssl_min_version"]))
        if "ssl_ciphers" in given:
            context.set_ciphers(given["ssl_ciphers"])
    except (OSError, ValueError, TypeError) as error:
        raise _BadUrl(f"cannot load one of {', '.join(sorted(_TLS & given.keys()))}: {error}") from None
    context.check_hostname = _flag(given, "ssl_check_hostname", True) and checks != "none"
    if checks == "none":
        context.verify_mode = ssl.CERT_NONE
    return context
