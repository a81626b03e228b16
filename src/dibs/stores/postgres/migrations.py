"""Creating a namespace, bringing an older one up to date, and installing this version's functions.

To change the tables, edit sql/schema.sql, write the steps that lead there in sql/migrations.sql, and list
them in `MIGRATIONS`. A change to the functions alone needs no migration.

Each step is sent as one message and is one transaction. So it works through a pooler, a client that freezes
holds no lock, and a step that outlasts its client's deadline still commits.
"""

from __future__ import annotations

import msgspec
import psycopg
from msgspec import Struct

from dibs.errors import ConfigError
from dibs.stores import migrations
from dibs.stores.migrations import MigrationProgress
from dibs.stores.postgres import errors, scripts
from dibs.stores.postgres.connection import Connection, lock_timeout
from dibs.stores.postgres.scripts import Statements

# Milliseconds that a step waits for a table, while every other call queues behind it. Autovacuum gives a
# table up only to someone who has waited a second.
_LONGEST_LOCK_WAIT = 2_000
_WORKERS_ARE_LIVE = "DB005"
_SQL = scripts.sections("migrations.sql")


class Step(Struct, frozen=True):
    activity: str
    # PL/pgSQL statements. A step over many rows sets `_position`, and is repeated until it leaves that null.
    sql: str


class Migration(Struct, frozen=True):
    revision: int
    oldest_client: int  # To raise this, the first step must check for workers and drop the functions.
    steps: list[Step]


MIGRATIONS = [
    Migration(
        revision=2,
        oldest_client=2,
        steps=[
            Step(
                "shutting out older clients",
                _SQL["leave_format_1"] + _SQL["copy_grants"] + _SQL["drop_old_functions"],
            ),
            Step("indexing unique strings", _SQL["index_unique_strings"]),
            Step("indexing limit keys", _SQL["index_limit_keys"]),
            Step("adding groups", _SQL["add_groups"]),
            Step("gathering the counts of each lane", _SQL["gather_counts"]),
            Step("adding lines", _SQL["add_lines"]),
            Step("adding logs and links", _SQL["add_logs"]),
            Step("indexing timers", _SQL["index_timers"] + _SQL["copy_grants"]),
            Step("ordering steps", _SQL["order_steps"]),
            Step("adding labels", _SQL["add_labels"]),
            Step("adding the zone map", _SQL["add_zone_map"]),
            Step("indexing key-value entries", _SQL["index_key_values"]),
            Step("granting the use of new tables", _SQL["grant_new_tables"]),
            Step("putting tasks in groups", _SQL["group_tasks"]),
            Step("noting when tasks were enqueued", _SQL["fill_zone_map"]),
            Step("indexing ready tasks", _SQL["index_ready_tasks"]),
            Step("indexing backlogs", _SQL["index_backlogs"]),
        ],
    ),
]


class _State(Struct):
    """The row of the table `meta`. Format 1 has only `version`."""

    version: int  # the oldest client
    revision: int = 1
    step: int = 0  # of the next migration
    done: int = 0  # rows, in that step


class Migrator:
    """Takes one step towards a namespace that this version of dibs can use."""

    def __init__(self, connection: Connection, sql: Statements, deadline: float, now: int | None) -> None:
        self._connection = connection
        self._sql = sql
        self._deadline = deadline
        self._now = now

    def migrate(self) -> MigrationProgress:
        state = self._read_state()
        if state.revision < migrations.REVISION:
            try:
                self._take_step(state)
            except psycopg.Error as error:
                if errors.code(error) == _WORKERS_ARE_LIVE:
                    announcements = map(bytes.fromhex, (error.diag.message_detail or "").split(","))
                    names = migrations.worker_names(announcements)
                    return MigrationProgress(state.revision, waiting_for=names)
                if not errors.is_lock_timeout(error):
                    raise
                return MigrationProgress(state.revision, "waiting for other transactions on its tables")
            state = self._read_state()
        if state.revision < migrations.REVISION:
            total = int(self._run(_SQL["count_tasks"])) if state.done else None
            activity = _next_migration(state).steps[state.step].activity
            return MigrationProgress(state.revision, activity, state.done, total)
        if self._run(_SQL["use_functions"]) == "f":
            install = _SQL["install_functions"].replace("{COPY_GRANTS}", _SQL["copy_grants"])
            self._alter(install.replace("{FUNCTIONS}", scripts.functions()))
        return MigrationProgress(state.revision)

    def _read_state(self) -> _State:
        if self._run(_SQL["exists"]) == "f":
            self._run(_SQL["create"].replace("{TABLES}", scripts.schema()))
        try:
            state = msgspec.json.decode(self._run(_SQL["read_state"]), type=_State)
        except msgspec.DecodeError:
            table = self._sql.fill("@@meta")
            raise ConfigError(f"url: not a dibs database: {table} was not made by dibs") from None
        migrations.check_oldest_client(state.version)
        return state

    def _take_step(self, state: _State) -> None:
        migration = _next_migration(state)
        last = state.step == len(migration.steps) - 1
        self._alter(
            _SQL["take_step"].format(
                revision=state.revision,
                step=state.step,
                body=migration.steps[state.step].sql,
                oldest_client=migration.oldest_client,
                next_revision=migration.revision if last else state.revision,
                next_step=0 if last else state.step + 1,
                now="NULL" if self._now is None else self._now,
                lock_timeout=min(lock_timeout(self._deadline), _LONGEST_LOCK_WAIT),
            )
        )

    def _alter(self, text: str) -> None:
        try:
            self._run(text)
        except psycopg.errors.InsufficientPrivilege as error:
            raise ConfigError(
                "url: this version of dibs has to update its tables or functions, and this role may not "
                f"({error.diag.message_primary}); run `dibs migrate` once as the role that owns them"
            ) from None

    def _run(self, text: str) -> str:
        """Send the statements. Returns the first value of the last row, if there is one."""
        rows = self._connection.run(self._deadline, self._sql.fill(text))
        return (rows[-1][0] or b"").decode() if rows else ""


def _next_migration(state: _State) -> Migration:
    return next(migration for migration in MIGRATIONS if migration.revision > state.revision)
