"""What must hold of a store that `program.fill` wrote, once it has been upgraded."""

from collections import Counter

import pytest

import dibs
from tests.support.waiting import wait_until
from tests.upgrades import program


def differences(before, after, path="report"):
    """Where the two reports differ. A field that only the later one has is no difference."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key, value in before.items():
            yield from differences(value, after.get(key, "<missing>"), f"{path}[{key!r}]")
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif before != after:
        yield f"{path}: {before!r:.300} became {after!r:.300}"


def assert_whole(app, filled, before):
    found = list(differences(before, program.report(app.client, filled["ids"])))
    assert not found, "\n".join(found[:20])
    assert_found_by_time(app.client)


def assert_found_by_time(client):
    tasks = client.list(limit=10_000).items
    for start in (tasks[-1].created_at, tasks[len(tasks) // 2].created_at, tasks[0].created_at):
        assert client.count(since=start) == sum(task.created_at >= start for task in tasks)
        assert client.count(until=start) == sum(task.created_at < start for task in tasks)


def assert_drains(app, filled, folder):
    """Lift each obstacle in turn, and see that exactly the tasks behind it run, once each."""
    client, ids, claims = app.client, filled["ids"], filled["claims"]
    expected = Counter(program.effects(folder))
    (charge,) = expected

    def assert_runs(*labels):
        expected.update(labels)
        wait_until(lambda: len(program.effects(folder)) >= expected.total())
        wait_until(lambda: not worker.running)
        assert Counter(program.effects(folder)) == expected

    assert client.enqueue("work", {"label": "keyed"}, key="invoice 2").id == ids["keyed"]
    assert client.enqueue("work", {"label": "twin"}, unique="sync").id == ids["unique"]
    with pytest.raises(dibs.KeyConflict):
        client.enqueue("work", {"label": "other"}, key="invoice 2")
    urgent = client.claim(queues=["default"])
    assert urgent.task.id == ids["urgent"]
    assert urgent.fence > max(claim["fence"] for claim in claims.values())
    client.release(urgent.task, urgent.token)

    with dibs.Worker(app, concurrency=50, lease=120) as worker:
        fillers = [f"filler {n}" for n in range(program.FILLERS)]
        assert_runs("urgent", "keyed", "unique", "last", "abandoned", "part 0", "part 1", *fillers)
        assert client.result(ids["fan_out"], 30) == ["part 0", "part 1"]

        client.complete(ids["running"], claims["running"]["token"], "by the old token")
        assert_runs("open edge", "runs anyway")
        with pytest.raises(dibs.LeaseLost, match="cancelled"):
            client.complete(ids["cancelled while running"], claims["cancelled while running"]["token"])
        assert_runs("behind the cancelled slot", "behind the cancelled unique")
        client.replay(ids["dead letter"])
        assert_runs("dead letter", "failed edge", "failed edge, twice removed")
        client.resume(queue="paused")
        assert_runs("paused")
        client.signal(ids["order"], "approval", "approved")
        assert client.result(ids["order"], 30) == [charge, "sent early", "approved"]
        assert_runs()

    unfinished = {task.id for s in dibs.Status if not s.final for task in client.list(s)}
    not_due = ("nap", "throttled", "held", "retrying", "over the rate", "delayed")
    assert unfinished == {ids[label] for label in not_due}
    assert client.count() == len(client.list(limit=10_000))
    assert {limit.running for limit in client.limits()} == {0}
