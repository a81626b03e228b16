"""The fast claim lets a few heads lag, and still misses no task."""

import pytest

from tests.stores.driver import claim_request, completion, ids, insert_params

pytestmark = pytest.mark.stores("postgres")

lanes = pytest.mark.parametrize("lanes", [1, 3])


@pytest.fixture
def heads(admin, named):
    return lambda: [seq for (seq,) in admin.execute(named("SELECT seq FROM @heads"))]


def put(q, count, lanes):
    inserts = [insert_params(f"t{n}", f"name{n % lanes}") for n in range(count)]
    q.store.enqueue(inserts)
    return ids(inserts)


@lanes
def test_the_heads_of_empty_groups_go_after_a_second(q, heads, lanes):
    made = put(q, 3, lanes)
    assert (ids(q.claim()), q.claim(), len(heads())) == (made, [], lanes)
    q.tick(2)
    assert (q.claim(), heads()) == ([], [])


@lanes
def test_heads_follow_a_backlog(q, heads, lanes):
    made = put(q, 200, lanes)
    assert [job.id for _ in range(3) for job in q.claim(50)] == made[:150]
    assert min(heads()) == q.get("t150").seq


@lanes
def test_a_task_that_comes_before_a_lagging_head_is_found(q, lanes):
    put(q, 6, lanes)
    q.claim(4)
    q.put("overdue", name="name0", run_at=1)
    q.put("urgent", name="name0", priority=1)
    assert ids(q.claim()) == ["urgent", "overdue", "t4", "t5"]


@lanes
def test_a_claim_takes_the_tasks_after_those_that_others_hold_and_asks_again(q, uncommitted, lanes):
    done = completion(q.start("done"))
    made = put(q, 6, lanes)
    other = uncommitted(claim_request=claim_request(3))
    assert ids(q.claim(2)) == made[3:5]
    reply = q.exchange(outcomes=[done], claim_request=claim_request(9))
    assert (ids(reply.jobs), reply.more) == (made[5:], True)
    other.rollback()
    reply = q.exchange(claim_request=claim_request(9))
    assert (ids(reply.jobs), reply.more) == (made[:3], False)
