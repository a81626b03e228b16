"""Groups of ready tasks, of which only the head competes. docs/internals/scheduling.md has the rules.

The table `members` lists the tasks of each group in order, and `groups` has a row for each head. A claim
changes both through `Groups`. Other writes change `members`, and then call `refresh_heads`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import msgspec
from msgspec import Struct

from dibs.stores.sqlite import heads, limits, wire
from dibs.stores.sqlite.heads import HeadIndex, Position
from dibs.stores.sqlite.limits import Limit
from dibs.stores.sqlite.subscriptions import OpenHeads, Subscription
from dibs.stores.sqlite.tx import Tx

_FEW_GROUPS = 32


class Member(Struct, array_like=True, gc=False):
    """All that a claim needs to know of a ready task in order to choose it."""

    rank: int
    run_at: int
    seq: int
    size: int  # of its payload
    expires_at: int | None = None
    cost: float = 1.0
    permit_costs: dict[str, float] | None = None  # at the limits of the permit that it wants


# It is not strict because a cost is stored as text.
_decode_members = msgspec.json.Decoder(list[Member], strict=False).decode


class Group(Struct, eq=False, gc=False):
    key: str
    queue: str
    name: str
    fair_hash: int
    weight: float  # of its fair key
    limit_keys: list[str]
    paused: bool
    wanted: bool  # The claim in hand asks for its lane, and that is not paused.
    waits_at: str | None  # the key of the limit at which it is a waiter
    closed: bool
    members: list[Member]  # those that have been read, head first
    all_read: bool
    position: Position  # of its head
    stored: tuple[Position, str | None, bool]  # `position`, `waits_at` and `closed`, as the table has them
    opened_as_first: bool = False  # A review has opened it for its present head.
    last_removed: Member | None = None
    removed: int = 0

    def cost_at(self, limit: Limit) -> float:
        """What its head takes from this limit's bucket."""
        head = self.members[0]
        return head.permit_costs.get(limit.key, head.cost) if head.permit_costs else head.cost


class Groups:
    """The groups that one claim has read. It changes them in memory, and `write` stores each once."""

    def __init__(self, tx: Tx, subscription: Subscription, largest_page: int) -> None:
        self._tx = tx
        self._subscription = subscription
        self._open_heads = OpenHeads(tx, subscription)
        self.largest_page = largest_page  # the most heads that are worth reading at once
        self._loaded: dict[str, Group] = {}
        self.open = HeadIndex(self._read_open)  # the open groups that the claim wants
        # These two are by the key of a limit.
        self._waiters: dict[str, HeadIndex] = {}
        self._closed_waiters: dict[str, HeadIndex] = {}

    def waiters(self, limit_key: str) -> HeadIndex:
        index = self._waiters.get(limit_key)
        if index is None:
            index = self._waiters[limit_key] = HeadIndex(partial(self._read_waiters, "waiters", limit_key))
        return index

    def closed_waiters(self, limit_key: str) -> HeadIndex:
        index = self._closed_waiters.get(limit_key)
        if index is None:
            index = HeadIndex(partial(self._read_waiters, "closed_waiters", limit_key))
            self._closed_waiters[limit_key] = index
            for group in self.waiters(limit_key).in_memory():
                if group.closed:
                    index.add(group)
        return index

    def load_waiters(self, of_limits: list[Limit]) -> None:
        """Read the first waiters of all these limits at once. Most limits have no others."""
        self._load([key for limit in of_limits for key in limit.first_waiters])
        for limit in of_limits:
            if len(limit.first_waiters) < limits.FIRST_WAITERS:
                self.waiters(limit.key).mark_complete()

    def set_waiting(self, group: Group, waits_at: str | None, *, closed: bool) -> None:
        self._update_indexes(group, HeadIndex.remove)
        group.waits_at, group.closed, group.opened_as_first = waits_at, closed, False
        self._update_indexes(group, HeadIndex.add)

    def read_members(self, group: Group, count: int) -> None:
        """Bring the group's first `count` members into memory, or all if it has fewer."""
        count -= len(group.members)
        last = group.members[-1] if group.members else group.last_removed
        if last and count > 0 and not group.all_read:
            found = self._tx.value("members_from", group.key, last.rank, last.run_at, last.seq + 1, count)
            members = _decode_members(found)
            group.members += members
            group.all_read = len(members) < count

    def pop(self, group: Group, count: int = 1) -> list[Member]:
        """Take members off the front of the group, which must have read that many."""
        self._update_indexes(group, HeadIndex.remove)
        # The next review opens it again if it is still first. Most often it is not, or no room is left.
        group.closed, group.opened_as_first = group.closed or group.opened_as_first, False
        removed = group.members[:count]
        del group.members[:count]
        group.last_removed = removed[-1]
        group.removed += count
        if not group.members:
            self.read_members(group, min(2 * group.removed, self.largest_page))
        if group.members:
            head = group.members[0]
            group.position = head.rank, group.fair_hash, head.run_at, head.seq
            self._update_indexes(group, HeadIndex.add)
        return removed

    def write(self) -> None:
        """Store the changes. This is the last call."""
        removed, emptied, changed = [], [], []
        for group in self._loaded.values():
            if last := group.last_removed:
                removed.append((group.key, last.rank, last.run_at, last.seq))
            if not group.members:
                emptied.append((group.key,))
            elif (group.position, group.waits_at, group.closed) != group.stored:
                rank, _, run_at, seq = group.position
                changed.append((rank, run_at, seq, group.waits_at, int(group.closed), group.key))
                # Other workers cannot have seen a group that was closed.
                self._tx.notify |= group.stored[2] and not group.closed
        self._tx.many("remove_members_up_to", removed)
        self._tx.many("delete_group", emptied)
        self._tx.many("save_group", changed)
        # The indexes refer back to this object, which would keep it all until the next garbage collection.
        del self.open, self._waiters, self._closed_waiters

    def _update_indexes(self, group: Group, change: Callable[[HeadIndex, Group], None]) -> None:
        """Add the group to each index in which it belongs, or remove it from each."""
        if group.wanted and not group.closed:
            change(self.open, group)
        if group.waits_at is not None:
            change(self.waiters(group.waits_at), group)
            if group.closed and group.waits_at in self._closed_waiters:
                change(self._closed_waiters[group.waits_at], group)

    def _read_open(self, start: Position, count: int) -> Position:
        count = min(count, self.largest_page)
        # A worker that keeps up finds only a few groups, and takes from them all. Those are loaded at once.
        listed = max(count, min(_FEW_GROUPS, self.largest_page)) if start == heads.START else count
        keys, end = self._open_heads.read(start, listed)
        if end is not heads.END and len(keys) > count:
            keys, end = keys[:count], None
        self._load(keys)
        return end or heads.after(self._loaded[keys[-1]].stored[0])

    def _read_waiters(self, statement: str, limit_key: str, start: Position, count: int) -> Position:
        count = min(count, self.largest_page)
        keys = wire.ids(self._tx.value(statement, limit_key, *start, count))
        self._load(keys)
        return heads.END if len(keys) < count else heads.after(self._loaded[keys[-1]].stored[0])

    def _load(self, keys: Iterable[str]) -> None:
        """Read these groups with their first two members and their limits, unless they are in memory."""
        missing = [key for key in keys if key not in self._loaded]
        if not missing:
            return
        all_limit_keys: list[str] = []
        for key, waits_at, closed, weight, paused, found in self._tx.all("groups", wire.as_json(missing)):
            fair_hash, queue, name, limit_keys = wire.split_group_key(key)
            members = _decode_members(found)
            position = members[0].rank, fair_hash, members[0].run_at, members[0].seq
            group = self._loaded[key] = Group(
                key=key,
                queue=queue,
                name=name,
                fair_hash=fair_hash,
                weight=weight or 1.0,
                limit_keys=limit_keys,
                paused=bool(paused),
                wanted=not paused and self._subscription.wants(queue, name),
                waits_at=waits_at,
                closed=bool(closed),
                members=members,
                all_read=len(members) < 2,
                position=position,
                stored=(position, waits_at, bool(closed)),
            )
            self._update_indexes(group, HeadIndex.add)
            all_limit_keys += limit_keys
        limits.load(self._tx, all_limit_keys)


def add_stored_tasks(tx: Tx, seqs_by_lane: Mapping[tuple[str, str], list[int]]) -> None:
    """Index and count ready tasks that were inserted directly. They have no fair key, limit or expiry."""
    seqs_by_group = {}
    for lane, seqs in seqs_by_lane.items():
        seqs_by_group[wire.group_key(0, *lane, [])] = seqs
        tx.counts[lane]["queued"] += len(seqs)
    tx.run("add_stored_members", wire.as_json(seqs_by_group))
    tx.lanes_of_new_tasks.update(seqs_by_lane)
    tx.grown_groups.update(seqs_by_group)


def refresh_heads(tx: Tx) -> None:
    """Bring the row of each group whose members have changed up to date, and wake the limit it waits at."""
    tx.write_tasks()
    keys = sorted(tx.grown_groups | tx.shrunk_groups)
    if not keys:
        return
    rows = [(key, *wire.split_group_key(key)) for key in keys]
    if limited := [key for key, *_, limit_keys in rows if limit_keys]:
        for limit in limits.load(tx, tx.column("limits_with_new_heads", wire.as_json(limited))):
            limit.wake(tx.now)
    tx.with_rows("refresh_head", [row[:4] for row in rows])
    tx.many("delete_group_if_empty", [(key,) for key in tx.shrunk_groups])
    tx.grown_groups.clear()
    tx.shrunk_groups.clear()
