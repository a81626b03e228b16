"""The tries of a step that has options: counting them, waiting between them, and holding its permit.

While a step with `max_attempts` is under way, a record named `trying:` holds its count. That is stored before
each try, so that a crash cannot lose one, and again after one that failed. It is deleted when the step ends,
with a value or not. So if the task is retried because of the step, the step has all of its tries again.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

from dibs.app import causes
from dibs.app.calls import Call
from dibs.app.control import BackingOff, Fatal, GiveBack, Retry, Snooze, StepInterrupted
from dibs.app.permits import Permits
from dibs.app.retry_on import may_retry
from dibs.app.step_options import ResolvedStepOptions
from dibs.app.suspending import Suspending
from dibs.core import codec
from dibs.core.records import DUE_EDITED, SECOND, Permit, Step
from dibs.core.step_info import TRYING, read_info
from dibs.core.writes import NewStep, Write
from dibs.errors import InvalidTask

# A backoff up to this long is waited for in place, which costs less than running the handler again.
_SHORT_BACKOFF = 1.0
_LONGEST_MESSAGE = 1_000
_RUNNING = b"null"  # The record's value during a try. After one, it is the backoff in microseconds.


class Tries:
    """Runs one call of a step until it has a value, or an error for the handler."""

    def __init__(self, run: Suspending, permits: Permits, call: Call, options: ResolvedStepOptions) -> None:
        self._run = run
        self._permits = permits
        self._call = call
        self._options = options
        self._due = 0.0  # when the next try may begin, by `time.monotonic`
        self._backoff = 0.0  # the seconds of it that were left when that was worked out
        self._is_trying = False
        self._permit = Permit(call.name, options.rules, options.cost) if options.rules else None

    def run(self, try_once: Callable[[], Step]) -> Step:
        run, call = self._run, self._call
        try:
            self._resume()
            while True:
                if self._backoff > 0:
                    run._wait_or_suspend(call, self._suspension(), self._is_due)
                if run._must_give_back(call):
                    run._suspend(call, GiveBack())
                try:
                    if self._permit:
                        self._permits.acquire(call, self._permit)
                    if counted := self._begin_try():
                        run._journal.write(counted)
                    return try_once()
                except BaseException as error:
                    if not (failed := self._plan_next_try(error)):
                        raise
                finally:
                    self._release()
                run._journal.write(failed)
        except BaseException as error:
            self._give_up(error)
            raise

    async def arun(self, try_once: Callable[[], Awaitable[Step]]) -> Step:
        run, call = self._run, self._call
        try:
            self._resume()
            while True:
                if self._backoff > 0:
                    await run._await_or_suspend(call, self._suspension(), self._is_due)
                if run._must_give_back(call):
                    await run._asuspend(call, GiveBack())
                try:
                    if self._permit:
                        await self._permits.aacquire(call, self._permit)
                    if counted := self._begin_try():
                        await run._journal.awrite(counted)
                    return await try_once()
                except BaseException as error:
                    if not (failed := self._plan_next_try(error)):
                        raise
                finally:
                    self._release()
                await run._journal.awrite(failed)
        except BaseException as error:
            self._give_up(error)
            raise

    def _resume(self) -> None:
        """Take up the count where an earlier run left it."""
        call, options, journal = self._call, self._options, self._run._journal
        self._refuse_held_limits()
        call.timeout, call.own_tries = options.timeout, 0
        name = f"{TRYING}{call.earlier_calls}:{call.name}"
        stored = journal.find(name)
        journal.release(name)
        if stored or options.max_attempts:
            call.trying = name
        if not (stored and (details := read_info(stored.info))):
            return
        since = max(journal.time() - stored.at, 0)
        call.began = time.monotonic() - (details.duration + since) / SECOND
        call.own_tries, call.latest_error = details.tries, details.error
        if stored.value != _RUNNING:
            edited = any(signal.position > stored.position for signal in journal.records(DUE_EDITED))
            self._set_backoff(0 if edited else (int(stored.value) - since) / SECOND)
            return
        cut_short = f"try {details.tries} was cut short, as by a crash or the task's timeout"
        call.latest_error = StepInterrupted.__name__, cut_short
        if options.max_attempts and details.tries >= options.max_attempts:
            raise StepInterrupted(f"{call.label} has no tries left: {cut_short}, and may have had effects")

    def _refuse_held_limits(self) -> None:
        outer, keys = self._call.outer, {rule.key for rule in self._options.rules}
        while outer and keys:
            if outer.permit and (held := keys.intersection(rule.key for rule in outer.permit.limits)):
                raise InvalidTask(
                    f"limit: {self._call.label} is inside {outer.label}, which already holds {min(held)!r}, "
                    "so it could wait for ever; give that limit to only one of them"
                )
            outer = outer.outer

    def _set_backoff(self, seconds: float) -> None:
        self._backoff = seconds if self._run._has_claim else 0  # A direct call does not sleep either.
        self._due = time.monotonic() + seconds

    def _is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _suspension(self) -> BackingOff | None:
        if self._run._may_wait_in_place(self._backoff, _SHORT_BACKOFF):
            return None
        return BackingOff(self._call.name, round(self._backoff * SECOND))

    def _begin_try(self) -> Write | None:
        """Count a try, and return the write that must be stored before it, if there is one."""
        call = self._call
        self._run._check_may_start(call)
        call.began = call.began or time.monotonic()
        call.own_tries += 1
        call.permit, self._is_trying = self._permit, True
        return self._record(_RUNNING) if call.trying else None

    def _release(self) -> None:
        # A step that was cancelled while it asked may have been granted its permit all the same.
        if self._permit and (self._call.permit or self._call.is_being_cancelled):
            self._permits.release(self._permit)
        self._call.permit = None

    def _plan_next_try(self, error: BaseException) -> Write | None:
        """Return the write that records a failed try, or None if the error is for the handler."""
        run, call, options = self._run, self._call, self._options
        leaves = causes.leaves(error)
        if not (
            self._is_trying
            and call.own_tries < (options.max_attempts or 1)
            and isinstance(error, Exception)
            and run._is_own_failure(call, error)
            and not (call.is_being_cancelled or (run._has_ended and not call.outer))
            and not any(isinstance(leaf, Fatal | Snooze) for leaf in leaves)
            and may_retry(error, options.retry_on, call.label)
        ):
            return None
        delay = error._delay if isinstance(error, Retry) else None
        if delay is None:
            delay = round(options.backoff.delay(call.own_tries) * SECOND)
        self._is_trying = False
        self._set_backoff(delay / SECOND)
        call.latest_error = type(error).__name__, codec.printable(codec.message_of(error), _LONGEST_MESSAGE)
        write = self._record(b"%d" % delay)
        write.forget += run._failure_log.restart(call, error)
        return write

    def _give_up(self, error: BaseException) -> None:
        """Bring the count up to date for a step that has ended with no value, or has suspended the task."""
        run, call = self._run, self._call
        if not call.trying:
            return
        # A snooze uses none of a task's attempts, and nor does a shutdown if it has more than one.
        is_shutdown = run._stop == "shutdown" and (self._options.max_attempts or 0) > 1
        if self._is_trying and (is_shutdown or isinstance(error, Snooze)):
            call.own_tries -= 1
            run._journal.writer.post(self._record(b"0"))
        elif run._aborted or run._is_own_failure(call, error):
            write = run._journal.new_write()
            write.forget.append(call.trying)
            run._journal.writer.post(write)

    def _record(self, value: bytes) -> Write:
        write, name = self._run._journal.new_write(), self._call.trying
        write.forget.append(name)
        write.steps.append(NewStep(name, value, self._call.details()))
        return write
