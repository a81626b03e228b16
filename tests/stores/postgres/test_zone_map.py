"""The zone map is exact and small, whatever transactions are open, and no enqueue waits for it."""

import pytest

from dibs.core.records import SECOND
from dibs.stores.contract import SEQ_BLOCK
from tests.stores.driver import insert_params

pytestmark = pytest.mark.stores("postgres")

FIRST_BLOCK = [(0, SEQ_BLOCK - 1)]


@pytest.fixture
def rows(admin, named):
    return lambda: admin.execute(named("SELECT block, tasks FROM @seq_blocks ORDER BY 1, 2")).fetchall()


@pytest.fixture
def leave_block(admin, named):
    """Uses up seqs, as enqueues that are rolled back do."""
    return lambda: admin.execute(named(f"SELECT setval('@seq', nextval('@seq') + {SEQ_BLOCK})"))


def ranges_at(q, time):
    return q.store.seq_ranges(time, time + 1).ranges


def remove(q, task_id):
    q.cancel(task_id)
    q.delete(task_id)
    assert q.get(task_id) is None


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_late_commit_is_found_in_a_block_that_was_emptied(q, connection, rows, leave_block, clock, level):
    q.put("first")
    connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}; SELECT 1")
    q.put("second")
    clock.advance(-9)
    q.store.enqueue([insert_params("late")], connection)
    enqueued = clock.now
    clock.advance(10)
    q.put("third")
    leave_block()
    for task_id in ("first", "second", "third"):
        remove(q, task_id)
    q.tick()
    assert q.store.seq_ranges(None, None).ranges == []
    connection.commit()
    assert ranges_at(q, enqueued) == FIRST_BLOCK
    q.tick()
    assert (ranges_at(q, enqueued), rows()) == (FIRST_BLOCK, [(0, 1)])
    remove(q, "late")
    q.tick()
    assert rows() == []


def test_rows_that_add_up_to_zero_are_kept_while_another_is_held(q, connection, rows, leave_block, clock):
    q.put("deleted")
    q.store.enqueue([insert_params("rolled back")], connection)
    clock.advance(1)
    q.put("kept")
    remove(q, "deleted")
    leave_block()
    q.tick()
    connection.rollback()
    q.tick()
    assert (ranges_at(q, clock.now), rows()) == (FIRST_BLOCK, [(0, 1)])


def test_enqueues_share_a_row_and_pages_split_no_block(q, rows, admin, named, clock):
    for task_id in "abc":
        q.put(task_id)
    assert rows() == [(0, 3)]
    # Each block gets three rows, and only the even ones have a task of this time.
    more = """
        INSERT INTO @seq_blocks SELECT n, at, at, 1
        FROM generate_series(1, 1500) n, unnest(ARRAY[0, %s * (1 - n %% 2), 0]) at
    """
    admin.execute(named(more), [clock.now])
    pages = [q.store.seq_ranges(clock.now, clock.now + SECOND)]
    while pages[-1].before is not None:
        pages.append(q.store.seq_ranges(clock.now, clock.now + SECOND, pages[-1].before))
    assert len(pages) == 3
    assert [found for page in pages for found in page.ranges] == [
        (block * SEQ_BLOCK, (block + 1) * SEQ_BLOCK - 1) for block in range(1500, -1, -2)
    ]
