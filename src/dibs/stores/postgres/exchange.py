"""The exchange, with the parts of it that the namespace's functions do not do."""

from __future__ import annotations

from typing import cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dibs.core.records import ClaimRequest, Exchange, Kind, Outcome, Renewal, Reply, Status
from dibs.stores.batching import fitting
from dibs.stores.postgres import wire
from dibs.stores.postgres.database import Database

# With fewer outcomes, a second call costs more than settling them beside the claim saves.
_FEWEST_APART = 100

# The tasks that a claim took and that are still running. Its receipt holds the turn, a space and the ids.
_TAKEN = """
SELECT coalesce(json_agg(json_build_array(t.id, token, attempts, octet_length(payload)) ORDER BY n), '[]')
FROM @receipts r, unnest(substr(r.value, strpos(r.value, ' ') + 1)::text[]) WITH ORDINALITY u(id, n), @tasks t
WHERE r.key = 'claim:' || $1 AND split_part(r.value, ' ', 1) = $2 AND t.id = u.id AND t.status = 'running'
"""

# Repeats `buckets.rewind`, and leaves it to upkeep to reopen the limits. A running task whose due time is
# in the future would wait for that time if it were given back, so it becomes due now.
_REWIND = """
WITH clock AS MATERIALIZED (
    SELECT coalesce($1::bigint, @clock()) AS now FROM pg_advisory_xact_lock(@lock_key('namespace'))
), running AS (
    UPDATE @tasks SET run_at = now FROM clock WHERE id = ANY (ARRAY(
        SELECT id FROM @tasks t, clock WHERE place = 'leased' AND wake_at IS NOT NULL AND run_at > now
        FOR NO KEY UPDATE OF t SKIP LOCKED
    ))
)
UPDATE @limits SET held_until = greatest(held_until - (at - now), 0), at = now, wake_at = now
FROM clock WHERE key IN (SELECT json_array_elements_text($2::json)) AND at > now
"""


class _Taken(Struct, array_like=True):
    id: str
    token: str
    attempt: int
    size: int


def exchange(db: Database, request: Exchange, timeout: float | None) -> Reply:
    deadline, claim_request = db.deadline(timeout), request.claim_request
    now, checked_now = db.now(), None
    if request.recover and request.recover_until:
        store_now = now or int(_run(db, deadline, "SELECT @clock()") or 0)
        request = replace(request, recover=store_now <= request.recover_until)
        # Recover as of the time that was checked, because the clock may step before the next statement.
        checked_now = store_now if request.recover else None
    if request.rewind is not None:
        _run(db, deadline, _REWIND, None if now is None else b"%d" % now, wire.encode(request.rewind))
    if request.undelivered and (taken := _taken(db, request.undelivered, deadline)):
        _call(db, Exchange(renewals=[Renewal(task.id, task.token) for task in taken]), deadline)
    if claim_request and claim_request.repeat and claim_request.unseen:
        _give_back_excess(db, claim_request, deadline)
    if request.apart and claim_request and len(request.outcomes) >= _FEWEST_APART:
        halves = wire.exchange(Exchange(request.outcomes)), wire.exchange(replace(request, outcomes=[]))
        if replies := db.call_twice("exchange", *halves, Reply, deadline):
            first, rest = replies
            return replace(rest, settled=first.settled, more=first.more or rest.more)
    return _call(db, request, deadline, checked_now)


def _give_back_excess(db: Database, claim_request: ClaimRequest, deadline: float) -> None:
    """A claim is bounded only by its count here, so its reply may be too large ever to arrive."""
    taken = _taken(db, claim_request, deadline)
    outcomes = [
        Outcome(
            task.id, task.token, Kind.UNSTARTED, Status.RETRY_SCHEDULED if task.attempt > 1 else Status.QUEUED
        )
        for task in taken[fitting((task.size for task in taken), claim_request.max_bytes) :]
    ]
    if outcomes:
        _call(db, Exchange(outcomes), deadline)


def _taken(db: Database, claim_request: ClaimRequest, deadline: float) -> list[_Taken]:
    found, tokens = (
        _run(db, deadline, _TAKEN, claim_request.requester.encode(), b"%d" % claim_request.turn),
        set(claim_request.tokens),
    )
    return [task for task in msgspec.json.decode(found or b"[]", type=list[_Taken]) if task.token in tokens]


def _call(db: Database, request: Exchange, deadline: float, now: int | None = None) -> Reply:
    return cast(Reply, db.call("exchange", wire.exchange(request), Reply, deadline, now))


def _run(db: Database, deadline: float, statement: str, *params: bytes | None) -> bytes | None:
    """The statement's first value, if it has one."""
    text = statement.replace("@", f'"{db.sql().schema}".{db.prefix}__')
    with db.connection(deadline, "exchanges") as connection:
        rows = connection.run(deadline, text, params)
    return rows[0][0] if rows else None
