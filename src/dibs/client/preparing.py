"""Checking tasks well before they are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from dibs.client import producing, views
from dibs.client.collector import open_collector
from dibs.client.enlisting import enlist
from dibs.client.sync import Client
from dibs.core import building, options, templates
from dibs.core.ids import derive, keyed_id, new_origin
from dibs.core.model import Task
from dibs.core.options import NewTask, Options
from dibs.errors import InvalidTask, shown


class PreparedTask:
    """A task that is checked and given its id now, and stored later, such as when a transaction commits.

    Tasks with the same `request_id` are stored once. `task_id` chooses the id of a task that has no `key`,
    for a framework that makes its own: up to 64 ASCII letters and digits. If a task with that id is kept, it
    answers for this one. Raises `InvalidTask` as `Client.enqueue` does.
    """

    def __init__(
        self, client: Client, task: NewTask, *, request_id: str | None = None, task_id: str | None = None
    ) -> None:
        self._session = client._session
        self._submission = producing.prepare(self._session, [task], request_id=request_id)
        (params,) = self._submission.inserts
        if task_id is not None:
            if not (isinstance(task_id, str) and options.is_id(task_id)):
                raise InvalidTask(f"task_id: expected up to 64 letters and digits, got {shown(task_id)}")
            if params.digest is not None:
                raise InvalidTask("task_id: a key or a request_id decides the id, so give only one of them")
            params.id, params.digest, params.origin = task_id, derive("chosen id"), new_origin()
        self.id: str = params.id
        """The id that the task will have, unless another answers for it by `unique` or `debounce`."""

    def store(self) -> Task:
        """Enqueue the task, and return it as `Client.enqueue` does."""
        return producing.submit(self._session, self._submission)[0]

    def enlist(self, set_id: Callable[[str], None], then: Callable[[Task], None]) -> bool:
        """Hand the task to the `Framework`'s open transaction, or to an open batch or step.

        Returns False, with nothing done, if there is none. `then` is given the task once it has been sent to
        the store. Before that, `set_id` is called if an existing task turns out to answer for it.
        """
        inserts, connection = self._submission
        if taken := enlist(self._session, inserts, connection):
            if holder := taken.stored.records[0]:
                set_id(holder.id)
            taken.ids.on_duplicate(inserts[0], set_id)
            taken.then(lambda: then(views.new_tasks(inserts, taken.stored.records, taken.stored.now)[0]))
        elif collector := open_collector(self._session):
            (task,) = producing.submit_outside_transaction(self._session, self._submission)
            collector.on_duplicate(inserts[0], set_id)
            collector.when_stored(inserts[0], lambda: then(task))
        else:
            return False
        return True


class TaskTemplate:
    """A name and options that are checked once, for many tasks that differ only in payload and key.

    Raises `InvalidTask` if the name or an option is refused.
    """

    def __init__(self, name: str, **given: Unpack[Options]) -> None:
        self._options = NewTask(name, **given)._options
        self._name = name
        self._defaults: Mapping[str, Any] | None = None

    @property
    def queue(self) -> str:
        """The queue of its tasks."""
        return self._options.queue

    @property
    def key(self) -> str | None:
        """The `key` of the tasks that are given none of their own."""
        return self._options.key

    @property
    def unique(self) -> str | None:
        """The unique string of its tasks."""
        return self._options.unique

    @property
    def is_debounced(self) -> bool:
        """Whether its tasks have the `debounce` option."""
        return self._options.debounce is not None

    @property
    def key_arguments(self) -> set[str]:
        """The arguments that its `fair`, `order`, `debounce` and `tags` name."""
        keys = self._options.key_templates()
        return {name for option, template in keys for name in templates.arguments(option, template)}

    @property
    def after(self) -> tuple[str, ...]:
        """The ids of the tasks that its tasks run after."""
        return self._options.after

    def id_for(self, key: str) -> str:
        """Return the id of the task that has this `key`, whether or not it is stored."""
        return keyed_id(self._name, key)

    def new_task(self, payload: Mapping[str, Any], key: str | None = None) -> NewTask:
        """Return a task for `Client.enqueue_many`. Raises `InvalidTask` if the key is refused."""
        task = NewTask(self._name, payload)
        task._options = self._options if key is None else options.resolve({"key": key}, self._options)
        task._defaults = self._defaults
        return task

    def check(self, client: Client, payload: Mapping[str, Any], key: str | None = None) -> bytes:
        """Return the payload's JSON, or raise `InvalidTask` if the client would refuse the task.

        Neither the store nor an enqueue hook is called.
        """
        data, _ = building.encode_payload(self._name, payload, client._session.max_payload)
        # This fills the task's key templates, which fails if the payload lacks an argument.
        building.insert_params(
            self._name, data, self.new_task(payload, key)._options, defaults=self._defaults
        )
        return data
