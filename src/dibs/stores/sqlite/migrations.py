"""Creates a namespace's tables, and brings older ones up to date. `dibs.stores.migrations` has the rules.

To change the schema, edit `sql/schema/current.sql`, and add a step that makes the same change to the last
entry of `MIGRATIONS`, or to a new entry if that revision has been published. A migration that adds a column
to `insert_buffer` must raise the oldest client, because an older one would flush the buffer without it.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import Any, NamedTuple

from dibs.core.records import EXCHANGE_BYTES, EXCHANGE_ROWS
from dibs.errors import ConfigError
from dibs.stores import migrations
from dibs.stores.batching import fitting
from dibs.stores.migrations import MigrationProgress
from dibs.stores.sqlite import errors, scripts


class Schema:
    """One namespace's tables, at any revision, on a connection that may be the application's."""

    def __init__(self, connection: sqlite3.Connection, prefix: str) -> None:
        self._cursor = connection.cursor()
        self._cursor.row_factory = None
        self._prefix = prefix

    def run(self, sql: str, *args: object) -> list[Any]:
        return self._cursor.execute(sql.replace("$", f"{self._prefix}__"), args).fetchall()

    def run_script(self, name: str) -> None:
        # ALTER TABLE checks every view and trigger in the file, and fails if one of the application's is
        # broken or needs an extension. Since SQLite 3.38, this setting makes it pass over those.
        [(before,)] = self.run("PRAGMA writable_schema")
        self.run("PRAGMA writable_schema = ON")
        try:
            for statement in scripts.schema_script(name, self._prefix):
                self.run(statement)
        finally:
            self.run(f"PRAGMA writable_schema = {before}")

    def tables(self) -> list[str]:
        found = self.run("SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB '$*'")
        return [name for (name,) in found]

    def drop(self) -> None:
        for table in self.tables():
            self._cursor.execute('DROP TABLE "{}"'.format(table.replace('"', '""')))

    def state(self) -> State:
        """Raises `ConfigError` if the tables are another program's, or too new for this dibs."""
        if not self.tables():
            return State(oldest_client=0, revision=0)
        columns = {row[1] for row in self.run("PRAGMA table_info($meta)")}
        found = self.run("SELECT version FROM $meta") if "version" in columns else []
        if len(found) != 1 or not isinstance(oldest_client := found[0][0], int):
            raise ConfigError(
                f"url: not a dibs database: its tables named {self._prefix}__* were not made by dibs"
            )
        migrations.check_oldest_client(oldest_client)
        if "revision" not in columns:
            return State(oldest_client, revision=1)
        [row] = self.run("SELECT revision, migration_step, migration_position FROM $meta")
        return State(oldest_client, *row)


class State(NamedTuple):
    oldest_client: int
    revision: int  # 0 if the namespace has no tables
    step: int = 0  # the index of the next step in the next migration
    position: int = 0  # the seq of the last task that this step has dealt with


class Step(NamedTuple):
    activity: str
    # Does a bounded amount of work after a position. Returns the position reached, or None when it is done.
    run: Callable[[Schema, int], int | None]


class Migration(NamedTuple):
    revision: int
    oldest_client: int
    steps: list[Step]


def _mark_plain_tasks(schema: Schema, position: int) -> int | None:
    """Clear `plain` on tasks with parents or limits. In revision 1, `is_plain` allows every other field."""
    batch = schema.run(
        """
        SELECT seq, CASE WHEN parents IS NOT NULL OR limits IS NOT NULL
            THEN length(payload) + coalesce(length(result), 0) ELSE 0 END + coalesce(length(parents), 0)
        FROM $tasks WHERE seq > ? ORDER BY seq LIMIT ?
        """,
        position,
        EXCHANGE_ROWS,
    )
    if not batch:
        return None
    last: int = batch[fitting((size for _, size in batch), EXCHANGE_BYTES) - 1][0]
    schema.run(
        "UPDATE $tasks SET plain = 0 WHERE seq > ? AND seq <= ? "
        "AND (parents IS NOT NULL OR limits IS NOT NULL)",
        position,
        last,
    )
    return last


MIGRATIONS = [
    Migration(
        revision=2,
        oldest_client=2,
        steps=[
            Step("renaming tables", lambda schema, _: schema.run_script("to_revision_2")),
            Step("marking tasks", _mark_plain_tasks),
        ],
    ),
]


def _after(revision: int) -> Migration:
    return next(migration for migration in MIGRATIONS if migration.revision > revision)


def progress(schema: Schema, now: int) -> MigrationProgress:
    """Where the namespace stands. This only reads."""
    state = schema.state()
    if state.revision >= migrations.REVISION:
        return MigrationProgress(state.revision)
    if not state.revision:
        return MigrationProgress(0, "creating tables")
    migration, workers = _after(state.revision), []
    if migration.oldest_client > state.oldest_client:
        table = "$cells" if state.revision == 1 else "$key_values"
        workers = schema.run(f"SELECT value FROM {table} WHERE kind = 'worker' AND wake_at > ?", now)
    return MigrationProgress(
        state.revision,
        migration.steps[state.step].activity,
        done=state.position,
        total=schema.run("SELECT seq FROM $meta")[0][0] if state.position else None,
        waiting_for=migrations.worker_names(value for (value,) in workers),
    )


def take_step(schema: Schema, now: int) -> MigrationProgress:
    """Take the next step, if there is one and no worker is in its way, in the caller's write transaction."""
    before = progress(schema, now)
    if before.finished or before.waiting_for:
        return before
    if not before.revision:
        schema.run_script("current")
        return progress(schema, now)
    oldest_client, revision, step, position = schema.state()
    migration = _after(revision)
    try:
        reached = migration.steps[step].run(schema, position)
    except sqlite3.OperationalError as error:
        if errors.code(error) not in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_LOCKED):
            raise
        raise errors.cannot_migrate(error) from error
    if reached is None:
        step += 1
    if step == len(migration.steps):
        revision, step = migration.revision, 0
    schema.run(
        "UPDATE $meta SET version = ?, revision = ?, migration_step = ?, migration_position = ?",
        *State(max(oldest_client, migration.oldest_client), revision, step, reached or 0),
    )
    return progress(schema, now)
