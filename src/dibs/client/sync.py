"""`Client`: the public methods of the queue. They check their arguments, and the modules beside this do the
work.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Self, Unpack

from msgspec.structs import replace

from dibs.client import (
    bulk_changes,
    changes,
    channels,
    claims,
    editing,
    history,
    overrides,
    producing,
    reading,
    registry,
    results,
    schedules,
    streams,
    tenants,
    tree,
    views,
)
from dibs.client.claims import as_token, known_id
from dibs.client.explain import blocked_keys, explain
from dibs.client.fork import fork
from dibs.client.search import Filters, Search, lane_query, selection
from dibs.client.session import StoreSession
from dibs.client.steps import step_info, step_page
from dibs.client.writer import alone
from dibs.core import codec, retry, validation
from dibs.core.events import Chunk, Message
from dibs.core.exchange import Renewal
from dibs.core.model import (
    Claim,
    Explanation,
    Inspection,
    LimitInfo,
    LogEntry,
    Page,
    Relative,
    ScheduleInfo,
    ShareInfo,
    StepPage,
    Task,
    TaskError,
    TenantPage,
    WorkerInfo,
)
from dibs.core.options import HasNewTask, NewTask, Options, TaskLike
from dibs.core.records import Action, Finding, Status
from dibs.core.schedules import checked_times
from dibs.core.statistics import Stats
from dibs.core.validation import Duration
from dibs.core.writes import Write
from dibs.errors import InvalidTask, shown
from dibs.stores.urls import redact

_MAX_PAGE = 100_000


class Client:
    """Enqueue, claim and inspect tasks by name, with no need for their handlers. It is thread-safe and
    fork-safe.

    Any call raises `InvalidTask` for an argument that it refuses, `StoreUnavailable` if the store does not
    answer within the client's `timeout`, and `ConfigError` if the store cannot be used as it is configured.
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
        """Choose the store. Nothing connects until the first call.

        `url` defaults to `$DIBS_URL` and then to "sqlite:///dibs.db", and `namespace` to `$DIBS_NAMESPACE`
        and then to "dibs". A call that cannot reach the store is resent until `timeout` (15 s) has passed.
        `max_payload` and `max_result` are in bytes (1 MB each). Raises `InvalidTask` for a bad value.
        """
        self._session = StoreSession()
        self._session.configure(url, namespace, timeout, max_payload, max_result)

    @property
    def url(self) -> str:
        """The store's URL, without its password."""
        return redact(self._session.url)

    @property
    def namespace(self) -> str:
        """The namespace that this client works in. Namespaces in one store never see each other's tasks."""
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
        """Store a task for the handler `name`, with `payload` as its keyword arguments, and return it.

        A repeated `key` or `request_id` returns the existing task. So does a `unique` string that an
        unfinished task has, and the new payload is then discarded. With `debounce`, a pending task takes the
        payload and is returned. Raises `TooLarge` if the payload is over `max_payload`, and `KeyConflict` if
        the key already names a task with another payload.
        """
        prepared = producing.prepare(
            self._session, [NewTask(name, payload, **options)], request_id=request_id
        )
        return producing.submit(self._session, prepared)[0]

    def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> builtins.list[Task]:
        """Check all of the tasks, store them, and return them in order. Raises as `enqueue` does.

        Up to 20,000 tasks and 64 MB are stored together or not at all, and more than that is stored in parts.
        With `connection`, they are stored in your own SQL transaction.
        """
        return producing.submit(self._session, producing.prepare(self._session, tasks, connection))

    def claim(
        self,
        worker: str | None = None,
        lease: Duration = 30,
        names: Iterable[str] | None = None,
        queues: Iterable[str] | None = None,
    ) -> Claim | None:
        """Take the next task that is due, and return its claim, or None if there is none. It does not wait
        for one.

        No one else gets the task until `lease` has passed. `names` and `queues` narrow the choice, and
        `worker` is the name that the task's history shows.
        """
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
        """Take up to `count` tasks as `claim` does, and return their claims.

        A repeated call with the same `worker` and `request_id` returns the same claims with their tokens, so
        make the id unguessable.
        """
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
        """Make the lease end `lease` from now, by default the claim's own length, and return that time.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        length = None if lease is None else validation.duration("lease", lease, positive=True)
        return validation.moment(
            claims.renew(self._session, Renewal(known_id(task_id), as_token(token), length))
        )

    def complete(self, task_id: TaskLike, token: str, result: Any = None) -> None:
        """End a claimed task with `result`, a JSON value. Repeating the call changes nothing.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `TooLarge` if the result is over `max_result`.
        """
        data = codec.PLAIN.encode(result, "result", self._session.max_result)
        claims.settle(self._session, retry.completed(known_id(task_id), as_token(token), data))

    def fail(
        self, task_id: TaskLike, token: str, error: str | BaseException | TaskError, retry: bool = True
    ) -> None:
        """End the attempt with an error. The task is retried if `retry` is true and it has attempts left, and
        otherwise becomes a dead letter.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `InvalidTask` if `error` is of another type.
        """
        if isinstance(error, BaseException):
            error = codec.describe(error)
        elif isinstance(error, str):
            error = TaskError("Error", error)
        elif not isinstance(error, TaskError):
            raise InvalidTask(f"error: expected a string or an exception, got {shown(error)}")
        claims.fail(self._session, known_id(task_id), as_token(token), error, retry)

    def release(self, task_id: TaskLike, token: str, delay: Duration = 0) -> None:
        """Give a claimed task back, with no attempt used. Without a `delay`, it keeps its place in the queue.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        wait = validation.duration("delay", delay) or None
        claims.settle(self._session, retry.released(known_id(task_id), as_token(token), wait))

    def get(self, task_id: TaskLike) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return views.task(results.record(self._session, known_id(task_id)))

    def get_many(self, task_ids: Iterable[TaskLike]) -> builtins.list[Task | None]:
        """Return the tasks in the order asked for, with None for each that is not kept.

        Raises `InvalidTask` if it is given one id in place of a list.
        """
        if isinstance(task_ids, str) or not isinstance(task_ids, Iterable):
            raise InvalidTask(f"task_ids: expected a list of refs, tasks or ids, got {shown(task_ids)}")
        found = reading.fetch(self._session, [claims.as_id(task_id) for task_id in task_ids])
        return [views.task(record) if record else None for record in found]

    def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        """Wait for the task to end, and return its result as JSON values.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept.
        """
        return results.read(results.wait(self._session, known_id(task_id), timeout), codec.PLAIN)

    def list(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
        **filters: Unpack[Filters],
    ) -> Page:
        """Return a page of up to `limit` tasks that match every filter given, newest first.

        `Filters` has the other filters: a tag, a run, a period, an error's text and a short id. To get the
        next page, pass the page's `cursor` with the same filters.
        """
        size = validation.integer("limit", limit, 1, _MAX_PAGE)
        found = Search(self._session, selection(status, queue, name, key, filters), cursor).scan(size)
        return Page(found.tasks, found.cursor)

    def count(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Return how many tasks match every filter given.

        The store keeps counts by status, queue and name. With any other filter, this reads the tasks.
        """
        return Search(self._session, selection(status, queue, name, key, filters)).count()

    def logs(self, task_id: TaskLike) -> builtins.list[LogEntry]:
        """Return the task's history, oldest first: each claim and ending, among the lines written by `log`.

        Raises `TaskNotFound` if the task is not kept.
        """
        return history.logs(reading.detail(self._session, known_id(task_id), slim=True))

    def log(self, /, task_id: TaskLike, message: str, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields. This needs no claim.

        Raises `TaskNotFound` if the task is not kept.
        """
        wanted = known_id(task_id)
        batch = alone(Write(wanted, None, lines=[history.encode_line(message, level, data)]))
        claims.require(self._session.call(lambda store: store.write(batch))[1][0].verdict, wanted)

    def cancel(
        self,
        task_id: TaskLike,
        reason: str | None = None,
        *,
        descendants: bool = False,
        request_id: str | None = None,
    ) -> Task:
        """Cancel an unfinished task at once, and return it. If it is running, its handler is told to stop.

        With `descendants`, it also cancels every unfinished task that this one has spawned, at any depth, and
        the task itself may have ended. Calls with the same `request_id` take effect once. Raises
        `InvalidState` if it has ended in another way, and `TaskNotFound` if it is not kept.
        """
        error = changes.cancellation(reason)
        wanted, request = known_id(task_id), _request(request_id)
        if descendants:
            return views.task(tree.cancel_with_descendants(self._session, wanted, error, request))
        return views.task(changes.change_one(self._session, Action.CANCEL, wanted, error, request))

    def replay(self, task_id: TaskLike, fresh: bool = False, *, request_id: str | None = None) -> Task:
        """Queue a final task again with its attempts reset, revive the tasks that its failure stopped, and
        return it.

        Its steps and signals are kept, unless `fresh` is true or it had completed. Calls with the same
        `request_id` take effect once. Raises `InvalidState`, with the reason, if it is not final or cannot
        run again yet, and `TaskNotFound` if it is not kept.
        """
        action = Action.REPLAY_FRESH if fresh else Action.REPLAY
        return views.task(
            changes.change_one(self._session, action, known_id(task_id), None, _request(request_id))
        )

    def edit(
        self,
        task_id: TaskLike,
        *,
        payload: Mapping[str, Any] | None = None,
        run_at: datetime | None = None,
        delay: Duration | None = None,
        priority: int | None = None,
        queue: str | None = None,
        request_id: str | None = None,
    ) -> Task:
        """Change what is given of a task that is neither running nor completed, and return the task.

        It keeps its id, status, keys, tags, parents and steps, so a dead letter still needs a `replay`.
        `payload` replaces the whole payload; an app's client checks it against the handler. `delay=0` makes
        the task due now. Calls with the same `request_id` take effect once. Raises `InvalidState` if the
        status forbids the change, `TooLarge` if the payload is over `max_payload`, and `TaskNotFound` if the
        task is not kept.
        """
        wanted = editing.checked(known_id(task_id), run_at, delay, priority, queue, _request(request_id))
        return views.task(editing.edit(self._session, wanted, payload))

    def fork(
        self,
        task_id: TaskLike,
        from_step: str | None = None,
        payload: Mapping[str, Any] | None = None,
        steps: Mapping[str, Any] | None = None,
        *,
        request_id: str | None = None,
    ) -> Task:
        """Make a new task that has this one's steps from before `from_step`, by default all, and return it.

        `payload` replaces the whole payload, and `steps` the values of the steps that it names. The fork has
        new idempotency keys and a run of its own, and the original is untouched. Calls with the same
        `request_id` make one fork. Raises `InvalidTask` for a name that is not among the steps,
        `InvalidState` if the task's parents would not let it run, and `TaskNotFound` if it is not kept.
        """
        start = None if from_step is None else validation.text("from_step", from_step)
        return views.task(fork(self._session, known_id(task_id), start, payload, steps, _request(request_id)))

    def cancel_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        reason: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Cancel the unfinished tasks that match every filter given, and return how many.

        With no filter, that is all of them. Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is a final one.
        """
        wanted = selection(status, queue, name, key, filters)
        return bulk_changes.change_all(self._session, "cancel", wanted, _request(request_id), reason=reason)

    def replay_many(
        self,
        status: Status | str | None = None,
        queue: str | None = None,
        name: str | None = None,
        key: str | None = None,
        *,
        fresh: bool = False,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Replay the matching tasks that `replay` would accept, and return how many.

        `status` defaults to "dead_letter". Calls with the same filters and `request_id` take effect once.
        Raises `InvalidTask` if `status` is not a final one.
        """
        wanted = selection(status, queue, name, key, filters)
        return bulk_changes.change_all(self._session, "replay", wanted, _request(request_id), fresh=fresh)

    def purge(
        self,
        status: Status | str | None = None,
        older_than: Duration | None = None,
        *,
        queue: str | None = None,
        name: str | None = None,
        request_id: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete the matching final tasks that ended at least `older_than` ago, and return how many.

        A task that a dependent may still need is kept. Calls with the same filters and `request_id` take
        effect once. Raises `InvalidTask` if `status` is not a final one.
        """
        wanted = replace(selection(status, queue, name, None, filters), older_than=older_than)
        return bulk_changes.change_all(self._session, "purge", wanted, _request(request_id))

    def delete(self, task_id: TaskLike, *, request_id: str | None = None) -> None:
        """Delete one final task, with its history and steps. If it blocks an order key, the next task starts.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if it has not ended or a
        dependent may still need it, and `TaskNotFound` if it is not kept.
        """
        changes.delete(self._session, known_id(task_id), _request(request_id))

    def pause(self, queue: str | None = None, name: str | None = None) -> None:
        """Start no more tasks of this queue, name, or both; with neither, of any. Running tasks go on."""
        self._pause(queue, name, paused=True)

    def resume(self, queue: str | None = None, name: str | None = None, *, exact: bool = False) -> None:
        """Lift every pause that lies within this queue, this name, or both; with neither, every pause.

        With `exact`, it lifts only the pause that `pause` set with the same arguments.
        """
        if exact:
            self._pause(queue, name, paused=False)
            return
        wanted = lane_query(None, queue, name)
        for pause in self.stats().pauses:
            if wanted.queue in (None, pause.queue) and wanted.name in (None, pause.name):
                self._pause(pause.queue, pause.name, paused=False)

    def signal(self, task_id: TaskLike, name: str, value: Any = None) -> None:
        """Send the value that the task's `ctx.receive(name)` returns. One that comes early is kept.

        `value` is a JSON value, a dataclass or a model. Raises `InvalidState` if the signal already has
        another value, if the wait has timed out, or if the task has ended.
        Raises `TaskNotFound` if the task is not kept.
        """
        task, name = known_id(task_id), validation.text("name", name)
        changes.signal(self._session, task, name, changes.signal_value(self._session, name, value))

    def steps(self, task_id: TaskLike, after: str | None = None, limit: int = 100) -> StepPage:
        """Return a page of up to `limit` of the task's stored steps and waits, in the order that they ended.

        `after` is the `cursor` of a page or of a step, or a step's name. Raises `TaskNotFound` if the task is
        not kept.
        """
        size = validation.integer("limit", limit, 1, _MAX_PAGE)
        return step_page(self._session, known_id(task_id), after, size)

    def publish(
        self,
        channel: str,
        value: Any = None,
        keep: Duration | None = None,
        connection: Any = None,
        *,
        request_id: str | None = None,
    ) -> None:
        """Add a message to a channel, and wake the tasks that wait for one. It is kept for `keep` (7 days).

        `value` is a JSON value, a dataclass or a model. In a step, the message is stored with the step, once.
        With `connection`, it is stored in your own SQL transaction, which Redis refuses with `Unsupported`.
        Calls with the same channel and `request_id` within five minutes take effect once. Raises `TooLarge`
        if the value is over `max_result`.
        """
        message = channels.prepare(self._session, channel, value, keep, request_id)
        channels.publish(self._session, message, connection)

    def read(
        self, channel: str, after: str | None = None, limit: int = 100, wait: Duration = 0
    ) -> builtins.list[Message]:
        """Return up to `limit` of a channel's messages, from the oldest kept or after the cursor `after`.

        If there is none, it waits up to `wait` for one, and then returns an empty list. Reading removes
        nothing. Raises `MessagesExpired` if messages that came after `after` have expired.
        """
        return channels.read(self._session, channels.prepare_read(channel, after, limit, wait))

    def stream(self, task_id: TaskLike, after: str | None = None) -> Iterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return streams.follow(streams.StreamReader(self._session, task_id, after))

    def explain(self, task_id: TaskLike) -> Explanation:
        """Return what the task is doing, or why it is not running.

        Raises `TaskNotFound` if the task is not kept.
        """
        return explain(
            reading.detail(self._session, known_id(task_id), slim=True, history=False), self.workers
        )

    def inspect(self, task_id: TaskLike) -> Inspection:
        """Return the task with its attempts, history, steps, relatives and limits.

        All of it is read at one instant, except for history or steps beyond the first 2 MB or 1,000 steps.
        Raises `TaskNotFound` if the task is not kept.
        """
        detail = reading.detail(self._session, known_id(task_id))
        return Inspection(
            task=views.task(detail.record),
            explanation=explain(detail, self.workers),
            attempts=history.attempts(detail),
            logs=history.logs(detail),
            steps=[info for step in detail.steps if (info := step_info(step))],
            parents=[Relative(edge.id, edge.name, edge.status) for edge in detail.parents],
            dependents=[Relative(edge.id, edge.name, edge.status) for edge in detail.dependents],
            limits=[views.limit(limit_state, detail.now) for limit_state in detail.limit_states],
        )

    def stats(self) -> Stats:
        """Return the counts, totals and durations of the namespace, and of each queue and lane in it."""
        return views.stats(self._session.call(lambda store: store.queue_counts()))

    def workers(self) -> builtins.list[WorkerInfo]:
        """Return the live workers: those whose latest announcement has not expired."""
        return registry.workers(self._session)

    def schedules(
        self, upcoming: int = 3, *, limit: int | None = None, after: str | None = None
    ) -> builtins.list[ScheduleInfo]:
        """Return the stored schedules and those that live workers declare, with their next `upcoming` ticks.

        They are sorted by name. For a page of them, give `limit`, and as `after` the last name that you have.
        """
        return schedules.page(self._session, upcoming, limit, after)

    def get_schedule(self, name: str, upcoming: int = 3) -> ScheduleInfo:
        """Return one schedule with its next `upcoming` ticks. Raises `ScheduleNotFound` if there is none."""
        return schedules.get(self._session, name, upcoming)

    def put_schedule(
        self,
        name: str,
        task: str | HasNewTask,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: str = "UTC",
        payload: Mapping[str, Any] | None = None,
        catch_up: int = 1,
        skip_if_running: bool = False,
        replace: bool = True,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> ScheduleInfo:
        """Store a schedule that any worker fires until it is deleted, and return it.

        `task` is a handler's name, or a handler, which checks `payload` and gives its options. The other
        arguments are those of `App.schedule`, and the `Options` of each task. It replaces a stored schedule
        of this name, keeping its pause, and outranks one in the code. With the same times, no tick is lost
        or repeated. Without `replace`, it raises `InvalidState` if another schedule has the name. Calls with
        the same `request_id` take effect once.
        """
        times = checked_times(cron, every, tz)
        new = schedules.define(self._session, task, times, payload, catch_up, skip_if_running, options)
        return schedules.put(self._session, name, new, replace, request_id)

    def delete_schedule(self, name: str, *, request_id: str | None = None) -> None:
        """Delete a stored schedule. The tasks that it has already enqueued are left alone.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if the schedule is only
        declared in code, and `ScheduleNotFound` if there is none.
        """
        schedules.delete(self._session, name, request_id)

    def pause_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Stop a stored or declared schedule from ticking until `resume_schedule`, and return it.

        The pause outlasts deploys and `put_schedule`. Calls with the same `request_id` take effect once.
        Raises `ScheduleNotFound` if there is no such schedule.
        """
        return schedules.set_paused(self._session, name, True, request_id)

    def resume_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Let a paused schedule go on from its next tick, and return it. It does not catch up.

        Calls with the same `request_id` take effect once. Raises `ScheduleNotFound` if there is no such
        schedule.
        """
        return schedules.set_paused(self._session, name, False, request_id)

    def trigger_schedule(self, name: str, *, request_id: str | None = None) -> Task:
        """Enqueue a stored or declared schedule's task now, even if it is paused, and return the task.

        Its ticks stay as they are. Calls with the same `request_id` make one task. Raises `ScheduleNotFound`
        if there is no such schedule.
        """
        return schedules.trigger(self._session, name, request_id)

    def limits(self, limit: int = 100, after: str | None = None) -> builtins.list[LimitInfo]:
        """Return up to `limit` of the limits in use, sorted by key and starting after the key `after`."""
        return overrides.limits(self._session, limit, after)

    def set_share(self, key: str, weight: float | None, *, request_id: str | None = None) -> None:
        """Give a fair key `weight` starts in each round, from 0.01 to 1,000,000. None restores 1.

        It takes the filled key, and applies to tasks that are already queued. Calls with the same
        `request_id` take effect once.
        """
        overrides.set_share(self._session, key, weight, request_id)

    def shares(self, limit: int = 100, after: str | None = None) -> builtins.list[ShareInfo]:
        """Return up to `limit` of the weights that are set, sorted by key and starting after `after`."""
        return overrides.shares(self._session, limit, after)

    def tenants(self, cursor: str | None = None) -> TenantPage:
        """Return the fair keys that have ready tasks, starting with the one that has waited longest.

        One page covers about 5,000 groups of tasks. If its `cursor` is set, pass that to get the rest, among
        which a key may appear again with its other tasks.
        """
        return tenants.waiting(self._session, cursor)

    def set_limit(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        per: Duration | None = None,
        burst: float | None = None,
        request_id: str | None = None,
    ) -> None:
        """Set bounds on the limit with this filled key, which outrank the declared ones until `clear_limit`.

        It replaces any earlier call's bounds. Without `concurrency`, or without `rate`, that bound stays as
        the code declares it. `per` and `burst` belong to `rate`, and default as in `Limit`. Calls with the
        same `request_id` take effect once.
        """
        overrides.set_limit(
            self._session, key, overrides.rule(key, concurrency, rate, per, burst), request_id
        )

    def clear_limit(self, key: str, *, request_id: str | None = None) -> None:
        """Undo `set_limit`, so that the limit is as the code declares it. If it was not set, do nothing.

        Calls with the same `request_id` take effect once.
        """
        overrides.set_limit(self._session, key, None, request_id)

    def doctor(self) -> builtins.list[Finding]:
        """Return findings on the store's settings, tasks that no worker serves, and blocked order keys."""
        settings = self._session.call(lambda store: store.diagnose())
        return [*settings, *registry.unserved(self._session), *blocked_keys(self._session)]

    def _pause(self, queue: str | None, name: str | None, *, paused: bool) -> None:
        wanted = lane_query(None, queue, name)
        self._session.call(lambda store: store.pause(wanted.queue or "", wanted.name or "", paused))


def _request(request_id: str | None) -> str | None:
    return None if request_id is None else validation.text("request_id", request_id)
