"""Pages of an import come in seq order, which need not be the order of a line."""

import pytest

from dibs.core.records import SECOND
from tests.stores.driver import ids

pytestmark = [pytest.mark.stores("memory"), pytest.mark.parametrize("page", [1, 99])]


def test_a_task_that_is_freed_by_the_copy_joins_behind_one_that_is_running(q, another, page):
    q.start("cancelled", unique="u")
    q.cancel("cancelled")
    q.put("parked", unique="u", order="o")
    job = q.start("running", order="o")
    target = q.copy_to(another(), page)
    assert target.claim() == []
    target.complete(job)
    assert ids(target.claim()) == ["parked"]


def test_two_tasks_that_share_both_lines_do_not_wait_for_each_other(q, another, page):
    both = {"order": "o", "debounce": "d"}
    q.complete(q.start("replayed", **both))
    q.put("timer", delay=SECOND, **both)
    bundles = q.store.dump(0, 9)
    q.cancel("timer")
    q.replay("replayed")
    [replayed] = q.store.dump(0, 1)
    replayed.record.debounce_position, replayed.record.order_position = 9, None
    target, bundles = another(), [replayed, bundles[1]]
    for first in range(0, 2, page):
        target.store.load(bundles[first : first + page])
    target.tick(1)
    assert ids(target.run(2)) == ["timer", "replayed"]
