"""The store, guarded so that what PostgreSQL cannot hold fails one call or one task, and never a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from dibs.core.records import Exchange, InsertParams, Reply, Stored
from dibs.errors import TooLarge
from dibs.stores.postgres import long_keys, wire
from dibs.stores.postgres.store import PostgresStore


class CheckedStore(PostgresStore):
    def enqueue(self, inserts: Sequence[InsertParams], connection: Any = None) -> Stored:
        if connection is None:
            long_keys.check(self._db, inserts)
        return super().enqueue(inserts, connection)

    def try_enqueue(self, inserts: Sequence[InsertParams]) -> Stored | None:
        """As `enqueue`, but returns None, with nothing stored, instead of waiting long for a lock."""
        if len(inserts) == 1 and (now := self._db.enqueue_lone(inserts[0])) is not None:
            return Stored(now, [None])
        long_keys.check(self._db, inserts)
        stored: Stored | None = self._db.try_call("enqueue", [wire.inserts(inserts)], Stored)
        return stored

    def exchange(self, request: Exchange, timeout: float | None = None) -> Reply:
        try:
            return super().exchange(request, timeout)
        except TooLarge:
            outcomes = [long_keys.storable(self._db, outcome) for outcome in request.outcomes]
            if outcomes != request.outcomes:
                return self.exchange(replace(request, outcomes=outcomes), timeout)
        long_keys.dead_letter_stored(self._db)
        return super().exchange(request, timeout)
