"""Celery's worker signals.

Celery forks its children, which inherit whatever the set-up signals did. A dibs worker's children start
afresh, so those signals are sent in each process.
"""

from __future__ import annotations

import logging
import os
from typing import Any

from celery import signals
from celery.app import trace
from celery.app.log import TaskFormatter

from dibs.contrib.celery import doctor
from dibs.contrib.celery.values import refuse_pickle


class WorkerView:
    """The `sender` of the worker signals. It has the attributes that their receivers commonly read."""

    pool_cls = "dibs"

    def __init__(self, app: Any) -> None:
        self.app = app
        self._set_up_in: int | None = None

    @property
    def hostname(self) -> str:
        return str(self.app.hostname)

    def on_worker(self, event: str, worker_name: str) -> None:
        """Send the signals that belong to the worker's main process."""
        if event == "starting":
            self._set_up()
            doctor.log_findings(self.app)
        elif event == "ready":
            signals.worker_ready.send(sender=self)
        elif event == "stopping":
            signals.worker_shutting_down.send(sender=self.hostname, sig="SIGTERM", how="Warm", exitcode=0)
        else:
            self.app.loader.shutdown_worker()
            signals.worker_shutdown.send(sender=self)

    def start_process(self) -> None:
        self._set_up()
        self.app.loader.init_worker_process()
        signals.worker_process_init.send(sender=None)

    def end_process(self) -> None:
        signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=0)

    def _set_up(self) -> None:
        if self._set_up_in == os.getpid():
            return
        app = self.app
        refuse_pickle("task_serializer", app.conf.task_serializer)
        refuse_pickle("result_serializer", app.conf.result_serializer)
        for task in app.tasks.values():
            refuse_pickle(f"the serializer of {task.name!r}", task.serializer)
        self._set_up_in = os.getpid()
        trace.setup_worker_optimizations(app, self.hostname)
        signals.celeryd_init.send(sender=self.hostname, instance=self, conf=app.conf, options={})
        self._set_up_logging()
        signals.worker_init.send(sender=self)
        signals.celeryd_after_setup.send(sender=self.hostname, instance=self, conf=app.conf)

    def _set_up_logging(self) -> None:
        """Let the app's receivers set up logging. If it has none, the worker logs in its own way."""
        root, conf = logging.getLogger(), self.app.conf
        details = {"sender": None, "loglevel": root.level, "logfile": None, "colorize": False}
        if not signals.setup_logging.send(format=conf.worker_log_format, **details):
            tasks = logging.getLogger("celery.task")
            for signal, logger, layout in (
                (signals.after_setup_logger, root, conf.worker_log_format),
                (signals.after_setup_task_logger, tasks, conf.worker_task_log_format),
            ):
                # Receivers expect Celery's handler, to change its format or to add another beside it.
                if signal.receivers and not logger.handlers:
                    logger.addHandler(console := logging.StreamHandler())
                    console.setFormatter(TaskFormatter(layout, use_color=False))
                    logger.propagate = False
                signal.send(logger=logger, format=layout, **details)
        if not trace.logger.level:  # The worker has a line of its own for each outcome.
            trace.logger.setLevel(logging.WARNING)
