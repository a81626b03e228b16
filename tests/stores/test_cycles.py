"""No call searches the whole of a large graph for a cycle. The caller reads the rest a page at a time."""

from itertools import pairwise

from dibs.core.records import Verdict
from dibs.stores.contract import SEARCH_ROWS
from tests.stores.driver import insert_params


def test_a_long_search_is_left_to_the_caller(q):
    job = q.start("job")
    q.put("unrelated")
    levels = [["job"], *([f"t{depth}-{n}" for n in range(50)] for depth in range(3 + SEARCH_ROWS // 50**2))]
    for parents, level in pairwise(levels):
        q.store.enqueue([insert_params(task_id, after=tuple(parents)) for task_id in level])
    q.put("far", after=tuple(levels[-1]))

    assert q.store.watch("job", job.token, ["unrelated", "t1-0"]) == (Verdict.CYCLE, "t1-0")
    assert q.get("job").open_edges == 0
    assert q.store.watch("job", job.token, ["unrelated", "far"]) in [
        (Verdict.OK, "far"),
        (Verdict.OK, "unrelated"),
    ]
    assert q.get("job").open_edges == 2
    page = q.store.upstream(["far"])
    assert sorted(page["far"]) == sorted(levels[-1])
    assert SEARCH_ROWS <= sum(1 + len(awaited) for awaited in page.values()) <= SEARCH_ROWS + 50


def test_upstream_are_a_tasks_parents_and_the_first_in_its_lines(q):
    job = q.start("first", order="o")
    q.put("gathered")
    q.put("parent")
    q.put("behind", order="o", after=("parent",))
    q.put("cancelled", order="o")
    q.cancel("cancelled")
    q.gather(job, "gathered")
    page = q.store.upstream(["behind", "cancelled", "gone"])
    assert {task_id: set(awaited) for task_id, awaited in page.items()} == {
        "behind": {"parent", "first"},
        "first": {"gathered", "first"},
        "parent": set(),
        "gathered": set(),
        "cancelled": set(),
        "gone": set(),
    }
