"""A queue whose reader takes everything at once, so that batches grow while the reader is busy."""

from __future__ import annotations

from collections import deque
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Outbox(Generic[T]):
    """For many writers and one reader. It takes no lock, so a signal handler may call `wake`."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._woken = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._woken:
            self.wake()

    def wake(self) -> None:
        self._woken = True
        self._wakeups.put(None)

    def take(self, timeout: float | None) -> list[T]:
        """Wait for an item, a `wake` or the timeout, and return all the items."""
        try:
            self._wakeups.get(timeout=timeout)
            while not self._wakeups.empty():
                self._wakeups.get()
        except Empty:
            pass
        # This is cleared first, so that an item which misses this batch wakes the reader again.
        self._woken = False
        items = self._items
        return [items.popleft() for _ in range(len(items))]
