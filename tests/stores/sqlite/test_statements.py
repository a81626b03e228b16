"""No statement's cost grows with the backlog, and the claim checks its own choice."""

import re
import sqlite3
from contextlib import closing, suppress
from itertools import product

import pytest

from dibs.core.exchange import Outcome
from dibs.core.records import Kind, Rule, Status, Verdict
from dibs.errors import StoreUnavailable
from dibs.stores.sqlite.migrations import Schema
from dibs.stores.sqlite.scripts import statements
from dibs.stores.urls import prefix
from tests.stores.driver import claim_request, completion, ids

pytestmark = pytest.mark.stores("sqlite")

SQL = statements("dibs")
# One row, or a few for each lane; `j` and `k` are the call's own lists.
SMALL = {"dibs__meta", "dibs__lanes", "dibs__pauses", "j", "k", "json_each", "CONSTANT"}
SMALL.add("dibs__insert_buffer")  # Its length is bounded.
# These sort only the buffer, the running tasks, overdue timers, or a page from each of a few lanes.
MAY_SORT = {"copy_buffered_tasks", "newest_running", "overdue_timers", "open_heads_of_lanes"}


def filled(text, value):
    return [value] * max(map(int, re.findall(r"\?(\d+)", text)), default=text.count("?"))


@pytest.fixture(scope="module")
def explain():
    with closing(sqlite3.connect(":memory:")) as connection:
        Schema(connection, "dibs").run_script("current")

        def explain(text):
            return [row[3] for row in connection.execute(f"EXPLAIN QUERY PLAN {text}", filled(text, None))]

        yield explain


def costly(steps, may_sort=False):
    subqueries = {step.split()[-1] for step in steps if step.startswith(("CO-ROUTINE", "MATERIALIZE"))}
    return [
        step
        for step in steps
        if ((scan := re.match(r"SCAN (?!\(|SUBQUERY)(\S+)", step)) and scan[1] not in SMALL | subqueries)
        or "AUTOMATIC" in step
        or ("TEMP B-TREE" in step and not may_sort)
    ]


def test_no_statement_scans_or_sorts_a_table_that_grows(explain):
    assert len(SQL) > 50
    found = {name: costly(explain(text), name in MAY_SORT) for name, text in SQL.items()}
    assert {name: steps for name, steps in found.items() if steps} == {}


@pytest.mark.parametrize("clause", ["WHERE worker = ?", "WHERE seq > ? ORDER BY priority"])
def test_that_check_can_fail(explain, clause):
    assert costly(explain(f"SELECT id FROM dibs__tasks {clause}"))


def test_no_statement_is_compiled_again_for_new_parameters():
    compiled = set()
    with closing(sqlite3.connect(":memory:")) as connection:
        Schema(connection, "dibs").run_script("current")
        # The authorizer is consulted only while a statement is compiled.
        connection.set_authorizer(lambda *_: compiled.add((name, value)) or sqlite3.SQLITE_OK)
        for name, value in product(SQL, (2, 3)):
            with suppress(sqlite3.IntegrityError):
                connection.execute(SQL[name], filled(SQL[name], value)).fetchall()
    assert compiled == {(name, 2) for name in SQL}


@pytest.mark.stores("memory")
def test_a_cycle_does_the_same_work_whatever_lies_around_it(q):
    def instructions(task_id):
        counted = []
        q.store._db._writer.set_progress_handler(lambda: counted.append(1), 1)
        q.put(task_id, limits=(Rule("mine", 1),))
        q.exchange(
            outcomes=[completion(q.take(task_id, names={"job": None}))], recover=True, maintenance=True
        )
        q.store.queue_counts()
        q.store._db._writer.set_progress_handler(None, 1)
        return len(counted)

    def surround(count):
        q.put_many(count, f"done{count}-", name="other")
        q.exchange(
            outcomes=[completion(job) for job in q.claim(count, names={"other": None}, queues=["default"])]
        )
        q.put_many(count, f"delayed{count}-", delay=10**9)
        q.put_many(count, f"limited{count}-", limits=(Rule("full", 1),), priority=1, expires=10**9)
        q.put_many(count, f"waiting{count}-", after=("holder",))
        q.put_many(count, f"behind{count}-", priority=-1)
        q.put_many(count, f"unserved{count}-", name="other", queue="other", priority=1)

    q.start("holder", limits=(Rule("full", 1),))
    surround(5)
    instructions("warm-up")
    few = instructions("a")
    surround(500)
    assert instructions("b") < few * 1.1


def test_a_claim_is_undone_whole_if_a_chosen_task_turns_out_ineligible(q, namespace, ledger):
    q.put_many(3)
    ledger.run(f"UPDATE {prefix(namespace)}__tasks SET status = 'cancelled' WHERE id = 't1'")
    with pytest.raises(StoreUnavailable, match="chose 3 tasks but changed 2"):
        q.exchange(claim_request=claim_request(3))
    assert [task.token for task in q.everything()] == [None] * 3
    ledger.run(f"UPDATE {prefix(namespace)}__tasks SET status = 'queued'")
    assert ids(q.claim()) == ["t0", "t1", "t2"]


def test_results_that_are_stored_together_keep_their_own_bytes(q):
    results = [b"a", b"", b"\0\xff\0", None, b"b" * 16_384, b"c" * 70_000, "\N{SNOWMAN}".encode(), b"7"]
    stored = q.put_many(len(results))
    q.exchange(outcomes=list(map(completion, q.claim(), results)))
    assert [task.result for task in q.store.get(stored)] == results


def test_the_first_of_two_outcomes_in_one_exchange_wins(q):
    job = q.start("a")
    failure = Outcome(job.id, job.token, Kind.FAILED, Status.DEAD_LETTER, b"fatal")
    assert q.exchange(outcomes=[failure, completion(job)]).settled == [Verdict.OK, Verdict.STALE]


def test_a_claim_notices_each_thing_that_sets_a_task_apart(q):
    q.end(q.start("crashed"), Kind.CRASHED, Status.DEAD_LETTER, b"gone")
    q.replay("crashed")
    q.end(q.start("tried", name="b"), Kind.FAILED, Status.QUEUED, b"oops")
    q.end(q.start("retrying", name="c"), Kind.RELEASED, Status.RETRY_SCHEDULED)
    q.put("unlimited", limits=())
    assert {job.id: (job.suspect, job.attempt, job.has_no_limits) for job in q.claim()} == {
        "crashed": (True, 1, True),
        "tried": (False, 2, True),
        "retrying": (False, 1, True),
        "unlimited": (False, 1, False),
    }
    assert q.counts() == {"running": 4}


def test_a_claim_that_expires_a_parent_says_that_there_is_more_to_do(q, clock):
    q.put("parent", expires=1)
    q.put("child", after=("parent",))
    clock.advance(1)
    assert q.exchange(claim_request=claim_request()).more
