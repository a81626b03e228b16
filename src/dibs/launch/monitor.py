"""A worker's own `/healthz` and `/metrics`."""

from __future__ import annotations

import contextlib
import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from dibs import Client, ConfigError, Worker
from dibs.client import admin
from dibs.web.access import Access, bearer, is_loopback
from dibs.worker import worker_metrics


def _split(address: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(f"//{address}")
        return parts.hostname, parts.port
    except ValueError:
        return None, None


@contextlib.contextmanager
def serving(address: str, worker: Worker, client: Client) -> Iterator[None]:
    """Serve on a thread until the block ends. Raises `ConfigError` for a bad or unprotected address."""
    host, port = _split(f"127.0.0.1:{address}" if address.isdigit() else address)
    access = Access(os.environ.get("DIBS_TOKEN") or None, hosts=(), trust_all=False, read_only=True)
    if not host or not port:
        raise ConfigError(f"metrics: {address!r} is not PORT or HOST:PORT")
    if access.local_only and not is_loopback(host):
        raise ConfigError(f"metrics: {host} can be reached from other machines, so set DIBS_TOKEN")

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, text = self._answer()
            body = text.encode()
            self.send_response(status)
            self.send_header("Content-Type", admin.METRICS_CONTENT_TYPE)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

        def _answer(self) -> tuple[int, str]:
            path = self.path.partition("?")[0]
            if path == "/healthz":
                return (503, f"{problem}\n") if (problem := worker.problem) else (200, "ok\n")
            offered = bearer(self.headers.get("Authorization", ""))
            if access.needs_token and not access.is_token(offered or ""):
                return 401, "send DIBS_TOKEN as a bearer token\n"
            if not access.allows_host(self.headers.get("Host", "")):
                return 403, "without DIBS_TOKEN, ask for localhost\n"
            return (200, worker_metrics(worker, client)) if path == "/metrics" else (404, "not found\n")

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, since health checks would fill the worker's log."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in (host or "") else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ConfigError(f"metrics: cannot listen on {address}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="dibs-monitor", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
