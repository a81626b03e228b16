"""A graph of any size settles in bounded steps, and none of it is forgotten on the way."""

import pytest

from dibs.core.records import BATCH_SIZE, Status, Verdict
from tests.stores.driver import completion, insert_params


@pytest.fixture(params=[2 * BATCH_SIZE + 100, pytest.param(10_000, marks=pytest.mark.long)])
def size(request):
    return request.param


def settle(q, size):
    assert q.tick() <= 2 + 4 * size // BATCH_SIZE


def test_fan_out(q, size):
    root = q.start("root")
    q.put_many(size, after=("root",))
    assert q.exchange(outcomes=[completion(root)]).more
    assert 0 < q.counts()["waiting"] < size
    settle(q, size)
    assert q.counts() == {"completed": 1, "queued": size}


def test_fan_in(q, size):
    q.put("join", after=tuple(q.put_many(size)))
    *most, last = q.claim(size)
    for start in range(0, size, BATCH_SIZE):
        q.exchange(outcomes=[completion(job) for job in most[start : start + BATCH_SIZE]])
    settle(q, size)
    assert (q.status("join"), q.get("join").open_edges) == (Status.WAITING, 1)
    q.complete(last)
    job = q.take("join")
    assert len(job.after) == size
    assert q.complete(job) is Verdict.OK


def test_a_gather_of_many(q, size):
    job = q.start("job")
    children = [insert_params(f"t{n}") for n in range(size)]
    q.save_step("job", job.token, "spawn", b"v", children)
    q.gather(job, *[child.id for child in children])
    q.exchange(outcomes=[completion(child) for child in q.claim(size)])
    settle(q, size)
    q.take("job")


def test_a_chain_fails_and_revives(q, size):
    head = q.start("t0")
    q.store.enqueue([insert_params(f"t{n + 1}", after=(f"t{n}",)) for n in range(size)])
    assert q.store.watch("t0", head.token, ["t1100"]) == (Verdict.CYCLE, "t1100")
    q.bury(head)
    assert 0 < q.counts()["waiting"] < size
    settle(q, size)
    assert q.counts() == {"dead_letter": 1, "upstream_failed": size}
    q.replay("t0")
    settle(q, size)
    assert q.counts() == {"queued": 1, "waiting": size}


@pytest.mark.parametrize("shape", ["fan", "chain"])
def test_a_replay_half_way_through_a_cascade_is_harmless(q, size, shape):
    head = q.start("t0")
    q.store.enqueue([insert_params(f"t{n + 1}", after=(f"t{n * (shape == 'chain')}",)) for n in range(size)])
    q.bury(head)
    assert q.replay("t0") is Verdict.OK
    settle(q, size)
    assert q.counts() == {"queued": 1, "waiting": size}
    q.complete(q.take("t0"))
    settle(q, size)
    assert q.counts()["queued"] == (size if shape == "fan" else 1)
