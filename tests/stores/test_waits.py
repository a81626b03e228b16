"""A suspended task is queued as soon as any one of the things that it waits for is there."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import BATCH_SIZE, SECOND, Kind, Status, Wait
from tests.stores.driver import ids, message

GO = "signal:go"
EVENTS = {
    "signal": lambda q, name, child: q.store.signal(name, GO, b"1"),
    "message": lambda q, name, child: q.publish(name, b"1"),
    "message of a step": lambda q, name, child: q.save_step(
        child.id, child.token, "s", b"", [], [message(name, b"")]
    ),
    "completion": lambda q, name, child: q.complete(child),
    "death": lambda q, name, child: q.bury(child),
}


@pytest.mark.parametrize("early", [False, True], ids=["after the suspension", "before it"])
def test_any_one_thing_wakes_the_task(q, early):
    q.start("slow")
    for name, event in EVENTS.items():
        job, child = q.start(name), q.start(f"child of {name}")
        q.store.watch(name, job.token, ["slow", child.id])
        wait = {"signals": ("signal:no", GO), "channels": {"no": 0, name: 0}, "tasks": ("slow", child.id)}
        if early:
            event(q, name, child)
        q.wait_for(job, **wait)
        if not early:
            assert (q.status(name), q.get(name).wait) == (Status.WAITING, Wait(**wait))
            event(q, name, child)
        assert (q.status(name), q.get(name).wait) == (Status.QUEUED, None), name
        q.complete(q.take(name))


def test_nothing_else_wakes_it_and_a_wait_that_is_over_leaves_nothing_behind(q):
    job, other = q.start("a"), q.start("other")
    q.publish("c", b"read already")
    q.store.watch("a", job.token, ["other"])
    q.wait_for(job, 5, signals=(GO,), channels={"c": q.read("c").last})
    q.store.signal("a", "signal:other", b"1")
    q.publish("other", b"1")
    q.complete(other)
    q.tick(4)
    assert q.claim() == []

    q.store.signal("a", GO, b"1")
    q.wait_for(q.take("a"), channels={"next": 0})
    q.publish("c", b"late")
    q.tick(1)
    assert q.claim() == []
    q.cancel("a")
    q.publish("next", b"1")
    assert (q.status("a"), q.get("a").wait) == (Status.CANCELLED, None)


def test_any_wait_may_time_out(q, clock):
    q.start("child")
    selects, gathers = q.start("selects"), q.start("gathers")
    q.wait_for(selects, 5, channels={"c": 0})
    q.store.watch("gathers", gathers.token, ["child"])
    q.suspend(gathers, "gather", delay=5 * SECOND)
    q.tick(4)
    assert (q.claim(), q.get("gathers").wake_at) == ([], clock.now + SECOND)
    assert q.exchange(maintenance=True).next_at <= clock.now + SECOND
    clock.advance(1)
    assert (ids(q.claim()), q.get("gathers").open_edges) == (["selects", "gathers"], 1)


def test_a_gather_keeps_its_timeout_while_some_of_its_tasks_end_and_loses_it_when_all_have(q):
    one, other, slow, quick = map(q.start, ["one", "other", "slow", "quick"])
    for job, children in ((slow, ["one", "other"]), (quick, ["one"])):
        q.store.watch(job.id, job.token, children)
        q.suspend(job, "gather", delay=5 * SECOND)
    q.complete(one)
    q.suspend(q.take("quick"), GO)
    q.tick(5)
    assert (ids(q.claim()), q.complete(other)) == (["slow"], "ok")


def test_expired_messages_wake_a_reader_that_missed_them_but_not_a_new_one(q, clock):
    q.publish("c", b"read", b"missed", keep=SECOND)
    first = q.read("c").items[0].position
    clock.advance(1)
    q.wait_for(q.start("new"), channels={"c": 0})
    q.wait_for(q.start("overtaken"), channels={"c": first})
    q.tick()
    assert ids(q.claim()) == ["overtaken"]


def test_a_message_wakes_any_number_of_readers_in_bounded_steps(q):
    count = BATCH_SIZE + 20
    q.put_many(count)
    wait = Wait(channels={"c": 0})
    q.exchange(
        outcomes=[
            Outcome(job.id, job.token, Kind.SUSPENDED, Status.WAITING, wait=wait) for job in q.claim(count)
        ]
    )
    q.publish("c", b"1")
    assert q.counts() == {"queued": BATCH_SIZE, "waiting": 20}
    q.tick()
    assert q.counts() == {"queued": count}


def test_a_copy_keeps_waiting_and_a_loaded_message_wakes_it(q, another):
    q.start("child")
    for name in ("signal", "message", "loaded", "task"):
        job = q.start(name)
        q.store.watch(name, job.token, ["child"])
        q.wait_for(job, signals=(GO,), channels={name: 0}, tasks=("child",))
    target = q.copy_to(another())
    assert target.claim() == []
    target.store.signal("signal", GO, b"1")
    target.publish("message", b"1")
    q.publish("loaded", b"1")
    target.store.load_log(q.read("loaded"))
    assert ids(target.claim()) == ["signal", "message", "loaded"]
    target.cancel("child")
    assert ids(target.claim()) == ["task"]


def test_a_message_that_races_with_a_suspension_is_not_missed(q):
    q.put_many(25)
    with ThreadPoolExecutor(2) as pool:
        for job in q.claim():
            calls = pool.submit(q.wait_for, job, channels={job.id: 0}), pool.submit(q.publish, job.id, b"1")
            assert [call.exception() for call in calls] == [None, None]
    q.tick()
    assert q.counts() == {"queued": 25}
