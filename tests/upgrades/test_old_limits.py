"""Tasks that waited at limits in format 1 keep to them, and share them with tasks that have new options."""

from collections import Counter

import pytest

import dibs
from tests.upgrades.program import DAY, LANES, SHARED, TENANTS, WAITERS

pytestmark = pytest.mark.shared


def claim_all(client, **filters):
    claims = []
    while more := client.claim_many(1_000, lease=DAY, **filters):
        claims += more
    return claims


def test_waiters_in_several_lanes_drain_within_their_limits(old, new):
    client, running = new.client, old.fill_limits()
    assert len(running) == SHARED.concurrency
    assert not claim_all(client), "the slots that old claims hold were forgotten"

    started = [(task_id, client.get(task_id).payload) for task_id, _ in running]
    client.set_limit(SHARED.key, concurrency=1_000)
    claims = claim_all(client)
    tenants = Counter(payload["tenant"] for _, payload in started)
    tenants.update(claim.task.payload["tenant"] for claim in claims)
    assert tenants == dict.fromkeys(range(TENANTS), 2)

    client.clear_limit(SHARED.key)
    running += [(claim.task.id, claim.token) for claim in claims]
    started += [(claim.task.id, claim.task.payload) for claim in claims]
    client.cancel_many(queue="bulk")
    while running:
        for task_id, token in running:
            client.complete(task_id, token)
        claims = claim_all(client)
        assert len(claims) <= SHARED.concurrency
        assert max(Counter(claim.task.payload["tenant"] for claim in claims).values(), default=0) <= 2
        running = [(claim.task.id, claim.token) for claim in claims]
        started += [(claim.task.id, claim.task.payload) for claim in claims]

    assert sorted(payload["n"] for _, payload in started) == list(range(WAITERS))
    for tenant in range(TENANTS):
        own = [payload["n"] for _, payload in started if payload["tenant"] == tenant]
        assert own == sorted(own), "a task overtook an older one from another lane"
    assert {(task.queue, task.name) for task in client.list("completed", limit=WAITERS)} == set(LANES)
    assert not any(limit.running for limit in client.limits())


def test_a_new_fair_key_takes_turns_with_old_waiters(old, new):
    client, running = new.client, old.fill_limits()
    client.set_share("newcomer", 2)
    client.enqueue_many(dibs.NewTask("fresh", fair="newcomer", limit=SHARED) for _ in range(20))
    client.cancel_many(queue="bulk")
    for task_id, token in running:
        client.complete(task_id, token)

    names = []
    for _ in range(12):
        claim = client.claim()
        client.complete(claim.task, claim.token)
        names.append(claim.task.name)
    assert [names[first : first + 3].count("fresh") for first in range(0, 12, 3)] == [2] * 4


def test_an_upgraded_store_orders_and_debounces(old, new):
    old.fill_limits()
    client = new.client
    first, second = (client.enqueue("hook", order="customer", priority=priority) for priority in (0, 9))
    debounce = dibs.Debounce("document", quiet=DAY)
    edits = [client.enqueue("index", {"version": version}, debounce=debounce) for version in (1, 2)]
    assert edits[0].id == edits[1].id
    assert client.get(edits[0]).payload == {"version": 2}

    for task in (first, second):
        (claim,) = claim_all(client)
        assert claim.task.id == task.id
        client.complete(claim.task, claim.token)
