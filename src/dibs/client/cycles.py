"""The rest of a search for a cycle that was too long for one store call."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller

from dibs.client.session import StoreSession
from dibs.core.records import BATCH_SIZE


def first_that_waits_for(session: StoreSession, task_id: str, others: Sequence[str]) -> str | None:
    """Return the first of `others` that is this task, or cannot end before it does."""
    todo = [(other, other) for other in reversed(others)]  # a task, and which of `others` led to it
    awaited: dict[str, list[str]] = {}
    seen: set[str] = set()
    while todo:
        current, origin = todo.pop()
        if current == task_id:
            return origin
        if current in seen:
            continue
        if current not in awaited:
            coming = {one for one, _ in todo[-BATCH_SIZE:] if one not in seen and one not in awaited}
            awaited |= session.call(methodcaller("upstream", [current, *coming - {current}]))
        seen.add(current)
        todo += [(parent, origin) for parent in awaited.pop(current) if parent not in seen]
    return None
