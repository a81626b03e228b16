"""What a web framework tells dibs about its database, its transactions and its threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")


class Location(Struct, frozen=True):
    """Where a client's store is."""

    url: str | None
    """The store's URL, or None for the default."""
    namespace: str | None
    """The namespace, or None for the default."""
    scope: Hashable = None
    """The store is opened again when this changes, which empties one that is in memory."""


class OpenTransaction(Protocol):
    """A transaction of the framework's, which decides whether what is enqueued in it is stored."""

    def write(self, send: Callable[[Any], None]) -> None:
        """Call `send(connection)` in the transaction, or else `send(None)` once it has committed."""

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether what is written at this point has since been rolled back."""


class BorrowedConnection(Protocol):
    """The framework's own connection, for one try of an atomic step."""

    holds_store: bool
    """Whether the store is in its database. If so, dibs begins and ends the transaction."""

    def open(self) -> AbstractContextManager[Any]:
        """Return a context that gives the driver's connection. Without `holds_store`, it is the transaction.

        It is entered again for each resend.
        """

    def around(self, connection: Any) -> AbstractContextManager[None]:
        """Return a context for the step's function, which is about to be given this connection."""

    def committed(self) -> None:
        """Do what has waited for the commit. This must not raise, since the step is stored."""


class Framework(Protocol):
    """A framework that a client and its app live in. `set_framework` connects the two."""

    def location(self) -> Location:
        """Return where the store is now. This is asked before every call, unless a URL has been given."""

    def load(self) -> None:
        """Import the project's handlers. A worker's command and the test harness call this."""

    def transaction(self, connection: Any, by_name: bool) -> OpenTransaction | None:
        """Return the transaction that this thread's enqueue belongs to, or None to store it as usual.

        `connection` is the caller's option. `by_name` is true for a method of the client itself.
        """

    def holds_write_lock(self) -> bool:
        """Return whether this thread has a transaction open on the store's own database."""

    def borrow(self, direct: bool) -> BorrowedConnection | None:
        """Return the connection for an atomic step, or None to use one of the store's.

        `direct` is true if the handler was called with no task, so that no store takes part.
        """

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call the function on the thread that has this coroutine's transactions, and return its value."""

    def around_thread(self) -> AbstractContextManager[None]:
        """Return a context for a coroutine's blocking step, which is entered on the step's thread."""

    def around_coroutine(self) -> AbstractAsyncContextManager[None]:
        """Return a context for each run of a handler that is a coroutine."""
