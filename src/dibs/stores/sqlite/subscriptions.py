"""What a claim asks for, and how it finds the open groups of those lanes without visiting the others."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice

import msgspec

from dibs.core.exchange import ClaimRequest, Peek
from dibs.core.records import ASKED_LATELY, SECOND
from dibs.stores.sqlite import heads, turns, wire
from dibs.stores.sqlite.heads import Position
from dibs.stores.sqlite.tx import Tx

# Looking up one lane costs about as much as walking past this many heads.
_HEADS_PER_LANE = 8
_NEXT = "\0"  # Adding this to a text gives the lowest text that sorts after it.

_decode_lanes = msgspec.json.Decoder(tuple[frozenset[str] | None, frozenset[str] | None]).decode


class Lanes:
    """The lanes that have one of these names and one of these queues. None matches any."""

    def __init__(self, names: Collection[str] | None, queues: Collection[str] | None) -> None:
        self.names = names
        self.queues = None if queues is None else frozenset(queues)

    def wants(self, queue: str, name: str) -> bool:
        return (self.names is None or name in self.names) and (self.queues is None or queue in self.queues)

    def search(self, tx: Tx) -> Iterator[tuple[str, str] | None]:
        """Yield the unpaused lanes that may have an open group, and None for each other look-up."""
        if self.names is None and self.queues is not None:
            for queue in self.queues:
                yield None
                for name in _distinct(tx, "next_name_in_queue", queue):
                    yield None if tx.all("paused", queue, name) else (queue, name)
            return
        for name in _distinct(tx, "next_open_name") if self.names is None else self.names:
            yield None
            for found in self.open_queues(tx, name):
                yield None if found is None else (found, name)

    def open_queues(self, tx: Tx, name: str) -> Iterator[str | None]:
        """As `search`, for one name. It jumps over the queues that are not wanted or have no group."""
        if tx.all("paused", "", name):
            return
        start = ""
        while found := tx.one("next_open_queue", name, start):
            queue, paused = found
            yield queue if self.wants(queue, name) and not paused else None
            start = queue + _NEXT
            if self.queues is not None:
                at = bisect_left(self._sorted_queues, start)
                if at == len(self._sorted_queues):
                    return
                start = self._sorted_queues[at]

    @cached_property
    def _sorted_queues(self) -> list[str]:
        return sorted(self.queues or ())


def _distinct(tx: Tx, statement: str, *args: str) -> Iterator[str]:
    """The values of an indexed column, with one probe each. The statement gives the first from a text on."""
    value = ""
    while value := tx.value(statement, *args, value + _NEXT):
        yield value


class Subscription(Lanes):
    """The lanes of the claim in hand, with their cursors."""

    def __init__(self, tx: Tx, request: ClaimRequest) -> None:
        super().__init__(request.names, request.queues)
        self._tx = tx
        self._id = request.subscription_id()
        self._stored = tx.one("subscription", self._id)
        self.cursors = turns.from_column(self._stored[1] if self._stored else "")

    def anyone_asks_for(self, queue: str, name: str) -> bool:
        """Whether this claim or a recent one has asked for the lane."""
        return self.wants(queue, name) or any(lanes.wants(queue, name) for lanes in self._recent)

    @cached_property
    def _recent(self) -> list[Lanes]:
        found = self._tx.column("recent_subscriptions", self._tx.now - ASKED_LATELY, self._id)
        return [Lanes(*_decode_lanes(lanes)) for lanes in found]

    def write(self) -> None:
        tx, cursors = self._tx, turns.to_column(self.cursors)
        if not self._stored:
            lanes = None if self.names is None else list(self.names), self.queues
            tx.run("add_subscribed_lanes", self._id, wire.as_json(lanes))
        # The time is kept only to within a second, so that most idle claims write nothing.
        elif cursors == self._stored[1] and 0 <= tx.now - self._stored[0] < SECOND:
            return
        tx.run("save_subscription", self._id, tx.now, cursors)


class OpenHeads:
    """Reads the keys of the open groups that a claim wants, in the order of their heads.

    It walks the index of all open groups, which is best when the claim wants most of them. For the heads that
    it has to skip, it spends as much again on listing the wanted lanes. Once that list is complete, it merges
    those lanes instead. So the claim pays about twice what the cheaper way costs.
    """

    def __init__(self, tx: Tx, lanes: Lanes) -> None:
        self._tx = tx
        self._lanes = lanes
        self._skipped = 0
        self._search = lanes.search(tx)
        self._look_ups = 0
        self._found: list[tuple[str, str]] = []
        self._found_all = False

    def read(self, start: Position, count: int) -> tuple[list[str], Position | None]:
        """Up to `count` keys, and where the reading stopped. None means just after the last of them."""
        if self._skipped and not self._found_all:
            self._list_more_lanes()
        keys, end = self._merge(start, count) if self._found_all else self._walk(start, count)
        return (keys[:count], None) if len(keys) >= count else (keys, end)

    def _walk(self, start: Position, count: int) -> tuple[list[str], Position]:
        count += 3 * self._skipped
        unpaused, end = map(msgspec.json.decode, self._tx.one("open_heads", *start, count))
        wants = self._lanes.wants
        keys = [key for key, queue, name in unpaused if wants(queue, name)]
        if end:
            self._skipped += count - len(keys)
        return keys, tuple(end) if end else heads.END

    def _list_more_lanes(self) -> None:
        allowed = self._skipped // _HEADS_PER_LANE - self._look_ups
        results = list(islice(self._search, allowed))
        self._look_ups += allowed
        self._found += filter(None, results)
        self._found_all = len(results) < allowed

    def _merge(self, start: Position, count: int) -> tuple[list[str], Position]:
        return self._tx.column("open_heads_of_lanes", *start, count, wire.as_json(self._found)), heads.END


def peek(tx: Tx, request: Peek) -> dict[str, tuple[int, int]]:
    """For each name, how many tasks a claim would find and the earliest of their due times."""
    lanes, peeked = Lanes(request.names, request.queues), {}
    for name, most in request.names.items():
        total, due_times = 0, []
        for queue in filter(None, lanes.open_queues(tx, name)):
            count, due = tx.one("peek", name, queue, most - total)
            total += count
            due_times.append(due)
            if total >= most:
                break
        if total:
            peeked[name] = total, min(due_times)
    return peeked
