"""Within a priority, fair keys take turns, and a key's weight is its number of starts in a round."""

from collections import Counter

import pytest

from dibs.core.records import SECOND, Share
from dibs.core.rotation import Cursor, after_start, fair_hash, next_turn
from tests.stores.driver import ids, insert_params, only, slots, token

sizes = pytest.mark.parametrize("size", [1, 7, 100])


def flood(q, count, *keys, **options):
    """Give each key `count` tasks, spread over names and queues."""
    q.store.enqueue(
        [
            insert_params(token(), f"n{n % 3}", f"q{n % 2}", fair=key, **options)
            for key in keys
            for n in range(count)
        ]
    )


def shares(jobs):
    return Counter(job.fair for job in jobs)


def test_priority_comes_before_turns(q):
    flood(q, 3, "a", "b")
    flood(q, 4, "c", priority=1)
    q.set_share("a", 100.0)
    assert shares(q.run(4)) == {"c": 4}


@sizes
def test_starts_are_shared_by_weight_across_names_and_queues(q, size):
    q.set_share("a", 3.0)
    q.set_share("b", 2.0)
    flood(q, 20, "a", "b", "c")
    assert shares(q.run(24, size)) == {"a": 12, "b": 8, "c": 4}


@sizes
def test_a_weight_may_be_a_fraction(q, size):
    q.set_share("a", 1.5)
    q.set_share("b", 0.25)
    flood(q, 20, "a", "b", "c")
    assert shares(q.run(22, size)) == {"a": 12, "b": 2, "c": 8}


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize("wanted", [{}, only("n0", "n1", "n2"), {"queues": ["q0", "q1"]}], ids=str)
def test_turns_follow_the_rotation_to_the_last_task(q, size, wanted):
    weights = {None: 1.0, "a": 2.5, "b": 0.3, "c": 1.0, "d": 0.01, "e": 1_000_000.0}
    for key in "abde":
        q.set_share(key, weights[key])
    flood(q, 6, *weights)
    left, cursor, expected = Counter(dict.fromkeys(weights, 6)), Cursor(), []
    while left := +left:
        key = min(left, key=lambda key: next_turn(cursor, fair_hash(key), weights[key]))
        cursor = after_start(cursor, fair_hash(key), weights[key])
        left[key] -= 1
        expected.append(key)
    assert [job.fair for job in q.run(36, size, **wanted)] == expected


@sizes
def test_tasks_with_no_key_count_as_one_key(q, size):
    flood(q, 12, None, "a", "b")
    assert shares(q.run(12, size)) == {None: 4, "a": 4, "b": 4}


def test_a_key_is_not_passed_over_by_a_steady_drain_of_plain_tasks(q):
    q.put_many(40)
    q.run(10, 5)
    q.put_many(3, "keyed", fair="a")
    assert shares(q.run(6, 2)) == {None: 3, "a": 3}


@pytest.mark.parametrize("weight", [0.01, 1.0])
def test_a_key_alone_gets_every_slot(q, weight):
    q.set_share("a", weight)
    made = q.put_many(30, fair="a")
    assert ids(q.claim()) == made


def test_an_idle_key_saves_up_nothing(q):
    flood(q, 1, "idle")
    flood(q, 40, "busy")
    q.run(30, 10)
    flood(q, 10, "idle")
    assert shares(q.run(6)) == {"idle": 3, "busy": 3}


def test_a_key_gains_nothing_by_emptying_and_coming_back(q):
    flood(q, 10, "steady")
    flood(q, 1, "trickle")
    jobs = []
    for _ in range(8):
        jobs += q.run(1)
        if jobs[-1].fair == "trickle":
            flood(q, 1, "trickle")
    assert shares(jobs) == {"steady": 4, "trickle": 4}


def test_a_new_weight_applies_to_tasks_already_queued(q):
    flood(q, 30, "a", "b")
    assert shares(q.run(4)) == {"a": 2, "b": 2}
    q.set_share("a", 4.0)
    assert shares(q.run(10)) == {"a": 8, "b": 2}
    q.set_share("a", None)
    assert shares(q.run(4)) == {"a": 2, "b": 2}


def test_the_starts_of_a_key_that_was_alone_count_towards_its_turn(q):
    q.set_share("a", 6.0)
    q.put_many(30, fair="a")
    q.claim(10)
    flood(q, 5, "b")
    assert [job.fair for job in q.claim(3)] == ["a", "a", "b"]


def test_a_lower_weight_ends_a_turn_that_has_begun(q):
    q.set_share("a", 1_000.0)
    flood(q, 20, "a")
    q.run(5, 5)
    flood(q, 5, "b")
    q.set_share("a", 2.0)
    assert [job.fair for job in q.run(4)] == ["b", "a", "a", "b"]


@pytest.mark.parametrize("newcomer", [None, "w", "x", "y"])
def test_a_newcomer_starts_within_one_round(q, newcomer):
    flood(q, 30, "a", "b", "c")
    q.run(4, 4)
    flood(q, 1, newcomer)
    assert newcomer in shares(q.run(4))


def test_many_keys_each_start_once_in_a_round(q):
    keys = [f"tenant{n}" for n in range(600)]
    flood(q, 2, *keys)
    assert shares(q.run(600, 250)) == dict.fromkeys(keys, 1)


@pytest.mark.parametrize("size", [1, 100])
def test_within_a_key_the_first_due_goes_first_whatever_its_lane(q, clock, size):
    inserts = [
        insert_params(
            f"t{n}", f"n{n % 3}", f"q{n % 2}", fair="a", run_at=clock.now - n % 5, limits=slots(99)[: n % 2]
        )
        for n in range(15)
    ]
    q.store.enqueue(inserts)
    flood(q, 15, "b")
    started = [job for job in q.run(30, size) if job.fair == "a"]
    assert ids(started) == ids(sorted(inserts, key=lambda task: task.run_at))


@pytest.mark.parametrize("held_by", ["pause", "limit", "no worker"])
def test_tasks_that_are_held_back_do_not_cost_their_key_its_turns(q, held_by):
    q.start("holder", name="holder", limits=slots(1))
    q.put_many(20, "held", name="held", fair="a", limits=slots(1) if held_by == "limit" else None)
    if held_by == "pause":
        q.store.pause("", "held", True)
    flood(q, 10, "a", "b")
    jobs = q.run(10, **(only("n0", "n1", "n2") if held_by == "no worker" else {}))
    assert shares(jobs) == {"a": 5, "b": 5}
    assert "held" not in {job.name for job in jobs}


def test_one_pool_does_not_use_up_a_keys_turns_in_another(q):
    for name in ("fast", "slow"):
        for key in "ab":
            q.put_many(8, name + key, name=name, fair=key)
    slow = []
    for _ in range(6):
        q.run(1, **only("fast"))
        slow += q.run(1, **only("slow"))
    assert shares(slow) == {"a": 3, "b": 3}


def test_traffic_at_another_priority_starves_no_key(q):
    flood(q, 8, "a", "b", "c")
    jobs = []
    for n in range(6):
        q.put(f"urgent{n}", fair="a", priority=1)
        jobs += q.run(2)[1:]
    assert shares(jobs) == {"a": 2, "b": 2, "c": 2}


def test_a_priority_in_use_keeps_its_cursor_while_others_come_and_go(q):
    flood(q, 8, "a", "b", "c")
    jobs = []
    for n in range(12):
        q.put(f"urgent{n}", fair="a", priority=n + 1)
        jobs += q.run(2, 2)[1:]
    assert shares(jobs) == {"a": 4, "b": 4, "c": 4}


def test_a_task_keeps_its_key_through_timers_retries_parents_and_replays(q):
    q.retry(q.start("retried", fair="a"), 1)
    q.bury(q.start("replayed", fair="b"))
    parent = q.start("parent")
    q.put("child", fair="c", after=("parent",))
    q.put("delayed", fair="d", delay=SECOND)
    q.put_many(9)
    q.complete(parent)
    q.replay("replayed")
    q.tick(1)
    assert shares(q.claim(5)) == dict.fromkeys([None, *"abcd"], 1)
    assert (q.get("child").fair, q.get("child").fair_hash) == ("c", fair_hash("c"))


def test_weights_are_listed_by_the_bytes_of_their_keys(q):
    keys = ["B", "a", "a b", "a:", "é", "\uffee", "😀"]
    for key in [*reversed(keys), "forgotten"]:
        q.set_share(key, 0.1 + 0.2)
    q.set_share("forgotten", None)
    assert q.store.shares("", 3) == [Share(key, 0.1 + 0.2) for key in keys[:3]]
    assert [share.key for share in q.store.shares(keys[2], 99)] == keys[3:]


def test_a_resent_weight_does_not_undo_a_later_one(q):
    request = token()
    q.store.set_share(request, "a", 2.0)
    q.set_share("a", 3.0)
    q.store.set_share(request, "a", 2.0)
    assert q.store.shares("", 9) == [Share("a", 3.0)]
