"""One call of a step or wait, and which exceptions can be traced back to its failure."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from dibs.app import causes
from dibs.app.stored_exceptions import StoredException
from dibs.core.records import SECOND, Permit, Status
from dibs.core.step_info import StepDetails, encode_info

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


class Call:
    """One call of a step or wait. If it fails, the handler may make another call under the same name."""

    # Most calls return at once, so what they do not need is left to these defaults.
    began = 0.0  # When its function was first called, by `time.monotonic`. It stays 0 if it was not.
    in_coroutine = False  # Its function is a coroutine that is being awaited.
    failure: Failure | None = None
    info = b""  # This is stored with its failure, as `Step.info`.
    # For a cancelled call, this and `sibling_errors` suggest why. It is the exception that the handler was
    # handling at its next call.
    handled: BaseException | None = None
    differences: Sequence[str] = ()  # How the exception rebuilt from the store differs from the original.
    # The rest is for a step that has options.
    own_tries = 1  # How often its function has been called, in this run and earlier ones.
    latest_error: tuple[str, str] | None = None  # the type and message
    trying = ""  # the name of the record that counts those tries
    permit: Permit | None = None  # the one that it holds, with its cost as corrected
    timeout: float | None = None
    deadline = math.inf  # when the current try times out
    noticed_timeout = False  # Its function has read `cancelled` as true, so it may have returned early.

    def __init__(
        self,
        name: str,
        earlier_calls: int = 0,
        outer: Call | None = None,
        task: asyncio.Task[object] | None = None,
    ) -> None:
        self.name = name  # This includes the kind, as in "step:card".
        self.earlier_calls = earlier_calls  # How many calls of this name had failed before.
        self.outer = outer  # The step that this call is nested in.
        self.task = task
        self.cancel_requests = task.cancelling() if task else 0  # as of when the call began
        self.thread = threading.get_ident()

    @cached_property
    def nested(self) -> list[Call]:
        return []

    @cached_property
    def errors(self) -> list[BaseException]:
        """The exceptions that stand for the failure."""
        return []

    @cached_property
    def sibling_errors(self) -> list[BaseException]:
        """The exceptions that other calls raised while this one was running."""
        return []

    def details(self, error: tuple[str, str] | None = None) -> bytes:
        """Return the `Step.info` of a call that has just ended."""
        if not self.began:
            return b""
        duration = int((time.monotonic() - self.began) * SECOND)
        return encode_info(StepDetails(duration, self.own_tries, error or self.latest_error))

    def is_past_timeout(self) -> bool:
        """Whether the current try of this step, or of one that it is nested in, has timed out."""
        return time.monotonic() >= self.deadline or (self.outer is not None and self.outer.is_past_timeout())

    @property
    def failure_name(self) -> str:
        """The name under which this call's failure is stored, among the task's steps."""
        return f"failed:{self.earlier_calls}:{self.name}"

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
