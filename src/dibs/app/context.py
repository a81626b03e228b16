"""`Context`: what a handler sees while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dibs.app.failures import Call, Failure
from dibs.app.refs import read_result
from dibs.app.steps import Steps
from dibs.app.waits import Waits
from dibs.client import history, reading
from dibs.client.results import handler_context
from dibs.core import codec, validation
from dibs.core.ids import derive, new_id
from dibs.core.records import Job, Record, Status, Verdict
from dibs.core.task_spec import spec_or_default
from dibs.errors import ConfigError, InvalidState, StoreUnavailable
from dibs.stores.contract import Store

if TYPE_CHECKING:
    from dibs.app.handler import Handler


def context() -> Context:
    """The context of the handler that is running."""
    found: Context | None = handler_context.get()
    if found is None:
        raise InvalidState(
            "dibs.context() is for handlers; hand it to a thread of your own, or use asyncio.to_thread"
        )
    return found


class Context(Steps, Waits):
    """The running task, with its steps and waits. `dibs.context()` returns it inside a handler."""

    @classmethod
    def _throwaway(cls, handler: Handler[Any, Any, Any]) -> Context:
        job = Job(new_id(), "", 0, handler.name, handler._options.queue, b"", b"", 1, 1, (), False, False, 1)
        made = cls(handler, job, 0)
        made._holds_slot = False
        return made

    def __repr__(self) -> str:
        return f"<context of {self.name!r} {self.id}, attempt {self.attempt}>"

    @property
    def id(self) -> str:
        return self._job.id

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def queue(self) -> str:
        return self._job.queue

    @property
    def attempt(self) -> int:
        return self._job.attempt

    @property
    def max_attempts(self) -> int:
        return self._job.max_attempts

    @property
    def fence(self) -> int:
        """Grows with every claim in the namespace, so an outside system can refuse a lower one."""
        return self._job.fence

    @property
    def tick(self) -> datetime | None:
        """The time that a schedule made this task for, however late it runs."""
        tick = spec_or_default(self._job.spec).meta.get("tick")
        return None if tick is None else validation.moment(int(tick))

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt and replay. Inside a step, that step's own."""
        step = self._enclosing_step()
        namespace = self._handler._app._session.namespace
        return derive("effect", namespace, self.id, *([step.name] if step else []))

    @property
    def cancelled(self) -> bool:
        """True after a cancellation, a timeout, a lost lease, or a shutdown's grace."""
        if self._stop is None and not self._refused:
            return False
        self._noticed = True
        return True

    @cached_property
    def results(self) -> dict[str, Any]:
        """The results of the tasks in `after` that completed, by id."""
        return {parent.id: read_result(self._handler._app, parent) for parent in self._completed_parents}

    @cached_property
    def _completed_parents(self) -> list[Record]:
        if not self._job.after:
            return []
        log, session = self._log, self._handler._app._session
        own, *parents = self._journal.ask(lambda: reading.with_results(session, [self.id, *self._job.after]))
        completed = [parent for parent in parents if parent and parent.status is Status.COMPLETED]
        if not (own and own.runs_after_failure):
            return completed
        # A parent's failure that the handler has acted on stands, even if the parent has been replayed since.
        call = Call("after:parents", 0, None, None, 0)
        if before := log.stored_failure(call):
            return [parent for parent in completed if parent.id not in before.tasks]
        if failed := {p.id: (p.status, "", "") for p in parents if p and p.status is not Status.COMPLETED}:
            message = f"{len(failed):,} of its parents did not complete"
            log.record(call, Failure(tasks=failed, type="TaskFailed", message=message))
        return completed

    def log(self, /, message: object, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history."""
        line, request = history.encode_line(message, level, data), new_id()
        self._note(lambda store: store.log(self.id, self._job.token, request, line))

    def progress(self, done: float, total: float | None = None) -> None:
        """Each call is one write, so report a long loop every so often."""
        validation.number("done", done)
        if total is not None:
            validation.number("total", total)
        data = codec.PLAIN.encode([done, total], "progress", 1_000)
        self._note(lambda store: store.progress(self.id, self._job.token, data))

    async def alog(self, /, message: object, level: str = "info", **data: Any) -> None:
        """As `log`, for coroutines."""
        await self._in_store_thread(lambda: self.log(message, level, **data))

    async def aprogress(self, done: float, total: float | None = None) -> None:
        """As `progress`, for coroutines."""
        await self._in_store_thread(self.progress, done, total)

    def _note(self, write: Callable[[Store], Verdict]) -> None:
        """A note is not worth failing or holding up the attempt for."""
        for _ in range(2 if self._holds_slot and not self._refused else 0):
            with contextlib.suppress(StoreUnavailable, ConfigError):
                self._refused = write(self._handler._app._session.store) is not Verdict.OK
                return
