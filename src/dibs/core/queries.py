"""What a store's listings, counts and details take and return. Units are as in `records`."""

from __future__ import annotations

from msgspec import Struct

from dibs.core.records import Entry, LimitState, Record, Status, Step


class Query(Struct):
    """Which tasks to list."""

    status: Status | None = None
    queue: str | None = None
    name: str | None = None
    before: int | None = None  # only tasks with a lower seq
    limit: int = 100
    slim: bool = False  # Payloads and results are left unread.
    label: str | None = None  # It cannot be combined with a status, a queue or a name.


class SeqRanges(Struct):
    """Where to look for the tasks that were enqueued in a period."""

    # Each is a lowest and a highest seq. They do not overlap, and the highest range comes first.
    ranges: list[tuple[int, int]]
    before: int | None  # what to ask for next, or None if there are no more ranges


class Group(Struct, array_like=True):
    """The ready tasks that share a lane, a fair key and a set of limits."""

    queue: str
    name: str
    fair: str | None
    ready: int  # A store counts up to `GROUP_COUNT`.
    run_at: int  # of its head
    waits_at: str | None  # the key of the limit at which it is a waiter


class Lane(Struct):
    """The figures of one lane, which is the tasks that share a queue and a name."""

    queue: str
    name: str
    counts: dict[str, int]  # by status; zeros may be left out
    delayed: int  # queued or retry_scheduled, and not yet due
    # The earliest due time among its overdue timers and the tasks that are ready or in a backlog. A store
    # looks at a bounded number of groups and priorities: see `BACKLOG_HEADS` in the contract.
    oldest: int | None
    # Running totals, zeros left out: started, wait_time, completed, run_time, run_le_<index>,
    # retried, dead_letter, recovered, stale.
    tallies: dict[str, int]


class QueueCounts(Struct):
    """The figures of a whole namespace."""

    now: int
    lanes: list[Lane]  # every lane that has ever held a task
    pauses: list[tuple[str, str]]  # (queue, name), where "" matches any
    fence: int  # the highest that a claim has been given


class Edge(Struct, array_like=True):
    """The task at the other end of an edge."""

    id: str
    name: str
    status: Status


class Detail(Struct):
    """One task with its surroundings, as of one instant."""

    now: int
    record: Record
    entries: list[Entry]  # oldest first
    steps: list[Step]  # by position, then name
    # Up to 100 each. Parents: those that have failed, then unfinished, then completed.
    parents: list[Edge]
    dependents: list[Edge]
    limit_states: list[LimitState]  # of its limits that exist, in its own order
    paused: bool
    # If it is ready: the ready tasks of its queue that have a higher priority, or have its priority and fair
    # key and come before it. A store counts up to 1,000, in up to `BACKLOG_HEADS` groups.
    ahead: int
    # Where the next page starts, if `entries` or `steps` holds only the first.
    more_entries: str | None = None
    more_steps: str | None = None
    blocker: Edge | None = None  # If its place is BEHIND: the first in the line that holds it back.
    waits_at: str | None = None  # If it is ready: the key of the limit at which its group is a waiter.
