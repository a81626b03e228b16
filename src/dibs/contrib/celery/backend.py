"""The result backend. A task's result is the outcome of its dibs task, so storing it costs nothing more."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from celery import states
from celery.backends.base import BaseBackend
from celery.exceptions import TaskRevokedError
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import result_from_tuple
from kombu.exceptions import EncodeError

import dibs
from dibs.client import admin
from dibs.contrib.celery import chords, endings
from dibs.contrib.celery.current import current_run
from dibs.contrib.celery.notes import Note
from dibs.contrib.celery.values import dibs_id, pack, refuse_pickle, unpack

Meta = dict[str, Any]


class Backend(BaseBackend):
    """Reads the state of a Celery id from its dibs task and its note."""

    supports_native_join = True
    supports_autoexpire = True

    def __init__(self, app: Any, **kwargs: Any) -> None:
        super().__init__(app, **kwargs)
        self.thread_safe = True

    @property
    def _client(self) -> dibs.Client:
        client: dibs.Client = self.app.dibs.client
        return client

    def as_uri(self, include_password: bool = False) -> str:
        return self._client.url

    # Writing

    def packed(self, value: Any) -> Any:
        """Return the value as the store takes it. Raises `EncodeError` if it cannot be stored."""
        refuse_pickle("result_serializer", self.serializer)
        packed = pack(value, self.serializer)
        try:
            admin.check_result(self._client, packed)
        except dibs.InvalidTask as error:
            raise EncodeError(str(error)) from error
        return packed

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **_: Any
    ) -> None:
        meta = self._get_result_meta(result=result, state=state, traceback=traceback, request=request)
        packed = self.packed(meta)
        run = current_run(self.app)
        if not (run and run.is_for(task_id)):
            self.app.notes.put(task_id, Note(self.app.notes.get(task_id).task, packed))
        elif state in states.READY_STATES:
            run.meta = packed
        else:
            self.app.notes.put(task_id, Note(run.latest, packed))

    def _forget(self, task_id: str) -> None:
        task, note = self.app.notes.find(task_id)
        for known in {dibs_id(task_id), task.id if task else dibs_id(task_id)}:
            # A task that has not ended has no result to forget.
            with contextlib.suppress(dibs.TaskNotFound, dibs.InvalidState):
                self._client.delete(known)
        if note.meta is not None:
            self.app.notes.put(task_id, Note(note.task))

    def _save_group(self, group_id: str, result: Any) -> Any:
        self.app.notes.put_group(group_id, self.packed({"result": result.as_tuple()}))
        return result

    def _delete_group(self, group_id: str) -> None:
        self.app.notes.put_group(group_id, None)

    def _restore_group(self, group_id: str) -> Meta | None:
        packed = self.app.notes.get_group(group_id)
        return packed and {"result": result_from_tuple(self._unpacked(packed)["result"], self.app)}

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        chords.record_shape(self.app, *header_result_args)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        chords.publish(self.app, group_id, {"size": chord_size})

    def add_to_chord(self, group_id: str, result: Any) -> None:
        chords.publish(self.app, group_id, {"added": result.id})

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        chords.record_part(self.app, request, state, self.encode_result(result, state))

    # Reading

    def _unpacked(self, packed: Any) -> Any:
        return unpack(packed, self.app.accepted_content)

    def _get_task_meta_for(self, task_id: str) -> Meta:
        return self._read(task_id, self._client.get_many([dibs_id(task_id)])[0])[0]

    def task_result_exists(self, task_id: str) -> bool:
        return bool(self._get_task_meta_for(task_id)["status"] != states.PENDING)

    def _read(self, task_id: str, first: dibs.Task | None) -> tuple[Meta, dibs.Task | None]:
        """Return the id's state and its latest task, given the first task that had the id."""
        # As in Celery's own backends, nothing replaces a success.
        meta = self._stored(first) if first and first.status == "completed" else None
        task = first
        if not (meta and meta["status"] == states.SUCCESS):
            task, note = self.app.notes.find(task_id)
            meta = task and self._stored(task)
            if meta is None and note.meta is not None:
                meta = self._unpacked(note.meta)
                # The task was sent after all, as when the one before it in a chain is replayed.
                if task and task.finished_at is None and meta["status"] in states.READY_STATES:
                    meta = None
        meta = meta or {"status": states.PENDING, "result": None}
        return self.meta_from_decoded({**meta, "task_id": task_id}), task

    def _stored(self, task: dibs.Task) -> Meta | None:
        """Return the final state that the task holds, if it has one."""
        packed, error = task.result, task.error or dibs.TaskError("Cancelled", "")
        if task.status == "cancelled":
            return self._ended(task, states.REVOKED, TaskRevokedError(error.message))
        # What follows a task may start just before that task's outcome is recorded, and ask for its result.
        has_followers = task.status == "running" and _has_canvas(task)
        if task.status == "dead_letter" or has_followers:
            step = endings.ending_step(self._client, task)
            if step and (packed := step.value) is None:
                return None
            if has_followers and not (step and self._unpacked(packed)["status"] == states.SUCCESS):
                return None
        if packed is not None:
            meta: Meta = self._unpacked(packed)
            return meta
        if task.status in ("dead_letter", "upstream_failed"):
            return self._ended(task, states.FAILURE, endings.as_exception(error), error.traceback)
        return None

    def _ended(self, task: dibs.Task, state: str, error: Exception, traceback: str | None = None) -> Meta:
        return {
            "status": state,
            "result": self.prepare_exception(error),
            "traceback": traceback,
            "children": [],
            "date_done": task.finished_at,
            "name": task.name,
        }

    # Waiting

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        interval: float = 0.5,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        callback: Any = None,
        propagate: bool = True,
        **_: Any,
    ) -> Any:
        self._ensure_not_eager()
        ((_id, meta),) = self.get_many([result.id], timeout, interval, on_message, on_interval)
        if on_interval and meta["status"] in states.PROPAGATE_STATES:
            on_interval()  # If a parent has failed, this raises its error, however the timing fell.
        result._maybe_set_cache(meta)  # noqa: SLF001 (This is how Celery's backends hand over a result.)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        **_: Any,
    ) -> Iterator[tuple[str, Meta]]:
        """Yield each id with its state as it becomes ready. Raises Celery's `TimeoutError`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        pending: dict[str, Any] = dict.fromkeys(task_ids)  # each with the state that was last reported
        rounds = 0
        while True:
            began, awaited = time.monotonic(), None
            ids = list(pending)
            for task_id, task in zip(ids, self._client.get_many(map(dibs_id, ids)), strict=True):
                # Only `on_message` needs the state of a task that has not ended.
                if on_message or not task or task.finished_at:
                    meta, task = self._read(task_id, task)
                    seen = meta["status"], repr(meta["result"])
                    if on_message and meta["status"] != states.PENDING and seen != pending[task_id]:
                        pending[task_id] = seen
                        on_message(meta)
                    if meta["status"] in states.READY_STATES:
                        del pending[task_id]
                        yield task_id, meta
                        continue
                if task and not task.finished_at:
                    awaited = awaited or task
            rounds += 1
            if not pending or rounds == max_iterations:
                return
            if on_interval:
                on_interval()
            now = time.monotonic()
            if now >= deadline:
                raise ResultTimeout("The operation timed out.")
            longest = min(interval or 0.5, deadline - now)
            if len(pending) > 1:  # Reading a large group again may take only half of the time.
                time.sleep(min(now - began, longest))
            if awaited:
                with contextlib.suppress(TimeoutError, dibs.TaskFailed, dibs.TaskNotFound):
                    self._client.result(awaited.id, timeout=longest)
            else:  # The tasks have not been sent yet, so the store has nothing to announce.
                time.sleep(min(0.005 * rounds, longest))


def _has_canvas(task: dibs.Task) -> bool:
    envelope = task.payload.get("celery") if isinstance(task.payload, dict) else None
    return isinstance(envelope, str) or bool(envelope and envelope.get("canvas"))
