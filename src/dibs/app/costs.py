"""`set_cost`: correcting what a step or a task has taken from its limits."""

from __future__ import annotations

from collections.abc import Sequence

from dibs.app.calls import Call
from dibs.app.run import Run
from dibs.client import reading
from dibs.core import validation
from dibs.core.records import Permit, Rule
from dibs.errors import InvalidState


class Costs(Run):
    """The methods of `Context` that correct a cost."""

    _task_limits: Sequence[Rule] | None = None  # They are read when first needed.
    _corrected_cost: float | None = None

    def set_cost(self, actual: float) -> None:
        """Correct the cost of the limited step that this is called in, or else that of the task.

        The difference is taken from each limit's rate, or given back. A later call replaces this one, and a
        resumed run does not repeat it. Raises `InvalidState` if neither has a limit.
        """
        actual = validation.number("cost", actual)
        if not self._has_claim:
            return
        if self._members is not None:
            raise InvalidState("set_cost: each task of a bulk call has its own cost; use ctx.members")
        if step := self._limited_step():
            assert step.permit
            limits, charged = step.permit.limits, step.permit.cost
            step.permit = Permit(step.name, limits, actual)
        elif limits := tuple(self._own_limits()):
            if self._is_repeat():
                return
            charged = self._job.cost if self._corrected_cost is None else self._corrected_cost
            self._corrected_cost = actual
        else:
            raise InvalidState(
                "set_cost: this task has no limit, and this is not inside a step that has one; to correct a "
                "step's cost, call it inside that step's function"
            )
        if actual != charged:
            write = self._journal.new_write()
            write.corrections = [(rule.key, actual - charged) for rule in limits]
            self._journal.post(write)

    async def aset_cost(self, actual: float) -> None:
        """Correct the cost of the limited step that this is called in, or else that of the task.

        The difference is taken from each limit's rate, or given back. A later call replaces this one, and a
        resumed run does not repeat it. Raises `InvalidState` if neither has a limit.
        """
        if self._has_claim and self._task_limits is None and not self._limited_step():
            await self._in_store_thread(self._own_limits)
        self.set_cost(actual)

    def _limited_step(self) -> Call | None:
        step = self._enclosing_step()
        while step and not step.permit:
            step = step.outer
        return step

    def _own_limits(self) -> Sequence[Rule]:
        """Return the limits that the task was stored with, which need not be those of its handler."""
        if self._task_limits is None:
            self._open_journal()
            session = self._handler._app._session
            (record,) = self._journal.ask(lambda: reading.fetch(session, [self._job.id], slim=True))
            self._task_limits = (record.limits if record else None) or ()
        return self._task_limits
