"""Telling Celery's hooks of endings that a task's own run did not see: crashes, timeouts and revocations.

The store enqueues `dibs.celery.died` in the transition that makes a dead letter, so no crash can skip it.
"""

from __future__ import annotations

import contextlib
import logging
import signal
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.task import Context as Request
from celery.exceptions import Retry

import dibs
from dibs.contrib.celery import endings, messages, sending
from dibs.contrib.celery.current import DONE, Run

log = logging.getLogger("dibs.celery")

DIED = "dibs.celery.died"
REVOKED = "dibs.celery.revoked"


def died(app: Any, failure: dibs.Failure) -> None:
    """Fail the Celery task of this dead letter, unless its own run has done so."""
    client, ctx = app.dibs.client, dibs.context()
    (dead,) = client.get_many([failure.task_id])
    if dead and dead.status == "dead_letter":
        if step := endings.ending_step(client, dead):
            if step.name == DONE:  # It had succeeded, so the replay only records that.
                with contextlib.suppress(dibs.InvalidState):
                    client.replay(dead.id)
            return
    elif failure.error.traceback is not None:  # It raised, and has been replayed or deleted since.
        return
    try:
        message = messages.read(app, failure.task_id, failure.name, ctx.queue, failure.payload)
    except Exception as error:
        log.warning(
            "no hook is told that %s failed, since its message is unreadable: %r", failure.task_id, error
        )
        return
    if (task := app.tasks.get(failure.name)) is None:
        raise dibs.Retry(message=f"this worker does not know the task {failure.name!r}")
    app.set_current()
    with Run(app, ctx, message, failure.task_id) as run:
        run.is_ending = True
        request = message.request(dead and dead.worker)
        report(task, request, endings.as_exception(failure.error))
        if run.retry:  # Its `on_failure` has called `retry`.
            sending.send(app, *run.retry)
        if run.held:
            run.store("send")


def revoked(app: Any, task_id: str, terminated: bool) -> None:
    """Pass on that this task was cancelled by `revoke`. It may have ended in another way first."""
    (found,) = app.dibs.client.get_many([task_id])
    if not (found and found.status == "cancelled" and found.name in app.tasks):
        return
    if (step := endings.ending_step(app.dibs.client, found)) and step.name == DONE:
        return
    message = messages.read(app, found.id, found.name, found.queue, found.payload)
    app.set_current()
    with Run(app, dibs.context(), message, found.id) as run:
        run.is_ending = True
        reason = "terminated" if terminated else "revoked"
        report_revoked(app.tasks[found.name], message.request(app.hostname), reason)
        if run.held:
            run.store("send")


def report(task: Any, fields: dict[str, Any], error: Exception, call_hooks: bool = True) -> None:
    """Fail the task's chain and chord, call its errbacks, and send `task_failure`."""
    request = Request(fields, called_directly=False)
    info = _exception_info(error)
    task.backend.mark_as_failure(request.id, error, info.traceback, request=request)
    if call_hooks:
        call_failure_hooks(task, request, error, is_final=True)
    else:
        _send_failure(task, request, error, info)


def call_failure_hooks(task: Any, request: Any, error: Exception, is_final: bool = False) -> None:
    """Call `on_failure` and send `task_failure`. Unless the task is to run again, call `after_return`."""
    info = _exception_info(error)
    task.request_stack.push(request)
    try:
        task.on_failure(error, request.id, request.args, request.kwargs, info)
        _send_failure(task, request, error, info)
        if is_final:
            task.after_return(states.FAILURE, error, request.id, request.args, request.kwargs, info)
    except Retry:
        pass  # `on_failure` has called `retry`, which has passed its message to the run.
    except Exception:
        log.exception("a failure hook of %s %s raised", task.name, request.id)
    finally:
        task.request_stack.pop()


def report_revoked(task: Any, fields: dict[str, Any], reason: str) -> None:
    """Tell the task's chord that it will not run, and send `task_revoked`."""
    request, terminated = Request(fields), reason == "terminated"
    task.backend.mark_as_revoked(request.id, reason, request=request, store_result=False)
    signals.task_revoked.send(
        task,
        request=request,
        terminated=terminated,
        signum=signal.SIGTERM if terminated else None,
        expired=reason == "expired",
    )


def _send_failure(task: Any, request: Any, error: Exception, info: Any) -> None:
    signals.task_failure.send(
        sender=task,
        task_id=request.id,
        exception=error,
        args=request.args,
        kwargs=request.kwargs,
        traceback=error.__traceback__,
        einfo=info,
    )


def _exception_info(error: Exception) -> Any:
    try:
        raise error
    except Exception:
        return ExceptionInfo()
