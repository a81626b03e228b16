"""`Client`: the queue itself."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Self, Unpack

from msgspec.structs import replace

from dibs.client import changes, claims, history, producing, reading, registry, results, views
from dibs.client.claims import as_token, known_id
from dibs.client.explain import explain
from dibs.client.session import StoreSession
from dibs.core import codec, retry, validation
from dibs.core.ids import new_id
from dibs.core.model import (
    Claim,
    Explanation,
    Inspection,
    LimitInfo,
    LogEntry,
    Page,
    Relative,
    ScheduleInfo,
    Stats,
    Task,
    TaskError,
    WorkerInfo,
)
from dibs.core.options import NewTask, Options, TaskLike
from dibs.core.records import SIGNAL, Action, Finding, Renewal, Status, Verdict
from dibs.core.validation import Duration, shown
from dibs.errors import InvalidState, InvalidTask
from dibs.stores.urls import redact

_MAX_PAGE = 100_000
# Dependents come first, so that deleting or cancelling them frees their parents.
_UNFINISHED = [Status.WAITING, Status.QUEUED, Status.RETRY_SCHEDULED, Status.RUNNING]
_FINAL = [Status.UPSTREAM_FAILED, Status.CANCELLED, Status.DEAD_LETTER, Status.COMPLETED]


class Client:
    """Enqueue, claim and inspect tasks by name. Thread-safe and fork-safe; connects on its first call.

    A call rides out a dropped connection, and raises `StoreUnavailable` after `timeout` (15 s).
    `max_payload` and `max_result` are in bytes (1 MB each).
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        self._session = StoreSession()
        self._session.configure(url, namespace, timeout, max_payload, max_result)

    @property
    def url(self) -> str:
        """The store's URL, without its password."""
        return redact(self._session.settings.url)

    @property
    def namespace(self) -> str:
        return self._session.settings.namespace

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def enqueue(
        self,
        name: str,
        payload: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Task:
        """Store a task. Calls with the same `request_id` store it once."""
        order = producing.order(self._session, [NewTask(name, payload, **options)], request_id=request_id)
        return producing.submit(self._session, order)[0]

    def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> builtins.list[Task]:
        """Check every task, then store them: all or none up to 20,000 tasks and 64 MB, in parts beyond."""
        return producing.submit(self._session, producing.order(self._session, tasks, connection))

    def claim(
        self,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
    ) -> Claim | None:
        """Take the best task that is due, in one atomic step, or return None."""
        found = self.claim_many(1, worker, lease, names, queues)
        return found[0] if found else None

    def claim_many(
        self,
        count: int,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
        *,
        request_id: str | None = None,
    ) -> builtins.list[Claim]:
        """Take up to `count`. The same worker and `request_id` get the same claims: keep it unguessable."""
        return claims.claim(
            self._session,
            validation.integer("count", count, 1, 20_000),
            claims.default_worker() if worker is None else validation.text("worker", worker),
            validation.duration("lease", lease, positive=True),
            names,
            queues,
            _request(request_id),
        )

    def renew(self, task_id: TaskLike, token: str, lease: Duration | None = None) -> datetime:
        """Make the lease end `lease` from now (None: the claim's own length). Returns that instant."""
        length = None if lease is None else validation.duration("lease", lease, positive=True)
        return validation.moment(
            claims.renew(self._session, Renewal(known_id(task_id), as_token(token), length))
        )

    def complete(self, task_id: TaskLike, token: str, result: Any = None) -> None:
        data = codec.PLAIN.encode(result, "result", self._session.max_result)
        claims.settle(self._session, retry.completed(known_id(task_id), as_token(token), data))

    def fail(
        self, task_id: TaskLike, token: str, error: str | BaseException | TaskError, retry: bool = True
    ) -> None:
        """End the attempt. The task is retried if `retry` is set and it has attempts left."""
        if isinstance(error, BaseException):
            error = codec.describe(error)
        elif isinstance(error, str):
            error = TaskError("Error", error)
        elif not isinstance(error, TaskError):
            raise InvalidTask(f"error: expected a string or an exception, got {shown(error)}")
        claims.fail(self._session, known_id(task_id), as_token(token), error, retry)

    def release(self, task_id: TaskLike, token: str, delay: Duration = 0) -> None:
        """Give the task back, with no attempt used. Without a delay it keeps its turn."""
        wait = validation.duration("delay", delay) or None
        claims.settle(self._session, retry.released(known_id(task_id), as_token(token), wait))

    def get(self, task_id: TaskLike) -> Task:
        return views.task(results.record(self._session, known_id(task_id)))

    def get_many(self, task_ids: Iterable[TaskLike]) -> builtins.list[Task | None]:
        """The tasks in the order asked for, with None for any that is not kept."""
        if isinstance(task_ids, str) or not isinstance(task_ids, Iterable):
            raise InvalidTask(f"task_ids: expected a list of refs, tasks or ids, got {shown(task_ids)}")
        found = reading.fetch(self._session, [claims.as_id(task_id) for task_id in task_ids])
        return [views.task(record) if record else None for record in found]

    def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        """Wait for the task's result. Raises `TaskFailed`, or the built-in `TimeoutError`."""
        return results.read(results.wait(self._session, known_id(task_id), timeout), codec.PLAIN)

    def list(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page:
        size = validation.integer("limit", limit, 1, _MAX_PAGE)
        wanted = replace(changes.query(status, queue, name), before=changes.read_cursor(cursor))
        found = changes.find_up_to(self._session, wanted, key, size + 1)
        return Page([views.task(r) for r in found[:size]], str(found[size - 1].seq) if found[size:] else None)

    def count(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
    ) -> int:
        """How many tasks `list` would page through."""
        wanted = changes.query(status, queue, name)
        if key is not None:
            return len(changes.find(self._session, replace(wanted, slim=True), key))
        lanes = [
            lane for lane in self.stats().lanes if queue in (None, lane.queue) and name in (None, lane.name)
        ]
        return sum(n for lane in lanes for found, n in lane.counts.items() if wanted.status in (None, found))

    def logs(self, task_id: TaskLike) -> builtins.list[LogEntry]:
        """Each claim, failure, recovery and ending, among the handler's own lines."""
        return history.logs(reading.detail(self._session, known_id(task_id), slim=True))

    def log(self, /, task_id: TaskLike, message: str, level: str = "info", **data: Any) -> None:
        wanted, request, line = known_id(task_id), new_id(), history.encode_line(message, level, data)
        claims.require(self._session.call(lambda store: store.log(wanted, None, request, line)), wanted)

    def cancel(self, task_id: TaskLike, reason: str | None = None, *, request_id: str | None = None) -> Task:
        """Cancel an unfinished task at once. If it is running, its handler is told."""
        error = changes.cancellation(reason)
        record = changes.change_one(
            self._session, Action.CANCEL, known_id(task_id), error, _request(request_id)
        )
        return views.task(record)

    def replay(self, task_id: TaskLike, fresh: bool = False, *, request_id: str | None = None) -> Task:
        """Run a final task again, and all that it had stopped. `fresh` forgets its steps and signals."""
        action = Action.REPLAY_FRESH if fresh else Action.REPLAY
        return views.task(
            changes.change_one(self._session, action, known_id(task_id), None, _request(request_id))
        )

    def cancel_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        reason: str | None = None,
    ) -> int:
        """Cancel the unfinished tasks that match. Returns how many."""
        wanted = changes.query(status, queue, name)
        statuses = _among(wanted.status, _UNFINISHED, "cancelled")
        return changes.change_many(
            self._session, Action.CANCEL, statuses, wanted, key, changes.cancellation(reason)
        )

    def replay_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        fresh: bool = False,
    ) -> int:
        """Replay the matching tasks that allow it; dead letters, unless `status` says otherwise."""
        wanted = changes.query(Status.DEAD_LETTER if status is None else status, queue, name)
        action = Action.REPLAY_FRESH if fresh else Action.REPLAY
        return changes.change_many(
            self._session, action, _among(wanted.status, _FINAL, "replayed"), wanted, key
        )

    def purge(
        self,
        status: Status | str | None = None,
        older_than: Duration | None = None,
        *,
        queue: str | None = None,
        name: str | None = None,
    ) -> int:
        """Delete final tasks, but none that a dependent may still need. Returns how many."""
        wanted = changes.query(status, queue, name)
        age = None if older_than is None else validation.duration("older_than", older_than)
        statuses = _among(wanted.status, _FINAL, "purged")
        return changes.change_many(self._session, Action.DELETE, statuses, wanted, older_than=age)

    def pause(self, queue: str | None = None, name: str | None = None) -> None:
        """Start no tasks of this queue, name, or both; with neither, none at all."""
        self._pause(queue, name, True)

    def resume(self, queue: str | None = None, name: str | None = None) -> None:
        """Lift every pause that lies within this queue, name, or both; with neither, all."""
        wanted = changes.query(None, queue, name)
        for pause in self.stats().pauses:
            if wanted.queue in (None, pause.queue) and wanted.name in (None, pause.name):
                self._pause(pause.queue, pause.name, False)

    def signal(self, task_id: TaskLike, name: str, value: Any = None) -> None:
        """Send what `ctx.receive(name)` returns. It is kept if it comes early, and can be sent once."""
        wanted, step = known_id(task_id), SIGNAL + validation.text("name", name)
        data = codec.PLAIN.encode(value, f"value of signal {name!r}", self._session.max_result)
        verdict = self._session.call(lambda store: store.signal(wanted, step, data))
        if verdict is Verdict.CONFLICT:
            raise InvalidState(
                f"task {wanted} already has another value for {name!r}, and a signal can be sent only once; "
                "send each value under a name of its own"
            )
        if verdict is Verdict.TIMED_OUT:
            raise InvalidState(
                f"task {wanted} can no longer receive {name!r}: its wait timed out; "
                "once it has ended, replay it with fresh=True to have it wait again"
            )
        if verdict is Verdict.WRONG_STATE:
            raise InvalidState(f"task {wanted} has ended, so it cannot receive {name!r}; replay it first")
        claims.require(verdict, wanted)

    def explain(self, task_id: TaskLike) -> Explanation:
        """Why the task is not running."""
        return explain(
            reading.detail(self._session, known_id(task_id), slim=True, history=False), self.workers
        )

    def inspect(self, task_id: TaskLike) -> Inspection:
        """The task with its attempts, logs, steps, relatives and limits.

        All of it is as of one instant, except for history or steps beyond the first 2 MB or 1,000 steps.
        """
        detail = reading.detail(self._session, known_id(task_id))
        return Inspection(
            task=views.task(detail.record),
            explanation=explain(detail, self.workers),
            attempts=history.attempts(detail),
            logs=history.logs(detail),
            steps=history.steps(detail),
            parents=[Relative(edge.id, edge.name, edge.status) for edge in detail.parents],
            dependents=[Relative(edge.id, edge.name, edge.status) for edge in detail.dependents],
            limits=[views.limit(limit_state, detail.now) for limit_state in detail.limit_states],
        )

    def stats(self) -> Stats:
        return views.stats(self._session.call(lambda store: store.queue_counts()))

    def workers(self) -> builtins.list[WorkerInfo]:
        """The workers that have announced themselves lately."""
        return registry.workers(self._session)

    def schedules(self, upcoming: int = 3) -> builtins.list[ScheduleInfo]:
        """The schedules that live workers declare, each with its next times."""
        return registry.schedules(self._session, validation.integer("upcoming", upcoming, 1, 1_000))

    def limits(self, limit: int = 100, after: str | None = None) -> builtins.list[LimitInfo]:
        """The limits in use, by key."""
        size = validation.integer("limit", limit, 1, 1_000)
        start = "" if after is None else validation.text("after", after, validation.MAX_KEY)
        now, _ = self._session.call(lambda store: store.key_values(""))  # there are none; this reads the time
        return [
            views.limit(limit_state, now)
            for limit_state in self._session.call(lambda store: store.limit_states(start, size))
        ]

    def doctor(self) -> builtins.list[Finding]:
        """What about the store and its workers keeps or endangers the promise."""
        return [*self._session.call(lambda store: store.diagnose()), *registry.unserved(self._session)]

    def _pause(self, queue: str | None, name: str | None, paused: bool) -> None:
        wanted = changes.query(None, queue, name)
        self._session.call(lambda store: store.pause(wanted.queue or "", wanted.name or "", paused))


def _request(request_id: str | None) -> str | None:
    return None if request_id is None else validation.text("request_id", request_id)


def _among(status: Status | None, allowed: list[Status], done: str) -> list[Status]:
    if status is not None and status not in allowed:
        raise InvalidTask(f"status: {status} tasks cannot be {done}; choose from {', '.join(allowed)}")
    return allowed if status is None else [status]
