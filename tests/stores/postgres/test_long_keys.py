"""An index entry has room for about 2,700 bytes, so long keys are indexed by their start and a hash."""

import random

import pytest

from dibs.core.records import Rule
from tests.stores.driver import ids

pytestmark = pytest.mark.stores("postgres")

# Four bytes for each character, which do not compress.
STEM = "".join(map(chr, random.Random(0).choices(range(0x20000, 0x2A000), k=998)))


def test_keys_that_differ_only_at_the_end_are_kept_apart(q):
    lane = {"name": STEM[:200], "queue": STEM[:200]}
    for task_id, key in {"a": "\\a", "b": "\\b", "same limit": "\\a"}.items():
        q.put(task_id, **lane, unique=STEM + task_id[:2], limits=(Rule(STEM + key, 1),))
    assert q.put("copy", unique=STEM + "b").id == "b"
    a, _ = q.claim()
    q.cancel("a")
    q.put("same string", unique=STEM + "a")
    assert q.claim() == []
    q.complete(a)
    assert ids(q.claim()) == ["same limit", "same string"]


def test_limits_with_a_long_common_start_are_listed_in_order(q):
    keys = sorted(["a", STEM[:199], STEM[:200], "\U0002ffff", *(STEM + letter for letter in "abcdefgh")])
    q.put("a", limits=tuple(Rule(key, 1) for key in keys))
    listed = [""]
    while page := q.store.limit_states(listed[-1], 3):
        listed += [state.rule.key for state in page]
    assert listed[1:] == keys
