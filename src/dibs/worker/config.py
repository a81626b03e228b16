"""What one worker is to do."""

from __future__ import annotations

from msgspec import Struct

from dibs.client import views
from dibs.core.records import QueueCounts, Status


class WorkerConfig(Struct, frozen=True):
    name: str
    names: dict[str, int | None]  # its handlers, each with the max_attempts that it declares
    queues: list[str] | None
    concurrency: int
    lease: float

    def idle(self, queue_counts: QueueCounts) -> bool:
        """Whether no task that this worker could run is due, waiting for a retry, or running anywhere."""
        return not any(
            lane.ready or lane.counts[Status.RETRY_SCHEDULED] or lane.counts[Status.RUNNING]
            for lane in views.stats(queue_counts).lanes
            if lane.name in self.names
            and (self.queues is None or lane.queue in self.queues)
            and not lane.paused
        )
