"""Enqueueing by name: checking and encoding `NewTask` objects, and then storing them."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import force_setattr

from dibs.client import views
from dibs.client.collector import MAX_BYTES, Collector, open_collector, size_of
from dibs.client.enlisting import enlist
from dibs.client.results import inherited
from dibs.client.sending import send
from dibs.client.session import StoreSession
from dibs.core import building, validation
from dibs.core.ids import derive, digest, new_ids
from dibs.core.model import Task
from dibs.core.options import MAX_BATCH, NewTask
from dibs.core.records import InsertParams
from dibs.errors import InvalidTask, shown


class Submission(NamedTuple):
    """The checked and encoded tasks of one enqueue call, with the caller's connection if it gave one."""

    inserts: list[InsertParams]
    connection: Any


def prepare(
    session: StoreSession, tasks: Iterable[NewTask], connection: Any = None, request_id: str | None = None
) -> Submission:
    """Check and encode the tasks. This does not call the store."""
    if not isinstance(tasks, Iterable):
        raise InvalidTask(f"tasks: expected a list of dibs.NewTask objects, got {shown(tasks)}")
    given, made, limit, passed_on = list(tasks), [], session.max_payload, inherited(session)
    hooks = session.header_hooks
    for task, task_id in zip(given, new_ids(len(given)), strict=True):
        if not isinstance(task, NewTask):
            raise InvalidTask(f"tasks: expected dibs.NewTask objects, got {shown(task)}")
        if (theirs := task._options.connection) is not None:
            if connection is not None and connection is not theirs:
                raise InvalidTask("connection: the tasks of one call must share one connection")
            connection = theirs
        payload, outputs = building.encode_payload(task.name, task.payload, limit)
        meta = session.meta(task.name, task._options.queue)
        made.append(
            building.insert_params(
                task.name, payload, task._options, outputs, meta, task._defaults, task_id, passed_on, hooks
            )
        )
    if request_id is not None and made[0].digest is None:
        made[0].id = derive("request", made[0].name, validation.text("request_id", request_id))
        made[0].digest = digest(made[0].payload)
    return Submission(made, connection)


def collected(session: StoreSession, wanted: Submission) -> list[Task] | None:
    """Hand the tasks to an open batch or step, and return them. Return None if no batch or step is open."""
    collector = open_collector(session)
    if collector is None:
        return None
    collector.add(wanted.inserts, wanted.connection)
    tasks = views.new_tasks(wanted.inserts, [None] * len(wanted.inserts), time.time_ns() // 1_000)
    _correct_ids(collector, wanted.inserts, tasks)
    return tasks


def enlisted(session: StoreSession, wanted: Submission) -> list[Task] | None:
    """Hand the tasks to a framework's open transaction, and return them. Return None if none is open."""
    tasks: list[Task] = []
    for part in parts(wanted.inserts):
        taken = enlist(session, part, wanted.connection, by_name=True)
        if taken is None:
            return None
        made = views.new_tasks(part, taken.stored.records, taken.stored.now)
        _correct_ids(taken.ids, part, made)
        tasks += made
    return tasks


def _correct_ids(collector: Collector, inserts: list[InsertParams], tasks: list[Task]) -> None:
    for params, task in zip(inserts, tasks, strict=True):
        # A Task is frozen, but the caller already has this one by the time that its final id is known.
        collector.on_duplicate(params, functools.partial(force_setattr, task, "id"))


def submit(session: StoreSession, wanted: Submission) -> list[Task]:
    """Store the tasks, or hand them to an open transaction, batch or step, and return them."""
    if session.framework and (taken := enlisted(session, wanted)):
        return taken
    return submit_outside_transaction(session, wanted)


def submit_outside_transaction(session: StoreSession, wanted: Submission) -> list[Task]:
    tasks = collected(session, wanted)
    if tasks is None:
        tasks = []
        for part in parts(wanted.inserts):
            stored = send(session, part, wanted.connection)
            tasks += views.new_tasks(part, stored.records, stored.now)
    return tasks


def parts(tasks: list[InsertParams]) -> Iterator[list[InsertParams]]:
    """Split the tasks into lists that each fit in one store call."""
    if len(tasks) <= MAX_BATCH and size_of(tasks) <= MAX_BYTES:
        yield from filter(None, [tasks])
        return
    start = size = 0
    for at, params in enumerate(tasks):
        size += (own := size_of([params]))
        if at > start and (size > MAX_BYTES or at - start == MAX_BATCH):
            yield tasks[start:at]
            start, size = at, own
    if tasks:
        yield tasks[start:]
