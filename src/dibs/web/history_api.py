"""The HTTP API's operation for the stored history of the statistics."""

from __future__ import annotations

from dibs.client import admin
from dibs.web.api import api_operation
from dibs.web.messages import Strict
from dibs.web.service import Service


class HistoryQuery(Strict):
    period: admin.Period = "day"


@api_operation("GET", "/stats/history")
def stats_history(service: Service, given: HistoryQuery) -> admin.StatsHistory:
    """Read the throughput, failures and wait times of the last hour, day or week, in all and by queue."""
    return admin.stats_history(service.client, given.period)
