"""Follows a task's Server-Sent Events as a browser's `EventSource` would."""

import http.client
import json
from collections.abc import Callable
from typing import Any


class Browser:
    def __init__(self, task_id: str) -> None:
        self.task_id = task_id
        self.chunks: list[dict[str, Any]] = []
        self.last_event_id = ""
        self.resets = 0
        self.has_ended = False
        self._response: http.client.HTTPResponse | None = None

    @property
    def text(self) -> str:
        return "".join(chunk["value"] for chunk in self.chunks).strip()

    def connect(self, server: str) -> None:
        """Drop any connection, and go on from the last event."""
        if self._response:
            self._response.close()
        headers = {"Connection": "close"} | (
            {"Last-Event-ID": self.last_event_id} if self.last_event_id else {}
        )
        connection = http.client.HTTPConnection(server, timeout=120)
        connection.request("GET", f"/api/v1/tasks/{self.task_id}/stream", headers=headers)
        self._response = connection.getresponse()

    def read_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            event = self._next_event()
            self.last_event_id = event.get("id", self.last_event_id)
            match event.get("event"):
                case "chunk":
                    self.chunks.append(json.loads(event["data"]))
                case "reset":
                    part = json.loads(event["data"])["part"]
                    self.chunks = [chunk for chunk in self.chunks if part not in (None, chunk["part"])]
                    self.resets += 1
                case "end":
                    self.has_ended = True

    def _next_event(self) -> dict[str, str]:
        assert self._response
        fields = {}
        while (line := self._response.readline().decode()) != "\n":
            if not line:
                raise ConnectionError(f"the stream stopped after {self.text!r}")
            name, _, value = line.removesuffix("\n").partition(": ")
            fields[name] = value
        return fields
