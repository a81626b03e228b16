"""Texts of the greatest stated length, in characters of any width that do not compress."""

import random

import pytest

import dibs
from dibs.core.records import Rule, Share, Verdict
from tests.stores.driver import ids


def noise(length, first=0x20000):
    """Each character takes four bytes, or three with `first=CJK`."""
    return "".join(map(chr, random.Random(length).choices(range(first, first + 20_000), k=length)))


CJK = 0x4E00
NAME, KEY = noise(200), noise(950, CJK)


def test_names_queues_steps_workers_and_keys_hold_on_every_store(app):
    @app.task(name=NAME, queue=NAME)
    def job() -> int:
        return dibs.context().step(NAME, lambda: 1) + dibs.context().receive(NAME)

    app.client.pause(queue=NAME, name=NAME)
    ref = job.using(key=noise(1_000), unique=noise(1_000), limit=dibs.Limit(noise(1_000), 1)).enqueue()
    app.client.signal(ref.id, NAME, 2)
    app.client.resume(queue=NAME, name=NAME)
    with dibs.Worker(app, name=NAME):
        assert ref.result(timeout=60) == 3


def test_the_longest_limit_key_and_unique_string_hold(q):
    longest = noise(1_000)
    job = q.start("a", name=NAME, queue=NAME, unique=longest, limits=(Rule(longest, 1),))
    assert (q.put("b", unique=longest).id, q.complete(job)) == ("a", Verdict.OK)


def test_keys_that_differ_only_at_their_ends_stay_distinct(q):
    for end in "ab":
        q.put(end, unique=KEY + end, limits=(Rule(KEY + end, 1),))
    assert ids(q.claim(2)) == ["a", "b"]


def test_a_worker_attaches_a_long_limit_key_to_a_task_enqueued_by_name(app):
    @app.task(name="job", limit=dibs.Limit("{tenant}", 1))
    def job(tenant: str) -> None: ...

    tasks = [app.client.enqueue("job", {"tenant": tenant}) for tenant in (KEY, "acme")]
    dibs.Worker(app).run(until_idle=True)
    assert [task.status for task in app.client.get_many(tasks)] == ["completed"] * 2


# Each list holds keys that a store could confuse if it cut them short, folded them or joined them to others.
KEYS = {
    "long": [noise(999) + "a", noise(999) + "b"],
    "awkward": ["a", "A", "a ", "a:b", "a|b", "{a}", "%", "_", "'\"\\", "0", "00", "null", "é", "e\u0301"],
}


@pytest.mark.parametrize("kind", KEYS)
def test_fair_order_debounce_and_limit_keys_stay_distinct(q, kind):
    keys = KEYS[kind]
    for n, key in enumerate(keys):
        q.set_share(key, n + 1.0)
        q.set_limit((Rule(key, 1),))
        options = {"name": NAME, "queue": NAME, "fair": key, "order": key, "limits": (Rule(key, 9),)}
        q.put(f"first{n}", debounce=key, **options)
        assert q.put(f"again{n}", debounce=key, **options).id == f"first{n}"
        q.put(f"second{n}", **options)
    jobs = q.claim()
    assert sorted((job.fair, job.order, job.debounce) for job in jobs) == [(key,) * 3 for key in sorted(keys)]
    assert q.store.shares("", 99) == [Share(key, keys.index(key) + 1.0) for key in sorted(keys)]
    for job in jobs:
        q.complete(job)
    assert sorted(ids(q.claim())) == sorted(f"second{n}" for n in range(len(keys)))


@pytest.mark.parametrize("joint", ["", ":", "|", ",", " "])
def test_keys_are_not_confused_where_they_meet(q, joint):
    q.put("one", name=f"a{joint}b", debounce="c")
    q.put("other", name="a", debounce=f"b{joint}c")
    q.put("ordered", order=f"a{joint}b{joint}c")
    q.start("holder", name="holder", limits=(Rule("a", 1),))
    q.put("two limits", limits=(Rule("a", 1), Rule("b", 1)))
    q.put("one limit", limits=(Rule(f"a{joint}b", 1),))
    assert ids(q.claim()) == ["one", "other", "ordered", "one limit"]
