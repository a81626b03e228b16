"""Choosing which timers to make due, so that a burst of them does not hold up the others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice, takewhile

import msgspec

from dibs.core.records import BATCH_SIZE, EXCHANGE_BYTES, Place
from dibs.stores.batching import fitting
from dibs.stores.sqlite import wire
from dibs.stores.sqlite.tx import Tx

# A call looks at this many groups of timers, counting each priority of a group. It always looks at the first
# few, which have the highest priorities. Among the others it goes on from where the last call stopped.
_GROUPS = 64
_FIRST_GROUPS = 16

TimerGroup = tuple[int, str]  # a rank and a group's key
_BEFORE_ALL: TimerGroup = (-(2**63), "")


def due(tx: Tx) -> list[int]:
    """The seqs of one batch of the timers that have run out."""
    oldest = tx.all("due_tasks", Place.TIMER.value, tx.now, BATCH_SIZE + 1)
    shared = []
    if len(oldest) > BATCH_SIZE:
        shared = _share_between_groups(tx, after=oldest[BATCH_SIZE // 2 - 1], room=BATCH_SIZE // 2)
        shared = shared[: fitting((size for _, size, _ in shared), EXCHANGE_BYTES // 2)]
    # What the groups leave of their half goes to the oldest too.
    sizes = {seq: size for seq, size, _ in [*shared, *oldest]}
    return list(sizes)[: min(BATCH_SIZE, fitting(sizes.values(), EXCHANGE_BYTES))]


def _share_between_groups(tx: Tx, after: tuple[int, int, int], room: int) -> list[tuple[int, int, int]]:
    """Due timers that come after the given one, in equal numbers from each group, as rows of `due_tasks`."""
    seq, _, run_at = after
    groups = sorted(group for group, earliest in _groups_to_look_at(tx) if earliest <= tx.now)
    found: list[tuple[int, int, int]] = []
    for done, group in enumerate(groups):
        share = math.ceil((room - len(found)) / (len(groups) - done))
        found += tx.all("due_timers_of_group", *group, run_at, seq + 1, tx.now, share)
    return found


def _groups_to_look_at(tx: Tx) -> list[tuple[TimerGroup, int]]:
    found = list(islice(_groups_after(tx, _BEFORE_ALL), _FIRST_GROUPS))
    if len(found) < _FIRST_GROUPS:
        return found
    stored, beginning = tx.value("timer_cursor"), found[-1][0]
    cursor = max(beginning, msgspec.json.decode(stored, type=TimerGroup)) if stored else beginning
    found += islice(_groups_after(tx, cursor), _GROUPS - len(found))
    wrapped = takewhile(lambda one: one[0] <= cursor, _groups_after(tx, beginning))
    found += islice(wrapped, _GROUPS - len(found))
    tx.run("save_timer_cursor", wire.as_json(found[-1][0]))
    return found


def _groups_after(tx: Tx, group: TimerGroup) -> Iterator[tuple[TimerGroup, int]]:
    """The groups that have timers, each with its earliest. One index probe each."""
    while found := tx.one("next_timer_group", *group):
        group = found[:2]
        yield group, found[2]
