"""Items that gather while their reader is busy."""

from __future__ import annotations

from collections import deque
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Outbox(Generic[T]):
    """For many writers and one reader. Takes no lock, so a signal handler may ring it."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._rung = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._rung:
            self.ring()

    def ring(self) -> None:
        self._rung = True
        self._wakeups.put(None)

    def take(self, timeout: float | None) -> list[T]:
        """All that has gathered, once it is rung or `timeout` has passed."""
        try:
            self._wakeups.get(timeout=timeout)
            while not self._wakeups.empty():
                self._wakeups.get()
        except Empty:
            pass
        # Before the items are taken, so that one which comes too late for this round rings for the next.
        self._rung = False
        items = self._items
        return [items.popleft() for _ in range(len(items))]
