"""When a run gives up its slot: only once none of its parallel calls can go on."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple, NoReturn

from dibs.app import concurrency
from dibs.app.calls import Call
from dibs.app.control import BackingOff, Suspend, combined
from dibs.app.run import Run
from dibs.core.records import SECOND
from dibs.errors import LeaseLost

_IDLE_PAUSE = 0.005  # Seconds between the looks of a call that waits in place.
_LONGEST_HOLD = 5.0  # Seconds for which a wait is held up by branches that await the store.


class _Idle(NamedTuple):
    """A call that is waiting in place."""

    suspension: Suspend | None  # None if it only waits behind another call
    is_over: Callable[[], bool]  # whether it can go on after all
    since: float


class Suspending(Run):
    """The part of a run that steps and waits use to suspend their task."""

    @cached_property
    def _suspending(self) -> dict[Call, _Idle]:
        """The calls that will suspend the task once the others have ended."""
        return {}

    def _must_give_back(self, call: Call) -> bool:
        # Giving the task back from inside a step would repeat that step. A task with max_attempts=1 must not
        # start twice, so it is never given back.
        return self._draining and call.outer is None and self._job.max_attempts > 1

    def _check_may_start(self, call: Call) -> None:
        """Raise unless a step's function may be called now."""
        if self._is_told_to_stop() or (self._has_ended and not call.outer):
            raise LeaseLost(f"task {self._job.id} was told to stop, so {call.name!r} is not started")
        if self._suspended and not call.outer:
            self._stay_suspended()

    def _suspend(self, call: Call, suspension: Suspend) -> NoReturn:
        if not self._suspended:
            self._suspended = suspension, threading.get_ident()
            calls = {call, *self._suspending.copy()}
            if not self._has_ended and self._journal.repeats.needs_checkpoint(calls):
                self._store_reached(calls)
        raise suspension

    async def _asuspend(self, call: Call, suspension: Suspend) -> NoReturn:
        """Suspend once no other call is under way, since a task group would cancel those half-way."""
        while True:
            await self._await_or_suspend(call, suspension, _never)

    def _may_wait_in_place(self, seconds: float, longest: float) -> bool:
        # A harness's clock does not move while a task runs.
        return seconds <= longest and self._handler._app._session.clock is None

    async def _await_or_suspend(
        self, call: Call, suspension: Suspend | None, is_over: Callable[[], bool]
    ) -> None:
        """Return once `is_over` is true, unless all of the run's calls have to wait before that.

        The slot is kept if there is no suspension, or if suspending would repeat an enclosing step.
        """
        import asyncio

        if suspension is None or call.outer:
            while not is_over():
                self._check_may_start(call)
                await asyncio.sleep(_IDLE_PAUSE)
            return
        with self._idle(call, is_over, suspension):
            idle_since = time.monotonic()
            while not self._suspended:
                await concurrency.let_handler_react()
                if not (are_idle := self._are_idle(self._failure_log.in_flight)):
                    idle_since = time.monotonic()
                is_stuck = are_idle and not self._is_held_up(idle_since)
                if is_over():
                    return
                if not is_stuck:
                    await asyncio.sleep(_IDLE_PAUSE)
                elif self._failure_log.has_unstored and not self._is_told_to_stop():
                    await self._astore_failures()
                else:
                    self._suspend_all(call)
        raise self._suspended[0]

    def _wait_or_suspend(self, call: Call, suspension: Suspend | None, is_over: Callable[[], bool]) -> None:
        """Do as `_await_or_suspend` does, where the other calls are those of other threads."""
        if suspension is None or call.outer:
            while not is_over():
                self._check_may_start(call)
                time.sleep(_IDLE_PAUSE)
            return
        with self._idle(call, is_over, suspension):
            while not self._suspended:
                self._check_may_start(call)
                others = [
                    other for other in self._failure_log.in_flight.copy() if other.thread != call.thread
                ]
                is_stuck = self._are_idle(others)
                if is_over():
                    return
                if is_stuck:
                    self._store_failures()
                    self._suspend_all(call)
                time.sleep(_IDLE_PAUSE)
        raise self._suspended[0]

    @contextlib.contextmanager
    def _idle(
        self, call: Call, is_over: Callable[[], bool], suspension: Suspend | None = None
    ) -> Iterator[None]:
        """Surround a wait in place which need not keep the task from being suspended."""
        if not call.outer:
            self._suspending[call] = _Idle(suspension, is_over, time.monotonic())
        try:
            yield
        finally:
            self._suspending.pop(call, None)

    def _is_held_up(self, since: float) -> bool:
        """Whether a wait should still let other branches get their answers from the store first.

        This has a limit, because a branch may report its progress over and over until that wait ends.
        """
        return bool(self._store_awaits) and time.monotonic() < since + _LONGEST_HOLD

    def _are_idle(self, calls: Collection[Call]) -> bool:
        waiting = self._suspending
        return len(calls) <= len(waiting) and all(
            (idle := waiting.get(call)) and not idle.is_over() for call in list(calls)
        )

    def _suspend_all(self, call: Call) -> NoReturn:
        """Suspend the task on behalf of all of its waiting calls."""
        waiting = self._suspending.copy()
        for suspension, _, since in waiting.values():
            if isinstance(suspension, BackingOff) and suspension.delay and self._may_wait_in_place(0, 0):
                suspension.delay = max(suspension.delay - int((time.monotonic() - since) * SECOND), 0)
        own = waiting.pop(call).suspension
        assert own
        self._suspend(call, combined(own, [idle.suspension for idle in waiting.values() if idle.suspension]))

    def _stay_suspended(self) -> None:
        """Raise the suspension again, so that a `finally` or `except` cannot get past an unfinished wait."""
        if self._suspended and self._is_leaving():
            raise self._suspended[0]


def _never() -> bool:
    return False
