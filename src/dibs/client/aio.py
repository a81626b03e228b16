"""`AsyncClient`: the same queue, as coroutines."""

from __future__ import annotations

import builtins
import functools
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from dibs.client import producing, results, views
from dibs.client.claims import known_id
from dibs.client.sending import asend
from dibs.client.sync import Client
from dibs.client.threads import call_store, run_in_thread
from dibs.core import codec
from dibs.core.model import Task
from dibs.core.options import NewTask, Options, TaskLike
from dibs.core.records import InsertParams, Stored
from dibs.core.validation import Duration

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dibs.client.coalescer import EnqueueCoalescer

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call_store(self._client._session, lambda: method(self._client, *args, **kwargs))

    return call


class AsyncClient:
    """`Client`'s methods as coroutines. Enqueues that overlap in time share one write."""

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        timeout: Duration | None = None,
        max_payload: int | None = None,
        max_result: int | None = None,
    ) -> None:
        self._client = Client(
            url, namespace=namespace, timeout=timeout, max_payload=max_payload, max_result=max_result
        )
        self._coalescers: weakref.WeakKeyDictionary[AbstractEventLoop, EnqueueCoalescer] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def url(self) -> str:
        return self._client.url

    @property
    def namespace(self) -> str:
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
        task = NewTask(name, payload, **options)
        return (await self._submit(producing.order(self._client._session, [task], request_id=request_id)))[0]

    async def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> builtins.list[Task]:
        return await self._submit(producing.order(self._client._session, tasks, connection))

    async def result(self, task_id: TaskLike, timeout: Duration | None = None) -> Any:
        return results.read(
            await results.await_end(self._client._session, known_id(task_id), timeout), codec.PLAIN
        )

    async def _submit(self, order: producing.Order) -> builtins.list[Task]:
        tasks = producing.collected(self._client._session, order)
        if tasks is None:
            tasks = []
            for part in producing.parts(order.inserts):
                stored = await self._send(part, order.connection)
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

    async def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        # Not on the client's own threads, which may all be waiting out an outage.
        await run_in_thread(self._client.close)

    aclose = close
    claim = _threaded(Client.claim)
    claim_many = _threaded(Client.claim_many)
    renew = _threaded(Client.renew)
    complete = _threaded(Client.complete)
    fail = _threaded(Client.fail)
    release = _threaded(Client.release)
    get = _threaded(Client.get)
    get_many = _threaded(Client.get_many)
    list = _threaded(Client.list)
    count = _threaded(Client.count)
    logs = _threaded(Client.logs)
    log = _threaded(Client.log)
    cancel = _threaded(Client.cancel)
    replay = _threaded(Client.replay)
    cancel_many = _threaded(Client.cancel_many)
    replay_many = _threaded(Client.replay_many)
    purge = _threaded(Client.purge)
    pause = _threaded(Client.pause)
    resume = _threaded(Client.resume)
    signal = _threaded(Client.signal)
    explain = _threaded(Client.explain)
    inspect = _threaded(Client.inspect)
    stats = _threaded(Client.stats)
    workers = _threaded(Client.workers)
    schedules = _threaded(Client.schedules)
    limits = _threaded(Client.limits)
    doctor = _threaded(Client.doctor)
