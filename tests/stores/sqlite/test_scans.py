"""Paged searches lose nothing between pages or in the insert buffer, and cost the same among many."""

import pytest

from dibs.core.key_values import KeyValueQuery
from dibs.core.records import SECOND
from dibs.stores.contract import PAGE_BYTES, SEQ_BLOCK
from dibs.stores.sqlite import scans, zone_map
from tests.stores.driver import all_groups, all_seq_ranges, insert_params, key_value_write
from tests.stores.sqlite.test_costs import counting

pytestmark = pytest.mark.stores("memory")


def test_the_zone_map_is_read_in_pages(q, clock, monkeypatch):
    monkeypatch.setattr(zone_map, "_PAGE_BLOCKS", 2)
    began = clock.now
    q.put_many(SEQ_BLOCK - 1, "early")
    clock.advance(1)
    q.put_many(4 * SEQ_BLOCK + 1)
    assert q.store.seq_ranges(began, began + 1).ranges == []
    assert all_seq_ranges(q.store, began, began + 1) == [(0, SEQ_BLOCK - 1)]
    assert [lowest // SEQ_BLOCK for lowest, _ in all_seq_ranges(q.store, began + 1)] == [3, 1]


def test_an_enqueue_writes_to_the_zone_map_only_once_in_a_block(q):
    seen = []
    q.counts()
    q.store._db._writer.set_trace_callback(seen.append)
    for n in range(2 * SEQ_BLOCK):
        q.put(f"t{n}", delay=SECOND)
    q.store._db._writer.set_trace_callback(None)
    assert sum("__zone_map" in sql for sql in seen) == 2


def test_a_scan_of_ids_misses_no_task_that_is_flushed_meanwhile(q, monkeypatch):
    monkeypatch.setattr(scans, "_PAGE_IDS", 2)
    q.store.enqueue([insert_params(task_id) for task_id in ("b1", "c2", "d1", "e1")])
    q.put("a1")
    found, start = q.store.ids_ending("1")
    q.tick()
    assert (found, q.store.ids_ending("1", start)) == (["a1", "b1"], (["d1", "e1"], "e1"))


@pytest.mark.parametrize("size", [0, PAGE_BYTES])
def test_each_buffered_task_is_counted_on_one_page_of_groups(q, monkeypatch, size):
    monkeypatch.setattr(scans, "_PAGE_GROUPS", 2)
    q.store.enqueue([insert_params(name, name, payload=bytes(size)) for name in "bdf"])
    for name in "abcdefg":
        q.put(f"buffered {name}", name=name)
    assert sorted(group.name for group in q.store.groups()[1]) == list("ab" if size else "abcd")
    found = sorted((group.name, group.ready) for group in all_groups(q.store))
    assert found == [(name, 1 + (name in "bdf")) for name in "abcdefg"]


def test_a_read_of_key_values_costs_the_same_among_many(q, clock):
    def steps(count):
        for stem, due_at in (("later", clock.now + 1), ("never", None), ("was due", 1)):
            q.store.write_key_values([key_value_write(f"{stem}{n}", due_at=due_at) for n in range(count)])
        with counting(q) as counts:
            for query in ({"due": True}, {"after": "m"}, {"names": ("never1", "nobody")}):
                assert q.store.read_key_values(KeyValueQuery("kind", limit=10, **query)).entries
        return counts["steps"]

    few = steps(20)
    assert 0 < steps(500) < 1.25 * few
