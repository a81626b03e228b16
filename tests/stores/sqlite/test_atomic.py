"""A handler holds SQLite's one write lock, and can neither keep it nor commit by itself."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from dibs.core.records import Verdict
from dibs.errors import InvalidState
from tests.stores.driver import step_write

pytestmark = pytest.mark.stores("memory", "sqlite")

FOR_EVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"


class Handler:
    def __init__(self, q):
        self._store = q.store
        self.job = q.start("a")
        self.atomic(lambda connection: connection.execute("CREATE TABLE paid (n UNIQUE)"), name="create")

    def atomic(self, function, budget=60, name="pay"):
        def work(connection):
            function(connection)
            return step_write("a", self.job.token, name, b"")

        return self._store.atomic("a", self.job.token, name, work, budget)[0]

    def pay(self, then, budget=60):
        return self.atomic(
            lambda connection: (connection.execute("INSERT INTO paid VALUES (1)"), then(connection)), budget
        )

    def paid(self):
        rows = []
        self.atomic(lambda connection: rows.extend(connection.execute("SELECT n FROM paid")), name="read")
        return rows


@pytest.fixture
def handler(q):
    return Handler(q)


@pytest.mark.parametrize("half_read", [False, True])
def test_the_budget_frees_the_lock_while_the_handler_still_runs(q, handler, half_read):
    renewed = []

    def dawdle(connection):
        cursor = connection.execute(FOR_EVER if half_read else "SELECT 1")
        with ThreadPoolExecutor(1) as pool:
            renewed.append(pool.submit(q.renew, handler.job).result()[0])
        for late in (connection, cursor):
            with pytest.raises(TimeoutError):
                late.execute("INSERT INTO paid VALUES (2)")
        with pytest.raises(TimeoutError):
            q.put("late")

    with pytest.raises(TimeoutError, match="write lock"):
        handler.pay(dawdle, budget=0.5)
    assert (renewed, "pay" in q.steps("a"), handler.paid()) == ([Verdict.OK], False, [])


@pytest.mark.parametrize("statement", [f"{FOR_EVER} WHERE i < 2", f"INSERT INTO paid {FOR_EVER} WHERE i < 0"])
def test_the_budget_stops_a_statement_and_what_follows_it(handler, statement):
    def persist(connection):
        with suppress(Exception):
            connection.execute(statement).fetchall()
        connection.execute("INSERT INTO paid VALUES (2)")

    with pytest.raises(TimeoutError):
        handler.pay(persist, budget=0.1)
    assert handler.paid() == []


ENDINGS = {
    "commit()": lambda connection: connection.commit(),
    "rollback()": lambda connection: connection.rollback(),
    "close()": lambda connection: connection.close(),
    "COMMIT": lambda connection: connection.execute("COMMIT"),
    "END": lambda connection: connection.cursor().execute("/* done */ -- now\n end transaction"),
    "ROLLBACK": lambda connection: connection.execute("rollback"),
    "script": lambda connection: connection.executescript("SELECT 1"),
    "cursor's script": lambda connection: connection.cursor(Mine).executescript("SELECT 1"),
}


class Mine(sqlite3.Cursor):
    pass


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_handler_cannot_end_the_transaction(handler, ending):
    with pytest.raises(InvalidState, match="commits for you"):
        handler.pay(ENDINGS[ending])
    assert handler.paid() == []


def test_no_write_follows_an_error_that_rolled_the_transaction_back(handler):
    def persist(connection):
        with suppress(sqlite3.IntegrityError):
            connection.execute("INSERT OR ROLLBACK INTO paid VALUES (1)")
        connection.execute("INSERT INTO paid VALUES (2)")

    with pytest.raises(InvalidState, match="rolled back"):
        handler.pay(persist)
    assert handler.paid() == []


def test_the_usual_habits_of_sqlite3_work_and_leave_no_trace(handler):
    def habits(connection):
        connection.row_factory = sqlite3.Row
        with connection:
            connection.executemany("INSERT INTO paid VALUES (?)", ((n,) for n in (2, 3)))
        connection.execute("SAVEPOINT mine")
        connection.execute("DELETE FROM paid")
        connection.execute("ROLLBACK TO mine")
        cursor = connection.execute("SELECT n FROM paid ORDER BY n")
        assert [row["n"] for row in (cursor.fetchone(), *cursor.fetchmany(), *cursor)] == [1, 2, 3]

    assert handler.pay(habits) is Verdict.OK
    assert handler.paid() == [(1,), (2,), (3,)]


def test_a_with_block_does_not_commit_early(handler):
    def fail(connection):
        with connection:
            pass
        raise ValueError

    with pytest.raises(ValueError):
        handler.pay(fail)
    assert handler.paid() == []


def test_a_connection_kept_past_its_transaction_is_refused(handler):
    kept = []
    handler.pay(lambda connection: kept.extend([connection, connection.cursor()]))
    assert isinstance(kept[0], sqlite3.Connection)
    for late in kept:
        with pytest.raises(InvalidState, match="has ended"):
            late.execute("DELETE FROM paid")
    assert handler.paid() == [(1,)]


def test_calls_that_would_wait_on_the_handlers_own_lock_are_refused(q, handler):
    for call in (q.store.close, q.store.drop, lambda: handler.atomic(print, name="inner")):
        with pytest.raises(InvalidState, match=r"inside ctx\.atomic"):
            handler.pay(lambda _, call=call: call())
    assert handler.paid() == []
