"""`Celery`: Celery's own app class, with dibs in place of the broker, the result backend and the pool."""

from __future__ import annotations

import math
import os
import socket
import threading
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn

import celery

from dibs import App as DibsApp
from dibs import ConfigError, Failure, InvalidTask
from dibs.contrib.celery import chords, deaths, eager, messages, options, sending
from dibs.contrib.celery.backend import Backend
from dibs.contrib.celery.beat import ticks
from dibs.contrib.celery.current import current_run
from dibs.contrib.celery.notes import Notes

_REDIS = ("redis", "sentinel", "valkey")
_making = threading.RLock()


class Celery(celery.Celery):
    """A Celery app whose tasks and results live in a dibs store. It takes Celery's own arguments.

    The store is `$DIBS_URL`, else `broker_url`, else "sqlite:///dibs.db". Run `dibs worker proj.celery:app`.
    """

    amqp_cls = "dibs.contrib.celery.sending:AMQP"
    """The class that routes messages and hands them to dibs."""
    events_cls = "dibs.contrib.celery.control:Events"
    """The class that refuses events."""
    control_cls = "dibs.contrib.celery.control:Control"
    """The class of `control`, which answers from the store."""

    _dibs: DibsApp | None = None
    _store_url: str | None = None

    @property
    def dibs(self) -> DibsApp:
        """The `dibs.App` underneath, for its client, its hooks and handlers of dibs's own kind."""
        # Settings may still change after this is first read, as when a hook is added before they are loaded.
        url = None if os.environ.get("DIBS_URL") else self._broker_url
        if self._dibs is None or url != self._store_url:
            with _making:
                if self._dibs is None:
                    self._dibs = self._make_dibs_app(url)
                elif url != self._store_url:
                    self._dibs.configure(url)
                self._store_url = url
        return self._dibs

    def __dibs_app__(self) -> DibsApp:
        return self.load_tasks()

    def load_tasks(self) -> DibsApp:
        """Import the task modules, and return `dibs` with a handler for each task.

        `dibs worker` calls this. Call it yourself to use `dibs.Worker` or `dibs.testing.Harness`.
        """
        from dibs.contrib.celery.beat import entries
        from dibs.contrib.celery.running import TaskRunner, retries_error

        self.loader.init_worker()
        self.finalize(auto=True)
        app = self.dibs
        for name, task in self.tasks.items():
            if name not in app.handlers:
                try:
                    declared = {
                        "keep": self.retention,
                        **self.declared_options(name),
                        "queue": (queue := getattr(task, "queue", None) or self.conf.task_default_queue),
                        "on_failure": self.death_hook(queue),
                        "retry_on": retries_error,
                    }
                    app.task(name=name, **declared)(TaskRunner(self, task).run)
                except InvalidTask as error:
                    error.add_note(
                        f"This is an option of the task {name!r}. If it is an attribute of your own and not "
                        "meant for dibs, also give the task dibs={}."
                    )
                    raise
        entries.declare(self, self._declared_entries)
        conf = self.conf
        memory = conf.worker_max_memory_per_child
        defaults = {
            "concurrency": 1,
            "processes": conf.worker_concurrency or os.cpu_count(),
            "max_tasks": conf.worker_max_tasks_per_child,
            "max_memory": memory and math.ceil(memory / 1024),
        }
        app.worker_defaults = {name: value for name, value in defaults.items() if value} | app.worker_defaults
        return app

    def _make_dibs_app(self, url: str | None) -> DibsApp:
        app = DibsApp(url)

        @app.task(name=chords.JOIN, max_attempts=10)
        def join(chord: str, body: Any) -> None:
            self.set_current()
            chords.join(self, chord, body)

        @app.task(name=deaths.DIED)
        def died(failure: Failure) -> None:
            deaths.died(self, failure)

        @app.task(name=deaths.REVOKED)
        def revoked(task_id: str, terminated: bool) -> None:
            deaths.revoked(self, task_id, terminated)

        ticks.register(self, app)
        app.on_worker(lambda event, name: self.worker_view.on_worker(event, name))
        app.on_startup(lambda: self.worker_view.start_process())
        app.on_shutdown(lambda: self.worker_view.end_process())
        return app

    # What the rest of the package reads. Settings are slow to look up, so they are read once.

    @cached_property
    def worker_view(self) -> Any:
        """The sender of the worker signals."""
        from dibs.contrib.celery.lifecycle import WorkerView

        return WorkerView(self)

    @cached_property
    def notes(self) -> Any:
        """What the store keeps about Celery ids, beside their tasks."""
        return Notes(self)

    @cached_property
    def hostname(self) -> str:
        """The worker's name in `self.request` and in signals."""
        return f"celery@{socket.gethostname()}"

    @cached_property
    def accepted_content(self) -> set[str]:
        """The content types that messages and results may have."""
        return messages.accepted(self.conf)

    @cached_property
    def retention(self) -> timedelta | float | None:
        """The `keep` of its tasks, from `result_expires`."""
        return options.retention(self.conf)

    @cached_property
    def low_priority_first(self) -> bool:
        """Whether priority 0 runs first, as with Redis for a broker, and not last, as with RabbitMQ."""
        return (self._broker_url or "").startswith(_REDIS)

    @property
    def _broker_url(self) -> str | None:
        url = self.conf.broker_url
        return (url[0] if isinstance(url, list | tuple) else url).removeprefix("sqla+") if url else None

    @cached_property
    def _declared(self) -> dict[str, dict[str, Any]]:
        return {}

    @cached_property
    def _declared_entries(self) -> set[str]:
        return set()

    def declared_options(self, name: str) -> dict[str, Any]:
        """Return the dibs options of the task with this name. An unknown task takes its worker's."""
        if name not in self._declared and (task := self.tasks.get(name)) is not None:
            self._declared[name] = options.declared(task)
        return self._declared.get(name, {})

    def death_hook(self, queue: str) -> Any:
        """Return the `on_failure` for the tasks of a queue. It uses that queue, which a worker serves."""
        return self.dibs.handlers[deaths.DIED].using(queue=queue)

    # Celery's methods

    def send_task(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Send a task by name, and return its `AsyncResult`. It takes dibs's options beside Celery's."""
        given = kwargs.pop("dibs", None)
        if given is None:
            stamps = kwargs.get("stamped_headers") or ()
            given = {key: kwargs.pop(key) for key in options.KEYWORDS if key in kwargs and key not in stamps}
        was_frozen = bool(kwargs.get("task_id")) or len(args) > 4
        kwargs[sending.CALL] = options.checked(given), was_frozen
        return super().send_task(name, *args, **kwargs)

    @property
    def current_worker_task(self) -> Any:
        """The running task, from which those that are sent take their `parent_id` and `root_id`."""
        run = current_run(self)
        return super().current_worker_task or (run and run.parent)

    def producer_or_acquire(self, producer: object = None) -> Any:
        """Return dibs's producer. One that the caller has made would send to the old broker."""
        return self.amqp.producer_pool

    default_producer = producer_or_acquire
    """An older name of `producer_or_acquire`."""

    # Celery 5.5 takes every subclass to have a task class of its own, and then withholds `DjangoTask`.
    @property
    def _custom_task_cls_used(self) -> bool:
        return bool(self.task_cls != celery.Celery.task_cls)

    @_custom_task_cls_used.setter
    def _custom_task_cls_used(self, _: bool) -> None:
        pass

    def _task_from_fun(self, *args: Any, **kwargs: Any) -> Any:
        return eager.give_context(super()._task_from_fun(*args, **kwargs))

    def register_task(self, task: Any, **kwargs: Any) -> Any:
        """Register a task class or instance, as Celery does, and return the instance."""
        return eager.give_context(super().register_task(task, **kwargs))

    def _get_backend(self) -> Backend:
        return Backend(self)

    def close(self) -> None:
        """Close the connections to the store. A later call opens new ones."""
        super().close()
        if self._dibs is not None:
            self._dibs.close()

    def Worker(self, *_: object, **__: object) -> NoReturn:
        """Raise `ConfigError`, so that `celery worker` does not sit idle on the old broker."""
        raise ConfigError(
            "this app's tasks are in a dibs store, where Celery's worker would never see them; run "
            "`dibs worker MODULE:APP`"
        )

    WorkController = Worker
    """Another way to start Celery's worker, which is refused too."""

    def Beat(self, *_: object, **__: object) -> NoReturn:
        """Raise `ConfigError`, so that `celery beat` does not send each periodic task a second time."""
        raise ConfigError(
            "`dibs worker` fires beat_schedule by itself, so run no beat; for django-celery-beat's rows, "
            "run `dibs import-beat MODULE:APP`"
        )
