"""What is particular to Redis in searches, edits and key-value entries."""

import struct

import pytest

from dibs.core.key_values import KeyValueQuery, KeyValueWrite
from dibs.core.queries import Query
from dibs.core.records import DAY, SECOND, Edit, Verdict
from dibs.stores.contract import SEQ_BLOCK
from tests.stores.driver import ids, insert_params, only, token


def test_the_zone_map_is_read_in_pages(clocked, admin):
    q, blocks = clocked, 2_500
    # Only these keys are read, and so many tasks would take too long to enqueue.
    q.put("a")
    state = admin.hget("{dibs}:meta", "state")
    admin.hset("{dibs}:meta", "state", struct.pack("<d", blocks * SEQ_BLOCK) + state[8:])
    firsts = range(0, blocks * SEQ_BLOCK, SEQ_BLOCK)
    admin.zadd("{dibs}:seq_blocks", {struct.pack("<dddI", seq, seq, seq, 1): seq for seq in firsts})
    first = q.store.seq_ranges(SEQ_BLOCK, 501 * SEQ_BLOCK)
    rest = q.store.seq_ranges(SEQ_BLOCK, 501 * SEQ_BLOCK, first.before)
    assert first.ranges == [(500 * SEQ_BLOCK, 501 * SEQ_BLOCK - 1)]
    assert (rest.ranges, rest.before) == ([(SEQ_BLOCK, 500 * SEQ_BLOCK - 1)], None)


def test_a_block_goes_with_its_last_task(clocked, admin):
    q = clocked
    q.put("kept", name="kept")
    # The first tasks are deleted while their block is still the newest.
    for stem, count in (("early", 10), ("late", 2 * SEQ_BLOCK)):
        q.put_many(count, stem, keep=SECOND)
        q.run(count, count, **only("job"))
        q.tick(1)
    assert q.store.seq_ranges(None, None).ranges == [(1, SEQ_BLOCK - 1)]
    assert q.cancel("kept") is q.delete("kept") is Verdict.OK
    assert (q.store.seq_ranges(None, None).ranges, admin.exists("{dibs}:seq_blocks")) == ([], 0)


def test_the_fast_insert_indexes_each_label(q):
    q.store.enqueue([insert_params(f"t{n}", labels=("all", f"third{n % 3}")[: n % 4]) for n in range(8)])
    assert ids(q.store.find(Query(label="all"))) == ["t7", "t6", "t5", "t3", "t2", "t1"]
    assert ids(q.store.find(Query(label="third0"))) == ["t6", "t3"]
    assert [q.get(task_id).labels for task_id in ("t4", "t7")] == [(), ("all", "third1")]


def test_a_claim_that_merges_its_lanes_sees_a_lane_that_an_edit_made(q):
    q.put("moved", delay=DAY)
    q.store.enqueue([insert_params(f"o{n}", "other", f"q{n}", priority=1) for n in range(60)])
    assert q.claim(**only("job")) == []
    assert q.store.edit(Edit(token(), "moved", b"", delay=0, queue="new")) is Verdict.OK
    assert ids(q.claim(**only("job"))) == ["moved"]


@pytest.mark.parametrize("due", [False, True])
def test_a_read_passes_more_expired_entries_than_one_script_looks_at(clocked, due):
    q = clocked
    expired = [KeyValueWrite("kind", f"a{n}", b"v", 1, SECOND, due_at=n) for n in range(1_200)]
    q.store.write_key_values([*expired, KeyValueWrite("kind", "b", b"v", 1, due_at=2_000)])
    q.clock.advance(1)
    page = q.store.read_key_values(KeyValueQuery("kind", due=due, limit=1))
    assert ([entry.name for entry in page.entries], page.more) == (["b"], False)


def test_an_ending_is_not_a_pattern(q):
    q.put_many(3)
    assert [q.store.ids_ending(ending)[0] for ending in ("1", "*", "?", "[12]")] == [["t1"], [], [], []]


def test_a_scan_of_the_ids_stops_at_a_page_of_large_tasks(q):
    made = q.put_many(1_200, digest="d" * 5_000)
    first, start = q.store.ids_ending("")
    found = set(first)
    while start:
        some, start = q.store.ids_ending("", start)
        found.update(some)
    assert len(first) < 1_000 and found == set(made)
