"""Which fair keys have tasks that are ready, from the store's groups."""

from __future__ import annotations

from operator import methodcaller

from dibs.client import indexes
from dibs.client.session import StoreSession
from dibs.core.model import TenantInfo, TenantPage
from dibs.core.queries import Group
from dibs.core.records import GROUP_COUNT, SECOND

_GROUPS_PER_PAGE = 5_000


def waiting(session: StoreSession, cursor: str | None) -> TenantPage:
    start: str | None = indexes.as_start(cursor)
    by_key: dict[str | None, list[Group]] = {}
    now = read = 0
    while start is not None and read < _GROUPS_PER_PAGE:
        now, groups, start = session.call(methodcaller("groups", start))
        read += len(groups)
        for group in groups:
            by_key.setdefault(group.fair, []).append(group)
    found = [
        TenantInfo(
            key=key,
            ready=sum(group.ready for group in groups),
            capped=any(group.ready >= GROUP_COUNT for group in groups),
            waited=max(0, now - min(group.run_at for group in groups)) / SECOND,
            names=sorted({group.name for group in groups}),
            limits=sorted({group.waits_at for group in groups if group.waits_at}),
        )
        for key, groups in by_key.items()
    ]
    found.sort(key=lambda tenant: (-tenant.waited, tenant.key or ""))
    return TenantPage(found, indexes.as_cursor(start))
