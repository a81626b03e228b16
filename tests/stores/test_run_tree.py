"""Links lead from a task to all that it spawned, and labels find the tasks of a run."""

from concurrent.futures import ThreadPoolExecutor

from dibs.core.queries import Query
from dibs.core.records import (
    BATCH_SIZE,
    LINKED_DEPTH,
    SECOND,
    SPAWNER_CANCELLED,
    Action,
    Change,
    Kind,
    Status,
    Verdict,
)
from tests.stores.driver import ids, insert_params, slots, token


def spawn(q, **spawners):
    q.store.enqueue([insert_params(child, spawned_by=parent) for child, parent in spawners.items()])


def remove(q, *task_ids):
    for action in (Action.CANCEL, Action.DELETE):
        q.store.change(Change(token(), action, list(task_ids)))


def descendants(q, root):
    found, level = [], [root]
    while level := [child for _, child in q.store.spawned(level) if child not in found]:
        found += level
    return found


def labelled(q, label, **query):
    return ids(q.store.find(Query(label=label, **query)))


def test_links_come_by_parent_and_then_by_child_in_pages(q):
    spawn(q, a=None, b=None, b2="b", B3="b", b1="b")
    many = sorted(q.put_many(BATCH_SIZE + 1, spawned_by="a"))
    assert q.store.spawned(["b", "nobody", "a"], "B3")[:3] == [("b", "b1"), ("b", "b2"), ("a", many[0])]
    assert q.store.spawned(["a", "b"]) == [("a", child) for child in many[:-1]]
    assert q.store.spawned(["a", "b"], many[-2]) == [("a", many[-1]), ("b", "B3"), ("b", "b1"), ("b", "b2")]


def test_a_label_finds_its_tasks_newest_first_until_they_are_deleted(q):
    q.put_many(3, labels=("run", "tag"), keep=SECOND)
    q.put("other", labels=("run:",))
    assert (labelled(q, "run"), q.get("t0").labels) == (["t2", "t1", "t0"], ("run", "tag"))
    assert labelled(q, "tag", before=q.get("t2").seq, limit=1) == ["t1"]
    q.complete(q.take("t0"))
    remove(q, "t2")
    assert labelled(q, "run") == ["t1", "t0"]
    q.tick(1)
    q.put("t2", origin=1)
    assert (labelled(q, "run", limit=1), labelled(q, "tag")) == (["t1"], ["t1"])


def test_an_enqueue_that_an_existing_task_answers_adopts_nothing(q):
    kinds = [{"digest": "d"}, {"unique": "u"}, {"debounce": "d"}]
    q.store.enqueue([insert_params(f"t{n}", **options) for n, options in enumerate(kinds)])
    q.put("parent")
    adopted = {"spawned_by": "parent", "labels": ("run",), "origin": 1}
    q.store.enqueue(
        [insert_params(name, **adopted, **kind) for name, kind in zip(["t0", "u", "d"], kinds, strict=True)]
    )
    assert (descendants(q, "parent"), labelled(q, "run")) == ([], [])
    assert {task.spawned_by for task in q.everything()} == {None}


def test_a_link_outlives_its_task_for_as_long_as_others_point_to_it(q):
    spawn(q, root=None, a="root", b="a", c="b")
    q.put("d", spawned_by="b", keep=0, priority=1)
    remove(q, "root", "a", "b", "c")
    assert descendants(q, "root") == ["a", "b", "d"]
    q.complete(q.take("d"))
    q.tick(1)
    assert q.store.spawned(["root", "a", "b"]) == []


def test_an_endless_chain_keeps_a_bounded_number_of_links(q):
    names = [f"t{n}" for n in range(LINKED_DEPTH + 30)]
    spawn(q, **dict(zip(names, [None, *names], strict=False)))
    remove(q, *names[1:-1])
    assert descendants(q, "t0") == [*names[1 : LINKED_DEPTH + 1], names[-1]]
    assert q.get(names[-1]).spawned_by == names[-2]
    remove(q, names[-1])
    q.tick()
    assert q.store.spawned(names) == []


def test_a_task_with_a_deleted_ones_id_takes_over_its_link_and_a_cycle_stops_nothing(q):
    spawn(q, root=None, between="root", a="between", b="a")
    remove(q, "between", "a")
    q.put("a", spawned_by="b", origin=1)
    assert (descendants(q, "root"), descendants(q, "a")) == ([], ["b", "a"])
    remove(q, "b")
    assert ids(bundle.record for bundle in q.store.dump(0, 9)) == ["root", "a"]
    remove(q, "a")
    assert q.counts() == {"queued": 1}


def test_a_task_whose_spawner_was_cancelled_with_its_descendants_is_stored_as_cancelled(q):
    q.complete(q.start("done"))
    q.start("running")
    spawn(q, alone=None, skipped=None)
    assert [q.cancel(task_id, descendants=True) for task_id in ("done", "running")] == ["wrong_state", "ok"]
    assert q.cancel("skipped", descendants=True, status=Status.RUNNING) is Verdict.SKIPPED
    q.cancel("alone")
    assert [task.id for task in q.everything() if task.cancels_spawned] == ["running", "done"]

    options = {"order": "o", "debounce": "d", "limits": slots(1), "labels": ("run",)}
    record = q.put("late", spawned_by="done", **options)
    assert (record, record.status) == (q.get("late"), Status.CANCELLED)
    assert (record.error, q.kinds("late")) == (SPAWNER_CANCELLED + b"done", [Kind.CANCELLED])
    assert (descendants(q, "done"), labelled(q, "run"), q.limit_states()) == (["late"], ["late"], {})
    spawn(q, plain="running", spared="alone")
    q.put("next", **options)
    assert (q.status("plain"), ids(q.claim())) == (Status.CANCELLED, ["skipped", "spared", "next"])


def test_a_replay_or_a_revival_takes_the_mark_away(q):
    q.bury(q.start("parent"))
    q.put("child", after=("parent",))
    for task_id in ("parent", "child"):
        q.cancel(task_id, descendants=True)
    q.replay("parent")
    spawn(q, a="parent", b="child")
    assert q.status("a", "b") == [Status.QUEUED] * 2


def test_a_spawn_that_races_with_the_mark_is_either_cancelled_or_found(q):
    with ThreadPoolExecutor(1) as pool:
        for parent in q.put_many(20):
            spawning = pool.submit(q.put, f"child of {parent}", spawned_by=parent)
            q.cancel(parent, descendants=True)
            for child in descendants(q, parent):
                q.cancel(child)
            spawning.result()
    assert q.counts() == {"cancelled": 40}


def test_a_copy_keeps_links_through_deleted_tasks_labels_and_marks(q, another):
    spawn(q, root=None, a="root", b="a", c="b")
    q.put("d", spawned_by="b", labels=("run",))
    remove(q, "a", "b")
    q.cancel("root", descendants=True)
    assert [bundle.ancestors for bundle in q.store.dump(0, 9)] == [[], *[["b", "a", "root"]] * 2]
    target = q.copy_to(another(), page=1)
    assert (descendants(target, "root"), labelled(target, "run")) == (["a", "b", "c", "d"], ["d"])
    remove(target, "c", "d")
    assert descendants(target, "root") == []
    assert target.put("late", spawned_by="root").status is Status.CANCELLED


def test_a_late_resend_of_a_deleted_task_leaves_no_link(q):
    q.start("root")
    child = insert_params("child", spawned_by="root", labels=("label",))
    q.store.enqueue([child])
    q.complete(q.take("child"))
    assert q.delete("child") is Verdict.OK
    q.store.enqueue([child])
    assert (q.claim(), q.store.spawned(["root"])) == ([], [])
