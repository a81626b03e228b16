"""Links from tasks to the tasks that spawned them. A link outlives its task while others point to it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from dibs.core.records import BATCH_SIZE, LINKED_DEPTH, Record
from dibs.stores.sqlite.tx import Tx


def add(tx: Tx, task: Record) -> None:
    if task.spawned_by is None:
        return
    # The id may have belonged to a deleted task, whose link is still there.
    earlier = tx.one("link", task.id)
    tx.run("put_link", task.id, task.spawned_by)
    if earlier:
        prune(tx, earlier[0])


def prune(tx: Tx, task_id: str) -> None:
    """If this task has been deleted, remove its link unless it is needed, and go on upwards."""
    while (link := tx.one("link", task_id)) and not tx.statuses([task_id]):
        parent, depth = link
        children = tx.column("spawned", task_id, "", 2)
        if len(children) > (1 if depth > LINKED_DEPTH else 0):
            return
        tx.run("delete_link", task_id)
        if children:
            tx.run("move_link", parent, children[0])
            return
        task_id = parent


def spawned(tx: Tx, parents: Sequence[str], after: str) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    for parent in parents:
        found += [(parent, child) for child in tx.column("spawned", parent, after, BATCH_SIZE - len(found))]
        if len(found) == BATCH_SIZE:
            break
        after = ""
    return found


def ancestors(tx: Tx, task: Record) -> list[str]:
    """The ids that the task's link leads up through, as far as the first task that has not been deleted."""
    found: dict[str, None] = {}
    child = task.id
    # Ids that are used again can close a loop of links.
    while task.spawned_by and (link := tx.one("link", child)) and link[0] not in found:
        child = link[0]
        found[child] = None
        if tx.statuses([child]):
            break
    return list(found)


def load(tx: Tx, task: Record, above: Sequence[str]) -> None:
    """Make the links of an imported task, from the top down so that each has its depth."""
    if chain := above or ([task.spawned_by] if task.spawned_by else []):
        for child, parent in reversed(list(pairwise([task.id, *chain]))):
            if child == task.id or not tx.one("link", child):
                tx.run("put_link", child, parent)
