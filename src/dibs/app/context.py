"""`Context`: what a handler sees while it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from dibs.app.calls import Call, Failure
from dibs.app.costs import Costs
from dibs.app.definition import Definition
from dibs.app.emitting import Emitting
from dibs.app.notes import Notes
from dibs.app.refs import read_result
from dibs.app.selecting import Selecting
from dibs.app.steps import Steps
from dibs.client import reading
from dibs.client.results import handler_context
from dibs.client.session import StoreSession
from dibs.core import codec, validation
from dibs.core.building import NOTHING_INHERITED, Inherited
from dibs.core.exchange import Job
from dibs.core.ids import derive, new_id
from dibs.core.records import Record, Status
from dibs.core.task_spec import Spec, read_spec, spec_or_default
from dibs.errors import InvalidState


def context() -> Context:
    """Return the context of the handler that is running.

    Raises `InvalidState` outside a handler, and on a thread that does not have the handler's context
    variables.
    """
    found: Context | None = handler_context.get()
    if found is None:
        raise InvalidState(
            "dibs.context() is for handlers; hand it to a thread of your own, or use asyncio.to_thread"
        )
    return found


def current() -> Context | None:
    """Return the context of the handler that is running, or None where `context` would raise."""
    found: Context | None = handler_context.get()
    return found


class Context(Steps, Selecting, Emitting, Notes, Costs):
    """The running task, with its steps and waits. `dibs.context()` returns it inside a handler."""

    _caller: Context | None = None  # For a direct call: the handler that made it, if one did.
    _given: tuple[Mapping[str, Any], tuple[Any, ...]]  # For a direct call: its keywords and other arguments.
    _members: Sequence[Context] | None = None
    # These two caches are kept by hand. Before Python 3.12, `cached_property` has one lock for all instances,
    # so one task's slow read would block the event loop.
    _parents: list[Record] | None = None
    _results: dict[str, Any] | None = None

    @classmethod
    def _for_direct_call(
        cls, handler: Definition, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Context:
        """Return a context that belongs to no stored task, for a handler that is called directly."""
        caller = handler_context.get()
        headers = {**(caller.headers if caller else {}), **(handler._options.headers or {})}
        job = Job(
            id=new_id(),
            token="",
            fence=0,
            name=handler.name,
            queue=handler._options.queue,
            payload=b"",
            spec=msgspec.json.encode(Spec(headers=headers)) if headers else b"",
            attempt=1,
            max_attempts=1,
            after=(),
            suspect=False,
            has_no_limits=False,
            cost=1,
            fair=None if caller is None else caller.fair,
        )
        made = cls(handler, job, lease=0)
        made._has_claim, made._caller, made._given = False, caller, (kwargs or {}, args)
        return made

    def _passed_on(self, session: StoreSession) -> Inherited:
        """Return what the tasks that this handler enqueues on that store inherit."""
        if not self._has_claim:
            return self._caller._passed_on(session) if self._caller else NOTHING_INHERITED
        spec = spec_or_default(self._job.spec)
        # A bulk call has many tasks, and an id means nothing in another store.
        if self._members is not None or not self._handler._app._session.shares_store_with(session):
            return Inherited(self.fair, None, None, spec.tags, spec.headers)
        return Inherited(self.fair, self.id, spec.root or self.id, spec.tags, spec.headers)

    def __repr__(self) -> str:
        return f"<context of {self.name!r} {self.id}, attempt {self.attempt}>"

    @property
    def id(self) -> str:
        """The task's id."""
        return self._job.id

    @property
    def name(self) -> str:
        """The name of the task's handler."""
        return self._job.name

    @property
    def queue(self) -> str:
        """The queue that the task is on."""
        return self._job.queue

    @property
    def root_id(self) -> str:
        """The id of the task at the top of this run, which is the task's own if no handler enqueued it."""
        return spec_or_default(self._job.spec).root or self.id

    @property
    def fair(self) -> str | None:
        """The task's fair key, which the tasks that it enqueues inherit unless they have their own."""
        return self._job.fair

    @property
    def tags(self) -> tuple[str, ...]:
        """The task's tags, which the tasks that it enqueues inherit.

        A bulk call has those that all of its tasks share.
        """
        return spec_or_default(self._job.spec).tags

    @property
    def headers(self) -> dict[str, str]:
        """A copy of the task's headers, which the tasks that it enqueues inherit.

        A bulk call has those that all of its tasks share.
        """
        return dict(spec_or_default(self._job.spec).headers)

    @property
    def payload(self) -> dict[str, Any]:
        """A copy of the task's arguments as JSON values, with any `.output` replaced by that result.

        In a bulk call it is `{"items": [...]}`. In a direct call, it raises `InvalidTask` if the arguments
        could not be enqueued.
        """
        if self._members is not None:
            return {"items": [member.payload["item"] for member in self._members]}
        payload: dict[str, Any] = codec.decode(self._filled_payload())
        return payload

    def _filled_payload(self) -> bytes:
        handler, job = self._handler, self._job
        if not self._has_claim:
            kwargs, args = self._given
            return handler._signature.encode(kwargs, handler._app._session.max_payload, args)[0]
        if job.spec and read_spec(job.spec).outputs:
            results = dict.fromkeys(job.after) | {r.id: r.result for r in self._completed_parents}
            return codec.fill_outputs(job.payload, results)
        return job.payload

    @property
    def attempt(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._job.attempt

    @property
    def max_attempts(self) -> int:
        """How many attempts the task may use before it becomes a dead letter."""
        return self._job.max_attempts

    @property
    def generation(self) -> int:
        """How many times this task has started afresh with `Continue`."""
        return spec_or_default(self._job.spec).generation

    @property
    def fence(self) -> int:
        """A number that grows with every claim in the namespace, so another system can refuse a lower one."""
        return self._job.fence

    @property
    def members(self) -> Sequence[Context]:
        """In a bulk call, the context of each task, in the order of the items. Otherwise, only this one."""
        return (self,) if self._members is None else tuple(self._members)

    @property
    def tick(self) -> datetime | None:
        """The time that a schedule made this task for, however late it runs, or None if none made it."""
        tick = spec_or_default(self._job.spec).meta.get("tick")
        return None if tick is None else validation.moment(int(tick))

    @property
    def idempotency_key(self) -> str:
        """A key to send to other systems, which is the same on every attempt and replay of this task.

        Inside a step, it is that step's own key. After `Continue`, all of the keys are new. Raises
        `InvalidState` in a bulk call, whose `members` each have their own.
        """
        if self._members is not None:
            raise InvalidState(
                "idempotency_key: a retry may put these tasks in other calls, so the call has no key; use "
                "that of each task, from ctx.members"
            )
        step = self._enclosing_step()
        namespace = self._handler._app._session.namespace
        owner = f"{self.id}:{self.generation}" if self.generation else self.id
        return derive("effect", namespace, owner, *([step.name] if step else []))

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop: after a cancellation, a timeout, a lost lease or a shutdown's
        grace. Inside a step, that includes the step's own timeout.
        """
        if self._stop is None and not self._refused:
            step = self._enclosing_step()
            if not (step and step.is_past_timeout()):
                return False
            step.noticed_timeout = True
            return True
        self._noticed_stop = True
        return True

    @property
    def stop_reason(self) -> str | None:
        """Why the worker has told the handler to stop: "timeout", "cancelled", "lost" or "shutdown".

        This is None if it has not. It is for reporting: a handler that may stop early reads `cancelled`, so
        that a step which it leaves unfinished is not stored.
        """
        return self._stop

    @property
    def results(self) -> dict[str, Any]:
        """The results of the tasks in `after` that completed, by their ids."""
        if self._results is None:
            app = self._handler._app
            self._results = {parent.id: read_result(app, parent) for parent in self._completed_parents}
        return self._results

    @property
    def _completed_parents(self) -> list[Record]:
        if self._parents is None:
            self._parents = self._find_completed_parents()
        return self._parents

    def _find_completed_parents(self) -> list[Record]:
        if not self._job.after:
            return []
        self._open_journal()
        session = self._handler._app._session
        own, *parents = self._journal.ask(lambda: reading.with_results(session, [self.id, *self._job.after]))
        completed = [parent for parent in parents if parent and parent.status is Status.COMPLETED]
        if not (own and own.runs_after_failure):
            return completed
        # Once the handler has acted on a parent's failure, later runs must see that failure too, even if the
        # parent has been replayed since.
        call, log = Call("after:parents"), self._failure_log
        if before := log.stored_failure(call):
            return [parent for parent in completed if parent.id not in before.tasks]
        if failed := {p.id: (p.status, "", "") for p in parents if p and p.status is not Status.COMPLETED}:
            message = f"{len(failed):,} of its parents did not complete"
            log.record(call, Failure(tasks=failed, type="TaskFailed", message=message))
        return completed
