"""Only tasks that the allow-lists admit reach a fast insert, claim or completion."""

import pytest

from dibs.core.records import Rule
from dibs.stores.sqlite import claim, enqueue, insert_buffer, settle

pytestmark = pytest.mark.stores("memory")


@pytest.fixture
def fast_paths(monkeypatch):
    """The names of the fast paths that have handled a task."""
    used = set()

    def watch(owner, name, label, handled):
        def spy(*args):
            had_tasks = bool(args[-1])
            result = original(*args)
            if handled(had_tasks, result):
                used.add(label)
            return result

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, spy)

    watch(insert_buffer, "append", "insert", lambda _, stored: stored)
    watch(enqueue, "_insert_fast", "insert", lambda had_tasks, _: had_tasks)
    watch(claim._Claim, "_take_fast", "claim", lambda had_tasks, _: had_tasks)
    watch(settle, "_complete_plain", "complete", lambda _, done: done)
    return used


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"insert", "claim", "complete"}),
        ({"unique": "u"}, {"claim", "complete"}),
        ({"limits": ()}, set()),
        ({"limits": (Rule("k", 1),)}, set()),
        ({"after": ("parent",)}, set()),
    ],
)
def test_a_field_outside_a_list_keeps_the_task_off_that_path(q, fast_paths, options, expected):
    q.complete(q.start("parent"))
    fast_paths.clear()
    q.complete(q.start("a", **options))
    assert fast_paths == expected


@pytest.mark.parametrize("loaded", [False, True])
def test_a_task_that_gains_limits_is_no_longer_plain(q, fast_paths, loaded):
    q.release(q.start("a"), limits=(Rule("k", 1),))
    if loaded:
        bundles = q.store.dump(0, 1)
        q.store.drop()
        q.store.load(bundles)
    fast_paths.clear()
    q.complete(q.take("a"))
    assert fast_paths == set()
