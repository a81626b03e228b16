"""`AsyncClient`: connecting and enqueueing. It inherits its other methods from `dibs.client.methods`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from dibs.client import producing, views
from dibs.client.methods.changing import AsyncChanging
from dibs.client.methods.claiming import AsyncClaiming
from dibs.client.methods.inspecting import AsyncInspecting
from dibs.client.methods.messaging import AsyncMessaging
from dibs.client.methods.operating import AsyncOperating
from dibs.client.methods.scheduling import AsyncScheduling
from dibs.client.sending import asend
from dibs.client.sync import Client
from dibs.client.threads import run_in_thread
from dibs.core.model import Task
from dibs.core.options import NewTask, Options
from dibs.core.records import InsertParams, Stored
from dibs.core.validation import Duration

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from dibs.client.coalescer import EnqueueCoalescer


class AsyncClient(
    AsyncClaiming, AsyncInspecting, AsyncChanging, AsyncMessaging, AsyncScheduling, AsyncOperating
):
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
        self._client: Client = Client(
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

    async def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> list[Task]:
        """Check all of the tasks, store them, and return them in order. Raises as `enqueue` does.

        Up to 20,000 tasks and 64 MB are stored together or not at all, and more than that is stored in parts.
        With `connection`, they are stored in your own SQL transaction.
        """
        return await self._submit(producing.prepare(self._client._session, tasks, connection))

    async def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        # This does not use the client's own threads, because during an outage they may all be busy.
        await run_in_thread(self._client.close)

    async def aclose(self) -> None:
        """Do the same as `close`, under the name that `contextlib.aclosing` calls."""
        await self.close()

    async def _submit(self, wanted: producing.Submission) -> list[Task]:
        session = self._client._session
        if session.framework and (taken := await session.framework.call(producing.enlisted, session, wanted)):
            return taken
        tasks = producing.collected(session, wanted)
        if tasks is None:
            tasks = []
            for part in producing.parts(wanted.inserts):
                stored = await self._send(part, wanted.connection)
                tasks += views.new_tasks(part, stored.records, stored.now)
        return tasks

    async def _send(self, inserts: list[InsertParams], connection: Any) -> Stored:
        from asyncio import get_running_loop

        from dibs.client.coalescer import EnqueueCoalescer

        session = self._client._session
        if connection is not None:
            return await asend(session, inserts, connection)
        loop = get_running_loop()
        if loop not in self._coalescers:
            self._coalescers[loop] = EnqueueCoalescer(session)
        return await self._coalescers[loop].send(inserts)
