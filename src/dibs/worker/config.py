"""What one worker is to do."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from dibs.app.app import App
from dibs.app.definition import BulkOptions, Definition
from dibs.core.exchange import subscription_id


class Subscription(Struct, frozen=True):
    """The names that a claim asks for, with the id under which a store remembers them and their queues."""

    names: dict[str, int | None]  # each with the max_attempts that its handler declares
    id: str = ""  # If this is empty, the store works it out.

    @classmethod
    def of(cls, names: dict[str, int | None], queues: list[str] | None) -> Subscription:
        return cls(names, subscription_id(names, queues))


class WorkerConfig(Struct, frozen=True, dict=True):
    """All that depends on the number of handlers or queues is worked out once, when it is first needed."""

    name: str
    handlers: Mapping[str, Definition]  # those that it runs
    queues: list[str] | None
    concurrency: int
    lease: float

    @cached_property
    def names(self) -> dict[str, int | None]:
        """The name of each handler, with the max_attempts that it declares."""
        return {name: handler._options.max_attempts for name, handler in self.handlers.items()}

    @cached_property
    def subscription(self) -> Subscription:
        return Subscription.of(self.names, self.queues)

    @cached_property
    def bulk(self) -> dict[str, BulkOptions]:
        return {name: handler._bulk for name, handler in self.handlers.items() if handler._bulk}

    @cached_property
    def _queue_set(self) -> frozenset[str]:
        return frozenset(self.queues or ())

    def serves(self, queue: str, name: str) -> bool:
        return name in self.handlers and (self.queues is None or queue in self._queue_set)


def local_handlers(app: App) -> dict[str, Definition]:
    """Return the handlers that the app's own workers run."""
    return {name: handler for name, handler in app.handlers.items() if handler._local}
