from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from dibs.core.records import SECOND, Hook, Rule
from tests.stores.driver import insert_params, message
from tests.support.waiting import wait_until

ONE = (Rule("k", 1),)
WRITES = {
    "enqueue": lambda q, jobs: q.put("new"),
    "timer": lambda q, jobs: q.put("new", delay=SECOND),
    "retry": lambda q, jobs: q.retry(jobs["parent"], 5),
    "edge": lambda q, jobs: q.complete(jobs["parent"]),
    "slot": lambda q, jobs: q.complete(jobs["holder"]),
    "signal": lambda q, jobs: q.store.signal("listening", "signal:go", b"1"),
    "replay": lambda q, jobs: q.replay("dead"),
    "resume": lambda q, jobs: q.store.pause("other", "", False),
    "cancel": lambda q, jobs: q.cancel("holder"),
    "override": lambda q, jobs: q.set_limit((Rule("k", 2),)),
    "message": lambda q, jobs: q.publish("channel", b"1"),
    "hook": lambda q, jobs: q.bury(jobs["hooked"]),
    "edited time": lambda q, jobs: q.edit("later", delay=0),
    "edited queue": lambda q, jobs: q.edit("paused", queue="default"),
    "schedule": lambda q, jobs: q.set_value("tick", inserts=(insert_params("new"),)),
    "line": lambda q, jobs: q.complete(jobs["first"]),
}


@pytest.fixture
def listener(q):
    listener = q.store.listen()
    yield listener
    listener.close()


def fall_silent(q, listener):
    def silent():
        q.exchange(maintenance=True)
        return not listener.wait(0.02)

    listener.wait(0.02)
    wait_until(silent)


@pytest.mark.parametrize("write", WRITES)
def test_a_notification_follows_a_write_that_a_worker_must_hear_of(q, listener, write):
    q.bury(q.start("dead"))
    q.suspend(q.start("listening"), "signal:go")
    jobs = {"parent": q.start("parent"), "holder": q.start("holder", limits=ONE)}
    jobs["first"] = q.start("first", order="o")
    jobs["hooked"] = q.start("hooked", on_failure=Hook("alert"))
    q.wait_for(q.start("reader"), channels={"channel": 0})
    q.put("second", order="o")
    q.put("child", after=("parent",))
    q.put("limited", limits=ONE)
    assert q.claim() == []
    q.store.pause("other", "", True)
    q.store.enqueue([insert_params("later", delay=99 * SECOND), insert_params("paused", queue="other")])
    fall_silent(q, listener)
    WRITES[write](q, jobs)
    assert listener.wait(20)


def test_a_notification_follows_a_claim_that_opens_the_waiter_of_another_pool(q, listener):
    holder = q.start("holder", limits=ONE)
    q.put("theirs", name="other", limits=ONE)
    assert q.claim(names={"other": None}) == []
    q.complete(holder)
    fall_silent(q, listener)
    assert q.claim(names={"job": None}) == []
    assert listener.wait(20)


@pytest.mark.shared
def test_a_notification_reaches_every_other_connection(q, listener, another, namespace):
    second = another(namespace)
    theirs = second.store.listen()
    try:
        fall_silent(q, listener)
        fall_silent(second, theirs)
        another(namespace).put("a")
        assert listener.wait(20)
        assert theirs.wait(20)
    finally:
        theirs.close()


def test_idle_exchanges_do_not_wake_each_other(q, listener):
    job = q.start("a", limits=ONE)
    q.put("limited", limits=ONE)
    q.claim()
    fall_silent(q, listener)
    q.claim()
    q.renew(job)
    assert not listener.wait(0.1)


def test_a_reader_is_notified_of_each_ending_and_each_append(q):
    jobs = {task_id: q.start(task_id) for task_id in ("streams", "completes", "dies")}
    q.put("cancelled")
    writes = {
        "chunk": lambda: q.write(jobs["streams"], appends=[("stream", b"chunk")]),
        "message": lambda: q.publish("channel", b"1"),
        "message of a step": lambda: q.save_step(
            "streams", jobs["streams"].token, "s", b"", [], [message("c", b"")]
        ),
        "completion": lambda: q.complete(jobs["completes"]),
        "death": lambda: q.bury(jobs["dies"]),
        "cancel": lambda: q.cancel("cancelled"),
    }
    with closing(q.store.listen(readers=True)) as listener:
        listener.wait(0.02)
        for name, write in writes.items():
            wait_until(lambda: not listener.wait(0.02))
            write()
            assert listener.wait(20), name


def test_closing_ends_a_wait_in_another_thread(q, listener):
    fall_silent(q, listener)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(listener.wait, 40)
        wait_until(waiting.running)
        listener.close()
        assert waiting.exception(timeout=20) is None
