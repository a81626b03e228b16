"""Paged calls lose and repeat nothing, and the queue counts see behind limits."""

import pytest
from msgspec.structs import replace

from dibs.core.records import MAX_ENTRIES, SECOND, Action, Bundle, Change, Entry, Kind, Rule, Step, Verdict
from tests.stores.driver import insert_params, token

pytestmark = pytest.mark.shared


def load_copies(q, count, **parts):
    """Cancelled tasks with this history or these steps. Returns their ids."""
    q.put("model", keep=SECOND)
    q.cancel("model")
    model = q.get("model")
    q.delete("model")
    names = [f"t{n}" for n in range(count)]
    q.store.load([Bundle(replace(model, id=name), **parts) for name in names])
    return names


def lines(count, size):
    return [Entry(n, Kind.LINE, b"%*d" % (size, n)) for n in range(count)]


def test_many_small_steps_come_in_pages(q):
    steps = [Step(f"s{n}", b"1", n) for n in range(2_100)]
    (task_id,) = load_copies(q, 1, steps=steps)
    found, start = [], ""
    while start is not None:
        _, page, start = q.store.steps(task_id, start)
        assert len(page) < 1_100
        found += page
    assert found == [replace(step, position=step.at) for step in steps]


def test_a_full_history_that_moves_between_pages_loses_no_entry(q):
    (task_id,) = load_copies(q, 1, entries=lines(MAX_ENTRIES, 3_000))
    first, start = q.store.history(task_id)
    for n in range(MAX_ENTRIES, MAX_ENTRIES + 3):
        q.log(task_id, None, b"%d" % n)
    second, start = q.store.history(task_id, start)
    assert [int(entry.data) for entry in first + second] == list(range(MAX_ENTRIES + 3))
    assert start is None


def test_a_deletion_stops_early_among_long_histories_and_a_resend_agrees(q):
    names = load_copies(q, 6, entries=lines(100, 20_000))
    change = Change(token(), Action.DELETE, names)
    verdicts = q.store.change(change)
    assert 0 < len(verdicts) < len(names)
    assert q.store.change(change) == verdicts == [Verdict.OK] * len(verdicts)
    assert q.counts() == {"cancelled": len(names) - len(verdicts)}


@pytest.mark.stores("sqlite", "redis")
def test_retention_stops_early_among_long_histories(q, clock):
    load_copies(q, 4, entries=lines(100, 20_000))
    clock.advance(2)
    q.exchange(maintenance=True)
    assert 0 < q.counts()["cancelled"] < 4
    q.tick()
    assert q.counts() == {}


def test_statuses_answer_in_the_order_asked(q):
    q.complete(q.start("done"))
    q.start("running")
    q.put("new")
    assert q.store.statuses(["new", "nobody", "done", "running", "new"]) == [
        *("queued", None, "completed", "running", "queued")
    ]


def oldest(q):
    return {lane.name: lane.oldest for lane in q.store.queue_counts().lanes}


def test_the_oldest_task_may_be_behind_a_limit_and_behind_higher_priorities(q, clock):
    one = (Rule("k", 1),)
    q.start("holder", limits=one)
    q.put_many(60, "delayed", delay=999 * SECOND)
    began = clock.now
    q.put("old", limits=one)
    clock.advance(5)
    q.put("urgent", limits=one, priority=5)
    q.put("ready")
    q.put("elsewhere", name="other", limits=one)
    assert oldest(q) == {"job": began, "other": clock.now}


def test_the_oldest_task_is_found_among_very_many_limits(q, clock):
    last = (Rule("z", 1),)
    q.start("holder", limits=last)
    began = clock.now
    q.put("old", limits=last)
    clock.advance(5)
    q.store.enqueue([insert_params(f"t{n}", limits=(Rule(f"tenant{n}", 1),)) for n in range(520)])
    assert oldest(q) == {"job": began}
