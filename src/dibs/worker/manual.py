"""`ManualWorker`: the worker of test tools."""

from __future__ import annotations

import math
from datetime import timedelta

from dibs.app.app import App
from dibs.core import validation
from dibs.core.validation import Duration
from dibs.worker.inline import InlineWorker


class ManualWorker:
    """A worker that runs tasks only when it is called, for a store that runs on a `ManualClock`.

    `timeout` is how many real seconds one call may take. Raises `InvalidTask` if an argument is refused.
    """

    def __init__(self, app: App, *, concurrency: int = 1, timeout: Duration | None = 60) -> None:
        self._app = app
        self._concurrency = validation.integer("concurrency", concurrency, 1, 100_000)
        self._timeout = None if timeout is None else validation.seconds("timeout", timeout, positive=True)
        self._engine: InlineWorker | None = None

    def run_due(self) -> timedelta | None:
        """Run all that is due, and return the time until more is, or None if nothing ever will be.

        The first call runs the app's start-up hooks. Raises `TimeoutError` if tasks outlast `timeout`.
        """
        if self._engine is None:
            self._engine = InlineWorker(self._app, self._concurrency, self._timeout)
        microseconds = self._engine.work()
        return None if microseconds == math.inf else timedelta(microseconds=microseconds)

    def close(self) -> None:
        """Stop any running handler, and run the app's shutdown hooks. A later `run_due` starts afresh."""
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
