"""Shared values are written by version, together with tasks, and read by name or by due time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from dibs.core.key_values import KeyValue, KeyValuePage, KeyValueQuery
from dibs.core.records import DAY, SECOND
from dibs.errors import InvalidTask, KeyConflict
from dibs.stores.contract import PAGE_BYTES
from tests.stores.driver import ids, insert_params, key_value_write


def read(q, **query):
    return q.store.read_key_values(KeyValueQuery("kind", **query))


def write(q, *writes):
    return q.store.write_key_values(writes)


def names(page):
    return [entry.name for entry in page.entries]


def test_an_entry_reads_back_as_written_and_a_write_replaces_all_of_it(q, clock):
    assert (read(q), write(q)) == (KeyValuePage(clock.now, [], False), [])
    first = replace(key_value_write("a", b"\x00\xff", ttl=5 * SECOND, due_at=7), version=2**52)
    assert write(q, first) == [True]
    assert read(q) == KeyValuePage(clock.now, [KeyValue("a", b"\x00\xff", 2**52, clock.now, 7)], False)
    clock.advance(1)
    second, written_at = key_value_write("a", b""), clock.now
    write(q, second)
    q.tick(9_999 * DAY // SECOND)
    assert read(q).entries == [KeyValue("a", b"", second.version, written_at)]
    assert read(q, due=True) == KeyValuePage(clock.now, [], False)


def test_each_write_is_made_with_its_tasks_only_from_the_version_that_it_expects(q):
    old = {name: key_value_write(name, b"old") for name in ("right", "wrong", "present", "any")}
    write(q, *old.values())
    expects = {"right": old["right"].version, "wrong": 1, "present": 0, "any": None, "new": 0, "absent": 1}
    writes = [
        key_value_write(name, b"new", expect=expect, inserts=(insert_params(name),))
        for name, expect in expects.items()
    ]
    assert write(q, *writes) == [True, False, False, True, True, False]
    assert q.values() == {"any": b"new", "new": b"new", "present": b"old", "right": b"new", "wrong": b"old"}
    assert ids(q.claim()) == ["right", "any", "new"]


@pytest.mark.parametrize("expect", [None, 0])
def test_a_resend_is_true_and_changes_nothing(q, clock, expect):
    first = key_value_write("a", ttl=5 * SECOND, expect=expect, inserts=(insert_params("tick"),))
    write(q, first)
    entries = read(q).entries
    clock.advance(4)
    assert write(q, replace(first, inserts=(insert_params("again"),))) == [True]
    assert (read(q).entries, ids(q.claim())) == (entries, ["tick"])
    clock.advance(1)
    assert read(q).entries == []


def test_a_deletion_obeys_its_expected_version_and_leaves_nothing(q, clock):
    first = key_value_write("a", due_at=clock.now + 1)
    write(q, first)
    assert not q.set_value("a", None, expect=first.version - 1, inserts=(insert_params("refused"),))
    deletion = key_value_write("a", None, expect=first.version, inserts=(insert_params("last"),))
    assert write(q, deletion) + write(q, deletion) == [True, False]
    assert read(q) == read(q, due=True) == read(q, names=("a",)) == KeyValuePage(clock.now, [], False)
    assert q.set_value("a", None)
    assert q.set_value("a", expect=0)
    assert ids(q.claim()) == ["last"]


@pytest.mark.parametrize(
    ("bad", "error"), [({"after": ("nobody",)}, InvalidTask), ({"digest": "other"}, KeyConflict)]
)
def test_an_enqueue_that_raises_undoes_the_whole_call(q, bad, error):
    q.put("taken", digest="same")
    q.set_value("kept", b"old")
    writes = [
        key_value_write("kept", None),
        key_value_write("good", inserts=(insert_params("good"),)),
        key_value_write("bad", inserts=(insert_params("taken" if "digest" in bad else "bad", **bad),)),
    ]
    with pytest.raises(error):
        write(q, *writes)
    assert (q.values(), ids(q.everything())) == ({"kept": b"old"}, ["taken"])
    assert write(q, *writes[:2], replace(writes[2], expect=1)) == [True, True, False]


def test_the_tasks_of_one_call_meet_each_other_as_in_one_enqueue(q):
    inserts = [
        insert_params("a", unique="u"),
        insert_params("twin", unique="u"),
        insert_params("a", unique="u"),
    ]
    inserts.append(insert_params("child", after=("a",)))
    writes = [key_value_write(f"w{n}", inserts=(one,)) for n, one in enumerate(inserts)]
    assert (write(q, *writes), ids(q.everything())) == ([True] * 4, ["child", "a"])


@pytest.mark.parametrize("maintained", [False, True])
def test_an_entry_that_has_expired_is_absent(q, clock, maintained):
    old = key_value_write("a", ttl=SECOND, due_at=clock.now)
    write(q, old, key_value_write("b", ttl=SECOND + 1, due_at=clock.now))
    (q.tick if maintained else clock.advance)(1)
    for query in ({}, {"due": True}, {"names": ("a", "b")}):
        assert names(read(q, limit=1, **query)) == ["b"]
    assert not q.set_value("a", expect=old.version)
    assert q.set_value("a", b"new", expect=0)
    q.tick(9)
    assert (q.values(), q.values(due=True)) == ({"a": b"new"}, {})


def test_entries_come_in_pages_by_the_bytes_of_their_names(q):
    ordered = ["10", "9", "Z", "a", "a b", "a:b", "z", "é", "\uffff", "😀"]
    write(q, *map(key_value_write, reversed(ordered)), key_value_write("b", kind="kind2"))
    pages = [read(q, limit=4)]
    while pages[-1].more:
        pages.append(read(q, limit=4, after=pages[-1].entries[-1].name))
    assert list(map(names, pages)) == [ordered[:4], ordered[4:8], ordered[8:]]
    assert names(read(q, after="b")) == ordered[6:]


def test_named_entries_come_in_the_order_asked(q):
    write(q, *map(key_value_write, "abcd"), key_value_write("other", kind="kind2"))
    page, short = read(q, names=("d", "other", "a", "c")), read(q, names=("d", "gone", "a", "c"), limit=2)
    assert (names(page), page.more, names(short), short.more) == (["d", "a", "c"], False, ["d", "a"], True)
    assert read(q, names=()).entries == []


def test_due_entries_come_by_time_and_name_with_the_time_of_the_next(q, clock):
    now = clock.now
    times = {
        "é": now,
        "b": now,
        "Z": now,
        "z": 0,
        "y": now - 1,
        "soon": now + 1,
        "late": now + 9,
        "never": None,
    }
    write(q, *(key_value_write(name, due_at=at) for name, at in times.items()))
    write(
        q,
        key_value_write("due", kind="kind2", due_at=now),
        key_value_write("next", kind="kind2", due_at=now + 2),
    )
    page, short = read(q, due=True), read(q, due=True, limit=3)
    assert (names(page), page.more, page.next_due) == (["z", "y", "Z", "b", "é"], False, now + 1)
    assert (names(short), short.more, short.next_due) == (["z", "y", "Z"], True, now + 1)
    write(q, *(key_value_write(name, due_at=now + 5) for name in names(page)), key_value_write("soon", None))
    assert read(q, due=True) == KeyValuePage(now, [], False, now + 5)
    clock.now += 9
    assert (names(read(q, due=True)), read(q, due=True).next_due) == (["Z", "b", "y", "z", "é", "late"], None)


def test_a_page_stops_after_the_entry_that_fills_it(q):
    for name in "abc":
        q.set_value(name, bytes(PAGE_BYTES * 2 // 3), due_at=0)
    for query in ({}, {"due": True}, {"names": ("a", "b", "c")}):
        page = read(q, **query)
        assert (names(page), page.more) == (["a", "b"], True)


@pytest.mark.shared
def test_of_writers_that_race_in_any_order_one_moves_each_entry(q, another, namespace):
    def race(number):
        store, moved = another(namespace).store, []
        for tick in range(5):
            entries = sorted(
                store.read_key_values(KeyValueQuery("kind")).entries, key=repr, reverse=number % 2
            )
            writes = [
                key_value_write(
                    e.name,
                    e.value + b"+",
                    expect=e.version,
                    inserts=(insert_params(f"{e.name}{number}{tick}"),),
                )
                for e in entries
            ]
            moved += [
                one.inserts[0].id
                for one, made in zip(writes, store.write_key_values(writes), strict=True)
                if made
            ]
        return moved

    write(q, *(key_value_write(name, b"") for name in "abc"))
    with ThreadPoolExecutor(4) as pool:
        moved = [task_id for some in pool.map(race, range(4)) for task_id in some]
    assert sorted(moved) == sorted(ids(q.everything()))
    assert q.values() == {name: b"+" * sum(task_id[0] == name for task_id in moved) for name in "abc"}
    assert len(moved) >= 15


@pytest.mark.shared
def test_of_writers_that_race_to_create_an_entry_one_does(q, another, namespace):
    def create(number):
        racer = another(namespace)
        return [
            racer.set_value(name, expect=0, inserts=(insert_params(f"{name}{number}"),)) for name in "abcde"
        ]

    q.counts()
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(create, range(4)))
    assert list(map(sum, zip(*made, strict=True))) == [1] * 5
    assert sorted(task.id[0] for task in q.everything()) == list("abcde")
