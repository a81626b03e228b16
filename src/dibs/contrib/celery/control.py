"""`app.control`, answered from the store, since nothing sends messages to a dibs worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, NoReturn

import celery.app.control
import celery.app.events
from celery import states
from celery.utils.functional import maybe_list
from celery.utils.time import rate

import dibs
from dibs.contrib.celery import deaths, messages, options
from dibs.contrib.celery.notes import stamp_keys


class Events(celery.app.events.Events):
    """Refuses `Task.send_event`, since there is no broker to carry events."""

    def default_dispatcher(self, *_: object, **__: object) -> NoReturn:
        raise dibs.Unsupported("send_event: dibs has no Celery events; use dibs.context().log or .emit")


class Control(celery.app.control.Control):
    """Revokes, purges and inspects. Any other command raises `dibs.Unsupported`."""

    @property
    def _client(self) -> dibs.Client:
        client: dibs.Client = self.app.dibs.client
        return client

    def purge(self, connection: object = None) -> int:
        """Cancel the tasks that are queued on the app's queues, and return how many."""
        return sum(
            self._client.cancel_many("queued", queue, reason="purged") for queue in self.app.amqp.queues
        )

    discard_all = purge

    def broadcast(
        self,
        command: str,
        arguments: Mapping[str, Any] | None = None,
        destination: Any = None,
        reply: bool = False,
        callback: Callable[[Any], object] | None = None,
        **_: Any,
    ) -> list[dict[str, Any]] | None:
        """Carry out a command. With `reply`, return the answer of each live worker."""
        if change := getattr(self, f"_do_{command}", None):
            done = {"ok": change(**arguments or {})}
            answers = [{worker.name: done} for worker in self._workers(destination)] if reply else []
        elif ask := getattr(self, f"_ask_{command}", None):
            answers = [{one.name: ask(one, **arguments or {})} for one in self._workers(destination)]
        else:
            raise dibs.Unsupported(
                f"control: dibs workers do not take the command {command!r}; docs/how-to/from-celery.md "
                "says what to use in its place"
            )
        for answer in answers if callback else ():
            callback(answer)  # type: ignore[misc]
        return answers if reply else None

    def _workers(self, destination: Any) -> list[dibs.WorkerInfo]:
        wanted = maybe_list(destination)
        return [
            one for one in self._client.workers() if not one.starting and one.name in (wanted or [one.name])
        ]

    def _do_revoke(self, task_id: Any, terminate: bool = False, **_: Any) -> str:
        ids = maybe_list(task_id) or []
        for one in ids:
            # The note stops a task that has not been sent yet, and the retry of one that is running.
            self.app.notes.revoke(one)
            task, _note = self.app.notes.find(one)
            if task and (not task.finished_at or _was_cancelled_outside_celery(task)):
                self._cancel(task, terminate)
            elif self.app.backend.get_state(one) == states.PENDING:
                self.app.backend.mark_as_revoked(one, "revoked")
        return f"tasks {ids} flagged as revoked"

    def _cancel(self, task: dibs.Task, terminate: bool) -> None:
        running = task.status == "running"
        if running and not terminate:
            return
        # This comes first and waits for the cancellation, so that a crash here cannot leave a chord waiting.
        self.app.dibs.handlers[deaths.REVOKED].using(
            queue=task.queue, after=task.id, on_upstream_failure="run", unique=f"celery:revoked:{task.id}"
        ).enqueue(task_id=task.id, terminated=running)
        with contextlib.suppress(dibs.InvalidState):  # It has ended.
            self._client.cancel(task.id, "terminated" if running else "revoked")

    def _do_revoke_by_stamped_headers(self, headers: Any, terminate: bool = False, **_: Any) -> str:
        if isinstance(headers, list):
            headers = dict(pair.split("=", 1) for pair in headers)
        self.app.notes.revoke_stamps(headers)
        if not terminate:
            return f"headers {headers} flagged as revoked, but not terminated"
        wanted = set(stamp_keys(headers))
        for task, message in self._tasks("running"):
            if wanted.intersection(stamp_keys(message.headers.get("stamps") or {})):
                self._cancel(task, terminate=True)
        return f"headers {headers} revoked"

    def _do_rate_limit(self, task_name: str, rate_limit: Any) -> str:
        task, key = self.app.tasks.get(task_name), options.rate_limit_key(task_name)
        if task is not None and not rate(task.rate_limit):
            raise dibs.Unsupported(f"rate_limit: give {task_name!r} a rate_limit in its code, to change here")
        if not rate(rate_limit):
            raise dibs.Unsupported("rate_limit: a limit cannot be removed here; set a high rate")
        self._client.set_limit(key, rate=1, per=1 / rate(rate_limit))
        return "new rate limit set successfully"

    def _tasks(self, status: str) -> Iterator[tuple[dibs.Task, messages.Message]]:
        cursor = None
        while True:
            page = self._client.list(status, limit=500, cursor=cursor)
            for task in page:
                if isinstance(task.payload, dict) and (
                    task.name in self.app.tasks or "celery" in task.payload
                ):
                    yield task, messages.read(self.app, task.id, task.name, task.queue, task.payload)
            if (cursor := page.cursor) is None:
                return

    def _ask_ping(self, worker: dibs.WorkerInfo) -> dict[str, str]:
        return {"ok": "pong"}

    def _ask_registered(self, worker: dibs.WorkerInfo, **_: Any) -> list[str]:
        return sorted(name for name in worker.names if not name.startswith(("celery.", "dibs.celery.")))

    def _ask_active(self, worker: dibs.WorkerInfo, **_: Any) -> list[dict[str, Any]]:
        return [_described(*pair) for pair in self._tasks("running") if pair[0].worker == worker.name]

    def _ask_reserved(self, worker: dibs.WorkerInfo, **_: Any) -> list[dict[str, Any]]:
        return []  # A worker claims a task only when it can start it.

    def _ask_scheduled(self, worker: dibs.WorkerInfo, **_: Any) -> list[dict[str, Any]]:
        """No worker holds a delayed task, so each is listed under the first that could run it."""
        workers, now = sorted(self._client.workers(), key=lambda one: one.name), datetime.now(UTC)
        return [
            {"eta": task.run_at.isoformat(), "priority": task.priority, "request": _described(task, message)}
            for task, message in self._tasks("queued")
            if task.run_at > now
            and next((one.name for one in workers if one.serves(task.queue, task.name)), None) == worker.name
        ]

    def _ask_query_task(self, worker: dibs.WorkerInfo, ids: Any) -> dict[str, Any]:
        return {one["id"]: ["active", one] for one in self._ask_active(worker) if one["id"] in ids}

    def _ask_active_queues(self, worker: dibs.WorkerInfo) -> list[dict[str, Any]]:
        return [{"name": name, "routing_key": name} for name in worker.queues or self.app.amqp.queues]

    def _ask_stats(self, worker: dibs.WorkerInfo) -> dict[str, Any]:
        return {
            "pid": worker.pid,
            "uptime": round((worker.seen_at - worker.started_at).total_seconds()),
            "pool": {"max-concurrency": worker.concurrency * max(worker.processes, 1)},
        }


def _was_cancelled_outside_celery(task: dibs.Task) -> bool:
    """Nothing runs when an operator cancels a task, so its chord waits until it is replayed or revoked."""
    reason = task.error and task.error.message
    return task.status == "cancelled" and reason not in ("revoked", "terminated", "expired")


def _described(task: dibs.Task, message: messages.Message) -> dict[str, Any]:
    return {
        "id": message.id,
        "name": task.name,
        "type": task.name,
        "args": message.args,
        "kwargs": message.kwargs,
        "hostname": task.worker,
        "time_start": task.started_at and task.started_at.timestamp(),
        "acknowledged": task.status == "running",
        "delivery_info": message.request(None)["delivery_info"],
    }
