"""Whether a worker that runs `until_idle` has anything left to wait for."""

from __future__ import annotations

from dibs.core.queries import Lane, Query
from dibs.core.records import BATCH_SIZE, Place, Status
from dibs.stores.contract import Store
from dibs.worker.config import WorkerConfig

_DUE = (Place.READY, Place.BACKLOG, Place.PARKED)


def is_idle(store: Store, config: WorkerConfig) -> bool:
    """Whether no task that this worker could run is due, waiting for a retry, or running anywhere.

    A task that is behind another in a line does not count. If the first in that line counts, the worker waits
    for that one; otherwise the line may be blocked for good.
    """
    counts = store.queue_counts()
    pauses = set(counts.pauses)
    lanes = [
        lane
        for lane in counts.lanes
        if config.serves(lane.queue, lane.name)
        and pauses.isdisjoint((queue, name) for queue in ("", lane.queue) for name in ("", lane.name))
    ]
    if any(lane.counts.get(Status.RETRY_SCHEDULED) or lane.counts.get(Status.RUNNING) for lane in lanes):
        return False
    due = [lane for lane in lanes if lane.counts.get(Status.QUEUED, 0) > lane.delayed]
    return all(lane.oldest is None for lane in due) and all(
        _all_behind(store, lane, counts.now) for lane in due
    )


def _all_behind(store: Store, lane: Lane, now: int) -> bool:
    """The counts do not tell a task in a line from one that is parked for a moment, but its record does."""
    query = Query(Status.QUEUED, lane.queue, lane.name, limit=BATCH_SIZE, slim=True)
    while records := store.find(query):
        if any(
            record.place in _DUE or (record.place is Place.TIMER and record.run_at <= now)
            for record in records
        ):
            return False
        query.before = records[-1].seq
    return True
