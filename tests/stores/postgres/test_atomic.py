from contextlib import suppress

import psycopg
import pytest

from dibs.core.records import Verdict
from dibs.errors import InvalidState
from tests.stores.driver import step_write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.fixture
def credit(q, ledger):
    job = q.start("a")

    def credit(then, budget=60):
        def work(connection):
            ledger.add(connection, 1)
            then(connection)
            return step_write("a", job.token, "it's \\ %s", b"it's 100%")

        return q.store.atomic("a", job.token, "it's \\ %s", work, budget)[0]

    return credit


def test_a_handler_cannot_end_the_transaction(q, ledger, credit):
    def swallowed(connection):
        with suppress(psycopg.Error):
            connection.execute("SELECT 1 / 0")

    statements = [lambda c, sql=sql: c.execute(sql) for sql in ("COMMIT", "ROLLBACK")]
    for end in (lambda c: c.commit(), lambda c: c.rollback(), lambda c: c.close(), *statements, swallowed):
        with pytest.raises(InvalidState, match=r"ctx\.atomic"):
            credit(end)
        assert (ledger.entries(), q.steps("a")) == ([], {})


def test_savepoints_work_and_the_connection_is_closed_afterwards(q, ledger, credit):
    kept = []

    def nested(connection):
        kept.append(connection)
        with suppress(psycopg.IntegrityError), connection.transaction():
            ledger.add(connection, 1)

    assert (credit(nested), ledger.entries()) == (Verdict.OK, [1])
    assert q.steps("a") == {"it's \\ %s": b"it's 100%"}
    with pytest.raises(psycopg.OperationalError, match="closed"):
        kept[0].execute("SELECT 1")


def test_a_frozen_handler_loses_its_locks(q, ledger, credit, admin):
    def freeze(connection):
        pid = connection.info.backend_pid
        wait_until(lambda: not admin.execute("SELECT FROM pg_locks WHERE pid = %s", [pid]).rowcount)

    with pytest.raises(TimeoutError, match="idle"):
        credit(freeze, budget=0.2)
    assert (ledger.entries(), q.steps("a")) == ([], {})
    assert credit(lambda _: None) is Verdict.OK
