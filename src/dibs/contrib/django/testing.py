"""What dibs needs to know of Django's test runner, so that no test touches the real queue."""

from __future__ import annotations

import sys
import threading
from typing import Any
from weakref import WeakSet

from django.db import connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

# A test runner changes these names in place once it has made the test databases.
_real_names = {alias: given["NAME"] for alias, given in connections.settings.items()}

# Django keeps each connection to its own thread, but a handler's thread has to find those of the test.
_seen: WeakSet[Any] = WeakSet()
_lock = threading.Lock()


def is_active() -> bool:
    """Return whether `setup_test_environment` is in force, as it is under Django's runner and pytest's."""
    # `mail.outbox` would not do as a sign, since the locmem email backend makes one in any process.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def is_test_database(alias: str) -> bool:
    return bool(connections.settings[alias]["NAME"] != _real_names.get(alias))


def test_blocks(db: Any) -> list[Any]:
    """Return the atomic blocks that a `TestCase` has opened on this connection. They never commit."""
    return [block for block in db.atomic_blocks if block._from_testcase]  # noqa: SLF001


def own_savepoints(db: Any) -> list[str]:
    """Return the savepoints that the code under test has opened. To that code, the first is a transaction."""
    count = len(db.atomic_blocks) - db.atomic_blocks.index(test_blocks(db)[-1]) - 1
    return [sid for sid in db.savepoint_ids[len(db.savepoint_ids) - count :] if sid]


def test_connections() -> list[Any]:
    """Return the connections on which a `TestCase` has its transaction open, whatever their thread."""
    if not is_active():
        return []
    with _lock:
        _seen.update(connections.all(initialized_only=True))
        return sorted((db for db in _seen if test_blocks(db)), key=lambda db: db.alias)


@receiver(connection_created)
def _note(*, connection: Any, **_: object) -> None:
    if is_active():
        with _lock:
            _seen.add(connection)
