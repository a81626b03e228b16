"""PostgreSQL checks its clock one statement before it recovers leases, and a step may fall in between."""

import pytest

import dibs
from dibs.stores.postgres.connection import Connection


@pytest.mark.stores("postgres")
def test_a_step_just_after_the_clock_is_checked_costs_no_lease(stepped_url, wall_clock, monkeypatch):
    run = Connection.run

    def run_and_then_step(connection, deadline, sql, *params):
        rows = run(connection, deadline, sql, *params)
        if sql.endswith("__clock()") and not wall_clock.offset:
            wall_clock.step(3600)
        return rows

    with dibs.Client(stepped_url) as client:
        task = client.enqueue("job")
        held = client.claim("holder", lease=600)
        monkeypatch.setattr(Connection, "run", run_and_then_step)
        client.claim("other", names=["nothing"])

        assert wall_clock.offset
        client.complete(task.id, held.token)
        assert client.get(task.id).attempts == 1
