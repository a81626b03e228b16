"""Creates a namespace's tables, and brings older ones up to date. `dibs.stores.migrations` has the rules.

To change the schema, edit `sql/schema/current.sql`, and add a step that makes the same change to the last
entry of `MIGRATIONS`, or to a new entry if that revision has been published. A migration that adds a column
to `insert_buffer` must raise the oldest client, because an older one would flush the buffer without it.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, EXCHANGE_ROWS
from dibs.errors import ConfigError
from dibs.stores import migrations
from dibs.stores.batching import fitting
from dibs.stores.migrations import MigrationProgress
from dibs.stores.sqlite import errors, scripts, wire, zone_map
from dibs.stores.sqlite.tx import cursor_on


class Schema:
    """One namespace's tables, at any revision, on a connection that may be the application's."""

    def __init__(self, connection: sqlite3.Connection, prefix: str) -> None:
        self._cursor = cursor_on(connection)
        self._prefix = prefix

    def run(self, sql: str, *args: object) -> list[Any]:
        return self._cursor.execute(sql.replace("$", f"{self._prefix}__"), args).fetchall()

    def many(self, name: str, batch: Sequence[Sequence[object]]) -> None:
        """Run one of the store's own statements for each row."""
        self._cursor.executemany(scripts.statements(self._prefix)[name], batch)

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


def _move_counts(schema: Schema, position: int) -> int | None:
    """Revision 1 has a row for each counter of a lane. A "+" marks a running total."""
    lanes = schema.run("SELECT queue, name FROM $old_lanes ORDER BY name, queue LIMIT ?", BATCH_SIZE)
    for lane in lanes:
        found = schema.run("DELETE FROM $counts WHERE queue = ? AND name = ? RETURNING what, n", *lane)
        row = {"queue": lane[0], "name": lane[1]}
        for counter, amount in found:
            row["timers" if counter == "timer" else counter.replace("+", "total_")] = amount
        marks = ", ".join("?" * len(row))
        schema.run(f"INSERT INTO $lanes ({', '.join(row)}) VALUES ({marks})", *row.values())
        schema.run("DELETE FROM $old_lanes WHERE queue = ? AND name = ?", *lane)
    if len(lanes) == BATCH_SIZE:
        return 0
    schema.run("DROP TABLE $old_lanes")
    schema.run("DROP TABLE $counts")
    return None


def _move_edges(schema: Schema, position: int) -> int | None:
    """Revision 1 names the child of an edge by its id."""
    batch = "SELECT * FROM $old_edges ORDER BY child, parent LIMIT ?"
    schema.run(
        "INSERT INTO $edges (child, parent, gathered, state) SELECT t.seq, e.parent, e.gathered, e.state "
        f"FROM ({batch}) e CROSS JOIN $tasks t ON t.id = e.child",
        EXCHANGE_ROWS,
    )
    schema.run(
        f"DELETE FROM $old_edges WHERE (child, parent) IN (SELECT child, parent FROM ({batch}))",
        EXCHANGE_ROWS,
    )
    if schema.run(batch, 1):
        return 0
    schema.run("DROP TABLE $old_edges")
    return None


def _move_steps(schema: Schema, position: int) -> int | None:
    """Revision 1 names a step's task by its id, and sorts steps by their times."""
    batch = schema.run(
        "SELECT length(aliases) + length(value), rowid FROM $old_steps ORDER BY rowid LIMIT ?", EXCHANGE_ROWS
    )
    if not batch:
        schema.run("DROP TABLE $old_steps")
        return None
    last = batch[fitting((size for size, _ in batch), EXCHANGE_BYTES) - 1][1]
    schema.run(
        "INSERT INTO $steps (task, name, position, at, info, aliases, value) "
        "SELECT t.seq, s.name, s.at, s.at, x'', s.aliases, s.value "
        "FROM $old_steps s CROSS JOIN $tasks t ON t.id = s.task WHERE s.rowid <= ?",
        last,
    )
    schema.run("DELETE FROM $old_steps WHERE rowid <= ?", last)
    return 0


def _group_tasks(schema: Schema, position: int) -> int | None:
    """Index the timers and the ready tasks. Those that revision 1 kept behind a limit become ready too."""
    batch = schema.run(
        """
        SELECT coalesce(length(parents), 0) + coalesce(length(limits), 0)
            + iif(gate IS NULL, 0, length(payload)), seq
        FROM $tasks WHERE seq > ? ORDER BY seq LIMIT ?
        """,
        position,
        EXCHANGE_ROWS,
    )
    if not batch:
        return None
    last: int = batch[fitting((size for size, _ in batch), EXCHANGE_BYTES) - 1][1]
    in_batch = "seq > ? AND seq <= ?"
    schema.run(
        f"UPDATE $tasks SET place = 'ready', gate = NULL WHERE {in_batch} AND gate NOTNULL", position, last
    )
    groups, members, timers = {}, [], []
    for place, queue, name, limits, wake_at, cost, *common in schema.run(
        "SELECT place, queue, name, limits, wake_at, cost, -priority, run_at, seq, length(payload) "
        f"FROM $tasks WHERE {in_batch} AND +place IN ('ready', 'timer')",
        position,
        last,
    ):
        key = wire.group_key(0, queue, name, wire.rule_keys(limits))
        if place == "timer":
            timers.append((key, *common))
        else:
            members.append((key, *common, wake_at, repr(cost), None))
            groups[key] = key, 0, queue, name
    schema.many("add_to_timers", timers)
    schema.many("add_to_members", members)
    schema.many("refresh_head", list(groups.values()))
    return last


def _note_times(schema: Schema, position: int) -> int | None:
    """Fill the zone map. Each step ends at the end of a block."""
    batch = schema.run("SELECT seq FROM $tasks WHERE seq > ? ORDER BY seq LIMIT ?", position, EXCHANGE_ROWS)
    if not batch:
        return None
    blocks = sorted({zone_map.block_of(seq) for (seq,) in batch})
    schema.many("note_block", blocks)
    return blocks[-1][1] if schema.run("SELECT 1 FROM $tasks WHERE seq > ? LIMIT 1", blocks[-1][1]) else None


MIGRATIONS = [
    Migration(
        revision=2,
        oldest_client=2,
        steps=[
            Step("renaming tables", lambda schema, _: schema.run_script("to_revision_2")),
            Step("moving counts", _move_counts),
            Step("moving edges", _move_edges),
            Step("ordering steps", _move_steps),
            Step("grouping tasks", _group_tasks),
            Step("noting enqueue times", _note_times),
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
