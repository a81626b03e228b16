"""The client's side of a claim: taking one, and ending it under its token."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable
from operator import methodcaller
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from dibs.client import key_values, views
from dibs.client.reading import fetch, results_of
from dibs.client.recovery import Recovery
from dibs.client.session import StoreSession
from dibs.core import codec, retry, validation
from dibs.core.exchange import ClaimRequest, Exchange, Job, Outcome, Renewal, Reply
from dibs.core.ids import derive, new_id, new_tokens
from dibs.core.model import Claim, TaskError
from dibs.core.options import given_id, is_id
from dibs.core.records import DEFAULT_MAX_ATTEMPTS, EXCHANGE_ROWS, RESEND_WINDOW, SECOND, Record, Verdict
from dibs.core.task_spec import read_spec, spec_or_default
from dibs.errors import LeaseLost, StoreUnavailable, TaskNotFound, shown

_TOKEN = re.compile("[0-9a-f]{32}")
# A round may do only maintenance and claim nothing. This bounds how long a backlog of that holds the caller.
_MAX_EMPTY_ROUNDS = 50
_MIN_RENEWAL_INTERVAL = 0.1  # Seconds. A quicker claim is not worth renewing, however short its lease.

_recoveries: WeakKeyDictionary[StoreSession, Recovery] = WeakKeyDictionary()


class _Attempt(NamedTuple):
    id: str
    token: str
    attempt: int
    max_attempts: int


def as_id(task: object) -> str:
    """Return the task's id, or for a malformed one a string that any store accepts and none will find."""
    try:
        return known_id(task)
    except TaskNotFound:
        return "-"


def known_id(task: object) -> str:
    """Return the id of a task, a ref or an id. Raises `TaskNotFound` if no task could have it."""
    task_id = given_id(task)
    if not isinstance(task_id, str) or not is_id(task_id):
        raise TaskNotFound(task_id[:64] if isinstance(task_id, str) else shown(task_id))
    return task_id


def as_token(token: object) -> str:
    # A malformed token is replaced by a string that every store accepts, so the store gives the verdict.
    return token if isinstance(token, str) and _TOKEN.fullmatch(token) else "-"


def require(verdict: Verdict, task_id: str) -> None:
    """Raise unless a write under a token took effect."""
    if verdict is Verdict.MISSING:
        raise TaskNotFound(task_id)
    if verdict is Verdict.CANCELLED:
        raise LeaseLost(f"task {task_id} was cancelled while it ran; stop working on it")
    if verdict is not Verdict.OK:
        raise LeaseLost(
            f"this token does not hold task {task_id}: its claim has ended, or another replaced it"
        )


def default_worker() -> str:
    from socket import gethostname

    return f"{gethostname()}:{os.getpid()}"


def claim(
    session: StoreSession,
    count: int,
    worker: str,
    lease: int,
    names: Iterable[str] | None,
    queues: Iterable[str] | None,
    request_id: str | None,
) -> list[Claim]:
    """Claim in rounds that are each bounded in rows and bytes, renewing the earlier ones if that is slow."""
    wanted_names = None if names is None else dict.fromkeys(validation.texts("names", names))
    served = None if queues is None else validation.texts("queues", queues)
    recovery = _recoveries.get(session) or _recoveries.setdefault(session, Recovery())
    claims: list[Claim] = []
    turn = empty_rounds = 0
    renewed_at = time.monotonic()
    try:
        while len(claims) < count and empty_rounds < _MAX_EMPTY_ROUNDS:
            wanted = min(count - len(claims), EXCHANGE_ROWS)
            if request_id is None:
                requester, tokens = new_id(), new_tokens(wanted)
            else:
                requester = derive("claim", request_id, worker, str(turn))
                tokens = _repeatable_tokens(session, requester, wanted)
            claim_request = ClaimRequest(
                requester,
                turn=0,
                worker=worker,
                lease=lease,
                tokens=tokens,
                names=wanted_names,
                queues=served,
                full=True,
            )
            reply, before = recovery.exchange(session, claim_request), len(claims)
            for job, record in zip(reply.jobs, reply.records, strict=True):
                if readable := _as_claim(session, job, record):
                    claims.append(readable)
            turn, empty_rounds = turn + 1, empty_rounds + (len(claims) == before)
            some_unreadable = len(claims) - before < len(reply.jobs)
            try_again = recovery.follow_up(session, reply, lease, claims) or some_unreadable
            if claims and time.monotonic() - renewed_at > max(lease / SECOND / 4, _MIN_RENEWAL_INTERVAL):
                renewed_at = time.monotonic()
                claims = _renewed(session, claims)
            if not (try_again or reply.more or claim_request.filled_by(reply.jobs)):
                break
    except StoreUnavailable:
        # Raising would abandon the tasks that are already claimed, and cost each of them an attempt.
        if not claims:
            raise
    return claims


def _renewed(session: StoreSession, claims: list[Claim]) -> list[Claim]:
    """Renew the claims, and return those that are still held."""
    kept = []
    for start in range(0, len(claims), EXCHANGE_ROWS):
        batch = claims[start : start + EXCHANGE_ROWS]
        request = Exchange(renewals=[Renewal(claim.task.id, claim.token) for claim in batch])
        reply: Reply = session.call(methodcaller("exchange", request))
        for claim, (verdict, expiry) in zip(batch, reply.renewed, strict=True):
            if verdict is Verdict.OK:
                until = validation.moment(expiry)
                kept.append(
                    replace(claim, task=replace(claim.task, lease_expires_at=until), expires_at=until)
                )
    return kept


def _repeatable_tokens(session: StoreSession, requester: str, count: int) -> list[str]:
    """Make tokens that any client can make again for the same request, from a secret kept in the store."""
    kind, secret = f"request:{requester}", os.urandom(32).hex().encode()
    key_values.send(session, [key_values.change(kind, "secret", secret, RESEND_WINDOW, expect=0)])
    _, entry = session.call(lambda store: key_values.get(store, kind, "secret"))
    kept = entry.value if entry else secret
    return [derive(kept.decode(), str(index)) for index in range(count)]


def unreadable(error: BaseException) -> TaskError:
    return TaskError("UnreadableTask", f"what is stored for this task cannot be read: {error}")


def _as_claim(session: StoreSession, job: Job, record: Record) -> Claim | None:
    """Return the job as a claim. If it cannot be read, make it a dead letter and return None."""
    try:
        if read_spec(job.spec).outputs:
            record.payload = codec.fill_outputs(job.payload, results_of(session, job.after))
        if not isinstance(codec.decode(record.payload), dict):
            raise msgspec.DecodeError("its payload is not a JSON object")
    except codec.UNREADABLE as error:
        dead_lettering = Exchange([retry.dead_letter(job, unreadable(error))])
        session.call(lambda store: store.exchange(dead_lettering))
        return None
    return Claim(views.task(record), job.token, job.fence, validation.moment(record.wake_at or 0))


def settle(session: StoreSession, outcome: Outcome) -> None:
    reply = session.call(lambda store: store.exchange(Exchange([outcome])))
    if reply.more:
        finish_cascades(session)
    require(reply.settled[0], outcome.id)


def fail(session: StoreSession, task_id: str, token: str, error: TaskError, may_retry: bool) -> None:
    # Reading first is safe: the counts cannot change while the token is valid, and a write needs that.
    (record,) = fetch(session, [task_id], slim=True)
    attempts, most = (record.attempts, record.max_attempts) if record else (0, None)
    held = _Attempt(task_id, token, attempts, most or DEFAULT_MAX_ATTEMPTS)
    backoff = spec_or_default(record.spec if record else b"").backoff_or(None)
    settle(session, retry.failed(held, error, backoff) if may_retry else retry.dead_letter(held, error))


def renew(session: StoreSession, renewal: Renewal) -> int:
    verdict, expiry = session.call(lambda store: store.exchange(Exchange(renewals=[renewal]))).renewed[0]
    require(verdict, renewal.id)
    return expiry


def finish_cascades(session: StoreSession) -> None:
    """Pass a task's ending on to all of its dependents now, so that the caller sees the whole effect."""
    while session.call(lambda store: store.exchange(Exchange())).more:
        pass
