from concurrent.futures import ThreadPoolExecutor

from dibs.core.exchange import Job
from dibs.core.records import BATCH_SIZE, DAY, DEFAULT_MAX_ATTEMPTS, SECOND, Place, Rule, Status
from tests.stores.driver import LEASE, claim_request, completion, ids, insert_params


def test_a_claim_sets_status_owner_token_and_expiry_together(q, clock):
    q.put("a", payload=b"p", spec=b"s", cost=2.5)
    clock.advance(1.000001)
    asked = claim_request(3, worker="w7", full=True)
    reply = q.exchange(claim_request=asked)

    task = q.get("a")
    assert (reply.now, reply.records) == (clock.now, [task])
    assert reply.jobs == [
        Job(
            *("a", asked.tokens[0], task.fence, "job", "default", b"p", b"s"),
            *(1, DEFAULT_MAX_ATTEMPTS, (), False, True, 2.5),
        )
    ]
    assert (task.status, task.place, task.worker) == (Status.RUNNING, Place.LEASED, "w7")
    assert (task.token, task.attempts, task.claims) == (asked.tokens[0], 1, 1)
    assert (task.started_at, task.lease) == (clock.now, LEASE * SECOND)
    assert task.wake_at == clock.now + LEASE * SECOND
    assert q.claim() == []


def test_tokens_are_used_in_order_and_bound_the_claim(q):
    q.put_many(5)
    asked = claim_request(3)
    assert [(job.id, job.token) for job in q.exchange(claim_request=asked).jobs] == list(
        zip(["t0", "t1", "t2"], asked.tokens, strict=True)
    )
    assert q.claim(0) == []


def test_order_is_priority_then_due_time_then_arrival_across_lanes(q, clock):
    priorities = [0, 2**31 - 1, -(2**31), 1, -1, 10, 9]
    dues = [clock.now, clock.now - 1, 5, clock.now - DAY, -DAY]
    inserts = [
        insert_params(f"t{99 - n}", f"n{n % 3}", f"q{n % 2}", priority=priorities[n % 7], run_at=dues[n % 5])
        for n in range(90)
    ]
    q.store.enqueue(inserts)
    claimed = [job for count in (1, 1, 7, 30, 100) for job in q.claim(count)]
    assert ids(claimed) == ids(sorted(inserts, key=lambda task: (-task.priority, task.run_at)))


def test_limited_and_expiring_tasks_keep_their_place_in_the_order(q):
    kinds = [{}, {"limits": (Rule("k", 99),)}, {"expires": DAY}, {"unique": None, "name": "other"}]
    inserts = [insert_params(f"t{n}", priority=n % 3, **kinds[n % 4]) for n in range(24)]
    q.store.enqueue(inserts)
    assert ids(q.claim(9) + q.claim()) == ids(sorted(inserts, key=lambda task: -task.priority))


def test_a_delayed_task_is_due_at_its_instant_and_no_sooner(q, clock):
    q.put("a", delay=5 * SECOND)
    due = clock.now + 5 * SECOND
    clock.now = due - 1
    reply = q.exchange(claim_request=claim_request(), maintenance=True)
    assert reply.jobs == []
    assert reply.next_at <= due
    clock.now = due
    assert ids(q.claim()) == ["a"]


def test_a_retry_keeps_its_priority(q):
    job = q.start("urgent", priority=5)
    q.put_many(3)
    q.retry(job, 1)
    q.tick(1)
    assert q.take("urgent").attempt == 2


def test_a_task_given_back_keeps_its_turn_unless_delayed(q, clock):
    job = q.start("a")
    clock.advance(1)
    q.put("b")
    clock.advance(1)
    q.release(job)
    q.release(q.take("a"), delay=0)
    assert ids(q.claim()) == ["b", "a"]


def test_a_claim_takes_only_the_names_and_queues_asked_for(q):
    q.store.enqueue([insert_params(name + queue, name, queue) for name in "ab" for queue in "xyz"])
    assert q.claim(names={}) == q.claim(queues=[]) == q.claim(names={"c": None}) == []
    assert ids(q.claim(names={"a": None}, queues=["y", "y", "nowhere"])) == ["ay"]
    assert ids(q.claim(queues=["x"])) == ["ax", "bx"]
    assert ids(q.claim(names={"b": None})) == ["by", "bz"]


def test_a_claim_stamps_max_attempts_only_where_there_is_none(q):
    q.store.enqueue(
        [insert_params("own", max_attempts=2), insert_params("stamped"), insert_params("default", "other")]
    )
    jobs = q.claim(names={"job": 7, "other": None})
    assert [job.max_attempts for job in jobs] == [2, 7, DEFAULT_MAX_ATTEMPTS]
    assert [task.max_attempts for task in q.store.get(ids(jobs))] == [2, 7, None]
    q.release(jobs[1])
    assert q.take("stamped", names={"job": 4}).max_attempts == 7


def test_fences_grow_with_every_claim_even_after_deletions(q):
    q.put_many(3)
    jobs = q.claim()
    q.release(jobs[0])
    jobs.append(q.take("t0"))
    for job in jobs[1:]:
        q.complete(job)
        q.delete(job.id)
    jobs.append(q.start("other", name="other"))
    fences = [job.fence for job in jobs]
    assert fences == sorted(set(fences))
    assert 0 < fences[0] < fences[-1] <= q.store.queue_counts().fence


def test_one_exchange_claims_what_its_own_outcomes_set_free(q):
    parent = q.start("parent")
    q.put("child", after=("parent",))
    reply = q.exchange(outcomes=[completion(parent)], claim_request=claim_request())
    assert [(job.id, job.after) for job in reply.jobs] == [("child", ("parent",))]


def test_many_timers_are_promoted_in_bounded_steps(q, clock):
    made = q.put_many(2 * BATCH_SIZE + 100, delay=SECOND)
    clock.advance(1)
    reply = q.exchange(maintenance=True)
    assert reply.next_at <= reply.now
    assert q.get(made[-1]).place is Place.TIMER
    q.tick()
    assert ids(q.claim(len(made))) == made


def test_an_empty_store_has_nothing_to_wake_for(q):
    reply = q.exchange(claim_request=claim_request(), maintenance=True, recover=True)
    assert (reply.jobs, reply.next_at, reply.more) == ([], None, False)


def test_racing_threads_never_share_a_task(q):
    made = q.put_many(200)

    def drain(_):
        mine = []
        while jobs := q.claim(3):
            mine += jobs
        return mine

    with ThreadPoolExecutor(6) as pool:
        jobs = [job for mine in pool.map(drain, range(6)) for job in mine]
    assert sorted(ids(jobs)) == sorted(made)
    assert len({job.fence for job in jobs}) == len(made)
