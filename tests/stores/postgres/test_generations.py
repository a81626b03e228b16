"""Scans start past the dead rows, and still miss no live one."""

from contextlib import ExitStack

import psycopg
import pytest

from dibs.core.exchange import Exchange, Outcome, Reply
from dibs.core.records import SECOND, Kind, Status
from dibs.stores.postgres import wire
from tests.stores.driver import claim_request, completion, ids, insert_params, message, slots
from tests.stores.machine.machine import StoreMachine

pytestmark = [pytest.mark.stores("postgres"), pytest.mark.usefixtures("brief_generations")]

GENERATION = "SELECT max(number) FROM @generations"
BLOCKS = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE starts_with(relname, '@@')"
HEADLESS = """
    SELECT id FROM @tasks t WHERE place = 'ready' AND NOT EXISTS (
        SELECT FROM @heads h WHERE (h.queue, h.name, h.group_id) = (t.queue, t.name, t.group_id)
            AND (h.rank, h.run_at, h.seq) <= (-t.priority, t.run_at, t.seq)
    )
"""


def let_generations_pass(q, count=4):
    """Each has an enqueue and a second of its own, so that every bound would rise."""
    for _ in range(count):
        q.put(f"other{q.clock.now}", name="other", expires=0)
        q.tick(1)


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_what_a_caller_commits_late_is_found(q, url, isolation):
    let_generations_pass(q)
    late = [
        insert_params("ready"),
        insert_params("timer", delay=1),
        insert_params("limited", limits=slots(1)),
    ]
    with psycopg.connect(url) as connection:
        connection.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}; SELECT 1")
        let_generations_pass(q)
        q.store.enqueue(late, connection)
        q.store.publish([message("news", b"late")], connection)
        let_generations_pass(q)
    let_generations_pass(q)
    assert sorted(ids(q.claim())) == sorted(ids(late))
    assert q.messages("news") == [b"late"]


def test_serializable_callers_that_overlap_both_commit(q, url):
    let_generations_pass(q)
    with psycopg.connect(url) as first, psycopg.connect(url) as second:
        first.isolation_level = second.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        q.store.enqueue([insert_params("a", delay=1)], first)
        q.store.enqueue([insert_params("b", delay=1)], second)
        first.commit()
        second.commit()
        q.store.publish([message("news", b"a")], first)
        q.store.publish([message("news", b"b")], second)
    let_generations_pass(q)
    assert ids(q.claim()) == ["a", "b"]
    assert q.messages("news") == [b"a", b"b"]


@pytest.mark.parametrize("undone", [1, 2])
def test_generations_that_are_rolled_back_do_not_let_the_bounds_pass_a_caller(q, url, uncommitted, undone):
    let_generations_pass(q)
    with psycopg.connect(url) as connection:
        q.store.enqueue([insert_params("timer", delay=1)], connection)
        for _ in range(4):
            for _ in range(undone):
                uncommitted(maintenance=True).rollback()
            let_generations_pass(q, 1)
    assert ids(q.claim()) == ["timer"]


def test_a_call_that_begins_a_generation_says_again_that_it_writes_below_the_bounds(q, admin, named, clock):
    let_generations_pass(q)
    admin.execute(
        named(f"""
            DO $$ BEGIN
                PERFORM set_config('dibs.now', @join_generation({clock.now})::text, true);
                PERFORM @allow_wake_at(1);
                PERFORM @begin_generation();
                PERFORM @allow_wake_at(1);
            END $$
        """)
    )
    assert admin.execute(named("SELECT FROM @generations WHERE number IS NULL")).rowcount == 1


def test_the_doctor_finds_a_row_below_the_bounds_and_its_remedy_works(q, admin, named):
    def hidden():
        return [finding for finding in q.store.diagnose() if finding.topic == "hidden work"]

    q.put("a", delay=3_600 * SECOND)
    let_generations_pass(q)
    assert hidden() == []
    admin.execute(named("UPDATE @tasks SET run_at = 1, wake_at = 1 WHERE id = 'a'"))
    assert q.claim() == []
    admin.execute(hidden()[0].message.partition("; run ")[2])
    assert (hidden(), ids(q.claim())) == ([], ["a"])


def test_a_timer_that_is_set_after_the_clock_steps_back_fires(q, clock):
    let_generations_pass(q)
    clock.advance(-60)
    q.put("a", delay=SECOND)
    clock.advance(120)
    assert ids(q.claim()) == ["a"]


def test_a_dependent_is_released_in_a_copy_whose_seq_is_behind(q, admin, named):
    parent = q.start("parent")
    q.put("child", after=("parent",))
    let_generations_pass(q)
    admin.execute(named("ALTER SEQUENCE @seq RESTART"))
    q.complete(parent)
    assert ids(q.claim()) == ["child"]


def test_a_task_that_is_stored_after_its_expiry_is_cancelled(q, clock):
    q.put("edited", delay=3_600 * SECOND, expires=SECOND)
    let_generations_pass(q)
    q.put("new", run_at=clock.now - 60 * SECOND, expires=SECOND)
    q.tick()
    assert q.status("new") == Status.CANCELLED
    let_generations_pass(q)
    q.edit("edited", run_at=clock.now - 60 * SECOND)
    q.tick()
    assert q.status("edited") == Status.CANCELLED


def test_an_imported_lease_that_ended_long_ago_is_recovered(q, another):
    source = another()
    source.start("a")
    q.clock.advance(3_600)
    let_generations_pass(q)
    source.copy_to(q)
    assert q.exchange(recover=True).recovered == ["a"]


def test_a_replacement_that_moves_a_ready_task_before_its_head_does_not_hide_it(q, url, clock, admin, named):
    options = {"debounce": "k", "max_wait": 60 * SECOND}
    q.put("a", quiet=2 * SECOND, **options)
    with psycopg.connect(url) as connection:
        q.store.enqueue([insert_params("b", payload=b"2", quiet=0, **options)], connection)
        q.tick(3)
    q.tick()
    assert admin.execute(named(HEADLESS)).fetchall() == []
    assert [job.payload for job in q.claim()] == [b"2"]


def test_a_group_starts_in_order_when_its_head_has_an_open_and_a_closed_row(q, url, admin, named):
    running = q.start("running", limits=slots(1))
    q.put("first", limits=slots(1))
    assert q.claim() == []
    with psycopg.connect(url) as other:
        other.execute(named("SELECT FROM @heads FOR UPDATE"))
        q.put("urgent", limits=slots(1), priority=1)
    assert admin.execute(named("SELECT FROM @heads")).rowcount == 2
    q.complete(running)
    assert ids(q.claim()) == ["urgent"]


def test_a_limit_that_falls_idle_between_tasks_keeps_its_wake_time_and_goes_only_when_idle(q, admin, named):
    def wakes():
        return admin.execute(named("SELECT wake_at FROM @limits")).fetchall()

    q.complete(q.start("a", limits=slots(1)))
    first = wakes()
    q.tick(1)
    q.complete(q.start("b", limits=slots(1)))
    q.put("c", limits=slots(1))
    assert wakes() == first
    q.tick(60)
    assert wakes() == [(None,)]
    q.complete(*q.claim())
    q.tick(60)
    assert wakes() == []


def test_deletions_collect_for_the_slack(q, clock):
    q.complete(q.start("a", keep=SECOND))
    clock.advance(1)
    assert q.exchange(maintenance=True, deletion_slack=SECOND).next_at > clock.now
    assert q.counts() == {"completed": 1}
    clock.advance(1)
    q.exchange(maintenance=True, deletion_slack=SECOND)
    assert q.counts() == {}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 40), marks=pytest.mark.long)], ids=len)
def test_the_store_does_what_the_model_does(store, clock, admin, named, seeds):
    for seed in seeds:
        machine = StoreMachine(store, clock, set(), lambda call: None)
        machine.begin(seed=seed)
        for step in range(100):
            machine.act(seed=step)
            machine.agrees_with_the_model()
            assert admin.execute(named(HEADLESS)).fetchall() == []
            assert admin.execute(named("SELECT @has_hidden_work()")).fetchone() == (False,)
        assert admin.execute(named(GENERATION)).fetchone()[0] > 2


@pytest.mark.parametrize("brief_generations", [{"GENERATION_STARTS": 40}], indirect=True, ids=["40 starts"])
def test_calls_stop_reading_more_while_vacuum_is_held_back(q, url, named, call, clock):
    q.put("lasting", name="other", limits=slots(1, "lasting"))
    jobs, costs = [], []

    def outcome(job):
        if job.attempt == 1 and job.id.endswith("0"):
            return Outcome(job.id, job.token, Kind.FAILED, Status.RETRY_SCHEDULED, delay=SECOND)
        return completion(job)

    with ExitStack() as stack:
        old, connection = (stack.enter_context(psycopg.connect(url)) for _ in range(2))
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for turn in range(1, 121):
            clock.advance(0.5)
            new = [
                insert_params(f"t{turn:03}-{n}", fair=f"k{n}", limits=slots(5, f"k{n % 2}"), keep=SECOND)
                for n in range(4)
            ]
            wanted = claim_request(16, requester="me", turn=turn, names={"job": 3}, lease=2 * SECOND)
            request = Exchange([outcome(job) for job in jobs], claim_request=wanted, maintenance=True)
            before = connection.execute(named(BLOCKS)).fetchone()[0]
            call(connection, "enqueue", inserts=wire.inserts(new))
            jobs = wire.decode(call(connection, "exchange", **wire.exchange(request)), Reply).jobs
            costs.append(int(connection.execute(named(BLOCKS)).fetchone()[0] - before))
            connection.commit()
            assert len(jobs) >= 4
    assert sum(costs[100:]) < 1.2 * sum(costs[40:60])
