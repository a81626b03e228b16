"""The exchange, which is a worker's one call: it settles, renews, maintains and claims."""

from __future__ import annotations

from dibs.core.exchange import Exchange, Job, Reply
from dibs.core.records import BATCH_SIZE
from dibs.stores.sqlite import edges, limits, maintenance, settle, subscriptions, transitions
from dibs.stores.sqlite.claim import claim, renew_earlier_claim
from dibs.stores.sqlite.tx import Tx


def exchange(tx: Tx, request: Exchange, *, recover: bool) -> Reply:
    settled = settle.settle(tx, request.outcomes)
    renewed = [settle.renew(tx, renewal, linger=request.linger) for renewal in request.renewals]
    if request.undelivered:
        renew_earlier_claim(tx, request.undelivered)
    if request.rewind:
        limits.rewind(tx, request.rewind)
    may_recover = recover and tx.now <= (request.recover_until or tx.now)
    recovered = maintenance.recover_leases(tx) if may_recover else []
    if request.maintenance:
        maintenance.run(tx, request.deletion_slack, len(request.outcomes))
    more = edges.settle(tx, BATCH_SIZE + len(request.outcomes))
    jobs: list[Job] = []
    if request.claim_request:
        jobs, unfinished = claim(tx, request.claim_request)
        more = more or unfinished
    transitions.write_indexes(tx)
    limits.write(tx)
    records = (
        [tx.task(job.id) for job in jobs] if request.claim_request and request.claim_request.full else []
    )
    next_at = None
    if request.maintenance:
        with_reviews = bool(request.claim_request)
        next_at = maintenance.next_at(tx, with_reviews=with_reviews, deletion_slack=request.deletion_slack)
    return Reply(
        now=tx.now,
        settled=settled,
        renewed=renewed,
        jobs=jobs,
        records=records,
        next_at=next_at,
        more=more,
        cancels=tx.cancels,
        peeked=subscriptions.peek(tx, request.peek) if request.peek else {},
        recovered=recovered,
    )
