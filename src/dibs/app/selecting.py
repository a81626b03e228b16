"""`Context.read` and `Context.select`: waits whose endings are stored, as the values of steps are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar, overload

import msgspec

from dibs.app.calls import Call, Failure
from dibs.app.control import Diverged, Unstorable
from dibs.app.events import TIMEOUT, Event, Wanted
from dibs.app.failures import cannot_be_cancelled, failure_of
from dibs.app.refs import decode
from dibs.app.signature import shape_of
from dibs.app.waits import Waits, length_of
from dibs.client.channels import channel_name, position_of
from dibs.core import codec, options, validation
from dibs.core.events import Selected
from dibs.core.model import Task
from dibs.core.options import TaskLike
from dibs.core.records import SIGNAL
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, MessagesExpired, TaskFailed, TooLarge, shown

T = TypeVar("T")

MAX_NAMES = 1_000  # of the signals and channels in one select
MAX_TASKS = 20_000


class _Choice:
    """The checked arguments of a read or a select."""

    def __init__(
        self,
        signals: dict[str, codec.Shape],
        channels: dict[str, codec.Shape],
        tasks: list[TaskLike],
        timeout: Duration | None,
        after: int = 0,
    ) -> None:
        self.shapes = {"signal": signals, "channel": channels}
        self.tasks = tasks
        self.timeout = length_of(timeout)
        self.after = after

    def wanted(self) -> Wanted:
        """Return what to look for. Only a wait that is not over pays for checking the ids of its tasks."""
        ids = list(dict.fromkeys(options.task_ids("tasks", self.tasks)))
        return Wanted(self.shapes["signal"], dict.fromkeys(self.shapes["channel"], self.after), ids)


class Selecting(Waits):
    """The methods of `Context` that wait for a message, or for the first of several events."""

    @overload
    def read(
        self,
        name: str,
        channel: str,
        type: type[T],
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> T:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """

    @overload
    def read(
        self,
        name: str,
        channel: str,
        type: Any = Any,
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> Any:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """

    def read(
        self,
        name: str,
        channel: str,
        type: Any = Any,
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> Any:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """
        check = self._check_choice(_read_choice(channel, type, timeout, after))
        return self._wait("read", name, check).value

    @overload
    async def aread(
        self,
        name: str,
        channel: str,
        type: type[T],
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> T:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """

    @overload
    async def aread(
        self,
        name: str,
        channel: str,
        type: Any = Any,
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> Any:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """

    async def aread(
        self,
        name: str,
        channel: str,
        type: Any = Any,
        timeout: Duration | None = None,
        after: str | None = None,
    ) -> Any:
        """Return the task's next unread message of `channel`, decoded as `type`.

        Until there is one, the task waits as in `sleep`. Messages up to the cursor `after` are skipped.
        Raises the built-in `TimeoutError` if none has come within `timeout`. Raises `InvalidTask` for one
        that does not fit `type` and `MessagesExpired` for unread ones that have expired, and moves past them.
        """
        check = self._check_choice(_read_choice(channel, type, timeout, after))
        return (await self._await("read", name, check)).value

    def select(
        self,
        name: str,
        signals: Iterable[str] | Mapping[str, Any] = (),
        channels: Iterable[str] | Mapping[str, Any] = (),
        tasks: Iterable[TaskLike] = (),
        timeout: Duration | None = None,
    ) -> Selected:
        """Return the earliest event of these: a signal, a channel's unread message, or the end of a task.

        Until there is one, the task waits as in `sleep`. `signals` and `channels` are names, or map names to
        types. Only the winner is read, and a task that failed wins with its `TaskFailed` as the value. Raises
        as `read` does, and for `tasks` as `gather` does. A timeout leaves the signals open.
        """
        check = self._check_choice(_select_choice(signals, channels, tasks, timeout))
        return self._wait("select", name, check)

    async def aselect(
        self,
        name: str,
        signals: Iterable[str] | Mapping[str, Any] = (),
        channels: Iterable[str] | Mapping[str, Any] = (),
        tasks: Iterable[TaskLike] = (),
        timeout: Duration | None = None,
    ) -> Selected:
        """Return the earliest event of these: a signal, a channel's unread message, or the end of a task.

        Until there is one, the task waits as in `sleep`. `signals` and `channels` are names, or map names to
        types. Only the winner is read, and a task that failed wins with its `TaskFailed` as the value. Raises
        as `read` does, and for `tasks` as `gather` does. A timeout leaves the signals open.
        """
        check = self._check_choice(_select_choice(signals, channels, tasks, timeout))
        return await self._await("select", name, check)

    def _check_choice(self, choice: _Choice) -> Callable[[Call, Failure | None], Selected]:
        def check(call: Call, failure: Failure | None) -> Selected:
            if failure:
                raise self._failure_log.adopt_stored_failure(call, failure) or cannot_be_cancelled(call)
            if stored := self._events.stored(call):
                return self._repeat(call, choice, stored)
            with self._events.lock:
                return self._choose(call, choice)

        return check

    def _choose(self, call: Call, choice: _Choice) -> Selected:
        wanted, events = choice.wanted(), self._events
        try:
            event = self._first_event(call, wanted, choice.timeout)
        except MessagesExpired as error:
            self._refuse(call, Event("channel", error.channel, position=int(error.cursor)), error, wanted)
        if event is TIMEOUT:
            events.store(call, event, wanted.tasks)
            self._time_out(call)
        try:
            won = self._decode(call, choice, event)
        except (*codec.UNREADABLE, TypeError) as error:
            value = shown(codec.decode_or_none(bytes(event.value)))
            misfit = InvalidTask(f"{_describe(event)} is {value}, which does not fit: {error}")
            self._refuse(call, event, misfit, wanted)
        events.store(call, event, wanted.tasks)
        return won

    def _first_event(self, call: Call, wanted: Wanted, timeout: int | None) -> Event:
        if self._has_claim:
            return self._events.first(call, wanted, timeout)
        event = self._events.first(call, wanted, 0)
        if event is TIMEOUT and timeout is None:
            raise InvalidState(f"{call.label} would wait, which a direct call cannot; enqueue the task")
        return event

    def _refuse(self, call: Call, event: Event, error: Exception, wanted: Wanted) -> NoReturn:
        """Fail the call as a step fails, so that later runs meet the error until an attempt dies of it."""
        self._failure_log.record(call, failure_of(error))
        self._store_failures()
        if event.kind == "channel":
            self._events.skip(call, event.source, event.position, str(error), wanted.tasks)
        else:
            # A signal is discarded so that another can be sent, unless an earlier wait was given it.
            is_unread = event.kind == "signal" and SIGNAL + event.source not in self._journal.signals_read
            self._events.abandon(call, wanted.tasks, [SIGNAL + event.source] if is_unread else [])
        raise error from None

    def _repeat(self, call: Call, choice: _Choice, event: Event) -> Selected:
        if event == TIMEOUT:
            self._time_out(call)
        try:
            return self._decode(call, choice, event)
        except (*codec.UNREADABLE, TypeError) as error:
            problem = f"the stored value of {call.name!r} no longer fits its annotation: {error}"
            raise self._abort(Unstorable(f"{problem}; replay afresh")) from None

    def _decode(self, call: Call, choice: _Choice, event: Event) -> Selected:
        app, data, source = self._handler._app, bytes(event.value), event.source
        if event.kind == "task":
            for task in choice.tasks:
                if getattr(task, "id", task) != source:
                    continue
                if not event.handler:
                    return Selected("task", task, TaskFailed(msgspec.json.decode(data, type=Task)))
                shape = getattr(task, "_shape", None) or app._result_shape(event.handler)
                return Selected("task", task, decode(app, shape, data))
        elif event.kind in ("signal", "channel") and source in choice.shapes[event.kind]:
            value = decode(app, choice.shapes[event.kind][source], data)
            if event.kind == "signal":
                self._journal.signals_read.add(SIGNAL + source)
            return Selected(event.kind, source, value)
        raise Diverged(
            f"in an earlier run, {call.label} ended with {_describe(event)}, which it no longer waits for. "
            "Make what it waits for in a step, or replay the task with fresh=True"
        )


def _describe(event: Event) -> str:
    if event.kind == "channel":
        return f"the message {event.position} of the channel {event.source!r}"
    return f"the signal {event.source!r}" if event.kind == "signal" else f"the result of task {event.source}"


def _read_choice(channel: str, annotation: Any, timeout: Duration | None, after: str | None) -> _Choice:
    name = channel_name(channel)
    return _Choice({}, {name: shape_of(annotation, f"channel {name!r}")}, [], timeout, position_of(after))


def _select_choice(signals: Any, channels: Any, tasks: Any, timeout: Duration | None) -> _Choice:
    if isinstance(tasks, str) or not isinstance(tasks, Iterable):
        raise InvalidTask(f"tasks: expected a list of refs, tasks or ids, got {shown(tasks)}")
    choice = _Choice(
        _shapes("signals", signals, validation.MAX_NAME),
        _shapes("channels", channels, validation.MAX_KEY),
        list(tasks),
        timeout,
    )
    names = sum(map(len, choice.shapes.values()))
    if not (names or choice.tasks):
        raise InvalidTask("select: it has nothing to wait for; give it signals, channels or tasks")
    if names > MAX_NAMES or len(choice.tasks) > MAX_TASKS:
        raise TooLarge(
            f"select: over the limit of {MAX_NAMES:,} signals and channels, or {MAX_TASKS:,} tasks"
        )
    return choice


def _shapes(field: str, given: Any, longest: int) -> dict[str, codec.Shape]:
    if isinstance(given, Mapping):
        return {
            validation.text(field, name, longest): shape_of(annotation, f"{field}[{name!r}]")
            for name, annotation in given.items()
        }
    if not isinstance(given, Iterable):
        raise InvalidTask(f"{field}: expected names, or a mapping of names to types, got {shown(given)}")
    names = [given] if isinstance(given, str) else given
    return {validation.text(field, name, longest): codec.PLAIN for name in names}
