"""`AsyncClient`: the methods of `Client`, as coroutines.

Each method repeats the signature and docstring of its counterpart, because editors read those from the
source. tests/client/test_async_parity.py keeps the two in step.
"""

from __future__ import annotations

import builtins
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, Unpack

from dibs.client import channels, producing, results, streams, views
from dibs.client.claims import known_id
from dibs.client.search import Filters
from dibs.client.sending import asend
from dibs.client.sync import Client
from dibs.client.threads import call_store, run_in_thread
from dibs.core import codec
from dibs.core.events import Chunk, Message
from dibs.core.model import (
    Claim,
    Explanation,
    Inspection,
    LimitInfo,
    LogEntry,
    Page,
    ScheduleInfo,
    ShareInfo,
    StepPage,
    Task,
    TaskError,
    TenantPage,
    WorkerInfo,
)
from dibs.core.options import HasNewTask, NewTask, Options, TaskLike
from dibs.core.records import Finding, InsertParams, Status, Stored
from dibs.core.statistics import Stats
from dibs.core.validation import Duration

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dibs.client.coalescer import EnqueueCoalescer

P = ParamSpec("P")
T = TypeVar("T")


class AsyncClient:
    """The methods of `Client` as coroutines, which raise the same errors.

    Store calls run on dibs's own threads, and enqueues that overlap in time share one write.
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
        self._client = Client(
            url, namespace=namespace, timeout=timeout, max_payload=max_payload, max_result=max_result
        )
        self._coalescers: weakref.WeakKeyDictionary[AbstractEventLoop, EnqueueCoalescer] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def url(self) -> str:
        """The store's URL, without its password."""
        return self._client.url

    @property
    def namespace(self) -> str:
        """The namespace that this client works in. Namespaces in one store never see each other's tasks."""
        return self._client.namespace

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def enqueue(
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
        task = NewTask(name, payload, **options)
        return (await self._submit(producing.prepare(self._client._session, [task], request_id=request_id)))[
            0
        ]

    async def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> builtins.list[Task]:
        """Check all of the tasks, store them, and return them in order. Raises as `enqueue` does.

        Up to 20,000 tasks and 64 MB are stored together or not at all, and more than that is stored in parts.
        With `connection`, they are stored in your own SQL transaction.
        """
        return await self._submit(producing.prepare(self._client._session, tasks, connection))

    async def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        """Wait for the task to end, and return its result as JSON values.

        Raises `TaskFailed` if it ends without one, the built-in `TimeoutError` if it has not ended within
        `timeout`, and `TaskNotFound` if it is not kept.
        """
        return results.read(
            await results.await_end(self._client._session, known_id(task_id), timeout), codec.PLAIN
        )

    async def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        # This does not use the client's own threads, because during an outage they may all be busy.
        await run_in_thread(self._client.close)

    async def aclose(self) -> None:
        """Do the same as `close`, under the name that `contextlib.aclosing` calls."""
        await self.close()

    async def claim(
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
        return await self._in_thread(self._client.claim, worker, lease, names, queues)

    async def claim_many(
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
        return await self._in_thread(
            self._client.claim_many, count, worker, lease, names, queues, request_id=request_id
        )

    async def renew(self, task_id: TaskLike, token: str, lease: Duration | None = None) -> datetime:
        """Make the lease end `lease` from now, by default the claim's own length, and return that time.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        return await self._in_thread(self._client.renew, task_id, token, lease)

    async def complete(self, task_id: TaskLike, token: str, result: Any = None) -> None:
        """End a claimed task with `result`, a JSON value. Repeating the call changes nothing.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `TooLarge` if the result is over `max_result`.
        """
        await self._in_thread(self._client.complete, task_id, token, result)

    async def fail(
        self, task_id: TaskLike, token: str, error: str | BaseException | TaskError, retry: bool = True
    ) -> None:
        """End the attempt with an error. The task is retried if `retry` is true and it has attempts left, and
        otherwise becomes a dead letter.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept. Raises `InvalidTask` if `error` is of another type.
        """
        await self._in_thread(self._client.fail, task_id, token, error, retry)

    async def release(self, task_id: TaskLike, token: str, delay: Duration = 0) -> None:
        """Give a claimed task back, with no attempt used. Without a `delay`, it keeps its place in the queue.

        Raises `LeaseLost` if `token` is not that of the task's current claim, and `TaskNotFound` if the task
        is not kept.
        """
        await self._in_thread(self._client.release, task_id, token, delay)

    async def get(self, task_id: TaskLike) -> Task:
        """Return the task as it is now. Raises `TaskNotFound` if the task is not kept."""
        return await self._in_thread(self._client.get, task_id)

    async def get_many(self, task_ids: Iterable[TaskLike]) -> builtins.list[Task | None]:
        """Return the tasks in the order asked for, with None for each that is not kept.

        Raises `InvalidTask` if it is given one id in place of a list.
        """
        return await self._in_thread(self._client.get_many, task_ids)

    async def list(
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
        return await self._in_thread(self._client.list, status, queue, name, key, limit, cursor, **filters)

    async def count(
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
        return await self._in_thread(self._client.count, status, queue, name, key, **filters)

    async def logs(self, task_id: TaskLike) -> builtins.list[LogEntry]:
        """Return the task's history, oldest first: each claim and ending, among the lines written by `log`.

        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.logs, task_id)

    async def log(self, /, task_id: TaskLike, message: str, level: str = "info", **data: Any) -> None:
        """Add a line to the task's history, with `data` as its fields. This needs no claim.

        Raises `TaskNotFound` if the task is not kept.
        """
        await self._in_thread(self._client.log, task_id, message, level, **data)

    async def cancel(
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
        return await self._in_thread(
            self._client.cancel, task_id, reason, descendants=descendants, request_id=request_id
        )

    async def replay(self, task_id: TaskLike, fresh: bool = False, *, request_id: str | None = None) -> Task:
        """Queue a final task again with its attempts reset, revive the tasks that its failure stopped, and
        return it.

        Its steps and signals are kept, unless `fresh` is true or it had completed. Calls with the same
        `request_id` take effect once. Raises `InvalidState`, with the reason, if it is not final or cannot
        run again yet, and `TaskNotFound` if it is not kept.
        """
        return await self._in_thread(self._client.replay, task_id, fresh, request_id=request_id)

    async def edit(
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
        return await self._in_thread(
            self._client.edit,
            task_id,
            payload=payload,
            run_at=run_at,
            delay=delay,
            priority=priority,
            queue=queue,
            request_id=request_id,
        )

    async def fork(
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
        return await self._in_thread(
            self._client.fork, task_id, from_step, payload, steps, request_id=request_id
        )

    async def cancel_many(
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
        return await self._in_thread(
            self._client.cancel_many,
            status,
            queue,
            name,
            key,
            reason=reason,
            request_id=request_id,
            **filters,
        )

    async def replay_many(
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
        return await self._in_thread(
            self._client.replay_many, status, queue, name, key, fresh=fresh, request_id=request_id, **filters
        )

    async def purge(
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
        return await self._in_thread(
            self._client.purge, status, older_than, queue=queue, name=name, request_id=request_id, **filters
        )

    async def delete(self, task_id: TaskLike, *, request_id: str | None = None) -> None:
        """Delete one final task, with its history and steps. If it blocks an order key, the next task starts.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if it has not ended or a
        dependent may still need it, and `TaskNotFound` if it is not kept.
        """
        await self._in_thread(self._client.delete, task_id, request_id=request_id)

    async def pause(self, queue: str | None = None, name: str | None = None) -> None:
        """Start no more tasks of this queue, name, or both; with neither, of any. Running tasks go on."""
        await self._in_thread(self._client.pause, queue, name)

    async def resume(self, queue: str | None = None, name: str | None = None, *, exact: bool = False) -> None:
        """Lift every pause that lies within this queue, this name, or both; with neither, every pause.

        With `exact`, it lifts only the pause that `pause` set with the same arguments.
        """
        await self._in_thread(self._client.resume, queue, name, exact=exact)

    async def signal(self, task_id: TaskLike, name: str, value: Any = None) -> None:
        """Send the value that the task's `ctx.receive(name)` returns. One that comes early is kept.

        `value` is a JSON value, a dataclass or a model. Raises `InvalidState` if the signal already has
        another value, if the wait has timed out, or if the task has ended.
        Raises `TaskNotFound` if the task is not kept.
        """
        await self._in_thread(self._client.signal, task_id, name, value)

    async def steps(self, task_id: TaskLike, after: str | None = None, limit: int = 100) -> StepPage:
        """Return a page of up to `limit` of the task's stored steps and waits, in the order that they ended.

        `after` is the `cursor` of a page or of a step, or a step's name. Raises `TaskNotFound` if the task is
        not kept.
        """
        return await self._in_thread(self._client.steps, task_id, after, limit)

    async def publish(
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
        session = self._client._session
        await channels.apublish(
            session, channels.prepare(session, channel, value, keep, request_id), connection
        )

    async def read(
        self, channel: str, after: str | None = None, limit: int = 100, wait: Duration = 0
    ) -> builtins.list[Message]:
        """Return up to `limit` of a channel's messages, from the oldest kept or after the cursor `after`.

        If there is none, it waits up to `wait` for one, and then returns an empty list. Reading removes
        nothing. Raises `MessagesExpired` if messages that came after `after` have expired.
        """
        return await channels.aread(self._client._session, channels.prepare_read(channel, after, limit, wait))

    def stream(self, task_id: TaskLike, after: str | None = None) -> AsyncIterator[Chunk]:
        """Return an iterator of the chunks that the task emits, from its first or after the cursor `after`.

        It waits for new chunks, and ends when the task does, in whatever way. A chunk whose `reset` is true
        withdraws earlier ones. Iterating raises `TaskNotFound` if the task is not kept.
        """
        return streams.afollow(streams.StreamReader(self._client._session, task_id, after))

    async def explain(self, task_id: TaskLike) -> Explanation:
        """Return what the task is doing, or why it is not running.

        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.explain, task_id)

    async def inspect(self, task_id: TaskLike) -> Inspection:
        """Return the task with its attempts, history, steps, relatives and limits.

        All of it is read at one instant, except for history or steps beyond the first 2 MB or 1,000 steps.
        Raises `TaskNotFound` if the task is not kept.
        """
        return await self._in_thread(self._client.inspect, task_id)

    async def stats(self) -> Stats:
        """Return the counts, totals and durations of the namespace, and of each queue and lane in it."""
        return await self._in_thread(self._client.stats)

    async def workers(self) -> builtins.list[WorkerInfo]:
        """Return the live workers: those whose latest announcement has not expired."""
        return await self._in_thread(self._client.workers)

    async def schedules(
        self, upcoming: int = 3, *, limit: int | None = None, after: str | None = None
    ) -> builtins.list[ScheduleInfo]:
        """Return the stored schedules and those that live workers declare, with their next `upcoming` ticks.

        They are sorted by name. For a page of them, give `limit`, and as `after` the last name that you have.
        """
        return await self._in_thread(self._client.schedules, upcoming, limit=limit, after=after)

    async def get_schedule(self, name: str, upcoming: int = 3) -> ScheduleInfo:
        """Return one schedule with its next `upcoming` ticks. Raises `ScheduleNotFound` if there is none."""
        return await self._in_thread(self._client.get_schedule, name, upcoming)

    async def put_schedule(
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
        return await self._in_thread(
            self._client.put_schedule,
            name,
            task,
            cron,
            every=every,
            tz=tz,
            payload=payload,
            catch_up=catch_up,
            skip_if_running=skip_if_running,
            replace=replace,
            request_id=request_id,
            **options,
        )

    async def delete_schedule(self, name: str, *, request_id: str | None = None) -> None:
        """Delete a stored schedule. The tasks that it has already enqueued are left alone.

        Calls with the same `request_id` take effect once. Raises `InvalidState` if the schedule is only
        declared in code, and `ScheduleNotFound` if there is none.
        """
        await self._in_thread(self._client.delete_schedule, name, request_id=request_id)

    async def pause_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Stop a stored or declared schedule from ticking until `resume_schedule`, and return it.

        The pause outlasts deploys and `put_schedule`. Calls with the same `request_id` take effect once.
        Raises `ScheduleNotFound` if there is no such schedule.
        """
        return await self._in_thread(self._client.pause_schedule, name, request_id=request_id)

    async def resume_schedule(self, name: str, *, request_id: str | None = None) -> ScheduleInfo:
        """Let a paused schedule go on from its next tick, and return it. It does not catch up.

        Calls with the same `request_id` take effect once. Raises `ScheduleNotFound` if there is no such
        schedule.
        """
        return await self._in_thread(self._client.resume_schedule, name, request_id=request_id)

    async def trigger_schedule(self, name: str, *, request_id: str | None = None) -> Task:
        """Enqueue a stored or declared schedule's task now, even if it is paused, and return the task.

        Its ticks stay as they are. Calls with the same `request_id` make one task. Raises `ScheduleNotFound`
        if there is no such schedule.
        """
        return await self._in_thread(self._client.trigger_schedule, name, request_id=request_id)

    async def limits(self, limit: int = 100, after: str | None = None) -> builtins.list[LimitInfo]:
        """Return up to `limit` of the limits in use, sorted by key and starting after the key `after`."""
        return await self._in_thread(self._client.limits, limit, after)

    async def set_share(self, key: str, weight: float | None, *, request_id: str | None = None) -> None:
        """Give a fair key `weight` starts in each round, from 0.01 to 1,000,000. None restores 1.

        It takes the filled key, and applies to tasks that are already queued. Calls with the same
        `request_id` take effect once.
        """
        await self._in_thread(self._client.set_share, key, weight, request_id=request_id)

    async def shares(self, limit: int = 100, after: str | None = None) -> builtins.list[ShareInfo]:
        """Return up to `limit` of the weights that are set, sorted by key and starting after `after`."""
        return await self._in_thread(self._client.shares, limit, after)

    async def tenants(self, cursor: str | None = None) -> TenantPage:
        """Return the fair keys that have ready tasks, starting with the one that has waited longest.

        One page covers about 5,000 groups of tasks. If its `cursor` is set, pass that to get the rest, among
        which a key may appear again with its other tasks.
        """
        return await self._in_thread(self._client.tenants, cursor)

    async def set_limit(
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
        await self._in_thread(
            self._client.set_limit,
            key,
            concurrency=concurrency,
            rate=rate,
            per=per,
            burst=burst,
            request_id=request_id,
        )

    async def clear_limit(self, key: str, *, request_id: str | None = None) -> None:
        """Undo `set_limit`, so that the limit is as the code declares it. If it was not set, do nothing.

        Calls with the same `request_id` take effect once.
        """
        await self._in_thread(self._client.clear_limit, key, request_id=request_id)

    async def doctor(self) -> builtins.list[Finding]:
        """Return findings on the store's settings, tasks that no worker serves, and blocked order keys."""
        return await self._in_thread(self._client.doctor)

    async def _in_thread(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call_store(self._client._session, lambda: method(*args, **kwargs))

    async def _submit(self, wanted: producing.Submission) -> builtins.list[Task]:
        tasks = producing.collected(self._client._session, wanted)
        if tasks is None:
            tasks = []
            for part in producing.parts(wanted.inserts):
                stored = await self._send(part, wanted.connection)
                tasks += views.new_tasks(part, stored.records, stored.now)
        return tasks

    async def _send(self, inserts: builtins.list[InsertParams], connection: Any) -> Stored:
        from asyncio import get_running_loop

        from dibs.client.coalescer import EnqueueCoalescer

        session = self._client._session
        if connection is not None:
            return await asend(session, inserts, connection)
        loop = get_running_loop()
        if loop not in self._coalescers:
            self._coalescers[loop] = EnqueueCoalescer(session)
        return await self._coalescers[loop].send(inserts)
