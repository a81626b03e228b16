"""What about a PostgreSQL server keeps or endangers the promise."""

from __future__ import annotations

from contextlib import closing

from dibs.errors import StoreUnavailable
from dibs.records import Finding
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.listener import Listener
from dibs.stores.postgres.statements import VERSION

_MANY_DEAD_ROWS = 100_000


def diagnose(database: Database) -> list[Finding]:
    version, fsync, commit, autovacuum, live, dead, oldest = database.texts("health")
    return [
        Finding("ok", "schema", f'version {VERSION}, in "{database.sql().schema}" as {database.prefix}__*'),
        Finding("ok", "version", f"PostgreSQL {version}"),
        _persistence(fsync, commit),
        _dead_rows(autovacuum, int(live), int(dead), int(oldest)),
        _hints(database),
    ]


def _persistence(fsync: str, commit: str) -> Finding:
    if fsync == "off":
        return Finding(
            "danger", "persistence", "with fsync=off, a power cut can ruin the database; turn it on"
        )
    if commit == "off":
        return Finding(
            "danger",
            "persistence",
            "with synchronous_commit=off, a crash can undo claims and tasks; turn it on",
        )
    return Finding("ok", "persistence", f"fsync=on, synchronous_commit={commit}")


def _dead_rows(autovacuum: str, live: int, dead: int, oldest: int) -> Finding:
    figures = f"{dead:,} beside {live:,} tasks"
    if autovacuum == "off":
        return Finding("warning", "dead rows", f"{figures}; autovacuum is off, so claims will slow down")
    if dead > max(live, _MANY_DEAD_ROWS):
        cause = f"vacuum is behind, and the oldest open transaction is {oldest:,} s old"
        return Finding("warning", "dead rows", f"{figures}, which slows claims; {cause}")
    return Finding("ok", "dead rows", figures)


def _hints(database: Database) -> Finding:
    with closing(Listener(database)) as listener:
        try:
            listener.wait(0)
        except StoreUnavailable as error:
            return Finding("warning", "hints", str(error))
    return Finding("ok", "hints", "LISTEN works")
