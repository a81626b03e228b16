"""`Client`: connecting and enqueueing. It inherits its other methods from `dibs.client.methods`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from dibs.client import producing
from dibs.client.methods.changing import Changing
from dibs.client.methods.claiming import Claiming
from dibs.client.methods.inspecting import Inspecting
from dibs.client.methods.messaging import Messaging
from dibs.client.methods.operating import Operating
from dibs.client.methods.scheduling import Scheduling
from dibs.client.session import StoreSession
from dibs.core.model import Task
from dibs.core.options import NewTask, Options
from dibs.core.validation import Duration
from dibs.stores.urls import redact


class Client(Claiming, Inspecting, Changing, Messaging, Scheduling, Operating):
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

    def enqueue_many(self, tasks: Iterable[NewTask], *, connection: Any = None) -> list[Task]:
        """Check all of the tasks, store them, and return them in order. Raises as `enqueue` does.

        Up to 20,000 tasks and 64 MB are stored together or not at all, and more than that is stored in parts.
        With `connection`, they are stored in your own SQL transaction.
        """
        return producing.submit(self._session, producing.prepare(self._session, tasks, connection))
