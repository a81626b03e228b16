"""What about a PostgreSQL server keeps or endangers the promise."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing

from dibs.core.records import Finding
from dibs.errors import StoreUnavailable
from dibs.stores import migrations
from dibs.stores.postgres.database import Database
from dibs.stores.postgres.listener import Listener

_MANY_DEAD_ROWS = 100_000
_MANY_TRANSACTIONS = 10_000
# For each kind of thing that can hold vacuum back, what it is called and what to do about it.
_BLOCKERS = {
    "session": ("the transaction in process", "end it, if need be with pg_terminate_backend"),
    "standby": ("the standby served by process", "end its long query, or turn hot_standby_feedback off"),
    "slot": ("the replication slot", "end the long query on its standby, or drop the slot if it is unused"),
    "prepared": ("the prepared transaction", "end it with COMMIT PREPARED or ROLLBACK PREPARED"),
}


def diagnose(database: Database) -> list[Finding]:
    version, fsync, commit, autovacuum, live, dead, notify_usage = database.texts("health")
    place = f'in "{database.sql().schema}" as {database.prefix}__*'
    return [
        Finding("ok", "schema", f"version {migrations.REVISION}, {place}"),
        Finding("ok", "version", f"PostgreSQL {version}"),
        _persistence(fsync, commit),
        _dead_rows(autovacuum, int(live), int(dead)),
        _vacuum(database),
        _notifications(database, float(notify_usage)),
        *_hidden_work(database),
        *_grants(database),
        *(
            Finding("ok", "url", f"{name} is for another driver, and unused")
            for name in database.address.ignored
        ),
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


def _dead_rows(autovacuum: str, live: int, dead: int) -> Finding:
    figures = f"{dead:,} beside {live:,} tasks"
    if autovacuum == "off":
        return Finding("warning", "dead rows", f"{figures}; autovacuum is off, so claims will slow down")
    if dead > max(live, _MANY_DEAD_ROWS):
        return Finding("warning", "dead rows", f"{figures}; vacuum is behind, so the tables keep growing")
    return Finding("ok", "dead rows", figures)


def _vacuum(database: Database) -> Finding:
    behind, kind, name = database.texts("vacuum_blocker")
    if int(behind) < _MANY_TRANSACTIONS:
        return Finding("ok", "vacuum", "nothing holds it back")
    what, remedy = _BLOCKERS[kind]
    return Finding(
        "warning",
        "vacuum",
        f"{what} {name} keeps the dead rows of the last {int(behind):,} transactions, so the tables keep "
        f"growing; {remedy}",
    )


def _hidden_work(database: Database) -> Iterator[Finding]:
    if database.texts("has_hidden_work") == ["t"]:
        yield Finding(
            "danger",
            "hidden work",
            "some rows lie before the point at which workers start to look, as they can after an edit with "
            f'SQL; run INSERT INTO "{database.sql().schema}".{database.prefix}__generations DEFAULT VALUES',
        )


def _grants(database: Database) -> Iterator[Finding]:
    tables, functions = database.texts("grantees")
    granted = [
        f"the {what} to {roles}" for what, roles in (("tables", tables), ("functions", functions)) if roles
    ]
    if granted:
        yield Finding(
            "warning",
            "grants",
            f"other roles may read or change tasks: there are grants on {' and on '.join(granted)}. Unless "
            "that is meant, revoke them, or keep the queue in a schema of its own with ?schema=",
        )


def _notifications(database: Database, notify_usage: float) -> Finding:
    if notify_usage > 0.5:
        return Finding(
            "warning",
            "notifications",
            f"the server's NOTIFY queue is {notify_usage:.0%} full, and once it is full workers only poll; "
            "end the session that ran LISTEN and has kept a transaction open",
        )
    with closing(Listener(database)) as listener:
        try:
            listener.wait(0)
        except StoreUnavailable as error:
            return Finding("warning", "notifications", str(error))
    return Finding("ok", "notifications", "LISTEN works")
