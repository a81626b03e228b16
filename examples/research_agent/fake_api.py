"""A local stand-in for a model, a search service and a blog, with the faults of real ones."""

import contextlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

LIGHTHOUSES = {"Arn": 3, "Brae": 9, "Calf": 1, "Dun": 7, "Eyot": 4, "Fell": 12, "Garth": 0, "Holm": 6}


class FakeApi(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.lock = threading.Lock()
        self.calls: Counter[str] = Counter()
        self.refused = 0
        self.forbidden = {"Fell"}
        self.posts: dict[str, str] = {}  # by idempotency key
        self.may_confirm = threading.Event()  # until it is set, a post is made but its reply hangs

    def answer(self, path: str, body: dict[str, str], key: str) -> tuple[int, Any]:
        self.calls[path] += 1
        if path == "/plan":
            return 200, list(LIGHTHOUSES)
        if path == "/publish":
            return 200, self.posts.setdefault(key, body["text"])
        if self.calls[path] % 5 == 2:
            self.refused += 1
            return 429, "slow down"
        if body["island"] in self.forbidden:
            return 403, f"no licence for the charts of {body['island']}"
        return 200, LIGHTHOUSES[body["island"]]


class Request(BaseHTTPRequestHandler):
    server: FakeApi

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            status, answer = self.server.answer(self.path, body, self.headers["Idempotency-Key"])
        if self.path == "/publish":
            self.server.may_confirm.wait()
        with contextlib.suppress(ConnectionError):  # the caller has been killed
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass
