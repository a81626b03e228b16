"""The checks of `dibs doctor`: which of a Redis server's settings could lose tasks."""

from __future__ import annotations

from dibs.core.records import Finding
from dibs.stores.redis.server import Server

_NEARLY_FULL = 0.8


def diagnose(server: Server, timeout: float, wait: int) -> list[Finding]:
    lines = (server.ask(timeout, "INFO") or b"").decode(errors="replace").splitlines()
    info = {name: value for name, _, value in (line.partition(":") for line in lines)}
    # Hosted servers and narrow ACLs refuse CONFIG. Asking first keeps a refusal out of the ACL log.
    allowed = server.ask(timeout, "EVAL", "return redis.acl_check_cmd('CONFIG', 'GET', 'appendfsync')", 0)
    setting = allowed and server.ask(timeout, "CONFIG", "GET", "appendfsync")
    fsync = setting[1].decode() if setting else None
    findings = [
        _version(info),
        _eviction(info),
        _persistence(info, fsync, wait),
        _memory(info),
        _replication(info, wait),
    ]
    if overridden := ", ".join(server.address.overridden):
        findings.append(Finding("ok", "url", f"dibs overrides {overridden}, to keep its guarantees"))
    return findings


def schema(version: int, damaged: list[str]) -> Finding:
    if not damaged:
        return Finding("ok", "schema", f"version {version}")
    return Finding(
        "danger",
        "schema",
        f"tasks were lost or unreadable, and passed over ({len(damaged)}, such as {min(damaged)!r}); "
        "something else changed the queue's keys, or they were evicted: restore them from a backup",
    )


def _unread(topic: str, need: str) -> Finding:
    return Finding("warning", topic, f"cannot be read, because the server does not give it in INFO; {need}")


def _version(info: dict[str, str]) -> Finding:
    if "valkey_version" in info:
        return Finding("ok", "version", f"Valkey {info['valkey_version']}")
    return Finding("ok", "version", f"Redis {info.get('redis_version', '7 or later')}")


def _eviction(info: dict[str, str]) -> Finding:
    policy = info.get("maxmemory_policy")
    if policy is None:
        return _unread("eviction", "maxmemory-policy must be noeviction")
    if policy == "noeviction":
        return Finding("ok", "eviction", policy)
    if policy.startswith("volatile"):
        return Finding("ok", "eviction", f"{policy} evicts only keys that expire, and dibs has none")
    return Finding(
        "danger", "eviction", f"{policy} deletes tasks when memory is full; set maxmemory-policy noeviction"
    )


def _persistence(info: dict[str, str], fsync: str | None, wait: int) -> Finding:
    if "aof_enabled" not in info:
        return _unread("persistence", "appendonly should be yes")
    if "err" in (info.get("aof_last_write_status"), info.get("rdb_last_bgsave_status")):
        return Finding("danger", "persistence", "the last write to disk failed; see the server's log")
    if info["aof_enabled"] == "0":
        # A server that hides its settings is probably hosted, and may have no appendonly to set.
        if fsync is None and 0 < wait <= int(info.get("connected_slaves", 0)):
            risk = "appendonly is off, so the latest writes outlive a crash only on the replicas"
            return Finding("warning", "persistence", f"{risk}; keep automatic failover on")
        advice = "set appendonly yes"
        if fsync is None:
            advice += ", or on a hosted service without it, add a replica and put wait=1 in the URL"
        risk = "a crash of the server loses every change since its last snapshot, if it has one"
        return Finding("danger", "persistence", f"{risk}; {advice}")
    if fsync == "always":
        return Finding("ok", "persistence", "every write is synced to disk")
    if fsync is None:
        return Finding("warning", "persistence", "appendonly is on, but appendfsync cannot be read")
    return Finding(
        "warning",
        "persistence",
        f"with appendfsync {fsync}, a power cut can undo the latest writes; set appendfsync always",
    )


def _memory(info: dict[str, str]) -> Finding:
    if "used_memory" not in info:
        return _unread("memory", "watch it by other means")
    used, limit = int(info["used_memory"]), int(info.get("maxmemory", 0))
    if not limit:
        return Finding("ok", "memory", f"{used / 1e6:.0f} MB, with no maxmemory")
    figures = f"{used / 1e6:.0f} of {limit / 1e6:.0f} MB"
    if used < _NEARLY_FULL * limit:
        return Finding("ok", "memory", figures)
    advice = "at the limit new tasks are refused; purge finished tasks or raise maxmemory"
    return Finding("danger" if used >= limit else "warning", "memory", f"{figures}: {advice}")


def _replication(info: dict[str, str], wait: int) -> Finding:
    if "role" not in info:
        return _unread("replication", "the URL must name the primary")
    if info["role"] != "master":
        return Finding("danger", "replication", "this is a replica, which takes no writes; name the primary")
    replicas = int(info.get("connected_slaves", 0))
    if replicas < wait:
        problem = f"wait={wait} fails every write, with {replicas} replicas; bring them back, or lower wait"
        return Finding("danger", "replication", problem)
    if replicas > wait:
        problem = "a failover can promote a replica that lacks the latest tasks and claims"
        return Finding("warning", "replication", f"{problem}; put wait={replicas} in the URL")
    return Finding("ok", "replication", "every replica acknowledges each write" if wait else "no replicas")
