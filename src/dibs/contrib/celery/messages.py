"""A Celery message as the payload of a dibs task.

The payload is `{"args": [...], "kwargs": {...}, "celery": {...}}`. The last has the message's `headers`,
`properties` and `canvas`. A task that is enqueued by name, as by a schedule, may leave out any of the three,
and may give its keyword arguments at the top level.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any

from kombu.serialization import prepare_accept_content
from msgspec import Struct

from dibs.contrib.celery.values import pack, unpack


class Message(Struct):
    """One call of a Celery task."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    headers: dict[str, Any]
    properties: dict[str, Any]
    canvas: dict[str, Any]  # its callbacks, errbacks, chain and chord
    queue: str
    serializer: str = "json"
    was_frozen: bool = False  # Its id was known before it was sent, so it may have been revoked by then.
    dibs_retries: bool = False  # It was sent with `max_attempts`, so dibs retries its errors.
    redelivered: bool = False

    @property
    def id(self) -> str:
        return str(self.headers["id"])

    def payload(self) -> dict[str, Any]:
        envelope = {
            "headers": self.headers,
            "properties": self.properties,
            "canvas": self.canvas,
            "was_frozen": self.was_frozen,
            "dibs_retries": self.dibs_retries,
            "redelivered": self.redelivered,
        }
        return {
            "args": pack(self.args, self.serializer),
            "kwargs": pack(self.kwargs, self.serializer),
            "celery": pack({key: value for key, value in envelope.items() if value}, self.serializer),
        }

    def request(self, hostname: str | None) -> dict[str, Any]:
        """Return the fields of the task's `self.request`."""
        return {
            **self.headers,
            **self.canvas,
            "args": self.args,
            "kwargs": self.kwargs,
            "hostname": hostname,
            "is_eager": False,
            "properties": self.properties,
            "reply_to": self.properties.get("reply_to"),
            "correlation_id": self.id,
            "delivery_info": {
                "exchange": "",
                "routing_key": self.queue,
                "priority": self.properties.get("priority"),
                "redelivered": self.redelivered,
            },
        }


def read(app: Any, task_id: str, name: str, queue: str, payload: Mapping[str, Any]) -> Message:
    """Return the message of the dibs task with this id, name, queue and payload."""
    accept = app.accepted_content
    envelope = unpack(payload.get("celery") or {}, accept)
    kwargs = unpack(payload.get("kwargs") or {}, accept)
    if "celery" not in payload:
        kwargs |= {key: value for key, value in payload.items() if key not in ("args", "kwargs")}
    headers = envelope.get("headers", {})
    if "id" not in headers:
        headers["id"] = str(uuid.UUID(task_id))
    headers["task"] = name
    headers.setdefault("root_id", headers["id"])
    return Message(
        name,
        unpack(payload.get("args") or [], accept),
        kwargs,
        headers,
        envelope.get("properties", {}),
        envelope.get("canvas", {}),
        queue,
        was_frozen=envelope.get("was_frozen", False),
        dibs_retries=envelope.get("dibs_retries", False),
        redelivered=envelope.get("redelivered", False),
    )


def accepted(conf: Any) -> set[str]:
    """Return the content types that the app's settings accept, for messages and results."""
    return set(prepare_accept_content([*conf.accept_content, *(conf.result_accept_content or ())]))
