"""What a Redis URL says. Messages quote no single part, since a stray character can put a password there."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from dibs.errors import ConfigError
from dibs.stores.urls import redact

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_BAD_PLACE = "has a bad host or port; in a password, write / ? # [ ] as %2F %3F %23 %5B %5D"

Place = tuple[str, int]


class Address(Struct, frozen=True):
    shown: str  # the URL without its password
    host: str  # or the path of a Unix socket
    port: int | None  # None: a Unix socket
    db: int = 0
    username: str = ""
    password: str = ""
    tls: ssl.SSLContext | None = None

    def __repr__(self) -> str:
        return f"Address({self.shown!r})"


class Deployment(Struct, frozen=True):
    kind: str  # "sentinel", "cluster", or "" for one server
    server: Address  # with a kind, its host and port are yet to be found
    guide: Address  # how to sign in to a seed
    seeds: tuple[Place, ...] = ()
    service: str = ""  # the sentinels' name for the primary
    wait: int = 0  # replicas that must acknowledge each write


def parse(url: str) -> Deployment:
    scheme, shown = url.partition("://")[0], redact(url)
    protocol, _, kind = scheme.partition("+")

    def bad(problem: str) -> ConfigError:
        return ConfigError(f"url: {shown!r} {problem}")

    try:
        parts = urlsplit(url if not kind else _without_hosts(url))
        hosts = (_authority(url) if kind else parts.netloc).rpartition("@")[2]
        default_port = 26379 if kind == "sentinel" else 6379
        seeds = tuple(_place(one, default_port) for one in (hosts.split(",") if kind else [hosts]))
    except ValueError:
        raise bad(_BAD_PLACE) from None
    if kind and "" in hosts.split(","):
        raise bad(_BAD_PLACE)
    if "#" in url:
        raise bad("has a #; in a password, write it as %23")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    secure = protocol in ("rediss", "valkeys")
    known = ("db", "username", "password", "wait", *(_TLS_OPTIONS if secure else ()))
    known += _SENTINEL_OPTIONS if kind == "sentinel" else ()
    if not options.keys() <= set(known):
        raise bad(f"has an unknown option; {scheme}:// takes {', '.join(known)}")
    if "," in hosts and not kind:
        raise bad("names several hosts; write redis+sentinel://HOSTS/NAME or redis+cluster://HOSTS")

    host, port = seeds[0]
    path, service = parts.path.strip("/"), ""
    if scheme == "unix":
        host, path = unquote(parts.path), ""
        if parts.hostname or not host or "\0" in host:
            raise bad("names no socket; write unix:///path/to/redis.sock")
    elif kind == "sentinel":
        service, _, path = path.partition("/")
        if not service:
            raise bad(f"names no primary; write {scheme}://HOST:26379,HOST:26379/NAME")
    db = _number(options.get("db", path or "0"), bad, "a database", "redis://HOST/0")
    if db and kind == "cluster":
        raise bad("has a database, but a cluster has only 0; use a namespace instead")
    wait = _number(options.get("wait", "0"), bad, "a wait", "?wait=1 to wait for one replica")

    username = unquote(parts.username or "") or options.get("username", "")
    password = unquote(parts.password or "") or options.get("password", "")
    tls = _tls(options) if secure else None
    guide = server = Address(shown, host, None if scheme == "unix" else port, db, username, password, tls)
    if kind == "sentinel":
        username, password = (options.get(name, "") for name in _SENTINEL_OPTIONS)
        guide = replace(server, db=0, username=username, password=password)
    return Deployment(kind, server, guide, seeds, unquote(service), wait)


def _authority(url: str) -> str:
    return re.split(r"[/?#]", url.partition("://")[2], maxsplit=1)[0]


def _without_hosts(url: str) -> str:
    """`urlsplit` refuses a list of hosts if one of them is in brackets."""
    authority = _authority(url)
    return url.replace(f"://{authority}", f"://{authority.rpartition('@')[0]}@", 1)


def _place(text: str, default_port: int) -> Place:
    parts = urlsplit(f"//{text}")
    host = parts.hostname or "localhost"
    host.encode("idna")
    return host, default_port if parts.port is None else parts.port


def _number(text: str, bad: Callable[[str], ConfigError], what: str, example: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise bad(f"has {what} that is not a number; write {example}")
    return int(text)


def _tls(options: dict[str, str]) -> ssl.SSLContext:
    verify = _choice(options, "ssl_cert_reqs", "required", "none")
    check_hostname = _choice(options, "ssl_check_hostname", "true", "false")
    try:
        context = ssl.create_default_context(cafile=options.get("ssl_ca_certs"))
        if "ssl_certfile" in options:
            # Without a password of any kind, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), password="")
    except (OSError, ValueError) as error:
        raise ConfigError(f"url: cannot load ssl_ca_certs, ssl_certfile or ssl_keyfile: {error}") from None
    context.check_hostname = verify and check_hostname
    if not verify:
        context.verify_mode = ssl.CERT_NONE
    return context


def _choice(options: dict[str, str], name: str, yes: str, no: str) -> bool:
    value = options.get(name, yes).lower()
    if value not in (yes, no):
        raise ConfigError(f"url: {name} must be {yes} or {no}")
    return value == yes
