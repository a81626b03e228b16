"""Forking: a new task that starts with some of another's steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, takewhile
from operator import methodcaller
from typing import Any

import msgspec
from msgspec.structs import replace

from dibs.client import changes, editing, reading, results, steps
from dibs.client.claims import require
from dibs.client.session import StoreSession
from dibs.core import codec, validation
from dibs.core.ids import derive, new_id
from dibs.core.records import (
    FORKING,
    SIGNAL,
    TAG,
    Action,
    Bundle,
    Change,
    Place,
    Record,
    Status,
    Step,
    Verdict,
)
from dibs.core.step_info import is_bookkeeping
from dibs.core.task_spec import spec_or_default
from dibs.core.writes import NewStep, Write, WriteBatch
from dibs.errors import InvalidState, InvalidTask, shown
from dibs.stores.contract import PAGE_BYTES, PAGE_ROWS

_LASTING = ("step:", "sleep:")
_FEW_STEPS = 16


class _OriginalChanged(Exception):
    """The original no longer has the run that the fork began to copy."""


def fork(
    session: StoreSession,
    task_id: str,
    from_step: str | None,
    payload: Mapping[str, Any] | None,
    values: Mapping[str, Any] | None,
    request_id: str | None,
) -> Record:
    """Store the fork as a task that waits for a signal, copy the steps to it, and send that signal."""
    original = results.record(session, task_id)
    replacements = _encoded(values, session.max_result)
    fork_id = new_id() if request_id is None else derive("fork", task_id, request_id)
    record = _first_record(session, original, fork_id, payload)
    if from_step is not None or replacements:
        _check_names(session, task_id, from_step, replacements)

    (verdict,) = session.call(lambda store: store.load([Bundle(record)]))
    if verdict is Verdict.SKIPPED:  # An earlier call with this request id may not have finished.
        record = results.record(session, fork_id)
    if record.awaits == FORKING:
        copies = (_copy(step, replacements) for step in _kept(steps.stored(session, task_id), from_step))
        try:
            _write(session, fork_id, _verified(session, original, record, _pages(copies)))
        except _OriginalChanged:
            return _give_up(session, task_id, fork_id)
        changes.signal(session, fork_id, FORKING.removeprefix(SIGNAL), b"null")
    return reading.fetch(session, [fork_id])[0] or record


def _encoded(values: Mapping[str, Any] | None, limit: int) -> dict[str, bytes]:
    if values is not None and not isinstance(values, Mapping):
        raise InvalidTask(f"steps: expected a dict from step names to values, got {shown(values)}")
    return {
        validation.text("steps", name): codec.JSON_FORM.encode(value, f"value of step {name!r}", limit)
        for name, value in (values or {}).items()
    }


def _first_record(
    session: StoreSession, original: Record, fork_id: str, payload: Mapping[str, Any] | None
) -> Record:
    spec, data = replace(spec_or_default(original.spec), key=None, root=None), original.payload
    if payload is not None:
        data, has_outputs = editing.new_payload(session, original, payload)
        spec = replace(spec, outputs=has_outputs)
    now, _, _ = session.call(lambda store: store.steps(fork_id, limit=1))
    return Record(
        id=fork_id,
        seq=0,
        name=original.name,
        queue=original.queue,
        status=Status.WAITING,
        place=Place.BLOCKED,
        awaits=FORKING,
        priority=original.priority,
        run_at=now,
        created_at=now,
        max_attempts=original.max_attempts,
        keep=original.keep,
        after=_parents(session, original, needed=spec.outputs),
        runs_after_failure=original.runs_after_failure,
        limits=original.limits,
        cost=original.cost,
        spec=msgspec.json.encode(spec),
        payload=data,
        fair=original.fair,
        fair_hash=original.fair_hash,
        order=original.order,
        order_skips_dead=original.order_skips_dead,
        on_failure=original.on_failure,
        labels=tuple(TAG + tag for tag in spec.tags),
    )


def _parents(session: StoreSession, original: Record, *, needed: bool) -> tuple[str, ...]:
    """Return the parents that are still kept. A fork waits for none, so none may be in its way."""
    found = dict(zip(original.after, reading.statuses(session, original.after), strict=True))
    for parent, status in found.items():
        if status is None and needed:
            problem = "is no longer kept, and its result is an argument; give the fork a payload"
        elif status and not status.final:
            problem = "has not ended; wait for that one"
        elif status and status is not Status.COMPLETED and not original.runs_after_failure:
            problem = "has failed; replay that one"
        else:
            continue
        raise InvalidState(f"cannot fork task {original.id}: its parent {parent} {problem}")
    return tuple(parent for parent, status in found.items() if status)


def _kept(stored: Iterable[Step], from_step: str | None) -> Iterator[Step]:
    earlier = takewhile(lambda step: steps.users_name(step) != from_step, filter(steps.is_visible, stored))
    # A step that was between its tries starts again from its first.
    return (step for step in earlier if not is_bookkeeping(step.name))


def _check_names(
    session: StoreSession, task_id: str, from_step: str | None, replacements: dict[str, bytes]
) -> None:
    """Refuse a name that would have no effect, before anything is stored."""
    unused = {f"step:{name}": name for name in replacements}
    for step in filter(steps.is_visible, steps.stored(session, task_id)):
        if steps.users_name(step) == from_step:
            break
        unused.pop(step.name, None)
    else:
        if from_step is not None:
            raise InvalidTask(
                f"from_step: task {task_id} has no stored step {shown(from_step)}; `steps` lists those that "
                "it has. To run again from a step that never finished, leave from_step out"
            )
    if unused:
        where = "" if from_step is None else f" before {from_step!r}"
        raise InvalidTask(f"steps: task {task_id} has no stored step {min(unused.values())!r}{where}")


def _copy(step: Step, replacements: dict[str, bytes]) -> NewStep:
    kind, _, name = step.name.partition(":")
    value = replacements[name] if kind == "step" and name in replacements else steps.value_of(step)
    return NewStep(step.name, value, step.info, step.at)


def _verified(
    session: StoreSession, original: Record, copy: Record, pages: Iterable[list[NewStep]]
) -> Iterator[list[NewStep]]:
    """Yield each page once it is known to be of the run that the copy began with.

    A read of steps does not say which run they are of, so the original is looked at again after each page.
    That includes the end, since a run whose steps were dropped seems to have no more.
    """
    generation = spec_or_default(copy.spec).generation
    # A fresh replay changes neither seq nor generation, but it deletes a step that nothing else would.
    landmark = _first_lasting(steps.stored(session, copy.id, page=_FEW_STEPS)) if copy.seq else None
    for page in chain(pages, [[]]):
        landmark = landmark or _first_lasting(page)
        if landmark and landmark != _first_lasting(steps.stored(session, original.id, page=_FEW_STEPS)):
            raise _OriginalChanged
        (current,) = reading.fetch(session, [original.id], slim=True)
        # A task that is newer than its own copy was deleted, and enqueued again with the same key.
        if current is None or current.seq != original.seq or 0 < copy.seq < current.seq:
            raise _OriginalChanged
        if spec_or_default(current.spec).generation != generation:
            raise _OriginalChanged
        if page:
            yield page


def _first_lasting(some: Iterable[Step | NewStep]) -> tuple[str, int | None] | None:
    """Return the name and time of the first of these that stays for as long as its run does."""
    return next(((step.name, step.at) for step in some if step.name.startswith(_LASTING)), None)


def _give_up(session: StoreSession, task_id: str, fork_id: str) -> Record:
    """Delete the unfinished copy and raise, unless another call with the same request id has finished it."""
    if (copy := results.record(session, fork_id)).awaits != FORKING:
        return copy
    changes.send(session, Change(new_id(), Action.CANCEL, [fork_id], changes.cancellation(None)))
    changes.send(session, Change(new_id(), Action.DELETE, [fork_id]))
    raise InvalidState(
        f"cannot fork task {task_id}: it continued, was replayed afresh or was deleted while its steps were "
        "being copied; fork it again to copy what it has now"
    )


def _write(session: StoreSession, fork_id: str, pages: Iterable[list[NewStep]]) -> None:
    writer = new_id()
    for number, page in enumerate(pages, 1):
        batch = WriteBatch(writer, number, [Write(fork_id, None, steps=page)])
        _, (written,) = session.call(methodcaller("write", batch))
        if written.verdict is Verdict.WRONG_STATE:
            return  # Another call with the same request id has finished the copy, and the fork has started.
        require(written.verdict, fork_id)


def _pages(copies: Iterable[NewStep]) -> Iterator[list[NewStep]]:
    page: list[NewStep] = []
    size = 0
    for step in copies:
        page.append(step)
        size += len(step.value)
        if size >= PAGE_BYTES or len(page) >= PAGE_ROWS:
            yield page
            page, size = [], 0
    if page:
        yield page
