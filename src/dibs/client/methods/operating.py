"""The clients' methods that report on a whole namespace, and set its pauses, shares and limits."""

from __future__ import annotations

from dibs.client import overrides, registry, tenants, views
from dibs.client.explain import blocked_keys
from dibs.client.methods.base import AsyncMethods, Methods
from dibs.client.search import lane_query
from dibs.core.ids import new_id
from dibs.core.model import LimitInfo, ShareInfo, TenantPage, WorkerInfo
from dibs.core.records import Finding
from dibs.core.statistics import Stats
from dibs.core.validation import Duration


class Operating(Methods):
    def pause(self, queue: str | None = None, name: str | None = None) -> None:
        """Start no more tasks of this queue, name, or both; with neither, of any. Running tasks go on."""
        self._pause(queue, name, paused=True)

    def resume(self, queue: str | None = None, name: str | None = None, *, exact: bool = False) -> None:
        """Lift every pause that lies within this queue, this name, or both; with neither, every pause.

        With `exact`, it lifts only the pause that `pause` set with the same arguments.
        """
        if exact:
            self._pause(queue, name, paused=False)
            return
        wanted = lane_query(None, queue, name)
        for pause in self.stats().pauses:
            if wanted.queue in (None, pause.queue) and wanted.name in (None, pause.name):
                self._pause(pause.queue, pause.name, paused=False)

    def stats(self) -> Stats:
        """Return the counts, totals and durations of the namespace, and of each queue and lane in it."""
        return views.stats(self._session.call(lambda store: store.queue_counts()))

    def workers(self) -> list[WorkerInfo]:
        """Return the live workers: those whose latest announcement has not expired."""
        return registry.workers(self._session)

    def limits(self, limit: int = 100, after: str | None = None) -> list[LimitInfo]:
        """Return up to `limit` of the limits in use, sorted by key and starting after the key `after`."""
        return overrides.limits(self._session, limit, after)

    def set_share(self, key: str, weight: float | None, *, request_id: str | None = None) -> None:
        """Give a fair key `weight` starts in each round, from 0.01 to 1,000,000. None restores 1.

        It takes the filled key, and applies to tasks that are already queued. Calls with the same
        `request_id` take effect once.
        """
        overrides.set_share(self._session, key, weight, request_id)

    def shares(self, limit: int = 100, after: str | None = None) -> list[ShareInfo]:
        """Return up to `limit` of the weights that are set, sorted by key and starting after `after`."""
        return overrides.shares(self._session, limit, after)

    def tenants(self, cursor: str | None = None) -> TenantPage:
        """Return the fair keys that have ready tasks, starting with the one that has waited longest.

        One page covers about 5,000 groups of tasks. If its `cursor` is set, pass that to get the rest, among
        which a key may appear again with its other tasks.
        """
        return tenants.waiting(self._session, cursor)

    def set_limit(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        per: Duration | None = None,
        burst: float | None = None,
        request_id: str | None = None,
    ) -> None:
        """Set bounds on the limit with this filled key, which outrank the declared ones until `clear_limit`.

        It replaces any earlier call's bounds. Without `concurrency`, or without `rate`, that bound stays as
        the code declares it. `per` and `burst` belong to `rate`, and default as in `Limit`. Calls with the
        same `request_id` take effect once.
        """
        overrides.set_limit(
            self._session, key, overrides.rule(key, concurrency, rate, per, burst), request_id
        )

    def clear_limit(self, key: str, *, request_id: str | None = None) -> None:
        """Undo `set_limit`, so that the limit is as the code declares it. If it was not set, do nothing.

        Calls with the same `request_id` take effect once.
        """
        overrides.set_limit(self._session, key, None, request_id)

    def doctor(self) -> list[Finding]:
        """Return findings on the store's settings, tasks that no worker serves, and blocked order keys."""
        settings = self._session.call(lambda store: store.diagnose())
        return [*settings, *registry.unserved(self._session), *blocked_keys(self._session)]

    def _pause(self, queue: str | None, name: str | None, *, paused: bool) -> None:
        wanted, request = lane_query(None, queue, name), new_id()
        self._session.call(lambda store: store.pause(wanted.queue or "", wanted.name or "", paused, request))


class AsyncOperating(AsyncMethods):
    _client: Operating

    async def pause(self, queue: str | None = None, name: str | None = None) -> None:
        """Start no more tasks of this queue, name, or both; with neither, of any. Running tasks go on."""
        await self._in_thread(self._client.pause, queue, name)

    async def resume(self, queue: str | None = None, name: str | None = None, *, exact: bool = False) -> None:
        """Lift every pause that lies within this queue, this name, or both; with neither, every pause.

        With `exact`, it lifts only the pause that `pause` set with the same arguments.
        """
        await self._in_thread(self._client.resume, queue, name, exact=exact)

    async def stats(self) -> Stats:
        """Return the counts, totals and durations of the namespace, and of each queue and lane in it."""
        return await self._in_thread(self._client.stats)

    async def workers(self) -> list[WorkerInfo]:
        """Return the live workers: those whose latest announcement has not expired."""
        return await self._in_thread(self._client.workers)

    async def limits(self, limit: int = 100, after: str | None = None) -> list[LimitInfo]:
        """Return up to `limit` of the limits in use, sorted by key and starting after the key `after`."""
        return await self._in_thread(self._client.limits, limit, after)

    async def set_share(self, key: str, weight: float | None, *, request_id: str | None = None) -> None:
        """Give a fair key `weight` starts in each round, from 0.01 to 1,000,000. None restores 1.

        It takes the filled key, and applies to tasks that are already queued. Calls with the same
        `request_id` take effect once.
        """
        await self._in_thread(self._client.set_share, key, weight, request_id=request_id)

    async def shares(self, limit: int = 100, after: str | None = None) -> list[ShareInfo]:
        """Return up to `limit` of the weights that are set, sorted by key and starting after `after`."""
        return await self._in_thread(self._client.shares, limit, after)

    async def tenants(self, cursor: str | None = None) -> TenantPage:
        """Return the fair keys that have ready tasks, starting with the one that has waited longest.

        One page covers about 5,000 groups of tasks. If its `cursor` is set, pass that to get the rest, among
        which a key may appear again with its other tasks.
        """
        return await self._in_thread(self._client.tenants, cursor)

    async def set_limit(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: float | None = None,
        per: Duration | None = None,
        burst: float | None = None,
        request_id: str | None = None,
    ) -> None:
        """Set bounds on the limit with this filled key, which outrank the declared ones until `clear_limit`.

        It replaces any earlier call's bounds. Without `concurrency`, or without `rate`, that bound stays as
        the code declares it. `per` and `burst` belong to `rate`, and default as in `Limit`. Calls with the
        same `request_id` take effect once.
        """
        await self._in_thread(
            self._client.set_limit,
            key,
            concurrency=concurrency,
            rate=rate,
            per=per,
            burst=burst,
            request_id=request_id,
        )

    async def clear_limit(self, key: str, *, request_id: str | None = None) -> None:
        """Undo `set_limit`, so that the limit is as the code declares it. If it was not set, do nothing.

        Calls with the same `request_id` take effect once.
        """
        await self._in_thread(self._client.clear_limit, key, request_id=request_id)

    async def doctor(self) -> list[Finding]:
        """Return findings on the store's settings, tasks that no worker serves, and blocked order keys."""
        return await self._in_thread(self._client.doctor)
