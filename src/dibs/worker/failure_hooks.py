"""Telling the store each handler's `on_failure`, for the tasks that were enqueued by name without it."""

from __future__ import annotations

import msgspec

from dibs.client import key_values
from dibs.core.hooks import HOOKS, KEEP_HOOKS
from dibs.stores.contract import Store
from dibs.worker.config import WorkerConfig


class FailureHooks:
    def __init__(self, config: WorkerConfig) -> None:
        self._hooks = {
            name: handler._with_known_hook(handler._options).on_failure
            for name, handler in config.handlers.items()
        }
        self._declared = False

    def declare(self, store: Store) -> None:
        """Write the hooks, unless that is done. This comes before a claim, so that no death can miss them."""
        if self._declared:
            return
        stored = {entry.name for entry in key_values.every(store, HOOKS)[1]}
        for name, hook in self._hooks.items():
            if hook:
                key_values.put(store, HOOKS, name, msgspec.json.encode(hook), KEEP_HOOKS)
            elif name in stored:  # The handler no longer has one.
                key_values.put(store, HOOKS, name, None)
        self._declared = True

    def declare_again(self) -> None:
        """A store that was away may have come back without its latest writes."""
        if any(self._hooks.values()):
            self._declared = False
