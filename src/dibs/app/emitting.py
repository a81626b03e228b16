"""`Context.emit`, and the moments in a run at which its chunks count or are withdrawn."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from dibs.app.calls import Call
from dibs.app.run import Run
from dibs.app.stream_parts import OPEN, StreamParts
from dibs.client.results import handler_context
from dibs.core import codec
from dibs.core.exchange import Outcome
from dibs.core.records import Kind
from dibs.core.writes import Write
from dibs.errors import InvalidState

if TYPE_CHECKING:
    import asyncio

_opening = threading.Lock()


class Emitting(Run):
    """The methods of `Context` that write the task's stream."""

    _parts: StreamParts | None = None  # It is made on first use.
    _stretch = "start"  # the latest call that the handler's own code has passed, and whether it raised
    _has_gone_on = False  # This run has stored a checkpoint, so what follows may differ from earlier runs.
    # Where the handler was called: in this asyncio task, or else on this thread.
    _task: asyncio.Task[Any] | None = None  # It is set only while the coroutine may be cancelled.
    _thread = 0

    def emit(self, value: Any) -> None:
        """Add a chunk to the task's stream, which `TaskRef.stream` reads. This does not wait for the store.

        `value` is a JSON value, a dataclass or a model. If the code that emitted it fails and runs again,
        readers get a reset that withdraws it. Raises `TooLarge` for a value over `max_result` or past
        1,000,000 chunks or 256 MB in one run, and `InvalidState` in a bulk handler.
        """
        self._emit(value)
        writer = self._journal.writer
        # A thread that is far ahead of the store is slowed down. An event loop is never blocked.
        if writer.shared.is_full and not _running_loop():
            writer.flush()

    async def aemit(self, value: Any) -> None:
        """Do as `emit` does, but pause while the worker is far ahead of the store. Raises as `emit` does."""
        self._emit(value)
        writer = self._journal.writer
        if writer.shared.is_full and (last := writer.last):
            await self._await_write(last)

    def _emit(self, value: Any) -> None:
        parts = self._parts or self._open_parts()
        data = codec.encode_sent(value, "chunk", self._handler._app._session.max_result)
        in_flight = self._failure_log.in_flight
        step = self._enclosing_step() or (self._step_of_thread() if in_flight else None)
        while step and step not in in_flight:  # This code has outlived the step that started it.
            if step.failure:
                return
            step = step.outer
        if step:
            parts.emit_in_step(step, data)
            return
        if self._has_ended or (self._suspended and self._is_leaving()):
            return
        stretch = self._stretch if self._is_own_code(_current_task()) else None
        if parts.emit_outside(data, stretch, not self._has_gone_on):
            self._journal.repeats.has_output = True

    def _is_own_code(self, task: object) -> bool:
        """Whether this is the handler itself, as opposed to a thread or an asyncio task that it started."""
        return task is self._task if task else threading.get_ident() == self._thread

    def _is_own_call(self, call: Call) -> bool:
        return not call.outer and (call.task is self._task if call.task else call.thread == self._thread)

    def _settle(self, parts: StreamParts) -> None:
        for call in self._failure_log.in_flight.copy():
            if self._is_own_call(call):
                parts.ends_at(self._stretch, call.name)
                parts.settle(None)
                return
        parts.settle(self._stretch)

    def _open_parts(self) -> StreamParts:
        if self._handler._bulk:
            raise InvalidState("emit: a bulk handler has no stream; enqueue an ordinary task for that work")
        self._open_journal()
        with _opening:
            self._parts = self._parts or StreamParts(self._journal, self._job.fence)
            return self._parts

    def _step_of_thread(self) -> Call | None:
        """Guess the step of a thread that lacks the handler's context variables, such as a library's.

        It is the one step that the handler is in, if it is in only one.
        """
        if handler_context.get() is self:
            return None
        running = [call for call in self._failure_log.in_flight.copy() if call.began]
        innermost = [call for call in running if not any(other.outer is call for other in running)]
        if len(innermost) == 1 and any(call.task or call.thread == self._thread for call in running):
            return innermost[0]
        return None

    def _resumed(self) -> None:
        if self._journal.records(OPEN):
            self._open_parts().withdraw_failed()

    def _try_began(self, call: Call) -> None:
        if self._parts:
            self._parts.failed(call)
            self._parts.withdraw_failed()
            if self._is_own_call(call):
                self._parts.add_doubtful(self._stretch, call.name)
                self._parts.ends_at(self._stretch, call.name)

    def _try_failed(self, call: Call) -> None:
        if self._parts:
            self._parts.failed(call)

    def _before_transaction(self) -> None:
        # Inside the transaction, these writes could be rolled back after the run had counted on them.
        if self._parts:
            self._settle(self._parts)

    def _transaction_began(self, call: Call) -> None:
        (self._parts or self._open_parts()).hold(call)

    def _checkpoint(self, step: Call | None, write: Write) -> None:
        super()._checkpoint(step, write)
        self._has_gone_on = True
        if self._parts:
            if not self._journal.writer.is_bypassed:
                self._settle(self._parts)
            if step:
                self._parts.seal(step, write)

    def _end_returned(self, call: Call) -> None:
        super()._end_returned(call)
        if self._is_own_call(call):
            self._stretch = call.name
        if self._parts:
            self._parts.stored(call)

    def _skipped(self, step: str, task: asyncio.Task[Any] | None) -> None:
        super()._skipped(step, task)
        if self._is_own_code(task):
            self._stretch = step

    def _end_raised(self, call: Call, error: BaseException) -> None:
        super()._end_raised(call, error)
        if self._is_own_call(call):
            self._stretch = call.failure_name
        if self._parts:
            # The store may have refused the step, or have stored it just as it was cancelled.
            is_stored = self._aborted or self._journal.find(call.name)
            self._parts.stored(call) if is_stored else self._parts.failed(call)

    def _run_ending(self, outcome: Outcome) -> None:
        super()._run_ending(outcome)
        # No later run will find the records of these parts.
        if self._parts and outcome.kind in (Kind.COMPLETED, Kind.CONTINUED):
            self._parts.withdraw_unfinished()
            self._parts.add_doubtful(self._stretch, "return")


def _running_loop() -> Any:
    """Return this thread's event loop or None, without importing asyncio for a program that has none."""
    module = sys.modules.get("asyncio")
    return module and module._get_running_loop()


def _current_task() -> object:
    module = sys.modules.get("asyncio")
    return module and (loop := module._get_running_loop()) and module.current_task(loop)
