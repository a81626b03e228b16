"""Notifications. Those of this store arrive at once; others are found by polling a counter in the file."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

# Seconds between polls: short for `_STAYS_BUSY` seconds after a notification, and long otherwise.
_BUSY_POLL = 0.002
_IDLE_POLL = 0.05
_STAYS_BUSY = 1.0


class Listener:
    def __init__(self, read_count: Callable[[], int] | None) -> None:
        self._read_count = read_count  # None in memory, where there is nothing to poll
        self._wake = threading.Event()
        self._notified = self._is_claiming = False
        self.seen: int | None = None  # the count of notifications that have been reported
        self._last_notification = 0.0

    def note_claim(self, *, under_way: bool) -> None:
        """Polls can be slow while a claim is under way, or is about to be because the last one was filled."""
        was_claiming, self._is_claiming = self._is_claiming, under_way
        if was_claiming and not under_way:
            self._wake.set()

    def notify(self, notifications: int | None) -> None:
        """Deliver a notification from this store, with the new count of them if that is known."""
        self.seen = notifications
        self._notified = True
        self._wake.set()

    def poll_now(self) -> None:
        self._wake.set()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (left := deadline - (now := time.monotonic())) > 0:
            if self._read_count:
                busy = now - self._last_notification < _STAYS_BUSY and not self._is_claiming
                left = min(left, _BUSY_POLL if busy else _IDLE_POLL)
            if self._wake.wait(left):
                self._wake.clear()
                if self._notified:
                    self._notified = False
                    return True
            if (read := self._read_count) and (notifications := read()) != self.seen:
                if self.seen is not None:
                    self._last_notification = now
                self.seen = notifications
                return True
        return False

    def close(self) -> None:
        self._read_count = None
        self.notify(None)


class Listeners:
    """A store's listeners, held weakly. The tuple is replaced whole, so that any thread can read it."""

    def __init__(self) -> None:
        self._refs: tuple[weakref.ref[Listener], ...] = ()

    def add(self, listener: Listener) -> None:
        self._refs = tuple(map(weakref.ref, [*self.live(), listener]))

    def live(self) -> list[Listener]:
        return [listener for ref in self._refs if (listener := ref())]
