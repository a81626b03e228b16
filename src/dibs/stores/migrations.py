"""Bringing a store up to this version of dibs: the rules that all three stores share.

A store records two numbers. Its **revision** is the last migration that it has finished. Its **oldest
client** is the lowest revision of dibs that may use it. A migration that only adds things raises the first
and leaves the second, so older workers keep running beside newer ones.

Revision 1 recorded one number, under the name "version", and refuses a store whose number is higher than its
own. So that name now holds the oldest client.

Each store lists its migrations in its own `migrations.py`. A migration is a series of steps, each of which
commits together with the position that it has reached. So any number of processes may take steps at once,
and any of them may be killed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import msgspec
from msgspec import Struct

from dibs.errors import ConfigError, StoreUnavailable

# The revision that this code reads and writes.
REVISION = 2


class MigrationProgress(Struct, frozen=True):
    """Where a store's migration stands after one step."""

    revision: int
    """The last migration that the store has finished."""
    activity: str = ""
    """What the next step does, such as "marking tasks"."""
    done: int = 0
    """How much of that activity is done."""
    total: int | None = None
    """How much of that activity there is, if that is known."""
    waiting_for: list[str] = []
    """The names of the live workers that are too old for the next migration."""

    @property
    def finished(self) -> bool:
        """Whether this version of dibs can use the store."""
        return self.revision >= REVISION

    def __str__(self) -> str:
        if self.waiting_for:
            return (
                "the store cannot be upgraded while workers of an older dibs are running: "
                f"{', '.join(map(repr, self.waiting_for))}. Stop them, and this goes on by itself"
            )
        if self.finished:
            return f"the store is at revision {self.revision}"
        share = f" ({self.done:,} of {self.total:,})" if self.total else ""
        return f"the store is being upgraded: {self.activity}{share}. `dibs migrate` shows its progress"


def finish(step: Callable[[], MigrationProgress], deadline: float) -> None:
    """Take steps until the store is ready. Raises `StoreUnavailable` if it is not by the monotonic deadline.

    The caller sends its call again, so a migration can span many tries.
    """
    while not (progress := step()).finished:
        if progress.waiting_for or time.monotonic() >= deadline:
            raise StoreUnavailable(str(progress))


def check_oldest_client(oldest_client: int) -> None:
    """Raise `ConfigError` if the store has moved on too far for this version of dibs."""
    if oldest_client > REVISION:
        raise ConfigError(
            f"url: the store has schema version {oldest_client}, newer than the {REVISION} that this dibs "
            "knows; upgrade dibs"
        )


class _Announcement(Struct):
    name: str


def worker_names(announcements: Iterable[bytes]) -> list[str]:
    """The names in the unexpired announcements of workers. One that cannot be read still counts."""

    def name(announcement: bytes) -> str:
        try:
            return msgspec.json.decode(announcement, type=_Announcement).name
        except (msgspec.DecodeError, UnicodeError):
            return "a worker whose name cannot be read"

    return sorted(map(name, announcements))
