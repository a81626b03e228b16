"""One call of a step or wait, and which exceptions can be traced back to its failure."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from dibs.app import causes
from dibs.app.stored_exceptions import StoredException
from dibs.core.records import Status

if TYPE_CHECKING:
    import asyncio


class Failure(Struct, omit_defaults=True):
    """What is stored about a call that ended without a value. One of the first three fields is set."""

    error: StoredException | None = None
    cancelled_after: float | None = None  # The handler cancelled it this many seconds into the run.
    # The awaited tasks that failed, each with its status, error type and error message.
    tasks: Mapping[str, tuple[Status, str, str]] = {}
    # These two are shown to people who inspect the task.
    type: str = ""
    message: str = ""
    # These two order it in its run: the last step that had returned, and how many calls had failed.
    after: str = ""
    index: int = 0
    attempt: int = 0
    next_call: str = ""  # The `failure_name` of the call that the same thread or asyncio task made next.
    inner: list[str] = []  # The `failure_name` of each nested step whose failure caused this one.


@dataclass(eq=False)
class Call:
    """One call of a step or wait. If it fails, the handler may make another call under the same name."""

    name: str  # This includes the kind, as in "step:card".
    tries: int = 0  # How many calls of this name had failed before.
    outer: Call | None = None  # The step that this call is nested in.
    task: asyncio.Task[object] | None = None
    cancel_requests: int = 0  # How many times `task` had been cancelled when the call began.
    thread: int = field(default_factory=threading.get_ident)
    in_coroutine: bool = False  # Its function is a coroutine that is being awaited.
    nested: list[Call] = field(default_factory=list)
    failure: Failure | None = None
    errors: list[BaseException] = field(default_factory=list)  # The exceptions that stand for the failure.
    # For a cancelled call, these two suggest why: the exception that the handler was handling at its next
    # call, and the exceptions that other calls raised while this one was running.
    handled: BaseException | None = None
    sibling_errors: list[BaseException] = field(default_factory=list)
    # How the exception that was rebuilt from the store differs from the original.
    differences: list[str] = field(default_factory=list)

    @property
    def failure_name(self) -> str:
        """The name under which this call's failure is stored, among the task's steps."""
        return f"failed:{self.tries}:{self.name}"

    @property
    def label(self) -> str:
        kind, _, name = self.name.partition(":")
        return f"the {kind} {name!r}"

    @property
    def is_being_cancelled(self) -> bool:
        return self.task is not None and self.task.cancelling() > self.cancel_requests

    @property
    def expected_next_call(self) -> str:
        """The call that the handler must make next, or "" if it is free to choose.

        An exception that was not rebuilt exactly is trusted only if the handler reacts to it as before.
        """
        return self.failure.next_call if self.failure and self.differences else ""

    def descendants(self) -> list[Call]:
        return [one for inner in self.nested for one in (inner, *inner.descendants())]

    def is_in_chain_of(self, error: BaseException) -> bool:
        """Whether the traceback of `error` would show one of this call's exceptions."""
        return causes.overlap(self.errors, causes.chain(error))

    def add_replacement_errors(self) -> None:
        """Count the exceptions that were raised in place of this call's as its own, even with no `from`."""
        task = self.task
        raised = [
            sys.exception(),
            task.exception() if task and task.done() and not task.cancelled() else None,
        ]
        found = [one for error in raised if error is not None for one in causes.chain(error)]
        self.errors += [one for one in found if self.is_in_chain_of(one)]


def blamed_for(error: BaseException, calls: Iterable[Call]) -> list[Call]:
    """Return those of the calls whose failures led to the error."""
    blamed = {id(one) for one in causes.blamed(error)}
    found = []
    for call in calls:
        if call.failure is None:
            continue
        errors = list(call.errors)
        if call.failure.cancelled_after is not None and call.task and call.task.cancelled():
            # Another task cancelled it, so it is blamed along with the error that made that task do so.
            errors += causes.blamed(call.handled) if call.handled else call.sibling_errors
        if not blamed.isdisjoint(map(id, errors)):
            found.append(call)
    return found


def failure_names(calls: Iterable[Call]) -> list[str]:
    """Return the names that the calls' failures are stored under, and those of their nested causes."""
    names = (name for call in calls if call.failure for name in (call.failure_name, *call.failure.inner))
    return list(dict.fromkeys(names))
