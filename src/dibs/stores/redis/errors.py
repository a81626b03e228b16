"""Turning the errors of connections, the server and the scripts into dibs's own."""

from __future__ import annotations

from typing import TypeVar

import redis

from dibs.errors import ConfigError, DibsError, KeyConflict, StoreFull, StoreUnavailable, unknown_parent
from dibs.stores import migrations
from dibs.stores.redis.address import Address

E = TypeVar("E", bound=BaseException)

# Everything that a connection can raise.
FAULTS = (OSError, redis.RedisError)

_FOREIGN = (
    "holds keys in this namespace that dibs did not make, or has lost some that it did; "
    "they were left untouched: use another namespace or database"
)
_GRANT = "allow it what docs/reference/redis.md lists under Permissions"


class NeedsMigration(StoreUnavailable):
    """A script found the store at an older revision, and did nothing."""


class UnknownSubscription(StoreUnavailable):
    """An exchange named a subscription that the store does not have, and did nothing."""


def translate(error: E, address: Address) -> E | DibsError:
    """The error to raise for a connection's fault. Any other error is returned as it is."""
    where = address.shown
    if isinstance(error, redis.ResponseError):
        return _from_reply(str(error), address)
    if isinstance(error, redis.InvalidResponse):
        return ConfigError(f"url: {where} does not answer as Redis does; check the port")
    if isinstance(error, redis.TimeoutError | TimeoutError):
        return StoreUnavailable(f"{where} did not answer in time")
    return StoreUnavailable(f"cannot reach {where}: {error}") if isinstance(error, FAULTS) else error


def from_discovery(error: Exception, address: Address) -> Exception:
    """The error for a sentinel, or a node of a cluster, that was asked for the primary."""
    text, where = str(error), address.shown
    if isinstance(error, redis.ResponseError):
        if address.kind == "sentinel" and text.startswith("NOPERM"):
            return ConfigError(
                f"url: the sentinels of {where} do not let this user list their primaries; "
                "allow it +sentinel|masters on each of them"
            )
        if address.kind == "sentinel" and ("AUTH" in text or text.startswith("WRONGPASS")):
            return ConfigError(
                f"url: the sentinels of {where} refused the user name or password; "
                "theirs go in ?sentinel_username= and ?sentinel_password=, if they have any"
            )
        if text.startswith("ERR") and "AUTH" not in text and address.kind in text.lower():
            return ConfigError(f"url: {where} is not a {address.kind}; for one server, write redis://HOST")
    return translate(error, address)


def refusal(reply: list[bytes], address: Address) -> DibsError:
    """The error for a script that returned an array: a reason, and then its details."""
    reason, *about = (word.decode(errors="replace") for word in reply)
    if reason == "conflict":
        return KeyConflict(*about)
    if reason == "orphan":
        return unknown_parent(*about)
    if reason == "older":
        return NeedsMigration("the store is being upgraded; `dibs migrate` shows its progress")
    if reason == "unknown_subscription":
        return UnknownSubscription("the store no longer has the names that this worker asks for")
    if reason == "newer":
        migrations.check_oldest_client(int(about[0]))
    if reason == "old":
        problem = "is older than Redis 7, which dibs needs; upgrade the server"
    elif reason == "forbidden":
        problem = f"does not let this user run {about[0]} for the queue; {_GRANT}"
    else:
        problem = _FOREIGN
    return ConfigError(f"url: {address.shown} {problem}")


def _from_reply(text: str, address: Address) -> DibsError:
    where, code = address.shown, text.partition(" ")[0]
    # A server that does not know a command repeats its arguments, and those of AUTH are secret.
    text = text.partition(", with args")[0].partition(" script: ")[0]
    if code == "OOM":
        return StoreFull(
            f"{where} is out of memory, so it takes no new tasks; let the workers catch up, "
            "purge finished tasks, or raise maxmemory"
        )
    if code == "MISCONF":
        return StoreFull(f"{where} cannot write to its disk, which may be full; see the server's log")
    if code in ("ASK", "TRYAGAIN"):
        return StoreUnavailable(
            f"{where} is moving this namespace's slot to another node ({code}); "
            "if that has stalled, run redis-cli --cluster fix"
        )
    if code in ("WRONGPASS", "NOAUTH"):
        problem = "refused the user name or password; write redis://USER:PASSWORD@HOST"
    elif code == "ERR" and "AUTH" in text:
        problem = "takes no such user name or password; remove them from the URL"
    elif code == "NOPERM" or "ACL failure" in text or "user executing the script" in text:
        problem = f"does not let this user do that ({text}); {_GRANT}"
    elif code == "WRONGTYPE":
        problem = _FOREIGN
    elif code == "DAMAGED":
        problem = "has lost some of the queue's keys, perhaps by eviction; restore it from a backup"
    elif code == "MOVED" and address.kind != "cluster":
        problem = "is part of a cluster; write redis+cluster://HOST:PORT,HOST:PORT"
    elif code == "DENIED" or text.startswith(("ERR DB index", "ERR SELECT", "ERR unknown command")):
        problem = f"cannot be used: {text}"
    else:
        return StoreUnavailable(f"{where} cannot serve now: {text}")
    return ConfigError(f"url: {where} {problem}")
