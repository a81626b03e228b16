"""`DibsBackend`: Django's tasks, kept in a dibs store."""

from __future__ import annotations

from typing import Any, ParamSpec, TypeVar

from asgiref.sync import sync_to_async

import dibs
from dibs.app import introspection
from dibs.client import admin
from dibs.contrib.django import config, declared, framework, results, running
from dibs.contrib.django.interface import BaseTaskBackend, InvalidTask, Task, TaskResult, exceptions, signals
from dibs.errors import shown

P = ParamSpec("P")
R = TypeVar("R")


class DibsBackend(BaseTaskBackend):
    """A backend for Django's Tasks interface. Name it in the `TASKS` setting, and Django creates it.

    Raises `ImproperlyConfigured` if one of its `OPTIONS` is unknown or refused.
    """

    task_class = declared.DibsTask
    """Django's `Task`, with the options of dibs as further fields."""
    supports_defer = True
    """A task may have `run_after`."""
    supports_async_task = True
    """A task may be an `async def`."""
    supports_get_result = True
    """Any process can read a result, for as long as its task is kept."""
    supports_priority = True
    """A task may have a `priority`."""

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        given = config.parse(alias, params)
        self._framework = framework.of(alias)
        self._framework.use(given)
        self.dibs_app: dibs.App = self._framework.app
        """The `dibs.App` that all of this alias's backends share."""

    @property
    def client(self) -> dibs.Client:
        """The store's client, for what Django's interface lacks: cancelling, replaying and pausing."""
        return self.dibs_app.client

    def load_app(self) -> dibs.App:
        """Import the project's tasks, and return the app with a handler for each."""
        self._framework.load()
        return self.dibs_app

    def validate_task(self, task: Task[..., Any]) -> None:
        """Check a task as it is declared or enqueued. Raises Django's `InvalidTask` if it is refused."""
        super().validate_task(task)
        try:
            template = admin.TaskTemplate(task.module_path, **running.options_of(self._framework, task))
            if unknown := sorted(template.key_arguments - {"kwargs"}):
                raise dibs.InvalidTask(
                    f"a key can name only keyword arguments; write {{kwargs.{unknown[0]}}}"
                )
            introspection.retry_predicate(getattr(task, "retry_on", None))  # This checks the option.
            running.register(self._framework, task)
        except dibs.InvalidTask as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        """Check the task now, store it if the open transactions commit, and return its `TaskResult`.

        Raises Django's `InvalidTask` for a bad option, and `dibs.InvalidTask` for a bad payload. Without
        `DATABASE`, a store's error, such as `dibs.KeyConflict`, is raised by the open transaction's commit.
        """
        result, unsent = self._enlist(task, args, kwargs)
        if unsent:
            self._announce(result, unsent.store())
        return result

    async def aenqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        """Do what `enqueue` does, and return or raise the same.

        Outside a transaction the store is called on dibs's own threads, so that an outage does not hold up
        the ORM's.
        """
        result, unsent = await sync_to_async(self._enlist)(task, args, kwargs)
        if unsent:
            stored = await admin.call_in_thread(self.client, unsent.store)
            await sync_to_async(self._announce)(result, stored)
        return result

    def _enlist(
        self, task: Task[P, R], args: Any, kwargs: Any
    ) -> tuple[TaskResult[P, R], admin.PreparedTask | None]:
        """Return the result, and the task too unless a transaction, a batch or a step has taken it."""
        self.validate_task(task)
        payload = {"args": results.to_json(args), "kwargs": results.to_json(kwargs)}
        options = running.options_of(self._framework, task)
        prepared = admin.PreparedTask(self.client, dibs.NewTask(task.module_path, payload, **options))
        result = results.unstored(task, prepared.id, self.alias, **payload)

        def set_id(task_id: str) -> None:
            results.amend(result, id=task_id)

        def taken(stored: dibs.Task) -> None:
            self._framework.after_commit(lambda: self._announce(result, stored, keep_id=True))

        return result, None if prepared.enlist(set_id, taken) else prepared

    def _announce(self, result: Any, stored: dibs.Task, keep_id: bool = False) -> None:
        results.amend(
            result, id=result.id if keep_id else stored.id, enqueued_at=results.local(stored.created_at)
        )
        signals.task_enqueued.send(type(self), task_result=result)

    async def aget_result(self, result_id: str) -> TaskResult[..., Any]:
        """Do what `get_result` does on one of dibs's threads, and return or raise the same."""
        return await admin.call_in_thread(self.client, self.get_result, result_id)

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        """Return the `TaskResult` of the task with this id.

        Raises `TaskResultDoesNotExist` if the task is not kept, or if this project does not declare it.
        """
        try:
            found = self.client.inspect(result_id)
        except dibs.TaskNotFound as error:
            raise exceptions.TaskResultDoesNotExist(str(error)) from None
        name = found.task.name
        if name not in declared.known:
            declared.discover(self._framework.config.modules)
        if name not in declared.known:
            raise exceptions.TaskResultDoesNotExist(
                f"task {result_id} is named {shown(name)}, which this project does not declare; "
                "if it should, add its module to the option MODULES"
            )
        result: TaskResult[..., Any] = results.stored(
            declared.known[name], self.alias, found.task, found.attempts
        )
        return result
