"""The steps and waits of a run that ended without a value, so that later runs take the same branches.

A failure is stored only once the handler has shown that it carries on, by calling another step or wait. It
is stored as a step named `failed:<tries>:<name>`. If the attempt later fails because of it, the outcome
deletes that record, and so the retry calls the function again.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from dibs.app import causes, stored_exceptions
from dibs.app.control import Diverged
from dibs.app.journal import Journal
from dibs.app.stored_exceptions import StoredException
from dibs.core import codec
from dibs.core.records import Status
from dibs.errors import InvalidTask

if TYPE_CHECKING:
    import asyncio


class Failure(Struct, omit_defaults=True):
    """What is stored about one call that ended without a value. One of the first three is set."""

    error: StoredException | None = None
    cancelled_after: float | None = None  # seconds into its run
    tasks: Mapping[
        str, tuple[Status, str, str]
    ] = {}  # gathered tasks that failed: status, error type, message
    type: str = ""  # with `message`, what people are shown
    message: str = ""
    # Its place in the order of the run: the last step whose value came before it, and a count of failures.
    after: str = ""
    index: int = 0
    attempt: int = 0
    next_call: str = ""  # the record name of the call that its thread or asyncio task made next
    inner: list[str] = []  # the records of nested steps that caused it


@dataclass(eq=False)
class Call:
    """One call of a step or wait. A name whose call failed may be called again."""

    name: str  # with its kind, as in "step:card"
    tries: int = 0  # how often the name had failed before
    outer: Call | None = None  # the step that it is nested in
    task: asyncio.Task[object] | None = None
    cancel_requests: int = 0  # how often the task had been cancelled when the call began
    thread: int = field(default_factory=threading.get_ident)
    in_coroutine: bool = False  # its function is a coroutine, and is under way
    nested: list[Call] = field(default_factory=list)
    failure: Failure | None = None
    errors: list[BaseException] = field(default_factory=list)  # the objects that the handler was given
    handled: BaseException | None = None  # what the handler was dealing with at its next call
    siblings: list[BaseException] = field(default_factory=list)  # errors of others while it was in flight
    differences: list[str] = field(default_factory=list)  # between its rebuilt exception and the original

    @property
    def record_name(self) -> str:
        return f"failed:{self.tries}:{self.name}"

    @property
    def label(self) -> str:
        kind, _, name = self.name.partition(":")
        return f"the {kind} {name!r}"

    @property
    def is_being_cancelled(self) -> bool:
        return self.task is not None and self.task.cancelling() > self.cancel_requests


class FailureLog:
    """Thread-safe, since a handler may run steps on several threads."""

    def __init__(self, journal: Journal, attempt: int) -> None:
        self._journal = journal
        self._attempt = attempt
        self._began = time.monotonic()
        self._lock = threading.RLock()
        self._storing = threading.Lock()
        self._taken: dict[str, Call] = {}
        self._spent: set[str] = set()  # the records that a new call of the same name goes past
        self._failed: list[Call] = []
        self._unstored: list[Call] = []
        self._unfollowed: list[Call] = []  # failed, and its thread or asyncio task has made no call since
        # By enclosing step: the calls that have failed since any other began there.
        self._newest: dict[Call | None, list[Call]] = {}
        self._last_value = ""
        self.in_flight: set[Call] = set()

    def open(self, name: str, outer: Call | None, task: asyncio.Task[object] | None) -> Call:
        """Reserve the name. Raises `Diverged` if the handler has left the branch that it took before."""
        with self._lock:
            tries = next(n for n in itertools.count() if f"failed:{n}:{name}" not in self._spent)
            call = Call(name, tries, outer, task, task.cancelling() if task else 0)
            if self._taken.setdefault(name, call) is not call:
                raise InvalidTask(f"name: {call.label} is used twice in one run; give each its own name")
            if not (outer and outer.is_being_cancelled):  # Cleaning up after that is not carrying on.
                for last in self._newest.pop(outer, ()):
                    last.errors += _wrappers_of(last)
            self._unfollowed = [last for last in self._unfollowed if not _follow(last, call)]
            self.in_flight.add(call)
            if outer:
                outer.nested.append(call)
        return call

    def stored_failure(self, call: Call) -> Failure | None:
        """How the same call failed in an earlier run, if it did."""
        step = self._journal.find(call.record_name)
        try:
            return msgspec.json.decode(step.value, type=Failure) if step else None
        except codec.UNREADABLE as error:
            raise Diverged(f"the stored failure of {call.label} cannot be read: {error}; {_AFRESH}") from None

    def repeat(self, call: Call, failure: Failure) -> BaseException | None:
        """Take a stored failure as this call's ending, and return its exception if it has one."""
        error = None
        if failure.error:
            try:
                error, call.differences = stored_exceptions.rebuild(failure.error)
            except Exception as cause:
                raise Diverged(f"the {failure.type} of {call.label} cannot be rebuilt; {_AFRESH}") from cause
        self._add(call, failure)
        return error

    def record(self, call: Call, failure: Failure) -> None:
        """Note a new failure, to be stored if the handler carries on."""
        with self._lock:
            failure.after, failure.index, failure.attempt = self._last_value, len(self._failed), self._attempt
            self._add(call, failure)
            self._unstored.append(call)

    def returned(self, call: Call) -> None:
        with self._lock:
            self.in_flight.discard(call)
            if call.name.startswith("step:"):
                self._last_value = call.name

    def raised(self, call: Call, error: BaseException, *, record: bool) -> None:
        """End the call, and free its name for another try."""
        with self._lock:
            self.in_flight.discard(call)
            if not (record or call.failure):
                return
            call.errors.append(error)
            if call.failure is None:
                cancelled = causes.is_cancellation(error) and call.is_being_cancelled
                failure = self._cancellation() if cancelled else _failure_of(error)
                failure.inner = _records_of(_behind(error, _nested_in(call)) + self._newest.pop(call, []))
                self.record(call, failure)
            if not causes.is_cancellation(error):
                for other in self.in_flight:
                    other.siblings.append(error)
            self._newest.setdefault(call.outer, []).append(call)
            # Another try of this step is like a retry: it meets the nested failures that it got past.
            self._spent.difference_update(inner.record_name for inner in _nested_in(call))
            self._spent.update(_records_of([call]))
            for ended in (call, *_nested_in(call)):
                if self._taken.get(ended.name) is ended:
                    del self._taken[ended.name]

    def being_cancelled(self, outer: Call | None) -> list[Call]:
        """The calls in this step, or in none, that a cancellation has not yet ended."""
        with self._lock:
            return [c for c in self.in_flight if c.is_being_cancelled and c.outer is outer and not c.failure]

    def note_cancellations(self, outer: Call | None) -> None:
        """A handler can cancel a task and go on, before the cancellation has reached the call inside it."""
        with self._lock:
            for call in self.being_cancelled(outer):
                self.record(call, self._cancellation())

    @property
    def has_unstored(self) -> bool:
        return bool(self._unstored)

    def store(self) -> None:
        """Store the failures noted so far. A concurrent caller also waits until they are stored."""
        with self._storing:
            for call in list(self._unstored):
                self._journal.save(call.record_name, msgspec.json.encode(call.failure))
                with self._lock:
                    self._unstored = [other for other in self._unstored if other is not call]

    def discard_unstored(self) -> None:
        with self._lock:
            self._unstored = []

    def records_behind(self, error: BaseException) -> tuple[str, ...]:
        """The records to delete when an attempt ends with this error, so that a retry tries them again."""
        return tuple(_records_of(_behind(error, list(self._failed))))

    def is_left_over(self, error: BaseException) -> bool:
        """Whether the error comes only from failures that other attempts stored."""
        attempts = {call.failure.attempt for call in _behind(error, list(self._failed)) if call.failure}
        return bool(attempts) and self._attempt not in attempts

    def check_ending(self, error: BaseException | None) -> None:
        """Raise `Diverged` if the handler returned or raised where an earlier run made another call."""
        for last in self._unfollowed:
            if _expects_call(last) and (error is None or causes.overlap(last.errors, causes.chain(error))):
                raise _took_another_branch(last) from error

    def _add(self, call: Call, failure: Failure) -> None:
        with self._lock:
            call.failure = failure
            self._failed.append(call)
            self._unfollowed.append(call)

    def _cancellation(self) -> Failure:
        return Failure(cancelled_after=time.monotonic() - self._began, type="CancelledError")


_AFRESH = "replay it with fresh=True to run every step again"


def _failure_of(error: BaseException) -> Failure:
    stored = stored_exceptions.store(error)
    return Failure(stored, type=type(error).__name__, message=stored.message)


def _nested_in(call: Call) -> list[Call]:
    return [one for inner in call.nested for one in (inner, *_nested_in(inner))]


def _wrappers_of(call: Call) -> list[BaseException]:
    """What was raised in place of the call's exception before any other call began, even with no `from`."""
    task = call.task
    raised = [sys.exception(), task.exception() if task and task.done() and not task.cancelled() else None]
    found = [one for error in raised if error is not None for one in causes.chain(error)]
    return [one for one in found if causes.overlap(call.errors, causes.chain(one))]


def _follow(last: Call, call: Call) -> bool:
    """Relate a new call to one that failed before it. Returns whether it is the handler's reaction."""
    assert last.failure
    handled = sys.exception()
    if last.failure.cancelled_after is not None:
        # While the cancellation itself is unwinding, the error that caused it is not yet known.
        last.handled = None if causes.is_cancellation(handled) else handled
        return last.handled is handled
    if last.task is not call.task or (call.task is None and last.thread != call.thread):
        return False
    if last.outer is call.outer and (handled is None or causes.overlap(last.errors, causes.chain(handled))):
        if _expects_call(last) and last.failure.next_call != call.record_name:
            raise _took_another_branch(last)
        last.failure.next_call = call.record_name
    return True


def _expects_call(last: Call) -> bool:
    """An exception that was rebuilt inexactly is trusted only if the handler reacts to it as before."""
    return bool(last.differences and last.failure and last.failure.next_call)


def _took_another_branch(last: Call) -> Diverged:
    assert last.failure
    kind, name = last.failure.next_call.split(":", 3)[2:]
    return Diverged(
        f"after {last.label} raised {last.failure.type}, an earlier run went on to the {kind} {name!r}, but "
        f"this one did not. The exception is rebuilt from the store, and {'; '.join(last.differences[:3])}. "
        f"Read such details inside the step, and raise a plain exception. Mend the handler and replay, or "
        f"{_AFRESH}"
    )


def never_cancelled(call: Call, waited: float) -> Diverged:
    return Diverged(
        f"{call.label} was cancelled in an earlier run, but nothing cancelled it in {waited:.0f} s of this "
        f"one. A resumed handler must cancel the same calls; {_AFRESH}"
    )


def _records_of(calls: list[Call]) -> list[str]:
    names = (name for call in calls if call.failure for name in (call.record_name, *call.failure.inner))
    return list(dict.fromkeys(names))


def _behind(error: BaseException, calls: list[Call]) -> list[Call]:
    """Those of the calls whose failures led to the error."""
    blamed = {id(one) for one in causes.blamed(error)}
    found = []
    for call in calls:
        if call.failure is None:
            continue
        linked = list(call.errors)
        if call.failure.cancelled_after is not None and call.task and call.task.cancelled():
            # Another task cancelled it, so it is blamed along with the error that made that task do so.
            linked += causes.blamed(call.handled) if call.handled else call.siblings
        if not blamed.isdisjoint(map(id, linked)):
            found.append(call)
    return found
