"""A task's stored steps, as users see them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from operator import methodcaller

from dibs.client import reading
from dibs.client.session import StoreSession
from dibs.core import codec, validation
from dibs.core.model import StepInfo, StepPage, TaskError
from dibs.core.records import DUE_EDITED, FORKING, SECOND, Step
from dibs.core.step_info import read_info
from dibs.core.validation import moment
from dibs.errors import InvalidTask, TaskNotFound, shown
from dibs.stores.contract import PAGE_ROWS

_CURSOR = re.compile(r"[0-9]{1,17}:\w+:.+", re.DOTALL)


def stored(session: StoreSession, task_id: str, start: str = "", page: int = PAGE_ROWS) -> Iterator[Step]:
    """Yield the task's steps in order, with only one page in memory."""
    following: str | None = start
    while following is not None:
        _, steps, following = session.call(methodcaller("steps", task_id, following, page))
        yield from steps


def is_visible(step: Step) -> bool:
    """Whether the record means something to users, unlike those by which a run keeps track of itself."""
    return not step.name.startswith(("own:", "reached:", DUE_EDITED)) and step.name != FORKING


def users_name(step: Step) -> str:
    """Return the handler's name for it. The stored one is <kind>:<name>, or <how>:<try>:<kind>:<name>."""
    return step.name.split(":", 3 if step.name.startswith(("failed:", "trying:")) else 1)[-1]


def value_of(step: Step) -> bytes:
    """Return the step's JSON, where each task that an existing one answered for has that one's id."""
    data = step.value
    for proposed_id, holder in step.aliases.items():
        data = data.replace(proposed_id.encode(), holder.encode())
    return data


def step_info(step: Step) -> StepInfo | None:
    if not is_visible(step):
        return None
    kind, value, run = step.name.partition(":")[0], codec.decode_or_none(value_of(step)), read_info(step.info)
    error = TaskError(*run.error) if run and run.error else None
    if kind == "signal" and not step.value:
        kind = "timeout"
    elif kind == "trying":
        value = None
    elif kind == "failed":
        value = {key: value.get(key, "") for key in ("type", "message")} if isinstance(value, dict) else None
        error = error or (TaskError(**value) if value else None)
    return StepInfo(
        name=users_name(step),
        kind=kind,
        at=moment(step.at),
        value=value,
        started_at=moment(max(step.at - run.duration, 0)) if run else None,
        duration=run.duration / SECOND if run else None,
        tries=run.tries if run else 1,
        error=error,
        cursor=step.cursor,
    )


def step_page(session: StoreSession, task_id: str, after: str | None, limit: int) -> StepPage:
    start = "" if after is None else _cursor_of(session, task_id, validation.text("after", after, 2_000))
    infos = map(step_info, stored(session, task_id, start, min(limit + 1, PAGE_ROWS)))
    found = list(islice(filter(None, infos), limit + 1))
    if not found and reading.statuses(session, [task_id]) == [None]:
        raise TaskNotFound(task_id)
    return StepPage(found[:limit], found[limit - 1].cursor if found[limit:] else None)


def _cursor_of(session: StoreSession, task_id: str, after: str) -> str:
    if _CURSOR.fullmatch(after):
        return after
    cursors = [s.cursor for s in stored(session, task_id) if is_visible(s) and users_name(s) == after]
    if cursors:
        return cursors[-1]
    if reading.statuses(session, [task_id]) == [None]:
        raise TaskNotFound(task_id)
    raise InvalidTask(f"after: {shown(after)} is neither a cursor nor the name of a stored step")
