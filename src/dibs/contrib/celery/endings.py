"""Reading how a task's run ended, from what dibs has stored."""

from __future__ import annotations

import re

from celery.exceptions import TimeLimitExceeded, WorkerLostError

import dibs
from dibs.contrib.celery.current import DONE, FAILED


def ending_step(client: dibs.Client, task: dibs.Task) -> dibs.StepInfo | None:
    """Return the step in which the task's latest run stored its result or its failure, if it got that far."""
    found, cursor = None, None
    while True:
        try:
            page = client.steps(task.id, cursor, limit=1_000)
        except dibs.TaskNotFound:
            return None
        for step in page:
            # A replay keeps the steps, so the failure may be that of an earlier run.
            is_recent = task.started_at is not None and step.at >= task.started_at
            if step.name == DONE or (step.name.startswith(FAILED) and is_recent):
                found = step
        if (cursor := page.cursor) is None or len(page) == 0:
            return found


def is_timeout(error: dibs.TaskError) -> bool:
    """Whether the worker stopped the task at its hard time limit. A raised error has a traceback."""
    return error.type == "TimeoutError" and error.traceback is None


def as_exception(error: dibs.TaskError) -> Exception:
    """Return what Celery calls an ending that the task's own code did not see."""
    made: Exception = WorkerLostError(str(error))
    if is_timeout(error):
        limit = re.search(r"of (\S+) s", error.message)
        made = TimeLimitExceeded(float(limit[1]) if limit else error.message)
    return made
