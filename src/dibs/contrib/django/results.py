"""A stored task as Django's `TaskResult`."""

from __future__ import annotations

import builtins
import contextlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from dibs import Attempt, Status, Task, TaskError
from dibs.contrib.django.interface import InvalidTask, base, normalize_json

_STATUSES = {
    **dict.fromkeys((Status.WAITING, Status.QUEUED, Status.RETRY_SCHEDULED), "READY"),
    Status.RUNNING: "RUNNING",
    Status.COMPLETED: "SUCCESSFUL",
    **dict.fromkeys((Status.DEAD_LETTER, Status.CANCELLED, Status.UPSTREAM_FAILED), "FAILED"),
}
_USED_NO_ATTEMPT = ("released", "suspended")


def to_json(value: Any) -> Any:
    """Return the value as Django's other backends store it, where JSON makes a string of every key."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("two keys of one dict are the same string in JSON; make all its keys strings")
        return found

    return json.loads(json.dumps(normalize_json(value)), object_pairs_hook=unambiguous)


def amend(result: Any, **fields: Any) -> Any:
    """Set fields of a frozen `TaskResult`, in the way that Django's own backends do."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def unstored(task: Any, task_id: str, alias: str, args: Any, kwargs: Any) -> Any:
    times = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    status = base.TaskResultStatus.READY
    return base.TaskResult(
        task=task,
        id=task_id,
        status=status,
        args=args,
        kwargs=kwargs,
        backend=alias,
        errors=[],
        worker_ids=[],
        **times,
    )


def stored(declared: Any, alias: str, task: Task, attempts: Sequence[Attempt]) -> Any:
    if (declared.priority, declared.queue_name, declared.backend) != (task.priority, task.queue, alias):
        # Another producer may have given it a priority or a queue that Django would refuse.
        with contextlib.suppress(InvalidTask):
            declared = declared.using(priority=task.priority, queue_name=task.queue, backend=alias)
    payload = task.payload if isinstance(task.payload, dict) else {}
    result = unstored(declared, task.id, alias, payload.get("args", []), payload.get("kwargs", {}))
    status = base.TaskResultStatus(_STATUSES[task.status])
    errors = [attempt.error for attempt in attempts if attempt.error]
    if status == "FAILED" and task.error and task.error not in errors[-1:]:
        errors.append(task.error)
    return amend(
        result,
        status=status,
        enqueued_at=local(task.created_at),
        started_at=local(attempts[0].started_at if attempts else None),
        last_attempted_at=local(attempts[-1].started_at if attempts else None),
        finished_at=local(task.finished_at),
        errors=[error_of(error) for error in errors],
        worker_ids=[attempt.worker for attempt in attempts if attempt.outcome not in _USED_NO_ATTEMPT],
        _return_value=task.result,
    )


def local(instant: datetime | None) -> datetime | None:
    return instant if instant is None or settings.USE_TZ else timezone.make_naive(instant)


def error_of(error: TaskError) -> Any:
    """Convert to Django's `TaskError`. The class's module is read from the traceback, if there is one."""
    name = re.escape(error.type)
    paths = re.findall(rf"^[ |]*((?:[\w<>]+\.)*){name}(?::|$)", error.traceback or "", re.MULTILINE)
    if paths and paths[-1]:
        path = paths[-1] + error.type
    elif isinstance(kind := getattr(builtins, error.type, None), type) and issubclass(kind, BaseException):
        path = f"builtins.{error.type}"
    else:
        path = "dibs.errors.TaskFailed"
    return base.TaskError(exception_class_path=path, traceback=error.traceback or str(error))
