"""The steps and waits of a run that ended without a value, kept so that later runs take the same branches.

A failure goes through up to four stages:

1. `raised` notes it in memory. If the handler then simply ends, nothing is stored.
2. `post` saves it as a step named `failed:<earlier calls>:<name>`, once the handler has shown that it carries
   on, by calling another step or wait.
3. On a later run, `stored_failure` finds it, and `adopt_stored_failure` gives its exception without calling
   the function.
4. If an attempt fails because of it, `failures_to_forget` names it. The outcome has the store delete it
   (`Outcome.forget`), so the retry calls the function.
"""

from __future__ import annotations

import sys
import threading
import time
from typing import TYPE_CHECKING

import msgspec

from dibs.app import causes, stored_exceptions
from dibs.app.calls import Call, Failure, blamed_for, failure_names
from dibs.app.control import Diverged
from dibs.app.journal import Journal
from dibs.client.write_batches import PendingWrite
from dibs.core import codec
from dibs.core.writes import NewStep
from dibs.errors import InvalidTask

if TYPE_CHECKING:
    import asyncio

_SKIPPED = Call("")  # It holds the name of each step that needed no call of its own.
_REPLAY_FRESH = "replay it with fresh=True to run every step again"


class FailureLog:
    """The calls and failures of one run. It is thread-safe, since a handler may run steps on threads."""

    def __init__(self, journal: Journal, attempt: int) -> None:
        self._journal = journal
        self._attempt = attempt
        self._began = time.monotonic()
        self.lock = threading.RLock()
        self._storing: PendingWrite | None = None  # the latest write of a failure
        self._names_in_use: dict[str, Call] = {}
        # The `failure_name` of each try that has failed in this run. A new call takes the next number.
        self._past_tries: set[str] = set()
        self._failed: list[Call] = []
        self._unstored: list[Call] = []
        # The failed calls whose thread or asyncio task has made no call since.
        self._awaiting_next_call: list[Call] = []
        # For each enclosing step, or None, the calls that have failed since the last call began there.
        self._just_failed: dict[Call | None, list[Call]] = {}
        self._last_returned = ""
        self.in_flight: set[Call] = set()
        # The async steps whose functions have been called. The attempt does not end before they do.
        self.running: set[Call] = set()

    def open(self, name: str, outer: Call | None, task: asyncio.Task[object] | None) -> Call:
        """Begin a call and reserve its name. Raises `Diverged` if the handler has left its earlier branch."""
        with self.lock:
            earlier_calls = 0
            while self._past_tries and f"failed:{earlier_calls}:{name}" in self._past_tries:
                earlier_calls += 1
            call = Call(name, earlier_calls, outer, task)
            if self._names_in_use.setdefault(name, call) is not call:
                raise InvalidTask(f"name: {call.label} is used twice in one run; give each its own name")
            # The handler is carrying on, unless this call only cleans up inside a cancelled step.
            if self._just_failed and not (outer and outer.is_being_cancelled):
                for failed in self._just_failed.pop(outer, ()):
                    failed.add_replacement_errors()
            if self._awaiting_next_call:
                self._awaiting_next_call = [
                    failed for failed in self._awaiting_next_call if not _note_next_call(failed, call)
                ]
            self.in_flight.add(call)
            if outer:
                outer.nested.append(call)
        return call

    def can_skip(self, name: str) -> bool:
        """Whether a stored step needs no `Call`, since no other call and no failure bears on it."""
        return not (
            self.in_flight
            or self._awaiting_next_call
            or self._just_failed
            or self._unstored
            or name in self._names_in_use
            or (self._journal.has_failures and self._journal.find(f"failed:0:{name}"))
        )

    def skipped(self, name: str) -> None:
        self._names_in_use[name], self._last_returned = _SKIPPED, name

    def stored_failure(self, call: Call) -> Failure | None:
        """Return how the same call failed in an earlier run, if it did."""
        step = self._journal.find(call.failure_name) if self._journal.has_failures else None
        try:
            return msgspec.json.decode(step.value, type=Failure) if step else None
        except codec.UNREADABLE as error:
            raise Diverged(
                f"the stored failure of {call.label} cannot be read: {error}; {_REPLAY_FRESH}"
            ) from None

    def adopt_stored_failure(self, call: Call, failure: Failure) -> BaseException | None:
        """Take a stored failure as this call's ending, and return its exception if it has one."""
        error = None
        if failure.error:
            try:
                error, call.differences = stored_exceptions.rebuild(failure.error)
            except Exception as cause:
                raise Diverged(
                    f"the {failure.type} of {call.label} cannot be rebuilt; {_REPLAY_FRESH}"
                ) from cause
        self._add(call, failure)
        return error

    def record(self, call: Call, failure: Failure) -> None:
        """Note a new failure, to be stored if the handler carries on."""
        with self.lock:
            failure.after, failure.index = self._last_returned, len(self._failed)
            failure.attempt = self._attempt
            call.info = call.details((failure.type, failure.message))
            self._add(call, failure)
            self._unstored.append(call)

    def returned(self, call: Call) -> None:
        with self.lock:
            self.in_flight.discard(call)
            if call.name.startswith("step:"):
                self._last_returned = call.name

    def raised(self, call: Call, error: BaseException, *, record: bool) -> None:
        """End a call that raised. If that counts as a failure, note it and free the name for another try."""
        with self.lock:
            self.in_flight.discard(call)
            if not (record or call.failure):
                return
            call.errors.append(error)
            if call.failure is None:
                cancelled = causes.is_cancellation(error) and call.is_being_cancelled
                failure = self._cancellation() if cancelled else failure_of(error)
                inner = blamed_for(error, call.descendants()) + self._just_failed.pop(call, [])
                failure.inner = failure_names(inner)
                self.record(call, failure)
            if not causes.is_cancellation(error):
                for other in self.in_flight:
                    other.sibling_errors.append(error)
            self._just_failed.setdefault(call.outer, []).append(call)
            self._free_nested(call)
            self._past_tries.update(failure_names([call]))
            if self._names_in_use.get(call.name) is call:
                del self._names_in_use[call.name]

    def restart(self, call: Call, error: BaseException) -> list[str]:
        """Prepare for another try within one call, and return the names of the failures to delete."""
        with self.lock:
            nested = call.descendants()
            names = failure_names(blamed_for(error, nested) + self._just_failed.pop(call, []))
            self._unstored = [other for other in self._unstored if other.failure_name not in names]
            self._awaiting_next_call = [other for other in self._awaiting_next_call if other not in nested]
            self._free_nested(call)
            call.nested.clear()
        for name in names:
            self._journal.release(name)
        return names

    def _free_nested(self, call: Call) -> None:
        # Another try of this step is like a retry. It runs again the nested steps that made it fail, and gets
        # the stored failures of those that it had recovered from.
        for nested in call.descendants():
            self._past_tries.discard(nested.failure_name)
            if self._names_in_use.get(nested.name) is nested:
                del self._names_in_use[nested.name]

    def being_cancelled(self, outer: Call | None) -> list[Call]:
        """Return the calls directly inside `outer` that have been cancelled but have not ended yet."""
        with self.lock:
            return [c for c in self.in_flight if c.is_being_cancelled and c.outer is outer and not c.failure]

    def note_cancellations(self, outer: Call | None) -> None:
        """Record cancellations early, since a handler can go on before the cancelled call has ended."""
        with self.lock:
            for call in self.being_cancelled(outer):
                self.record(call, self._cancellation())

    @property
    def has_unstored(self) -> bool:
        return bool(self._unstored) or (self._storing is not None and not self._storing.done)

    def post(self) -> PendingWrite | None:
        """Start to store the failures noted so far. Once the write that this returns is done, all are."""
        with self.lock:
            for call in self._unstored:
                write = self._journal.new_write()
                write.steps.append(NewStep(call.failure_name, msgspec.json.encode(call.failure), call.info))
                self._storing = self._journal.writer.post(write)
                self._journal.remember_failure(write.steps[0])
            self._unstored = []
            return self._storing

    def discard_unstored(self) -> None:
        with self.lock:
            self._unstored = []

    def failures_to_forget(self, error: BaseException) -> tuple[str, ...]:
        """Return the names of the failures that led to this error. Once deleted, their steps run again."""
        return tuple(failure_names(blamed_for(error, list(self._failed))))

    def comes_from_earlier_attempt(self, error: BaseException) -> bool:
        """Whether the error comes only from failures that earlier attempts stored."""
        attempts = {call.failure.attempt for call in blamed_for(error, list(self._failed)) if call.failure}
        return bool(attempts) and self._attempt not in attempts

    def check_ending(self, error: BaseException | None) -> None:
        """Raise `Diverged` if the handler returned or raised where an earlier run made another call."""
        for failed in self._awaiting_next_call:
            if failed.expected_next_call and (error is None or failed.is_in_chain_of(error)):
                raise _took_another_branch(failed) from error

    def _add(self, call: Call, failure: Failure) -> None:
        with self.lock:
            call.failure = failure
            self._failed.append(call)
            self._awaiting_next_call.append(call)

    def _cancellation(self) -> Failure:
        return Failure(cancelled_after=time.monotonic() - self._began, type="CancelledError")


def failure_of(error: BaseException) -> Failure:
    stored = stored_exceptions.store(error)
    return Failure(stored, type=type(error).__name__, message=stored.message)


def _note_next_call(failed: Call, call: Call) -> bool:
    """Relate a new call to one that failed before it, and return whether it is the handler's reaction.

    Raises `Diverged` if an earlier run reacted with another call.
    """
    assert failed.failure
    handled = sys.exception()
    if failed.failure.cancelled_after is not None:
        # While the cancellation itself is unwinding, the error that caused it is not yet known.
        failed.handled = None if causes.is_cancellation(handled) else handled
        return failed.handled is handled
    if failed.task is not call.task or (call.task is None and failed.thread != call.thread):
        return False
    if failed.outer is call.outer and (handled is None or failed.is_in_chain_of(handled)):
        if failed.expected_next_call not in ("", call.failure_name):
            raise _took_another_branch(failed)
        failed.failure.next_call = call.failure_name
    return True


def _took_another_branch(failed: Call) -> Diverged:
    assert failed.failure
    kind, name = failed.failure.next_call.split(":", 3)[2:]
    return Diverged(
        f"after {failed.label} raised {failed.failure.type}, an earlier run went on to the {kind} {name!r}, "
        "but this one did not. The exception is rebuilt from the store, and "
        f"{'; '.join(failed.differences[:3])}. Read such details inside the step, and raise a plain "
        f"exception. Mend the handler and replay, or {_REPLAY_FRESH}"
    )


def never_cancelled(call: Call, waited: float) -> Diverged:
    return Diverged(
        f"{call.label} was cancelled in an earlier run, but nothing cancelled it in {waited:.0f} s of this "
        f"one. A resumed handler must cancel the same calls; {_REPLAY_FRESH}"
    )


def cannot_be_cancelled(call: Call) -> Diverged:
    return Diverged(
        f"{call.label} was cancelled in an earlier run, but is now a blocking call that nothing can cancel; "
        f"{_REPLAY_FRESH}"
    )
