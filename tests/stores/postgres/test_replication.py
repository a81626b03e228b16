"""Logical replication copies rows but not sequences, and needs a way to identify each row."""

import pytest

from dibs.core.records import Rule
from tests.stores.driver import ids
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def move(admin, named):
    """Leaves the sequences as a copy has them, and ends the store's sessions as a switch of servers does."""

    def move(statements="ALTER SEQUENCE @fence RESTART; ALTER SEQUENCE @seq RESTART"):
        admin.execute(named(statements))
        end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'dibs'"
        wait_until(lambda: not admin.execute(end).rowcount)

    return move


def test_the_fence_never_goes_back_though_its_tasks_are_gone(q, move):
    fences = []
    for task_id in "abc":
        job = q.start(task_id)
        fences.append(job.fence)
        q.complete(job)
        q.delete(task_id)
        move()
    assert fences == sorted(set(fences))


def test_new_tasks_come_after_those_that_were_moved(q, move):
    old = q.put_many(3)
    move()
    q.put("new")
    assert ids(q.everything())[::-1] == ids(q.claim()) == [*old, "new"]


def test_sequences_that_were_copied_too_early_are_noticed(q, move):
    q.store.load([], fence=1_000)
    first = q.start("a")
    move("SELECT setval('@fence', 500)")
    assert q.start("b").fence > first.fence


def test_sequences_that_were_copied_in_time_carry_on(q, move):
    first = q.start("a")
    move("SELECT")
    assert (q.start("b").fence, q.get("b").seq) == (first.fence + 1, q.get("a").seq + 1)


def test_the_fence_does_not_restart_on_a_connection_that_outlives_the_move(q, admin, named):
    first = q.start("a")
    admin.execute(named("ALTER SEQUENCE @fence RESTART"))
    assert q.start("b").fence > first.fence


def test_a_publication_of_all_tables_stops_no_write(q, admin, namespace):
    q.put("a", limits=(Rule("k", 1),))
    admin.execute(f"CREATE PUBLICATION {namespace} FOR ALL TABLES")
    try:
        q.put("b")
        q.cancel(q.take("a").id)
        assert q.counts() == {"cancelled": 1, "queued": 1}
    finally:
        admin.execute(f"DROP PUBLICATION {namespace}")
