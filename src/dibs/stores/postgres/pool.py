"""Connections kept between calls. The pool has no thread of its own, so it survives a fork."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from dibs.stores.postgres.connection import Connection


class Pool:
    """Each purpose has a share of its own, so that no other can use up the connections that renew leases."""

    def __init__(self, params: dict[str, Any], **shares: int) -> None:
        self._params = params
        self._shares = shares
        self._state = _State(shares)

    @contextmanager
    def connection(self, purpose: str, deadline: float, otherwise: str = "") -> Iterator[Connection]:
        """A connection, which is closed if the block raises or leaves it in a transaction.

        If the purpose's share is in use, this waits for it, or for the share named `otherwise`.
        """
        if self._state.pid != os.getpid():
            self._state = _State(self._shares)
        state = self._state
        if otherwise and not state.acquire(purpose, 0):
            purpose, otherwise = otherwise, ""
        if not otherwise and not state.acquire(purpose, deadline - time.monotonic()):
            raise TimeoutError("every connection of this client stayed busy")
        try:
            connection = state.take(purpose) or Connection(self._params, deadline)
            connection.purpose, keep = purpose, False
            try:
                yield connection
                keep = connection.idle
            finally:
                if keep and state is self._state:
                    state.idle.append(connection)
                elif state.pid == os.getpid():
                    connection.close()
        finally:
            state.shares[purpose].put(None)

    def close(self) -> None:
        state, self._state = self._state, _State(self._shares)
        # Closing an inherited connection would end the parent's session.
        while state.pid == os.getpid() and (connection := state.take()):
            connection.close()


def _permits(count: int) -> SimpleQueue[None]:
    """A semaphore, without the cost of one written in Python."""
    permits: SimpleQueue[None] = SimpleQueue()
    for _ in range(count):
        permits.put(None)
    return permits


class _State:
    def __init__(self, shares: dict[str, int]) -> None:
        self.pid = os.getpid()
        self.shares = {purpose: _permits(size) for purpose, size in shares.items()}
        self.idle: list[Connection] = []

    def acquire(self, purpose: str, timeout: float) -> bool:
        try:
            self.shares[purpose].get(timeout=max(timeout, 0))
        except Empty:
            return False
        return True

    def take(self, purpose: str = "") -> Connection | None:
        """The latest idle connection, if possible one whose session has already planned this kind of call."""
        while idle := self.idle[::-1]:
            connection = next((one for one in idle if one.purpose == purpose), idle[0])
            try:
                self.idle.remove(connection)
            except ValueError:
                continue  # Another thread has taken it.
            if connection.usable():
                return connection
            connection.close()
        return None
