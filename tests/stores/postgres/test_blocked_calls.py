"""An enqueue that waits for an open transaction holds up nobody else."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.stores.driver import ids, insert_params
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")


@pytest.mark.parametrize(("count", "option"), [(8, "digest"), (80, "digest"), (80, "unique")])
def test_only_the_duplicates_wait(q, url, admin, count, option):
    def task(n, copy=False):
        return insert_params(f"t{n}" + "-copy" * (copy and option == "unique"), **{option: f"k{n}"})

    def enqueue(n):
        return q.store.enqueue([task(n, copy=True)]).records[0].id

    waiting = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    # The connections close first, so that a failure leaves no thread waiting.
    with ThreadPoolExecutor(count + 1) as pool, psycopg.connect(url) as slow, psycopg.connect(url) as quick:
        q.store.enqueue([task(n) for n in range(count)], slow)
        q.store.enqueue([task("quick")], quick)
        duplicates = [pool.submit(enqueue, n) for n in range(count)]
        wait_until(lambda: admin.execute(waiting).rowcount >= 4)
        other = pool.submit(enqueue, "quick")
        for n in range(3):
            q.put(f"free{n}", unique=f"free{n}")
            assert ids(q.claim()) == [f"free{n}"]
        quick.commit()
        assert other.result() == "tquick"
        assert not any(duplicate.done() for duplicate in duplicates)
        slow.commit()
        assert [duplicate.result() for duplicate in duplicates] == [f"t{n}" for n in range(count)]


def test_a_try_stores_nothing_if_it_would_have_to_wait(q, connection):
    q.store.enqueue([insert_params("held")], connection)
    assert (
        q.store.try_enqueue([insert_params("held")])
        is q.store.try_enqueue([insert_params("a"), insert_params("held")])
        is None
    )
    assert q.store.try_enqueue([insert_params("b")]).records == [None]
    assert ids(q.everything()) == ["b"]
