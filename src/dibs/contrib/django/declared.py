"""The `django.tasks` tasks that the project declares. A name from the store is only ever looked up here."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from datetime import datetime
from importlib import import_module
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import autodiscover_modules

import dibs
from dibs.contrib.django.interface import InvalidTask, Task, TaskContext

P = ParamSpec("P")
R = TypeVar("R")

known: dict[str, Any] = {}


class TaskOptions(TypedDict, total=False):
    """The keywords of `task` and `DibsTask.using`: Django's own, and those of `dibs.Options`."""

    priority: int | None
    """Among the tasks that are due, a higher priority runs first. It is from -100 to 100."""
    queue_name: str | None
    """The queue, which must be in the backend's `QUEUES`."""
    backend: str | None
    """The backend's alias in `TASKS`."""
    delay: dibs.Duration | None
    """How long from now the task is due. Give this or `run_after`, not both."""
    max_attempts: int | None
    """How many attempts it may use, by default 3."""
    backoff: dibs.Duration | dibs.Backoff | None
    """The wait between attempts."""
    timeout: dibs.Duration | None
    """How long one attempt may run."""
    key: str | None
    """Store one task for each name and key."""
    after: dibs.TaskLike | Iterable[dibs.TaskLike] | None
    """The tasks that must complete first, as results, refs or ids."""
    keep: dibs.Duration | None
    """How long the task is kept once it is final."""
    on_upstream_failure: Literal["skip", "run"] | None
    """What becomes of the task if one in `after` fails."""
    unique: str | None
    """While an unfinished task has this string, return that task and discard the new arguments."""
    expires: dibs.Duration | None
    """Cancel the task if it has not started this long after it is due."""
    limit: dibs.Limit | Iterable[dibs.Limit] | None
    """The limits that must all have room before the task starts."""
    cost: float | None
    """How much of each limit's rate a start of this task uses."""
    fair: str | None
    """A key template, such as "{kwargs.tenant}". Keys take turns to start."""
    order: str | dibs.Order | None
    """A key template, or an `Order`. Tasks with the same key run one at a time."""
    debounce: dibs.Debounce | None
    """While a task with this name and key has yet to start, give it the new arguments."""
    on_failure: Task[Any, Any] | dibs.FailureHandler | str | None
    """A task or handler with the one argument `failure`, or its name, to enqueue for each dead letter."""
    tags: Iterable[str] | None
    """Key templates to find the task by."""
    headers: Mapping[str, str] | None
    """Text for `Context.headers`."""
    connection: Any
    """A connection to the store's SQL database, in whose transaction the task is stored."""


_DJANGOS = ("priority", "queue_name", "backend")
OPTIONS = tuple(name for name in TaskOptions.__annotations__ if name not in _DJANGOS)


if TYPE_CHECKING:
    _Base = Task
else:
    # Django's decorator passes its keywords on as fields, so there is one for each option. Its class is
    # generic only in its stubs.
    _Base = dataclasses.make_dataclass(
        "_Base",
        [
            *((name, Any, dataclasses.field(default=None, hash=False)) for name in (*OPTIONS, "retry_on")),
            ("isolate", bool, False),
        ],
        bases=(Task, Generic[P, R]),
        frozen=True,
        kw_only=True,
    )


class DibsTask(_Base[P, R]):
    """Django's `Task`, with the options of dibs. Both `task` and Django's own decorator make one."""

    def __post_init__(self) -> None:
        # The options are read at each enqueue, and an iterator could be read only once.
        for name in ("after", "limit", "tags"):
            if isinstance(value := getattr(self, name), Iterator):
                object.__setattr__(self, name, tuple(value))
        super().__post_init__()

    def using(self, *, run_after: datetime | None = None, **changes: Unpack[TaskOptions]) -> Self:
        """Return a copy that enqueues with these options. As in Django, None leaves an option as it is.

        Raises Django's `InvalidTask` for an unknown option or a bad value.
        """
        _check_names(self.module_path, changes)
        given: dict[str, Any] = {"run_after": run_after, **changes}
        if run_after is not None and given.get("delay") is None:
            return dataclasses.replace(self, **{**_without_none(given), "delay": None})  # type: ignore[arg-type]
        return dataclasses.replace(self, **_without_none(given))

    def new_task(
        self, payload: Mapping[str, Any] | None = None, **changes: Unpack[dibs.Options]
    ) -> dibs.NewTask:
        """Return a `NewTask` for `Client.enqueue_many`. This also lets `Client.put_schedule` take the task.

        `payload` holds the keyword arguments. Raises `dibs.InvalidTask` if they do not fit the function.
        """
        from dibs.contrib.django import framework, running  # They import this module.

        handler = running.handler_of(framework.of(self.backend), self)
        return handler.new_task(running.payload_of(self, payload), **changes)


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check_names(owner: str, options: Iterable[str]) -> None:
    if unknown := [name for name in options if name not in TaskOptions.__annotations__]:
        choices = ", ".join(TaskOptions.__annotations__)
        raise InvalidTask(f"{owner}: {unknown[0]!r} is not an option here; the options are {choices}")


class DibsTaskDecorator(Protocol):
    """What `task` returns when it is given options and no function."""

    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> DibsTask[P, R]:
        """Return the function's task. Raises Django's `InvalidTask` if it cannot be one."""

    @overload
    def __call__(self, function: Callable[P, R], /) -> DibsTask[P, R]:
        """Return the function's task. Raises Django's `InvalidTask` if it cannot be one."""


@overload
def task(function: Callable[P, Coroutine[Any, Any, R]], /) -> DibsTask[P, R]:
    """Declare a task as Django's `@task` does, and return it. This one has the options of dibs, with types.

    `isolate` and `retry_on` are those of `App.task`. Raises Django's `InvalidTask` if an option is refused.
    """


@overload
def task(function: Callable[P, R], /) -> DibsTask[P, R]:
    """Declare a task as Django's `@task` does, and return it. This one has the options of dibs, with types.

    `isolate` and `retry_on` are those of `App.task`. Raises Django's `InvalidTask` if an option is refused.
    """


@overload
def task(
    *,
    takes_context: Literal[True],
    isolate: bool = False,
    retry_on: dibs.RetryOn | None = None,
    **options: Unpack[TaskOptions],
) -> Callable[[Callable[Concatenate[TaskContext[Any, Any], P], R]], DibsTask[P, R]]:
    """Declare a task as Django's `@task` does, and return it. This one has the options of dibs, with types.

    `isolate` and `retry_on` are those of `App.task`. Raises Django's `InvalidTask` if an option is refused.
    """


@overload
def task(
    *,
    takes_context: Literal[False] = False,
    isolate: bool = False,
    retry_on: dibs.RetryOn | None = None,
    **options: Unpack[TaskOptions],
) -> DibsTaskDecorator:
    """Declare a task as Django's `@task` does, and return it. This one has the options of dibs, with types.

    `isolate` and `retry_on` are those of `App.task`. Raises Django's `InvalidTask` if an option is refused.
    """


def task(
    function: Any = None,
    /,
    *,
    takes_context: bool = False,
    isolate: bool = False,
    retry_on: dibs.RetryOn | None = None,
    **options: Unpack[TaskOptions],
) -> Any:
    """Declare a task as Django's `@task` does, and return it. This one has the options of dibs, with types.

    `isolate` and `retry_on` are those of `App.task`. Raises Django's `InvalidTask` if an option is refused.
    """
    _check_names("task", options)
    fields = {"priority": 0, "queue_name": "default", "backend": "default", "run_after": None}
    given: dict[str, Any] = {**fields, **_without_none(options), "isolate": isolate, "retry_on": retry_on}

    def declare(function: Any) -> DibsTask[Any, Any]:
        return DibsTask(func=function, takes_context=takes_context, **given)

    return declare if function is None else declare(function)


def remember(task: Any) -> Any:
    """Return the task as it was declared. Only the first of a name is, since `using` makes the others."""
    return known.setdefault(task.module_path, task)


def discover(modules: Iterable[str]) -> None:
    """Import each app's `tasks`, the URLconf and so the views, and the modules that the settings name."""
    autodiscover_modules("tasks")
    names = [*modules, *filter(None, [getattr(settings, "ROOT_URLCONF", None)])]
    for name in names:
        import_module(name)
    # A task declared for another kind of backend has not passed through ours, but `using` can send it here.
    for name in (*names, *(f"{config.name}.tasks" for config in apps.get_app_configs())):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            if issubclass(type(value), Task):
                remember(value)
