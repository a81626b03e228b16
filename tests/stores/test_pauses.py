import pytest

from tests.stores.driver import ids, insert_params


@pytest.mark.parametrize(
    ("queue", "name", "stopped"),
    [
        ("x", "", ["ax", "bx"]),
        ("", "a", ["ax", "ay"]),
        ("x", "a", ["ax"]),
        ("", "", ["ax", "ay", "bx", "by"]),
    ],
)
def test_a_pause_stops_its_lanes_until_it_is_lifted(q, queue, name, stopped):
    q.store.pause(queue, name, True)
    q.store.pause(queue, name, True)
    inserts = [insert_params(name + queue, name, queue) for name in "ab" for queue in "xy"]
    q.store.enqueue(inserts)

    assert [tuple(pause) for pause in q.store.queue_counts().pauses] == [(queue, name)]
    assert [task for task in ids(inserts) if q.store.detail(task).paused] == stopped
    assert ids(q.claim()) == [task for task in ids(inserts) if task not in stopped]
    q.store.pause(queue, name, False)
    assert ids(q.claim()) == stopped


def test_lifting_one_pause_leaves_the_others(q):
    q.put("a")
    q.store.pause("default", "", True)
    q.store.pause("", "job", True)
    q.store.pause("default", "", False)
    q.store.pause("default", "job", False)
    assert q.claim() == []


def test_a_pause_lets_running_tasks_finish(q):
    job = q.start("a")
    q.store.pause("", "", True)
    assert (q.renew(job)[0], q.complete(job)) == ("ok", "ok")
