"""A client's one listener, which hears that some task has ended or some log has grown."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from dibs.errors import DibsError
from dibs.stores import threads
from dibs.stores.contract import Listener, Store

_FIRST_WAIT = 0.001  # A listener connects in its first wait, and may say nothing once it has.
_WAIT = 1.0
_RETRY_PAUSE = 0.5


class ReaderListener:
    """Listens on a daemon thread, until `is_needed` returns false or the store's client is closed.

    It calls `notify` after each notification, and whenever `is_listening` changes, since one may have been
    missed then.
    """

    def __init__(self, store: Store, notify: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        self.store = store
        self.is_listening = False
        self.closed = threading.Event()
        self._notify = notify
        self._is_needed = is_needed
        self._listener: Listener | None = None
        _open.add(self)
        try:
            threads.start(self._run)
        except RuntimeError:  # The system has no thread to spare. Waiters are still served by the poll.
            _open.discard(self)
            self.closed.set()

    def close(self) -> None:
        self.closed.set()
        if self._listener:
            self._listener.close()

    def _run(self) -> None:
        try:
            self._listener = listener = self.store.listen(readers=True)
            while not self.closed.is_set() and self._is_needed():
                try:
                    notified = listener.wait(_WAIT if self.is_listening else _FIRST_WAIT)
                except DibsError:
                    self._report(listening=False)
                    self.closed.wait(_RETRY_PAUSE)
                else:
                    self._report(listening=True, notified=notified)
        finally:
            _open.discard(self)
            with suppress(DibsError):
                self.close()
            self._report(listening=False)

    def _report(self, *, listening: bool, notified: bool = False) -> None:
        changed, self.is_listening = listening != self.is_listening, listening
        if changed or notified:
            self._notify()


_open: set[ReaderListener] = set()


def close(store: Store) -> None:
    """Close the store's listener, if it has one."""
    for listener in list(_open):
        if listener.store is store:
            listener.close()


if hasattr(os, "register_at_fork"):
    # The connections are the parent's, so a forked child must leave them open.
    os.register_at_fork(after_in_child=_open.clear)
