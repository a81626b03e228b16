"""Changing a stored task's payload, due time, priority or queue."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from dibs.client import history, results
from dibs.client.session import StoreSession
from dibs.core import building, codec, options, validation
from dibs.core.ids import derive, new_id
from dibs.core.records import DUE_EDITED, SECOND, Edit, Record, Status, Verdict
from dibs.core.task_spec import spec_or_default
from dibs.core.validation import Duration
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, shown


def checked(
    task_id: str,
    run_at: datetime | None,
    delay: Duration | None,
    priority: int | None,
    queue: str | None,
    request_id: str | None,
) -> Edit:
    """Return an edit that has yet to get its payload and note."""
    if run_at is not None and delay is not None:
        raise InvalidTask("delay: give delay or run_at, not both")
    options_given = {"run_at": run_at, "delay": delay, "priority": priority, "queue": queue}
    resolved = options.resolve(options_given)
    fields = {name: getattr(resolved, name) for name, value in options_given.items() if value is not None}
    request = new_id() if request_id is None else derive("edit", task_id, request_id)
    return Edit(request, task_id, b"", **fields)


def edit(session: StoreSession, wanted: Edit, payload: Mapping[str, Any] | None) -> Record:
    task_id, has_time = wanted.task_id, (wanted.run_at, wanted.delay) != (None, None)
    if payload is None and not has_time and (wanted.priority, wanted.queue) == (None, None):
        raise InvalidTask("edit: give at least one of payload, run_at, delay, priority and queue")
    before = results.record(session, task_id, slim=payload is None)
    if payload is not None:
        wanted.payload, _ = new_payload(session, before, payload)
    wanted.note = _note(before, wanted)
    if has_time and _is_suspended_in(before, "step:"):
        # The step has its own record of the backoff, which the resumed run would otherwise wait out.
        session.call(lambda store: store.signal(task_id, DUE_EDITED + wanted.request, b"null"))
    verdict = session.call(lambda store: store.edit(wanted))
    if verdict is Verdict.MISSING:
        raise TaskNotFound(task_id)
    after = results.record(session, task_id)
    if verdict is Verdict.OK:
        return after
    if verdict is Verdict.CONFLICT:
        cause = "it has ended, so it has no due time; replay it to run it again"
    elif after.status is Status.COMPLETED:
        cause = "it has completed; fork it to run a changed copy"
    else:
        cause = "it is running; cancel it, edit it and replay it, or wait for the attempt to end"
    raise InvalidState(f"cannot edit task {task_id}: {cause}")


def new_payload(session: StoreSession, task: Record, payload: Mapping[str, Any]) -> tuple[bytes, bool]:
    """Encode a payload that is to replace the task's. Also return whether it holds a parent's `.output`."""
    if not (isinstance(payload, Mapping) and all(isinstance(name, str) for name in payload)):
        raise InvalidTask(
            f"payload: expected a dict of the handler's keyword arguments, got {shown(payload)}"
        )
    # A worker fills in outputs only for a task that was enqueued with some.
    parents = set(task.after) if spec_or_default(task.spec).outputs else set()
    if parents:
        # `Task.payload` shows each placeholder as JSON, and an edited copy of it must keep them. The encoder
        # refuses what is nested too deeply for this.
        with contextlib.suppress(RecursionError):
            payload = {name: codec.with_placeholders(value, parents) for name, value in payload.items()}
    if encode := session.payload_encoders.get(task.name):
        data, outputs = encode(payload)
    else:
        data, outputs = building.encode_payload(task.name, payload, session.max_payload)
    if foreign := set(outputs) - parents:
        raise InvalidTask(
            f"payload: it cannot take the .output of task {min(foreign)}, since task {task.id} was not "
            "enqueued with that; pass the result itself"
        )
    return data, bool(outputs)


def _is_suspended_in(task: Record, kind: str) -> bool:
    return task.status is Status.QUEUED and (task.awaits or "").startswith(kind)


def _note(task: Record, wanted: Edit) -> bytes:
    """Return the line for the task's history. It names arguments, but not values, which may be secrets."""
    parts: list[str] = []
    data: dict[str, Any] = {}
    if wanted.payload is not None:
        old, new = codec.decode_or_none(task.payload), codec.decode(wanted.payload)
        old = old if isinstance(old, dict) else {}
        data["arguments"] = [name for name in old | new if old.get(name, ...) != new.get(name, ...)]
        parts.append(f"payload ({', '.join(data['arguments']) or 'as it was'})")
    for field in ("priority", "queue"):
        if (value := getattr(wanted, field)) is not None:
            data[field] = value
            parts.append(f"{field} from {getattr(task, field)} to {value}")
    if wanted.run_at is not None:
        data["run_at"] = validation.moment(wanted.run_at).isoformat()
        parts.append(f"due at {data['run_at']}")
    elif wanted.delay is not None:
        data["delay"] = wanted.delay / SECOND
        parts.append(f"due in {data['delay']:,.10g} s" if wanted.delay else "due now")
    if data.keys() & {"run_at", "delay"} and _is_suspended_in(task, "sleep:"):
        parts[-1] += ", though its handler sleeps for at least as long as it asked to"
    return history.encode_line(f"edited: {'; '.join(parts)}", "info", data)
