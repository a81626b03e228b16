"""The filters in an address. A list, its count and its bulk change all read them here, so they agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dibs import Client, InvalidTask, Stats, Status, Task
from dibs.client import admin
from dibs.web import error_groups

Filters = dict[str, Any]

NAMES = ("status", "queue", "name", "key", "due", "root", "error")
# The most tasks that one page looks at, for a filter that the store has no index or count for.
EXAMINED = 5_000
_DUE = {None: None, "now": True, "later": False}


def read(given: Mapping[str, Any]) -> Filters:
    wanted = {name: given.get(name) or None for name in NAMES}
    if wanted["due"] not in _DUE:
        raise InvalidTask("due: choose from now, later")
    if wanted["due"] and wanted["status"]:
        raise InvalidTask("due: it cannot be combined with a status")
    return wanted


def selection(wanted: Filters, as_of: str | None = None) -> admin.Selection:
    return admin.Selection(
        status=wanted["status"],
        queue=wanted["queue"],
        name=wanted["name"],
        key=wanted["key"],
        root_id=wanted["root"],
        due=_DUE[wanted["due"]],
        error=(lambda error: error_groups.digest(error) == wanted["error"]) if wanted["error"] else None,
        as_of=as_of,
    )


def maintained_counts(stats: Stats, wanted: Filters) -> dict[str, int] | None:
    """Return the count for each status and each value of `due`, or None if the store keeps no such counts."""
    if wanted["key"] or wanted["root"] or wanted["error"]:
        return None
    lanes = [
        x for x in stats.lanes if wanted["queue"] in (None, x.queue) and wanted["name"] in (None, x.name)
    ]
    return {
        "now": sum(lane.ready for lane in lanes),
        "later": sum(lane.delayed for lane in lanes),
        **{status: sum(lane.counts[status] for lane in lanes) for status in Status},
    }


class Count(NamedTuple):
    tasks: int
    partial: bool = False  # Only the newest `EXAMINED` were looked at.
    example: Task | None = None


def count(client: Client, stats: Stats, wanted: Filters, statuses: Sequence[Status], as_of: str) -> Count:
    """Count the tasks that match and have one of these statuses."""
    if (counts := maintained_counts(stats, wanted)) is not None:
        return Count(counts[wanted["due"]] if wanted["due"] else sum(counts[status] for status in statuses))
    found = admin.scan(client, selection(wanted, as_of), limit=EXAMINED, examine=EXAMINED, slim=True)
    tasks = [task for task in found.tasks if task.status in statuses]
    return Count(len(tasks), found.cursor is not None, tasks[0] if tasks else None)
