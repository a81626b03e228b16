"""The transition that makes a dead letter also enqueues its hook."""

import re

import msgspec

from dibs.core.hooks import HOOKS, failure_payload
from dibs.core.records import SECOND, Hook, Kind, Status
from dibs.core.rotation import fair_hash
from tests.stores.driver import LEASE, claim_request, only

ALERT = Hook("alert", "alerts", 3)


def hooks(q):
    return [task for task in reversed(q.everything()) if re.fullmatch("[0-9a-f]{32}", task.id)]


def test_each_death_has_one_hook_whatever_its_cause(q):
    causes = {
        "error": q.bury,
        "crash": lambda job: q.end(job, Kind.CRASHED, Status.DEAD_LETTER, b'{"type":"Crash"}'),
        "lost": lambda job: q.tick(LEASE),
    }
    options = {"name": 'a "job" /\\ é😀', "payload": b'{"n":18446744073709551615,"l":[]}', "max_attempts": 1}
    expected = []
    for cause, die in causes.items():
        job = q.start(cause, on_failure=ALERT, fair="f", spawned_by="root", labels=("run",), **options)
        die(job)
        die(job)
        expected.append(failure_payload(q.get(cause)))
    q.replay("error")
    q.bury(q.take("error", **only(options["name"])))
    assert [task.payload for task in hooks(q)] == [*expected, expected[0]]
    assert {
        (task.name, task.queue, task.priority, task.fair, task.fair_hash, task.spawned_by, task.on_failure)
        for task in hooks(q)
    } == {("alert", "alerts", 3, "f", fair_hash("f"), None, None)}
    assert [job.has_no_limits for job in q.claim(**only("alert"))] == [True] * 4


def test_tasks_that_die_together_each_have_their_own_which_the_same_exchange_can_claim(q, clock):
    made = q.put_many(20, on_failure=ALERT, max_attempts=1)
    q.claim()
    clock.advance(LEASE)
    jobs = q.exchange(recover=True, claim_request=claim_request(99)).jobs
    assert sorted(job.payload for job in jobs) == sorted(map(failure_payload, q.store.get(made)))


def test_no_other_ending_has_one_and_nor_has_a_load(q, another):
    q.complete(q.start("completes", on_failure=ALERT))
    q.retry(q.start("retries", on_failure=ALERT), 99)
    job = q.start("cancelled", on_failure=ALERT)
    q.put("upstream fails", on_failure=ALERT, after=("cancelled",))
    q.put("expires", on_failure=ALERT, expires=SECOND)
    q.cancel("cancelled")
    q.bury(job)
    q.tick(1)
    assert hooks(q) == []

    q.bury(q.start("dead", on_failure=ALERT))
    target = q.copy_to(another())
    assert len(hooks(target)) == 1
    target.replay("dead")
    target.bury(target.take("dead", **only("job")))
    assert len(hooks(target)) == 2


def test_a_task_with_no_hook_takes_its_handlers_as_of_its_death(q, clock):
    jobs = [q.start("own", on_failure=ALERT), q.start("by name"), q.start("other", name="other")]
    late, unreadable = q.start("late"), q.start("unreadable", name="broken")
    q.set_value("job", msgspec.json.encode(Hook("page", "pages", -1)), HOOKS, ttl=SECOND)
    q.set_value("broken", b"\xff[", HOOKS, ttl=9 * SECOND)
    for job in jobs:
        q.bury(job)
    clock.advance(1)
    assert [q.bury(late), q.bury(unreadable)] == ["ok", "ok"]
    assert [Hook(task.name, task.queue, task.priority) for task in hooks(q)] == [
        ALERT,
        Hook("page", "pages", -1),
    ]
