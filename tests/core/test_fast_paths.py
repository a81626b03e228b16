"""A store's fast paths meet only the options that the allow-lists name."""

import msgspec
import pytest

from dibs.core import fast_paths
from dibs.core.records import InsertParams, Rule

TASK = InsertParams("id", "name", "queue", b"{}", b"spec", priority=3, max_attempts=2, keep=1, digest="d")


@pytest.mark.parametrize(
    ("option", "fast_insert", "plain"),
    [
        ({}, True, True),
        ({"delay": 1}, False, True),
        ({"run_at": 0}, False, True),
        ({"unique": "u"}, False, True),
        ({"after": ("parent",)}, False, False),
        ({"limits": (Rule("key", 1),)}, False, False),
    ],
)
def test_an_option_takes_the_paths_that_allow_it(option, fast_insert, plain):
    task = msgspec.structs.replace(TASK, **option)
    assert (fast_paths.allows_fast_insert(task), fast_paths.is_plain(task)) == (fast_insert, plain)


def test_a_fast_insert_that_joins_groups_meets_only_tasks_that_are_ready_at_once():
    allows = fast_paths.allows_fast_insert_in_group
    assert allows(msgspec.structs.replace(TASK, fair="tenant", fair_hash=1, limits=(Rule("key", 1),), cost=2))
    for option in ({"delay": 1}, {"order": "key"}, {"debounce": "key"}, {"unique": "u"}, {"expires": 1}):
        assert not allows(msgspec.structs.replace(TASK, **option))


def test_an_option_that_is_added_later_takes_the_general_path(monkeypatch):
    class Extended(InsertParams):
        order: str | None = None

    monkeypatch.setattr(fast_paths, "InsertParams", Extended)
    for allowed in (fast_paths.FAST_INSERT_FIELDS, fast_paths.PLAIN_FIELDS):
        allows = fast_paths._sets_only(allowed)
        assert allows(Extended("id", "name", "queue", b"{}"))
        assert not allows(Extended("id", "name", "queue", b"{}", order="customer:1"))
