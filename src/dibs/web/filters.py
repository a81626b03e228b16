"""The filters in an address. A list, its count and its bulk change all read them here, so they agree."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from dibs import Client, InvalidTask, Stats, Status, Task, TaskError
from dibs.client import admin
from dibs.web import error_groups

Filters = dict[str, Any]

# `error` is text to find, and `group` is the digest of a group of dead letters.
NAMES = ("status", "queue", "name", "key", "due", "root", "tag", "since", "until", "error", "group")
# The most tasks that one request looks at, for a filter that the store has no index or count for.
EXAMINED = 5_000
_COUNTED = ("status", "queue", "name", "due")
_DUE = {None: None, "now": True, "later": False}


def read(given: Mapping[str, Any]) -> Filters:
    wanted = {name: given.get(name) or None for name in NAMES}
    if wanted["due"] not in _DUE:
        raise InvalidTask("due: choose from now, later")
    if wanted["due"] and wanted["status"]:
        raise InvalidTask("due: it cannot be combined with a status")
    # A browser's field shows no other form of a time, and would then drop a filter that is in force.
    for name in ("since", "until"):
        if at := moment(given, name):
            wanted[name] = at.replace(tzinfo=None).isoformat(timespec="seconds")
    return wanted


def moment(given: Mapping[str, Any], field: str) -> datetime | None:
    """Return the field as a time, or None if it is empty. One without a zone is in UTC."""
    if not (text := given.get(field)):
        return None
    try:
        at = datetime.fromisoformat(text)
        return at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InvalidTask(f"{field}: write a time in UTC, such as 2030-01-31T09:00") from None


def selection(wanted: Filters, as_of: str | None = None) -> admin.Selection:
    return admin.Selection(
        status=wanted["status"],
        queue=wanted["queue"],
        name=wanted["name"],
        key=wanted["key"],
        root_id=wanted["root"],
        due=_DUE[wanted["due"]],
        tag=wanted["tag"],
        since=moment(wanted, "since"),
        until=moment(wanted, "until"),
        error=_in_group(wanted["group"], wanted["error"] or "") if wanted["group"] else wanted["error"],
        as_of=as_of,
    )


def _in_group(digest: str, text: str) -> Callable[[TaskError | None], bool]:
    return lambda error: (
        error_groups.digest(error) == digest and text.casefold() in str(error or "").casefold()
    )


def maintained_counts(stats: Stats, wanted: Filters) -> dict[str, int] | None:
    """Return the count for each status and each value of `due`, or None if the store keeps no such counts."""
    if any(wanted[name] for name in NAMES if name not in _COUNTED):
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
    cursor: str | None = None  # where to go on counting, if any tasks are left
    example: Task | None = None


def count(
    client: Client, stats: Stats, wanted: Filters, statuses: Sequence[Status], as_of: str, cursor: str | None
) -> Count:
    """Count the tasks that match and have one of these statuses, among the next `EXAMINED` if need be."""
    if (counts := maintained_counts(stats, wanted)) is not None:
        return Count(counts[wanted["due"]] if wanted["due"] else sum(counts[status] for status in statuses))
    found = admin.scan(
        client, selection(wanted, as_of), limit=EXAMINED, examine=EXAMINED, cursor=cursor, slim=True
    )
    tasks = [task for task in found.tasks if task.status in statuses]
    return Count(len(tasks), found.cursor, tasks[0] if tasks else None)
