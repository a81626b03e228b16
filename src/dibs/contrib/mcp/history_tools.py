"""The tool with which an agent reads the stored history of the statistics."""

from __future__ import annotations

from typing import Any

from dibs.client import admin
from dibs.contrib.mcp.base import Tool, ToolContext


class StatsHistory(Tool, kw_only=True):
    """Throughput, failures and mean waits over time, oldest first. Buckets with no activity are left out.

    `gaps` are the spans in which no worker took samples, with all that happened in each.
    """

    read_only = True
    period: admin.Period = "day"
    queue: str | None = None

    async def run(self, context: ToolContext) -> Any:
        client = context.app.client
        whole = await admin.call_in_thread(client, admin.stats_history, client, self.period)
        series = whole if self.queue is None else whole.of_queue(self.queue)
        buckets = [
            one for one in series.buckets if one.started or one.completed or one.retried or one.dead_letter
        ]
        return {"at": whole.at, "buckets": buckets, "gaps": series.gaps, "queues": list(whole.queues)}
