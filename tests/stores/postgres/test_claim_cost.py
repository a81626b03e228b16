"""An exchange reads about as many rows however many lanes, keys or waiters there are."""

import psycopg
import pytest

from dibs.core.exchange import Exchange, Reply
from dibs.stores.postgres import wire
from tests.stores.driver import claim_request, completion, insert_params, slots
from tests.stores.postgres.test_plans import READ

pytestmark = pytest.mark.stores("postgres")

# The options of task `n` of a crowd. The claims ask for the name "job".
CROWDS = {
    "queues": lambda n: {"queue": f"q{n}"},
    "fair keys": lambda n: {"fair": f"k{n}"},
    "lanes of few fair keys": lambda n: {"queue": f"q{n}", "fair": f"k{n % 3}"},
    "waiters at one limit": lambda n: {"queue": f"q{n}", "limits": slots(5)},
    "limits": lambda n: {"limits": slots(1, f"k{n}")},
    "unwanted names": lambda n: {"name": f"n{n}", "priority": 1},
    "keys of a paused lane": lambda n: {"queue": "paused", "fair": f"k{n}", "priority": 1},
}


@pytest.mark.parametrize("crowd", CROWDS)
def test_an_exchange_costs_no_more_in_a_larger_crowd(q, url, named, call, crowd):
    q.store.pause("paused", "", True)
    q.put_many(70, "own", priority=-1)
    jobs = []

    def rows_read(connection):
        request = Exchange(
            [completion(job) for job in jobs], claim_request=claim_request(6, names={"job": 1})
        )
        before = connection.execute(named(READ)).fetchone()[0]
        jobs[:] = wire.decode(call(connection, "exchange", **wire.exchange(request)), Reply).jobs
        after = connection.execute(named(READ)).fetchone()[0]
        connection.commit()
        return int(after - before)

    costs = []
    with psycopg.connect(url) as connection:
        for numbers in (range(100), range(100, 1_000)):
            q.store.enqueue([insert_params(f"t{n}", **CROWDS[crowd](n)) for n in numbers])
            costs.append([rows_read(connection) for _ in range(5)][-1])
            assert len(jobs) == 6
    assert costs[1] <= 1.5 * costs[0]
