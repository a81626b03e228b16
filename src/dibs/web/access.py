"""Tokens, sessions and allowed hosts. A worker's `--metrics` uses them too, so they need no extra."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
import secrets
import time
from collections.abc import Iterable

from dibs import ConfigError
from dibs.errors import shown

SESSION_SECONDS = 12 * 3_600
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def host_name(header: str) -> str:
    """Return the name in a Host header without its port, or an empty string if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]) if found else ""


def bearer(header: str) -> str | None:
    """Return the token in an Authorization header, or None if it has another scheme."""
    scheme, _, offered = header.partition(" ")
    return offered if scheme.lower() == "bearer" else None


class Access:
    def __init__(self, token: str | None, hosts: Iterable[str], trust_all: bool, read_only: bool) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch("[!-~]+", token.strip())):
            raise ConfigError(
                "token: a header can carry only printable ASCII without spaces, and it must not be empty; "
                "make one with: openssl rand -hex 32"
            )
        self._hosts = set()
        for host in [hosts] if isinstance(hosts, str) or not isinstance(hosts, Iterable) else hosts:
            if not (isinstance(host, str) and host_name(host)):
                raise ConfigError(f"hosts: {shown(host)} is not a host name, such as queue.example.com")
            self._hosts.add(host_name(host))
        # A token read from a file often ends in a newline, which no client would send.
        self._key = None if token is None else _digest(token)
        self.needs_token = token is not None
        self.local_only = token is None and not trust_all
        self.read_only = read_only

    def allows_host(self, header: str) -> bool:
        """Check the Host header against DNS rebinding. With a token and no list, the token does that job."""
        name = host_name(header)
        return is_loopback(name) or name in self._hosts or not (self._hosts or self.local_only)

    def is_token(self, offered: str) -> bool:
        # Digests are compared, so that the time taken does not reveal the token's length.
        return self._key is not None and hmac.compare_digest(_digest(offered), self._key)

    def new_session(self) -> str:
        """Return a session cookie, which any server with the same token accepts. It omits the token."""
        return self._signed(f"{int(time.time()) + SESSION_SECONDS}.{secrets.token_hex(8)}")

    def is_session(self, cookie: str) -> bool:
        if self._key is None or not (
            found := re.fullmatch(r"(([0-9]{1,12})\.[0-9a-f]{16})\.[0-9a-f]{64}", cookie)
        ):
            return False
        return hmac.compare_digest(cookie, self._signed(found[1])) and time.time() < int(found[2])

    def _signed(self, session: str) -> str:
        """Sign a session, which is its end and a random id. The id lets one session be ended alone."""
        return f"{session}.{hmac.new(self._key or b'', f'session {session}'.encode(), 'sha256').hexdigest()}"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode(errors="backslashreplace")).digest()
