"""`DibsBackend`: Django's tasks, kept in a dibs store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections
from django.dispatch import receiver
from django.utils import timezone

import dibs
from dibs.client import admin
from dibs.contrib.django import declared, results, running
from dibs.contrib.django.interface import BaseTaskBackend, InvalidTask, exceptions, normalize_json, signals
from dibs.errors import shown

_STORE_OPTIONS = ("URL", "NAMESPACE", "MAX_PAYLOAD", "MAX_RESULT")
_OPTIONS = (
    *_STORE_OPTIONS,
    "MODULES",
    "ENQUEUE_ON_COMMIT",
    *(name.upper() for name in declared.TASK_OPTIONS),
)

# Django makes a backend for each thread; they share one app, and so its connections.
_apps: dict[str, dibs.App] = {}
_registering = threading.Lock()


@receiver(setting_changed)
def _forget_apps(*, setting: str, **_: object) -> None:
    while setting == "TASKS" and _apps:
        _apps.popitem()[1].close()


class DibsBackend(BaseTaskBackend):  # type: ignore[misc]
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
        where = f"TASKS[{alias!r}]['OPTIONS']"
        if unknown := [name for name in self.options if name not in _OPTIONS]:
            raise ImproperlyConfigured(f"{where}: {unknown[0]!r} is not one of {', '.join(_OPTIONS)}")
        self._defaults = {name: self.options.get(name.upper()) for name in declared.TASK_OPTIONS}
        url, namespace, max_payload, max_result = map(self.options.get, _STORE_OPTIONS)
        try:
            admin.TaskTemplate("defaults", **self._defaults)  # This checks the options.
            self._modules = _module_names(self.options.get("MODULES", ()))
            app = dibs.App(url, namespace=namespace, max_payload=max_payload, max_result=max_result)
        except dibs.InvalidTask as error:
            raise ImproperlyConfigured(f"{where}: {error}") from None
        self.dibs_app = _apps.setdefault(alias, app)
        """The `dibs.App` that all of this alias's backends share. `load_app` gives it its handlers."""

    @property
    def client(self) -> dibs.Client:
        """The store's client, for what Django's interface lacks: cancelling, replaying and pausing."""
        return self.dibs_app.client

    def load_app(self) -> dibs.App:
        """Import the project's tasks, and return the app with a handler for each."""
        declared.discover(self._modules)
        app = self.dibs_app
        with _registering:
            for name, task in list(declared.known.items()):
                if name not in app.handlers:
                    settings: dict[str, Any] = {
                        "isolate": getattr(task, "isolate", False),
                        "retry_on": getattr(task, "retry_on", None),
                    }
                    app.task(name=name, **settings, **self._options_of(task))(running.handler_for(self, task))
        return app

    def _options_of(self, task: Any) -> dict[str, Any]:
        own = {name: value for name in self._defaults if (value := getattr(task, name, None)) is not None}
        given = {name: value for name, value in self._defaults.items() if value is not None}
        return {**given, **own, "queue": task.queue_name, "priority": int(task.priority)}

    def validate_task(self, task: Any) -> None:
        """Check a task as it is declared or enqueued. Raises Django's `InvalidTask` if it is refused."""
        super().validate_task(task)
        try:
            template = admin.TaskTemplate(
                task.module_path, key=getattr(task, "key", None), **self._options_of(task)
            )
        except dibs.InvalidTask as error:
            raise InvalidTask(f"{task.module_path}: {error}") from None
        if unknown := sorted(template.key_arguments - {"kwargs"}):
            raise InvalidTask(
                f"{task.module_path}: a key can name only keyword arguments; write {{kwargs.{unknown[0]}}}"
            )
        retry_on = getattr(task, "retry_on", None) or ()
        for kind in retry_on if isinstance(retry_on, tuple) else [retry_on]:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise InvalidTask(
                    f"{task.module_path}: retry_on takes an exception class, or a tuple of them"
                )
        declared.remember(task)

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Check the task now, store it once the open transactions commit, and return its `TaskResult`.

        Raises Django's `InvalidTask` for a bad option, and `dibs.InvalidTask` for a bad payload. A store's
        error, such as `dibs.StoreUnavailable`, is raised by the commit if a transaction is open.
        """
        result, prepared = self._prepare(task, args, kwargs)
        if not self._deferred(result, prepared):
            self._store(result, prepared)
        return result

    async def aenqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        """Do what `enqueue` does, and return or raise the same.

        The store is called on dibs's own threads, so that an outage does not hold up the ORM's.
        """
        result, prepared = await sync_to_async(self._prepare)(task, args, kwargs)
        if not await sync_to_async(self._deferred)(result, prepared):
            stored = await admin.call_in_thread(self.client, prepared.store)
            await sync_to_async(self._announce)(result, stored)
        return result

    def _prepare(self, task: Any, args: Any, kwargs: Any) -> tuple[Any, admin.PreparedTask]:
        self.validate_task(task)
        run_at = task.run_after
        if run_at is not None and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at)
        payload = {"args": normalize_json(args), "kwargs": normalize_json(kwargs)}
        key = getattr(task, "key", None)
        new = dibs.NewTask(task.module_path, payload, key=key, run_at=run_at, **self._options_of(task))
        prepared = admin.PreparedTask(self.client, new)
        return results.unstored(task, prepared.id, self.alias, args, kwargs), prepared

    def _deferred(self, result: Any, prepared: admin.PreparedTask) -> bool:
        """Arrange to store the task when the open transactions commit. Return False if none is open."""
        on_commit = self.options.get("ENQUEUE_ON_COMMIT", True)
        return bool(on_commit) and _after_commits(lambda: self._store(result, prepared))

    def _store(self, result: Any, prepared: admin.PreparedTask) -> None:
        self._announce(result, prepared.store())

    def _announce(self, result: Any, stored: dibs.Task) -> None:
        results.amend(result, id=stored.id, enqueued_at=results.local(stored.created_at))
        signals.task_enqueued.send(type(self), task_result=result)

    async def aget_result(self, result_id: str) -> Any:
        """Do what `get_result` does on one of dibs's threads, and return or raise the same."""
        return await admin.call_in_thread(self.client, self.get_result, result_id)

    def get_result(self, result_id: str) -> Any:
        """Return the `TaskResult` of the task with this id.

        Raises `TaskResultDoesNotExist` if the task is not kept, or if this project does not declare it.
        """
        try:
            found = self.client.inspect(result_id)
        except dibs.TaskNotFound as error:
            raise exceptions.TaskResultDoesNotExist(str(error)) from None
        name = found.task.name
        if name not in declared.known:
            declared.discover(self._modules)
        if name not in declared.known:
            raise exceptions.TaskResultDoesNotExist(
                f"task {result_id} is named {shown(name)}, which this project does not declare; "
                "if it should, add its module to the option MODULES"
            )
        return results.stored(declared.known[name], self.alias, found.task, found.attempts)


def _module_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise dibs.InvalidTask(f"MODULES: expected a list of module names, got {shown(given)}")
    return names


def _after_commits(action: Callable[[], None]) -> bool:
    """Run `action` once every open transaction has committed, or never if one rolls back.

    Returns False, and does not run it, if no transaction is open.
    """
    pending = [one for one in connections.all(initialized_only=True) if one.in_atomic_block]
    left = len(pending)

    def committed() -> None:
        nonlocal left
        left -= 1
        if not left:
            action()

    for connection in pending:
        connection.on_commit(committed)
    return bool(pending)
