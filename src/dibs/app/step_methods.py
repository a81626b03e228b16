"""The four ways to run a step, which a context and a `StepRunner` share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

T = TypeVar("T")


class StepMethods:
    """The signatures and the documentation. A subclass supplies `_step` and `_astep`."""

    @overload
    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any) -> T:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """

    @overload
    def step(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """

    def step(self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any) -> Any:
        """Call `fn(*args, **kwargs)`, store its value and return it. Later runs return the stored value.

        The value is decoded as `type`, or else by `fn`'s return annotation. What `fn` raises is raised here.
        If that error ends the attempt, it is forgotten, and the retry calls `fn` again. If the handler
        catches it and goes on to another step or wait, later runs raise it again without calling `fn`.
        Raises `InvalidTask` if `name` is used twice in a run, and `LeaseLost` if the task was told to stop.
        """
        return self._step(name, False, fn, args, kwargs, type)

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: type[T], **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    @overload
    async def astep(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """

    async def astep(
        self, name: str, fn: Callable[..., Any], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> Any:
        """Run a `step` from a coroutine and return its value. Raises as `step` does.

        `fn` is a coroutine function, or a synchronous one that is called in a thread. If the handler cancels
        the step and goes on, later runs wait here until it cancels the step again.
        """
        return await self._astep(name, False, fn, args, kwargs, type)

    def atomic(self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any) -> T:
        """Run a `step` that calls `fn(connection, *args, **kwargs)` in a transaction, and return its value.

        The connection is to the queue's own database. What `fn` writes commits together with the step, and
        only while the claim holds. `fn` must not commit or roll back. Raises as `step` does, `Unsupported` on
        Redis or in a direct call, and on SQLite `TimeoutError` after a third of the lease.
        """
        value: T = self._step(name, True, fn, args, kwargs, type)
        return value

    async def aatomic(
        self, name: str, fn: Callable[..., T], /, *args: Any, type: Any = None, **kwargs: Any
    ) -> T:
        """Run an `atomic` step from a coroutine and return its value. Raises as `atomic` does.

        `fn` must still be synchronous, and is called in a thread.
        """
        value: T = await self._astep(name, True, fn, args, kwargs, type)
        return value

    def _step(
        self, name: str, atomic: bool, fn: Callable[..., Any], args: Any, kwargs: Any, annotation: Any
    ) -> Any:
        raise NotImplementedError

    def _astep(
        self, name: str, atomic: bool, fn: Callable[..., Any], args: Any, kwargs: Any, annotation: Any
    ) -> Awaitable[Any]:
        raise NotImplementedError
