"""The coroutines and threads of one run, which may be in steps and waits side by side."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from dibs.app.control import Suspend

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Strands:
    _suspended: tuple[Suspend, int] | None = None  # with the thread that it was raised on
    _waits = 0  # coroutines inside a wait
    _stepping: tuple[asyncio.Task[Any] | None, ...] = ()  # coroutines inside a step

    async def _await(self, wait: Callable[[], T]) -> T:
        import asyncio

        self._waits += 1
        try:
            return await in_thread(wait)
        except Suspend:
            # A task group would cancel the steps beside this wait half-way.
            while self._stepping:
                await asyncio.sleep(0.005)
            raise
        finally:
            self._waits -= 1

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        import asyncio

        task = asyncio.current_task()
        outermost = task not in self._stepping
        self._stepping += (task,) * outermost
        try:
            yield
        finally:
            if outermost:
                self._stepping = tuple(other for other in self._stepping if other is not task)

    @contextlib.contextmanager
    def _suspending(self) -> Iterator[None]:
        try:
            yield
        except Suspend as suspension:
            self._suspended = self._suspended or (suspension, threading.get_ident())
            raise

    def _stay_suspended(self, *, any_thread: bool) -> None:
        """A `finally`, or code that caught the suspension, must not get past a wait that is not over."""
        if self._suspended and not self._waits:
            suspension, thread = self._suspended
            if any_thread or thread == threading.get_ident():
                raise suspension


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """As `asyncio.to_thread`, but a cancellation waits for the thread, which is still the attempt's code."""
    import asyncio

    running = asyncio.get_running_loop().run_in_executor(
        None, contextvars.copy_context().run, function, *args
    )
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        raise


async def call(function: Callable[[], Any], keep: Callable[[Any], None], *, blocks: bool) -> None:
    """Give `keep` the function's value, even if this is cancelled while a thread is making it."""

    def begin() -> Any:
        value = function()
        return value if inspect.isawaitable(value) else keep(value)

    pending = await in_thread(begin) if blocks else begin()
    if pending is not None:
        keep(await pending)
