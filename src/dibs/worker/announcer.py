"""Writing a worker's announcement, at a cost that does not grow with its handlers and queues."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from datetime import UTC, datetime

import msgspec

from dibs.app.app import App
from dibs.client import key_values, registry
from dibs.core import codec
from dibs.core.ids import digest, new_id
from dibs.core.model import WorkerInfo
from dibs.core.records import SECOND
from dibs.worker.config import WorkerConfig

_INLINE_BYTES = 2_048  # Longer lists of names and queues go in an entry of their own.
_KEEP_LISTS = 3_600  # That entry is kept for this many seconds, and written again when half have passed.


class _Peer(msgspec.Struct):
    """The part of an announcement that says whether its worker competes with this one."""

    names: list[str]
    queues: list[str] | None
    concurrency: int
    processes: int
    running: int
    starting: bool = False
    lists: str | None = None


class Announcer:
    def __init__(self, app: App, config: WorkerConfig, processes: int) -> None:
        self._app = app
        self._store = app._session.store
        self._config = config
        self._processes = processes
        self._key = f"{config.name[:150]} {new_id()}"
        self._started_at = datetime.now(UTC)
        self._names, self._queues = sorted(config.names), config.queues
        self._lists = msgspec.json.encode([self._names, self._queues])
        self._lists_key = None
        if len(self._lists) > _INLINE_BYTES:
            self._names, self._queues, self._lists_key = [], [], digest(self._lists)
        self._rewrite_lists_at = 0.0
        self._version = 0  # of the announcement, when it was last written

    def announce(self, ttl: int, running: int, starting: bool = False) -> None:
        info = WorkerInfo(
            name=self._config.name,
            host=socket.gethostname(),
            pid=os.getpid(),
            names=self._names,
            queues=self._queues,
            concurrency=self._config.concurrency,
            processes=self._processes,
            running=running,
            started_at=self._started_at,
            seen_at=self._started_at,
            schedules=fingerprints(self._app),
            starting=starting,
        )
        if self._lists_key is None:
            key_values.put(self._store, registry.WORKER, self._key, msgspec.json.encode(info), ttl)
            return
        value = msgspec.json.encode(msgspec.to_builtins(info) | {"lists": self._lists_key})
        write = key_values.change(registry.WORKER, self._key, value, ttl, self._version)
        # If the announcement is not as it was left, the store may have lost the lists too.
        if time.monotonic() >= self._rewrite_lists_at or not self._store.write_key_values([write])[0]:
            write.expect = None
            lists = key_values.change(
                registry.WORKER_LISTS, self._lists_key, self._lists, _KEEP_LISTS * SECOND
            )
            self._store.write_key_values([lists, write])
            self._rewrite_lists_at = time.monotonic() + _KEEP_LISTS / 2
        self._version = write.version

    def count_peers(self) -> int:
        """How many other workers have announced the same names and queues, and had a free slot."""
        own, count = (self._names, self._queues, self._lists_key), 0
        for entry in key_values.every(self._store, registry.WORKER)[1]:
            with contextlib.suppress(*codec.UNREADABLE):
                peer = msgspec.json.decode(entry.value, type=_Peer)
                has_room = not peer.starting and peer.running < peer.concurrency * max(peer.processes, 1)
                count += has_room and (peer.names, peer.queues, peer.lists) == own and entry.name != self._key
        return count


def fingerprints(app: App) -> dict[str, str]:
    """Return the digest of each schedule that the app declares, by its name."""
    return {name: build().fingerprint for name, build in list(app._session.declared_schedules.items())}
