"""Cancelling, replaying, deleting and signalling tasks by id."""

from __future__ import annotations

from operator import methodcaller

from msgspec.structs import replace

from dibs.client.claims import finish_cascades, require
from dibs.client.reading import fetch
from dibs.client.session import StoreSession
from dibs.core import codec
from dibs.core.ids import derive, new_id
from dibs.core.model import TaskError
from dibs.core.records import BATCH_SIZE, SIGNAL, Action, Change, Record, Status, Verdict
from dibs.errors import InvalidState, InvalidTask, TaskNotFound, shown

REFUSALS = {
    Verdict.UNIQUE_TAKEN: "another unfinished task holds its unique string; wait for that one, or cancel it",
    Verdict.SUCCESSOR_PENDING: "a task with its debounce key is pending; let that one run, or cancel it",
    Verdict.NEEDED: "an unfinished task needs its present result; wait for that one, or cancel it",
    Verdict.PARENT_GONE: "a task that it runs after is no longer kept; enqueue the work again",
    Verdict.PARENT_FAILED: "a task that it runs after has failed; replay that one, and this one is revived",
}


def cancellation(reason: str | None) -> bytes:
    if reason is not None and not isinstance(reason, str):
        raise InvalidTask(f"reason: expected a string, got {shown(reason)}")
    return codec.encode_error(TaskError("Cancelled", reason or "no reason was given"))


def send(session: StoreSession, change: Change) -> list[Verdict]:
    """Return the verdict on each task. A store may answer only some, so the rest go in further calls."""
    verdicts: list[Verdict] = []
    request = change.request
    while ids := change.ids[len(verdicts) : len(verdicts) + BATCH_SIZE]:
        verdicts += session.call(methodcaller("change", replace(change, request=request, ids=ids)))
        request = new_id()
    return verdicts


def change_one(
    session: StoreSession, action: Action, task_id: str, error: bytes | None, request_id: str | None
) -> Record:
    request = new_id() if request_id is None else derive(action, task_id, request_id)
    (verdict,) = send(session, Change(request, action, [task_id], error))
    finish_cascades(session)
    (record,) = fetch(session, [task_id])
    if record is None:
        raise TaskNotFound(task_id)
    verb = "cancel" if action is Action.CANCEL else "replay"
    if verdict is Verdict.OK or (verb == "cancel" and record.status is Status.CANCELLED):
        return record
    if verdict is Verdict.SUCCESSOR_PENDING and record.order_position is not None:
        raise InvalidState(
            f"cannot replay task {task_id}: a task with its debounce key is pending, and this dead "
            f"letter blocks the order key {record.order!r}; delete it to let that one run, or cancel that one"
        )
    state = f"it is {record.status} already" if verb == "cancel" else f"it is {record.status}, not final"
    raise InvalidState(f"cannot {verb} task {task_id}: {REFUSALS.get(verdict, state)}")


def delete(session: StoreSession, task_id: str, request_id: str | None) -> None:
    request = new_id() if request_id is None else derive(Action.DELETE, task_id, request_id)
    (verdict,) = send(session, Change(request, Action.DELETE, [task_id]))
    if verdict is Verdict.MISSING:
        raise TaskNotFound(task_id)
    if verdict is Verdict.NEEDED:
        raise InvalidState(
            f"cannot delete task {task_id}: a task that runs after it may still need it; replay this one, "
            "or first delete its dependents, which `inspect` lists"
        )
    if verdict is not Verdict.OK:
        raise InvalidState(f"cannot delete task {task_id}: it has not ended; cancel it first")


def signal_value(session: StoreSession, name: str, value: object) -> bytes:
    what = f"value of signal {name!r}"
    # A repeated signal is recognised by its JSON, and two processes may list one set in different orders.
    if isinstance(value, set | frozenset):
        raise InvalidTask(f"{what} is a set, which has no order; send a sorted list")
    return codec.encode_sent(value, what, session.max_result)


def signal(session: StoreSession, task_id: str, name: str, value: bytes) -> None:
    request = new_id()
    verdict = session.call(lambda store: store.signal(task_id, SIGNAL + name, value, request))
    if verdict is Verdict.CONFLICT:
        raise InvalidState(
            f"task {task_id} already has another value for {name!r}, and a signal can be sent only once; "
            "send each value under a name of its own"
        )
    if verdict is Verdict.TIMED_OUT:
        raise InvalidState(
            f"task {task_id} can no longer receive {name!r}: its wait timed out; "
            "once it has ended, replay it with fresh=True to have it wait again"
        )
    if verdict is Verdict.WRONG_STATE:
        raise InvalidState(f"task {task_id} has ended, so it cannot receive {name!r}; replay it first")
    require(verdict, task_id)
