"""What a Redis URL says. Messages quote no single part, since a stray character can put a password there."""

from __future__ import annotations

import ssl
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct

from dibs.errors import ConfigError
from dibs.stores.urls import redact

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")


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


def parse(url: str) -> Address:
    scheme, shown = url.partition("://")[0], redact(url)
    if "+" in scheme:
        raise ConfigError(f"url: {scheme}:// is not supported yet; name one server, as in redis://HOST")

    def bad(problem: str) -> ConfigError:
        return ConfigError(f"url: {shown!r} {problem}")

    try:
        parts = urlsplit(url)
        port = parts.port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise bad("has a bad host or port; in a password, write / ? # [ ] as %2F %3F %23 %5B %5D") from None
    if "#" in url:
        raise bad("has a #; in a password, write it as %23")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    secure = scheme in ("rediss", "valkeys")
    known = ("db", "username", "password", *(_TLS_OPTIONS if secure else ()))
    if not options.keys() <= set(known):
        raise bad(f"has an unknown option; {scheme}:// takes {', '.join(known)}")
    if scheme == "unix":
        host, port, db = unquote(parts.path), None, options.get("db", "0")
        if parts.hostname or not host or "\0" in host:
            raise bad("names no socket; write unix:///path/to/redis.sock")
    else:
        host, port = parts.hostname or "localhost", 6379 if port is None else port
        db = options.get("db", parts.path.strip("/") or "0")
    if not (db.isascii() and db.isdigit() and len(db) < 10):
        raise bad("has a database that is not a number; write redis://HOST/0")
    username = unquote(parts.username or "") or options.get("username", "")
    password = unquote(parts.password or "") or options.get("password", "")
    return Address(shown, host, port, int(db), username, password, _tls(options) if secure else None)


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
