"""Chords. Each has a channel, which holds its size and the result of each member that has ended.

A member publishes its result in the step that ends its run, and enqueues the task `dibs.celery.join` there
too. That task is debounced, so one runs at a time for each chord, and one always runs after the last member.
It sends the body in a step, together with a message which says that it has.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import msgspec
from celery import maybe_signature, states
from celery.app.task import Context as Request
from celery.exceptions import ChordError
from celery.result import GroupResult, allow_join_result, result_from_tuple
from celery.utils.functional import _regen
from msgspec import Struct

import dibs
from dibs.client import admin
from dibs.contrib.celery.current import Run, current_run, write
from dibs.contrib.celery.values import dibs_id, pack, unpack

log = logging.getLogger("dibs.celery")

JOIN = "dibs.celery.join"
_ONE_AT_A_TIME = dibs.Debounce("{chord}", quiet=0)
_KEEP = timedelta(days=7)


def _channel(chord: str) -> str:
    return f"celery:chord:{chord}"


def _keep(app: Any) -> float:
    keep = app.conf.get("result_chord_expires") or _KEEP
    return keep.total_seconds() if isinstance(keep, timedelta) else float(keep)


def publish(app: Any, group_id: str, event: dict[str, Any]) -> None:
    channel, packed = _channel(dibs_id(group_id)), app.backend.packed(event)
    write(app, functools.partial(app.dibs.client.publish, channel, packed, _keep(app)))


def record_shape(app: Any, group_id: str, results: Any) -> None:
    """Keep the header's structure if it has groups within it, whose results the body gets as lists."""
    # A header that is a generator must not be used up here.
    if not isinstance(results, _regen) and any(isinstance(one, GroupResult) for one in results):
        publish(app, group_id, {"shape": app.GroupResult(group_id, results).as_tuple()})


def record_part(app: Any, request: Any, state: str, result: Any) -> None:
    """Record that a member has ended, and have the chord looked at."""
    if not (request.group and request.id):
        return
    part = {"id": request.id, "index": request.group_index, "state": state, "result": result}
    priority = (request.delivery_info or {}).get("priority")
    publish(app, request.group, part | {"root_id": request.root_id, "priority": priority})
    run = current_run(app)
    # The member's queue is one that some worker is known to serve.
    queue = run.ctx.queue if run else app.conf.task_default_queue
    join = app.dibs.handlers[JOIN].using(queue=queue, debounce=_ONE_AT_A_TIME, keep=app.retention)
    body = pack(dict(request.chord), app.conf.task_serializer)
    write(app, functools.partial(join.enqueue, chord=dibs_id(request.group), body=body))


class _Count(Struct):
    """How far the chord's channel has been read, so that each join reads only what is new."""

    cursor: str | None = None
    size: int | None = None
    parts: int = 0


def _events(app: Any, chord: str, after: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    while page := app.dibs.client.read(_channel(chord), after=after, limit=1_000):
        after = page[-1].cursor
        yield from ((one.cursor, unpack(one.value, app.accepted_content)) for one in page)


def _may_be_complete(app: Any, chord: str) -> bool:
    """Count the members that have ended. One that ran twice counts twice here."""
    client, key = app.dibs.client, f"celery:count:{chord}"
    kept = admin.get_value(client, key)
    count = msgspec.json.decode(kept, type=_Count) if kept else _Count()
    for cursor, event in _events(app, chord, count.cursor):
        count.cursor, count.size = cursor, event.get("size", count.size)
        count.parts += "state" in event
    if count.size is not None and count.parts >= count.size:
        return True
    admin.put_value(client, key, msgspec.json.encode(count), _keep(app))
    return False


def join(app: Any, chord: str, body: Any) -> None:
    """Send the chord's body if all of its members have succeeded, or fail it if they have all ended."""
    if not _may_be_complete(app, chord):
        return
    size, shape, has_failed = None, None, False
    added: set[str] = set()
    parts: dict[str, dict[str, Any]] = {}
    last: dict[str, Any] = {}
    for _, event in _events(app, chord, None):
        if "sent" in event:  # Whatever follows belongs to another use of the same frozen chord.
            size, shape, has_failed, added, parts = None, None, False, set(), {}
        size, shape = event.get("size", size), event.get("shape", shape)
        has_failed |= "failed" in event
        if "added" in event:
            added.add(event["added"])
        if "state" in event:
            parts[event["id"]] = last = event
    if size is None or not parts or len(parts) < size + len(added):
        return
    callback = maybe_signature(unpack(body, app.accepted_content), app=app)
    ordered = sorted(parts.values(), key=lambda part: (part["index"] is None, part["index"] or 0))
    with Run(app, dibs.context(), None) as run:
        # Celery sends the body from the member that ends last, which so becomes its parent.
        request = Request(
            id=last["id"], root_id=last["root_id"], delivery_info={"priority": last["priority"]}
        )
        run.parent = SimpleNamespace(request=request, add_trail=lambda result: result)
        try:
            callback.delay(_results(app, ordered, shape))
            publish(app, chord, {"sent": True})
        except dibs.StoreUnavailable:
            raise
        except Exception as error:
            # After the replay of one failed member, another may still be failed. Errbacks are called once.
            if has_failed:
                return
            log.warning("the body of chord %s does not run: %r", chord, error)
            run.drop_held()
            cause = error if isinstance(error, ChordError) else ChordError(f"Callback error: {error!r}")
            app.backend.chord_error_from_stack(callback, cause)
            publish(app, chord, {"failed": True})
        run.store("send")


def _results(app: Any, parts: list[dict[str, Any]], shape: Any) -> list[Any]:
    for part in parts:
        if part["state"] in states.PROPAGATE_STATES:
            cause = app.backend.exception_to_python(part["result"])
            raise ChordError(f"Dependency {part['id']} raised {cause!r}") from cause
    if shape is None:
        return [part["result"] for part in parts]
    by_id = {part["id"]: part["result"] for part in parts}

    def fill(result: Any) -> Any:
        if isinstance(result, GroupResult):
            return [fill(one) for one in result.results]
        if result.id in by_id:
            return by_id[result.id]
        with allow_join_result():
            return result.get(timeout=app.conf.result_chord_join_timeout)

    return list(fill(result_from_tuple(shape, app)))
