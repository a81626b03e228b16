"""An index of group heads, as one claim sees it: what is stored, with the claim's changes laid over it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dibs.stores.sqlite.groups import Group

# Where a head sorts: (rank, fair hash, due time, seq). The rank is the priority, negated.
Position = tuple[int, int, int, int]

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
START: Position = (_LOWEST, 0, 0, 0)
END: Position = (_HIGHEST, 0, 0, 0)


def after(position: Position) -> Position:
    rank, fair_hash, run_at, seq = position
    return rank, fair_hash, run_at, seq + 1


class HeadIndex:
    """Holds the groups that are in memory, and reads more whenever a search leaves the ranges it has read.

    `read(start, count)` must `add` about `count` stored groups from `start` on, and return where it stopped.
    It leaves out any group that is in memory already, since the claim may have changed that one.
    """

    __slots__ = ("_ends", "_groups", "_positions", "_read", "_searches", "_starts")

    def __init__(self, read: Callable[[Position, int], Position]) -> None:
        self._read = read
        self._positions: list[Position] = []  # sorted
        self._groups: list[Group] = []  # in the same order
        # The ranges that have been read, in order. Each includes its start and not its end.
        self._starts: list[Position] = [START]
        self._ends: list[Position] = [START]
        self._searches = 0  # since the last read

    def add(self, group: Group) -> None:
        at = bisect_left(self._positions, group.position)
        self._positions.insert(at, group.position)
        self._groups.insert(at, group)

    def remove(self, group: Group) -> None:
        at = bisect_left(self._positions, group.position)
        del self._positions[at], self._groups[at]

    def in_memory(self) -> list[Group]:
        return self._groups

    def mark_complete(self) -> None:
        """Note that every stored group of this index is in memory."""
        self._starts, self._ends = [START], [END]

    def first(self) -> Group | None:
        if self._positions and self._positions[0] < self._ends[0]:
            self._searches += 1
            return self._groups[0]
        return self._seek(START, END)

    def is_only(self, group: Group) -> bool:
        """Whether it is known, without a read, that the index has no other group."""
        return len(self._groups) == 1 and self._ends[0] is END and self._groups[0] is group

    def next_key(self, rank: int, fair_hash: int) -> Group | None:
        """The best group of the first key at this rank whose hash is `fair_hash` or higher."""
        return self._seek((rank, fair_hash, _LOWEST, 0), (rank + 1, 0, _LOWEST, 0))

    def has_rival(self, group: Group) -> bool:
        """Whether another group comes before this one, or has its priority."""
        next_rank = (group.position[0] + 1, 0, _LOWEST, 0)
        return self.first() is not group or self._seek(after(group.position), next_rank) is not None

    def has_other_than(self, group: Group) -> bool:
        if self.is_only(group):
            return False
        first = self.first()
        return (self._seek(after(group.position), END) if first is group else first) is not None

    def _seek(self, start: Position, stop: Position) -> Group | None:
        """The first group from `start` on, if it comes before `stop`."""
        self._searches += 1
        while True:
            known = bisect_right(self._starts, start) - 1
            end = self._ends[known]
            at = bisect_left(self._positions, start)
            if at < len(self._positions) and self._positions[at] < end:
                return self._groups[at] if self._positions[at] < stop else None
            if end >= stop:
                return None
            if end < start:
                known += 1
                self._starts.insert(known, start)
                self._ends.insert(known, start)
            self._extend(known)

    def _extend(self, known: int) -> None:
        """Read on from the end of one range, and join it with the ranges that it then reaches."""
        # Pages grow while each serves many searches, and stay small while searches jump from key to key.
        count, self._searches = 2 * self._searches + 1, 0
        end = self._read(self._ends[known], count)
        while known + 1 < len(self._starts) and self._starts[known + 1] <= end:
            del self._starts[known + 1]
            end = max(end, self._ends.pop(known + 1))
        self._ends[known] = end
