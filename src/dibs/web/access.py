"""The rules on who gets in. A worker's `--metrics` follows them too, so they need no extra."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
import time
from collections.abc import Iterable

from dibs import ConfigError
from dibs.errors import shown

SESSION = 12 * 3_600
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]{1,5})?")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def host_name(header: str) -> str:
    """Without its port; empty if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]) if found else ""


def bearer(header: str) -> str | None:
    """The token that an Authorization header offers; None if it has another scheme."""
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
        """A site that points its own name at this machine is stopped here, or else by the token."""
        name = host_name(header)
        return is_loopback(name) or name in self._hosts or not (self._hosts or self.local_only)

    def is_token(self, offered: str) -> bool:
        # Digests have one length, so the time taken does not tell the token's either.
        return self._key is not None and hmac.compare_digest(_digest(offered), self._key)

    def new_session(self) -> str:
        """A cookie's value. Any server with the same token accepts it, and it does not hold the token."""
        return self._signed(str(int(time.time()) + SESSION))

    def is_session(self, cookie: str) -> bool:
        if self._key is None or not (found := re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", cookie)):
            return False
        return hmac.compare_digest(cookie, self._signed(found[1])) and time.time() < int(found[1])

    def _signed(self, ends: str) -> str:
        return f"{ends}.{hmac.new(self._key or b'', f'session until {ends}'.encode(), 'sha256').hexdigest()}"


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode(errors="backslashreplace")).digest()
