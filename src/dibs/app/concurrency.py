"""What coroutines need to run steps and waits side by side, and to resume them in the same order."""

from __future__ import annotations

import contextlib
import contextvars
import heapq
import inspect
import itertools
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from dibs.client.threads import run_in_thread
from dibs.stores import threads

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# How many iterations of the event loop a handler gets to react to the end of a step. The result passes
# through a task and a future for each layer of asyncio.wait, gather or wait_for, and each takes one.
_ITERATIONS_TO_REACT = 8
_THREADS_PER_RUN = 32

# Where a step's ending comes in the order of a run. The nth stored value is at (n, 0), and the failures that
# followed it are at (n, 1), (n, 2) and so on.
Position = tuple[int, int]


def current_task() -> asyncio.Task[Any]:
    # A coroutine is running, so asyncio is loaded. This is faster than an import statement.
    task: asyncio.Task[Any] = sys.modules["asyncio"].current_task()
    return task


async def in_thread(function: Callable[..., T], *args: Any, owner: object) -> T:
    """Call a blocking function. A cancellation waits for it, since it is still the attempt's code."""
    import asyncio

    running = asyncio.ensure_future(run_in_thread(_capture, function, args, owner=owner))
    cancellation = None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancellation = error
    value: T
    value, raised = running.result()
    if cancellation or raised:
        raise cancellation or raised
    return value


class StepThreads:
    """Calls the blocking functions of one run's async steps, on threads that all runs share."""

    def __init__(self) -> None:
        self._free: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def finish(self, function: Callable[[], T]) -> tuple[T, asyncio.CancelledError | None]:
        """Return the function's value, and any cancellation that came meanwhile for the caller to raise."""
        import asyncio

        loop, done, endings = asyncio.get_running_loop(), asyncio.Event(), []

        def call() -> None:
            endings.append(_capture(function, ()))
            with contextlib.suppress(RuntimeError):  # The loop's owner has closed it.
                loop.call_soon_threadsafe(done.set)

        cancellation = None
        async with self._free.get(loop) or self._free.setdefault(loop, asyncio.Semaphore(_THREADS_PER_RUN)):
            threads.start(contextvars.copy_context().run, call)
            while not done.is_set():
                try:
                    await done.wait()
                except asyncio.CancelledError as error:
                    cancellation = error
        value, raised = endings.pop()
        if raised:
            raise cancellation or raised
        return value, cancellation


def _capture(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return the exception as a value, because futures copy some kinds and refuse others."""
    try:
        return function(*args), None
    except BaseException as error:
        return None, error


async def let_handler_react() -> None:
    import asyncio

    for _ in range(_ITERATIONS_TO_REACT):
        await asyncio.sleep(0)


class StoredOrder:
    """Gives concurrent steps their stored results one at a time, in the order that they first ended.

    Otherwise all would end at once on a resumed run, and a race between them could have another winner.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Position, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._reached = -1
        self._last_task: object = None

    def take_if_next(self, position: Position, task: object) -> bool:
        """Take this turn if nothing can come before it, and return whether it was taken."""
        if self._waiting or position > (self._reached + 1, 0) or self._last_task not in (None, task):
            return False
        self._reached, self._last_task = position[0], task
        return True

    async def wait_until_next(self, position: Position) -> None:
        task = current_task()
        if not self.take_if_next(position, task):
            loop = task.get_loop()
            if not self._waiting:
                loop.call_soon(self._release_next, loop, _ITERATIONS_TO_REACT)
            released = loop.create_future()
            heapq.heappush(self._waiting, (position, next(self._arrivals), released))
            await released
            self._reached, self._last_task = position[0], task

    def _release_next(self, loop: asyncio.AbstractEventLoop, left: int) -> None:
        if not left:
            released = heapq.heappop(self._waiting)[2]
            if not released.done():
                released.set_result(None)
        if self._waiting:
            loop.call_soon(self._release_next, loop, left - 1 if left else _ITERATIONS_TO_REACT)


class Races:
    """Detects waits that asyncio races against each other, which a suspended task cannot support."""

    def __init__(self) -> None:
        self._first_tasks: dict[object, asyncio.Task[Any]] = {}

    def is_racing(self, task: asyncio.Task[Any]) -> bool:
        """Whether `asyncio.wait(FIRST_COMPLETED)` holds this task and another that has been in a wait."""
        # asyncio has no public way to ask who awaits a task. Each of its combinators adds one callback to all
        # of its tasks, so that callback identifies the race.
        for callback, _ in getattr(task, "_callbacks", None) or ():
            if self._first_tasks.setdefault(callback, task) is task:
                continue
            name = getattr(callback, "__qualname__", "")
            if name.startswith(("as_completed.", "_AsCompletedIterator.")):
                warnings.warn(_AS_COMPLETED, RuntimeWarning, stacklevel=1)
            with contextlib.suppress(TypeError, ValueError):
                if inspect.getclosurevars(callback).nonlocals.get("return_when") == "FIRST_COMPLETED":
                    return True
        return False


_AS_COMPLETED = (
    "asyncio.as_completed gets nothing from dibs's waits until all of them are over; to act on the first of "
    "several events, use ctx.aselect"
)
