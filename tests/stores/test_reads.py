from itertools import product

from dibs.core.queries import Edge, Query
from dibs.core.records import SECOND, Rule, Status
from tests.stores.driver import LEASE, ids, insert_params


def test_get_answers_in_the_order_asked(q):
    q.put_many(2)
    assert [task and task.id for task in q.store.get(["t1", "nobody", "t0", "t1"])] == [
        "t1",
        None,
        "t0",
        "t1",
    ]
    assert q.store.get([]) == []
    assert q.store.get(["t0"], slim=True)[0].status is Status.QUEUED


def test_find_pages_through_every_filter_newest_first(q):
    q.store.enqueue([insert_params(f"t{n}", f"n{n % 2}", f"q{n % 3}", priority=n % 5) for n in range(30)])
    for job in q.claim(16)[::2]:
        q.complete(job)
    tasks = q.store.get([f"t{n}" for n in reversed(range(30))])
    statuses = [None, Status.QUEUED, Status.RUNNING, Status.COMPLETED, Status.WAITING]

    for status, queue, name in product(statuses, [None, "q1", "q"], [None, "n0"]):
        found = []
        while page := q.store.find(Query(status, queue, name, found[-1].seq if found else None, 4)):
            assert len(page) <= 4
            assert len(found) % 4 == 0
            found += page
        assert found == [
            task
            for task in tasks
            if status in (None, task.status) and queue in (None, task.queue) and name in (None, task.name)
        ]


def test_a_cursor_survives_arrivals_and_the_deletion_of_its_task(q):
    q.put_many(4)
    cursor = q.store.find(Query(limit=2, slim=True))[-1]
    for task_id in ("t3", "t2"):
        q.cancel(task_id)
        q.delete(task_id)
    q.put("new")
    assert ids(q.store.find(Query(before=cursor.seq))) == ["t1", "t0"]
    assert q.get("new").seq > cursor.seq


def test_the_queue_counts_tell_delayed_from_due_without_maintenance(q, clock):
    began = clock.now
    q.put("old")
    q.put("soon", delay=SECOND)
    q.put("later", delay=9 * SECOND)
    clock.advance(1)
    q.put("urgent", priority=5)
    queue_counts = q.store.queue_counts()
    (lane,) = queue_counts.lanes
    assert (queue_counts.now, lane.queue, lane.name) == (clock.now, "default", "job")
    assert (lane.counts["queued"], lane.delayed, lane.oldest) == (4, 1, began)


def test_a_task_ages_from_its_due_time_though_no_worker_has_polled(q, clock):
    due = clock.now + SECOND
    q.put("soon", delay=SECOND)
    assert q.store.queue_counts().lanes[0].oldest is None
    clock.advance(5)
    q.put("new")
    assert q.store.queue_counts().lanes[0].oldest == due


def test_tallies_outlive_their_tasks(q, clock):
    q.put_many(2, keep=0)
    q.put("limited", keep=0, limits=(Rule("k", 1),))
    clock.advance(2)
    fast, slow, limited = q.claim()
    clock.now += 10_000
    q.complete(fast)
    clock.now += 1
    q.complete(limited)
    q.retry(slow)
    q.complete(slow)
    q.take("t1")
    q.tick(LEASE)
    q.bury(q.take("t1"))
    q.tick()

    (lane,) = q.store.queue_counts().lanes
    assert (q.counts(), lane.oldest) == ({}, None)
    assert lane.tallies == {
        "started": 5,
        "wait_time": (3 * 2 + LEASE) * SECOND,
        "completed": 2,
        "run_time": 20_001,
        "run_le_0": 1,
        "run_le_1": 1,
        "retried": 2,
        "recovered": 1,
        "dead_letter": 1,
        "stale": 1,
    }


def test_detail_shows_a_task_among_its_neighbours(q, clock):
    q.complete(q.start("done"))
    q.start("open", name="slow")
    q.bury(q.start("dead"))
    q.put("a", after=("done", "open", "dead"), runs_after_failure=True, limits=(Rule("z", 1), Rule("b", 2)))
    q.put("child", after=("a",))
    detail = q.store.detail("a")

    assert (detail.now, detail.record, detail.paused, detail.ahead) == (clock.now, q.get("a"), False, 0)
    assert detail.parents == [
        Edge("dead", "job", Status.DEAD_LETTER),
        Edge("open", "slow", Status.RUNNING),
        Edge("done", "job", Status.COMPLETED),
    ]
    assert detail.dependents == [Edge("child", "job", Status.WAITING)]
    assert [limit_state.rule.key for limit_state in detail.limit_states] == ["z", "b"]


def test_detail_is_capped_and_shows_the_parent_that_matters(q):
    q.put("root")
    many = q.put_many(120, after=("root",))
    q.put("join", after=tuple(many))
    q.cancel(many[-1])
    parents = q.store.detail("join").parents
    assert (len(parents), parents[0].id) == (100, many[-1])
    assert len(q.store.detail("root").dependents) == 100


def test_detail_counts_the_tasks_ahead_in_the_same_queue(q, clock):
    q.put("first", name="other")
    q.put("elsewhere", queue="other")
    q.put("a")
    q.put("behind")
    q.put("urgent", priority=1)
    q.put("overdue", run_at=clock.now - 1)
    assert q.store.detail("a").ahead == 3
    q.put_many(1_000, priority=2)
    assert q.store.detail("a").ahead == 1_000


def test_detail_counts_other_fair_keys_as_ahead_only_at_a_higher_priority(q):
    q.put("mine", name="other", fair="a")
    q.put("theirs", fair="b")
    q.put("nobody's")
    q.put("a", fair="a")
    q.put_many(2, "urgent", fair="b", priority=1, limits=(Rule("k", 1),))
    assert q.store.detail("a").ahead == 3


def test_limit_states_page_by_the_bytes_of_their_keys(q):
    keys = ["B", "a", "a b", "a:", "é", "\uffee", "😀"]
    q.put("a", limits=tuple(Rule(key, 1) for key in reversed(keys)))
    assert [limit_state.rule.key for limit_state in q.store.limit_states("", 3)] == keys[:3]
    assert [limit_state.rule.key for limit_state in q.store.limit_states(keys[2], 99)] == keys[3:]


def test_a_diagnosis_has_findings_of_known_levels(q):
    findings = q.store.diagnose()
    assert {finding.level for finding in findings} <= {"ok", "warning", "danger"}
    assert {"schema", "persistence"} <= {finding.topic for finding in findings}
