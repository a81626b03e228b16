"""Finding tasks by label, by enqueue time and by the end of an id, and listing the groups."""

from collections import Counter

import pytest
from msgspec.structs import replace

from dibs.core.queries import Group
from dibs.core.records import (
    BLOCKING,
    DAY,
    GROUP_COUNT,
    SECOND,
    TAG,
    Action,
    Bundle,
    Change,
    Hook,
    Kind,
    Permit,
    Status,
    Verdict,
)
from dibs.stores.contract import SEQ_BLOCK
from tests.stores.driver import (
    LEASE,
    all_groups,
    all_ids_ending,
    all_seq_ranges,
    ids,
    insert_params,
    only,
    rate,
    slots,
    token,
)


def test_a_task_is_found_by_each_of_many_labels_until_it_is_deleted(q):
    tags = tuple(f"{TAG}{n}" for n in range(33))
    q.store.enqueue([insert_params("a", labels=tags), insert_params("b", labels=tags[1:2], delay=SECOND)])
    q.complete(q.take("a"))
    assert [q.labelled(tag) for tag in tags] == [["a"], ["b", "a"], *[["a"]] * 31]
    assert (q.labelled(tags[1], limit=1), q.labelled(tags[1], before=q.get("b").seq)) == (["b"], ["a"])
    assert (q.get("a").labels, q.labelled(TAG)) == (tags, [])
    q.delete("a")
    assert [task_id for tag in tags for task_id in q.labelled(tag)] == ["b"]


class TestTheBlockingLabel:
    def test_is_on_just_the_dead_letters_that_block_a_line(self, q):
        q.bury(q.start("failed", order="1", labels=("own",)))
        q.start("lost", order="2", max_attempts=1)
        q.tick(LEASE)
        q.bury(q.start("skips", order="3", order_skips_dead=True))
        q.bury(q.start("unordered", debounce="d"))
        q.complete(q.start("completed", order="4"))
        q.retry(q.start("retrying", order="5"), 9)
        q.start("cancelled", order="6")
        q.cancel("cancelled")
        q.put("behind", order="1")
        q.put("upstream", order="7", after=("failed",))
        assert q.labelled(BLOCKING) == ["lost", "failed"]
        assert (q.get("failed").labels, q.get("lost").labels) == (("own",), ())
        assert q.labelled(BLOCKING, before=q.get("lost").seq) == ["failed"]

    @pytest.mark.parametrize("fresh", [False, True])
    def test_goes_with_a_replay_and_comes_back_with_the_next_death(self, q, fresh):
        q.bury(q.start("a", order="o"))
        q.replay("a", fresh)
        assert q.labelled(BLOCKING) == []
        q.bury(q.take("a"))
        assert q.labelled(BLOCKING) == ["a"]

    def test_stays_when_a_replay_or_a_deletion_is_refused(self, q):
        q.bury(q.start("a", order="o", unique="u"))
        q.put("holder", unique="u")
        q.put("child", after=("a",))
        assert (q.replay("a"), q.delete("a")) == (Verdict.UNIQUE_TAKEN, Verdict.NEEDED)
        q.tick(99 * DAY // SECOND)
        assert q.labelled(BLOCKING) == ["a"]

    def test_goes_with_a_deletion(self, q):
        for task_id in "ab":
            q.bury(q.start(task_id, order=task_id))
        q.delete("b")
        assert q.labelled(BLOCKING, limit=1) == ["a"]

    @pytest.mark.parametrize("replayed_first", [False, True])
    def test_goes_with_a_revival(self, q, replayed_first):
        job = q.start("a", order="o")
        q.bury(q.start("child"))
        q.store.watch("a", job.token, ["child"])
        if not replayed_first:
            q.bury(job, stopped_by="child")
            assert q.labelled(BLOCKING) == ["a"]
        q.replay("child")
        q.bury(job, stopped_by="child")
        assert (q.status("a"), q.labelled(BLOCKING)) == (Status.WAITING, [])

    def test_is_made_again_by_a_load(self, q, another):
        q.bury(q.start("a", order="o"))
        q.bury(q.start("skips", order="p", order_skips_dead=True))
        target = q.copy_to(another())
        assert (target.labelled(BLOCKING), target.get("a").labels) == (["a"], ())
        target.replay("a")
        assert target.labelled(BLOCKING) == []


def check_period(q, tasks, since, until, before=None):
    """The ranges must hold every task of the period. Returns the tasks that they hold."""
    ranges = all_seq_ranges(q.store, since, until, before)
    held = [task for task in tasks if any(lowest <= task.seq <= highest for lowest, highest in ranges)]
    wanted = [
        task
        for task in tasks
        if (since is None or since <= task.created_at)
        and (until is None or task.created_at < until)
        and (before is None or task.seq < before)
    ]
    assert {*ids(wanted)} - {*ids(held)} == set(), (since, until, before)
    return held


def check_every_time(q):
    tasks = q.everything()
    assert check_period(q, tasks, None, None) == tasks
    for at in {task.created_at for task in tasks}:
        for period in ((at, at + 1), (at, None), (None, at + 1)):
            check_period(q, tasks, *period)


def test_an_empty_store_has_no_ranges(q):
    assert all_seq_ranges(q.store) == []


def test_the_ranges_hold_a_periods_tasks_and_little_else(q, clock):
    times = []
    for hour in range(4):
        times.append(clock.now)
        q.put_many(SEQ_BLOCK + 10, f"h{hour}-")
        q.tick(3_600)
    check_every_time(q)
    tasks = q.everything()
    for since in times:
        assert len(check_period(q, tasks, since, since + 3_600 * SECOND)) <= 3 * SEQ_BLOCK
    assert all_seq_ranges(q.store, None, times[0]) == all_seq_ranges(q.store, times[-1] + 1, None) == []
    assert len(all_seq_ranges(q.store)) == 1
    for task in tasks[:: SEQ_BLOCK // 2]:
        assert check_period(q, tasks, None, None, task.seq) == tasks[tasks.index(task) + 1 :]
        check_period(q, tasks, times[1], times[3], task.seq)


def test_the_ranges_hold_tasks_that_were_stored_in_any_way_while_the_clock_stepped(q, clock):
    job = q.start("spawner", name="spawner", keep=0)
    doomed = q.start("doomed", name="doomed", on_failure=Hook("alert"))
    ways = [
        lambda: q.put("single"),
        lambda: q.put_many(2, "pair"),
        lambda: q.put("general", delay=DAY, labels=("x",), limits=slots(1)),
        lambda: q.put("dependent", after=("spawner",)),
        lambda: q.save_step("spawner", job.token, "step", b"1", [insert_params("spawned")]),
        lambda: q.set_value("tick", inserts=(insert_params("scheduled"),)),
        lambda: q.bury(doomed),
        lambda: q.store.load(
            [Bundle(replace(q.get("single"), id="loaded", created_at=clock.now - 99 * DAY))]
        ),
    ]
    began = clock.now
    for n, store_one in enumerate(ways, 1):
        clock.now = began + (-1) ** n * n * SECOND
        store_one()
        clock.now = began
        tasks = q.everything()
        check_period(q, tasks[:1], tasks[0].created_at, tasks[0].created_at + 1)
        # The next one goes in another block, so that this one's time cannot cover for it.
        q.put_many(SEQ_BLOCK, f"filler{n}-")
    check_every_time(q)
    q.tick(len(ways))
    check_every_time(q)


def test_the_ranges_hold_single_enqueues_across_the_end_of_a_block(q, clock):
    q.put_many(SEQ_BLOCK - 5)
    for n in range(10):
        clock.advance(-1)
        q.put(f"single{n}")
    check_every_time(q)
    clock.advance(10)
    q.take("single9")
    check_every_time(q)


@pytest.mark.stores("sqlite", "postgres")
def test_the_ranges_hold_tasks_that_were_enqueued_in_the_callers_transaction(q, clock, connection):
    q.store.enqueue([insert_params(f"undone{n}") for n in range(SEQ_BLOCK)], connection)
    connection.rollback()
    clock.advance(-9)
    q.store.enqueue([insert_params(f"t{n}") for n in range(SEQ_BLOCK)], connection)
    connection.commit()
    clock.advance(99)
    q.put_many(SEQ_BLOCK, "later")
    check_every_time(q)


def test_a_block_is_kept_for_its_last_task_and_removed_after_it(q, clock):
    began = clock.now
    old = q.put_many(3 * SEQ_BLOCK, "old", keep=0)
    last = old.pop(SEQ_BLOCK + 9)
    clock.advance(9)
    q.put_many(2, "new")
    for first in range(0, len(old), 300):
        q.store.change(Change(token(), Action.CANCEL, old[first : first + 300]))
    q.tick(3_600)
    check_every_time(q)
    seq = q.get(last).seq

    def is_covered():
        return any(lowest <= seq <= highest for lowest, highest in all_seq_ranges(q.store, None, began + 1))

    assert is_covered()
    q.cancel(last)
    q.delete(last)
    q.tick(3_600)
    assert not is_covered()


def test_ids_are_found_by_their_ends_in_every_state(q):
    q.complete(q.start("0a1b2c"))
    q.start("1a1b2c")
    q.put("2a1b2c", delay=SECOND)
    q.put("a1b2c3")
    q.put("3a1b2c")
    q.cancel("3a1b2c")
    q.delete("3a1b2c")
    q.put("b2c")
    q.put("4a1b2c")
    assert all_ids_ending(q.store, "a1b2c") == {"0a1b2c", "1a1b2c", "2a1b2c", "4a1b2c"}
    assert [all_ids_ending(q.store, end) for end in ("4a1b2c", "3", "ff")] == [{"4a1b2c"}, {"a1b2c3"}, set()]


@pytest.mark.long
def test_a_scan_of_many_ids_comes_in_pages_and_misses_none(q):
    stored = [token() for _ in range(60_000)]
    for first in range(0, len(stored), 2_000):
        q.store.enqueue([insert_params(task_id) for task_id in stored[first : first + 2_000]])
    assert q.store.ids_ending("ab")[1] is not None
    assert all_ids_ending(q.store, "ab") == {task_id for task_id in stored if task_id.endswith("ab")}


def test_groups_are_the_ready_tasks_by_lane_fair_key_and_limits(q, clock):
    began = clock.now
    assert q.store.groups() == (began, [], None)
    q.start("holder", limits=slots(1))
    q.end(q.start("wants"), Kind.SUSPENDED, Status.QUEUED, wanted=Permit("step", slots(1)))
    q.put("limited", limits=slots(1))
    q.start("spender", limits=rate(1, key="rate"))
    q.put("in a backlog", limits=rate(1, key="rate"), cost=8.0)
    assert q.claim_all() == []
    q.put("timer", name="timer", delay=DAY)
    q.put("blocked", name="blocked", after=("holder",))
    q.put_many(3, "acme", fair="acme")
    q.put_many(2, "ordered", name="ordered", order="o")
    q.put_many(2, "plain")
    q.store.pause("paused", "", True)
    clock.now += 1
    q.put("head", priority=1)
    q.put("paused", queue="paused")
    assert sorted(all_groups(q.store), key=repr) == sorted(
        [
            Group("default", "job", None, 2, began, "k"),
            Group("default", "job", "acme", 3, began, None),
            Group("default", "ordered", None, 1, began, None),
            Group("default", "job", None, 3, began + 1, None),
            Group("paused", "job", None, 1, began + 1, None),
        ],
        key=repr,
    )
    q.claim_all(**only("job"))
    assert {(group.name, group.waits_at) for group in all_groups(q.store) if group.queue == "default"} == {
        ("job", "k"),
        ("ordered", None),
    }


def test_many_groups_come_once_each_and_a_large_one_is_counted_up_to_a_bound(q):
    q.store.enqueue([insert_params(f"fair{n}", fair=f"key{n}") for n in range(600)])
    q.put_many(GROUP_COUNT + 1)
    q.put("single")
    q.put("alone", name="alone")
    found = all_groups(q.store)
    expected = [("job", f"key{n}", 1) for n in range(600)] + [("job", None, GROUP_COUNT), ("alone", None, 1)]
    assert Counter((group.name, group.fair, group.ready) for group in found) == Counter(expected)
