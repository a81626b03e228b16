"""Order lines and debounce lines. Only the first task in a line may be ready.

The table `lines` lists the tasks of each line by position. Leaving a line, and joining an order line, take
effect in `transitions.advance_lines`, which handles all the lines of a call together.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

import msgspec

from dibs.core.records import Place, Record
from dibs.stores.sqlite import wire
from dibs.stores.sqlite.tx import Tx

# A row of `lines`: the line, a position in it, and the seq of the task that holds that position.
Spot = tuple[str, int, int]


def order_line(key: str) -> str:
    return wire.as_json([key])


def debounce_line(name: str, key: str) -> str:
    return wire.as_json([name, key])


def lines_of(name: str, order: str | None, debounce: str | None) -> list[str]:
    """The lines for which a task has keys, whether or not it is in them. Its debounce line comes first."""
    found = [] if debounce is None else [debounce_line(name, debounce)]
    return found if order is None else [*found, order_line(order)]


def spots(task: Record) -> list[Spot]:
    """The positions that the task holds, with that in its debounce line first."""
    found = []
    if task.debounce is not None and task.debounce_position is not None:
        found.append((debounce_line(task.name, task.debounce), task.debounce_position, task.seq))
    if task.order is not None and task.order_position is not None:
        found.append((order_line(task.order), task.order_position, task.seq))
    return found


def read_firsts(tx: Tx, lines: Iterable[str]) -> None:
    """Look up the first of each of these lines together, for `first` to return."""
    if missing := [line for line in lines if line not in tx.firsts]:
        found = msgspec.json.decode(tx.value("firsts_in_lines", wire.as_json(missing)))
        for line, row in zip(missing, found, strict=True):
            tx.firsts[line] = row and (line, *row)


def first(tx: Tx, line: str) -> Spot | None:
    if line not in tx.firsts:
        read_firsts(tx, [line])
    return tx.firsts[line]


def blocker(tx: Tx, task: Record) -> Spot | None:
    """The first of a line that the task is in, if that is not the task itself."""
    for spot in spots(task):
        if (ahead := first(tx, spot[0])) != spot:
            return ahead
    return None


def holds_back(tx: Tx, task: Record) -> bool:
    """Whether a line keeps this due task from being ready. If it has yet to join its order line, it will."""
    if blocker(tx, task):
        return True
    if task.order is not None and task.order_position is None:
        tx.joining.add(task.seq)
        return True
    return False


def leave(tx: Tx, left: Iterable[Spot]) -> None:
    tx.leaving += left


def leave_order_line(tx: Tx, task: Record) -> None:
    if task.order is not None and task.order_position is not None:
        leave(tx, [(order_line(task.order), task.order_position, task.seq)])
        task.order_position = None


def leave_debounce_line(tx: Tx, task: Record) -> None:
    if task.debounce is not None and task.debounce_position is not None:
        leave(tx, [(debounce_line(task.name, task.debounce), task.debounce_position, task.seq)])
        task.debounce_position = None


def join(tx: Tx, taken: list[Spot]) -> None:
    tx.many("join_line", taken)
    for line, _, _ in taken:
        tx.firsts.pop(line, None)


def join_debounce_line(tx: Tx, task: Record) -> None:
    if task.debounce is not None:
        line = debounce_line(task.name, task.debounce)
        position, _ = _last(tx, line) or (0, 0)
        task.debounce_position = position + 1
        join(tx, [(line, task.debounce_position, task.seq)])


def unclaimed_last(tx: Tx, name: str, key: str | None) -> Record | None:
    """The last task in a debounce line, if its `claims` is 0."""
    if key is None or not (last := _last(tx, debounce_line(name, key))):
        return None
    [task] = tx.tasks_by_seq([last[1]])
    # If the positions differ, the last is this task's cancelled lease.
    return task if task.debounce_position == last[0] and not task.claims else None


def new_firsts(tx: Tx) -> list[Record]:
    """The tasks that are now first in the lines that others have left."""
    _write_departures(tx)
    lines, tx.shortened_lines = sorted(tx.shortened_lines), set()
    read_firsts(tx, lines)
    return tx.tasks_by_seq([spot[2] for line in lines if (spot := tx.firsts[line])])


def join_order_lines(tx: Tx, *, by_seq: bool, lowest_position: int) -> list[Record]:
    """Put the tasks that `holds_back` has noted at the back of their order lines, and return them."""
    noted, tx.joining = tx.tasks_by_seq(list(tx.joining)), set()
    # Since it was noted, a task may have been postponed or cancelled, or an import have put another first.
    tasks = [task for task in noted if task.place is Place.BEHIND and not blocker(tx, task)]
    if not tasks:
        return []
    tasks.sort(key=attrgetter("seq") if by_seq else attrgetter("run_at", "seq"))
    lines = [order_line(task.order or "") for task in tasks]
    last = dict(tx.all("last_positions", wire.as_json(set(lines))))
    taken = []
    for task, line in zip(tasks, lines, strict=True):
        task.order_position = last[line] = max((last[line] or 0) + 1, lowest_position)
        taken.append((line, last[line], task.seq))
    join(tx, taken)
    read_firsts(tx, last)
    return tasks


def _last(tx: Tx, line: str) -> tuple[int, int] | None:
    """The position and seq of the last in the line."""
    _write_departures(tx)
    last: tuple[int, int] | None = tx.one("last_in_line", line)
    return last


def _write_departures(tx: Tx) -> None:
    tx.many("leave_line", tx.leaving)
    for line, _, _ in tx.leaving:
        tx.firsts.pop(line, None)
        tx.shortened_lines.add(line)
    tx.leaving.clear()
