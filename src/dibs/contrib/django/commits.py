"""Waiting for Django's transactions to commit.

This is `on_commit`, with three differences. An error does not keep later callbacks from running. A savepoint
that was made by hand counts as one of `transaction.atomic` does. And inside a `TestCase`, which never
commits, the outermost block of the code under test can stand for a transaction.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from dibs import StoreUnavailable
from dibs.contrib.django import testing

log = logging.getLogger("dibs.django")


def after_commits(open_on: Sequence[Any], action: Callable[[], None], owner: object, in_tests: bool) -> None:
    """Call `action` once the transactions on all these connections have committed, or never if one does not.

    `owner` stands for the store that the action needs. With `in_tests`, a `TestCase`'s blocks do not count.
    """
    left = len(open_on)

    def committed() -> None:
        nonlocal left
        left -= 1
        if not left:
            action()

    for db in open_on:
        savepoint = testing.own_savepoints(db)[0] if in_tests and testing.test_blocks(db) else None
        db.on_commit(_Callback(db, committed, owner, savepoint))
    if not open_on:
        action()


class Watch:
    """Says whether the transactions that are open now, or a savepoint in them, have been rolled back."""

    def __init__(self, open_on: Sequence[Any]) -> None:
        self._marks = tuple(map(_mark, open_on))

    def __call__(self) -> bool:
        return any(mark.is_dropped for mark in self._marks)

    # Tasks that were enqueued at the same point share one check.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watch) and other._marks == self._marks

    def __hash__(self) -> int:
        return hash(self._marks)


def _mark(db: Any) -> _Callback:
    last = db.run_on_commit[-1] if db.run_on_commit else None
    if last and isinstance(mark := last[1], _Callback) and last[0] == set(db.savepoint_ids):  # noqa: SIM102
        if mark.savepoints_before == db.savepoint_state and mark.savepoint is None:
            return mark
    db.on_commit(mark := _Callback(db, lambda: None, owner=None, savepoint=None))
    return mark


class _Callback:
    def __init__(self, db: Any, action: Callable[[], None], owner: object, savepoint: str | None) -> None:
        self._hooks: _Hooks = vars(db).get("dibs_hooks") or _Hooks(db)
        self._db, self._action, self._owner = db, action, owner
        self._was_called = False
        self.savepoint = savepoint  # In a test, the release of this savepoint stands for the commit.
        self.savepoints_before: int = db.savepoint_state

    def __call__(self) -> None:
        self._was_called = True
        self._hooks.call(self._action, self._owner)

    @property
    def is_dropped(self) -> bool:
        return not (self._was_called or any(entry[1] is self for entry in reversed(self._db.run_on_commit)))


class _Hooks:
    """Extends three methods of one connection, since Django sends no signal for a commit or a savepoint."""

    def __init__(self, db: Any) -> None:
        self._db = db
        self._errors: list[tuple[object, Exception]] | None = None  # These are of the commit in progress.
        self._run_callbacks, self._release, self._roll_back = (
            db.run_and_clear_commit_hooks,
            db.savepoint_commit,
            db.savepoint_rollback,
        )
        db.dibs_hooks = self
        db.run_and_clear_commit_hooks = lambda: self._raising_last(self._run_callbacks)
        db.savepoint_commit, db.savepoint_rollback = self._release_savepoint, self._roll_back_savepoint

    def call(self, action: Callable[[], None], owner: object) -> None:
        if self._errors is None:  # A test has captured the callback, and calls it itself.
            action()
            return
        # Each further try would wait as long for a store that is down.
        for failed, error in self._errors:
            if owner is not None and failed is owner and isinstance(error, StoreUnavailable):
                error.add_note("A later enqueue of the same transaction was not tried, and is lost too.")
                return
        try:
            action()
        except Exception as error:
            if self._errors:  # Only the first error is raised.
                log.exception("another enqueue failed after the same commit")
            self._errors.append((owner, error))

    def _raising_last(self, run: Callable[[], None]) -> None:
        outer, errors = self._errors, list[tuple[object, Exception]]()
        self._errors = errors
        try:
            run()
        finally:
            self._errors = outer
            if errors:
                raise errors[0][1]

    def _release_savepoint(self, sid: str) -> None:
        self._release(sid)
        # Django releases every savepoint, so the usual case must not cost a search.
        if not testing.test_blocks(self._db):
            return
        due = self._take(lambda callback: callback.savepoint == sid)

        def run() -> None:
            for callback in due:
                callback()

        self._raising_last(run)

    def _roll_back_savepoint(self, sid: str) -> None:
        self._roll_back(sid)
        # Django numbers a connection's savepoints in the order that they are made.
        if (number := str(sid).rpartition("_x")[2]).isdecimal():
            self._take(lambda callback: callback.savepoints_before >= int(number))

    def _take(self, wanted: Callable[[_Callback], bool]) -> list[_Callback]:
        entries = self._db.run_on_commit
        taken = {entry[1]: None for entry in entries if isinstance(entry[1], _Callback) and wanted(entry[1])}
        entries[:] = [
            entry for entry in entries if not (isinstance(entry[1], _Callback) and entry[1] in taken)
        ]
        return list(taken)
