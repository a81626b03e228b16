"""Getting the failures that only a supervisor sees, such as crashes, to the observers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from dibs.app.observers import FailedAttempt, observers
from dibs.worker import wire
from dibs.worker.processes import Child

_MAX_WAITING = 1_000  # If no child can start, the oldest failures are dropped. The log still has them.


class FailureRelay:
    """Start-up hooks run only in children. So if the supervisor has no observer, a child is told instead."""

    def __init__(self) -> None:
        self.children_observe = False
        self.waiting: deque[list[FailedAttempt]] = deque(maxlen=_MAX_WAITING)

    @property
    def wanted(self) -> bool:
        return bool(observers) or self.children_observe

    def add(self, attempts: list[FailedAttempt]) -> None:
        if attempts and self.wanted:
            self.waiting.append(attempts)

    def take_back(self, dead: Child) -> None:
        self.waiting.extend(dead.unreported)

    def deliver(self, children: Iterable[Child]) -> list[list[FailedAttempt]]:
        """Send the waiting failures to a child, or return them if this process has observers of its own."""
        if observers:
            return [self.waiting.popleft() for _ in range(len(self.waiting))]
        for child in children:
            while self.waiting and child.ready and not (child.retiring or child.hung_up):
                child.unreported.append(self.waiting.popleft())
                child.send(wire.Failed(child.unreported[-1]))
        return []
