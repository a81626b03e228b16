"""Reading tasks by id, in calls of a bounded size."""

from __future__ import annotations

from collections.abc import Iterable

from dibs.client.link import Link
from dibs.records import Record


def results_of(link: Link, ids: Iterable[str]) -> dict[str, bytes | None]:
    wanted = list(ids)
    found = zip(wanted, fetch(link, wanted), strict=True)
    return {task_id: record.result if record else None for task_id, record in found}


def fetch(link: Link, ids: list[str], slim: bool = False) -> list[Record | None]:
    def some(start: int) -> list[Record | None]:
        return link.call(lambda store: store.get(ids[start : start + 500], slim))

    return [record for start in range(0, len(ids), 500) for record in some(start)]
