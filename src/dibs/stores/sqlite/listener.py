"""Hints on SQLite: at once from this process, and by a short poll from others."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_BUSY_POLL = 0.002
_IDLE_POLL = 0.05
_STAYS_BUSY = 1.0


class Listener:
    def __init__(self, notifications: Callable[[], int] | None) -> None:
        self._notifications = notifications
        self._stirred = threading.Event()
        self._poked = self._sated = False
        self.seen: int | None = None
        self._last_notification = 0.0

    def note_claim(self, *, filled: bool) -> None:
        """Whoever got all that it asked for will ask again unprompted, so the poll can be slow till then."""
        was_sated, self._sated = self._sated, filled
        if was_sated and not filled:
            self._stirred.set()

    def poke(self, notifications: int | None) -> None:
        """Tell of a hint from this process, with the store's new count of them if that is known."""
        self.seen = notifications
        self._poked = True
        self._stirred.set()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (left := deadline - (now := time.monotonic())) > 0:
            if self._notifications:
                busy = now - self._last_notification < _STAYS_BUSY and not self._sated
                left = min(left, _BUSY_POLL if busy else _IDLE_POLL)
            if self._stirred.wait(left):
                self._stirred.clear()
                if self._poked:
                    self._poked = False
                    return True
            if (read := self._notifications) and (notifications := read()) != self.seen:
                if self.seen is not None:
                    self._last_notification = now
                self.seen = notifications
                return True
        return False

    def close(self) -> None:
        self._notifications = None
        self.poke(None)
