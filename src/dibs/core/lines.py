"""When a debounced task is due. The stores' Lua and SQL repeat this arithmetic."""

from __future__ import annotations

from dibs.core.records import InsertParams


def first_due(params: InsertParams, now: int) -> int:
    """Return when a new task is due, whether or not it is debounced."""
    requested = now + params.delay if params.run_at is None else params.run_at
    return requested if params.debounce is None else max(requested, now + params.quiet)


def postponed(params: InsertParams, created_at: int, run_at: int, now: int) -> int:
    """Return the due time of a pending task after it has taken the payload of `params`."""
    # The first enqueue's own delay may already have put it past `max_wait`.
    due = min(first_due(params, now), max(created_at + params.max_wait, run_at))
    # A task that was due and still is keeps its place.
    return run_at if due <= now and run_at <= now else due
