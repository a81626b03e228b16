"""`StoreSession`: a client's access to its store."""

from __future__ import annotations

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from dibs.client import notifications
from dibs.client.framework import Framework, Location
from dibs.client.writer import SharedWriter
from dibs.core import codec, validation
from dibs.core.metadata import EnqueueHook
from dibs.core.records import RESEND_WINDOW, SECOND
from dibs.core.schedules import Schedule
from dibs.core.validation import Duration
from dibs.errors import ConfigError, InvalidState, InvalidTask, StoreFull, StoreUnavailable
from dibs.stores import open_store
from dibs.stores.contract import Settings, Store
from dibs.stores.urls import absolute, redact, sqlite_file

T = TypeVar("T")

DEFAULT_URL = "sqlite:///dibs.db"
DEFAULT_TIMEOUT = 15.0
# A store remembers a call for RESEND_WINDOW. Stopping at half of that, a resend is always recognized.
_LONGEST_TIMEOUT = RESEND_WINDOW / SECOND / 2
_LARGEST_VALUE = 64 * codec.MAX_SIZE

# The enqueue hooks of observers, which apply to every session.
process_enqueue_hooks: list[Callable[[str, str | None], Mapping[str, str]]] = []

_opening = threading.Lock()
# The folders of the apps whose workers run in this process.
_worker_folders: list[str | None] = []


class StoreSession:
    """Holds a client's settings, opens its store on first use, and resends calls until their deadline."""

    def __init__(self) -> None:
        self._url: tuple[str, str | None] | None = None  # The URL, and the folder in which it was given.
        # $DIBS_URL is read only at the first call, and by then the process may have changed directory.
        self._folder = _current_folder()
        self._written_url = ""
        self._namespace: str | None = None
        self._opened: tuple[Settings, Store] | None = None
        self._writer: SharedWriter | None = None
        self.framework: Framework | None = None
        self._location = Location(None, None)  # The framework's latest word, which a given URL outranks.
        self.timeout = DEFAULT_TIMEOUT
        self.max_payload = self.max_result = codec.MAX_SIZE
        self.clock: Callable[[], int] | None = None
        self.enqueue_hooks: list[Callable[[str, str | None], dict[str, str]]] = []
        self.header_hooks: list[EnqueueHook] = []  # those of `App.on_enqueue`
        # For each handler of the app: what checks and encodes a payload that is to replace a task's.
        self.payload_encoders: dict[str, Callable[[Mapping[str, Any]], tuple[bytes, list[str]]]] = {}
        # The schedules that this session's app declares, each as a function that builds it.
        self.declared_schedules: dict[str, Callable[[], Schedule]] = {}

    def configure(
        self,
        url: str | None,
        namespace: str | None,
        timeout: Duration | None,
        max_payload: int | None,
        max_result: int | None,
    ) -> None:
        """Change what is given, and leave the rest."""
        if url is not None and not isinstance(url, str):
            raise ConfigError(f"url: expected a string such as {DEFAULT_URL!r}, got a {type(url).__name__}")
        if namespace is not None:
            validation.text("namespace", namespace)
        if timeout is not None:
            if validation.seconds("timeout", timeout, positive=True) > _LONGEST_TIMEOUT:
                raise InvalidTask(f"timeout: a call can be resent safely for at most {_LONGEST_TIMEOUT:g} s")
            self.timeout = validation.seconds("timeout", timeout)
        if max_payload is not None:
            self.max_payload = validation.integer("max_payload", max_payload, 2, _LARGEST_VALUE)
        if max_result is not None:
            self.max_result = validation.integer("max_result", max_result, 4, _LARGEST_VALUE)
        if url is not None and self.framework:
            self._follow(self.framework)  # The namespace is still the framework's.
        if url is not None or namespace is not None:
            self.close()
            self._opened = None
            self._namespace = namespace or self._namespace
        if url is not None:
            self._url = url, _current_folder()

    @contextmanager
    def sharing_folder(self) -> Iterator[None]:
        """Make new sessions resolve relative paths from this one's folder, since a handler may chdir."""
        _worker_folders.append(self._folder)
        try:
            yield
        finally:
            _worker_folders.remove(self._folder)

    def _current(self) -> tuple[Settings, Store]:
        if self.framework:
            self._follow(self.framework)
        return self._opened or self._open()

    def _follow(self, framework: Framework) -> None:
        """Leave the store if the framework has moved it, as it does when a test begins."""
        if self._url is None and (location := framework.location()) != self._location:
            with _opening:
                if location == self._location:
                    return
                left, self._opened, self._location = self._opened, None, location
            _close(left)

    def _open(self) -> tuple[Settings, Store]:
        with _opening:
            if self._opened is None:
                default = self._location.url or os.environ.get("DIBS_URL") or DEFAULT_URL
                written, folder = self._url or (default, self._folder)
                self._written_url, url = written, absolute(written, folder)
                namespace = self._chosen_namespace()
                # One try gets a third of the timeout, so that a silent connection leaves time to try another.
                settings = Settings(
                    url, validation.text("namespace", namespace), self.timeout / 3, self.clock
                )
                self._opened = settings, open_store(settings)
            return self._opened

    @property
    def settings(self) -> Settings:
        return self._current()[0]

    @property
    def url(self) -> str:
        """The URL as the user wrote it, unless a change of directory has made that name another file."""
        resolved = self.settings.url
        with suppress(ConfigError):
            if absolute(self._written_url, _current_folder()) == resolved:
                return self._written_url
        return resolved

    @property
    def namespace(self) -> str:
        """The namespace. Reading it opens no store, because a handler's direct call must not need one."""
        if self.framework:
            self._follow(self.framework)
        return self._opened[0].namespace if self._opened else self._chosen_namespace()

    def _chosen_namespace(self) -> str:
        return self._namespace or self._location.namespace or os.environ.get("DIBS_NAMESPACE") or "dibs"

    @property
    def store(self) -> Store:
        return self._current()[1]

    @property
    def writer(self) -> SharedWriter:
        """The writer that this process's running handlers share."""
        store, writer = self.store, self._writer
        if writer is None or writer.store is not store:
            with _opening:
                if self._writer is None or self._writer.store is not store:
                    self._writer = SharedWriter(store)
                writer = self._writer
        return writer

    @property
    def private(self) -> bool:
        """Whether the store is in memory, where no other process or session can reach it."""
        return self.settings.url.startswith("memory:")

    def shares_store_with(self, other: StoreSession) -> bool:
        if other is self:
            return True
        mine, theirs = self.settings, other.settings
        return not self.private and (mine.url, mine.namespace) == (theirs.url, theirs.namespace)

    def call(self, request: Callable[[Store], T]) -> T:
        """Return `request(store)`, retrying while the store is unavailable and `timeout` has not passed."""
        store, began, pause = self._current()[1], time.monotonic(), 0.01
        while True:
            try:
                return request(store)
            except StoreFull:
                raise
            except StoreUnavailable as error:
                self._refuse_own_lock()
                if time.monotonic() + pause - began >= self.timeout:
                    raise StoreUnavailable(
                        f"{redact(self.settings.url)} was unavailable for {self.timeout:g} s: {error}"
                    ) from None
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 0.5)

    def _refuse_own_lock(self) -> None:
        """Stop resending a write that most likely waits for this very thread's transaction."""
        if self.framework and sqlite_file(self.settings.url) and self.framework.holds_write_lock():
            raise InvalidState(
                "this call would wait for SQLite's one write lock, which your open transaction holds; only "
                "enqueues and publish join a transaction, so make this call after the commit"
            )

    def meta(self, name: str, queue: str | None = None) -> dict[str, str] | None:
        """Return what the enqueue hooks want stored with a new task, such as a trace context."""
        if not (self.enqueue_hooks or process_enqueue_hooks):
            return None
        hooks = (*self.enqueue_hooks, *process_enqueue_hooks)
        return {key: value for hook in hooks for key, value in hook(name, queue).items()} or None

    def close(self) -> None:
        _close(self._opened)


def _close(opened: tuple[Settings, Store] | None) -> None:
    if opened:
        notifications.close(opened[1])
        opened[1].close()


def _current_folder() -> str | None:
    if folders := _worker_folders[-1:]:
        return folders[0]
    try:
        return os.getcwd()
    except OSError:
        return None


def _unlock_in_child() -> None:
    global _opening
    _opening = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
