"""When more timers are due than one call handles, a burst of them holds up no other work."""

from collections import Counter

import pytest

from dibs.core.records import BATCH_SIZE, SECOND, Place
from tests.stores.driver import ids, insert_params, slots

BURST = 2 * BATCH_SIZE + 100
OTHERS = {
    "priority": {"priority": 9},
    "name": {"name": "other"},
    "queue": {"queue": "other"},
    "fair key": {"fair": "small"},
    "limit": {"limits": slots(1)},
}


def test_timers_of_other_groups_are_not_held_up_by_a_burst(q, clock):
    made = q.put_many(BURST, delay=SECOND)
    for task_id, options in OTHERS.items():
        q.put(task_id, delay=2 * SECOND, **options)
    q.put("not due", delay=3 * SECOND, priority=9)
    clock.advance(2)
    assert q.exchange(maintenance=True).overdue

    ready = {task.id for task in q.everything() if task.place is Place.READY}
    assert ready >= {*OTHERS, *made[: BATCH_SIZE // 2]}
    assert len(ready) <= BATCH_SIZE
    q.tick()
    assert Counter(task.place for task in q.everything())[Place.TIMER] == 1


def test_an_urgent_retry_is_not_held_up_by_a_burst(q, clock):
    q.retry(q.start("urgent", priority=9), 2)
    q.put_many(BURST, delay=SECOND)
    clock.advance(2)
    q.take("urgent")


@pytest.mark.parametrize("keys", [1, 100])
def test_a_burst_over_many_groups_is_done_in_few_calls(q, keys):
    q.store.enqueue([insert_params(f"t{n}", fair=f"f{n % keys}", delay=SECOND) for n in range(BURST)])
    assert q.tick(1) <= 2 + 2 * BURST // BATCH_SIZE
    assert {task.place for task in q.everything()} == {Place.READY}


def test_ordered_timers_join_their_line_in_order_during_a_burst(q):
    q.put_many(BATCH_SIZE + 100, delay=SECOND)
    inserts = [
        insert_params(f"o{n}", f"n{n}", order="o", priority=n, delay=2 * SECOND + n // 2) for n in range(6)
    ]
    q.store.enqueue(inserts)
    q.tick(3)
    assert ids(sorted(q.store.get(ids(inserts)), key=lambda task: task.order_position)) == ids(inserts)
