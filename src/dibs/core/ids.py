"""Ids, tokens and digests. Clients make them, so that a resent call names the same things."""

from __future__ import annotations

import os
import time
from hashlib import sha256

import msgspec

from dibs.core import codec


def new_id() -> str:
    # The time comes first, so that new ids are next to each other in an index.
    return ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10)).hex()


def new_ids(count: int) -> list[str]:
    """Return ids like `new_id`'s, reading the clock and the random source only once."""
    now = f"{time.time_ns() // 1_000_000:012x}"
    return [now + rest for rest in os.urandom(10 * count).hex(" ", 10).split()]


def derive(*parts: str) -> str:
    """Return 32 hex digits that identify these strings, none of which may hold a NUL."""
    return sha256("\0".join(parts).encode()).hexdigest()[:32]


def keyed_id(name: str, key: str) -> str:
    return derive("key", name, key)


def new_origin() -> int:
    """Return a number by which a store tells a resent enqueue from a new one that has the same derived id."""
    return int.from_bytes(os.urandom(6)) + 1


def new_tokens(count: int) -> list[str]:
    # A resent claim must find the tasks it already took, so tokens are made here and not in the store.
    return os.urandom(16 * count).hex(" ", 16).split()


def digest(payload: bytes) -> str:
    """Return a hash that is the same for payloads that differ only in the order of their keys."""
    return sha256(msgspec.json.encode(codec.decode(payload), order="sorted")).hexdigest()[:32]
