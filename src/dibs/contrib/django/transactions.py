"""How an enqueue belongs to Django's open transactions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from django.db import connections, transaction

from dibs.contrib.django import commits, testing


def is_open(db: Any, in_tests: bool) -> bool:
    """Return whether the connection is in an atomic block. With `in_tests`, a `TestCase`'s do not count."""
    if in_tests and testing.test_blocks(db):
        return bool(testing.own_savepoints(db))
    return bool(db.in_atomic_block)


def open_connections(in_tests: bool) -> list[Any]:
    return [db for db in connections.all(initialized_only=True) if is_open(db, in_tests)]


def is_manual(db: Any) -> bool:
    """Return whether autocommit is off. This does not connect."""
    return not (db.settings_dict["AUTOCOMMIT"] if db.connection is None else db.autocommit)


@dataclasses.dataclass
class Joined:
    """The transaction is on the queue's own database, so the tasks are written in it."""

    db: Any

    def write(self, send: Callable[[Any], None]) -> None:
        self.db.validate_no_broken_transaction()
        # An error that the caller catches must leave its transaction usable. The SQLite store sees to that.
        with transaction.atomic(self.db.alias) if self.db.vendor == "postgresql" else nullcontext():
            send(self.db)

    def watch(self) -> Callable[[], bool]:
        return commits.Watch([self.db] if self.db.in_atomic_block else [])


@dataclasses.dataclass
class Deferred:
    """The queue is elsewhere, so the tasks are written once all of the transactions have committed."""

    open_on: list[Any]
    owner: object
    in_tests: bool

    def write(self, send: Callable[[Any], None]) -> None:
        commits.after_commits(self.open_on, lambda: send(None), self.owner, self.in_tests)

    def watch(self) -> Callable[[], bool]:
        return commits.Watch(self.open_on)
