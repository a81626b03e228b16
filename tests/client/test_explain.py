import msgspec
import pytest

from dibs import Limit, NewTask, Status
from dibs.client import claims, key_values, registry
from dibs.core import retry
from dibs.core.exchange import Outcome
from dibs.core.model import WorkerInfo
from dibs.core.records import SECOND, Kind
from dibs.core.validation import moment


@pytest.fixture
def announce(frozen, clock):
    def announce(queues=None):
        now = moment(clock.now)
        worker = WorkerInfo("w", "host", 1, ["job"], queues, 1, 1, 0, now, now)
        key_values.put(frozen._session.store, registry.WORKER, "w", msgspec.json.encode(worker), 60 * SECOND)

    return announce


@pytest.fixture
def explains(frozen):
    def explains(task, reason, *words):
        found = frozen.explain(task)
        assert found.reason == reason, found
        assert all(word in found.message for word in words), found

    return explains


def test_due_later_running_lapsed_backing_off_and_done(frozen, clock, explains):
    task = frozen.enqueue("job", delay=600, backoff=30)
    explains(task, "delayed", "in 10 min", f"{task.run_at:%H:%M:%S}")
    clock.advance(600)
    token = frozen.claim("ann", lease=20).token
    clock.advance(15)
    explains(task, "running", "ann", "15 s")
    clock.advance(15)
    explains(task, "lease_expired", "ann", "10 s ago")
    frozen.fail(task, token, OSError("busy"))
    explains(task, "backoff", "attempt 1 of 3", "OSError: busy", "in 30 s")
    clock.advance(30)
    frozen.complete(task, frozen.claim().token)
    explains(task, "completed")


def test_which_parent(frozen, explains):
    done, slow = frozen.enqueue("done"), frozen.enqueue("slow")
    child = frozen.enqueue("job", after=[done, slow])
    frozen.complete(done, frozen.claim().token)
    explains(child, "parents", f"waits for slow {slow.id} (queued).")
    frozen.fail(slow, frozen.claim().token, "no luck", retry=False)
    explains(slow, "dead_letter", "1 attempt", "no luck", "replay")
    explains(child, "upstream_failed", f"slow {slow.id} (dead_letter)", "Replay")


def test_many_parents_are_counted(frozen, explains):
    parents = frozen.enqueue_many([NewTask("part")] * 150)
    explains(frozen.enqueue("job", after=parents), "parents", "and 147 more")


def test_cancelled_with_the_run_still_stopping(frozen, explains):
    task = frozen.enqueue("job")
    frozen.claim()
    frozen.cancel(task, "withdrawn")
    explains(task, "cancelled", "withdrawn")
    explains(frozen.replay(task), "stopping")


def test_paused(frozen, explains):
    frozen.pause(queue="mail")
    explains(frozen.enqueue("job", queue="mail"), "paused", "'mail'")


def test_which_limit_and_why(frozen, clock, announce, explains):
    announce()
    limits = [Limit("slots", concurrency=1), Limit("rate", rate=1, per=40)]
    first, second = frozen.enqueue_many([NewTask("job", limit=limits)] * 2)
    token = frozen.claim().token
    explains(second, "limit", "'slots'", "1 of 1 slots")
    frozen.complete(first, token)
    explains(second, "limit", "'rate'", "in 40 s")
    clock.advance(40)
    third = frozen.enqueue("job", limit=limits[0])
    claims.settle(frozen._session, retry.released(second.id, frozen.claim().token, 20 * SECOND, hold="slots"))
    explains(third, "limit", "'slots'", "on hold for another 20 s")


@pytest.mark.parametrize(
    ("status", "awaits", "reason"),
    [(Status.WAITING, "signal:nod", "signal"), (Status.QUEUED, "sleep:nod", "sleeping")],
)
def test_which_signal_or_sleep(frozen, explains, status, awaits, reason):
    task = frozen.enqueue("job")
    outcome = Outcome(task.id, frozen.claim().token, Kind.SUSPENDED, status, None, 50 * SECOND, awaits)
    claims.settle(frozen._session, outcome)
    explains(task, reason, "'nod'", "in 50 s")


def test_no_live_worker_for_the_name_or_the_queue(frozen, clock, announce, explains):
    announce(queues=["default"])
    served = frozen.enqueue("job")
    explains(frozen.enqueue("new"), "no_worker", "handler named 'new'")
    explains(frozen.enqueue("job", queue="far"), "no_worker", "serves the queue 'far'")
    warnings = [found.message for found in frozen.doctor() if found.topic == "workers"]
    assert sorted("'new'" in warning for warning in warnings) == [False, True]
    explains(served, "ready")
    clock.advance(61)
    explains(served, "no_worker")


def test_tasks_ahead_of_it(frozen, announce, explains):
    announce()
    tasks = frozen.enqueue_many([NewTask("job")] * 1_002)
    explains(tasks[1], "ahead", "1 task is ahead")
    explains(tasks[7], "ahead", "7 tasks are ahead")
    explains(tasks[-1], "ahead", "1,000+ tasks")
    explains(frozen.enqueue("job", priority=1), "ready")


def test_its_turn_at_a_limit_that_has_room_for_it(frozen, clock, announce, explains):
    announce()
    limit = Limit("llm", rate=10, per=10)
    frozen.enqueue_many([NewTask("job", limit=limit, cost=10, fair="a", priority=1)] * 2)
    cheap = frozen.enqueue("job", limit=limit, fair="b")
    frozen.claim_many(3)
    clock.advance(2)
    assert frozen.claim() is None
    explains(cheap, "limit", "its turn at the limit 'llm'")


def test_a_cost_above_a_lowered_burst(frozen, announce, explains):
    announce()
    _, task = frozen.enqueue_many([NewTask("job", limit=Limit("llm", rate=10), cost=8)] * 2)
    frozen.set_limit("llm", rate=5)
    assert len(frozen.claim_many(2)) == 1
    explains(task, "limit", "costs 8", "burst of the limit 'llm', now 5", "Raise the burst")


def test_its_fair_keys_turn(frozen, announce, explains):
    announce()
    _, first, second = frozen.enqueue_many(NewTask("job", fair=key) for key in "abb")
    explains(first, "ready", "next for the fair key 'b'")
    explains(second, "ahead", "1 task is ahead", "takes turns")


def test_behind_a_cancelled_run_and_doctor_sees_nothing_wrong(frozen, announce, explains):
    announce()
    first, second = frozen.enqueue_many([NewTask("job", order="k")] * 2)
    frozen.set_limit("unused", concurrency=1)
    frozen.cancel(frozen.claim().task)
    explains(second, "order", first.id, "yet to stop")
    assert [found.level for found in frozen.doctor() if found.topic == "workers"] == ["ok"]
