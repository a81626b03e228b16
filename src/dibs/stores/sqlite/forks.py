"""The list of this process's databases, which are told before and after each `fork`."""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dibs.stores.sqlite.connection import Database

_databases: weakref.WeakValueDictionary[int, Database] = weakref.WeakValueDictionary()
_forking: list[Database] = []
_fork_lock = threading.Lock()


def register(database: Database) -> None:
    _databases[id(database)] = database


def databases() -> list[Database]:
    # Unlike iterating, `valuerefs` is safe while another thread adds an entry.
    return [database for ref in _databases.valuerefs() if (database := ref())]


def _before_fork() -> None:
    _fork_lock.acquire()
    _forking.extend(databases())
    for database in _forking:
        database.before_fork()


def _after_fork(*, child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(child=child)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
