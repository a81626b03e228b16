"""The broker's side: Celery routes and builds a message, and this stores it as a dibs task."""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import celery.app.amqp
from kombu.exceptions import EncodeError, OperationalError

import dibs
from dibs.client.admin import PreparedTask
from dibs.contrib.celery import options
from dibs.contrib.celery.current import current_run
from dibs.contrib.celery.messages import Message
from dibs.contrib.celery.notes import Note
from dibs.contrib.celery.values import dibs_id

# `Celery.send_task` passes the call's dibs options, and whether it made the id, under this property.
CALL = "dibs_call"
# These only tell a broker how to deliver, and `expiration` repeats the header `expires`.
_FOR_BROKERS = (
    *("compression", "confirm_timeout", "correlation_id", "declare", "delivery_mode", "expiration"),
    *("immediate", "mandatory", "redelivered", "retry", "retry_policy", "timeout"),
    *("origin", "stamped_headers"),
)


class Producer:
    """Has the members of kombu's producer that Celery uses to send a task."""

    serializer = None
    # Celery asks the connection for its kind of broker, and has it translate errors.
    connection = SimpleNamespace(
        transport=SimpleNamespace(driver_type="dibs"), _reraise_as_library_errors=contextlib.nullcontext
    )

    def __init__(self, app: Any) -> None:
        self._app = app
        self.connections = self  # It is its own pool, since it has no state.

    def acquire(self, *_: object, **__: object) -> Self:
        return self

    def release(self) -> None:
        """Do nothing, since there is no pool to return to."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def publish(
        self,
        body: Any,
        exchange: Any = "",
        routing_key: str | None = None,
        serializer: str = "json",
        headers: dict[str, Any] | None = None,
        **properties: Any,
    ) -> None:
        """Store a task's message. Raises `OperationalError` if the store cannot be reached."""
        if not headers or "task" not in headers:
            raise dibs.Unsupported("publish: dibs carries only tasks; use dibs's channels for other messages")
        given, was_frozen = properties.pop(CALL, ({}, True))
        args, kwargs, canvas = body
        message = Message(
            headers["task"],
            list(args),
            dict(kwargs),
            _without_none(headers) | {"id": str(headers["id"])},
            {key: value for key, value in _without_none(properties).items() if key not in _FOR_BROKERS},
            _without_none(canvas),
            _queue(self._app, getattr(exchange, "name", exchange), routing_key or ""),
            serializer,
            was_frozen,
            dibs_retries="max_attempts" in given,
        )
        run = current_run(self._app)
        if run and run.message and run.is_for(message.id) and _is_retry(message, run.message):
            message.payload()  # An argument that cannot be stored must fail the call of `retry`.
            message.dibs_retries |= run.message.dibs_retries
            run.retry = message, given
            return
        try:
            send(self._app, message, given)
        except dibs.StoreUnavailable as error:
            raise OperationalError(str(error)) from error
        except dibs.ConfigError as error:
            error.add_note("A Celery app's store is $DIBS_URL if that is set, and otherwise its broker_url.")
            raise


class AMQP(celery.app.amqp.AMQP):
    """Celery's own routing and messages, with no connection to a broker."""

    _event_dispatcher = None

    def __init__(self, app: Any) -> None:
        super().__init__(app)
        self._producer = Producer(app)

    @property
    def producer_pool(self) -> Producer:
        return self._producer

    publisher_pool = producer_pool

    def Producer(self, *_: object, **__: object) -> Any:
        return self._producer

    def create_task_message(self, *args: Any, **kwargs: Any) -> Any:
        # No Celery worker reads these messages, so they need no older protocol, and there are no events.
        return self.as_task_v2(*args, **kwargs)._replace(sent_event=None)

    def _retry_publish(self, publish: Any, *args: Any, **kwargs: Any) -> Any:
        return publish(*args, **kwargs)  # The client of the store resends each call by itself.


def send(app: Any, message: Message, given: Mapping[str, Any]) -> None:
    """Enqueue the message with these dibs options, or hold it back if the current run is ending."""
    client, run = app.dibs.client, current_run(app)
    chosen = options.for_message(app, message, given)
    if run and run.is_for(message.id):  # The running task has its keys, so it would answer for its successor.
        chosen |= dict.fromkeys(options.SHARED_KEYS)
    shared = [name for name in options.SHARED_KEYS if chosen.get(name)]
    if shared and message.canvas.keys() & {"callbacks", "chain", "chord"}:
        raise dibs.InvalidTask(
            f"{shared[0]}: another task may answer for {message.name!r}, and the tasks that were to follow "
            "would never run; use it only on the last task of a chain, or outside chords and links"
        )
    task_id = first = dibs_id(message.id)
    if message.was_frozen and ((run and first in run.held_ids) or client.get_many([first])[0]):
        task_id = uuid.uuid4().hex
    payload = options.template_arguments(app.tasks.get(message.name), message, chosen) | message.payload()
    try:
        new = dibs.NewTask(message.name, payload, **chosen)
        prepared = PreparedTask(client, new, task_id=None if chosen.get("key") else task_id)
    except dibs.TooLarge as error:
        raise EncodeError(str(error)) from error
    if prepared.id != first:
        app.notes.put(message.id, Note(prepared.id))
    if run and run.is_for(message.id):
        run.latest = prepared.id
    if shared:
        _send_shared(app, message, prepared, payload)
    elif run and run.is_ending:
        run.held.append(prepared.store)
        run.held_ids.add(task_id)
    else:
        prepared.store()


def _send_shared(app: Any, message: Message, prepared: PreparedTask, payload: dict[str, Any]) -> None:
    """Store a task that another may answer for, and lead its Celery id to whichever does."""
    try:
        answer = prepared.store()
    except dibs.KeyConflict as conflict:
        # Each message has an id of its own, so only the arguments can be compared.
        answer = app.dibs.client.get(conflict.task_id)
        if any(answer.payload.get(part) != payload[part] for part in ("args", "kwargs")):
            raise
    if answer.id != prepared.id:
        app.notes.put(message.id, Note(answer.id))


def _is_retry(new: Message, running: Message) -> bool:
    return new.name == running.name and new.headers.get("retries", 0) > running.headers.get("retries", 0)


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _queue(app: Any, exchange: str | None, routing_key: str) -> str:
    """Return the one queue to which a broker would deliver the message."""
    if not exchange:
        return routing_key
    found = {
        queue.name
        for queue in app.amqp.queues.values()
        for binding in (queue, *queue.bindings)
        if binding.exchange and binding.exchange.name == exchange and _matches(binding, routing_key)
    }
    if len(found) != 1:
        raise dibs.Unsupported(
            f"exchange {exchange!r} with routing key {routing_key!r} leads to {len(found)} of the queues in "
            "task_queues, and dibs puts a task on exactly one; route it with queue="
        )
    return str(found.pop())


def _matches(binding: Any, routing_key: str) -> bool:
    if binding.exchange.type == "fanout":
        raise dibs.Unsupported(
            f"exchange {binding.exchange.name!r} broadcasts, and dibs runs a task on one worker; give each "
            "worker a queue of its own, and send to each"
        )
    if binding.exchange.type != "topic":
        return bool(binding.routing_key == routing_key)
    wildcards = {"*": r"\.[^.]+", "#": r"(\.[^.]+)*"}
    pattern = "".join(wildcards.get(word, rf"\.{re.escape(word)}") for word in binding.routing_key.split("."))
    return re.fullmatch(pattern, f".{routing_key}") is not None
