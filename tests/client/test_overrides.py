"""`set_share` and `set_limit`."""

import pytest

from dibs import InvalidTask, Limit, LimitBounds, NewTask, ShareInfo

LLM = Limit("llm", concurrency=3, rate=1, per=60)


def test_shares_are_listed_in_pages_and_a_request_takes_effect_once(client):
    client.set_share("b", 0.5)
    client.set_share("a", 3, request_id="r")
    client.set_share("a", 4)
    client.set_share("a", 3, request_id="r")
    client.set_share("c", 2, request_id="r")
    assert client.shares(2) == [ShareInfo("a", 4), ShareInfo("b", 0.5)]
    client.set_share("b", None)
    assert client.shares(after="a") == [ShareInfo("c", 2)]


def test_an_override_outranks_later_enqueues_and_leaves_the_other_bound(frozen, clock):
    frozen.enqueue("job", limit=LLM)
    frozen.set_limit("llm", rate=500, per=60, request_id="r")
    frozen.enqueue_many([NewTask("job", limit=LLM)] * 9)
    clock.advance(60)
    claims = frozen.claim_many(10)
    (limit,) = frozen.limits()
    assert (len(claims), limit.concurrency, limit.rate, limit.burst) == (3, 3, 500, 500)
    assert (limit.override, limit.declared) == (LimitBounds(None, 500, 60, 500), LimitBounds(3, 1, 60, 1))
    assert "An operator has set" in frozen.explain(frozen.list().items[0]).message

    frozen.clear_limit("llm", request_id="r")
    frozen.set_limit("llm", rate=500, per=60, request_id="r")
    (limit,) = frozen.limits()
    assert (limit.rate, limit.override, limit.declared) == (1, None, None)


def test_a_limit_can_be_set_before_any_task_names_it(client):
    client.set_limit("llm", concurrency=1)
    assert [(limit.concurrency, limit.declared) for limit in client.limits()] == [(1, None)]
    client.enqueue_many([NewTask("job", limit=Limit("llm", concurrency=5))] * 3)
    assert len(client.claim_many(3)) == 1


def test_a_key_with_braces_is_taken_only_if_a_limit_has_it(client):
    for change in (lambda key: client.set_limit(key, concurrency=2), client.clear_limit):
        with pytest.raises(InvalidTask, match=r"is a template.*fill in \{route\}"):
            change("api:{route}")
    routes = ["/{id}", *(f"/{{id{n}" for n in range(30))]
    client.enqueue_many(NewTask("job", {"route": route}, limit=Limit("api:{route}", 1)) for route in routes)
    client.set_limit("api:/{id}", concurrency=2)
    assert [limit.key for limit in client.limits() if limit.override] == ["api:/{id}"]


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "weight", [0, -1, 0.001, 1e7, 10**400, float("nan"), float("inf"), True, "3"], ids=range(9)
)
def test_a_bad_weight_is_refused(client, weight):
    with pytest.raises(InvalidTask, match=r"weight: expected a number from 0\.01 to 1,000,000"):
        client.set_share("a", weight)
    assert client.shares() == []


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({}, "give a concurrency, a rate or both"),
        ({"concurrency": 0}, "concurrency: must be from 1"),
        ({"rate": float("nan")}, "rate: must be a finite"),
        ({"rate": 1, "per": 0}, "per: must be above zero"),
        ({"concurrency": 1, "per": 60}, "per: it is part of a rate"),
        ({"burst": 5}, "burst: it is part of a rate"),
    ],
)
def test_bad_bounds_are_refused(client, bounds, message):
    with pytest.raises(InvalidTask, match=message):
        client.set_limit("llm", **bounds)
    assert client.limits() == []
