"""Log lines and progress. Neither is worth holding up a task for, so an outage drops them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from dibs.app.run import Run
from dibs.client import history
from dibs.client.write_batches import PendingWrite
from dibs.core import codec, validation
from dibs.core.exchange import Outcome
from dibs.core.records import Kind


class Notes(Run):
    """The methods of `Context` that report on the task."""

    def log(self, /, message: object, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields.

        The line is stored before the task's next step or its outcome, or dropped if the store cannot be
        reached. A resumed run does not repeat the lines that came before its stored steps and waits. Raises
        `InvalidTask` unless `level` is "debug", "info", "warning", "error" or "critical".
        """
        line = history.encode_line(message, level, data)
        if part := self._post_line(line, is_async=False):
            part.owner.wait(part)

    async def alog(self, /, message: object, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields.

        The line is stored before the task's next step or its outcome, or dropped if the store cannot be
        reached. A resumed run does not repeat the lines that came before its stored steps and waits. Raises
        `InvalidTask` unless `level` is "debug", "info", "warning", "error" or "critical".
        """
        if part := self._post_line(history.encode_line(message, level, data), is_async=True):
            await self._await_write(part)

    def progress(self, done: float, total: float | None = None) -> None:
        """Report how far the task has got, which `Task.progress` then shows.

        Each call waits for a write, which is dropped if the store cannot be reached, so report a long loop
        only now and then. Raises `InvalidTask` for a number that is negative or not finite.
        """
        for part in self._post_progress(done, total, send_here=True):
            part.owner.wait(part)

    async def aprogress(self, done: float, total: float | None = None) -> None:
        """Report how far the task has got, which `Task.progress` then shows.

        Each call waits for a write, which is dropped if the store cannot be reached, so report a long loop
        only now and then. Raises `InvalidTask` for a number that is negative or not finite.
        """
        for part in self._post_progress(done, total, send_here=False):
            await self._await_write(part)

    def _noted_tasks(self) -> Sequence[Notes]:
        """The tasks that a line or progress is written to. A bulk call has several."""
        return (self,)

    def _post_line(self, line: bytes, is_async: bool) -> PendingWrite | None:
        """Queue a line, and return the write if the caller should wait for it.

        A caller that finds the writer idle waits. So where a task runs alone, as one does after a crash, its
        last line is stored before the next crash. In a busy process, a task's lines share one write.
        """
        awaited = None
        for run in self._noted_tasks():
            if run._is_repeat():
                run._journal.repeats.hold(line)
                continue
            writer = run._journal.writer
            if writer.last and writer.extend_last(line):
                continue
            write = run._journal.new_write()
            write.lines.append(line)
            waits = not writer.shared.is_busy and (is_async or self._job.suspect or not _is_on_event_loop())
            part = writer.post(write, optional=True, send_here=waits and not is_async)
            if waits or writer.shared.is_full:
                awaited = part
        return awaited

    def _post_progress(self, done: float, total: float | None, send_here: bool) -> list[PendingWrite]:
        validation.number("done", done)
        if total is not None:
            validation.number("total", total)
        data, parts, runs = codec.PLAIN.encode([done, total], "progress", 1_000), [], self._noted_tasks()
        for run in runs:
            run._open_journal()
            write = run._journal.new_write()
            write.progress = data
            parts.append(
                run._journal.writer.post(write, optional=True, send_here=send_here and len(runs) == 1)
            )
        return parts

    def _run_ending(self, outcome: Outcome) -> None:
        repeats = self._journal.repeats
        went_another_way = repeats.is_repeating and outcome.kind is not Kind.SUSPENDED
        if repeats.held_lines and went_another_way and self._stop is None:
            write = self._journal.new_write()
            write.lines += repeats.held_lines
            self._journal.writer.post(write, optional=True)
        super()._run_ending(outcome)


def _is_on_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None
