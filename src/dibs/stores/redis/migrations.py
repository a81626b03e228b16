"""The migrations of a Redis store. dibs/stores/migrations.py has the rules that all stores share.

To add a step, write a script in lua/migrations that ends with `take_step` (see lua/include/migrating.lua),
and list it below. A store's position is the number of a step, so never reorder a migration that has shipped.
"""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from dibs.stores import migrations
from dibs.stores.migrations import MigrationProgress


class Step(Struct, frozen=True):
    activity: str
    script: str


class Migration(Struct, frozen=True):
    revision: int
    oldest_client: int
    steps: list[Step]


MIGRATIONS = [
    Migration(
        revision=2,
        oldest_client=2,
        steps=[
            Step("renaming keys", "migrations/2_rename_keys"),
            Step("marking tasks", "migrations/2_mark_tasks"),
            Step("listing lanes", "migrations/2_list_lanes"),
            Step("ordering steps", "migrations/2_order_steps"),
        ],
    ),
]


class Position(Struct):
    """The reply of every script in lua/migrations."""

    revision: int
    step: int  # the next step of the next migration, counted from 1
    done: int
    announcements: list[str]  # of the workers that are in the way, in hex
    total: int | None = None


def leading_to(revision: int) -> Migration:
    return next(migration for migration in MIGRATIONS if migration.revision == revision)


def take_step(run: Callable[..., Position]) -> MigrationProgress:
    """Run one batch of the next step, if there is one. `run` takes a script's name and its arguments."""
    position = run("migrations/position")
    if position.revision < migrations.REVISION:
        migration = leading_to(position.revision + 1)
        script = _next_step(position).script
        position = run(
            script, migration.revision, migration.oldest_client, position.step, len(migration.steps)
        )
    if position.revision >= migrations.REVISION:
        return MigrationProgress(position.revision)
    return MigrationProgress(
        position.revision,
        activity=_next_step(position).activity,
        # A scan may meet a task twice.
        done=min(position.done, position.total or position.done),
        total=position.total,
        waiting_for=migrations.worker_names(map(bytes.fromhex, position.announcements)),
    )


def _next_step(position: Position) -> Step:
    return leading_to(position.revision + 1).steps[position.step - 1]
