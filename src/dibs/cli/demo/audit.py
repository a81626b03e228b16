"""The demo's audit, which compares the handlers' own log with what the queue recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from dibs import Client, Status
from dibs.cli.demo.event_log import Entry
from dibs.cli.terminal import counted


class Report(Struct, frozen=True):
    tasks: int
    completed: int
    runs: int
    run_again: int
    stale_writes_refused: int
    outcomes_recorded_twice: int
    violations: list[str]


def audit(client: Client, ids: list[str], runs: Iterable[Entry]) -> Report:
    """Count the runs and any violations. `ids` are in the order of their tasks' numbers."""
    fences: dict[str, list[int]] = defaultdict(list)
    for run in runs:
        fences[ids[run.number]].append(run.fence)
    found = client.get_many(ids)
    completed = [task for task in found if task and task.status is Status.COMPLETED]
    again = [task for task in completed if len(fences[task.id]) > 1]
    totals = client.stats().totals
    twice = max(totals.completed - len(completed), 0)
    faults = {
        "lost": found.count(None),
        "ended without a result": sum(1 for task in found if task and task.status.final) - len(completed),
        "completed without having run": sum(not fences[task.id] for task in completed),
        "kept a result other than the newest claim's": sum(
            task.result != max(fences[task.id]) for task in completed if fences[task.id]
        ),
        "ran again though no lease was lost": sum(
            not _explained(client, task.id, fences[task.id]) for task in again
        ),
        "had an outcome recorded twice": twice,
    }
    return Report(
        tasks=len(ids),
        completed=len(completed),
        runs=sum(map(len, fences.values())),
        run_again=len(again),
        stale_writes_refused=totals.stale,
        outcomes_recorded_twice=twice,
        violations=[f"{counted(count)} {fault}" for fault, count in faults.items() if count],
    )


def _explained(client: Client, task_id: str, fences: list[int]) -> bool:
    """Return whether each run had a claim of its own, and each but the last was cut short."""
    cut_short = sum(attempt.outcome != "completed" for attempt in client.inspect(task_id).attempts)
    return len(set(fences)) == len(fences) <= cut_short + 1
