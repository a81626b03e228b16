import collections
import contextlib
import threading

import pytest

import dibs
from dibs import Limit
from tests.support.waiting import wait_until


def test_limits_hold_across_workers_for_each_tenant_and_for_all(app, client):
    lock, go, running, peaks = threading.Lock(), threading.Event(), collections.Counter(), {}

    @app.task(limit=[Limit("tenant:{tenant}", concurrency=2), Limit("all", concurrency=5)])
    def job(n: int, tenant: str = "default"):
        with lock:
            running.update([tenant, "all"])
            peaks.update({key: max(count, peaks.get(key, 0)) for key, count in running.items()})
        go.wait(30)
        with lock:
            running.subtract([tenant, "all"])

    refs = [job.enqueue(n, **extra) for extra in ({"tenant": "a"}, {"tenant": "b"}, {}) for n in range(10)]
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(dibs.Worker(app, concurrency=4))
        wait_until(lambda: running["all"] == 5)
        assert (client.explain(refs[9]).reason, refs[9].get().attempts) == ("limit", 0)
        go.set()
        wait_until(lambda: client.count("completed") == 30)
    assert peaks.pop("all") == 5
    assert max(peaks.values()) == 2


@pytest.fixture
def starts():
    return []


@pytest.fixture
def job(app, starts, elapsed):
    @app.task(max_attempts=1)
    def job(name: str = ""):
        starts.append((name, round(elapsed(), 3)) if name else round(elapsed(), 3))

    return job


def test_a_thousand_limited_tasks_do_not_delay_another(queue, app, job, starts):
    with app.batch():
        for _ in range(1_000):
            job.using(limit=Limit("slow", rate=1)).enqueue()
    job.enqueue("free")
    queue.advance(3.5)
    assert starts == [0, ("free", 0), 1, 2, 3]


@pytest.mark.parametrize(
    ("limit", "cost", "times"),
    [
        (Limit("llm", rate=3, per=60), 1, [0, 0, 0, 20]),
        (Limit("llm", rate=3, per=60, burst=1), 1, [0, 20, 40, 60]),
        (Limit("llm", rate=3_000, per=60), 1_500, [0, 0, 30, 60]),
        ([Limit("wide", rate=2, per=10), Limit("narrow", rate=3, per=300)], 1, [0, 0, 5, 100]),
    ],
)
def test_a_rate_is_spent_by_cost_after_its_burst(queue, job, starts, limit, cost, times):
    for _ in times:
        job.using(limit=limit, cost=cost).enqueue()
    queue.advance(300)
    assert starts == times


def test_a_task_stopped_by_one_limit_spends_none_of_another(queue, job, starts):
    shared, scarce = Limit("shared", rate=2, per=1_000), Limit("scarce", rate=1, per=2_000)
    job.using(limit=[shared, scarce]).enqueue("first")
    job.using(limit=[shared, scarce]).enqueue("stopped")
    job.using(limit=shared).enqueue("other")
    queue.advance(2_001)
    assert starts == [("first", 0), ("other", 0), ("stopped", 2_000)]


def test_the_latest_definition_wins(queue, job, starts):
    for _ in range(3):
        job.using(limit=Limit("api", rate=1, per=3600)).enqueue()
    queue.run_until_idle()
    job.using(limit=Limit("api", rate=1, per=10)).enqueue()
    queue.advance(31)
    assert starts == [0, 10, 20, 30]


def test_a_limit_that_cannot_work_is_refused_at_enqueue(client, job):
    with pytest.raises(dibs.InvalidTask, match="cost: 11 can never fit"):
        job.using(limit=Limit("llm", rate=10), cost=11).enqueue()
    with pytest.raises(dibs.InvalidTask, match="needs the argument 'tenant'"):
        job.using(limit=Limit("{tenant}", concurrency=1)).enqueue()
    with pytest.raises(dibs.InvalidTask, match="known at enqueue"):
        job.using(limit=Limit("{name}", concurrency=1)).enqueue(job.ref("f" * 32).output)
    assert client.count() == 0


@pytest.mark.parametrize("hold", ["api:a", "api:{tenant}"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_snooze_can_hold_a_whole_limit(queue, app, client, starts, elapsed, hold, by_name):
    @app.task(max_attempts=1, limit=Limit("api:{tenant}", concurrency=8))
    def call(tenant: str):
        starts.append((tenant, elapsed()))
        if len(starts) == 1:
            raise dibs.Snooze(20, hold=hold)

    for tenant in "aab":
        client.enqueue("call", {"tenant": tenant}) if by_name else call.enqueue(tenant)
    queue.advance(60)
    assert starts == [("a", 0), ("b", 0), ("a", 20), ("a", 20)]
    assert client.count("completed") == 3


def test_a_crashed_holders_slot_returns_with_its_lease(queue, client, job, starts):
    limited = job.using(limit=Limit("one", concurrency=1))
    crashed, _ = limited.enqueue("crashed"), limited.enqueue("next")
    client.claim(worker="doomed", lease=45)
    queue.advance(60)
    assert (starts, crashed.get().error.type) == ([("next", 45)], "LeaseExpired")


def test_a_unique_string_has_one_unfinished_holder_through_its_retries(queue, app, client):
    @app.task(unique="index", backoff=10)
    def index():
        raise OSError

    first = index.enqueue()
    queue.advance(15)
    with app.batch():
        twin = index.enqueue()
    assert index.enqueue() == twin == first
    queue.advance(5)
    assert index.enqueue() != first
    with pytest.raises(dibs.InvalidState, match="unique"):
        client.replay(first)


def test_a_task_expires_only_if_it_has_not_started_in_time(queue, client, job, starts):
    client.pause()
    late, patient = (job.using(delay=10, expires=seconds).enqueue(str(seconds)) for seconds in (5, 7))
    dependent = job.using(after=late).enqueue()
    queue.advance(16)
    client.resume()
    queue.finish(patient)
    assert (late.get().status, late.get().error.type) == ("cancelled", "Expired")
    assert (starts, dependent.get().status) == ([("7", 16)], "upstream_failed")


@pytest.mark.parametrize("what", [{"queue": "mail"}, {"name": "job"}, {"queue": "mail", "name": "job"}])
def test_a_pause_stops_only_what_it_names(queue, app, client, job, starts, what):
    client.pause(**what)
    paused, other = job.using(queue="mail").enqueue(), app.task(name="other")(lambda: 1).enqueue()
    queue.advance(60)
    assert (other.result(0), client.explain(paused).reason) == (1, "paused")
    client.resume(**what)
    queue.run_until_idle()
    assert starts == [60]


def test_many_tasks_are_cancelled_and_replayed_by_filter(queue, client, job, starts):
    for name in ("mail", "mail", "other"):
        job.using(queue=name).enqueue(name)
    assert client.cancel_many(queue="mail") == 2
    queue.advance(1)
    assert client.replay_many("cancelled") == 2
    queue.run_until_idle()
    assert starts == [("other", 0), ("mail", 1), ("mail", 1)]
