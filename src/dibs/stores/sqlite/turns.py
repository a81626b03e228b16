"""Whose turn it is among fair keys. `core/rotation.py` has the arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from dibs.core import rotation
from dibs.core.rotation import Cursor
from dibs.stores.sqlite import wire

if TYPE_CHECKING:
    from dibs.stores.sqlite.groups import Group
    from dibs.stores.sqlite.heads import HeadIndex

# The cursors of a subscription or a limit, by rank. The one that moved last comes last.
Cursors = dict[int, Cursor]

_NEW = Cursor()
_decode = msgspec.json.Decoder(Cursors).decode


def from_column(column: str) -> Cursors:
    return _decode(column) if column else {}


def to_column(cursors: Cursors) -> str:
    return wire.as_json(cursors) if cursors else ""


def sort_key(cursors: Cursors, group: Group) -> tuple[int, Cursor, int, int]:
    """Of two groups, the one with the lower key goes first."""
    rank, fair_hash, run_at, seq = group.position
    return rank, rotation.next_turn(cursors.get(rank, _NEW), fair_hash, group.weight), run_at, seq


def count_starts(cursors: Cursors, group: Group, starts: int = 1) -> None:
    """Move the cursor past this many starts at the priority of the group's head."""
    rank = group.position[0]
    cursor = cursors.get(rank, _NEW)
    if not (group.fair_hash or cursor.fair_hash):
        return  # `after_start` would leave it where it is.
    for _ in range(starts):
        cursor = rotation.after_start(cursor, group.fair_hash, group.weight)
    cursors.pop(rank, None)
    cursors[rank] = cursor
    if len(cursors) > rotation.MAX_CURSORS:
        del cursors[next(iter(cursors))]


def next_group(index: HeadIndex, cursors: Cursors) -> Group | None:
    """The group in the index with the lowest `sort_key`. This looks at one head of each key it passes."""
    first = index.first()
    if first is None or index.is_only(first):
        return first
    rank = first.position[0]
    cursor = cursors.get(rank, _NEW)
    resting = []  # the keys that have no start left before the cursor has gone all the way round

    # The rest of this round belongs to the keys from the cursor on.
    group = first if first.fair_hash >= cursor.fair_hash else index.next_key(rank, cursor.fair_hash)
    while group:
        if group.weight >= 1 and group.fair_hash > cursor.fair_hash:
            return group  # Such a key has a start in every round.
        following = index.next_key(rank, group.fair_hash + 1)
        if group is first and following is None:
            return group  # A key that is alone has every turn.
        if rotation.next_turn(cursor, group.fair_hash, group.weight).round == cursor.round:
            return group
        resting.append(group)
        group = following

    # The next round begins with the keys before the cursor.
    group = first
    while group and group.fair_hash < cursor.fair_hash:
        if rotation.starts(group.weight, cursor.round + 1, group.fair_hash):
            return group
        resting.append(group)
        group = index.next_key(rank, group.fair_hash + 1)
    return min(resting, key=lambda group: sort_key(cursors, group))
